"""The table of items in an observation: which parts have a row for each action, and which are context."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate
from operator import mul
from typing import Any, NamedTuple, Self

import numpy as np
from gymnasium import spaces

from vecmask.errors import ConfigError, Problem, VecmaskError, did_you_mean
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
    """It holds nothing that depends on the number of items. A whole observation's key is None.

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
        """The arguments are `SetPolicy`'s. What they leave open and the shapes do not settle is refused."""
        found, sizes = parts(observation_space), _sizes_of_items(action_space, extra_actions)
        indices = tuple(_index(found, name, first) for name, first in _as_mapping(index_keys, 0).items())
        named, others = None, None
        if item_keys is not None:
            named = {
                _key(found, key, "item_keys"): axis for key, axis in _as_mapping(item_keys, None).items()
            }
        if context_keys is not None:
            others = [_key(found, key, "context_keys") for key in _as_mapping(context_keys, None)]
        taken = {*(index.key for index in indices), *(others or ())}
        shapes = {key: found[key].shape for key in named or found if named or key not in taken}
        items = _item_parts(shapes, sizes, named)
        if named is None and all(key in KNOWN_NAMES for key in items):
            rest = {key: shape for key, shape in shapes.items() if key not in items}
            what = f"finds a row for each action only in the mask {_name(next(iter(items)))}, and no features"
            raise _refusal(what, _fix_for_no_items(rest, sizes))
        for key in items if named is None else ():
            _check_is_no_list_of_indices(key, found[key], math.prod(sizes))
        if others is None:  # As context, a mask would tie the weights to the items' order and number.
            others = [key for key in found if key not in {*items, *taken, *KNOWN_NAMES}]
        ndims = {key: len(part.shape) for key, part in found.items()}
        return cls(items, indices, {key: found[key] for key in others}, extra_actions, len(sizes), ndims)

    @property
    def n_features(self) -> int:
        return sum(math.prod(part.features) for part in self.items.values())

    def as_arguments(self) -> dict[str, Any]:
        """For `find`, which then takes the same parts at any size."""
        return {
            "item_keys": {key: part.axis for key, part in self.items.items()},
            "context_keys": [*self.context],
        }

    def grid(self, shapes: Mapping[Any, Shape]) -> Shape:
        """How the items are laid out in one observation."""
        whole = [shapes[key][: part.n_axes] for key, part in self.items.items() if part.axis is None]
        along = {part.axis: shapes[key][0] for key, part in self.items.items() if part.axis is not None}
        longest = max(whole, key=len, default=())
        return tuple(along[axis] for axis in sorted(along)) if len(along) > len(longest) else tuple(longest)

    def action_space(self, shapes: Mapping[Any, Shape]) -> spaces.Space:
        grid = self.grid(shapes)
        if self.n_dimensions > 1:
            return spaces.MultiDiscrete(list(grid))
        return spaces.Discrete(math.prod(grid) + self.extra_actions)

    def misfit(self, shapes: Mapping[Any, Shape]) -> str | None:
        """How parts of these shapes differ from the table's, other than in the number of items."""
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
        found = parts(observation_space)
        shapes = {key: part.shape for key, part in found.items()}
        if reason := self.misfit(shapes):
            return reason
        for key, space in self.context.items():
            if _choices(found[key]) != _choices(space):
                return f"{_name(key)} is {found[key]}, but it is context, and was {space}"
        is_alike = _choices(action_space) == _choices(self.action_space(shapes))
        return None if is_alike else f"the actions {action_space} are not one for each of its items"

    def as_batch(self, obs: Obs) -> tuple[Obs, bool]:
        """One observation or several, of any number of items, as a batch; and whether it was one."""
        arrays = {key: np.asarray(part) for key, part in parts(obs).items() if key in self.ndims}
        first = next(iter(self.items))
        is_batch = first in arrays and arrays[first].ndim > self.ndims[first]
        arrays = {key: array if is_batch else array[None] for key, array in arrays.items()}
        for key, array in arrays.items():
            if array.ndim == self.ndims[key] == 1:  # A scalar of EnvPool's.
                arrays[key] = array[:, None]
        if reason := self.misfit(shapes_in(arrays)):
            raise VecmaskError(f"the observation does not fit this SetPolicy: {reason}.")
        return arrays.get(None, arrays), is_batch

    def rows(self, batch: Obs, xp: Any = np) -> Any:
        """`(observations, items, features)`. `xp` is NumPy or torch."""
        arrays, columns = parts(batch), []
        grid = self.grid(shapes_in(arrays))
        for key, (_, features, axis) in self.items.items():
            array, width = arrays[key], math.prod(features)
            if axis is not None:
                along = [size if own == axis else 1 for own, size in enumerate(grid)]
                array = xp.broadcast_to(array.reshape(-1, *along, width), (array.shape[0], *grid, width))
            columns.append(array.reshape(-1, math.prod(grid), width))
        return xp.concatenate(columns, axis=2) if len(columns) > 1 else columns[0]

    def pointed_at(self, batch: Obs) -> Iterator[Any]:
        """For each index, the item's number in each observation. One that is out of range is none."""
        for key, position, first in self.indices:
            yield batch[key].reshape(batch[key].shape[0], -1)[:, position] - first

    def first_indices(
        self, env_parts: Mapping[Any, spaces.Space], first_action: int, n_items: int
    ) -> list[int]:
        """Each index's `first`, once these parts of the env's have been adapted to count from 0.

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
        shapes = {key: part.shape for key, part in parts(observation_space).items()}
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


def notes_on_items(
    observation_space: spaces.Space, action_space: spaces.Space, policy_kwargs: Mapping[str, Any]
) -> list[str]:
    """Say what a `SetPolicy` would take of these spaces. Raises a ConfigError if it cannot take them."""
    names = ("item_keys", "index_keys", "context_keys", "extra_actions")
    arguments = {name: value for name, value in policy_kwargs.items() if name in names}
    table = ItemTable.find(observation_space, action_space, **arguments)
    return table.notes(observation_space, policy_kwargs)


def _may_be_an_index(space: Any, n_items: int) -> bool:
    if math.prod(space.shape or ()) != 1 or space.dtype.kind not in "iu":
        return False
    highest = space.n - 1 if isinstance(space, spaces.Discrete) else getattr(space, "high", None)
    return highest in (n_items - 1, n_items)


def shapes_of(observation_space: spaces.Space) -> dict[Any, Shape]:
    """Return the shape of each part of a space."""
    return {key: part.shape for key, part in parts(observation_space).items()}


def shapes_in(batch: Obs) -> dict[Any, Shape]:
    """Those of one observation's parts."""
    return {key: tuple(array.shape[1:]) for key, array in parts(batch).items()}


