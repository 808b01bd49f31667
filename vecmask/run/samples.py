"""What a run stores of how it learns: the samples in diagnostics.jsonl, and the diagnoses in run.json."""

import json
import math
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

from vecmask.run.files import write_text

NAN = math.nan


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
    metrics: dict[str, float] = field(default_factory=dict)


def append_sample(path: Path, sample: Sample) -> None:
    with path.open("a", encoding="utf-8") as file:
        file.write(_as_line(sample))


def write_samples(path: Path, samples: Iterable[Sample]) -> None:
    write_text(path, "".join(map(_as_line, samples)))


def read_samples(path: Path) -> list[Sample]:
    """Return the samples of the lines that are whole: a crash may have cut the last one."""
    return list(_parse(_lines_of(path)))


def last_sample(path: Path) -> Sample | None:
    return next(_parse(reversed(_lines_of(path))), None)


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


def _parse(lines: Iterable[bytes]) -> Iterator[Sample]:
    types: dict[str, Any] = {part.name: part.type for part in fields(Sample) if part.name != "metrics"}
    for line in lines:
        with suppress(ValueError, TypeError, KeyError, AttributeError):
            row = json.loads(line)
            metrics = {name: float(value) for name, value in row["metrics"].items()}
            values = {key: kind(row[key]) for key, kind in types.items() if key in row}
            yield Sample(**values, metrics=metrics)
