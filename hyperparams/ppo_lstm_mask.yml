default:
  n_timesteps: 1_000_000
  eval_episodes: 10
  n_envs: 8
  n_steps: 128
  batch_size: 256
  n_epochs: 4
  learning_rate: lin_1e-3
  ent_coef: 0.01
  policy_kwargs: dict(lstm_hidden_size=64, net_arch=[64])
