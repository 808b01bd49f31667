"""Pong with 8 envs, in env steps per second, side by side.

python -m benchmarks.pools
"""

import statistics
import time

import numpy as np

from benchmarks.report import print_table

N_ENVS = 8


def contenders():
    import ale_py  # noqa: F401
    import envpool
    from stable_baselines3.common.env_util import make_atari_env
    from stable_baselines3.common.vec_env import SubprocVecEnv, VecFrameStack

    from vecmask import EnvPoolVecEnv

    forked = {"vec_env_cls": SubprocVecEnv, "vec_env_kwargs": {"start_method": "fork"}}
    return {
        "SubprocVecEnv, SB3's wrappers": VecFrameStack(
            make_atari_env("PongNoFrameskip-v4", N_ENVS, **forked), 4
        ),
        "bare EnvPool": envpool.make_gymnasium(
            "Pong-v5", num_envs=N_ENVS, episodic_life=True, reward_clip=True
        ),
        "EnvPoolVecEnv": EnvPoolVecEnv("Pong-v5", N_ENVS),
    }


def main(rounds=5, steps=300):
    venvs, actions = contenders(), np.random.default_rng(0).integers(6, size=(steps, N_ENVS))
    speeds = {name: [] for name in venvs}
    for venv in venvs.values():
        venv.reset()
    for _ in range(rounds):
        for name, venv in venvs.items():
            start = time.perf_counter()
            for batch in actions:
                venv.step(batch)
            speeds[name].append(actions.size / (time.perf_counter() - start))
    stock, bare, ours = medians = [statistics.median(values) for values in speeds.values()]
    row = {name: f"{speed:,.0f}" for name, speed in zip(speeds, medians, strict=True)}
    print_table([row | {"of bare": f"{ours / bare:.0%}", "over SubprocVecEnv": f"{ours / stock:.2f}x"}])


if __name__ == "__main__":
    main()
