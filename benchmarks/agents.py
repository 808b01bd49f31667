"""simple_spread with 8 envs, in env steps per second, side by side.

python -m benchmarks.agents
"""

import numpy as np
from mpe2 import simple_spread_v4

from benchmarks.report import print_table, side_by_side, take_turns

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


def main():
    rng = np.random.default_rng(0)
    steps = {"plain loop": plain_loop(), "SuperSuit": with_supersuit(), "MultiAgentVecEnv": with_vecmask()}
    steppers = {name: lambda f=step: f(rng.integers(5, size=(N_ENVS, 3))) for name, step in steps.items()}
    speeds = take_turns(steppers, seconds=15)
    print_table([side_by_side(speeds, N_ENVS, "MultiAgentVecEnv", "plain loop", "SuperSuit")])


if __name__ == "__main__":
    main()
