"""A trial is scored by its mean over several seeds, and many runs end in a verdict against the baselines."""

import csv
import json
import math
import re
import signal

import numpy as np
import pytest
from scipy import stats

from tests.helpers import command, record_of
from tests.tuning.studies import conf, in_a_thread, problems_of, refusal_of, states, trials_in
from vecmask.config.run_config import Objective
from vecmask.play.standings import Standing
from vecmask.play.verdicts import Scores
from vecmask.seeds import Stream, seeds_for
from vecmask.tuning.study import Study

SCRIPTED, QUEUE = "tests.tuning.envs:Scripted", "tests.evaluation.envs:Queue"
RULES = ["tests.evaluation.envs.shortest", "tests.evaluation.envs.longest"]
TUNE = "-optimize --sampler random --seed 1 --no-optim-plots --study-name s --vec-env dummy"


def seeds_of(trial):
    return seeds_for(Stream.TRIAL_RUN, 1, trial, count=3)


def scripted(folder, *trials):
    """The flags of a study whose trials have these scores on their three seeds."""
    scores = [
        [seed, score]
        for trial, row in enumerate(trials)
        for seed, score in zip(seeds_of(trial), row, strict=True)
    ]
    search = {"gamma": {"low": 0.9, "high": 0.99}}
    flags = conf(
        folder, search, SCRIPTED, objective="max score", n_timesteps=64, env_kwargs={"scores": scores}
    )
    return [*flags, *TUNE.split(), "--trial-seeds", 3, "--max-total-trials", len(trials)]


@pytest.mark.slow
@in_a_thread
def test_one_lucky_seed_does_not_win_a_study(tmp_path, capsys):
    flags = scripted(tmp_path, [9, 0, 0], [4, 5, 6])
    _, said = command(capsys, "train", flags, "--pruner none --optimization-log-path", tmp_path / "kept")
    assert [trial.value for trial in trials_in(tmp_path)] == [3, 5]
    assert "Best trial: 1," in said
    assert len(re.findall(r"trial \d +finished", said)) == 2
    row = list(csv.DictReader(next(tmp_path.rglob("trials.csv")).read_text().splitlines()))[1]
    assert json.loads(row["by_seed"]) == dict(zip(map(str, seeds_of(1)), [4, 5, 6], strict=True))
    assert row["mean_score"] == "5.0"
    kept = [record_of(tmp_path / f"kept/trial_1/seed_{seed}") for seed in seeds_of(1)]
    assert [record["score"] for record in kept] == [4, 5, 6]
    problem = refusal_of(capsys, flags, "--trial-seeds 1")
    assert (problem.code, problem.where) == ("study-changed", "--trial-seeds")


@pytest.mark.slow
@in_a_thread
def test_a_trial_is_pruned_after_any_of_its_seeds(tmp_path, capsys):
    flags = scripted(tmp_path, [5, 5, 5], [1, 9, 9], [8, 0, 9], [6, 6, 6])
    command(capsys, "train", flags, "--n-startup-trials 1")
    trials = trials_in(tmp_path)
    assert states(trials) == ["COMPLETE", "PRUNED", "PRUNED", "COMPLETE"]
    assert [list(trial.intermediate_values.values()) for trial in trials[1:3]] == [[1], [8, 4]]


@pytest.mark.slow
@in_a_thread
def test_a_trial_that_is_stopped_between_two_seeds_is_tried_again(tmp_path, capsys, monkeypatch):
    flags = scripted(tmp_path, [1, 2, 3], [4, 5, 6])
    survives = Study._survives
    with monkeypatch.context() as patch:
        patch.setattr(
            Study, "_survives", lambda *args: signal.raise_signal(signal.SIGTERM) or survives(*args)
        )
        command(capsys, "train", flags)
    assert [trial.user_attrs["outcome"] for trial in trials_in(tmp_path)] == ["interrupted"]
    command(capsys, "train", flags, "--max-total-trials 1")
    stopped, again = trials_in(tmp_path)
    assert (again.params, again.value) == (stopped.params, 5)


def test_trial_seeds_need_a_study():
    (problem,) = problems_of("--algo ppo_mask --env Taxi-v4 --trial-seeds 2")
    assert (problem.code, problem.where) == ("no-effect", "--trial-seeds")


