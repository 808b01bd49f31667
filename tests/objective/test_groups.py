"""`group_size`: learning from the objective alone, wherever the envs run."""

from collections import Counter

import numpy as np
import onnxruntime
import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

import vecmask
from tests.helpers import Watcher, check, command, finish, raises, record_of, text_of, train
from vecmask.algos.groups import advantages_of

ENVS = "tests.objective.envs"
ERRANDS = f"--algo ppo_mask --env {ENVS}:Errands"
WAITING = "-params", ["objective:min waiting"]
SMALL = *WAITING, "n_envs:3 n_steps:16 batch_size:32 n_epochs:2"
QUIET = "--vec-env dummy --eval-freq -1"


def weights_in(folder):
    return vecmask.load(folder.path).model.policy.parameters_to_vector()


@given(seed=st.integers(0, 2**31), size=st.integers(2, 8), offset=st.sampled_from([0, -1e6, 1e9]))
def test_an_advantage_goes_by_the_group_alone_and_an_episode_with_no_objective_is_its_worst(
    seed, size, offset
):
    rng = np.random.default_rng(seed)
    merits = rng.normal(size=(5, size))
    merits[0] = 0.1
    merits[1] = merits[2, 0] = np.nan
    leads = advantages_of(merits)
    assert not leads[:2].any()
    assert (leads[2, 0] < leads[2, 1:]).all()
    np.testing.assert_allclose(leads.sum(1), 0, atol=1e-9)
    np.testing.assert_array_equal(leads[3:].argsort(1), merits[3:].argsort(1))
    if size > 2:
        np.testing.assert_allclose(advantages_of(7 * merits + offset * rng.random((5, 1))), leads, atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("policy", "learner"),
    [
        ("policy:SetPolicy", "fused"),
        ("policy:SetPolicy policy_kwargs:dict(attention_layers=1)", "torch"),
    ],
)
def test_it_learns_with_no_reward_at_all(policy, learner, tmp_path, any_seed):
    rules = f"baselines:[random,{ENVS}.shortest] final_episodes:50 ent_coef:0"
    flags = f"--seed {any_seed} -n 5000 --vec-env dummy -f", tmp_path
    record = record_of(
        finish(ERRANDS, *flags, *WAITING, "n_envs:8 n_steps:32 batch_size:64", rules, policy).path
    )
    agent, chance, best = (player["metrics"]["waiting"] for player in record["held_out"]["players"])
    assert agent - best < 0.1 * (chance - best)
    assert (record["plan"]["group_size"], record["plan"]["learner"]) == (4, learner)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("ways", "best"),
    [("costs:[2,1]", 1), ("costs:[1,2]", 0), ("costs:[None,500]", 1), ("costs:[-500,None]", 0)],
)
def test_an_episode_longer_than_a_rollout_counts_by_its_objective_alone(ways, best, tmp_path, any_seed):
    words = f"--algo ppo_mask --env {ENVS}:Fork --env-kwargs {ways} -n 5000 --seed {any_seed}", QUIET
    settings = "-params group_size:4 n_envs:4 n_steps:8 learning_rate:0.01 ent_coef:0", ["objective:min cost"]
    agent = vecmask.load(finish(*words, *settings, "-f", tmp_path).path)
    assert agent.probabilities(np.ones(1), np.ones(2, bool))[best] > 0.8


@pytest.mark.slow
def test_each_instance_is_played_so_many_times_and_only_those_steps_count(tmp_path):
    log = tmp_path / "seeds"
    folder = finish(ERRANDS, f"--env-kwargs log:{log} -n 600", QUIET, *SMALL, "group_size:5 -f", tmp_path)
    rows = [row for file in folder.monitor_files for row in file.read_text().splitlines()[2:]]
    seeds = log.read_text().split()[-len(rows) :]  # The probe's come first.
    assert set(Counter(seeds).values()) == {5}
    assert sum(int(row.split(",")[1]) for row in rows) == record_of(folder.path)["num_timesteps"]


@pytest.mark.slow
@pytest.mark.parametrize(("n_steps", "n_notes"), [(128, 1), (4, 0)])
def test_a_last_round_that_goes_far_past_the_total_is_named(n_steps, n_notes, tmp_path):
    settings = *WAITING, f"group_size:2 n_envs:2 n_steps:{n_steps} n_epochs:1"
    outcome = train(ERRANDS, "-n 100 --seed 0 -f", tmp_path, QUIET, *settings, listener=(heard := Watcher()))
    assert sum(f"took {outcome.progress.steps} steps, not 100" in note for note in heard.notes) == n_notes


@pytest.mark.slow
@pytest.mark.parametrize(
    ("policy", "workers"),
    [("policy:SetPolicy", ["2 --rollouts lockstep", "2"]), ("group_size:4 frame_stack:2", ["3"])],
)
def test_one_seed_gives_the_same_weights_in_every_layout(policy, workers, tmp_path):
    layouts = ["dummy", *(f"subproc --n-workers {flags}" for flags in workers)]
    words = ERRANDS, "-n 300 --seed 1 --eval-freq -1 -f", tmp_path, *SMALL, policy
    folders = [finish(*words, "--vec-env", layout) for layout in layouts]
    assert record_of(folders[-1].path)["plan"]["rollouts"] == "workers"
    for folder in folders[1:]:
        np.testing.assert_array_equal(weights_in(folder), weights_in(folders[0]))


