"""What scores show: a mean with its interval, and one player against another on the same instances.

Every interval that vecmask shows is Student's t, at 95%. Two players are compared episode by episode, since
pairing takes out the instances' own spread. Scores that are all equal have no interval: five wins of five
show no spread, and yet the next game may be lost.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from enum import StrEnum
from typing import Any, NamedTuple

import numpy as np

from vecmask.config.run_config import REWARD, Objective
from vecmask.errors import counted
from vecmask.play.episodes import Evaluation, Measures

FEWEST_FOR_A_VERDICT = 20
"""Drawn instances. Fewer too often miss the rare one on which a player fails badly."""

ILLEGAL_ACTIONS = "illegal actions"
"""Among a job's means, the key of those that it took in an episode."""

_ROUNDING = 1e-9
"""Numbers that differ by less than this share of their size are equal."""


class Estimate(NamedTuple):
    """A value and its 95% interval. For a single score both ends are None, and for equal scores the value."""

    value: float
    low: float | None = None
    high: float | None = None

    @classmethod
    def around(cls, value: float, margin: float) -> "Estimate":
        return cls(value, value - margin, value + margin)

    @property
    def margin(self) -> float:
        """Half the interval's width, or 0 if there is none."""
        if self.low is None or self.high is None:
            return 0.0
        return (self.high - self.low) / 2

    def __str__(self) -> str:
        if self.low is None or self.high is None or self.margin == 0:
            return spell(self.value)
        return f"{spell(self.value)} [{spell(self.low)}, {spell(self.high)}]"


def spell(value: float) -> str:
    """Return a number with two decimals, or with more where those would say nothing."""
    if 0 < abs(value) < 0.095:
        return f"{value:.2g}"
    return f"{value:z,.2f}"


def spell_or_dash(value: float | None, unit: str = "") -> str:
    if value is None or not math.isfinite(value):
        return "-"
    return spell(value) + unit


def _t_quantile(count: int) -> float:
    from scipy.special import stdtrit  # All of scipy.stats would take a second to load.

    return stdtrit(count - 1, 0.975)


def half_width(scores: np.ndarray) -> np.ndarray:
    """Return half the width of the interval for the mean over the first axis."""
    return _t_quantile(len(scores)) * scores.std(0, ddof=1) / np.sqrt(len(scores))


def mean_of(scores: Sequence[float] | np.ndarray, games: np.ndarray | None = None) -> Estimate:
    """Return the mean of the scores that are numbers. NaN stands for an episode that had no such metric.

    :param games: for each score, the number of its game. A game weighs in the mean as often as it came up,
        but it is one sample to the interval, as a cluster is in a survey.
    """
    is_known = ~np.isnan(scores)
    known = np.asarray(scores, float)[is_known]
    if known.size == 0:
        return Estimate(math.nan)
    mean = float(known.mean())
    if games is None:
        games = np.arange(len(scores))
    count = len(np.unique(games[is_known]))
    if count < 2 or not math.isfinite(mean):
        return Estimate(mean)
    if np.ptp(known) <= _ROUNDING * abs(mean):  # Their sum may be off in its last digit too.
        return Estimate.around(float(known[0]), 0.0)
    deviations = np.bincount(games[is_known], known - mean) / known.size
    margin = float(_t_quantile(count) * math.hypot(*deviations) * math.sqrt(count / (count - 1)))
    return Estimate.around(mean, margin)


def is_clear_majority(wins: int, losses: int) -> bool:
    """Return whether so many more wins than losses pass the sign test, at the same 95%."""
    from scipy.special import bdtr

    return wins > losses and bdtr(losses, wins + losses, 0.5) < 0.025


def score_of(measures: Mapping[str, Any], objective: Objective) -> float:
    """Return the objective's mean. It is NaN if an episode lacks it, or skipping hard ones would pay."""
    return float(np.mean(measures.get(objective.measure, math.nan)))


