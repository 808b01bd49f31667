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
    """Return the top level of an observation or a space, by key or position. A leaf is under None."""
    if isinstance(tree, Mapping):
        return dict(tree.items())
    if isinstance(tree, tuple | spaces.Tuple):
        return dict(enumerate(tree))
    return {None: tree}


def leaves(tree: Any, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    """Yield each leaf of an observation or a space, with its path."""
    for key, part in parts(tree).items():
        if part is tree:
            yield path, part
        else:
            yield from leaves(part, (*path, key))


def at(tree: Any, path: Path) -> Any:
    return reduce(getitem, path, tree)


def map_leaves(function: Callable[..., Any], tree: Any, *others: Any) -> Obs:
    """Apply a function to each leaf of `tree` and the same leaves of `others`, and nest the results."""
    if type(tree) is np.ndarray or not isinstance(tree, Mapping | tuple | spaces.Tuple):
        return function(tree, *others)
    mapped = {key: map_leaves(function, tree[key], *(other[key] for other in others)) for key in parts(tree)}
    if isinstance(tree, Mapping):
        return mapped
    return tuple(mapped.values())


def take(batch: Obs, rows: Any) -> Obs:
    """Return a copy of some rows of a batch, or of one."""

    def rows_of(array: Any) -> Any:
        some = array[rows]
        if isinstance(some, np.ndarray) and some.base is not None:
            return some.copy()
        return some

    return map_leaves(rows_of, batch)


def with_rows(batch: Obs, space: spaces.Space) -> Obs:
    """Flatten a batch's leading axes, such as steps and envs, into one."""
    return map_leaves(lambda leaf, array: array.reshape(-1, *leaf.shape), space, batch)


def put(batch: Obs, rows: Any, new: Obs) -> None:
    """Overwrite some rows of a batch, or one."""
    if type(batch) is np.ndarray:
        batch[rows] = new
        return
    for path, array in leaves(batch):
        array[rows] = at(new, path)


_IMMUTABLE = frozenset({bool, int, float, str, type(None), np.bool_, np.int64, np.float32, np.float64})


def snapshot(value: Any) -> Any:
    """Return a copy of an observation or an info that the env cannot change, quicker than `deepcopy`."""
    kind = type(value)
    if kind is dict:
        copied = value.copy()
        for key, item in value.items():
            kind = type(item)
            if kind is ndarray and not item.dtype.hasobject:  # Most infos have a mask, so spare the call.
                copied[key] = item.copy()
            elif kind not in _IMMUTABLE:
                copied[key] = snapshot(item)
        return copied
    if kind is ndarray and not value.dtype.hasobject:
        return value.copy()
    if kind in _IMMUTABLE:
        return value
    if kind is tuple:
        return tuple([snapshot(item) for item in value])
    return copy.deepcopy(value)
