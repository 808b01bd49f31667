"""Requests and replies between the trainer and one worker: a mailbox in shared memory and two semaphores.

Beside them runs a pipe, for a reply that comes in pieces. What is in it outlives the worker.
"""

import mmap
import os
import sys
import time
from collections.abc import Callable
from multiprocessing import util
from multiprocessing.context import BaseContext
from multiprocessing.synchronize import Semaphore

from vecmask.backends.shared_memory.segment import Segment

SPIN_SECONDS = 300e-6
"""Waking a sleeping process costs more than a cheap env's step, so a short wait is spent awake."""

LONGEST_SPIN_SECONDS = 2e-3
"""After a long step, a waiter spins for half of its CPU time: an idle virtual core wakes late, and cold."""

CHECK_SECONDS = 0.1

TIMED_WAITS_POLL = sys.platform == "darwin"
"""macOS has no sem_timedwait, so Python sleeps and looks again, ever more rarely."""

_CROWDED_FACTOR = 20
_SMALLEST_MAILBOX = 1 << 16
_HEADER_BYTES = 64
_TURN, _CODE, _LENGTH, _BUSY, _CANCELLED = range(5)

_give_way: Callable[[], None] = getattr(os, "sched_yield", lambda: time.sleep(0))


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
        self.mailbox = Segment()
        self.mailbox.map(_SMALLEST_MAILBOX)
        self.to_worker = context.Semaphore(0)
        # Only the trainer waits with a timeout.
        self.to_trainer = PipeSemaphore(context) if TIMED_WAITS_POLL else context.Semaphore(0)

    def trainer_end(self) -> "End":
        return End(self.mailbox, self.to_worker, self.to_trainer, parity=0)

    def worker_end(self) -> "End":
        return End(self.mailbox, self.to_trainer, self.to_worker, parity=1)

    def forget_names(self) -> None:
        """Once the worker has the semaphores, take their names out of /dev/shm, so that no kill leaves them.

        multiprocessing has no public way to do early what it does when a semaphore is collected.
        """
        names = [(lock.name,) for one in vars(self).values() if (lock := getattr(one, "_semlock", None))]
        for finalizer in list(getattr(util, "_finalizer_registry", {}).values()):
            if getattr(finalizer, "_args", None) in names:
                finalizer()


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
        self._crowded_until = self._cpu_before_work = 0.0

    @property
    def my_turn(self) -> bool:
        return self._header[_TURN] & 1 == self._parity

    @property
    def progress(self) -> tuple[int, int]:
        """It changes with each message, and whenever the worker turns to another env."""
        return self._header[_TURN], self._header[_BUSY]

    @property
    def code(self) -> int:
        return self._header[_CODE]

    def send(self, code: int, payload: bytes = b"") -> None:
        header = self._header
        if payload:
            end = _HEADER_BYTES + len(payload)
            (self._small if end <= _SMALLEST_MAILBOX else self._grown(end))[_HEADER_BYTES:end] = payload
        header[_CODE] = code
        header[_LENGTH] = len(payload)
        header[_TURN] += 1
        self.ring()

    def receive(self, check: Callable[[], None] | None = None) -> tuple[int, bytes]:
        """Wait for the other end's message. During a long wait `check` is called, and may raise."""
        header = self._header
        while True:
            if not self._listen(False):
                self._wait(check)
            if header[_TURN] & 1 == self._parity:
                break
        return header[_CODE], self.peek() if header[_LENGTH] else b""

    def peek(self) -> bytes:
        """The payload of the last message."""
        end = _HEADER_BYTES + self._header[_LENGTH]
        return (self._small if end <= _SMALLEST_MAILBOX else self._grown(end))[_HEADER_BYTES:end]

    def _grown(self, needed: int) -> mmap.mmap:
        size = _SMALLEST_MAILBOX
        while size < needed:
            size *= 8
        return self._mailbox.map(size)

    def _wait(self, check: Callable[[], None] | None) -> None:
        listen, now = self._listen, time.perf_counter
        start, cpu = now(), time.thread_time()
        patience = min(max(SPIN_SECONDS, (cpu - self._cpu_before_work) / 2), LONGEST_SPIN_SECONDS)
        self._cpu_before_work = cpu
        if self._last_wait_was_short and start > self._crowded_until:
            heard, waited = False, 0.0
            while not heard and waited < patience:
                _give_way()
                heard, waited = listen(False), now() - start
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
