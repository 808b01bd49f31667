"""The two ways to run a PPO model's update: fused, or the stock one. Both leave out invalid rows."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from stable_baselines3.common.utils import explained_variance

from vecmask.algos import cpu
from vecmask.algos.fused.actor_critic import FusedActorCritic
from vecmask.algos.fused.ppo_update import Epoch, Rollout, Settings, train_epoch
from vecmask.errors import NonFiniteUpdateError


class Update:
    def __init__(self, model: Any) -> None:
        self.model = model
        buffer = self.buffer = model.rollout_buffer
        void = getattr(buffer, "void_rows", np.zeros((buffer.buffer_size, buffer.n_envs), dtype=bool))
        # In SB3's order, env by env, so that one seed gives stock's minibatches.
        self.rows = np.flatnonzero(~void.T)
        self.has_rows = len(self.rows) >= min(2, void.size)
        bounds = [*range(0, len(self.rows), model.batch_size or void.size), len(self.rows)]
        # The stock MaskablePPO makes NaN of a last minibatch of one. Here that row joins the one before.
        is_lone = (
            model.masked and model.normalize_advantage and len(bounds) > 2 and bounds[-1] == bounds[-2] + 1
        )
        self.bounds = np.delete(bounds, -2) if is_lone else np.array(bounds)
        self._is_as_stock = not (is_lone or void.any())

    def _shuffled(self) -> np.ndarray:
        return self.rows[np.random.permutation(len(self.rows))]

    def _flat(self, array: Any) -> Any:
        if isinstance(array, dict):
            return {key: self._flat(part) for key, part in array.items()}
        return array if self.buffer.generator_ready else self.buffer.swap_and_flatten(array)

    def _log_explained_variance(self) -> None:
        values, returns = (
            self._flat(array)[self.rows, 0] for array in (self.buffer.values, self.buffer.returns)
        )
        self.model.logger.record("train/explained_variance", explained_variance(values, returns))

    def run_torch(self, stock_train: Callable[[], None]) -> None:
        with cpu.lean_torch(self.model.policy.optimizer):
            if self._is_as_stock:
                stock_train()
            else:
                next(iter(self.buffer.get(1)))  # Has the buffer flatten its arrays.
                self.buffer.get = self._minibatches
                try:
                    stock_train()
                finally:
                    del self.buffer.get
                self._log_explained_variance()
        if not math.isfinite(self.model.logger.name_to_value.get("train/loss", 0)):
            raise NonFiniteUpdateError.at(self.model.num_timesteps, "the loss")

    def _minibatches(self, batch_size: int | None) -> Iterator[Any]:
        return map(self.buffer._get_samples, np.split(self._shuffled(), self.bounds[1:-1]))

    def run_fused(self, fused: FusedActorCritic) -> None:
        model, buffer, net = self.model, self.buffer, fused.trainable
        model.policy.set_training_mode(True)
        model._update_learning_rate(model.policy.optimizer)
        progress = model._current_progress_remaining
        settings = Settings(
            clip_range=model.clip_range(progress),
            clip_range_vf=None if model.clip_range_vf is None else model.clip_range_vf(progress),
            normalize_advantage=model.normalize_advantage,
            ent_coef=float(model.ent_coef),
            vf_coef=float(model.vf_coef),
            max_grad_norm=float(model.max_grad_norm),
            target_kl=model.target_kl,
        )
        scalars = (buffer.log_probs, buffer.values, buffer.advantages, buffer.returns)
        rollout = Rollout(
            self._flat(buffer.observations),
            self._flat(buffer.actions).astype(fused.action_dtype),
            self._flat(buffer.action_masks == 0) if model.masked else None,
            *(self._flat(array)[:, 0].astype(np.float32) for array in scalars),
        )
        epochs: list[Epoch] = []
        with cpu.numpy_arithmetic(cpu.threads_worth_using(net.parameters.size, int(self.bounds[1]))):
            net.parameters.load()
            while len(epochs) < model.n_epochs and not (epochs and epochs[-1].stopped_early):
                epochs.append(train_epoch(net, rollout, self._shuffled(), self.bounds, settings))
        last = epochs[-1]
        loss = (
            last.policy_gradient_loss
            + settings.ent_coef * last.entropy_loss
            + settings.vf_coef * last.value_loss
        )
        if not (math.isfinite(loss[-1]) and net.parameters.are_finite()):
            raise NonFiniteUpdateError.at(model.num_timesteps, "the loss")
        net.parameters.store()
        model._n_updates += len(epochs)
        if last.stopped_early and model.verbose >= 1:
            print(f"Early stopping in epoch {len(epochs) - 1}: approx_kl is {last.approx_kl[-1]:.2f}.")
        self._log(epochs, settings, float(loss[-1]))

    def _log(self, epochs: list[Epoch], settings: Settings, loss: float) -> None:
        record, policy = self.model.logger.record, self.model.policy
        for name in ("entropy_loss", "policy_gradient_loss", "value_loss", "clip_fraction"):
            record(f"train/{name}", float(np.concatenate([getattr(epoch, name) for epoch in epochs]).mean()))
        record("train/approx_kl", float(epochs[-1].approx_kl.mean()))
        record("train/loss", loss)
        record("train/n_updates", self.model._n_updates, exclude="tensorboard")
        record("train/clip_range", settings.clip_range)
        if settings.clip_range_vf is not None:
            record("train/clip_range_vf", settings.clip_range_vf)
        if hasattr(policy, "log_std"):
            record("train/std", torch.exp(policy.log_std).mean().item())
        self._log_explained_variance()
