"""What a policy depends on in spaces and observations: shapes and whole numbers, but not bounds."""

from typing import Any, Protocol

import numpy as np
from gymnasium import spaces

from vecmask import nested
from vecmask.errors import VecmaskError, shown
from vecmask.masks.layout import ARRAY_SPACES
from vecmask.nested import Obs, map_leaves


class InvalidObservation(VecmaskError):
    """An observation would change if it were stored as its space says. The text follows "step() returned"."""

    fix = "Fix it, or observation_space."


class HasSpaces(Protocol):
    observation_space: spaces.Space
    action_space: spaces.Space


def same_shapes(first: HasSpaces, second: HasSpaces) -> bool:
    """Whether one policy fits both: two envs, or an env and a model."""
    shapes = [map_leaves(_shape, (one.observation_space, one.action_space)) for one in (first, second)]
    return shapes[0] == shapes[1]


def _shape(space: spaces.Space) -> Any:
    if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        return np.ravel(space.n if isinstance(space, spaces.Discrete) else space.nvec).tolist()
    return space.shape


def signature(obs: Any) -> float:
    """Return one number that stands for an observation's numbers, to tell one instance from another.

    Unlike a hash, it moves little when a physics engine rounds otherwise.
    """
    total = 0.0
    for place, (_, leaf) in enumerate(nested.leaves(obs)):
        try:
            values = np.asarray(leaf, float).ravel()
        except (TypeError, ValueError):
            continue
        weights = np.sin(np.arange(1, values.size + 1) ** 1.5 + place)
        # On a log scale, so that one huge entry does not drown the others.
        with np.errstate(all="ignore"):
            total += float((np.arcsinh(np.nan_to_num(values, nan=-0.5)) * weights).sum())
    return total


def name_of(path: nested.Path) -> str:
    return "observation" + "".join(f"[{key!r}]" for key in path)


def check_fit(obs: Obs, space: spaces.Space, path: nested.Path = ()) -> None:
    """Raises InvalidObservation."""
    for inner, leaf in nested.leaves(space):
        if isinstance(leaf, ARRAY_SPACES):
            try:
                value = nested.at(obs, inner)
            except (KeyError, IndexError, TypeError):
                raise InvalidObservation(f"no {name_of(path + inner)}.") from None
            fitted(value, leaf.shape or (), leaf.dtype, path + inner)


def fitted(value: Any, shape: tuple[int, ...], dtype: Any, path: nested.Path = ()) -> np.ndarray:
    """`value` as such an array, unless NumPy would have to repeat, cut or wrap a number to make it one."""
    try:
        array = np.asarray(value)
        array = array if array.dtype.kind in "biuf" or value is None else array.astype(float)
    except (ValueError, TypeError, RuntimeError):
        raise InvalidObservation(f"an {name_of(path)} that is no array of numbers: {shown(value)}.") from None
    if value is None or (
        array.shape != shape and np.squeeze(array).shape != tuple(n for n in shape if n != 1)
    ):
        found = "None" if value is None else f"of shape {array.shape}"
        raise InvalidObservation(f"an {name_of(path)} {found}, but its space has the shape {shape}.")
    if array.dtype != dtype and dtype.kind != "f":
        with np.errstate(invalid="ignore"):
            changed = array[array.astype(dtype) != array]
        if len(changed):
            raise InvalidObservation(
                f"an {name_of(path)} with {changed[0]:g} in it, but its space holds {dtype}."
            )
    return array.reshape(shape)
