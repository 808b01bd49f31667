"""What a policy depends on in spaces and observations: shapes and whole numbers, but not bounds."""

from typing import Any, Protocol

import numpy as np
from gymnasium import spaces

from vecmask import nested
from vecmask.errors import VecmaskError, WorkerError, shown
from vecmask.masks.layout import ARRAY_SPACES
from vecmask.nested import Obs, map_leaves


class InvalidObservation(VecmaskError):
    """An observation would change if it were stored as its space says. The text follows "step() returned"."""

    fix = "Fix it, or observation_space."

    def as_failure(self, env_name: str, env_index: int | None, step: int, doing: str) -> WorkerError:
        """Return the error that says which call of which env gave the observation."""
        cause = f"{doing} returned {self}"
        return WorkerError(f"{env_name}, step {step}: {cause} {self.fix}", env_index, cause, doing)


class HasSpaces(Protocol):
    observation_space: spaces.Space
    action_space: spaces.Space


def same_shapes(first: HasSpaces, second: HasSpaces) -> bool:
    """Return whether one policy fits both: two envs, or an env and a model."""
    return _shapes_of(first) == _shapes_of(second)


def _shapes_of(holder: HasSpaces) -> Any:
    return map_leaves(_shape, (holder.observation_space, holder.action_space))


def _shape(space: spaces.Space) -> Any:
    if isinstance(space, spaces.Discrete):
        return [int(space.n)]
    if isinstance(space, spaces.MultiDiscrete):
        return space.nvec.ravel().tolist()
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
    """Return how a message names a part of an observation, such as `observation['board']`."""
    return "observation" + "".join(f"[{key!r}]" for key in path)


def check_fit(obs: Obs, space: spaces.Space, path: nested.Path = ()) -> None:
    """Raise InvalidObservation unless each array of the observation can be stored as its space says."""
    for inner, leaf in nested.leaves(space):
        if isinstance(leaf, ARRAY_SPACES):
            try:
                value = nested.at(obs, inner)
            except (KeyError, IndexError, TypeError):
                raise InvalidObservation(f"no {name_of(path + inner)}.") from None
            fitted(value, leaf.shape or (), leaf.dtype, path + inner)


def fitted(value: Any, shape: tuple[int, ...], dtype: Any, path: nested.Path = ()) -> np.ndarray:
    """Return the value as such an array, unless NumPy would have to repeat, cut or wrap a number."""
    if value is None:
        raise InvalidObservation(f"an {name_of(path)} None, but its space has the shape {shape}.")
    try:
        array = np.asarray(value)
        if array.dtype.kind not in "biuf":
            array = array.astype(float)
    except (ValueError, TypeError, RuntimeError):
        raise InvalidObservation(f"an {name_of(path)} that is no array of numbers: {shown(value)}.") from None
    if array.shape != shape and np.squeeze(array).shape != tuple(size for size in shape if size != 1):
        what = f"an {name_of(path)} of shape {array.shape}, but its space has the shape {shape}."
        raise InvalidObservation(what)
    if array.dtype != dtype and dtype.kind != "f":
        with np.errstate(invalid="ignore"):
            changed = array[array.astype(dtype) != array]
        if len(changed):
            what = f"an {name_of(path)} with {changed[0]:g} in it, but its space holds {dtype}."
            raise InvalidObservation(what)
    return array.reshape(shape)
