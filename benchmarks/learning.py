"""Whether the fused learner learns as the stock one does: ten seeds each, through the command line.

python -m benchmarks.learning [--seeds 10] [--plot docs/learning.png]

The runs go side by side, each kept to one core.
"""

import argparse
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
from stable_baselines3.common.monitor import load_results

from benchmarks.report import output_of, print_table
from vecmask.backends.cores import take_share, usable_cores

CASES = {
    "Taxi-v4": "--algo ppo_mask -n 100000",
    "CartPole-v1": "--algo ppo -n 60000",
}
LEARNERS = {"vecmask": "--learner auto", "stock": "--learner stock"}
POINTS = 20


def curve(env, learner, seed):
    """Seconds and mean episode reward, in each twentieth of the run's steps."""
    with tempfile.TemporaryDirectory() as logs:
        words = f"{CASES[env]} {LEARNERS[learner]} --env {env} --seed {seed} --vec-env dummy --eval-freq -1"
        output_of("train.py", *words.split(), "-f", logs)
        episodes = load_results(str(next(Path(logs).glob("*/*"))))
    steps = episodes["l"].cumsum()
    means = episodes.groupby((steps - 1) * POINTS // steps.max())[["t", "r"]].mean()
    return means.reindex(range(POINTS)).interpolate().to_numpy().T


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=10)
    parser.add_argument("--plot", default="docs/learning.png")
    args = parser.parse_args()
    with ThreadPoolExecutor(usable_cores()) as threads:
        take_share(1)
        runs = {
            (env, learner): [threads.submit(curve, env, learner, seed) for seed in range(args.seeds)]
            for learner in reversed(LEARNERS)
            for env in CASES
        }
    figure, axes = plt.subplots(2, len(CASES), figsize=(9, 5.6), sharey="col", layout="constrained")
    rows = []
    for env, (by_time, by_step) in zip(CASES, axes.T, strict=True):
        row, rewards = {"env": env}, {}
        for learner in LEARNERS:
            seconds, rewards[learner] = np.stack([run.result() for run in runs[env, learner]], 1)
            steps = (np.arange(POINTS) + 0.5) / POINTS * int(CASES[env].split()[3]) / 1000
            for plot, x in ((by_time, seconds.mean(0)), (by_step, steps)):
                plot.plot(x, rewards[learner].mean(0), label=learner)
                plot.fill_between(x, rewards[learner].min(0), rewards[learner].max(0), alpha=0.2)
            last = rewards[learner][:, -1]
            row[f"{learner}: reward"] = f"{last.mean():.1f} ± {last.std(ddof=1):.1f}"
            row[f"{learner}: seconds"] = f"{seconds[:, -1].mean():.1f}"
        ours, stock = rewards.values()
        overlaps = (ours.min(0) <= stock.max(0)) & (stock.min(0) <= ours.max(0))
        rows.append(row | {"points where the seeds overlap": f"{overlaps.sum()} of {POINTS}"})
        by_time.set(title=env, xlabel="seconds")
        by_step.set(xlabel="thousands of steps")
    for plot in axes[:, 0]:
        plot.set_ylabel("episode reward")
    axes[0, 0].legend(loc="lower right")
    figure.savefig(args.plot, dpi=90)
    print_table(rows)


if __name__ == "__main__":
    main()
