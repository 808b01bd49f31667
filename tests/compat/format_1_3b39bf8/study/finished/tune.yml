Jobs:
  n_timesteps: 96
  n_steps: 48
  batch_size: 48
  n_epochs: 1
  eval_episodes: 4
  objective: min cost
  baselines: tests.compat.plant.shortest
  callback: tests.compat.plant.Interrupt
  policy_kwargs: {net_arch: [8]}
  search:
    learning_rate: {low: 1e-3, high: 1e-2}
    others: keep
