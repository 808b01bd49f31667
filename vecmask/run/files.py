"""Write a file so that it is whole or absent, and read one so that any damage is named. It loads no torch."""

import csv
import io
import json
import os
import pickle
import secrets
import time
import zipfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

from vecmask.config import yaml_files
from vecmask.config.references import Values
from vecmask.errors import ConfigError, Problem, SaveError, one_line, saving

PARTIAL = ".partial"
RENAME_SECONDS = 5.0
"""How long a rename waits for a reader. On Windows, a file that any program has open cannot be replaced."""

RESTORE = "Restore it from a copy of the run."

Note = Callable[[str], None]
"""A function that is told of each file that is left out or set aside, and why."""


def ignore_note(text: str) -> None:
    """Be the `Note` of a caller that has nobody to tell."""


class FileInUseError(SaveError):
    """Another program has the file open, and did not let go."""


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """Give a file to write, which takes the place of `path` once all of it is on the disk."""
    partial = path.with_name(f".{path.name}.{secrets.token_hex(4)}{PARTIAL}")
    try:
        with saving(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            with partial.open("w+b") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
        rename(partial, path)
    finally:
        with suppress(OSError):
            partial.unlink()
    sync(path.parent)


def write_bytes(path: Path, data: bytes) -> None:
    with replacing(path) as file:
        file.write(data)


def write_text(path: Path, text: str) -> None:
    write_bytes(path, text.encode("utf-8", "backslashreplace"))


def write_csv(path: Path, rows: Sequence[Mapping[str, object]]) -> None:
    """Write a table with every column that any row has, and in which text stays text."""
    columns = list(dict.fromkeys(column for row in rows for column in row))
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow([_escaped(column) for column in columns])
    for row in rows:
        writer.writerow([_escaped(row.get(column)) for column in columns])
    write_text(path, text.getvalue())


def _escaped(cell: object) -> object:
    """Escape text that a spreadsheet would run as a formula."""
    if isinstance(cell, str) and cell.lstrip().startswith(("=", "+", "-", "@")):
        return f"'{cell}"
    return cell


def rename(source: Path, target: Path) -> None:
    deadline = time.monotonic() + RENAME_SECONDS
    with saving(target):
        while True:
            try:
                source.replace(target)
                return
            except PermissionError as error:
                if time.monotonic() > deadline:
                    what = f"{target} could not be replaced: {error.strerror}."
                    raise FileInUseError(f"{what} Close any program that has it open.") from error
                time.sleep(0.02)


def sync(path: Path) -> None:
    """Push a file, or a folder's list of names, to the disk. Windows and some network disks cannot."""
    with suppress(OSError):
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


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
        if not path.exists():
            raise ConfigError(Problem(str(path), "is missing.", fix, code="no-such-file")) from error
        what = f"cannot be read: {one_line(error).rstrip('.')}."
        raise ConfigError(Problem(str(path), what, fix, code="damaged-file")) from error


def read_pickle(path: Path) -> Any:
    with reading(path), path.open("rb") as file:
        return pickle.load(file)


def read_settings_file(path: Path, keys: Iterable[str] = ()) -> Values:
    """Return a config.yml or args.yml. One that was cut short may still be YAML, so it must have `keys`."""
    if not path.exists():
        raise ConfigError(Problem(str(path), "is missing.", RESTORE, code="no-such-file"))
    data = yaml_files.plain(yaml_files.load_file(path, stored=True))
    if not isinstance(data, dict):
        raise ConfigError(Problem(str(path), "does not hold settings.", RESTORE, code="damaged-file"))
    lost = [key for key in keys if key not in data]
    if lost:
        what = f"lacks {', '.join(lost)}, which the run had."
        raise ConfigError(Problem(str(path), what, RESTORE, code="damaged-file"))
    return data


def damage_in(path: Path) -> str | None:
    """Return what is wrong with a model's zip, or None if it is whole."""
    try:
        with zipfile.ZipFile(path) as archive:
            bad_member = archive.testzip()
            archive.getinfo("data")
    except Exception as error:
        return one_line(error)
    if bad_member:
        return f"{bad_member} fails its checksum"
    return None


def check_model_is_whole(path: Path, fix: str) -> None:
    damage = damage_in(path)
    if damage:
        what = f"is damaged, or is not a model: {damage}."
        raise ConfigError(Problem(str(path), what, fix, code="damaged-file"))


def steps_in(path: Path) -> int:
    """Return the steps that a model was trained for."""
    with reading(path), zipfile.ZipFile(path) as archive:
        return int(json.loads(archive.read("data"))["num_timesteps"])
