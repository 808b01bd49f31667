import numpy as np
import pytest
from stable_baselines3.common.callbacks import CallbackList, EvalCallback
from stable_baselines3.common.evaluation import evaluate_policy

import vecmask
from tests import toys

PPO = {"n_steps": 8, "batch_size": 8, "n_epochs": 1}
LEARNERS = [
    (vecmask.MaskablePPO, "MlpPolicy", PPO),
    (vecmask.MaskableRecurrentPPO, "MlpLstmPolicy", PPO | {"policy_kwargs": {"lstm_hidden_size": 4}}),
    (vecmask.MaskableDQN, "MlpPolicy", {"learning_starts": 2, "buffer_size": 16}),
]


@pytest.mark.parametrize(("cls", "policy", "kwargs"), LEARNERS)
def test_predict_without_a_mask_raises_also_after_loading(cls, policy, kwargs, tmp_path):
    model = cls(policy, toys.Doors(), **kwargs).learn(8)
    assert vecmask.evaluate(model, toys.Doors(), 1).illegal_actions == 0
    for _ in range(2):
        with pytest.raises(vecmask.MaskError, match="pass action_masks"):
            model.predict(toys.Doors().reset()[0])
        with pytest.raises(vecmask.MaskError, match=r"use vecmask\.evaluate"):
            evaluate_policy(model, toys.Doors(strict=False), 1, warn=False)
        model.save(tmp_path / "model")
        model = cls.load(tmp_path / "model")


def test_a_model_that_was_trained_without_masks_needs_none(tmp_path):
    env = toys.Doors(strict=False)
    evaluation = EvalCallback(toys.Doors(strict=False), eval_freq=8, warn=False, verbose=0)
    vecmask.MaskablePPO("MlpPolicy", env, **PPO).learn(8, evaluation, use_masking=False).save(tmp_path / "m")
    assert np.isfinite(evaluation.last_mean_reward)
    assert vecmask.MaskablePPO.load(tmp_path / "m").predict(env.reset()[0])[0] in range(5)


@pytest.mark.parametrize(("cls", "policy", "kwargs"), LEARNERS)
def test_learn_refuses_an_evaluation_without_masks_before_any_step(cls, policy, kwargs):
    model = cls(policy, toys.Doors(), **kwargs)
    with pytest.raises(vecmask.ConfigError, match="EvalCallback") as raised:
        model.learn(8, [CallbackList([EvalCallback(toys.Doors(), eval_freq=1)])])
    assert [problem.code for problem in raised.value.problems] == ["unmasked-evaluation"]
    assert model.num_timesteps == 0
