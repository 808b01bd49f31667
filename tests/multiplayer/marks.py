"""A board with a pattern to find, for each way in which actions can lie on it."""

import gymnasium as gym
import numpy as np
from gymnasium import spaces


class Marks(gym.Env):
    """A legal action is one on an empty cell. It pays if the cell to its left is marked."""

    def __init__(self, layout="cells", channels_first=False, extras=0, size=(4, 5)):
        self.layout, self.channels_first, self.extras, self.size = layout, channels_first, extras, size
        shape = (2, *size) if channels_first else (*size, 2)
        self.observation_space = spaces.Dict(board=spaces.Box(0, 1, shape, np.int8), phase=spaces.Discrete(3))
        self.action_space = spaces.Discrete(len(self._by_action(np.zeros(size, bool))) + extras)

    def _by_action(self, cells):
        forms = {"cells": cells, "columns": cells.any(0), "kinds": np.stack([cells] * 3, 2)}
        return (forms | {"kinds first": np.stack([cells.T] * 3)})[self.layout].ravel()

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.marks = self.np_random.choice(3, self.size, p=[0.6, 0.1, 0.3])
        self.marks[0, 0] = 0
        planes = np.stack([self.marks == 1, self.marks == 2], 0 if self.channels_first else 2)
        self.obs = {"board": planes.astype(np.int8), "phase": self.np_random.integers(3)}
        return self.obs, {}

    def action_masks(self):
        return np.append(self._by_action(self.marks == 0), [True] * self.extras).astype(bool)

    def step(self, action):
        assert self.action_masks()[action]
        pays = (self.marks == 0) & np.pad(self.marks == 1, [(0, 0), (1, 0)])[:, :-1]
        return self.obs, float(np.append(self._by_action(pays), [0] * self.extras)[action]), True, False, {}
