"""What came of an evaluation."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from vecmask.config.run_config import REWARD

Measures = dict[str, np.ndarray]
"""The reward and each metric, with a value for each episode."""


@dataclass(frozen=True)
class Episode:
    """One episode of an `Evaluation`.

    :param env_index: the env that played it
    :param reward: its return, never normalised
    :param length: its steps
    :param success: its last `info["is_success"]`, if any
    :param cut_off: whether it was stopped at `MAX_EPISODE_STEPS`
    :param seat: the agent that was played, in a turn-based game
    :param outcome: "win", "draw" or "loss", in such a game
    :param metrics: by name, from its last info. NaN where that had no such number.
    :param seed: what its env was reset with, if the evaluation had a seed
    :param start: a number that stands for its first observation: two episodes that start alike share it

    Example::

        model = vecmask.PPO("MlpPolicy", "CartPole-v1")
        print(vecmask.evaluate(model, model.env, 1).episodes[0].length)
    """

    env_index: int
    reward: float
    length: int
    success: bool | None = None
    cut_off: bool = False
    seat: str | None = None
    outcome: str | None = None
    metrics: Mapping[str, float] = field(default_factory=dict, hash=False)
    seed: int | None = None
    start: float = field(default=0.0, repr=False, compare=False)


@dataclass
class Evaluation:
    """The result of `evaluate`, with summaries such as `mean_reward`, `returns`, `metrics` and `by_seat`.

    :param episodes: in the order of their instances if there was a seed, and else as they ended
    :param illegal_actions: how many actions the env's mask forbade; 0 where there is no mask
    :param steps_under_way: for `on_step`, the length so far of the oldest episode that has not ended

    Example::

        model = vecmask.PPO("MlpPolicy", "CartPole-v1")
        print(vecmask.evaluate(model, model.env, 3).returns)
    """

    episodes: list[Episode] = field(default_factory=list)
    illegal_actions: int = 0
    steps_under_way: int = field(default=0, repr=False, compare=False)

    @property
    def returns(self) -> np.ndarray:
        return np.array([episode.reward for episode in self.episodes], dtype=float)

    @property
    def lengths(self) -> np.ndarray:
        return np.array([episode.length for episode in self.episodes], dtype=int)

    @property
    def metrics(self) -> dict[str, np.ndarray]:
        """For each metric, a value for each episode."""
        names = dict.fromkeys(name for episode in self.episodes for name in episode.metrics)
        return {name: np.array([one.metrics.get(name, np.nan) for one in self.episodes]) for name in names}

    @property
    def measures(self) -> Measures:
        """`returns` under "reward", and the `metrics`."""
        return {REWARD: self.returns, **self.metrics}

    @property
    def starts(self) -> np.ndarray:
        return np.array([episode.start for episode in self.episodes], dtype=float)

    @property
    def successes(self) -> list[bool]:
        """One for each episode, or none if no episode had `is_success`. Many envs set it only on a win."""
        is_reported = any(episode.success is not None for episode in self.episodes)
        return [bool(episode.success) for episode in self.episodes] if is_reported else []

    @property
    def by_seat(self) -> dict[str, dict[str, int]]:
        """The wins, draws and losses of a turn-based game."""
        counts = Counter((episode.seat, episode.outcome) for episode in self.episodes)
        names = {"wins": "win", "draws": "draw", "losses": "loss"}
        seats = sorted({seat for seat, outcome in counts if seat is not None and outcome in names.values()})
        return {seat: {name: counts[seat, outcome] for name, outcome in names.items()} for seat in seats}

    @property
    def mean_reward(self) -> float:
        return float(self.returns.mean()) if self.episodes else float("nan")

    @property
    def std_reward(self) -> float:
        return float(self.returns.std()) if self.episodes else float("nan")
