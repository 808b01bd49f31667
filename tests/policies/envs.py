"""Envs that pick one of many items, and envs whose choices depend on each other."""

import gymnasium as gym
import numpy as np
from gymnasium import spaces


class Largest(gym.Env):
    """Take the legal item whose first feature is largest. Illegal rows hold `padding`."""

    def __init__(self, n=6, padding=0.0, scale=1.0, extra=0, grid=None, steps=4):
        self.n, self.padding, self.scale, self.extra, self.steps = n, padding, scale, extra, steps
        self.observation_space = spaces.Box(-np.inf, np.inf, (*(grid or [n]), 2))
        self.action_space = spaces.Discrete(n + extra)

    def _observe(self):
        self.legal = self.np_random.random(self.n) < 0.7
        self.legal[self.np_random.integers(self.n)] = True
        self.rows = self.np_random.random((self.n, 2), np.float32)
        rows = np.where(self.legal[:, None], self.rows * self.scale, np.float32(self.padding))
        return rows.reshape(self.observation_space.shape)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.step_count = 0
        return self._observe(), {}

    def action_masks(self):
        return np.append(self.legal, np.ones(self.extra, bool))

    def step(self, action):
        assert self.action_masks()[action]
        reward = float(action == np.where(self.legal, self.rows[:, 0], -1).argmax()) / self.steps
        self.step_count += 1
        return self._observe(), reward, False, self.step_count == self.steps, {}


class Nearest(Largest):
    """Take the item nearest to the one that `here` points at, which counts from -1 for none."""

    def __init__(self, n=6):
        super().__init__(n)
        parts = {"places": self.observation_space, "here": spaces.Discrete(n + 1, start=-1)}
        self.observation_space = spaces.Dict(parts | {"weather": spaces.Discrete(3)})

    def _observe(self):
        self.here, self.rows = (
            int(self.np_random.integers(self.n)),
            self.np_random.random((self.n, 2), np.float32),
        )
        self.legal = np.arange(self.n) != self.here
        return {"places": self.rows, "here": self.here, "weather": 1}

    def step(self, action):
        distances = np.where(self.legal, abs(self.rows - self.rows[self.here])[:, 0], 9)
        _, _, *rest = super().step(action)
        return self._observe(), float(action == distances.argmin()) / self.steps, *rest


class Pairs(gym.Env):
    """Only some combinations are legal. The one that pays is legal, and is shown in the observation."""

    def __init__(self, form="table", nvec=(3, 4), start=0, dead_end=False):
        self.form, self.nvec, self.start, self.dead_end = form, tuple(nvec), start, dead_end
        self.action_space = spaces.MultiDiscrete(nvec, start=[start] * len(nvec))
        self.observation_space = spaces.Box(0, 1, (sum(nvec),))
        if form == "next":
            self.next_action_mask = self._next

    def _observe(self):
        self.legal = {
            tuple(row) for row in self.np_random.integers(self.nvec, size=(6, len(self.nvec))).tolist()
        }
        self.best = sorted(self.legal)[self.np_random.integers(len(self.legal))]
        obs = np.concatenate([np.arange(size) == one for size, one in zip(self.nvec, self.best, strict=True)])
        return obs.astype(np.float32), self._info()

    def table(self):
        table = np.zeros(self.nvec, bool)
        table[tuple(zip(*self.legal, strict=True))] = True
        return table

    def _info(self):
        if self.form == "combinations":
            return {"legal_actions": {tuple(one + self.start for one in row) for row in self.legal}}
        return {"action_mask": self.table()} if self.form == "table" else {}

    def _next(self, chosen):
        chosen, depth = tuple(one - self.start for one in chosen), len(chosen)
        following = [row[depth] for row in self.legal if row[:depth] == chosen]
        return np.isin(np.arange(self.nvec[depth]), following) | (self.dead_end and not depth)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.step_count = 0
        return self._observe()

    def step(self, action):
        chosen = tuple(int(one) - self.start for one in action)
        assert chosen in self.legal
        reward, self.step_count = float(chosen == self.best) / 4, self.step_count + 1
        obs, info = self._observe()
        return obs, reward, False, self.step_count == 4, info


class PairsOfItems(Pairs):
    def __init__(self, form="table", nvec=(3, 4)):
        super().__init__(form, nvec)
        self.observation_space = spaces.Box(0, 2, (*nvec, 1))

    def _observe(self):
        _, info = super()._observe()
        obs = np.ones((*self.nvec, 1), np.float32)
        obs[self.best] = 2
        return obs, info


class Team(gym.Env):
    """Pick `size` different people of those who are free."""

    observation_space = spaces.Box(0, 1, (10,))

    def __init__(self, size=3):
        self.action_space = spaces.MultiDiscrete([10] * size)

    def _observe(self):
        self.free = set(self.np_random.permutation(10)[:8].tolist())
        return np.isin(np.arange(10), list(self.free)).astype(np.float32), {"legal_actions": set(self.free)}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self._observe()

    def step(self, action):
        assert len(self.free.intersection(action.tolist())) == len(action)
        obs, info = self._observe()
        return obs, float(action.sum()), True, False, info


class Orders(gym.Env):
    """Which order, and how much: order i wants the amount 10 + 2 i."""

    observation_space = spaces.Box(0, 1, (4,))
    action_space = spaces.Dict({"amount": spaces.Box(10, 16, (1,)), "order": spaces.Discrete(4, start=1)})

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.open = np.isin(np.arange(4), self.np_random.integers(4, size=2))
        return self.open.astype(np.float32), {}

    def action_masks(self):
        return {"amount": None, "order": self.open}

    def step(self, action):
        assert self.action_space.contains(action)
        assert self.open[action["order"] - 1]
        return (
            self.open.astype(np.float32),
            -abs(action["amount"].item() - 8 - 2 * action["order"]),
            True,
            False,
            {},
        )


def first_order(obs, mask):
    return {"order": mask.argmax() + 1, "amount": [10 + 2 * mask.argmax()]}


def any_legal_pair(obs, mask):
    if callable(mask):
        first = mask(()).argmax()
        return first, mask((first,)).argmax()
    return np.argwhere(mask)[0]
