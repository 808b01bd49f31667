"""What a run logs as it learns: evaluations.npz, the monitor files, diagnostics.jsonl and its diagnoses."""

import io
import json
import math
import os
import warnings
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from vecmask.errors import one_line
from vecmask.run.files import Note, reading, write_text

NAN = math.nan
_BLOCK_BYTES = 16_384


def read_evaluations(path: Path) -> dict[str, np.ndarray]:
    """Return the arrays of an evaluations.npz. `results` has a row for each of `timesteps`."""
    with reading(path), path.open("rb") as file, np.load(file) as stored:
        arrays = dict(stored)
        return arrays | {"results": arrays["results"].astype(float).reshape(len(arrays["timesteps"]), -1)}


class LoggedEpisodes(NamedTuple):
    """Training episodes, in the order of their ends. `seconds` count from the start of the first env."""

    rewards: np.ndarray
    lengths: np.ndarray
    seconds: np.ndarray


def read_episodes(folder: Path, note: Note, last: int | None = None) -> LoggedEpisodes:
    """Return all of a run's episodes, or the `last` few. A file that cannot be read is left out."""
    tables = []
    for file in sorted(folder.glob("*monitor.csv")):
        try:
            t_start, table = _read_monitor(file, last)
        except (OSError, ValueError, KeyError, TypeError) as error:
            note(f"{file} is left out: {one_line(error)}")
            continue
        if len(table):
            tables.append((t_start, table))
    if not tables:
        return LoggedEpisodes(*np.empty((3, 0)))
    began = min(t_start for t_start, _ in tables)
    episodes = np.concatenate([table + np.array([0, 0, t_start - began]) for t_start, table in tables])
    episodes = episodes[episodes[:, 2].argsort(kind="stable")]
    if last:
        episodes = episodes[-last:]
    return LoggedEpisodes(*episodes.T)


def _read_monitor(path: Path, last: int | None) -> tuple[float, np.ndarray]:
    """Return when the env started, and the columns `r`, `l` and `t`."""
    header, rows = _read_lines(path, last)
    if last and not header:  # A glance at a run's progress may come before its env has written a line.
        return 0.0, np.empty((0, 3))
    t_start = float(json.loads(header[1:])["t_start"])
    with warnings.catch_warnings(action="ignore"):  # Of a file with no episodes yet.
        table = np.loadtxt(
            io.StringIO(rows), usecols=(0, 1, 2), ndmin=2, delimiter=",", quotechar='"', comments=None
        )
    return t_start, table


def _read_lines(path: Path, last: int | None) -> tuple[str, str]:
    """Return the first line, and the rows below the columns' names: all, or at least the `last` few."""
    with path.open("rb") as file:
        header = file.readline()
        file.readline()
        first_row = file.tell()
        size = _BLOCK_BYTES
        while True:
            start = first_row
            if last:
                start = max(file.seek(0, os.SEEK_END) - size, first_row)
            file.seek(start)
            rows = file.read()
            if start == first_row:
                break
            # A quoted value may have line breaks, and then only the first row is a safe place to start.
            if last and rows.count(b"\n") > last and b'"' not in rows:
                rows = rows.partition(b"\n")[2]
                break
            size *= 8
    whole_rows = rows[: rows.rfind(b"\n") + 1]  # A live run's last line may be half written.
    return header.decode("utf-8", "replace"), whole_rows.decode("utf-8", "replace")


@dataclass(frozen=True)
class Sample:
    """A summary of some transitions. NaN stands for what the algorithm or the env does not give.

    :param episodes: how many of the last training episodes `return_*` and `metrics` are of
    :param reward_low: of a step, as the learner gets it
    :param target_rms: of the critic's targets
    :param value_loss: the mean squared error on those targets; off-policy, the loss that was logged
    :param obs_rms: that of `obs_entry`, the largest entry which nothing scales
    :param obs_std: the largest of any entry
    :param obs_sum: of one observation, to tell it from that of another sample
    :param entropy: the policy's, in nats
    :param legal_entropy: that of a uniform choice among the legal actions
    :param legal_share: of the mask's flags
    """

    steps: int
    seconds: float = 0.0
    episodes: int = 0
    return_mean: float = NAN
    return_std: float = NAN
    return_low: float = NAN
    return_high: float = NAN
    reward_low: float = NAN
    reward_high: float = NAN
    reward_mean: float = NAN
    reward_rms: float = NAN
    target_rms: float = NAN
    target_std: float = NAN
    value_loss: float = NAN
    explained_variance: float = NAN
    obs_entry: str = ""
    obs_rms: float = NAN
    obs_std: float = NAN
    obs_sum: float = NAN
    entropy: float = NAN
    legal_entropy: float = NAN
    approx_kl: float = NAN
    legal_share: float = NAN
    tied_groups: float = NAN
    metrics: dict[str, float] = field(default_factory=dict)


def append_sample(path: Path, sample: Sample) -> None:
    with path.open("a", encoding="utf-8") as file:
        file.write(_as_line(sample))


def write_samples(path: Path, samples: Iterable[Sample]) -> None:
    write_text(path, "".join(map(_as_line, samples)))


def read_samples(path: Path) -> list[Sample]:
    """Return the samples of the lines that are whole: a crash may have cut the last one."""
    return list(_samples_in(_lines_of(path)))


def last_sample(path: Path) -> Sample | None:
    return next(_samples_in(reversed(_lines_of(path))), None)


def _as_line(sample: Sample) -> str:
    row = _without_nonfinite(vars(sample))
    row["metrics"] = _without_nonfinite(sample.metrics)
    return json.dumps(row) + "\n"


def _without_nonfinite(values: dict[str, Any]) -> dict[str, Any]:
    return {
        key: value for key, value in values.items() if not isinstance(value, float) or math.isfinite(value)
    }


def _lines_of(path: Path) -> list[bytes]:
    """Return the file's lines. A run that has taken no sample has no file."""
    if not path.exists():
        return []
    return path.read_bytes().splitlines()


def _samples_in(lines: Iterable[bytes]) -> Iterator[Sample]:
    types: dict[str, Any] = {part.name: part.type for part in fields(Sample) if part.name != "metrics"}
    for line in lines:
        with suppress(ValueError, TypeError, KeyError, AttributeError):
            row = json.loads(line)
            metrics = {name: float(value) for name, value in row["metrics"].items()}
            values = {key: kind(row[key]) for key, kind in types.items() if key in row}
            yield Sample(**values, metrics=metrics)


@dataclass(frozen=True)
class Diagnosis:
    """A likely reason why a run is not learning.

    :param check: the name of the function in `training/symptoms.py`
    :param what: the evidence
    :param fix: what to try
    :param steps: when it was first found
    :param holds: false if the run was finished and it no longer held
    """

    check: str
    what: str
    fix: str
    steps: int
    holds: bool = True
