"""Runs and studies as tables, one for each algorithm and env."""

import math
import os
import textwrap
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

from rich.cells import cell_len, chop_cells, set_cell_size

from vecmask.config.differences import shortened
from vecmask.errors import printable
from vecmask.play.standings import Flaws
from vecmask.play.verdicts import spell
from vecmask.run.catalog import Entry

Line = tuple[str, str]
"""A line's text and its style."""

_GAP = "  "
_ON_THE_RIGHT = ("progress", "seed", "score")
_NARROWEST_NAME = 12
_NARROWEST_REMARKS = 28
_STYLES = {"running": "cyan", "interrupted": "yellow", "killed": "red", "failed": "red", "damaged": "red"}


def listing(entries: Sequence[Entry], width: int | None) -> Iterator[Line]:
    """Yield the lines of `vecmask ls`.

    :param width: the terminal's. With None, each entry is one whole line that begins with its path
    """
    tables = defaultdict(list)
    for entry in entries:
        tables[entry.env or "", entry.algo].append(entry)
    for (env, algo), rows in sorted(tables.items()):
        yield from _table(f"{algo} on {env}" if env else algo, rows, width)
        yield "", ""
    if any(entry.scored_by == "training" for entry in entries):
        yield "* of the last training episodes, for want of an evaluation", "dim"
    for kind, plural in (("run", "runs"), ("study", "studies")):
        counts = Counter(printable(entry.status) for entry in entries if entry.kind == kind)
        if counts:
            parts = [f"{count} {status}" for status, count in counts.most_common()]
            text = f"{counts.total()} {kind if counts.total() == 1 else plural}: {', '.join(parts)}"
            yield from ((line, "dim") for line in _wrapped(text, width))


def _table(title: str, entries: Sequence[Entry], width: int | None) -> Iterator[Line]:
    home = Path()
    if width:
        home = Path(os.path.commonpath([entry.path.parent for entry in entries]))
    if home != Path():
        title += f", in {home}"
    yield from ((line, "bold") for line in _wrapped(printable(title), width))

    objectives = {entry.objective for entry in entries if entry.score is not None}
    rows = [_cells(entry, home, names_objective=len(objectives) > 1) for entry in entries]
    header = {key: key for key in rows[0] if any(row[key] for row in rows)}
    if len(objectives) == 1:
        header["score"] = printable(objectives.pop())
    widths = {key: max(cell_len(row[key]) for row in (header, *rows)) for key in header}
    if width:
        _narrow(widths, width)
    remarks = _remarks(entries)

    # The remarks stand beside the columns if there is room, and else on lines below.
    room = width - _span(widths) if width else math.inf
    is_beside = room >= min(_NARROWEST_REMARKS, max(map(cell_len, remarks)))
    heading = ""
    if is_beside and any(entry.settings for entry in entries):
        heading = next((text for text in ("settings that differ", "settings") if len(text) <= room), "")
    yield f"{_row(header, widths)}{_GAP}{heading}".rstrip(), "dim"

    indent = _span(widths) if is_beside else 4
    for entry, row, remark in zip(entries, rows, remarks, strict=True):
        style = _STYLES.get(entry.status, "")
        first_line = _row(row, widths)
        lines = []
        if remark:
            lines = _wrapped(remark, width - indent if width else None)
        if lines and is_beside:
            first_line += _GAP + lines.pop(0)
        yield first_line.rstrip(), style
        for line in lines:
            yield " " * indent + line, style if is_beside else "dim"


def _span(widths: dict[str, int]) -> int:
    """Return the cells that the columns take, each with the gap after it."""
    return sum(widths.values()) + len(_GAP) * len(widths)


def _narrow(widths: dict[str, int], screen_width: int) -> None:
    """Take from the folders and the names until the columns fit, or those cannot give more."""
    while _span(widths) - len(_GAP) > screen_width:
        widest = max((key for key in ("folder", "name") if key in widths), key=widths.__getitem__)
        if widths[widest] <= _NARROWEST_NAME:
            return
        widths[widest] -= 1


def _cells(entry: Entry, home: Path, names_objective: bool) -> dict[str, str]:
    cells = {
        "folder": str(entry.path),
        "name": entry.name or "",
        "status": entry.status,
        "progress": _progress(entry),
        "seed": "" if entry.seed is None else str(entry.seed),
        "score": _score(entry),
    }
    if home != Path():
        cells["folder"] = str(entry.path.relative_to(home))
    if entry.kind == "study" and entry.name == entry.path.name:
        cells["name"] = ""
    if names_objective and cells["score"]:
        cells["score"] = f"{entry.objective} {cells['score']}"
    return {key: printable(text) for key, text in cells.items()}


def _score(entry: Entry) -> str:
    text = ""
    if entry.score is not None:
        text = spell(entry.score)
        if entry.scored_by == "training":
            text += "*"
    flaws = str(Flaws(entry.illegal_actions, entry.episodes_without_objective))
    if flaws:
        text += f" ({flaws})"
    return text.lstrip()


def _progress(entry: Entry) -> str:
    """Return the steps or trials done, and their total unless that has been reached or passed."""
    done, total = entry.num_timesteps, entry.total_timesteps
    if entry.kind == "study":
        done, total = entry.trials, entry.total_trials
    if done is None:
        return ""
    text = _count(done)
    if total and done < total:
        text += f"/{_count(total)}"
    if entry.kind == "study":
        text += " trial" if text == "1" else " trials"
    return text


def _count(number: int) -> str:
    for unit, size in (("G", 10**9), ("M", 10**6), ("k", 10**3)):
        if number >= size * 0.9995 and number >= 10_000:
            return f"{number / size:.3g}{unit}"
    return str(number)


def _remarks(entries: Sequence[Entry]) -> list[str]:
    """Return for each entry the settings that differ, and whatever else does not fit a column."""
    short = iter(shortened([entry.settings for entry in entries if entry.settings]))
    remarks = []
    for entry in entries:
        settings = next(short) if entry.settings else {}
        parts = [
            ", ".join(f"{path} {text}" for path, text in settings.items() if text),
            "" if entry.best_trial is None else f"best trial {entry.best_trial}",
            " ".join((entry.error or "").split()),
        ]
        remarks.append(printable("; ".join(filter(None, parts))))
    return remarks


def _row(cells: dict[str, str], widths: dict[str, int]) -> str:
    texts = []
    for key, width in widths.items():
        text = _elided(cells[key], width)
        padding = " " * (width - cell_len(text))
        texts.append(padding + text if key in _ON_THE_RIGHT else text + padding)
    return _GAP.join(texts)


def _elided(text: str, width: int) -> str:
    """Shorten a text in its middle, since names and folders tend to differ at their ends."""
    if cell_len(text) <= width:
        return text
    tail = (width - 2) // 2
    return f"{set_cell_size(text, width - 2 - tail)}..{set_cell_size(text[::-1], tail)[::-1]}"


def _wrapped(text: str, width: int | None) -> list[str]:
    """Wrap a text after its commas if it can be, so that a setting stays with its value."""
    if width is None or cell_len(text) <= width:
        return [text]
    lines: list[str] = []
    for part in text.replace(", ", ",\n").split("\n"):
        if lines and cell_len(f"{lines[-1]} {part}") <= width:
            lines[-1] += f" {part}"
        else:
            wrapped = textwrap.wrap(part, max(width, 2), break_on_hyphens=False)
            lines += [piece for line in wrapped for piece in chop_cells(line, max(width, 2))]
    return lines
