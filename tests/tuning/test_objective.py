"""Studies and sweeps go by the user's objective, on the same instances, beside the user's baselines."""

import csv
import json
import math

import numpy as np
import optuna
import pytest
import yaml
from rich.console import Console
from scipy import stats

from tests.helpers import command, finish, record_of
from tests.tuning.studies import conf, in_a_thread, problems_of, refusal_of, states, trials_in
from vecmask.config.run_config import RunConfig
from vecmask.display.study_view import LiveTrialTable
from vecmask.play.episodes import Instances
from vecmask.play.verdicts import spell
from vecmask.seeds import Stream
from vecmask.tuning.driver import Row

COSTLY, QUEUE = "tests.tuning.envs:Costly", "tests.evaluation.envs:Queue"
TUNE = "-optimize --sampler random --seed 1 --no-optim-plots --study-name s"


def rows_in(folder):
    return list(csv.DictReader(next(folder.rglob("trials.csv")).read_text().splitlines()))


def instance_of(held_out, count=1):
    return np.mean([seed % 1000 for seed in Instances(count, purpose=held_out).seeds])


def with_levels(folder, *levels, **settings):
    """The flags of a study of `min cost` whose trials have these levels."""
    storage = f"sqlite:///{folder / 'study.db'}"
    study = optuna.create_study(study_name="s", direction="minimize", storage=storage)
    for level in levels:
        study.enqueue_trial({"env_kwargs.level": level})
    search = {"env_kwargs.level": {"low": 1, "high": 9}}
    flags = conf(folder, search, COSTLY, objective="min cost", **settings)
    return [*flags, *TUNE.split(), "--storage", storage, "--n-trials", len(levels)]


@pytest.mark.slow
@in_a_thread
def test_a_min_objective_prunes_ranks_and_confirms_by_its_true_values(tmp_path, capsys):
    flags = with_levels(tmp_path, 5, 8, 2, 9, metrics=["instance"], baselines=["random"])
    code, said = command(
        capsys, "train", flags, "--n-startup-trials 1 --n-evaluations 2 --confirm 2 --seeds 7"
    )
    trials = trials_in(tmp_path)
    assert (code, states(trials)) == (0, ["COMPLETE", "PRUNED", "COMPLETE", "PRUNED"])
    assert [trial.value for trial in trials] == [50, 80, 20, None]
    assert "The best by min cost:\n  trial 2     cost 20.00  reward 12.00" in said
    assert "on 1 fresh seed: 20.00" in said
    assert f"reward 12.00, instance {spell(instance_of(Stream.VERDICT, 100))} [" in said
    assert "the best trial, trained again on 1 new seed, ties with random" in said
    best = yaml.safe_load(next(tmp_path.rglob("best.yml")).read_text())[COSTLY]
    assert (best["env_kwargs"], best["objective"], best["baselines"]) == (
        {"level": 2},
        "min cost",
        ["random"],
    )
    columns = [(row["mean_cost"], row["mean_reward"], row["confirmed"]) for row in rows_in(tmp_path)]
    assert columns == [
        ("50.0", "30.0", "50.0"),
        ("80.0", "48.0", ""),
        ("20.0", "12.0", "20.0"),
        ("", "54.0", ""),
    ]
    problem = refusal_of(capsys, flags, ["-params", "objective:min instance"])
    assert (problem.code, problem.where, "'min cost'" in problem.what) == ("study-changed", "-params", True)


@pytest.mark.slow
@in_a_thread
def test_a_trial_with_no_number_for_the_objective_fails_and_stop_at_ends_a_trial(tmp_path, capsys):
    flags = with_levels(tmp_path, 9, 3, 6, stop_at=30, stop_patience=5)
    code, said = command(capsys, "train", flags, "--pruner none --n-evaluations 3")
    assert (code, states(trials_in(tmp_path))) == (0, ["FAIL", "COMPLETE", "COMPLETE"])
    assert "Best trial: 1," in said
    assert "stop_patience cannot end a trial early with --n-evaluations below 7" in said
    failed, stopped, whole = rows_in(tmp_path)
    assert "no number for the objective" in failed["cause"]
    assert (stopped["stop_reason"], whole["stop_reason"]) == ("stop_at: cost 30.00 has reached 30", "")


@pytest.mark.slow
@in_a_thread
def test_trials_with_any_n_envs_share_their_instances_and_confirm_takes_others(tmp_path, capsys):
    flags = conf(tmp_path, {"n_envs": [1, 2, 4]}, COSTLY, objective="min instance")
    more = "--eval-episodes 5 --vec-env subproc --n-trials 4 --confirm 1 --seeds 7"
    assert command(capsys, "train", flags, TUNE, more)[0] == 0
    rows = rows_in(tmp_path)
    assert len({row["n_envs"] for row in rows}) > 1
    assert {float(row["value"]) for row in rows} == {instance_of(Stream.TRIALS, 5)}
    assert float(rows[0]["confirmed"]) == instance_of(Stream.CONFIRMATION, 5) != instance_of(Stream.TRIALS, 5)


