tests.toys:Dial:
  n_timesteps: 64
  n_steps: 32
  batch_size: 32
  n_epochs: 1
  policy_kwargs: {net_arch: [8]}
  search:
    env_kwargs.level: {low: 1.0, high: 9.0}
    activation_fn: [nn.ReLU, nn.ELU]
    others: keep
