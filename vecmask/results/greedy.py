"""An agent's deterministic action as one torch module, with no distribution and no NumPy in it."""

from collections.abc import Callable
from typing import Any

import torch
from gymnasium import spaces
from stable_baselines3.common.policies import BasePolicy
from torch import nn

from vecmask.algos.agent import Agent
from vecmask.masks.layout import MaskLayout
from vecmask.policies.masking import DimensionGroups, mask_logits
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

    def __init__(self, agent: Agent) -> None:
        super().__init__()
        self.policy, self._agent, self._space = agent.model.policy, agent, agent.model.action_space
        self.layout = None if isinstance(self._space, spaces.Box) else MaskLayout(self._space)
        self._groups = DimensionGroups(self.layout.sizes if self.layout else [1])
        self.leaves = {
            None if key is None else safe_key(key): leaf for key, leaf in agent.adapter.leaves.items()
        }
        self.own_layout = agent.adapter.layout or self.layout

    def _prepared(self, key: Any, part: torch.Tensor) -> torch.Tensor:
        if (leaf := self.leaves.get(key)) and leaf.adapted is not leaf.own:
            part = (part - torch.tensor(leaf.start)).reshape(-1, *leaf.adapted.shape or ())
        if (vec_normalize := self._agent.normalizer) and (obs_rms := self._agent.obs_rms(key)):
            std = torch.tensor(obs_rms.var + vec_normalize.epsilon).sqrt()
            scaled = (part.double() - torch.tensor(obs_rms.mean)) / std
            part = scaled.float().clamp(-vec_normalize.clip_obs, vec_normalize.clip_obs)
        return part if part.shape[1:] == self._agent.parts[key].shape else part.permute(0, 3, 1, 2)

    def scores(self, *inputs: torch.Tensor) -> torch.Tensor:
        """One for each flag of a mask; or, for Box actions, the action before it is brought within bounds."""
        parts = {key: self._prepared(key, part) for key, part in zip(self._agent.parts, inputs, strict=False)}
        output = _output_of(self.policy)(parts.get(None, parts))
        if self.layout is not None and output.shape[1] < self.layout.width:  # One logit for each bit.
            output = torch.stack([torch.zeros_like(output), output], 2).flatten(1)
        return mask_logits(output, inputs[-1], -torch.inf) if self._agent.takes_masks else output

    def forward(self, *inputs: torch.Tensor) -> torch.Tensor | list[torch.Tensor]:
        """The env's own action: one array, or one for each part of a Tuple or Dict."""
        scores, space = self.scores(*inputs), self._space
        if isinstance(space, spaces.Box):
            low, high = (torch.tensor(bound, dtype=torch.float32) for bound in (space.low, space.high))
            mean = scores.reshape(-1, *space.shape)
            return low + (mean + 1) / 2 * (high - low) if self.policy.squash_output else mean.clamp(low, high)
        assert self.own_layout is not None
        choices = self._groups.join_actions(
            [
                group.argmax(1).masked_fill(group.amax(1) == -torch.inf, NO_ACTION)
                for group in self._groups.split_logits(scores)
            ]
        )
        starts = torch.tensor(self.own_layout.starts)
        values = (choices + starts).where(choices != NO_ACTION, starts.clamp(max=0) + NO_ACTION)
        columns = self.own_layout.leaf_columns()
        arrays = [values[:, own].reshape(-1, *leaf.shape or ()) for _, leaf, own in columns]
        return arrays if self.own_layout.parts else arrays[0]
