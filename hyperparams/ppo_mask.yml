Taxi-v4:
  n_timesteps: 300_000
  eval_episodes: 20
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
  policy: SetPolicy
  n_timesteps: 1_000_000
  eval_episodes: 128
  n_envs: 64
  n_steps: 32
  n_epochs: 2
  group_size: null
  gamma: 1.0
  gae_lambda: 0.95
  # Only the packed items tell how much room is left.
  policy_kwargs: dict(pool_illegal=True, net_arch=[32])

envpool/TSP-v1:
  policy: SetPolicy
  n_timesteps: 2_500_000
  eval_episodes: 128
  n_envs: 128
  n_steps: 40
  group_size: null
  gamma: 1.0
  gae_lambda: 0.8
  policy_kwargs: dict(item_keys=["coordinates"], index_keys=["position", "trajectory.0"], context_keys=[])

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
  policy: BoardPolicy
  n_timesteps: 3_000_000
  opening_moves: 2
  perfect_information: true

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
  perfect_information: true

open_spiel/leduc_poker:
  n_timesteps: 1_000_000
  eval_episodes: 1000
  n_envs: 32
  n_steps: 128
  batch_size: 512
  n_epochs: 4
  learning_rate: lin_1e-3
  gamma: 1.0
  ent_coef: 0.1  # It keeps self-play from going round in circles.
  policy_kwargs: dict(net_arch=[128, 128], activation_fn=nn.ReLU)

examples.job_shop:JobShop:
  policy: SetPolicy
  objective: min makespan
  baselines:
    - examples.job_shop.fitted_weights
    - examples.job_shop.quick_and_urgent
    - examples.job_shop.shortest_time
  n_timesteps: 400_000
  eval_episodes: 50

examples.shop:Shop: &shop
  policy: SetPolicy
  policy_kwargs:
    feature_names: [time, delay, machine_idle, job_waited, ends_later, takes_longer, work_left, operations_left,
      machine_load, job_bound, machine_bound, machine_queue, next_time, next_wait, next_queue, next_load,
      shop_left, jobs_dominate]
  objective: min makespan
  baselines: [examples.shop.most_work, examples.shop.most_operations]

examples.shop:FlexibleShop:
  <<: *shop
  baselines: [examples.shop.most_work_earliest_end]

examples.tsp:Salesman:
  policy: SetPolicy
  objective: min length
  baselines: examples.tsp.nearest_neighbour

# Under any entry or flag that names this policy, for the keys that those leave out.
SetPolicy:
  n_timesteps: 500_000
  eval_episodes: 32
  group_size: auto
  n_envs: 16
  n_steps: 256
  batch_size: 256
  n_epochs: 3
  learning_rate: lin_3e-3
  gae_lambda: 0.9
  ent_coef: 0.003
  normalize: true  # The rewards. The policy scales its own features.
  allow_nonfinite_obs: true  # As padding. In a legal item, the policy raises.
  search:
    learning_rate: [lin_3e-4, lin_1e-3, lin_3e-3, lin_6e-3]
    gamma: [0.95, 0.99, 1.0]
    gae_lambda: {low: 0.6, high: 1.0}
    ent_coef: {low: 1e-4, high: 3e-2, log: true}
    n_epochs: [2, 3, 5]
    batch_size: [128, 256, 512]
    policy_kwargs.net_arch: [[32], [32, 32], [64, 64], [48, 48, 48]]
    others: keep

# In the place of those, where `group_size` comes to a number.
SetPolicy in groups:
  n_timesteps: 1_000_000
  n_steps: 512
  batch_size: 512
  ent_coef: lin_0.03
  search:
    learning_rate: [lin_1e-3, lin_3e-3, lin_6e-3]
    ent_coef: [lin_0.003, lin_0.01, lin_0.03, lin_0.1]
    n_epochs: [2, 3, 5]
    batch_size: [256, 512, 1024]
    policy_kwargs.net_arch: [[32], [32, 32], [64, 64], [48, 48, 48]]
    others: keep

# Likewise for a BoardPolicy.
BoardPolicy:
  n_timesteps: 1_000_000
  eval_episodes: 50
  n_envs: 64
  n_steps: 32
  batch_size: 256
  n_epochs: 2
  learning_rate: lin_3e-3
  gamma: 0.98
  gae_lambda: 0.7
  ent_coef: 0.15  # With less, self-play keeps to a few lines, and learns no tactics.
  search:
    learning_rate: [lin_1e-3, lin_3e-3, lin_6e-3]
    gamma: [0.95, 0.98, 1.0]
    gae_lambda: {low: 0.5, high: 0.95}
    ent_coef: {low: 3e-3, high: 0.3, log: true}
    n_epochs: [1, 2, 4]
    policy_kwargs.net_arch: [[32, 32], [64, 32], [96, 64]]
    policy_kwargs.window: [3, 5, 7]
    others: keep

default:
  n_timesteps: 1_000_000
  eval_episodes: 10
  n_envs: 4
  n_steps: 512
  batch_size: 128
  learning_rate: lin_5e-4
  ent_coef: 0.01
