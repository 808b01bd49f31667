import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import optuna
import pytest

from tests.helpers import free_port, run, start, wait_for
from tests.tuning.studies import conf, lines_until, states, trials_in

pytestmark = pytest.mark.slow

PASSWORD = "s3cret-word"


@pytest.fixture
def database():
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
        do("pg_ctl", "start", "-l", "log", "-o", f"-h 127.0.0.1 -p {port} -k {folder}")
        yield f"postgresql://tuner:{PASSWORD}@127.0.0.1:{port}/postgres"
        do("pg_ctl", "stop", "-m", "immediate")


def test_two_commands_meet_one_total_though_one_is_killed(tmp_path, database):
    flags = [*conf(tmp_path, {"env_kwargs.level": {"low": 1.0, "high": 9.0}}, n_timesteps=2048), "--seed", 1]
    flags += ["--storage", database, "--study-name", "shared"]
    tune = "-optimize --max-total-trials 6 --no-optim-plots"
    doomed, survivor = start("train.py", flags, tune), start("train.py", flags, tune)
    lines_until(doomed, "trials so far")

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