def _name(key: Any) -> str:
    return "the observation" if key is None else str(key)


def _refusal(what: str, fix: str) -> ConfigError:
    return ConfigError(Problem("policy_kwargs", f"SetPolicy {what}.", fix))


def _choices(space: spaces.Space) -> list[int]:
    sizes = space.n if isinstance(space, spaces.Discrete) else getattr(space, "nvec", ())
    return np.ravel(sizes).tolist()


def _entry(values: Any, space: spaces.Space, position: int) -> float:
    """Of a bound or a start, which may be one number for the whole space."""
    return np.broadcast_to(np.ravel(values), math.prod(space.shape or ()))[position].item()


def _as_mapping(keys: Any, value: Any) -> dict[Any, Any]:
    return (
        dict(keys)
        if isinstance(keys, Mapping)
        else dict.fromkeys([keys] if isinstance(keys, str) else keys, value)
    )


def _sizes_of_items(action_space: spaces.Space, extra_actions: int) -> Shape:
    if type(action_space) not in (spaces.Discrete, spaces.MultiDiscrete):
        what = f"picks an item, so its actions are Discrete or MultiDiscrete, not {action_space}"
        raise _refusal(what, "Leave policy out.")
    first, *others = _choices(action_space)
    if extra_actions and (others or not 0 < extra_actions < first):
        what = f"cannot take {extra_actions} extra_actions from {action_space}"
        raise _refusal(what, "They are the last actions of a Discrete space, after those of the items.")
    return first - extra_actions, *others


def _key(found: Mapping[Any, Any], key: Any, setting: str) -> Any:
    """A key that torch refuses, such as `items`, reaches a policy with an underscore after it."""
    own = next((own for own in (key, f"{key}_".replace(".", "_")) if own in found), key)
    if own not in found:
        fix = (
            "Leave it out: the observation is one array." if None in found else f"It has {', '.join(found)}."
        )
        raise _refusal(f"finds no part {key!r} for {setting}", did_you_mean(key, filter(None, found), fix))
    return own


