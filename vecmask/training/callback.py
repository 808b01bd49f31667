"""The one callback of every run: it evaluates, takes checkpoints, reports progress and stops when asked.

Below it are its two helpers: the conditions that finish a run early, and the timers.
"""

import math
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any

import numpy as np
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.callbacks import BaseCallback, StopTrainingOnNoModelImprovement
from stable_baselines3.common.vec_env import unwrap_vec_wrapper

from vecmask.algos import on_policy
from vecmask.config.plan import Plan
from vecmask.config.run_config import REWARD, RunConfig
from vecmask.errors import NonFiniteUpdateError, counted
from vecmask.play.episodes import Evaluation, Measures
from vecmask.play.verdicts import score_of, spell
from vecmask.run.writer import RunWriter
from vecmask.training.diagnostics import Diagnostics
from vecmask.training.listener import Progress, ProgressListener, Throttle
from vecmask.training.run_evaluator import RunEvaluator
from vecmask.training.signals import StopSignals
from vecmask.vec.vec_wrappers import VecTally


class Finished(Exception):
    """Ends an algorithm that ignores a callback's answer, as ARS does."""


class TrainingCallback(BaseCallback):
    """All that vecmask does while SB3's `learn` runs.

    :param after_evaluation: callbacks that SB3 would give to an `EvalCallback`
    :ivar evaluations_left: a trial has only so many on the way
    :ivar stop_reason: why the run is to be finished before its last step
    """

    reads_locals = False

    def __init__(
        self,
        plan: Plan,
        evaluator: RunEvaluator | None,
        writer: RunWriter | None,
        stop: StopSignals,
        listener: ProgressListener,
        after_evaluation: Sequence[BaseCallback] = (),
        diagnostics: Diagnostics | None = None,
    ) -> None:
        super().__init__()
        self.plan = plan
        self.evaluator = evaluator
        self.writer = writer
        self.stop = stop
        self.listener = listener
        self.diagnostics = diagnostics
        self.has_begun = False
        self.has_evaluated = False
        self.evaluations_left = math.inf
        self.stop_reason: str | None = None
        self._conditions = StopConditions(plan.config, after_evaluation)
        self._next_evaluation = math.inf
        self._next_save = math.inf
        self._restarts_seen: dict[str, int] = {}
        self._mean_reward: float | None = None
        self._metrics: dict[str, float] = {}
        self._newest_episode: object = None

        # What the run's earlier starts have added up.
        self.restarts = 0
        self._totals: dict[str, float] = {}
        self._earlier_seconds = 0.0
        self._evaluated_at: list[int] = []
        if writer is not None:
            self.restarts = writer.record.get("restarts", 0)
            self._totals = writer.history.timers
            self._earlier_seconds = writer.history.seconds
            self._evaluated_at = list(writer.history.evaluations.get("timesteps", []))

    @property
    def due_at(self) -> float:
        """The step at which it must next be called. Until then, a call now and then is enough."""
        if self.stop_reason is not None:
            return 0
        return min(self._next_evaluation, self._next_save)

    def _on_training_start(self) -> None:
        config = self.plan.config
        steps = self.model.num_timesteps
        self._next_save = self._next_multiple(config.save_freq, steps)
        self._next_evaluation = self._next_multiple(config.eval_freq, max(self._evaluated_at, default=0))
        if self.writer is not None and config.params.imitate and steps == 0 and not self._evaluated_at:
            self._next_evaluation = 0  # The clone itself, which may stay the best model.
        self._first_step = steps
        self._steps_began = self._last_checkpoint = time.monotonic()
        self.has_begun = True

        tally = unwrap_vec_wrapper(self.training_env, VecTally)
        assert isinstance(tally, VecTally)
        tally.window = self.model.ep_success_buffer
        tally.count_masks(self._totals)
        self.timers = Timers(tally, self._totals)
        self._conditions.begin(self.model)
        if self.writer is not None:
            for measures in self.writer.history.measures(after=self.writer.changed_at):
                self._judge(measures)
            self.has_evaluated = bool(self._evaluated_at)
        if self.evaluator is not None:
            with self.timers.spent_on("baselines"):
                self.evaluator.play_baselines()
        self._began = time.monotonic()  # Baselines use up none of time_limit.
        if steps >= self._next_evaluation:
            self._evaluate()  # The run was stopped in the middle of this one.
        # Baselines may take minutes, which say nothing of the speed of training.
        self._steps_began = time.monotonic()
        self._reports = Throttle()

    def _on_rollout_start(self) -> None:
        self.timers.switch_to("policy")
        self._check_losses()
        if self.diagnostics is not None:
            self.diagnostics.updated()
        self.stop.check()
        if self.plan.config.max_restarts:
            self.count_restarts()
        # The best moment for a checkpoint: everything that was collected has been learnt from.
        if time.monotonic() - self._last_checkpoint > self.plan.config.checkpoint_seconds:
            self._checkpoint(rolling=True)

    def _on_step(self) -> bool:
        if self.stop_reason and self.plan.config.algorithm.population:
            raise Finished
        steps = self.num_timesteps
        if steps >= self._next_evaluation:
            self._evaluate()
        if steps >= self._next_save:
            self._next_save = self._next_multiple(self.plan.config.save_freq, steps)
            self._checkpoint(rolling=False)
        self.stop.check()  # By an exception, since ARS ignores a callback's answer.
        if self._reports.is_due():
            self._watch_the_clock()
        return self.stop_reason is None

    def _on_rollout_end(self) -> None:
        self.timers.switch_to("update")
        if not isinstance(self.model, on_policy.OnPolicyLearner):  # Ours follow it by themselves.
            on_policy.follow_schedule(self.model)
        if self.diagnostics is not None:
            self.diagnostics.rollout_ended(self._training_metrics)
        if "flags" in self._totals:
            self.logger.record("rollout/legal_share", self._totals["legal"] / self._totals["flags"])
        for name, mean in self._training_metrics().items():
            self.logger.record(f"rollout/ep_{name}_mean", mean)
        if self.plan.env.shares_policy:
            self._log_agents_returns()

    def _on_training_end(self) -> None:
        self.timers.switch_to("policy")
        self._check_losses()

    def _next_multiple(self, frequency: int, after: int) -> float:
        """Return the step of the next periodic event. As in the zoo, a period is whole steps of all envs."""
        if frequency <= 0:
            return math.inf
        n_slots = self.plan.n_slots
        period = max(frequency // n_slots, 1) * n_slots
        return (after // period + 1) * period

    def _watch_the_clock(self) -> None:
        """Report progress, and do what is due by the time and not by the step."""
        now = time.monotonic()
        self.listener.progressed(self.progress())
        if now - self._last_checkpoint > 2 * self.plan.config.checkpoint_seconds:
            self._checkpoint(rolling=True)  # The rollout's end is too long in coming.
        if self.stop_reason is None:
            self.stop_reason = self._conditions.after(self._earlier_seconds + now - self._began)

    def _checkpoint(self, rolling: bool) -> None:
        if self.writer is not None:
            with self.stop.breaking_in(False), self.timers.spent_on("saving"):
                self.writer.save_checkpoint(self.model, rolling)
        self._last_checkpoint = time.monotonic()

    def _evaluate(self) -> None:
        steps = self.model.num_timesteps
        evaluator = self.evaluator
        self._next_evaluation = self._next_multiple(self.plan.config.eval_freq, steps)
        if steps > 0:  # A clone's is none of a trial's --n-evaluations.
            self.evaluations_left -= 1
        if evaluator is None or self.evaluations_left < 0 or self.plan.lives_alone:
            return
        video = None
        if self.writer is not None and self.plan.config.video:
            video = self.writer.folder.video(steps)
        with self.timers.spent_on("evaluation"):
            evaluation = evaluator.play_model(self.model, evaluator.instances, video)
            has_won = evaluator.beats_the_best(self.model, evaluation)
        if video is not None:
            self.logger.record("eval/video", video, exclude="stdout")
        is_best = False
        with self.stop.breaking_in(False):
            self._log_evaluation(evaluation)
            if self.writer is not None:
                is_best = self.writer.save_evaluation(self.model, evaluation, has_won)
            self.logger.dump(steps)
        self.listener.evaluated(steps, evaluation, is_best)
        self.listener.scored(evaluator.envs.scores_of(evaluation, evaluator.instances))
        self._judge(evaluation.measures, has_won)
        if self.diagnostics is not None and self.stop_reason is None:
            with self.timers.spent_on("evaluation"):
                self.diagnostics.evaluated()

    def _log_evaluation(self, evaluation: Evaluation) -> None:
        self.logger.record("eval/mean_reward", evaluation.mean_reward)
        self.logger.record("eval/mean_ep_length", float(evaluation.lengths.mean()))
        for name, values in evaluation.metrics.items():
            if not np.isnan(values).all():
                self.logger.record(f"eval/mean_{name}", float(np.nanmean(values)))
        had_successes = self.writer is not None and "successes" in self.writer.history.evaluations
        if evaluation.successes or had_successes:
            self.logger.record("eval/success_rate", sum(evaluation.successes) / len(evaluation.episodes))
        self.logger.record("time/total_timesteps", self.model.num_timesteps, exclude="tensorboard")

    def _judge(self, measures: Measures, has_won: bool | None = None) -> None:
        """Decide by an evaluation whether the run is finished. A win over the best model is progress."""
        self.has_evaluated = True
        score = score_of(measures, self.plan.config.objective)
        self.stop_reason = self._conditions.after_evaluation(
            score, float(np.mean(measures[REWARD])), bool(has_won)
        )

    def progress(self) -> Progress:
        steps = self.model.num_timesteps
        if self.model.ep_info_buffer:
            self._mean_reward = float(np.mean([episode["r"] for episode in self.model.ep_info_buffer]))
        speed = (steps - self._first_step) / max(time.monotonic() - self._steps_began, 1e-9)
        total = self.plan.config.n_timesteps
        return Progress(steps, total, speed, self._mean_reward, self._training_metrics())

    def _training_metrics(self) -> dict[str, float]:
        """Return the mean of each metric over the last episodes that had it."""
        episodes = self.model.ep_info_buffer
        # Off-policy, a rollout may end at every step, so they are worked out only after a new episode.
        if not episodes or episodes[-1] is self._newest_episode:
            return self._metrics
        self._newest_episode = episodes[-1]
        self._metrics = {}
        for name in self.plan.config.metrics:
            values = [episode.get("metrics", {}).get(name, math.nan) for episode in episodes]
            known = [value for value in values if not math.isnan(value)]
            if known:
                self._metrics[name] = sum(known) / len(known)
        return self._metrics

    def _log_agents_returns(self) -> None:
        episodes = self.model.ep_info_buffer
        if not episodes:
            return
        for key in episodes[0].keys() - {"r", "l", "t", "metrics"}:
            returns = [episode[key] for episode in episodes if episode[key] is not None]
            if returns:
                self.logger.record(f"rollout/ep_rew_{key.removeprefix('r/')}", float(np.mean(returns)))

    def count_restarts(self) -> None:
        """Tell of each worker that has been rebuilt since the last call, and record the total."""
        by_stack = {"training": getattr(self.training_env.unwrapped, "restarts", [])}
        if self.evaluator is not None:
            by_stack["evaluation"] = self.evaluator.restarts
        for stack, failures in by_stack.items():
            for failure in failures[self._restarts_seen.get(stack, 0) :]:
                self.restarts += 1
                self.listener.note(f"Worker restart {self.restarts}: {str(failure).splitlines()[0]}")
            self._restarts_seen[stack] = len(failures)
        self.logger.record("rollout/worker_restarts", self.restarts)
        if self.writer is not None:
            self.writer.record["restarts"] = self.restarts

    def _check_losses(self) -> None:
        # A copy: the zoo's ParallelTrainCallback logs from another thread.
        for name, value in self.logger.name_to_value.copy().items():
            if name.startswith("train/") and name.endswith("loss") and not math.isfinite(value):
                raise NonFiniteUpdateError.at(self.model.num_timesteps, name)


class StopConditions:
    """`stop_at`, `stop_patience`, `time_limit`, and SB3's callbacks that follow an evaluation."""

    def __init__(self, config: RunConfig, callbacks: Sequence[BaseCallback]) -> None:
        self._config = config
        self._callbacks = callbacks
        self._merits: list[float] = []  # The scores, signed so that more is better.
        self._best_reward = -math.inf
        self._last_win = 0

    def begin(self, model: BaseAlgorithm) -> None:
        for callback in self._callbacks:
            callback.init_callback(model)

    def after_evaluation(self, score: float, mean_reward: float, has_won: bool) -> str | None:
        """Return the reason to stop, if there is one. `score` is the objective's mean."""
        objective = self._config.objective
        merit = -math.inf if math.isnan(score) else objective.sign * score
        self._merits.append(merit)
        best_merit = max(self._merits)
        self._best_reward = max(self._best_reward, mean_reward)

        target = self._config.params.stop_at
        if target is not None and merit >= objective.sign * target:
            return f"stop_at: {objective.measure} {spell(score)} has reached {target:g}"
        if has_won:
            self._last_win = len(self._merits) - 1
        since_best = len(self._merits) - 1 - max(self._merits.index(best_merit), self._last_win)
        patience = self._config.params.stop_patience
        if patience is not None and since_best >= patience:
            return f"stop_patience: no better {objective.measure} in {counted(since_best, 'evaluation')}"
        for callback in self._callbacks:
            # A better model is one with a better objective. A threshold of reward is still one of reward.
            best = self._best_reward
            if isinstance(callback, StopTrainingOnNoModelImprovement):
                best = best_merit
            parent: Any = SimpleNamespace(best_mean_reward=best, last_mean_reward=mean_reward)
            callback.parent = parent
            if not callback.on_step():
                return f"callback: {type(callback).__name__}"
        return None

    def after(self, seconds: float) -> str | None:
        """Return the reason to stop, if there is one. `seconds` are the run's, over all its starts."""
        limit = self._config.params.time_limit
        if seconds >= limit:
            return f"time_limit: {limit:g} s have passed"
        return None


class Timers:
    """Adds the seconds of each activity to `totals`, which checkpoints save."""

    def __init__(self, tally: VecTally, totals: dict[str, float]) -> None:
        self._tally = tally
        self._totals = totals
        self._activity = "policy"
        self._since = time.perf_counter()

    def switch_to(self, activity: str) -> None:
        """Begin to time `activity`. Time spent inside the envs always counts as "env"."""
        now = time.perf_counter()
        in_envs = self._tally.take_seconds()
        self._add(self._activity, now - self._since - in_envs)
        self._add("env", in_envs)
        self._activity = activity
        self._since = now

    @contextmanager
    def spent_on(self, activity: str) -> Iterator[None]:
        before = self._activity
        self.switch_to(activity)
        try:
            yield
        finally:
            self.switch_to(before)

    def _add(self, name: str, amount: float) -> None:
        self._totals[name] = self._totals.get(name, 0.0) + amount
