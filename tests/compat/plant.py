"""The envs and rules of the fixtures of commit 3b39bf8. Those name this module, so it must stay as it is."""

import os
import signal

import gymnasium as gym
import numpy as np
from stable_baselines3.common.callbacks import BaseCallback


class Jobs(gym.Env):
    """Order five jobs of (time, weight) for the least weighted flow time."""

    observation_space = gym.spaces.Box(0, 1, (5, 2))
    action_space = gym.spaces.Discrete(5)

    def action_masks(self):
        return self.waiting.copy()

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.jobs = self.np_random.uniform(0.1, 1, (5, 2)).astype(np.float32)
        self.waiting, self.now, self.cost = np.ones(5, bool), 0.0, 0.0
        return self.jobs.copy(), {}

    def step(self, job):
        self.waiting[job] = False
        self.now += float(self.jobs[job, 0])
        cost = self.now * float(self.jobs[job, 1])
        self.cost += cost
        return self.jobs.copy(), -cost, not self.waiting.any(), False, {"cost": self.cost}


def shortest(obs, mask):
    return np.where(mask, obs[:, 0], np.inf).argmin()


class Pairs(gym.Env):
    """Match three workers with three tasks, one pair at a time."""

    observation_space = gym.spaces.Box(0, 1, (9,))
    action_space = gym.spaces.MultiDiscrete([3, 3])

    def action_masks(self):
        return self.free.copy()

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.gains, self.free = self.np_random.random((3, 3), np.float32), np.ones((3, 3), bool)
        return self.gains.ravel().copy(), {}

    def step(self, pair):
        worker, task = pair
        assert self.free[worker, task]
        self.free[worker] = self.free[:, task] = False
        obs = (self.gains * self.free).ravel()
        return obs, float(self.gains[worker, task]), not self.free.any(), False, {}


class Interrupt(BaseCallback):
    """Presses Ctrl-C at the step in STOP_AT, if that is set."""

    def _on_step(self):
        if str(self.num_timesteps) == os.environ.get("STOP_AT"):
            signal.raise_signal(signal.SIGINT)
        return True
