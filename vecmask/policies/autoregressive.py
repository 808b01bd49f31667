"""A policy that picks an action's dimensions in order, each under the mask that the earlier ones leave."""

import math
from functools import partial
from typing import Any, Self

import numpy as np
import torch
from gymnasium import spaces
from sb3_contrib import ppo_mask
from sb3_contrib.common.maskable.distributions import MaskableDistribution
from sb3_contrib.common.maskable.policies import MaskableActorCriticPolicy
from stable_baselines3.common.torch_layers import CombinedExtractor, FlattenExtractor, NatureCNN
from stable_baselines3.common.type_aliases import Schedule
from torch import Tensor, nn
from torch.nn.functional import one_hot

from vecmask.config.policies import policy_row
from vecmask.errors import ConfigError, Problem
from vecmask.masks.forms import MaskForm, as_tables
from vecmask.masks.layout import MaskLayout
from vecmask.nested import Obs
from vecmask.policies.masking import mask_logits
from vecmask.policies.traits import ActorCriticTraits, legal_softmax

_WIDTH = 64
_LOG_STD_INIT = -0.5
"""Reals go from -1 to 1. With a deviation of 1, a third of the samples would be clipped."""

_EXTRACTORS = {
    ppo_mask.MlpPolicy: FlattenExtractor,
    ppo_mask.CnnPolicy: NatureCNN,
    ppo_mask.MultiInputPolicy: CombinedExtractor,
}


class Heads(nn.Module):
    """A head for each dimension, and one for the reals: a hidden layer over all that is known by then."""

    def __init__(self, latent_dim: int, layout: MaskLayout, activation_fn: type[nn.Module]) -> None:
        super().__init__()
        self.sizes = layout.sizes
        self.activation = activation_fn()
        outputs = list(layout.sizes)
        if layout.n_reals:
            outputs.append(layout.n_reals)
        self.latent_in = nn.Linear(latent_dim, _WIDTH)
        self.choice_in = nn.ModuleList(nn.Linear(size, _WIDTH, bias=False) for size in outputs[:-1])
        self.mask_in = nn.ModuleList(nn.Linear(size, _WIDTH) for size in layout.sizes)
        self.out = nn.ModuleList(nn.Linear(_WIDTH, size) for size in outputs)
        self.log_std = nn.Parameter(torch.full((layout.n_reals,), _LOG_STD_INIT)) if layout.n_reals else None
        self.apply(partial(MaskableActorCriticPolicy.init_weights, gain=1))
        self.out.apply(partial(MaskableActorCriticPolicy.init_weights, gain=0.01))
        for embeddings in self.choice_in.parameters():
            nn.init.normal_(embeddings, std=0.5)  # Only one of them counts at a time.

    def logits(self, dimension: int, known: Tensor, flags: Tensor) -> Tensor:
        """Return one dimension's, from the sum of what is known and from its own mask."""
        return self.out[dimension](self.activation(known + self.mask_in[dimension](flags.float())))


