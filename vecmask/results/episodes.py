"""The training episodes in a run's monitor files."""

import io
import json
import os
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from vecmask.errors import one_line

_BLOCK_BYTES = 16_384


class Episodes(NamedTuple):
    """In the order of their ends. `seconds` count from the start of the first env."""

    rewards: np.ndarray
    lengths: np.ndarray
    seconds: np.ndarray


def read_episodes(folder: Path, note: Callable[[str], None], last: int | None = None) -> Episodes:
    """All of them, or the `last` few. A file that cannot be read is left out, with a note."""
    tables = []
    for file in sorted(folder.glob("*monitor.csv")):
        try:
            header, rows = _read_lines(file, last)
            t_start = float(json.loads(header[1:])["t_start"])
            with warnings.catch_warnings(action="ignore"):
                form: dict[str, Any] = {"delimiter": ",", "quotechar": '"', "comments": None}
                table = np.loadtxt(io.StringIO(rows), usecols=(0, 1, 2), ndmin=2, **form)
            if len(table):
                tables.append((t_start, table))
        except (OSError, ValueError, KeyError, TypeError) as error:
            note(f"{file} is left out: {one_line(error)}")
    if not tables:
        return Episodes(*np.empty((3, 0)))
    began = min(start for start, _ in tables)
    episodes = np.concatenate([table + np.array([0, 0, start - began]) for start, table in tables])
    return Episodes(*episodes[episodes[:, 2].argsort(kind="stable")][-(last or 0) :].T)


def _read_lines(path: Path, last: int | None) -> tuple[str, str]:
    """The first line, and the rows below the columns' names: all, or at least the `last` few."""
    with path.open("rb") as file:
        header, _ = file.readline(), file.readline()
        first_row, size = file.tell(), _BLOCK_BYTES
        while True:
            start = file.seek(max(file.seek(0, os.SEEK_END) - size, first_row) if last else first_row)
            rows = file.read()
            if start == first_row:
                break
            # A quoted value may have line breaks, and then only the first row is a safe place to start.
            if last and rows.count(b"\n") > last and b'"' not in rows:
                rows = rows.partition(b"\n")[2]
                break
            size *= 8
    # A live run's last line may be half written.
    return header.decode("utf-8", "replace"), rows[: rows.rfind(b"\n") + 1].decode("utf-8", "replace")
