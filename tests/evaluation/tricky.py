"""Envs, games and rules on which a careless evaluation gives a false verdict."""

import itertools
import os
import random
import time
from pathlib import Path

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from pettingzoo import AECEnv


class Card(gym.Env):
    """Guess a hidden card out of five. No player can do better than 0.2."""

    observation_space, action_space = spaces.Box(0, 1, (1,)), spaces.Discrete(5)

    def action_masks(self):
        return np.ones(5, bool)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        draw = self.np_random.random()
        self.card = int(5 * draw)
        return np.zeros(1, np.float32), {}

    def step(self, action):
        return np.zeros(1, np.float32), float(action == self.card), True, False, {}


class Market(gym.Env):
    """Buy one of three goods, and earn its price. `source` says where the prices come from."""

    observation_space, action_space = spaces.Box(0, 1, (3,)), spaces.Discrete(3)
    days_opened = itertools.count()

    def __init__(self, source="seed", scale=1.0, log=None):
        self.source, self.scale, self.log = source, scale, log
        self.table = np.random.default_rng().random(3) if source == "constructor" else None
        self.generator = random.Random()

    def action_masks(self):
        return np.array([True, True, False])

    def _draw_prices(self):
        if self.source == "constructor":
            return self.table * self.np_random.random(3)
        if self.source == "own generator":
            return [self.generator.random() for _ in range(3)]
        if self.source == "data":
            return np.random.default_rng(next(Market.days_opened)).random(3)
        if self.source == "entropy":
            return np.frombuffer(os.urandom(3), np.uint8) / 255
        if self.source == "three days":
            return np.random.default_rng(self.np_random.integers(3)).random(3)
        return self.np_random.random(3)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.prices = np.array(self._draw_prices(), np.float32)
        if self.log:
            with Path(self.log).open("a") as file:
                file.write(f"{self.prices[0]}\n")
        return self.prices, {}

    def step(self, action):
        profit = self.scale * float(self.prices[action])
        info = {"profit": profit, "first_price": self.prices[0]}
        if action == 1 and self.prices[1] < 0.5:
            del info["profit"]  # A cheap second good never arrives.
        return self.prices, profit, True, False, info


def first(obs, mask):
    return 0


def first_again(obs, mask):
    return 0


def second(obs, mask):
    return 1


def dearer(obs, mask):
    return int(obs[:2].argmax())


def slow_first(obs, mask):
    time.sleep(0.1)
    return 0


class FlatRate(Market):
    """The second good pays 1 and the first nothing, whatever the prices."""

    def step(self, action):
        return self.prices, float(action), True, False, {}


class Tiring(Market):
    """From its fortieth episode on it pays half, and no observation shows that."""

    episodes_of_all = 0

    def __init__(self, counts="its own"):
        super().__init__()
        self.counts, self.episodes = counts, 0

    def step(self, action):
        if self.counts == "its own":
            self.episodes += 1
        else:
            Tiring.episodes_of_all += 1
        obs, reward, *rest = super().step(action)
        return obs, reward / (2 if self.episodes + Tiring.episodes_of_all >= 40 else 1), *rest


class Lottery(Market):
    """Its only draw from the global generator comes with an episode's last step."""

    def step(self, action):
        return self.prices, np.random.random(), True, False, {}


_games_seen = []


def growing_bolder(obs, mask):
    _games_seen.append(obs)
    return int(len(_games_seen) > 40)


class Tour(gym.Env):
    """Visit five stops, and pay each one's cost times its place in the tour."""

    observation_space, action_space = spaces.Box(0, 1, (5,)), spaces.Discrete(5)

    def action_masks(self):
        return self.waiting

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.costs, self.waiting = self.np_random.random(5).astype(np.float32), np.ones(5, bool)
        return self.costs, {}

    def step(self, action):
        self.waiting[action] = False
        reward = -float(self.costs[action]) * np.count_nonzero(~self.waiting)
        return self.costs, reward, not self.waiting.any(), False, {}


