"""Whole training in steps per second: 4 envs, SB3's default settings, each contender in a fresh process.

python -m benchmarks.learner [--sbx PYTHON_OF_A_VENV_WITH_SBX] [--only taxi]
"""

import argparse
import json
import time
from functools import partial

import gymnasium as gym
import numpy as np

from benchmarks import envs
from benchmarks.report import measured_by, print_table

CARTPOLE, PENDULUM = partial(gym.make, "CartPole-v1"), partial(gym.make, "Pendulum-v1")
WIDE = {"batch_size": 256, "policy_kwargs": {"net_arch": [256, 256]}}
CNN = {"policy": "CnnPolicy", "n_steps": 128, "batch_size": 128, "n_epochs": 4}
# name: (env, the same env as the stock classes need it, masked, settings)
CASES = {
    "CartPole-v1": (CARTPOLE, None, False, {}),
    "CartPole-v1, masked": (envs.MaskedCartPole, None, True, {}),
    "Taxi-v4, masked": (envs.taxi, envs.taxi_with_glue, True, {}),
    "Pendulum-v1": (PENDULUM, None, False, {}),
    "net 256x256, minibatch 256": (CARTPOLE, None, False, WIDE),
    "torch path: gSDE": (PENDULUM, None, False, {"use_sde": True}),
    "torch path: CNN": (partial(envs.Synthetic, (4, 84, 84), np.uint8), None, True, CNN),
}


def build(case, library, backend, threads):
    import stable_baselines3
    import torch
    from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv

    make, make_stock, masked, settings = CASES[case]
    settings = {"policy": "MlpPolicy", "seed": 0, "device": "cpu"} | settings
    torch.set_num_threads(threads)
    if library == "vecmask":
        import vecmask

        venv = (vecmask.MaskedDummyVecEnv if backend == "dummy" else vecmask.MaskedSubprocVecEnv)([make] * 4)
        return (vecmask.MaskablePPO if masked else vecmask.PPO)(env=venv, **settings)
    env_fns = [make_stock or make] * 4
    venv = DummyVecEnv(env_fns) if backend == "dummy" else SubprocVecEnv(env_fns, "fork")
    if library == "sbx":
        import sbx

        return sbx.PPO(env=venv, **settings)
    import sb3_contrib

    return (sb3_contrib.MaskablePPO if masked else stable_baselines3.PPO)(env=venv, **settings)


def measure(model, seconds, warm_up):
    """Whole rollouts with their updates, and the share of the time that the updates took."""
    rollout, train, updating = model.n_steps * model.n_envs, model.train, [0.0]
    if warm_up:
        model.learn(rollout)

    def timed_train():
        began = time.perf_counter()
        train()
        updating[0] += time.perf_counter() - began

    model.train, steps, start = timed_train, 0, time.perf_counter()
    while (elapsed := time.perf_counter() - start) < seconds:
        model.learn(rollout, reset_num_timesteps=False)
        steps += rollout
    model.env.close()
    return steps / elapsed, updating[0] / elapsed


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=4.0)
    parser.add_argument("--sbx")
    parser.add_argument("--only", default="")
    parser.add_argument("--one", nargs=4, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.one:
        case, library, backend, threads = args.one
        # JAX compiles in its first rollout, which a long run would not notice.
        print(
            json.dumps(measure(build(case, library, backend, int(threads)), args.seconds, library == "sbx"))
        )
        return

    def best(case, library, backend, **options):
        words = "--seconds", args.seconds, "--one", case, library, backend
        threads = (1,) if library == "sbx" else (1, 2)
        return max(measured_by("benchmarks.learner", *words, count, **options) for count in threads)

    rows = []
    for case in (case for case in CASES if args.only.lower() in case.lower()):
        speeds = {
            f"{library}, {backend}": best(case, library, backend)
            for library in ("stock", "vecmask")
            for backend in ("dummy", "subproc")
        }
        stock = max(speeds["stock, dummy"], speeds["stock, subproc"])[0]
        if args.sbx and not CASES[case][3]:
            speeds["SBX, no masks"] = best(case, "sbx", "dummy", python=args.sbx)
        row = {"case": case} | {name: f"{speed:,.0f}" for name, (speed, _) in speeds.items()}
        row["over stock"] = ", ".join(
            f"{speeds[f'vecmask, {on}'][0] / stock:.1f}x" for on in ("dummy", "subproc")
        )
        rows.append(row | {"in the update": f"{speeds['vecmask, dummy'][1]:.0%}"})
    print_table(rows)


if __name__ == "__main__":
    main()
