Taxi-v4:
  n_timesteps: 300_000
  n_envs: 4
  n_steps: 256
  batch_size: 256
  n_epochs: 8
  learning_rate: lin_3e-3
  gamma: 0.95
  ent_coef: 0.05  # With less, some seeds settle on detours.
  normalize: {norm_obs: false}

default:
  n_timesteps: 1_000_000
  n_envs: 4
  n_steps: 512
  batch_size: 128
  learning_rate: lin_5e-4
  ent_coef: 0.01
