batch_size: 24
callback: '<tests.compat.plant.Interrupt object #04036c78>'
ent_coef: 0.01
env_kwargs:
  tariff: '<__main__.Tariff object #ad661fc0>'
eval_episodes: 10
learning_rate: 0.01
n_envs: 2
n_epochs: 1
n_steps: 24
n_timesteps: 192
policy: MlpPolicy
policy_kwargs:
  net_arch:
  - 8
