"""Small problems of different kinds, as a new user would write them: a plain reward, and a strong rule.

With the two shops of `examples/shop.py` they are the suite on which `SetPolicy`'s defaults are chosen. Each
rule's constants are the best of a grid, on instances that no score is reported on: `benchmarks.suite --fit`.
"""

import gymnasium as gym
import numpy as np


def _spaces(n_items, n_features):
    return gym.spaces.Box(-np.inf, np.inf, (n_items, n_features)), gym.spaces.Discrete(n_items)


def _best(priority, mask):
    return int(np.where(mask, priority, -np.inf).argmax())


class Tardiness(gym.Env):
    """One machine, and jobs of four families. Changing family takes time. A job pays for ending late."""

    FEATURES = ("time", "weight", "slack", "setup", "urgency", "family_weight", "work_left")

    def __init__(self, n_jobs=20):
        self.n_jobs = n_jobs
        self.observation_space, self.action_space = _spaces(n_jobs, len(self.FEATURES))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        rng = self.np_random
        self.times, self.weights = rng.uniform(0.1, 1, (2, self.n_jobs))
        self.due = rng.uniform(0, rng.uniform(0.6, 1.1), self.n_jobs) * self.times.sum()
        self.families = rng.integers(4, size=self.n_jobs)
        self.setups = rng.uniform(0.1, 0.7, (4, 4)) * (1 - np.eye(4))
        self.waiting = np.ones(self.n_jobs, bool)
        self.now, self.family = 0.0, 0
        return self._observe(), {}

    def _observe(self):
        by_family = np.bincount(self.families, self.weights * self.waiting, 4)
        obs = np.empty(self.observation_space.shape, np.float32)
        obs[:, 0] = self.times
        obs[:, 1] = self.weights
        obs[:, 2] = np.maximum(self.due - self.times - self.now, 0)
        obs[:, 3] = self.setups[self.family, self.families]
        obs[:, 4] = np.log(self.weights / self.times)
        obs[:, 5] = by_family[self.families]
        obs[:, 6] = self.times @ self.waiting
        return obs

    def action_masks(self):
        return self.waiting

    def step(self, job):
        self.now += self.setups[self.family, self.families[job]] + self.times[job]
        self.family = self.families[job]
        self.waiting[job] = False
        cost = self.weights[job] * max(self.now - self.due[job], 0)
        return self._observe(), -cost, not self.waiting.any(), False, {}


def apparent_tardiness_cost(obs, mask, slack=0.5, setup=2.5):
    """ATCS (Lee, Bhaskaran and Pinedo, 1997), as a logarithm."""
    return _best(obs[:, 4] - slack * obs[:, 2] - setup * obs[:, 3], mask)


class Routing(gym.Env):
    """Vehicles of limited capacity serve customers from a depot. An action joins two routes end to end.

    Each customer starts on a route of its own, and the choices are the joins that save the most distance.
    """

    FEATURES = ("regret", "distance", "imbalance", "load", "customers", "best_other", "worst_other", "saving")
    CAPACITY = 40

    def __init__(self, n_customers=30, n_choices=10):
        self.n_customers = n_customers
        self.observation_space, self.action_space = _spaces(n_choices, len(self.FEATURES))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        places = self.np_random.random((self.n_customers + 1, 2))
        distances = np.linalg.norm(places[:, None] - places, axis=2)
        self.from_depot = distances[0, 1:]
        first, second = np.triu_indices(self.n_customers, 1)
        between = distances[first + 1, second + 1]
        savings = self.from_depot[first] + self.from_depot[second] - between
        order = np.argsort(-savings)
        self.first, self.second = first[order], second[order]
        self.savings = savings[order]
        self.route = np.arange(self.n_customers)
        self.load = self.np_random.integers(1, 10, self.n_customers)  # By customer, that of its route.
        self.size = np.ones(self.n_customers, int)
        self.links = np.zeros(self.n_customers, int)
        self.length = 2 * self.from_depot.sum()
        return self._observe(), {}

    def _observe(self):
        first, second = self.first, self.second
        is_end = self.links < 2
        fits = self.load[first] + self.load[second] <= self.CAPACITY
        is_open = fits & is_end[first] & is_end[second] & (self.route[first] != self.route[second])
        self.first, self.second = first[is_open], second[is_open]
        self.savings = self.savings[is_open]

        obs = np.zeros(self.observation_space.shape, np.float32)
        self.legal = np.arange(len(obs)) < len(self.first)
        joins = list(
            zip(*(column[:40].tolist() for column in (self.first, self.second, self.savings)), strict=True)
        )
        by_end = [[] for _ in self.route]  # By customer, the savings of its joins.
        for first, second, saving in joins:
            by_end[first].append(saving)
            by_end[second].append(saving)
        load, size, from_depot = self.load.tolist(), self.size.tolist(), self.from_depot.tolist()
        rows = []
        for first, second, saving in joins[: len(obs)]:
            # What each end would lose or gain by its best other join.
            others = [
                next((other for other in by_end[end] if other != saving), joins[-1][2]) - saving
                for end in (first, second)
            ]
            between = from_depot[first] + from_depot[second] - saving
            imbalance = abs(from_depot[first] - from_depot[second])
            joined = (load[first] + load[second]) / self.CAPACITY, size[first] + size[second]
            rows.append((saving - joins[0][2], between, imbalance, *joined, max(others), min(others), saving))
        if rows:
            obs[: len(rows)] = rows
        return obs

    def action_masks(self):
        return self.legal

    def step(self, choice):
        first, second = self.first[choice], self.second[choice]
        joined = (self.route == self.route[first]) | (self.route == self.route[second])
        self.load[joined] = self.load[first] + self.load[second]
        self.size[joined] = self.size[first] + self.size[second]
        self.route[joined] = first
        self.links[[first, second]] += 1
        self.length -= self.savings[choice]
        obs = self._observe()
        is_over = not self.legal.any()
        return obs, -self.length if is_over else 0.0, is_over, False, {}


