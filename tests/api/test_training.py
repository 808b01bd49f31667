"""`vecmask.train` and `vecmask.tune`, in the caller's process."""

import json
import os
import random
import signal
import sys
import threading
from functools import partial
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from stable_baselines3.common.callbacks import BaseCallback

import vecmask
from tests.helpers import ROOT, check, finish, parsed, record_of, refused, run
from tests.toys import Doors

TINY = {"n_steps": 32, "batch_size": 32, "n_epochs": 1, "n_envs": 2}


def train(folder, env=Doors, params=None, **flags):
    flags = {"n_timesteps": 128, "log_folder": folder, "verbose": 0} | flags
    return vecmask.train("ppo_mask", env, params=TINY | dict(params or {}), **flags)


def problems(*args, **flags):
    with pytest.raises(vecmask.ConfigError) as refusal:
        train(*args, **flags)
    return list(refusal.value.problems)


class At(BaseCallback):
    """It holds a lock, so it cannot be pickled."""

    def __init__(self, action):
        super().__init__()
        self.action, self.lock = action, threading.Lock()

    def _on_step(self):
        if self.num_timesteps == 80:
            self.action(self)
        return True


def process_state():
    handlers = [signal.getsignal(number) for number in signal.valid_signals()]
    generators = random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()
    of_torch = (
        torch.get_num_threads(),
        torch.is_grad_enabled(),
        torch.distributions.Distribution._validate_args,
    )
    rest = threading.enumerate(), dict(os.environ), Path.cwd(), sys.stdout, sys.modules["__main__"].__spec__
    return handlers, generators, of_torch, rest


def test_mistakes_are_the_commands_own_problems(tmp_path):
    theirs = check("--algo ppo_mask --env tests.toys:Doors --vec-env fast -params gama:1 -n 0").problems
    assert len(theirs) == 3
    assert problems(tmp_path, params={"gama": 1}, vec_env="fast", n_timesteps=0) == theirs
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    ("flags", "code", "advice"),
    [
        ({"gamma": 0.9}, "unknown-flag", "params={'gamma': ...}"),
        ({"eval_frq": 9}, "unknown-flag", "eval_freq?"),
        ({"seed": "many"}, "invalid-value", "integer"),
        ({"env_kwargs": ["length:3"]}, "invalid-value", "valid"),
        ({"env": Doors()}, "invalid-value", "class"),
        ({"grid": {"gamma": 0.9}}, "invalid-value", "gamma:[A,B]"),
        ({"grid": {}}, "missing-value", "single run"),
        ({"seeds": []}, "missing-value", "single run"),
    ],
)
def test_a_keyword_that_is_no_flag_or_has_another_type_is_named(flags, code, advice, tmp_path):
    problem = problems(tmp_path, vec_env="none", **flags)[0]
    assert (problem.code, advice in problem.fix) == (code, True)


def test_every_flag_of_the_command_is_a_keyword(tmp_path):
    defaults = parsed("train")
    flags = {name: value or None for name, value in defaults.items() if name not in ("algo", "as_json")}
    assert [problem.where for problem in problems(tmp_path, **flags | {"vec_env": "none"})] == ["--vec-env"]


@pytest.mark.slow
def test_it_trains_what_the_command_trains_and_leaves_the_process_as_it_was(tmp_path, capsys):
    words = [f"{key}:{value}" for key, value in TINY.items()]
    folder = finish("--algo ppo_mask --env tests.toys:Doors -n 128 --seed 3 -f", tmp_path, "-params", words)
    torch.set_num_threads(threads := torch.get_num_threads() + 2)
    try:
        before = process_state()
        meddler = At(lambda _: (os.chdir(tmp_path), os.environ.update(MEDDLED="1")))
        ours = train(tmp_path, partial(Doors, length=6), {"callback": meddler}, seed=3, n_timesteps=1.28e2)
        assert process_state() == before
    finally:
        torch.set_num_threads(threads - 2)
    assert (ours.env, ours.config["env_kwargs"], ours.status) == (
        "tests.toys:Doors",
        {"length": 6},
        "finished",
    )
    weights = [agent.model.policy.state_dict() for agent in (ours.load(), vecmask.load(folder.path))]
    assert all(torch.equal(weights[0][name], weights[1][name]) for name in weights[0])
    assert (ours.path / "Doors/command.txt").read_text().startswith("vecmask.train(algo='ppo_mask', env=")
    assert capsys.readouterr() == ("", "")


@pytest.mark.slow
def test_a_callback_serves_run_after_run(tmp_path):
    folders = []
    callback = At(lambda own: folders.append(own.run_folder))
    runs = [train(tmp_path, lambda: Doors(length=3), {"callback": [callback]}) for _ in range(2)]
    assert folders == [one.path for one in runs]
    assert (runs[1].path.name, record_of(runs[1])["plan"]["vec_env"]) == ("lambda_2", "subproc")


