algo: ppo_mask
checkpoint_seconds: 180.0
conf_file: null
device: auto
entry: hyperparams/ppo_mask.yml, default
env: tests.compat.plant:Jobs
env_kwargs: null
eval_env_kwargs: null
eval_episodes: 4
eval_freq: 48
exp_id: null
first_rank: 0
grid_point: {}
gym_packages: []
hyperparams:
  n_envs: 2
  n_steps: 24
  batch_size: 24
  learning_rate: 0.01
  n_epochs: 1
  policy_kwargs:
    net_arch:
    - 8
  callback: tests.compat.plant.Interrupt
keeps_boxes: false
learner: auto
left_open:
- n_eval_envs
log_folder: runs
log_interval: -1
max_restarts: 0
n_eval_envs: 1
n_timesteps: 192
n_workers: null
name: longer
num_threads: -1
ray_address: null
resume: true
rollouts: auto
save_freq: -1
save_replay_buffer: false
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
