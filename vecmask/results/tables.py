"""CSV files in which text stays text."""

import csv
import io
from collections.abc import Mapping, Sequence
from pathlib import Path

from vecmask.run.files import write_text


def write_csv(path: Path, rows: Sequence[Mapping[str, object]]) -> None:
    columns = list(dict.fromkeys(column for row in rows for column in row))
    writer = csv.writer(text := io.StringIO())
    writer.writerow(map(_escaped, columns))
    writer.writerows([_escaped(row.get(column)) for column in columns] for row in rows)
    write_text(path, text.getvalue())


def _escaped(cell: object) -> object:
    """Escape text that a spreadsheet would run as a formula."""
    return f"'{cell}" if isinstance(cell, str) and cell.lstrip().startswith(("=", "+", "-", "@")) else cell
