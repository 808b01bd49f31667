"""The runs of a grid or a study meet the same test, and the advice that a study gives can be followed."""

import csv

import pytest

import vecmask
from tests.helpers import command, record_of
from tests.tuning.studies import conf, in_a_thread, problems_of

pytestmark = pytest.mark.slow

MARKET, SHOW = "tests.evaluation.tricky:Market", "tests.evaluation.tricky:Show"
TUNE = "-optimize --no-optim-plots --vec-env dummy -n 64 --seed 0"


def trials_in(folder):
    with next(folder.rglob("trials.csv")).open(encoding="utf-8") as file:
        return list(csv.DictReader(file))


@in_a_thread
def test_the_best_settings_are_scored_on_instances_that_ranked_no_trial(tmp_path, capsys):
    flags = conf(tmp_path, {"gamma": [0.9, 0.99]}, MARKET, objective="max first_price", final_episodes=1)
    assert command(capsys, "train", flags, TUNE, "--n-trials 2")[0] == 0
    (trials_price,) = {float(trial["value"]) for trial in trials_in(tmp_path)}
    best = next(tmp_path.rglob("best.yml"))
    run = vecmask.train(
        "ppo_mask", MARKET, conf_file=best, log_folder=tmp_path, eval_freq=64, vec_env="dummy"
    )
    assert run.score != pytest.approx(trials_price)


def test_a_grid_of_policies_is_scored_on_one_set(tmp_path):
    params = {"n_envs": 2, "n_steps": 32, "batch_size": 64, "baselines": ["random"]}
    runs = vecmask.train(
        "ppo_mask",
        "tests.evaluation.tricky:Tour",
        params=params,
        grid={"policy": ["MlpPolicy", "SetPolicy"]},
        n_timesteps=64,
        log_folder=tmp_path,
        vec_env="dummy",
    )
    first, second = (record_of(run.path) for run in runs)
    assert first["baselines"]["random"]["starts"] == second["baselines"]["random"]["starts"]
    assert first["held_out"]["n_episodes"] == second["held_out"]["n_episodes"] == 100


@in_a_thread
def test_a_grid_over_opponents_is_scored_against_one_of_them_all(tmp_path, capsys):
    rules = "[tests.evaluation.tricky.first,tests.evaluation.tricky.second]"
    flags = conf(tmp_path, {}, SHOW, final_episodes=2), "-n 64 --vec-env dummy"
    (problem,) = problems_of(*flags, f"--grid eval_opponent:{rules}")
    assert (problem.code, problem.where) == ("not-searchable", "--grid")
    assert command(capsys, "train", *flags, f"--grid opponent:{rules}")[0] == 0
    plans = [record_of(run.path)["plan"] for run in vecmask.list_runs(tmp_path)]
    assert [plan["evaluation"]["opponents"] for plan in plans] == [["random"]] * 2


def test_an_env_with_one_licence_is_tuned_by_the_flags_that_the_refusal_gives(tmp_path, capsys):
    settings = {"n_envs": 2, "env_kwargs": {"licence": str(tmp_path / "licence")}}
    flags = conf(tmp_path, {"gamma": [0.9, 0.99]}, "tests.tuning.envs:Licensed", **settings)
    code, said = command(capsys, "train", flags, TUNE, "--n-trials 2")
    assert code == 2
    advice = " ".join(said.split()).partition("Or run one alone: ")[2].split()[:2]
    assert command(capsys, "train", flags, TUNE, "--n-trials 2", advice)[0] == 0
    assert [trial["state"].lower() for trial in trials_in(tmp_path)] == ["complete"] * 2


@in_a_thread
def test_the_automatic_sampler_leaves_a_refused_point(tmp_path, capsys, any_seed):
    flags = conf(tmp_path, {"env_kwargs.level": {"low": 0.0, "high": 1.0}}, "tests.tuning.envs:Overloaded")
    code, said = command(
        capsys, "train", flags, TUNE, f"--seed {any_seed} --sampler auto --n-startup-trials 3 --n-trials 8"
    )
    assert code == 0, said
    trials = trials_in(tmp_path)
    refused = [float(trial["env_kwargs.level"]) for trial in trials if not trial["value"]]
    assert refused
    assert len({round(level, 5) for level in refused}) == len(refused)
