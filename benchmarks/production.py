"""What a trained `SetPolicy` costs a program: loading it in a new process, and one decision over 15 items.

python -m benchmarks.production [COMMIT]

Each commit trains its own run. The memory is the process's peak, on Linux.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.report import ROOT, checked_out, print_table

TRAIN = (
    "--algo ppo_mask --env examples.one_machine:OneMachine -params policy:SetPolicy -n 2000 --eval-freq -1"
)
PROGRAM = """
import json, re, sys, time, timeit
began = time.perf_counter()
import numpy as np
import vecmask
agent = vecmask.load(sys.argv[1])
obs, mask = np.random.default_rng(0).random((15, 3), np.float32), np.ones(15, bool)
agent.predict(obs, mask)
seconds = time.perf_counter() - began
megabytes = int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]) / 1024
decision = np.median(timeit.repeat(lambda: agent.predict(obs, mask), number=100, repeat=20)) / 100
print(json.dumps([seconds, megabytes, decision * 1e6]))
"""


def output_in(tree, *words):
    return subprocess.run([sys.executable, *words], cwd=tree, capture_output=True, check=True).stdout


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("commit", nargs="?", default="3b39bf8")
    commit = parser.parse_args().commit
    with tempfile.TemporaryDirectory() as folder, checked_out(commit) as other:
        trees = {commit: other, "now": ROOT}
        for name, tree in trees.items():
            output_in(tree, "train.py", *TRAIN.split(), "-f", Path(folder, name))
        runs = {name: next(Path(folder, name).glob("*/*")) for name in trees}
        rounds = [
            [json.loads(output_in(tree, "-c", PROGRAM, runs[name])) for name, tree in trees.items()]
            for _ in range(5)
        ]
    rows = []
    for name, (seconds, megabytes, decision) in zip(trees, np.median(rounds, axis=0), strict=True):
        row = {"commit": name, "load and a first decision, s": f"{seconds:.2f}", "MB": f"{megabytes:.0f}"}
        rows.append(row | {"one predict, us": f"{decision:.0f}"})
    print_table(rows)


if __name__ == "__main__":
    main()
