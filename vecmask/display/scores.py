"""Scores as text: each with its 95% interval, and players side by side."""

from collections.abc import Iterator, Mapping

import numpy as np
from rich.cells import cell_len, set_cell_size

from vecmask.config.objective import Objective
from vecmask.evaluation.comparison import Paired
from vecmask.evaluation.results import Evaluation, Measures
from vecmask.evaluation.statistics import Estimate, mean_of


def _mean(values: np.ndarray) -> str:
    known = int((~np.isnan(values)).sum())
    if known == len(values):
        return str(mean_of(values))
    return f"{mean_of(values)} in {known} of {len(values)}" if known else "in no episode"


def means(measures: Measures) -> str:
    return ", ".join(f"{name} {_mean(values)}" for name, values in measures.items())


def seats(result: Evaluation) -> Iterator[str]:
    for seat, counts in result.by_seat.items():
        yield f"{seat}: " + ", ".join(f"{count} {name}" for name, count in counts.items())


def table(players: Mapping[str, Measures]) -> Iterator[str]:
    names = list(next(iter(players.values())))
    rows = [["", *names], *([name, *(_mean(own[key]) for key in names)] for name, own in players.items())]
    return aligned(rows)


def aligned(rows: list[list[str]]) -> Iterator[str]:
    """By what a terminal shows, where a character such as 世 takes two cells."""
    widths = [max(map(cell_len, column)) for column in zip(*rows, strict=True)]
    return ("   ".join(map(set_cell_size, row, widths)).rstrip() for row in rows)


def verdict(ours: Measures, name: str, theirs: Measures, objective: Objective) -> str:
    """The end of a sentence about `ours`: "beats spt by 3.20 [1.10, 5.30] (3.0%)"."""
    paired = Paired.of(ours, theirs, objective)
    value, low, high = paired.difference
    if np.isnan(value):
        return f"has no {objective.measure} to compare with that of {name}"
    if not (paired.wins or paired.losses):
        return f"ties with {name}"
    if not paired.verdict or low is None or high is None:
        return f"is not clearly better or worse than {name}: the difference is {paired.difference}"
    margin = Estimate(abs(value), *sorted([abs(low), abs(high)]))
    base = abs(mean_of(theirs[objective.measure]).value)
    share = f" ({abs(value) / base:.1%})" if abs(value) < base else ""
    return f"{'beats' if paired.verdict > 0 else 'loses to'} {name} by {margin}{share}"


def comparison(players: Mapping[str, Measures], objective: Objective) -> Iterator[str]:
    """A table, and a sentence for the first player against each other."""
    yield from table(players)
    (first, ours), *others = players.items()
    for name, theirs in others:
        paired = Paired.of(ours, theirs, objective)
        counts = f"wins {paired.wins}, losses {paired.losses}, ties {paired.ties}"
        yield f"On {objective.measure}, {first} {verdict(ours, name, theirs, objective)}; {counts}."
