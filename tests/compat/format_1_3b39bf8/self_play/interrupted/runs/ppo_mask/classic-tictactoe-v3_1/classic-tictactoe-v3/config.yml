batch_size: 24
callback: tests.compat.plant.Interrupt
ent_coef: 0.05
eval_episodes: 100
learning_rate: 0.01
n_envs: 2
n_epochs: 1
n_steps: 24
n_timesteps: 192
opponent: self
policy: MultiInputPolicy
policy_kwargs:
  net_arch:
  - 8
