"""A study goes on only under the settings that its scores were earned with."""

import optuna
import pytest
from optuna.trial import TrialState, create_trial

from tests.helpers import refused
from vecmask import ConfigError
from vecmask.config.run_config import RunConfig
from vecmask.tuning import conditions
from vecmask.tuning.conditions import departures

ENTRY = {"n_timesteps": 64, "gamma": 0.9, "env_kwargs": {"size": 3, "level": 1, "db": "pg://u:s3cret@h"}}


def config(flags=None, **changes):
    return RunConfig(**flags or {}).with_values(ENTRY | changes, "my.yml:2")


def join(study, config):
    return conditions.join(study, config, identity={})


def study_with(state=TrialState.COMPLETE, first=None):
    study = optuna.create_study(study_name="s", direction="maximize")
    assert join(study, first or config()) == []
    value = 1.0 if state == TrialState.COMPLETE else None
    study.add_trial(create_trial(state=state, value=value, user_attrs={"settings": {"env_kwargs.level": 5}}))
    return study


@pytest.mark.parametrize("state", [TrialState.COMPLETE, TrialState.RUNNING])
@pytest.mark.parametrize(
    ("changed", "where", "values"),
    [
        (config(gamma=0.5), "my.yml:2", "gamma 0.9.* 0.5"),
        (config(env_kwargs=ENTRY["env_kwargs"] | {"size": 4}), "my.yml:2", "env_kwargs.size 3.* 4"),
        (config(objective="max done"), "my.yml:2", "objective 'max reward'.* 'max done'"),
        (config(eval_seed=3), "my.yml:2", "eval_seed 0.* 3"),
        (config(eval_options=[{"file": "a"}]), "my.yml:2", "eval_options unset"),
        (config(eval_env_kwargs={"size": 9}), "my.yml:2", "eval_env_kwargs.size unset"),
        (config(normalize=True), "my.yml:2", "normalize unset"),
        (config().without("gamma"), "--study-name", "gamma 0.9.* unset"),
        (config({"eval_env_kwargs": {"size": 9}}), "--eval-env-kwargs", "'size': 9"),
        (config({"trained_agent": __file__}), "-i", "-i unset"),
    ],
)
def test_a_change_that_scores_depend_on_is_refused_and_not_recorded(state, changed, where, values):
    study = study_with(state)
    before = study.user_attrs
    with pytest.raises(ConfigError, match=values) as refusal:
        join(study, changed)
    assert [(problem.code, problem.where) for problem in refusal.value.problems] == [("study-changed", where)]
    assert study.user_attrs == before


def test_the_search_a_searched_setting_the_seed_and_a_password_may_change():
    study, kwargs = study_with(), {"size": 3.0, "level": 2, "db": "pg://u:another@h"}
    assert join(study, config({"seed": 4}, env_kwargs=kwargs, search={"ent_coef": [0, 1]})) == []
    assert study.user_attrs["entry"]["env_kwargs"] == kwargs | {"db": "pg://u:***@h"}


def test_a_study_with_only_failures_takes_the_new_settings():
    study = study_with(TrialState.FAIL)
    assert join(study, config(gamma=0.5, n_timesteps=9)) == []
    assert (study.user_attrs["entry"]["gamma"], study.user_attrs["n_timesteps"]) == (0.5, 9)


def test_another_length_is_noted_each_time():
    study = study_with()
    for _ in range(2):
        episodes, steps = join(study, config({"eval_episodes": 9}, n_timesteps=128))
        assert "--eval-episodes 5, and this command 9" in episodes
        assert "n_timesteps 64, and this command 128" in steps


def test_the_first_model_goes_by_its_content(tmp_path):
    for name in "ab":
        (tmp_path / name).write_text("weights")
    study = study_with(first=config({"trained_agent": str(tmp_path / "a")}))
    assert join(study, config({"trained_agent": str(tmp_path / "b")})) == []
    (tmp_path / "a").write_text("other weights")
    with refused("study-changed", " -i "):
        join(study, config({"trained_agent": str(tmp_path / "a")}))


def test_a_study_with_no_record_goes_on_and_has_one_from_then():
    study = optuna.create_study(study_name="s", direction="maximize")
    study.add_trial(create_trial(value=1.0))
    assert "no record of its settings" in join(study, config())[0]
    with refused("study-changed", "gamma"):
        join(study, config(gamma=0.5))


def test_metrics_baselines_and_defaults_that_are_spelt_out_may_change():
    same = config(metrics=["flow"], baselines=["random"], objective="maximize reward", eval_seed=0)
    assert join(study_with(), same) == []


def test_even_an_empty_study_keeps_its_direction():
    with refused("study-changed", "objective 'max reward'.* 'min flow'"):
        join(optuna.create_study(direction="maximize"), config(objective="min flow"))
    assert join(optuna.create_study(direction="minimize"), config(objective="min flow")) == []


def test_scores_with_no_record_of_their_objective_are_rewards():
    study = optuna.create_study(direction="maximize")
    study.add_trial(create_trial(value=1.0))
    with refused("study-changed", "objective 'max reward'.* 'max done'"):
        join(study, config(objective="max done"))


def test_the_number_of_evaluation_envs_counts_where_it_decides_the_instances():
    assert join(study_with(), config({"n_eval_envs": 4})) == []
    study = study_with(first=config({"vec_env": "native"}))
    with refused("study-changed", "--n-eval-envs 1.* 4"):
        join(study, config({"vec_env": "native", "n_eval_envs": 4}))


def test_a_trial_is_repeated_with_a_warning_for_each_setting_that_it_did_not_draw():
    kwargs = ENTRY["env_kwargs"] | {"size": 4, "level": 2}
    other = config({"env": "Taxi-v4", "eval_episodes": 9}, env_kwargs=kwargs, n_timesteps=9, eval_seed=1)
    env, size = departures(study_with(), other, ["env_kwargs.level"])
    assert (env.where, "and this command 'Taxi-v4'" in env.what) == ("--trial-id", True)
    assert (size.where, "env_kwargs.size 3, and this command 4" in size.what) == ("my.yml:2", True)
    assert env.code == size.code == "unlike-the-trial"
    assert list(departures(optuna.create_study(), other, [])) == []


def test_a_wrappers_argument_goes_by_its_path_in_the_listing():
    first, then = (config(env_wrapper=[{"pkg.Noisy": {"scale": scale}}]) for scale in (1, 2))
    with refused("study-changed", r"env_wrapper\.Noisy\.scale 1.* 2"):
        join(study_with(first=first), then)
