agent_identity: true
batch_size: 24
ent_coef: 0.01
env_kwargs:
  max_cycles: 6
learning_rate: 0.01
n_envs: 1
n_epochs: 1
n_steps: 24
n_timesteps: 192
policy: MlpPolicy
policy_kwargs:
  net_arch:
  - 8
