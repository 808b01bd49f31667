"""What a run tells of itself as it goes."""

from dataclasses import dataclass, field
from pathlib import Path

from vecmask.evaluation.comparison import Scores
from vecmask.evaluation.results import Evaluation
from vecmask.runs.diagnostics.diagnosis import Diagnosis

PROGRESS_SECONDS = 0.2


@dataclass(frozen=True)
class Progress:
    """`mean_reward` and `metrics` are means over the last 100 training episodes."""

    steps: int
    total: int
    steps_per_second: float
    mean_reward: float | None
    metrics: dict[str, float] = field(default_factory=dict)


class ProgressListener:
    """Is told of a run's progress. The command line displays it, and a study prunes on it."""

    def note(self, text: str) -> None:
        pass

    def progressed(self, progress: Progress) -> None:
        pass

    def demonstrating(self, done: int, total: int, seconds: float) -> None:
        pass

    def played_baselines(self, baselines: dict[str, Scores]) -> None:
        pass

    def evaluating(self, player: str, done: int, total: int, seconds: float) -> None:
        pass

    def evaluated(self, steps: int, evaluation: Evaluation, is_best: bool) -> None:
        pass

    def scored(self, ours: Scores) -> None:
        """That evaluation, to set against the baselines."""

    def saved(self, folder: Path) -> None:
        """The run could be resumed from its folder as it is now."""

    def diagnosed(self, diagnosis: Diagnosis) -> None:
        self.note(f"{diagnosis.check} at {diagnosis.steps:,} steps: {diagnosis.what} {diagnosis.fix}")
