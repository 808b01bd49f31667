"""Read a run's files so that one that is missing or damaged is named. It loads no torch."""

import json
import pickle
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from vecmask.errors import ConfigError, Problem, one_line

RESTORE = "Restore it from a copy of the run."


@contextmanager
def reading(path: Path, fix: str = RESTORE) -> Iterator[None]:
    """Turn whatever goes wrong into a ConfigError that names the file. Damage shows as a dozen errors."""
    try:
        yield
    except ConfigError:
        raise
    except Exception as error:
        if isinstance(error, ImportError):
            fix = "Run the command where that module can be imported."
        what = f"cannot be read: {one_line(error).rstrip('.')}." if path.exists() else "is missing."
        raise ConfigError(Problem(str(path), what, fix)) from error


def read_pickle(path: Path) -> Any:
    with reading(path), path.open("rb") as file:
        return pickle.load(file)


def read_evaluations(path: Path) -> dict[str, np.ndarray]:
    """The arrays of an evaluations.npz. `results` has a row for each of `timesteps`."""
    with reading(path), path.open("rb") as file, np.load(file) as stored:
        arrays = dict(stored)
        return arrays | {"results": arrays["results"].astype(float).reshape(len(arrays["timesteps"]), -1)}


def damage_in(path: Path) -> str | None:
    """What is wrong with a model's zip, or None if it is whole."""
    try:
        with zipfile.ZipFile(path) as archive:
            member = archive.testzip()
            archive.getinfo("data")
    except Exception as error:
        return one_line(error)
    return member and f"{member} fails its checksum"


def steps_in(path: Path) -> int:
    """The steps that a model was trained for."""
    with reading(path), zipfile.ZipFile(path) as archive:
        return int(json.loads(archive.read("data"))["num_timesteps"])
