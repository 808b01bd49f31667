"""Finished episodes, in the `monitor.csv` format of SB3's `Monitor`."""

import csv
import json
import os
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

from vecmask.errors import saving

_MOST_OPEN_FILES = 128
"""In a process that has more, a log is opened for each row. The usual limits are 256 and 1,024."""


def monitor_file(folder: Path | None, rank: int) -> Path | None:
    return folder and folder / f"{rank}.monitor.csv"


class FollowedLines:
    """How much of each monitor file is about steps that the trainer has seen, while the envs run ahead.

    Make it while they stand still, and count in `episodes` each env's episodes that are seen to end.
    """

    def __init__(self, folder: Path | None, n_envs: int) -> None:
        self.episodes = [0] * n_envs
        self._starts: dict[Path, tuple[int, int]] = {}
        for rank in range(n_envs):
            if file := monitor_file(folder, rank):
                with suppress(OSError):
                    self._starts[file] = rank, file.stat().st_size

    def of(self, file: Path) -> bytes:
        """The file, up to the last episode that has been seen."""
        content = file.read_bytes()
        rank, size = self._starts.get(file, (None, 0))
        if rank is None:
            return content
        unseen = content[size:].split(b"\n", self.episodes[rank])[-1]
        return content.removesuffix(unseen)

    def drop_the_rest(self) -> None:
        """For when the envs have been closed."""
        for file in self._starts:
            with suppress(OSError):  # A row too many is no reason to fail.
                os.truncate(file, len(self.of(file)))


class EpisodeLog:
    """One env's finished episodes, in a file or else in memory. `columns` are those after r, l and t.

    One that is itself called r, l or t is written as `env/r` and so on.
    """

    def __init__(
        self, path: Path | None, env_id: str | None, columns: Sequence[str] = (), append: bool = True
    ) -> None:
        self.t_start, self.env_id, self.columns = time.time(), env_id, tuple(columns)
        self.unsent: list[dict[str, Any]] | None = None
        """Where the file is on another machine, the rows that it has yet to get."""
        self._columns = {f"env/{key}" if key in ("r", "l", "t") else key: key for key in columns}
        self._unfiled: list[tuple[float, int, float]] = []
        self._file: IO[str] | None = None
        if path is not None:
            with saving(path):
                self._open(path, env_id, append)

    def _open(self, path: Path, env_id: str | None, append: bool) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        self._file = path.open("a+" if append else "w", buffering=1, encoding="utf-8", newline="")
        self._rows = csv.writer(self._file, lineterminator="\n")
        if self._file.tell() == 0:
            self._file.write(f"#{json.dumps({'t_start': self.t_start, 'env_id': str(env_id)})}\n")
            self._rows.writerow(["r", "l", "t", *self._columns])
        else:
            self._file.seek(0)
            self.t_start = json.loads(self._file.readline()[1:])["t_start"]
            self._file.seek(0, 2)
        self._path = path.absolute()
        if self._file.fileno() > _MOST_OPEN_FILES:
            self._file.close()

    def record(self, total: float, length: int, values: dict[str, Any]) -> dict[str, Any]:
        """Returns what goes in `info["episode"]`."""
        elapsed = time.time() - self.t_start
        episode = {"r": total, "l": length, "t": round(elapsed, 6)}
        values = {"is_success": False} | values  # Some envs set it only on a win.
        episode.update((name, values[key]) for name, key in self._columns.items())
        if self._file is None:
            self._unfiled.append((total, length, elapsed))
        else:
            self.write(episode)
        if self.unsent is not None:
            self.unsent.append(episode.copy())
        return episode

    def write(self, episode: dict[str, Any]) -> None:
        assert self._file is not None
        with saving(self._path):
            if self._file.closed:
                with self._path.open("a", encoding="utf-8", newline="") as file:
                    csv.writer(file, lineterminator="\n").writerow(episode.values())
            else:
                self._rows.writerow(episode.values())

    def episodes(self) -> list[tuple[float, int, float]]:
        """Read back from the file where there is one, so that a run of days holds no list of them."""
        if self._file is None:
            return self._unfiled
        with Path(self._file.name).open(encoding="utf-8", newline="") as file:
            return [(float(row[0]), int(row[1]), float(row[2])) for row in list(csv.reader(file))[2:]]

    def close(self) -> None:
        if self._file is not None:
            with suppress(OSError):  # All that can be unwritten is the row whose failure has been raised.
                self._file.close()
