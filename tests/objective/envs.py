"""Envs whose aim is in their last info, and whose reward says nothing of it."""

import gymnasium as gym
import numpy as np
from gymnasium import spaces


class Errands(gym.Env):
    """Run all the errands, in the order that keeps people waiting least. The shortest first is best.

    An instance has from 2 to `n` errands, so episodes differ in length.

    :param fault: what keeps its episodes from being compared
    :param log: a file that gets each episode's seed
    """

    def __init__(self, n=6, fault=None, pays=False, log=None):
        self.n, self.fault, self.pays, self.log = n, fault, pays, log
        self.observation_space = spaces.Box(0, np.inf, (n, 2))
        self.action_space = spaces.Discrete(n)
        self.n_resets = 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.n_resets += 1
        self.last_seed = seed
        rng = self.np_random
        if self.fault == "ignores its seed":
            rng = np.random.default_rng()
        if self.fault == "takes turns":
            rng = np.random.default_rng(self.n_resets)
        self.rows = (rng.random((self.n, 2)) * [100, 0.01]).astype(np.float32)
        self.open = np.arange(self.n) < rng.integers(2, self.n + 1)
        if options:
            self.open = np.arange(self.n) < len(options["times"])
            self.rows[self.open, 0] = options["times"]
        self.waiting = 0.0
        return self.rows.copy(), {}

    def action_masks(self):
        return self.open

    def step(self, errand):
        assert self.open[errand]
        cost = float(self.rows[errand, 0]) * int(self.open.sum())
        self.waiting += cost
        self.open[errand] = self.fault == "never ends"
        is_over = not self.open.any()
        if is_over and self.log:
            with open(self.log, "a") as file:  # noqa: PTH123
                print(self.last_seed, file=file)
        info = {"waiting": 1.0 if self.fault == "always ties" else self.waiting} if is_over else {}
        return self.rows.copy(), -cost * self.pays, is_over, False, info


def shortest(obs, mask):
    return np.where(mask, obs[:, 0], np.inf).argmin()


def first(obs, mask):
    return mask.argmax()


class Fork(gym.Env):
    """The first of two actions picks a way, whose cost is in its last info, unless that is None."""

    observation_space = spaces.Box(0, 1, (1,))
    action_space = spaces.Discrete(2)

    def __init__(self, lengths=(1, 40), costs=(2, 1)):
        self.lengths, self.costs = lengths, costs

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.way = None
        self.steps = 0
        return np.ones(1, np.float32), {}

    def action_masks(self):
        return [True, self.way is None]

    def step(self, action):
        if self.way is None:
            self.way = int(action)
        self.steps += 1
        is_over = self.steps == self.lengths[self.way]
        cost = self.costs[self.way]
        info = {"cost": cost} if is_over and cost is not None else {}
        return np.zeros(1, np.float32), 0.0, is_over, False, info
