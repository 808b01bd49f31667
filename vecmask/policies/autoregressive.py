"""A policy that picks an action's dimensions in order, each under the mask that the earlier ones leave."""

import math
from functools import partial
from typing import Any, Self

import numpy as np
import torch
from gymnasium import spaces
from sb3_contrib.common.maskable.distributions import MaskableDistribution
from sb3_contrib.common.maskable.policies import MaskableActorCriticPolicy
from stable_baselines3.common.type_aliases import Schedule
from torch import Tensor, nn
from torch.nn.functional import one_hot

from vecmask.masks.dependent import NextMasks
from vecmask.masks.layout import MaskLayout
from vecmask.policies.masking import mask_logits

_WIDTH = 64
_LOG_STD_INIT = -0.5
"""Reals go from -1 to 1. With a deviation of 1, a third of the samples would be clipped."""


class Heads(nn.Module):
    """A head for each dimension, and one for the reals: a hidden layer over all that is known by then."""

    def __init__(self, latent_dim: int, layout: MaskLayout, activation_fn: type[nn.Module]) -> None:
        super().__init__()
        self.sizes, self.activation = layout.sizes, activation_fn()
        outputs = [*layout.sizes, layout.n_reals] if layout.n_reals else list(layout.sizes)
        self.latent_in = nn.Linear(latent_dim, _WIDTH)
        self.choice_in = nn.ModuleList(nn.Linear(size, _WIDTH, bias=False) for size in outputs[:-1])
        self.mask_in = nn.ModuleList(nn.Linear(size, _WIDTH) for size in layout.sizes)
        self.out = nn.ModuleList(nn.Linear(_WIDTH, size) for size in outputs)
        self.log_std = nn.Parameter(torch.full((layout.n_reals,), _LOG_STD_INIT)) if layout.n_reals else None
        self.apply(partial(MaskableActorCriticPolicy.init_weights, gain=1))
        self.out.apply(partial(MaskableActorCriticPolicy.init_weights, gain=0.01))
        for embeddings in self.choice_in.parameters():
            nn.init.normal_(embeddings, std=0.5)  # Only one of them counts at a time.


class AutoregressiveDistribution(MaskableDistribution):
    """p(a) = p(a_1) p(a_2 | a_1) ..., and then a Gaussian over any reals, given the choices.

    The masks are tables, `NextMasks`, or flags for each dimension, such as those of an earlier `path`.

    :ivar path: the flags of each dimension, along the choices that were last picked or evaluated
    """

    _masks: Any
    _actions: Tensor | None

    def __init__(self, heads: Heads) -> None:
        super().__init__()
        self.heads = heads

    def proba_distribution(self, action_logits: Tensor) -> Self:
        """It takes the actor's last hidden layer, since the logits depend on the choices."""
        self._latent, self._masks, self._actions = action_logits, None, None
        return self

    def apply_masking(self, masks: Any) -> None:
        is_ready = masks is None or isinstance(masks, NextMasks)
        self._masks = masks if is_ready else torch.as_tensor(masks, device=self._latent.device).bool()
        self._actions = None

    def _walk(self, given: Tensor | None = None, greedy: bool = False) -> Tensor:
        """Pick each dimension, or take it from `given`, and add up the log-probabilities and entropies."""
        heads, known = self.heads, self.heads.latent_in(self._latent)
        columns, path, log_probs, entropies = list[Tensor](), [], [], []
        for dimension, size in enumerate(heads.sizes):
            path.append(flags := self._flags(columns, size))
            hidden = heads.activation(known + heads.mask_in[dimension](flags.float()))
            logits = mask_logits(heads.out[dimension](hidden), flags)
            log_p, p = logits.log_softmax(1), logits.softmax(1)
            if given is not None:
                choice = given[:, dimension].long()
            else:
                choice = logits.argmax(1) if greedy else torch.multinomial(p, 1)[:, 0]
            columns.append(choice)
            log_probs.append(log_p.gather(1, choice[:, None]))
            entropies.append(-(p * log_p).sum(1, keepdim=True))
            if dimension < len(heads.choice_in):
                known = known + heads.choice_in[dimension](one_hot(choice, size).float())
        actions = torch.stack(columns, 1)
        if (log_std := heads.log_std) is not None:
            mean = heads.out[-1](heads.activation(known))
            if given is not None:
                reals = given[:, len(columns) :]
            else:
                reals = mean if greedy else (mean + log_std.exp() * torch.randn_like(mean)).detach()
            constant = log_std + math.log(2 * math.pi) / 2
            log_probs.append(-(((reals - mean) / log_std.exp()) ** 2) / 2 - constant)
            entropies.append((constant + 0.5).expand_as(mean))
            actions = torch.cat([actions.float(), reals], 1)
        self.path, self._actions = torch.cat(path, 1), actions
        self._log_prob, self._entropy = torch.cat(log_probs, 1).sum(1), torch.cat(entropies, 1).sum(1)
        return actions

    def _flags(self, chosen: list[Tensor], size: int) -> Tensor:
        masks, count, device = self._masks, self._latent.shape[0], self._latent.device
        if masks is None:
            return torch.ones(count, size, dtype=torch.bool, device=device)
        if isinstance(masks, NextMasks):
            choices = torch.stack(chosen, 1).cpu().numpy() if chosen else np.zeros((count, 0), int)
            return torch.as_tensor(masks.after(choices), device=device)
        if masks.ndim > 2:
            left = masks[torch.arange(count, device=device), *chosen]
            return left.reshape(count, size, -1).any(2)
        start = sum(self.heads.sizes[: len(chosen)])
        return masks.reshape(count, -1)[:, start : start + size]

    def sample(self) -> Tensor:
        return self._walk()

    def mode(self) -> Tensor:
        """The likeliest value of each dimension in its turn, which need not be the likeliest action."""
        return self._walk(greedy=True)

    def log_prob(self, actions: Tensor) -> Tensor:
        if actions is not self._actions:
            self._walk(actions.reshape(len(self._latent), -1))
        return self._log_prob

    def entropy(self) -> Tensor:
        """Along the last path. Over paths that are drawn from it, its mean is the whole entropy."""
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

    def _build(self, lr_schedule: Schedule) -> None:
        super()._build(lr_schedule)
        layout = MaskLayout(self.action_space)
        self.action_net = Heads(self.mlp_extractor.latent_dim_pi, layout, self.activation_fn)
        self.action_dist = AutoregressiveDistribution(self.action_net)
        self.optimizer = self.optimizer_class(self.parameters(), lr=lr_schedule(1), **self.optimizer_kwargs)  # type: ignore[call-arg]

    def _get_action_dist_from_latent(self, latent_pi: Tensor) -> MaskableDistribution:
        return self.action_dist.proba_distribution(latent_pi)
