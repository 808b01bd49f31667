"""Runs and studies as tables, one for each algorithm and env."""

import os
import textwrap
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

from rich.cells import cell_len, chop_cells, set_cell_size

from vecmask.config.differences import shortened
from vecmask.errors import printable
from vecmask.evaluation.statistics import spell
from vecmask.results.listing import Entry
from vecmask.results.scores import describe_flaws

Line = tuple[str, str]
"""Its text and its style."""

_GAP = "  "
_ON_THE_RIGHT = ("progress", "seed", "score")
_NARROWEST_NAME = 12
_NARROWEST_REMARKS = 28
_STYLES = {"running": "cyan", "interrupted": "yellow", "killed": "red", "failed": "red", "damaged": "red"}


def listing(entries: Sequence[Entry], width: int | None) -> Iterator[Line]:
    """:param width: the terminal's. With None, each entry is one whole line that begins with its path"""
    tables = defaultdict(list)
    for entry in entries:
        tables[entry.env or "", entry.algo].append(entry)
    for (env, algo), own in sorted(tables.items()):
        yield from _table(f"{algo} on {env}" if env else algo, own, width)
        yield "", ""
    if any(entry.scored_by == "training" for entry in entries):
        yield "* of the last training episodes, for want of an evaluation", "dim"
    for kind, plural in (("run", "runs"), ("study", "studies")):
        if counts := Counter(printable(entry.status) for entry in entries if entry.kind == kind):
            parts = [f"{count} {status}" for status, count in counts.most_common()]
            text = f"{counts.total()} {kind if counts.total() == 1 else plural}: {', '.join(parts)}"
            yield from ((line, "dim") for line in _wrapped(text, width))


def _table(title: str, entries: Sequence[Entry], width: int | None) -> Iterator[Line]:
    home = Path(os.path.commonpath([entry.path.parent for entry in entries])) if width else Path()
    title += f", in {home}" if home != Path() else ""
    yield from ((line, "bold") for line in _wrapped(printable(title), width))

    objectives = {entry.objective for entry in entries if entry.score is not None}
    rows = [_cells(entry, home, names_objective=len(objectives) > 1) for entry in entries]
    header = {key: key for key in rows[0] if any(row[key] for row in rows)}
    if len(objectives) == 1:
        header["score"] = printable(objectives.pop())
    widths = {key: max(cell_len(row[key]) for row in (header, *rows)) for key in header}
    remarks = _remarks(entries)

    def used() -> int:
        return sum(widths.values()) + len(_GAP) * len(widths)

    while width and used() - len(_GAP) > width:
        widest = max((key for key in ("folder", "name") if key in widths), key=widths.__getitem__)
        if widths[widest] <= _NARROWEST_NAME:
            break
        widths[widest] -= 1
    room = width - used() if width else None
    beside = room is None or room >= min(_NARROWEST_REMARKS, max(map(cell_len, remarks)))
    heading = "settings that differ" if any(entry.settings for entry in entries) and beside else ""
    heading = heading if room is None or room >= len(heading) else "settings"[: room if room >= 8 else 0]
    yield f"{_row(header, widths)}{_GAP}{heading}".rstrip(), "dim"
    for entry, row, remark in zip(entries, rows, remarks, strict=True):
        style, indent = _STYLES.get(entry.status, ""), used() if beside else 4
        lines = _wrapped(remark, width and width - indent) if remark else []
        yield f"{_row(row, widths)}{_GAP}{lines.pop(0) if lines and beside else ''}".rstrip(), style
        yield from ((" " * indent + line, style if beside else "dim") for line in lines)


def _cells(entry: Entry, home: Path, names_objective: bool) -> dict[str, str]:
    score = "" if entry.score is None else spell(entry.score) + ("*" if entry.scored_by == "training" else "")
    if entry.illegal_actions or entry.episodes_without_objective:
        score = (
            f"{score} ({describe_flaws(entry.illegal_actions, entry.episodes_without_objective)})".lstrip()
        )
    cells = {
        "folder": str(entry.path if home == Path() else entry.path.relative_to(home)),
        "name": "" if entry.kind == "study" and entry.name == entry.path.name else entry.name or "",
        "status": entry.status,
        "progress": _progress(entry),
        "seed": "" if entry.seed is None else str(entry.seed),
        "score": f"{entry.objective} {score}" if score and names_objective else score,
    }
    return {key: printable(text) for key, text in cells.items()}


def _progress(entry: Entry) -> str:
    """A run that ends with a whole rollout is a little past its total, which is then not worth showing."""
    is_study = entry.kind == "study"
    done, total = (
        (entry.trials, entry.total_trials) if is_study else (entry.num_timesteps, entry.total_timesteps)
    )
    if done is None:
        return ""
    text = _count(done) + (f"/{_count(total)}" if total and done < total else "")
    return f"{text} {'trial' if text == '1' else 'trials'}" if is_study else text


def _count(number: int) -> str:
    for unit, size in (("G", 10**9), ("M", 10**6), ("k", 10**3)):
        if number >= size * 0.9995 and number >= 10_000:
            return f"{number / size:.3g}{unit}"
    return str(number)


def _remarks(entries: Sequence[Entry]) -> list[str]:
    """The settings that differ, and whatever else does not fit a column."""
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
    """In the middle, since names and folders tend to differ at their ends."""
    if cell_len(text) <= width:
        return text
    tail = (width - 2) // 2
    return f"{set_cell_size(text, width - 2 - tail)}..{set_cell_size(text[::-1], tail)[::-1]}"


def _wrapped(text: str, width: int | None) -> list[str]:
    """After a comma if it can, so that a setting stays with its value."""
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
