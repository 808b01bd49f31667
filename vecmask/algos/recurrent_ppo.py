"""Recurrent PPO under action masks: sb3-contrib's policies and update, with our rollouts and buffers."""

from collections.abc import Iterator
from copy import copy
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from sb3_contrib import RecurrentPPO
from sb3_contrib.common.recurrent.buffers import RecurrentDictRolloutBuffer, RecurrentRolloutBuffer
from sb3_contrib.common.recurrent.policies import RecurrentActorCriticPolicy
from sb3_contrib.common.recurrent.type_aliases import RecurrentRolloutBufferSamples, RNNStates
from stable_baselines3.common.buffers import RolloutBuffer
from stable_baselines3.common.utils import explained_variance, obs_as_tensor

from vecmask.algos.collectors import Collector, Forward
from vecmask.algos.internals import lean_torch
from vecmask.algos.on_policy import OnPolicyLearner
from vecmask.errors import ConfigError, Problem
from vecmask.masks.layout import MASKABLE_SPACES, MaskLayout
from vecmask.nested import Obs, map_leaves
from vecmask.policies.extractors import kwargs_for_lstm, with_fast_lstm
from vecmask.policies.masking import masking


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
    rollout_buffer: "MaskedSequences"

    def _unsupported_reasons(self) -> Iterator[str]:
        yield "an LSTM, run over whole sequences"

    def _setup_model(self) -> None:
        if not isinstance(self.action_space, MASKABLE_SPACES):
            what = f"{self.action_space} cannot be masked."
            raise ConfigError(
                Problem("MaskableRecurrentPPO", what, "Use RecurrentPPO.", code="cannot-be-masked")
            )
        self.policy_kwargs = kwargs_for_lstm(self.policy_class, self.observation_space, self.policy_kwargs)
        # The model file names the class that was given, so that it loads without vecmask.
        given = self.policy_class
        self.policy_class = with_fast_lstm(given)
        super()._setup_model()
        self.policy_class = given
        is_dict = isinstance(self.observation_space, spaces.Dict)
        buffer_class = MaskedRecurrentDictBuffer if is_dict else MaskedRecurrentBuffer
        self.rollout_buffer = buffer_class(
            self.n_steps,
            self.observation_space,
            self.action_space,
            self.rollout_buffer.hidden_state_shape,
            self.device,
            self.gae_lambda,
            self.gamma,
            self.n_envs,
        )

    def _collector(self, buffer: RolloutBuffer, reads_locals: bool) -> Collector:
        return _RecurrentCollector(self, buffer)

    @np.errstate(all="ignore")
    def train(self) -> None:
        buffer = self.rollout_buffer
        valid = buffer.valid
        if valid.sum() < min(2, valid.size):
            return
        with lean_torch(self.policy.optimizer), masking(self.policy, lambda: buffer.minibatch_masks):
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
        with lean_torch(), masking(self.policy, lambda: masks):
            actions, state = super().predict(
                self._for_the_policy(observation), state, episode_start, deterministic
            )
        return self._for_the_env(actions), state


class _RecurrentCollector(Collector):
    """Carries the LSTM's states from step to step."""

    model: MaskableRecurrentPPO
    buffer: "MaskedSequences"

    def act(self, obs: Obs, masks: np.ndarray | None) -> Forward:
        model = self.model
        with torch.no_grad(), masking(model.policy, lambda: masks):
            obs_tensor = obs_as_tensor(obs, model.device)
            states = model._last_lstm_states
            actions, values, log_probs, self._states = model.policy(obs_tensor, states, self._starts())
        return actions.cpu().numpy(), obs_tensor, values, log_probs

    def _starts(self) -> torch.Tensor:
        return torch.as_tensor(self.model._last_episode_starts, dtype=torch.float32, device=self.model.device)

    def values_of(self, obs: Obs, masks: np.ndarray | None, index: int | None = None) -> torch.Tensor:
        policy = self.model.policy
        states, starts = self._states.vf, self._starts()
        if index is not None:
            states = tuple(state[:, [index]] for state in states)
            starts = torch.zeros_like(starts[:1])
        obs = policy.obs_to_tensor(obs)[0]
        with torch.no_grad():
            return policy.predict_values(obs, states, starts)

    def add(self, row: tuple, masks: np.ndarray | None) -> None:
        self.buffer.add(*row, lstm_states=self.model._last_lstm_states, action_masks=masks)
        self.model._last_lstm_states = self._states


