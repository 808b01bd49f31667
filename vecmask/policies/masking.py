"""Action masks in torch: the one function that applies them, and the distributions built on it."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, Self

import numpy as np
import torch
from gymnasium import spaces
from sb3_contrib.common.maskable import distributions as stock
from sb3_contrib.common.maskable.distributions import MaybeMasks
from stable_baselines3.common.policies import ActorCriticPolicy
from torch import Tensor
from torch.utils.hooks import RemovableHandle

ILLEGAL_LOGIT = -1e8
"""sb3-contrib's value. It is finite, so that p log p is 0 and not NaN."""


def mask_logits(logits: Tensor, masks: MaybeMasks, fill: float = ILLEGAL_LOGIT) -> Tensor:
    """Return `(batch, width)` logits or Q-values, with `fill` in place of those of illegal actions."""
    if masks is None:
        return logits
    return logits.where(_flags(masks, logits), fill)


def mask_bit_logits(logits: Tensor, masks: Tensor | np.ndarray) -> Tensor:
    """Mask one logit for each bit: it is low where the bit may not be 1, and high where it may not be 0."""
    return mask_logits(mask_logits(logits, masks[:, 1::2]), masks[:, 0::2], -ILLEGAL_LOGIT)


def _flags(masks: Tensor | np.ndarray, logits: Tensor) -> Tensor:
    return torch.as_tensor(masks, dtype=torch.bool, device=logits.device).reshape(-1, logits.shape[1])


def masking(policy: ActorCriticPolicy, get_masks: Callable[[], MaybeMasks]) -> RemovableHandle:
    """Return a context in which a policy that knows nothing of masks has its last layer's output masked."""

    def hook(layer: object, latent: object, logits: Tensor) -> Tensor:
        masks = get_masks()
        if masks is None or not isinstance(policy.action_space, spaces.MultiBinary):
            return mask_logits(logits, masks)
        return mask_bit_logits(logits, masks)

    return policy.action_net.register_forward_hook(hook)


class DimensionGroups:
    """An action's dimensions grouped by size, so that one call serves a group and nothing is padded."""

    def __init__(self, sizes: Sequence[int]) -> None:
        distinct, self._counts = (array.tolist() for array in np.unique(sizes, return_counts=True))
        self._widths = np.multiply(distinct, self._counts).tolist()
        self._order = torch.as_tensor(np.argsort(sizes, kind="stable"))
        self._inverse = self._order.argsort()
        self._columns = torch.as_tensor(np.repeat(sizes, sizes).argsort(kind="stable"))
        self._is_sorted = list(sizes) == sorted(sizes)

    def split_logits(self, logits: Tensor) -> list[Tensor]:
        """Turn `(batch, width)` into `(batch, size, dimensions)` for each group."""
        if not self._is_sorted:
            logits = logits[:, self._columns]
        groups = logits.split(self._widths, 1)
        return [group.unflatten(1, (count, -1)).mT for group, count in zip(groups, self._counts, strict=True)]

    def split_actions(self, actions: Tensor) -> Sequence[Tensor]:
        """Turn `(batch, all dimensions)` into `(batch, 1, dimensions)` for each group."""
        if not self._is_sorted:
            actions = actions[:, self._order]
        return actions[:, None].split(self._counts, 2)

    def join_actions(self, groups: list[Tensor]) -> Tensor:
        """Turn `(batch, dimensions)` for each group into `(batch, all dimensions)`."""
        actions = torch.cat(groups, 1)
        if not self._is_sorted:
            actions = actions[:, self._inverse]
        return actions


def masked_distribution(given: Any) -> stock.MaskableDistribution:
    """Return our subclass in place of one of sb3-contrib's distributions. One of the user's own is kept."""
    if type(given) is stock.MaskableCategoricalDistribution:
        return MaskedCategorical(given.action_dim)
    if type(given) in (stock.MaskableMultiCategoricalDistribution, stock.MaskableBernoulliDistribution):
        return MaskedMultiCategorical(given.action_dims)
    return given


class MaskedCategorical(stock.MaskableCategoricalDistribution):
    """sb3-contrib's distribution for Discrete actions, masked by `mask_logits`."""

    def proba_distribution(self, action_logits: Tensor) -> Self:
        self.distribution = _Categorical(logits=action_logits.view(-1, self.action_dim))
        return self


