"""How a run ends: what it saves and records, whatever has happened to it."""

import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from typing import Any

from stable_baselines3.common.base_class import BaseAlgorithm

from vecmask.config.plan import Plan
from vecmask.errors import NonFiniteUpdateError, VecmaskError, WorkerError, one_line
from vecmask.evaluation.comparison import Comparison
from vecmask.redaction import without_passwords
from vecmask.runs import models
from vecmask.runs.callback import TrainingCallback
from vecmask.runs.diagnostics.diagnosis import Diagnosis
from vecmask.runs.folder import RunFolder
from vecmask.runs.listener import Progress, ProgressListener
from vecmask.runs.writer import RunWriter


@dataclass(frozen=True)
class Outcome:
    """`status` is "finished", "interrupted" (by `signal`) or "failed" (with `error`).

    :param best_score: the objective at the best evaluation
    :param score: the objective of the final model in `held_out`
    :param held_out: the players' scores on instances that no evaluation of the run has used
    :param stop_reason: why it was finished before its last step
    :param diagnoses: the likely reasons why it is not learning, as they stand at its end
    """

    status: str
    folder: RunFolder | None = None
    progress: Progress | None = None
    seconds: float = 0.0
    best_score: float | None = None
    score: float | None = None
    held_out: Comparison | None = None
    stop_reason: str | None = None
    diagnoses: tuple[Diagnosis, ...] = ()
    saved: bool = False
    signal: int | None = None
    error: BaseException | None = None

    @property
    def cause(self) -> str:
        """The error on one line, without the env's traceback that a WorkerError has below its headline."""
        if isinstance(self.error, WorkerError):
            headline = without_passwords(str(self.error).partition("\n")[0])
            return f"WorkerError: {headline}"
        return one_line(self.error) if self.error else ""


@dataclass
class Finishing:
    """`outcome` is at first how the training ended. What goes wrong from here on changes it."""

    plan: Plan
    writer: RunWriter | None
    listener: ProgressListener
    outcome: Outcome

    def finish(self, callback: TrainingCallback | None, resources: ExitStack) -> Outcome:
        """Save, record and close. Each part is tried whatever became of those before it."""
        writer, outcome = self.writer, self.outcome
        if callback is not None and callback.has_begun:
            self._save(callback.model)
            steps = Progress(callback.model.num_timesteps, self.plan.config.n_timesteps, 0.0, None)
            self.outcome = replace(self.outcome, progress=steps)
            with self._attempt():
                self.outcome = replace(self.outcome, progress=callback.progress())
                if self.plan.config.max_restarts:
                    callback.count_restarts()
                if outcome.status != "finished" and callback.diagnostics is not None:
                    self.outcome = replace(self.outcome, diagnoses=callback.diagnostics.conclude(False, None))
        if writer is not None:
            with self._attempt():
                writer.write_evaluations()
            self._record(writer)
        try:
            resources.close()
        except (Exception, SystemExit) as error:
            # What was learnt is saved and recorded, so this changes no status.
            self._tell(f"After the run, an env or a logger failed to close: {one_line(error)}")
        if writer is None:
            return self.outcome
        best = (
            self.plan.config.objective.sign * writer.history.best_score
            if writer.folder.best_model.exists() and writer.history.best_score > -math.inf
            else None
        )
        return replace(self.outcome, folder=writer.folder, seconds=writer.seconds, best_score=best)

    @contextmanager
    def _attempt(self) -> Iterator[None]:
        """An error in this block fails the run. Of two errors, the one that explains more is reported."""
        try:
            yield
        except (Exception, SystemExit) as error:
            first = self.outcome.error
            # Weights that have diverged make torch raise, and they are the better explanation.
            explains = isinstance(error, NonFiniteUpdateError) and not isinstance(first, VecmaskError)
            self.outcome = replace(self.outcome, status="failed", error=error if explains else first or error)
            if not isinstance(error, type(self.outcome.error)):
                self._tell(f"Also, while the run was being saved: {one_line(error)}")

    def _tell(self, text: str) -> None:
        with suppress(Exception):  # The listener may be what has failed.
            self.listener.note(text)

    def _save(self, model: BaseAlgorithm) -> None:
        with self._attempt():
            models.check_weights(model)
        if self.writer is None or isinstance(self.outcome.error, NonFiniteUpdateError):
            return
        if self.plan.only_scores and self.writer.goes_on_from_its_end:
            self.outcome = replace(self.outcome, saved=True)  # The model and its buffer are as they were.
            return
        was_finished = self.outcome.status == "finished"
        if not was_finished:
            self._write(self.writer.save_checkpoint, model)
        self._write(self.writer.save_final, model)
        if was_finished and not self.outcome.saved:
            self._write(self.writer.save_checkpoint, model)  # Only the final model's name may be blocked.
        if self.outcome.saved:
            self.writer.record["num_timesteps"] = model.num_timesteps

    def _write(self, save: Callable[[BaseAlgorithm], None], model: BaseAlgorithm) -> None:
        with self._attempt():
            save(model)
            self.outcome = replace(self.outcome, saved=True)

    def _record(self, writer: RunWriter) -> None:
        outcome = self.outcome
        with self._attempt():
            report: dict[str, Any] = {"error": outcome.cause} if outcome.error else {}
            if outcome.score is not None:
                report["score"] = outcome.score if math.isfinite(outcome.score) else None
            if outcome.held_out:
                report["held_out"] = outcome.held_out.as_json()
            if outcome.stop_reason:
                report["stop_reason"] = outcome.stop_reason
            writer.update(status=outcome.status, **report)
        writer.record["status"] = self.outcome.status  # For the trackers, even if run.json took nothing.
