"""Collect a rollout, with masks and invalid rows: the loop, and the two ways to act and fill the buffer."""

import numpy as np
import torch
from gymnasium import spaces
from sb3_contrib.common.maskable.buffers import MaskableRolloutBuffer
from stable_baselines3.common.buffers import RolloutBuffer
from stable_baselines3.common.callbacks import BaseCallback, CallbackList, ConvertCallback
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm
from stable_baselines3.common.utils import obs_as_tensor
from stable_baselines3.common.vec_env import VecEnv
from torch import Tensor

from vecmask.algos import cpu
from vecmask.algos.base import Learner
from vecmask.algos.fused.actor_critic import FusedActorCritic
from vecmask.envs.info_keys import NO_TRANSITION
from vecmask.nested import Obs, map_leaves
from vecmask.vec.masker import required_masks

_ROWS_AT_ONCE = 1024

Forward = tuple[np.ndarray, Obs, Tensor | None, Tensor | None]
"""A step's actions, and as tensors its observations, values and log-probabilities."""


class OnPolicyLearner(Learner, OnPolicyAlgorithm):
    """After a rollout, `rollout_buffer.valid[step, env]` says which rows are transitions."""

    def _collector(self, buffer: RolloutBuffer, reads_locals: bool) -> "Collector":
        """`reads_locals` says whether a callback may read each step's values."""
        raise NotImplementedError

    def collect_rollouts(
        self,
        env: VecEnv,
        callback: BaseCallback,
        rollout_buffer: RolloutBuffer,
        n_rollout_steps: int,
        use_masking: bool = True,
    ) -> bool:
        # Callbacks read this function's locals, so they keep the names that they have in SB3.
        get_masks = required_masks(env) if self.takes_masks and use_masking else None
        if self.takes_masks and self.num_timesteps == self._num_timesteps_at_start:
            self.trained_with_masks = use_masking
            if use_masking:
                self._refuse_unmasked_evaluation(callback)
        self.policy.set_training_mode(False)
        rollout_buffer.reset()
        valid = np.ones((rollout_buffer.buffer_size, env.num_envs), dtype=bool)
        if self.use_sde:
            self.policy.reset_noise(env.num_envs)
        callback.on_rollout_start()
        reads_locals = _reads_locals(callback)
        collector = self._collector(rollout_buffer, reads_locals)
        box = self.action_space if isinstance(self.action_space, spaces.Box) else None
        new_obs: Obs

        with cpu.lean_torch():
            for n_steps in range(n_rollout_steps):
                if self.use_sde and self.sde_sample_freq > 0 and n_steps % self.sde_sample_freq == 0:
                    self.policy.reset_noise(env.num_envs)
                action_masks = get_masks() if get_masks else None
                actions, obs_tensor, values, log_probs = collector.act(self._last_obs, action_masks)
                clipped_actions = actions if box is None else self._within_bounds(actions, box)
                new_obs, rewards, dones, infos = env.step(clipped_actions)
                self.num_timesteps += env.num_envs
                if reads_locals:
                    callback.update_locals(locals())
                if not callback.on_step():
                    return False
                self._update_info_buffer(infos, dones)

                starts = dones
                for index, info in enumerate(infos):
                    if info.get(NO_TRANSITION):
                        valid[n_steps, index] = False
                        starts = dones | ~valid[n_steps]
                    elif info.get("TimeLimit.truncated") and dones[index] and "terminal_observation" in info:
                        # A time limit is not the task's end: add the value of what would have followed.
                        final_value = collector.values_of(info["terminal_observation"], index).item()
                        rewards[index] += self.gamma * final_value
                row = self._last_obs, actions, rewards, self._last_episode_starts, values, log_probs
                collector.add(row, action_masks)
                self._last_obs, self._last_episode_starts = new_obs, starts

        n_steps, values = n_rollout_steps, collector.values_of(new_obs)
        collector.complete()
        # An invalid row ends an episode, and its reward is its value. So its advantage is 0, and the row
        # before it is bootstrapped from that value, as at a truncation.
        rollout_buffer.rewards[~valid] = rollout_buffer.values[~valid]
        collector.estimate_advantages(values, starts)
        rollout_buffer.valid = valid  # type: ignore[attr-defined]
        callback.update_locals(locals())
        callback.on_rollout_end()
        return True

    def _within_bounds(self, actions: np.ndarray, box: spaces.Box) -> np.ndarray:
        if self.policy.squash_output:
            return self.policy.unscale_action(actions)
        return np.minimum(np.maximum(actions, box.low), box.high)


def _reads_locals(callback: BaseCallback) -> bool:
    """Every callback does, but for the stand-in for none and one that says that it does not."""
    if type(callback) is ConvertCallback:
        return callback.callback is not None
    if type(callback) is CallbackList:
        return any(map(_reads_locals, callback.callbacks))
    return getattr(callback, "reads_locals", True)


