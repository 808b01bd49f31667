"""`PPO` and `MaskablePPO`: the stock classes, with the same maths and model file, and less overhead."""

import math
from collections.abc import Iterator
from typing import Any

import gymnasium as gym
import numpy as np
import sb3_contrib
import stable_baselines3
import torch
from gymnasium import spaces
from stable_baselines3.common.buffers import RolloutBuffer
from stable_baselines3.common.callbacks import BaseCallback, ConvertCallback
from stable_baselines3.common.env_util import is_wrapped
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.utils import explained_variance
from stable_baselines3.common.vec_env import VecEnv

from vecmask.algos import cpu
from vecmask.algos.fused import actor_critic, ppo_update
from vecmask.algos.fused.actor_critic import FusedActorCritic
from vecmask.algos.fused.eligibility import is_patched
from vecmask.algos.rollouts import FusedRollout, TorchRollout
from vecmask.envs.rows import NO_TRANSITION
from vecmask.errors import MaskError, SpoiltModelError
from vecmask.vec.backends import MaskedDummyVecEnv
from vecmask.vec.masker import checked_masks, mask_getter

_STOCK_PACKAGES = ("stable_baselines3.", "sb3_contrib.")


class _FastLearner:
    """What the two classes share. Its `self` is a stock PPO."""

    masked = False
    _fused: FusedActorCritic | None = None

    def _obstacles(self: Any) -> Iterator[str]:
        stock = [cls for cls in self.policy_aliases.values() if cls.__module__.startswith(_STOCK_PACKAGES)]
        yield from actor_critic.obstacles(self.policy, stock)
        buffer = self.rollout_buffer
        if not type(buffer).__module__.startswith(_STOCK_PACKAGES) or is_patched(buffer):
            yield f"the rollout buffer is a {type(buffer).__name__} of the user's own"

    @property
    def learner(self) -> tuple[str, str]:
        """The path that the model takes as it stands, "fused" or "torch", and why."""
        obstacle = next(self._obstacles(), None)
        return ("torch", obstacle) if obstacle else ("fused", "a plain MLP on the CPU")

    def _fused_policy(self: Any, trust_fingerprint: bool = False) -> FusedActorCritic | None:
        is_current = self._fused is not None and self._fused.fingerprint.matches(self.policy)
        if is_current and trust_fingerprint:
            return self._fused
        if any(self._obstacles()):
            self._fused = None
        elif not is_current:
            self._fused = FusedActorCritic(self.policy, self.masked)
        return self._fused

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), "_fused"]  # type: ignore[misc]

    def collect_rollouts(
        self: Any,
        env: VecEnv,
        callback: BaseCallback,
        rollout_buffer: RolloutBuffer,
        n_rollout_steps: int,
        use_masking: bool = True,
    ) -> bool:
        # Callbacks read this function's locals, so they keep the names that they have in SB3.
        get_masks = mask_getter(env) if self.masked and use_masking else None
        if self.masked and use_masking and get_masks is None:
            raise MaskError(
                "the env has no action masks. A MaskedSubprocVecEnv or MaskedDummyVecEnv finds them."
            )
        self.policy.set_training_mode(False)
        rollout_buffer.reset()
        void = np.zeros((rollout_buffer.buffer_size, env.num_envs), dtype=bool)
        if self.use_sde:
            self.policy.reset_noise(env.num_envs)
        callback.on_rollout_start()
        watching, fused = _reads_locals(callback), self._fused_policy()
        rollout = (
            FusedRollout(self, rollout_buffer, fused, watching)
            if fused
            else TorchRollout(self, rollout_buffer)
        )
        is_box = isinstance(self.action_space, spaces.Box)

        with cpu.lean_torch():
            for n_steps in range(n_rollout_steps):
                if self.use_sde and self.sde_sample_freq > 0 and n_steps % self.sde_sample_freq == 0:
                    self.policy.reset_noise(env.num_envs)
                action_masks = get_masks() if get_masks else None
                actions, obs_tensor, values, log_probs = rollout.act(self._last_obs, action_masks)
                clipped_actions = self._within_bounds(actions) if is_box else actions
                new_obs, rewards, dones, infos = env.step(clipped_actions)
                self.num_timesteps += env.num_envs
                if watching:
                    callback.update_locals(locals())
                if not callback.on_step():
                    return False
                self._update_info_buffer(infos, dones)

                starts = dones
                for index, info in enumerate(infos):
                    if info.get(NO_TRANSITION):
                        void[n_steps, index] = True
                        starts = dones | void[n_steps]
                    elif info.get("TimeLimit.truncated") and dones[index]:
                        # A time limit is not the task's end: add the value of what would have followed.
                        if (terminal_obs := info.get("terminal_observation")) is not None:
                            rewards[index] += self.gamma * rollout.values_of(terminal_obs).item()
                rollout.add(
                    self._last_obs,
                    action_masks,
                    actions,
                    rewards,
                    self._last_episode_starts,
                    values,
                    log_probs,
                )
                self._last_obs, self._last_episode_starts = new_obs, starts

        n_steps, values = n_rollout_steps, rollout.values_of(new_obs)
        rollout.finish(values, starts, void)
        rollout_buffer.void_rows = void  # type: ignore[attr-defined]
        callback.update_locals(locals())
        callback.on_rollout_end()
        return True

    def _within_bounds(self: Any, actions: np.ndarray) -> np.ndarray:
        if self.policy.squash_output:
            return self.policy.unscale_action(actions)
        return np.minimum(np.maximum(actions, self.action_space.low), self.action_space.high)

    def train(self: Any) -> None:
        buffer = self.rollout_buffer
        void = getattr(buffer, "void_rows", np.zeros((buffer.buffer_size, buffer.n_envs), dtype=bool))
        # In SB3's order, env by env, so that one seed gives stock's minibatches.
        rows = np.flatnonzero(~void.T)
        if len(rows) < min(2, void.size):
            return
        bounds = np.append(np.arange(0, len(rows), self.batch_size or len(rows)), len(rows))
        # The stock MaskablePPO makes NaN of a last minibatch of one. Here that row joins the one before.
        is_lone = (
            self.masked and self.normalize_advantage and len(bounds) > 2 and bounds[-1] - bounds[-2] == 1
        )
        if is_lone:
            bounds = np.delete(bounds, -2)
        if (fused := self._fused_policy()) is not None:
            self._train_fused(fused, rows, bounds)
        else:
            self._train_torch(rows, bounds, as_stock=not (is_lone or void.any()))
        values, returns = (_flat(buffer, array)[rows, 0] for array in (buffer.values, buffer.returns))
        self.logger.record("train/explained_variance", explained_variance(values, returns))

    def _train_torch(self: Any, rows: np.ndarray, bounds: np.ndarray, as_stock: bool) -> None:
        """The stock update, on the rows that are transitions."""
        buffer = self.rollout_buffer

        def minibatches(batch_size: int | None) -> Iterator[Any]:
            for part in np.split(rows[np.random.permutation(len(rows))], bounds[1:-1]):
                yield buffer._get_samples(part)

        if not as_stock:
            next(iter(buffer.get(1)))  # Has the buffer flatten its arrays.
            buffer.get = minibatches
        try:
            with cpu.lean_torch(self.policy.optimizer):
                super().train()  # type: ignore[misc]
        finally:
            if not as_stock:
                del buffer.get
        if not math.isfinite(self.logger.name_to_value.get("train/loss", 0)):
            raise SpoiltModelError.at(self.num_timesteps, "the loss")

    def _train_fused(self: Any, fused: FusedActorCritic, rows: np.ndarray, bounds: np.ndarray) -> None:
        buffer, progress, net = self.rollout_buffer, self._current_progress_remaining, fused.trainable
        self.policy.set_training_mode(True)
        self._update_learning_rate(self.policy.optimizer)
        settings = ppo_update.Settings(
            self.clip_range(progress),
            None if self.clip_range_vf is None else self.clip_range_vf(progress),
            self.normalize_advantage,
            *map(float, (self.ent_coef, self.vf_coef, self.max_grad_norm)),
            self.target_kl,
        )
        scalars = (buffer.log_probs, buffer.values, buffer.advantages, buffer.returns)
        rollout = ppo_update.Rollout(
            _flat(buffer, buffer.observations),
            _flat(buffer, buffer.actions).astype(fused.action_dtype),
            _flat(buffer, buffer.action_masks == 0) if self.masked else None,
            *(_flat(buffer, array)[:, 0].astype(np.float32) for array in scalars),
        )
        epochs = []
        with cpu.numpy_arithmetic(cpu.threads_worth_using(net.parameters.size, int(bounds[1]))):
            net.parameters.load()
            for epoch in range(self.n_epochs):
                order = rows[np.random.permutation(len(rows))]
                epochs.append(ppo_update.train_epoch(net, rollout, order, bounds, settings))
                self._n_updates += 1
                if epochs[-1].stopped_early:
                    if self.verbose >= 1:
                        print(
                            f"Epoch {epoch} passed target_kl, at {epochs[-1].approx_kl[-1]:.2f}: stopping early."
                        )
                    break
        if epochs:
            self._keep_update(net, epochs, settings)

    def _keep_update(
        self: Any, net: Any, epochs: list[ppo_update.Epoch], settings: ppo_update.Settings
    ) -> None:
        last = epochs[-1]
        loss = last.policy_gradient_loss + self.ent_coef * last.entropy_loss + self.vf_coef * last.value_loss
        if not (math.isfinite(loss[-1]) and net.parameters.are_finite()):
            raise SpoiltModelError.at(self.num_timesteps, "the loss")
        net.parameters.store()
        for name in ("entropy_loss", "policy_gradient_loss", "value_loss", "clip_fraction"):
            self.logger.record(
                f"train/{name}", float(np.concatenate([getattr(e, name) for e in epochs]).mean())
            )
        self.logger.record("train/approx_kl", float(last.approx_kl.mean()))
        self.logger.record("train/loss", float(loss[-1]))
        self.logger.record("train/n_updates", self._n_updates, exclude="tensorboard")
        self.logger.record("train/clip_range", settings.clip_range)
        if settings.clip_range_vf is not None:
            self.logger.record("train/clip_range_vf", settings.clip_range_vf)
        if hasattr(self.policy, "log_std"):
            self.logger.record("train/std", torch.exp(self.policy.log_std).mean().item())

    def _predict_fused(self: Any, observation: Any, deterministic: bool, masks: Any) -> np.ndarray | None:
        fused = self._fused_policy(trust_fingerprint=True)
        if fused is None or (batch := fused.features.as_batch(observation)) is None:
            return None
        obs, is_batch = batch
        fused.features.check(obs)
        output = fused.actor(obs)
        noise = None if deterministic else fused.distribution.noise(*output.shape)
        actions = fused.pick(output, None if masks is None else np.broadcast_to(masks, output.shape), noise)
        if isinstance(self.action_space, spaces.Box):
            actions = self._within_bounds(actions)
        return actions if is_batch else actions.squeeze(axis=0)


