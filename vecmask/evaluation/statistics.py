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
    return f"{value:.2g}" if 1e-12 < abs(value) < 0.095 else f"{value:z,.2f}"


def half_width(scores: np.ndarray) -> np.ndarray:
    """Half the width of the interval for the mean over the first axis."""
    from scipy.special import stdtrit  # All of scipy.stats would take a second to load.

    return stdtrit(len(scores) - 1, 0.975) * scores.std(0, ddof=1) / np.sqrt(len(scores))


def mean_of(scores: Sequence[float] | np.ndarray) -> Estimate:
    """Of those that are numbers. NaN stands for an episode that had no such metric."""
    known = np.asarray(scores, float)[~np.isnan(scores)]
    mean = float(known.mean()) if known.size else math.nan
    if known.size < 2 or not math.isfinite(mean):
        return Estimate(mean)
    margin = float(half_width(known))
    return Estimate(mean, mean - margin, mean + margin)
