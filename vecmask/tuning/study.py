"""Feed an Optuna study's trials to the driver, and record what becomes of each."""

import time
import warnings
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TypeVar

import optuna
from optuna import pruners, samplers
from optuna.exceptions import UpdateFinishedTrialError
from optuna.trial import FrozenTrial, TrialState

from vecmask.config.flags import StudyConfig
from vecmask.config.references import Values
from vecmask.config.run_config import RunConfig
from vecmask.errors import ConfigError, Problem, one_line
from vecmask.preflight.facts import EnvFacts
from vecmask.preflight.rules import PROBED_KEYS
from vecmask.redaction import without_passwords
from vecmask.runs.folder import RunFolder, folder_name
from vecmask.runs.identity import Identity
from vecmask.seeds import Stream, seed_for
from vecmask.training.trainer import Scoring
from vecmask.tuning import backlog, conditions, heartbeat, space
from vecmask.tuning.backlog import Backlog
from vecmask.tuning.driver import Driver, JobSource, Row
from vecmask.tuning.jobs import Evaluated, Job, Result
from vecmask.tuning.mirror import Files, Mirror
from vecmask.tuning.storage import LockBusy, Storage

COUNTED = (TrialState.COMPLETE, TrialState.PRUNED, TrialState.RUNNING)
"""The states that count towards `--max-total-trials`, as in the zoo."""

FAILURES_BEFORE_ANY_SUCCESS = 5
FAILURES_IN_A_ROW = 20
_GAUSSIAN_PROCESS_TRIALS = 250
_LOCK_SECONDS = 1.0

T = TypeVar("T")


def job_for(config: RunConfig, facts: EnvFacts | None, settings: Values, seed: int, name: str) -> Job:
    """A trial's job: the config with its settings, logging nowhere and playing no baselines."""
    is_same_env = not any(path.partition(".")[0] in PROBED_KEYS for path in settings)
    changed = config.with_paths(settings, name).without("search", "baselines")
    if "opponent" in settings and not config.get("eval_opponent"):  # It would follow the trial's own.
        scored_with = ("self",) if facts and facts.is_cooperative else config.opponents(evaluating=True)
        changed = changed.with_values({"eval_opponent": scored_with}, name)
    quiet = replace(changed, seed=seed, tensorboard_log="", track=False, video=False, save_freq=-1)
    return Job(quiet, facts if is_same_env else None, scoring=Scoring(0), drawn=tuple(settings))