@pytest.mark.slow
@in_a_thread
def test_a_grid_and_its_report_give_the_verdict_over_the_seeds_and_the_instances(tmp_path, capsys):
    flags = conf(
        tmp_path, {}, QUEUE, objective="min flow", baselines=RULES, n_timesteps=64, final_episodes=40
    )
    _, said = command(capsys, "train", flags, "--eval-freq 64 --seeds 1 2 3 --grid gamma:[0.9,0.99]")
    records = [record_of(path) for path in tmp_path.glob("logs/ppo_mask/*")]
    first = re.search(r"1 +gamma (\S+)", said.partition("Ranked by")[2])[1]
    rivals = [
        record["held_out"]["players"][-2] for record in records if record["config"]["gamma"] == float(first)
    ]
    leads = [-rival["versus_first"]["difference"] for rival in rivals]
    own_margins = [(rival["versus_first"]["high"] - rival["versus_first"]["low"]) / 2 for rival in rivals]
    margin = math.hypot(stats.t.ppf(0.975, 2) * stats.sem(leads), np.mean(own_margins))
    interval = f"{np.mean(leads):.2f} [{np.mean(leads) - margin:.2f}, {np.mean(leads) + margin:.2f}]"
    sentences = [line for line in said.splitlines() if line.startswith("On flow")]
    assert len(sentences) == 4
    sentence = sentences[0]
    assert f"over 40 held-out instances, gamma {first} " in sentence
    assert interval in sentence
    assert sentence.endswith("of 3 seeds, 0 clearly ahead and 3 clearly behind.")
    _, reported = command(capsys, "report", tmp_path / "logs", "-o", tmp_path / "report.html")
    verdict = sentence.partition(f"gamma {first} ")[2]
    assert verdict in reported
    page = (tmp_path / "report.html").read_text()
    assert page.index(verdict) < page.index("<table") < page.index("Student")


def verdict_in(said):
    return said[said.index("Baselines on the instances of the verdict") : said.index("Best trial")]


@pytest.mark.slow
def test_a_study_ends_with_a_verdict_on_seeds_and_instances_that_picked_nothing(tmp_path, capsys):
    settings = {
        "objective": "min flow",
        "baselines": RULES[:1],
        "n_timesteps": 64,
        "test_instances": {"a": {}, "b": {}},
    }
    flags = conf(tmp_path, {"gamma": [0.9, 0.99]}, QUEUE, **settings)
    _, said = command(capsys, "train", flags, TUNE, "--n-trials 2 --trial-seeds 2 --n-jobs 2")
    assert "over 100 held-out instances, the best trial, trained again on 2 new seeds," in said
    assert "over 2 test instances, the best trial" in said
    assert "of 2 seeds, 0 clearly ahead and 2 clearly behind." in said

    _, again = command(capsys, "train", flags, TUNE, "--max-total-trials 2 --trial-seeds 2 --seed 2")
    assert ("verdict, seed" in said, "verdict, seed" in again) == (True, False)
    assert verdict_in(again) == verdict_in(said)
    _, longer = command(capsys, "train", flags, TUNE, "--max-total-trials 2 --trial-seeds 2 -n 128")
    assert "verdict, seed" in longer


def standing_of(rewards, rivals, illegal_actions=0):
    starts = np.arange(len(rivals), dtype=float)
    seeds = [Scores({"reward": row}, starts, illegal_actions) for row in rewards]
    rival = Scores({"reward": rivals}, starts)
    return Standing.across([Standing.of(seed, "rule", rival, Objective()) for seed in seeds])


@pytest.mark.parametrize(("by_seed", "by_instance", "noise"), [(1, 0, 0.1), (0, 3, 0.1), (0.3, 2, 2)])
def test_equal_players_seldom_get_a_verdict_whatever_their_luck_comes_from(by_seed, by_instance, noise):
    rng = np.random.default_rng(0)
    verdicts = []
    for _ in range(150):
        rivals = rng.normal(0, 5, 30)
        luck = rng.normal(0, by_seed, (3, 1)) + rng.normal(0, by_instance, 30) + rng.normal(0, noise, (3, 30))
        verdicts.append(standing_of(rivals + luck, rivals).paired.verdict)
    assert verdicts.count("open") >= 138  # 95%, less two standard errors.


def test_flaws_in_any_seed_keep_the_seeds_from_a_win():
    rng = np.random.default_rng(0)
    rivals = rng.normal(0, 5, 30)
    rewards = rivals + 10 + rng.normal(0, 1, (3, 30))
    assert standing_of(rewards, rivals).paired.verdict == "beats"
    assert "it took 3 illegal actions" in str(standing_of(rewards, rivals, illegal_actions=1))
    rewards[1, 4] = np.nan
    assert "no verdict against rule: it has no reward in 1 of 90 episodes" in str(
        standing_of(rewards, rivals)
    )


def test_seeds_that_agree_on_a_few_instances_get_no_verdict():
    rivals = np.array([3.0])
    assert (
        standing_of(rivals + np.array([[1.0], [1.01], [0.99]]), rivals).paired.verdict == "too_few_instances"
    )


@pytest.mark.slow
@in_a_thread
def test_confirm_retrains_on_seeds_that_it_has_not_had(tmp_path, capsys):
    flags = [*scripted(tmp_path, [1, 2, 3]), "--confirm", 1, "--trial-seeds", 1]
    retrains = [
        command(capsys, "train", flags, "--seeds", seed)[1].count("trial 0, seed") for seed in (7, 7, 8)
    ]
    assert retrains == [1, 0, 1]
