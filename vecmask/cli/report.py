"""`vecmask report`."""

from pathlib import Path
from typing import Annotated

import typer

from vecmask.api import reporting


def report(
    folders: Annotated[list[Path], typer.Argument(help="Runs, or folders with runs anywhere below.")],
    output: Annotated[
        Path, typer.Option("-o", "--output", help="The page, or a .png, .csv or .json.", metavar="FILE")
    ] = Path("report.html"),
    png: Annotated[Path | None, typer.Option(help="Write the curves here too.", metavar="FILE")] = None,
    csv: Annotated[Path | None, typer.Option(help="Write the table here too.", metavar="FILE")] = None,
) -> int:
    """Compare runs, ours and the zoo's, on one page that works offline."""
    reporting.report(folders, output, png=png, csv=csv)
    return 0
