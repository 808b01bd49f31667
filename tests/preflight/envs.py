"""Envs and rules that suit an evaluation, or do not, each in one way.

Each probe imports this module, so it loads no torch.
"""

from typing import ClassVar

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from tests.evaluation.envs import Queue


class Ends(gym.Env):
    """Its episodes take `length` steps, and each `every`th has `info` as its last."""

    observation_space, action_space = spaces.Box(0, 1, (1,)), spaces.Discrete(2)

    def __init__(self, info=None, length=3, every=1, truncates=False, has_mask=True, own_generator=False):
        self.info, self.length, self.every, self.truncates = info or {}, length, every, truncates
        self.has_mask, self.own_generator, self.episodes = has_mask, own_generator, 0

    def action_masks(self):
        return np.array([self.has_mask, False])

    def reset(self, *, seed=None, options=None):
        self.steps = 0
        return np.random.default_rng(None if self.own_generator else 0).random(1, np.float32), {}

    def step(self, action):
        self.steps += 1
        is_over = self.steps == self.length
        if is_over and self.every > 1:  # A count outlasts a reset, which preflight would remark on.
            self.episodes += 1
        info = self.info if is_over and self.episodes % self.every == 0 else {}
        return np.zeros(1, np.float32), 0.0, is_over and not self.truncates, is_over and self.truncates, info


class Lottery(gym.vector.VectorEnv):
    """Episodes of one step. Each has a ticket, from the batch's one generator or from its options."""

    metadata: ClassVar = {"autoreset_mode": gym.vector.AutoresetMode.SAME_STEP}
    single_observation_space, single_action_space = spaces.Box(0, 1, (1,)), spaces.Discrete(2)

    def __init__(self, num_envs):
        self.num_envs = num_envs

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.tickets = self.np_random.random((self.num_envs, 1), np.float32)
        self.tickets[:] = (options or {}).get("ticket", self.tickets)
        return self.tickets, {}

    def step(self, actions):
        ended, info = np.ones(self.num_envs, bool), {"ticket": self.tickets[:, 0]}
        final = {"final_obs": self.tickets, "final_info": info}
        return self.reset()[0], np.zeros(self.num_envs), ended, ~ended, final


def first(obs, mask):
    return 0


def no_mask(obs):
    return 0


def raises(obs, mask):
    return obs["jobs"]


def looks(obs, mask, env):
    assert isinstance(env, Queue)
    return mask.argmax()


TIMES = np.ones((2, 3))


class Loaded(Ends):
    """It has its spaces only once it has an instance, which is an array."""

    observation_space = action_space = None

    def __init__(self, times=None, scale=abs):
        super().__init__()
        if times is not None:
            self.size = scale(times.shape[0])
            self.observation_space, self.action_space = Ends.observation_space, Ends.action_space


class Slippery(Ends):
    """It always starts alike, and the seed shows only in its rewards."""

    def reset(self, *, seed=None, options=None):
        gym.Env.reset(self, seed=seed)
        return super().reset()

    def step(self, action):
        obs, _, *rest = super().step(action)
        return obs, self.np_random.random(), *rest


class Drawn(gym.Wrapper):
    """Gives an env of one instance many."""

    def reset(self, *, seed=None, options=None):
        obs, info = self.env.reset(seed=seed)
        return obs * np.random.default_rng(seed).random(1, np.float32), info


class Reloaded(Ends):
    """It keeps the instance that it was last given."""

    instance = 0.0

    def reset(self, *, seed=None, options=None):
        self.instance = (options or {}).get("instance", self.instance)
        super().reset()
        return np.float32([self.instance]), {}


class Reloading(gym.Wrapper):
    def reset(self, *, seed=None, options=None):
        self.unwrapped.instance = np.random.default_rng(seed).random()
        return self.env.reset(seed=seed)


_SHARED = np.random.default_rng(0)


class Draws(Ends):
    """Draws from NumPy's global generator, or from its module's, at its reset or at one late step."""

    def __init__(self, at, source="global"):
        super().__init__(length=20)
        self.at = at
        self.rng = np.random if source == "global" else _SHARED

    def reset(self, *, seed=None, options=None):
        if self.at == 0:
            self.rng.random()
        return super().reset()

    def step(self, action):
        if self.steps + 1 == self.at:
            self.rng.random()
        return super().step(action)
