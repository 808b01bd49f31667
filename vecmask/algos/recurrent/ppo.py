"""Recurrent PPO under action masks."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from sb3_contrib import RecurrentPPO
from sb3_contrib.common.recurrent.policies import RecurrentActorCriticPolicy
from stable_baselines3.common.utils import explained_variance, obs_as_tensor

from vecmask.algos import cpu
from vecmask.algos.collecting import CollectsRollouts
from vecmask.algos.recurrent.buffers import MaskedRecurrentBuffer, MaskedRecurrentDictBuffer
from vecmask.algos.recurrent.sequences import process_sequence
from vecmask.algos.rollouts import TorchRollout
from vecmask.errors import ConfigError, NonFiniteUpdateError, Problem
from vecmask.masks.layout import MASKABLE_SPACES
from vecmask.vec.keys import with_safe_keys
from vecmask.vec.masker import checked_masks

_ILLEGAL_LOGIT = -1e8


@contextmanager
def masking(policy: Any, masks: Callable[[], Any]) -> Iterator[None]:
    """Mask the logits as they leave the policy's last layer.

    That reaches sampling, log-probabilities and entropy alike, in any recurrent policy of sb3-contrib's or
    the user's, and leaves its class and its weights as `RecurrentPPO` has them.
    """

    def mask(layer: Any, latent: Any, logits: torch.Tensor) -> torch.Tensor:
        if (flags := masks()) is None:
            return logits
        legal = torch.as_tensor(flags, device=logits.device)
        if not isinstance(policy.action_space, spaces.MultiBinary):
            return logits.where(legal, _ILLEGAL_LOGIT)
        may_be_0, may_be_1 = legal[:, 0::2], legal[:, 1::2]  # One logit for each bit.
        return logits.where(may_be_1, _ILLEGAL_LOGIT).where(may_be_0, -_ILLEGAL_LOGIT)

    with policy.action_net.register_forward_hook(mask):
        yield


class _RecurrentRollout(TorchRollout):
    def act(self, obs: Any, masks: np.ndarray | None) -> tuple[np.ndarray, Any, Any, Any]:
        model = self.model
        with torch.no_grad(), masking(model.policy, lambda: masks):
            obs_tensor = obs_as_tensor(obs, model.device)
            actions, values, log_probs, self._states = model.policy(
                obs_tensor, model._last_lstm_states, self._starts()
            )
        return actions.cpu().numpy(), obs_tensor, values, log_probs

    def _starts(self) -> torch.Tensor:
        return torch.as_tensor(self.model._last_episode_starts, dtype=torch.float32, device=self.model.device)

    def values_of(self, obs: Any, index: int | None = None) -> torch.Tensor:
        states, starts = self._states.vf, self._starts()
        if index is not None:
            states, starts = tuple(state[:, [index]] for state in states), torch.zeros_like(starts[:1])
        with torch.no_grad():
            return self.model.policy.predict_values(self.model.policy.obs_to_tensor(obs)[0], states, starts)

    def add(self, obs: Any, masks: Any, *step: Any) -> None:
        self.buffer.add(obs, *step, lstm_states=self.model._last_lstm_states, action_masks=masks)
        self.model._last_lstm_states = self._states


class MaskableRecurrentPPO(CollectsRollouts, RecurrentPPO):
    """`RecurrentPPO`, with its arguments and policies, for discrete actions under masks."""

    masked = True
    learner = "torch", "an LSTM, run over whole sequences"
    rollout_buffer: Any

    def _setup_model(self) -> None:
        if not isinstance(self.action_space, MASKABLE_SPACES):
            what = f"{self.action_space} cannot be masked."
            raise ConfigError(Problem("MaskableRecurrentPPO", what, "Use RecurrentPPO."))
        super()._setup_model()
        stock, policy = self.rollout_buffer, self.policy
        buffer_class = (
            MaskedRecurrentDictBuffer
            if isinstance(self.observation_space, spaces.Dict)
            else MaskedRecurrentBuffer
        )
        sizes = self.n_steps, self.observation_space, self.action_space, stock.hidden_state_shape, self.device
        self.rollout_buffer = buffer_class(*sizes, self.gae_lambda, self.gamma, self.n_envs)
        if policy._process_sequence is RecurrentActorCriticPolicy._process_sequence:
            policy._process_sequence = process_sequence  # type: ignore[assignment]

    def _rollout(self, buffer: Any, watching: bool) -> TorchRollout:
        return _RecurrentRollout(self, buffer)

    def train(self) -> None:
        buffer = self.rollout_buffer
        is_real = ~buffer.void_rows
        if is_real.sum() < min(2, is_real.size):
            return
        with cpu.lean_torch(self.policy.optimizer), masking(self.policy, lambda: buffer.minibatch_masks):
            super().train()
        self.logger.record(
            "train/explained_variance", explained_variance(buffer.values[is_real], buffer.returns[is_real])
        )
        if not math.isfinite(self.logger.name_to_value["train/loss"]):
            raise NonFiniteUpdateError.at(self.num_timesteps, "the loss")

    def predict(
        self,
        observation: Any,
        state: Any = None,
        episode_start: Any = None,
        deterministic: bool = False,
        action_masks: Any = None,
    ) -> tuple[np.ndarray, Any]:
        masks = None if action_masks is None else checked_masks(action_masks, self.action_space).copy()
        with cpu.lean_torch(), masking(self.policy, lambda: masks):
            return super().predict(with_safe_keys(observation), state, episode_start, deterministic)
