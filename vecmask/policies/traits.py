"""What can be asked of a built policy. `traits_of` answers for any of SB3's, sb3-contrib's and ours.

The answers are not methods of the policies, since the stock ones must stay stock for their files to load
without vecmask. A policy of ours gives a subclass of `Traits` as its property `traits`.
Observations are tensors in the policy's own spaces, unless a method says otherwise.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from sb3_contrib.common.maskable.policies import MaskableActorCriticPolicy
from stable_baselines3.common.buffers import RolloutBuffer
from stable_baselines3.common.policies import BasePolicy
from torch import Tensor

from vecmask.config.policies import PolicyRow, Structure, policy_row
from vecmask.items import LinearRule
from vecmask.masks.forms import Masks, as_tables
from vecmask.masks.layout import MaskLayout
from vecmask.nested import Obs, leaves, parts
from vecmask.policies.masking import DimensionGroups, MaskedMultiCategorical, mask_logits

Q_HEADS = ("q_net", "quantile_net")
"""The modules by which a policy is known as a Q-learner's."""


def traits_of(policy: Any) -> "Traits":
    """Return the answers for a policy. The stock ones share no base class that tells their kind."""
    if hasattr(type(policy), "traits"):
        return policy.traits
    if isinstance(policy, MaskableActorCriticPolicy):
        return ActorCriticTraits(policy)
    if hasattr(policy, "lstm_actor"):
        return RecurrentTraits(policy)
    if hasattr(policy, "mlp_extractor"):
        return ActorCriticTraits(policy)
    if any(hasattr(policy, head) for head in Q_HEADS):
        return QTraits(policy)
    if hasattr(policy, "actor"):
        return ActorTraits(policy)
    return Traits(policy)


