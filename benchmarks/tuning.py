"""Trials per hour on one fixed list of PPO trials, and what 200 trials do to memory and descriptors.

python -m benchmarks.tuning [--trials 12] [--steps 24576]
"""

import argparse
import subprocess
import sys
import tempfile
import time

import optuna
import psutil
from rl_zoo3.hyperparams_opt import sample_ppo_params

from benchmarks.report import ROOT, output_of, print_table


def fixed_list(count):
    """From the zoo's space. Minibatches below 32 are left out: with them the zoo would take hours."""
    study, found = optuna.create_study(sampler=optuna.samplers.RandomSampler(0)), []
    while len(found) < count:
        sample_ppo_params(trial := study.ask(), 0, 4, {})
        found += [trial.params] * (trial.params["batch_size_pow"] >= 5)
    return found


def trials_per_hour(program, jobs, trials, steps):
    """The whole command, start-up included."""
    with tempfile.TemporaryDirectory() as folder:
        storage = f"sqlite:///{folder}/study.db"
        study = optuna.create_study(study_name="fixed", storage=storage, direction="maximize")
        for params in trials:
            study.enqueue_trial(params)
        words = (
            f"{program} --algo ppo --env CartPole-v1 -params n_envs:4 -n {steps} -f {folder} "
            f"-optimize --pruner none --no-optim-plots --n-trials {len(trials)} --n-jobs {jobs} "
            f"--study-name fixed --storage {storage}"
        )
        start = time.perf_counter()
        output_of(*words.split())
        seconds = time.perf_counter() - start
        done = sum(trial.state.name == "COMPLETE" for trial in study.trials)
    return done * 3600 / seconds, done


def many_small_trials(jobs, count=200):
    """Trials of 64 steps, so that nearly all of their time is overhead."""
    rows = []
    with tempfile.TemporaryDirectory() as folder:
        words = (
            f"train.py --algo ppo_mask --env examples.packing:Packing -optimize --n-trials {count} "
            f"--n-jobs {jobs} "
            f"-n 64 -f {folder} --no-optim-plots -params n_envs:4 n_steps:16 batch_size:64 n_epochs:1"
        )
        process = psutil.Popen([sys.executable, *words.split()], cwd=ROOT, stdout=subprocess.PIPE, text=True)
        marks = [(0, time.perf_counter())]
        for done, _ in enumerate((line for line in process.stdout if line.startswith("trial ")), start=1):
            if done in (20, 80, 140, count - 5):
                marks.append((done, time.perf_counter()))
                (before, began), (_, now) = marks[-2:]
                family = [process, *process.children()[-1].children()]
                rows.append(
                    {
                        "--n-jobs": jobs,
                        "after trial": done,
                        "seconds a trial": f"{jobs * (now - began) / (done - before):.2f}" if before else "",
                        "private MB": f"{sum(member.memory_full_info().uss for member in family) / 1e6:.0f}",
                        "descriptors": sum(member.num_fds() for member in family),
                    }
                )
    return rows


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=12)
    parser.add_argument("--steps", type=int, default=24_576)
    args = parser.parse_args()
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    rows = []
    for name, program, jobs in (
        ("rl_zoo3", "-m rl_zoo3.train", 2),
        ("vecmask", "train.py", 1),
        ("vecmask", "train.py", 2),
    ):
        if args.trials:
            speed, done = trials_per_hour(program, jobs, fixed_list(args.trials), args.steps)
            rows.append({"tool": name, "--n-jobs": jobs, "complete": done, "trials an hour": f"{speed:,.0f}"})
    print_table(rows)
    print_table(many_small_trials(1) + many_small_trials(2))


if __name__ == "__main__":
    main()
