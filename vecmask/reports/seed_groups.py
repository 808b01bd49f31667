"""The rows of the report: runs that differ only in their seed, taken together, and their baselines."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from vecmask.config.run_config import REWARD, Objective
from vecmask.errors import counted
from vecmask.play.standings import Flaws, verdicts_on
from vecmask.play.verdicts import Estimate, half_width, mean_of, spell
from vecmask.reports.gaps import GapTable, gap_tables
from vecmask.run.curves import POINTS
from vecmask.run.record import ACTIVITIES
from vecmask.run.summary import PlayerScores, RunSummary


@dataclass
class Group:
    """Runs of one name, algorithm, env and settings. Unfinished ones enter no score and no mean curve.

    :param differences: its value for each setting in which the env's groups differ
    """

    runs: list[RunSummary]
    label: str = ""
    differences: dict[str, str] = field(default_factory=dict)

    @cached_property
    def finished(self) -> list[RunSummary]:
        """One run for each seed: two with one seed are one sample, not two."""
        repeated = {run.path for run, _ in self.repeats}
        return [run for run in self.runs if run.status == "finished" and run.path not in repeated]

    @cached_property
    def repeats(self) -> list[tuple[RunSummary, RunSummary]]:
        """Each finished run that is left out, and the one that counts for it: the newest with a score."""
        runs = [run for run in self.runs if run.status == "finished" and run.seed is not None]
        runs.sort(key=lambda run: (run.scored_by == "evaluation", run.score is not None, run.folder.number))
        newest = {run.seed: run for run in runs}
        return [(run, newest[run.seed]) for run in runs if run is not newest[run.seed]]

    @property
    def unfinished(self) -> list[RunSummary]:
        return [run for run in self.runs if run.status != "finished"]

    @cached_property
    def scored(self) -> list[RunSummary]:
        """The runs that enter the score: those with an evaluation, or else those with a training reward."""
        runs = [run for run in self.finished if run.score is not None and np.isfinite(run.score)]
        return [run for run in runs if run.scored_by == "evaluation"] or runs

    @property
    def objective(self) -> Objective:
        return self.runs[0].objective

    @cached_property
    def across_seeds(self) -> dict[str, Estimate]:
        """Each measure's mean over the runs that have it."""
        values = defaultdict(list)
        for run in self.scored:
            for name, mean in run.means.items():
                values[name].append(mean)
        return {name: mean_of(means) for name, means in values.items()}

    @property
    def score(self) -> Estimate | None:
        return self.across_seeds.get(self.objective.measure)

    @property
    def lone_run(self) -> RunSummary | None:
        """The only scored run, if it has held-out episodes. Those give an interval where no seeds do."""
        if len(self.scored) == 1 and self.scored[0].held_out:
            return self.scored[0]
        return None

    @property
    def measures(self) -> dict[str, Estimate]:
        """The means that the report shows. `basis` says what they are means of."""
        if self.lone_run:
            return self.lone_run.held_out[0].measures
        return self.across_seeds

    @property
    def basis(self) -> str:
        if self.lone_run:
            return _held_out(self.lone_run)
        sources = {_source_of_score(run) for run in self.scored}
        if not sources:
            return ""
        return counted(len(self.scored), sources.pop() if len(sources) == 1 else "score")

    @property
    def flaws(self) -> Flaws:
        """Those of its runs' final models."""
        return Flaws.total(run.flaws for run in self.finished)

    @property
    def stop_reasons(self) -> str:
        return _tallied(run.stop_reason.partition(":")[0] for run in self.finished if run.stop_reason)

    @property
    def diagnoses(self) -> str:
        return _tallied(
            diagnosis.check for run in self.runs for diagnosis in run.diagnoses if diagnosis.holds
        )

    @property
    def time_shares(self) -> dict[str, float]:
        totals = {name: sum(run.time.get(name, 0) for run in self.runs) for name in ACTIVITIES}
        return shares_of(totals)

    def curve(self, name: str) -> tuple[np.ndarray, ...] | None:
        """Return x, the seeds' mean and the ends of its 95% interval, where all the seeds have points."""
        curves = [run.curves[name] for run in self.finished if name in run.curves]
        if not curves:
            return None
        ends = [x[-1] for x, _ in curves]
        first, last = max(x[0] for x, _ in curves), min(ends)
        grid = np.linspace(first, last, POINTS) if first < last else np.array([np.mean(ends)])
        values = np.array([np.interp(grid, x, y) for x, y in curves])
        mean = values.mean(0)
        margin = half_width(values) if len(curves) > 1 else 0
        # With few seeds the interval reaches far past any value that was ever seen, and flattens the plot.
        return grid, mean, *np.clip([mean - margin, mean + margin], values.min(), values.max())

    def as_row(self) -> dict[str, Any]:
        first = self.runs[0]
        return {
            "env": first.env,
            "algo": first.algo,
            "group": self.label,
            "name": first.name,
            "kind": "group",
            "objective": str(self.objective),
            "runs": len(self.scored),
            "unfinished": len(self.unfinished),
            **_score_columns(self.score),
            **_measure_columns(self.measures),
            "basis": self.basis,
            "illegal_actions": self.flaws.illegal_actions,
            "episodes_without_objective": self.flaws.lacking,
            "stop_reasons": self.stop_reasons,
            "diagnoses": self.diagnoses,
            "scored_by": self.scored[0].scored_by if self.scored else None,
            "steps": _mean(run.steps for run in self.finished),
            "seconds": _mean(run.seconds for run in self.finished),
            "legal_share": _mean(run.legal_share for run in self.runs),
            **{f"{name}_share": self.time_shares.get(name) for name in ACTIVITIES},
        }


