"""The commands that read finished runs: `vecmask ls`, `vecmask report` and `vecmask export`.

Each imports what it needs as it runs, so that `--help` is quick.
"""

import sys
from pathlib import Path
from typing import Annotated

import typer

from vecmask.display.output import console, print_json, say
from vecmask.errors import printable

_DEFAULT_EXPORT = Path("policy.onnx")


def ls(
    folder: Annotated[Path, typer.Argument(help="A folder with runs anywhere below.")] = Path("logs"),
    as_json: Annotated[bool, typer.Option("--json", help="Print a list, alone on stdout.")] = False,
) -> int:
    """List runs and studies, with their status, progress, score and the settings that differ."""
    from vecmask.display.listing import listing
    from vecmask.run.catalog import entries_in

    notes: list[str] = []
    entries = entries_in(folder, notes.append)
    if as_json:
        print_json([entry.as_json() for entry in entries])
    elif not entries:
        say(printable(f"{folder} has no runs and no studies."))
    else:
        width = console().width if sys.stdout.isatty() else None
        for text, style in listing(entries, width):
            say(text, style)
    for note in dict.fromkeys(notes):
        say(printable(note), "yellow", stderr=True)
    return 0


def report(
    folders: Annotated[list[Path], typer.Argument(help="Runs, or folders with runs anywhere below.")],
    output: Annotated[
        Path, typer.Option("-o", "--output", help="The page, or a .png, .csv or .json.", metavar="FILE")
    ] = Path("report.html"),
    png: Annotated[Path | None, typer.Option(help="Write the curves here too.", metavar="FILE")] = None,
    csv: Annotated[Path | None, typer.Option(help="Write the table here too.", metavar="FILE")] = None,
) -> int:
    """Compare runs, ours and the zoo's, on one page that works offline."""
    from vecmask.api import results

    results.report(folders, output, png=png, csv=csv)
    return 0


def export(
    run: Annotated[
        Path, typer.Argument(help="A run's folder, one of its models, or any file from model.save().")
    ],
    output: Annotated[
        Path, typer.Option("-o", "--output", help="The file to write.", metavar="FILE")
    ] = _DEFAULT_EXPORT,
    algo: Annotated[
        str | None, typer.Option(help="That of a file in no run, if the file cannot tell.", metavar="NAME")
    ] = None,
    vec_normalize: Annotated[
        Path | None,
        typer.Option(help="For a file in no run: what VecNormalize.save() wrote.", metavar="FILE"),
    ] = None,
) -> int:
    """Write the policy as ONNX, with its normalisation and masking inside, or a linear rule as Python."""
    from vecmask.api import results

    written = results.export(run, output.absolute(), algo=algo, vec_normalize=vec_normalize)
    for file in written if isinstance(written, list) else [written]:
        _describe(file, output.with_name(file.name))
    return 0


def _describe(file: Path, as_typed: Path) -> None:
    if file.suffix.lower() == ".py":
        say(f"Wrote {as_typed}. Its rule(obs, mask) needs only NumPy, and can be a baseline.", "bold")
        return
    from vecmask.reports.onnx_export import CHECKED_ROWS, inputs_and_outputs

    say(f"Wrote {as_typed}. In onnxruntime it agrees with torch on {CHECKED_ROWS} observations.", "bold")
    for line in inputs_and_outputs(file):
        say(f"  {line}")
