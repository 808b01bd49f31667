"""The user's own measures of an episode, which are in its last info."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from vecmask.errors import VecmaskError, shown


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


def success_in(info: Mapping[str, Any]) -> bool | None:
    """Whether the episode that ended with this info was a success. None if it does not say, as with NaN."""
    if (value := info.get("is_success")) is None:
        return None
    if not math.isnan(number := as_number(value)):
        return bool(number)
    if isinstance(value, float | np.floating):
        return None
    what = f"an episode ended with info['is_success'] = {shown(value)}, which is neither true nor false."
    raise VecmaskError(f"{what} Make it one bool, or give that value another key.")