class AutoregressiveDistribution(MaskableDistribution):
    """p(a) = p(a_1) p(a_2 | a_1) ..., and then a Gaussian over any reals, given the choices.

    The masks may have any form. An update passes those of an earlier `path`.

    :ivar path: the flags of each dimension, along the choices that were last picked or evaluated
    """

    _masks: Any
    _actions: Tensor | None

    def __init__(self, heads: Heads) -> None:
        super().__init__()
        self.heads = heads

    def proba_distribution(self, action_logits: Tensor) -> Self:
        """Take the actor's last hidden layer, since the logits depend on the choices."""
        self._latent = action_logits
        self.apply_masking(None)
        return self

    def apply_masking(self, masks: Any) -> None:
        if masks is not None and not isinstance(masks, MaskForm):
            masks = torch.as_tensor(masks, device=self._latent.device).bool()
        self._masks = masks
        self._actions = None

    def _walk(self, given: Tensor | None = None, greedy: bool = False) -> Tensor:
        """Pick each dimension, or take it from `given`, and add up the log-probabilities and entropies."""
        heads = self.heads
        known = heads.latent_in(self._latent)
        columns: list[Tensor] = []
        path, log_probs, entropies = [], [], []
        for dimension, size in enumerate(heads.sizes):
            flags = self._next_flags(columns, size)
            logits = mask_logits(heads.logits(dimension, known, flags), flags)
            log_p, p = logits.log_softmax(1), logits.softmax(1)
            if given is not None:
                choice = given[:, dimension].long()
            elif greedy:
                choice = logits.argmax(1)
            else:
                choice = torch.multinomial(p, 1)[:, 0]
            path.append(flags)
            columns.append(choice)
            log_probs.append(log_p.gather(1, choice[:, None]))
            entropies.append(-(p * log_p).sum(1, keepdim=True))
            if dimension < len(heads.choice_in):
                known = known + heads.choice_in[dimension](one_hot(choice, size).float())
        actions = torch.stack(columns, 1)

        log_std = heads.log_std
        if log_std is not None:
            mean = heads.out[-1](heads.activation(known))
            if given is not None:
                reals = given[:, len(columns) :]
            elif greedy:
                reals = mean
            else:
                reals = (mean + log_std.exp() * torch.randn_like(mean)).detach()
            constant = log_std + math.log(2 * math.pi) / 2
            log_probs.append(-(((reals - mean) / log_std.exp()) ** 2) / 2 - constant)
            entropies.append((constant + 0.5).expand_as(mean))
            actions = torch.cat([actions.float(), reals], 1)

        self.path = torch.cat(path, 1)
        self._actions = actions
        self._log_prob = torch.cat(log_probs, 1).sum(1)
        self._entropy = torch.cat(entropies, 1).sum(1)
        return actions

    def _next_flags(self, chosen: list[Tensor], size: int) -> Tensor:
        """Return `MaskForm.next`. Flags and tables answer in torch, to stay on a GPU and to reach ONNX."""
        masks = self._masks
        count, device = self._latent.shape[0], self._latent.device
        if masks is None:
            return torch.ones(count, size, dtype=torch.bool, device=device)
        if isinstance(masks, MaskForm):
            choices = np.zeros((count, 0), int)
            if chosen:
                choices = torch.stack(chosen, 1).cpu().numpy()
            return torch.as_tensor(masks.next(choices), device=device)
        if masks.ndim > 2:
            left = masks[torch.arange(count, device=device), *chosen]
            return left.reshape(count, size, -1).any(2)
        start = sum(self.heads.sizes[: len(chosen)])
        return masks.reshape(count, -1)[:, start : start + size]

    def table(self) -> Tensor:
        """Return the probability of every combination, as `(batch, *nvec)`. It walks all paths at once."""
        heads, count = self.heads, self._latent.shape[0]
        legal = self._legal_combinations()
        known = heads.latent_in(self._latent)[:, None]  # It has a row for each path so far.
        joint = torch.ones_like(known[..., 0])
        for dimension, size in enumerate(heads.sizes):
            flags = legal.reshape(count, math.prod(heads.sizes[:dimension]), size, -1).any(3)
            p = legal_softmax(heads.logits(dimension, known, flags).where(flags, -torch.inf))
            joint = (joint[..., None] * p).flatten(1)
            if dimension + 1 < len(heads.sizes):
                known = (known[:, :, None] + heads.choice_in[dimension].weight.T).flatten(1, 2)
        return joint.reshape(count, *heads.sizes)

    def _legal_combinations(self) -> Tensor:
        masks, sizes = self._masks, self.heads.sizes
        count, device = self._latent.shape[0], self._latent.device
        if masks is None:
            return torch.ones(count, *sizes, dtype=torch.bool, device=device)
        if isinstance(masks, MaskForm):
            return torch.as_tensor(as_tables(masks, sizes), device=device)
        if masks.ndim > 2:
            return masks
        legal, *others = masks.reshape(count, -1).split(sizes, 1)
        for flags in others:
            legal = (legal[:, :, None] & flags[:, None]).flatten(1)
        return legal

    def sample(self) -> Tensor:
        return self._walk()

    def mode(self) -> Tensor:
        """Return the likeliest value of each dimension in turn, which need not be the likeliest action."""
        return self._walk(greedy=True)

    def log_prob(self, actions: Tensor) -> Tensor:
        if actions is not self._actions:
            self._walk(actions.reshape(len(self._latent), -1))
        return self._log_prob

    def entropy(self) -> Tensor:
        """Return that along the last path. Its mean over the paths that are drawn is the whole entropy."""
        if self._actions is None:
            self._walk()
        return self._entropy

    def proba_distribution_net(self, latent_dim: int) -> nn.Module:
        return self.heads

    def actions_from_params(self, action_logits: Tensor, deterministic: bool = False) -> Tensor:
        return self.proba_distribution(action_logits).get_actions(deterministic)

    def log_prob_from_params(self, action_logits: Tensor) -> tuple[Tensor, Tensor]:
        return self.actions_from_params(action_logits), self._log_prob