class Collector:
    """Acts and fills the buffer through the policy's and the buffer's own methods."""

    def __init__(self, model: OnPolicyLearner, buffer: RolloutBuffer) -> None:
        self.model, self.buffer = model, buffer

    def act(self, obs: Obs, masks: np.ndarray | None) -> Forward:
        with torch.no_grad():
            obs_tensor = obs_as_tensor(obs, self.model.device)
            actions, values, log_probs = self.model.policy(obs_tensor, **_keyword(masks))
        return actions.cpu().numpy(), obs_tensor, values, log_probs

    def values_of(self, obs: Obs, index: int | None = None) -> Tensor:
        """The values of the newest observations, or of the final one of the env `index`."""
        with torch.no_grad():
            return self.model.policy.predict_values(self.model.policy.obs_to_tensor(obs)[0])

    def add(self, row: tuple, masks: np.ndarray | None) -> None:
        """Store a step. `row` is the arguments of `RolloutBuffer.add`."""
        self.buffer.add(*row, **_keyword(masks))

    def complete(self) -> None:
        """Fill in whatever `add` has put off."""

    def estimate_advantages(self, last_values: Tensor, dones: np.ndarray) -> None:
        self.buffer.compute_returns_and_advantage(last_values=last_values, dones=dones)


def _keyword(masks: np.ndarray | None) -> dict:
    return {} if masks is None else {"action_masks": masks}


class FusedCollector(Collector):
    """Acts in NumPy. Unless a callback reads them, values and log-probabilities wait for one big batch."""

    buffer: MaskableRolloutBuffer  # Or, when there are no masks, any other stock buffer.

    def __init__(
        self, model: OnPolicyLearner, buffer: RolloutBuffer, fused: FusedActorCritic, reads_locals: bool
    ) -> None:
        super().__init__(model, buffer)
        self._fused, self._reads_locals = fused, reads_locals
        self._noises = fused.noises(buffer.n_envs, buffer.buffer_size)
        self._has_masks = False

    def act(self, obs: Obs, masks: np.ndarray | None) -> Forward:
        fused = self._fused
        if self._reads_locals and not fused.fingerprint.matches(self.model.policy):
            # A callback has replaced part of the policy. Torch knows what that does.
            return super().act(obs, masks)
        output = fused.actor(obs)
        actions = fused.pick(output, masks, next(self._noises))
        if not self._reads_locals:
            return actions, None, None, None
        values = torch.from_numpy(fused.critic(obs))
        log_probs = torch.from_numpy(fused.log_probs(output, masks, actions))
        return actions, obs_as_tensor(obs, self.model.device), values, log_probs

    def values_of(self, obs: Obs, index: int | None = None) -> Tensor:
        is_current = not self._reads_locals or self._fused.fingerprint.matches(self.model.policy)
        batch = self._fused.features.as_batch(obs) if is_current else None
        return super().values_of(obs) if batch is None else torch.from_numpy(self._fused.critic(batch[0]))

    def add(self, row: tuple, masks: np.ndarray | None) -> None:
        buffer, step = self.buffer, self.buffer.pos
        obs, actions, buffer.rewards[step], buffer.episode_starts[step], values, log_probs = row
        if type(buffer.observations) is dict:
            for key, stored in buffer.observations.items():
                stored[step] = obs[key].reshape(stored.shape[1:])
        else:
            buffer.observations[step] = obs.reshape(buffer.observations.shape[1:])
        buffer.actions[step] = actions.reshape(buffer.n_envs, -1)
        if masks is not None:
            buffer.action_masks[step], self._has_masks = masks, True
        if values is not None:
            buffer.values[step], buffer.log_probs[step] = values.numpy()[:, 0], log_probs.numpy()
        buffer.pos += 1
        buffer.full = buffer.pos == buffer.buffer_size

    def complete(self) -> None:
        buffer, fused = self.buffer, self._fused
        fused.features.check(buffer.observations)
        stride = 1 + _ROWS_AT_ONCE // buffer.n_envs

        def rows(array: np.ndarray) -> np.ndarray:
            return array[steps].reshape(-1, *array.shape[2:])

        for start in () if self._reads_locals else range(0, buffer.buffer_size, stride):
            steps = slice(start, start + stride)
            obs = map_leaves(rows, buffer.observations)
            masks = rows(buffer.action_masks) if self._has_masks else None
            buffer.values[steps].flat[:] = fused.critic(obs)
            buffer.log_probs[steps].flat[:] = fused.log_probs(fused.actor(obs), masks, rows(buffer.actions))

    def estimate_advantages(self, last_values: Tensor, dones: np.ndarray) -> None:
        """GAE: A[t] = delta[t] + gamma lambda A[t + 1], with delta[t] = r[t] + gamma V[t + 1] - V[t]."""
        buffer = self.buffer
        next_non_terminal = 1 - np.vstack([buffer.episode_starts[1:], dones])
        next_values = np.vstack([buffer.values[1:], last_values.numpy().T])
        buffer.advantages[:] = buffer.rewards + buffer.gamma * next_values * next_non_terminal - buffer.values
        decays, later = buffer.gamma * buffer.gae_lambda * next_non_terminal, np.float32(0)
        for advantage, decay in zip(buffer.advantages[::-1], decays[::-1], strict=True):
            advantage += decay * later
            later = advantage
        buffer.returns = buffer.advantages + buffer.values