class MaskedSequences(RolloutBuffer):
    """Adds masks to a stock recurrent buffer, and gathers each minibatch in one go.

    It goes before that buffer among the bases, and leaves its arrays as `(step, env, ...)`.
    """

    hidden_state_shape: tuple[int, int, int, int]
    minibatch_masks: torch.Tensor
    """The masks of the minibatch that `get` has last given."""

    def reset(self) -> None:
        super().reset()
        self.valid = np.ones((self.buffer_size, self.n_envs), dtype=bool)
        self.action_masks = np.ones((*self.valid.shape, MaskLayout(self.action_space).width), dtype=bool)

    def add(self, *args: Any, action_masks: np.ndarray | None = None, **kwargs: Any) -> None:
        if action_masks is not None:
            self.action_masks[self.pos] = action_masks
        super().add(*args, **kwargs)

    def get(self, batch_size: int | None = None) -> Iterator[RecurrentRolloutBufferSamples]:  # type: ignore[override]
        """Yield stock's minibatches, less invalid rows: the rows env by env, begun at a random one."""
        valid = self.valid.T.ravel()
        rows = np.roll(np.arange(valid.size), -np.random.randint(valid.size))
        rows = rows[valid[rows]]
        size = batch_size or valid.size
        # One advantage cannot be normalised, so a last row joins the minibatch before it.
        end = len(rows) - 1 if size > 1 else len(rows)
        for minibatch in np.split(rows, range(size, end, size)):
            yield self._gather(minibatch)

    def _gather(self, rows: np.ndarray) -> RecurrentRolloutBufferSamples:
        envs, steps = np.divmod(rows, self.buffer_size)
        begins = (self.episode_starts[steps, envs] != 0) | (steps == 0) | (np.diff(rows, prepend=-2) != 1)
        firsts = begins.nonzero()[0]
        lengths = np.diff(firsts, append=len(rows))
        is_row = np.arange(lengths.max()) < lengths[:, None]
        # A sequence is padded with its own last row, whose action is legal under its mask.
        lasts = firsts + lengths - 1
        padded = np.minimum(firsts[:, None] + np.arange(lengths.max()), lasts[:, None]).ravel()
        place = steps[padded], envs[padded]

        def tensor(array: np.ndarray) -> torch.Tensor:
            return torch.as_tensor(array[place], device=self.device)

        def states(net: str) -> tuple[torch.Tensor, ...]:
            arrays = (getattr(self, f"{kind}_states_{net}") for kind in ("hidden", "cell"))
            first = (array[steps[firsts], :, envs[firsts]].swapaxes(0, 1).copy() for array in arrays)
            return tuple(torch.as_tensor(array, device=self.device) for array in first)

        self.minibatch_masks = tensor(self.action_masks)
        mask = torch.as_tensor(is_row.ravel(), device=self.device)
        return RecurrentRolloutBufferSamples(
            observations=map_leaves(tensor, self.observations),
            actions=tensor(self.actions).float(),
            old_values=tensor(self.values),
            old_log_prob=tensor(self.log_probs),
            advantages=tensor(self.advantages) * mask,
            returns=tensor(self.returns),
            lstm_states=RNNStates(states("pi"), states("vf")),
            episode_starts=tensor(self.episode_starts) * mask,
            mask=mask.float(),
        )


class MaskedRecurrentBuffer(MaskedSequences, RecurrentRolloutBuffer):  # type: ignore[misc]
    pass


class MaskedRecurrentDictBuffer(MaskedSequences, RecurrentDictRolloutBuffer):  # type: ignore[misc]
    pass
