# Trial 0, scored after 96 steps.
tests.compat.plant:Jobs:
  n_timesteps: 96
  n_steps: 48
  batch_size: 48
  n_epochs: 1
  eval_episodes: 4
  objective: min cost
  baselines: tests.compat.plant.shortest
  callback: tests.compat.plant.Interrupt
  policy_kwargs:
    net_arch:
    - 8
  learning_rate: 0.009352519960130267
