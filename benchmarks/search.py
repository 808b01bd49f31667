"""The gap against the CPU time for each method of search, beside CP-SAT. It needs Linux.

python -m benchmarks.shops --data FOLDER --keep RUNS
python -m benchmarks.search shops --data FOLDER --runs RUNS [--plot docs/search.png]
python -m benchmarks.search tsp [--run RUN]
python -m benchmarks.search overhead

The first command's runs take the instances in turn. Each player has one core, so seconds are CPU seconds.
"""

import argparse
import json
import os
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
from numba import njit

import vecmask
from benchmarks import shops
from benchmarks.entries import train
from benchmarks.report import output_of, print_table
from examples.tsp import Salesman

MARGIN = 0.95
"""Of an instance's time, the share for the search. The rest is for playing what it has found."""


def benchmarks_in(data):
    """Return by name the env, the instances, the CPU seconds that each may take, and CP-SAT's workers.

    Of 1, 2, 4 and 8 workers on one core, those did best on drawn shops of that size.
    """
    taillard = list(shops.taillard().items())
    return {
        "ta01-10": (shops.JOB_SHOP, dict(taillard[:10]), 5, 4),
        "ta41-50": (shops.JOB_SHOP, dict(taillard[40:50]), 20, 8),
        "mk01-10": (shops.FLEXIBLE_SHOP, shops.brandimarte(data), 10, 4),
    }


def searched(env, instances, players, method, seconds=None):
    """Return the mean CPU seconds and the mean gap."""
    flags = ["--search", method]
    if seconds is not None:
        flags += ["--search-seconds", MARGIN * seconds]
    points = []
    for first, player in enumerate(players):
        share = dict(list(instances.items())[first :: len(players)])
        (result,) = shops.evaluate(env, share, [player], *flags)
        points += [(result["seconds"], episode["gap"]) for episode in result["episodes"]]
    return np.mean(points, axis=0)


def cp_sat(env, instances, seconds, n_workers):
    """Return the same for CP-SAT. Its score is that of its schedules' replay."""
    with tempfile.TemporaryDirectory() as folder:
        named, solved = Path(folder, "named.jsonl"), Path(folder, "solved.jsonl")
        shops.evaluate(env, instances, ["random"], "--solutions", named)
        flags = ["--seconds", MARGIN * seconds, "--workers", n_workers]
        if env == shops.FLEXIBLE_SHOP:
            flags.append("--flexible")
        output_of("-m", "examples.cp_sat", named, solved, *flags)
        (result,) = shops.evaluate(env, instances, [solved])
        spent = [json.loads(line)["cpu_seconds"] for line in solved.read_text().splitlines()]
    return np.array([np.mean(spent), result["mean_gap"]])


def measure_shops(args):
    cores = list(os.sched_getaffinity(0))
    started = {}
    with ThreadPoolExecutor(
        len(cores), initializer=lambda: os.sched_setaffinity(0, [cores.pop()])
    ) as threads:
        for name, (env, instances, seconds, n_workers) in benchmarks_in(args.data).items():
            folders = args.runs.glob(f"agent/*/ppo_mask/{env.partition(':')[2]}_*")
            runs = sorted(folders, key=lambda folder: vecmask.Run(folder).record["seed"])
            rule = [f"examples.shop.{shops.RULES[env][0]}"]
            jobs = {
                ("agent + rollout", "all the time"): (searched, runs, "rollout:2", seconds),
                ("CP-SAT", "all the time"): (cp_sat, seconds, n_workers),
                ("agent + rollout", "rollout:2"): (searched, runs, "rollout:2"),
                ("agent + rollout", "greedy"): (searched, runs, "none"),
                ("agent + sample", "sample:128"): (searched, runs, "sample:128"),
                ("agent + sample", "sample:16"): (searched, runs, "sample:16"),
                ("CP-SAT", "a fifth of the time"): (cp_sat, seconds / 5, n_workers),
                ("rule + rollout", "rollout:2"): (searched, rule, "rollout:2"),
                ("rule + rollout", "greedy"): (searched, rule, "none"),
            }
            started[name] = {
                key: threads.submit(job, env, instances, *rest) for key, (job, *rest) in jobs.items()
            }
    points = {name: {key: job.result() for key, job in jobs.items()} for name, jobs in started.items()}
    rows = []
    for key in next(iter(points.values())):
        cells = {name: f"{own[key][1]:.1f} ({own[key][0]:.2f})" for name, own in points.items()}
        rows.append({"gap, % (CPU s)": ", ".join(key), **cells})
    print_table(rows)
    draw(points, args.plot)


