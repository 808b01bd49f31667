"""Whole training on envs with uneven steps, as a share of what workers that never wait would do.

python -m benchmarks.uneven
"""

import time
from functools import partial

from benchmarks.envs import Uneven
from benchmarks.report import print_table

# name: (env, n_envs, n_workers)
CASES = {
    "5% of steps take 4 ms of CPU, the rest 0.1 ms": (partial(Uneven, "cpu_seconds", 0.05, 1e-4, 4e-3), 4, 2),
    "10% of steps wait 20 ms, the rest 1 ms": (partial(Uneven, "wait_seconds", 0.1, 1e-3, 2e-2), 16, 16),
}


def share_of_limit(make, n_envs, n_workers, rollouts, seconds=6):
    import vecmask

    venv = vecmask.MaskedSubprocVecEnv([make] * n_envs, n_workers=n_workers)
    model = vecmask.MaskablePPO("MlpPolicy", venv, n_steps=256, n_epochs=1, seed=0)
    model.rollouts, start = rollouts, time.perf_counter()
    while (elapsed := time.perf_counter() - start) < seconds:
        model.learn(1, reset_num_timesteps=False)
    busy = sum(venv.get_attr("total"))
    venv.close()
    return busy / n_workers / elapsed


if __name__ == "__main__":
    print_table(
        [
            {"env": name, "envs, workers": f"{case[1]}, {case[2]}"}
            | {rollouts: f"{share_of_limit(*case, rollouts):.0%}" for rollouts in ("lockstep", "workers")}
            for name, case in CASES.items()
        ]
    )
