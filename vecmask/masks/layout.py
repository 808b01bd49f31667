"""How the flags of a mask line up with an action space. The layout is sb3-contrib's."""

import math
from collections.abc import Iterator
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
from gymnasium import spaces

from vecmask import nested

MASKABLE_SPACES = (spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)
ARRAY_SPACES = (spaces.Box, *MASKABLE_SPACES)


def is_maskable(space: spaces.Space) -> bool:
    """Whether the actions are discrete, or a Tuple or Dict of those."""
    return {isinstance(leaf, MASKABLE_SPACES) for _, leaf in nested.leaves(space)} == {True}


class MaskLayout:
    """One run of flags for each dimension of the action, end to end.

    That makes `n` flags for Discrete, `sum(nvec)` for MultiDiscrete and `2n` for MultiBinary. The `parts` of
    a Tuple or Dict follow one another, in the space's own order.
    """

    def __init__(self, space: spaces.Space) -> None:
        self.space, self.parts = space, dict[Any, MaskLayout]()
        if isinstance(space, spaces.Discrete):
            self.sizes, self.starts = [int(space.n)], [int(space.start)]
        elif isinstance(space, spaces.MultiDiscrete):
            self.sizes, self.starts = space.nvec.ravel().tolist(), space.start.ravel().tolist()
        elif isinstance(space, spaces.MultiBinary):
            bits = math.prod(space.shape)
            self.sizes, self.starts = [2] * bits, [0] * bits
        elif is_maskable(space):
            self.parts = {key: MaskLayout(part) for key, part in nested.parts(space).items()}
            self.sizes = [size for part in self.parts.values() for size in part.sizes]
            self.starts = [start for part in self.parts.values() for start in part.starts]
        else:
            raise TypeError(f"{space} has no mask layout")
        self.width: int = sum(self.sizes)
        self.spans: list[tuple[int, int]] = list(pairwise(accumulate(self.sizes, initial=0)))

    def empty_dimensions(self, flags: bytes) -> list[int]:
        """The dimensions for which a mask, one byte a flag, allows no value."""
        return [dim for dim, (low, high) in enumerate(self.spans) if flags.find(1, low, high) < 0]

    def leaf_columns(self) -> Iterator[tuple[nested.Path, spaces.Space, slice]]:
        """Each array of an action, with its path and its dimensions."""
        end = 0
        for path, leaf in nested.leaves(self.space):
            yield path, leaf, slice(end, end := end + math.prod(leaf.shape or ()))

    def actions(self, choices: np.ndarray) -> np.ndarray:
        """The space's own action for each row of `choices`, which count each dimension from 0.

        Those of a Tuple or Dict come as an array of objects.
        """
        values = np.reshape(choices, (len(choices), -1)) + self.starts
        if not self.parts:
            return _as_batch_of(self.space, values)
        arrays = (_as_batch_of(leaf, values[:, columns]) for _, leaf, columns in self.leaf_columns())
        batch = nested.map_leaves(lambda _: next(arrays), self.space)
        return np.fromiter((nested.take(batch, row) for row in range(len(values))), object)

    def choices(self, actions: np.ndarray) -> np.ndarray:
        """The inverse of `actions`."""
        if self.parts:
            paths = [path for path, _ in nested.leaves(self.space)]
            actions = np.array([np.hstack([np.ravel(nested.at(one, p)) for p in paths]) for one in actions])
        return np.reshape(actions, (-1, len(self.sizes))).astype(np.intp) - self.starts

    def allows(self, masks: np.ndarray, actions: np.ndarray) -> np.ndarray:
        """For each row of `masks`, whether that row's action is legal."""
        values = self.choices(actions)
        in_range = (values >= 0) & (values < self.sizes)
        columns = values * in_range + [low for low, _ in self.spans]
        return (masks[np.arange(len(masks))[:, None], columns] & in_range).all(axis=1)

    def sample(self, mask: np.ndarray, rng: np.random.Generator) -> Any:
        """A legal action, drawn evenly."""
        legal = (mask[low:high].nonzero()[0] for low, high in self.spans)
        return self.actions(np.array([[values[rng.integers(len(values))] for values in legal]]))[0]


def _as_batch_of(space: spaces.Space, values: np.ndarray) -> np.ndarray:
    return values.astype(space.dtype).reshape(len(values), *space.shape or ())
