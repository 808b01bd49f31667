"""The job shop and the flexible job shop of the public benchmarks, generated or from a file.

python train.py --algo ppo_mask --env examples.shop:Shop
python train.py --algo ppo_mask --env examples.shop:FlexibleShop

A job is a chain of operations. Each runs on one machine, or in a flexible shop on any one of several. An
action appends a job's next operation to a machine. The aim is a short makespan, and the reward is only that.

Most of what an agent achieves here is owed to the mask and the features. The mask leaves the operations that
could start before any other could end (Giffler and Thompson, 1960), which loses no job shop's best schedule.
The features are ratios, so that what is learnt on small shops holds on large ones.
"""

from typing import NamedTuple

import gymnasium as gym
import numpy as np
from numba import njit

from examples import shop_instances

FEATURES = (
    "time",  # Times are in mean operations.
    "delay",  # How much later it would start than the earliest of the choices.
    "machine_idle",
    "job_waited",
    "ends_later",  # Than on the job's best other machine,
    "takes_longer",  # and than on its quickest.
    "work_left",  # As a share of the most that any job has left,
    "operations_left",
    "machine_load",  # and any machine.
    "job_bound",  # When the job would end if it never waited again, as a share of the bound on the makespan.
    "machine_bound",
    "machine_queue",  # The work that waits for its machine now.
    "next_time",  # These four are of the job's next operation.
    "next_wait",
    "next_queue",
    "next_load",
    "shop_left",  # The same for all the choices.
    "jobs_dominate",
)
TIME, DELAY, _, _, ENDS_LATER, TAKES_LONGER, WORK_LEFT, OPERATIONS_LEFT = range(8)
NEVER = 2**40
LONGEST = 5.0
"""Waits and queues are cut off there, since larger shops have ones that training never saw."""


class Instance(NamedTuple):
    """`machines` and `times` go by job, operation and choice. A machine of -1 is no choice.

    :param shares: how likely an operation is to take each choice. Quick machines get the most.
    :param work: by job, the expected time from each operation to its last
    """

    machines: np.ndarray
    times: np.ndarray
    shares: np.ndarray
    work: np.ndarray
    n_operations: np.ndarray
    mean_time: float

    @classmethod
    def of(cls, machines, times):
        # Two operations with no choice follow each job's last, so that "the next one" always exists.
        machines = np.pad(machines, [(0, 0), (0, 2), (0, 0)], constant_values=-1)
        times = np.pad(times, [(0, 0), (0, 2), (0, 0)]) * (machines >= 0)
        appeal = (machines >= 0) / np.maximum(times, 1.0) ** 3
        shares = appeal / np.maximum(appeal.sum(2, keepdims=True), 1e-30)
        work = np.ascontiguousarray((shares * times).sum(2)[:, ::-1].cumsum(1)[:, ::-1])
        n_operations = (machines[..., 0] >= 0).sum(1)
        return cls(machines, times, shares, work, n_operations, work[:, 0].sum() / n_operations.sum() or 1.0)


