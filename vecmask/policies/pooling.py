"""The net under `SetPolicy` and `BoardPolicy`: one encoder for all the items, which meet only in a pool.

`kernels/source/set_net.py` has the same net, compiled.
"""

import math
from collections.abc import Sequence
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from gymnasium import spaces
from sb3_contrib.common.maskable.policies import MaskableActorCriticPolicy
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.type_aliases import Schedule
from torch import Tensor, nn

from vecmask.errors import DivergedError
from vecmask.nested import Obs
from vecmask.policies.masking import ILLEGAL_LOGIT, ItemDistribution

ATTENTION_HEADS = 4
_CRITIC_OF_A_RULE = (32, 32)


class PoolingPolicy(MaskableActorCriticPolicy):
    """A Deep Set (Zaheer et al., 2017, https://arxiv.org/abs/1703.06114). A subclass says what its items are.

    With no `net_arch`, the scores are linear in the inputs, and only the critic pools.
    """

    gain = 1.0
    """What the heads' outputs are multiplied by."""

    _arguments: dict[str, Any]
    """Those of a subclass's constructor, but for the spaces and the schedule."""

    def __init__(
        self,
        observation_space: spaces.Space,
        action_space: spaces.Space,
        net_arch: Sequence[int],
        activation_fn: type[nn.Module],
        optimizer_class: type[torch.optim.Optimizer],
        optimizer_kwargs: dict[str, Any] | None,
    ) -> None:
        if optimizer_kwargs is None:
            optimizer_kwargs = {}
            if optimizer_class is torch.optim.Adam:
                optimizer_kwargs["eps"] = 1e-5
        # Not the base's own constructor, which would build a feature extractor and an MLP.
        options: dict[str, Any] = {"optimizer_class": optimizer_class, "optimizer_kwargs": optimizer_kwargs}
        BasePolicy.__init__(self, observation_space, action_space, normalize_images=False, **options)
        self.net_arch = list(net_arch)
        self.is_linear = not net_arch
        self.activation = activation_fn()

    def _build_net(
        self,
        lr_schedule: Schedule,
        n_inputs: int,
        n_shared: int,
        n_extra_actions: int,
        n_scores: int = 1,
        attention_layers: int = 0,
    ) -> None:
        """Make the layers and the optimizer, for items that have `n_inputs` and get `n_scores` each."""
        widths: Any = self.net_arch or _CRITIC_OF_A_RULE
        width = widths[-1]
        self.item_in = nn.Linear(n_inputs, widths[0], bias=False)
        self.context_in = nn.Linear(n_shared, widths[0])
        self.encoder = nn.ModuleList(nn.Linear(*pair) for pair in pairwise(widths))
        self.score_in = None if self.is_linear else nn.Linear(width, width, bias=False)
        self.pool_in = None if self.is_linear else nn.Linear(2 * width + n_shared, width)
        self.summary_in = nn.Linear(2 * width + n_shared + 1, 2 * width)
        self.action_net = nn.Linear(n_inputs if self.is_linear else width, n_scores)
        self.value_net = nn.Linear(2 * width, 1)
        self.extra_net = None
        if n_extra_actions:
            self.extra_net = nn.Linear(n_shared if self.is_linear else 2 * width, n_extra_actions)
        self.apply(partial(self.init_weights, gain=1))
        self.init_weights(self.action_net, gain=0.01)
        if self.extra_net is not None:
            self.init_weights(self.extra_net, gain=0.01)
        self.attention = nn.ModuleList(_Attention(width) for _ in range(attention_layers))
        self.built_layers = self.layers()
        self.optimizer = self.optimizer_class(self.parameters(), lr=lr_schedule(1), **self.optimizer_kwargs)  # type: ignore[call-arg]

    def layers(self) -> list[object]:
        """Return the names of its modules and the shapes of its weights, which the kernels rely on."""
        return [*dict(self.named_modules()), *(weights.shape for weights in self.parameters())]

    def logits_and_values(self, obs: Obs, action_masks: Any = None) -> tuple[Tensor, Tensor, Tensor]:
        """Return a logit for each action, which of those are legal, and the values."""
        raise NotImplementedError

    def _through_the_net(self, x: Tensor, c: Tensor, present: Tensor) -> tuple[Tensor, list[Tensor], Tensor]:
        """Return the items' scores, a list with any extra actions' logits, and the values.

        :param x: the items' inputs
        :param c: what they share
        :param present: those to pool
        """
        h = self.activation(self.item_in(x) + self.context_in(c)[:, None])
        for layer in self.encoder:
            h = self.activation(layer(h))
        for block in self.attention:
            h = block(h, present)
        n_present = present.sum(1)
        mean = h.where(present, 0).sum(1) / n_present.clamp(min=1)
        pooled = joined([mean, h.where(present, -torch.inf).amax(1).where(n_present > 0, 0), c])

        scored = x
        if self.score_in is not None and self.pool_in is not None:
            scored = self.activation(self.score_in(h) + self.pool_in(pooled)[:, None])
        # Only the value and the extra actions see the count, which may be new at another size.
        summary = self.activation(self.summary_in(joined([pooled, n_present.float().log1p()])))
        extras = []
        if self.extra_net is not None:
            extras.append(self.extra_net(c if self.is_linear else summary))
        return self.action_net(scored), extras, self.value_net(summary)

    def _grid_of_actions(self, obs: Obs) -> tuple[int, ...] | None:
        """Return the sizes of an action's dimensions, if it has several."""
        return None

    # What sb3-contrib calls

    def _get_constructor_parameters(self) -> dict[str, Any]:
        return {
            **self._arguments,
            "observation_space": self.observation_space,
            "action_space": self.action_space,
            "lr_schedule": self._dummy_schedule,
        }

    def _distribution_and_values(self, obs: Obs, action_masks: Any) -> tuple[ItemDistribution, Tensor]:
        logits, legal, values = self.logits_and_values(obs, action_masks)
        if not logits.requires_grad and logits.isnan().any():  # An update checks its loss instead.
            cause = "a legal item or the context has a NaN, or its weights are too large"
            raise DivergedError(f"the policy's output is NaN: {cause}.")
        return ItemDistribution(logits, legal, self._grid_of_actions(obs)), values

    def get_distribution(self, obs: Obs, action_masks: Any = None) -> ItemDistribution:
        return self._distribution_and_values(obs, action_masks)[0]

    def forward(
        self, obs: Obs, deterministic: bool = False, action_masks: Any = None
    ) -> tuple[Tensor, Tensor, Tensor]:
        distribution, values = self._distribution_and_values(obs, action_masks)
        actions = distribution.get_actions(deterministic)
        return actions, values, distribution.log_prob(actions)

    def evaluate_actions(
        self, obs: Obs, actions: Tensor, action_masks: Any = None
    ) -> tuple[Tensor, Tensor, Any]:
        distribution, values = self._distribution_and_values(obs, action_masks)
        return values, distribution.log_prob(actions), distribution.entropy()

    def predict_values(self, obs: Obs, action_masks: Any = None) -> Tensor:
        return self.logits_and_values(obs, action_masks)[2]


def joined(columns: Sequence[Tensor]) -> Tensor:
    return torch.cat([column.float() for column in columns], -1)


class _Attention(nn.Module):
    """A residual block of self-attention (Vaswani et al., 2017) that starts as the identity."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.projections = nn.Linear(width, 3 * width)
        self.out = nn.Linear(width, width, bias=False)
        nn.init.zeros_(self.out.weight)

    def forward(self, h: Tensor, present: Tensor) -> Tensor:
        projected = self.projections(self.norm(h)).unflatten(2, (3, ATTENTION_HEADS, -1))
        queries, keys, values = projected.permute(2, 0, 3, 1, 4)
        scores = (queries @ keys.mT / math.sqrt(keys.shape[-1])).where(present.mT[:, None], ILLEGAL_LOGIT)
        return h + self.out((scores.softmax(-1) @ values).transpose(1, 2).flatten(2))
