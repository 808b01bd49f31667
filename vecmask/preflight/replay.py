"""Replay an env's first steps, to see whether it obeys its seed and can share a process."""

import copy
import random
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

import gymnasium as gym
import numpy as np

from vecmask.envs.wrappers import changes_actions, layers
from vecmask.errors import one_line
from vecmask.nested import Obs
from vecmask.preflight import env_api

REPLAY_STEPS = 6
SEED = 1
"""Not 0, which some envs take for no seed."""


class Replay(gym.Wrapper):
    """Goes below `env_wrapper`, and records the first episode's first actions as the env itself gets them."""

    def __init__(self, env: gym.Env, on_call: Callable[[], None]) -> None:
        super().__init__(env)
        self._on_call = on_call
        self._translators = [layer for layer in layers(env) if isinstance(layer, gym.ActionWrapper)]
        self._resets = 0
        self._actions: list[Any] = []
        self._repeats = False
        self._second: gym.Env | None = None

    def reset(self, **kwargs: Any) -> Any:
        self._on_call()
        self._resets += 1
        return self.env.reset(**kwargs)

    def step(self, action: Any) -> Any:
        if self._resets == 1 and len(self._actions) < REPLAY_STEPS:
            own = copy.deepcopy(action)
            for wrapper in self._translators:
                own = wrapper.action(own)
            self._actions.append(own)
        self._on_call()
        return self.env.step(action)

    def repeats(self, is_slow: bool) -> bool:
        """Whether one seed and the same actions give the same observations twice."""
        if is_slow or (changes_actions(self) and not self._translators):
            self._actions.clear()
        first = list(self._replay())
        self._repeats = all(map(env_api.same, first, self._replay()))
        return self._repeats

    def _replay(self) -> Iterator[Obs]:
        """Below all wrappers, some of which keep a reset from reaching the env."""
        self._on_call()
        yield copy.deepcopy(self.unwrapped.reset(seed=SEED)[0])
        for action in self._actions:
            self._on_call()
            obs, _, terminated, truncated, _ = self.unwrapped.step(action)
            yield copy.deepcopy(obs)
            if terminated or truncated:
                return

    def why_not_two(self, make: Callable[[], gym.Env]) -> str:
        """Make a second instance in the middle of a replay, and say what goes wrong, if anything."""
        reference: list[Obs] = []
        # Played anew: a wrapper or an option may have loaded another instance since `repeats`.
        with suppress(Exception):  # The actions may not be legal in that one.
            reference = list(self._replay()) if self._repeats else []
        replay = self._replay()
        try:
            seen = [next(replay) for _ in range((len(reference) + 1) // 2)]
            generators = random.getstate(), np.random.get_state()
            self._second = make()
            self._second.reset(seed=SEED + 1)
            # Sharing the global generators is no harm to speak of.
            random.setstate(generators[0])
            np.random.set_state(generators[1])
            seen += replay if reference else []
        except (Exception, SystemExit) as error:
            return f"a second instance in one process raises {one_line(error)}"
        are_apart = all(map(env_api.same, reference, seen))
        return "" if are_apart else "two instances in one process share their state"

    def close(self) -> None:
        if self._second is not None:
            with suppress(Exception):
                self._second.close()
        super().close()
