"""What the benchmarks share: run a command of the product, and print results as Markdown."""

import json
import subprocess
import sys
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


def print_table(rows):
    columns = list(dict.fromkeys(column for row in rows for column in row))
    print("| " + " | ".join(columns) + " |")
    print("|" + "---|" * len(columns))
    for row in rows:
        print("| " + " | ".join(str(row.get(column, "")) for column in columns) + " |", flush=True)