class PPO(_FastLearner, stable_baselines3.PPO):
    """SB3's `PPO`, with the same arguments. `.learner` says whether it runs fused or through torch."""

    def predict(
        self, observation: Any, state: Any = None, episode_start: Any = None, deterministic: bool = False
    ) -> tuple[np.ndarray, Any]:
        actions = self._predict_fused(observation, deterministic, None)
        return (
            super().predict(observation, state, episode_start, deterministic)
            if actions is None
            else (actions, state)
        )


class MaskablePPO(_FastLearner, sb3_contrib.MaskablePPO):
    """sb3-contrib's `MaskablePPO`, with the same arguments. A mask that allows nothing is a `MaskError`."""

    masked = True

    @staticmethod
    def _wrap_env(env: Any, verbose: int = 0, monitor_wrapper: bool = True) -> VecEnv:
        """A single env goes on our backend, which finds its masks wherever it has them."""
        if isinstance(env, gym.Env):
            single = Monitor(env) if monitor_wrapper and not is_wrapped(env, Monitor) else env
            env = MaskedDummyVecEnv([lambda: single])
        return sb3_contrib.MaskablePPO._wrap_env(env, verbose, monitor_wrapper)

    def predict(
        self,
        observation: Any,
        state: Any = None,
        episode_start: Any = None,
        deterministic: bool = False,
        action_masks: Any = None,
    ) -> tuple[np.ndarray, Any]:
        if action_masks is not None:
            action_masks = checked_masks(action_masks, self.action_space)
        actions = self._predict_fused(observation, deterministic, action_masks)
        if actions is None:
            return super().predict(observation, state, episode_start, deterministic, action_masks)
        return actions, state


def _reads_locals(callback: BaseCallback) -> bool:
    """Every callback does, but for the stand-in for none and one that says that it does not."""
    if type(callback) is ConvertCallback:
        return callback.callback is not None
    return getattr(callback, "reads_locals", True)


def _flat(buffer: RolloutBuffer, array: Any) -> Any:
    if isinstance(array, dict):
        return {key: _flat(buffer, part) for key, part in array.items()}
    return array if buffer.generator_ready else buffer.swap_and_flatten(array)