def dearest_stop(obs, mask):
    return np.where(mask, obs, -1).argmax()


class Planner:
    def __call__(self, obs, mask):
        if mask.all():
            self.plan = list(obs.argsort())
        return self.plan.pop()


planner_in_an_object = Planner()
_plan = []


def planner_in_a_module(obs, mask):
    if mask.all():
        _plan[:] = obs.argsort()
    return _plan.pop()


class NewInfo(gym.Wrapper):
    def step(self, action):
        return *self.env.step(action)[:4], {}


class Shortcut(gym.Wrapper):
    def step(self, action):
        return self.unwrapped.step(action)


_deck = []


class SharedDeck(gym.Env):
    """All its instances deal from one list, and draw from `random`. An illegal action raises."""

    observation_space, action_space = spaces.Box(0, 1, (6,)), spaces.Discrete(6)

    def action_masks(self):
        return np.isin(range(6), _deck)

    def reset(self, *, seed=None, options=None):
        _deck[:] = random.sample(range(6), 4)
        return self.action_masks().astype(np.float32), {}

    def step(self, action):
        _deck.remove(action)
        return self.action_masks().astype(np.float32), random.random(), len(_deck) == 1, False, {}


class Show(AECEnv):
    """Each player shows 0 or 1, once. `pay` says who earns what from that, and from a coin."""

    def __init__(self, pay="coin"):
        self.metadata, self.pay = {}, pay
        self.possible_agents = list("abcd" if pay == "teams" else "ab")

    def observation_space(self, agent):
        return spaces.Dict({"noise": spaces.Box(0, 1, (1,)), "action_mask": spaces.MultiBinary(2)})

    def action_space(self, agent):
        return spaces.Discrete(2)

    def observe(self, agent):
        return {"noise": self.noise, "action_mask": np.ones(2, np.int8)}

    def reset(self, seed=None, options=None):
        generator = np.random.default_rng(seed)
        self.coin, self.noise = generator.integers(2), generator.random(1).astype(np.float32)
        self.agents, self.shown, self.agent_selection = list(self.possible_agents), [], "a"
        self.rewards, self._cumulative_rewards = dict.fromkeys(self.agents, 0), dict.fromkeys(self.agents, 0)
        self.terminations = dict.fromkeys(self.agents, False)
        self.truncations = dict.fromkeys(self.agents, False)
        self.infos = {agent: {} for agent in self.agents}

    def _payments(self):
        if self.pay == "together":
            return [sum(self.shown)] * 2
        sign = 1 if self.coin == 0 else -1
        return [sign, -sign] * (len(self.agents) // 2)

    def step(self, action):
        if self.terminations[self.agent_selection]:
            return self._was_dead_step(action)
        self.shown.append(int(action))
        if len(self.shown) == len(self.agents):
            self.rewards = dict(zip(self.agents, self._payments(), strict=True))
            self.terminations = dict.fromkeys(self.agents, True)
            self._accumulate_rewards()
        self.agent_selection = self.agents[len(self.shown) % len(self.agents)]


class Busy(gym.Env):
    """Its episodes are large. Each step adds a byte to the file `log`."""

    observation_space, action_space = spaces.Box(0, 1, (1000, 100)), spaces.Discrete(2)

    def __init__(self, log):
        self.log = Path(log)

    def reset(self, *, seed=None, options=None):
        self.steps, self.seconds = 0, (options or {}).get("seconds", 0)
        return np.zeros((1000, 100), np.float32), {}

    def step(self, action):
        self.steps += 1
        with self.log.open("ab") as file:
            file.write(b".")
        return np.zeros((1000, 100), np.float32), 0.0, self.steps == 5, False, {}


def thinker(obs, mask, env):
    if env.steps == 0:
        time.sleep(env.seconds)
    return 0
