"""An env for the model check that costs nothing to make or to step."""

import copy
from typing import Any

import gymnasium as gym
import numpy as np

from vecmask.masks.layout import MaskLayout
from vecmask.nested import map_leaves
from vecmask.preflight.facts import EnvFacts


class StandIn(gym.Env):
    """It has the probed env's spaces and one of its observations. Its episodes end in both ways, by turns."""

    EPISODE_STEPS = 2

    def __init__(self, facts: EnvFacts) -> None:
        # VecNormalize changes a Dict space in place.
        self.observation_space = copy.deepcopy(facts.observation_space)
        self.action_space, self._observation, self._steps = (
            facts.action_space,
            map_leaves(_finite, facts.observation),
            0,
        )

    def reset(self, **kwargs: Any) -> tuple[Any, dict[str, Any]]:
        return self._observation, {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        self._steps += 1
        episodes, step = divmod(self._steps, self.EPISODE_STEPS)
        terminated, truncated = (step == 0 and episodes % 2 == parity for parity in (0, 1))
        return self._observation, 1 / self._steps, terminated, truncated, {}

    def action_masks(self) -> np.ndarray:
        return np.ones(MaskLayout(self.action_space).width, bool)

    def next_action_mask(self, chosen: tuple[int, ...]) -> np.ndarray:
        return np.ones(MaskLayout(self.action_space).sizes[len(chosen)], bool)

    def compute_reward(self, achieved_goal: np.ndarray, desired_goal: np.ndarray, info: Any) -> np.ndarray:
        return np.zeros(len(achieved_goal))


def _finite(part: Any) -> Any:
    """Its mask allows every item, so none may be padding."""
    return np.nan_to_num(part, posinf=0, neginf=0) if isinstance(part, np.ndarray) else part
