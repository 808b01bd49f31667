"""One trial or seed: what the driver sends, what comes back, and the work in between."""

import math
import tempfile
import traceback
from collections.abc import Callable
from contextlib import chdir
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from vecmask.config.run_config import FROM_TRAINED_AGENT, REWARD, RunConfig
from vecmask.errors import ConfigError, VecmaskError, one_line
from vecmask.play.episodes import Evaluation
from vecmask.play.standings import Standings, standings_in
from vecmask.play.verdicts import ILLEGAL_ACTIONS, Scores, mean_of, score_of
from vecmask.preflight.findings import EnvFacts
from vecmask.preflight.stages import preflight
from vecmask.redaction import without_passwords
from vecmask.seeds import Stream
from vecmask.training.listener import Progress, ProgressListener, Throttle
from vecmask.training.run_evaluator import FINAL_MODEL, Played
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
    :param drawn: the paths of the settings that a trial is to try
    :param baselines_on: with these sets of instances, it plays the baselines on them and trains nothing
    :param resumes: the name and the files of the run that it goes on with, if that is not on its own disk
    :param gpu: "reserved" if the executor holds one for it, and "on request" if it would
    :param git_state: the driver's, for the record of a job that shares no disk with it
    """

    config: RunConfig
    facts: EnvFacts | None
    files: str = "none"
    scoring: Scoring = field(default_factory=Scoring)
    drawn: tuple[str, ...] = ()
    baselines_on: tuple[Stream, ...] = ()
    resumes: tuple[str, Files] | None = None
    gpu: str = "none"
    git_state: dict[str, Any] | None = None

    def with_flags(self, **fields: Any) -> "Job":
        """Return the job with these fields of its config changed."""
        return replace(self, config=replace(self.config, **fields))


@dataclass(frozen=True)
class Result:
    """How a job ended: "finished", "pruned", "refused", "failed", "interrupted" or "vanished" (no worker).

    :param score: the objective of the final model
    :param means: its reward and each metric, over the episodes that have a number for it; and if it took
        any, its `ILLEGAL_ACTIONS` in an episode
    :param baselines: their scores on each set of `Job.baselines_on`
    :param standings: of its final model against the baselines that it has
    """

    status: str
    score: float | None = None
    cause: str = ""
    details: str = ""
    folder: str | None = None
    means: dict[str, float] = field(default_factory=dict)
    stop_reason: str | None = None
    baselines: Played = field(default_factory=dict)
    standings: Standings = field(default_factory=dict)

    def as_scored(self) -> "Result":
        """Return the result of a job that must end with a score: without a finite one it has failed."""
        if self.status != "finished" or (self.score is not None and math.isfinite(self.score)):
            return self
        cause = f"its score is {self.score}"
        if self.score is not None and math.isnan(self.score):
            cause += ": an episode had no number for the objective"
        return replace(self, status="failed", score=None, cause=cause)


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
"""Sends an event to the driver. For `Evaluated` it waits for the answer, and returns whether to go on."""


def run_job(job: Job, send: Send, stop: StopSignals | None = None) -> Result:
    """Run preflight and train. An error is returned in the Result, never raised."""
    try:
        # A job's code may change the working folder, and the next job is not to start there.
        with tempfile.TemporaryDirectory() as folder, chdir(Path.cwd()):
            scratch = Scratch(Path(folder))
            return _run(job, _config_here(job, scratch), _Reporter(job, send, scratch), stop)
    except Stopped:
        return Result("interrupted")
    except (Exception, SystemExit) as error:
        return Result("failed", cause=one_line(error), details=traceback.format_exc())


def _config_here(job: Job, scratch: Scratch) -> RunConfig:
    """Return the job's config for this disk, and lay out the files of a run that it resumes."""
    config = job.config
    if job.files == "here":
        return config
    if job.resumes is not None:
        name, files = job.resumes
        scratch.restore(scratch.logs / config.algo / name, files)
    return replace(
        config,
        log_folder=str(scratch.logs),
        tensorboard_log=str(scratch.tensorboard) if config.tensorboard_log else "",
        resume=job.resumes is not None,
    )


