"""`SetPolicy`: one small net for all the items that an action can pick."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, cast

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.buffers import RolloutBuffer
from stable_baselines3.common.preprocessing import get_flattened_obs_dim, preprocess_obs
from stable_baselines3.common.type_aliases import Schedule
from stable_baselines3.common.utils import obs_as_tensor
from torch import Tensor, nn

from vecmask.errors import ConfigError, Problem
from vecmask.items import ItemTable, LinearRule, shapes_in, table_for
from vecmask.masks.forms import Masks, as_tables
from vecmask.nested import Obs, map_leaves, parts, take, with_rows
from vecmask.policies.masking import ILLEGAL_LOGIT
from vecmask.policies.pooling import ATTENTION_HEADS, PoolingPolicy, joined
from vecmask.policies.scaling import RunningScale
from vecmask.policies.traits import ActorCriticTraits, legal_softmax

_ROWS_FOR_SCALING = 512
_GAIN_OF_A_RULE = 8.0
"""A rule's logits are so many times its head's output. For one layer, a net's learning rate is slow."""


class _Inputs(NamedTuple):
    """As the observation has them. `legal` has the extra actions too, and `present` the items to pool."""

    items: Tensor
    context: Tensor
    legal: Tensor
    present: Tensor


class SetPolicy(PoolingPolicy):
    """A Deep Set (Zaheer et al., 2017, https://arxiv.org/abs/1703.06114) over the items that actions pick.

    One net encodes each item with the context. The mean and the maximum over the legal items go into each
    item's logit, and into the value. So the items' order and their number change no weight, and an illegal
    item's row may hold anything, NaN too.

    :param net_arch: the widths of the layers that encode an item. With none, it is a linear priority rule.
    :param activation_fn: a module's class
    :param item_keys: the parts of a Dict with a row for each item; by default, all whose leading axes fit.
        Of a `(jobs, machines)` grid, a part may have one axis alone: `{"jobs": 0, "pairs": None}`.
    :param index_keys: the parts that are an item's index, such as the current city; "tour.0" for one entry
    :param context_keys: the parts that all items share; by default, the rest
    :param extra_actions: how many actions, after those of the items, are no items: wait, pass
    :param pool_illegal: pool over illegal items too. Padding must then be all 0, or have a NaN.
    :param attention_layers: of self-attention between the items. With any, the policy runs in torch.
    :param scale_features: bring each to order one, by running statistics that all the items share
    :param feature_names: one for each of an item's features, under which a linear rule shows its weights

    Example::

        venv = vecmask.EnvPoolVecEnv("Knapsack-v1", n_envs=8, seed=0)
        model = vecmask.MaskablePPO(vecmask.SetPolicy, venv, n_steps=32).learn(256)
        print(model.policy.table.describe(model.observation_space))
    """

    @property
    def traits(self) -> "SetTraits":
        return SetTraits(self)

    def __init__(
        self,
        observation_space: spaces.Space,
        action_space: spaces.Space,
        lr_schedule: Schedule,
        net_arch: Sequence[int] = (32, 32),
        activation_fn: type[nn.Module] = nn.ReLU,
        item_keys: Sequence[str] | Mapping[str, int | None] | None = None,
        index_keys: Sequence[str] | Mapping[str, int] = (),
        context_keys: Sequence[str] | None = None,
        extra_actions: int = 0,
        pool_illegal: bool = False,
        attention_layers: int = 0,
        scale_features: bool = True,
        optimizer_class: type[torch.optim.Optimizer] = torch.optim.Adam,
        optimizer_kwargs: dict[str, Any] | None = None,
        feature_names: Sequence[str] | None = None,
    ) -> None:
        self._arguments = {
            "net_arch": net_arch,
            "activation_fn": activation_fn,
            "item_keys": item_keys,
            "index_keys": index_keys,
            "context_keys": context_keys,
            "extra_actions": extra_actions,
            "pool_illegal": pool_illegal,
            "attention_layers": attention_layers,
            "scale_features": scale_features,
            "optimizer_class": optimizer_class,
            "optimizer_kwargs": optimizer_kwargs,
            "feature_names": feature_names,
        }
        _check_net_arch(net_arch, attention_layers)
        super().__init__(
            observation_space, action_space, net_arch, activation_fn, optimizer_class, optimizer_kwargs
        )
        table = self.table = table_for(observation_space, action_space, self._arguments)
        self.gain = _GAIN_OF_A_RULE if self.is_linear else 1.0
        self.feature_names = list(feature_names or table.feature_names())
        self.pool_illegal = pool_illegal
        self.scale_features = scale_features
        n_context = sum(map(get_flattened_obs_dim, table.context.values()))
        per_index = (table.n_features + 1) * len(table.indices)
        self.item_scale = RunningScale(table.n_features, self.is_linear)
        self.context_scale = RunningScale(n_context, self.is_linear)
        self._build_net(
            lr_schedule,
            n_inputs=table.n_features + 1 + per_index,
            n_shared=1 + n_context + per_index,
            n_extra_actions=table.extra_actions,
            attention_layers=attention_layers,
        )

    def _get_constructor_parameters(self) -> dict[str, Any]:
        return super()._get_constructor_parameters() | self.table.as_arguments()

    def count_indices_from(self, firsts: Sequence[int]) -> None:
        """Set the number with which each index points at the first item, unless `index_keys` has said it."""
        if not isinstance(self._arguments["index_keys"], Mapping):
            pairs = zip(self.table.indices, firsts, strict=True)
            indices = tuple(index._replace(first=first) for index, first in pairs)
            self.table = replace(self.table, indices=indices)
            self._arguments["index_keys"] = {f"{key}.{position}": first for key, position, first in indices}

    def arguments_for_any_size(self, given: Mapping[str, Any]) -> dict[str, Any]:
        """Return these `policy_kwargs` with the parts that were found, unless a subclass names them."""
        arguments = dict(given)
        for name, keys in self.table.as_arguments().items():
            if name in given or self._arguments[name] is None:
                arguments[name] = keys
        return arguments

    # The net

    def logits_and_values(self, obs: Obs, action_masks: Any = None) -> tuple[Tensor, Tensor, Tensor]:
        """Without masks, every item counts as legal unless its row is all 0 or has a NaN."""
        items, context, legal, present = self._inputs(obs, action_masks)
        items = self.item_scale(items)
        count = items.shape[1]
        present = present[..., None]
        of_each = [items, legal[:, :count, None]]
        shared = [torch.ones_like(items[:, 0, :1]), self.context_scale(context)]
        for index in self.table.pointed_at(obs):
            is_target = (torch.arange(count, device=index.device) == index[:, None])[..., None]
            target, has_target = items.where(is_target, 0).sum(1), is_target.any(1)
            of_each += [(items - target[:, None]) * has_target[:, None], is_target]
            shared += [target, has_target]
        x, c = joined(of_each).where(present, 0), joined(shared)

        scores, extras, values = self._through_the_net(x, c, present)
        logits = joined([scores[..., 0], *extras])
        return (self.gain * logits).where(legal, ILLEGAL_LOGIT), legal, values

    def _inputs(self, obs: Obs, masks: Any) -> _Inputs:
        table, tensors = self.table, parts(obs)
        item_parts = _as_floats({key: tensors[key] for key in table.items})
        items = table.rows(item_parts.get(None, item_parts), torch)
        context: dict[Any, Any] = {None: items[:, 0, :0].float()}
        for key, space in table.context.items():
            part: Any = tensors[key]
            if not isinstance(space, spaces.Box):
                part = preprocess_obs(part, space, False)
            context[key] = part.reshape(items.shape[0], -1)
        is_filled = items.float().isfinite().all(2) & (items.float() != 0).any(2)
        if masks is None:
            legal = nn.functional.pad(is_filled, (0, table.extra_actions), value=True)
        else:
            legal = torch.as_tensor(self._as_tables(obs, masks), device=items.device)
            legal = legal.bool().reshape(items.shape[0], -1)
        present = legal[:, : items.shape[1]]
        if self.pool_illegal:
            present = present | is_filled
        return _Inputs(items, torch.cat(list(_as_floats(context).values()), -1), legal, present)

    def _as_tables(self, obs: Obs, masks: Any) -> Any:
        if self.table.n_dimensions == 1:
            return masks
        if isinstance(masks, Tensor):
            if masks.ndim > 2:  # A minibatch's tables, or those that ONNX traces, never pass through NumPy.
                return masks
            masks = masks.cpu().numpy()
        return as_tables(masks, self.table.grid(shapes_in(obs)))

    @torch.no_grad()
    def update_scaling(self, obs: Obs, action_masks: Any) -> None:
        """Take a batch into the running statistics. One-hot choices stay as they are."""
        if not self.scale_features:
            return
        items, context, _, present = self._inputs(obs_as_tensor(obs, self.device), action_masks)
        is_number: list[bool] = []
        for space in self.table.context.values():
            is_choice = isinstance(space, spaces.Discrete | spaces.MultiDiscrete)
            is_number += [not is_choice] * get_flattened_obs_dim(space)
        self.item_scale.update(items[present].cpu().numpy(), np.arange(self.table.n_features))
        self.context_scale.update(context.cpu().numpy(), np.flatnonzero(is_number))

    def _grid_of_actions(self, obs: Obs) -> tuple[int, ...] | None:
        if self.table.n_dimensions == 1:
            return None
        return self.table.grid(shapes_in(obs))

    def obs_to_tensor(self, observation: Obs) -> tuple[Obs, bool]:
        batch, is_batch = self.table.as_batch(observation)
        return map_leaves(partial(torch.tensor, device=self.device), batch), is_batch

    def predict(
        self,
        observation: Obs,
        state: Any = None,
        episode_start: Any = None,
        deterministic: bool = False,
        action_masks: Any = None,
    ) -> tuple[np.ndarray, Any]:
        self.set_training_mode(False)
        obs, is_batch = self.obs_to_tensor(observation)
        with torch.no_grad():
            actions = self._predict(obs, deterministic, action_masks).cpu().numpy()
        if not is_batch:
            actions = actions.squeeze(0)
        return actions, state


