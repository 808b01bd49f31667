"""Compare players on the same instances, episode by episode. Pairing takes out the instances' own spread."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from vecmask.config.objective import REWARD, Objective
from vecmask.evaluation.results import Evaluation, Measures
from vecmask.evaluation.statistics import Estimate, mean_of

_COLUMNS = ("player", "episode", "seed", "length", "success", "seat", "outcome", "cut_off")


def score_of(measures: Mapping[str, Any], objective: Objective) -> float:
    """The objective's mean. NaN if an episode lacks it: finishing only the easy ones must not rank first."""
    return float(np.mean(measures.get(objective.measure, math.nan)))


class Paired(NamedTuple):
    """One player against another on the objective. `difference` is the first's values less the second's."""

    objective: Objective
    difference: Estimate
    wins: int
    losses: int
    ties: int

    @classmethod
    def of(cls, ours: Measures, theirs: Measures, objective: Objective) -> "Paired":
        """An episode that lacks the measure loses to one that has it, and has no part in the difference."""
        own, other = ours[objective.measure], theirs[objective.measure]
        a, b = (np.nan_to_num(objective.sign * values, nan=-np.inf) for values in (own, other))
        is_tie = np.isclose(a, b, rtol=1e-9, atol=1e-12)
        counts = (int(flags.sum()) for flags in ((a > b) & ~is_tie, (a < b) & ~is_tie, is_tie))
        return cls(objective, mean_of(own - other), *counts)

    @property
    def verdict(self) -> int:
        """1 if the first is better, -1 if it is worse, and 0 if the interval leaves that open."""
        _, low, high = self.difference
        return 0 if low is None or high is None else self.objective.sign * ((low > 0) - (high < 0))

    def as_json(self) -> dict[str, Any]:
        difference, low, high = map(_finite, self.difference)
        counts = {"wins": self.wins, "losses": self.losses, "ties": self.ties}
        return {
            "measure": self.objective.measure,
            "difference": difference,
            "low": low,
            "high": high,
        } | counts


def summary_of(measures: Measures) -> dict[str, Any]:
    """One player's means and their intervals, as JSON."""
    estimates = {name: list(map(_finite, mean_of(values))) for name, values in measures.items()}
    return {
        "mean_reward": estimates[REWARD][0],
        "metrics": {name: mean for name, (mean, _, _) in estimates.items() if name != REWARD},
        "intervals": {name: interval for name, (_, *interval) in estimates.items()},
    }


def comparison_of(players: Mapping[str, Measures], objective: Objective) -> dict[str, Any]:
    """As JSON. Each player's `versus_first` is from its own side, so the first's is all ties."""
    first = next(iter(players.values()))
    rows = [
        {"name": name, **summary_of(own), "versus_first": Paired.of(own, first, objective).as_json()}
        for name, own in players.items()
    ]
    return {"objective": str(objective), "n_episodes": len(first[REWARD]), "players": rows}


@dataclass(frozen=True)
class Comparison:
    """Players' evaluations on the same instances, by name."""

    players: Mapping[str, Evaluation]
    objective: Objective

    @property
    def measures(self) -> dict[str, Measures]:
        return {name: own.measures for name, own in self.players.items()}

    def as_json(self) -> dict[str, Any]:
        result = comparison_of(self.measures, self.objective)
        for row, own in zip(result["players"], self.players.values(), strict=True):
            row |= {"illegal_actions": own.illegal_actions} | (
                {"by_seat": own.by_seat} if own.by_seat else {}
            )
            row["episodes"] = list(_episodes_of(own))
        return result

    def rows(self) -> list[dict[str, Any]]:
        """One for each player and episode. A metric with the name of another column gets a prefix."""
        rows = []
        for name, own in self.players.items():
            for episode in _episodes_of(own):
                metrics = episode.pop("metrics")
                columns = {f"metrics/{key}" if key in _COLUMNS else key: one for key, one in metrics.items()}
                rows.append({"player": name, **episode, **columns})
        return rows


def _episodes_of(result: Evaluation) -> Iterator[dict[str, Any]]:
    for number, one in enumerate(result.episodes):
        row = {"episode": number, "seed": one.seed, "reward": _finite(one.reward), "length": one.length}
        rare = {
            "success": one.success,
            "seat": one.seat,
            "outcome": one.outcome,
            "cut_off": one.cut_off or None,
        }
        metrics = {name: _finite(value) for name, value in one.metrics.items()}
        yield {**row, "metrics": metrics, **{key: value for key, value in rare.items() if value is not None}}


def _finite(value: float | None) -> float | None:
    return value if value is not None and math.isfinite(value) else None