def _index(found: Mapping[Any, Any], name: str, first: int) -> Index:
    key, _, position = (name, "", "") if name in found else str(name).rpartition(".")
    key, position = (key, position) if position.isdigit() else (name, "")
    key = _key(found, key, "index_keys")
    size = math.prod(found[key].shape)
    if not (int(position) < size if position.isdigit() else size == 1):
        fix = f"Name one of them, from {key}.0 to {key}.{size - 1}."
        raise _refusal(f"takes one number for an index, and {key} has {size}", fix)
    return Index(key, int(position or 0), first)


def _leading(shape: Shape, sizes: Shape) -> int:
    """How many of its axes make a row for each item. 0 if none do."""
    if len(sizes) > 1:
        return len(sizes) if shape[: len(sizes)] == sizes else 0
    products = list(accumulate(shape, mul))
    return products.index(sizes[0]) + 1 if sizes[0] in products else 0


def _item_parts(
    shapes: Mapping[Any, Shape], sizes: Shape, named: Mapping[Any, int | None] | None
) -> dict[Any, ItemPart]:
    axes = named or {}
    leading = {key: shape[: _leading(shape, sizes)] for key, shape in shapes.items() if axes.get(key) is None}
    grids = {grid: key for key, grid in leading.items() if len(grid) > 1}
    if len(grids) > 1:
        what = " and ".join(f"{grid} in {key}" for grid, key in grids.items())
        raise _refusal(f"finds its items laid out as {what}", "Name those that are items in item_keys.")
    grid, items = next(iter(grids), sizes), {}
    for key, shape in shapes.items():
        fitting = [
            axis for axis, size in enumerate(grid) if shape[:1] == (size,) and axes.get(key) in (None, axis)
        ]
        if leading.get(key):
            items[key] = ItemPart(len(leading[key]), shape[len(leading[key]) :])
        elif len(fitting) > 1 and (named or len(shape) > 1):
            fix = f"Give its axis, as in item_keys: {{{key}: 0}}, with null for a part that has them all."
            raise _refusal(f"cannot tell along which axis of the {grid} items the rows of {key} lie", fix)
        elif fitting and (named or len(shape) > 1):
            items[key] = ItemPart(1, shape[1:], fitting[0])
        elif named:
            what = f"needs a row for each of {grid} items in {_name(key)}, which has the shape {shape}"
            raise _refusal(what, _fix_for_no_items({key: shape}, sizes))
    covered = {part.axis for part in items.values()}
    if not (None in covered or len(covered) == len(grid)):
        found = ", ".join(f"{_name(key)} {shape}" for key, shape in shapes.items())
        what = f"needs a part whose leading axes give a row for each of {' x '.join(map(str, sizes))} actions"
        raise _refusal(f"{what}, and finds {found or 'none'}", _fix_for_no_items(shapes, sizes))
    return items


def _fix_for_no_items(shapes: Mapping[Any, Shape], sizes: Shape) -> str:
    counts = [count for shape in shapes.values() for count in accumulate(shape[:-1] or shape, mul)]
    if len(sizes) == 1 and (fewer := [count for count in counts if sizes[0] / 2 <= count < sizes[0]]):
        return (
            f"If the last {sizes[0] - max(fewer)} are no items, set extra_actions: {sizes[0] - max(fewer)}."
        )
    return f"Give the items' features the shape ({', '.join(map(str, sizes))}, F), or leave policy out."


def _check_is_no_list_of_indices(key: Any, space: spaces.Space, count: int) -> None:
    """A tour or a queue has as many entries as there are items, but entry i is not about item i."""
    if space.shape != (count,) or count < 3 or space.dtype.kind not in "iu" or key is None:  # type: ignore[union-attr]
        return
    low, high = (
        (space.low, space.high) if isinstance(space, spaces.Box) else (0, np.array(_choices(space) or 0) - 1)
    )
    if np.isin(low, (-1, 0)).all() and (high == count - 1).all():
        what = f"cannot tell whether {key} has a number for each item, or is a list of items' indices"
        raise _refusal(what, "Name the parts that have a row for each item in item_keys.")
