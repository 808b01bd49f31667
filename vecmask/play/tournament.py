"""A round robin's results, and the ratings that they give.

Ratings are Bradley and Terry's (1952), on Elo's scale and with a mean of 0: a lead of 400 is odds of ten to
one, and a draw is half a win. The games of one opening go together, so an interval resamples whole openings.
"""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np

from vecmask.play.episodes import Evaluation, Outcomes
from vecmask.play.verdicts import Estimate, Scores, games_in
from vecmask.seeds import Stream, generator_for

_POINTS = {"win": 1.0, "draw": 0.5, "loss": 0.0}
_ELO = 400 / math.log(10)
_RESAMPLES = 1000


class Match(NamedTuple):
    """The games between two players, from the first's side.

    :param points: a row for each distinct opening, with the first's points in it and the number of its games
    """

    first: str
    second: str
    wins: int
    draws: int
    losses: int
    points: np.ndarray
    illegal_actions: int = 0

    @classmethod
    def of(cls, first: str, second: str, evaluation: Evaluation, n_seats: int) -> Self:
        """Return the match that `first` has played. A game that only repeats another earns no points."""
        rows: list[tuple[float, int]] = []
        for play in evaluation.by_team.values() or [evaluation]:
            games = games_in([Scores.of(play)], "reward").tolist()
            by_opening = {}
            for start in range(0, len(games), n_seats):
                # A game that was cut off as endless has no outcome.
                outcomes = [episode.outcome or "draw" for episode in play.episodes[start : start + n_seats]]
                points = [_POINTS[outcome] for outcome in outcomes]
                by_opening[tuple(games[start : start + n_seats])] = sum(points), len(points)
            rows += by_opening.values()
        return cls(first, second, *Outcomes.of(evaluation.games), np.array(rows), evaluation.illegal_actions)

    def with_return(self, other: "Match") -> Self:
        """Add the games in which the two had each other's places."""
        won, played = other.points.T
        return self._replace(
            wins=self.wins + other.losses,
            draws=self.draws + other.draws,
            losses=self.losses + other.wins,
            points=np.vstack([self.points, np.column_stack([played - won, played])]),
            illegal_actions=self.illegal_actions + other.illegal_actions,
        )

    @property
    def is_repetitive(self) -> bool:
        """Whether most of its games were repeats."""
        return self.points[:, 1].sum() < (self.wins + self.draws + self.losses) / 2


@dataclass(frozen=True)
class Tournament:
    names: list[str]
    matches: list[Match]

    @cached_property
    def ratings(self) -> dict[str, Estimate]:
        """Each player's, with its 95% interval, the best first.

        Each pair also gets one game that was not played: a draw in the ratings, and of unknown result in the
        intervals. So a player that has won all its games has a finite rating, and an interval.
        """
        rng = generator_for(Stream.RATINGS, 0)
        points = np.zeros((1 + _RESAMPLES, len(self.names), len(self.names)))
        for match in self.matches:
            # Rubin's Bayesian bootstrap, which has a spread even where there is one opening.
            weights = np.vstack(
                [np.ones(len(match.points)), rng.exponential(size=(_RESAMPLES, len(match.points)))]
            )
            unplayed = np.vstack([[0.5, 0.5], rng.gamma(0.5, size=(_RESAMPLES, 2)) + 1e-3])
            won, played = (weights @ match.points).T
            first, second = self.names.index(match.first), self.names.index(match.second)
            points[:, first, second] = won + unplayed[:, 0]
            points[:, second, first] = played - won + unplayed[:, 1]
        ratings = _ELO * _strengths(points)
        lows, highs = np.quantile(ratings[1:], [0.025, 0.975], axis=0)
        estimates = [Estimate(*map(float, row)) for row in zip(ratings[0], lows, highs, strict=True)]
        return dict(sorted(zip(self.names, estimates, strict=True), key=lambda pair: -pair[1].value))

    def result_of(self, name: str, other: str) -> Outcomes | None:
        """Return a player's wins, draws and losses against another."""
        for match in self.matches:
            if (match.first, match.second) == (name, other):
                return Outcomes(match.wins, match.draws, match.losses)
            if (match.second, match.first) == (name, other):
                return Outcomes(match.losses, match.draws, match.wins)
        return None

    def rows(self) -> list[dict[str, Any]]:
        keys = ("first", "second", "wins", "draws", "losses")
        return [{key: getattr(match, key) for key in keys} for match in self.matches]

    def as_json(self) -> dict[str, Any]:
        ratings = [
            {"name": name, "rating": rating, "low": low, "high": high}
            for name, (rating, low, high) in self.ratings.items()
        ]
        return {"ratings": ratings, "matches": self.rows()}


def _strengths(points: np.ndarray) -> np.ndarray:
    """Return the likeliest log-odds for each table, in which `[i, j]` is what i has won from j.

    It is Newton's method, whose steps are kept short since the likelihood is flat far from its peak.
    """
    count = points.shape[1]
    games = points + points.swapaxes(1, 2)
    strengths = np.zeros(points.shape[:2])
    for _ in range(100):
        chances = 1 / (1 + np.exp(strengths[:, None] - strengths[..., None]))
        slopes = (points - games * chances).sum(2)
        weights = games * chances * (1 - chances)
        # The 1 added everywhere keeps the mean at 0.
        curvature = np.eye(count) * weights.sum(2)[..., None] - weights + 1
        steps = np.linalg.solve(curvature, slopes[..., None])[..., 0]
        strengths += steps / np.maximum(abs(steps).max(1, keepdims=True), 1)
        if abs(steps).max() < 1e-9:
            break
    return strengths
