"""The two ways to act in a rollout and to fill its buffer: through torch, and through the kernels."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from sb3_contrib.common.maskable.buffers import MaskableRolloutBuffer
from stable_baselines3.common.buffers import RolloutBuffer
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm
from stable_baselines3.common.utils import obs_as_tensor
from torch import Tensor

from vecmask.algos.fused.nets import FusedPolicy
from vecmask.algos.torch_actor import TorchActor
from vecmask.backends.collecting import ActFn
from vecmask.kernels.arguments import Gae
from vecmask.kernels.library import kernel
from vecmask.nested import Obs
from vecmask.policies.autoregressive import AutoregressivePolicy

Forward = tuple[np.ndarray, Obs, Tensor | None, Tensor | None]
"""A step's actions, and as tensors its observations, values and log-probabilities."""


def draw_seed() -> int:
    """For an actor's samples. It comes from torch's generator, as stock's samples do."""
    return int(torch.randint(2**62, (), device="cpu"))


class Collector:
    """Acts and fills the buffer through the policy's and the buffer's own methods."""

    ahead: Iterator[np.ndarray] | None = None
    """The actions of workers that pick their own."""

    def __init__(self, model: OnPolicyAlgorithm, buffer: RolloutBuffer) -> None:
        self.model, self.buffer = model, buffer

    def act(self, obs: Obs, masks: np.ndarray | None) -> Forward:
        with torch.no_grad():
            obs_tensor = obs_as_tensor(obs, self.model.device)
            if self.ahead is None:
                actions, values, log_probs = self.model.policy(obs_tensor, **_keyword(masks))
            else:
                actions = torch.from_numpy(next(self.ahead))
                is_discrete = isinstance(self.model.action_space, spaces.Discrete)
                taken = actions if is_discrete else actions.reshape(len(actions), -1)
                values, log_probs, _ = self.model.policy.evaluate_actions(
                    obs_tensor, taken, **_keyword(masks)
                )
        return actions.cpu().numpy(), obs_tensor, values, log_probs

    def masks_to_keep(self, masks: np.ndarray | None) -> np.ndarray | None:
        """Right after `act`. Of dependent choices, the update needs only the flags along the path taken."""
        policy: Any = self.model.policy
        is_path = masks is not None and isinstance(policy, AutoregressivePolicy)
        return policy.action_dist.path.cpu().numpy() if is_path else masks

    def for_workers(self) -> tuple[ActFn, int]:
        """What they act with, and its seed."""
        return TorchActor(self.model.policy), draw_seed()

    def values_of(self, obs: Obs, index: int | None = None, masks: np.ndarray | None = None) -> Tensor:
        """The values of the newest observations, or of the final one of the env `index`."""
        with torch.no_grad():
            return self.model.policy.predict_values(
                self.model.policy.obs_to_tensor(obs)[0], **_keyword(masks)
            )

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
    """Unless a callback reads them, values and log-probabilities wait for one big batch."""

    buffer: MaskableRolloutBuffer  # Or, when there are no masks, any other stock buffer.

    def __init__(
        self, model: OnPolicyAlgorithm, buffer: RolloutBuffer, fused: FusedPolicy, reads_locals: bool
    ) -> None:
        super().__init__(model, buffer)
        self._fused, self._reads_locals = fused, reads_locals
        self._seed, self._has_masks = draw_seed(), False

    def _is_current(self) -> bool:
        """False once a callback has replaced part of the policy. Torch knows what that does."""
        return self._fused.fingerprint.matches(self.model.policy)

    def act(self, obs: Obs, masks: np.ndarray | None) -> Forward:
        if self._reads_locals and not self._is_current():
            return super().act(obs, masks)
        n_envs = self.buffer.n_envs
        if self.ahead is None:
            actions = self._fused.act(obs, masks, self._seed, self.buffer.pos * n_envs)
        else:
            actions = next(self.ahead)
        if not self._reads_locals:
            return actions, None, None, None
        values, log_probs = map(torch.from_numpy, self._fused.evaluate(n_envs, obs, masks, actions))
        return actions, obs_as_tensor(obs, self.model.device), values[:, None], log_probs

    def for_workers(self) -> tuple[ActFn, int]:
        return self._fused.act, self._seed

    def values_of(self, obs: Obs, index: int | None = None, masks: np.ndarray | None = None) -> Tensor:
        features = self._fused.features
        if (self._reads_locals and not self._is_current()) or (batch := features.as_batch(obs)) is None:
            return super().values_of(obs, index, masks)
        return torch.from_numpy(self._fused.evaluate(features.count(batch[0]), batch[0], masks)[0][:, None])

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
            buffer.action_masks[step], self._has_masks = masks.reshape(buffer.n_envs, -1), True
        if values is not None:
            buffer.values[step], buffer.log_probs[step] = values.numpy()[:, 0], log_probs.numpy()
        buffer.pos += 1
        buffer.full = buffer.pos == buffer.buffer_size

    def complete(self) -> None:
        buffer = self.buffer
        if not self._reads_locals:
            masks = buffer.action_masks if self._has_masks else None
            found = self._fused.evaluate(buffer.values.size, buffer.observations, masks, buffer.actions)
            buffer.values[:], buffer.log_probs[:] = (array.reshape(buffer.values.shape) for array in found)

    def estimate_advantages(self, last_values: Tensor, dones: np.ndarray) -> None:
        buffer = self.buffer
        gae = Gae(
            rewards=buffer.rewards,
            values=buffer.values,
            episode_starts=buffer.episode_starts,
            last_values=last_values.numpy().ravel(),
            last_starts=dones.astype(np.float32),
            advantages=buffer.advantages,
            gamma=buffer.gamma,
            gae_lambda=buffer.gae_lambda,
        )
        kernel("estimate_advantages", 1, self._fused.library)(gae.address)
        buffer.returns = buffer.advantages + buffer.values
