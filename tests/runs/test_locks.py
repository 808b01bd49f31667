"""One process at a time trains a run: from its first moment, and on a file system with no flock too."""

import errno
import fcntl
import json
import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import vecmask
from tests.helpers import (
    ROOT,
    SMALL,
    check,
    command,
    finish,
    json_of,
    record_of,
    refused,
    start,
    text_of,
    wait_for,
)
from tests.tuning.studies import conf
from vecmask import locks
from vecmask.api import launch
from vecmask.locks import Lock, LockBusy, is_locked
from vecmask.run.folder import RunFolder

RUN = f"--algo ppo_mask --env tests.toys:Doors --vec-env dummy --eval-freq -1 -params n_envs:1 {SMALL}"
TINY = {"n_envs": 1, "n_steps": 32, "batch_size": 32, "n_epochs": 1}
WITHOUT_FLOCK = """
import errno, fcntl, socket, vecmask.cli, vecmask.locks
def flock(*arguments):
    raise OSError(errno.ENOLCK, "No locks available")
fcntl.flock = flock
vecmask.locks.BEAT_SECONDS = 0.05
if {hostname!r}:
    socket.gethostname = lambda: {hostname!r}
if __name__ == "__main__":
    vecmask.cli.main("train")
"""


def take_flock_away(monkeypatch, code=errno.ENOSYS):
    def flock(*arguments):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(fcntl, "flock", flock)


def start_without_flock(folder, hostname, *words):
    (folder / "launcher.py").write_text(WITHOUT_FLOCK.format(hostname=hostname))
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    return start(folder / "launcher.py", *words, fresh=False, env=environment)


def statuses(folder):
    return [row["status"] for row in json_of("ls", folder)[1]]


@pytest.mark.parametrize("code", [None, errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP])
def test_a_lock_has_one_holder_at_a_time(code, tmp_path, monkeypatch):
    if code:
        take_flock_away(monkeypatch, code)
    path, holders = tmp_path / "turn", []

    def hold(number):
        with Lock(path):
            holders.append(number)
            time.sleep(0.002)
            seen = list(holders), is_locked(path)
            holders.remove(number)
        return seen

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(hold, range(16))) == [([number], True) for number in range(16)]
    assert not is_locked(path)
    assert list(tmp_path.iterdir()) == [path]


def test_a_lease_does_not_pass_to_another_process_with_the_same_id(tmp_path, monkeypatch):
    take_flock_away(monkeypatch)
    with Lock(tmp_path / ".lock"):
        (lease,) = tmp_path.glob(".lease-*")
        holder = json.loads(lease.read_text())
    lease.write_text(json.dumps(holder))
    assert is_locked(tmp_path / ".lock")
    lease.write_text(json.dumps(holder | {"started": holder["started"] - 5}))
    assert not is_locked(tmp_path / ".lock")


def test_a_lease_that_beats_is_not_taken_although_its_machines_clock_is_behind(tmp_path, monkeypatch):
    take_flock_away(monkeypatch)
    lease = tmp_path / ".lease-0-.lock"
    lease.write_text(json.dumps({"machine": "far away", "pid": 1}))
    os.utime(lease, (1, 1))

    def beat_meanwhile(seconds):
        os.utime(lease, (2, 2))

    monkeypatch.setattr(time, "sleep", beat_meanwhile)
    with pytest.raises(LockBusy):
        Lock(tmp_path / ".lock").acquire(seconds=0)
    assert list(tmp_path.glob(".lease-*")) == [lease]


@pytest.mark.slow
@pytest.mark.parametrize("hostname", [None, "another-container"])
def test_with_no_flock_a_live_run_is_left_alone_and_a_killed_one_resumes(
    hostname, tmp_path, capsys, monkeypatch
):
    logs = tmp_path / "logs"
    words = RUN, "-n 1e9 --save-freq 64 --name job --resume -f", logs
    process = start_without_flock(tmp_path, hostname, *words)
    folder = wait_for(lambda: list(logs.glob("*/*/rl_model_64_steps.zip")))[0].parent
    take_flock_away(monkeypatch)
    assert statuses(logs) == ["running"]
    assert str(folder) in text_of(check(*words).problems, "run-is-alive")
    monkeypatch.setattr(locks, "BEAT_SECONDS", 0.05)
    if hostname is None:  # Here the process itself can be seen, so it need not beat.
        process.send_signal(signal.SIGSTOP)
        monkeypatch.setattr(locks, "SILENCE_SECONDS", 0)
        assert str(folder) in text_of(check(*words).problems, "run-is-alive")
    process.kill()
    process.wait()
    monkeypatch.setattr(locks, "SILENCE_SECONDS", 0.5 if hostname else 600)
    assert check(*words).plan.resume_from == str(folder)
    assert statuses(logs) == ["killed"]
    code, said = command(capsys, "train", *words, "-params time_limit:0.001s")
    assert (code, "Resuming from" in said, statuses(logs)) == (0, True, ["finished"])
    assert [path.name for path in logs.rglob(".*")] == [".lock"]


