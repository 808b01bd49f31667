"""Where a run's time goes, and how many of its actions are legal."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from stable_baselines3.common.vec_env import VecEnv, unwrap_vec_wrapper

from vecmask.vec.masker import mask_getter
from vecmask.vec.stopwatch import VecStopwatch

_STEPS_BETWEEN_LOOKS = 17
"""Odd, and so unlikely to fall on the same step of every episode."""


class Timers:
    """`totals` is changed in place, and checkpoints save it."""

    def __init__(self, venv: VecEnv, totals: dict[str, float]) -> None:
        self._totals, self._get_masks = totals, mask_getter(venv)
        self._stopwatch: Any = unwrap_vec_wrapper(venv, VecStopwatch)
        self._doing, self._since, self._steps = "policy", time.perf_counter(), 0

    def _add(self, **amounts: float) -> None:
        for name, amount in amounts.items():
            self._totals[name] = self._totals.get(name, 0.0) + amount

    def switch_to(self, doing: str) -> None:
        """All of a rollout counts as "policy", less the envs' part of it."""
        now, in_envs = time.perf_counter(), self._stopwatch.take_seconds()
        self._add(**{self._doing: now - self._since - in_envs}, env=in_envs)
        self._doing, self._since = doing, now

    @contextmanager
    def spent_on(self, doing: str) -> Iterator[None]:
        before = self._doing
        self.switch_to(doing)
        try:
            yield
        finally:
            self.switch_to(before)

    def stepped(self) -> None:
        if self._get_masks is not None and self._steps % _STEPS_BETWEEN_LOOKS == 0:
            masks = self._get_masks()
            self._add(legal=int(np.count_nonzero(masks)), flags=masks.size)
        self._steps += 1


def summary_of(totals: dict[str, float]) -> dict[str, Any]:
    """As run.json has it."""
    seconds = {
        name: round(totals.get(name, 0.0), 3) for name in ("env", "policy", "update", "evaluation", "saving")
    }
    return {"time": seconds, "legal_share": totals["legal"] / totals["flags"] if "flags" in totals else None}