class SetTraits(ActorCriticTraits):
    """The answers for a `SetPolicy`, which takes any number of items and scales its own features."""

    policy: SetPolicy

    def greedy(self, obs: Obs, masks: Any) -> tuple[Tensor, Tensor]:
        logits, legal, _ = self.policy.logits_and_values(obs, masks)
        return self._greedy_of(logits, legal, masks)

    def greedy_with(
        self, obs: Obs, masks: Any, extras: Sequence[str]
    ) -> tuple[tuple[Tensor, Tensor], list[Tensor]]:
        """Run the net once: with its open axes, ONNX takes seconds to trace each pass."""
        if type(self.policy).predict_values is not SetPolicy.predict_values:
            return super().greedy_with(obs, masks, extras)
        logits, legal, values = self.policy.logits_and_values(obs, masks)
        answers = {"probabilities": self._probabilities_of(logits, legal, obs), "values": values[:, 0]}
        return self._greedy_of(logits, legal, masks), [answers[name] for name in extras]

    def _greedy_of(self, logits: Tensor, legal: Tensor, masks: Any) -> tuple[Tensor, Tensor]:
        item = logits.argmax(1)
        places: list[Tensor] = []
        for size in reversed(masks.shape[2:]):
            places.insert(0, item - item // size * size)
            item = item // size
        return torch.stack([item, *places], 1), legal.any(1, keepdim=True)

    def merits(self, obs: Obs, masks: Any, choices: Tensor) -> Tensor:
        return self.policy.get_distribution(obs, masks).log_prob(choices)

    def probabilities(self, obs: Obs, masks: Any, state: Any = None) -> Tensor:
        logits, legal, _ = self.policy.logits_and_values(obs, masks)
        return self._probabilities_of(logits, legal, obs)

    def _probabilities_of(self, logits: Tensor, legal: Tensor, obs: Obs) -> Tensor:
        probabilities = legal_softmax(logits.where(legal, -torch.inf))
        if self.policy.table.n_dimensions == 1:
            return probabilities
        return probabilities.reshape(-1, *self.policy.table.grid(shapes_in(obs)))

    @property
    def structure(self) -> ItemTable:
        return self.policy.table

    def linear_rule(self) -> LinearRule | None:
        policy = self.policy
        if not policy.is_linear or type(policy).logits_and_values is not SetPolicy.logits_and_values:
            return None
        (weights,), (constant,) = self._in_own_units(policy.action_net, policy.item_scale, ones_at=-1)
        extra_weights, extra_constants = np.zeros((0, 0)), np.zeros(0)
        if policy.extra_net is not None:
            extra_weights, extra_constants = self._in_own_units(policy.extra_net, policy.context_scale, 0)
        spreads = np.sqrt(policy.item_scale.moments[2])
        return LinearRule(
            policy.table, policy.feature_names, weights, spreads, extra_weights, extra_constants - constant
        )

    def _in_own_units(self, head: nn.Module, scale: RunningScale, ones_at: int) -> tuple[Any, Any]:
        """Return a head's weights and constants for unscaled features. Its input `ones_at` is always 1."""
        weights, bias = (
            self.policy.gain * part.detach().cpu().double().numpy() for part in head.parameters()
        )
        slopes, zeros = scale.lines()
        own_weights = np.delete(weights, ones_at, axis=1) * slopes
        return own_weights, bias + weights[:, ones_at] - own_weights @ zeros

    def as_batch(self, obs: Obs) -> tuple[Obs, bool]:
        return self.policy.table.as_batch(obs)

    def count(self, obs: Obs) -> int:
        return len(next(iter(parts(self.as_batch(obs)[0]).values())))

    def action_space_for(self, obs: Obs) -> spaces.Space:
        return self.policy.table.action_space(shapes_in(self.as_batch(obs)[0]))

    def open_axes(self) -> dict[Any, int]:
        table = self.policy.table
        axes = dict(table.ndims)  # A part that the net does not read may have any shape.
        axes.update(dict.fromkeys(table.context, 0))
        axes.update({key: part.n_axes for key, part in table.items.items()})
        return axes

    def arguments_for(
        self, observation_space: spaces.Space, action_space: spaces.Space, policy_kwargs: Mapping[str, Any]
    ) -> dict[str, Any]:
        reason = self.misfit(observation_space, action_space)
        if reason:
            what = f"only the number of items may differ from that of this SetPolicy's training: {reason}."
            fix = "Name its parts in item_keys and index_keys, and train anew."
            raise ConfigError(Problem("env", what, fix, code="spaces-differ"))
        return self.policy.arguments_for_any_size(policy_kwargs)

    def first_indices(
        self, env_parts: Mapping[Any, spaces.Space], env_starts: Sequence[int]
    ) -> list[int] | None:
        table = self.policy.table
        if not table.indices:
            return None
        first_action = 0
        if env_starts and table.n_dimensions == 1:
            first_action = env_starts[0]
        n_items = math.prod(self.layout.sizes) - table.extra_actions
        return table.first_indices(
            {**parts(self.policy.observation_space), **env_parts}, first_action, n_items
        )

    def count_indices_from(self, firsts: Sequence[int]) -> None:
        if self.policy.table.indices:
            self.policy.count_indices_from(firsts)

    def mask_getter(self, get_masks: Callable[[], Masks], obs: Obs) -> Callable[[], Masks]:
        get_tables = super().mask_getter(get_masks, obs)
        if not self.policy.item_scale.moments.any():  # The first rollout too needs features of order one.
            self.take_in(obs, get_tables())
        return get_tables

    def take_in(self, obs: Obs, masks: Masks) -> None:
        self.policy.update_scaling(obs, masks)

    def after_update(self, buffer: RolloutBuffer, rows: np.ndarray, seed: int) -> None:
        rows = np.random.default_rng(seed).permutation(rows)[:_ROWS_FOR_SCALING]
        tables = cast(Any, buffer).action_masks.reshape(-1, *self.layout.sizes)
        obs = with_rows(buffer.observations, self.policy.observation_space)
        self.take_in(take(obs, rows), tables[rows])


def _check_net_arch(net_arch: Any, attention_layers: int) -> None:
    if net_arch is None or isinstance(net_arch, Mapping):
        what = f"SetPolicy cannot take the net_arch {net_arch}: its actor and its critic share one encoder."
        fix = "Give a list of widths, such as [32, 32], or [] for a linear rule."
    elif attention_layers and (not net_arch or net_arch[-1] % ATTENTION_HEADS):
        what = f"SetPolicy cannot take the net_arch {net_arch} with attention_layers."
        fix = f"Give a list of widths whose last is a multiple of {ATTENTION_HEADS}."
    else:
        return
    raise ConfigError(Problem("policy_kwargs", what, fix, code="wrong-net-arch"))


def _as_floats(tensors: dict[Any, Tensor]) -> dict[Any, Tensor]:
    """Return them all in float64 if float32 would round any, and the device has that type."""
    dtype = torch.float32
    for tensor in tensors.values():
        if tensor.dtype != torch.float32 and tensor.dtype.itemsize >= 4 and not tensor.is_mps:
            dtype = torch.float64
    return {key: tensor.to(dtype) for key, tensor in tensors.items()}
