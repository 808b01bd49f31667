"""Train each tuned entry through the command line, and score it beside random legal play.

python -m benchmarks.entries [--seeds 3] [--only tictactoe] [-- more flags for train.py]

The runs go side by side, each kept to one core. The final model then plays fresh episodes.
The column `diagnoses` names each check that spoke during a run. For these entries it must be none.
"""

import argparse
import json
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import gymnasium as gym
import numpy as np

from benchmarks.report import output_of, print_table
from vecmask.backends.cores import take_share, usable_cores

# env, algorithm, flags, episodes to score
ENTRIES = (
    ("Taxi-v4", "ppo_mask", "-params n_envs:4", 1000),
    ("Taxi-v4", "dqn_mask", "", 1000),
    ("Game2048-v1", "ppo_mask", "--vec-env envpool", 200),
    ("classic/tictactoe-v3", "ppo_mask", "", 2000),
    ("mpe/simple_spread-v4", "ppo", "", 200),
)


def score(folder, episodes, at_random=False):
    import vecmask
    from vecmask.preflight.stages import plan_to_play
    from vecmask.run.opening import open_with_envs
    from vecmask.run.run import locate_run

    run, path = locate_run(folder)
    model, venv = open_with_envs(run, plan_to_play(run.config_to_play(8, {}, ())), path, seed=10**6)
    with closing(venv):
        result = vecmask.evaluate("random" if at_random else model, venv, episodes)
    assert result.illegal_actions == 0
    return result


def over_all_taxi_starts(folder):
    """The final model's exact mean reward, from Taxi's table of transitions. The optimum is 7.93."""
    import vecmask

    agent, taxi = vecmask.load(folder), gym.make("Taxi-v4").unwrapped
    starts = np.flatnonzero(taxi.initial_state_distrib)
    total = 0
    for state in starts:
        for _ in range(200):
            action, _ = agent.predict(state, action_masks=taxi.action_mask(state))
            ((_, state, reward, has_ended),) = taxi.P[state][int(action)]
            total += reward
            if has_ended:
                break
    return total / len(starts)


def spell(values, form=".2f"):
    return f"{np.mean(values):{form}}" + f" ({min(values):{form}} to {max(values):{form}})" * (
        len(values) > 1
    )


def train(logs, env, algo, flags, seed):
    """The run's folder, and the whole command's seconds."""
    start, logs = time.perf_counter(), tempfile.mkdtemp(dir=logs)
    output_of("train.py", "--algo", algo, "--env", env, "--seed", seed, "-f", logs, *flags)
    return next(Path(logs).glob("*/*")), time.perf_counter() - start


def diagnoses(folders):
    records = (json.loads((folder / "run.json").read_text()) for folder in folders)
    found = [f"{one['check']} (seed {record['seed']})" for record in records for one in record["diagnoses"]]
    return ", ".join(found) or "none"


def measure(env, algo, episodes, runs):
    folders, seconds = zip(*runs, strict=True)
    results, random = [score(folder, episodes) for folder in folders], score(folders[0], 500, at_random=True)
    row = {"env": env, "algorithm": algo, "score": spell([result.mean_reward for result in results])}
    row |= {"random play": f"{random.mean_reward:.2f}", "seconds": spell(seconds, ".0f")}
    row["diagnoses"] = diagnoses(folders)
    if env == "Taxi-v4":
        row["over all starts"] = spell([over_all_taxi_starts(folder) for folder in folders])
    if results[0].by_seat:
        lost = [np.mean([episode.outcome == "loss" for episode in result.episodes]) for result in results]
        row["games lost"] = spell(lost, ".1%")
    return row


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--only", nargs="*", default=[""])
    parser.add_argument("more", nargs="*")
    args = parser.parse_args()
    chosen = [entry for entry in ENTRIES if any(word in f"{entry[1]} {entry[0]}" for word in args.only)]
    with tempfile.TemporaryDirectory() as logs:
        with ThreadPoolExecutor(usable_cores()) as threads:
            take_share(1)
            started = [
                [
                    threads.submit(train, logs, env, algo, [*flags.split(), *args.more], seed + 1)
                    for seed in range(args.seeds)
                ]
                for env, algo, flags, _ in chosen
            ]
        print_table(
            [
                measure(env, algo, episodes, [run.result() for run in runs])
                for (env, algo, _, episodes), runs in zip(chosen, started, strict=True)
            ]
        )
