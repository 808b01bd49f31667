"""The one callback of every run: it evaluates, takes checkpoints, reports progress and stops when asked."""

import math
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.vec_env import VecEnv, sync_envs_normalization, unwrap_vec_wrapper

from vecmask.config.plan import Plan
from vecmask.errors import NonFiniteUpdateError
from vecmask.runs.evaluation import MAX_EPISODE_STEPS, Evaluation, evaluate
from vecmask.runs.signals import StopSignals
from vecmask.runs.timers import Timers
from vecmask.runs.video import filming
from vecmask.runs.writer import RunWriter
from vecmask.vec.successes import VecSuccesses

PROGRESS_SECONDS = 0.2
_MAX_VIDEO_FRAMES = 1000


@dataclass(frozen=True)
class Progress:
    steps: int
    total: int
    steps_per_second: float
    mean_reward: float | None
    """The mean over the last 100 training episodes."""


class ProgressListener:
    """Is told of a run's progress. The command line displays it, and a study prunes on it."""

    def note(self, text: str) -> None:
        pass

    def progressed(self, progress: Progress) -> None:
        pass

    def evaluated(self, steps: int, evaluation: Evaluation, is_best: bool) -> None:
        pass


class TrainingCallback(BaseCallback):
    reads_locals = False

    def __init__(
        self,
        plan: Plan,
        eval_env: VecEnv | None,
        writer: RunWriter | None,
        stop: StopSignals,
        listener: ProgressListener,
    ) -> None:
        super().__init__()
        self.plan, self.eval_env, self.writer = plan, eval_env, writer
        self.stop, self.listener = stop, listener
        self.has_begun = False
        self.evaluations_left = math.inf
        self.restarts: int = writer.record.get("restarts", 0) if writer else 0
        self._restarts_seen: dict[int, int] = {}
        self._mean_reward: float | None = None

    def _next_multiple(self, frequency: int, after: int) -> float:
        """The step of the next periodic event. As in the zoo, periods are whole steps of all the envs."""
        every = max(frequency // self.plan.config.n_slots, 1) * self.plan.config.n_slots
        return (after // every + 1) * every if frequency > 0 else math.inf

    def _on_training_start(self) -> None:
        config, steps = self.plan.config, self.model.num_timesteps
        evaluated = self.writer.history.evaluations.get("timesteps", []) if self.writer else []
        self._next_evaluation = self._next_multiple(config.eval_freq, max(evaluated, default=0))
        self._next_save = self._next_multiple(config.save_freq, steps)
        self._began = self._last_checkpoint = self._last_report = time.monotonic()
        self._first_step, self.has_begun = steps, True
        self._totals = self.writer.history.timers if self.writer else {}
        self._timers = Timers(self.training_env, self._totals)
        if isinstance(successes := unwrap_vec_wrapper(self.training_env, VecSuccesses), VecSuccesses):
            successes.window = self.model.ep_success_buffer
        if steps >= self._next_evaluation:
            self._evaluate()  # The run was stopped in the middle of this one.

    def _on_rollout_start(self) -> None:
        self._timers.switch_to("policy")
        self._check_losses()
        self.stop.check()
        if self.plan.config.max_restarts:
            self.count_restarts()
        # The best moment for a checkpoint: everything that was collected has been learnt from.
        if time.monotonic() - self._last_checkpoint > self.plan.config.checkpoint_seconds:
            self._checkpoint(rolling=True)

    def _on_step(self) -> bool:
        self._timers.stepped()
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
        return True

    def _on_rollout_end(self) -> None:
        self._timers.switch_to("update")
        if "flags" in self._totals:
            self.logger.record("rollout/legal_share", self._totals["legal"] / self._totals["flags"])
        if self.plan.env.shares_policy and (episodes := self.model.ep_info_buffer):
            for key in episodes[0].keys() - {"r", "l", "t"}:
                if returns := [episode[key] for episode in episodes if episode[key] is not None]:
                    self.logger.record(f"rollout/ep_rew_{key.removeprefix('r/')}", float(np.mean(returns)))

    def _on_training_end(self) -> None:
        self._timers.switch_to("policy")
        self._check_losses()

    def progress(self) -> Progress:
        steps = self.model.num_timesteps
        if self.model.ep_info_buffer:
            self._mean_reward = float(np.mean([episode["r"] for episode in self.model.ep_info_buffer]))
        speed = (steps - self._first_step) / max(time.monotonic() - self._began, 1e-9)
        return Progress(steps, self.plan.config.n_timesteps, speed, self._mean_reward)

    def count_restarts(self) -> None:
        for venv in filter(None, (self.training_env, self.eval_env)):
            failures = getattr(venv.unwrapped, "restarts", [])
            for failure in failures[self._restarts_seen.get(id(venv), 0) :]:
                self.restarts += 1
                self.listener.note(f"Worker restart {self.restarts}: {str(failure).splitlines()[0]}")
            self._restarts_seen[id(venv)] = len(failures)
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
            with self.stop.breaking_in(False), self._timers.spent_on("saving"):
                self.writer.save_checkpoint(self.model, rolling)
        self._last_checkpoint = time.monotonic()

    def play(self, video: Path | None = None) -> Evaluation:
        """Evaluate the model as it stands. `video` gets the first env's first episode."""
        assert self.eval_env is not None
        sync_envs_normalization(self.training_env, self.eval_env)
        episodes, deterministic = self.plan.config.eval_episodes, self.plan.env.plays_deterministically
        with self._timers.spent_on("evaluation"), filming(self.eval_env, video, 1, _MAX_VIDEO_FRAMES) as venv:
            return evaluate(self.model, venv, episodes, deterministic, on_step=lambda _: self.stop.check())

    def _evaluate(self) -> None:
        steps = self.model.num_timesteps
        self._next_evaluation = self._next_multiple(self.plan.config.eval_freq, steps)
        self.evaluations_left -= 1
        if self.evaluations_left < 0:
            return
        video = self.writer.folder.video(steps) if self.writer and self.plan.config.video else None
        evaluation = self.play(video)
        if video is not None:
            self.logger.record("eval/video", video, exclude="stdout")
        if any(episode.cut_off for episode in evaluation.episodes):
            limit = f"{MAX_EPISODE_STEPS:,} steps"
            self.listener.note(f"An evaluation episode was cut off at {limit}. Add a time limit.")
        with self.stop.breaking_in(False):
            self.logger.record("eval/mean_reward", evaluation.mean_reward)
            self.logger.record("eval/mean_ep_length", float(evaluation.lengths.mean()))
            if evaluation.successes or (self.writer and "successes" in self.writer.history.evaluations):
                self.logger.record("eval/success_rate", sum(evaluation.successes) / len(evaluation.episodes))
            self.logger.record("time/total_timesteps", steps, exclude="tensorboard")
            is_best = self.writer is not None and self.writer.save_evaluation(self.model, evaluation)
            self.logger.dump(steps)
        self.listener.evaluated(steps, evaluation, is_best)
