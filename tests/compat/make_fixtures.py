"""Make the runs, studies and snapshot that hold later versions to a release.

Run it as a file, with a checkout of the released commit on the path, so that both `vecmask` and `tests` are
that commit's:

    git worktree add ../released 7d22aaf
    PYTHONPATH=../released python tests/compat/make_fixtures.py tests/compat/format_1

The folder must not exist. Users have files like these, so never remake them to make a test pass: a release
with a new format gets a new folder.
"""

import inspect
import json
import os
import re
import signal
import sqlite3
import sys
import tempfile
from contextlib import chdir, closing
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import sb3_contrib
import stable_baselines3
import surface
from cases import CASES, PYTHON_CONFIG, STOP_AT, STUDY, STUDY_CONFIG, TUNE, actions_of, run_in
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import VecNormalize

import vecmask
from tests import helpers
from tests.tuning.studies import states, trials_in

RELEASE = Path(vecmask.__file__).parent.parent


def ignore(*args):
    pass


def stop_halfway(steps, evaluation, is_best):
    if steps == STOP_AT:
        signal.raise_signal(signal.SIGTERM)


def write(path, data):
    """JSON with a line for each item of the second level, or of the third where there is one."""

    def text(value, depth):
        if isinstance(value, dict) and depth < 3 and value:
            lines = [f"{json.dumps(key)}: {text(item, depth + 1)}" for key, item in value.items()]
        elif isinstance(value, list) and depth < 2:
            lines = [json.dumps(item) for item in value]
        else:
            return json.dumps(value)
        opening, closing = "{}" if isinstance(value, dict) else "[]"
        body = ",\n".join(" " * (depth + 1) + line for line in lines)
        return f"{opening}\n{body}\n{' ' * depth}{closing}"

    path.write_text(text(data, 0) + "\n")


def inputs(name):
    """Random observations of the env's shapes, with masks that leave a choice."""
    rng = np.random.default_rng(0)

    def numbers(*shape):
        return rng.uniform(0, 3, shape).round(1).tolist()

    def step(index):
        if name == "parallel":
            agent, size = (("speaker_0", 3), ("listener_0", 11))[index % 2]
            return {"obs": numbers(size), "mask": None, "agent": agent}
        size = 9 if name == "self_play" else 5
        mask = (rng.permutation(size) < size - 2).astype(int).tolist()
        if name == "self_play":
            board = rng.integers(2, size=(3, 3, 2)).tolist()
            return {"obs": {"observation": board, "action_mask": mask}, "mask": mask}
        obs = {"state": numbers(6), "action_mask": mask} if name == "dqn_dict" else numbers(6)
        return {"obs": obs, "mask": mask}

    return [step(index) for index in range(24)]


def make_runs(name, case, folder):
    expected = {"steps": inputs(name)}
    for status, evaluated in (("finished", ignore), ("interrupted", stop_halfway)):
        (folder / status).mkdir(parents=True)
        with chdir(folder / status):
            if name == "python_config":
                Path("config.py").write_text(PYTHON_CONFIG)
            sys.orig_argv[:] = ["python", "train.py", *case.training.split()]
            listener = SimpleNamespace(note=ignore, progressed=ignore, evaluated=evaluated)
            outcome = helpers.train(case.training, watcher=listener)
            assert outcome.status == status, outcome
            run = run_in(Path())
            played = helpers.run(RELEASE / "enjoy.py", case.playing, cwd=".")
            assert played.returncode == 0, played.stderr
            expected[status] = {
                "actions": actions_of(run, expected["steps"]),
                "best_actions": actions_of(run / "best_model.zip", expected["steps"]),
                "enjoy": json.loads(played.stdout),
            }
            assert len(set(expected[status]["actions"])) > 1
    write(folder / "expected.json", expected)


def make_studies(folder):
    for status in ("finished", "interrupted"):
        (home := folder / status).mkdir(parents=True)
        (home / "tune.yml").write_text(STUDY_CONFIG)
        tune = RELEASE / "train.py", STUDY, TUNE
        done = helpers.run(*tune, "--max-total-trials 2", cwd=home)
        assert done.returncode == 0, done.stderr
        if status == "interrupted":
            process = helpers.start(*tune, "--max-total-trials 3 -n 1e7 --n-evaluations 2000", cwd=home)
            helpers.wait_for(lambda home=home: any(one.intermediate_values for one in trials_in(home)[2:]))
            process.terminate()
            process.communicate()
            assert states(trials_in(home)) == ["COMPLETE", "COMPLETE", "FAIL"]
        with closing(sqlite3.connect(next(home.rglob("study.db")), isolation_level=None)) as database:
            # Take out the machine's name and paths. Small pages make the file a fifth of the size.
            database.execute(
                "UPDATE trial_user_attributes "
                "SET value_json = json_set(value_json, '$.machine', 'elsewhere') WHERE key = 'owner'"
            )
            database.execute(
                "UPDATE study_user_attributes SET value_json = replace(value_json, ?, 'python train.py')",
                [f"{sys.executable} {tune[0]}"],
            )
            database.executescript("PRAGMA page_size = 512; VACUUM")


def yaml_keys(folder):
    """Try every word that the manual quotes, and every parameter of the classes that an entry configures."""
    algorithms = [
        item
        for package in (stable_baselines3, sb3_contrib)
        for item in vars(package).values()
        if hasattr(item, "policy_aliases")
    ] + [vecmask.MaskableDQN]
    policies = [policy for algorithm in algorithms for policy in algorithm.policy_aliases.values()]
    manual = "".join(page.read_text() for page in (RELEASE / "docs").glob("*.md"))
    words = set(re.findall(r"`([a-z][a-z_\d]*)`", manual))
    keys = sorted(
        words.union(
            *(inspect.signature(c).parameters for c in [*algorithms, *policies, VecNormalize, Monitor])
        )
    )
    refusal = str(helpers.check("--algo none").problems[0])
    found = {}
    for algo in re.search(r"one of ([\w, ]+)\.", refusal)[1].split(", "):
        insides = ("", "policy_kwargs", *(("normalize", "monitor_kwargs") if algo == "ppo" else ()))
        found[algo] = {inside: " ".join(surface.known_keys(algo, keys, folder, inside)) for inside in insides}
    return found


def make_snapshot(folder):
    with tempfile.TemporaryDirectory() as scratch:
        snapshot = {
            "bases": surface.bases(),
            "python": surface.python_names(run_in(folder / "normalize/finished")),
            "flags": {command: surface.flags(command) for command in surface.COMMANDS},
            "yaml": yaml_keys(Path(scratch)),
            "keys": surface.written_keys(Path(scratch), SimpleNamespace(readouterr=lambda: ("", ""))),
        }
    listed = {f"{owner}.{name}" for owner, names in surface.MEMBERS.items() for name in names.split()}
    assert listed <= snapshot["python"].keys(), listed - snapshot["python"].keys()
    write(folder / "public_api.json", snapshot)


def main(folder):
    assert helpers.ROOT == RELEASE != Path(__file__).resolve().parents[2], "put a release on PYTHONPATH"
    os.environ["PYTHONPATH"] = str(RELEASE)
    folder.mkdir()
    for name, case in CASES.items():
        make_runs(name, case, folder / name)
    make_studies(folder / "study")
    make_snapshot(folder)


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve())
