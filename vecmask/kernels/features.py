"""Observations as the kernels' `Inputs`, which stand for the rows that SB3's flattening extractors make."""

import math
from collections.abc import Collection
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces

from vecmask.errors import OutOfRangeError
from vecmask.kernels.arguments import Inputs
from vecmask.nested import Obs, parts

_FEATURES_PER_LOOKUP = 48
"""Below this many features for each choice, multiplying by a one-hot row is quicker than looking it up."""


class _Part(NamedTuple):
    key: Any
    shape: tuple[int, ...]
    is_choice: bool
    columns: slice
    """Among the choices, or else among the numbers."""
    is_image: bool


def copy_rounded(source: np.ndarray, target: np.ndarray) -> None:
    """As torch converts to float32, whatever `np.seterr` says. It costs nothing until NumPy objects."""
    try:
        target[...] = source
    except (FloatingPointError, RuntimeWarning):
        with np.errstate(all="ignore"):
            target[...] = source


class Features:
    """:param images: the keys of the parts that are divided by 255. A whole observation's key is None."""

    def __init__(self, space: spaces.Space, images: Collection[Any] = ()) -> None:
        self._parts: list[_Part] = []
        numbers: list[int] = []
        firsts: list[int] = []
        sizes: list[int] = []
        self.width = 0
        for key, part in parts(space).items():
            is_choice, count = isinstance(part, spaces.Discrete | spaces.MultiDiscrete), math.prod(part.shape)
            start = len(sizes if is_choice else numbers)
            self._parts.append(_Part(key, part.shape, is_choice, slice(start, start + count), key in images))
            if is_choice:
                for size in np.ravel(part.n if isinstance(part, spaces.Discrete) else part.nvec).tolist():
                    firsts.append(self.width)
                    sizes.append(size)
                    self.width += size
            else:
                numbers += range(self.width, self.width + count)
                self.width += count
        self._numbers, self._firsts, self._sizes = (
            np.array(one, np.int64) for one in (numbers, firsts, sizes)
        )
        self._limits = self._sizes.view(np.uint64)  # Unsigned, a negative choice is a large one.

    def room(self, n_rows: int) -> Inputs:
        return Inputs(
            numbers=np.empty((n_rows, len(self._numbers)), np.float32),
            number_features=self._numbers,
            choices=np.empty((n_rows, len(self._sizes)), np.int64),
            first_features=self._firsts,
            sizes=self._sizes,
            width=self.width,
            is_sparse=not len(self._numbers) and self.width >= _FEATURES_PER_LOOKUP * len(self._sizes),
        )

    def count(self, obs: Obs) -> int:
        """The rows of a batch."""
        return len(obs if type(obs) is np.ndarray else obs[self._parts[0].key])

    def write(self, obs: Obs, inputs: Inputs) -> None:
        """`obs` has as many rows as `inputs`, on any number of leading axes."""
        for key, _, is_choice, columns, is_image in self._parts:
            target = inputs.choices if is_choice else inputs.numbers
            if key is not None:
                target = target[:, columns]
            copy_rounded((obs if key is None else obs[key]).reshape(target.shape), target)
            if is_image:
                target /= 255

    def number_at(self, feature: int) -> tuple[int, Any, int]:
        """A feature's column among the numbers, the key of its part, and its position in that part."""
        column = int(np.searchsorted(self._numbers, feature))
        part = next(part for part in self._parts if not part.is_choice and column < part.columns.stop)
        return column, part.key, column - part.columns.start

    def check(self, inputs: Inputs) -> None:
        """For a choice that is out of range, a kernel would use memory that is not its own."""
        if self._sizes.size and np.count_nonzero(outside := inputs.choices.view(np.uint64) >= self._limits):
            row, column = np.argwhere(outside)[0]
            key = next(part.key for part in self._parts if part.is_choice and column < part.columns.stop)
            raise OutOfRangeError(
                f"a discrete observation{'' if key is None else [key]} is {inputs.choices[row, column]}, "
                f"which is outside 0 to {self._sizes[column] - 1}. Widen observation_space, or fix the env."
            )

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
