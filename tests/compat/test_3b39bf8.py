"""Runs, a grid and a study that commit 3b39bf8 wrote still load, act alike, go on and show in a report."""

import csv
import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest

import vecmask
from tests.compat.cases import actions_of
from tests.compat.cases_3b39bf8 import COMMANDS, FIXTURES, TOTAL, runs_in
from tests.helpers import ROOT, command, record_of, run

RUNS = ["set_policy", "dependent", "self_play", "extended", "grid", "script"]
either_status = pytest.mark.parametrize("status", ["finished", "interrupted"])


@pytest.fixture
def copy_of(tmp_path, monkeypatch):
    """Copy a fixture, and work in the copy."""

    def copy(name, status):
        if name == "self_play":
            pytest.importorskip("pettingzoo.classic")
        monkeypatch.chdir(shutil.copytree(FIXTURES / name / status, tmp_path / "copy"))
        return Path.cwd()

    return copy


def run_again(name, capsys):
    if name == "script":
        done = run(["./train.py"], cwd=Path.cwd(), fresh=False, env=os.environ | {"PYTHONPATH": str(ROOT)})
        assert done.returncode == 0, done.stderr
    else:
        code, said = command(capsys, "train", COMMANDS[name])
        assert code == 0, said


@either_status
@pytest.mark.parametrize("name", RUNS)
@pytest.mark.slow
def test_a_run_acts_as_it_did(name, status, copy_of):
    expected = json.loads((FIXTURES / name / "expected.json").read_text())
    folders = runs_in(copy_of(name, status))
    assert [actions_of(folder, expected["steps"]) for folder in folders] == expected[status]
    assert {vecmask.Run(folder).status for folder in folders} == {status}


@pytest.mark.parametrize("name", RUNS)
@pytest.mark.slow
def test_an_interrupted_run_goes_on_in_its_own_folder(name, copy_of, capsys):
    folders = runs_in(copy_of(name, "interrupted"))
    earlier = [vecmask.Run(folder).evaluations["results"] for folder in folders]
    first_code = record_of(folders[0])["code"]
    run_again(name, capsys)
    assert runs_in(Path.cwd()) == folders
    record = record_of(folders[0])
    assert (record["format_version"], record["code"]) == (2, first_code)
    assert record["fingerprints"]["env"]
    assert "functions" not in record
    for folder, results in zip(folders, earlier, strict=True):
        resumed = vecmask.Run(folder)
        assert (resumed.status, resumed.num_timesteps) == ("finished", TOTAL)
        assert resumed.evaluations["timesteps"].tolist() == [48, 96, 144, 192]
        np.testing.assert_equal(resumed.evaluations["results"][: len(results)], results)
        assert resumed.score == resumed.held_out["final model"]["reward"].value


@pytest.mark.parametrize("name", ["extended", "grid", "script"])
@pytest.mark.slow
def test_a_finished_run_is_left_as_it_is(name, copy_of, capsys):
    before = [record_of(folder) for folder in runs_in(copy_of(name, "finished"))]
    run_again(name, capsys)
    assert [record_of(folder) for folder in runs_in(Path.cwd())] == before


@pytest.mark.slow
def test_a_finished_runs_held_out_instances_are_still_those_of_vecmask_evaluate(copy_of, capsys):
    (folder,) = runs_in(copy_of("set_policy", "finished"))
    recorded = {player["name"]: player for player in record_of(folder)["held_out"]["players"]}
    rule = "tests.compat.plant.shortest"
    code, said = command(capsys, "evaluate", folder, rule, "--n-episodes 4 --vec-env dummy --csv rows.csv")
    assert code == 0, said
    rows = list(csv.DictReader(Path("rows.csv").read_text().splitlines()))
    for name, player in (("final model", str(folder)), (rule, rule)):
        rewards = [float(row["reward"]) for row in rows if row["player"] == player]
        assert np.mean(rewards) == pytest.approx(recorded[name]["mean_reward"], abs=1e-5)


@pytest.mark.slow
def test_a_report_has_the_score_of_each_finished_run(tmp_path):
    pytest.importorskip("matplotlib")
    runs = shutil.copytree(FIXTURES, tmp_path / "runs")
    vecmask.report(runs, output=tmp_path / "table.json")
    groups = [row for row in json.loads((tmp_path / "table.json").read_text()) if row["kind"] == "group"]
    scores = [record_of(path.parent)["score"] for path in runs.glob("*/finished/**/run.json")]
    assert sorted(row["mean"] for row in groups) == pytest.approx(sorted(scores))
    assert [(row["runs"], row["unfinished"]) for row in groups] == [(1, 1)] * len(scores)


@either_status
@pytest.mark.slow
def test_a_study_goes_on_with_its_trials(status, copy_of, capsys):
    table = copy_of("study", status) / "runs/ppo_mask/studies/jobs/trials.csv"
    before = list(csv.DictReader(table.read_text().splitlines()))
    code, said = command(capsys, "train", COMMANDS["study"], "--n-trials 1")
    assert code == 0, said
    *old, new = csv.DictReader(table.read_text().splitlines())
    assert [(row["state"], row["value"]) for row in old] == [(row["state"], row["value"]) for row in before]
    assert new["state"] == "COMPLETE"
