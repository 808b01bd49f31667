"""Write a file so that it is whole or absent, whenever the process or the machine stops."""

import os
import secrets
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from vecmask.errors import SaveError, saving

PARTIAL = ".partial"
RENAME_SECONDS = 5.0
"""How long a rename waits for a reader. On Windows, a file that any program has open cannot be replaced."""


class FileInUseError(SaveError):
    """Another program has the file open, and did not let go."""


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


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A file to write, which takes the place of `path` once all of it is on the disk."""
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


def sync(path: Path) -> None:
    """Push a file, or a folder's list of names, to the disk. Windows and some network disks cannot."""
    with suppress(OSError):
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