class Study(JobSource):
    """An Optuna study as a source of jobs. The trials' seeds are derived from that of `config`."""

    def __init__(
        self,
        storage: Storage,
        name: str,
        flags: StudyConfig,
        config: RunConfig,
        facts: EnvFacts | None,
        driver: Driver,
        identity: Identity,
        git_state: Values | None = None,
    ) -> None:
        self.storage, self.flags, self.config, self.facts = storage, flags, config, facts
        self._table, self._stop, self._git_state = driver.table, driver.stop, git_state
        self._identity = identity
        self.n_evaluations = flags.evaluations_in(config.n_timesteps)
        self.failures: list[Result] = []
        """The failures since the last trial that trained."""
        self._running: dict[str, optuna.Trial] = {}
        self._mirrors: dict[str, Mirror] = {}
        self._owner, self._heartbeats = heartbeat.owner(), heartbeat.HeartbeatMonitor()
        self._started = 0
        self.on_trials: Callable[[list[FrozenTrial]], None] = lambda trials: None
        """Gets all the trials whenever they have been read to draw another."""
        self._next_beat = self._next_poll = 0.0
        self._expects_more = False
        self.backlog = Backlog(self._table.note, self._heartbeats.forget)
        for note in self.read(partial(self._open, name)):
            self._table.note(note)

    def _open(self, name: str) -> list[str]:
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
            notes = conditions.join(self.optuna, self.config, self._identity)
            self.purpose = conditions.purpose_of(self.optuna)
            """The set of instances that ranks its trials."""
            return notes

    def trials(self, *states: TrialState) -> list[FrozenTrial]:
        return self.optuna.get_trials(deepcopy=False, states=states or None)

    def read(self, action: Callable[[], T]) -> T:
        """Use the storage while no job is running. In an outage this waits."""
        return self.backlog.insist(action, lambda: self._stop.number is not None)

    def _pruner(self) -> pruners.BasePruner:
        if self.flags.pruner == "median":
            return pruners.MedianPruner(self.flags.n_startup_trials, self.n_evaluations // 3)
        if self.flags.pruner == "halving":
            return pruners.SuccessiveHalvingPruner(min_resource=1)
        return pruners.NopPruner()

    def _sampler(self, trials: list[FrozenTrial]) -> samplers.BaseSampler:
        """A sampler seeded by the trial's number, so commands with one `--seed` draw different trials."""
        seed, startup = (
            seed_for(Stream.TRIAL_SAMPLER, self.config.seed, len(trials)),
            self.flags.n_startup_trials,
        )
        if self.flags.sampler == "random":
            return samplers.RandomSampler(seed)
        # A Gaussian process reads only complete trials, so it would draw any other's point again and again.
        outcomes = {trial.user_attrs.get("outcome") for trial in trials}
        are_complete = outcomes.isdisjoint(("refused", "failed", "pruned"))
        if self.flags.sampler == "auto" and are_complete and 0 < len(trials) < _GAUSSIAN_PROCESS_TRIALS:
            types = {type(one) for trial in trials for one in trial.distributions.values()}
            if optuna.distributions.CategoricalDistribution not in types:
                return samplers.GPSampler(seed=seed, n_startup_trials=startup)
        return samplers.TPESampler(n_startup_trials=startup, seed=seed, multivariate=True)

    @property
    def keeps_failing(self) -> bool:
        crashes = sum(result.status != "refused" for result in self.failures)
        never_trained = crashes >= FAILURES_BEFORE_ANY_SUCCESS and not self._has_succeeded
        return never_trained or len(self.failures) >= FAILURES_IN_A_ROW

    def next_job(self) -> tuple[Row, Job] | None:
        most = self.flags.max_total_trials
        if self.keeps_failing or (most is None and self._started >= self.flags.n_trials):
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
        self._started += 1
        name, attributes = f"trial {trial.number}", trial.user_attrs
        self._running[name] = trial
        job = job_for(self.config, self.facts, attributes["settings"], attributes["seed"], name)
        keeps_files = bool(self.flags.optimization_log_path)
        # The final model's score stands in for the last evaluation, unless the user wants its files.
        scoring = Scoring(self.n_evaluations if keeps_files else self.n_evaluations - 1, self.purpose)
        job = replace(
            job, files="sent" if keeps_files else "none", scoring=scoring, git_state=self._git_state
        )
        path = Path(self.flags.optimization_log_path or "", f"trial_{trial.number}")
        self._mirrors[name] = Mirror(partial(RunFolder, path, folder_name(self.config.env)))
        return Row(name, attributes["settings"]), job

    def _next_trial(self) -> optuna.Trial | None:
        most = self.flags.max_total_trials
        # A long wait would keep this command's own heartbeats from being written.
        with self.storage.locked(_LOCK_SECONDS):
            self._fail_stale_trials()
            if not self._started:  # Another command may have opened the empty study since this one did.
                conditions.join(self.optuna, self.config, self._identity)
            trials = self.trials()
            has_room = most is None or sum(trial.state in COUNTED for trial in trials) < most
            drawn = self._ask(trials) if has_room else None
        self.on_trials(trials)
        if drawn is not None:
            return drawn
        self._next_poll = time.monotonic() + 1
        running = (trial for trial in trials if trial.state == TrialState.RUNNING)
        self._expects_more = any("heartbeat" in trial.user_attrs for trial in running)
        return None

    def expects_more(self) -> bool:
        """To meet a total exactly, a command stays until the others' trials have ended or vanished."""
        return self._expects_more

    def _fail_stale_trials(self) -> None:
        ours = {trial.number for trial in self._running.values()}
        others = [trial for trial in self.trials(TrialState.RUNNING) if trial.number not in ours]
        for trial in others:
            if trial.user_attrs.get("owner") == self._owner:
                self._end(trial, Result("interrupted", cause="the storage failed as it was drawn"))
        for trial in self._heartbeats.vanished(others):
            self._table.note(f"Trial {trial.number} has lost its worker.")
            self._end(trial, Result("vanished", cause="its worker vanished"))

    def _ask(self, trials: list[FrozenTrial]) -> optuna.Trial:
        retried = {trial.user_attrs.get("retry_of") for trial in trials}
        waiting = (old for old in trials if old.user_attrs.get("retry") and old.number not in retried)
        # Enqueued, so that it has an owner from its first moment, wherever an outage cuts this short.
        marks = {"owner": self._owner, "heartbeat": time.time()}
        with warnings.catch_warnings(action="ignore"):
            self.optuna.sampler = self._sampler(trials)
            if (retry := next(waiting, None)) is not None:
                carried = {"retry_of": retry.number, "was_lost": retry.user_attrs["retry"] == "lost"}
                self.optuna.enqueue_trial(retry.params, carried | marks)
            elif all(trial.state != TrialState.WAITING for trial in trials):
                self.optuna.enqueue_trial({}, marks)
            trial = self.optuna.ask()
            trial.set_user_attr("owner", self._owner)
            trial.set_user_attr("heartbeat", time.time())
            try:
                trial.set_user_attr("settings", space.sample(trial, self.config))
            except ValueError as error:
                self._end(trial, Result("failed", cause=one_line(error)))
                what = f"the search space does not fit the study's earlier trials: {one_line(error)}"
                fix = "Put it back, or start a new study."
                raise ConfigError(Problem("--study-name", what, fix)) from None
        trial.set_user_attr("seed", seed_for(Stream.TRIAL_RUN, self.config.seed, trial.number))
        return trial

    def tick(self) -> None:
        if not self._running:
            self.backlog.give_up_after(backlog.PATIENCE_SECONDS)
        elif time.monotonic() > self._next_beat or self.backlog.is_down:
            self._next_beat = time.monotonic() + heartbeat.BEAT_SECONDS
            self.backlog.attempt(self._beat)

    def _beat(self) -> None:
        for trial in self._running.values():
            with suppress(UpdateFinishedTrialError):
                trial.set_user_attr("heartbeat", time.time())

    def should_continue(self, row: Row, evaluated: Evaluated) -> bool:
        if evaluated.count >= self.n_evaluations:
            return True
        trial, given_up = self._running[row.name], []

        def report() -> None:
            try:
                trial.report(evaluated.score, evaluated.count)
            except UpdateFinishedTrialError:  # This process stood still for so long that it was given up.
                given_up.append(trial)

        self.backlog.write(report)
        is_pruned = self.backlog.attempt(trial.should_prune)
        return not (given_up or is_pruned)

    def saved(self, row: Row, files: Files) -> None:
        self._mirrors[row.name].update(files)

    def finished(self, row: Row, result: Result) -> None:
        trial, self._next_poll = self._running.pop(row.name), 0.0
        if (scored := result.as_scored()) is not result:
            result, row.status, row.remark = scored, scored.status, scored.cause
        (mirror := self._mirrors.pop(row.name)).close()
        if error := mirror.error:
            reason = one_line(error.__cause__ or error)
            result = replace(result, cause=result.cause or f"its files were not kept: {reason}")
            self._table.note(f"The files of {row.name} were not kept: {reason}. Its result stands.")
        content = f"{row.name} scored {result.score}, with {row.settings}" if result.score is not None else ""
        # A pruned trial has the means of its last evaluation, as it has that score.
        self.backlog.write(partial(self._end, trial, replace(result, means=row.means)), content)
        if result.status in ("finished", "pruned"):
            self.failures, self._has_succeeded = [], True
        elif result.status != "interrupted":
            self.failures.append(result)

    def _end(self, trial: optuna.Trial | FrozenTrial, result: Result) -> None:
        """Record the result. A refused trial counts as pruned, which steers the sampler away from it."""
        attributes: Values = {"outcome": result.status}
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
        states = {"finished": TrialState.COMPLETE, "pruned": TrialState.PRUNED, "refused": TrialState.PRUNED}
        state, storage = states.get(result.status, TrialState.FAIL), self.storage.optuna
        # Through the storage, since a trial of another command's can only be had frozen.
        study_id = storage.get_study_id_from_name(self.optuna.study_name)
        trial_id = storage.get_trial_id_from_study_id_trial_number(study_id, trial.number)
        with suppress(UpdateFinishedTrialError):
            score = result.score if state == TrialState.COMPLETE else None
            if score is not None:
                storage.set_trial_intermediate_value(trial_id, self.n_evaluations, score)
            for key, value in attributes.items():
                storage.set_trial_user_attr(trial_id, key, value)
            self.optuna.tell(trial.number, score, state, skip_if_finished=True)
