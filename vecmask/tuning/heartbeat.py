"""Find the trials whose command has vanished.

Optuna's own heartbeat needs `Study.optimize` and a database. This one is a trial's attribute, so it works
in a journal file too, and it does not need the machines' clocks to agree.
"""

import os
import socket
import time
import uuid
from pathlib import Path
from typing import Any

import psutil
from optuna.trial import FrozenTrial

BEAT_SECONDS = 5.0
GRACE_SECONDS = 30.0

_BOOT_ID = Path("/proc/sys/kernel/random/boot_id")


def _machine() -> str:
    """Names the space in which a process id holds.

    Machines can share a hostname, and the root PID namespace has the same id on each, so the boot tells them
    apart. Containers share their host's boot, and the namespace tells those apart.
    """
    try:
        return f"{socket.gethostname()} {_BOOT_ID.read_text().strip()} {Path('/proc/self/ns/pid').readlink()}"
    except OSError:
        return f"{socket.gethostname()} {uuid.getnode():x} {psutil.boot_time():.0f}"


def owner() -> dict[str, Any]:
    """Who runs a trial. Each call names another command."""
    return {"machine": _machine(), "pid": os.getpid(), "command": uuid.uuid4().hex}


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
            if (beat == last_beat and now - since > GRACE_SECONDS) or _has_ended(trial.user_attrs["owner"]):
                gone.append(trial)
        return gone
