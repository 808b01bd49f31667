"""One trial or seed: what the driver sends, what comes back, and the work in between."""

import gc
import math
import tempfile
import time
import traceback
from collections.abc import Callable
from contextlib import chdir
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from vecmask.config.run_config import FROM_TRAINED_AGENT, REWARD, RunConfig
from vecmask.errors import ConfigError, VecmaskError, one_line
from vecmask.evaluation.comparison import ILLEGAL_ACTIONS, Scores, score_of
from vecmask.evaluation.results import Evaluation
from vecmask.evaluation.statistics import mean_of
from vecmask.preflight.facts import EnvFacts
from vecmask.preflight.stages import preflight
from vecmask.redaction import without_passwords
from vecmask.runs.evaluation import FINAL_MODEL, Played
from vecmask.seeds import Stream
from vecmask.training.listener import Progress, ProgressListener
from vecmask.training.signals import Stopped, StopSignals
from vecmask.training.trainer import Outcome, Scoring, play_baselines, train
from vecmask.tuning.mirror import Files, Scratch

NEEDS_GPU = "needs a GPU"
"""The status of a job that has not begun to train, and is to be started again with one."""

_PROGRESS_SECONDS = 1.0


@dataclass(frozen=True)
class Job:
    """One run for an executor to carry out.

    :param facts: those of the driver's probe, if they hold for this config
    :param files: "none" to write nothing, "here" for an ordinary run, "sent" to have its folder mirrored
    :param gpu: "reserved" if the executor holds one for it, and "on request" if it would
    """

    config: RunConfig
    facts: EnvFacts | None
    files: str = "none"
    scoring: Scoring = field(default_factory=Scoring)
    drawn: tuple[str, ...] = ()
    """The settings that a trial is to try."""
    baselines_on: tuple[Stream, ...] = ()
    """With these sets of instances, it plays the baselines on them and trains nothing."""
    resumes: tuple[str, Files] | None = None
    """The name and the files of the run that it goes on with, where that is not on its own disk."""
    gpu: str = "none"
    git_state: dict[str, Any] | None = None
    """The driver's, for the record of a job that shares no disk with it."""


@dataclass(frozen=True)
class Result:
    """How a job ended: "finished", "pruned", "refused", "failed", "interrupted" or "vanished" (no worker).

    :param score: the objective of the final model
    :param means: its reward and each metric, over the episodes that have a number for it; and if it took
        any, its `ILLEGAL_ACTIONS` in an episode
    :param baselines: their scores on each set of `Job.baselines_on`
    """

    status: str
    score: float | None = None
    cause: str = ""
    details: str = ""
    folder: str | None = None
    means: dict[str, float] = field(default_factory=dict)
    stop_reason: str | None = None
    baselines: Played = field(default_factory=dict)

    def as_scored(self) -> "Result":
        """For a job that must end with a score: without a finite one it has failed."""
        if self.status == "finished" and (self.score is None or not math.isfinite(self.score)):
            why = ": an episode had no number for the objective" if math.isnan(self.score or 0) else ""
            return replace(self, status="failed", score=None, cause=f"its score is {self.score}{why}")
        return self


@dataclass(frozen=True)
class Evaluated:
    """A job's intermediate score. The job then waits to hear whether it is pruned."""

    count: int
    score: float
    means: dict[str, float] = field(default_factory=dict)


@dataclass(frozen=True)
class Saved:
    """What has changed in a job's folder. It is sent at the run's start, each checkpoint and its end."""

    files: Files


Event = Progress | Evaluated | Saved | Result | str
"""A string is a note for the user."""

Send = Callable[[Event], bool]
"""Sends an event to the driver, and returns whether to continue. For `Evaluated` it waits for the answer."""


