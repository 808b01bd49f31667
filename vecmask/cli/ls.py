"""`vecmask ls`."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from vecmask.display.output import console, print_json, say
from vecmask.errors import printable


def ls(
    folder: Annotated[Path, typer.Argument(help="A folder with runs anywhere below.")] = Path("logs"),
    as_json: Annotated[bool, typer.Option("--json", help="Print a list, alone on stdout.")] = False,
) -> int:
    """List runs and studies, with their status, progress, score and the settings that differ."""
    from vecmask.display.listing import listing
    from vecmask.results.listing import entries_in

    notes: list[str] = []
    entries = entries_in(folder, notes.append)
    if as_json:
        print_json([entry.as_json() for entry in entries])
    elif not entries:
        say(printable(f"{folder} has no runs and no studies."))
    else:
        for text, style in listing(entries, console().width if sys.stdout.isatty() else None):
            say(text, style)
    for note in dict.fromkeys(notes):
        say(printable(note), "yellow", stderr=True)
    return 0