@dataclass(frozen=True)
class Scores:
    """One player's measures, with what they rest on.

    :param starts: the `start` of each episode
    :param n_options: how many instances of the user's own were played in turn; 0 if they were drawn
    :param origin: where a seed is not enough to give the same instance, a token for the envs or the play
        that gave these. Only scores of one origin are paired.
    :param seconds: the CPU time of each episode, where that was measured
    """

    measures: Measures
    starts: np.ndarray
    illegal_actions: int = 0
    n_options: int = 0
    origin: str = ""
    seconds: np.ndarray | None = None

    @classmethod
    def of(cls, evaluation: Evaluation, n_options: int = 0, origin: str = "") -> "Scores":
        illegal_actions = evaluation.illegal_actions
        return cls(
            evaluation.measures, evaluation.starts, illegal_actions, n_options, origin, evaluation.seconds
        )

    def among(self, episodes: Sequence[int]) -> "Scores":
        """Return those of some episodes. The illegal actions stay, since it is not known where they were."""
        rows = list(episodes)
        measures = {name: values[rows] for name, values in self.measures.items()}
        seconds = None if self.seconds is None else self.seconds[rows]
        return replace(self, measures=measures, starts=self.starts[rows], seconds=seconds)

    @property
    def mean_seconds(self) -> float:
        return math.nan if self.seconds is None else float(self.seconds.mean())

    def __len__(self) -> int:
        return len(self.starts)

    def estimate(self, measure: str) -> Estimate:
        return mean_of(self.measures[measure], games_in([self], measure))

    def lacking(self, objective: Objective) -> int:
        """Return how many episodes have no finite number for the objective."""
        return int(np.count_nonzero(~np.isfinite(self.measures[objective.measure])))

    def met_the_same(self, other: "Scores") -> bool:
        """Return whether each episode was the same instance for both."""
        if self.origin != other.origin or len(self) != len(other):
            return False
        return np.allclose(self.starts, other.starts, rtol=1e-6, atol=1e-6)


def games_in(players: Sequence[Scores], measure: str) -> np.ndarray:
    """Return a number for each episode, which the repeats of one game share.

    Episodes are repeats if how they start decides all the players' results. If any two start alike and end
    otherwise, chance has a part, in the env or in a player. Each episode is then a sample of its own, even
    where two happen to end alike.
    """
    episodes = np.arange(len(players[0]))
    starts = np.column_stack([player.starts for player in players])
    results = np.column_stack([player.measures[name] for player in players for name in (REWARD, measure)])
    options = episodes % max(players[0].n_options, 1)
    for causes in (starts, np.column_stack([starts, options])):
        _, first, games = np.unique(causes, axis=0, return_index=True, return_inverse=True)
        games = games.ravel()
        if np.allclose(results, results[first][games], rtol=_ROUNDING, atol=0, equal_nan=True):
            return games
    return episodes


def describe_instances(players: Sequence[Scores], objective: Objective, are_held_out: bool) -> str:
    """Say what these scores rest on, as in "100 held-out instances".

    :param are_held_out: the seeds picked the instances, and they were not those that picked a model
    """
    first = players[0]
    count = len(first)
    if not all(map(first.met_the_same, players[1:])):
        return f"{counted(count, 'episode')} each, which were not the same instances"
    n_games = len(set(games_in(players, objective.measure)))
    episodes = counted(count, "episode of eval_options" if first.n_options else "episode")
    if n_games < count:
        return f"{counted(n_games, 'distinct game')} in {episodes}"
    if first.n_options:
        return episodes
    if count > 1 and np.ptp(first.starts) == 0:
        return f"{count:,} episodes that all start alike"
    return counted(count, "held-out instance" if are_held_out else "instance")


class Verdict(StrEnum):
    """What can be said of one player against another. The last four say why nothing can."""

    BEATS = "beats"
    LOSES = "loses"
    TIES = "ties"
    OPEN = "open"
    TOO_FEW = "too_few_instances"
    UNPAIRED = "other_instances"
    ILLEGAL_ACTIONS = "illegal_actions"
    LACKS_OBJECTIVE = "lacks_objective"


