"""The zoo's run folder: where its files are, and how one is found or claimed."""

import re
import uuid
from collections.abc import Callable
from dataclasses import dataclass
from itertools import count
from pathlib import Path

from vecmask.errors import ConfigError, Problem, saving
from vecmask.locks import Lock, LockBusy, is_locked, way_out_of


def folder_name(env: str) -> str:
    """An env's name in paths. As in the zoo, `ALE/Pong-v5` gives `ALE-Pong-v5`, and `pkg:Shop` `Shop`."""
    return re.sub(r"[^\w.+-]|^\.", "-", env.rpartition(":")[2])


@dataclass(frozen=True)
class RunFolder:
    path: Path
    env_name: str

    @classmethod
    def create(cls, log_folder: str, algo: str, env: str, unique: bool = False) -> "RunFolder":
        parent, name = Path(log_folder, algo), folder_name(env)
        suffix = f"_{uuid.uuid4()}" if unique else ""
        last = max((run.number for run in cls.all_of(log_folder, algo, env)), default=0)
        return cls(claim_numbered(lambda number: parent / f"{name}_{number}{suffix}", last + 1), name)

    @classmethod
    def at(cls, path: Path) -> "RunFolder":
        """The run in a folder, which may have been renamed, or have lost some of its files."""
        files = (
            file for name in ("args.yml", "config.yml", "command.txt") for file in path.glob(f"*/{name}")
        )
        inner = next(files, None)
        return cls(path, inner.parent.name if inner else re.sub(r"_\d+(_[-\w]{36})?$", "", path.name))

    @classmethod
    def all_of(cls, log_folder: str, algo: str, env: str) -> list["RunFolder"]:
        """The runs of an algorithm on an env, the oldest first."""
        parent, name = Path(log_folder, algo), folder_name(env)
        runs = [cls(path, name) for path in parent.iterdir() if path.is_dir()] if parent.is_dir() else []
        return sorted((run for run in runs if run.number), key=lambda run: (run.number, run.path.name))

    @property
    def number(self) -> int:
        match = re.fullmatch(rf"{re.escape(self.env_name)}_(\d+)(_[0-9a-f-]{{36}})?", self.path.name)
        return int(match[1]) if match else 0

    @property
    def final_model(self) -> Path:
        return self.path / f"{self.env_name}.zip"

    @property
    def best_model(self) -> Path:
        return self.path / "best_model.zip"

    @property
    def params(self) -> Path:
        """The folder of config.yml, args.yml, command.txt and vecnormalize.pkl."""
        return self.path / self.env_name

    @property
    def record(self) -> Path:
        return self.path / "run.json"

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
    def monitor_files(self) -> list[Path]:
        return sorted(self.path.glob("*.monitor.csv"))

    def video(self, steps: int) -> Path:
        return self.path / "videos" / f"evaluation_{steps}_steps.mp4"

    def checkpoint(self, steps: int, rolling: bool = False) -> Path:
        """A checkpoint's path. Those of `--save-freq` are kept, and rolling ones make way for newer ones."""
        return self.path / ("checkpoints" if rolling else "") / f"rl_model_{steps}_steps.zip"

    def checkpoints(self) -> list[tuple[int, Path]]:
        """The kept and the rolling checkpoints with their steps, the newest first."""
        paths = [*self.path.glob("checkpoints/rl_model_*_steps.zip"), *self.path.glob("rl_model_*_steps.zip")]
        found = [(int(steps), path) for path in paths if (steps := path.name.split("_")[2]).isdecimal()]
        return sorted(found, key=lambda pair: -pair[0])

    def lock(self) -> Lock:
        """The lock that a live run holds. It ends with the process, however that ends."""
        return Lock(self.path / ".lock")

    def hold(self) -> Lock:
        """Take that lock, or refuse to run beside the process that has it."""
        lock = self.lock()
        with saving(self.path):
            try:
                # Another run's preflight may hold it for a moment, to see whether this one is alive.
                lock.acquire(seconds=1)
            except LockBusy:
                raise ConfigError(self.still_alive()) from None
        return lock

    def is_alive(self, watch: bool = False) -> bool:
        """:param watch: where the file system has no flock, wait for another machine's sign of life"""
        return is_locked(self.lock().path, watch)

    def still_alive(self) -> Problem:
        what = f"the run in {self.path} is still alive in another process."
        fix = "Stop it first, or leave out --resume to start a run beside it."
        return Problem("--resume", what, f"{fix} {way_out_of(self.lock().path)}".strip())


def in_natural_order(path: Path) -> list[list[str | int]]:
    """A key by which run 10 comes after run 9."""
    parts = (re.split("([0-9]+)", name) for name in path.parts)
    return [[int(one) if index % 2 else one for index, one in enumerate(part)] for part in parts]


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
