"""Discrete spaces whose sizes SB3 can add up."""

import copy

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.vec_env import VecEnv


def widen_sizes(venv: VecEnv) -> VecEnv:
    """Gives `venv` equal spaces that count in int64. In uint8, SB3's `sum([200, 100])` is 44."""
    venv.observation_space, venv.action_space = _widened(venv.observation_space), _widened(venv.action_space)
    return venv


def _widened(space: spaces.Space) -> spaces.Space:
    if isinstance(space, spaces.Dict):
        parts = [(key, _widened(part)) for key, part in space.items()]
        return space if all(part is space[key] for key, part in parts) else spaces.Dict(parts)
    if isinstance(space, spaces.MultiDiscrete) and space.nvec.dtype != np.int64:
        space = copy.copy(space)
        space.nvec = space.nvec.astype(np.int64)
    return space
