# Trial 0.
tests.toys:Dial:
  n_timesteps: 10000000
  n_steps: 32
  batch_size: 32
  n_epochs: 1
  policy_kwargs: dict(net_arch=[8], activation_fn=nn.ReLU)
  env_kwargs:
    level: 8.42446218678246
