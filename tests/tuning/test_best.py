"""Which trial a study names as its best, and what best.yml then trains."""

import shlex

import pytest
import yaml
from stable_baselines3.common.callbacks import BaseCallback

from tests.helpers import check, command, finish, raises, record_of
from tests.tuning.studies import DIAL, conf, in_a_thread, problems_of, states, trials_in
from tests.tuning.test_space import draw

BRITTLE = "tests.tuning.envs:Brittle"
TUNE = "-optimize --sampler random --seed 1 --no-optim-plots --study-name s"


class SpoilsTheWeights(BaseCallback):
    """The last evaluation does not use the value net, so the trial fails only when it is saved."""

    def _on_step(self):
        return True

    def _on_training_end(self):
        self.model.policy.value_net.weight.data.fill_(float("nan"))


def best_in(folder):
    (entry,) = yaml.safe_load(next(folder.rglob("best.yml")).read_text()).values()
    return entry


def levels(folder, low, high, env=DIAL):
    return conf(folder, {"env_kwargs.level": {"low": low, "high": high}}, env)


@pytest.mark.slow
@in_a_thread
def test_settings_whose_retrains_all_crash_are_never_the_best(tmp_path, capsys):
    command(capsys, "train", levels(tmp_path, 9, 9, BRITTLE), TUNE, "--n-trials 2")
    assert best_in(tmp_path)["env_kwargs"] == {"level": 9}
    confirm = "--confirm 1 --seeds 101 102 --max-total-trials"
    with raises("StudyError", "no trial came through"):
        command(capsys, "train", levels(tmp_path, 9, 9, BRITTLE), TUNE, confirm, 2)
    assert "Every retrain failed" in capsys.readouterr().out
    assert not list(tmp_path.rglob("best.yml"))
    code, said = command(capsys, "train", levels(tmp_path, 2, 2, BRITTLE), TUNE, confirm, 3)
    assert (code, best_in(tmp_path)["env_kwargs"]) == (0, {"level": 2})
    assert "on 2 fresh seeds: 12.00" in said
    assert "2 of 2 retrains failed" in said


@pytest.mark.slow
@in_a_thread
def test_a_later_trial_can_beat_a_confirmed_one_and_best_yml_has_the_entrys_length(tmp_path, capsys):
    command(capsys, "train", levels(tmp_path, 1, 2), TUNE, "-n 64 --n-trials 1 --confirm 1 --seeds 5")
    code, said = command(capsys, "train", levels(tmp_path, 100, 200), TUNE, "-n 64 --n-trials 1")
    assert (code, "Best trial: 1," in said) == (0, True)
    assert "Not retrained on fresh seeds: trial 1" in said
    best = best_in(tmp_path)
    assert (best["env_kwargs"]["level"] >= 100, best["n_timesteps"]) == (True, 256)


@pytest.mark.slow
@in_a_thread
def test_a_trial_whose_files_cannot_be_kept_keeps_its_score(tmp_path, capsys):
    (tmp_path / "kept").mkdir()
    (tmp_path / "kept/trial_0").write_text("in the way")
    flags = [*levels(tmp_path, 3, 3), "--optimization-log-path", tmp_path / "kept"]
    code, said = command(capsys, "train", flags, TUNE, "--n-trials 2")
    trials = trials_in(tmp_path / "logs")
    assert (code, states(trials), trials[0].value) == (0, ["COMPLETE"] * 2, 18)
    assert "The files of trial 0 were not kept" in said
    assert (tmp_path / "kept/trial_1/Dial.zip").exists()


@pytest.mark.slow
@in_a_thread
def test_a_trial_that_fails_after_it_was_scored_does_not_end_the_study(tmp_path, capsys):
    callback = "tests.tuning.test_best.SpoilsTheWeights"
    flags = conf(tmp_path, {"gamma": [0.9]}, callback=callback)
    with raises("StudyError", r"2 trials in a row failed.*NaN"):
        command(capsys, "train", flags, TUNE, "--n-trials 2")
    assert states(trials_in(tmp_path / "logs")) == ["FAIL"] * 2


@pytest.mark.slow
@in_a_thread
def test_with_a_first_model_its_policy_is_not_searched_and_the_printed_command_keeps_it(tmp_path, capsys):
    flags = conf(tmp_path, {"net_arch": [[4], [16]]}, policy_kwargs={"net_arch": [8]})
    model = finish(flags).final_model
    asked = check(flags, "-i", model).looked_up
    (problem,) = problems_of(flags, "-optimize -i", model)
    assert (problem.code, "policy_kwargs.net_arch" in problem.what) == ("not-searchable", True)
    assert not problems_of(flags, "-i", model)
    assert not any(path.startswith("policy") for path in draw(asked.without("search"))[0])

    flags = conf(tmp_path, {"gamma": [0.5]}, policy_kwargs={"net_arch": [8]})
    _, said = command(capsys, "train", flags, TUNE, "--n-trials 1 -i", model, "--eval-env-kwargs level:2")
    printed = shlex.split(said.splitlines()[-1])[2:]
    assert command(capsys, "train", printed, "--strict -f", tmp_path / "again")[0] == 0
    run = tmp_path / "again/ppo_mask/Dial_1"
    assert yaml.safe_load((run / "Dial/args.yml").read_text())["trained_agent"] == str(model)
    config = record_of(run)["config"]
    assert (config["gamma"], config["--eval-env-kwargs"]) == (0.5, {"level": 2})
