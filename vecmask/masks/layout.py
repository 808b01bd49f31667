"""How the flags of a mask line up with an action space. The layout is sb3-contrib's."""

import math
from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import accumulate, pairwise
from operator import mul
from typing import Any

import numpy as np
from gymnasium import spaces

from vecmask import nested
from vecmask.masks.arrays import long_axes
from vecmask.masks.forms import MaskForm, Masks, form_of

MASKABLE_SPACES = (spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)
ARRAY_SPACES = (spaces.Box, *MASKABLE_SPACES)

MOST_COMBINATIONS = 2**20
"""In a table. Beyond that, a mask is asked for one dimension at a time."""


def is_maskable(space: spaces.Space) -> bool:
    """Whether the actions are discrete, or a Tuple or Dict of those."""
    return {isinstance(leaf, MASKABLE_SPACES) for _, leaf in nested.leaves(space)} == {True}


def has_choices(space: spaces.Space) -> bool:
    """Whether the actions are maskable but for any Box parts of a Tuple or Dict."""
    leaves = [leaf for _, leaf in nested.leaves(space)]
    return all(isinstance(leaf, ARRAY_SPACES) for leaf in leaves) and any(map(is_maskable, leaves))


class MixedActions(spaces.MultiDiscrete):
    """An action with Box parts, as a policy sees it: its choices, and then its reals from -1 to 1.

    `nvec` has the choices alone, so that its masks are those of any MultiDiscrete.
    """

    def __init__(self, nvec: Sequence[int], n_reals: int) -> None:
        super().__init__(list(nvec))
        self.n_reals = n_reals
        self._shape = (len(nvec) + n_reals,)
        self.dtype: Any = np.dtype(np.float32)

    def sample(self, mask: Any = None, probability: Any = None) -> Any:
        rng = self.np_random
        return np.hstack([rng.integers(self.nvec), rng.uniform(-1, 1, self.n_reals)], dtype=np.float32)

    def contains(self, x: Any) -> bool:
        choices = np.asarray(x)[: len(self.nvec)]
        return np.shape(x) == self.shape and bool(((choices >= 0) & (choices < self.nvec)).all())

    def __repr__(self) -> str:
        return f"MixedActions({self.nvec}, n_reals={self.n_reals})"