@pytest.mark.slow
@in_a_thread
def test_on_a_native_batch_trials_with_any_n_envs_share_their_instances(tmp_path, capsys):
    flags = conf(tmp_path, {"n_envs": [1, 2, 4]}, "tests.preflight.envs:Lottery", objective="max ticket")
    assert (
        command(capsys, "train", flags, TUNE, "--algo ppo --vec-env native --eval-episodes 4 --n-trials 4")[0]
        == 0
    )
    rows = rows_in(tmp_path)
    assert len({row["n_envs"] for row in rows}) > 1
    assert len({row["value"] for row in rows}) == 1


@pytest.mark.slow
@in_a_thread
def test_a_sweep_reports_each_measure_and_plays_the_baselines_once(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rule, options = (
        "tests.tuning.envs.counted",
        [{"times": [0.5, 0.4, 0.3, 0.2, first]} for first in (0.1, 1)],
    )
    settings = {
        "objective": "min flow",
        "metrics": ["instance"],
        "baselines": [rule],
        "eval_options": options,
    }
    flags = [*conf(tmp_path, {}, QUEUE, stop_at=99, **settings), "--eval-episodes", 2, "--eval-freq", 64]
    code, said = command(capsys, "train", flags, "--seeds 1 2 3")
    records = [record_of(path) for path in sorted(tmp_path.glob("logs/ppo_mask/*"))]
    assert (code, [record["num_timesteps"] for record in records]) == (0, [64] * 3)
    summary = said[said.index("3 of 3 seeds") :]
    scores = [record["score"] for record in records]
    margin = stats.t.ppf(0.975, 2) * stats.sem(scores)
    mean = np.mean(scores)
    assert f"Mean flow {mean:.2f} [{mean - margin:.2f}, {mean + margin:.2f}]" in summary
    assert "Mean instance 1.95 (" in summary
    assert f"{rule} reward -4.45" in summary
    # One episode in the probe, and two on each of two sets of instances.
    assert len((tmp_path / "moves").read_text()) == 5 * 5
    alone = finish(flags, "--seed 1 -f", tmp_path / "alone")
    assert record_of(alone.path)["held_out"] == records[0]["held_out"]
    assert json.loads(alone.baselines.read_text()) == json.loads(
        (tmp_path / "logs/ppo_mask/Queue_3/baselines.json").read_text()
    )
    again = command(capsys, "train", flags, "--seeds 1 2 3 --resume")[1]
    assert again.endswith(summary)


@pytest.mark.slow
@in_a_thread
def test_time_limit_ends_a_trial_with_a_score(tmp_path, capsys):
    code, _ = command(capsys, "train", with_levels(tmp_path, 3, time_limit="0.1s", n_timesteps=10**8))
    (row,) = rows_in(tmp_path)
    assert (code, row["state"], row["value"], row["stop_reason"][:10]) == (
        0,
        "COMPLETE",
        "30.0",
        "time_limit",
    )


def test_the_live_table_has_a_column_for_each_metric_and_the_lowest_cost_on_top():
    table = LiveTrialTable(RunConfig(verbose=0).with_values({"objective": "min cost", "metrics": ["[late]"]}))
    for name, cost in {"a": math.nan, "b": 7.0, "c": 3.0}.items():
        table.changed(Row(name, {"x": 1}, status="finished", score=cost, means={"[late]": 2 * cost}))
    (console := Console(record=True, width=80)).print(table._table())
    head, *rows = map(str.split, console.export_text().splitlines())
    assert head == ["state", "cost", "[late]", "settings"]
    assert [(row[0], *row[-3:-1]) for row in rows] == [("c", "3.00", "6.00"), ("b", "7.00", "14.00")]


def test_how_trials_are_scored_cannot_be_searched(tmp_path):
    (problem,) = problems_of(conf(tmp_path, {"eval_seed": [1, 2]}))
    assert (problem.code, "eval_seed" in problem.what) == ("not-searchable", True)


@pytest.mark.slow
@in_a_thread
def test_a_clones_evaluation_is_none_of_a_trials(tmp_path, capsys):
    clones = {"imitate": "tests.evaluation.envs.shortest", "imitate_steps": 100}
    flags = conf(tmp_path, {"gamma": [0.9]}, QUEUE, **clones)
    kept = "--n-trials 1 --n-evaluations 2 --eval-episodes 3 --optimization-log-path", tmp_path / "kept"
    assert command(capsys, "train", flags, TUNE, *kept)[0] == 0
    evaluations = np.load(next(tmp_path.rglob("evaluations.npz")))
    assert evaluations["timesteps"].tolist() == [0, 128, 256]
    (trial,) = trials_in(tmp_path)
    assert trial.intermediate_values[1] == evaluations["results"][1].mean()


@pytest.mark.slow
def test_seeds_on_the_users_own_instances_are_not_reported_as_held_out(tmp_path, capsys):
    flags = conf(tmp_path, {"gamma": [0.9]}, QUEUE, eval_options=[{"times": [0.1, 0.2, 0.3, 0.4, 0.5]}])
    for seed in (1, 2):
        finish(flags, "--eval-freq 256 --seed", seed)
    code, said = command(capsys, "report", tmp_path / "logs", "-o", tmp_path / "table.json")
    assert (code, "2 final scores" in said, "held-out" in said) == (0, True, False)
