"""Runs and studies that version 0.1.0 wrote still load, play, resume and show in a report."""

import csv
import json
import pickle
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import yaml
from stable_baselines3.common.save_util import load_from_zip_file

import vecmask
from tests.compat.cases import (
    CASES,
    EVAL_FREQ,
    FIXTURES,
    STOP_AT,
    STUDY,
    TOTAL,
    TUNE,
    actions_of,
    member,
    run_in,
)
from tests.helpers import check, command, json_of, record_of, run
from tests.tuning.studies import states, trials_in

either_status = pytest.mark.parametrize("status", ["finished", "interrupted"])


@pytest.fixture
def copy_of(tmp_path, monkeypatch):
    """Copy a fixture, and work in the copy."""

    def copy(name, status):
        if name == "python_config" and sys.version_info[:2] != (3, 11):
            pytest.skip("its classes were pickled as the bytecode of Python 3.11")
        if name in ("self_play", "parallel"):
            pytest.importorskip("mpe2")
        monkeypatch.chdir(shutil.copytree(FIXTURES / name / status, tmp_path / "copy"))
        return Path.cwd()

    return copy


def expected_of(name):
    return json.loads((FIXTURES / name / "expected.json").read_text())


def rows_of(path):
    return list(csv.DictReader(path.read_text().splitlines()))


RECORDED_GAMES = """
import functools
import numpy as np
import vecmask.cli
from vecmask.envs import aec, lineup
from vecmask.training import evaluator

stream_of = functools.cache(np.random.default_rng)
lineup.generator_for = lambda purpose, seed: stream_of(seed)
evaluator.mask_getter = lambda venv: None  # Its resets would take draws.
make = aec.AECToGym.__init__
aec.AECToGym.__init__ = lambda *given, evaluating=False: make(*given[:4])
if __name__ == "__main__":
    vecmask.cli.main("enjoy")
"""
"""enjoy, on the games that the fixtures recorded: seats and opponents were drawn from the env's stream."""


@either_status
@pytest.mark.parametrize("name", CASES)
@pytest.mark.slow
def test_a_run_acts_and_scores_as_it_did(name, status, copy_of):
    home, expected = copy_of(name, status), expected_of(name)
    (home / "config.py").unlink(missing_ok=True)  # A run holds all that it needs.
    assert actions_of(run_in(home), expected["steps"]) == expected[status]["actions"]
    assert actions_of(run_in(home) / "best_model.zip", expected["steps"]) == expected[status]["best_actions"]
    if name == "self_play":
        (home / "replay.py").write_text(RECORDED_GAMES)
        played = run(home / "replay.py", CASES[name].playing, cwd=home, fresh=False)
        assert played.returncode == 0, played.stderr
        result = json.loads(played.stdout)
    else:
        code, result = json_of("enjoy", CASES[name].playing.removesuffix("--json"))
        assert code == 0
    for key, value in expected[status]["enjoy"].items():
        assert result[key] == (pytest.approx(value) if isinstance(value, float) else value), key


def updates_in(model):
    optimizer = load_from_zip_file(model)[1]["policy.optimizer"]
    return int(optimizer["state"][0]["step"])