class Shop(gym.Env):
    """Draws job shops as Taillard (1993) did.

    :param instance: a file, or a name in job-shop-lib such as "ta01". Every episode is then that shop.
    """

    def __init__(self, n_jobs=10, n_machines=10, instance=None):
        self.size = n_jobs, n_machines
        self.fixed = None
        self.n_choices = self.most_choices()
        if instance is not None:
            self.fixed = Instance.of(*shop_instances.read(instance))
            n_jobs, _, self.n_choices = self.fixed.machines.shape
        self.observation_space = gym.spaces.Box(-np.inf, np.inf, (n_jobs * self.n_choices, len(FEATURES)))
        self.action_space = gym.spaces.Discrete(n_jobs * self.n_choices)

    def most_choices(self):
        return 1

    def draw(self):
        return shop_instances.like_taillard(self.np_random, *self.size)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        shop = self.shop = self.fixed or Instance.of(*self.draw())
        n_jobs, n_machines = len(shop.machines), shop.machines.max() + 1
        self.done = np.zeros(n_jobs, np.int64)
        self.job_free = np.zeros(n_jobs, np.int64)
        self.machine_free = np.zeros(n_machines, np.int64)
        self.loads = np.bincount(
            shop.machines.clip(0).ravel(), (shop.shares * shop.times).ravel(), n_machines
        )
        self.schedule = np.full((*shop.machines.shape[:2], 2), -1)  # Each operation's machine and start.
        return self._go_on(-1), {}

    def step(self, action):
        """Action `job * n_choices + choice`. The env itself plays the moves that have no alternative."""
        if not self.legal[action]:
            raise ValueError(f"{action} is not a legal action.")
        obs = self._go_on(int(action))
        if not self.is_over:
            return obs, 0.0, False, False, {}
        makespan = float(self.machine_free.max())
        return obs, -makespan, True, False, {"makespan": makespan}

    def action_masks(self):
        return self.legal

    def get_state(self):
        """With this and `set_state`, a search need not copy the instance too."""
        return [array.copy() for array in self._progress()], self.legal

    def set_state(self, state):
        for array, saved in zip(self._progress(), state[0], strict=True):
            array[...] = saved
        self.legal = state[1]

    def _progress(self):
        return self.done, self.job_free, self.machine_free, self.loads, self.schedule

    def _go_on(self, action):
        obs = np.zeros(self.observation_space.shape, np.float32)
        self.legal = np.zeros(len(obs), bool)
        self.is_over = go_on(*self.shop, *self._progress(), action, self.legal, obs)
        return obs


class FlexibleShop(Shop):
    """Draws flexible job shops of many kinds, with up to so many jobs and machines."""

    def __init__(self, n_jobs=12, n_machines=8, instance=None):
        super().__init__(n_jobs, n_machines, instance)

    def most_choices(self):
        return min(self.size[1], 4)

    def draw(self):
        return shop_instances.like_brandimarte(self.np_random, *self.size, self.n_choices)


@njit(cache=True)
def go_on(
    machines, times, shares, work, n_operations, mean_time, done, job_free, machine_free, loads, schedule,
    action, legal, obs,
):  # fmt: skip
    """Play the action and any forced ones, and describe the next choice. Return whether the shop is done."""
    shop = Instance(machines, times, shares, work, n_operations, mean_time)
    is_first = action < 0
    while True:
        if action >= 0:
            append(shop, done, job_free, machine_free, loads, schedule, action)
        count = mark_conflicts(shop, done, job_free, machine_free, legal)
        if count == 0:
            return True
        if count > 1 or is_first:
            describe(shop, done, job_free, machine_free, loads, legal, obs)
            return False
        action = legal.argmax()


@njit(cache=True)
def append(shop, done, job_free, machine_free, loads, schedule, action):
    job, choice = divmod(action, shop.machines.shape[2])
    operation = done[job]
    machine = shop.machines[job, operation, choice]
    start = max(job_free[job], machine_free[machine])
    schedule[job, operation, 0] = machine
    schedule[job, operation, 1] = start
    job_free[job] = machine_free[machine] = start + shop.times[job, operation, choice]
    for other, unused in enumerate(shop.machines[job, operation]):
        if unused >= 0:
            loads[unused] -= shop.shares[job, operation, other] * shop.times[job, operation, other]
    done[job] += 1


@njit(cache=True)
def mark_conflicts(shop, done, job_free, machine_free, legal):
    """Mark the choices that start before the earliest end, and count them. In a job shop, on that machine."""
    n_jobs, _, n_choices = shop.machines.shape
    earliest_end, its_machine, its_action = NEVER, -1, -1
    for job in range(n_jobs):
        for choice in range(n_choices):
            machine = shop.machines[job, done[job], choice]
            if machine >= 0:
                end = max(job_free[job], machine_free[machine]) + shop.times[job, done[job], choice]
                if end < earliest_end:
                    earliest_end, its_machine, its_action = end, machine, job * n_choices + choice
    legal[:] = False
    for job in range(n_jobs):
        for choice in range(n_choices):
            action = job * n_choices + choice
            machine = shop.machines[job, done[job], choice]
            if machine >= 0 and (n_choices > 1 or machine == its_machine):
                starts_before = max(job_free[job], machine_free[machine]) < earliest_end
                legal[action] = starts_before or action == its_action  # That one may take no time.
    return legal.sum()


