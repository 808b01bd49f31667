"""Scores as text: each with its 95% interval, and players side by side."""

from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np
from rich.cells import cell_len, set_cell_size

from vecmask.config.run_config import Objective
from vecmask.display.output import say
from vecmask.errors import counted
from vecmask.play.episodes import Evaluation
from vecmask.play.verdicts import FEWEST_FOR_A_VERDICT, Comparison, Estimate, Paired, Scores, Verdict

if TYPE_CHECKING:
    from vecmask.reports.groups import Ranking


def _mean(scores: Scores, measure: str) -> str:
    known = int(np.count_nonzero(~np.isnan(scores.measures[measure])))
    if known == len(scores):
        return str(scores.estimate(measure))
    if known == 0:
        return "in no episode"
    return f"{scores.estimate(measure)} in {known} of {len(scores)}"


def _illegal(scores: Scores) -> str:
    if not scores.illegal_actions:
        return ""
    return counted(scores.illegal_actions, "illegal action")


def means(scores: Scores) -> str:
    """Return each measure's mean with its interval, and any illegal actions."""
    texts = [f"{measure} {_mean(scores, measure)}" for measure in scores.measures]
    return ", ".join(filter(None, [*texts, _illegal(scores)]))


def seats(result: Evaluation) -> Iterator[str]:
    for seat, counts in result.by_seat.items():
        yield f"{seat}: " + ", ".join(f"{count} {name}" for name, count in counts.items())


def table(players: Mapping[str, Scores]) -> Iterator[str]:
    measures = list(next(iter(players.values())).measures)
    rows = [["", *measures, ""]]
    for name, scores in players.items():
        rows.append([name, *(_mean(scores, measure) for measure in measures), _illegal(scores)])
    return aligned(rows)


def aligned(rows: list[list[str]]) -> Iterator[str]:
    """Align columns by what a terminal shows, where a character such as 世 takes two cells."""
    widths = [max(map(cell_len, column)) for column in zip(*rows, strict=True)]
    return ("   ".join(map(set_cell_size, row, widths)).rstrip() for row in rows)


def verdict(ours: Scores, name: str, theirs: Scores, objective: Objective) -> str:
    """Return the end of a sentence about `ours`: "beats spt by 3.20 [1.10, 5.30] (3.0%)"."""
    paired = Paired.of(ours, theirs, objective)
    if paired.verdict in (Verdict.BEATS, Verdict.LOSES):
        return _decided(paired, ours, name, theirs)
    if paired.verdict == Verdict.TIES:
        return f"ties with {name}"
    if paired.verdict == Verdict.OPEN:
        return f"is not clearly better or worse than {name}: the difference is {paired.difference}"
    if paired.verdict == Verdict.UNPAIRED:
        reason = "they did not meet the same instances"
    elif paired.verdict == Verdict.TOO_FEW:
        reason = f"that takes {FEWEST_FOR_A_VERDICT} episodes. On {len(ours)} the difference is "
        reason += str(paired.difference)
    else:
        flaws = [_flaw("it", ours, objective), _flaw(name, theirs, objective)]
        reason = ", and ".join(filter(None, flaws))
    return f"has no verdict against {name}: {reason}"


def _flaw(name: str, scores: Scores, objective: Objective) -> str:
    """Return why a player can beat nobody, if it cannot."""
    if scores.lacking(objective):
        return f"{name} has no {objective.measure} in {scores.lacking(objective)} of {len(scores)} episodes"
    if scores.illegal_actions:
        return f"{name} took {_illegal(scores)}"
    return ""


def _decided(paired: Paired, ours: Scores, name: str, theirs: Scores) -> str:
    objective = paired.objective
    value, low, high = paired.difference
    if paired.verdict == Verdict.BEATS:
        sentence = f"beats {name}"
        losers_flaw = _flaw(name, theirs, objective)
    else:
        sentence = f"loses to {name}"
        losers_flaw = _flaw("it", ours, objective)
    is_lacking = bool(ours.lacking(objective) or theirs.lacking(objective))
    if low is not None and high is not None:
        sentence += f" by {Estimate(abs(value), *sorted([abs(low), abs(high)]))}"
    elif not is_lacking:
        sentence += f" by {Estimate(abs(value))}"
    if is_lacking:
        return f"{sentence}, and {losers_flaw}"
    base = abs(theirs.estimate(objective.measure).value)
    if abs(value) < base:
        sentence += f" ({abs(value) / base:.1%})"
    return sentence


def comparison(result: Comparison) -> Iterator[str]:
    """Yield a table, and a sentence for the first player against each other."""
    yield from table(result.players)
    (first, ours), *others = result.players.items()
    objective = result.objective
    for name, theirs in others:
        paired = Paired.of(ours, theirs, objective)
        sentence = f"On {objective.measure}, {first} {verdict(ours, name, theirs, objective)}"
        if paired.verdict in (Verdict.UNPAIRED, Verdict.ILLEGAL_ACTIONS):
            yield f"{sentence}."
        else:
            yield f"{sentence}; wins {paired.wins}, losses {paired.losses}, ties {paired.ties}."


def show_rankings(rankings: Sequence["Ranking"]) -> None:
    """Print the report's tables."""
    for ranking in rankings:
        say(f"{ranking.title}, by {ranking.objective}, with 95% intervals", "bold")
        header, *lines = aligned(_rows_of(ranking))
        say(f"  {header}", "dim")
        for line in lines:
            say(f"  {line}")
        for group in ranking.groups:
            if group.diagnoses:
                say(f"  diagnosed in {group.label}: {group.diagnoses}", "yellow")


def _rows_of(ranking: "Ranking") -> list[list[str]]:
    def row(label: str, measures: Mapping[str, Estimate], basis: str, flaws: str) -> list[str]:
        if flaws:
            basis += f" ({flaws})"
        return [label, *(str(measures.get(name, "")) for name in ranking.measures), basis.lstrip()]

    rows = [["", *ranking.measures, "mean of"]]
    for group in ranking.groups:
        basis = group.basis
        if group.unfinished:
            basis += f" + {len(group.unfinished)} unfinished"
        if group.stop_reasons:
            basis += f" (ended by {group.stop_reasons})"
        rows.append(row(group.label, group.measures, basis, group.flaws))
    for baseline in ranking.baselines:
        rows.append(row(f"baseline {baseline.label}", baseline.measures, baseline.basis, baseline.flaws))
    return rows
