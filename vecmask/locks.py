"""A lock between processes that ends with its holder, on any file system.

It is the system's own file lock where there is one. Elsewhere, as on Lustre's `noflock`, NFS with no lock
daemon and some FUSE mounts, the holder keeps a lease beside the lock's file. A lease names its process, and
is touched every second for the sake of machines that cannot see that process.

filelock's `SoftFileLease` would not do: it takes over by an atomic exchange of two names, which those file
systems lack too, and it cannot say whether a holder lives without trying to take its place.
"""

import errno
import json
import math
import os
import random
import secrets
import socket
import sys
import threading
import time
import uuid
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import psutil
from filelock import FileLock, Timeout

BEAT_SECONDS = 1.0
SILENCE_SECONDS = 30.0
"""A lease from another machine has lapsed once nothing has touched it for this long."""

_NO_FLOCK = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP, errno.ENOTSUP)
_BOOT_ID = Path("/proc/sys/kernel/random/boot_id")
_LEASE_PREFIX = ".lease-"

Process = dict[str, Any]
"""A process as JSON data: its `machine`, its `pid`, and when it `started`."""


class LockBusy(Exception):
    """Another process has held a lock for as long as this one would wait."""


class Lock:
    """`with Lock(path):` waits for the lock and holds it. The file stays, so that all lock the same one."""

    def __init__(self, path: Path) -> None:
        self.path = path.absolute()  # The user's code may change the working folder.
        self._held = ExitStack()

    def acquire(self, seconds: float = math.inf) -> None:
        """Take the lock, or raise `LockBusy` after so many seconds."""
        deadline = time.monotonic() + seconds
        while not self._try_once():
            if time.monotonic() >= deadline:
                raise LockBusy(str(self.path))
            back_off()

    def release(self) -> None:
        self._held.close()

    def __enter__(self) -> "Lock":
        self.acquire()
        return self

    def __exit__(self, *error: object) -> None:
        self.release()

    def _try_once(self) -> bool:
        self.path.parent.mkdir(parents=True, exist_ok=True)
        lease = None
        with ExitStack() as held:
            try:
                held.enter_context(FileLock(self.path, timeout=0, thread_local=False, fallback_to_soft=False))
            except Timeout:
                return False
            except OSError as error:
                if error.errno not in _NO_FLOCK:
                    raise
                if is_locked(self.path):
                    return False
                lease = self._write_lease(held)
            else:
                # For a machine that mounts this folder with no flock.
                _sign(self.path, json.dumps(this_process()))
                held.callback(_sign, self.path, "")
            # Each writes before it looks, so of two that come at once, at least one sees the other.
            for rival in _leases_of(self.path):
                if rival == lease:
                    continue
                # An old date is no proof that it has lapsed: two machines' clocks may differ.
                if _is_live(rival, watch=False) or _is_live(rival, watch=True):
                    return False
                remove(rival)
            self._held = held.pop_all()
        return True

    def _write_lease(self, held: ExitStack) -> Path:
        self.path.write_text("")
        lease = self.path.with_name(f"{_LEASE_PREFIX}{secrets.token_hex(8)}-{self.path.name}")
        held.callback(remove, lease)
        lease.write_text(json.dumps(this_process()))
        released = threading.Event()
        heart = threading.Thread(target=_beat, args=(lease, released), daemon=True)
        heart.start()
        held.callback(heart.join)
        held.callback(released.set)
        return lease


def is_locked(path: Path, watch: bool = False) -> bool:
    """Whether a process holds the lock, or may: one that cannot be looked at counts as held.

    It writes nothing. A process that is taking the lock waits out this moment's hold.

    :param watch: do not go by the date of another machine's lease, but wait until it beats or has lapsed
    """
    try:
        return _has_system_lock(path) or any(_is_live(lease, watch) for lease in _leases_of(path))
    except OSError as error:
        return not isinstance(error, FileNotFoundError)


def way_out_of(path: Path) -> str:
    """Return advice for a lock that was taken with flock on another machine, and else nothing.

    If this machine mounts the folder with no flock, it cannot see that lock end.
    """
    with suppress(OSError):
        holder = _signer_of(path)
        if holder is not None and holder["machine"] != _machine():
            return f"If its process on {holder['machine'].split()[0]} is gone, delete {path}."
    return ""


