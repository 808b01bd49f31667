"""Keep a copy of a job's run folder on the driver, so that the run outlives the job's own disk."""

import json
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path

from vecmask.errors import VecmaskError, saving
from vecmask.locks import Lock
from vecmask.run.checkpoints import drop_old_checkpoints
from vecmask.run.files import write_bytes
from vecmask.run.folder import RunFolder
from vecmask.run.record import write_record
from vecmask.run.run import Run
from vecmask.run.upgrade import Record

Files = dict[str, bytes | None]
"""By their paths in a run's folder. None stands for a file that was removed."""

TENSORBOARD = "tensorboard"
_RECORD = "run.json"
_NEVER_READ = ("videos", "wandb", TENSORBOARD)


def files_to_resume(folder: RunFolder) -> Files:
    """Return what a job needs to go on with the run. Older checkpoints and videos stay where they are."""
    run = Run(folder)
    start = run.start_point
    older = {path for _, path in run.folder.checkpoints()} - {start.path, *start.damaged}
    files: Files = {
        name: path.read_bytes()
        for name, path in _files_in(run.path)
        if path not in older and name.partition("/")[0] not in _NEVER_READ
    }
    record = dict(run.record)
    record.pop(TENSORBOARD, None)  # A path of the driver's.
    return files | {_RECORD: json.dumps(record).encode()}


class Scratch:
    """The job's end: a log folder of its own, and what the driver has of the run in it."""

    def __init__(self, path: Path) -> None:
        self.logs = path / "logs"
        self.tensorboard = path / TENSORBOARD
        self._sent: dict[str, tuple[int, ...]] = {}

    def restore(self, folder: Path, files: Files) -> None:
        """Lay out the files of a run that is to be resumed. The driver has them already."""
        for name, data in files.items():
            write_bytes(folder / name, data or b"")
        self._sent = {name: _stamp(folder / name) for name in files}

    def changes(self, folder: Path) -> Files:
        """Return the files that were written or removed since the last call."""
        paths = dict([*_files_in(folder), *_files_in(self.tensorboard, f"{TENSORBOARD}/")])
        files: Files = dict.fromkeys(self._sent.keys() - paths.keys())
        for name in files:
            del self._sent[name]
        for name, path in paths.items():
            with suppress(FileNotFoundError):  # Weights & Biases has a process of its own.
                stamp = _stamp(path)
                if stamp != self._sent.get(name):
                    files[name] = path.read_bytes()
                    self._sent[name] = stamp
        return files


class Mirror:
    """The driver's end. What cannot be written is tried again with the next changes.

    :param claim: gives the folder. It is not called for a job that never begins.
    """

    def __init__(self, claim: Callable[[], RunFolder]) -> None:
        self.folder: RunFolder | None = None
        self.error: VecmaskError | None = None
        self._claim = claim
        self._unwritten: Files = {}
        self._lock: Lock | None = None

    def open(self) -> RunFolder:
        """Hold the run's lock for the job, so that the run shows as alive and nobody else resumes it."""
        if self.folder is None:
            self.folder = self._claim()
        if self._lock is None:
            self._lock = self.folder.hold()
        return self.folder

    def close(self) -> None:
        if self._lock is not None:
            self._lock.release()

    def update(self, files: Files) -> None:
        self._unwritten |= files
        try:
            _write(self.open(), self._unwritten)
        except VecmaskError as error:
            self.error = error
        else:
            self._unwritten = {}
            self.error = None


def _write(folder: RunFolder, files: Files) -> None:
    """Write in the order of the run's own writes, so that it can be resumed wherever this is cut short."""
    written = {name: data for name, data in files.items() if data is not None}
    record = None
    if _RECORD in written:
        record = _moved(json.loads(written.pop(_RECORD)), folder.path.absolute())
    if record and not record["num_timesteps"]:
        write_record(folder, record)
    for name in sorted(written, key=lambda name: (name == folder.evaluations.name, name.endswith(".zip"))):
        write_bytes(folder.path / name, written[name])
    if record and record["num_timesteps"]:
        write_record(folder, record)
    removed = [folder.path / name for name, data in files.items() if data is None]
    for path in removed:
        with saving(path), suppress(PermissionError):  # On Windows a reader blocks this.
            path.unlink(missing_ok=True)
    drop_old_checkpoints(folder)


def _moved(record: Record, path: Path) -> Record:
    """Put the driver's paths in place of the job's, so that the run can be resumed here too."""
    events = record.get(TENSORBOARD)
    if events:
        record[TENSORBOARD] = str(path.joinpath(TENSORBOARD, *Path(events).parts[-2:]))
    if record["plan"]["resume_from"]:
        record["plan"]["resume_from"] = str(path)
    return record


def _files_in(folder: Path, prefix: str = "") -> Iterator[tuple[str, Path]]:
    """Yield each file's name and path, but not the lock, nor a file that is half written."""
    for path in folder.rglob("[!.]*"):
        if path.is_file():
            yield prefix + path.relative_to(folder).as_posix(), path


def _stamp(path: Path) -> tuple[int, ...]:
    status = path.stat()
    return status.st_ino, status.st_size, status.st_mtime_ns
