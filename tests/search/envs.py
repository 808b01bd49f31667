"""Envs that are hard to go back in, and envs in which a look at the future would pay."""

import itertools
import random
import threading
import time
from pathlib import Path

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from gymnasium.utils import EzPickle

from tests.objective.envs import Errands


class WithState(Errands):
    def get_state(self):
        return self.open.copy(), self.waiting

    def set_state(self, state):
        self.open, self.waiting = state[0].copy(), state[1]


class ForgetsItsCost(WithState):
    def set_state(self, state):
        self.open = state[0].copy()


class Pickled(Errands, EzPickle):
    """`deepcopy` gives a new one."""

    def __init__(self, n=6):
        Errands.__init__(self, n)
        EzPickle.__init__(self, n)


class Outer(gym.Env):
    """Holds such an env in a list."""

    def __init__(self, n=6):
        self.inner = [Pickled(n)]
        self.observation_space, self.action_space = (
            self.inner[0].observation_space,
            self.inner[0].action_space,
        )

    def reset(self, *, seed=None, options=None):
        return self.inner[0].reset(seed=seed, options=options)

    def step(self, action):
        return self.inner[0].step(action)

    def action_masks(self):
        return self.inner[0].open


class Locked(Errands):
    """Cannot be copied."""

    def __init__(self, n=6):
        super().__init__(n)
        self.lock = threading.Lock()


class Closure(Errands):
    """A copy goes on changing the original's list."""

    def reset(self, *, seed=None, options=None):
        done = []
        self.note = lambda errand: done.append(errand) or len(done)
        return super().reset(seed=seed, options=options)

    def step(self, errand):
        self.waiting += self.note(errand)
        return super().step(errand)


class Views(Errands):
    """Its mask is a column of its table, a link that `deepcopy` alone would cut."""

    def reset(self, *, seed=None, options=None):
        result = super().reset(seed=seed, options=options)
        self.table = np.column_stack([self.open, self.open])
        self.open = self.table[:, 1]
        return result

    def action_masks(self):
        return self.table[:, 1]


class ForgetsAMetric(WithState):
    def reset(self, *, seed=None, options=None):
        self.trips = []
        return super().reset(seed=seed, options=options)

    def step(self, errand):
        self.trips.append(errand)
        *rest, info = super().step(errand)
        return *rest, info | {"trips": len(self.trips), "clock": time.perf_counter()}


class Dice:
    __slots__ = ("rng",)

    def __init__(self, seed):
        self.rng = random.Random(seed)


MODULES_OWN = random.Random()


class Coins(gym.Env):
    """Call a coin for +1 or -1, or take a sure 0.8. Only knowing the coin beats that."""

    observation_space = spaces.Box(0, 10, (1,))
    action_space = spaces.Discrete(3)

    def __init__(self, source="np_random", way="copy"):
        self.source = source
        if way == "replay":
            self.lock = threading.Lock()

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        own_seed = int(self.np_random.integers(2**30))
        self.parts = [{"dice": Dice(own_seed)}]
        MODULES_OWN.seed(own_seed)
        if self.source == "iterator":
            self.tosses = iter(np.random.default_rng(own_seed).random, None)
        self.steps = 0
        return np.zeros(1, np.float32), {}

    def action_masks(self):
        return np.ones(3, bool)

    def step(self, action):
        tosses = {
            "np_random": self.np_random.random,
            "global": np.random.random,
            "nested": self.parts[0]["dice"].rng.random,
            "module": MODULES_OWN.random,
            "spawned": lambda: self.np_random.spawn(1)[0].random(),
            "iterator": lambda: next(self.tosses),
        }
        coin = tosses[self.source]() < 0.5
        reward = 0.8 if action == 2 else 1.0 if action == coin else -1.0
        self.steps += 1
        return np.full(1, self.steps, np.float32), reward, self.steps == 4, False, {}


class CoinsWithState(Coins):
    """Its state has its generator's too."""

    def get_state(self):
        return self.steps, self.np_random.bit_generator.state

    def set_state(self, state):
        self.steps = state[0]
        self.np_random = np.random.default_rng()
        self.np_random.bit_generator.state = state[1]


def heads(obs, mask):
    return mask.argmax()


CALLS = []


def counting(obs, mask):
    CALLS.append(1)
    return np.flatnonzero(mask)[len(CALLS) % mask.sum()]


CONSTANTS = {"step": 1}


def by_the_env(obs, mask, env):
    return env.open[:: CONSTANTS["step"]].argmax()


class Announces(Errands):
    """Makes a file once a search has taken many steps."""

    def __init__(self, file):
        super().__init__(n=40)
        self.file = Path(file)
        numbers = itertools.count()
        self.next_number = lambda: next(numbers)

    def step(self, errand):
        if self.next_number() == 20_000:
            self.file.touch()
        return super().step(errand)
