"""`vecmask export`."""

from pathlib import Path
from typing import Annotated

import typer

from vecmask.cli.output import say
from vecmask.errors import ConfigError, missing_extra


def export(
    run: Annotated[Path, typer.Argument(help="A run's folder, or one of its models.")],
    output: Annotated[Path, typer.Option("-o", "--output", help="The file to write.", metavar="FILE")] = Path(
        "policy.onnx"
    ),
) -> int:
    """Write the deterministic policy as ONNX, with its normalisation and masking inside."""
    from vecmask.preflight.flags import file_can_be_written

    missing = [
        problem
        for module in ("onnxruntime", "onnxscript")
        for problem in missing_extra("export", module, "onnx")
    ]
    if problems := [*missing[:1], *file_can_be_written("-o", output, (".onnx",))]:
        raise ConfigError(*problems)

    from vecmask.results import export as exporting

    ends = exporting.export(run, output)
    say(
        f"Wrote {output}. In onnxruntime it agrees with torch on {exporting.CHECKED_ROWS} observations.",
        "bold",
    )
    for line in ends:
        say(f"  {line}")
    return 0
