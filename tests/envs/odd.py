"""Envs with spaces that SB3 cannot take as they are. Each raises at a foreign or illegal action."""

from functools import partial

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple
from pettingzoo.utils import parallel_to_aec

from tests.backends.envs import Pair
from vecmask.nested import at, leaves, map_leaves

OBSERVATIONS = {
    "flat": lambda: Box(0, 1, (2,)),
    "start": lambda: Discrete(4, start=-2),
    "grid": lambda: MultiDiscrete([[2, 3], [4, 5]], start=[[1, 0], [-1, 0]]),
    "scalar": lambda: Dict({"x": Box(0, 1, ()), "day": Discrete(7, start=1)}),
    "tuple": lambda: Tuple([Discrete(3), Box(0, 1, (2,))]),
    "nested": lambda: Dict(
        {
            "a": Dict({"b": Box(0, 1, (2,)), "items": Tuple([Discrete(2), Discrete(3, start=5)])}),
            "a_b": MultiBinary(2),
        }
    ),
    "numbered": lambda: Dict({0: Box(0, 1, (2,)), 1: Discrete(3, start=1)}),
    "number": lambda: Box(0, 1, ()),
    "goals": lambda: Dict(
        dict.fromkeys(("observation", "achieved_goal", "desired_goal"), Discrete(3, start=1))
    ),
    "graph": lambda: spaces.Graph(Box(0, 1, (3,)), None),
    "sequence": lambda: spaces.Sequence(Discrete(3)),
    "text": lambda: spaces.Text(3),
}
ACTIONS = {
    "flat": lambda: Discrete(3),
    "start": lambda: Discrete(3, start=-1),
    "starts": lambda: MultiDiscrete([3, 4], start=[1, -2]),
    "matrix": lambda: MultiDiscrete([[2, 2], [3, 3]]),
    "bits": lambda: MultiBinary((2, 2)),
    "tuple": lambda: Tuple([Discrete(2), Discrete(4, start=1)]),
    "dict": lambda: Dict({"job": Discrete(3), "how": Tuple([MultiBinary(2), MultiDiscrete([2, 3])])}),
}


def dimensions(leaf):
    """The size and start of each."""
    sizes = np.full(leaf.shape, 2) if isinstance(leaf, MultiBinary) else getattr(leaf, "nvec", None)
    sizes = np.ravel(leaf.n if sizes is None else sizes)
    return list(zip(sizes, np.ravel(getattr(leaf, "start", 0 * sizes)), strict=True))


class Odd(gym.Env):
    """In each dimension one value is illegal. The mask is flat, or nested as the actions are."""

    def __init__(self, obs="flat", act="flat", nests=False):
        self.observation_space, self.action_space, self.nests = OBSERVATIONS[obs](), ACTIONS[act](), nests

    def rows(self, leaf):
        return tuple(
            np.arange(size) != (self.turn + dim) % size for dim, (size, _) in enumerate(dimensions(leaf))
        )

    def action_masks(self):
        if self.nests:
            return map_leaves(lambda leaf: np.concatenate(self.rows(leaf)), self.action_space)
        return np.concatenate([row for _, leaf in leaves(self.action_space) for row in self.rows(leaf)])

    def observe(self):
        self.turn = int(self.np_random.integers(12))
        self.observation_space.seed(int(self.np_random.integers(1 << 30)))
        return self.observation_space.sample()

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        return self.observe(), {}

    def step(self, action):
        assert self.action_space.contains(action), action
        for path, leaf in leaves(self.action_space):
            for value, row, (_, start) in zip(
                np.ravel(at(action, path)), self.rows(leaf), dimensions(leaf), strict=True
            ):
                assert row[value - start], f"{action} is illegal"
        self.steps += 1
        return self.observe(), 1.0, False, self.steps == 4, {}


def vectorised(num_envs, **kwargs):
    return gym.vector.SyncVectorEnv([partial(Odd, **kwargs)] * num_envs, autoreset_mode="NextStep")


class OddPair(Pair):
    def __init__(self, **kwargs):
        super().__init__()
        self.envs = {agent: Odd(**kwargs) for agent in self.possible_agents}

    def action_masks(self, agent):
        return self.envs[agent].action_masks()

    def step(self, actions):
        """Both earn the step's number, so that preflight soon sees them to be on one side."""
        observations, rewards, *rest = super().step(actions)
        return observations, {agent: float(self.envs[agent].steps) for agent in rewards}, *rest


def in_turns(**kwargs):
    return parallel_to_aec(OddPair(**kwargs))


class PadGraph(gym.ObservationWrapper):
    def __init__(self, env):
        super().__init__(env)
        self.observation_space = Dict({"nodes": Box(0, 1, (16, 3)), "is_there": MultiBinary(16)})

    def observation(self, graph):
        nodes, count = np.zeros((16, 3), np.float32), len(graph.nodes)
        nodes[:count] = graph.nodes
        return {"nodes": nodes, "is_there": np.arange(16) < count}
