"""Give SB3 the spaces of a `SpaceAdapter`."""

import numpy as np
from stable_baselines3.common.vec_env import VecEnv

from vecmask.envs.adapting import SpaceAdapter
from vecmask.vec.keys import VecMapObservation


def adapting_spaces(venv: VecEnv, keeps_boxes: bool = False) -> VecEnv:
    """`venv` itself, unless a space needs adapting."""
    adapter = SpaceAdapter(venv.observation_space, venv.action_space, keeps_boxes)
    return VecAdaptSpaces(venv, adapter) if any(adapter.notes()) else venv


class VecAdaptSpaces(VecMapObservation):
    """Masks pass through it unchanged."""

    def __init__(self, venv: VecEnv, adapter: SpaceAdapter) -> None:
        super().__init__(venv, adapter.observation_space, adapter.observation)
        self.action_space, self._own_actions = adapter.action_space, adapter.actions

    def step_async(self, actions: np.ndarray) -> None:
        self.venv.step_async(self._own_actions(actions))
