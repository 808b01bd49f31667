"""Feed an Optuna study's trials to the driver, and record what becomes of each."""

import math
import sys
import time
import warnings
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import optuna
from optuna.exceptions import UpdateFinishedTrialError
from optuna.trial import FrozenTrial, TrialState

from vecmask.config.backends import is_vectorised
from vecmask.config.references import as_json
from vecmask.config.run_config import RunConfig
from vecmask.config.study_config import StudyConfig
from vecmask.errors import ConfigError, Problem, one_line, without_passwords
from vecmask.experiment import Scoring
from vecmask.preflight.facts import EnvFacts
from vecmask.preflight.rules import PROBED_KEYS
from vecmask.runs.record import command_line
from vecmask.tuning import heartbeat, space
from vecmask.tuning.driver import JobSource, Row, TrialTable
from vecmask.tuning.jobs import Evaluated, Job, Result
from vecmask.tuning.storage import Storage

COUNTED = (TrialState.COMPLETE, TrialState.PRUNED, TrialState.RUNNING)
"""Towards `--max-total-trials`, as in the zoo."""

FAILURES_BEFORE_ANY_SUCCESS = 5
FAILURES_IN_A_ROW = 20
_GAUSSIAN_PROCESS_TRIALS = 250


def derived_seed(*parts: int) -> int:
    return int(np.random.SeedSequence(parts).generate_state(1)[0] >> 2)


def job_for(config: RunConfig, facts: EnvFacts | None, settings: dict[str, Any], seed: int, name: str) -> Job:
    """A trial's job: the config with its settings, logging nowhere."""
    is_same_env = not any(path.partition(".")[0] in PROBED_KEYS for path in settings)
    changed = config.with_paths(settings, name).without("search")
    quiet = replace(changed, seed=seed, tensorboard_log="", track=False, video=False, save_freq=-1)
    return Job(quiet, facts if is_same_env else None, scoring=Scoring(0))