class AutoregressivePolicy(MaskableActorCriticPolicy):
    """sb3-contrib's policy, with its arguments, and `Heads` in the place of its one layer of logits.

    `MaskablePPO` takes it by itself for masks over combinations, and for actions with Box parts.
    """

    action_space: spaces.MultiDiscrete

    @property
    def traits(self) -> "AutoregressiveTraits":
        return AutoregressiveTraits(self)

    def _build(self, lr_schedule: Schedule) -> None:
        super()._build(lr_schedule)
        layout = MaskLayout(self.action_space)
        self.action_net = Heads(self.mlp_extractor.latent_dim_pi, layout, self.activation_fn)
        self.action_dist = AutoregressiveDistribution(self.action_net)
        self.optimizer = self.optimizer_class(self.parameters(), lr=lr_schedule(1), **self.optimizer_kwargs)  # type: ignore[call-arg]

    def _get_action_dist_from_latent(self, latent_pi: Tensor) -> MaskableDistribution:
        return self.action_dist.proba_distribution(latent_pi)


class AutoregressiveTraits(ActorCriticTraits):
    """The answers for a policy that picks the dimensions in order."""

    def greedy(self, obs: Obs, masks: Any) -> tuple[Tensor, Tensor]:
        distribution = self.policy.get_distribution(obs, masks)
        choices = distribution.mode()
        by_dimension = distribution.path.split(distribution.heads.sizes, 1)
        return choices, torch.stack([flags.any(1) for flags in by_dimension], 1)

    def merits(self, obs: Obs, masks: Any, choices: Tensor) -> Tensor:
        actions = nn.functional.pad(choices.float(), (0, self.layout.n_reals))
        return self.policy.get_distribution(obs, masks).log_prob(actions)

    def probabilities(self, obs: Obs, masks: Any, state: Any = None) -> Tensor | None:
        if not self.layout.has_table:
            return None
        return self.policy.get_distribution(obs, masks).table()

    def masks_to_keep(self, masks: Any) -> Any:
        """The update needs only the flags along the path that was taken."""
        if masks is None:
            return None
        return self.policy.action_dist.path.cpu().numpy()


def picking_in_order(policy_class: Any, policy_kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """Return a class and its arguments that can take dependent masks and Box parts, in the place of these."""
    if policy_class in _EXTRACTORS:
        return AutoregressivePolicy, {"features_extractor_class": _EXTRACTORS[policy_class]} | policy_kwargs
    row = policy_row(policy_class)
    if not (row.obeys_dependent_masks or row.has_members):
        what = f"{policy_class.__name__} cannot pick the action's dimensions in order."
        fix = "Subclass vecmask.policies.autoregressive.AutoregressivePolicy."
        raise ConfigError(Problem("policy", what, fix, code="cannot-pick-in-order"))
    return policy_class, policy_kwargs