class _Reporter(ProgressListener):
    def __init__(self, job: Job, send: Send, scratch: Scratch) -> None:
        self._job, self._send, self._scratch = job, send, scratch
        self._objective, self._count, self._next_report = job.config.objective, 0, 0.0
        self.was_pruned = False

    def note(self, text: str) -> None:
        if self._job.resumes:  # The user knows the run by its folder on the driver.
            text = text.replace(str(self._scratch.logs), str(Path(self._job.config.log_folder)))
        self._send(text)

    def progressed(self, progress: Progress) -> None:
        if time.monotonic() > self._next_report:
            self._next_report = time.monotonic() + _PROGRESS_SECONDS
            if not self._send(progress):
                raise Stopped

    def saved(self, folder: Path) -> None:
        if self._job.files == "sent":
            self._send(Saved(self._scratch.changes(folder)))

    def evaluated(self, steps: int, evaluation: Evaluation, is_best: bool) -> None:
        if not steps:
            return  # A clone's. Only a trial that keeps files has it, and the pruner compares like with like.
        self._count += 1
        score = score_of(evaluation.measures, self._objective)
        if not self._send(Evaluated(self._count, score, _means(Scores.of(evaluation)))):
            self.was_pruned = True
            raise Stopped


def run_job(job: Job, send: Send, stop: StopSignals | None = None) -> Result:
    """Run preflight and train. An error is returned in the Result, never raised."""
    try:
        # A job's code may change the working folder, and the next job is not to start there.
        with tempfile.TemporaryDirectory() as folder, chdir(Path.cwd()):
            scratch = Scratch(Path(folder))
            return _run(job, _Reporter(job, send, scratch), stop, scratch)
    except Stopped:
        return Result("interrupted")
    except (Exception, SystemExit) as error:
        return Result("failed", cause=one_line(error), details=traceback.format_exc())
    finally:
        gc.collect()  # A model is a cycle, and this process is about to make the next one.


def _run(job: Job, reporter: _Reporter, stop: StopSignals | None, scratch: Scratch) -> Result:
    config = job.config
    if job.files != "here":
        logs, tensorboard = str(scratch.logs), str(scratch.tensorboard) if config.tensorboard_log else ""
        config = replace(config, log_folder=logs, tensorboard_log=tensorboard, resume=bool(job.resumes))
    if job.resumes:
        name, files = job.resumes
        scratch.restore(scratch.logs / config.algo / name, files)
    report = preflight(config, facts=job.facts)
    if report.plan is None:
        return Result(
            "refused", cause=" ".join(without_passwords(str(ConfigError(*report.problems))).split())
        )
    if kept := [key for key in job.drawn if report.plan.config.where(key) == FROM_TRAINED_AGENT]:
        return Result("refused", cause=f"-i keeps the saved {kept[0]}. Set it to keep in search.")
    if job.baselines_on:
        return Result("finished", baselines=play_baselines(report.plan, job.baselines_on, reporter, stop))
    if job.gpu == "on request" and report.plan.suits_a_gpu:
        return Result(NEEDS_GPU)
    if job.gpu == "reserved" and report.plan.device == "cpu":
        reporter.note(
            "It runs on the CPU, since torch cannot use its node's GPU. Install torch with CUDA there."
        )
    plan = replace(report.plan, git_state=job.git_state)
    outcome = train(plan, reporter, job.files != "none", job.scoring, stop)
    status = "pruned" if reporter.was_pruned and outcome.status == "interrupted" else outcome.status
    result = Result(status, None, outcome.cause, _details(outcome))
    if status == "finished":  # A job can fail after it was scored.
        result = replace(
            result, score=outcome.score, means=_final_means(outcome), stop_reason=outcome.stop_reason
        )
    if outcome.folder is None:
        return result
    if job.files == "here":
        return replace(result, folder=str(outcome.folder.path))
    reporter.saved(outcome.folder.path)
    return result


def _means(scores: Scores) -> dict[str, float]:
    means = {name: mean_of(values).value for name, values in scores.measures.items()}
    if scores.illegal_actions:
        means[ILLEGAL_ACTIONS] = scores.illegal_actions / len(scores)
    return {name: mean for name, mean in means.items() if math.isfinite(mean)}


def _final_means(outcome: Outcome) -> dict[str, float]:
    """With evaluation off, those of training's last episodes stand in."""
    if outcome.held_out:
        return _means(outcome.held_out.players[FINAL_MODEL])
    last = outcome.progress
    return {REWARD: last.mean_reward, **last.metrics} if last and last.mean_reward is not None else {}


def _details(outcome: Outcome) -> str:
    if outcome.error is None or isinstance(outcome.error, VecmaskError):
        return str(outcome.error or "").partition("\n")[2].strip()
    return "".join(traceback.format_exception(outcome.error))
