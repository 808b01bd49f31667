batch_size: 24
ent_coef: 0.01
frame_stack: 2
learning_rate: 0.01
n_envs: 2
n_epochs: 1
n_steps: 24
n_timesteps: 192
normalize: true
policy: MlpPolicy
policy_kwargs:
  net_arch:
  - 8
