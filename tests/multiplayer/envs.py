"""Games whose best play is known."""

import numpy as np
from gymnasium import spaces
from pettingzoo import AECEnv, ParallelEnv


class TurnBased(AECEnv):
    """A subclass has `begin`, `view`, and `move`, which returns the rewards and sets `is_over`."""

    n_actions = 2
    size = 2

    def __init__(self, n_players=2):
        self.metadata = {}
        self.possible_agents = [f"player_{number}" for number in range(n_players)]

    def observation_space(self, agent):
        view = spaces.Box(0, 1, (self.size,))
        return spaces.Dict({"observation": view, "action_mask": spaces.MultiBinary(self.n_actions)})

    def action_space(self, agent):
        return spaces.Discrete(self.n_actions)

    def legal(self):
        return np.ones(self.n_actions)

    def observe(self, agent):
        one_hot = np.eye(self.size, dtype=np.float32)[self.view(self.possible_agents.index(agent))]
        return {"observation": one_hot, "action_mask": self.legal().astype(np.int8)}

    def reset(self, seed=None, options=None):
        if seed is not None or not hasattr(self, "rng"):
            self.rng = np.random.default_rng(seed)
        self.agents = list(self.possible_agents)
        self.rewards, self._cumulative_rewards = dict.fromkeys(self.agents, 0), dict.fromkeys(self.agents, 0)
        self.terminations, self.truncations = (
            dict.fromkeys(self.agents, False),
            dict.fromkeys(self.agents, False),
        )
        self.infos = {agent: {} for agent in self.agents}
        self.turn, self.is_over = 0, False
        self.begin()
        self.agent_selection = self.agents[0]

    def begin(self):
        pass

    def step(self, action):
        mover = self.agent_selection
        if self.terminations[mover]:
            return self._was_dead_step(action)
        assert self.legal()[action]
        self._cumulative_rewards[mover] = 0
        self.rewards = dict(zip(self.agents, self.move(int(action)), strict=True))
        self.terminations = dict.fromkeys(self.agents, self.is_over)
        self.agent_selection = self.agents[self.turn]
        self._accumulate_rewards()


class Nim(TurnBased):
    """Take one to three stones, and win with the last. A multiple of four is lost."""

    n_actions = 3
    size = 11

    def begin(self):
        self.stones = 10

    def view(self, player):
        return self.stones

    def legal(self):
        return np.arange(1, 4) <= self.stones

    def move(self, action):
        self.stones -= action + 1
        self.is_over = self.stones == 0
        rewards = [self.is_over * (1 if player == self.turn else -1) for player in range(2)]
        self.turn = 1 - self.turn
        return rewards


def perfect_nim(obs, mask):
    return max(obs["observation"].argmax() % 4 - 1, 0)


def one_stone(obs, mask):
    return 0


class Relay(TurnBased):
    """Three players, of whom the first moves twice. Whatever they do, the last move pays them 1, 2 and 3."""

    ORDER = (0, 0, 1, 2, 1)
    size = 6

    def __init__(self):
        super().__init__(3)

    def begin(self):
        self.moves = 0

    def view(self, player):
        return self.moves

    def move(self, action):
        self.moves += 1
        self.is_over = self.moves == len(self.ORDER)
        self.turn = self.ORDER[self.moves % len(self.ORDER)]
        return [1, 2, 3] if self.is_over else [0, 0, 0]


class Pennies(TurnBased):
    """The second player wins by matching a coin that it cannot see."""

    def view(self, player):
        return player

    def move(self, action):
        if self.turn == 0:
            self.coin, self.turn = action, 1
            return [0, 0]
        self.is_over = True
        return [-1, 1] if action == self.coin else [1, -1]


class Signals(TurnBased):
    """Both win if the second player names the card that only the first has seen."""

    size = 4

    def begin(self):
        self.card, self.signal = int(self.rng.integers(2)), 0

    def view(self, player):
        return 2 + self.signal if player else self.card

    def move(self, action):
        if self.turn == 0:
            self.signal, self.turn = action, 1
            return [0, 0]
        self.is_over = True
        return [action == self.card] * 2


