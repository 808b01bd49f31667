"""Train `SetPolicy` with its defaults on six kinds of problem, beside a strong rule and a linear one.

python -m benchmarks.suite [--seeds 3] [--only routing] [--instances 0] [-- more flags for train.py]
python -m benchmarks.suite --fit

The runs go side by side, each kept to one core. All the players then meet the same held-out instances.
Settings are chosen with `--instances 1`, and figures are reported with the default.
"""

import argparse
import itertools
import json
import tempfile
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from benchmarks import problems
from benchmarks.entries import diagnoses, spell, train
from benchmarks.report import output_of, print_table
from vecmask.backends.cores import take_share, usable_cores
from vecmask.play.verdicts import mean_of

EPISODES = 500
NETS = {"agent": [], "linear": ["-params", "policy_kwargs:dict(net_arch=[])"]}


class Problem(NamedTuple):
    env: str
    rule: str


SUITE = {
    "job shop": Problem("examples.shop:Shop", "examples.shop.most_operations"),
    "flexible job shop": Problem("examples.shop:FlexibleShop", "examples.shop.most_work_earliest_end"),
    "weighted tardiness": Problem(
        "benchmarks.problems:Tardiness", "benchmarks.problems.apparent_tardiness_cost"
    ),
    "vehicle routing": Problem("benchmarks.problems:Routing", "benchmarks.problems.savings"),
    "online bin packing": Problem("benchmarks.problems:Packing", "benchmarks.problems.best_fit"),
    "queues, with no end": Problem("benchmarks.problems:Queues", "benchmarks.problems.reward_rate"),
}

GRIDS = [
    (
        problems.Tardiness,
        problems.apparent_tardiness_cost,
        {"slack": [0.25, 0.35, 0.5, 0.7, 1.0], "setup": [1.5, 2.0, 2.5, 3.0, 4.0]},
    ),
    (problems.Routing, problems.savings, {"shape": [0, 0.1, 0.2, 0.4], "imbalance": [0, 0.05, 0.1, 0.2]}),
    (
        problems.Packing,
        problems.best_fit,
        {"tight": [4, 7, 10], "useless": [15, 20, 25], "spare": [5, 10, 15]},
    ),
    (problems.Queues, problems.reward_rate, {"setup_weight": [1, 2, 3, 5], "stay": [1.5, 2, 2.5, 3.5]}),
]


def mean_reward(env, rule, seeds):
    total = 0.0
    for seed in seeds:
        obs, _ = env.reset(seed=seed)
        terminated = truncated = False
        while not (terminated or truncated):
            obs, reward, terminated, truncated, _ = env.step(rule(obs, env.action_masks()))
            total += reward
    return total / len(seeds)


def fit_rules():
    """Print each rule's best constants. No evaluation has seeds as small as these."""
    for make, rule, grid in GRIDS:
        points = [dict(zip(grid, values, strict=True)) for values in itertools.product(*grid.values())]
        rewards = [mean_reward(make(), partial(rule, **point), range(300)) for point in points]
        print(rule.__name__, points[np.argmax(rewards)], flush=True)


def lead(ours, theirs):
    """How far a cost is below another, in percent of that one, with the 95% interval over the instances."""
    value, low, high = mean_of(100 * (theirs - ours) / theirs.mean())
    return f"{value:+.1f}% [{low:+.1f}, {high:+.1f}]"


def measure(name, runs, instances):
    """Return a row of the table. `runs` has each seed's folder and seconds, by the name of its net."""
    folders = [folder for net in runs for folder, _ in runs[net]]
    flags = "--n-episodes", EPISODES, "--json", "-params", f"eval_seed:{instances}"
    players = json.loads(output_of("-m", "vecmask", "evaluate", *folders, SUITE[name].rule, *flags))[
        "players"
    ]
    assert not any(player["illegal_actions"] for player in players)
    *costs, rule = -np.array([[episode["reward"] for episode in player["episodes"]] for player in players])
    by_net = dict(zip(runs, np.split(np.array(costs), len(runs)), strict=True))
    row = {"problem": name, "rule": f"{rule.mean():.4g}"}
    row |= {net: spell(costs.mean(1), ".4g") for net, costs in by_net.items()}
    agent = by_net["agent"].mean(0)
    row["ahead of the rule"] = lead(agent, rule)
    if "linear" in by_net:
        row["ahead of linear"] = lead(agent, by_net["linear"].mean(0))
    row["seconds"] = f"{np.mean([seconds for _, seconds in runs['agent']]):.0f}"
    return row | {"diagnoses": diagnoses(folders)}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--only", nargs="*", default=[""])
    parser.add_argument("--instances", type=int, default=0, help="which set of instances is played")
    parser.add_argument("--no-linear", action="store_true")
    parser.add_argument("--fit", action="store_true", help="print the rules' best constants, and stop")
    parser.add_argument("more", nargs="*")
    args = parser.parse_args()
    if args.fit:
        fit_rules()
        return
    chosen = [name for name in SUITE if any(word in name for word in args.only)]
    nets = ["agent"] if args.no_linear else list(NETS)
    with tempfile.TemporaryDirectory() as logs, ThreadPoolExecutor(usable_cores()) as threads:
        take_share(1)
        conf = Path(logs, "suite.yml")
        conf.write_text("default: {policy: SetPolicy}")
        started = {name: {net: [] for net in nets} for name in chosen}
        for name, net, seed in itertools.product(chosen, nets, range(1, args.seeds + 1)):
            flags = ["-conf", conf, "--eval-freq", "-1", *NETS[net], *args.more]
            started[name][net].append(threads.submit(train, logs, SUITE[name].env, "ppo_mask", flags, seed))
        rows = []
        for name in chosen:
            runs = {net: [run.result() for run in started[name][net]] for net in nets}
            rows.append(threads.submit(measure, name, runs, args.instances))
        print_table([row.result() for row in rows])


if __name__ == "__main__":
    main()
