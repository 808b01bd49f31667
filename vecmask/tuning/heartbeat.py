"""Find the trials whose command has vanished.

Optuna's own heartbeat needs `Study.optimize` and a database. This one is a trial's attribute, so it works
in a journal file too, and it does not need the machines' clocks to agree.
"""

import os
import socket
import time
from pathlib import Path
from typing import Any

import psutil
from optuna.trial import FrozenTrial

BEAT_SECONDS = 5.0
GRACE_SECONDS = 30.0


def _machine() -> str:
    """Containers can share a host's name, and each has process ids of its own."""
    namespace = Path("/proc/self/ns/pid")
    return f"{socket.gethostname()} {namespace.readlink() if namespace.is_symlink() else ''}".strip()


def owner() -> dict[str, Any]:
    return {"machine": _machine(), "pid": os.getpid()}


def _has_ended(process: dict[str, Any]) -> bool:
    if process["machine"] != _machine():
        return False
    try:
        return psutil.Process(process["pid"]).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


class HeartbeatMonitor:
    def __init__(self) -> None:
        self._seen: dict[int, tuple[float, float]] = {}

    def vanished(self, running: list[FrozenTrial]) -> list[FrozenTrial]:
        """The trials whose heartbeat or process has stopped. Other programs' trials have no heartbeat."""
        now, beating = time.monotonic(), [trial for trial in running if "heartbeat" in trial.user_attrs]
        before, self._seen = self._seen, {}
        gone = []
        for trial in beating:
            beat = trial.user_attrs["heartbeat"]
            last_beat, since = before.get(trial.number, (None, now))
            self._seen[trial.number] = beat, since if beat == last_beat else now
            if (beat == last_beat and now - since > GRACE_SECONDS) or _has_ended(trial.user_attrs["owner"]):
                gone.append(trial)
        return gone