class Study(JobSource):
    """`config` has its entry's settings, and a seed from which those of the trials are derived."""

    def __init__(
        self,
        storage: Storage,
        name: str,
        study_config: StudyConfig,
        config: RunConfig,
        facts: EnvFacts | None,
        board: TrialTable,
    ) -> None:
        self.storage = storage
        self.study_config = study_config
        self.config = config
        self.facts = facts
        self._board = board
        self._n_evaluations = study_config.evaluations_in(config.n_timesteps)
        with storage.locked():
            self.optuna = optuna.create_study(
                storage=storage.optuna,
                study_name=name,
                pruner=self._pruner(),
                direction="maximize",
                load_if_exists=True,
            )
            self._introduce()
        self.failures: list[Result] = []
        """Those since the last trial that trained."""
        self._has_succeeded = bool(self.trials(TrialState.COMPLETE))
        self._running: dict[str, optuna.Trial] = {}
        self._heartbeats = heartbeat.HeartbeatMonitor()
        self._started = 0
        self._next_beat = self._next_look = 0.0
        self._others_run = False

    def trials(self, *states: TrialState) -> list[FrozenTrial]:
        return self.optuna.get_trials(deepcopy=False, states=states or None)

    def _introduce(self) -> None:
        config, known = self.config, self.optuna.user_attrs
        backend = config.vec_env if is_vectorised(config.vec_env) else "auto"
        ours = {"algo": config.algo, "env": config.env, "vec_env": backend, "n_timesteps": config.n_timesteps}
        for key, value in ours.items():
            if known.get(key, value) == value:
                continue
            what = f"the study {self.optuna.study_name} has {key} {known[key]}, and this command {value}."
            if key != "n_timesteps":
                raise ConfigError(Problem("--study-name", what, "Give this study a name of its own."))
            self._board.note(f"Scores will not be comparable: {what}")
        ours |= {
            "command": without_passwords(command_line(sys.orig_argv)),
            "entry": as_json(config.hyperparams),
        }
        for key in ours.keys() - known.keys():
            self.optuna.set_user_attr(key, ours[key])

    def _pruner(self) -> optuna.pruners.BasePruner:
        return {
            "median": optuna.pruners.MedianPruner(
                self.study_config.n_startup_trials, self._n_evaluations // 3
            ),
            "halving": optuna.pruners.SuccessiveHalvingPruner(min_resource=1),
            "none": optuna.pruners.NopPruner(),
        }[self.study_config.pruner]

    def _sampler(self, trials: list[FrozenTrial]) -> optuna.samplers.BaseSampler:
        """Seeded by the trial's number, so that commands with one `--seed` do not repeat each other."""
        seed, startup = derived_seed(self.config.seed, len(trials), 0), self.study_config.n_startup_trials
        if self.study_config.sampler == "random":
            return optuna.samplers.RandomSampler(seed)
        if self.study_config.sampler == "auto" and 0 < len(trials) < _GAUSSIAN_PROCESS_TRIALS:
            kinds = {type(kind) for trial in trials for kind in trial.distributions.values()}
            if optuna.distributions.CategoricalDistribution not in kinds:
                return optuna.samplers.GPSampler(seed=seed, n_startup_trials=startup)
        return optuna.samplers.TPESampler(n_startup_trials=startup, seed=seed, multivariate=True)

    @property
    def is_hopeless(self) -> bool:
        crashes = sum(result.status != "refused" for result in self.failures)
        return len(self.failures) >= FAILURES_IN_A_ROW or (
            crashes >= FAILURES_BEFORE_ANY_SUCCESS and not self._has_succeeded
        )

    def next_job(self) -> tuple[Row, Job] | None:
        most = self.study_config.max_total_trials
        if self.is_hopeless or (most is None and self._started >= self.study_config.n_trials):
            self._others_run = False
            return None
        if time.monotonic() < self._next_look:
            return None
        with self.storage.locked():
            self._bury_the_vanished()
            trials = self.trials()
            if most is not None and sum(trial.state in COUNTED for trial in trials) >= most:
                self._next_look = time.monotonic() + 1
                return None
            trial = self._ask(trials)
        self._started += 1
        name, attributes = f"trial {trial.number}", trial.user_attrs
        self._running[name] = trial
        job = job_for(self.config, self.facts, attributes["settings"], attributes["seed"], name)
        keeps = bool(self.study_config.optimization_log_path)
        # The final model's score stands in for the last evaluation, unless the user wants its files.
        scoring = Scoring(self._n_evaluations - (not keeps))
        job = replace(job, files="sent" if keeps else "none", scoring=scoring)
        return Row(name, attributes["settings"]), job

    def expects_more(self) -> bool:
        """To meet a total exactly, a command stays until the others' trials have ended or vanished."""
        return self._others_run

    def _bury_the_vanished(self) -> None:
        ours = {trial.number for trial in self._running.values()}
        others = [trial for trial in self.trials(TrialState.RUNNING) if trial.number not in ours]
        self._others_run = any("heartbeat" in trial.user_attrs for trial in others)
        for trial in self._heartbeats.vanished(others):
            self._board.note(f"Trial {trial.number} has lost its worker.")
            self._end(trial, Result("vanished", cause="its worker vanished"))

    def _ask(self, trials: list[FrozenTrial]) -> optuna.Trial:
        retried = {trial.user_attrs.get("retry_of") for trial in trials}
        again = next(
            (old for old in trials if old.user_attrs.get("retry") and old.number not in retried), None
        )
        attributes: dict[str, Any] = {"owner": heartbeat.owner(), "heartbeat": time.time()}
        with warnings.catch_warnings(action="ignore"):
            self.optuna.sampler = self._sampler(trials)
            if again is not None:
                carried = {"retry_of": again.number, "was_lost": again.user_attrs["retry"] == "lost"}
                self.optuna.enqueue_trial(again.params, carried)
            trial = self.optuna.ask()
            for key, value in attributes.items():
                trial.set_user_attr(key, value)
            try:
                trial.set_user_attr("settings", space.sample(trial, self.config))
            except ValueError as error:
                self._end(trial, Result("failed", cause=one_line(error)))
                what = f"the search space does not fit the study's earlier trials: {one_line(error)}"
                raise ConfigError(
                    Problem("--study-name", what, "Put it back, or start a new study.")
                ) from None
        trial.set_user_attr("seed", derived_seed(self.config.seed, trial.number, 1))
        return trial

    def tick(self) -> None:
        if time.monotonic() > self._next_beat:
            self._next_beat = time.monotonic() + heartbeat.BEAT_SECONDS
            for trial in self._running.values():
                with suppress(UpdateFinishedTrialError):
                    trial.set_user_attr("heartbeat", time.time())

    def may_go_on(self, row: Row, evaluated: Evaluated) -> bool:
        if evaluated.count >= self._n_evaluations:
            return True
        trial = self._running[row.name]
        try:
            trial.report(evaluated.mean_reward, evaluated.count)
            return not trial.should_prune()
        except UpdateFinishedTrialError:  # This process stood still for so long that it was given up.
            return False

    def finished(self, row: Row, result: Result) -> None:
        trial, self._next_look = self._running.pop(row.name), 0.0
        if result.status == "finished" and (result.score is None or not math.isfinite(result.score)):
            result = Result("failed", cause=f"its score is {result.score}")
            row.status, row.remark = result.status, result.cause
        if result.files:
            result.unpack(Path(self.study_config.optimization_log_path or "", f"trial_{trial.number}"))
        self._end(trial, result)
        if result.status in ("finished", "pruned"):
            self.failures, self._has_succeeded = [], True
        elif result.status != "interrupted":
            self.failures.append(result)

    def _end(self, trial: Any, result: Result) -> None:
        """A refused trial counts as pruned, which steers the sampler away from its settings."""
        attributes: dict[str, Any] = {"outcome": result.status}
        if result.cause:
            attributes["cause"] = without_passwords(result.cause)
        if result.status == "interrupted":
            attributes["retry"] = "stopped"
        elif result.status == "vanished" and not trial.user_attrs.get("was_lost"):
            attributes["retry"] = "lost"
        states = {"finished": TrialState.COMPLETE, "pruned": TrialState.PRUNED, "refused": TrialState.PRUNED}
        with suppress(UpdateFinishedTrialError):
            if result.status == "finished":
                trial.report(result.score, self._n_evaluations)
            for key, value in attributes.items():
                self.storage.optuna.set_trial_user_attr(trial._trial_id, key, value)
            self.optuna.tell(
                trial.number, result.score, states.get(result.status, TrialState.FAIL), skip_if_finished=True
            )
