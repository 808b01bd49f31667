"""The callback that takes a model from the start of `learn` to where its checkpoint was."""

from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm

from vecmask.algos.internals import keep_counters
from vecmask.runs.checkpoints import Checkpoint


class Resuming(BaseCallback):
    """`learn` is given the run's whole length and starts from zero. This puts the counters back.

    `reset_num_timesteps=False` would not do: ARS then works out its schedules from the steps that are left.
    It must come before the other callbacks, which read the counters when training starts.
    """

    model: OffPolicyAlgorithm  # Wherever more is used of it than any algorithm has.
    reads_locals = False

    def __init__(self, model: BaseAlgorithm, checkpoint: Checkpoint, off_policy: bool) -> None:
        super().__init__()
        self.checkpoint = checkpoint
        model.num_timesteps = checkpoint.steps  # Under ParallelTrainCallback, 0.1.0 saved a count of 0.
        self._restore_counters = keep_counters(model)
        self._hold_updates = off_policy and not checkpoint.restore_replay_buffer(model)
        self._gradient_steps = 0

    def _on_training_start(self) -> None:
        self._restore_counters()
        self.checkpoint.restore(self.model)

    def _on_rollout_end(self) -> None:
        """An empty replay buffer is filled to `learning_starts`, by the trained policy, before any update."""
        collected = self.model.num_timesteps - self.checkpoint.steps
        if self._hold_updates and collected <= self.model.learning_starts:
            self._gradient_steps, self.model.gradient_steps = self.model.gradient_steps, 0

    def _on_step(self) -> bool:
        return True

    def _on_training_end(self) -> None:
        self._on_rollout_start()

    def _on_rollout_start(self) -> None:
        """Let updates run again."""
        if self._gradient_steps:
            self.model.gradient_steps, self._gradient_steps = self._gradient_steps, 0
