"""Every stored run opens as one of today's, unchanged on disk, and one from the future is refused."""

import json
import pickle
import pkgutil
import shutil
from pathlib import Path

import pytest

import vecmask
from tests.compat.cases import CASES, FIXTURES, run_in
from tests.helpers import check, command, record_of, run

RELEASES = ["format_1", "format_1_3b39bf8"]

STORED_NAMES = [
    "vecmask.algos.dqn.replay.MaskedDictReplayBuffer",
    "vecmask.algos.dqn.replay.MaskedReplayBuffer",
    "vecmask.algos.structured.TableDictRolloutBuffer",
    "vecmask.algos.structured.TableRolloutBuffer",
    "vecmask.config.references.Ref",
    "vecmask.envs.adapting.Leaf",
    "vecmask.envs.adapting.SpaceAdapter",
    "vecmask.masks.layout.MaskLayout",
    "vecmask.masks.layout.MixedActions",
    "vecmask.policies.autoregressive.AutoregressivePolicy",
    "vecmask.policies.extractors.IntCombinedExtractor",
    "vecmask.policies.extractors.IntFlattenExtractor",
    "vecmask.policies.sets.SetPolicy",
]
"""What the files of a release name. To move one, `vecmask/run/upgrade.py` must first learn its new place."""


def contents_of(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture
def old_run(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(FIXTURES / "normalize/interrupted", tmp_path / "copy"))
    return run_in(Path.cwd())


def rewrite(folder, **keys):
    (folder / "run.json").write_text(json.dumps(record_of(folder) | keys))


@pytest.mark.parametrize("release", RELEASES)
def test_listing_unpickles_nothing_and_changes_no_file(release, tmp_path, monkeypatch):
    logs = shutil.copytree(FIXTURES.with_name(release), tmp_path / "logs")
    before = contents_of(logs)
    for name in ("load", "loads", "Unpickler"):
        monkeypatch.setattr(pickle, name, pytest.fail)
    runs = vecmask.list_runs(logs)
    assert len(runs) == len(list(logs.rglob("run.json"))) > 10
    assert [run.status for run in runs] == [run.path.relative_to(logs).parts[1] for run in runs]
    assert None not in [run.score for run in runs]
    assert contents_of(logs) == before


@pytest.mark.slow
def test_loading_playing_and_a_dry_run_change_no_file(old_run, capsys):
    before = contents_of(Path.cwd())
    assert vecmask.load(old_run).model.num_timesteps == record_of(old_run)["num_timesteps"]
    assert command(capsys, "enjoy", CASES["normalize"].playing)[0] == 0
    assert check(CASES["normalize"].training).plan.resume_from == str(old_run)
    assert contents_of(Path.cwd()) == before


def test_a_newer_format_is_refused_by_every_reader(old_run):
    (old_run / "run.json").write_text('{"format_version": 3, "layout": "unknown"}')
    with pytest.raises(vecmask.ConfigError) as refusal:
        vecmask.load(old_run)
    for (problem,) in (refusal.value.problems, check(CASES["normalize"].training).problems):
        assert (problem.code, problem.where) == ("newer-format", str(old_run / "run.json"))
        assert "format_version 3" in problem.what
    listed = vecmask.Run(old_run)
    assert (listed.status, "format_version 3" in listed.error) == ("damaged", True)


@pytest.mark.parametrize("keys", [{"format_version": 2}, {"format_version": "1"}, {"plan": []}, {"time": 1}])
def test_a_record_that_is_not_of_its_format_is_damaged(keys, old_run):
    rewrite(old_run, **keys)
    with pytest.raises(vecmask.ConfigError) as refusal:
        vecmask.load(old_run)
    (problem,) = refusal.value.problems
    assert (problem.code, problem.where) == ("damaged-file", str(old_run / "run.json"))


@pytest.mark.slow
def test_runs_with_no_fingerprints_are_told_apart_by_the_hash_of_their_env(old_run):
    rewrite(shutil.copytree(old_run, old_run.with_name("Doors_2")), functions={"env": "b"})
    rewrite(old_run, functions={"env": "a"})
    rows = json.loads(run("-m vecmask ls --json", Path.cwd()).stdout)
    assert [row["settings"] for row in rows] == [{"env_function": "a"}, {"env_function": "b"}]


@pytest.mark.parametrize("name", STORED_NAMES)
def test_a_name_in_a_stored_file_still_leads_to_its_object(name):
    assert pkgutil.resolve_name(name).__name__ == name.rpartition(".")[2]