class Market(ParallelEnv):
    """Each side gains at the other's cost by naming the number that it is shown. Nothing of theirs is alike.

    :param kind: of the seller's action
    """

    def __init__(self, kind="discrete", names=("buyer_0", "buyer_1", "seller_0")):
        self.metadata, self.possible_agents, self.kind = {}, list(names), kind
        *buyers, seller = names
        prices = {
            "discrete": spaces.Discrete(4),
            "box": spaces.Box(-2, 2, (1,)),
            "pair": spaces.MultiDiscrete([4, 2]),
        }
        self.actions = dict.fromkeys(buyers, spaces.Discrete(3)) | {seller: prices[kind]}

    def observation_space(self, agent):
        if agent == self.possible_agents[-1]:
            return spaces.Dict({"values": spaces.Box(100, 104, (1,)), "day": spaces.Discrete(5, start=1)})
        return spaces.Box(0, 1, (3,))

    def action_space(self, agent):
        return self.actions[agent]

    def reset(self, seed=None, options=None):
        if seed is not None or not hasattr(self, "rng"):
            self.rng = np.random.default_rng(seed)
        self.agents, self.day = list(self.possible_agents), 1
        return self._deal(), {}

    def _deal(self):
        *buyers, seller = self.possible_agents
        self.numbers = {buyer: self.rng.integers(3) for buyer in buyers} | {seller: self.rng.integers(4)}
        observations = {buyer: np.eye(3, dtype=np.float32)[self.numbers[buyer]] for buyer in buyers}
        return observations | {seller: {"values": np.float32([100 + self.numbers[seller]]), "day": self.day}}

    def step(self, actions):
        assert all(self.action_space(agent).contains(actions[agent]) for agent in self.agents), actions
        *buyers, seller = self.agents
        named = np.ravel(actions[seller])[0] + (1.5 if self.kind == "box" else 0)
        sold = float(abs(named - self.numbers[seller]) < 0.5)
        bought = np.mean([actions[buyer] == self.numbers[buyer] for buyer in buyers])
        rewards = dict.fromkeys(buyers, bought - sold) | {seller: sold - bought}
        self.day += 1
        ends = dict.fromkeys(self.agents, self.day == 5)
        if self.day == 5:
            self.agents = []
        return self._deal(), rewards, ends, dict.fromkeys(ends, False), {}


def honest_seller(obs, mask):
    return int(obs["values"][0]) - 100


def honest_buyer(obs, mask):
    return obs.argmax()


class Twins(ParallelEnv):
    """Matching pennies, for one round."""

    def __init__(self):
        self.metadata, self.possible_agents = {}, ["trader_0", "trader_1"]

    def observation_space(self, agent):
        return spaces.Discrete(1)

    def action_space(self, agent):
        return spaces.Discrete(2)

    def reset(self, seed=None, options=None):
        self.agents = list(self.possible_agents)
        return dict.fromkeys(self.agents, 0), {}

    def step(self, actions):
        is_a_match = actions["trader_0"] == actions["trader_1"]
        ended, self.agents = dict.fromkeys(self.agents, True), []
        rewards = {"trader_0": float(is_a_match), "trader_1": float(not is_a_match)}
        return dict.fromkeys(ended, 0), rewards, ended, dict.fromkeys(ended, False), {}


class Dice(TurnBased):
    """Three players move once each, to no effect, and then one of them wins by lot."""

    def __init__(self):
        super().__init__(n_players=3)

    def view(self, player):
        return 0

    def move(self, action):
        self.turn = (self.turn + 1) % 3
        self.is_over = self.turn == 0
        return np.eye(3)[self.rng.integers(3)] * self.is_over


class LateWinner(ParallelEnv):
    """Both agents pay the same small costs, and only the last step tells them apart."""

    def __init__(self):
        self.metadata, self.possible_agents = {}, ["cat_0", "mouse_0"]

    def observation_space(self, agent):
        return spaces.Discrete(2)

    def action_space(self, agent):
        return spaces.Discrete(2)

    def for_each(self, value):
        return dict.fromkeys(self.possible_agents, value)

    def reset(self, seed=None, options=None):
        self.agents, self.time = list(self.possible_agents), 0
        return self.for_each(0), self.for_each({})

    def step(self, actions):
        self.time += 1
        rewards = self.for_each(-0.01 * (self.time % 2))
        if self.time == 120:
            prize = 10 if actions["cat_0"] == actions["mouse_0"] else -10
            self.agents, rewards = [], {"cat_0": prize, "mouse_0": -prize}
        return (
            self.for_each(0),
            rewards,
            self.for_each(not self.agents),
            self.for_each(False),
            self.for_each({}),
        )
