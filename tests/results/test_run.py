import json
import os
import pickle
import shutil

import numpy as np
import pytest

import vecmask
from tests.helpers import record_of
from tests.results.clones import clone, held
from vecmask import ConfigError, Run, list_runs
from vecmask.run.logs import read_episodes


def refusal(function, *args, **kwargs):
    with pytest.raises(ConfigError) as raised:
        function(*args, **kwargs)
    (problem,) = raised.value.problems
    return problem.code, problem.where


def test_a_run_says_what_its_folder_holds(trained):
    run, record = Run(trained), record_of(trained)
    assert (run.algo, run.env, run.name, run.status) == ("ppo_mask", "tests.toys:Doors", None, "finished")
    assert (run.seed, run.num_timesteps, run.objective) == (record["seed"], 512, "max reward")
    assert (run.config["n_steps"], run.config["n_timesteps"]) == (32, 512)
    assert run.score == record["score"] == run.held_out["final model"]["reward"].value
    assert list(run.evaluations["timesteps"]) == [256, 512]
    assert "ppo_mask on tests.toys:Doors: finished at 512 steps, reward" in repr(run)


def test_a_run_stands_for_its_path_wherever_the_process_goes(trained, tmp_path, monkeypatch):
    monkeypatch.chdir(trained.parent)
    run = Run(trained.name)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "link").symlink_to(trained)
    assert os.fspath(run) == str(run) == str(trained)
    assert len({run, Run(run), Run("link"), pickle.loads(pickle.dumps(run)), *list_runs(".")}) == 1


def test_a_run_loads_its_final_or_its_best_model(trained, tmp_path):
    run = Run(clone(trained, tmp_path, 1))
    assert run.load().model.num_timesteps == vecmask.load(run).model.num_timesteps == 512
    (run.path / "Doors.zip").unlink()
    assert run.load(best=True).model.num_timesteps in (256, 512)
    (run.path / "best_model.zip").unlink()
    assert refusal(run.load, best=True) == ("no-such-model", str(run))


def test_a_run_follows_its_folder_and_drops_the_score_of_its_earlier_end(trained, tmp_path):
    run = Run(shutil.copytree(trained, tmp_path / "Doors_1"))
    assert (run.status, run.num_timesteps, bool(run.held_out)) == ("finished", 512, True)
    (run.path / "run.json").write_text(json.dumps(record_of(run) | {"status": "running"}))
    np.savez(run.path / "evaluations.npz", timesteps=[256, 768], results=[[0], [123]])
    with held(run.path):
        assert (run.status, run.num_timesteps, run.score, run.held_out) == ("running", 768, 123, {})
    assert run.status == "killed"
    shutil.rmtree(run)
    assert refusal(getattr, run, "status") == ("no-such-folder", str(run))


def test_a_run_that_has_written_only_its_record_is_running(trained, tmp_path):
    (folder := tmp_path / "Doors_1").mkdir()
    (folder / "run.json").write_text(
        json.dumps(record_of(trained) | {"status": "running", "num_timesteps": 0})
    )
    with held(folder):
        (run,) = list_runs(tmp_path)
        assert (run.status, run.score, run.evaluations, run.config["n_steps"]) == ("running", None, {}, 32)


def test_runs_are_listed_by_number_and_none_hides_another(trained, tmp_path):
    folders = [clone(trained, tmp_path, 1) for _ in range(11)]
    (folders[1] / "run.json").write_text("{")
    (tmp_path / "ppo_mask/loop").symlink_to(tmp_path)
    shutil.copy(trained / "0.monitor.csv", tmp_path)
    stray, *runs = list_runs(tmp_path)
    assert [run.path for run in runs] == folders
    assert [run.status for run in (stray, *runs[:3])] == ["unfinished", "finished", "damaged", "finished"]
    assert (runs[1].score, runs[1].algo, "run.json" in runs[1].error) == (
        None,
        "ppo_mask",
        True,
    )


def test_what_is_no_run_is_refused(tmp_path):
    assert list_runs(tmp_path) == []
    nowhere = tmp_path / "nowhere"
    assert refusal(Run, tmp_path) == refusal(vecmask.load, tmp_path) == ("not-a-run", str(tmp_path))
    assert refusal(Run, nowhere) == refusal(vecmask.load, nowhere) == ("no-such-file", str(nowhere))
    assert refusal(list_runs, nowhere) == ("no-such-folder", str(nowhere))


@pytest.mark.parametrize("extra", ["", ',"two\n7,7,7"'])
def test_the_last_episodes_are_those_of_the_whole_files(extra, tmp_path):
    for env in range(2):
        rows = "".join(f"{n * (env + 1)},3,{n + env / 2}{extra}\n" for n in range(5000))
        (tmp_path / f"{env}.monitor.csv").write_text(f'#{{"t_start": 0}}\nr,l,t\n{rows}12')
    whole, last = read_episodes(tmp_path, pytest.fail), read_episodes(tmp_path, pytest.fail, last=100)
    assert len(whole.rewards) == 10_000
    assert list(last.rewards) == list(whole.rewards[-100:])
