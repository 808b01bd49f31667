"""The players that a run's record has scores of: its own models, and its baselines."""

import math
from dataclasses import dataclass

from vecmask.config.objective import REWARD
from vecmask.evaluation.statistics import Estimate
from vecmask.runs.record import Record


@dataclass(frozen=True)
class PlayerScores:
    """:param measures: the means that it has, each with its interval over the episodes
    :param versus_first: on the objective, its paired difference from the final model
    """

    name: str
    measures: dict[str, Estimate]
    versus_first: Estimate | None = None

    @classmethod
    def of(cls, name: str, summary: Record) -> "PlayerScores":
        """The inverse of `summary_of`."""
        means, paired = (
            {REWARD: summary["mean_reward"], **summary["metrics"]},
            summary.get("versus_first", {}),
        )
        estimates = {key: _estimate(mean, *summary["intervals"][key]) for key, mean in means.items()}
        difference = _estimate(*(paired.get(key) for key in ("difference", "low", "high")))
        return cls(str(name), {key: one for key, one in estimates.items() if one}, difference)


def _estimate(value: float | None, low: float | None, high: float | None) -> Estimate | None:
    if value is None or not math.isfinite(value):
        return None
    return (
        Estimate(float(value)) if low is None or high is None else Estimate(*map(float, (value, low, high)))
    )