@pytest.mark.parametrize("name", CASES)
@pytest.mark.slow
def test_an_interrupted_run_goes_on_from_its_checkpoint(name, copy_of, capsys):
    folder = run_in(copy_of(name, "interrupted"))
    released = run_in(FIXTURES / name / "interrupted")
    checkpoint = released / f"checkpoints/rl_model_{STOP_AT}_steps.zip"
    code, said = command(capsys, "train", CASES[name].training, f"--save-freq {TOTAL}")
    assert code == 0, said
    assert f"{checkpoint.name}, at step {STOP_AT}" in said
    assert run_in(Path.cwd()) == folder

    before, after = record_of(released), record_of(folder)
    assert (before["status"], before["num_timesteps"]) == ("interrupted", STOP_AT)
    assert (after["status"], after["num_timesteps"], after["seed"]) == ("finished", TOTAL, before["seed"])
    assert after["seconds"] > before["seconds"]
    assert (before["format_version"], after["format_version"]) == (1, 2)
    # Nothing is made up about its first start, and its model keeps the spaces that it was made for.
    assert (after["code"], len(after["resumed_code"]), after["started_from"]) == (None, 1, None)
    assert after["plan"]["keeps_boxes"]
    assert after["fingerprints"]["env"]
    evaluations = np.load(folder / "evaluations.npz")
    assert evaluations["timesteps"].tolist() == list(range(EVAL_FREQ, TOTAL + 1, EVAL_FREQ))
    np.testing.assert_equal(evaluations["results"][:2], np.load(released / "evaluations.npz")["results"])
    old, new = ((path / "0.monitor.csv").read_text().splitlines()[1:] for path in (released, folder))
    assert new[: len(old)] == old != new

    # The stop cost one update. Starting again would give them all, and a new optimizer fewer.
    final = f"{folder.name.removesuffix('_1')}.zip"
    assert updates_in(checkpoint) > 0
    whole = run_in(FIXTURES / name / "finished") / final
    since = updates_in(folder / final) - updates_in(checkpoint)
    assert since == updates_in(whole) // 2 + 2 * name.startswith("dqn")

    if name == "normalize":
        counts = [member(path, "vecnormalize").ret_rms.count for path in (checkpoint, folder / final)]
        assert counts == pytest.approx([STOP_AT, TOTAL], abs=0.01)
    if name.startswith("dqn"):
        old, new = (
            member(checkpoint, "replay_buffer"),
            pickle.loads((folder / "replay_buffer.pkl").read_bytes()),
        )
        assert (old.size(), new.size()) == (STOP_AT - 1, TOTAL - 1)
        np.testing.assert_equal(new.actions[: old.size()], old.actions[: old.size()])
        assert len(new.sample(4).actions) == 4
    if name == "self_play":
        old, new = (
            member(path, "state")["history"]["past_selves"]
            for path in (checkpoint, folder / f"rl_model_{TOTAL}_steps.zip")
        )
        assert new[: len(old)] == old
        assert [snapshot["steps"] for snapshot in new] == [0, 48, 96, 144]


@pytest.mark.slow
def test_an_interrupted_run_keeps_a_shipped_entry_that_has_changed_since(copy_of, capsys):
    folder = run_in(copy_of("normalize", "interrupted"))
    record, file = record_of(folder), folder / "Doors/config.yml"
    stored = yaml.safe_load(file.read_text())
    for settings in (record["config"], stored):  # As if the entry had had a gamma, and no ent_coef.
        settings["gamma"] = 0.9
        del settings["ent_coef"]
    (folder / "run.json").write_text(json.dumps(record))
    file.write_text(yaml.safe_dump(stored))
    words = CASES["normalize"].training.replace("--eval-episodes 2", "")

    (problem,) = check(words.replace("n_epochs:1", "n_epochs:2")).problems
    assert (problem.code, problem.where) == ("setting-changed", "-params")
    assert "n_epochs is 2" in problem.what
    fresh = check(words.replace("--resume", "")).plan.config
    settings = fresh.hyperparams
    assert (settings.get("gamma"), settings["ent_coef"], fresh.eval_episodes) == (None, 0.01, 10)

    code, said = command(capsys, "train", words)
    assert code == 0, said
    after = record_of(folder)
    assert (after["status"], after["config"]["gamma"], after["config"].get("ent_coef")) == (
        "finished",
        0.9,
        None,
    )
    assert np.load(folder / "evaluations.npz")["results"].shape == (TOTAL // EVAL_FREQ, 2)


@pytest.mark.slow
def test_a_finished_run_is_extended_in_place(copy_of, capsys):
    folder = run_in(copy_of("normalize", "finished"))
    earlier = np.load(folder / "evaluations.npz")["results"]
    code, said = command(capsys, "train", CASES["normalize"].training, f"--exp-id 1 -n {TOTAL + EVAL_FREQ}")
    assert code == 0, said
    record, extended = record_of(folder), vecmask.Run(folder)
    assert (record["format_version"], record["extended_from"]) == (2, [TOTAL])
    assert (extended.status, extended.num_timesteps) == ("finished", TOTAL + EVAL_FREQ)
    np.testing.assert_equal(extended.evaluations["results"][:-1], earlier)
    assert extended.score == extended.held_out["final model"]["reward"].value


@pytest.mark.slow
def test_a_run_that_began_with_a_model_of_unknown_content_goes_on_with_or_without_it(copy_of):
    folder = run_in(copy_of("normalize", "interrupted"))
    model = run_in(FIXTURES / "normalize/finished") / "Doors.zip"
    (problem,) = check(CASES["normalize"].training, "-i", model).problems
    assert (problem.code, problem.where) == ("setting-changed", "-i")
    flags = folder / "Doors/args.yml"
    flags.write_text(yaml.safe_dump(yaml.safe_load(flags.read_text()) | {"trained_agent": "gone/Doors.zip"}))
    for words in ((), ("-i", model)):
        assert check(CASES["normalize"].training, *words).plan.resume_from == str(folder)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["dqn", "dqn_dict"])
