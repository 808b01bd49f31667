"""Recurrent PPO under action masks."""

from collections.abc import Iterator
from copy import copy
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from sb3_contrib import RecurrentPPO
from sb3_contrib.common.recurrent.policies import RecurrentActorCriticPolicy
from stable_baselines3.common.buffers import RolloutBuffer
from stable_baselines3.common.utils import explained_variance, obs_as_tensor

from vecmask.algos import cpu
from vecmask.algos.collectors import Collector, Forward
from vecmask.algos.recurrent.buffers import MaskedRecurrentBuffer, MaskedRecurrentDictBuffer, MaskedSequences
from vecmask.algos.rollouts import OnPolicyLearner
from vecmask.errors import ConfigError, Problem
from vecmask.masks.layout import MASKABLE_SPACES
from vecmask.nested import Obs
from vecmask.policies.extractors import kwargs_for_lstm, with_fast_lstm
from vecmask.policies.masking import masking


class _RecurrentCollector(Collector):
    model: "MaskableRecurrentPPO"
    buffer: MaskedSequences

    def act(self, obs: Obs, masks: np.ndarray | None) -> Forward:
        model = self.model
        with torch.no_grad(), masking(model.policy, lambda: masks):
            obs_tensor, states = obs_as_tensor(obs, model.device), model._last_lstm_states
            actions, values, log_probs, self._states = model.policy(obs_tensor, states, self._starts())
        return actions.cpu().numpy(), obs_tensor, values, log_probs

    def _starts(self) -> torch.Tensor:
        return torch.as_tensor(self.model._last_episode_starts, dtype=torch.float32, device=self.model.device)

    def values_of(self, obs: Obs, index: int | None = None, masks: np.ndarray | None = None) -> torch.Tensor:
        policy, states, starts = self.model.policy, self._states.vf, self._starts()
        if index is not None:
            states, starts = tuple(state[:, [index]] for state in states), torch.zeros_like(starts[:1])
        obs = policy.obs_to_tensor(obs)[0]
        with torch.no_grad():
            return policy.predict_values(obs, states, starts)

    def add(self, row: tuple, masks: np.ndarray | None) -> None:
        self.buffer.add(*row, lstm_states=self.model._last_lstm_states, action_masks=masks)
        self.model._last_lstm_states = self._states


class MaskableRecurrentPPO(OnPolicyLearner, RecurrentPPO):
    """`MaskablePPO` with an LSTM, for envs whose observations hide part of the state.

    The arguments are `RecurrentPPO`'s: https://sb3-contrib.readthedocs.io/en/master/modules/ppo_recurrent.html.
    `PPO` cites the paper and explains the common ones. Pass `predict` the state that it last returned.

    :param policy: "MlpLstmPolicy", "CnnLstmPolicy", "MultiInputLstmPolicy", or a class
    :param policy_kwargs: the net's settings, such as `lstm_hidden_size` and `n_lstm_layers`

    Example::

        env = gym.make("Taxi-v4")
        model = vecmask.MaskableRecurrentPPO("MlpLstmPolicy", env, n_epochs=1).learn(128)
        obs, info = env.reset()
        action, state = model.predict(obs, state=None, action_masks=info["action_mask"])
    """

    takes_masks = True
    policy: RecurrentActorCriticPolicy
    rollout_buffer: MaskedSequences

    def _unsupported_reasons(self) -> Iterator[str]:
        yield "an LSTM, run over whole sequences"

    def _setup_model(self) -> None:
        if not isinstance(self.action_space, MASKABLE_SPACES):
            what = f"{self.action_space} cannot be masked."
            raise ConfigError(Problem("MaskableRecurrentPPO", what, "Use RecurrentPPO."))
        self.policy_kwargs = kwargs_for_lstm(self.policy_class, self.observation_space, self.policy_kwargs)
        # The model file names the class that was given, so that it loads without vecmask.
        given, self.policy_class = self.policy_class, with_fast_lstm(self.policy_class)
        super()._setup_model()
        self.policy_class, state_shape = given, self.rollout_buffer.hidden_state_shape
        is_dict = isinstance(self.observation_space, spaces.Dict)
        buffer_class = MaskedRecurrentDictBuffer if is_dict else MaskedRecurrentBuffer
        sizes = self.n_steps, self.observation_space, self.action_space, state_shape, self.device
        self.rollout_buffer = buffer_class(*sizes, self.gae_lambda, self.gamma, self.n_envs)

    def _collector(self, buffer: RolloutBuffer, reads_locals: bool) -> Collector:
        return _RecurrentCollector(self, buffer)

    @np.errstate(all="ignore")
    def train(self) -> None:
        buffer, valid = self.rollout_buffer, self.rollout_buffer.valid
        if valid.sum() < min(2, valid.size):
            return
        with cpu.lean_torch(self.policy.optimizer), masking(self.policy, lambda: buffer.minibatch_masks):
            super().train()
        explained = explained_variance(buffer.values[valid], buffer.returns[valid])
        self.logger.record("train/explained_variance", explained)
        self._check_loss(self.logger.name_to_value["train/loss"])

    def predict(
        self,
        observation: Obs,
        state: Any = None,
        episode_start: Any = None,
        deterministic: bool = False,
        action_masks: np.ndarray | None = None,
    ) -> tuple[np.ndarray, Any]:
        masks = copy(self._masks_to_predict(action_masks))
        with cpu.lean_torch(), masking(self.policy, lambda: masks):
            actions, state = super().predict(
                self._for_the_policy(observation), state, episode_start, deterministic
            )
        return self._for_the_env(actions), state
