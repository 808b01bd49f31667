"""Env steps with masks per second, for each backend, side by side.

python -m benchmarks.transport [--seconds 5] [--only taxi]
"""

import argparse
from functools import partial

import gymnasium as gym
import numpy as np

from benchmarks import envs
from benchmarks.report import print_table, side_by_side, take_turns

# name: (env, the same env as the stock classes need it, n_envs, n_workers, the peer to compare with)
CASES = {
    "Taxi-v4, 4 envs": (envs.taxi, envs.taxi_with_glue, 4, None, "SubprocVecEnv"),
    "free env, 16 envs": (envs.Synthetic, None, 16, None, "SubprocVecEnv"),
    "84x84x4 frames, 16 envs": (
        partial(envs.Synthetic, (84, 84, 4), np.uint8),
        None,
        16,
        None,
        "SubprocVecEnv",
    ),
    "200 us of CPU, 16 envs": (partial(envs.Synthetic, cpu_seconds=200e-6), None, 16, None, "DummyVecEnv"),
    "10 ms wait, 8 envs, 8 workers": (
        partial(envs.Synthetic, wait_seconds=0.01),
        None,
        8,
        8,
        "SubprocVecEnv",
    ),
}


def backends(make, make_stock, n_envs, n_workers):
    """Each backend with the call that gets its masks."""
    # Imported here: workers import this module again, and should not pay for torch.
    from sb3_contrib.common.maskable.utils import get_action_masks
    from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv

    from vecmask import MaskedDummyVecEnv, MaskedSubprocVecEnv

    stock = [make_stock or make] * n_envs
    same_step = gym.vector.AutoresetMode.SAME_STEP
    return {
        "DummyVecEnv": (DummyVecEnv(stock), get_action_masks),
        "SubprocVecEnv": (SubprocVecEnv(stock, "fork"), get_action_masks),
        "AsyncVectorEnv": (
            gym.vector.AsyncVectorEnv(stock, context="fork", autoreset_mode=same_step),
            lambda venv: np.stack(venv.call("action_masks")),
        ),
        "MaskedDummyVecEnv": (MaskedDummyVecEnv([make] * n_envs), lambda venv: venv.action_masks()),
        "MaskedSubprocVecEnv": (
            MaskedSubprocVecEnv([make] * n_envs, n_workers=n_workers),
            lambda venv: venv.action_masks(),
        ),
    }


def play_first_legal(venv, get_masks):
    venv.step(get_masks(venv).argmax(axis=1))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=5.0)
    parser.add_argument("--only", default="")
    args = parser.parse_args()
    rows = []
    for case, (make, make_stock, n_envs, n_workers, peer) in CASES.items():
        if args.only.lower() not in case.lower():
            continue
        contenders = backends(make, make_stock, n_envs, n_workers)
        for venv, _ in contenders.values():
            venv.reset()
        steppers = {name: partial(play_first_legal, *contender) for name, contender in contenders.items()}
        speeds = take_turns(steppers, args.seconds)
        for venv, _ in contenders.values():
            venv.close()
        rows.append({"case": case} | side_by_side(speeds, n_envs, "MaskedSubprocVecEnv", peer))
    print_table(rows)


if __name__ == "__main__":
    main()
