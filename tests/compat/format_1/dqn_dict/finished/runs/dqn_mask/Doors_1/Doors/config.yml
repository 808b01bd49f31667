batch_size: 8
buffer_size: 200
double_q: true
env_kwargs:
  publish: obs
  name: action_mask
exploration_fraction: 0.2
learning_rate: lin_5e-4
learning_starts: 16
n_envs: 1
n_timesteps: 192
policy: MultiInputPolicy
policy_kwargs:
  net_arch:
  - 8
target_update_interval: 2000
