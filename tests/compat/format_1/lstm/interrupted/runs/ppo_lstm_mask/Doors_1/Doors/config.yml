batch_size: 24
ent_coef: 0.01
learning_rate: 0.01
n_envs: 2
n_epochs: 1
n_steps: 24
n_timesteps: 192
policy: MlpLstmPolicy
policy_kwargs:
  net_arch:
  - 8
  lstm_hidden_size: 4
