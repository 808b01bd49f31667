"""However a run ends, and whatever the user's code does to the process, it is saved with a true status."""

import os
import resource
import signal
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pytest
from stable_baselines3.common.callbacks import BaseCallback

from tests.helpers import ROOT, SMALL, Watcher, check, is_of_kind, record_of, run, start, steps_of, train
from vecmask.run import files
from vecmask.training import trainer

RUN = (
    "--algo ppo_mask --env tests.toys:Doors --vec-env dummy -n 512 --eval-freq 128 "
    f"-params final_episodes:2 {SMALL}"
)


class Misbehaves(BaseCallback):
    def __init__(self, how):
        super().__init__()
        self.how = how

    def _on_step(self):
        if self.num_timesteps == 200:
            if self.how == "exit":
                sys.exit()
            elif self.how == "spoil the statistics":
                self.model.ep_info_buffer.append({})
            else:
                signal.raise_signal(getattr(signal, self.how))
        return True


def misbehaving(how):
    return [f"callback:[{{'{__name__}.Misbehaves': {{'how': '{how}'}}}}]"]


def assert_saved(outcome, status, steps):
    record = record_of(outcome.folder.path)
    assert (outcome.status, record["status"], record["num_timesteps"]) == (status, status, steps)
    assert steps_of(outcome.folder.final_model) == outcome.folder.checkpoints()[0][0] == steps


@pytest.mark.parametrize("name", ["SIGHUP", "SIGUSR1"])
@pytest.mark.slow
def test_a_closed_terminal_or_a_schedulers_warning_saves(name, tmp_path):
    number = getattr(signal, name)
    before = signal.signal(number, signal.SIG_DFL)
    try:
        outcome = train(RUN, misbehaving(name), "-f", tmp_path)
        assert signal.getsignal(number) == signal.SIG_DFL
    finally:
        signal.signal(number, before)
    assert outcome.signal == number
    assert_saved(outcome, "interrupted", 200)


@pytest.mark.slow
def test_under_nohup_a_run_goes_on(tmp_path):
    before = signal.signal(signal.SIGHUP, signal.SIG_IGN)
    try:
        assert train(RUN, misbehaving("SIGHUP"), "-f", tmp_path).status == "finished"
    finally:
        signal.signal(signal.SIGHUP, before)


def test_sys_exit_in_a_callback_fails_the_run_after_saving(tmp_path):
    outcome = train(RUN, misbehaving("exit"), "-f", tmp_path)
    assert_saved(outcome, "failed", 200)
    assert record_of(outcome.folder.path)["error"] == "SystemExit"


@pytest.mark.slow
def test_an_error_in_our_own_reporting_loses_nothing(tmp_path):
    outcome = train(RUN, misbehaving("spoil the statistics"), "-f", tmp_path)
    assert isinstance(outcome.error, KeyError)
    assert_saved(outcome, "failed", outcome.progress.steps)
    assert_saved(train(RUN, "-f", tmp_path, listener=Watcher(256, lambda: 1 / 0)), "failed", 256)


@pytest.mark.slow
def test_sys_exit_in_a_policy_is_no_success(tmp_path):
    (tmp_path / "quits.py").write_text("import sys\ndef Layer(): sys.exit(0)")
    done = run(ROOT / "train.py", "-params", ["policy_kwargs:dict(activation_fn=quits.Layer)"], cwd=tmp_path)
    assert (done.returncode != 0, "SystemExit" in done.stderr) == (True, True)


@pytest.mark.slow
def test_code_that_changes_the_working_folder_moves_no_file(tmp_path):
    (tmp_path / "sim").mkdir()
    (tmp_path / "wanders.py").write_text(
        "import os, pathlib, pettingzoo\nos.chdir(pathlib.Path(__file__).with_name('sim'))\n"
        "def game(**kwargs): return pettingzoo.make('aec', 'classic/tictactoe-v3', **kwargs)"
    )
    (tmp_path / "my.yml").write_text(
        "default: {n_timesteps: 32, n_steps: 32, batch_size: 32, n_envs: 1, final_episodes: 2}"
    )
    which, first = "--algo ppo_mask --env wanders:game -f logs", "logs/ppo_mask/game_1"
    for words in (
        (ROOT / "train.py", which, "-conf my.yml -params opponent:random"),
        (ROOT / "train.py", which, f"-conf my.yml -tb tb -i {first}/game.zip -params opponent:{first}"),
        (ROOT / "enjoy.py", which, f"-n 4 --opponent {first} --reward-log rewards --video game.gif"),
    ):
        done = run(*words, cwd=tmp_path)
        assert done.returncode == 0, done.stderr
    assert "Playing logs/ppo_mask/game_2/game.zip" in done.stdout
    assert record_of(tmp_path / "logs/ppo_mask/game_2")["status"] == "finished"
    assert {"tb", "rewards", "game.gif"} <= {path.name for path in tmp_path.iterdir()}
    assert not list((tmp_path / "sim").iterdir())


