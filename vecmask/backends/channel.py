"""Requests and replies between the trainer and one worker: a mailbox in shared memory and two semaphores."""

import mmap
import os
import sys
import tempfile
import time
import uuid
from collections.abc import Callable
from multiprocessing import reduction
from multiprocessing.context import BaseContext
from multiprocessing.synchronize import Semaphore
from typing import Any

from vecmask.backends.transport import CHECK_SECONDS

SPIN_SECONDS = 300e-6
"""Waking a sleeping process costs more than a cheap env's step, so a short wait is spent awake."""

LONGEST_SPIN_SECONDS = 2e-3
"""After a long step, a waiter spins for half of its CPU time: an idle virtual core wakes late, and cold."""

TIMED_WAITS_POLL = sys.platform == "darwin"
"""macOS has no sem_timedwait, so Python sleeps and looks again, ever more rarely."""

_CROWDED_FACTOR = 20
"""A waiter that has lost its core while spinning does not spin again for so many times as long."""

_SMALLEST_MAILBOX = 1 << 16
_HEADER_BYTES = 64
_TURN, _CODE, _LENGTH, _BUSY, _CANCELLED = range(5)

_give_way: Callable[[], None] = getattr(os, "sched_yield", lambda: time.sleep(0))


class Segment:
    """Shared memory that a worker is handed when it starts, and whose size can be decided later.

    It has no name in the file system, so it goes with its last process, however that ends. On Linux it is a
    memfd, which does not count against the size of /dev/shm.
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
        """Map so many bytes. Processes that ask for the same size see the same ones."""
        if size not in self._mappings:
            if sys.platform == "win32":
                self._mappings[size] = mmap.mmap(-1, size, tagname=f"{self._tag}-{size}")
            else:
                if os.fstat(self._fd).st_size < size:
                    os.ftruncate(self._fd, size)  # Pages cost nothing until they are written.
                self._mappings[size] = mmap.mmap(self._fd, size)
        return self._mappings[size]

    def close(self) -> None:
        """Let go of the memory. A mapping is undone when the last array on it is gone."""
        self._mappings.clear()
        if sys.platform != "win32" and self._fd >= 0:
            os.close(self._fd)
            self._fd = -1


class PipeSemaphore:
    """A semaphore whose count is the bytes in a pipe, so that a timed wait ends the moment that one comes."""

    def __init__(self, context: BaseContext) -> None:
        self._reader, self._writer = context.Pipe(duplex=False)
        os.set_blocking(self._reader.fileno(), False)

    def release(self) -> None:
        os.write(self._writer.fileno(), b"\1")

    def acquire(self, block: bool = True, timeout: float | None = None) -> bool:
        if block:
            self._reader.poll(timeout)
        try:
            return bool(os.read(self._reader.fileno(), 1))
        except BlockingIOError:
            return False


AnySemaphore = Semaphore | PipeSemaphore


class Channel:
    """What the two ends share. It is sent to the worker when that starts."""

    def __init__(self, context: BaseContext) -> None:
        self._mailbox = Segment()
        self._mailbox.map(_SMALLEST_MAILBOX)
        self._to_worker = context.Semaphore(0)
        self._to_trainer: AnySemaphore
        if TIMED_WAITS_POLL:  # Only the trainer waits with a timeout.
            self._to_trainer = PipeSemaphore(context)
        else:
            self._to_trainer = context.Semaphore(0)

    def trainer_end(self) -> "End":
        return End(self._mailbox, self._to_worker, self._to_trainer, parity=0)

    def worker_end(self) -> "End":
        return End(self._mailbox, self._to_trainer, self._to_worker, parity=1)

    def forget_names(self) -> None:
        """Take the semaphores' names out of /dev/shm, where a kill would leave them.

        Call it once the worker has opened them. multiprocessing removes a name when its `Semaphore` is
        collected, and an `End` holds only the methods of the open semaphore inside, which go on working.
        """
        vars(self).pop("_to_worker", None)
        vars(self).pop("_to_trainer", None)

    def close(self) -> None:
        self.forget_names()
        self._mailbox.close()


class End:
    """One end of a channel. The two ends take turns, and the trainer has the first.

    The count of turns in the header says whose turn it is. The semaphores only wake the other end, and order
    the memory on processors that would not. So a Ctrl-C between any two lines leaves the channel usable.
    """

    def __init__(self, mailbox: Segment, ring: AnySemaphore, listen: AnySemaphore, parity: int) -> None:
        self._mailbox = mailbox
        self._small = mailbox.map(_SMALLEST_MAILBOX)
        self._header = memoryview(self._small)[:_HEADER_BYTES].cast("q")
        self.busy_with = self._header[_BUSY : _BUSY + 1]
        """The env that the worker is in, or -1: the one to name if it never comes back."""
        self.cancelled = self._header[_CANCELLED : _CANCELLED + 1]
        """Set by the trainer, when it wants no more pieces of a reply."""
        self.ring = ring.release
        self._listen = listen.acquire
        self._parity = parity
        self._last_wait_was_short = True
        self._crowded_until = 0.0
        self._cpu_before_work = 0.0

    @property
    def my_turn(self) -> bool:
        return self._header[_TURN] & 1 == self._parity

    @property
    def progress(self) -> tuple[int, int]:
        """A value that changes with each message, and whenever the worker turns to another env."""
        return self._header[_TURN], self._header[_BUSY]

    @property
    def code(self) -> int:
        """The code of the last message."""
        return self._header[_CODE]

    def send(self, code: int, payload: bytes = b"") -> None:
        header = self._header
        if payload:
            stop = _HEADER_BYTES + len(payload)
            memory = self._small if stop <= _SMALLEST_MAILBOX else self._grown(stop)
            memory[_HEADER_BYTES:stop] = payload
        header[_CODE] = code
        header[_LENGTH] = len(payload)
        header[_TURN] += 1
        self.ring()

    def receive(self, check: Callable[[], None] | None = None) -> tuple[int, bytes]:
        """Wait for the other end's code and payload. During a long wait `check` is called, and may raise."""
        header = self._header
        while True:
            if not self._listen(False):
                self._wait(check)
            if header[_TURN] & 1 == self._parity:
                break
        if header[_LENGTH]:
            return header[_CODE], self.peek()
        return header[_CODE], b""

    def peek(self) -> bytes:
        """Return the payload of the last message."""
        stop = _HEADER_BYTES + self._header[_LENGTH]
        memory = self._small if stop <= _SMALLEST_MAILBOX else self._grown(stop)
        return memory[_HEADER_BYTES:stop]

    def _grown(self, needed: int) -> mmap.mmap:
        size = _SMALLEST_MAILBOX
        while size < needed:
            size *= 8
        return self._mailbox.map(size)

    def _wait(self, check: Callable[[], None] | None) -> None:
        """Wait to be rung: spin while that is likely to pay, and then sleep."""
        listen = self._listen
        now = time.perf_counter
        start = now()
        cpu = time.thread_time()
        patience = min(max(SPIN_SECONDS, (cpu - self._cpu_before_work) / 2), LONGEST_SPIN_SECONDS)
        self._cpu_before_work = cpu
        if self._last_wait_was_short and start > self._crowded_until:
            heard = False
            waited = 0.0
            while not heard and waited < patience:
                _give_way()
                heard = listen(False)
                waited = now() - start
            self._cpu_before_work += waited
            if waited > 2 * patience:
                # Something busy took the core for a whole time slice. A sleeper would get it back at once.
                self._crowded_until = now() + _CROWDED_FACTOR * min(waited, 0.005)
            if heard:
                return
        if check is None:
            listen()
        else:
            while not listen(True, CHECK_SECONDS):
                check()
        # Waits tend to repeat. Spinning through the start of each long one would be waste.
        self._last_wait_was_short = now() - start < 2 * patience
