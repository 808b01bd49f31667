"""Plan -> envs -> model -> learn -> save."""

import math
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from threadpoolctl import threadpool_limits

from vecmask.algos.build import build_model
from vecmask.algos.population import candidate_players
from vecmask.config.plan import Plan
from vecmask.config.references import Component
from vecmask.envs.seeding import small_seed
from vecmask.errors import SaveError, SpoiltModelError, VecmaskError, one_line
from vecmask.runs import models
from vecmask.runs.folder import RunFolder, folder_name
from vecmask.runs.keeper import Keeper
from vecmask.runs.loggers import make_logger
from vecmask.runs.opponents import SelfPlay, opponents_named
from vecmask.runs.resuming import Resuming
from vecmask.runs.signals import Stopped, StopSignals
from vecmask.runs.supervisor import Progress, Supervisor, Watcher
from vecmask.vec.stack import build_stack

_EVALUATION_SEED_OFFSET = 2**30
"""Keeps the evaluation's episodes apart from those of training."""


@dataclass(frozen=True)
class Outcome:
    """`status` is "finished", "interrupted" (by `signal`) or "failed" (with `error`)."""

    status: str
    folder: RunFolder | None = None
    progress: Progress | None = None
    seconds: float = 0.0
    best_mean_reward: float | None = None
    score: float | None = None
    saved: bool = False
    signal: int | None = None
    error: BaseException | None = None

    @property
    def cause(self) -> str:
        return one_line(self.error).partition(" Traceback")[0] if self.error else ""


@dataclass(frozen=True)
class Scoring:
    """Asks for an evaluation of the final model, after at most so many on the way."""

    evaluations_before: float = math.inf


def train(
    plan: Plan,
    watcher: Watcher | None = None,
    keep: bool = True,
    scoring: Scoring | None = None,
    stop: StopSignals | None = None,
) -> Outcome:
    """Carry out a Plan. However training ends, what was learnt is saved, unless `keep` is off."""
    watcher = watcher or Watcher()
    with ExitStack() as resources:
        stop = stop or resources.enter_context(StopSignals())
        resources.enter_context(threadpool_limits(plan.threads))
        torch.set_num_threads(plan.threads)
        keeper = Keeper(plan, watcher.note) if keep else None
        if keeper is not None:
            resources.callback(keeper.release)
        run = _Run(plan, keeper, stop, watcher, resources)
        try:
            with stop.breaking_in():
                score = run.learn(scoring)
            outcome = Outcome("finished", score=score)
        except (Stopped, KeyboardInterrupt):
            outcome = Outcome("interrupted", signal=stop.number or 2)
        except Exception as error:
            # A signal to the whole group kills the workers too, and that may be heard of first.
            outcome = (
                Outcome("interrupted", signal=stop.number) if stop.number else Outcome("failed", error=error)
            )
        return run.wind_up(outcome)


@dataclass
class _Run:
    plan: Plan
    keeper: Keeper | None
    stop: StopSignals
    watcher: Watcher
    resources: ExitStack
    supervisor: Supervisor | None = None

    def learn(self, scoring: Scoring | None) -> float | None:
        plan, config = self.plan, self.plan.config
        checkpoint = self.keeper.checkpoint if self.keeper else None
        start = (
            checkpoint.path if checkpoint else Path(config.trained_agent) if config.trained_agent else None
        )
        statistics = models.statistics_of(start, folder_name(config.env)) if start else None
        # A resumed run must not play its first episodes again.
        seed = small_seed(config.seed + checkpoint.steps) if checkpoint else config.seed
        venv = self._open_stack(
            1 if config.algorithm.population else plan.n_envs,
            seed,
            monitor_dir=self.keeper and self.keeper.folder.path,
            statistics=statistics,
        )
        eval_env = None
        if config.eval_freq > 0:
            eval_seed = small_seed(seed + _EVALUATION_SEED_OFFSET)
            eval_env = self._open_stack(
                config.n_eval_envs,
                eval_seed,
                evaluating=True,
                statistics=statistics,
                render_mode="rgb_array" if config.video else None,
            )

        model: Any = build_model(plan, venv, start)
        venv.seed(seed)
        model.set_logger(self.resources.enter_context(closing(make_logger(config, model, self.keeper))))
        supervisor = Supervisor(plan, eval_env, self.keeper, self.stop, self.watcher)
        callbacks = [
            part.build() if isinstance(part, Component) else part for part in config.get("callback", ())
        ]
        if plan.env.kind == "aec" and "self" in config.opponents():
            callbacks.append(SelfPlay(plan, self.keeper.history.past_selves if self.keeper else []))
        callbacks.append(supervisor)
        if checkpoint:
            self.watcher.note(f"Resuming from {checkpoint.path}, at step {checkpoint.steps:,}.")
            callbacks.insert(0, Resuming(model, checkpoint, config.algorithm.off_policy))
        elif (
            start
            and config.algorithm.off_policy
            and (buffer := start.with_name("replay_buffer.pkl")).exists()
        ):
            model.load_replay_buffer(buffer, config.truncate_last_trajectory)

        options: dict[str, Any] = {"callback": callbacks if len(callbacks) > 1 else supervisor}
        if config.log_interval != -1:
            options["log_interval"] = config.log_interval if config.log_interval > 0 else None
        if config.algorithm.population and plan.n_envs > 1:
            options["async_eval"] = self.resources.enter_context(candidate_players(plan, model))
        self.supervisor = supervisor
        if scoring is not None:
            supervisor.evaluations_left = scoring.evaluations_before
        model.learn(config.n_timesteps, **options)
        if scoring is None:
            return None
        return supervisor.play().mean_reward if eval_env else supervisor.progress().mean_reward

    def _open_stack(self, n_envs: int, seed: int, **options: Any) -> Any:
        if self.plan.env.kind == "aec":
            options["opponents"] = opponents_named(
                self.plan.config.opponents("evaluating" in options), self.plan
            )
        return self.resources.enter_context(closing(build_stack(self.plan, n_envs, seed, **options)))

    def wind_up(self, outcome: Outcome) -> Outcome:
        keeper, supervisor = self.keeper, self.supervisor
        if supervisor is not None and supervisor.has_begun:
            if self.plan.config.max_restarts:
                supervisor.count_restarts()
            outcome = self._save(supervisor.model, replace(outcome, progress=supervisor.progress()))
        if keeper is None:
            return outcome
        report: dict[str, Any] = {"error": outcome.cause} if outcome.error else {}
        report |= {} if outcome.score is None else {"score": outcome.score}
        try:
            keeper.update(status=outcome.status, **report)
        except SaveError as error:
            outcome = replace(outcome, status="failed", error=outcome.error or error)
        best = keeper.history.best_mean_reward if keeper.folder.best_model.exists() else None
        return replace(outcome, folder=keeper.folder, seconds=keeper.seconds, best_mean_reward=best)

    def _save(self, model: Any, outcome: Outcome) -> Outcome:
        if isinstance(outcome.error, SpoiltModelError):
            return outcome
        try:
            models.check_weights(model)
            if self.keeper is None:
                return outcome
            if outcome.status != "finished":
                self.keeper.save_checkpoint(model)
            self.keeper.save_final(model)
        except (SpoiltModelError, SaveError) as error:
            # Weights that have diverged make torch raise, and they are the better explanation.
            known = isinstance(outcome.error, VecmaskError)
            return replace(outcome, status="failed", error=outcome.error if known else error)
        self.keeper.record["num_timesteps"] = model.num_timesteps
        return replace(outcome, saved=True)
