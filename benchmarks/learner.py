"""Whole training in steps per second: 4 envs, SB3's default settings, each contender in a fresh process.

python -m benchmarks.learner [--sbx PYTHON] [--rltools PYTHON] [--only taxi]

Each PYTHON is that of a venv with that library and Gymnasium.
"""

import argparse
import json
import time
from functools import partial
from itertools import product

import gymnasium as gym
import numpy as np

from benchmarks import envs
from benchmarks.report import measured_by, print_table, side_by_side

CARTPOLE, PENDULUM = partial(gym.make, "CartPole-v1"), partial(gym.make, "Pendulum-v1")
WIDE = {"batch_size": 256, "policy_kwargs": {"net_arch": [256, 256]}}
CNN = {"policy": "CnnPolicy", "n_steps": 128, "batch_size": 128, "n_epochs": 4}
RLTOOLS_CASE = "Pendulum-v1, ReLU"
# name: (env, the same env as the stock classes need it, masked, settings)
CASES = {
    "CartPole-v1": (CARTPOLE, None, False, {}),
    "CartPole-v1, masked": (envs.MaskedCartPole, None, True, {}),
    "Taxi-v4, masked": (envs.taxi, envs.taxi_with_glue, True, {}),
    "Pendulum-v1": (PENDULUM, None, False, {}),
    RLTOOLS_CASE: (PENDULUM, None, False, {}),
    "net 256x256, minibatch 256": (CARTPOLE, None, False, WIDE),
    "Pendulum-v1, gSDE": (PENDULUM, None, False, {"use_sde": True, "sde_sample_freq": 4}),
    "Pendulum-v1, gSDE, normalised": (PENDULUM, None, False, {"use_sde": True, "sde_sample_freq": 4}),
    "torch path: CNN": (partial(envs.Synthetic, (4, 84, 84), np.uint8), None, True, CNN),
}


def build(case, library, backend, threads):
    import stable_baselines3
    import torch
    from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecNormalize

    make, make_stock, masked, settings = CASES[case]
    settings = {"policy": "MlpPolicy", "seed": 0, "device": "cpu"} | settings
    if case == RLTOOLS_CASE:
        settings["policy_kwargs"] = {"activation_fn": torch.nn.ReLU}
    torch.set_num_threads(threads)
    layer = VecNormalize if "normalised" in case else lambda venv: venv
    if library == "vecmask":
        import vecmask

        venv = (vecmask.MaskedDummyVecEnv if backend == "dummy" else vecmask.MaskedSubprocVecEnv)([make] * 4)
        return (vecmask.MaskablePPO if masked else vecmask.PPO)(env=layer(venv), **settings)
    env_fns = [make_stock or make] * 4
    venv = DummyVecEnv(env_fns) if backend == "dummy" else SubprocVecEnv(env_fns, "fork")
    if library == "sbx":
        import sbx

        return sbx.PPO(env=venv, **settings)
    import sb3_contrib

    return (sb3_contrib.MaskablePPO if masked else stable_baselines3.PPO)(env=layer(venv), **settings)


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


def compare_cnn(rounds=8):
    """In one process and rollout by rollout, since the gap is smaller than that between two processes."""
    models = {library: build("torch path: CNN", library, "dummy", 2) for library in ("stock", "vecmask")}
    steps = CNN["n_steps"] * 4
    speeds = {library: [] for library in models}
    for _ in range(rounds):
        for library, model in models.items():
            began = time.perf_counter()
            model.learn(steps, reset_num_timesteps=False)
            speeds[library].append(1 / (time.perf_counter() - began))
    return side_by_side(speeds, steps, "vecmask", "stock")


def measure_rltools(seconds):
    """With SB3's settings, less gradient clipping, which it lacks. Compiling is not timed."""
    import rltools

    def make():
        return gym.wrappers.RescaleAction(PENDULUM(), np.float32(-1), np.float32(1))

    sizes = {"N_ENVIRONMENTS": 4, "ON_POLICY_RUNNER_STEPS_PER_ENV": 2048, "EPISODE_STEP_LIMIT": 200}
    settings = {"OPTIMIZER_ALPHA": 3e-4, "ACTION_ENTROPY_COEFFICIENT": 0.0, "INITIAL_ACTION_STD": 1.0}
    state = rltools.PPO(make, enable_evaluation=False, TOTAL_STEP_LIMIT=10**8, **sizes, **settings).State(0)
    steps, start = 0, time.perf_counter()
    while (elapsed := time.perf_counter() - start) < seconds:
        state.step()
        steps += 4 * 2048
    return steps / elapsed, 0


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=8.0)
    parser.add_argument("--rounds", type=int, default=1, help="The contenders take turns. The median counts.")
    parser.add_argument("--cnn", action="store_true", help="only the CNN, in alternating rollouts")
    parser.add_argument("--sbx")
    parser.add_argument("--rltools")
    parser.add_argument("--only", default="")
    parser.add_argument("--one", nargs=4, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.cnn:
        print_table([compare_cnn()])
        return
    if args.one:
        case, library, backend, threads = args.one
        if library == "rltools":
            print(json.dumps(measure_rltools(args.seconds)))
        else:  # JAX compiles in its first rollout, which a long run would not notice.
            model = build(case, library, backend, int(threads))
            print(json.dumps(measure(model, args.seconds, warm_up=library == "sbx")))
        return

    def best(case, library, backend, **options):
        words = "--seconds", args.seconds, "--one", case, library, backend
        threads = (1,) if library in ("sbx", "rltools") else (1, 2)
        return max(measured_by("benchmarks.learner", *words, count, **options) for count in threads)

    rows = []
    for case in (case for case in CASES if args.only.lower() in case.lower()):
        contenders = list(product(("stock", "vecmask"), ("dummy", "subproc")))
        rounds = [[best(case, *contender) for contender in contenders] for _ in range(args.rounds)]
        speeds = dict(zip(map(", ".join, contenders), map(tuple, np.median(rounds, axis=0)), strict=True))
        stock = max(speeds["stock, dummy"], speeds["stock, subproc"])[0]
        if args.sbx and not CASES[case][3]:
            speeds["SBX, no masks"] = best(case, "sbx", "dummy", python=args.sbx)
        if args.rltools and case == RLTOOLS_CASE:
            speeds["RLtools"] = best(case, "rltools", "dummy", python=args.rltools)
        row = {"case": case} | {name: f"{speed:,.0f}" for name, (speed, _) in speeds.items()}
        row["over stock"] = ", ".join(
            f"{speeds[f'vecmask, {on}'][0] / stock:.1f}x" for on in ("dummy", "subproc")
        )
        rows.append(row | {"in the update": f"{speeds['vecmask, subproc'][1]:.0%}"})
    print_table(rows)


if __name__ == "__main__":
    main()
