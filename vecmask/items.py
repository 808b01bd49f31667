"""The table of items in an observation: which parts have a row for each action, and which are context."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate
from operator import mul
from typing import Any, NamedTuple, Self

import numpy as np
from gymnasium import spaces

from vecmask.errors import ConfigError, Problem, VecmaskError, did_you_mean, shown
from vecmask.masks.discovery import KNOWN_NAMES
from vecmask.nested import Obs, parts

Shape = tuple[int, ...]


class ItemPart(NamedTuple):
    """A part with a row of `features` for each item; or, with an `axis`, for each place on that one."""

    n_axes: int
    features: Shape
    axis: int | None = None


class Index(NamedTuple):
    """The number at `position` in a part points at an item. `first` points at the first, and may be none."""

    key: Any
    position: int
    first: int


@dataclass(frozen=True)
class ItemTable:
    """The role of each part of an observation. Nothing in it depends on the number of items.

    An observation that is one array has the key None.

    :param context: by key, the spaces of the parts that are the same for all items
    :param n_dimensions: of the action. With several, the items lie on as many axes.
    """

    items: dict[Any, ItemPart]
    indices: tuple[Index, ...]
    context: dict[Any, spaces.Space]
    extra_actions: int
    n_dimensions: int
    ndims: dict[Any, int]

    @classmethod
    def find(
        cls,
        observation_space: spaces.Space,
        action_space: spaces.Space,
        item_keys: Sequence[Any] | Mapping[Any, int | None] | None = None,
        index_keys: Sequence[Any] | Mapping[Any, int] = (),
        context_keys: Sequence[Any] | None = None,
        extra_actions: int = 0,
    ) -> Self:
        """Take `SetPolicy`'s arguments. What they leave open and the shapes do not settle is refused."""
        by_key = parts(observation_space)
        sizes = _sizes_of_items(action_space, extra_actions)
        indices = tuple(_index(by_key, name, first) for name, first in _as_mapping(index_keys, 0).items())
        axes = None
        if item_keys is not None:
            axes = {
                _key(by_key, key, "item_keys"): axis for key, axis in _as_mapping(item_keys, None).items()
            }
        context = []
        if context_keys is not None:
            context = [_key(by_key, key, "context_keys") for key in _as_mapping(context_keys, None)]
        taken = {*(index.key for index in indices), *context}

        candidates = axes or [key for key in by_key if key not in taken]
        shapes = {key: by_key[key].shape for key in candidates}
        items = _item_parts(shapes, sizes, axes)
        if axes is None:
            _check_has_features(items, shapes, sizes)
            for key in items:
                _check_is_no_list_of_indices(key, by_key[key], math.prod(sizes))
        if context_keys is None:  # As context, a mask would tie the weights to the items' order and number.
            context = [key for key in by_key if key not in {*items, *taken, *KNOWN_NAMES}]
        ndims = {key: len(part.shape) for key, part in by_key.items()}
        return cls(items, indices, {key: by_key[key] for key in context}, extra_actions, len(sizes), ndims)

    @property
    def n_features(self) -> int:
        return sum(math.prod(part.features) for part in self.items.values())

    def feature_names(self) -> list[str]:
        """Return a name for each of an item's features, by its part and its place there."""
        names = []
        for key, part in self.items.items():
            prefix = "obs" if key is None else str(key)
            for place in np.ndindex(part.features):
                names.append(f"{prefix}[..., {', '.join(map(str, place))}]" if place else prefix)
        return names

    def as_arguments(self) -> dict[str, Any]:
        """Return the arguments with which `find` takes the same parts at any size."""
        return {
            "item_keys": {key: part.axis for key, part in self.items.items()},
            "context_keys": [*self.context],
        }

    def grid(self, shapes: Mapping[Any, Shape]) -> Shape:
        """Return how the items are laid out in one observation."""
        whole = [shapes[key][: part.n_axes] for key, part in self.items.items() if part.axis is None]
        along = {part.axis: shapes[key][0] for key, part in self.items.items() if part.axis is not None}
        longest = max(whole, key=len, default=())
        if len(along) > len(longest):
            return tuple(along[axis] for axis in sorted(along))
        return tuple(longest)

    def action_space(self, shapes: Mapping[Any, Shape]) -> spaces.Space:
        grid = self.grid(shapes)
        if self.n_dimensions > 1:
            return spaces.MultiDiscrete(list(grid))
        return spaces.Discrete(math.prod(grid) + self.extra_actions)

    def misfit(self, shapes: Mapping[Any, Shape]) -> str | None:
        """Say how parts of these shapes differ from the table's, other than in the number of items."""
        for key, ndim in self.ndims.items():
            if key not in shapes or len(shapes[key]) != ndim:
                return f"{_name(key)} is missing, or has another number of axes than {ndim}"
        grid = self.grid(shapes)
        for key, (n_axes, features, axis) in self.items.items():
            count = math.prod(grid) if axis is None else grid[axis]
            if shapes[key][n_axes:] != features or math.prod(shapes[key][:n_axes]) != count:
                return f"{_name(key)} is {shapes[key]}, where {count} rows of {features} were expected"
        for key, space in self.context.items():
            if shapes[key] != space.shape:
                return f"{_name(key)} is {shapes[key]}, but it is context, of the fixed shape {space.shape}"
        return None

    def misfit_of(self, observation_space: spaces.Space, action_space: spaces.Space) -> str | None:
        """Say how these spaces differ from the table's, other than in the number of items."""
        by_key, shapes = parts(observation_space), shapes_of(observation_space)
        reason = self.misfit(shapes)
        if reason:
            return reason
        for key, space in self.context.items():
            if _choices(by_key[key]) != _choices(space):
                return f"{_name(key)} is {by_key[key]}, but it is context, and was {space}"
        if _choices(action_space) != _choices(self.action_space(shapes)):
            return f"the actions {action_space} are not one for each of its items"
        return None

    def as_batch(self, obs: Obs) -> tuple[Obs, bool]:
        """Return one observation or several, of any number of items, as a batch; and whether it was one."""
        if type(obs) is np.ndarray and obs.ndim == self.ndims.get(None):
            n_axes, features, _ = self.items[None]
            if obs.shape[n_axes:] == features:  # The usual case. The rest takes thrice as long.
                return obs[None], False
        arrays = {key: np.asarray(part) for key, part in parts(obs).items() if key in self.ndims}
        first = next(iter(self.items))
        is_batch = first in arrays and arrays[first].ndim > self.ndims[first]
        if not is_batch:
            arrays = {key: array[None] for key, array in arrays.items()}
        for key, array in arrays.items():
            if array.ndim == self.ndims[key] == 1:  # A scalar of EnvPool's.
                arrays[key] = array[:, None]
        reason = self.misfit(shapes_in(arrays))
        if reason:
            raise VecmaskError(f"the observation does not fit this SetPolicy: {reason}.")
        return arrays.get(None, arrays), is_batch

    def rows(self, batch: Obs, xp: Any = np) -> Any:
        """Return the features as `(observations, items, features)`. `xp` is NumPy or torch."""
        arrays = parts(batch)
        grid = self.grid(shapes_in(arrays))
        columns = []
        for key, (_, features, axis) in self.items.items():
            array, width = arrays[key], math.prod(features)
            if axis is not None:
                along = [1] * len(grid)
                along[axis] = grid[axis]
                array = xp.broadcast_to(array.reshape(-1, *along, width), (array.shape[0], *grid, width))
            columns.append(array.reshape(-1, math.prod(grid), width))
        if len(columns) == 1:
            return columns[0]
        return xp.concatenate(columns, axis=2)

    def pointed_at(self, batch: Obs) -> Iterator[Any]:
        """Yield for each index the item's number in each observation. One that is out of range is none."""
        for key, position, first in self.indices:
            yield batch[key].reshape(batch[key].shape[0], -1)[:, position] - first

    def first_indices(
        self, env_parts: Mapping[Any, spaces.Space], first_action: int, n_items: int
    ) -> list[int]:
        """Return each index's `first`, once these parts of the env's have been adapted to count from 0.

        An index names an item as an action does, if its space holds all those numbers. Otherwise it counts
        from 0 or from its own start, whichever reaches every item.
        """
        firsts = []
        for key, position, _ in self.indices:
            space = env_parts[key]
            start = _entry(getattr(space, "start", 0), space, position)
            if isinstance(space, spaces.Box):
                low, high = _entry(space.low, space, position), _entry(space.high, space, position)
            else:
                low, high = start, start + _entry(_choices(space) or 2, space, position) - 1
            fitting = [first for first in (first_action, 0, start) if low <= first <= high - n_items + 1]
            firsts.append(int(next(iter(fitting), first_action) - start))
        return firsts

    def notes(self, observation_space: spaces.Space, policy_kwargs: Mapping[str, Any]) -> list[str]:
        """Say what has been taken, and which parts of the context may be more than that."""
        notes = [f"SetPolicy takes {self.describe(observation_space)}."]
        if "context_keys" in policy_kwargs:
            return notes
        grid = self.grid(shapes_of(observation_space))
        for key, space in self.context.items():
            if _may_be_an_index(space, math.prod(grid)):
                notes.append(f"If {key} is an item's index, name it in policy_kwargs: index_keys.")
            elif len(grid) > 1 and space.shape and space.shape[0] in grid:
                fix = "add it to policy_kwargs: item_keys"
                notes.append(f"If {key} has an entry for each place on an axis, {fix}.")
        return notes

    def describe(self, observation_space: spaces.Space) -> str:
        shapes = shapes_of(observation_space)
        names = {index.key: None for index in self.indices}
        lists = {
            "indices": [*names],
            "context": [*self.context],
            "left out": [key for key in shapes if key not in self.items | self.context | names],
        }
        text = f"{' x '.join(map(str, self.grid(shapes)))} items of {self.n_features} features"
        text += f" from {', '.join(map(_name, self.items))}"
        text += "".join(f"; {name}: {', '.join(map(_name, keys))}" for name, keys in lists.items() if keys)
        if self.extra_actions:
            text += f"; the last {self.extra_actions} of the actions are no items"
        return text


