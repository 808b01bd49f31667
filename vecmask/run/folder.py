"""The zoo's run folder: where its files are, which folders are runs, and how one is found or claimed."""

import os
import re
import uuid
from collections.abc import Callable, Collection
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import NamedTuple

from vecmask.errors import ConfigError, Problem, saving
from vecmask.locks import Lock, LockBusy, is_locked, way_out_of
from vecmask.run.files import Note, ignore_note

REPLAY_BUFFER_FILE = "replay_buffer.pkl"
_RECORD_FILE = "run.json"
_LOCK_FILE = ".lock"
_STUDY_FILES = ("study.json", "study.db", "trials.csv")


def folder_name(env: str) -> str:
    """Return an env's name in paths. As in the zoo, `ALE/Pong-v5` is `ALE-Pong-v5`, and `pkg:Shop` `Shop`."""
    return re.sub(r"[^\w.+-]|^\.", "-", env.rpartition(":")[2])


@dataclass(frozen=True)
class RunFolder:
    """The paths of a run's files, and its lock. `Run` reads the files, and `RunWriter` writes them."""

    path: Path
    env_name: str

    @classmethod
    def create(cls, log_folder: str, algo: str, env: str, unique: bool = False) -> "RunFolder":
        """Make the folder with the next free number."""
        parent = Path(log_folder, algo)
        name = folder_name(env)
        suffix = f"_{uuid.uuid4()}" if unique else ""
        last = max((folder.number for folder in cls.all_of(log_folder, algo, env)), default=0)
        return cls(claim_numbered(lambda number: parent / f"{name}_{number}{suffix}", last + 1), name)

    @classmethod
    def at(cls, path: Path) -> "RunFolder":
        """Return the folder at a path. It may have been renamed, or have lost some of its files."""
        for name in ("args.yml", "config.yml", "command.txt"):
            for file in path.glob(f"*/{name}"):
                return cls(path, file.parent.name)
        return cls(path, re.sub(r"_\d+(_[-\w]{36})?$", "", path.name))

    @classmethod
    def all_of(cls, log_folder: str, algo: str, env: str) -> list["RunFolder"]:
        """Return the folders of an algorithm on an env, the oldest first."""
        parent = Path(log_folder, algo)
        if not parent.is_dir():
            return []
        name = folder_name(env)
        folders = [cls(path, name) for path in parent.iterdir() if path.is_dir()]
        numbered = [folder for folder in folders if folder.number]
        return sorted(numbered, key=lambda folder: (folder.number, folder.path.name))

    @property
    def number(self) -> int:
        """The `n` of `<env>_<n>`, or 0 for a folder with another name."""
        match = re.fullmatch(rf"{re.escape(self.env_name)}_(\d+)(_[0-9a-f-]{{36}})?", self.path.name)
        return int(match[1]) if match else 0

    @property
    def record(self) -> Path:
        return self.path / _RECORD_FILE

    @property
    def final_model(self) -> Path:
        return self.path / f"{self.env_name}.zip"

    @property
    def best_model(self) -> Path:
        return self.path / "best_model.zip"

    @property
    def replay_buffer(self) -> Path:
        return self.path / REPLAY_BUFFER_FILE

    @property
    def evaluations(self) -> Path:
        return self.path / "evaluations.npz"

    @property
    def baselines(self) -> Path:
        return self.path / "baselines.json"

    @property
    def diagnostics(self) -> Path:
        return self.path / "diagnostics.jsonl"

    @property
    def curves(self) -> Path:
        return self.path / "curves.json"

    @property
    def monitor_files(self) -> list[Path]:
        return sorted(self.path.glob("*.monitor.csv"))

    @property
    def params(self) -> Path:
        """The inner folder, which has the files below and command.txt."""
        return self.path / self.env_name

    @property
    def flags_file(self) -> Path:
        return self.params / "args.yml"

    @property
    def settings_file(self) -> Path:
        return self.params / "config.yml"

    @property
    def objects_file(self) -> Path:
        """The settings that YAML cannot hold, such as a .py config's own classes and functions."""
        return self.params / "config.pkl"

    @property
    def agents_file(self) -> Path:
        """The spaces of a PettingZoo env's agents."""
        return self.params / "agents.pkl"

    @property
    def spaces_file(self) -> Path:
        """The env's own spaces, if the policy sees others."""
        return self.params / "spaces.pkl"

    @property
    def statistics_file(self) -> Path:
        """The `VecNormalize` that the zoo reads, whichever of the run's models it plays."""
        return self.params / "vecnormalize.pkl"

    def video(self, steps: int) -> Path:
        return self.path / "videos" / f"evaluation_{steps}_steps.mp4"

    def checkpoint(self, steps: int, rolling: bool = False) -> Path:
        """Return a checkpoint's path. One of `--save-freq` stays, and a rolling one makes way for newer."""
        parent = self.path / "checkpoints" if rolling else self.path
        return parent / f"rl_model_{steps}_steps.zip"

    def checkpoints(self) -> list[tuple[int, Path]]:
        """Return the kept and the rolling checkpoints with their steps, the newest first."""
        checkpoints = []
        for pattern in ("checkpoints/rl_model_*_steps.zip", "rl_model_*_steps.zip"):
            for path in self.path.glob(pattern):
                steps = path.name.split("_")[2]
                if steps.isdecimal():
                    checkpoints.append((int(steps), path))
        return sorted(checkpoints, key=lambda pair: -pair[0])

    def hold(self) -> Lock:
        """Take the lock of a live run, or refuse to run beside the process that has it.

        The lock ends with the process, however that ends.
        """
        lock = Lock(self.path / _LOCK_FILE)
        with saving(self.path):
            try:
                # Another run's preflight may hold it for a moment, to see whether this one is alive.
                lock.acquire(seconds=1)
            except LockBusy:
                raise ConfigError(self.still_alive()) from None
        return lock

    def is_alive(self, watch: bool = False) -> bool:
        """Return whether a process holds the run.

        :param watch: where the file system has no flock, wait for another machine's sign of life
        """
        return is_locked(self.path / _LOCK_FILE, watch)

    def still_alive(self) -> Problem:
        return alive_elsewhere(f"the run in {self.path}", self.path / _LOCK_FILE)


