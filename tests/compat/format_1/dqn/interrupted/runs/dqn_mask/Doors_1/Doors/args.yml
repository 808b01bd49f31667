algo: dqn_mask
checkpoint_seconds: 180.0
conf_file: null
device: auto
entry: hyperparams/dqn_mask.yml, default
env: tests.toys:Doors
env_kwargs: null
eval_env_kwargs: null
eval_episodes: 2
eval_freq: 48
gym_packages: []
hyperparams:
  buffer_size: 200
  learning_starts: 16
  batch_size: 8
  n_envs: 1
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
save_replay_buffer: true
seed: 1
slots_per_env: 1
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