@pytest.mark.slow
def test_a_partials_keywords_hold_wherever_no_others_are_given(tmp_path):
    def checked(**flags):
        return train(tmp_path, partial(Doors, length=3), vec_env="dummy", dry_run=True, **flags)

    found = checked(params={"env_kwargs": {"form": "bool"}})
    assert found["hyperparams"]["env_kwargs"] == {"length": 3, "form": "bool"}
    found = checked(env_kwargs={"strict": False}, eval_env_kwargs={"strict": True})
    assert found["hyperparams"]["env_kwargs"] == {"length": 3, "strict": False}
    assert not any("made without length" in one["what"] for one in found["warnings"])
    found = checked(grid={"env_kwargs.length": np.arange(4, 6)})
    assert [one["hyperparams"]["env_kwargs"] for one in found["grid"]] == [{"length": 4}, {"length": 5}]


@pytest.mark.slow
def test_resuming_refuses_a_changed_function_and_other_spaces(tmp_path, capsys):
    def attempt(wrap, rate, **flags):
        params = {"learning_rate": lambda left: rate * left}
        return train(tmp_path, lambda: wrap(Doors()), params, vec_env="dummy", name="a", resume=True, **flags)

    first = attempt(gym.Wrapper, 1e-3)
    capsys.readouterr()
    assert (attempt(gym.Wrapper, 1e-3), capsys.readouterr().out) == (first, "")
    with refused("code-changed", "in learning_rate"):
        attempt(gym.Wrapper, 1e-4)
    with refused("code-changed", "in the env"):
        attempt(gym.wrappers.OrderEnforcing, 1e-3)
    before, stacked = record_of(first), partial(gym.wrappers.FrameStackObservation, stack_size=2)
    with refused("spaces-differ", r"observation_space .*\(2, 6\)"):
        attempt(stacked, 1e-3, n_timesteps=256, accept_changes=True)
    assert record_of(first) == before


def twice(number):
    signal.raise_signal(number)
    threading.Event().wait(0.1)
    signal.raise_signal(number)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("action", "raised", "status"),
    [
        (lambda _: 1 / 0, ZeroDivisionError, "failed"),
        (lambda _: sys.exit(0), vecmask.VecmaskError, "failed"),
        (lambda _: signal.raise_signal(signal.SIGTERM), KeyboardInterrupt, "interrupted"),
        (lambda _: twice(signal.SIGINT), KeyboardInterrupt, "interrupted"),
    ],
)
def test_whatever_ends_a_run_is_raised_once_it_is_saved(action, raised, status, tmp_path):
    before = process_state()
    with pytest.raises(raised):
        train(tmp_path, params={"callback": At(action)}, vec_env="dummy")
    assert process_state() == before
    (stopped,) = vecmask.list_runs(tmp_path)
    assert (stopped.status, stopped.num_timesteps) == (status, 80)
    assert train(tmp_path, params={"callback": At(action)}, vec_env="dummy", resume=True) == stopped
    assert stopped.status == "finished"


@pytest.mark.slow
def test_an_id_that_only_this_process_has_registered_reaches_the_workers(tmp_path, monkeypatch):
    monkeypatch.setitem(gym.registry, "Mine-v0", gym.envs.registration.EnvSpec("Mine-v0", lambda: Doors()))
    for env in ("Mine-v0", lambda: gym.make("Mine-v0")):
        assert record_of(train(tmp_path, env, vec_env="subproc"))["plan"]["rollouts"] == "workers"
    assert train(tmp_path, "Mine-v0", dry_run=True)["plan"]["action_mask"] == "env:action_masks"


SCRIPT = """
import vecmask
from matplotlib import pyplot
from tests.toys import Dial

print("the script runs")

class Mine(Dial):
    pass

figure = pyplot.figure()
params = {"n_steps": 64, "batch_size": 64, "search": {"gamma": [0.5, 0.6], "others": "keep"}}
study = vecmask.tune("ppo_mask", Mine, params=params, n_timesteps=256, n_trials=2, name="mine", verbose=0)
run = vecmask.train("ppo_mask", Mine, params=study.best_params, n_timesteps=256, verbose=0)
best = study.optuna.best_trial
assert (study.best_trial, study.best_score) == (best.number, best.value)
assert run.config["gamma"] == best.user_attrs["settings"]["gamma"]
print(study.path.name, run.status, pyplot.get_fignums(), (study.path / "history.png").exists())
"""


@pytest.mark.slow
def test_a_script_needs_no_main_guard_to_tune_and_train_a_class_of_its_own(tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    done = run("script.py", cwd=tmp_path, fresh=False, env=os.environ | {"PYTHONPATH": str(ROOT)})
    said = [line for line in done.stdout.splitlines() if "note:" not in line]
    assert said == ["the script runs", "mine finished [1] True"], done.stderr


@pytest.mark.slow
def test_two_lambdas_are_not_reported_as_seeds_of_one_env(tmp_path):
    def of_length(length, seed):
        return train(tmp_path, lambda: Doors(length=length), vec_env="dummy", seed=seed)

    runs = [of_length(3, seed=1), of_length(3, seed=2), of_length(9, seed=3)]
    rows = json.loads(vecmask.report(runs, output=tmp_path / "table.json").read_text())
    short = (runs[0].score + runs[1].score) / 2
    assert [(row["mean"], row["runs"]) for row in rows] == [(pytest.approx(short), 2), (runs[2].score, 1)]
