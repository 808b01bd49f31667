"""Find the runs and the studies below a folder."""

import os
from collections.abc import Callable, Collection
from pathlib import Path
from typing import NamedTuple

from vecmask.errors import ConfigError, Problem
from vecmask.runs.folder import in_natural_order

Note = Callable[[str], None]
"""Is told of what is left out, and why."""

_STUDY_FILES = ("study.json", "study.db", "trials.csv")


class Found(NamedTuple):
    runs: list[Path]
    studies: list[Path]


def find(root: Path, note: Note = lambda _: None) -> Found:
    """At any depth, and in the order of their paths. Links are followed, and a folder is found once."""
    if not root.is_dir():
        raise ConfigError(not_a_folder(root))

    def cannot_enter(error: OSError) -> None:
        note(f"{error.filename} is left out: {error.strerror}.")

    found, seen = Found([], []), set()
    for folder, inner, files in os.walk(root, onerror=cannot_enter, followlinks=True):
        path, status = Path(folder), os.stat(folder)  # noqa: PTH116
        # Some file systems number no files.
        if (identity := (status.st_dev, status.st_ino or path.resolve())) in seen:
            inner.clear()
            continue
        seen.add(identity)
        if _has_settings(path, inner, files):
            found.runs.append(path)
            inner.clear()
        elif _has_results(files):  # A script that used SB3 alone may have left these above other runs.
            found.runs.append(path)
        elif any(name in files for name in _STUDY_FILES) and path.resolve().parent.name == "studies":
            found.studies.append(path)
        inner[:] = sorted(inner, key=lambda name: ((path / name).is_symlink(), name))
    return Found(*(sorted(paths, key=in_natural_order) for paths in found))


def is_run(path: Path) -> bool:
    _, inner, files = next(os.walk(path), ("", [], []))
    # A run that was stopped as it began has only its lock.
    return _has_settings(path, inner, files) or _has_results(files) or ".lock" in files


def _has_settings(path: Path, inner: Collection[str], files: Collection[str]) -> bool:
    # Unlike Path.exists, this does not raise for a folder that may not be entered.
    return "run.json" in files or any(os.path.exists(path / name / "args.yml") for name in inner)  # noqa: PTH110


def _has_results(files: Collection[str]) -> bool:
    return any(name == "evaluations.npz" or name.endswith("monitor.csv") for name in files)


def not_a_folder(path: Path) -> Problem:
    return Problem(str(path), "is not a folder.", "Name a run, or the log folder that train wrote to.")
