"""Scores over seeds, with their uncertainty."""

import warnings
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
from scipy import stats


class Estimate(NamedTuple):
    """A value and its 95% interval, which one seed does not have."""

    value: float
    low: float | None = None
    high: float | None = None

    def __str__(self) -> str:
        interval = "" if self.low is None else f" [{self.low:,.2f}, {self.high:,.2f}]"
        return f"{self.value:,.2f}{interval}"


def half_width(scores: np.ndarray) -> np.ndarray:
    """Half the width of Student's 95% t interval for the mean over the first axis."""
    return stats.t.ppf(0.975, len(scores) - 1) * scores.std(0, ddof=1) / np.sqrt(len(scores))


def mean_of(scores: Sequence[float]) -> Estimate:
    mean = float(np.mean(scores))
    if len(scores) < 2:
        return Estimate(mean)
    margin = float(half_width(np.array(scores)))
    return Estimate(mean, mean - margin, mean + margin)


def interquartile_mean_of(scores: Sequence[float]) -> Estimate:
    """The mean of the middle half, which one freak seed cannot move, with a percentile bootstrap interval."""
    middle = partial(stats.trim_mean, proportiontocut=0.25)
    if len(scores) < 2:
        return Estimate(float(scores[0]))
    with warnings.catch_warnings(action="ignore"):  # Of scores that are all the same.
        bootstrap = stats.bootstrap((scores,), middle, n_resamples=2000, method="percentile", rng=0)
    low, high = bootstrap.confidence_interval
    return Estimate(float(middle(scores)), float(low), float(high))
