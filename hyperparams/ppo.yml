# The entries for Gymnasium's envs come from the installed rl-zoo3.

mpe/simple_spread-v4:
  n_timesteps: 600_000
  eval_episodes: 20
  n_envs: 8
  n_steps: 200
  batch_size: 480
  n_epochs: 8
  learning_rate: lin_1e-3
  gamma: 0.9
  ent_coef: 0.005
  normalize: {norm_obs: false}

mpe/simple_tag-v4:
  teams: {hunters: "adversary_*", prey: "agent_*"}
  # A prey that meets only good hunters learns to flee off the field, and does worse than random play.
  opponent: {hunters: [self, random, random]}
  n_timesteps: 600_000
  eval_episodes: 20
  n_envs: 8
  n_steps: 100
  batch_size: 200
  n_epochs: 6
  learning_rate: lin_1e-3
  gamma: 0.95
  ent_coef: 0.01
  normalize: {norm_obs: false}

atari/pong-v3:
  n_timesteps: 10_000_000
  n_envs: 4
  policy: CnnPolicy
  teams: {first: first_0, second: second_0}
  shared_policy: true
  env_kwargs: {max_cycles: 20_000}  # Frames. A game in which nobody serves would go on for ever.
  env_wrapper:
    - supersuit.max_observation_v0: {memory: 2}
    - supersuit.frame_skip_v0: {num_frames: 4}
    - supersuit.color_reduction_v0: {mode: B}
    - supersuit.resize_v1: {x_size: 84, y_size: 84}
    - supersuit.frame_stack_v1: {stack_size: 4}
    - supersuit.agent_indicator_v0
  n_steps: 128
  batch_size: 256
  n_epochs: 4
  learning_rate: lin_2.5e-4
  clip_range: lin_0.1
  ent_coef: 0.01
