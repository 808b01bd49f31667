import json
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import pytest
from rich.cells import cell_len

from tests.helpers import ROOT, SMALL, command, listed, record_of, run, start, wait_for
from tests.results.clones import clone, held
from vecmask.display.listing import listing
from vecmask.run.catalog import entries_in
from vecmask.run.folder import RunFolder

NASTY = "[bold]a\x1b[2J\nb 日本語"


def entries(folder):
    return [SimpleNamespace(**row) for row in listed(folder)] if folder.exists() else []


@pytest.fixture(scope="module")
def logs(trained, tmp_path_factory):
    logs = tmp_path_factory.mktemp("listed")
    clone(trained, logs, 1.5, name=NASTY, setting="env_kwargs: {size: 10}\n")
    clone(trained, logs, 2.5, "running", name="long-" * 20, setting="policy_kwargs: dict(net_arch=[8, 8])\n")
    clone(trained, logs, float("nan"), "failed", error="ValueError: no doors", seed=2**31)
    (clone(trained, logs, 4) / "run.json").write_text("[]")
    (clone(trained, logs, 5, "interrupted", num_timesteps=100) / "evaluations.npz").unlink()
    shutil.copytree(ROOT / "tests/compat/format_1/study/interrupted/runs", logs, dirs_exist_ok=True)
    return logs


@pytest.mark.slow
def test_json_is_strict_and_needs_no_heavy_library_and_nothing_is_written(logs):
    def files():
        return {path: (path.stat().st_mtime_ns, path.stat().st_ctime_ns) for path in logs.rglob("*")}

    before, done = files(), run("-X importtime -m vecmask ls --json", logs, fresh=True)
    rows = json.loads(done.stdout, parse_constant=pytest.fail)
    assert [(row["status"], row["num_timesteps"], row["seed"]) for row in rows] == [
        ("finished", 512, 1),
        ("killed", 512, 2),
        ("failed", 512, 2**31),
        ("damaged", None, None),
        ("interrupted", 100, 5),
        ("interrupted", None, None),
    ]
    assert [row["score"] for row in rows[:4]] == [1.5, 2.5, None, None]
    assert (rows[0]["name"], rows[0]["path"]) == (NASTY, str(logs / "ppo_mask/Doors_1"))
    assert rows[0]["settings"] == {"env_kwargs.size": "10", "policy_kwargs.net_arch": None}
    study = {"kind": "study", "name": "dial", "env": "tests.toys:Dial", "trials": 2, "score": 50.546773}
    assert rows[-1].items() >= study.items()
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "numpy" in imported
    assert not imported & {"torch", "optuna", "pandas", "matplotlib", "scipy", "gymnasium"}
    assert files() == before


def test_in_a_pipe_an_entry_is_one_line_that_begins_with_its_path(logs, capsys):
    _, said = command(capsys, "ls", logs)
    lines = {line.split()[0]: " ".join(line.split()[1:]) for line in said.splitlines() if line}
    first, killed, failed, damaged, stopped = (lines[str(logs / f"ppo_mask/Doors_{n}")] for n in range(1, 6))
    assert first == r"[bold]a\x1b[2J\nb 日本語 finished 512 1 1.50 env_kwargs.size 10"
    assert killed.endswith("long- killed 512 2 2.50 policy_kwargs.net_arch [8, 8]")
    assert failed.endswith("ValueError: no doors")
    assert damaged.startswith(f"damaged {logs}/ppo_mask/Doors_4/run.json")
    assert stopped.startswith("interrupted 100/512 5")
    assert stopped.endswith("*")
    assert "max reward" in said


@pytest.mark.parametrize("width", [80, 110])
def test_in_a_terminal_every_line_fits_and_no_setting_is_lost(width, logs):
    lines = [text for text, _ in listing(entries_in(logs, pytest.fail), width)]
    assert max(map(cell_len, lines)) <= width
    for text in ("env_kwargs.size 10", "policy_kwargs.net_arch [8, 8]", "Doors_5", "killed", "no doors"):
        assert text in "\n".join(lines)


def test_an_empty_folder_is_said_to_be_so(tmp_path, capsys):
    assert command(capsys, "ls", tmp_path) == (0, f"{tmp_path} has no runs and no studies.\n")


def test_those_who_look_at_a_lock_do_not_take_each_other_for_the_run(trained):
    folder = RunFolder.at(trained)
    with ThreadPoolExecutor(4) as pool:
        assert not any(pool.map(lambda _: folder.is_alive(), range(400)))
        with held(folder.path):
            assert all(pool.map(lambda _: folder.is_alive(), range(20)))


@pytest.mark.slow
def test_a_live_run_shows_its_progress_between_checkpoints_until_it_is_killed(tmp_path):
    job = f"train.py --algo ppo_mask --env tests.toys:Doors -n 1e7 --vec-env dummy -params {SMALL} -f"
    process, seen = start(job, tmp_path), set()

    def has_progress():
        if not any(tmp_path.rglob("run.json")):
            return False
        seen.update(entry.status for entry in entries(tmp_path))
        return any(entry.num_timesteps for entry in entries(tmp_path))

    try:
        wait_for(has_progress)
    finally:
        process.kill()
        process.communicate()
    (entry,) = entries(tmp_path)
    assert (seen, entry.status, entry.total_timesteps) == ({"running"}, "killed", 10**7)
    assert entry.num_timesteps > record_of(entry.path)["num_timesteps"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("number", "status"), [(None, "finished"), (signal.SIGINT, "interrupted"), (signal.SIGKILL, "killed")]
)
def test_a_study_is_listed_while_it_runs_and_after(number, status, tmp_path):
    logs, search = tmp_path / "logs", "search: {gamma: [0.9, 0.99]}"
    (tmp_path / "tune.yml").write_text(f"default: {{n_timesteps: 64, n_envs: 1, {search}}}")
    job = f"train.py --algo ppo_mask --env tests.toys:Doors --vec-env dummy -params {SMALL} -optimize"
    flags = (
        f"--no-optim-plots --study-name a/b --n-trials {500 if number else 2} --storage",
        tmp_path / "s.log",
    )
    process = start(job, *flags, "-conf", tmp_path / "tune.yml", "-f", logs)
    if number:
        try:
            (live,) = wait_for(lambda: [entry for entry in entries(logs) if entry.trials])
        finally:
            process.send_signal(number)
        assert (live.status, live.total_trials, live.score is None) == ("running", 500, False)
    said, _ = process.communicate()
    (study,) = entries(logs)
    assert (study.kind, study.name, study.env, study.status) == ("study", "a/b", "tests.toys:Doors", status)
    if not number:
        assert (study.trials, f"Best trial: {study.best_trial}," in said) == (2, True)
        Path(study.path, "study.json").write_text("{}")
        assert [entry.status for entry in entries(logs)] == ["damaged"]