@pytest.mark.slow
def test_envpool_plays_a_group_side_by_side(tmp_path, any_seed):
    words = (
        f"--algo ppo_mask --env Knapsack-v1 --vec-env envpool --seed {any_seed} -n 30000 --eval-episodes 16"
    )
    settings = "-params group_size:4 baselines:random final_episodes:32"
    assert "n_envs:8" in text_of(check(words, settings, "n_envs:6").problems, "cannot-group")
    agent, *_, chance = record_of(finish(words, settings, "-f", tmp_path).path)["held_out"]["players"]
    assert agent["mean_reward"] > chance["mean_reward"] + 3


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        ("ignores its seed", "two resets with one seed"),
        ("takes turns", "in turn"),
        ("never ends", "has not ended"),
    ],
)
def test_an_env_whose_episodes_cannot_be_compared_is_refused_and_auto_takes_a_critic(fault, reason):
    words = ERRANDS, "--env-kwargs pays:True", [f"fault:{fault}"], QUIET, "-params policy:SetPolicy"
    assert reason in text_of(check(*words, "group_size:4").problems, "cannot-group")
    plan = check(*words).plan
    assert plan.config.group_size is None
    assert plan.critic_reason


@pytest.mark.parametrize(
    ("words", "code"),
    [
        ("-params group_size:1", "invalid-value"),
        ("-params group_size:4 --algo dqn_mask", "unknown-setting"),
        ("-params group_size:4 --learner stock", "needs-our-learner"),
        ("-params group_size:4 gamma:0.9 --strict", "no-effect"),
    ],
)
@pytest.mark.slow
def test_settings_that_do_not_go_with_groups_are_named(words, code):
    assert "group_size" in text_of(check(ERRANDS, QUIET, words).problems, code)


@pytest.mark.slow
def test_a_set_policy_has_defaults_for_groups_and_a_discount_asks_for_a_critic():
    in_groups, own, critic = (
        check(ERRANDS, QUIET, *WAITING, "policy:SetPolicy", more).plan
        for more in ("", "ent_coef:0.5", "gamma:1")
    )
    assert (in_groups.config.group_size, own.config.group_size, critic.config.group_size) == (4, 4, None)
    assert in_groups.config.n_timesteps == own.config.n_timesteps > critic.config.n_timesteps
    assert own.config.params.ent_coef == 0.5
    assert "gae_lambda" not in in_groups.config.hyperparams
    assert "gamma" in critic.critic_reason


@pytest.mark.slow
def test_it_starts_from_a_rule_and_is_resumed(tmp_path):
    words = ERRANDS, "-n 1200 --eval-freq 300 --seed 0 --resume --vec-env dummy -f", tmp_path, *SMALL
    words += (f"policy:SetPolicy imitate:{ENVS}.shortest imitate_steps:600 final_episodes:5",)
    listener = Watcher()
    listener.evaluated = lambda steps, *_: steps and listener.action()
    stopped = train(*words, listener=listener)
    assert (stopped.status, record_of(stopped.folder.path)["imitation"]["agreement"] > 0.8) == (
        "interrupted",
        True,
    )
    assert finish(*words) == stopped.folder
    record = record_of(stopped.folder.path)
    assert (record["status"], record["plan"]["group_size"]) == ("finished", 4)
    assert 1200 <= record["num_timesteps"] < 1300


@pytest.mark.slow
def test_it_has_no_values_in_python_or_in_onnx(tmp_path):
    folder = finish(ERRANDS, "-n 8", QUIET, *SMALL, "group_size:3 -f", tmp_path)
    with raises("VecmaskError", "in groups"):
        vecmask.load(folder.path).values(np.ones((6, 2)), np.ones(6, bool))
    vecmask.export(folder.path, tmp_path / "policy.onnx")
    outputs = onnxruntime.InferenceSession(tmp_path / "policy.onnx").get_outputs()
    assert [output.name for output in outputs] == ["action", "probabilities"]


@pytest.mark.slow
def test_a_round_that_loses_a_worker_is_dropped_and_the_run_finishes(tmp_path):
    env = f"--algo ppo_mask --env tests.toys:Faulty --env-kwargs fault:SIGKILL at:400 once:{tmp_path}/once"
    flags = "--max-restarts 2 -n 1400 --eval-freq -1 --vec-env subproc --n-workers 2 -f", tmp_path
    record = record_of(finish(env, *flags, "-params group_size:2 n_envs:2 n_steps:32 n_epochs:1").path)
    assert (record["status"], record["restarts"] > 0) == ("finished", True)


@pytest.mark.slow
def test_a_study_in_groups_searches_nothing_of_the_critics(tmp_path, capsys):
    study = ERRANDS, "-n 200 -optimize --n-trials 2 --study-name s --eval-episodes 2 -f", tmp_path
    settings = "policy:SetPolicy n_envs:2 n_steps:32 final_episodes:2 --vec-env dummy"
    assert command(capsys, "train", *study, *WAITING, settings)[0] == 0
    (best,) = yaml.safe_load(next(tmp_path.rglob("best.yml")).read_text()).values()
    assert best["group_size"] == 4
    assert not {"gamma", "gae_lambda"} & set(best)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("more", "expected"),
    [
        (("--env-kwargs", ["fault:always ties"]), "groups_always_tie"),
        ((f"learning_rate:0 baselines:{ENVS}.shortest",), "behind_a_baseline"),
    ],
)
def test_a_run_says_why_it_is_not_ahead(more, expected, tmp_path):
    words = ERRANDS, "-n 6000 --seed 0 --vec-env dummy -f", tmp_path
    outcome = train(*words, *WAITING, "group_size:4 n_steps:64 n_epochs:1 final_episodes:30", *more)
    (diagnosis,) = outcome.diagnoses
    assert diagnosis.check == expected
    assert "imitate" in diagnosis.fix


def test_an_env_whose_mask_is_a_table_learns_in_groups_by_default():
    plan = check("--algo ppo_mask --env examples.job_shop:JobShop --vec-env dummy").plan
    assert (plan.config.group_size, plan.critic_reason) == (4, "")