def table_for(
    observation_space: spaces.Space, action_space: spaces.Space, policy_kwargs: Mapping[str, Any]
) -> ItemTable:
    """Return the table that a `SetPolicy` would take with these arguments. Raises a ConfigError."""
    names = ("item_keys", "index_keys", "context_keys", "extra_actions")
    arguments = {name: value for name, value in policy_kwargs.items() if name in names}
    table = ItemTable.find(observation_space, action_space, **arguments)
    feature_names = policy_kwargs.get("feature_names")
    if feature_names is not None and not len(feature_names) == len(set(feature_names)) == table.n_features:
        what = f"takes {table.describe(observation_space)}, and has the feature_names {shown(feature_names)}"
        raise _refusal(what, "Give each feature a name of its own, in that order.", "wrong-feature-names")
    if table.indices and policy_kwargs.get("net_arch") in ([], ()):
        what = "with net_arch [] weighs each item's own features, and so cannot use index_keys"
        fix = "Make what matters a feature, such as the distance from the current city."
        raise _refusal(what, fix, "wrong-net-arch")
    return table


class LinearRule(NamedTuple):
    """Picks the legal action with the highest priority. All its weights are in the features' own units.

    :param weights: an item's priority is the sum of its features times these
    :param spreads: each feature's standard deviation in training
    :param extra_weights: a row for each extra action, over the flat context
    :param extra_constants: what each extra action's priority has besides
    """

    table: ItemTable
    names: Sequence[str]
    weights: np.ndarray
    spreads: np.ndarray
    extra_weights: np.ndarray
    extra_constants: np.ndarray

    def as_json(self) -> dict[str, float]:
        return dict(zip(self.names, self.weights.tolist(), strict=True))