@pytest.mark.slow
def test_with_no_flock_a_killed_study_is_told_from_a_live_one_and_goes_on(tmp_path, capsys, monkeypatch):
    words = (
        conf(tmp_path, {"gamma": [0.9, 0.99]}),
        "-optimize --study-name s --no-optim-plots --storage",
        tmp_path / "s.log",
    )
    process = start_without_flock(tmp_path, None, *words, "-n 1e9")
    wait_for(lambda: list(tmp_path.rglob("study.json")))
    take_flock_away(monkeypatch)
    assert statuses(tmp_path / "logs") == ["running"]
    process.kill()
    process.wait()
    assert statuses(tmp_path / "logs") == ["killed"]
    (tmp_path / "s.log.lock").unlink(missing_ok=True)  # Optuna would wait for half a minute.
    assert "1 finished" in command(capsys, "train", *words, "--n-trials 1")[1]
    assert statuses(tmp_path / "logs") == ["finished"]


@pytest.mark.slow
def test_a_machine_with_no_flock_respects_the_run_of_one_that_has_it_and_names_the_way_out(
    tmp_path, monkeypatch
):
    words = RUN, "-n 32 --name job --resume -f", tmp_path
    folder = finish(*words)
    with monkeypatch.context() as patch:
        patch.setattr("socket.gethostname", lambda: "node7")
        lock = folder.hold()
    with monkeypatch.context() as patch:
        take_flock_away(patch)
        said = text_of(check(*words).problems, "run-is-alive")
        assert ("node7" in said, f"delete {lock.path}" in said) == (True, True)
        lock.path.unlink()
        assert check(*words).plan.is_finished
    lock.release()


def test_runs_that_start_together_get_different_folders(tmp_path):
    with ThreadPoolExecutor(8) as threads:
        folders = list(
            threads.map(lambda _: RunFolder.create(str(tmp_path), "ppo", "ALE/Pong-v5"), range(40))
        )
    assert {folder.path.name for folder in folders} == {f"ALE-Pong-v5_{number}" for number in range(1, 41)}


def train(folder, **flags):
    flags = {"name": "job", "resume": True, "n_timesteps": 32, "eval_freq": -1, "vec_env": "dummy"} | flags
    return vecmask.train("ppo_mask", "tests.toys:Doors", params=TINY, log_folder=folder, **flags)


def between(monkeypatch, stage, interruption):
    """Have something happen just before the next call's `claimed` or `launch`."""
    real = getattr(launch, stage)

    def interrupted(checked):
        monkeypatch.setattr(launch, stage, real)
        interruption()
        return real(checked)

    monkeypatch.setattr(launch, stage, interrupted)


@pytest.mark.slow
@pytest.mark.parametrize(("flags", "n_runs"), [("", 1), ("--seeds 1 --grid gamma:[0.9,0.8]", 2)])
def test_two_commands_that_start_together_train_each_run_once(flags, n_runs, tmp_path):
    processes = [start("train.py", RUN, "-n 64 --name job --resume -f", tmp_path, flags) for _ in range(2)]
    said = ["".join(process.communicate()) for process in processes]
    for process, text in zip(processes, said, strict=True):
        assert process.returncode == 0 or "is still alive" in text, text
    runs = list((tmp_path / "ppo_mask").iterdir())
    assert [record_of(run)["status"] for run in runs] == ["finished"] * n_runs


@pytest.mark.slow
def test_a_run_that_another_call_finished_during_preflight_is_not_trained_again(tmp_path, monkeypatch):
    between(monkeypatch, "claimed", lambda: train(tmp_path))
    assert [train(tmp_path).path] == list((tmp_path / "ppo_mask").iterdir())


@pytest.mark.slow
def test_a_run_is_held_before_it_has_a_folder_and_other_seeds_and_names_are_free(tmp_path, monkeypatch):
    def meanwhile():
        before = set(tmp_path.rglob("*"))
        for flags in ({"seed": 1}, {}, {"seeds": [2, 1]}):
            with refused("run-is-alive", "'job'"):
                train(tmp_path, **flags)
        assert train(tmp_path, seed=1, dry_run=True)["ok"]
        assert set(tmp_path.rglob("*")) == before
        train(tmp_path, seed=2)
        train(tmp_path, seed=1, name="other")

    between(monkeypatch, "launch", meanwhile)
    train(tmp_path, seed=1)
    runs = [(run.name, run.seed) for run in vecmask.list_runs(tmp_path)]
    assert runs == [("job", 2), ("other", 1), ("job", 1)]


def test_a_call_that_is_refused_after_its_claim_leaves_nothing(tmp_path, monkeypatch):
    def refuse():
        raise vecmask.ConfigError

    between(monkeypatch, "launch", refuse)
    with pytest.raises(vecmask.ConfigError):
        train(tmp_path / "logs")
    assert list(tmp_path.iterdir()) == []
