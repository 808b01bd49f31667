"""Where a run's time goes, and how many of its actions are legal."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from stable_baselines3.common.vec_env import VecEnv, unwrap_vec_wrapper

from vecmask.runs.record import ACTIVITIES, Record
from vecmask.vec.masker import mask_getter
from vecmask.vec.stopwatch import VecStopwatch

_STEPS_BETWEEN_MASK_SAMPLES = 17
"""Odd, and so unlikely to fall on the same step of every episode."""


class Timers:
    """Adds the seconds of each activity, and counts of mask flags, to `totals`, which checkpoints save."""

    def __init__(self, venv: VecEnv, totals: dict[str, float]) -> None:
        self._totals, self._get_masks = totals, mask_getter(venv)
        self._stopwatch: Any = unwrap_vec_wrapper(venv, VecStopwatch)
        self._activity, self._since, self._steps = "policy", time.perf_counter(), 0

    def _add(self, **amounts: float) -> None:
        for name, amount in amounts.items():
            self._totals[name] = self._totals.get(name, 0.0) + amount

    def switch_to(self, activity: str) -> None:
        """Begin to time `activity`. Time spent inside the envs always counts as "env"."""
        now, in_envs = time.perf_counter(), self._stopwatch.take_seconds()
        self._add(**{self._activity: now - self._since - in_envs}, env=in_envs)
        self._activity, self._since = activity, now

    @contextmanager
    def spent_on(self, activity: str) -> Iterator[None]:
        before = self._activity
        self.switch_to(activity)
        try:
            yield
        finally:
            self.switch_to(before)

    def sample_masks(self) -> None:
        """Call it at each step."""
        if self._get_masks is not None and self._steps % _STEPS_BETWEEN_MASK_SAMPLES == 0:
            masks = self._get_masks()
            if isinstance(masks, np.ndarray):
                self._add(legal=int(np.count_nonzero(masks)), flags=masks.size)
        self._steps += 1


def summary_of(totals: dict[str, float]) -> Record:
    """The totals in the form of run.json."""
    seconds = {name: round(totals.get(name, 0.0), 3) for name in ACTIVITIES}
    return {"time": seconds, "legal_share": totals["legal"] / totals["flags"] if "flags" in totals else None}