def _may_be_an_index(space: Any, n_items: int) -> bool:
    if math.prod(space.shape or ()) != 1 or space.dtype.kind not in "iu":
        return False
    highest = space.n - 1 if isinstance(space, spaces.Discrete) else getattr(space, "high", None)
    return highest in (n_items - 1, n_items)


def shapes_of(observation_space: spaces.Space) -> dict[Any, Shape]:
    """Return the shape of each part of a space."""
    return {key: part.shape for key, part in parts(observation_space).items()}


def shapes_in(batch: Obs) -> dict[Any, Shape]:
    """Return the shape of each part of one observation of a batch."""
    return {key: tuple(array.shape[1:]) for key, array in parts(batch).items()}


def _name(key: Any) -> str:
    if key is None:
        return "the observation"
    return str(key)


def _refusal(what: str, fix: str, code: str) -> ConfigError:
    return ConfigError(Problem("policy_kwargs", f"SetPolicy {what}.", fix, code=code))


def _choices(space: spaces.Space) -> list[int]:
    sizes = space.n if isinstance(space, spaces.Discrete) else getattr(space, "nvec", ())
    return np.ravel(sizes).tolist()


def _entry(values: Any, space: spaces.Space, position: int) -> float:
    """Return one entry of a bound or a start, which may be one number for the whole space."""
    return np.broadcast_to(np.ravel(values), math.prod(space.shape or ()))[position].item()