@njit(cache=True)
def describe(shop, done, job_free, machine_free, loads, legal, obs):
    """Write the `FEATURES` of each legal choice."""
    machines, times, shares, work, n_operations, unit = shop
    n_jobs, _, n_choices = machines.shape
    now = NEVER
    for action in np.flatnonzero(legal):
        job, choice = divmod(action, n_choices)
        now = min(now, max(job_free[job], machine_free[machines[job, done[job], choice]]))
    queues = np.zeros(len(loads))
    most_work, most_operations, most_load, bound = 1e-9, 1, 1e-9, now + 1e-9
    for job in range(n_jobs):
        for choice, machine in enumerate(machines[job, done[job]]):
            if machine >= 0:
                queues[machine] += shares[job, done[job], choice] * times[job, done[job], choice]
        most_work = max(most_work, work[job, done[job]])
        most_operations = max(most_operations, n_operations[job] - done[job])
        bound = max(bound, max(job_free[job], now) + work[job, done[job]])
    for machine, load in enumerate(loads):
        most_load = max(most_load, load)
        bound = max(bound, max(machine_free[machine], now) + load)
    shop_left = loads.sum() / (unit * n_operations.sum())

    for action in np.flatnonzero(legal):
        job, choice = divmod(action, n_choices)
        operation = done[job]
        machine, time = machines[job, operation, choice], times[job, operation, choice]
        start = max(job_free[job], machine_free[machine])
        end = soonest_end = start + time
        least_time = time
        next_wait = next_queue = next_load = 0.0
        for other in range(n_choices):
            rival = machines[job, operation, other]
            if rival >= 0:
                its_time = times[job, operation, other]
                least_time = min(least_time, its_time)
                soonest_end = min(soonest_end, max(job_free[job], machine_free[rival]) + its_time)
            following, share = machines[job, operation + 1, other], shares[job, operation + 1, other]
            if following >= 0:
                next_wait += share * (max(machine_free[following], now) - end)
                next_queue += share * queues[following]
                next_load += share * loads[following]
        load_after = loads[machine] - shares[job, operation, choice] * time
        features = (
            time / unit,
            (start - now) / unit,
            min((start - machine_free[machine]) / unit, LONGEST),
            min((start - job_free[job]) / unit, LONGEST),
            (end - soonest_end) / unit,
            (time - least_time) / unit,
            work[job, operation] / most_work,
            (n_operations[job] - operation) / most_operations,
            loads[machine] / most_load,
            (end + work[job, operation + 1] - now) / (bound - now),
            (end + load_after - now) / (bound - now),
            min(queues[machine] / unit, LONGEST),
            (work[job, operation + 1] - work[job, operation + 2]) / unit,
            next_wait / unit,
            min(next_queue / unit, LONGEST),
            next_load / most_load,
            shop_left,
            most_work / (most_work + most_load),
        )
        for column, value in enumerate(features):
            obs[action, column] = value


# The textbook rules. Each starts something as early as it can, and breaks ties by the shorter operation.


def _least(cost, obs, mask):
    legal = np.flatnonzero(mask)
    return legal[np.lexsort((obs[legal, TIME], cost[legal], obs[legal, DELAY]))[0]]


def shortest_time(obs, mask):
    return _least(obs[:, TIME], obs, mask)


def most_work(obs, mask):
    return _least(-obs[:, WORK_LEFT], obs, mask)


def most_operations(obs, mask):
    return _least(-obs[:, OPERATIONS_LEFT], obs, mask)


def most_work_earliest_end(obs, mask):
    """For flexible shops: the same, but each job waits for the machine on which it would end first."""
    ends_first = mask & (obs[:, ENDS_LATER] == obs[mask, ENDS_LATER].min())
    return _least(-obs[:, WORK_LEFT], obs, ends_first)
