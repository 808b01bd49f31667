"""`vecmask export`."""

from pathlib import Path
from typing import Annotated

import typer

from vecmask.display.output import say
from vecmask.errors import ConfigError, missing_extra

DEFAULT_FILE = Path("policy.onnx")


def export(
    run: Annotated[Path, typer.Argument(help="A run's folder, or one of its models.")],
    output: Annotated[
        Path, typer.Option("-o", "--output", help="The file to write.", metavar="FILE")
    ] = DEFAULT_FILE,
) -> int:
    """Write the deterministic policy as ONNX, with its normalisation and masking inside."""
    from vecmask.preflight.flags import file_can_be_written

    missing = [one for name in ("onnxruntime", "onnxscript") for one in missing_extra("export", name, "onnx")]
    if problems := [*missing[:1], *file_can_be_written("-o", output, (".onnx",))]:
        raise ConfigError(*problems)

    from vecmask.results import export as exporting

    inputs_and_outputs, rows = exporting.export(run.absolute(), output.absolute()), exporting.CHECKED_ROWS
    say(f"Wrote {output}. In onnxruntime it agrees with torch on {rows} observations.", "bold")
    for line in inputs_and_outputs:
        say(f"  {line}")
    return 0
