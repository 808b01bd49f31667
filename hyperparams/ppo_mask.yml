Taxi-v4:
  n_timesteps: 300_000
  eval_episodes: 50
  n_envs: 4
  n_steps: 256
  batch_size: 256
  n_epochs: 8
  learning_rate: lin_3e-3
  gamma: 0.95
  ent_coef: 0.05  # With less, some seeds settle on detours.
  normalize: {norm_obs: false}

# These apply only with --vec-env envpool: or-gymnasium has other envs under the same ids.
envpool/Knapsack-v1:
  n_timesteps: 1_000_000
  eval_episodes: 128
  n_envs: 64
  n_steps: 64
  batch_size: 512
  n_epochs: 4
  learning_rate: lin_1e-3
  gamma: 1.0
  gae_lambda: 0.9
  ent_coef: 0.01
  normalize: {norm_obs_keys: [weights, values]}
  policy_kwargs: dict(net_arch=[128])

envpool/TSP-v1:
  n_timesteps: 2_000_000
  eval_episodes: 128
  n_envs: 64
  n_steps: 80
  batch_size: 512
  n_epochs: 4
  learning_rate: lin_2e-3
  gamma: 0.6  # An MLP learns a short next hop long before it learns a short tour.
  gae_lambda: 0.3
  normalize: {norm_obs_keys: [coordinates, position, trajectory]}
  policy_kwargs: dict(net_arch=[128, 128], activation_fn=nn.ReLU)

envpool/Game2048-v1:
  n_timesteps: 1_000_000
  eval_episodes: 64
  n_envs: 64
  n_steps: 64
  batch_size: 512
  n_epochs: 4
  learning_rate: lin_1e-3
  gae_lambda: 0.8
  ent_coef: 0.01
  normalize: {norm_obs_keys: [board]}
  policy_kwargs: dict(net_arch=[128, 128], activation_fn=nn.ReLU)

classic/connect_four-v3:
  n_timesteps: 600_000
  eval_episodes: 50
  n_envs: 16
  n_steps: 128
  batch_size: 256
  n_epochs: 4
  learning_rate: lin_1.5e-3
  gamma: 0.95
  gae_lambda: 0.9
  ent_coef: 0.01
  policy_kwargs: dict(net_arch=[128, 128], activation_fn=nn.ReLU)
  opponent: [self, random]

classic/tictactoe-v3:
  n_timesteps: 200_000
  eval_episodes: 100
  n_envs: 16
  n_steps: 128
  batch_size: 256
  n_epochs: 6
  learning_rate: lin_2e-3
  ent_coef: 0.05
  policy_kwargs: dict(net_arch=[128, 64], activation_fn=nn.ReLU)
  opponent: [self, random]

default:
  n_timesteps: 1_000_000
  eval_episodes: 10
  n_envs: 4
  n_steps: 512
  batch_size: 128
  learning_rate: lin_5e-4
  ent_coef: 0.01