def alive_elsewhere(run: str, lock_file: Path) -> Problem:
    """Return the refusal to resume a run, described in words, whose lock another process holds."""
    fix = f"Stop it first, or leave out --resume to start a run beside it. {way_out_of(lock_file)}"
    return Problem("--resume", f"{run} is still alive in another process.", fix.strip(), code="run-is-alive")


def claim_numbered(path_of: Callable[[int], Path], first: int) -> Path:
    """Make the first folder of a series that nobody else has made. `mkdir` decides any race."""
    for number in count(first):
        path = path_of(number)
        with saving(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            try:
                path.mkdir()
                break
            except FileExistsError:
                continue
    return path


def is_run(path: Path, with_settings: bool = False) -> bool:
    """Return whether a folder is a run, whole or not.

    :param with_settings: count only one that says how it was trained, or has lost the files that did. A
        script that uses SB3 alone leaves logs and no settings, so the models beside those are in no run.
    """
    _, inner, files = next(os.walk(path), ("", [], []))
    if _has_settings(path, inner, files):
        return True
    if any(RunFolder(path, name).number for name in inner):
        return True
    # A run that was stopped as it began has only its lock.
    return not with_settings and (_has_logs(files) or _LOCK_FILE in files)


def _has_settings(path: Path, inner: Collection[str], files: Collection[str]) -> bool:
    # Unlike Path.exists, this does not raise for a folder that may not be entered.
    return _RECORD_FILE in files or any(os.path.exists(path / name / "args.yml") for name in inner)  # noqa: PTH110


def _has_logs(files: Collection[str]) -> bool:
    return any(name == "evaluations.npz" or name.endswith("monitor.csv") for name in files)


class Contents(NamedTuple):
    """The folders of the runs and the studies in a log folder."""

    runs: list[Path]
    studies: list[Path]


def contents_of(root: Path, note: Note = ignore_note) -> Contents:
    """Look at any depth, and list in the order of the paths. Links are followed, and no folder is twice."""
    if not root.is_dir():
        raise ConfigError(not_a_folder(root))

    def cannot_enter(error: OSError) -> None:
        note(f"{error.filename} is left out: {error.strerror}.")

    runs = []
    studies = []
    seen = set()
    for folder, inner, files in os.walk(root, onerror=cannot_enter, followlinks=True):
        path = Path(folder)
        status = path.stat()
        identity = (status.st_dev, status.st_ino or path.resolve())  # Some file systems number no files.
        if identity in seen:
            inner.clear()
            continue
        seen.add(identity)
        if _has_settings(path, inner, files):
            runs.append(path)
            inner.clear()
        elif _has_logs(files):  # A script that used SB3 alone may have left these above other runs.
            runs.append(path)
        elif any(name in files for name in _STUDY_FILES) and path.resolve().parent.name == "studies":
            studies.append(path)
        inner.sort(key=lambda name: ((path / name).is_symlink(), name))
    return Contents(sorted(runs, key=_in_natural_order), sorted(studies, key=_in_natural_order))


def _in_natural_order(path: Path) -> list[list[str | int]]:
    """Return a key by which run 10 comes after run 9."""
    key = []
    for name in path.parts:
        pieces: list[str | int] = list(re.split("([0-9]+)", name))
        pieces[1::2] = [int(digits) for digits in pieces[1::2]]
        key.append(pieces)
    return key


def not_a_folder(path: Path) -> Problem:
    fix = "Name a run, or the log folder that train wrote to."
    return Problem(str(path), "is not a folder.", fix, code="no-such-folder")
