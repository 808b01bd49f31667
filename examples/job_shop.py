"""A flexible job shop: each job is a chain of operations, and each of those can run on some of the machines.

python train.py --algo ppo_mask --env examples.job_shop:JobShop
"""

from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

LONGEST = 20


class JobShop(gym.Env):
    """An action starts a waiting job's next operation on a free machine. The aim is a short makespan."""

    def __init__(self, n_jobs: int = 10, n_machines: int = 5, n_operations: int = 5) -> None:
        self.shape = n_jobs, n_operations, n_machines
        self.observation_space = spaces.Box(-np.inf, np.inf, (n_jobs, n_machines, 7))
        self.action_space = spaces.MultiDiscrete([n_jobs, n_machines])

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        rng, (n_jobs, n_operations, n_machines) = self.np_random, self.shape
        ranks = rng.random(self.shape).argsort(2)
        is_able = ranks < rng.integers(1, n_machines + 1, (n_jobs, n_operations, 1))
        # A last operation that no machine can do stands for a finished job.
        self.times = np.pad(rng.integers(1, LONGEST + 1, self.shape) * is_able, [(0, 0), (0, 1), (0, 0)])
        shares = self.times / np.maximum((self.times > 0).sum(2, keepdims=True), 1)
        self.loads_from = shares[:, ::-1].cumsum(1)[:, ::-1]
        self.jobs, self.done = np.arange(n_jobs), np.zeros(n_jobs, int)
        self.job_free, self.machine_free = np.zeros(n_jobs), np.zeros(n_machines)
        return self._observe(), {}

    def _observe(self) -> np.ndarray:
        """Move the clock on to the next time at which something can start."""
        self.next_times, loads = self.times[self.jobs, self.done], self.loads_from[self.jobs, self.done]
        times = np.where(self.next_times, self.next_times, np.inf)
        starts = np.maximum(self.job_free[:, None], self.machine_free) + (times > LONGEST) * 1e6
        self.now = starts.min()
        self.legal, self.work_left = starts == self.now, loads.sum(1)
        job_ends = np.maximum(self.job_free, self.now) + self.work_left
        machine_ends = np.maximum(self.machine_free, self.now) + loads.sum(0)
        obs = np.empty(self.observation_space.shape, np.float32)
        obs[..., 0] = self.next_times
        obs[..., 1] = self.next_times - times.min(1, keepdims=True)  # Against the job's quickest machine,
        obs[..., 2] = self.now + self.next_times - (starts + times).min(1, keepdims=True)  # and its soonest.
        obs[..., 3] = self.next_times - np.where(self.legal, times, LONGEST).min(0)
        obs[..., 4] = (job_ends - job_ends.max())[:, None]
        obs[..., 5] = machine_ends - machine_ends.mean()
        obs[..., 6] = (job_ends - machine_ends.mean()).clip(-LONGEST)[:, None]
        obs[~self.legal] = 0
        return obs / LONGEST

    def action_masks(self) -> np.ndarray:
        """A table of the legal (job, machine) pairs."""
        return self.legal

    def step(self, action: Any) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        job, machine = action
        before = self.machine_free.max()
        self.job_free[job] = self.machine_free[machine] = self.now + self.next_times[job, machine]
        self.done[job] += 1
        makespan = self.machine_free.max()
        if self.done.sum() == self.shape[0] * self.shape[1]:
            return (
                np.zeros(self.observation_space.shape, np.float32),
                before - makespan,
                True,
                False,
                {"makespan": makespan},
            )
        return self._observe(), before - makespan, False, False, {}


def most_work_remaining(obs: np.ndarray, mask: np.ndarray, env: JobShop) -> tuple[int, int]:
    """The waiting job with the most work left, on the free machine that is quickest for it."""
    job = int(np.where(mask.any(1), env.work_left, -1).argmax())
    return job, int(np.where(mask[job], env.next_times[job], np.inf).argmin())


def shortest_time(obs: np.ndarray, mask: np.ndarray) -> tuple[int, ...]:
    """The shortest operation that can start now."""
    return np.unravel_index(np.where(mask, obs[..., 0], np.inf).argmin(), mask.shape)


def quick_and_urgent(obs: np.ndarray, mask: np.ndarray) -> tuple[int, ...]:
    """The pair that loses the least time against the job's quickest machine, with late jobs favoured."""
    priority = obs[..., 1] - 0.2 * obs[..., 4]
    return np.unravel_index(np.where(mask, priority, np.inf).argmin(), mask.shape)


def fitted_weights(obs: np.ndarray, mask: np.ndarray) -> tuple[int, ...]:
    """A weight for each feature, from `python -m benchmarks.job_shop --fit`."""
    priority = obs @ (-0.01, 1.0, 0.04, 0.21, -0.21, 0.15, -0.49)
    return np.unravel_index(np.where(mask, priority, np.inf).argmin(), mask.shape)