def savings(obs, mask, shape=0.1, imbalance=0.05):
    """Clarke and Wright (1964), with the two terms of Yellow (1970) and Paessens (1988)."""
    return _best(obs[:, 0] - shape * obs[:, 1] + imbalance * obs[:, 2], mask)


class Packing(gym.Env):
    """Items come one at a time, and each goes into one of the open bins. Each new bin costs 1.

    Putting an item into a bin that it does not fit ships that bin, and opens a new one in its place.
    """

    FEATURES = ("fits", "room_after", "wasted", "item", "items_left")
    CAPACITY = 100

    def __init__(self, n_items=50, n_open=5):
        self.n_items = n_items
        self.observation_space, self.action_space = _spaces(n_open, len(self.FEATURES))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.room = np.zeros(self.action_space.n, int)
        self.items_left = self.n_items
        return self._next_item(), {}

    def _next_item(self):
        self.item = self.np_random.integers(15, 61)
        fits = self.room >= self.item
        obs = np.empty(self.observation_space.shape, np.float32)
        obs[:, 0] = fits
        obs[:, 1] = np.where(fits, self.room, self.CAPACITY) - self.item
        obs[:, 2] = self.room * ~fits
        obs[:, 3] = self.item
        obs[:, 4] = self.items_left
        return obs

    def action_masks(self):
        """Of the bins that it does not fit, only the fullest may be shipped."""
        legal = self.room >= self.item
        legal[self.room.argmin()] = True
        return legal

    def step(self, place):
        is_new = self.room[place] < self.item
        if is_new:
            self.room[place] = self.CAPACITY
        self.room[place] -= self.item
        self.items_left -= 1
        return self._next_item(), -float(is_new), self.items_left == 0, False, {}


def best_fit(obs, mask, tight=7, useless=20, spare=10):
    """Best fit, but a bin is not left with room that is neither tight nor of use, if there is another way.

    A new bin is such a way when the bin that it replaces has no more than `spare` left.
    """
    fits, room, wasted = obs[:, 0] > 0, obs[:, 1], obs[:, 2]
    is_awkward = fits & (room > tight) & (room < useless) & (obs[:, 4] > 5)
    return _best(np.where(fits, -room - 200 * is_awkward, np.where(wasted <= spare, -150, -400)), mask)


class Queues(gym.Env):
    """One server for several queues, with no end. Waiting costs, and changing queue takes time."""

    FEATURES = ("waiting", "cost", "service_time", "arrival_rate", "setup", "index")
    STEPS = 200

    def __init__(self, n_queues=5):
        self.observation_space, self.action_space = _spaces(n_queues, len(self.FEATURES))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        rng, count = self.np_random, self.action_space.n
        self.costs = rng.uniform(0.2, 1, count)
        self.service_times = rng.integers(1, 4, count)
        self.setups = rng.integers(1, 4, count)
        shares = rng.uniform(0.3, 1, count)
        self.rates = 0.7 * shares / shares.sum() / self.service_times
        self.waiting = rng.poisson(1.5, count)
        self.place, self.now = 0, 0
        return self._observe(), {}

    def _observe(self):
        obs = np.empty(self.observation_space.shape, np.float32)
        obs[:, 0] = self.waiting
        obs[:, 1] = self.costs
        obs[:, 2] = self.service_times
        obs[:, 3] = self.rates
        obs[:, 4] = self.setups
        obs[self.place, 4] = 0
        obs[:, 5] = self.costs / self.service_times
        return obs

    def action_masks(self):
        """The server may wait where it is."""
        legal = self.waiting > 0
        legal[self.place] = True
        return legal

    def step(self, queue):
        duration = 1
        is_served = self.waiting[queue] > 0
        if is_served:
            duration = self.service_times[queue] + self.setups[queue] * (queue != self.place)
        duration = min(duration, self.STEPS - self.now)
        cost = 0.0
        for arrivals in self.np_random.random((duration, len(self.rates))) < self.rates:
            cost += self.costs @ self.waiting
            self.waiting += arrivals
        self.waiting[queue] -= is_served
        self.place = queue
        self.now += duration
        return self._observe(), -cost / self.STEPS, False, self.now == self.STEPS, {}


def reward_rate(obs, mask, setup_weight=2.0, stay=2.5):
    """The c-mu rule with setups, after Duenyas and Van Oyen (1996): the cost cleared in unit time."""
    waiting, index, setup = obs[:, 0], obs[:, 5], obs[:, 4]
    work = waiting * obs[:, 2]
    rate = index * work / np.maximum(work + setup_weight * setup, 1)
    return _best(np.where(setup == 0, stay * rate, rate), mask)
