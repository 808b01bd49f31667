allow_nonfinite_obs: true
baselines:
- !!python/name:tests.compat.plant.shortest ''
- random
batch_size: 24
callback: tests.compat.plant.Interrupt
ent_coef: 0.003
eval_episodes: 32
gae_lambda: 0.9
learning_rate: 0.01
metrics:
- cost
n_envs: 2
n_epochs: 1
n_steps: 24
n_timesteps: 192
normalize: true
policy: SetPolicy
policy_kwargs:
  net_arch:
  - 8
search:
  learning_rate:
  - lin_3e-4
  - lin_1e-3
  - lin_3e-3
  - lin_6e-3
  gamma:
  - 0.95
  - 0.99
  - 1.0
  gae_lambda:
    low: 0.6
    high: 1.0
  ent_coef:
    low: 0.0001
    high: 0.03
    log: true
  n_epochs:
  - 2
  - 3
  - 5
  batch_size:
  - 128
  - 256
  - 512
  policy_kwargs.net_arch:
  - - 32
  - - 32
    - 32
  - - 64
    - 64
  - - 48
    - 48
    - 48
  others: keep
