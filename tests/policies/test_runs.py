"""The structured policies through the commands: from preflight to ONNX."""

import numpy as np
import onnxruntime
import pytest
import yaml
from stable_baselines3.common.callbacks import BaseCallback

import vecmask
from tests.helpers import check, command, finish, json_of, record_of, train
from tests.policies import envs

ENVS = "--algo ppo_mask --seed 0 --env tests.policies.envs"
SHORT = "n_envs:2 n_steps:32 batch_size:32 n_epochs:1"
QUIET = "--vec-env dummy --eval-freq -1"
SET = f"-params policy:SetPolicy {SHORT}"


def onnx_of(folder, tmp_path):
    vecmask.export(folder.path, tmp_path / "policy.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "policy.onnx")
    names = [end.name for end in session.get_inputs()]
    return lambda *inputs: session.run(
        None, {name: np.asarray(one)[None] for name, one in zip(names, inputs, strict=True)}
    )


@pytest.mark.slow
def test_the_plan_suggests_a_set_policy_for_a_table_and_leaves_the_default():
    plan = check(f"{ENVS}:Largest --env-kwargs extra:1").plan
    assert plan.policy == "MlpPolicy"
    assert "policy:SetPolicy policy_kwargs:'dict(extra_actions=1)'" in " ".join(plan.notes)
    assert not check("--algo ppo_mask --env Taxi-v4").plan.notes


@pytest.mark.slow
def test_the_plan_shows_the_items_and_has_the_policys_own_defaults():
    plan = check(f"{ENVS}:Nearest -params policy:SetPolicy").plan
    notes = " ".join(plan.notes)
    assert "takes 6 items of 2 features from places; context: here, weather" in notes
    assert "If here is an item's index" in notes
    assert (plan.learner, plan.rollouts, plan.config.n_envs) == ("fused", "workers", 16)


@pytest.mark.parametrize(
    ("words", "code", "named"),
    [
        ("Largest --env-kwargs extra:2 -params policy:SetPolicy", "no-items", "extra_actions: 2"),
        ("Largest -params policy:SetPolicy frame_stack:2", "cannot-stack-frames", "frame_stack"),
        ("Largest -params policy:SetPolicy --learner stock", "needs-our-learner", "--learner"),
        (
            "Largest -params policy:SetPolicy --algo dqn_mask",
            "not-a-choice",
            "SetPolicy is not a policy of dqn_mask",
        ),
        (
            "Largest -params policy:SetPolicy policy_kwargs:dict(extra_action=1)",
            "unknown-setting",
            "extra_actions?",
        ),
        (
            "Nearest -params policy:SetPolicy eval_env_kwargs:dict(n=9)",
            "spaces-differ",
            "here is Discrete(10), but it is context",
        ),
        ("Pairs --algo ppo_lstm_mask", "cannot-pick-in-order", "ppo_lstm_mask"),
        ("Pairs --env-kwargs form:next --learner stock", "cannot-pick-in-order", "--learner stock"),
        (
            "Pairs --env-kwargs form:next --rollouts workers",
            "workers-cannot-act",
            "the mask is asked for by dimension",
        ),
        ("Pairs --env-kwargs nvec:[2,2]", "bad-mask", "action_mask_format to table or flags"),
        ("Pairs --env-kwargs nvec:[9,4] form:next dead_end:True", "bad-mask", "is a dead end"),
        ("Orders --algo ppo", "cannot-pick-in-order", "discrete and Box parts"),
    ],
)
@pytest.mark.slow
def test_what_cannot_work_is_refused_by_name(words, code, named):
    problems = check(f"{ENVS}:{words}").problems
    assert code in [problem.code for problem in problems if named in str(problem)]


@pytest.mark.slow
def test_a_run_on_6_items_is_evaluated_loaded_exported_and_trained_further_on_12(tmp_path, any_seed):
    settings = (
        "normalize:true policy_kwargs:dict(index_keys='here') n_steps:128 n_epochs:6 batch_size:64 gamma:0"
    )
    common = (
        f"{ENVS}:Nearest --seed {any_seed} --eval-freq 2000 --eval-episodes 4 --vec-env dummy -f",
        tmp_path,
        "-params policy:SetPolicy n_envs:2",
        settings,
    )
    folder = finish(*common, "eval_env_kwargs:dict(n=12) -n 4000")
    assert record_of(folder.path)["score"] > 0.7
    _, result = json_of("evaluate", folder.path, "--env-kwargs n:9 --n-episodes 20 --vec-env dummy")
    assert result["players"][0]["mean_reward"] > 0.7

    agent, onnx, env = vecmask.load(folder.path), onnx_of(folder, tmp_path), envs.Nearest(12)
    for seed in range(10):
        obs, mask = env.reset(seed=seed)[0], env.action_masks()
        assert onnx(*(obs[key] for key in env.observation_space), mask)[0] == agent.predict(obs, mask)[0]

    report = check(*common, "-n 256 --env-kwargs n:12 -i", folder.path / "Nearest.zip")
    assert not [*report.problems, *report.warnings]
    further = finish(*common, "-n 2048 --env-kwargs n:12 -i", folder.path / "Nearest.zip")
    assert record_of(further.path)["score"] > 0.7
    assert vecmask.load(further.path).model.action_space.n == 12


@pytest.mark.slow
@pytest.mark.parametrize(
    ("env", "policy"),
    [
        (envs.Pairs, ""),
        (envs.PairsOfItems, "policy:SetPolicy group_size:None policy_kwargs:dict(attention_layers=1)"),
    ],
)
def test_load_and_onnx_never_give_an_illegal_combination(tmp_path, env, policy):
    folder = finish(f"{ENVS}:{env.__name__} -n 64", QUIET, "-f", tmp_path, "-params", SHORT, policy)
    agent, onnx, single = (
        vecmask.load(folder.path),
        onnx_of(folder, tmp_path),
        env(nvec=(5, 4) if policy else (3, 4)),
    )
    for seed in range(20):
        obs, table = single.reset(seed=seed)[0], single.table()
        assert tuple(onnx(obs, table)[0][0]) == tuple(agent.predict(obs, table)[0])
        assert tuple(agent.predict(obs, table, deterministic=False)[0]) in single.legal
        np.testing.assert_allclose(onnx(obs, table)[1][0], agent.probabilities(obs, table), atol=1e-5)
    action, probabilities, _ = onnx(obs, table & False)
    assert (action == -1).all()
    assert not probabilities.any()


@pytest.mark.slow
@pytest.mark.parametrize("form", ["combinations", "next"])
def test_choices_that_start_at_1_are_imitated_compared_and_loaded(tmp_path, form):
    rule = f"{__name__}.pair_from_1"
    settings = f"-params {SHORT} baselines:[random,{rule}] imitate:{rule} imitate_steps:200 final_episodes:2"
    folder = finish(f"{ENVS}:Pairs --env-kwargs start:1 form:{form} -n 64 -f", tmp_path, settings)
    assert set(record_of(folder.path)["baselines"]) == {"random", rule}
    agent, env = vecmask.load(folder.path), envs.Pairs(form, start=1)
    for seed in range(10):
        obs, info = env.reset(seed=seed)
        env.step(
            agent.predict(obs, info.get("legal_actions") or env.next_action_mask, deterministic=False)[0]
        )


def pair_from_1(obs, mask):
    if callable(mask):
        return (first := mask(()).argmax() + 1), mask((first,)).argmax() + 1
    return np.argwhere(mask)[0] + 1


@pytest.mark.slow
def test_which_order_and_how_much(tmp_path, any_seed):
    settings = "n_envs:8 n_steps:64 batch_size:128 n_epochs:4 learning_rate:lin_5e-3 ent_coef:0"
    rules = "baselines:[random,tests.policies.envs.first_order]"
    folder = finish(
        f"{ENVS}:Orders --seed {any_seed} -n 8000 --eval-episodes 40 -f", tmp_path, "-params", settings, rules
    )
    record = record_of(folder.path)
    assert record["baselines"]["random"]["mean_reward"] < -1.5 < -0.4 < record["score"]
    agent, onnx, env = vecmask.load(folder.path), onnx_of(folder, tmp_path), envs.Orders()
    for seed in range(5):
        obs = env.reset(seed=seed)[0]
        action, (amount, order, *_) = agent.predict(obs, env.action_masks())[0], onnx(obs, env.open)
        assert (order[0], amount[0]) == (action["order"], pytest.approx(action["amount"], abs=1e-3))
        env.step(action)


@pytest.mark.slow
def test_a_set_policy_imitates_the_job_shops_rule_and_resumes(tmp_path, any_seed):
    rule, stop = "examples.job_shop.most_work_remaining", "callback:tests.policies.test_runs.FailsOnce"
    words = (
        "--algo ppo_mask --env examples.job_shop:JobShop --env-kwargs n_jobs:4 n_machines:3",
        f"--seed {any_seed} -f",
        tmp_path,
    )
    words += (f"-n 256 --eval-episodes 4 --resume -params {SHORT} imitate:{rule} imitate_steps:2000 {stop}",)
    words += ("group_size:None baselines:[] final_episodes:2 --vec-env dummy",)
    first = train(*words)
    assert first.status == "failed"
    assert record_of(first.folder.path)["imitation"]["agreement"] > 0.75
    assert (
        record_of(finish(*words).path)["num_timesteps"],
        len(list(first.folder.path.parent.iterdir())),
    ) == (256, 1)


class FailsOnce(BaseCallback):
    def _on_step(self):
        if self.n_calls == 64 and self.num_timesteps == 128:
            raise RuntimeError("power cut")
        return True


@pytest.mark.slow
def test_a_set_policy_plays_itself_and_is_tuned_in_its_own_space(tmp_path, capsys):
    game = "--algo ppo_mask --env classic/tictactoe-v3 -n 128", QUIET, "-f", tmp_path, SET
    model = vecmask.load(finish(*game).path).model
    assert model.policy.table.n_features == 3
    study = f"{ENVS}:Largest -n 64 -optimize --n-trials 2 --study-name s --eval-episodes 2 -f", tmp_path
    settings = "-params policy:SetPolicy n_envs:1 n_steps:64 batch_size:64 final_episodes:2 --vec-env dummy"
    assert command(capsys, "train", *study, settings)[0] == 0
    (best,) = yaml.safe_load(next(tmp_path.rglob("best.yml")).read_text()).values()
    assert (best["policy"], "net_arch" in str(best["policy_kwargs"])) == ("SetPolicy", True)


@pytest.mark.slow
@pytest.mark.parametrize("env", ["BinPack-v2", "FlatPack-v0", "Minesweeper-v0", "Tetris-v0"])
def test_jumanji_tasks_with_joint_masks_run(tmp_path, env):
    outcome = train("--algo ppo_mask --vec-env envpool --env", env, "-n 128 -f", tmp_path, "-params", SHORT)
    assert (outcome.status, record_of(outcome.folder.path)["plan"]["action_mask_format"]) == (
        "finished",
        "table",
    )


class TakeAll(envs.Largest):
    """The return is the sum of the legal items, and only the mask tells which those are."""

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.legal[:] = True
        return self.rows, {}

    def step(self, action):
        self.legal[action] = False
        return self.rows, float(self.rows[action, 0]), not self.legal.any(), False, {}


def first_legal(obs, mask):
    return mask.argmax()


@pytest.mark.slow
def test_a_set_policys_critic_is_cloned_under_the_masks(tmp_path, any_seed):
    words = (
        f"--algo ppo_mask --seed {any_seed} --env {__name__}:TakeAll --vec-env dummy -n 64 --eval-freq -1 -f"
    )
    folder = finish(words, tmp_path, SET, f"gamma:1 imitate:{__name__}.first_legal imitate_steps:2000")
    assert record_of(folder.path)["imitation"]["explained_variance"] > 0.7
