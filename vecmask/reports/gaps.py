"""The report's table for the `test_instances`: a row for each group of runs, and for each baseline."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from vecmask.play.verdicts import Estimate, mean_of, spell_or_dash
from vecmask.run.summary import BenchmarkScores, RunSummary


@dataclass(frozen=True)
class GapRow:
    """One player's scores, with one entry for each seed. A mean is NaN if any seed lacks it."""

    label: str
    seeds: list[BenchmarkScores]
    is_baseline: bool = False

    @property
    def overall(self) -> Estimate:
        return _across(scores.overall for scores in self.seeds)

    @property
    def by_group(self) -> dict[str, float]:
        return {
            group: _across(scores.by_group[group] for scores in self.seeds).value
            for group in self.seeds[0].by_group
        }

    @property
    def by_name(self) -> dict[str, float]:
        return {
            name: _across(scores.by_name[name] for scores in self.seeds).value
            for name in self.seeds[0].by_name
        }

    @property
    def seconds(self) -> float:
        return _across(scores.seconds for scores in self.seeds).value

    def as_columns(self) -> dict[str, Any]:
        """Return its columns of the report's CSV and JSON."""
        kind = "mean_gap" if self.seeds[0].are_gaps else "mean"
        columns = {f"test/{kind}": self.overall.value, "test/seconds": self.seconds}
        columns |= {f"test/group/{group}/{kind}": value for group, value in self.by_group.items()}
        columns |= {f"test/name/{name}/{kind}": value for name, value in self.by_name.items()}
        return {name: None if np.isnan(value) else value for name, value in columns.items()}


def _across(values: Iterable[float | None]) -> Estimate:
    scores = np.array(list(values), float)
    return Estimate(np.nan) if np.isnan(scores).any() else mean_of(scores)


@dataclass(frozen=True)
class GapTable:
    """The rows of those runs of a ranking that have the very same test instances."""

    rows: list[GapRow]
    measure: str
    remarks: list[str]

    @property
    def _first(self) -> BenchmarkScores:
        return self.rows[0].seeds[0]

    @property
    def title(self) -> str:
        what = "Gap to the reference" if self._first.are_gaps else f"Mean {self.measure}"
        return f"{what}, on {len(self._first.by_name)} test instances"

    def _cell(self, value: float) -> str:
        return spell_or_dash(value, "%" if self._first.are_gaps else "")

    def by_group(self) -> list[list[str]]:
        """Return a header, and a row for each player. An interval is over the seeds."""
        cells = [["", *self._first.by_group, "all", "CPU s each"]]
        for row in self.rows:
            value, low, high = row.overall
            overall = self._cell(value)
            if low is not None and high is not None:
                overall += f" [{self._cell(low)}, {self._cell(high)}]"
            label = f"baseline {row.label}" if row.is_baseline else row.label
            cells.append(
                [label, *map(self._cell, row.by_group.values()), overall, spell_or_dash(row.seconds)]
            )
        return cells

    def by_name(self) -> list[list[str]]:
        """Return a header, and a row for each instance."""
        columns = [row.by_name for row in self.rows]
        cells = [[name, *(self._cell(column[name]) for column in columns)] for name in self._first.by_name]
        return [["", *(row.label for row in self.rows)], *cells]


def gap_tables(runs_by_label: dict[str, list[RunSummary]]) -> Iterator[GapTable]:
    """Yield a table for each set of test instances that any of these runs has played."""
    by_instances: dict[str, dict[str, list[RunSummary]]] = defaultdict(lambda: defaultdict(list))
    for label, runs in runs_by_label.items():
        for run in runs:
            if run.test:
                instances = run.record["config"]["test_instances"]
                by_instances[str(sorted(instances.items()))][label].append(run)
    for by_label in by_instances.values():
        rows = [GapRow(label, [run.test[0] for run in runs]) for label, runs in by_label.items()]
        baselines: dict[tuple[str, float | None], GapRow] = {}
        remarks: list[str] = []
        for label, runs in by_label.items():
            played = _baselines_in(runs)
            for player in played:
                row = GapRow(player.name, [player], is_baseline=True)
                baselines.setdefault((player.name, player.overall), row)
            losses = Counter((player.name, group) for player in played for group in player.behind_in)
            for (name, group), count in losses.items():
                remarks.append(f"{label} is behind {name} in {group}, in {count} of {len(runs)} runs.")
        measure = next(iter(by_label.values()))[0].objective.measure
        yield GapTable([*rows, *baselines.values()], measure, remarks)


def _baselines_in(runs: list[RunSummary]) -> list[BenchmarkScores]:
    return [player for run in runs for player in run.test if player.name in run.record.get("baselines", ())]
