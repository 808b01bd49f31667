"""What vecmask puts in a step's info, and what it reads there: the user's measures of an episode."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from vecmask.errors import VecmaskError, shown

FINAL_OBS = "terminal_observation"
"""SB3's key for the last observation of an episode."""

FINAL_MASK = "terminal_action_mask"
"""The mask of that observation, at a truncation."""

TRUNCATED = "TimeLimit.truncated"
"""SB3's key for an episode that is truncated and not terminated."""

NO_TRANSITION = "no_transition"
"""Marks an invalid row in SB3's infos."""

FINAL_FRAME = "vecmask/final_frame"
"""The last picture of an episode, for a video."""

START = "vecmask/start"
"""In an evaluation's reset infos, the `signature` of what the episode starts from."""

GAME_RESULT = "vecmask/game_result"
"""The learner's `seat` and `outcome`, at the end of a turn-based game."""

TURN = "vecmask/turn"
"""Where the learner has several seats of a game: the number of the one that moved, and the `Payment`s."""

Payment = tuple[int, float, int]
"""A seat's number, all that it has earned since its last move, and one of these three."""
MOVES_NEXT, HAS_ENDED, IS_CUT_OFF = range(3)

MAX_EPISODE_STEPS = 100_000
"""In an env with no time limit, a policy can go round in circles for ever."""


def valid_rows(infos: Iterable[dict[str, Any]]) -> list[bool]:
    """Return whether each of SB3's infos belongs to a real transition."""
    return [not info.get(NO_TRANSITION) for info in infos]


def set_aside(info: dict[str, Any], key: str) -> dict[str, Any]:
    """Move the env's own value to `env/<key>`, where nothing takes it for ours."""
    if key in info:
        info[f"env/{key}"] = info.pop(key)
    return info


def envs_own(info: Mapping[str, Any]) -> dict[str, Any]:
    """Return a last info without what the stack has added."""
    added = (FINAL_OBS, FINAL_MASK, TRUNCATED, FINAL_FRAME, GAME_RESULT, TURN, "episode")
    return {key: value for key, value in info.items() if key not in added}


def as_number(value: object) -> float:
    """Return the value as a float, or NaN if it is anything but one number or truth value."""
    if isinstance(value, np.ndarray | np.generic) and value.size == 1:
        value = value.item()
    if isinstance(value, str | bytes):
        return math.nan
    try:
        return float(value)  # type: ignore[arg-type]
    except (TypeError, ValueError, RuntimeError):
        return math.nan


def metrics_in(info: Mapping[str, Any], names: Iterable[str]) -> dict[str, float]:
    """Return the named metrics from an episode's last info, with NaN for each that it lacks."""
    return {name: as_number(info.get(name)) for name in names}


def success_in(info: Mapping[str, Any]) -> bool | None:
    """Return whether the episode that ended with this info was a success, or None if it does not say."""
    value = info.get("is_success")
    if value is None:
        return None
    number = as_number(value)
    if not math.isnan(number):
        return bool(number)
    if isinstance(value, float | np.floating):  # The env has given NaN itself.
        return None
    what = f"an episode ended with info['is_success'] = {shown(value)}, which is neither true nor false."
    raise VecmaskError(f"{what} Make it one bool, or give that value another key.")
