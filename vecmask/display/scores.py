"""Scores as text: each with its 95% interval, and players side by side."""

import math
import shutil
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np
from rich.cells import cell_len, set_cell_size

from vecmask.config.run_config import REWARD, Objective
from vecmask.display.output import say
from vecmask.errors import counted
from vecmask.items import LinearRule
from vecmask.play.benchmark import Benchmark
from vecmask.play.comparison import Comparison
from vecmask.play.episodes import Evaluation
from vecmask.play.standings import Flaws, Standing
from vecmask.play.tournament import Tournament
from vecmask.play.verdicts import (
    Estimate,
    Scores,
    Verdict,
    score_of,
    spell,
    spell_or_dash,
)

if TYPE_CHECKING:
    from vecmask.reports.seed_groups import Ranking

_GAP = "   "
_INDENT = 2
"""The cells that stand before each line of a table."""
_WIDTH_OF_A_LOG = 120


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


def _measures_to_show(*players: Scores) -> list[str]:
    """Leave out a reward that is zero throughout, as that of an env which only reports its measures."""
    measures = list(players[0].measures)
    if len(measures) > 1 and not any(scores.measures[REWARD].any() for scores in players):
        measures.remove(REWARD)
    return measures


def means(scores: Scores) -> str:
    """Return each measure's mean with its interval, and any illegal actions."""
    texts = [f"{measure} {_mean(scores, measure)}" for measure in _measures_to_show(scores)]
    return ", ".join(filter(None, [*texts, _illegal(scores)]))


def _seats(result: Evaluation) -> Iterator[str]:
    for seat, counts in result.by_seat.items():
        yield f"{seat}: " + ", ".join(f"{count} {name}" for name, count in counts.items())


def _table(players: Mapping[str, Scores]) -> Iterator[str]:
    measures = _measures_to_show(*players.values())
    rows = [["", *measures, ""]]
    for name, scores in players.items():
        rows.append([name, *(_mean(scores, measure) for measure in measures), _illegal(scores)])
    return aligned(rows)


def aligned(rows: list[list[str]]) -> Iterator[str]:
    """Align columns by what a terminal shows, where a character such as 世 takes two cells."""
    widths = [max(map(cell_len, column)) for column in zip(*rows, strict=True)]
    return (_GAP.join(map(set_cell_size, row, widths)).rstrip() for row in rows)


def _fits_the_screen(rows: list[list[str]]) -> bool:
    screen = shutil.get_terminal_size(fallback=(_WIDTH_OF_A_LOG, 0))
    return _INDENT + max(map(cell_len, aligned(rows))) <= screen.columns


def _in_blocks(rows: list[list[str]]) -> Iterator[str]:
    """Align the columns that are not empty. Those that do not fit go on below, beside the first again."""
    first, *others = (column for column in zip(*rows, strict=True) if any(column[1:]))
    block = [[cell] for cell in first]
    for column in others:
        wider = [[*row, cell] for row, cell in zip(block, column, strict=True)]
        if len(block[0]) == 1 or _fits_the_screen(wider):
            block = wider
        else:
            yield from aligned(block)
            yield ""
            block = [list(pair) for pair in zip(first, column, strict=True)]
    yield from aligned(block)


def comparison(result: Comparison) -> Iterator[str]:
    """Yield the tables, and a sentence for the first player against each other."""
    if result.benchmark is None:
        yield from _table(result.players)
    else:
        yield from _benchmark_tables(result, result.benchmark)
    (first, ours), *others = result.players.items()
    objective = result.objective
    groups = result.benchmark.groups if result.benchmark else {}
    for name, theirs in others:
        yield f"On {objective.measure}, {first} {Standing.of(ours, name, theirs, objective).with_counts()}"
        for team in result.teams:
            if len(result.teams) == 1 or team == objective.measure:
                continue
            if not np.isnan([ours.measures[team], theirs.measures[team]]).any():
                standing = Standing.of(ours, name, theirs, Objective("max", team))
                yield f"  As {team}, it {standing.with_counts()}"
        for group, episodes in groups.items():
            standing = Standing.of(ours.among(episodes), name, theirs.among(episodes), objective)
            if len(groups) > 1 and standing.paired.is_behind:
                link = "where" if standing.paired.verdict == Verdict.LOSES else "though"
                yield f"  Its mean is behind in {group}, {link} it {standing.with_counts()}"


def _benchmark_tables(result: Comparison, benchmark: Benchmark) -> Iterator[str]:
    """Yield the tables by instance and by group. Where names make one too wide, the players get numbers."""
    labels = list(result.players)
    if not _fits_the_screen(_by_name(result, benchmark, labels)):
        labels = [f"player {number}" for number in range(1, len(labels) + 1)]
        yield from aligned([list(pair) for pair in zip(labels, result.players, strict=True)])
        yield ""
    yield from _in_blocks(_by_name(result, benchmark, labels))
    yield ""
    yield from _by_group(result, benchmark, labels)


def _by_name(result: Comparison, benchmark: Benchmark, labels: list[str]) -> list[list[str]]:
    """Return a row for each test instance, with each player's objective and its gap."""
    numbers = defaultdict(list)
    for number, instance in enumerate(benchmark.episodes):
        numbers[instance.name].append(number)
    rows = [[result.objective.measure, "group", "reference", *labels]]
    for name, episodes in numbers.items():
        instance = benchmark.episodes[episodes[0]]
        reference = "" if instance.reference is None else spell(instance.reference)
        rows.append([name, instance.group or "", reference])
        for scores in result.players.values():
            value = score_of(scores.among(episodes).measures, result.objective)
            gap = instance.gap_of(value, result.objective)
            rows[-1].append(spell_or_dash(value) + ("" if math.isnan(gap) else f" ({gap:+z.1f}%)"))
    return rows


