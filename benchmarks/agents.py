"""simple_spread with 8 envs, in env steps per second, side by side.

python -m benchmarks.agents
"""

import statistics
import time

import numpy as np
from mpe2 import simple_spread_v4

from benchmarks.report import print_table

N_ENVS = 8


def plain_loop():
    envs = [simple_spread_v4.parallel_env() for _ in range(N_ENVS)]
    for env in envs:
        env.reset()

    def step(actions):
        for env, row in zip(envs, actions, strict=True):
            env.step(dict(zip(env.agents, row, strict=True)))
            if not env.agents:
                env.reset()

    return step


def with_supersuit():
    import supersuit

    venv = supersuit.concat_vec_envs_v1(
        supersuit.pettingzoo_env_to_vec_env_v1(simple_spread_v4.parallel_env()), N_ENVS, num_cpus=2
    )
    venv.reset()
    return lambda actions: venv.step(actions.ravel())


def with_vecmask():
    from vecmask import MultiAgentVecEnv

    venv = MultiAgentVecEnv([simple_spread_v4.parallel_env] * N_ENVS)
    venv.reset()
    return lambda actions: venv.step(dict(zip(venv.possible_agents, actions.T, strict=True)))


def main(rounds=9, steps=200):
    steppers = {
        "plain loop": plain_loop(),
        "SuperSuit, 2 processes": with_supersuit(),
        "MultiAgentVecEnv": with_vecmask(),
    }
    actions, speeds = (
        np.random.default_rng(0).integers(5, size=(steps, N_ENVS, 3)),
        {name: [] for name in steppers},
    )
    for _ in range(rounds):
        for name, step in steppers.items():
            start = time.perf_counter()
            for batch in actions:
                step(batch)
            speeds[name].append(steps * N_ENVS / (time.perf_counter() - start))
    loop, supersuit, ours = medians = [statistics.median(values) for values in speeds.values()]
    row = {name: f"{speed:,.0f}" for name, speed in zip(speeds, medians, strict=True)}
    print_table(
        [row | {"over the loop": f"{ours / loop:.2f}x", "over SuperSuit": f"{ours / supersuit:.2f}x"}]
    )


if __name__ == "__main__":
    main()
