"""What the benchmarks share: run a command of the product, and print results as Markdown."""

import json
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

ROOT = Path(__file__).parent.parent


def output_of(*words, python=sys.executable):
    done = subprocess.run([python, *map(str, words)], cwd=ROOT, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(f"{words} exited with {done.returncode}:\n{done.stderr}")
    return done.stdout


def measured_by(module, *words, **options):
    """Run a benchmark's own module in a fresh process, and read the JSON on its last line."""
    return json.loads(output_of("-m", module, *words, **options).splitlines()[-1])


@contextmanager
def checked_out(commit):
    """A folder with that commit's tree."""
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run(["git", "archive", "-o", f"{folder}/tree.tar", commit], cwd=ROOT, check=True)
        shutil.unpack_archive(f"{folder}/tree.tar", folder)
        yield Path(folder)


def take_turns(steppers, seconds, turn=0.2):
    """Each stepper's calls per second, in each of its turns.

    The turns are short, so that a slow spell of the machine falls on all of them.
    """
    speeds = {name: [] for name in steppers}
    for _ in range(round(seconds / turn)):
        for name, step in steppers.items():
            calls, start = 0, time.perf_counter()
            while (elapsed := time.perf_counter() - start) < turn:
                step()
                calls += 1
            speeds[name].append(calls / elapsed)
    return speeds


def side_by_side(speeds, steps_per_call, ours, *peers):
    """A row of median speeds. Each ratio is of the medians, and in brackets of the best turns."""
    median = {name: statistics.median(values) * steps_per_call for name, values in speeds.items()}
    ratios = (
        f"{median[ours] / median[peer]:.2f}x ({max(speeds[ours]) / max(speeds[peer]):.2f}x) {peer}"
        for peer in peers
    )
    return {name: f"{speed:,.0f}" for name, speed in median.items()} | {"ratio": "; ".join(ratios)}


def print_table(rows):
    columns = list(dict.fromkeys(column for row in rows for column in row))
    print("| " + " | ".join(columns) + " |")
    print("|" + "---|" * len(columns))
    for row in rows:
        print("| " + " | ".join(str(row.get(column, "")) for column in columns) + " |", flush=True)
