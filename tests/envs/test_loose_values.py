"""Envs that write their observations and masks in forms that are right, but not the usual ones."""

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces

import vecmask

pytestmark = pytest.mark.slow


class Walk(gym.Env):
    """It is cut off after three steps, so that its final observations count in what is learnt."""

    def __init__(self, form, is_dict):
        self.form, self.is_dict = {"tuple": tuple, "array": np.float32}[form], is_dict
        self.action_space = spaces.Discrete(2)
        self.observation_space = spaces.Box(-9, 9, (2,))
        if is_dict:
            self.observation_space = spaces.Dict(
                place=self.observation_space, is_home=spaces.Box(0, 1, (), bool)
            )

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place, self.steps = int(self.np_random.integers(3)), 0
        return self._observe(), {}

    def step(self, action):
        self.place += int(action)
        self.steps += 1
        return self._observe(), float(action), False, self.steps == 3, {}

    def _observe(self):
        place = self.form([float(self.place), float(self.steps)])
        return {"place": place, "is_home": np.array(self.place == 0)} if self.is_dict else place


@pytest.mark.parametrize("is_dict", [False, True])
def test_a_box_written_as_a_tuple_trains_as_an_array_does(tmp_path, is_dict):
    def weights(form):
        params = {"n_envs": 2, "n_steps": 16, "batch_size": 32, "normalize": True, "frame_stack": 2}
        flags = {"n_timesteps": 64, "eval_freq": -1, "seed": 0, "vec_env": "dummy", "log_folder": tmp_path}
        run = vecmask.train(
            "ppo", Walk, params=params, env_kwargs={"form": form, "is_dict": is_dict}, **flags
        )
        return run.load().model.policy.parameters_to_vector()

    np.testing.assert_array_equal(weights("tuple"), weights("array"))


class Pairs(gym.Env):
    observation_space = spaces.Box(0, 1, (1,))
    action_space = spaces.MultiDiscrete([3, 3])

    def reset(self, *, seed=None, options=None):
        return np.zeros(1, np.float32), {}

    def step(self, action):
        return np.zeros(1, np.float32), 0.0, True, False, {}

    def action_masks(self):
        return np.eye(3, dtype=bool)


def test_a_saved_stock_model_is_refused_under_a_table_of_combinations(tmp_path):
    from sb3_contrib import MaskablePPO

    MaskablePPO("MlpPolicy", Pairs()).save(tmp_path / "stock.zip")
    with pytest.raises(vecmask.MaskError, match="picks each dimension on its own"):
        vecmask.evaluate(tmp_path / "stock.zip", Pairs(), 2)