class Paired(NamedTuple):
    """One player against another on the objective. Wins, losses and ties are counted in distinct games.

    :param difference: the first's values less the second's. It has no interval where that would mislead.
    """

    objective: Objective
    verdict: Verdict
    difference: Estimate
    wins: int = 0
    losses: int = 0
    ties: int = 0

    @classmethod
    def of(cls, ours: Scores, theirs: Scores, objective: Objective) -> "Paired":
        """Compare two players episode by episode.

        An episode that lacks the measure loses to one that has it, and has no part in the difference.
        """
        if not ours.met_the_same(theirs):
            return cls(objective, Verdict.UNPAIRED, Estimate(math.nan))
        games = games_in([ours, theirs], objective.measure)
        values = np.array([player.measures[objective.measure] for player in (ours, theirs)])
        values[~np.isfinite(values)] = np.nan
        merits = np.where(np.isnan(values), -np.inf, objective.sign * values)
        is_tie = np.isclose(merits[0], merits[1], rtol=_ROUNDING, atol=0)
        differences = values[0] - values[1]
        differences[is_tie & ~np.isnan(differences)] = 0
        wins = len(set(games[(merits[0] > merits[1]) & ~is_tie]))
        losses = len(set(games[(merits[0] < merits[1]) & ~is_tie]))
        ties = len(set(games[is_tie]))
        paired = cls(objective, Verdict.OPEN, mean_of(differences, games), wins, losses, ties)
        return paired._judged(ours, theirs)

    @classmethod
    def from_json(cls, stored: Mapping[str, Any], objective: Objective) -> "Paired":
        """Read back what `as_json` gave."""
        value = math.nan if stored["difference"] is None else float(stored["difference"])
        counts = [int(stored[key] or 0) for key in ("wins", "losses", "ties")]
        difference = Estimate(value, stored["low"], stored["high"])
        return cls(objective, Verdict(stored["verdict"]), difference, *counts)

    def from_the_other_side(self) -> "Paired":
        value, low, high = self.difference
        difference = Estimate(-value)
        if low is not None and high is not None:
            difference = Estimate(-value, -high, -low)
        opposites = {Verdict.BEATS: Verdict.LOSES, Verdict.LOSES: Verdict.BEATS}
        verdict = opposites.get(self.verdict, self.verdict)
        return Paired(self.objective, verdict, difference, self.losses, self.wins, self.ties)

    @property
    def lead(self) -> int:
        """1 if the first is clearly ahead, -1 if the other is, and else 0.

        The interval decides, or where there is none, the sign test.
        """
        _, low, high = self.difference
        if low is None or high is None or low == high:
            return self._lead_by_sign_test()
        if low <= 0 <= high:
            return 0
        if low > 0:
            return self.objective.sign
        return -self.objective.sign

    @property
    def is_behind(self) -> bool:
        """Whether the first has lost, or has the worse mean, though that may be by chance."""
        return self.verdict == Verdict.LOSES or self.objective.sign * self.difference.value < 0

    def _judged(self, ours: Scores, theirs: Scores) -> "Paired":
        """Return this pairing with its verdict."""
        objective = self.objective
        lead = self.lead
        without_interval = self._replace(difference=Estimate(self.difference.value))
        lacks_episodes = ours.lacking(objective) or theirs.lacking(objective)
        is_one_game = self.wins + self.losses + self.ties == 1
        has_equal_differences = self.difference.margin == 0 and not lacks_episodes
        # Playing several of the user's instances over again makes them no larger a sample.
        needs_the_sign_test = ours.n_options and (len(ours) < FEWEST_FOR_A_VERDICT or not is_one_game)
        if (is_one_game or has_equal_differences) and not needs_the_sign_test:
            lead = int(np.sign(self.wins - self.losses))  # Every episode has gone the same way.

        paired = self
        if lacks_episodes:
            # The difference leaves out those episodes, so it speaks only against the player that has them.
            lacking = theirs if lead > 0 else ours
            if lead == 0 or not lacking.lacking(objective):
                paired = without_interval
                lead = self._lead_by_sign_test()
            winner = ours if lead > 0 else theirs
            if lead == 0 or winner.lacking(objective):
                return without_interval._replace(verdict=Verdict.LACKS_OBJECTIVE)

        if lead == 0:
            return paired._replace(verdict=Verdict.OPEN if self.wins or self.losses else Verdict.TIES)
        winner = ours if lead > 0 else theirs
        if winner.illegal_actions:
            return without_interval._replace(verdict=Verdict.ILLEGAL_ACTIONS)
        if len(ours) < FEWEST_FOR_A_VERDICT and not ours.n_options:
            return paired._replace(verdict=Verdict.TOO_FEW)
        return paired._replace(verdict=Verdict.BEATS if lead > 0 else Verdict.LOSES)

    def _lead_by_sign_test(self) -> int:
        if is_clear_majority(self.wins, self.losses):
            return 1
        if is_clear_majority(self.losses, self.wins):
            return -1
        return 0

    def as_json(self) -> dict[str, Any]:
        difference, low, high = map(finite, self.difference)
        counts: dict[str, Any] = {"wins": self.wins, "losses": self.losses, "ties": self.ties}
        if self.verdict == Verdict.UNPAIRED:
            counts = dict.fromkeys(counts)
        return {
            "measure": self.objective.measure,
            "verdict": str(self.verdict),
            "difference": difference,
            "low": low,
            "high": high,
            **counts,
        }


def summary_of(scores: Scores, objective: Objective) -> dict[str, Any]:
    """Return one player's means, their intervals and what counts against them, as JSON."""
    estimates = {name: list(map(finite, scores.estimate(name))) for name in scores.measures}
    return {
        "mean_reward": estimates[REWARD][0],
        "metrics": {name: mean for name, (mean, _, _) in estimates.items() if name != REWARD},
        "intervals": {name: interval for name, (_, *interval) in estimates.items()},
        "illegal_actions": scores.illegal_actions,
        "episodes_without_objective": scores.lacking(objective),
    }


def finite(value: float | None) -> float | None:
    """Return the value as JSON can hold it."""
    if value is None or not math.isfinite(value):
        return None
    return value
