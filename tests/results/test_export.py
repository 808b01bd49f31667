import numpy as np
import pytest

import vecmask
from tests.helpers import SMALL, check, command, finish
from vecmask import ConfigError, VecmaskError
from vecmask.envs.recipe import EnvRecipe
from vecmask.results import greedy

onnxruntime = pytest.importorskip("onnxruntime")


def exported(capsys, tmp_path, flags):
    folder = finish(flags, "-n 64 --vec-env dummy -f", tmp_path)
    code, said = command(capsys, "export", folder.path, "-o", tmp_path / "policy.onnx")
    assert (code, "agrees with torch" in said) == (0, True)
    return vecmask.load(folder.path), onnxruntime.InferenceSession(tmp_path / "policy.onnx")


@pytest.mark.slow
def test_taxi_takes_any_batch_obeys_its_mask_and_answers_an_empty_one_with_minus_one(capsys, tmp_path):
    agent, session = exported(capsys, tmp_path, f"--algo ppo_mask --env Taxi-v4 -params {SMALL}")
    obs, masks = np.arange(500), np.random.default_rng(0).random((500, 6)) < 0.3
    (actions,) = session.run(["action"], {"obs": obs, "action_mask": masks})
    some = masks.any(1)
    np.testing.assert_equal(actions[some], agent.predict(obs[some], masks[some])[0])
    assert masks[some, actions[some]].all()
    assert set(actions[~some]) == {-1}


@pytest.mark.parametrize(
    ("flags", "names"),
    [
        (f"--algo ppo_mask --env tests.toys:pictures -params {SMALL}", ["obs", "action_mask"]),
        (
            f"--algo ppo_mask --env tests.toys:two_choices -params normalize:True {SMALL}",
            ["obs", "action_mask"],
        ),
        (
            "--algo dqn_mask --env tests.toys:Doors --env-kwargs publish:obs name:action_mask -params "
            "normalize:True",
            ["obs_action_mask", "obs_state", "action_mask"],
        ),
        ("--algo sac --env Pendulum-v1 -params normalize:True", ["obs"]),
        (f"--algo ppo --env Pendulum-v1 -params {SMALL}", ["obs"]),
        ("--algo td3 --env Pendulum-v1", ["obs"]),
        ("--algo qrdqn --env CartPole-v1", ["obs"]),
    ],
)
@pytest.mark.slow
def test_the_file_acts_as_the_agent_does_on_the_envs_own_observations(capsys, tmp_path, flags, names):
    agent, session = exported(capsys, tmp_path, flags)
    assert [end.name for end in session.get_inputs()] == names
    plan = check(flags).plan
    venv = vecmask.MaskedDummyVecEnv([EnvRecipe.of(plan.config, plan.env).make] * 3)
    obs, masks = venv.reset(), venv.action_masks() if agent.takes_masks else None
    inputs = [*obs.values()] if isinstance(obs, dict) else [obs]
    (actions,) = session.run(None, dict(zip(names, [*inputs, masks], strict=False)))
    np.testing.assert_allclose(actions, agent.predict(obs, masks)[0], atol=1e-4)


@pytest.mark.parametrize(
    ("flags", "said"),
    [("ppo_lstm_mask -params", "is recurrent"), ("ppo_mask -params frame_stack:2", "frame_stack")],
)
def test_what_has_a_memory_is_refused_by_name(capsys, tmp_path, flags, said):
    with pytest.raises(ConfigError, match=said):
        exported(capsys, tmp_path, f"--env tests.toys:Doors --algo {flags} {SMALL}")


@pytest.mark.slow
def test_a_file_that_acts_otherwise_is_not_written(capsys, tmp_path, monkeypatch):
    monkeypatch.setattr(greedy, "_output_of", lambda policy: lambda obs: obs[:, :2])
    with pytest.raises(VecmaskError, match="does not act as the torch policy does"):
        exported(capsys, tmp_path, f"--algo ppo --env CartPole-v1 -params {SMALL}")
    assert not (tmp_path / "policy.onnx").exists()
