"""Runs that differ only in their seed, taken together."""

import json
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from vecmask.evaluation.statistics import Estimate, half_width, mean_of
from vecmask.results.reading import POINTS, Run
from vecmask.runs.record import ACTIVITIES

_LONGEST_LABEL = 70


@dataclass
class Group:
    """Runs of one algorithm, env and settings. Unfinished ones enter no score and no mean curve.

    :param differences: its value for each setting in which the env's groups differ
    """

    runs: list[Run]
    label: str = ""
    differences: dict[str, str] = field(default_factory=dict)

    @cached_property
    def finished(self) -> list[Run]:
        """One run for each seed: two with one seed are one sample, not two."""
        repeated = {run.path for run, _ in self.repeats}
        return [run for run in self.runs if run.status == "finished" and run.path not in repeated]

    @cached_property
    def repeats(self) -> list[tuple[Run, Run]]:
        """Each finished run that is left out, and the one that counts for it: the newest with a score."""
        runs = [run for run in self.runs if run.status == "finished" and run.seed is not None]
        runs.sort(key=lambda run: (run.scored_by == "evaluation", run.score is not None, run.number))
        counted = {run.seed: run for run in runs}
        return [(run, counted[run.seed]) for run in runs if run is not counted[run.seed]]

    @property
    def unfinished(self) -> list[Run]:
        return [run for run in self.runs if run.status != "finished"]

    @cached_property
    def scored(self) -> list[Run]:
        """The runs that enter the score: those with an evaluation, or else those with a training reward."""
        runs = [run for run in self.finished if run.score is not None and np.isfinite(run.score)]
        return [run for run in runs if run.scored_by == "evaluation"] or runs

    @cached_property
    def score(self) -> Estimate | None:
        return mean_of([run.score or 0.0 for run in self.scored]) if self.scored else None

    @property
    def time_shares(self) -> dict[str, float]:
        totals = {name: sum(run.time.get(name, 0) for run in self.runs) for name in ACTIVITIES}
        return shares_of(totals)

    def curve(self, name: str) -> tuple[np.ndarray, ...] | None:
        """Where all the seeds have points: x, their mean, and the two ends of its 95% interval."""
        curves = [run.curves[name] for run in self.finished if name in run.curves]
        if not curves:
            return None
        ends = [x[-1] for x, _ in curves]
        first, last = max(x[0] for x, _ in curves), min(ends)
        grid = np.linspace(first, last, POINTS) if first < last else np.array([np.mean(ends)])
        values = np.array([np.interp(grid, x, y) for x, y in curves])
        mean, margin = values.mean(0), half_width(values) if len(curves) > 1 else 0
        # With few seeds the interval reaches far past any reward that was ever seen, and flattens the plot.
        return grid, mean, *np.clip([mean - margin, mean + margin], values.min(), values.max())

    def as_row(self) -> dict[str, Any]:
        first, score = self.runs[0], self.score or Estimate(np.nan)
        return {
            "env": first.env,
            "algo": first.algo,
            "group": self.label,
            "runs": len(self.scored),
            "unfinished": len(self.unfinished),
            "iqm": score.value if self.score else None,
            "iqm_low": score.low,
            "iqm_high": score.high,
            "mean": _mean(run.score for run in self.scored),
            "scored_by": self.scored[0].scored_by if self.scored else None,
            "steps": _mean(run.steps for run in self.finished),
            "seconds": _mean(run.seconds for run in self.finished),
            "legal_share": _mean(run.legal_share for run in self.runs),
            **{f"{name}_share": self.time_shares.get(name) for name in ACTIVITIES},
        }


def shares_of(seconds: dict[str, float]) -> dict[str, float]:
    total = sum(seconds.values())
    return {name: seconds.get(name, 0) / total for name in ACTIVITIES} if total > 0 else {}


def _mean(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return float(np.mean(known)) if known else None


def _spell(value: object) -> str:
    """A setting's value as text, the same for 1e5 and 100000."""
    value = int(value) if isinstance(value, float) and value.is_integer() else value
    return value if isinstance(value, str) else json.dumps(value, sort_keys=True, ensure_ascii=False)


def group_by_env(runs: Iterable[Run]) -> dict[str, list[Group]]:
    """Each env's groups, the best first."""
    found: dict[str, dict[tuple, list[Run]]] = defaultdict(lambda: defaultdict(list))
    for run in runs:
        settings = frozenset((key, _spell(value)) for key, value in run.settings.items())
        found[run.env][run.algo, settings].append(run)
    return {env: _labelled(found[env]) for env in sorted(found)}


def _labelled(runs_by_settings: dict[tuple, list[Run]]) -> list[Group]:
    groups = []
    varied = _varied([pairs for _, pairs in runs_by_settings])
    for number, ((algo, pairs), runs) in enumerate(runs_by_settings.items(), start=1):
        # The label has only what tells it from the other groups of its algorithm.
        own, siblings = dict(pairs), [others for name, others in runs_by_settings if name == algo]
        label = " ".join([algo, *(f"{key}:{own[key]}" for key in _varied(siblings) if key in own)])
        label = label if len(label) <= _LONGEST_LABEL else f"{algo}, group {number}"
        groups.append(Group(runs, label, {key: own.get(key, "") for key in varied}))
    return sorted(groups, key=lambda group: -group.score.value if group.score else np.inf)


def _varied(settings: list[frozenset[tuple[str, str]]]) -> list[str]:
    return sorted({key for key, _ in frozenset.union(*settings) - frozenset.intersection(*settings)})