def back_off() -> None:
    """Wait for a moment of random length, so that two who have met do not meet again."""
    time.sleep(random.SystemRandom().uniform(0.01, 0.09))


def remove(path: Path) -> None:
    """Remove a file that nobody holds. If it stays, it does no harm."""
    with suppress(OSError):
        path.unlink()


def remove_lock(path: Path) -> None:
    """Remove all that is left of a lock that nobody will take again."""
    for file in (*_leases_of(path), path):
        remove(file)


def _has_system_lock(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            if sys.platform == "win32":
                import msvcrt

                msvcrt.locking(file.fileno(), msvcrt.LK_NBLCK, 1)
                msvcrt.locking(file.fileno(), msvcrt.LK_UNLCK, 1)
            else:
                import fcntl

                # Shared, so that two who look at once do not take each other for the holder.
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
                fcntl.flock(file, fcntl.LOCK_UN)
    except FileNotFoundError:
        return False
    except OSError as error:
        if error.errno not in _NO_FLOCK:
            return True
        holder = _signer_of(path)
        return holder is not None and not has_ended(holder)
    return False


def _sign(path: Path, text: str) -> None:
    with suppress(OSError):  # The disk may be full, and Windows lets nobody write to a locked file.
        path.write_text(text)


def _signer_of(path: Path) -> Process | None:
    """Return the process that a lock's file or a lease names, unless it is empty or half written."""
    with suppress(ValueError):
        process = json.loads(path.read_bytes())
        if isinstance(process, dict) and {"machine", "pid"} <= process.keys():
            return process
    return None


def _leases_of(path: Path) -> list[Path]:
    leases = path.parent.glob(f"{_LEASE_PREFIX}*-*")
    return [lease for lease in leases if lease.name.split("-", 2)[2] == path.name]


def _beat(lease: Path, released: threading.Event) -> None:
    while not released.wait(BEAT_SECONDS):
        with suppress(OSError):
            os.utime(lease)


def _last_beat(lease: Path) -> float:
    with lease.open("rb") as file:  # NFS asks its server anew only when a file is opened.
        return os.fstat(file.fileno()).st_mtime


def _is_live(lease: Path, watch: bool) -> bool:
    with suppress(FileNotFoundError):  # It has been released.
        holder = _signer_of(lease)
        if holder is not None and holder["machine"] == _machine():
            return not has_ended(holder)
        last_beat = _last_beat(lease)
        seconds_left = SILENCE_SECONDS - abs(time.time() - last_beat)
        if not watch:
            return seconds_left > 0
        deadline = time.monotonic() + max(seconds_left, 3 * BEAT_SECONDS)
        while time.monotonic() < deadline:
            time.sleep(BEAT_SECONDS / 10)
            if _last_beat(lease) != last_beat:
                return True
    return False


def this_process() -> Process:
    return {"machine": _machine(), "pid": os.getpid(), "started": _start_of(psutil.Process())}


def has_ended(process: Process) -> bool:
    """Whether a process is known to have ended. Of one on another machine, nothing is known."""
    if process["machine"] != _machine():
        return False
    try:
        running = psutil.Process(process["pid"])
        # A restarted container gives the same ids to other processes.
        is_another = "started" in process and abs(_start_of(running) - process["started"]) > 0.1
        return is_another or running.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True
    except psutil.AccessDenied:
        return False


def _start_of(process: psutil.Process) -> float:
    """Return the start in seconds since the boot, which a correction of the clock does not change."""
    boot = psutil.boot_time()
    return process.create_time() - boot


def _machine() -> str:
    """Name the space in which a process id holds.

    Machines can share a hostname, and the root PID namespace has the same id on each, so the boot tells them
    apart. Containers share their host's boot, and the namespace tells those apart.
    """
    try:
        return f"{socket.gethostname()} {_BOOT_ID.read_text().strip()} {Path('/proc/self/ns/pid').readlink()}"
    except OSError:
        return f"{socket.gethostname()} {uuid.getnode():x} {psutil.boot_time():.0f}"
