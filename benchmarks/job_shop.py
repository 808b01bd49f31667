"""Train on examples/job_shop.py, and draw the learning curve and two schedules.

python -m benchmarks.job_shop [--plot docs/job-shop.png] [--run FOLDER]
python -m benchmarks.job_shop --fit

The schedules are of the held-out instance on which the agent's lead is the median one.
"""

import argparse
import json
import tempfile

import matplotlib.pyplot as plt
import numpy as np

import vecmask
from benchmarks.entries import train
from benchmarks.report import output_of
from examples.job_shop import JobShop, quick_and_urgent

RULES = {"quick_and_urgent": "black", "fitted_weights": "tab:red", "shortest_time": "grey"}
"""With their colours."""
EPISODES = 500


def schedule(pick, seed):
    """The job, machine, start and length of each operation."""
    env, is_over = JobShop(), False
    obs, _ = env.reset(seed=seed)
    while not is_over:
        job, machine = pick(obs, env.action_masks())
        yield job, machine, env.now, env.next_times[job, machine]
        obs, _, is_over, _, _ = env.step((job, machine))


def mean_makespan(weights, seeds):
    def pick(obs, mask):
        return np.unravel_index(np.where(mask, obs @ weights, np.inf).argmin(), mask.shape)

    ends = [[start + length for _, _, start, length in schedule(pick, int(seed))] for seed in seeds]
    return np.max(ends, axis=1).mean()


def fit_weights():
    """The cross-entropy method, from `quick_and_urgent`, on instances that no score is reported on."""
    rng, mean, spread = np.random.default_rng(0), np.array([0, 1, 0, 0, -0.2, 0, 0]), np.full(7, 0.25)
    for _ in range(14):
        seeds = rng.integers(0, 10**5, 36)
        candidates = mean + spread * rng.standard_normal((24, 7))
        candidates[:, 1] = 1  # Only the ratios count.
        best = candidates[np.argsort([mean_makespan(weights, seeds) for weights in candidates])[:6]]
        mean, spread = best.mean(0), 0.6 * spread + 0.4 * best.std(0) + 0.005
    return mean.round(2).tolist()


def draw_schedule(plot, name, operations):
    jobs, machines, starts, lengths = np.array(list(operations)).T
    plot.barh(machines + 1, lengths, left=starts, color=plt.cm.tab10(jobs.astype(int)), edgecolor="white")
    makespan = max(starts + lengths)
    plot.axvline(makespan, color="black", linewidth=1)
    plot.set_title(f"{name}: makespan {makespan:.0f}", loc="left", fontsize=10)
    plot.set(ylabel="machine", yticks=np.unique(machines + 1))


def draw_training(plot, run):
    evaluations, baselines = run.evaluations, json.loads((run.path / "baselines.json").read_text())
    plot.plot(evaluations["timesteps"] / 1000, evaluations["makespan"].mean(1), "o-", label="the agent")
    for name, color in RULES.items():
        makespan = np.mean(baselines[f"examples.job_shop.{name}"]["makespan"])
        plot.axhline(makespan, color=color, linestyle="--", linewidth=1, label=f"rule: {name}")
    plot.set(xlabel="thousand steps", ylabel="mean makespan on 50 instances")
    plot.legend(frameon=False, loc="center right")


def draw(run, path):
    names = [f"examples.job_shop.{name}" for name in RULES]
    words = "-m", "vecmask", "evaluate", run, *names, "--n-episodes", EPISODES
    print(output_of(*words))
    print(output_of(*words[:-1], 100, "--env-kwargs", "n_jobs:20"))
    agent, *rules = json.loads(output_of(*words, "--json"))["players"]
    pairs = zip(agent["episodes"], rules[0]["episodes"], strict=True)
    typical, _ = sorted(pairs, key=lambda pair: pair[0]["reward"] - pair[1]["reward"])[EPISODES // 2]

    plt.rcParams.update({"axes.spines.top": False, "axes.spines.right": False})
    layout = [["training", "rule"], ["training", "agent"]]
    figure, plots = plt.subplot_mosaic(layout, figsize=(10, 3.4), width_ratios=(2, 3), layout="constrained")
    model, seed = run.load(), typical["seed"]
    draw_training(plots["training"], run)
    draw_schedule(plots["rule"], "quick_and_urgent", schedule(quick_and_urgent, seed))
    plots["agent"].sharex(plots["rule"])
    operations = schedule(lambda obs, mask: model.predict(obs, action_masks=mask)[0], seed)
    draw_schedule(plots["agent"], "the agent", operations)
    plots["agent"].set_xlabel("time, on a typical held-out instance; a colour is a job")
    figure.savefig(path, dpi=90)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--plot", default="docs/job-shop.png")
    parser.add_argument("--run", help="draw this run, and train none")
    parser.add_argument("--fit", action="store_true", help="print the weights of the fitted rule, and stop")
    args = parser.parse_args()
    if args.fit:
        print(fit_weights())
        raise SystemExit
    with tempfile.TemporaryDirectory() as logs:
        if not (folder := args.run):
            folder, seconds = train(logs, "examples.job_shop:JobShop", "ppo_mask", [], seed=0)
            print(f"The command took {seconds:.0f} s.")
        draw(vecmask.Run(folder), args.plot)
