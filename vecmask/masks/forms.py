"""The forms in which masks reach a policy or a player, and what each of them can be asked.

A batch of masks travels as an array where it can: bool `(rows, width)` with the flags of each dimension end
to end, or bool `(rows, *nvec)` with a table of the legal combinations. `form_of` alone tells those apart.
A choice counts from 0 here, whatever the action space's `start`.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate, pairwise
from typing import Any, Self, TypeAlias

import numpy as np

from vecmask.errors import MaskError, shown


class MaskForm(ABC):
    """A mask for each of several rows.

    :param sizes: how many values each dimension of the action has
    :param starts: the env's own number for the first value of each
    """

    is_dependent = True
    """Whether what is legal in a dimension depends on the choices in the earlier ones."""

    def __init__(self, sizes: Sequence[int], starts: Sequence[int]) -> None:
        self.sizes, self.starts = sizes, starts

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def next(self, chosen: np.ndarray) -> np.ndarray:
        """Return the flags of the dimension that follows a row of legal choices, `(rows, depth)`."""

    @abstractmethod
    def allows(self, choices: np.ndarray) -> np.ndarray:
        """Return whether each row's choices make a legal action. They may be out of range."""

    @abstractmethod
    def tables(self) -> np.ndarray:
        """Return a flag for each combination, as `(rows, *sizes)`."""

    def sample(self, rng: np.random.Generator) -> list[int]:
        """Return legal choices for a batch of one. Each is drawn evenly, in its turn."""
        chosen: list[int] = []
        for _ in self.sizes:
            flags = self.next(np.array([chosen], int))[0]
            chosen.append(_one_of(flags.nonzero()[0], rng))
        return chosen

    def along_path(self, choices: np.ndarray) -> np.ndarray:
        """Return the flags of each dimension, end to end, as each row's choices have met them."""
        return np.hstack([self.next(choices[:, :depth]) for depth in range(len(self.sizes))])

    def what_is_legal(self) -> str:
        """Return the end of the sentence "it picked 3, ...", for a batch of one."""
        legal = np.argwhere(self.tables()[0]) + self.starts
        return f"and the mask allows only {shown(legal.tolist())}"

    def copy(self) -> Self:
        """Return masks that a rule may keep. A form offers no way to change it, and so is its own copy."""
        return self


Masks: TypeAlias = np.ndarray | MaskForm


def form_of(masks: Masks, sizes: Sequence[int], starts: Sequence[int] = ()) -> MaskForm:
    """Return a batch of masks as an object that can be asked. Only messages need `starts`."""
    if isinstance(masks, MaskForm):
        return masks
    if masks.ndim > 2:
        return TableMasks(masks, sizes, starts)
    return FlagMasks(masks, sizes, starts)


def as_tables(masks: Masks, sizes: Sequence[int]) -> np.ndarray:
    """Return any masks as `(rows, *sizes)`."""
    return form_of(masks, sizes).tables()


def are_dependent(masks: Masks) -> bool:
    """Whether a batch of masks is over combinations."""
    return form_of(masks, ()).is_dependent


def _one_of(legal: np.ndarray, rng: np.random.Generator) -> Any:
    return legal[rng.integers(len(legal))]


class FlagMasks(MaskForm):
    """Flags for each dimension, end to end. They allow every combination of their legal values."""

    is_dependent = False

    def __init__(self, flags: np.ndarray, sizes: Sequence[int], starts: Sequence[int]) -> None:
        super().__init__(sizes, starts)
        self.flags = flags

    def __len__(self) -> int:
        return len(self.flags)

    def next(self, chosen: np.ndarray) -> np.ndarray:
        depth = chosen.shape[1]
        first = sum(self.sizes[:depth])
        return self.flags[:, first : first + self.sizes[depth]]

    def allows(self, choices: np.ndarray) -> np.ndarray:
        if len(self.sizes) == 1:  # The usual case, at every step of an evaluation.
            column = choices[:, 0]
            in_range = (column >= 0) & (column < self.sizes[0])
            return self.flags[np.arange(len(column)), np.where(in_range, column, 0)] & in_range
        in_range = (choices >= 0) & (choices < self.sizes)
        columns = np.where(in_range, choices, 0) + list(accumulate(self.sizes[:-1], initial=0))
        rows = np.arange(len(self.flags))[:, None]
        return (self.flags[rows, columns] & in_range).all(axis=1)

    def tables(self) -> np.ndarray:
        if len(self.sizes) == 1:
            return self.flags
        tables, *others = np.split(self.flags.astype(bool), np.cumsum(self.sizes)[:-1], axis=1)
        for flags in others:
            tables = np.einsum("n...,nk->n...k", tables, flags)
        return tables

    def sample(self, rng: np.random.Generator) -> list[int]:
        if len(self.sizes) == 1:
            return [_one_of(self.flags[0].nonzero()[0], rng)]
        spans = pairwise(accumulate(self.sizes, initial=0))
        return [_one_of(self.flags[0, low:high].nonzero()[0], rng) for low, high in spans]

    def along_path(self, choices: np.ndarray) -> np.ndarray:
        return self.flags

    def what_is_legal(self) -> str:
        legal = np.flatnonzero(self.flags[0])
        if len(self.sizes) == 1:
            legal += self.starts[0]
        return f"and the mask allows only {shown(legal.tolist())}"


