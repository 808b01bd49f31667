"""The two ways to fill a rollout buffer, step by step: through torch, or through the fused policy."""

from typing import Any

import numpy as np
import torch
from stable_baselines3.common.utils import obs_as_tensor

from vecmask.algos.fused.actor_critic import FusedActorCritic

_ROWS_AT_ONCE = 1024


class TorchRollout:
    """Goes through the policy's and the buffer's own methods, whatever classes they are."""

    def __init__(self, model: Any, buffer: Any) -> None:
        self.model, self.buffer = model, buffer

    def act(self, obs: Any, masks: np.ndarray | None) -> tuple[np.ndarray, Any, Any, Any]:
        """The actions, and as tensors the observations, the values and the log-probabilities."""
        with torch.no_grad():
            obs_tensor = obs_as_tensor(obs, self.model.device)
            actions, values, log_probs = self.model.policy(obs_tensor, **_named(masks))
        return actions.cpu().numpy(), obs_tensor, values, log_probs

    def values_of(self, obs: Any, index: int | None = None) -> torch.Tensor:
        """Of the newest observations, or of the final one of the env `index`."""
        with torch.no_grad():
            return self.model.policy.predict_values(self.model.policy.obs_to_tensor(obs)[0])

    def add(
        self, obs: Any, masks: Any, actions: Any, rewards: Any, starts: Any, values: Any, log_probs: Any
    ) -> None:
        self.buffer.add(obs, actions, rewards, starts, values, log_probs, **_named(masks))

    def finish(self, last_values: torch.Tensor, dones: np.ndarray, void: np.ndarray) -> None:
        """An invalid row ends an episode, and is paid exactly its value. So its advantage is 0, and the row
        before it is bootstrapped from that value, as at a truncation."""
        self.buffer.rewards[void] = self.buffer.values[void]
        self._estimate_advantages(last_values, dones)

    def _estimate_advantages(self, last_values: torch.Tensor, dones: np.ndarray) -> None:
        self.buffer.compute_returns_and_advantage(last_values=last_values, dones=dones)


def _named(masks: np.ndarray | None) -> dict[str, np.ndarray]:
    return {} if masks is None else {"action_masks": masks}


class FusedRollout(TorchRollout):
    """When no callback is `watching`, a step runs only the actor. The rest waits for one big batch."""

    def __init__(self, model: Any, buffer: Any, fused: FusedActorCritic, watching: bool) -> None:
        super().__init__(model, buffer)
        self._fused, self._watching = fused, watching
        self._noises = fused.noises(buffer.n_envs, buffer.buffer_size)
        self._has_masks = False

    def act(self, obs: Any, masks: np.ndarray | None) -> tuple[np.ndarray, Any, Any, Any]:
        if self._watching and not self._fused.fingerprint.matches(self.model.policy):
            # A callback has replaced part of the policy. Torch knows what that does.
            return super().act(obs, masks)
        fused = self._fused
        output = fused.actor(obs)
        actions = fused.pick(output, masks, next(self._noises))
        if not self._watching:
            return actions, None, None, None
        values, log_probs = fused.critic(obs), fused.log_probs(output, masks, actions)
        return (
            actions,
            obs_as_tensor(obs, self.model.device),
            torch.from_numpy(values),
            torch.from_numpy(log_probs),
        )

    def values_of(self, obs: Any, index: int | None = None) -> torch.Tensor:
        is_current = not self._watching or self._fused.fingerprint.matches(self.model.policy)
        batch = self._fused.features.as_batch(obs) if is_current else None
        return super().values_of(obs) if batch is None else torch.from_numpy(self._fused.critic(batch[0]))

    def add(
        self, obs: Any, masks: Any, actions: Any, rewards: Any, starts: Any, values: Any, log_probs: Any
    ) -> None:
        buffer, step = self.buffer, self.buffer.pos
        if type(buffer.observations) is dict:
            for key, stored in buffer.observations.items():
                stored[step] = obs[key].reshape(stored.shape[1:])
        else:
            buffer.observations[step] = obs.reshape(buffer.observations.shape[1:])
        buffer.actions[step] = actions.reshape(buffer.n_envs, -1)
        buffer.rewards[step], buffer.episode_starts[step] = rewards, starts
        if masks is not None:
            buffer.action_masks[step], self._has_masks = masks, True
        if values is not None:
            buffer.values[step], buffer.log_probs[step] = values.numpy()[:, 0], log_probs.numpy()
        buffer.pos += 1
        buffer.full = buffer.pos == buffer.buffer_size

    def finish(self, last_values: torch.Tensor, dones: np.ndarray, void: np.ndarray) -> None:
        buffer, fused = self.buffer, self._fused
        fused.features.check(buffer.observations)
        stride = 1 + _ROWS_AT_ONCE // buffer.n_envs
        for start in () if self._watching else range(0, buffer.buffer_size, stride):
            steps = slice(start, start + stride)
            obs, actions = _rows(buffer.observations, steps), _rows(buffer.actions, steps)
            masks = _rows(buffer.action_masks, steps) if self._has_masks else None
            buffer.values[steps].flat = fused.critic(obs)
            buffer.log_probs[steps].flat = fused.log_probs(fused.actor(obs), masks, actions)
        super().finish(last_values, dones, void)

    def _estimate_advantages(self, last_values: torch.Tensor, dones: np.ndarray) -> None:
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


def _rows(array: Any, steps: slice) -> Any:
    """Some steps of a buffer's array, with a row for each step of each env."""
    if isinstance(array, dict):
        return {key: _rows(part, steps) for key, part in array.items()}
    return array[steps].reshape(-1, *array.shape[2:])
