"""The files that keep the kernels' machine code. None is read that another user could have written."""

import hashlib
import os
import stat
import sys
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

_IN_THE_INSTALLATION = Path(__file__).with_name("__pycache__")
_DIGEST_BYTES = 32
_OTHERS_WRITE = stat.S_IWGRP | stat.S_IWOTH


def folders() -> Iterator[Path]:
    """Yield the folders to try, the best first. The last is for a read-only container with no home."""
    named = os.environ.get("NUMBA_CACHE_DIR")
    if named:
        yield Path(named, "vecmask")
    else:
        yield _IN_THE_INSTALLATION
        with suppress(RuntimeError):
            yield Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "vecmask")
    with suppress(OSError):
        user = 0 if sys.platform == "win32" else os.geteuid()
        yield Path(tempfile.gettempdir(), f"vecmask-{user}")


def private_folder(folder: Path) -> Path:
    """Make the folder if need be, and return its real path. Raise an OSError if others could change it."""
    folder = folder.absolute()
    real = Path(os.path.realpath(folder))
    for link in (folder, *folder.parents):
        if link.is_symlink():
            _check_owner(link, link.lstat())
    for part in (*reversed(real.parents), real):
        if not part.is_dir():
            # Whatever the umask. Outside /tmp others may read it, since root may compile for them.
            is_among_others = part.parent.stat().st_mode & _OTHERS_WRITE
            part.mkdir(0o700 if is_among_others else 0o755, exist_ok=True)
        status = part.lstat()
        _check_owner(part, status)
        # In a folder such as /tmp, all may add an entry, but none may replace another's.
        if part == real or not status.st_mode & stat.S_ISVTX:
            _check_mode(part, status)
    return real


def read(path: Path) -> bytes | None:
    """Return the code in a file of a private folder, unless it is missing, damaged or open to others."""
    try:
        status = path.lstat()
        _check_owner(path, status)
        _check_mode(path, status)
        if not stat.S_ISREG(status.st_mode):
            return None
        content = path.read_bytes()
    except OSError:
        return None
    digest, code = content[:_DIGEST_BYTES], content[_DIGEST_BYTES:]
    if digest != _digest(path, code):
        return None
    return code


def write(path: Path, code: bytes) -> None:
    """Write a new file, which keeps nothing of one in its place: not its owner, its mode or its link."""
    path.unlink(missing_ok=True)
    with open(path, "xb", opener=lambda name, flags: os.open(name, flags, 0o644)) as file:
        file.write(_digest(path, code) + code)


def _digest(path: Path, code: bytes) -> bytes:
    """Hash the name too, so that the file of another version or processor passes under no other."""
    return hashlib.sha256(path.name.encode() + code).digest()


def _check_owner(path: Path, status: os.stat_result) -> None:
    if sys.platform == "win32":  # It has access lists, and no owner or mode in `stat`.
        return
    trusted = {os.geteuid(), 0}
    if stat.S_ISDIR(status.st_mode):
        trusted.add(Path("/").stat().st_uid)  # In a sandbox, root may go by another number.
    if status.st_uid not in trusted:
        raise PermissionError(f"{path} belongs to another user")


def _check_mode(path: Path, status: os.stat_result) -> None:
    if sys.platform != "win32" and status.st_mode & _OTHERS_WRITE:
        raise PermissionError(f"other users can write to {path}")
