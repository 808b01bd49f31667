"""A mean with its uncertainty. Every interval that vecmask shows is this one: Student's t, at 95%."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np


class Estimate(NamedTuple):
    """A value and its 95% interval, which a single score does not have."""

    value: float
    low: float | None = None
    high: float | None = None

    def __str__(self) -> str:
        interval = (
            "" if self.low is None or self.high is None else f" [{spell(self.low)}, {spell(self.high)}]"
        )
        return f"{spell(self.value)}{interval}"


def spell(value: float) -> str:
    """With two decimals, or more where those would say nothing."""
    return f"{value:.2g}" if 0 < abs(value) < 0.095 else f"{value:z,.2f}"


def _t_quantile(count: int) -> float:
    from scipy.special import stdtrit  # All of scipy.stats would take a second to load.

    return stdtrit(count - 1, 0.975)


def half_width(scores: np.ndarray) -> np.ndarray:
    """Half the width of the interval for the mean over the first axis."""
    return _t_quantile(len(scores)) * scores.std(0, ddof=1) / np.sqrt(len(scores))


def mean_of(scores: Sequence[float] | np.ndarray, games: np.ndarray | None = None) -> Estimate:
    """Return the mean of the scores that are numbers. NaN stands for an episode that had no such metric.

    :param games: for each score, the number of its game. A game weighs in the mean as often as it came up,
        but it is one sample to the interval, as a cluster is in a survey.
    """
    is_known = ~np.isnan(scores)
    known = np.asarray(scores, float)[is_known]
    mean = float(known.mean()) if known.size else math.nan
    if games is None:
        games = np.arange(len(scores))
    count = len(np.unique(games[is_known]))
    if count < 2 or not math.isfinite(mean):
        return Estimate(mean)
    if known.min() == known.max():  # Their sum may be off in its last digit.
        return Estimate(*[float(known[0])] * 3)
    deviations = np.bincount(games[is_known], known - mean) / known.size
    margin = float(_t_quantile(count) * math.hypot(*deviations) * math.sqrt(count / (count - 1)))
    return Estimate(mean, mean - margin, mean + margin)


def is_clear_majority(wins: int, losses: int) -> bool:
    """Whether so many more wins than losses pass the sign test, at the same 95%."""
    from scipy.special import bdtr

    return wins > losses and bdtr(losses, wins + losses, 0.5) < 0.025
