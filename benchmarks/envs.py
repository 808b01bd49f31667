"""Envs of known cost. This module loads no torch, as a user's env module should not."""

import time

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from examples.memory import Corridor


class Synthetic(gym.Env):
    """Does nothing but burn or wait out a given time, and has an `action_masks()` method."""

    def __init__(self, shape=(4,), dtype=np.float32, cpu_seconds=0.0, wait_seconds=0.0):
        self.observation_space = spaces.Box(0, 255, shape, dtype)
        self.action_space = spaces.Discrete(8)
        self.obs = np.ones(shape, dtype)
        self.mask = np.arange(8) % 2 == 0
        self.cpu_seconds, self.wait_seconds = cpu_seconds, wait_seconds
        self.steps = 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        return self.obs, {}

    def step(self, action):
        if self.cpu_seconds:
            # CPU time, not wall time: an env that loses its core must not count that as work.
            until = time.thread_time() + self.cpu_seconds
            while time.thread_time() < until:
                pass
        if self.wait_seconds:
            time.sleep(self.wait_seconds)
        self.steps += 1
        return self.obs, 0.0, self.steps == 500, False, {}

    def action_masks(self):
        return self.mask


class Uneven(Synthetic):
    """A share of its steps, at random, take the longer of two times. It adds up those that it has drawn."""

    def __init__(self, setting, share, short, long):
        super().__init__()
        self.setting, self.share, self.short, self.long, self.total = setting, share, short, long, 0.0

    def step(self, action):
        seconds = self.long if self.np_random.random() < self.share else self.short
        setattr(self, self.setting, seconds)
        self.total += seconds
        return super().step(action)


class MaskMethod(gym.Wrapper):
    """The glue that the stock classes need: `info["action_mask"]` as an `action_masks()` method."""

    def reset(self, **kwargs):
        obs, info = self.env.reset(**kwargs)
        self.mask = info["action_mask"]
        return obs, info

    def step(self, action):
        result = self.env.step(action)
        self.mask = result[-1]["action_mask"]
        return result

    def action_masks(self):
        return self.mask


def taxi():
    return gym.make("Taxi-v4")


def taxi_with_glue():
    return MaskMethod(taxi())


class MaskedCartPole(gym.Wrapper):
    """CartPole with a mask that allows everything: the cost of masks, and the same task."""

    def __init__(self):
        super().__init__(gym.make("CartPole-v1"))
        self.mask = np.ones(2, dtype=bool)

    def action_masks(self):
        return self.mask


def lenient_corridor():
    """The memory example, in which an illegal action counts as the first legal one."""
    env = Corridor()
    return gym.wrappers.TransformAction(
        env, lambda action: action if env.action_masks()[action] else env.action_masks().argmax(), None
    )
