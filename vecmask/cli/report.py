"""`vecmask report`."""

import json
from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from vecmask.display.output import say
from vecmask.errors import ConfigError, Problem, missing_extra

if TYPE_CHECKING:
    from vecmask.results.groups import Group


def report(
    folders: Annotated[list[Path], typer.Argument(help="Runs, or folders with runs anywhere below.")],
    output: Annotated[
        Path, typer.Option("-o", "--output", help="The page, or a .png, .csv or .json.", metavar="FILE")
    ] = Path("report.html"),
    png: Annotated[Path | None, typer.Option(help="Write the curves here too.", metavar="FILE")] = None,
    csv: Annotated[Path | None, typer.Option(help="Write the table here too.", metavar="FILE")] = None,
) -> int:
    """Compare runs, ours and the zoo's, on one page that works offline."""
    from vecmask.preflight.flags import file_can_be_written

    problems = list(file_can_be_written("-o", output, (".html", ".htm", ".png", ".csv", ".json")))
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
    for env, count in Counter(groups[0].runs[0].env for groups in envs.values()).items():
        if count > 1:
            notes.append(f"The runs on {env} differ in objective, so each objective has its own ranking.")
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
    from vecmask.display.scores import aligned
    from vecmask.results.groups import baseline_rows, measures_of

    for groups in envs.values():
        names = measures_of(groups)
        table = [["", *names, "mean of"]]
        for group in groups:
            remarks = [group.basis, f"+ {len(group.unfinished)} unfinished" * bool(group.unfinished)]
            remarks.append(group.stop_reasons and f"(ended by {group.stop_reasons})")
            cells = (str(group.measures.get(name, "")) for name in names)
            table.append([group.label, *cells, " ".join(filter(None, remarks))])
        for one in baseline_rows(groups):
            table.append(
                [f"baseline {one.label}", *(str(one.measures.get(name, "")) for name in names), one.basis]
            )
        say(f"{groups[0].runs[0].env}, by {groups[0].objective}, with 95% intervals", "bold")
        for number, line in enumerate(aligned(table)):
            say(f"  {line}", "" if number else "dim")
        for group in groups:
            if group.diagnoses:
                say(f"  diagnosed in {group.label}: {group.diagnoses}", "yellow")


def _rows(envs: "dict[str, list[Group]]") -> list[dict[str, object]]:
    from vecmask.results.groups import baseline_rows

    rows = []
    for groups in envs.values():
        rows += [
            group.as_row() | {f"setting_{key}": value for key, value in group.differences.items()}
            for group in groups
        ]
        rows += [baseline.as_row() for baseline in baseline_rows(groups)]
    return rows


def _write(path: Path, envs: "dict[str, list[Group]]", notes: list[str]) -> None:
    from vecmask.results import page, plots, tables
    from vecmask.runs.files import write_bytes, write_text

    if path.suffix.lower() == ".csv":
        tables.write_csv(path, _rows(envs))
    elif path.suffix.lower() == ".json":
        write_text(path, json.dumps(_rows(envs), indent=2) + "\n")
    elif path.suffix.lower() == ".png":
        write_bytes(path, plots.as_png(envs))
    else:
        write_text(path, page.as_html(envs, notes))
