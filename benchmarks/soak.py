"""Kill a run at random moments and resume it; then train for a long time and watch what it holds.

python -m benchmarks.soak [--kills 50] [--minutes 10]
"""

import argparse
import json
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil
from stable_baselines3.common.monitor import load_results

from benchmarks.report import ROOT, print_table
from vecmask.run.files import PARTIAL, damage_in
from vecmask.run.logs import read_evaluations


def start(logs, steps, *words):
    job = f"train.py --algo ppo_mask --env Taxi-v4 -params n_envs:4 --resume -n {steps}".split()
    command = [sys.executable, *job, "-f", logs, *words]
    return psutil.Popen(command, cwd=ROOT, stdout=subprocess.DEVNULL, start_new_session=True)


def wait_until_it_trains(process, logs):
    began = time.time()
    while not any(record.stat().st_mtime > began for record in Path(logs).glob("*/*/run.json")):
        assert process.poll() is None, "the run did not start"
        time.sleep(0.02)


def is_writing(logs):
    return any(name.endswith(PARTIAL) for _, _, names in os.walk(logs) for name in names)


def is_alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def kills(count):
    """Checkpoints are taken all the time, and half of the kills wait for a file to be half written."""
    rng, steps, words = random.Random(0), 25_600 * (count + 4), ("--checkpoint-seconds", "0.02")
    in_a_write, stop_seconds, last_exits = 0, [], []
    with tempfile.TemporaryDirectory() as logs:
        for turn in range(count + 4):
            process = start(logs, steps, *words)
            wait_until_it_trains(process, logs)
            time.sleep(rng.uniform(0, 1) if turn < count else 0.5)
            children = process.children(recursive=True)
            while turn < count and turn // 2 % 2 and not is_writing(logs):
                assert process.poll() is None, "the run ended before its last kill"
            sent = time.perf_counter()
            number = signal.SIGKILL if turn < count else (signal.SIGINT, signal.SIGTERM)[turn // 2 % 2]
            (os.kill, os.killpg)[turn % 2](process.pid, number)
            process.wait()
            stop_seconds += [time.perf_counter() - sent] * (turn >= count)
            while any(map(is_alive, children)):
                assert time.perf_counter() - sent < 5, "a worker has outlived its run"
                time.sleep(0.01)
            last_exits += [time.perf_counter() - sent] * (turn < count)
            (folder,) = (path.parent for path in Path(logs).glob("*/*/run.json"))
            in_a_write += is_writing(logs)
            for model in folder.rglob("*.zip"):
                assert not (damage := damage_in(model)), f"{model}: {damage}"
            for evaluations in folder.glob("*.npz"):
                read_evaluations(evaluations)  # It raises if the file is damaged.
            assert json.loads((folder / "run.json").read_text())["status"] != "finished"
        assert start(logs, steps).wait() == 0
        record = json.loads((folder / "run.json").read_text())
        assert (record["status"], record["num_timesteps"] // 1024) == ("finished", steps // 1024)
        assert np.load(folder / "evaluations.npz")["timesteps"].tolist() == list(range(25_000, steps, 25_000))
        assert not list(folder.rglob("*.damaged"))
        assert list(folder.parent.iterdir()) == [folder], "a killed command's claim is left"
        logged = load_results(str(folder))["l"].sum()
        assert logged <= record["num_timesteps"]
    row = {"kills": count, "during a write": in_a_write, "steps": f"{steps:,}"}
    row["last process gone after, s"] = f"{max(last_exits):.2f}"
    print_table(
        [row | {"in logged episodes": f"{logged:,}", "slowest orderly stop, s": f"{max(stop_seconds):.1f}"}]
    )


def long_run(minutes):
    rows = []
    with tempfile.TemporaryDirectory() as logs:
        process = start(logs, 10**10)
        for minute in range(1, minutes + 1):
            time.sleep(60)
            family = [process, *process.children(recursive=True)]
            memory = sum(member.memory_full_info().uss for member in family) / 1e6
            descriptors = sum(member.num_fds() for member in family)
            rows.append({"minute": minute, "private MB": f"{memory:.1f}", "descriptors": descriptors})
        process.terminate()
        process.wait()
    print_table(rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--minutes", type=int, default=10)
    args = parser.parse_args()
    if args.kills:
        kills(args.kills)
    if args.minutes:
        long_run(args.minutes)
