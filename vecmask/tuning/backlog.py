"""Ride out an outage of the study's storage: writes wait in order, and the trials go on."""

import time
from collections import deque
from collections.abc import Callable
from typing import TypeVar

from vecmask.errors import StudyError
from vecmask.tuning.storage import STORAGE_ERRORS, explain

PATIENCE_SECONDS = 600.0
RETRY_SECONDS = 1.0

T = TypeVar("T")


class Backlog:
    """Every use of the storage goes through here. An action may be cut short, and is then called again.

    :param on_outage: called each time that the storage fails
    """

    def __init__(self, note: Callable[[str], None], on_outage: Callable[[], None]) -> None:
        self._note, self._on_outage = note, on_outage
        self._writes: deque[tuple[Callable[[], object], str]] = deque()
        self._down_since: float | None = None
        self._next_try = 0.0
        self._cause = ""

    @property
    def is_down(self) -> bool:
        return self._down_since is not None

    def write(self, action: Callable[[], object], content: str = "") -> None:
        """Now or later. `content` is told to the user if it is never written."""
        self._writes.append((action, content))
        self.attempt()

    def attempt(self, action: Callable[[], T] | None = None) -> T | None:
        """Make the waiting writes, and then call `action`. None while the storage is down."""
        if time.monotonic() < self._next_try or not (action or self._writes):
            return None
        try:
            while self._writes:
                self._writes[0][0]()
                self._writes.popleft()
            result = action() if action else None
        except STORAGE_ERRORS as error:
            self._failed(error)
            return None
        if self.is_down:
            self._down_since = None
            self._note("The study's storage is back.")
        return result

    def insist(self, action: Callable[[], T], is_stopping: Callable[[], bool]) -> T:
        """Like `attempt`, but wait for the storage. A command that is stopping tries only once."""
        while True:
            time.sleep(max(0.0, self._next_try - time.monotonic()))
            if results := self.attempt(lambda: [action()]):
                return results[0]
            self.give_up_after(0 if is_stopping() else PATIENCE_SECONDS)

    def give_up_after(self, seconds: float) -> None:
        if self._down_since is None or time.monotonic() - self._down_since < seconds:
            return
        unwritten = "".join(f"\nNot recorded: {content}" for _, content in self._writes if content)
        raise StudyError(
            f"the study's storage failed: {self._cause}. "
            f"The trials that it has recorded stand; run the command again.{unwritten}"
        )

    def _failed(self, error: BaseException) -> None:
        self._cause, self._next_try = explain(error), time.monotonic() + RETRY_SECONDS
        self._on_outage()
        if not self.is_down:
            self._down_since = time.monotonic()
            self._note(
                f"The study's storage failed: {self._cause}. "
                f"The trials go on, and it is tried again for {PATIENCE_SECONDS / 60:g} minutes."
            )
