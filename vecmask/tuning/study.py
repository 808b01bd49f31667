"""Feed an Optuna study's trials to the driver, and record what becomes of each."""

import copy
import time
import warnings
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import TypeVar

import optuna
from optuna import pruners, samplers
from optuna.distributions import CategoricalDistribution
from optuna.exceptions import UpdateFinishedTrialError
from optuna.trial import FrozenTrial, TrialState

from vecmask.config.backends import resets_as_one
from vecmask.config.declarations import Tag
from vecmask.config.flags import StudyConfig
from vecmask.config.plan import InstanceSource, Plan
from vecmask.config.references import Values
from vecmask.config.run_config import RunConfig
from vecmask.config.settings import keys_with
from vecmask.errors import ConfigError, Problem, one_line
from vecmask.locks import LockBusy
from vecmask.play.verdicts import ILLEGAL_ACTIONS
from vecmask.preflight.findings import EnvFacts
from vecmask.redaction import without_passwords
from vecmask.run.folder import RunFolder, folder_name
from vecmask.run.provenance import git_state
from vecmask.seeds import Stream, seed_for, seeds_for
from vecmask.training.listener import Throttle
from vecmask.training.trainer import Scoring
from vecmask.tuning import conditions, space
from vecmask.tuning.driver import Driver, JobSource, Row
from vecmask.tuning.jobs import Evaluated, Job, Result
from vecmask.tuning.mirror import Files, Mirror
from vecmask.tuning.storage import BEAT_SECONDS, Backlog, HeartbeatMonitor, Storage, new_owner

COUNTED = (TrialState.COMPLETE, TrialState.PRUNED, TrialState.RUNNING)
"""The states that count towards `--max-total-trials`, as in the zoo."""

_STATES = {"finished": TrialState.COMPLETE, "pruned": TrialState.PRUNED, "refused": TrialState.PRUNED}
"""By a job's status. Any other is a failure. A refused trial counts as pruned, to steer the sampler away."""

FAILURES_BEFORE_ANY_SUCCESS = 5
FAILURES_IN_A_ROW = 20
_GAUSSIAN_PROCESS_TRIALS = 250
_LOCK_SECONDS = 1.0
_POLL_SECONDS = 1.0

T = TypeVar("T")


