"""What workers cost: start-up time and memory beside the zoo's, and how both grow with the number of envs.

python -m benchmarks.workers
"""

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

from benchmarks import envs
from benchmarks.report import ROOT, measured_by, print_table, take_turns


def private_megabytes(process):
    """Of all its descendants, the fork server included."""
    return sum(child.memory_full_info().uss for child in process.children(recursive=True)) / 1e6


def from_the_command_line(program, *words):
    """Seconds from the command to the first finished episode, and the workers' memory then."""
    with tempfile.TemporaryDirectory() as logs:
        common = f"--algo ppo --env CartPole-v1 -n 10000000 --eval-freq -1 -params n_envs:8 -f {logs}".split()
        start = time.perf_counter()
        command = [sys.executable, *program.split(), *common, *words]
        process = psutil.Popen(command, cwd=ROOT, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
        while not any(file.read_bytes().count(b"\n") > 2 for file in Path(logs).glob("*/*/*.monitor.csv")):
            if process.poll() is not None:
                raise RuntimeError(f"{command} ended before its first episode")
            time.sleep(0.02)
        result = time.perf_counter() - start, private_megabytes(process)
        for member in (process, *process.children(recursive=True)):
            member.kill()
        process.wait()
    return result


def start_up():
    rows = []
    for name, program, words in (
        ("rl_zoo3, SubprocVecEnv", "-m rl_zoo3.train", ()),
        ("vecmask", "train.py", ()),
        ("vecmask, 8 workers", "train.py", ("--n-workers", "8")),
    ):
        seconds, memory = min(
            from_the_command_line(program, "--vec-env", "subproc", *words) for _ in range(3)
        )
        alone, _ = min(from_the_command_line(program, "--vec-env", "dummy") for _ in range(3))
        rows.append(
            {
                "8 envs": name,
                "seconds to the first episode": f"{seconds:.1f}",
                "the same with no workers": f"{alone:.1f}",
                "workers' private MB": f"{memory:,.0f}",
            }
        )
    print_table(rows)


def with_many_envs(n_envs):
    from vecmask import MaskedSubprocVecEnv

    start = time.perf_counter()
    venv = MaskedSubprocVecEnv([envs.MaskedCartPole] * n_envs)
    venv.reset()
    built = time.perf_counter() - start
    speed = n_envs * max(take_turns({"": lambda: venv.step(venv.action_masks().argmax(axis=1))}, 3)[""])
    row = {
        "CartPole envs": n_envs,
        "start-up, s": f"{built:.2f}",
        "us an env step": f"{1e6 / speed:.1f}",
        "workers' private MB": f"{private_megabytes(psutil.Process()):.1f}",
    }
    venv.close()
    return row


if __name__ == "__main__":
    if sys.argv[1:]:
        print(json.dumps(with_many_envs(int(sys.argv[1]))))
    else:
        start_up()
        print_table([measured_by("benchmarks.workers", n_envs) for n_envs in (64, 160, 320, 640)])
