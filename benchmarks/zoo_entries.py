"""Put every entry of the installed rl-zoo3 through `--dry-run`, and list those that are refused.

python -m benchmarks.zoo_entries
"""

import json
import subprocess
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

from benchmarks.report import ROOT, print_table
from vecmask.config.algorithms import ALGORITHMS
from vecmask.config.entries import shipped_folders
from vecmask.config.yaml_files import load_file


def entries():
    for path in sorted(shipped_folders()["rl_zoo3/hyperparams"].glob("*.yml")):
        for name, settings in load_file(path).items():
            algo = path.stem if path.stem in ALGORITHMS else settings["model_class"]
            anything = "CartPole-v1" if "Discrete" in ALGORITHMS[algo].actions else "Pendulum-v1"
            env = {"atari": "PongNoFrameskip-v4", "default": anything}.get(name, name)
            yield ["--algo", algo, "--env", env, *(["-conf", str(path)] * (algo != path.stem))]


def verdict(words):
    command = [sys.executable, "train.py", *words, "--dry-run", "--json"]
    report = json.loads(subprocess.run(command, cwd=ROOT, capture_output=True).stdout)
    said = " ".join(problem["what"] for problem in report["problems"])
    if report["ok"]:
        return "passes", " ".join(remark["what"] for remark in report["repairs"] + report["warnings"])
    return "no such env here" if "not a registered env" in said else "refused", said


if __name__ == "__main__":
    jobs = list(entries())
    with ThreadPoolExecutor(2) as threads:
        verdicts = list(threads.map(verdict, jobs))
    for words, (kind, said) in zip(jobs, verdicts, strict=True):
        if said:
            print(words[1], words[3], f"({kind})", said)
    print_table([Counter(kind for kind, _ in verdicts)])
