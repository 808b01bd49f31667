"""`vecmask export`."""

from pathlib import Path
from typing import Annotated

import typer

from vecmask.display.output import say

DEFAULT_FILE = Path("policy.onnx")


def export(
    run: Annotated[
        Path, typer.Argument(help="A run's folder, one of its models, or any file from model.save().")
    ],
    output: Annotated[
        Path, typer.Option("-o", "--output", help="The file to write.", metavar="FILE")
    ] = DEFAULT_FILE,
    algo: Annotated[
        str | None, typer.Option(help="That of a file in no run, if the file cannot tell.", metavar="NAME")
    ] = None,
    vec_normalize: Annotated[
        Path | None,
        typer.Option(help="For a file in no run: what VecNormalize.save() wrote.", metavar="FILE"),
    ] = None,
) -> int:
    """Write the deterministic policy as ONNX, with its normalisation and masking inside."""
    from vecmask.api import exporting

    written = exporting.export(run, output.absolute(), algo=algo, vec_normalize=vec_normalize)
    from vecmask.results.export import CHECKED_ROWS, inputs_and_outputs

    say(f"Wrote {output}. In onnxruntime it agrees with torch on {CHECKED_ROWS} observations.", "bold")
    for line in inputs_and_outputs(written):
        say(f"  {line}")
    return 0
