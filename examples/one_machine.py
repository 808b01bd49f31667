"""One machine, ten jobs with weights and due dates: keep the total weighted tardiness low.

The dispatching rules below are the textbooks' for it.
"""

import gymnasium as gym
import numpy as np

JOBS = 10
TIME, WEIGHT, DUE = range(3)


class OneMachine(gym.Env):
    """An observation has a row for each waiting job, and an action is the row to run next."""

    def __init__(self, latest_due=5.0):
        self.latest_due = latest_due
        self.observation_space = gym.spaces.Box(-np.inf, np.inf, (JOBS, 3))
        self.action_space = gym.spaces.Discrete(JOBS)

    def action_masks(self):
        return np.arange(JOBS) < len(self.jobs)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        drawn = self.np_random.uniform([0.1, 0.1, 0], [1, 1, self.latest_due], (JOBS, 3))
        jobs = np.array(options["jobs"], float) if options else drawn
        self.jobs = jobs[jobs[:, DUE].argsort()]  # An MLP learns faster from rows in a fixed order.
        self.tardiness, self.late_jobs = 0.0, 0
        return self._observation(), {}

    def step(self, row):
        time, weight, due = self.jobs[row]
        # Each waiting job pays for being overdue as the time passes. That adds up to the tardiness.
        cost = self.jobs[:, WEIGHT] @ (time - self.jobs[:, DUE]).clip(0, time)
        self.tardiness += weight * max(time - due, 0)
        self.late_jobs += time > due
        self.jobs = np.delete(self.jobs, row, axis=0)
        self.jobs[:, DUE] -= time  # Due dates count from now.
        is_over = len(self.jobs) == 0
        info = {"tardiness": self.tardiness, "late_jobs": self.late_jobs} if is_over else {}
        return self._observation(), -cost, is_over, False, info

    def _observation(self):
        rows = np.zeros((JOBS, 3), np.float32)
        rows[: len(self.jobs)] = self.jobs
        return rows


def edd(obs, mask):
    """Earliest due date first."""
    legal = np.flatnonzero(mask)
    return legal[obs[legal, DUE].argmin()]


def wspt(obs, mask):
    """Weighted shortest processing time first."""
    legal = np.flatnonzero(mask)
    priority = obs[legal, TIME] / obs[legal, WEIGHT]
    return legal[priority.argmin()]


def wmdd(obs, mask):
    """Weighted modified due date: like `edd` while there is slack, and like `wspt` once there is none."""
    legal = np.flatnonzero(mask)
    priority = np.maximum(obs[legal, TIME], obs[legal, DUE]) / obs[legal, WEIGHT]
    return legal[priority.argmin()]
