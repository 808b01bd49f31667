"""Envs for the tests of rollouts in the workers."""

import time

import numpy as np
from gymnasium import spaces

from tests import toys


class Awkward(toys.Noise):
    """Its spaces must be adapted, a key renamed, and its reward shows which action has arrived."""

    def __init__(self):
        parts = {"values": spaces.Box(-1, 1, (2,)), "in": spaces.Tuple([spaces.Box(0, 1, (3,))] * 2)}
        super().__init__(spaces.Dict(parts), spaces.Discrete(4, start=-2), masked=True)

    def step(self, action):
        assert self.action_space.contains(np.int64(action))
        obs, _, *rest = super().step(action)
        return obs, float(action), *rest


class Uneven(toys.Doors):
    def step(self, action):
        if self.steps == 3:
            time.sleep(0.005)
        return super().step(action)
