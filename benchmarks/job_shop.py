"""Run the README's first command, and draw its picture.

python -m benchmarks.job_shop [--plot docs/job-shop.png] [--run FOLDER]

The schedules are of the held-out instance on which the agent's lead is the median one.
"""

import argparse
import json
import tempfile

import matplotlib.pyplot as plt
import numpy as np
from stable_baselines3.common.monitor import load_results

import vecmask
from benchmarks.entries import train
from benchmarks.report import output_of
from examples.job_shop import JobShop, shortest_time

RULES = {"shortest time": "shortest_time", "most work remaining": "most_work_remaining"}
EPISODES = 500


def schedule(pick, seed):
    """The job, machine, start and length of each operation."""
    env, is_over = JobShop(), False
    obs, _ = env.reset(seed=seed)
    while not is_over:
        job, machine = pick(obs, env.action_masks())
        yield job, machine, env.now, env.next_times[job, machine]
        obs, _, is_over, _, _ = env.step((job, machine))


def draw_schedule(plot, name, operations):
    jobs, machines, starts, lengths = np.array(list(operations)).T
    plot.barh(machines + 1, lengths, left=starts, color=plt.cm.tab10(jobs.astype(int)), edgecolor="white")
    makespan = max(starts + lengths)
    plot.axvline(makespan, color="black", linewidth=1)
    plot.set_title(f"{name}: makespan {makespan:.0f}", loc="left", fontsize=10)
    plot.set(ylabel="machine", yticks=np.unique(machines + 1))


def draw_training(plot, run, rules):
    episodes = load_results(str(run)).rolling(300).mean()
    plot.plot(episodes["t"], -episodes["r"], label="the agent, as it trains")
    for name, rule, color in zip(RULES, rules, ("black", "grey"), strict=True):
        plot.axhline(rule["metrics"]["makespan"], color=color, linestyle="--", label=f"rule: {name}")
    plot.set(xlabel="seconds on two cores", ylabel="mean makespan")
    plot.legend(frameon=False)


def draw(run, path):
    names = [f"examples.job_shop.{name}" for name in RULES.values()]
    words = "-m", "vecmask", "evaluate", run, *names, "--n-episodes", EPISODES
    print(output_of(*words))
    agent, *rules = json.loads(output_of(*words, "--json"))["players"]
    pairs = zip(agent["episodes"], rules[0]["episodes"], strict=True)
    typical, _ = sorted(pairs, key=lambda pair: pair[0]["reward"] - pair[1]["reward"])[EPISODES // 2]

    plt.rcParams.update({"axes.spines.top": False, "axes.spines.right": False})
    layout = [["training", "rule"], ["training", "agent"]]
    figure, plots = plt.subplot_mosaic(layout, figsize=(10, 3.4), width_ratios=(2, 3), layout="constrained")
    model, seed = run.load(), typical["seed"]
    draw_training(plots["training"], run, rules)
    draw_schedule(plots["rule"], "the better rule", schedule(shortest_time, seed))
    plots["agent"].sharex(plots["rule"])
    operations = schedule(lambda obs, mask: model.predict(obs, action_masks=mask)[0], seed)
    draw_schedule(plots["agent"], "the agent", operations)
    plots["agent"].set_xlabel("time, on a typical held-out instance; a colour is a job")
    figure.savefig(path, dpi=90)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--plot", default="docs/job-shop.png")
    parser.add_argument("--run", help="draw this run, and train none")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as logs:
        if not (folder := args.run):
            folder, seconds = train(logs, "examples.job_shop:JobShop", "ppo_mask", [], seed=0)
            print(f"The command took {seconds:.0f} s.")
        draw(vecmask.Run(folder), args.plot)