def draw(points, path):
    plt.rcParams.update({"axes.spines.top": False, "axes.spines.right": False})
    figure, plots = plt.subplots(1, len(points), figsize=(10, 3.2), layout="constrained")
    for plot, (name, own) in zip(plots, points.items(), strict=True):
        for curve in dict.fromkeys(curve for curve, _ in own):
            line = [tuple(point) for (other, _), point in own.items() if other == curve]
            if curve == "agent + sample":
                line.append(tuple(own["agent + rollout", "greedy"]))
            plot.plot(*zip(*sorted(line), strict=True), "o-", label=curve)
        plot.set(title=name, xscale="log", xlabel="CPU seconds for an instance", ylim=(0, None))
    plots[0].set_ylabel("gap to the best known, %")
    plots[0].legend(frameon=False, loc="lower left", fontsize=8)
    figure.savefig(path, dpi=90)


@njit
def shortest_tour(distances):
    """Held and Karp's dynamic programme, over the sets of cities other than the first."""
    count = len(distances) - 1
    lengths = np.full((1 << count, count), np.inf)
    for last in range(count):
        lengths[1 << last, last] = distances[0, last + 1]
    for visited in range(1, 1 << count):
        for last in range(count):
            before = visited & ~(1 << last)
            if before != visited and before != 0:
                best = np.inf
                for other in range(count):
                    best = min(best, lengths[before, other] + distances[last + 1, other + 1])
                lengths[visited, last] = best
    return (lengths[-1] + distances[0, 1:]).min()


def measure_tsp(args):
    with tempfile.TemporaryDirectory() as logs:
        run = args.run or train(logs, "examples.tsp:Salesman", "ppo_mask", [], seed=1)[0]
        words = "-m", "vecmask", "evaluate", run, "--n-episodes", 50, "--json", "--search"
        rule = "examples.tsp.nearest_neighbour"
        counted = json.loads(output_of(*words[:4], rule, *words[4:], "none", "sample:128", "rollout:2"))
        (timed,) = json.loads(output_of(*words, "rollout:2", "--search-seconds", MARGIN))["players"]
    timed["search"] += ", all the time"
    env = Salesman()
    optima = []
    for episode in timed["episodes"]:
        env.reset(seed=episode["seed"])
        optima.append(shortest_tour(env.distances))
    rows = []
    for player in [*counted["players"], timed]:
        gaps = 100 * (np.array([episode["metrics"]["length"] for episode in player["episodes"]]) / optima - 1)
        row = {
            "player": "nearest neighbour" if player["name"] == rule else "agent",
            "search": player["search"],
        }
        rows.append(row | {"above the optimum": f"{gaps.mean():.2f}%", "CPU s": f"{player['seconds']:.3f}"})
    print_table(rows)


class Stopwatch:
    seconds = 0.0


class SlowSalesman(Salesman):
    """Each step takes 100 us in all. It adds up the time in its own methods."""

    def step(self, city):
        began = time.perf_counter()
        result = super().step(city)
        while time.perf_counter() < began + 100e-6:
            pass
        Stopwatch.seconds += time.perf_counter() - began
        return result

    def set_state(self, state):
        began = time.perf_counter()
        super().set_state(state)
        Stopwatch.seconds += time.perf_counter() - began


def measure_overhead(args):
    import vecmask
    from vecmask.algos.agent import Agent

    rows = []
    for policy in ("SetPolicy", "MlpPolicy"):
        for n_cities in (20, 50):
            env = SlowSalesman(n_cities)
            agent = Agent(vecmask.MaskablePPO(policy, env))
            agent.solve(env, seed=0)  # The trial is made once.
            rows.append({"policy": policy, "steps in an episode": n_cities - 1})
            for method in ("sample:200", "rollout:8"):
                Stopwatch.seconds = 0.0
                began = time.perf_counter()
                agent.solve(env, method, seed=1)
                rows[-1][method] = f"{Stopwatch.seconds / (time.perf_counter() - began):.0%}"
    print_table(rows)


if __name__ == "__main__":
    measures = {"shops": measure_shops, "tsp": measure_tsp, "overhead": measure_overhead}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=measures)
    parser.add_argument("--data", type=Path)
    parser.add_argument("--runs", type=Path)
    parser.add_argument("--run", type=Path)
    parser.add_argument("--plot", default="docs/search.png")
    args = parser.parse_args()
    measures[args.what](args)