def _by_group(result: Comparison, benchmark: Benchmark, labels: list[str]) -> Iterator[str]:
    """Yield a row for each player, with its mean gap in each group; or with no references, its objective."""
    columns = [*benchmark.groups.items(), ("all", list(range(benchmark.count)))]
    n_references = sum(bool(instance.reference) for instance in benchmark.episodes)
    heading = "mean gap" if n_references else f"mean {result.objective.measure}"
    rows = [[heading, *(group for group, _ in columns), "CPU s each", ""]]
    for label, (name, scores) in zip(labels, result.players.items(), strict=True):
        rows.append([label])
        for _, episodes in columns:
            if n_references:
                rows[-1].append(spell_or_dash(result.mean_gap(name, episodes), "%"))
            else:
                rows[-1].append(spell_or_dash(score_of(scores.among(episodes).measures, result.objective)))
        flaw = Flaws.of(scores, result.objective).as_clause("it", result.objective, len(scores))
        rows[-1] += [spell_or_dash(scores.mean_seconds), flaw]
    yield from _in_blocks(rows)
    if 0 < n_references < benchmark.count:
        left_out = counted(benchmark.count - n_references, "episode")
        yield f"The gaps leave out {left_out} whose reference is 0 or missing."


def _ratings(result: Tournament) -> Iterator[str]:
    """Yield a row for each player, with its rating, and its wins, draws and losses against each other."""
    ratings = result.ratings
    rows = [["", "", "rating", *(f"against {number}" for number in range(1, len(ratings) + 1))]]
    for number, (name, (rating, low, high)) in enumerate(ratings.items(), 1):
        results = [result.result_of(name, other) for other in ratings]
        cells = ["" if counts is None else "+{} ={} -{}".format(*counts) for counts in results]
        rows.append([str(number), name, f"{rating:z.0f} [{low:z.0f}, {high:z.0f}]", *cells])
    yield from aligned(rows)
    if any(match.is_repetitive for match in result.matches):
        yield "Some players repeat their games, which the ratings count once. Try -params opening_moves:2."
    for name in dict.fromkeys(match.first for match in result.matches if match.illegal_actions):
        yield f"{name} took illegal actions, which it is kept from only as the later player of a pair."


def linear_rule(rule: LinearRule) -> Iterator[str]:
    """Yield a row for each feature, those that sway the choice most first."""
    effects = abs(rule.weights) * rule.spreads
    rows = [["feature", "weight", "times its spread"]]
    for index in np.argsort(-effects, kind="stable"):
        rows.append([rule.names[index], f"{rule.weights[index]:+z.4g}", f"{effects[index]:.2f}"])
    yield from aligned(rows)
    if len(rule.extra_constants):
        yield "The actions that are no items have weights on the context, which the exported rule shows."


def show_comparison(env: str, result: Comparison) -> None:
    """Print the result of `vecmask evaluate`."""
    say(f"{env}, on {result.heading}", "bold")
    for line in comparison(result):
        say(f"  {line}")
    for name, evaluation in (result.evaluations or {}).items():
        for line in _seats(evaluation):
            say(f"  {name} as {line}")
        successes = evaluation.successes
        if successes:
            say(f"  {name} succeeds in {sum(successes)} of {counted(len(successes), 'episode')}.")
        if evaluation.illegal_actions:
            actions = counted(evaluation.illegal_actions, "action")
            say(f"  {name} took {actions} that the mask forbade.", "yellow")


def show_tournament(env: str, result: Tournament) -> None:
    say(f"{env}: Elo ratings with 95% intervals, and wins, draws and losses:", "bold")
    for line in _ratings(result):
        say(f"  {line}")


def show_episodes(result: Evaluation) -> None:
    """Print the result of `vecmask enjoy`. Its first three lines are the zoo's, which scripts read."""
    say(f"{len(result.episodes)} Episodes")
    say(f"Mean reward: {result.mean_reward:.2f} +/- {result.std_reward:.2f}")
    say(f"Mean episode length: {result.lengths.mean():.2f} +/- {result.lengths.std():.2f}")
    say(f"With 95% intervals: {means(Scores.of(result))}")
    for line in _seats(result):
        say(f"As {line}")
    if result.successes:
        say(f"Success rate: {sum(result.successes) / len(result.successes):.2%}")


def show_rankings(rankings: Sequence["Ranking"]) -> None:
    """Print the report's tables."""
    for ranking in rankings:
        say(f"{ranking.title}, by {ranking.objective}, with 95% intervals", "bold")
        header, *lines = aligned(_rows_of(ranking))
        say(f"  {header}", "dim")
        for line in lines:
            say(f"  {line}")
        for sentence in ranking.verdicts():
            say(f"  {sentence}")
        for group in ranking.groups:
            if group.diagnoses:
                say(f"  diagnosed in {group.label}: {group.diagnoses}", "yellow")
        for gaps in ranking.gap_tables:
            say(gaps.title, "bold")
            for line in aligned(gaps.by_group()):
                say(f"  {line}")
            for remark in gaps.remarks:
                say(f"  {remark}", "yellow")


def _rows_of(ranking: "Ranking") -> list[list[str]]:
    def row(label: str, measures: Mapping[str, Estimate], basis: str, flaws: Flaws) -> list[str]:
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
