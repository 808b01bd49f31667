"""The callback that takes a model from the start of `learn` to where its checkpoint was."""

from typing import Any

from stable_baselines3.common.callbacks import BaseCallback

from vecmask.runs.checkpoints import Checkpoint

_COUNTERS = ("num_timesteps", "_episode_num", "ep_info_buffer", "ep_success_buffer")


class Resuming(BaseCallback):
    """`learn` is given the run's whole length and starts from zero. This puts the counters back.

    `reset_num_timesteps=False` would not do: ARS then works out its schedules from the steps that are left.
    It must come before the other callbacks, which read the counters when training starts.
    """

    model: Any
    reads_locals = False

    def __init__(self, model: Any, checkpoint: Checkpoint, off_policy: bool) -> None:
        super().__init__()
        self.checkpoint = checkpoint
        self._counters = {name: getattr(model, name) for name in _COUNTERS}
        self._hold_updates = off_policy and not checkpoint.restore_replay_buffer(model)
        self._gradient_steps = 0

    def _on_training_start(self) -> None:
        model = self.model
        vars(model).update(self._counters)
        model._num_timesteps_at_start = model.num_timesteps
        model._update_current_progress_remaining(model.num_timesteps, model._total_timesteps)
        self.checkpoint.restore(model)

    def _on_rollout_start(self) -> None:
        self._release()

    def _on_rollout_end(self) -> None:
        """An empty replay buffer is filled to `learning_starts`, by the trained policy, before any update."""
        if (
            self._hold_updates
            and self.model.num_timesteps - self.checkpoint.steps <= self.model.learning_starts
        ):
            self._gradient_steps, self.model.gradient_steps = self.model.gradient_steps, 0

    def _on_step(self) -> bool:
        return True

    def _on_training_end(self) -> None:
        self._release()

    def _release(self) -> None:
        if self._gradient_steps:
            self.model.gradient_steps, self._gradient_steps = self._gradient_steps, 0
