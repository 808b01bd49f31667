"""One env that publishes its mask in any places and forms, alone, as a batch and as a PettingZoo env."""

from functools import partial

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from pettingzoo.utils import parallel_to_aec

from tests.backends.envs import Pair
from tests.toys import Counters


def as_tensor(flags):
    import torch

    return torch.tensor(flags.tolist(), dtype=torch.bfloat16, requires_grad=True)


FORMS = {
    "flags": np.copy,
    "floats": lambda flags: flags.astype(np.float16),
    "board": lambda flags: np.asfortranarray(flags.reshape(2, 3)),
    "objects": lambda flags: flags.reshape(1, 2, 3).astype(object),
    "tensor": lambda flags: as_tensor(flags.reshape(3, 2)),
    "indices": lambda flags: np.flatnonzero(flags).tolist(),
    "float_indices": lambda flags: np.flatnonzero(flags).astype(float).tolist(),
    "set": lambda flags: set(np.flatnonzero(flags).tolist()),
    "counts": lambda flags: flags * np.array([255, 3, 3, 1, 1, 1], np.uint8),
    "logits": lambda flags: np.where(flags, 0, -np.inf),
    "catalogue": lambda flags: list(range(len(flags))),
}


class Cards(gym.Env):
    """At each step another of six cards may not be played, and playing it raises.

    :param sources: each is "place/name/form". The place is info, obs, attribute or method.
    :param wrong: the source that goes astray, by its name
    :param wrong_at: the episode, and the step in it, at which that source forbids another card. With no
        episode it does so in each.
    """

    action_space = spaces.Discrete(6)

    def __init__(self, sources=("info/action_mask/flags",), wrong="", wrong_at=(None, 1), length=4):
        self.sources = [source.split("/") for source in sources]
        self.wrong, self.wrong_at, self.length = wrong, tuple(wrong_at), length
        self.episode, self.steps, self.calls = -1, 0, 0
        parts = {"step": spaces.Box(0, 1000, (1,))}
        for place, name, form in self.sources:
            if place == "obs":
                parts[name] = spaces.Box(0, 1, FORMS[form](self.legal()).shape)
            if place == "method":
                setattr(self, name, partial(self.answer, name, form))
        self.observation_space = spaces.Dict(parts)

    def legal(self, shift=0):
        return np.arange(6) != (self.steps + shift) % 6

    def written(self, name, form):
        episode, step = self.wrong_at
        if name == self.wrong and self.steps == step and episode in (None, self.episode):
            return FORMS[form](self.legal(shift=1))
        return FORMS[form](self.legal())

    def answer(self, name, form):
        self.calls += 1
        return self.written(name, form)

    def observe(self):
        obs, info = {"step": np.array([self.steps], np.float32)}, {}
        for place, name, form in self.sources:
            if place == "obs":
                obs[name] = self.written(name, form).astype(np.float32)
            if place == "info":
                info[name] = self.written(name, form)
            if place == "attribute":
                setattr(self, name, self.written(name, form))
        return obs, info

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.episode, self.steps = self.episode + 1, 0
        return self.observe()

    def step(self, card):
        assert self.legal()[card], f"card {card} may not be played"
        self.steps += 1
        obs, info = self.observe()
        return obs, 1.0, False, self.steps == self.length, info


def batch(num_envs, **kwargs):
    return gym.vector.SyncVectorEnv([partial(Cards, **kwargs)] * num_envs, autoreset_mode="SameStep")


class Table(Pair):
    """Two agents, each with cards of its own."""

    def __init__(self, **kwargs):
        super().__init__()
        self.envs = {agent: Cards(**kwargs) for agent in self.possible_agents}


def in_turns(**kwargs):
    return parallel_to_aec(Table(**kwargs))


class TensorCounters(Counters):
    def _masks(self):
        return as_tensor(super()._masks()[:, None]).detach()


def taxis(num_envs):
    return gym.make_vec("Taxi-v4", num_envs, "sync", vector_kwargs={"autoreset_mode": "SameStep"})


KINDS = {"single": "Cards", "batch": "batch", "parallel": "Table", "turns": "in_turns"}


def flags_for(kind, **kwargs):
    """The command line that trains on such an env."""
    vec_env = "native" if kind == "batch" else "dummy"
    words = ["--algo", "ppo_mask", "--env", f"{__name__}:{KINDS[kind]}", "--vec-env", vec_env]
    return [*words, "--env-kwargs", *(f"{key}:{value!r}" for key, value in kwargs.items())]
