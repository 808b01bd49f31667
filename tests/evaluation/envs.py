"""Envs whose instances can be told apart by their metrics, and rules for them."""

import os
from pathlib import Path

import gymnasium as gym
import numpy as np
from gymnasium import spaces


class Queue(gym.Env):
    """Order a few jobs on one machine. Shortest first is the optimum. `instance` is their total time."""

    def __init__(self, n=5, global_generator=False, reward_sign=1, drops=None, crash_mark=None):
        self.observation_space, self.action_space = spaces.Box(0, 1, (n,)), spaces.Discrete(n)
        self.n, self.global_generator, self.reward_sign = n, global_generator, reward_sign
        self.drops, self.crash_mark = drops, crash_mark

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        rng = np.random if self.global_generator else self.np_random
        self.times = np.array((options or {}).get("times") or rng.uniform(0.1, 1, self.n), np.float32)
        self.waiting, self.clock, self.flow = np.ones(self.n, bool), 0.0, 0.0
        self.waiting[0] = bool(options) or rng.random() < 0.5  # So that episodes differ in length.
        return self.times * self.waiting, {}

    def action_masks(self):
        return self.waiting

    def step(self, action):
        assert self.waiting[action]
        if self.crash_mark and not Path(self.crash_mark).exists() and self.times[1] > 0.8:
            Path(self.crash_mark).touch()
            os._exit(1)
        reward = -float(self.times[action]) * self.waiting.sum()
        self.waiting[action], self.flow = False, self.flow - reward
        is_over = not self.waiting.any()
        info = {"flow": self.flow, "instance": self.times.sum()} if is_over else {}
        if self.drops and self.times[1] > self.drops:
            info.pop("flow", None)
        return self.times * self.waiting, self.reward_sign * reward, is_over, False, info


def shortest(obs, mask):
    return np.where(mask, obs, np.inf).argmin()


def longest(obs, mask, env):
    return int(np.where(mask, env.times, -1).argmax())
