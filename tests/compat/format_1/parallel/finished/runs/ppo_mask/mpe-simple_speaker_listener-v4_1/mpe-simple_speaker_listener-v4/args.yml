algo: ppo_mask
checkpoint_seconds: 180.0
conf_file: null
device: auto
entry: hyperparams/ppo_mask.yml, default
env: mpe/simple_speaker_listener-v4
env_kwargs:
  max_cycles: 6
eval_env_kwargs: null
eval_episodes: 2
eval_freq: 48
gym_packages:
- mpe2
hyperparams:
  n_envs: 1
  n_steps: 24
  batch_size: 24
  learning_rate: 0.01
  agent_identity: true
  n_epochs: 1
  policy_kwargs:
    net_arch:
    - 8
learner: auto
log_folder: runs
log_interval: -1
max_restarts: 0
n_eval_envs: 1
n_timesteps: 192
n_workers: null
num_threads: -1
resume: true
save_freq: -1
save_replay_buffer: false
seed: 1
slots_per_env: 2
step_timeout: null
tensorboard_log: ''
track: false
trained_agent: ''
truncate_last_trajectory: true
uuid: false
vec_env: dummy
verbose: 1
video: false
wandb_entity: null
wandb_group: null
wandb_project_name: sb3
wandb_tags: []
