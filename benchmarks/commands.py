"""Whole commands in seconds, from start to end with the kernels compiled, beside another commit's.

python -m benchmarks.commands COMMIT [--only taxi]

The contenders take turns, and each one's quickest counts.
"""

import argparse
import subprocess
import sys
import tempfile
import time

from benchmarks.report import ROOT, checked_out, output_of, print_table

CASES = {
    "the README's Taxi-v4 job": "--algo ppo_mask --env Taxi-v4 -params n_envs:4",
    "simple_spread, 200,000 steps": "--algo ppo --env mpe/simple_spread-v4 -n 200000 -params n_envs:8",
}


def seconds(tree, words):
    with tempfile.TemporaryDirectory() as logs:
        start = time.perf_counter()
        command = [sys.executable, "train.py", *words.split(), "--seed", "0", "-f", logs]
        subprocess.run(command, cwd=tree, capture_output=True, check=True)
        return time.perf_counter() - start


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("commit")
    parser.add_argument("--only", default="")
    parser.add_argument("--repeats", type=int, default=2)
    args, rows = parser.parse_args(), []
    output_of("train.py", "--dry-run")
    with checked_out(args.commit) as other:
        seconds(other, "--dry-run")
        for name in (name for name in CASES if args.only.lower() in name.lower()):
            turns = (other, CASES[name]), (ROOT, CASES[name]), (ROOT, f"{CASES[name]} --vec-env dummy")
            rounds = [[seconds(*turn) for turn in turns] for _ in range(args.repeats)]
            theirs, ours, dummy = map(min, zip(*rounds, strict=True))
            found = {args.commit: theirs, "now": ours, "now, --vec-env dummy": dummy}
            row = {"command": name} | {key: f"{value:.1f}" for key, value in found.items()}
            rows.append(row | {"ratio": f"{theirs / ours:.1f}x"})
    print_table(rows)


if __name__ == "__main__":
    main()
