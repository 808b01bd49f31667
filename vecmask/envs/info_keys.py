"""The keys that vecmask and SB3 add to an info, and what becomes of an env's own under the same name."""

from collections.abc import Iterable
from typing import Any

FINAL_OBS, FINAL_MASK, TRUNCATED = "terminal_observation", "terminal_action_mask", "TimeLimit.truncated"

NO_TRANSITION = "no_transition"
"""Marks an invalid row in SB3's infos."""

FINAL_FRAME = "vecmask/final_frame"
START = "vecmask/start"
"""In an evaluation's reset infos, the `signature` of what the episode starts from."""
GAME_RESULT = "vecmask/game_result"
"""The learner's `seat` and `outcome`, at the end of a turn-based game."""


def valid_rows(infos: Iterable[dict[str, Any]]) -> list[bool]:
    return [not info.get(NO_TRANSITION) for info in infos]


def set_aside(info: dict[str, Any], key: str) -> dict[str, Any]:
    """Move the env's own value to `env/<key>`, where nothing takes it for ours."""
    if key in info:
        info[f"env/{key}"] = info.pop(key)
    return info