class MaskLayout:
    """One run of flags for each dimension of the action, end to end.

    That makes `n` flags for Discrete, `sum(nvec)` for MultiDiscrete and `2n` for MultiBinary. The `parts` of
    a Tuple or Dict follow one another, in the space's own order. Its Box parts have no flags.
    """

    def __init__(self, space: spaces.Space) -> None:
        self.space = space
        self.parts: dict[Any, MaskLayout] = {}
        self.n_reals: int = getattr(space, "n_reals", 0)
        if isinstance(space, spaces.Discrete):
            self.sizes, self.starts = [int(space.n)], [int(space.start)]
        elif isinstance(space, spaces.MultiDiscrete):
            self.sizes, self.starts = space.nvec.ravel().tolist(), space.start.ravel().tolist()
        elif isinstance(space, spaces.MultiBinary):
            bits = math.prod(space.shape)
            self.sizes, self.starts = [2] * bits, [0] * bits
        elif has_choices(space):
            self.parts = {
                key: MaskLayout(part) for key, part in nested.parts(space).items() if has_choices(part)
            }
            self.sizes = [size for part in self.parts.values() for size in part.sizes]
            self.starts = [start for part in self.parts.values() for start in part.starts]
            self.n_reals = sum(math.prod(leaf.shape) for _, leaf in nested.leaves(space)) - len(self.sizes)
        else:
            raise TypeError(f"{space} has no mask layout")
        self.width: int = sum(self.sizes)
        self.spans: list[tuple[int, int]] = list(pairwise(accumulate(self.sizes, initial=0)))

    @property
    def has_table(self) -> bool:
        return math.prod(self.sizes) <= MOST_COMBINATIONS

    @property
    def action_shape(self) -> tuple[int, ...]:
        """The shape in which an action has its choices: a grid's, or else flat."""
        shape = self.space.shape or ()
        if math.prod(shape) == len(self.sizes):
            return shape
        return (len(self.sizes),)

    def is_shape_of_flags(self, shape: tuple[int, ...]) -> bool:
        """Whether an array of this shape, read row by row, plainly has one flag for each action."""
        return _is_shape_of_flags(shape, tuple(self.sizes), self.action_shape)

    def empty_dimensions(self, flags: bytes) -> list[int]:
        """Return the dimensions for which a mask, one byte a flag, allows no value."""
        return [dim for dim, (low, high) in enumerate(self.spans) if flags.find(1, low, high) < 0]

    def leaf_columns(self) -> Iterator[tuple[nested.Path, spaces.Space, slice]]:
        """Yield each array of an action, with its path and its columns. The reals follow all the choices."""
        next_choice, next_real = 0, len(self.sizes)
        for path, leaf in nested.leaves(self.space):
            size = math.prod(leaf.shape or ())
            if isinstance(leaf, spaces.Box):
                yield path, leaf, slice(next_real, next_real + size)
                next_real += size
            else:
                yield path, leaf, slice(next_choice, next_choice + size)
                next_choice += size

    def actions(self, choices: np.ndarray) -> np.ndarray:
        """Return the space's own action for each row of `choices`, which count each dimension from 0.

        Any reals follow them, from -1 to 1. The actions of a Tuple or Dict come as an array of objects.
        """
        values = np.reshape(choices, (len(choices), -1)) + (self.starts + [0] * self.n_reals)
        if not self.parts:
            return _as_batch_of(self.space, values)
        arrays = (_as_batch_of(leaf, values[:, columns]) for _, leaf, columns in self.leaf_columns())
        batch = nested.map_leaves(lambda _: next(arrays), self.space)
        return np.fromiter((nested.take(batch, row) for row in range(len(values))), object)

    def choices(self, actions: Any) -> np.ndarray:
        """Undo `actions`, and leave out the reals."""
        if self.parts:
            actions = np.hstack(
                [_column(actions, path) for path, leaf in nested.leaves(self.space) if is_maskable(leaf)]
            )
        elif self.n_reals:
            actions = np.reshape(actions, (-1, len(self.sizes) + self.n_reals))[:, : len(self.sizes)]
        return np.reshape(actions, (-1, len(self.sizes))).astype(np.intp) - self.starts

    def with_reals(self, actions: Any) -> np.ndarray:
        """Undo `actions` for a Tuple or Dict."""
        boxes = [(path, box) for path, box in nested.leaves(self.space) if isinstance(box, spaces.Box)]
        reals = [2 * (_column(actions, path) - box.low.ravel()) / _span(box) - 1 for path, box in boxes]
        return np.hstack([self.choices(actions), *reals], dtype=np.float32 if reals else None)

    def form_of(self, masks: Masks) -> MaskForm:
        """Return a batch of masks for these actions as an object that can be asked."""
        return form_of(masks, self.sizes, self.starts)

    def form_of_one(self, mask: Masks) -> MaskForm:
        """Return one env's mask as a batch of one."""
        if isinstance(mask, np.ndarray):
            mask = mask[None]
        return self.form_of(mask)

    def allows(self, masks: Masks, actions: np.ndarray) -> np.ndarray:
        """Return for each row of `masks` whether that row's action is legal."""
        return self.form_of(masks).allows(self.choices(actions))

    def sample(self, mask: Masks, rng: np.random.Generator) -> Any:
        """Return a random action that one env's mask allows."""
        values: list[Any] = self.form_of_one(mask).sample(rng)
        if self.n_reals:
            values.extend(rng.uniform(-1, 1, self.n_reals))
        return self.actions(np.array([values]))[0]


@lru_cache(maxsize=256)
def _is_shape_of_flags(shape: tuple[int, ...], sizes: tuple[int, ...], action_shape: tuple[int, ...]) -> bool:
    width = sum(sizes)
    if math.prod(shape) != width:
        return False
    shape, action_shape = long_axes(shape), long_axes(action_shape)
    if len(shape) <= 1 or len(sizes) == 1:
        return True
    ends = set(accumulate(sizes))

    def holds_whole_dimensions(row_length: int) -> bool:
        return ends.issuperset(range(row_length, width, row_length))

    if len(action_shape) > 1:
        # The axes before the last must be the grid's own, or several of those joined.
        cell_counts = set(accumulate(action_shape, mul))
        return holds_whole_dimensions(shape[-1]) and cell_counts.issuperset(accumulate(shape[:-1], mul))
    if holds_whole_dimensions(shape[-1]):
        has_values_first = shape[0] < shape[-1] and holds_whole_dimensions(shape[0])
        return not has_values_first
    # A board for each dimension, such as "from" and "to".
    return shape[0] == len(sizes) and len(set(sizes)) == 1 and not holds_whole_dimensions(shape[0])


def _column(actions: Any, path: nested.Path) -> np.ndarray:
    return np.array([np.ravel(nested.at(action, path)) for action in actions])


def _span(box: spaces.Box) -> np.ndarray:
    return np.maximum(box.high.astype(float) - box.low, 1e-30).ravel()


def _as_batch_of(space: spaces.Space, values: np.ndarray) -> np.ndarray:
    if isinstance(space, spaces.Box):
        low, high = space.low.ravel(), space.high.ravel()
        values = np.clip(low + (values + 1) / 2 * _span(space), low, high)
        if space.dtype.kind != "f":
            values = values.round()
    return values.astype(space.dtype).reshape(len(values), *space.shape or ())
