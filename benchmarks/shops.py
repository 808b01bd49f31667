"""Train on generated shops with the default settings, and play Taillard's and Brandimarte's instances.

python -m benchmarks.shops --data FOLDER [--seeds 3] [--keep FOLDER] [-- more flags for train.py]
python -m benchmarks.shops --generated

Taillard's 80 come from the package job-shop-lib. The data folder has the others, and published makespans:

- `mk01.txt` to `mk10.txt`, and `best_known.csv` with the columns `name` and `best_known`;
- optionally `published_jssp.csv` and `published_fjsp.csv`, with `name` and a column for each method.

Settings are chosen with `--generated`, which plays drawn shops of those sizes, against the first rule.
"""

import argparse
import csv
import json
import tempfile
from pathlib import Path

import numpy as np
import yaml

from benchmarks.entries import spell, train
from benchmarks.report import output_of, print_table
from benchmarks.suite import NETS
from examples.shop_instances import published

JOB_SHOP, FLEXIBLE_SHOP = "examples.shop:Shop", "examples.shop:FlexibleShop"
RULES = {
    JOB_SHOP: ["most_operations", "most_work", "shortest_time"],
    FLEXIBLE_SHOP: ["most_work_earliest_end", "most_operations", "most_work"],
}
SIZES = {JOB_SHOP: [(15, 15), (20, 20), (30, 20), (50, 15), (100, 20)], FLEXIBLE_SHOP: [(12, 6), (20, 12)]}
PUBLISHED = {JOB_SHOP: "published_jssp.csv", FLEXIBLE_SHOP: "published_fjsp.csv"}


def rows_in(path):
    with path.open(encoding="utf-8-sig", newline="") as file:
        return {row.pop("name"): row for row in csv.DictReader(file)}


def taillard():
    instances = {}
    for number in range(1, 81):
        name = f"ta{number:02}"
        stored = published()[name]
        n_jobs, n_machines = np.shape(stored["duration_matrix"])
        instances[name] = {
            "env_kwargs": {"instance": name},
            "group": f"{n_jobs}x{n_machines}",
            "reference": stored["metadata"]["upper_bound"],
        }
    return instances


def brandimarte(data):
    best_known = rows_in(data / "best_known.csv")
    instances = {}
    for number in range(1, 11):
        name = f"mk{number:02}"
        instances[name] = {
            "env_kwargs": {"instance": str(data.absolute() / f"{name}.txt")},
            "reference": int(best_known[name]["best_known"]),
        }
    return instances


def generated(env):
    instances = {}
    for n_jobs, n_machines in SIZES[env]:
        group = f"{n_jobs}x{n_machines}"
        for number in range(20 if env == JOB_SHOP else 100):
            size = {"n_jobs": n_jobs, "n_machines": n_machines}
            instances[f"{group} {number}"] = {"env_kwargs": size, "group": group}
    return instances


def evaluate(env, instances, players, *flags):
    """Return the JSON of each player on the instances."""
    with tempfile.TemporaryDirectory() as folder:
        conf = Path(folder, "instances.yml")
        entry = {"objective": "min makespan", "test_instances": instances}
        conf.write_text(yaml.safe_dump({"default": entry}, sort_keys=False))
        words = "-m", "vecmask", "evaluate", *players, "--env", env, "-conf", conf, "--json"
        results = json.loads(output_of(*words, *flags))["players"]
    assert not any(result["illegal_actions"] for result in results)
    return results


def makespans_of(result):
    return [episode["metrics"]["makespan"] for episode in result["episodes"]]


def row_of(label, makespans, references, groups):
    """Return the mean gaps of a player that has a row of makespans for each seed."""
    gaps = 100 * (np.array(makespans, float) / references - 1)
    row = {"gap, %": label}
    for group in dict.fromkeys(groups):
        if group is not None:
            row[group] = f"{gaps[:, np.equal(groups, group)].mean():.1f}"
    return row | {"all": spell(gaps.mean(1), ".1f")}


def table(env, instances, runs, data):
    """`runs` has each seed's folder and seconds, by the name of its net."""
    folders = [folder for net in runs for folder, _ in runs[net]]
    results = evaluate(env, instances, [*folders, *(f"examples.shop.{rule}" for rule in RULES[env])])
    by_label = {net: [results.pop(0) for _ in runs[net]] for net in runs}
    by_label |= {rule: [result] for rule, result in zip(RULES[env], results, strict=True)}
    groups = [instance.get("group") for instance in instances.values()]
    references = [instance.get("reference") for instance in instances.values()]
    if None in references:
        references = makespans_of(results[0])
    rows = []
    for label, seeds in by_label.items():
        rows.append(row_of(label, [makespans_of(result) for result in seeds], references, groups))
        rows[-1]["CPU s each"] = f"{np.mean([result['seconds'] for result in seeds]):.3f}"
        if label in runs:
            rows[-1]["training, s"] = f"{np.mean([seconds for _, seconds in runs[label]]):.0f}"
    if data is not None and (data / PUBLISHED[env]).exists():
        theirs = rows_in(data / PUBLISHED[env])
        for method in next(iter(theirs.values())):
            makespans = [[float(theirs[name][method]) for name in instances]]
            rows.append(row_of(f"published: {method}", makespans, references, groups))
    return rows


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, help="without it, only Taillard's instances are played")
    parser.add_argument("--generated", action="store_true")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--only", default="", help="a part of the env's name")
    parser.add_argument("--no-linear", action="store_true")
    parser.add_argument("--keep", type=Path, help="a folder for the runs")
    parser.add_argument("more", nargs="*")
    args = parser.parse_args()
    if args.generated:
        benchmarks = {env: generated(env) for env in RULES}
    else:
        benchmarks = {JOB_SHOP: taillard()}
        if args.data is not None:
            benchmarks[FLEXIBLE_SHOP] = brandimarte(args.data)
    with tempfile.TemporaryDirectory() as scratch:
        logs = args.keep or Path(scratch)
        for env in (env for env in benchmarks if args.only in env):
            runs = {}
            for net in ["agent"] if args.no_linear else NETS:
                flags = [*NETS[net], *args.more]
                (logs / net).mkdir(parents=True, exist_ok=True)
                runs[net] = [
                    train(logs / net, env, "ppo_mask", flags, seed + 1) for seed in range(args.seeds)
                ]
            print_table(table(env, benchmarks[env], runs, None if args.generated else args.data))


if __name__ == "__main__":
    main()
