"""What a `Batch` needs of a library that steps many envs at once."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np

Infos = list[dict[str, Any]]


class Rows(NamedTuple):
    """Observations and infos, with a row for each env that was asked for."""

    obs: Any
    infos: Infos


class Step(NamedTuple):
    """Where an episode has ended, `rows` has its final observation.

    :param scores: the rewards to report, which for Atari are not those to learn from
    :param game_over: where an episode is to be reported, which a lost life is not
    """

    rows: Rows
    rewards: np.ndarray
    terminated: np.ndarray
    truncated: np.ndarray
    scores: np.ndarray
    game_over: np.ndarray


class Engine(ABC):
    name: str
    n_envs: int
    observation_space: gym.Space
    action_space: gym.Space
    render_mode: str | None
    env: Any
    """The library's own object."""

    shows_final_state = True
    """Whether the env's attributes still describe an episode when `step` reports its end."""

    hides_late_terminations = False
    """Whether a termination at the time limit is reported as a truncation alone."""

    spends_a_step_on_resets = False
    """Whether `restart` may fail. The env's next step then drops its action, and starts an episode."""

    @abstractmethod
    def reset(self, seeds: Sequence[int] | None = None, options: dict[str, Any] | None = None) -> Rows: ...

    @abstractmethod
    def step(self, actions: np.ndarray, ids: np.ndarray) -> Step: ...

    @abstractmethod
    def restart(self, ids: np.ndarray) -> Rows | None:
        """Start the next episode of envs that have finished."""

    @abstractmethod
    def abandon(self, ids: np.ndarray) -> Rows:
        """Start a new episode in envs that have not."""

    @abstractmethod
    def render(self, ids: Sequence[int]) -> list[Any]: ...

    def attribute(self, name: str) -> Any:
        """An attribute of the library's object, under any wrappers."""
        env = self.env
        while not hasattr(env, name) and isinstance(env, gym.vector.VectorWrapper):
            env = env.env
        return getattr(env, name)

    def each_env(self, name: str) -> Any:
        """A value with a row for each env. A method is called."""
        value = self.attribute(name)
        return value() if callable(value) else value


def unbatch(info: Mapping[str, Any], count: int) -> Infos:
    """Gymnasium's `{key: array, _key: which envs have it}` as a dict for each env."""
    infos: Infos = [{} for _ in range(count)]
    for key, values in info.items():
        if key[:1] == "_" and key[1:] in info:
            continue
        if isinstance(values, Mapping):
            values = unbatch(values, count)
        elif isinstance(values, np.ndarray) and values.shape[:1] == (count,):
            values = values.tolist() if values.ndim == 1 else values.copy()
        elif not (isinstance(values, list | tuple) and len(values) == count):
            values = [values] * count
        for row, value, has_it in zip(infos, values, info.get(f"_{key}", [True] * count), strict=True):
            if has_it:
                row[key] = value
    return infos
