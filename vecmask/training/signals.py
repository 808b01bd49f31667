"""Turn the signals that would end the process into an orderly stop."""

import os
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

GRACE_SECONDS = 1.5
"""How long training has to come to its next step, before it is stopped wherever it is."""

# `timeout` and some launchers send one signal twice: to the process, and to its group.
_DUPLICATE_SECONDS = 0.05

_FROM_THE_USER = (signal.SIGINT, signal.SIGTERM)
_FROM_THE_SYSTEM = ("SIGHUP", "SIGBREAK", "SIGUSR1", "SIGUSR2", "SIGXCPU")
"""A closed terminal, or a scheduler's warning. These repeat unasked, so a second one changes nothing."""


class Stopped(BaseException):
    """Ends training early. Like KeyboardInterrupt, it passes through an env's `except Exception`."""


class StopSignals:
    """While it is entered, a first signal asks for a stop, and a second ends the process at once.

    :param may_exit: false in a process that is the user's, where the second raises KeyboardInterrupt
    """

    def __init__(self, may_exit: bool = True) -> None:
        self.number: int | None = None
        self._may_exit = may_exit
        self._resender: threading.Thread | None = None
        self._received_at = 0.0
        self._interruptible = False
        self._resent = False
        self._done = threading.Event()
        self._previous: dict[int, Any] = {}

    def __enter__(self) -> "StopSignals":
        if threading.current_thread() is not threading.main_thread():
            return self
        numbers = list(_FROM_THE_USER)
        for name in _FROM_THE_SYSTEM:
            # Not one that is ignored, as under nohup, or that the user's code handles.
            if hasattr(signal, name) and signal.getsignal(getattr(signal, name)) == signal.SIG_DFL:
                numbers.append(getattr(signal, name))
        self._previous = {number: signal.signal(number, self._handle) for number in numbers}
        return self

    def __exit__(self, *error: object) -> None:
        self._done.set()
        if self._resender is not None:
            self._resender.join()
        for number, handler in self._previous.items():
            signal.signal(number, handler)

    def check(self) -> None:
        """Raise `Stopped` if a stop was asked for. Call it where the run's state is consistent."""
        if self.number is not None:
            raise Stopped

    @contextmanager
    def breaking_in(self, allowed: bool = True) -> Iterator[None]:
        """Say whether an overdue stop may be raised inside this block: in a hung step yes, in a save no."""
        before = self._interruptible
        self._interruptible = allowed
        try:
            yield
        finally:
            self._interruptible = before

    def request(self, number: int) -> None:
        """Ask for a stop as that signal would, from any thread. The signal itself may still follow."""
        if self.number is None:
            self.number = number
            resender = threading.Thread(target=self._resend, args=(number,), daemon=True)
            resender.start()
            self._resender = resender

    def _handle(self, number: int, frame: FrameType | None) -> None:
        if not self._received_at and not self._resent:
            self._received_at = time.monotonic()
            self.request(number)
        elif self._resent:
            self._resent = False
            if self._interruptible:
                self._interruptible = False
                raise Stopped
        elif number in _FROM_THE_USER and time.monotonic() - self._received_at > _DUPLICATE_SECONDS:
            if not self._may_exit:
                raise KeyboardInterrupt
            os._exit(128 + number)

    def _resend(self, number: int) -> None:
        """Only a signal handler can raise in the main thread, so send that thread the signal again."""
        while not self._done.wait(GRACE_SECONDS):
            if self._interruptible and not self._resent:
                self._resent = True
                if hasattr(signal, "pthread_kill"):
                    signal.pthread_kill(threading.main_thread().ident or 0, number)
                else:
                    signal.raise_signal(number)
