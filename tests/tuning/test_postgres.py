import os
import shutil
import subprocess
import tempfile
import threading
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import optuna
import pytest

from tests.helpers import command, free_port, raises, run, start, wait_for
from tests.tuning.studies import conf, lines_until, states, trials_in
from vecmask.tuning import storage

pytestmark = pytest.mark.slow

PASSWORD = "s3cret-word"


@pytest.fixture
def server():
    """A server of its own on loopback. PostgreSQL refuses to run as root."""
    pytest.importorskip("psycopg")
    initdb = shutil.which("initdb") or max(Path("/usr/lib/postgresql").glob("*/bin/initdb"), default=None)
    if initdb is None:
        pytest.skip("needs PostgreSQL")
    user, port = "postgres" if os.geteuid() == 0 else None, free_port()
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "password").write_text(PASSWORD)
        if user:
            shutil.chown(folder, user)

        def do(program, *words):
            tool = Path(initdb).with_name(program)
            subprocess.run([tool, "-D", "data", *words], cwd=folder, user=user, check=True)

        do("initdb", "-U", "tuner", "--pwfile=password", "-A", "scram-sha-256", "--no-sync")
        server = SimpleNamespace(
            url=f"postgresql://tuner:{PASSWORD}@127.0.0.1:{port}/postgres",
            start=partial(do, "pg_ctl", "start", "-l", "log", "-o", f"-h 127.0.0.1 -p {port} -k {folder}"),
            stop=partial(do, "pg_ctl", "stop", "-m", "fast"),
        )
        server.start()
        yield server
        if Path(folder, "data/postmaster.pid").exists():
            do("pg_ctl", "stop", "-m", "immediate")


@pytest.fixture
def database(server):
    return server.url


def gated(folder, database):
    search = {"env_kwargs.level": {"low": 1.0, "high": 9.0}}
    flags = conf(folder, search, "tests.tuning.envs:Gated", env_kwargs={"gate": str(folder)}, n_timesteps=512)
    return [*flags, *f"-optimize --no-optim-plots --study-name s --storage {database}".split()]


def test_a_trial_trains_on_and_is_recorded_across_a_restart_of_the_server(tmp_path, server):
    process = start("train.py", gated(tmp_path, server.url), "--max-total-trials 2 --n-evaluations 4")
    wait_for((tmp_path / "reached").exists)
    server.stop()
    (tmp_path / "open").touch()
    lines_until(process, "The trials go on")
    lines_until(process, "finished")
    server.start()
    said, errors = process.communicate()
    trials = trials_in(server.url)
    assert (process.returncode, states(trials)) == (0, ["COMPLETE"] * 2), errors
    assert list(trials[0].intermediate_values) == [1, 2, 3, 4]
    assert "storage is back" in said
    assert list(tmp_path.rglob("best.yml"))


def test_a_server_that_stays_away_ends_the_study_with_the_scores_that_it_lacks(
    tmp_path, server, capsys, monkeypatch
):
    def stop_the_server():
        wait_for((tmp_path / "reached").exists)
        server.stop()
        (tmp_path / "open").touch()

    monkeypatch.setattr(storage, "PATIENCE_SECONDS", 0.5)
    threading.Thread(target=stop_the_server, daemon=True).start()
    with raises("StudyError", r"Not recorded: trial 0 scored \d.*env_kwargs.level"):
        command(capsys, "train", gated(tmp_path, server.url), "--n-trials 2")


def test_a_host_that_falls_silent_loses_the_lock(database, monkeypatch):
    other = storage.Storage(database)
    monkeypatch.setattr(storage, "IDLE_SECONDS", 2)
    silent = storage.Storage(database)
    with silent.locked():
        with pytest.raises(storage.LockBusy), other.locked(0):
            pass
        with other.locked(20), silent.optuna.engine.connect() as optunas:
            assert optunas.exec_driver_sql("SHOW idle_in_transaction_session_timeout").scalar() == "2s"
    with silent.locked(0), pytest.raises(storage.LockBusy), other.locked(0):
        pass


def test_two_commands_meet_one_total_though_one_is_killed(tmp_path, database):
    flags = [*conf(tmp_path, {"env_kwargs.level": {"low": 1.0, "high": 9.0}}, n_timesteps=2048), "--seed", 1]
    flags += ["--storage", database, "--study-name", "shared"]
    tune = "-optimize --max-total-trials 6 --no-optim-plots"
    doomed, survivor = start("train.py", flags, tune), start("train.py", flags, tune)
    lines_until(doomed, " so far.")

    def being_run():
        trials = [
            trial
            for trial in trials_in(database)
            if trial.state.name == "RUNNING" and "seed" in trial.user_attrs
        ]
        return [trial for trial in trials if trial.user_attrs["owner"]["pid"] == doomed.pid]

    (lost,) = wait_for(being_run)
    doomed.kill()
    said = "".join([*doomed.communicate(), *survivor.communicate()])
    trials = trials_in(database)
    assert (survivor.returncode, sorted(states(trials))) == (0, ["COMPLETE"] * 6 + ["FAIL"])
    assert trials[lost.number].user_attrs["cause"] == "its worker vanished"
    assert [trial.params for trial in trials if trial.state.name == "COMPLETE"].count(lost.params) == 1
    assert len({str(trial.params) for trial in trials}) == 6

    trained = run("train.py", flags, "--trial-id 0 -n 64")
    assert trained.returncode == 0, trained.stderr
    said += trained.stdout + trained.stderr
    refused = run("train.py", flags, tune, "--json --storage", [f"{database}_absent"])
    assert (refused.returncode, "cannot be opened" in refused.stderr) == (2, True)
    said += (
        refused.stdout
        + refused.stderr
        + str(optuna.load_study(study_name="shared", storage=database).user_attrs)
    )
    assert "tuner:***@" in next(tmp_path.rglob("command.txt")).read_text()
    assert PASSWORD not in said
    assert not any(PASSWORD.encode() in path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())
