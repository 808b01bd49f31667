"""`vecmask report`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from vecmask.cli.output import say
from vecmask.errors import ConfigError, Problem, missing_extra

if TYPE_CHECKING:
    from vecmask.results.groups import Group


def report(
    folders: Annotated[list[Path], typer.Argument(help="Runs, or folders with runs anywhere below.")],
    output: Annotated[
        Path, typer.Option("-o", "--output", help="The page, or a .png or .csv.", metavar="FILE")
    ] = Path("report.html"),
    png: Annotated[Path | None, typer.Option(help="Write the curves here too.", metavar="FILE")] = None,
    csv: Annotated[Path | None, typer.Option(help="Write the table here too.", metavar="FILE")] = None,
) -> int:
    """Compare runs, ours and the zoo's, on one page that works offline."""
    from vecmask.preflight.flags import file_can_be_written

    problems = list(file_can_be_written("-o", output, (".html", ".htm", ".png", ".csv")))
    problems += file_can_be_written("--png", png, (".png",)) if png else ()
    problems += file_can_be_written("--csv", csv, (".csv",)) if csv else ()
    for folder in folders:
        if not folder.is_dir():
            problems.append(Problem(str(folder), "is not a folder.", "Name a log folder."))
    if problems := [*problems, *missing_extra("report", "matplotlib", "report")]:
        raise ConfigError(*problems)

    from vecmask.results.groups import group_by_env
    from vecmask.results.reading import read_runs

    notes: list[str] = []
    envs = group_by_env(read_runs(folders, notes.append))
    for run, counted in (pair for groups in envs.values() for group in groups for pair in group.repeats):
        notes.append(f"{run.path} is not counted: {counted.path} has the same settings and seed {run.seed}.")
    for note in notes:
        say(note, "yellow", stderr=True)
    if not envs:
        where = ", ".join(map(str, folders))
        raise ConfigError(Problem(where, "has no run that can be read.", "Name train.py's -f."))
    paths = [path for path in (output, png, csv) if path]
    for path in paths:
        _write(path, envs, notes)
    _show(envs)
    say(f"Wrote {', '.join(map(str, paths))}")
    return 0


def _show(envs: "dict[str, list[Group]]") -> None:
    width = max(len(group.label) for groups in envs.values() for group in groups)
    for env, groups in envs.items():
        say(env, "bold")
        say(f"  {'':<{width}}  runs  {'IQM [95% interval]':>32}  {'mean':>10}", "dim")
        for group in groups:
            row = group.as_row()
            mean = "" if row["mean"] is None else f"{row['mean']:,.2f}"
            remarks = f"  + {row['unfinished']} unfinished" * bool(row["unfinished"])
            remarks += "  (training reward)" * (row["scored_by"] == "training")
            say(f"  {group.label:<{width}}  {row['runs']:>4}  {group.score or ''!s:>32}  {mean:>10}{remarks}")


def _write(path: Path, envs: "dict[str, list[Group]]", notes: list[str]) -> None:
    from vecmask.results import page, plots, tables
    from vecmask.runs.files import write_bytes, write_text

    if path.suffix.lower() == ".csv":
        rows = [
            group.as_row() | {f"setting_{key}": value for key, value in group.differences.items()}
            for groups in envs.values()
            for group in groups
        ]
        tables.write_csv(path, rows)
    elif path.suffix.lower() == ".png":
        write_bytes(path, plots.as_png(envs))
    else:
        write_text(path, page.as_html(envs, notes))
