"""A `SetPolicy`, for the kernels."""

import math
from collections.abc import Iterator
from functools import cached_property
from typing import Any

import numpy as np
from torch import nn

from vecmask.algos.fused import eligibility
from vecmask.algos.fused.parameters import FusedAdam, layer_of
from vecmask.items import shapes_in
from vecmask.kernels.arguments import STOPPED, Parameter, PpoUpdate, Rollout, scratch
from vecmask.kernels.library import SETS, kernel
from vecmask.kernels.set_actor import CompiledSetActor, ItemFeatures
from vecmask.kernels.set_arguments import Scale, SetNet, SetTraining
from vecmask.masks.layout import MaskLayout
from vecmask.nested import Obs, with_rows
from vecmask.policies.sets import SetPolicy

_WITH_ACTIVATION = ("item_in", "encoder", "score_in", "summary_in")


class FusedSetPolicy:
    """It does for a `SetPolicy` what `FusedActorCritic` does for an MLP."""

    library = SETS

    @staticmethod
    def unsupported_reasons(policy: SetPolicy) -> Iterator[str]:
        if policy.attention:
            yield "the items attend to each other"
        if policy.layers() != policy.built_layers:
            yield "its layers are not those that it was built with"
        yield from eligibility.unsupported_reasons(policy, policy)

    def __init__(self, policy: SetPolicy, masked: bool) -> None:
        self.policy, self.fingerprint = policy, eligibility.Fingerprint(policy)
        self.features = ItemFeatures(
            policy.table, policy.pool_illegal, policy.item_scale.curves, policy.context_scale.curves
        )
        self.adam = FusedAdam(policy.optimizer)
        self._linears: list[nn.Linear] = []
        layers: dict[str, Any] = {}
        for name in ("context_in", "pool_in", "action_net", "value_net", "extra_net", *_WITH_ACTIVATION):
            module = getattr(policy, name)
            linears = [
                one for one in (module.modules() if module is not None else ()) if isinstance(one, nn.Linear)
            ]
            own = [layer_of(one, policy.activation if name in _WITH_ACTIVATION else None) for one in linears]
            layers[name] = own if name in ("encoder", "extra_net") else own[0]
            self._linears += linears
        scales = {
            name: Scale(mean=module.mean.numpy(), scale=module.scale.numpy())
            for name, module in (("item_scale", policy.item_scale), ("context_scale", policy.context_scale))
        }
        self.act = CompiledSetActor(self.features, layers, scales)

    @cached_property
    def _training(self) -> SetTraining:
        n_actions = math.prod(MaskLayout(self.policy.action_space).sizes)
        halves = [SetNet.of(self.act.layers, self.act.scales, n_actions) for _ in range(2)]
        sums = scratch(2 * 4 * (STOPPED + 1)).reshape(2, -1)  # A cache line apart.
        return SetTraining(halves=halves, items=self.features.room(0, 1), sums=sums)

    @cached_property
    def parameters(self) -> tuple[list[Parameter], list[Parameter]]:
        """With the gradients of each half of a minibatch. The first also gets their sum."""
        first, second = (
            [
                pair
                for linear, dense in zip(self._linears, net.layers, strict=True)
                for pair in zip(linear.parameters(), (dense.d_weights, dense.d_bias), strict=False)
            ]
            for net in self._training.halves
        )
        unused = dict.fromkeys(("values", "exp_avg", "exp_avg_sq", "step"), np.zeros(0, np.float32))
        others = [Parameter(gradient=gradient.reshape(-1), **unused) for _, gradient in second]
        return [self.adam.bind(*pair) for pair in first], others

    def rollout(self, n_rows: int, obs: Obs, masks: np.ndarray | None, actions: np.ndarray | None) -> Rollout:
        """Its items stay here, for the next kernel."""
        table, obs = self.policy.table, with_rows(obs, self.policy.observation_space)
        grid = table.grid(shapes_in(obs))
        items = self._training.items = self.features.room(n_rows, math.prod(grid))
        if masks is not None and masks.size == items.masks.size:
            masks = masks.reshape(n_rows, *(grid if table.n_dimensions > 1 else [-1]))
        self.features.write(obs, masks, grid, items)
        taken: Any = (
            np.zeros((n_rows, table.n_dimensions), int) if actions is None else actions.reshape(n_rows, -1)
        )
        taken = np.ravel_multi_index(tuple(taken.T.astype(int)), grid) if table.n_dimensions > 1 else taken
        return Rollout(
            inputs=items.context,
            masks=items.masks,
            actions=taken.astype(np.float32).reshape(n_rows, 1),
            log_probs=np.zeros(0 if actions is None else n_rows, np.float32),
            values=np.zeros(n_rows, np.float32),
        )

    def evaluate(
        self, n_rows: int, obs: Obs, masks: np.ndarray | None = None, actions: np.ndarray | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        rollout = self.rollout(n_rows, obs, masks, actions)
        kernel("evaluate_items", 2, SETS)(self._training.address, rollout.address)
        return rollout.values, rollout.log_probs

    def work_for_a_row(self) -> int:
        present = self._training.items.present
        return int(
            sum(one.values.size for one in self.parameters[0]) * (1 + present.sum() / len(present) / 3)
        )

    def take_steps(self, update: PpoUpdate, first: int, last: int, share: int) -> int:
        return kernel("ppo_update_on_items", 5, SETS)(
            update.address, self._training.address, first, last, share
        )
