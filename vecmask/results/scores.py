"""The players that a run's record has scores of: its own models, and its baselines."""

import math
from dataclasses import dataclass

from vecmask.config.run_config import REWARD
from vecmask.errors import counted
from vecmask.evaluation.statistics import Estimate
from vecmask.runs.record import Record


@dataclass(frozen=True)
class PlayerScores:
    """:param measures: the means that it has, each with its interval over the episodes
    :param versus_first: on the objective, its paired difference from the final model
    :param verdict: a `Verdict` from its own side, where the run has recorded one
    :param lacking: the episodes that have no number for the objective
    """

    name: str
    measures: dict[str, Estimate]
    versus_first: Estimate | None = None
    verdict: str = ""
    illegal_actions: int = 0
    lacking: int = 0

    @property
    def flaws(self) -> str:
        """What keeps it from beating anybody, in words."""
        return describe_flaws(self.illegal_actions, self.lacking)

    @classmethod
    def of(cls, name: str, summary: Record) -> "PlayerScores":
        """The inverse of `summary_of`."""
        means, paired = (
            {REWARD: summary["mean_reward"], **summary["metrics"]},
            summary.get("versus_first", {}),
        )
        estimates = {key: _estimate(mean, *summary["intervals"][key]) for key, mean in means.items()}
        difference = _estimate(*(paired.get(key) for key in ("difference", "low", "high")))
        return cls(
            str(name),
            {key: estimate for key, estimate in estimates.items() if estimate},
            difference,
            str(paired.get("verdict", "")),
            int(summary.get("illegal_actions", 0)),
            int(summary.get("episodes_without_objective", 0)),
        )


def describe_flaws(illegal_actions: int, lacking: int) -> str:
    flaws = []
    if illegal_actions:
        flaws.append(counted(illegal_actions, "illegal action"))
    if lacking:
        flaws.append(f"{counted(lacking, 'episode')} without the objective")
    return ", ".join(flaws)


def _estimate(value: float | None, low: float | None, high: float | None) -> Estimate | None:
    if value is None or not math.isfinite(value):
        return None
    return (
        Estimate(float(value)) if low is None or high is None else Estimate(*map(float, (value, low, high)))
    )
