Taxi-v4:
  n_timesteps: 150_000
  eval_episodes: 50
  n_envs: 4
  buffer_size: 100_000
  learning_starts: 5_000
  batch_size: 128
  learning_rate: lin_2e-3
  gamma: 0.95
  train_freq: 1
  target_update_interval: 1_000
  exploration_fraction: 0.4
  double_q: true

default:
  n_timesteps: 500_000
  eval_episodes: 10
  buffer_size: 200_000
  learning_starts: 1_000
  batch_size: 64
  learning_rate: lin_5e-4
  target_update_interval: 2_000
  exploration_fraction: 0.2
  double_q: true
