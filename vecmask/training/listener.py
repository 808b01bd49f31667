"""What a run tells of itself as it goes, and how often."""

import time
from dataclasses import dataclass, field
from pathlib import Path

from vecmask.play.episodes import Evaluation
from vecmask.play.verdicts import Scores
from vecmask.run.logs import Diagnosis

PROGRESS_SECONDS = 0.2


@dataclass(frozen=True)
class Progress:
    """How far training is. `mean_reward` and `metrics` are means over the last 100 training episodes."""

    steps: int
    total: int
    steps_per_second: float
    mean_reward: float | None
    metrics: dict[str, float] = field(default_factory=dict)


class ProgressListener:
    """Is told of a run's progress. The command line displays it, and a study prunes on it."""

    def note(self, text: str) -> None:
        """Hear something that the user should know."""

    def demonstrating(self, done: int, total: int, seconds: float) -> None:
        """Hear how many steps the rule of `imitate` has played."""

    def played_baselines(self, baselines: dict[str, Scores]) -> None:
        """Hear the baselines' scores on the run's instances, before training begins."""

    def progressed(self, progress: Progress) -> None:
        """Hear how far training is, a few times a second."""

    def evaluating(self, player: str, done: int, total: int, seconds: float) -> None:
        """Hear how many episodes a player has played."""

    def evaluated(self, steps: int, evaluation: Evaluation, is_best: bool) -> None:
        """Hear of an evaluation, once it is saved."""

    def scored(self, ours: Scores) -> None:
        """Hear of the same evaluation, in the form that can be set against the baselines."""

    def saved(self, folder: Path) -> None:
        """Hear that the run could be resumed from its folder as it is now."""

    def diagnosed(self, diagnosis: Diagnosis) -> None:
        """Hear a likely reason why the run is not learning."""
        self.note(f"{diagnosis.check} at {diagnosis.steps:,} steps: {diagnosis.what} {diagnosis.fix}")


class Throttle:
    """Lets a loop that runs at every step report only once in so many seconds."""

    def __init__(self, period: float = PROGRESS_SECONDS) -> None:
        self._period = period
        self._began = time.monotonic()
        self._next = self._began + period

    @property
    def seconds(self) -> float:
        """The time since it was made."""
        return time.monotonic() - self._began

    def is_due(self) -> bool:
        """Return whether it is time for a report. If so, the next period begins."""
        now = time.monotonic()
        if now <= self._next:
            return False
        self._next = now + self._period
        return True
