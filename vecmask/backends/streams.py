"""Keep a closed pipe, a closed terminal or a full log file from failing whoever prints.

The command calls this before anything else, so it imports nothing that takes time.
"""

import os
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any, TextIO


class _LossyStream:
    """Drops the text that its stream does not take."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def write(self, text: str) -> int:
        with suppress(OSError):
            self._stream.write(text)
        return len(text)

    def flush(self) -> None:
        with suppress(OSError):
            self._stream.flush()

    def close(self) -> None:
        """Only flushes: the stream is the whole process's."""
        self.flush()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


def tolerate_closed_streams() -> None:
    """Make printing harmless in a process of our own: the command's, or a worker."""
    # A closed 0, 1 or 2 would go to the next file that is opened, and a C library would print into that.
    descriptor = os.open(os.devnull, os.O_RDWR)
    while descriptor <= 2:
        os.set_inheritable(descriptor, True)
        descriptor = os.open(os.devnull, os.O_RDWR)
    os.close(descriptor)
    for name in ("stdout", "stderr"):
        stream = getattr(sys, name) or Path(os.devnull).open("w", encoding="utf-8")  # noqa: SIM115
        if not isinstance(stream, _LossyStream):
            setattr(sys, name, _LossyStream(stream))
