"""An agent's deterministic action as one torch module, with no distribution and no NumPy in it."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from gymnasium import spaces
from stable_baselines3.common.policies import BasePolicy
from torch import nn

from vecmask.algos.agent import Agent
from vecmask.masks.layout import MaskLayout
from vecmask.policies.autoregressive import AutoregressivePolicy
from vecmask.policies.masking import DimensionGroups, mask_logits
from vecmask.policies.sets import SetPolicy
from vecmask.vec.keys import safe_key

NO_ACTION = -1
"""The answer to a mask that allows nothing. A graph cannot raise.

Where -1 is an action, the answer is one below the lowest.
"""


def _output_of(policy: Any) -> Callable[[Any], torch.Tensor]:
    """What gives the policy's logits, its values, or its mean action. A squashed one is from -1 to 1."""
    if hasattr(policy, "mlp_extractor"):

        def actor_critic(obs: Any) -> torch.Tensor:
            features = BasePolicy.extract_features(policy, obs, policy.pi_features_extractor)
            output = policy.action_net(policy.mlp_extractor.forward_actor(features))
            return output.tanh() if policy.squash_output else output

        return actor_critic
    if hasattr(policy, "q_net"):
        return policy.q_net
    if hasattr(policy, "quantile_net"):
        return lambda obs: policy.quantile_net(obs).mean(1)
    if hasattr(getattr(policy, "actor", None), "get_action_dist_params"):
        return lambda obs: policy.actor.get_action_dist_params(obs)[0].tanh()
    if hasattr(policy, "actor"):
        return policy.actor
    return lambda obs: policy.action_net(policy.extract_features(obs, policy.features_extractor))


class GreedyPolicy(nn.Module):
    """Takes the raw parts of a batch of observations, in the agent's order, and then any masks."""

    policy: Any

    def __init__(self, agent: Agent) -> None:
        super().__init__()
        self.policy, self._agent, self._space = agent.model.policy, agent, agent.model.action_space
        self.layout = None if isinstance(self._space, spaces.Box) else MaskLayout(self._space)
        self._groups = DimensionGroups(self.layout.sizes if self.layout else [1])
        self.leaves = {
            None if key is None else safe_key(key): leaf for key, leaf in agent.adapter.leaves.items()
        }
        self.own_layout = agent.adapter.layout or self.layout
        self.table = self.policy.table if isinstance(self.policy, SetPolicy) else None
        self.picks_in_order = isinstance(self.policy, AutoregressivePolicy)
        is_on_a_grid = self.table is not None and self.table.n_dimensions > 1
        self.takes_tables = bool(is_on_a_grid or getattr(agent.model, "dependent_format", None))

    def _prepared(self, key: Any, part: torch.Tensor) -> torch.Tensor:
        if (leaf := self.leaves.get(key)) and leaf.adapted is not leaf.own:
            part = (part - torch.tensor(leaf.start)).reshape(-1, *leaf.adapted.shape or ())
        if self.table is not None:
            return part  # It scales its own features, and takes any number of items.
        if (vec_normalize := self._agent.normalizer) and (obs_rms := self._agent.obs_rms(key)):
            std = torch.tensor(obs_rms.var + vec_normalize.epsilon).sqrt()
            scaled = (part.double() - torch.tensor(obs_rms.mean)) / std
            part = scaled.float().clamp(-vec_normalize.clip_obs, vec_normalize.clip_obs)
        return part if part.shape[1:] == self._agent.parts[key].shape else part.permute(0, 3, 1, 2)

    def _observations(self, inputs: Sequence[torch.Tensor]) -> Any:
        parts = {key: self._prepared(key, part) for key, part in zip(self._agent.parts, inputs, strict=False)}
        return parts.get(None, parts)

    def _scores(self, inputs: Sequence[torch.Tensor]) -> torch.Tensor:
        """One for each flag of a mask; or, for Box actions, the action before it is brought within bounds."""
        output = _output_of(self.policy)(self._observations(inputs))
        if self.layout is not None and output.shape[1] < self.layout.width:  # One logit for each bit.
            output = torch.stack([torch.zeros_like(output), output], 2).flatten(1)
        return mask_logits(output, inputs[-1], -torch.inf) if self._agent.takes_masks else output

    def merits(self, inputs: Sequence[torch.Tensor], choices: torch.Tensor) -> torch.Tensor:
        """What the policy makes of these choices, which count from 0. Choices that tie have equal merits."""
        assert self.layout is not None
        if self.table is None and not self.picks_in_order:
            return self._scores(inputs).gather(
                1, choices + torch.tensor([low for low, _ in self.layout.spans])
            )
        actions = nn.functional.pad(choices.float(), (0, self.layout.n_reals))
        return self.policy.get_distribution(self._observations(inputs), inputs[-1]).log_prob(actions)

    def _choices(self, inputs: Sequence[torch.Tensor]) -> tuple[torch.Tensor, torch.Tensor]:
        """With any reals after them; and where the mask allows a choice at all."""
        obs, masks = self._observations(inputs), inputs[-1]
        if self.picks_in_order:
            distribution = self.policy.get_distribution(obs, masks)
            choices = distribution.mode()
            by_dimension = distribution.path.split(distribution.heads.sizes, 1)
            return choices, torch.stack([flags.any(1) for flags in by_dimension], 1)
        if self.table is not None:
            logits, legal, _ = self.policy.logits_and_values(obs, masks)
            item, places = logits.argmax(1), list[torch.Tensor]()
            for size in reversed(masks.shape[2:]):
                item, places = item // size, [item - item // size * size, *places]
            return torch.stack([item, *places], 1), legal.any(1, keepdim=True)
        groups = self._groups.split_logits(self._scores(inputs))
        joined = self._groups.join_actions
        return joined([group.argmax(1) for group in groups]), joined(
            [one.amax(1) > -torch.inf for one in groups]
        )

    def forward(self, *inputs: torch.Tensor) -> torch.Tensor | list[torch.Tensor]:
        """The env's own action: one array, or one for each part of a Tuple or Dict."""
        if isinstance(self._space, spaces.Box):
            return _within(self._space, self._scores(inputs), is_squashed=self.policy.squash_output)
        assert self.own_layout is not None
        (picked, is_possible), starts = self._choices(inputs), torch.tensor(self.own_layout.starts)
        values = (picked[:, : len(starts)].long() + starts).where(
            is_possible, starts.clamp(max=0) + NO_ACTION
        )
        arrays = [
            _within(leaf, picked[:, own].clamp(-1, 1), is_squashed=True)
            if isinstance(leaf, spaces.Box)
            else values[:, own].reshape(-1, *leaf.shape or ())
            for _, leaf, own in self.own_layout.leaf_columns()
        ]
        return arrays if self.own_layout.parts else arrays[0]


def _within(box: spaces.Box, values: torch.Tensor, is_squashed: bool) -> torch.Tensor:
    low, high = (torch.tensor(bound, dtype=torch.float32) for bound in (box.low, box.high))
    values = values.reshape(-1, *box.shape)
    values = low + (values + 1) / 2 * (high - low) if is_squashed else values.clamp(low, high)
    return values.round() if is_squashed and box.dtype.kind in "iu" else values
