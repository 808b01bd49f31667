"""Nested observations and their spaces: dicts and tuples, to any depth, with arrays as the leaves."""

import copy
from collections.abc import Callable, Iterator, Mapping
from functools import reduce
from operator import getitem
from typing import Any, TypeAlias

import numpy as np
from gymnasium import spaces
from numpy import ndarray

Obs: TypeAlias = Any
"""An array, or a dict or tuple of `Obs`. In a batch, each array has a row for each env."""

Path: TypeAlias = tuple[Any, ...]
"""The keys and positions that lead to a leaf. It is empty for an observation that is not nested."""


def parts(tree: Any) -> dict[Any, Any]:
    """The top level of an observation or a space, by key or position. A leaf is one part, under None."""
    if isinstance(tree, Mapping):
        return dict(tree.items())
    return dict(enumerate(tree)) if isinstance(tree, tuple | spaces.Tuple) else {None: tree}


def leaves(tree: Any, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    """Each leaf of an observation or a space, with its path."""
    for key, part in parts(tree).items():
        yield from [(path, part)] if part is tree else leaves(part, (*path, key))


def at(tree: Any, path: Path) -> Any:
    return reduce(getitem, path, tree)


def map_leaves(function: Callable[..., Any], tree: Any, *others: Any) -> Obs:
    """`function` of each leaf of `tree` and the same leaves of `others`, nested as `tree` is."""
    if type(tree) is np.ndarray or not isinstance(tree, Mapping | tuple | spaces.Tuple):
        return function(tree, *others)
    mapped = {key: map_leaves(function, *(one[key] for one in (tree, *others))) for key in parts(tree)}
    return mapped if isinstance(tree, Mapping) else tuple(mapped.values())


def take(batch: Obs, rows: Any) -> Obs:
    """A copy of some rows of a batch, or of one."""

    def rows_of(array: Any) -> Any:
        some = array[rows]
        return some.copy() if isinstance(some, np.ndarray) and some.base is not None else some

    return map_leaves(rows_of, batch)


def with_rows(batch: Obs, space: spaces.Space) -> Obs:
    """A batch that may have several leading axes, such as steps and envs, with one."""
    return map_leaves(lambda leaf, array: array.reshape(-1, *leaf.shape), space, batch)


def put(batch: Obs, rows: Any, new: Obs) -> None:
    """Overwrite some rows of a batch, or one."""
    for path, array in [((), batch)] if type(batch) is np.ndarray else leaves(batch):
        array[rows] = at(new, path)


_IMMUTABLE = frozenset({bool, int, float, str, type(None), np.bool_, np.int64, np.float32, np.float64})


def snapshot(value: Any) -> Any:
    """A copy of an observation or an info that the env cannot change later. Quicker than `deepcopy`."""
    if (cls := type(value)) is dict:
        own = value.copy()
        for key, item in value.items():
            if (cls := type(item)) not in _IMMUTABLE:
                own[key] = item.copy() if cls is ndarray and not item.dtype.hasobject else snapshot(item)
        return own
    if cls is ndarray and not value.dtype.hasobject:
        return value.copy()
    return value if cls in _IMMUTABLE else copy.deepcopy(value)
