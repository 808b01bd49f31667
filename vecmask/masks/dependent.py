"""Masks under which a choice depends on the earlier ones, as a policy gets them.

A batch is bool `(rows, *nvec)`, a table of the legal combinations for each row; or else `NextMasks`.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import reduce
from typing import Any, TypeAlias

import numpy as np

from vecmask.errors import MaskError

Ask: TypeAlias = Callable[[tuple[int, ...]], np.ndarray]
"""From one env's earlier choices, which count from 0, to the flags of its next dimension."""

Apply: TypeAlias = Callable[[Callable[[Ask, Any], np.ndarray], dict[int, Any]], Sequence[np.ndarray]]
"""Calls `function(ask, argument)` beside each env that has an argument."""


class NextMasks:
    """Masks that are asked of the envs one dimension at a time. They hold until the envs step.

    `masks[i]` is env i's alone, and can be called as its `next_action_mask(chosen)`.
    """

    def __init__(self, apply: Apply, envs: Sequence[int], starts: Sequence[int]) -> None:
        self._apply, self._envs, self._starts = apply, envs, starts

    def __len__(self) -> int:
        return len(self._envs)

    def __iter__(self) -> Iterator["NextMasks"]:
        return map(self.__getitem__, range(len(self)))

    def __getitem__(self, rows: int | list[int]) -> "NextMasks":
        return NextMasks(self._apply, np.take(self._envs, rows).ravel().tolist(), self._starts)

    def __call__(self, chosen: Sequence[int] = ()) -> np.ndarray:
        return self.flags(np.subtract([chosen], self._starts[: len(chosen)]).astype(int))[0]

    def flags(self, chosen: np.ndarray) -> np.ndarray:
        """Those of the dimension that follows a row of choices for each env."""
        return np.array(self._apply(_ask, dict(zip(self._envs, map(tuple, chosen.tolist()), strict=True))))

    def after(self, chosen: np.ndarray) -> np.ndarray:
        """`flags`, for choices that were made under these masks, and so must lead somewhere."""
        flags = self.flags(chosen)
        for row in np.flatnonzero(~flags.any(1)).tolist():
            raise _dead_end(self._envs[row], chosen[row] + self._starts[: chosen.shape[1]])
        return flags

    def allows(self, choices: np.ndarray) -> np.ndarray:
        return np.array(self._apply(_allows, dict(zip(self._envs, choices.tolist(), strict=True))))

    def tables(self, sizes: Sequence[int]) -> np.ndarray:
        """It asks about every legal start of a combination."""
        tables = np.array(self._apply(_table, dict.fromkeys(self._envs, sizes)))
        for row, *chosen in np.argwhere(tables == _DEAD_END)[:1].tolist():
            depth = next(
                depth for depth in range(len(sizes)) if (tables[row, *chosen[:depth]] == _DEAD_END).all()
            )
            raise _dead_end(self._envs[row], np.add(chosen, self._starts)[:depth])
        return tables.astype(bool)


Masks: TypeAlias = np.ndarray | NextMasks

_DEAD_END = 2


def _dead_end(env_index: int, chosen: np.ndarray) -> MaskError:
    what = f"the choice {tuple(chosen.tolist())} is a dead end: no value of dimension {len(chosen)} is legal"
    fix = "Mask out each choice that cannot be completed to a legal action."
    return MaskError(f"env {env_index}: {what} after it. {fix}", env_index, fix=fix)


def _ask(ask: Ask, chosen: tuple[int, ...]) -> np.ndarray:
    return ask(chosen)


def _allows(ask: Ask, choices: Sequence[int]) -> Any:
    """The env is never asked what follows an illegal choice."""
    return all(one in ask(tuple(choices[:depth])).nonzero()[0] for depth, one in enumerate(choices))


def _table(ask: Ask, sizes: Sequence[int], chosen: tuple[int, ...] = ()) -> np.ndarray:
    flags, table = ask(chosen), np.zeros(sizes[len(chosen) :], np.uint8)
    for value in flags.nonzero()[0].tolist():
        table[value] = _table(ask, sizes, (*chosen, value)) if table.ndim > 1 else 1
    return table if flags.any() else table + _DEAD_END


def along_path(masks: Masks, choices: np.ndarray) -> np.ndarray:
    """The flags of each dimension, end to end, as a row of choices has met them."""
    depths, rows = range(choices.shape[1]), np.arange(len(choices))
    if isinstance(masks, NextMasks):
        return np.hstack([masks.flags(choices[:, :depth]) for depth in depths])
    if masks.ndim == 2:
        return masks
    left = (masks[rows, *choices[:, :depth].T] for depth in depths)
    return np.hstack([table.reshape(*table.shape[:2], -1).any(2) for table in left])


def as_tables(masks: Masks, sizes: Sequence[int]) -> np.ndarray:
    """Any masks as `(rows, *sizes)`. Flags for each dimension allow every combination of theirs."""
    if isinstance(masks, NextMasks):
        return masks.tables(sizes)
    if masks.ndim > 2 or len(sizes) == 1:
        return masks
    by_dimension = np.split(masks.astype(bool), np.cumsum(sizes)[:-1], axis=1)
    return reduce(lambda table, flags: np.einsum("n...,nk->n...k", table, flags), by_dimension)
