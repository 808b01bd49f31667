"""Shared memory without a name in the file system: it goes with its last process, however that ends."""

import mmap
import os
import sys
import tempfile
import uuid
from multiprocessing import reduction
from typing import Any


class Segment:
    """Memory that a worker is handed when it starts, and whose size can be decided later.

    On Linux it is a memfd, which does not count against the size of /dev/shm.
    """

    def __init__(self, handle: Any = None) -> None:
        self._mappings: dict[int, mmap.mmap] = {}
        if sys.platform == "win32":
            self._tag = handle or f"vecmask-{uuid.uuid4().hex}"
        elif handle is not None:
            self._fd = handle.detach()
        elif hasattr(os, "memfd_create"):
            self._fd = os.memfd_create("vecmask")
        else:
            with tempfile.TemporaryFile() as file:
                self._fd = os.dup(file.fileno())

    def __reduce__(self) -> tuple[type, tuple[Any]]:
        if sys.platform == "win32":
            return Segment, (self._tag,)
        return Segment, (reduction.DupFd(self._fd),)

    def map(self, size: int) -> mmap.mmap:
        """Processes that ask for the same size see the same bytes. Pages cost nothing until written."""
        if size not in self._mappings:
            if sys.platform == "win32":
                self._mappings[size] = mmap.mmap(-1, size, tagname=f"{self._tag}-{size}")
            else:
                if os.fstat(self._fd).st_size < size:
                    os.ftruncate(self._fd, size)
                self._mappings[size] = mmap.mmap(self._fd, size)
        return self._mappings[size]

    def close(self) -> None:
        """Let go of the memory. A mapping is undone when the last array on it is gone."""
        self._mappings.clear()
        if sys.platform != "win32" and self._fd >= 0:
            os.close(self._fd)
            self._fd = -1