def _run(job: Job, config: RunConfig, reporter: "_Reporter", stop: StopSignals | None) -> Result:
    report = preflight(config, facts=job.facts)
    plan = report.plan
    if plan is None:
        refusal = without_passwords(str(ConfigError(*report.problems)))
        return Result("refused", cause=" ".join(refusal.split()))
    for key in job.drawn:
        if plan.config.where(key) == FROM_TRAINED_AGENT:
            return Result("refused", cause=f"-i keeps the saved {key}. Set it to keep in search.")
    if job.baselines_on:
        return Result("finished", baselines=play_baselines(plan, job.baselines_on, reporter, stop))
    if job.gpu == "on request" and plan.suits_a_gpu:
        return Result(NEEDS_GPU)
    if job.gpu == "reserved" and plan.device == "cpu":
        note = "It runs on the CPU, since torch cannot use its node's GPU. Install torch with CUDA there."
        reporter.note(note)

    plan = replace(plan, git_state=job.git_state)
    outcome = train(plan, reporter, keep=job.files != "none", scoring=job.scoring, stop=stop)
    result = Result(outcome.status, cause=outcome.cause, details=_details(outcome.error))
    if outcome.status == "interrupted" and reporter.was_pruned:
        result = replace(result, status="pruned")
    elif outcome.status == "finished":  # A job can fail after it was scored.
        result = replace(
            result,
            score=outcome.score,
            means=_final_means(outcome),
            stop_reason=outcome.stop_reason,
            standings=standings_in(outcome.final_scores(), plan.baselines, config.objective),
        )
    if outcome.folder is not None:
        reporter.saved(outcome.folder.path)
        if job.files == "here":
            result = replace(result, folder=str(outcome.folder.path))
    return result


class _Reporter(ProgressListener):
    """Passes what a run tells of itself on to the driver, and stops a trial that is pruned."""

    def __init__(self, job: Job, send: Send, scratch: Scratch) -> None:
        self.was_pruned = False
        self._job = job
        self._send = send
        self._scratch = scratch
        self._n_evaluations = 0
        self._reports = Throttle(_PROGRESS_SECONDS)

    def note(self, text: str) -> None:
        if self._job.resumes:  # The user knows the run by its folder on the driver.
            text = text.replace(str(self._scratch.logs), str(Path(self._job.config.log_folder)))
        self._send(text)

    def progressed(self, progress: Progress) -> None:
        if self._reports.is_due():
            self._send(progress)

    def saved(self, folder: Path) -> None:
        if self._job.files == "sent":
            self._send(Saved(self._scratch.changes(folder)))

    def evaluated(self, steps: int, evaluation: Evaluation, is_best: bool) -> None:
        if steps == 0:
            return  # A clone's. Only a trial that keeps files has it, and the pruner compares like with like.
        self._n_evaluations += 1
        score = score_of(evaluation.measures, self._job.config.objective)
        if not self._send(Evaluated(self._n_evaluations, score, _means(Scores.of(evaluation)))):
            self.was_pruned = True
            raise Stopped


def _means(scores: Scores) -> dict[str, float]:
    means = {name: mean_of(values).value for name, values in scores.measures.items()}
    if scores.illegal_actions:
        means[ILLEGAL_ACTIONS] = scores.illegal_actions / len(scores)
    return {name: mean for name, mean in means.items() if math.isfinite(mean)}


def _final_means(outcome: Outcome) -> dict[str, float]:
    """Return the final model's means. With evaluation off, those of training's last episodes stand in."""
    if outcome.held_out is not None:
        return _means(outcome.held_out.players[FINAL_MODEL])
    progress = outcome.progress
    if progress is None or progress.mean_reward is None:
        return {}
    return {REWARD: progress.mean_reward, **progress.metrics}


def _details(error: BaseException | None) -> str:
    """Return what there is to say below an error's first line: the rest of ours, or else the traceback."""
    if error is None:
        return ""
    if isinstance(error, VecmaskError):
        return str(error).partition("\n")[2].strip()
    return "".join(traceback.format_exception(error))
