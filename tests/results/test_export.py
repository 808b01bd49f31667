import numpy as np
import pytest
import sb3_contrib
import stable_baselines3 as sb3
import torch
from gymnasium import spaces
from sb3_contrib.common.maskable.policies import MaskableActorCriticPolicy

import vecmask
from tests import toys
from tests.helpers import SMALL, check, command, finish
from vecmask import ConfigError, VecmaskError
from vecmask.algos.agent import Agent
from vecmask.envs.recipe import EnvRecipe
from vecmask.policies.traits import ActorCriticTraits

onnxruntime = pytest.importorskip("onnxruntime")

BOTH = ["probabilities", "values"]


def exported(capsys, tmp_path, flags):
    folder = finish(flags, "-n 64 --vec-env dummy --eval-freq -1 -f", tmp_path)
    code, said = command(capsys, "export", folder.path, "-o", tmp_path / "policy.onnx")
    assert (code, "agrees with torch" in said) == (0, True)
    return vecmask.load(folder.path), onnxruntime.InferenceSession(tmp_path / "policy.onnx")


@pytest.mark.slow
def test_taxi_takes_any_batch_obeys_its_mask_and_answers_an_empty_one_with_minus_one(capsys, tmp_path):
    agent, session = exported(capsys, tmp_path, f"--algo ppo_mask --env Taxi-v4 -params {SMALL}")
    obs, masks = np.arange(500), np.random.default_rng(0).random((500, 6)) < 0.3
    actions, probabilities, values = session.run(None, {"obs": obs, "action_mask": masks})
    some = masks.any(1)
    np.testing.assert_equal(actions[some], agent.predict(obs[some], masks[some])[0])
    assert masks[some, actions[some]].all()
    assert set(actions[~some]) == {-1}
    np.testing.assert_equal(probabilities > 0, masks)
    np.testing.assert_allclose(probabilities[some].sum(1), 1, rtol=1e-5)
    np.testing.assert_allclose(values[some], agent.values(obs[some], masks[some]), atol=1e-4)


@pytest.mark.parametrize(
    ("flags", "names", "extras"),
    [
        (f"--algo ppo_mask --env tests.toys:pictures -params {SMALL}", ["obs", "action_mask"], BOTH),
        (
            f"--algo ppo_mask --env tests.toys:two_choices -params normalize:True {SMALL}",
            ["obs", "action_mask"],
            BOTH,
        ),
        (
            "--algo dqn_mask --env tests.toys:Doors --env-kwargs publish:obs name:action_mask -params "
            "normalize:True",
            ["obs_action_mask", "obs_state", "action_mask"],
            BOTH,
        ),
        ("--algo sac --env Pendulum-v1 -params normalize:True", ["obs"], []),
        (f"--algo ppo --env Pendulum-v1 -params {SMALL}", ["obs"], ["values"]),
        ("--algo td3 --env Pendulum-v1", ["obs"], []),
        ("--algo qrdqn --env CartPole-v1", ["obs"], BOTH),
    ],
)
@pytest.mark.slow
def test_the_file_answers_as_the_agent_does_on_the_envs_own_observations(
    capsys, tmp_path, flags, names, extras
):
    agent, session = exported(capsys, tmp_path, flags)
    assert [end.name for end in session.get_inputs()] == names
    assert [end.name for end in session.get_outputs()] == ["action", *extras]
    plan = check(flags).plan
    venv = vecmask.MaskedDummyVecEnv([EnvRecipe.of(plan.config, plan.env).make] * 3)
    obs, masks = venv.reset(), venv.action_masks() if agent.takes_masks else None
    inputs = [*obs.values()] if isinstance(obs, dict) else [obs]
    actions, *others = session.run(None, dict(zip(names, [*inputs, masks], strict=False)))
    np.testing.assert_allclose(actions, agent.predict(obs, masks)[0], atol=1e-4)
    for name, output in zip(extras, others, strict=True):
        np.testing.assert_allclose(output, getattr(agent, name)(obs, masks), atol=1e-4, strict=True)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("cls", "space", "width"),
    [(sb3.A2C, spaces.MultiBinary(3), 6), (sb3_contrib.MaskablePPO, spaces.MultiDiscrete([3, 2]), 5)],
)
def test_a_stock_model_has_a_probability_for_each_flag(tmp_path, cls, space, width):
    model = cls("MlpPolicy", toys.Noise(None, space, masked=True))
    session = onnxruntime.InferenceSession(vecmask.export(model, tmp_path / "policy.onnx"))
    assert {end.name: end.shape[1:] for end in session.get_outputs()} == {
        "action": list(space.shape),
        "probabilities": [width],
        "values": [],
    }


class CriticInNumpy(MaskableActorCriticPolicy):
    def predict_values(self, obs):
        return torch.tensor(np.sort(obs.numpy())[:, :1]) if obs.sum() > 0 else super().predict_values(obs)


@pytest.mark.slow
def test_a_critic_that_cannot_be_traced_is_left_out_with_a_warning(tmp_path):
    with pytest.warns(RuntimeWarning, match="has only the action"):
        path = vecmask.export(vecmask.MaskablePPO(CriticInNumpy, toys.Doors()), tmp_path / "policy.onnx")
    assert [end.name for end in onnxruntime.InferenceSession(path).get_outputs()] == ["action"]


@pytest.mark.parametrize(
    ("flags", "said"),
    [("ppo_lstm_mask -params", "is recurrent"), ("ppo_mask -params frame_stack:2", "frame_stack")],
)
@pytest.mark.slow
def test_what_has_a_memory_is_refused_by_name(capsys, tmp_path, flags, said):
    with pytest.raises(ConfigError, match=said) as refusal:
        exported(capsys, tmp_path, f"--env tests.toys:Doors --algo {flags} {SMALL}")
    assert [problem.code for problem in refusal.value.problems] == ["cannot-export"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("owner", "method", "wrong", "said"),
    [
        (ActorCriticTraits, "scores", lambda self, obs: obs[:, :2], "does not act as the torch policy does"),
        (
            Agent,
            "probabilities",
            lambda self, obs, masks: np.full((len(obs), 2), 0.45),
            "other probabilities",
        ),
        (Agent, "values", lambda self, obs, masks: np.full(len(obs), 9.0), "other values"),
    ],
)
def test_a_file_that_answers_otherwise_is_not_written(tmp_path, monkeypatch, owner, method, wrong, said):
    monkeypatch.setattr(owner, method, wrong)
    with pytest.raises(VecmaskError, match=said):
        vecmask.export(vecmask.PPO("MlpPolicy", "CartPole-v1", seed=0), tmp_path / "policy.onnx")
    assert not (tmp_path / "policy.onnx").exists()
