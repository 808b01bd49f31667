"""Observations as the rows that SB3's flattening extractors would make of them."""

import math
from typing import NamedTuple

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.preprocessing import is_image_space

from vecmask.nested import Obs, parts

_SMALLEST_LOOKUP = 48
"""Below this many states, multiplying by a one-hot row is quicker than looking up a row of weights."""


class _Part(NamedTuple):
    key: str | None
    shape: tuple[int, ...]
    columns: slice
    sizes: np.ndarray | None
    """Of each one-hot run, if the part is discrete."""
    first_columns: np.ndarray | None
    divisor: float


class Features:
    def __init__(self, space: spaces.Space, normalize_images: bool) -> None:
        self._parts: list[_Part] = []
        self.width = 0
        for key, part in parts(space).items():
            sizes = None
            if isinstance(part, spaces.Discrete | spaces.MultiDiscrete):
                sizes = np.ravel(part.n if isinstance(part, spaces.Discrete) else part.nvec).astype(np.intp)
            start = self.width
            self.width += math.prod(part.shape) if sizes is None else int(sizes.sum())
            divisor = 255.0 if normalize_images and is_image_space(part) else 1.0
            firsts = None if sizes is None else start + sizes.cumsum() - sizes
            self._parts.append(_Part(key, part.shape, slice(start, self.width), sizes, firsts, divisor))
        self.is_index = isinstance(space, spaces.Discrete) and self.width >= _SMALLEST_LOOKUP
        self._is_plain = isinstance(space, spaces.Box) and self._parts[0].divisor == 1

    def rows(self, obs: Obs) -> np.ndarray:
        """Float32 `(batch, width)`."""
        if self._is_plain:
            return obs.reshape(-1, self.width).astype(np.float32, copy=False)
        batch = len(obs if self._parts[0].key is None else obs[self._parts[0].key])
        out = np.empty((batch, self.width), np.float32)
        self.write(obs, out)
        return out

    def write(self, obs: Obs, out: np.ndarray) -> None:
        if self._is_plain:
            out[:, : self.width] = obs.reshape(len(out), -1)
            return
        for key, _, columns, _, first_columns, divisor in self._parts:
            values = (obs if key is None else obs[key]).reshape(len(out), -1)
            if first_columns is None:
                out[:, columns] = values if divisor == 1 else values / np.float32(divisor)
            else:
                out[:, columns] = 0
                out[np.arange(len(out))[:, None], values.astype(np.intp) + first_columns] = 1

    def check(self, obs: Obs) -> None:
        """A discrete value out of range would silently set another value's column."""
        for key, _, _, sizes, _, _ in self._parts:
            if sizes is not None:
                values = (obs if key is None else obs[key]).reshape(-1, len(sizes))
                if np.count_nonzero((values < 0) | (values >= sizes)):
                    raise ValueError(f"a discrete observation is outside 0 to {(sizes - 1).tolist()}.")

    def as_batch(self, obs: Obs) -> tuple[Obs, bool] | None:
        """One observation or several as a batch, and whether it was one. None if it has any other form."""
        if isinstance(obs, tuple) or isinstance(obs, dict) != (self._parts[0].key is not None):
            return None
        arrays, leading = {}, set()
        for key, shape, *_ in self._parts:
            array = np.asarray(obs if key is None else obs[key])
            if array.dtype.kind not in "biuf" or shape not in (array.shape, array.shape[1:]):
                return None
            leading.add(array.shape[: array.ndim - len(shape)])
            arrays[key] = array.reshape(-1, *shape)
        return (arrays.get(None, arrays), leading != {()}) if len(leading) == 1 else None