class Traits:
    """The answers for a policy that has fixed spaces, takes its best score, and has no critic, like ARS's."""

    is_recurrent = False

    samples = False
    """Whether it draws its actions from a distribution, unless it is told to be deterministic."""

    def __init__(self, policy: Any) -> None:
        self.policy = policy

    @property
    def row(self) -> PolicyRow:
        return policy_row(self.policy)

    @property
    def layout(self) -> MaskLayout:
        return MaskLayout(self.policy.action_space)

    # What it makes of a batch

    def scores(self, obs: Obs) -> Tensor:
        """Return its logits, its Q-values, or its mean action. A squashed one is from -1 to 1."""
        policy = self.policy
        return policy.action_net(policy.extract_features(obs, policy.features_extractor))

    def legal_scores(self, obs: Obs, masks: Any) -> Tensor:
        """Return a score for each flag of a mask, with -inf for the illegal ones."""
        return self._by_flag(self.scores(obs), masks)

    def greedy(self, obs: Obs, masks: Any) -> tuple[Tensor, Tensor]:
        """Return the deterministic choices with any reals after them, and where the masks allow a choice.

        ONNX traces this, so it builds no NumPy array from its inputs and branches on none.
        """
        groups = DimensionGroups(self.layout.sizes)
        scores = groups.split_logits(self.legal_scores(obs, masks))
        choices = groups.join_actions([group.argmax(1) for group in scores])
        is_possible = groups.join_actions([group.amax(1) > -torch.inf for group in scores])
        return choices, is_possible

    def merits(self, obs: Obs, masks: Any, choices: Tensor) -> Tensor:
        """Return what it makes of these choices, which count from 0. Choices that tie have equal merits."""
        columns = choices + torch.tensor([low for low, _ in self.layout.spans])
        return self.legal_scores(obs, masks).gather(1, columns)

    def probabilities(self, obs: Obs, masks: Any, state: Any = None) -> Tensor | None:
        """Return the probability of each action, which is 0 where it is illegal. None for Box actions.

        They are laid out as a mask's flags, `(batch, width)`. A policy that picks whole combinations gives
        `(batch, *nvec)`. One that never samples puts 1 on its best legal action.

        :param state: what a recurrent policy's `predict` last returned
        """
        if isinstance(self.policy.action_space, spaces.Box):
            return None
        choices, is_possible = self.greedy(obs, masks)
        is_best = torch.arange(self.layout.width, device=choices.device) == choices
        return (is_best & is_possible).float()

    def values(self, obs: Obs, masks: Any, state: Any = None) -> Tensor | None:
        """Return a critic's `(batch,)`, or a Q-learner's `(batch, n)` with -inf where illegal, or None."""
        return None

    def greedy_with(
        self, obs: Obs, masks: Any, extras: Sequence[str]
    ) -> tuple[tuple[Tensor, Tensor], list[Tensor]]:
        """Return what `greedy` does, and what the methods of these names do. A policy may share the work."""
        return self.greedy(obs, masks), [getattr(self, name)(obs, masks) for name in extras]

    def _by_flag(self, scores: Tensor, masks: Any) -> Tensor:
        if scores.shape[1] < self.layout.width:  # There is one logit for each bit.
            scores = torch.stack([torch.zeros_like(scores), scores], 2).flatten(1)
        return mask_logits(scores, masks, -torch.inf)

    # Its spaces. Observations are arrays from here on.

    @property
    def structure(self) -> Structure | None:
        """What it has found in its spaces, as its row's `needs` finds it."""
        return None

    def linear_rule(self) -> LinearRule | None:
        """Return the priority rule that it is, if it is one."""
        return None

    def as_batch(self, obs: Obs) -> tuple[Obs, bool] | None:
        """Return observations as a batch, and whether they were one. None if its spaces fix their shapes."""
        return None

    def count(self, obs: Obs) -> int:
        """Return how many observations these are."""
        key, space = next(iter(parts(self.policy.observation_space).items()))
        return np.size(parts(obs)[key]) // math.prod(space.shape)

    def action_space_for(self, obs: Obs) -> spaces.Space:
        return self.policy.action_space

    def open_axes(self) -> dict[Any, int] | None:
        """Return for each part how many of its leading axes may have any length. None if no part's may."""
        return None

    def misfit(self, observation_space: spaces.Space, action_space: spaces.Space) -> str | None:
        """Say why it cannot act in these spaces, whose shapes are not those of its own. None if it can."""
        if self.structure is None:
            return "their shapes differ"
        return self.structure.misfit_of(observation_space, action_space)

    def arguments_for(
        self, observation_space: spaces.Space, action_space: spaces.Space, policy_kwargs: Mapping[str, Any]
    ) -> dict[str, Any] | None:
        """Return the `policy_kwargs` that rebuild it for other spaces. None if its weights fit no others."""
        return None

    def first_indices(self, env_parts: Mapping[Any, spaces.Space], env_starts: Sequence[int]) -> Any:
        """Return the argument of `count_indices_from`, or None if no part of an observation names an action.

        :param env_parts: the env's own spaces, for the parts that have been adapted to count from 0
        :param env_starts: the env's own number for the first value of each dimension of its actions
        """
        return None

    def count_indices_from(self, firsts: Sequence[int]) -> None:
        """Set the number with which each part that names an action names the first."""

    # In training

    def mask_getter(self, get_masks: Callable[[], Masks], obs: Obs) -> Callable[[], Masks]:
        """Return what gives its masks during a rollout that starts at these observations."""
        if not self.row.keeps_tables:
            return get_masks
        sizes = self.layout.sizes
        return lambda: as_tables(get_masks(), sizes)

    def masks_for_critic(self, masks: Masks | None) -> Any:
        """Return the `action_masks` of `predict_values`, or None if that takes none."""
        if masks is None or not self.row.critic_uses_masks:
            return None
        if self.row.keeps_tables:
            return as_tables(masks, self.layout.sizes)
        return masks

    def masks_to_keep(self, masks: Any) -> Any:
        """Return what the update needs of the masks under which it has just acted."""
        return masks

    def take_in(self, obs: Obs, masks: Masks) -> None:
        """Bring its running statistics, if it has any, up to date with a batch."""

    def after_update(self, buffer: RolloutBuffer, rows: np.ndarray, seed: int) -> None:
        """Take in some of these rows of the buffer. Before the update, its ratios would not start at 1."""


