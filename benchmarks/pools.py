"""Pong with 8 envs, in env steps per second, side by side.

python -m benchmarks.pools
"""

import numpy as np

from benchmarks.report import print_table, side_by_side, take_turns

N_ENVS = 8


def contenders():
    import ale_py  # noqa: F401
    import envpool
    from stable_baselines3.common.env_util import make_atari_env
    from stable_baselines3.common.vec_env import SubprocVecEnv, VecFrameStack

    from vecmask import EnvPoolVecEnv

    forked = {"vec_env_cls": SubprocVecEnv, "vec_env_kwargs": {"start_method": "fork"}}
    return {
        "SubprocVecEnv": VecFrameStack(make_atari_env("PongNoFrameskip-v4", N_ENVS, **forked), 4),
        "bare EnvPool": envpool.make_gymnasium(
            "Pong-v5", num_envs=N_ENVS, episodic_life=True, reward_clip=True
        ),
        "EnvPoolVecEnv": EnvPoolVecEnv("Pong-v5", N_ENVS),
    }


def main():
    venvs, rng = contenders(), np.random.default_rng(0)
    for venv in venvs.values():
        venv.reset()
    steppers = {name: lambda v=venv: v.step(rng.integers(6, size=N_ENVS)) for name, venv in venvs.items()}
    speeds = take_turns(steppers, seconds=15)
    print_table([side_by_side(speeds, N_ENVS, "EnvPoolVecEnv", "bare EnvPool", "SubprocVecEnv")])


if __name__ == "__main__":
    main()
