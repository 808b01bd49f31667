"""Whole training in steps per second: the masked recurrent and off-policy learners beside the stock ones.

python -m benchmarks.beyond_ppo

Both sides have the same settings, SB3's defaults, on a dummy backend. The stock classes ignore the masks.
"""

import json
import sys
import time

from benchmarks import envs
from benchmarks.report import measured_by, print_table

# name: (env, n_envs, recurrent, steps)
CASES = {
    "LSTM, CartPole-v1": (envs.MaskedCartPole, 4, True, 2048),
    "LSTM, Taxi-v4": (envs.taxi, 4, True, 1024),
    "LSTM, episodes of 4 to 9 steps": (envs.lenient_corridor, 4, True, 2048),
    "DQN, CartPole-v1": (envs.MaskedCartPole, 1, False, 10_000),
    "DQN, Taxi-v4": (envs.taxi, 1, False, 10_000),
    "DQN, Taxi-v4, 4 envs": (envs.taxi, 4, False, 30_000),
}


def measure(case, library, threads):
    import sb3_contrib
    import stable_baselines3
    import torch
    from stable_baselines3.common.vec_env import DummyVecEnv

    import vecmask

    make, n_envs, recurrent, steps = CASES[case]
    torch.set_num_threads(int(threads))
    if library == "stock":
        backend, classes = DummyVecEnv, (stable_baselines3.DQN, sb3_contrib.RecurrentPPO)
    else:
        backend, classes = vecmask.MaskedDummyVecEnv, (vecmask.MaskableDQN, vecmask.MaskableRecurrentPPO)
    model = classes[recurrent](
        "MlpLstmPolicy" if recurrent else "MlpPolicy", backend([make] * n_envs), seed=0
    )
    start = time.perf_counter()
    return model.learn(steps).num_timesteps / (time.perf_counter() - start)


def main(only=""):
    rows = []
    for case in (case for case in CASES if only in case):
        stock, ours = (
            max(measured_by("benchmarks.beyond_ppo", case, library, threads) for threads in (1, 2))
            for library in ("stock", "vecmask")
        )
        rows.append(
            {
                "case": case,
                "stock": f"{stock:,.0f}",
                "vecmask": f"{ours:,.0f}",
                "ratio": f"{ours / stock:.1f}x",
            }
        )
    print_table(rows)


if __name__ == "__main__":
    if len(sys.argv) == 4:
        print(json.dumps(measure(*sys.argv[1:])))
    else:
        main(*sys.argv[1:])
