"""Judge what an env's `reset` and `step` return, by what training needs of them."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from gymnasium import spaces

from vecmask import nested
from vecmask.envs.shapes import InvalidObservation, check_fit, name_of
from vecmask.errors import VecmaskError, shown
from vecmask.masks.layout import ARRAY_SPACES

_RESET = "Return (observation, info)."
_STEP = "Return (observation, reward, terminated, truncated, info)."


class EnvApiError(VecmaskError):
    """An env has returned something that Gymnasium's API does not allow."""

    def __init__(self, what: str, fix: str) -> None:
        super().__init__(what, fix)
        self.what, self.fix = what, fix


def check_form(method: str, result: Any) -> None:
    """The tuple, and everything in it but the observation."""
    size, fix = (2, _RESET) if method == "reset" else (5, _STEP)
    if not isinstance(result, tuple | list) or len(result) != size:
        is_old = method == "reset" or (isinstance(result, tuple) and len(result) == 4)
        found = f"a tuple of {len(result)}" if isinstance(result, tuple) else f"one {type(result).__name__}"
        raise EnvApiError(f"{method}() returned {found}{', as the old Gym API did' if is_old else ''}.", fix)
    if method == "step":
        for name, value in zip(("terminated", "truncated"), result[2:4], strict=True):
            if isinstance(value, Mapping):
                raise EnvApiError(f"step() returned the info dict in the place of {name}.", fix)
            if value is not None and _one_number(value) is None:
                raise EnvApiError(f"step() returned {shown(value)} as {name}, not a bool.", fix)
        check_reward(result[1])
    if not isinstance(result[-1], Mapping):
        raise EnvApiError(f"{method}() returned {shown(result[-1])} as its info, not a dict.", fix)


def check_reward(value: Any) -> None:
    if (reward := _one_number(value)) is None:
        raise EnvApiError(f"step() returned {shown(value)} as its reward.", "Return one float.")
    if not np.isfinite(reward):
        raise EnvApiError(f"step() returned {_non_finite(reward)} as its reward.", "Return a finite number.")


def check_observation(method: str, obs: Any, space: spaces.Space, may_be_nonfinite: bool) -> None:
    fix = InvalidObservation.fix
    try:
        check_fit(obs, space)
    except InvalidObservation as error:
        raise EnvApiError(f"{method}() returned {error}", fix) from None
    for name, array, part in _arrays(obs, space):
        said = f"{method}() returned an {name}"
        if not may_be_nonfinite and len(bad := array[~np.isfinite(array)]):
            fix = "Return finite numbers. For padding that a policy drops, set allow_nonfinite_obs: true."
            raise EnvApiError(f"{said} with {_non_finite(bad[0])} in it.", fix)
        sizes = getattr(part, "nvec", part.n if isinstance(part, spaces.Discrete) else None)
        starts = getattr(part, "start", 0)
        if sizes is not None and ((array < starts) | (array >= starts + sizes)).any():
            raise EnvApiError(f"{said} of {shown(array.astype(int).tolist())}, which is not in {part}.", fix)


def out_of_bounds(obs: Any, space: spaces.Space) -> str:
    """A sentence about the first entry that is outside its Box, or nothing."""
    for name, array, part in _arrays(obs, space):
        if isinstance(part, spaces.Box):
            slack = 1e-5 * (1 + np.abs(array))
            for place in map(tuple, np.argwhere((array < part.low - slack) | (array > part.high + slack))):
                bounds = f"[{part.low[place]:g}, {part.high[place]:g}]"
                return f"{name}{[int(i) for i in place]} was {array[place]:g}, outside its bounds {bounds}."
    return ""


def same(first: Any, second: Any) -> bool:
    """Whether two observations agree, but for the rounding of a physics engine."""
    ours, theirs = (dict(nested.leaves(obs)) for obs in (first, second))
    return all(path in theirs and _are_close(leaf, theirs[path]) for path, leaf in ours.items())


def _are_close(first: Any, second: Any) -> bool:
    try:
        return np.shape(first) == np.shape(second) and np.allclose(first, second, 1e-3, 1e-3, equal_nan=True)
    except (TypeError, ValueError):
        return not isinstance(first, str) or first == second


def _arrays(obs: Any, space: spaces.Space) -> Iterator[tuple[str, np.ndarray, spaces.Space]]:
    """Each part of the observation that its space says is an array, with a name for messages."""
    for path, leaf in nested.leaves(space):
        if isinstance(leaf, ARRAY_SPACES):
            yield name_of(path), np.asarray(nested.at(obs, path), float).reshape(leaf.shape or ()), leaf


def _one_number(value: Any) -> float | None:
    try:
        return None if isinstance(value, str) else float(value)
    except (ValueError, TypeError, RuntimeError):
        return None


def _non_finite(number: float) -> str:
    return "NaN" if np.isnan(number) else "infinity"
