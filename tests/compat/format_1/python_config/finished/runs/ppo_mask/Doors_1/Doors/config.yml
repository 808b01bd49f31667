batch_size: 24
clip_range: lin_0.2
env_wrapper:
- <run_path>.Halved
- gymnasium.wrappers.FlattenObservation
- gymnasium.wrappers.TimeLimit:
    max_episode_steps: 4
learning_rate: <function <lambda> at 0x7f4dec842a20>
n_envs: 2
n_epochs: 1
n_steps: 24
n_timesteps: 192
policy: MlpPolicy
policy_kwargs:
  net_arch:
  - 8
  activation_fn: !!python/name:torch.nn.ReLU ''