def test_a_new_run_starts_from_a_finished_ones_model_and_buffer(name, copy_of, capsys):
    folder = run_in(copy_of(name, "finished"))
    words = CASES[name].training.replace("--resume", ""), "-n 4 -i", folder / "Doors.zip"
    assert command(capsys, "train", *words)[0] == 0
    assert pickle.loads((folder.with_name("Doors_2") / "replay_buffer.pkl").read_bytes()).size() == TOTAL + 4


@pytest.mark.slow
def test_a_finished_run_is_an_opponent(copy_of, capsys):
    folder = run_in(copy_of("self_play", "finished"))
    words = CASES["self_play"].playing.removesuffix("--json"), "--opponent", folder
    code, said = command(capsys, "enjoy", *words)
    assert (code, "12 Episodes" in said, "Illegal actions: 0" in said) == (0, True, True)


@pytest.mark.slow
def test_a_report_scores_the_finished_runs_and_counts_the_others(tmp_path, capsys):
    pytest.importorskip("matplotlib")
    runs = shutil.copytree(FIXTURES, tmp_path / "runs")
    code, said = command(
        capsys, "report", runs, "-o", tmp_path / "page.html", "--csv", tmp_path / "table.csv"
    )
    rows = rows_of(tmp_path / "table.csv")
    assert code == 0
    counts = [(int(row["runs"]), int(row["unfinished"])) for row in rows]
    assert np.sum(counts, axis=0).tolist() == [len(CASES)] * 2, said
    assert counts == [(1, 1)] * len(CASES), said
    scores = [np.load(path)["results"][-1].mean() for path in runs.glob("*/finished/**/evaluations.npz")]
    assert sorted(float(row["mean"]) for row in rows if row["mean"]) == pytest.approx(sorted(scores))
    assert "interrupted" in (tmp_path / "page.html").read_text()


@either_status
@pytest.mark.slow
def test_a_study_goes_on_and_its_trials_can_be_trained(status, copy_of, capsys):
    home = copy_of("study", status)
    before, results = trials_in(home), home / "runs/ppo_mask/studies/dial"
    best = max(before[:2], key=lambda trial: trial.value)
    for number, words in enumerate([("-conf", results / "best.yml"), (f"--trial-id {best.number}",)], 1):
        assert command(capsys, "train", STUDY, "--vec-env dummy -n 64", *words)[0] == 0
        config = record_of(home / f"runs/ppo_mask/Dial_{number}")["config"]
        assert config["env_kwargs"] == {"level": best.params["env_kwargs.level"]}
        assert config["policy_kwargs"]["activation_fn"] in ("torch.nn.ReLU", "torch.nn.ELU")

    assert command(capsys, "train", STUDY, TUNE, "--max-total-trials 3")[0] == 0
    *old, new = trials = trials_in(home)
    assert old == before
    assert states(trials) == ["COMPLETE", "COMPLETE", *["FAIL"] * (status == "interrupted"), "COMPLETE"]
    assert new.value == pytest.approx(6 * new.params["env_kwargs.level"])
    assert [trial.params for trial in old].count(new.params) == (status == "interrupted")
    assert [row["state"] for row in rows_of(results / "trials.csv")] == states(trials)
    (entry,) = yaml.safe_load((results / "best.yml").read_text()).values()
    assert entry["env_kwargs"]["level"] == max(trial.params["env_kwargs.level"] for trial in trials)