@dataclass(frozen=True)
class Baseline:
    """A row beside the groups'. Like theirs, it is on the held-out instances once a run has played those."""

    label: str
    measures: dict[str, Estimate]
    basis: str
    run: RunSummary
    lacking: int = 0

    @property
    def flaws(self) -> Flaws:
        return Flaws(lacking=self.lacking)

    def as_row(self) -> dict[str, Any]:
        objective = self.run.objective
        return {
            "env": self.run.env,
            "group": self.label,
            "kind": "baseline",
            "objective": str(objective),
            **_score_columns(self.measures.get(objective.measure)),
            **_measure_columns(self.measures),
            "basis": self.basis,
            "episodes_without_objective": self.lacking,
        }


@dataclass(frozen=True)
class Ranking:
    """Groups whose scores are of one thing, and so can be compared. It is one table of the report."""

    title: str
    groups: list[Group]

    @classmethod
    def of(cls, title: str, groups: Iterable[Group]) -> "Ranking":
        """Put the best first, and those with illegal actions or unscored episodes last."""
        return cls(title, sorted(groups, key=lambda group: _place(group.score, group.objective, group.flaws)))

    @property
    def objective(self) -> Objective:
        return self.groups[0].objective

    @property
    def runs(self) -> list[RunSummary]:
        return [run for group in self.groups for run in group.runs]

    @cached_property
    def measures(self) -> list[str]:
        """The names of the measures, the objective's first."""
        metrics = [name for run in self.runs for name in run.metrics]
        return list(dict.fromkeys([self.objective.measure, REWARD, *metrics]))

    @cached_property
    def baselines(self) -> list[Baseline]:
        """The baselines' rows, the best first."""
        candidates = [run for run in self.runs if run.baselines]
        played = []
        for run in [run for run in candidates if run.held_out] or candidates:
            held_out = {player.name: player for player in run.held_out}
            played += [(held_out.get(player.name, player), run) for player in run.baselines]
        rows = []
        for label, (player, run) in _distinct(played).items():
            basis = _held_out(run) if run.held_out else "the run's instances"
            rows.append(Baseline(label, player.measures, basis, run, player.lacking))
        measure = self.objective.measure
        return sorted(rows, key=lambda row: _place(row.measures.get(measure), self.objective, row.flaws))

    @property
    def baseline_lines(self) -> dict[str, PlayerScores]:
        """The baselines' scores on the instances of the evaluation curves, by label."""
        played = [(player, run) for run in self.runs for player in run.baselines]
        return {label: player for label, (player, _) in _distinct(played).items()}

    @cached_property
    def gap_tables(self) -> list[GapTable]:
        return list(gap_tables({group.label: group.finished for group in self.groups}))

    def verdicts(self) -> Iterator[str]:
        """Yield what the table shows: who is first, whether that is clear, and if it beats the baselines."""
        scored = [group for group in self.groups if group.score is not None]
        if not scored:
            yield "No run has a final score yet."
            return
        first = scored[0]
        measure = self.objective.measure
        score = f"a mean {measure} of {first.measures[measure]} over {first.basis}"
        if len(first.scored) < len(first.finished):
            score += f". Only {len(first.scored)} of its {len(first.finished)} seeds have a score"
        if first.flaws:
            score += f", with {first.flaws} in all"
        if len(scored) == 1:
            yield f"{first.label} has {score}."
        else:
            yield f"{first.label} ranks first of {len(scored)} by {self.objective}, with {score}."
        yield from verdicts_on("it", [run.standings for run in first.finished])
        if len(scored) > 1:
            yield _lead_of(first, scored[1])

    def as_rows(self) -> list[dict[str, object]]:
        gaps = {
            (row.label, row.is_baseline): row.as_columns() for table in self.gap_tables for row in table.rows
        }
        rows = []
        for group in self.groups:
            settings = {f"setting_{key}": value for key, value in group.differences.items()}
            rows.append(
                group.as_row() | {"ranking": self.title} | settings | gaps.get((group.label, False), {})
            )
        for baseline in self.baselines:
            rows.append(baseline.as_row() | {"ranking": self.title} | gaps.get((baseline.label, True), {}))
        return rows


