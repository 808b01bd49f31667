"""Which instances are played, and what came of them."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np

from vecmask.config.plan import Plan
from vecmask.config.run_config import REWARD, RunConfig
from vecmask.seeds import Stream, seed_for, seeds_for

Measures = dict[str, np.ndarray]
"""The reward and each metric, with a value for each episode."""


@dataclass(frozen=True)
class Instances:
    """Episode i starts with `reset(**self[i])`, whichever env plays it and however many there are.

    :param seed: two values share no episodes. With None, they are whatever the envs' own generators give.
    :param options: for `reset`. Episode i gets number i, round and round.
    :param purpose: each has a set of its own, since the score that picked a model flatters it
    :param n_seats: so many episodes in a row are one opening of a turn-based game, from each of its seats
    """

    count: int
    seed: int | None = 0
    options: Sequence[Mapping[str, Any]] = ()
    purpose: Stream = Stream.HELD_OUT
    n_seats: int = field(default=1, kw_only=True)

    @classmethod
    def of(cls, config: RunConfig, purpose: Stream, count: int | None = None) -> Self:
        """Return one of a run's sets, by default of `eval_episodes`. They do not depend on its seed."""
        params = config.params
        return cls(count or config.eval_episodes, params.eval_seed, params.eval_options, purpose)

    @property
    def is_seeded(self) -> bool:
        return self.seed is not None

    @property
    def env_seed(self) -> int:
        """The seed of what an env draws when it is made."""
        assert self.seed is not None
        return seed_for(Stream.EVALUATION_ENVS, self.seed)

    @cached_property
    def seeds(self) -> list[int]:
        assert self.seed is not None
        openings = seeds_for(self.purpose, self.seed, count=math.ceil(self.count / self.n_seats))
        # A game takes the seat from its seed's remainder, and all else from the rest.
        seats = range(self.n_seats)
        return [seed - seed % self.n_seats + seat for seed in openings for seat in seats][: self.count]

    def from_each_seat(self, plan: Plan) -> Self:
        """Return them so that each opening is played from each seat, where the seats make a difference."""
        if not plan.env.has_opponents or plan.agents is None or self.options or plan.is_cooperative:
            return self
        return replace(self, n_seats=len(plan.agents[0]))

    def __getitem__(self, episode: int) -> dict[str, Any]:
        arguments: dict[str, Any] = {"seed": self.seeds[episode]}
        if self.options:
            arguments["options"] = self.options[episode % len(self.options)]
        return arguments

    @property
    def resets(self) -> dict[int, dict[str, Any]]:
        """The arguments of each episode's reset, by its seed."""
        return {seed: self[episode] for episode, seed in enumerate(self.seeds)}


@dataclass(frozen=True)
class Listed(Instances):
    """Instances whose seeds are the caller's very own."""

    own_seeds: Sequence[int] = ()

    @cached_property
    def seeds(self) -> list[int]:
        return list(self.own_seeds)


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
    :param options: likewise
    :param actions: where solutions are asked for, the env's own
    :param info: likewise, its last step's
    :param seconds: where players are compared, the mean CPU time of the episodes that were played with it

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
    options: Mapping[str, Any] | None = field(default=None, repr=False, compare=False)
    actions: Sequence[Any] = field(default=(), repr=False, compare=False)
    info: Mapping[str, Any] = field(default_factory=dict, repr=False, compare=False)
    seconds: float = field(default=math.nan, repr=False, compare=False)


class Outcomes(NamedTuple):
    """How one side's turn-based games have ended."""

    wins: int
    draws: int
    losses: int

    @classmethod
    def of(cls, games: Iterable[Episode]) -> Self:
        counts = Counter(game.outcome for game in games)
        return cls(counts["win"], counts["draw"], counts["loss"])


@dataclass
class Evaluation:
    """The result of `evaluate`, with summaries such as `mean_reward`, `returns`, `metrics` and `by_seat`.

    :param episodes: in the order of their instances if there was a seed, and else as they ended
    :param illegal_actions: how many actions the env's mask forbade; 0 where there is no mask
    :param steps_under_way: for `on_step`, the length so far of the oldest episode that has not ended
    :param by_team: where teams were scored apart, the play of each

    Example::

        model = vecmask.PPO("MlpPolicy", "CartPole-v1")
        print(vecmask.evaluate(model, model.env, 3).returns)
    """

    episodes: list[Episode] = field(default_factory=list)
    illegal_actions: int = 0
    steps_under_way: int = field(default=0, repr=False, compare=False)
    by_team: dict[str, "Evaluation"] = field(default_factory=dict, repr=False, compare=False)

    @classmethod
    def of_teams(cls, by_team: dict[str, "Evaluation"], lead: str | None) -> Self:
        """Join the plays in which each team has met fixed opponents on the same instances.

        :param lead: the team whose return is the reward. With None, that is the mean of the teams' returns.
        :meta private:
        """
        first = by_team[lead or next(iter(by_team))]
        episodes = []
        for number in range(min(len(play.episodes) for play in by_team.values())):
            episode = first.episodes[number]
            returns = {team: play.episodes[number].metrics[team] for team, play in by_team.items()}
            reward = returns[lead] if lead else sum(returns.values()) / len(returns)
            episodes.append(replace(episode, reward=reward, metrics={**episode.metrics, **returns}))
        return cls(episodes, sum(play.illegal_actions for play in by_team.values()), by_team=by_team)

    @property
    def games(self) -> list[Episode]:
        """All that were played: the episodes, or those of each team."""
        return [episode for play in self.by_team.values() for episode in play.episodes] or self.episodes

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
        return {
            name: np.array([episode.metrics.get(name, np.nan) for episode in self.episodes]) for name in names
        }

    @property
    def measures(self) -> Measures:
        """`returns` under "reward", and the `metrics`."""
        return {REWARD: self.returns, **self.metrics}

    @property
    def starts(self) -> np.ndarray:
        return np.array([episode.start for episode in self.episodes], dtype=float)

    @property
    def seconds(self) -> np.ndarray:
        return np.array([episode.seconds for episode in self.episodes], dtype=float)

    @property
    def successes(self) -> list[bool]:
        """One for each episode, or none if no episode had `is_success`. Many envs set it only on a win."""
        if all(episode.success is None for episode in self.episodes):
            return []
        return [bool(episode.success) for episode in self.episodes]

    @property
    def by_seat(self) -> dict[str, dict[str, int]]:
        """The wins, draws and losses of a turn-based game."""
        games = self.games
        by_seat = {}
        for seat in sorted({game.seat for game in games if game.seat is not None}):
            outcomes = Outcomes.of(game for game in games if game.seat == seat)
            if any(outcomes):
                by_seat[seat] = outcomes._asdict()
        return by_seat

    @property
    def mean_reward(self) -> float:
        if not self.episodes:
            return float("nan")
        return float(self.returns.mean())

    @property
    def std_reward(self) -> float:
        if not self.episodes:
            return float("nan")
        return float(self.returns.std())
