"""The off-policy learners' whole training in steps per second, each contender in a fresh process.

python -m benchmarks.off_policy [--rltools PYTHON] [--only sac]
python -m benchmarks.off_policy --learning

The settings are SB3's defaults: minibatches of 256, and one update for each step of the envs. PYTHON is
that of a venv with `rltools[mkl]` and Gymnasium. The case with HER needs gymnasium-robotics.
"""

import argparse
import json
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from importlib.util import find_spec

import gymnasium as gym
import numpy as np

from benchmarks.report import measured_by, print_table

GOAL_ENV = "gymnasium_robotics:PointMaze_UMaze-v3"
CASES = [(algo, width, "Pendulum-v1") for algo in ("SAC", "TD3", "TQC") for width in (64, 256)]
CASES += [("DQN", 64, "CartPole-v1"), ("TQC", 64, GOAL_ENV)]
STEPS_OF_LEARNING = 4000


def build(library, algo, width, env, **settings):
    import sb3_contrib
    import stable_baselines3
    from stable_baselines3.common.monitor import Monitor
    from stable_baselines3.common.vec_env import DummyVecEnv

    import vecmask

    stock = sb3_contrib if algo == "TQC" else stable_baselines3
    cls = getattr(vecmask if library == "vecmask" else stock, algo)
    settings = {"seed": 0, "device": "cpu", "policy_kwargs": {"net_arch": [width, width]}} | settings
    if env == GOAL_ENV:
        settings |= {"replay_buffer_class": stable_baselines3.HerReplayBuffer, "learning_starts": 1220}
    backend = partial(vecmask.MaskedDummyVecEnv, action_mask="none") if library == "vecmask" else DummyVecEnv
    venv = backend([lambda: Monitor(gym.make(env))] * (4 if env == GOAL_ENV else 1))
    return cls("MultiInputPolicy" if env == GOAL_ENV else "MlpPolicy", venv, **settings)


def speed_of(model, seconds):
    """After the warm-up, a few steps tell how many will fill the time."""
    model.learn(model.learning_starts + 20)
    steps = 40
    for _ in range(2):
        start = time.perf_counter()
        model.learn(steps, reset_num_timesteps=False)
        speed = steps / (time.perf_counter() - start)
        steps = 4 * int(speed * seconds / 4 + 1)
    return speed


def speed_of_rltools(width, seconds):
    """With SB3's settings. Compiling is not timed."""
    import rltools

    def make():
        return gym.wrappers.RescaleAction(gym.make("Pendulum-v1"), np.float32(-1), np.float32(1))

    sizes = {"ACTOR_HIDDEN_DIM": width, "CRITIC_HIDDEN_DIM": width, "EPISODE_STEP_LIMIT": 200}
    batches = {"ACTOR_BATCH_SIZE": 256, "CRITIC_BATCH_SIZE": 256}
    state = rltools.SAC(make, enable_evaluation=False, STEP_LIMIT=10**6, **sizes, **batches).State(0)
    for _ in range(300):
        state.step()
    steps, start = 0, time.perf_counter()
    while (elapsed := time.perf_counter() - start) < seconds:
        state.step()
        steps += 1
    return steps / elapsed


def curve_of(library, seed):
    """The mean reward of each fifth of SAC's training on Pendulum, with the zoo's learning rate."""
    model = build(library, "SAC", 64, "Pendulum-v1", seed=seed, learning_rate=1e-3).learn(STEPS_OF_LEARNING)
    return np.reshape([episode["r"] for episode in model.ep_info_buffer], (5, -1)).mean(1).tolist()


def measure_one(args):
    library, algo, width, env, number = args.one
    if library == "rltools":
        return speed_of_rltools(int(width), args.seconds)
    import torch

    torch.set_num_threads(1 if args.learning else int(number))
    if args.learning:
        return curve_of(library, int(number))
    return speed_of(build(library, algo, int(width), env), args.seconds)


def compare_learning():
    rows = []
    for library in ("stock", "vecmask"):
        words = "benchmarks.off_policy", "--learning", "--one", library, *CASES[0]
        with ThreadPoolExecutor(2) as threads:
            jobs = [threads.submit(measured_by, *words, seed) for seed in range(10)]
        curves = np.array([job.result() for job in jobs])
        cells = [f"{part.mean():.0f} ± {part.std(ddof=1):.0f}" for part in curves.T]
        ends = range(STEPS_OF_LEARNING // 5, STEPS_OF_LEARNING + 1, STEPS_OF_LEARNING // 5)
        rows.append({"reward up to step": library, **dict(zip(map(str, ends), cells, strict=True))})
    return rows


def compare_speed(args):
    rows = []
    for case in CASES:
        name = "{}, nets of {}, {}".format(*case)
        if args.only.lower() not in name.lower() or (
            GOAL_ENV in case and not find_spec("gymnasium_robotics")
        ):
            continue

        def speed(library, threads, case=case, **options):
            words = "--seconds", args.seconds, "--one", library, *case, threads
            return measured_by("benchmarks.off_policy", *words, **options)

        turns = [partial(speed, library, threads) for library in ("stock", "vecmask") for threads in (1, 2)]
        if args.rltools and case[0] == "SAC":
            turns.append(partial(speed, "rltools", 1, python=args.rltools))
        medians = np.median([[turn() for turn in turns] for _ in range(args.rounds)], axis=0)
        stock, (alone, ours, *peers) = max(medians[:2]), medians[2:]
        row = {"case": name, "stock": f"{stock:,.0f}", "vecmask, one core": f"{alone:,.0f}"}
        row |= {"vecmask": f"{ours:,.0f}", "over stock": f"{ours / stock:.1f}x", "RLtools": ""}
        for theirs in peers:
            row["RLtools"] = f"{theirs:,.0f} ({ours / theirs:.1f}x)"
        rows.append(row)
    return rows


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=3.0)
    parser.add_argument("--rounds", type=int, default=1, help="The median of so many counts.")
    parser.add_argument("--rltools")
    parser.add_argument("--only", default="")
    parser.add_argument("--learning", action="store_true", help="ten seeds of each learner, by step")
    parser.add_argument("--one", nargs=5, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.one:
        print(json.dumps(measure_one(args)))
    else:
        print_table(compare_learning() if args.learning else compare_speed(args))


if __name__ == "__main__":
    main()
