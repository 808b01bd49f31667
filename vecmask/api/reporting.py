"""`vecmask.report`."""

import os
from collections.abc import Iterable, Iterator
from pathlib import Path

from vecmask.display.output import say
from vecmask.errors import ConfigError, Problem, missing_extra, printable, shown

PathLike = str | os.PathLike[str]

_SUFFIXES = {"-o": (".html", ".htm", ".png", ".csv", ".json"), "--png": (".png",), "--csv": (".csv",)}


def report(
    folders: PathLike | Iterable[PathLike] = "logs",
    output: PathLike = "report.html",
    *,
    png: PathLike | None = None,
    csv: PathLike | None = None,
    verbose: int = 1,
) -> Path:
    """Compare runs, ours and the zoo's, on one page that works offline, as `vecmask report` does.

    It needs matplotlib, and changes neither its backend nor its settings.

    :param folders: a `Run`, a run's folder or a folder with runs anywhere below; or a list of those
    :param output: the page, or a .png, .csv or .json
    :param png: a file for the curves too
    :param csv: a file for the table too
    :param verbose: 0 prints no table. What is left out is still named, on stderr
    :return: the path of `output`

    Example::

        page = vecmask.report(vecmask.list_runs("logs"), output="report.html", csv="scores.csv")
    """
    is_one = isinstance(folders, str | os.PathLike) or not isinstance(folders, Iterable)
    roots: list = [folders] if is_one else list(folders)  # type: ignore[arg-type]
    files = {"-o": output} | {
        flag: path for flag, path in (("--png", png), ("--csv", csv)) if path is not None
    }
    if problems := [*_problems(roots, files), *missing_extra("report", "matplotlib", "report")]:
        raise ConfigError(*problems)

    from vecmask.display.rankings import show_rankings
    from vecmask.results.groups import group_by_env, remarks_on
    from vecmask.results.page import write_report
    from vecmask.results.reading import read_runs

    notes: list[str] = []
    rankings = group_by_env(read_runs(map(Path, roots), notes.append))
    notes += remarks_on(rankings)
    for note in notes:
        say(printable(note), "yellow", stderr=True)
    if not rankings:
        where = ", ".join(map(os.fspath, roots))
        raise ConfigError(Problem(where, "has no run that can be read.", "Name train.py's -f."))
    for path in files.values():
        write_report(Path(path), rankings, notes)
    if verbose:
        show_rankings(rankings)
        say(f"Wrote {', '.join(os.fspath(path) for path in files.values())}")
    return Path(output)


def _problems(roots: list[object], files: dict[str, PathLike]) -> Iterator[Problem]:
    from vecmask.preflight.flag_rules import file_can_be_written
    from vecmask.results.finding import not_a_folder

    for flag, path in files.items():
        if isinstance(path, str | os.PathLike):
            yield from file_can_be_written(flag, Path(path), _SUFFIXES[flag])
        else:
            yield Problem(flag, f"{shown(path)} is not a path.", "Name a file.")
    if not roots:
        yield Problem("folders", "is empty.", "Give a run, or a folder of runs.")
    for root in roots:
        if not isinstance(root, str | os.PathLike):
            yield Problem("folders", f"{shown(root)} is not a path.", "Give a run, or a folder of runs.")
        elif not Path(root).is_dir():
            yield not_a_folder(Path(root))