def _as_mapping(keys: Any, value: Any) -> dict[Any, Any]:
    if isinstance(keys, Mapping):
        return dict(keys)
    if isinstance(keys, str):
        return {keys: value}
    return dict.fromkeys(keys, value)


def _sizes_of_items(action_space: spaces.Space, extra_actions: int) -> Shape:
    if type(action_space) not in (spaces.Discrete, spaces.MultiDiscrete):
        what = f"picks an item, so its actions are Discrete or MultiDiscrete, not {action_space}"
        raise _refusal(what, "Leave policy out.", "unsupported-actions")
    first, *others = _choices(action_space)
    if extra_actions and (others or not 0 < extra_actions < first):
        what = f"cannot take {extra_actions} extra_actions from {action_space}"
        fix = "They are the last actions of a Discrete space, after those of the items."
        raise _refusal(what, fix, "wrong-extra-actions")
    return first - extra_actions, *others


def _key(by_key: Mapping[Any, Any], key: Any, setting: str) -> Any:
    """A key that torch refuses, such as `items`, reaches a policy with an underscore after it."""
    for spelling in (key, f"{key}_".replace(".", "_")):
        if spelling in by_key:
            return spelling
    fix = "Leave it out: the observation is one array."
    if None not in by_key:
        fix = f"It has {', '.join(by_key)}."
    fix = did_you_mean(key, filter(None, by_key), fix)
    raise _refusal(f"finds no part {key!r} for {setting}", fix, "no-such-part")


def _index(by_key: Mapping[Any, Any], name: str, first: int) -> Index:
    """Read one of `index_keys`, such as "position" or "tour.0"."""
    key, _, position = str(name).rpartition(".")
    if name in by_key or not position.isdigit():
        key, position = name, ""
    key = _key(by_key, key, "index_keys")
    size = math.prod(by_key[key].shape)
    is_one_number = int(position) < size if position else size == 1
    if not is_one_number:
        fix = f"Name one of them, from {key}.0 to {key}.{size - 1}."
        raise _refusal(f"takes one number for an index, and {key} has {size}", fix, "ambiguous-items")
    return Index(key, int(position or 0), first)


