"""The one callback of every run: it evaluates, takes checkpoints, reports progress and stops when asked."""

import math
import time
from collections.abc import Sequence

import numpy as np
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.vec_env import unwrap_vec_wrapper

from vecmask.algos import entropy
from vecmask.config.objective import REWARD
from vecmask.config.plan import Plan
from vecmask.errors import NonFiniteUpdateError
from vecmask.evaluation.comparison import score_of
from vecmask.evaluation.results import Measures
from vecmask.runs.diagnostics.session import Diagnostics
from vecmask.runs.evaluation import RunEvaluator
from vecmask.runs.listener import PROGRESS_SECONDS, Progress, ProgressListener
from vecmask.runs.signals import StopSignals
from vecmask.runs.stopping import StopConditions
from vecmask.runs.timers import Timers
from vecmask.runs.writer import RunWriter
from vecmask.vec.successes import VecSuccesses


class Finished(Exception):
    """Ends an algorithm that ignores a callback's answer, as ARS does."""


class TrainingCallback(BaseCallback):
    """:param after_evaluation: callbacks that SB3 would give to an `EvalCallback`"""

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
        self.plan, self.evaluator, self.writer = plan, evaluator, writer
        self.stop, self.listener, self.diagnostics = stop, listener, diagnostics
        self.has_begun, self.has_evaluated = False, False
        self.stop_reason: str | None = None
        self._conditions = StopConditions(plan.config, after_evaluation)
        self.evaluations_left = math.inf
        self.restarts: int = writer.record.get("restarts", 0) if writer else 0
        self._restarts_seen: dict[str, int] = {}
        self._mean_reward: float | None = None
        self._metrics: dict[str, float] = {}
        self._newest_episode: object = None

    def _next_multiple(self, frequency: int, after: int) -> float:
        """The step of the next periodic event. As in the zoo, periods are whole steps of all the envs."""
        every = max(frequency // self.plan.config.n_slots, 1) * self.plan.config.n_slots
        return (after // every + 1) * every if frequency > 0 else math.inf

    def _on_training_start(self) -> None:
        config, steps = self.plan.config, self.model.num_timesteps
        evaluated = self.writer.history.evaluations.get("timesteps", []) if self.writer else []
        self._next_evaluation = self._next_multiple(config.eval_freq, max(evaluated, default=0))
        if self.writer and config.get("imitate") and not (steps or evaluated):
            self._next_evaluation = 0  # The clone itself, which may stay the best model.
        self._next_save = self._next_multiple(config.save_freq, steps)
        self._steps_began = self._last_checkpoint = time.monotonic()
        self._first_step, self.has_begun = steps, True
        self._totals = self.writer.history.timers if self.writer else {}
        self.timers = Timers(self.training_env, self._totals)
        self._earlier_seconds = self.writer.history.seconds if self.writer else 0.0
        if isinstance(successes := unwrap_vec_wrapper(self.training_env, VecSuccesses), VecSuccesses):
            successes.window = self.model.ep_success_buffer
        self._conditions.begin(self.model)
        if self.writer is not None:
            for measures in self.writer.history.measures(after=self.writer.changed_at):
                self._judge(measures)
            self.has_evaluated = bool(evaluated)
        if self.evaluator is not None:
            with self.timers.spent_on("baselines"):
                self.evaluator.play_baselines()
        self._began = time.monotonic()  # Baselines use up none of time_limit.
        if steps >= self._next_evaluation:
            self._evaluate()  # The run was stopped in the middle of this one.
        # Baselines may take minutes, which say nothing of the speed of training.
        self._steps_began = self._last_report = time.monotonic()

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
        self.timers.sample_masks()
        if self.num_timesteps >= self._next_evaluation:
            self._evaluate()
        if self.num_timesteps >= self._next_save:
            self._next_save = self._next_multiple(self.plan.config.save_freq, self.num_timesteps)
            self._checkpoint(rolling=False)
        # By an exception, since ARS ignores a callback's answer.
        self.stop.check()
        now = time.monotonic()
        if now - self._last_report > PROGRESS_SECONDS:
            self._last_report = now
            self.listener.progressed(self.progress())
            if now - self._last_checkpoint > 2 * self.plan.config.checkpoint_seconds:
                self._checkpoint(rolling=True)
            self.stop_reason = self.stop_reason or self._conditions.after(
                self._earlier_seconds + now - self._began
            )
        return self.stop_reason is None

    def _on_rollout_end(self) -> None:
        self.timers.switch_to("update")
        if not isinstance(self.model, entropy.ScheduledEntropy):
            entropy.follow_schedule(self.model)
        if self.diagnostics is not None:
            self.diagnostics.rollout_ended(self._training_metrics)
        if "flags" in self._totals:
            self.logger.record("rollout/legal_share", self._totals["legal"] / self._totals["flags"])
        for name, mean in self._training_metrics().items():
            self.logger.record(f"rollout/ep_{name}_mean", mean)
        if self.plan.env.shares_policy and (episodes := self.model.ep_info_buffer):
            for key in episodes[0].keys() - {"r", "l", "t", "metrics"}:
                if returns := [episode[key] for episode in episodes if episode[key] is not None]:
                    self.logger.record(f"rollout/ep_rew_{key.removeprefix('r/')}", float(np.mean(returns)))

    def _on_training_end(self) -> None:
        self.timers.switch_to("policy")
        self._check_losses()

    def progress(self) -> Progress:
        steps = self.model.num_timesteps
        if self.model.ep_info_buffer:
            self._mean_reward = float(np.mean([episode["r"] for episode in self.model.ep_info_buffer]))
        speed = (steps - self._first_step) / max(time.monotonic() - self._steps_began, 1e-9)
        return Progress(
            steps, self.plan.config.n_timesteps, speed, self._mean_reward, self._training_metrics()
        )

    def _training_metrics(self) -> dict[str, float]:
        """The mean of each over the last episodes that had it."""
        episodes = self.model.ep_info_buffer
        # Off-policy, a rollout may end at every step.
        if episodes and episodes[-1] is not self._newest_episode:
            self._newest_episode, self._metrics = episodes[-1], {}
            for name in self.plan.config.metrics:
                values = (one.get("metrics", {}).get(name, math.nan) for one in episodes)
                if known := [value for value in values if not math.isnan(value)]:
                    self._metrics[name] = sum(known) / len(known)
        return self._metrics

    def count_restarts(self) -> None:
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

    def _checkpoint(self, rolling: bool) -> None:
        if self.writer is not None:
            with self.stop.breaking_in(False), self.timers.spent_on("saving"):
                self.writer.save_checkpoint(self.model, rolling)
        self._last_checkpoint = time.monotonic()

    def _judge(self, measures: Measures) -> None:
        score, self.has_evaluated = score_of(measures, self.plan.config.objective), True
        self.stop_reason = self._conditions.after_evaluation(score, float(np.mean(measures[REWARD])))

    def _evaluate(self) -> None:
        steps = self.model.num_timesteps
        self._next_evaluation = self._next_multiple(self.plan.config.eval_freq, steps)
        if steps > 0:  # A clone's is none of a trial's --n-evaluations.
            self.evaluations_left -= 1
        if self.evaluations_left < 0 or self.plan.lives_alone or (evaluator := self.evaluator) is None:
            return
        video = self.writer.folder.video(steps) if self.writer and self.plan.config.video else None
        with self.timers.spent_on("evaluation"):
            evaluation = evaluator.play_model(self.model, evaluator.instances, video)
        if video is not None:
            self.logger.record("eval/video", video, exclude="stdout")
        with self.stop.breaking_in(False):
            self.logger.record("eval/mean_reward", evaluation.mean_reward)
            self.logger.record("eval/mean_ep_length", float(evaluation.lengths.mean()))
            for name, values in evaluation.metrics.items():
                if not np.isnan(values).all():
                    self.logger.record(f"eval/mean_{name}", float(np.nanmean(values)))
            if evaluation.successes or (self.writer and "successes" in self.writer.history.evaluations):
                self.logger.record("eval/success_rate", sum(evaluation.successes) / len(evaluation.episodes))
            self.logger.record("time/total_timesteps", steps, exclude="tensorboard")
            is_best = self.writer is not None and self.writer.save_evaluation(self.model, evaluation)
            self.logger.dump(steps)
        self.listener.evaluated(steps, evaluation, is_best)
        self.listener.scored(evaluator.envs.scores_of(evaluation, evaluator.instances))
        self._judge(evaluation.measures)
        if self.diagnostics is not None and self.stop_reason is None:
            with self.timers.spent_on("evaluation"):
                self.diagnostics.evaluated()
