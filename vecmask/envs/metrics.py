"""The user's own measures of an episode, which are in its last info."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np


def as_number(value: object) -> float:
    """NaN for anything but one number or truth value."""
    if isinstance(value, np.ndarray | np.generic) and value.size == 1:
        value = value.item()
    try:
        return math.nan if isinstance(value, str | bytes) else float(value)  # type: ignore[arg-type]
    except (TypeError, ValueError, RuntimeError):
        return math.nan


def metrics_in(info: Mapping[str, Any], names: Iterable[str]) -> dict[str, float]:
    return {name: as_number(info.get(name)) for name in names}