class TableMasks(MaskForm):
    """A flag for each combination, with an axis for each dimension."""

    def __init__(self, tables: np.ndarray, sizes: Sequence[int], starts: Sequence[int]) -> None:
        super().__init__(sizes, starts)
        self._tables = tables

    def __len__(self) -> int:
        return len(self._tables)

    def next(self, chosen: np.ndarray) -> np.ndarray:
        left = self._tables[np.arange(len(self)), *chosen.T]
        return left.reshape(*left.shape[:2], -1).any(2)

    def allows(self, choices: np.ndarray) -> np.ndarray:
        in_range = (choices >= 0) & (choices < self.sizes)
        return self._tables[np.arange(len(self)), *np.where(in_range, choices, 0).T] & in_range.all(axis=1)

    def tables(self) -> np.ndarray:
        return self._tables

    def sample(self, rng: np.random.Generator) -> list[int]:
        """Each legal combination is as likely as any other."""
        return _one_of(np.argwhere(self._tables[0]), rng).tolist()


Ask: TypeAlias = Callable[[tuple[int, ...]], np.ndarray]
"""From one env's earlier choices to the flags of its next dimension."""

Apply: TypeAlias = Callable[[Callable[[Ask, Any], np.ndarray], dict[int, Any]], Sequence[np.ndarray]]
"""Calls `function(ask, argument)` beside each env that has an argument."""

_DEAD_END = 2
"""In a table that is being built, the mark of all that would follow a choice that leads nowhere."""


class NextMasks(MaskForm):
    """Masks that are asked of the envs one dimension at a time. They hold until the envs step.

    `masks[i]` is env i's alone, and can be called as its `next_action_mask(chosen)`.
    """

    def __init__(
        self, apply: Apply, envs: Sequence[int], starts: Sequence[int], sizes: Sequence[int]
    ) -> None:
        super().__init__(sizes, starts)
        self._apply, self._envs = apply, envs

    def __len__(self) -> int:
        return len(self._envs)

    def __iter__(self) -> Iterator["NextMasks"]:
        return map(self.__getitem__, range(len(self)))

    def __getitem__(self, rows: int | list[int]) -> "NextMasks":
        return NextMasks(self._apply, np.take(self._envs, rows).ravel().tolist(), self.starts, self.sizes)

    def __call__(self, chosen: Sequence[int] = ()) -> np.ndarray:
        return self._flags(np.subtract([chosen], self.starts[: len(chosen)]).astype(int))[0]

    def _flags(self, chosen: np.ndarray) -> np.ndarray:
        return np.array(self._apply(_ask, dict(zip(self._envs, map(tuple, chosen.tolist()), strict=True))))

    def next(self, chosen: np.ndarray) -> np.ndarray:
        flags = self._flags(chosen)
        dead_ends = np.flatnonzero(~flags.any(1))
        if dead_ends.size:
            raise self._dead_end(dead_ends[0], chosen[dead_ends[0]])
        return flags

    def allows(self, choices: np.ndarray) -> np.ndarray:
        return np.array(self._apply(_allows, dict(zip(self._envs, choices.tolist(), strict=True))))

    def tables(self) -> np.ndarray:
        """The envs are asked about every legal start of a combination."""
        tables = np.array(self._apply(_table, dict.fromkeys(self._envs, self.sizes)))
        dead_ends = np.argwhere(tables == _DEAD_END)
        if len(dead_ends):
            row, *choices = dead_ends[0].tolist()
            depth = 0
            while not (tables[row, *choices[:depth]] == _DEAD_END).all():
                depth += 1
            raise self._dead_end(row, np.array(choices[:depth], int))
        return tables.astype(bool)

    def what_is_legal(self) -> str:
        return "which next_action_mask does not allow"

    def _dead_end(self, row: int, chosen: np.ndarray) -> MaskError:
        env_index, depth = self._envs[row], len(chosen)
        values = tuple((chosen + self.starts[:depth]).tolist())
        what = f"the choice {values} is a dead end: no value of dimension {depth} is legal after it."
        fix = "Mask out each choice that cannot be completed to a legal action."
        return MaskError(f"env {env_index}: {what} {fix}", env_index, fix=fix)


# These run beside each env, which may be in a worker.


def _ask(ask: Ask, chosen: tuple[int, ...]) -> np.ndarray:
    return ask(chosen)


def _allows(ask: Ask, choices: Sequence[int]) -> Any:
    """The env is never asked what follows an illegal choice."""
    return all(choice in ask(tuple(choices[:depth])).nonzero()[0] for depth, choice in enumerate(choices))


def _table(ask: Ask, sizes: Sequence[int], chosen: tuple[int, ...] = ()) -> np.ndarray:
    flags = ask(chosen)
    table = np.zeros(sizes[len(chosen) :], np.uint8)
    if not flags.any():
        return table + _DEAD_END
    if table.ndim == 1:
        return flags.astype(np.uint8)
    for value in flags.nonzero()[0].tolist():
        table[value] = _table(ask, sizes, (*chosen, value))
    return table