def _lead_of(first: Group, second: Group) -> str:
    """Say whether other seeds would keep the first two groups in this order."""
    assert first.score is not None
    assert second.score is not None
    if second.flaws:
        return f"The next is {second.label}, which has {second.flaws}."
    if len({run.scored_by for run in first.scored + second.scored}) > 1:
        return f"The next is {second.label}. One has only training scores, so the two cannot be compared."
    lead = abs(first.score.value - second.score.value)
    if lead == 0:
        return f"It ties with {second.label}."
    if min(len(first.scored), len(second.scored)) == 1:
        return f"It leads {second.label} by {spell(lead)}. That may be luck: it takes several seeds of each."
    # Each margin has the t of its own seeds, so the interval holds however unlike their spreads are.
    difference = Estimate.around(lead, math.hypot(first.score.margin, second.score.margin))
    if difference.margin == 0:
        return f"It leads {second.label} by {spell(lead)}, and the seeds of each all score the same."
    if lead > difference.margin:
        return f"It is clearly ahead of the next, {second.label}, by {difference} over the seeds."
    return f"It is not clearly ahead of the next, {second.label}: its lead is {difference} over the seeds."


def _distinct(played: list[tuple[PlayerScores, RunSummary]]) -> dict[str, tuple[PlayerScores, RunSummary]]:
    """Return each baseline once, by label. Where runs disagree on its score, the label says whose it is."""
    first: dict[tuple[str, ...], tuple[PlayerScores, RunSummary]] = {}
    for player, run in played:
        scores = [str(player.measures.get(name)) for name in (REWARD, run.objective.measure)]
        first.setdefault((player.name, *scores), (player, run))
    counts = Counter(name for name, *_ in first)
    by_label = {}
    for player, run in first.values():
        label = player.name
        if counts[player.name] > 1:
            label += f", in {run.algo}/{run.path.name}"
        if label in by_label:
            label = f"{player.name}, in {run.path}"
        by_label[label] = player, run
    return by_label


def _held_out(run: RunSummary) -> str:
    instances = run.record["held_out"]["instances"]
    if "held-out" not in instances:
        return instances
    which = "episode of eval_options" if run.settings.get("eval_options") else "held-out episode"
    return counted(run.held_out_episodes, which)


def _source_of_score(run: RunSummary) -> str:
    if run.held_out:  # The user's own instances have picked its best model too.
        return "held-out score" if "held-out" in _held_out(run) else "final score"
    return "last evaluation" if run.scored_by == "evaluation" else "training score"


def _tallied(names: Iterable[str]) -> str:
    return ", ".join(
        f"{name} ({count} runs)" if count > 1 else name for name, count in Counter(names).items()
    )


def _score_columns(score: Estimate | None) -> dict[str, float | None]:
    if score is None:
        return {"mean": None, "mean_low": None, "mean_high": None}
    return {"mean": score.value, "mean_low": score.low, "mean_high": score.high}


def _measure_columns(measures: dict[str, Estimate]) -> dict[str, float | None]:
    """Return each measure's columns, named with a slash so that no metric takes another's."""
    return {
        f"{name}/{part}": value
        for name, estimate in measures.items()
        for part, value in zip(("mean", "low", "high"), estimate, strict=True)
    }


def _place(score: Estimate | None, objective: Objective, flaws: Flaws) -> tuple[bool, float]:
    """Return the key by which a row is sorted."""
    if score is None:
        return bool(flaws), np.inf
    return bool(flaws), -objective.sign * score.value


def shares_of(seconds: dict[str, float]) -> dict[str, float]:
    total = sum(seconds.values())
    if total <= 0:
        return {}
    return {name: seconds.get(name, 0) / total for name in ACTIVITIES}


def _mean(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return float(np.mean(known)) if known else None
