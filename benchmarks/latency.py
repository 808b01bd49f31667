"""How long the command line takes to answer, and ls and the report to read 500 runs. The best of five.

python -m benchmarks.latency
"""

import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.report import ROOT, output_of, print_table

TAXI = "train.py --algo ppo_mask --env Taxi-v4"
PROBE = """
import time
from vecmask.config.run_config import RunConfig
from vecmask.backends.factory import find_env
start = time.perf_counter()
from vecmask.preflight.probe import probe_env
probe_env(config := RunConfig("ppo_mask", "Taxi-v4"), find_env(config))
print(time.perf_counter() - start)
"""


def seconds(words, code=0, tries=5):
    times = []
    for _ in range(tries):
        start = time.perf_counter()
        assert (
            subprocess.run([sys.executable, *words.split()], cwd=ROOT, capture_output=True).returncode == code
        )
        times.append(time.perf_counter() - start)
    return min(times)


def main():
    found = {
        "--help": seconds("train.py --help"),
        "refusing a misspelt key": seconds(f"{TAXI} -params gama:1", code=2),
        "the probe of Taxi-v4": min(float(output_of("-c", PROBE)) for _ in range(5)),
        "--dry-run, which loads torch": seconds(f"{TAXI} --dry-run"),
    }
    with tempfile.TemporaryDirectory() as logs:
        found["the main job (once)"] = seconds(f"{TAXI} -params n_envs:4 -f {logs}", tries=1)
        for number in range(2, 501):
            copy = Path(logs, "ppo_mask", f"Taxi-v4_{number}")
            shutil.copytree(copy.with_name("Taxi-v4_1"), copy, ignore=shutil.ignore_patterns("*.zip"))
            with (copy / "Taxi-v4" / "config.yml").open("a") as settings:
                settings.write(f"vf_coef: {number % 50}\n")
        found["ls on 500 of those"] = seconds(f"-m vecmask ls {logs}")
        found["a report on 500 of those, in 50 groups (once)"] = seconds(
            f"-m vecmask report {logs} -o {logs}/r.html", tries=1
        )
    print_table([{"what": name, "seconds": f"{value:.2f}"} for name, value in found.items()])


if __name__ == "__main__":
    main()
