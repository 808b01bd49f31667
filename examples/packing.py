"""A small env with masks: put each parcel into one of five vans, until one fits nowhere.

python train.py --algo ppo_mask --env examples.packing:Packing -n 100000
"""

import gymnasium as gym
import numpy as np

VANS, CAPACITY, LARGEST_PARCEL = 5, 10, 7


class Packing(gym.Env):
    def __init__(self):
        self.action_space = gym.spaces.Discrete(VANS)
        self.observation_space = gym.spaces.MultiDiscrete([CAPACITY + 1] * VANS + [LARGEST_PARCEL + 1])

    def action_masks(self):
        """This is all that vecmask needs."""
        return self.room >= self.parcel

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.room = np.full(VANS, CAPACITY)
        return self._next_parcel(), {}

    def step(self, van):
        assert self.room[van] >= self.parcel, "the parcel does not fit"
        self.room[van] -= self.parcel
        reward = float(self.parcel)
        obs = self._next_parcel()
        return obs, reward, not self.action_masks().any(), False, {}

    def _next_parcel(self):
        self.parcel = self.np_random.integers(1, LARGEST_PARCEL + 1)
        return np.append(self.room, self.parcel)