def config_of_trials(config: RunConfig, flags: StudyConfig, plan: Plan) -> RunConfig:
    """Return what all the trials start from: the config as it was asked for, with a trial's evaluations."""
    eval_freq = max(config.n_timesteps // flags.evaluations_in(config.n_timesteps), 1)
    config = replace(config, seed=plan.config.seed, eval_freq=eval_freq, is_trial=True)
    if resets_as_one(plan.vec_env):  # Left open, the number would follow each trial's n_envs.
        left_open = tuple(name for name in config.left_open if name != "n_eval_envs")
        config = replace(config, n_eval_envs=plan.config.n_eval_envs, left_open=left_open)
    return config


@dataclass
class _RunningTrial:
    """A trial, which trains its seeds one after the other, each as a job.

    :param results: of the seeds that have finished
    """

    optuna: optuna.Trial
    row: Row
    seeds: list[int]
    results: list[Result] = field(default_factory=list)

    def mean_score(self, *latest: float) -> float:
        """Return the mean over the finished seeds, and the score so far of the one that is training."""
        return fmean([*(result.score for result in self.results if result.score is not None), *latest])

    def mean_result(self) -> Result:
        names = dict.fromkeys(name for result in self.results for name in result.means)
        means = {name: fmean(run.means[name] for run in self.results if name in run.means) for name in names}
        if ILLEGAL_ACTIONS in means:  # A seed that took none does not list them.
            means[ILLEGAL_ACTIONS] = fmean(result.means.get(ILLEGAL_ACTIONS, 0) for result in self.results)
        return replace(self.results[-1], score=self.mean_score(), means=means)


class _MedianPruner(pruners.MedianPruner):
    """Optuna's judges a trial by its best value so far. This one forgets those of earlier seeds.

    Otherwise a lucky first seed would carry a trial through all the others.
    """

    def __init__(self, n_startup_trials: int, n_evaluations: int) -> None:
        super().__init__(n_startup_trials, n_warmup_steps=n_evaluations // 3)
        self._n_evaluations = n_evaluations

    def prune(self, study: optuna.Study, trial: FrozenTrial) -> bool:
        if trial.last_step is None:
            return False
        start = (trial.last_step - 1) // self._n_evaluations * self._n_evaluations
        recent = copy.copy(trial)
        values = trial.intermediate_values
        recent.intermediate_values = {step: value for step, value in values.items() if step > start}
        return super().prune(study, recent)


class Study(JobSource):
    """An Optuna study as a source of jobs. The trials' seeds are derived from that of `config`.

    :param plan: what preflight has made of the config here, with no trial's settings
    :ivar purpose: the set of instances that ranks its trials
    :ivar failures: the results since the last trial that trained
    :ivar on_trials: gets all the trials whenever they have been read to draw another
    """

    def __init__(
        self,
        storage: Storage,
        name: str,
        flags: StudyConfig,
        config: RunConfig,
        plan: Plan,
        facts: EnvFacts | None,
        driver: Driver,
    ) -> None:
        self.storage = storage
        self.flags = flags
        self.config = config
        self.n_evaluations = flags.evaluations_in(config.n_timesteps)
        self.failures: list[Result] = []
        self.on_trials: Callable[[list[FrozenTrial]], None] = lambda trials: None
        self.can_share_baselines = plan.instance_source != InstanceSource.SEED_AND_ENV
        self.identity = plan.identity
        self._facts = facts
        self._driver = driver
        self._note = driver.table.note
        self._git_state = None
        if not driver.executor.shares_disk:
            self._git_state = git_state(plan)

        self._running: dict[str, _RunningTrial] = {}
        self._between_seeds: list[_RunningTrial] = []
        self._mirrors: dict[str, Mirror] = {}
        self._n_started = 0
        self._next_poll = 0.0
        self._expects_more = False
        self._owner = new_owner()
        self._beats = Throttle(BEAT_SECONDS)
        self._heartbeats = HeartbeatMonitor()
        self.backlog = Backlog(self._note, self._heartbeats.forget)
        for note in self.read(partial(self._open, name)):
            self._note(note)

    def _open(self, name: str) -> list[str]:
        """Make or load the study, and return the notes on joining it."""
        with self.storage.locked():
            self.optuna = optuna.create_study(
                storage=self.storage.optuna,
                study_name=name,
                pruner=self._pruner(),
                direction="maximize" if self.config.objective.sign > 0 else "minimize",
                load_if_exists=True,
            )
            self._has_succeeded = bool(self.trials(TrialState.COMPLETE))
            self._fail_stale_trials()
            notes = conditions.join(self.optuna, self.config, self.identity, self.flags.trial_seeds)
            self.purpose: Stream = conditions.purpose_of(self.optuna)
            return notes

    def trials(self, *states: TrialState) -> list[FrozenTrial]:
        return self.optuna.get_trials(deepcopy=False, states=states or None)

    def read(self, action: Callable[[], T]) -> T:
        """Use the storage while no job is running. In an outage this waits."""
        return self.backlog.insist(action, lambda: self._driver.is_stopping)

    @property
    def keeps_failing(self) -> bool:
        crashes = [result for result in self.failures if result.status != "refused"]
        if len(crashes) >= FAILURES_BEFORE_ANY_SUCCESS and not self._has_succeeded:
            return True
        return len(self.failures) >= FAILURES_IN_A_ROW

    def job_for(self, name: str, settings: Values, seed: int, scoring: Scoring) -> Job:
        """Return a trial's job: the config with its settings, logging nowhere and playing no baselines."""
        config = self.config.with_paths(settings, name).without("search", "baselines", "test_instances")
        if "opponent" in settings and not self.config.params.eval_opponent:
            # Left open, it would follow the trial's own opponent.
            opponents = self.config.opponents(evaluating=True)
            if self._facts is not None and self._facts.is_cooperative:
                opponents = ("self",)
            config = config.with_values({"eval_opponent": opponents}, name)
        config = replace(config, seed=seed, tensorboard_log="", track=False, video=False, save_freq=-1)
        facts = self._facts
        if any(path.partition(".")[0] in keys_with(Tag.PROBED) for path in settings):
            facts = None
        return Job(config, facts, scoring=scoring, drawn=tuple(settings))

    # Drawing a trial

    def next_job(self) -> tuple[Row, Job] | None:
        if self._between_seeds:
            return self._next_seed(self._between_seeds.pop(0))
        has_had_enough = self.flags.max_total_trials is None and self._n_started >= self.flags.n_trials
        if has_had_enough or self.keeps_failing:
            self._expects_more = False
            return None
        if time.monotonic() < self._next_poll:
            return None
        self._expects_more = True  # Until the storage says otherwise.
        try:
            trial = self.backlog.attempt(self._next_trial)
        except LockBusy:
            return None
        if trial is None:
            return None
        self._n_started += 1
        seeds = seeds_for(Stream.TRIAL_RUN, self.config.seed, trial.number, count=self.flags.trial_seeds)
        row = Row(f"trial {trial.number}", trial.user_attrs["settings"], n_seeds=len(seeds))
        self._running[row.name] = _RunningTrial(trial, row, seeds)
        return self._next_seed(self._running[row.name])

    def _next_seed(self, trial: _RunningTrial) -> tuple[Row, Job]:
        row = trial.row
        row.seeds_done = len(trial.results)
        seed = trial.seeds[row.seeds_done]
        if not self.flags.optimization_log_path:
            # The final model's score stands in for the last evaluation.
            scoring = Scoring(self.n_evaluations - 1, self.purpose)
            return row, self.job_for(row.name, row.settings, seed, scoring)
        path = Path(self.flags.optimization_log_path, f"trial_{trial.optuna.number}")
        if len(trial.seeds) > 1:
            path /= f"seed_{seed}"
        self._mirrors[row.name] = Mirror(partial(RunFolder, path, folder_name(self.config.env)))
        job = self.job_for(row.name, row.settings, seed, Scoring(self.n_evaluations, self.purpose))
        return row, replace(job, files="sent", git_state=self._git_state)

    def expects_more(self) -> bool:
        """To meet a total exactly, a command stays until the others' trials have ended or vanished."""
        return self._expects_more

    def _next_trial(self) -> optuna.Trial | None:
        total = self.flags.max_total_trials
        drawn = None
        # A long wait would keep this command's own heartbeats from being written.
        with self.storage.locked(_LOCK_SECONDS):
            self._fail_stale_trials()
            if self._n_started == 0:  # Another command may have opened the empty study since this one did.
                conditions.join(self.optuna, self.config, self.identity, self.flags.trial_seeds)
            trials = self.trials()
            if total is None or len([trial for trial in trials if trial.state in COUNTED]) < total:
                drawn = self._ask(trials)
        self.on_trials(trials)
        if drawn is None:
            self._next_poll = time.monotonic() + _POLL_SECONDS
            running = [trial for trial in trials if trial.state == TrialState.RUNNING]
            self._expects_more = any("heartbeat" in trial.user_attrs for trial in running)
        return drawn

    def _ask(self, trials: list[FrozenTrial]) -> optuna.Trial:
        with warnings.catch_warnings(action="ignore"):
            self.optuna.sampler = self._sampler(trials)
            self._enqueue(trials)
            trial = self.optuna.ask()
            trial.set_user_attr("owner", self._owner)
            trial.set_user_attr("heartbeat", time.time())
            try:
                trial.set_user_attr("settings", space.sample(trial, self.config))
            except ValueError as error:
                self._end(trial, Result("failed", cause=one_line(error)))
                what = f"the search space does not fit the study's earlier trials: {one_line(error)}"
                fix = "Put it back, or start a new study."
                raise ConfigError(Problem("--study-name", what, fix, code="study-changed")) from None
        trial.set_user_attr("seed", seed_for(Stream.TRIAL_RUN, self.config.seed, trial.number))
        return trial

    def _enqueue(self, trials: list[FrozenTrial]) -> None:
        """Enqueue a retry or else a new trial, so that it has an owner wherever an outage cuts it short."""
        marks = {"owner": self._owner, "heartbeat": time.time()}
        retried = {trial.user_attrs.get("retry_of") for trial in trials}
        for trial in trials:
            if trial.user_attrs.get("retry") and trial.number not in retried:
                carried = {"retry_of": trial.number, "was_lost": trial.user_attrs["retry"] == "lost"}
                self.optuna.enqueue_trial(trial.params, carried | marks)
                return
        if all(trial.state != TrialState.WAITING for trial in trials):
            self.optuna.enqueue_trial({}, marks)

    def _sampler(self, trials: list[FrozenTrial]) -> samplers.BaseSampler:
        """Return a sampler seeded by the trial's number, so commands with one `--seed` draw apart."""
        seed = seed_for(Stream.TRIAL_SAMPLER, self.config.seed, len(trials))
        n_startup_trials = self.flags.n_startup_trials
        if self.flags.sampler == "random":
            return samplers.RandomSampler(seed)
        if self.flags.sampler == "auto" and _suit_a_gaussian_process(trials):
            return samplers.GPSampler(seed=seed, n_startup_trials=n_startup_trials)
        return samplers.TPESampler(n_startup_trials=n_startup_trials, seed=seed, multivariate=True)

    def _pruner(self) -> pruners.BasePruner:
        if self.flags.pruner == "median":
            return _MedianPruner(self.flags.n_startup_trials, self.n_evaluations)
        if self.flags.pruner == "halving":
            return pruners.SuccessiveHalvingPruner(min_resource=1)
        return pruners.NopPruner()

    # While trials run

    def tick(self) -> None:
        if not self._running:
            self.backlog.give_up_if_overdue()
        elif self._beats.is_due() or self.backlog.is_down:
            self.backlog.attempt(self._beat)

    def _beat(self) -> None:
        for trial in self._running.values():
            with suppress(UpdateFinishedTrialError):
                trial.optuna.set_user_attr("heartbeat", time.time())

    def should_continue(self, row: Row, evaluated: Evaluated) -> bool:
        if evaluated.count >= self.n_evaluations:
            return True
        trial = self._running[row.name]
        row.score = trial.mean_score(evaluated.score)
        step = len(trial.results) * self.n_evaluations + evaluated.count
        return self._survives(trial.optuna, row.score, step)

    def _survives(self, trial: optuna.Trial, score: float, step: int) -> bool:
        """Report a score to the pruner. The steps count the evaluations of all the trial's seeds."""
        was_given_up = False

        def report() -> None:
            nonlocal was_given_up
            try:
                trial.report(score, step)
            except UpdateFinishedTrialError:  # This process stood still for too long.
                was_given_up = True

        self.backlog.write(report)
        is_pruned = self.backlog.attempt(trial.should_prune)
        return not (was_given_up or is_pruned)

    def saved(self, row: Row, files: Files) -> None:
        self._mirrors[row.name].update(files)

    # When a trial ends

    def finished(self, row: Row, result: Result) -> None:
        trial = self._running[row.name]
        result = result.as_scored()
        if row.name in self._mirrors:
            result = self._close_mirror(row.name, result)
        if result.status == "finished":
            trial.results.append(result)
            result = trial.mean_result()
            row.end(result)
            if len(trial.results) < len(trial.seeds):
                if self._survives(trial.optuna, trial.mean_score(), len(trial.results) * self.n_evaluations):
                    row.status = "running"
                    self._between_seeds.append(trial)
                    return
                result = Result("pruned")
        self._conclude(trial, result)

    def interrupt_waiting_trials(self) -> None:
        """End the trials that a signal has stopped between two seeds. A later command tries them again."""
        while self._between_seeds:
            trial = self._between_seeds.pop()
            self._conclude(trial, Result("interrupted"))
            self._driver.table.changed(trial.row)

    def _conclude(self, trial: _RunningTrial, result: Result) -> None:
        row = trial.row
        del self._running[row.name]
        self._next_poll = 0.0
        row.end(result)
        by_seed = {}
        if len(trial.seeds) > 1:
            by_seed = {str(seed): run.score for seed, run in zip(trial.seeds, trial.results, strict=False)}
        content = ""
        if result.score is not None:
            content = f"{row.name} scored {result.score}, with {row.settings}"
        # A pruned trial has the means of its last evaluation, as it has that score.
        recorded = replace(result, means=row.means)
        self.backlog.write(partial(self._end, trial.optuna, recorded, by_seed), content)
        if result.status in ("finished", "pruned"):
            self.failures = []
            self._has_succeeded = True
        elif result.status != "interrupted":
            self.failures.append(result)

    def _close_mirror(self, name: str, result: Result) -> Result:
        """Return the result, which says so if the trial's files could not be written."""
        mirror = self._mirrors.pop(name)
        mirror.close()
        if mirror.error is None:
            return result
        reason = one_line(mirror.error.__cause__ or mirror.error)
        self._note(f"The files of {name} were not kept: {reason}. Its result stands.")
        return replace(result, cause=result.cause or f"its files were not kept: {reason}")

    def _fail_stale_trials(self) -> None:
        ours = {trial.optuna.number for trial in self._running.values()}
        others = [trial for trial in self.trials(TrialState.RUNNING) if trial.number not in ours]
        for trial in others:
            if trial.user_attrs.get("owner") == self._owner:
                self._end(trial, Result("interrupted", cause="the storage failed as it was drawn"))
        for trial in self._heartbeats.vanished(others):
            self._note(f"Trial {trial.number} has lost its worker.")
            self._end(trial, Result("vanished", cause="its worker vanished"))

    def _end(self, trial: optuna.Trial | FrozenTrial, result: Result, by_seed: Values | None = None) -> None:
        """Record a trial's result in the storage."""
        attributes: Values = {"outcome": result.status}
        if by_seed:
            attributes["by_seed"] = by_seed
        if result.means and result.status in ("finished", "pruned"):
            attributes["means"] = result.means
        if result.stop_reason:
            attributes["stop_reason"] = result.stop_reason
        if result.cause:
            attributes["cause"] = without_passwords(result.cause)
        if result.status == "interrupted":
            attributes["retry"] = "stopped"
        elif result.status == "vanished" and not trial.user_attrs.get("was_lost"):
            attributes["retry"] = "lost"
        state = _STATES.get(result.status, TrialState.FAIL)
        # Through the storage, since a trial of another command's can only be had frozen.
        storage = self.storage.optuna
        study_id = storage.get_study_id_from_name(self.optuna.study_name)
        trial_id = storage.get_trial_id_from_study_id_trial_number(study_id, trial.number)
        with suppress(UpdateFinishedTrialError):
            if result.score is not None:  # Only a trial that has finished has one.
                last_step = self.n_evaluations * self.flags.trial_seeds
                storage.set_trial_intermediate_value(trial_id, last_step, result.score)
            for key, value in attributes.items():
                storage.set_trial_user_attr(trial_id, key, value)
            self.optuna.tell(trial.number, result.score, state, skip_if_finished=True)


def _suit_a_gaussian_process(trials: list[FrozenTrial]) -> bool:
    if not 0 < len(trials) < _GAUSSIAN_PROCESS_TRIALS:
        return False
    for trial in trials:
        # It reads only complete trials, so it would draw any other's point again and again.
        if trial.user_attrs.get("outcome") in ("refused", "failed", "pruned"):
            return False
        if any(isinstance(dimension, CategoricalDistribution) for dimension in trial.distributions.values()):
            return False
    return True
