import json

import pytest

from tests.helpers import command, run
from tests.tuning.studies import conf
from vecmask.errors import one_line, without_passwords

URL = "postgresql://u:my s3cret@localhost/x"
ENV = "tests.tuning.envs:connected"


@pytest.mark.parametrize(
    ("text", "hidden"),
    [
        ("at pg://me:my s3cret word@h/db now", "at pg://me:***@h/db now"),
        ("pg://me:123 s3cret@h", "pg://me:***@h"),
        ("pg://me:s3 cr@et@h", "pg://me:***@h"),
        ("{'a': 'pg://h?password=my s3cret', 'b': 1}", "{'a': 'pg://h?password=***', 'b': 1}"),
        ("pg://h?sslpassword=s3'cret&user=me", "pg://h?sslpassword=***&user=me"),
        ("redis://h:6379 and pg://me:s3cret@h", "redis://h:6379 and pg://me:***@h"),
        ("mssql://h/db?PWD=s3cret", "mssql://h/db?PWD=***"),
        ("http://sim:8080/easy@v1", None),
        ("pg://me:***@h is down; ask a@b", None),
        ("pg://h?password=*** cannot be opened", None),
        ("http://h:80/docs is by a@b", None),
        ("http://[::1]:80 is by a@b", None),
    ],
)
def test_a_password_is_hidden_whole_and_nothing_else_is(text, hidden):
    assert without_passwords({"key": [text, 1]}) == {"key": [hidden or text, 1]}
    assert one_line(OSError(text)) == f"OSError: {hidden or text}"


def files_with_the_password(folder):
    return {path.name for path in folder.rglob("*") if path.is_file() and b"s3cret" in path.read_bytes()}


@pytest.mark.slow
def test_only_the_files_that_make_the_env_again_keep_its_password(tmp_path, capsys, monkeypatch):
    pytest.importorskip("wandb")
    monkeypatch.setenv("WANDB_MODE", "offline")
    flags = [*conf(tmp_path, {}, ENV), "--json", "--track", "-tb", tmp_path / "tb"]
    tracked = run("train.py", flags, "--env-kwargs", [f"db:'{URL}'"])
    assert json.loads(tracked.stdout)["hyperparams"]["env_kwargs"] == {"db": "postgresql://u:***@localhost/x"}
    said = tracked.stdout + tracked.stderr
    said += command(capsys, "train", conf(tmp_path, {}, ENV, env_kwargs={"db": f"{URL}2"}))[1]
    outputs = "-o", tmp_path / "report.html", "--csv", tmp_path / "table.csv"
    said += command(capsys, "report", tmp_path / "logs", *outputs)[1]
    assert "u:***@localhost/x2" in (tmp_path / "table.csv").read_text()
    assert files_with_the_password(tmp_path) == {"tune.yml", "config.yml", "args.yml"}
    assert "s3cret" not in said


@pytest.mark.slow
def test_a_study_keeps_a_searched_password_only_where_trials_are_trained_from(tmp_path, capsys):
    ways = [{"db": URL}, {"db": URL, "fault": True}]
    flags = conf(tmp_path, {"env_kwargs": ways}, ENV, env_kwargs=ways[0])
    _, said = command(capsys, "train", flags, "-optimize --sampler random --seed 1 --n-trials 5")
    assert "nothing answers at postgresql://u:***@" in said
    assert "s3cret" not in said
    assert files_with_the_password(tmp_path) == {"tune.yml", "best.yml", "study.db"}