def _leading(shape: Shape, sizes: Shape) -> int:
    """Return how many of a shape's axes make a row for each item, or 0 if none do."""
    products = list(accumulate(shape, mul))
    if len(sizes) > 1 and shape[: len(sizes)] == sizes:
        return len(sizes)
    if len(sizes) == 1 and sizes[0] in products:
        return products.index(sizes[0]) + 1
    return 0


def _item_parts(
    shapes: Mapping[Any, Shape], sizes: Shape, named: Mapping[Any, int | None] | None
) -> dict[Any, ItemPart]:
    """Return the parts that have a row for each item. If they were `named`, all of them must."""
    axes = named or {}
    leading = {key: shape[: _leading(shape, sizes)] for key, shape in shapes.items() if axes.get(key) is None}
    grids = {grid: key for key, grid in leading.items() if len(grid) > 1}
    if len(grids) > 1:
        what = " and ".join(f"{grid} in {key}" for grid, key in grids.items())
        fix = "Name those that are items in item_keys."
        raise _refusal(f"finds its items laid out as {what}", fix, "ambiguous-items")
    grid = next(iter(grids), sizes)
    items = {}
    for key, shape in shapes.items():
        fitting = [
            axis for axis, size in enumerate(grid) if shape[:1] == (size,) and axes.get(key) in (None, axis)
        ]
        if leading.get(key):
            items[key] = ItemPart(len(leading[key]), shape[len(leading[key]) :])
        elif len(fitting) > 1 and (named or len(shape) > 1):
            what = f"cannot tell along which axis of the {grid} items the rows of {key} lie"
            fix = f"Give its axis, as in item_keys: {{{key}: 0}}, with null for a part that has them all."
            raise _refusal(what, fix, "ambiguous-items")
        elif fitting and (named or len(shape) > 1):
            items[key] = ItemPart(1, shape[1:], fitting[0])
        elif named:
            what = f"needs a row for each of {grid} items in {_name(key)}, which has the shape {shape}"
            raise _no_items(what, {key: shape}, sizes)
    covered = {part.axis for part in items.values()}
    if not (None in covered or len(covered) == len(grid)):
        listed = ", ".join(f"{_name(key)} {shape}" for key, shape in shapes.items())
        what = f"needs a part whose leading axes give a row for each of {' x '.join(map(str, sizes))} actions"
        raise _no_items(f"{what}, and finds {listed or 'none'}", shapes, sizes)
    return items


def _no_items(what: str, shapes: Mapping[Any, Shape], sizes: Shape) -> ConfigError:
    fix = f"Give the items' features the shape ({', '.join(map(str, sizes))}, F), or leave policy out."
    counts = [count for shape in shapes.values() for count in accumulate(shape[:-1] or shape, mul)]
    fewer = [count for count in counts if sizes[0] / 2 <= count < sizes[0]]
    if len(sizes) == 1 and fewer:
        extra = sizes[0] - max(fewer)
        fix = f"If the last {extra} are no items, set extra_actions: {extra}."
    return _refusal(what, fix, "no-items")


def _check_has_features(items: Mapping[Any, ItemPart], shapes: Mapping[Any, Shape], sizes: Shape) -> None:
    if all(key in KNOWN_NAMES for key in items):
        what = f"finds a row for each action only in the mask {_name(next(iter(items)))}, and no features"
        raise _no_items(what, {key: shape for key, shape in shapes.items() if key not in items}, sizes)


def _check_is_no_list_of_indices(key: Any, space: Any, count: int) -> None:
    """A tour or a queue has as many entries as there are items, but entry i is not about item i."""
    if space.shape != (count,) or count < 3 or space.dtype.kind not in "iu" or key is None:
        return
    if isinstance(space, spaces.Box):
        low, high = space.low, space.high
    else:
        low, high = np.array(0), np.array(_choices(space) or 0) - 1
    if np.isin(low, (-1, 0)).all() and (high == count - 1).all():
        what = f"cannot tell whether {key} has a number for each item, or is a list of items' indices"
        raise _refusal(what, "Name the parts that have a row for each item in item_keys.", "ambiguous-items")