CHATTY = (
    "import sys, gymnasium as gym\nclass Env(gym.Wrapper):\n"
    "    def __init__(self): super().__init__(gym.make('CartPole-v1'))\n"
    "    def step(self, action):\n"
    "        print('step', flush=True); print('step', file=sys.stderr); return super().step(action)"
)


@pytest.mark.slow
@pytest.mark.parametrize("stream", ["closed pipe", "/dev/full", "closed descriptor"])
def test_output_that_nobody_takes_fails_nothing(stream, tmp_path):
    (tmp_path / "chatty.py").write_text(CHATTY)
    words = (
        ROOT / "train.py",
        f"--env chatty:Env --vec-env subproc -n 64 --verbose 2 -params n_envs:2 final_episodes:2 {SMALL}",
    )
    if stream == "closed descriptor":
        options = {"stdout": subprocess.DEVNULL, "preexec_fn": lambda: os.closerange(1, 3)}
        process = start(*words, "--json", cwd=tmp_path, **options)
    else:
        unread, sink = os.pipe() if stream == "closed pipe" else [os.open(stream, os.O_WRONLY) for _ in "ab"]
        os.close(unread)
        process = start(*words, cwd=tmp_path, stdout=sink, stderr=sink)
        os.close(sink)
    process.communicate()
    assert (process.returncode, record_of(tmp_path / "logs/ppo/Env_1")["status"]) == (0, "finished")


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::pytest.PytestUnhandledThreadExceptionWarning")
def test_a_full_disk_under_tensorboard_is_named_and_the_model_is_saved(tmp_path):
    def redirect():
        events = next(tmp_path.rglob("events.*"))
        events.unlink()
        events.symlink_to("/dev/full")

    outcome = train(RUN, "-tb", tmp_path / "tb", "-f", tmp_path, listener=Watcher(128, redirect))
    assert is_of_kind(outcome.error, "SaveError")
    assert f"{tmp_path}/tb/Doors/MaskablePPO_1 could not be written: the disk is full" in str(outcome.error)
    assert_saved(outcome, "failed", outcome.progress.steps)


def test_a_disk_that_is_full_from_the_start_is_named(tmp_path):
    plan, limits = check(RUN, "-f", tmp_path).plan, resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100, limits[1]))
    try:
        outcome = trainer.train(plan)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert f"{outcome.folder.record} could not be written: the disk is full" in str(outcome.error)
    assert not outcome.folder.is_alive()


@pytest.fixture
def held(monkeypatch):
    """The names of files that cannot be replaced, as on Windows while a program has them open."""
    names, replace = set(), os.replace

    def as_on_windows(source, target):
        if Path(target).name in names:
            raise PermissionError(13, "Access is denied")
        replace(source, target)

    monkeypatch.setattr(os, "replace", as_on_windows)
    return names


def test_a_rename_waits_for_a_reader(held, tmp_path):
    held.add("run.json")
    threading.Timer(0.05, held.clear).start()
    files.write_text(tmp_path / "run.json", "new")
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("run.json", "new")]


@pytest.mark.slow
def test_a_reader_that_stays_costs_no_evaluation_and_no_model(held, tmp_path, monkeypatch):
    monkeypatch.setattr(files, "RENAME_SECONDS", 0.0)
    held.update(("evaluations.npz", "Doors.zip"))
    listener = Watcher(512, lambda: held.remove("evaluations.npz"))
    outcome = train(RUN, "-f", tmp_path, listener=listener)
    assert "evaluations.npz could not be replaced" in listener.notes[0]
    assert np.load(outcome.folder.evaluations)["timesteps"].tolist() == [128, 256, 384, 512]
    assert "Doors.zip could not be replaced" in str(outcome.error)
    assert (outcome.status, outcome.folder.checkpoints()[0][0]) == ("failed", 512)
