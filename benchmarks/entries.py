"""Train each tuned entry through the command line, and score it beside random legal play.

python -m benchmarks.entries [--seeds 3] [--only connect_four] [-- more flags for train.py]

One run at a time, so that its time is that of a quiet machine. The final model plays fresh episodes.
"""

import argparse
import sys
import tempfile
import time
from contextlib import closing
from pathlib import Path

import numpy as np

from benchmarks.report import output_of, print_table
from benchmarks.rivals import OneMoveAhead

# env, algorithm, flags, episodes to score
ENTRIES = (
    ("Taxi-v4", "ppo_mask", "-params n_envs:4", 1000),
    ("Taxi-v4", "dqn_mask", "", 1000),
    ("Knapsack-v1", "ppo_mask", "--vec-env envpool", 1000),
    ("TSP-v1", "ppo_mask", "--vec-env envpool", 1000),
    ("Game2048-v1", "ppo_mask", "--vec-env envpool", 200),
    ("classic/tictactoe-v3", "ppo_mask", "", 2000),
    ("classic/connect_four-v3", "ppo_mask", "", 1000),
    ("mpe/simple_spread-v4", "ppo", "", 200),
)


class AtRandom:
    def __init__(self):
        self.rng = np.random.default_rng(0)

    def predict(self, obs, action_masks=None, **_):
        return (action_masks * self.rng.random(action_masks.shape)).argmax(1), None


def score(folder, episodes, at_random=False, **options):
    import vecmask
    from vecmask.runs.replay import open_agent
    from vecmask.runs.saved import SavedRun

    run, path = SavedRun.at(folder)
    model, venv = open_agent(run, run.plan(8, {}, ()), path, seed=10**6, **options)
    with closing(venv):
        if at_random and not venv.has_attr("action_masks"):
            venv = vecmask.VecActionMasker(
                venv, lambda _, obs: np.ones((len(obs), model.action_space.n), bool)
            )
        result = vecmask.evaluate(AtRandom() if at_random else model, venv, episodes)
    assert result.illegal_actions == 0
    return result


def spell(values, form=".2f"):
    return f"{np.mean(values):{form}}" + f" ({min(values):{form}} to {max(values):{form}})" * (
        len(values) > 1
    )


def measure(env, algo, flags, episodes, seeds):
    results, rivals, seconds = [], [], []
    for seed in range(1, seeds + 1):
        with tempfile.TemporaryDirectory() as logs:
            start = time.perf_counter()
            output_of("train.py", "--algo", algo, "--env", env, "--seed", seed, "-f", logs, *flags)
            seconds.append(time.perf_counter() - start)
            (folder,) = Path(logs).glob("*/*")
            results.append(score(folder, episodes))
            if seed == 1:
                random = score(folder, min(episodes, 500), at_random=True)
            if "connect_four" in env:
                rivals.append(score(folder, 400, opponents=[OneMoveAhead]).mean_reward)
    row = {"env": env, "algorithm": algo, "score": spell([result.mean_reward for result in results])}
    row |= {"random play": f"{random.mean_reward:.2f}", "seconds": spell(seconds, ".0f")}
    if results[0].by_seat:
        lost = [np.mean([episode.outcome == "loss" for episode in result.episodes]) for result in results]
        row["games lost"] = spell(lost, ".1%")
    return row | ({"against one move ahead": spell(rivals)} if rivals else {})


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--only", nargs="*", default=[""])
    parser.add_argument("more", nargs="*")
    args = parser.parse_args()
    rows = []
    for env, algo, flags, episodes in ENTRIES:
        if any(word in f"{algo} {env}" for word in args.only):
            rows.append(measure(env, algo, [*flags.split(), *args.more], episodes, args.seeds))
            print(rows[-1], file=sys.stderr, flush=True)
    print_table(rows)
