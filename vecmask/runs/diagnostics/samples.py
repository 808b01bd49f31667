"""What a run notes of its training now and then, and the file of those notes. It loads no torch."""

import json
import math
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

from vecmask.runs.files import write_text

NAN = math.nan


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


def _as_line(sample: Sample) -> str:
    def finite(values: dict) -> dict:
        return {key: one for key, one in values.items() if not isinstance(one, float) or math.isfinite(one)}

    return json.dumps(finite(vars(sample)) | {"metrics": finite(sample.metrics)}) + "\n"


def append_sample(path: Path, sample: Sample) -> None:
    with path.open("a", encoding="utf-8") as file:
        file.write(_as_line(sample))


def write_samples(path: Path, samples: Iterable[Sample]) -> None:
    write_text(path, "".join(map(_as_line, samples)))


def read_samples(path: Path) -> list[Sample]:
    """Those of the lines that are whole: a crash may have cut the last one. Older runs have no such file."""
    return list(_whole(path.read_bytes().splitlines() if path.exists() else ()))


def last_sample(path: Path) -> Sample | None:
    return next(_whole(reversed(path.read_bytes().splitlines()) if path.exists() else ()), None)


def _whole(lines: Iterable[bytes]) -> Iterator[Sample]:
    types: dict[str, Any] = {one.name: one.type for one in fields(Sample) if one.type in (int, float, str)}
    for line in lines:
        with suppress(ValueError, TypeError, KeyError, AttributeError):
            row = json.loads(line)
            metrics = {name: float(value) for name, value in row["metrics"].items()}
            values = {key: kind(row[key]) for key, kind in types.items() if key in row}
            yield Sample(**values, metrics=metrics)
