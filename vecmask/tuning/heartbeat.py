"""Find the trials whose command has vanished.

Optuna's own heartbeat needs `Study.optimize` and a database. This one is a trial's attribute, so it works
in a journal file too, and it does not need the machines' clocks to agree.
"""

import time
import uuid
from typing import Any

from optuna.trial import FrozenTrial

from vecmask.locks import has_ended, this_process

BEAT_SECONDS = 5.0
GRACE_SECONDS = 30.0


def owner() -> dict[str, Any]:
    """Who runs a trial. Each call names another command."""
    return this_process() | {"command": uuid.uuid4().hex}


class HeartbeatMonitor:
    def __init__(self) -> None:
        self._seen: dict[int, tuple[float, float]] = {}

    def forget(self) -> None:
        """Give every trial its grace anew: no heart can beat while the storage is down."""
        self._seen = {}

    def vanished(self, running: list[FrozenTrial]) -> list[FrozenTrial]:
        """The trials whose heartbeat or process has stopped. Other programs' trials have no heartbeat."""
        now, beating = time.monotonic(), [trial for trial in running if "heartbeat" in trial.user_attrs]
        before, self._seen = self._seen, {}
        gone = []
        for trial in beating:
            beat = trial.user_attrs["heartbeat"]
            last_beat, since = before.get(trial.number, (None, now))
            self._seen[trial.number] = beat, since if beat == last_beat else now
            if (beat == last_beat and now - since > GRACE_SECONDS) or has_ended(trial.user_attrs["owner"]):
                gone.append(trial)
        return gone