class ActorTraits(Traits):
    """The answers for the policies of SAC, TD3 and their kin, whose actions are a Box."""

    def scores(self, obs: Obs) -> Tensor:
        actor = self.policy.actor
        if hasattr(actor, "get_action_dist_params"):
            return actor.get_action_dist_params(obs)[0].tanh()
        return actor(obs)


class QTraits(Traits):
    """The answers for the policies of DQN and QR-DQN."""

    def scores(self, obs: Obs) -> Tensor:
        if hasattr(self.policy, "q_net"):
            return self.policy.q_net(obs)
        return self.policy.quantile_net(obs).mean(1)

    def values(self, obs: Obs, masks: Any, state: Any = None) -> Tensor:
        return self.legal_scores(obs, masks)


class ActorCriticTraits(Traits):
    """The answers for the policies of PPO, A2C and TRPO, with masks or without."""

    samples = True

    def scores(self, obs: Obs) -> Tensor:
        policy = self.policy
        features = BasePolicy.extract_features(policy, obs, policy.pi_features_extractor)
        output = policy.action_net(policy.mlp_extractor.forward_actor(features))
        if policy.squash_output:
            return output.tanh()
        return output

    def probabilities(self, obs: Obs, masks: Any, state: Any = None) -> Tensor | None:
        if isinstance(self.policy.action_space, spaces.Box):
            return None
        logits = _logits_of(self._distribution(obs, masks, state))
        if logits is None:
            return None
        logits, sizes = self._by_flag(logits, masks), self.layout.sizes
        if len(set(sizes)) == 1:  # One call serves all the dimensions, of which there may be hundreds.
            return legal_softmax(logits.unflatten(1, (len(sizes), -1))).flatten(1)
        return torch.cat([legal_softmax(part) for part in logits.split(sizes, 1)], 1)

    def _distribution(self, obs: Obs, masks: Any, state: Any) -> Any:
        """A subclass may have changed the distribution, and so the layers' output would not do."""
        if isinstance(self.policy, MaskableActorCriticPolicy):
            return self.policy.get_distribution(obs, masks)
        return self.policy.get_distribution(obs)

    def values(self, obs: Obs, masks: Any, state: Any = None) -> Tensor | None:
        if self.row.critic_uses_masks:
            return self.policy.predict_values(obs, masks)[:, 0]
        return self.policy.predict_values(obs).flatten()


class RecurrentTraits(ActorCriticTraits):
    """The answers for a policy with an LSTM. With no state, they are those at the start of an episode."""

    is_recurrent = True

    def _distribution(self, obs: Obs, masks: Any, state: Any) -> Any:
        return self.policy.get_distribution(obs, *self._memory(obs, state))[0]

    def values(self, obs: Obs, masks: Any, state: Any = None) -> Tensor | None:
        if state is not None and self.policy.lstm_critic is not None:
            return None  # `predict` keeps the state of the actor's LSTM alone.
        return self.policy.predict_values(obs, *self._memory(obs, state)).flatten()

    def _memory(self, obs: Obs, state: Any) -> tuple[tuple[Tensor, ...], Tensor]:
        """Return the LSTM's states and the episode starts, as the policy's methods take them."""
        count, device = len(next(leaves(obs))[1]), self.policy.device
        if state is None:
            n_layers, _, width = self.policy.lstm_hidden_state_shape
            state = np.zeros((2, n_layers, count, width))
        states = tuple(torch.as_tensor(part, dtype=torch.float32, device=device) for part in state)
        return states, torch.zeros(count, device=device)


def legal_softmax(logits: Tensor) -> Tensor:
    """Return a softmax over the last axis that is 0 where a logit is -inf, even if all of them are."""
    return logits.softmax(-1).where(logits != -torch.inf, 0)


def _logits_of(distribution: Any) -> Tensor | None:
    """Return the logits of each dimension, end to end. None for a distribution of an unknown kind."""
    if isinstance(distribution, MaskedMultiCategorical):
        return distribution.logits
    inner = getattr(distribution, "distributions", None) or getattr(distribution, "distribution", None)
    if isinstance(inner, list):
        return torch.cat([dimension.logits for dimension in inner], 1)
    return getattr(inner, "logits", None)
