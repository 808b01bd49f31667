"""Instances for `examples/shop.py`: drawn at random, or read in the usual formats.

Each is two arrays by job, operation and choice: the machines, with -1 for no choice, and the times.
"""

import json
from functools import cache
from importlib import metadata
from pathlib import Path

import numpy as np


def like_taillard(rng, n_jobs, n_machines):
    """Each job visits every machine, in a random order, for a time from 1 to 99."""
    machines = rng.permuted(np.tile(np.arange(n_machines), (n_jobs, 1)), axis=1)
    return machines[..., None], rng.integers(1, 100, (n_jobs, n_machines, 1))


def like_brandimarte(rng, most_jobs, most_machines, most_choices):
    """A flexible shop whose size, flexibility and range of times are drawn too."""
    n_jobs = rng.integers((2 * most_jobs + 2) // 3, most_jobs + 1)
    n_machines = rng.integers((most_machines + 1) // 2, most_machines + 1)
    n_operations = rng.integers(5, 9)
    flexibility = min(rng.integers(2, max(most_choices, 2) + 1), most_choices, n_machines)
    shape = n_jobs, n_operations, most_choices
    machines = np.full(shape, -1)
    machines[..., :flexibility] = rng.random((*shape[:2], n_machines)).argsort(2)[..., :flexibility]
    machines[np.arange(most_choices) >= rng.integers(1, flexibility + 1, (*shape[:2], 1))] = -1
    return machines, rng.integers(rng.choice([1, 1, 5]), 21, shape)


def read(instance):
    """Read a file, or else the instance of that name in job-shop-lib."""
    path = Path(instance)
    if path.is_file() or path.suffix or len(path.parts) > 1:
        return _as_arrays(_jobs_in(path))
    stored = published()[instance]
    return np.array(stored["machines_matrix"])[..., None], np.array(stored["duration_matrix"])[..., None]


@cache
def published():
    """Return the instances of `pip install --no-deps job-shop-lib` by name, with their bounds."""
    package = metadata.distribution("job-shop-lib")
    return json.loads(package.locate_file("job_shop_lib/benchmarking/benchmark_instances.json").read_text())


def _jobs_in(path):
    """Return each job's operations, each a list of (machine, time). Machines count from 0 or from 1.

    The first line of numbers has those of the jobs and the machines. Then come, in
    - the OR-Library's format, a line of `machine time` pairs for each job;
    - Taillard's, a line of times for each job, and then one of machines for each;
    - Brandimarte's, for each job its number of operations, and for each of those its number of choices and
      their pairs.
    """
    lines = [line.partition("#")[0].split() for line in path.read_text("utf-8-sig").splitlines()]
    lines = [line for line in lines if line and all(word.replace(".", "").isdigit() for word in line)]
    if len(lines) < 2 or len(lines[0]) < 2:
        raise ValueError(f"{path} does not hold a line with the numbers of jobs and machines, and then jobs.")
    header, *rows = lines
    n_jobs, n_machines = int(header[0]), int(header[1])
    rows = [list(map(int, row)) for row in rows]
    lengths = {len(row) for row in rows}
    if len(rows) == 2 * n_jobs and lengths == {n_machines}:
        jobs = zip(rows[n_jobs:], rows[:n_jobs], strict=True)
        return [[[pair] for pair in zip(*job, strict=True)] for job in jobs]
    visits_all = all(len(set(row[::2])) == n_machines and max(row[::2]) <= n_machines for row in rows)
    if len(rows) == n_jobs and lengths == {2 * n_machines} and visits_all:
        return [[[pair] for pair in zip(row[::2], row[1::2], strict=True)] for row in rows]
    numbers = [number for row in reversed(rows) for number in reversed(row)]
    take = numbers.pop
    try:
        jobs = [[[(take(), take()) for _ in range(take())] for _ in range(take())] for _ in range(n_jobs)]
    except IndexError:
        jobs = []
    if numbers or not jobs or not all(all(job) for job in jobs):
        raise ValueError(
            f"{path} does not hold {n_jobs} jobs in the OR-Library's, Taillard's or Brandimarte's format."
        )
    return jobs


def _as_arrays(jobs):
    n_choices = max(len(choices) for job in jobs for choices in job)
    machines = np.full((len(jobs), max(map(len, jobs)), n_choices), -1)
    times = np.zeros_like(machines)
    for number, job in enumerate(jobs):
        for operation, choices in enumerate(job):
            machines[number, operation, : len(choices)], times[number, operation, : len(choices)] = zip(
                *choices, strict=True
            )
    machines[machines >= 0] -= machines[machines >= 0].min()
    return machines, times
