"""`np.seterr(all="raise")` is for the user's own code: it holds there, and breaks no learner."""

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from torch import nn

import vecmask

PPO = {"n_steps": 64, "batch_size": 64, "n_epochs": 1, "gamma": 0.1}
DQN = {"learning_starts": 8, "n_steps": 30, "gamma": 0.01}
TORCH = {"policy_kwargs": {"activation_fn": nn.Softplus}}


class Faint(gym.Env):
    """Its observations, and the squares of its rewards, are too small for float32."""

    observation_space, action_space = spaces.Box(-np.inf, np.inf, (3, 2), np.float64), spaces.Discrete(3)

    def _observe(self):
        assert set(np.geterr().values()) == {"raise"}
        return self.np_random.random((3, 2)) * [1, 1e-60]

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self._observe(), {}

    def action_masks(self):
        return np.ones(3, bool)

    def step(self, action):
        return self._observe(), 1e-30, False, False, {}


@pytest.mark.parametrize(
    ("cls", "policy", "kwargs"),
    [
        (vecmask.PPO, "MlpPolicy", PPO),
        (vecmask.MaskablePPO, "MlpPolicy", PPO),
        (vecmask.MaskablePPO, "MlpPolicy", PPO | TORCH),
        (vecmask.MaskablePPO, "SetPolicy", PPO),
        (vecmask.MaskablePPO, "SetPolicy", PPO | TORCH),
        (vecmask.MaskableRecurrentPPO, "MlpLstmPolicy", PPO | {"policy_kwargs": {"lstm_hidden_size": 4}}),
        (vecmask.MaskableDQN, "MlpPolicy", DQN),
        (vecmask.MaskableDQN, "MlpPolicy", DQN | TORCH),
    ],
)
def test_a_learner_trains_and_acts_while_the_env_and_the_callback_keep_the_setting(cls, policy, kwargs):
    settings_seen = set()

    def callback(*_):
        settings_seen.update(np.geterr().values())
        return True

    with np.errstate(all="raise"):
        model = cls(policy, Faint(), **kwargs).learn(128, callback)
        masks = {"action_masks": np.ones(3, bool)} if cls.takes_masks else {}
        assert model.predict(Faint().reset()[0], **masks)[0] in range(3)
        assert settings_seen == set(np.geterr().values()) == {"raise"}
    assert np.isfinite(model.logger.name_to_value["train/loss"])