class _Categorical(stock.MaskableCategorical):
    def apply_masking(self, masks: MaybeMasks) -> None:
        if masks is None and self.masks is None:
            return
        logits = self._original_logits
        self.masks = None if masks is None else _flags(masks, logits)
        vars(self).pop("probs", None)
        torch.distributions.Categorical.__init__(self, logits=mask_logits(logits, self.masks))


class MaskedMultiCategorical(stock.MaskableMultiCategoricalDistribution):
    """sb3-contrib's distribution for MultiDiscrete and MultiBinary actions, vectorised over dimensions.

    Code that touches `distributions`, one for each dimension, may change them. So from then until the next
    logits, the inherited methods answer.
    """

    def __init__(self, action_dims: list[int]) -> None:
        super().__init__(action_dims)
        self._groups = DimensionGroups(action_dims)
        self._width = int(sum(action_dims))

    def proba_distribution(self, action_logits: Tensor) -> Self:
        vars(self).pop("distributions", None)
        self._logits = action_logits.view(-1, self._width)
        self.apply_masking(None)
        return self

    def apply_masking(self, masks: MaybeMasks) -> None:
        if "distributions" in vars(self):
            super().apply_masking(masks)
        self._masks = masks
        self._masked_logits = mask_logits(self._logits, masks)
        vars(self).pop("_log_probs", None)

    @cached_property
    def distributions(self) -> list[stock.MaskableCategorical]:  # type: ignore[override]
        super().proba_distribution(self._logits).apply_masking(self._masks)
        return self.distributions

    @property
    def logits(self) -> Tensor:
        """The masked logits of each dimension, end to end."""
        if "distributions" in vars(self):
            return torch.cat([dimension.logits for dimension in self.distributions], 1)
        return self._masked_logits

    @cached_property
    def _log_probs(self) -> list[Tensor]:
        return [logits.log_softmax(1) for logits in self._groups.split_logits(self._masked_logits)]

    def log_prob(self, actions: Tensor) -> Tensor:
        if "distributions" in vars(self):
            return super().log_prob(actions)
        taken = self._groups.split_actions(actions.long().view(-1, len(self.action_dims)))
        return torch.cat([p.gather(1, a) for p, a in zip(self._log_probs, taken, strict=True)], 2).sum((1, 2))

    def entropy(self) -> Tensor:
        if "distributions" in vars(self):
            return super().entropy()
        # Not exp(), which is slow where it underflows, as it does for every illegal action.
        return -torch.cat([(log_p.softmax(1) * log_p).sum(1) for log_p in self._log_probs], 1).sum(1)

    def sample(self) -> Tensor:
        """argmax(log p + Gumbel noise) is a sample of p."""
        if "distributions" in vars(self):
            return super().sample()
        noisy = (p.detach() - torch.rand_like(p).clamp_(1e-20).log_().neg_().log_() for p in self._log_probs)
        return self._groups.join_actions([scores.max(1).indices for scores in noisy])

    def mode(self) -> Tensor:
        if "distributions" in vars(self):
            return super().mode()
        return self._groups.join_actions([log_p.max(1).indices for log_p in self._log_probs])


class ItemDistribution(MaskedCategorical):
    """A distribution over the items of a `SetPolicy`. On a `grid`, an action is an item's place on each axis.

    Picking one item is then the same as picking the first axis by its marginal, and the next given that.
    """

    def __init__(self, logits: Tensor, legal: Tensor, grid: Sequence[int] | None) -> None:
        super().__init__(logits.shape[1])
        self._grid = grid
        self.proba_distribution(logits).apply_masking(legal)

    def _places(self, items: Tensor) -> Tensor:
        if self._grid is None:
            return items
        return torch.stack(torch.unravel_index(items, self._grid), 1)

    def log_prob(self, actions: Tensor) -> Tensor:
        items = actions.long().reshape(len(actions), -1)
        flat = items[:, 0]
        if self._grid is not None:
            for axis in range(1, len(self._grid)):
                flat = flat * self._grid[axis] + items[:, axis]
        return super().log_prob(flat)

    def sample(self) -> Tensor:
        return self._places(super().sample())

    def mode(self) -> Tensor:
        return self._places(super().mode())
