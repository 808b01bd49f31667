"""The board in an observation, and the cell that each action is about. This module loads no torch."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
from gymnasium import spaces

from vecmask.errors import ConfigError, Problem
from vecmask.masks.discovery import KNOWN_NAMES
from vecmask.nested import Obs, parts

USUAL_ORDER = "row column kind"
ACTION_ORDERS = (
    USUAL_ORDER,
    "column row kind",
    "kind row column",
    "kind column row",
    "-row column kind",
    "column -row kind",
    "kind -row column",
    "kind column -row",
)
"""The axes of the actions, from the slowest to the fastest. With `-row` they count from the bottom."""

_MOST_EXTRA_ACTIONS = 3
"""Beyond so many, a remainder is more likely a sign that the actions are not laid out on the board."""
_MOST_KINDS_OF_PIECE = 16
_CLEARLY_BETTER = 0.9


@dataclass(frozen=True)
class Board:
    """Where the planes are, and how the actions lie on their cells.

    :param key: of the planes in a Dict observation, or None
    :param context: the other parts, without any mask
    :param n_kinds: the actions of each cell. With 0, there is one for each column.
    :param extra_actions: so many at the end are about no cell
    :param window: the side of the square round a cell that its net sees
    """

    key: str | None
    space: Any
    channels_first: bool
    context: Mapping[Any, spaces.Space]
    n_kinds: int = 1
    extra_actions: int = 0
    action_order: str = USUAL_ORDER
    window: int = 0

    @classmethod
    def find(
        cls,
        observation_space: spaces.Space,
        action_space: spaces.Space,
        board_key: str | None = None,
        channels_first: bool | None = None,
        extra_actions: int | None = None,
        action_order: str = USUAL_ORDER,
        window: int | None = None,
        **others: Any,
    ) -> Self:
        """Return the reading of the spaces with the fewest extra actions, and then the fewest planes."""
        if not isinstance(action_space, spaces.Discrete):
            what = f"BoardPolicy needs Discrete actions, and the env has {action_space}."
            raise _no_board(what, "Number them cell by cell, or use SetPolicy.")
        if action_order not in ACTION_ORDERS:
            what = f"BoardPolicy cannot take the action_order {action_order!r}."
            raise _no_board(what, f"Give one of: {', '.join(ACTION_ORDERS)}.")
        if window is not None and window % 2 == 0:
            raise _no_board(f"a window of {window} has no cell in its middle.", "Give an odd one.")
        by_key = {key: part for key, part in parts(observation_space).items() if key not in KNOWN_NAMES}
        boards: list[Self] = []
        for key, part in by_key.items():
            context = {other: space for other, space in by_key.items() if other != key}
            for is_first in (False, True):
                if len(part.shape or ()) in (2, 3) and board_key in (None, key):
                    board = cls(key, part, is_first, context, action_order=action_order)
                    if channels_first in (None, is_first):
                        boards += board._fitted_to(int(action_space.n), extra_actions)
        if not boards:
            what = (
                f"BoardPolicy finds no planes in {observation_space} with an action of {action_space} "
                "for each cell, each column, or each cell and kind."
            )
            raise _no_board(what, "Count any actions that follow those in extra_actions, or use MlpPolicy.")
        board = min(boards, key=lambda board: (board.extra_actions, board.n_features))
        return replace(board, window=window or board._usual_window())

    def _fitted_to(self, n_actions: int, extra_actions: int | None) -> Iterator[Self]:
        height, width = self.sides
        counts = range(_MOST_EXTRA_ACTIONS + 1) if extra_actions is None else [extra_actions]
        for count in counts:
            n_kinds, remainder = divmod(n_actions - count, height * width)
            if n_actions - count == width or (n_kinds > 0 and remainder == 0):
                yield replace(self, n_kinds=n_kinds, extra_actions=count)

    def _usual_window(self) -> int:
        """Return 7, or less where a cell has many planes or the board is small."""
        window = 3
        if self.n_features <= 24:
            window = 7 if self.n_features <= 8 else 5
        return min(window, 2 * max(self.sides) - 1)

    # The cells

    @property
    def sides(self) -> tuple[int, int]:
        """Its height and its width."""
        return self.space.shape[-2:] if self.channels_first else self.space.shape[:2]

    @cached_property
    def _pieces(self) -> list[int]:
        """The numbers that each get a plane, where the board is one table of a few whole numbers."""
        space = self.space
        if len(space.shape) == 3 or not isinstance(space, spaces.Box) or space.dtype.kind not in "iu":
            return []
        low, high = int(space.low.min()), int(space.high.max())
        if high - low > _MOST_KINDS_OF_PIECE:
            return []
        return [piece for piece in range(low, high + 1) if piece != 0]

    @cached_property
    def _unit(self) -> float:
        """The largest size of a whole number in the planes, by which they are all divided."""
        space = self.space
        if not isinstance(space, spaces.Box) or space.dtype.kind not in "iu":
            return 1.0
        largest = max(-float(space.low.min()), float(space.high.max()), 1.0)
        return largest if largest <= 255 else 1.0

    @property
    def n_features(self) -> int:
        return (len(self._pieces) or math.prod(self.space.shape) // math.prod(self.sides)) + 1

    def cells(self, obs: Obs, xp: Any = np) -> Any:
        """Return for a batch each cell's planes and whether they are all 0, which no place off the board is.

        :param xp: NumPy or torch
        """
        part = obs if self.key is None else obs[self.key]
        n_cells = math.prod(self.sides)
        n_planes = math.prod(self.space.shape) // n_cells
        if self.channels_first:
            planes = part.reshape(-1, n_planes, n_cells).swapaxes(1, 2)
        else:
            planes = part.reshape(-1, n_cells, n_planes)
        columns = [planes == piece for piece in self._pieces] or [planes / self._unit]
        columns.append(~(planes != 0).any(2)[..., None])
        return xp.concatenate([column * 1.0 for column in columns], 2)

    @cached_property
    def neighbours(self) -> np.ndarray:
        """For each cell, the numbers of those in its window. Off the board it is the number of cells."""
        n_cells = math.prod(self.sides)
        numbers = np.pad(np.arange(n_cells).reshape(self.sides), self.window // 2, constant_values=n_cells)
        windows = np.lib.stride_tricks.sliding_window_view(numbers, (self.window, self.window))
        return windows.reshape(n_cells, -1).astype(np.int64)

    # The actions

    @cached_property
    def actions(self) -> np.ndarray:
        """For each cell, the action of each kind. The cells of a column may share one."""
        height, width = self.sides
        if self.n_kinds == 0:
            return np.tile(np.arange(width, dtype=np.int64), height)[:, None].copy()
        sizes = {"row": height, "column": width, "kind": self.n_kinds}
        axes = self.action_order.replace("-", "").split()
        numbers = np.arange(height * width * self.n_kinds).reshape([sizes[axis] for axis in axes])
        numbers = numbers.transpose([axes.index(axis) for axis in sizes])
        if "-row" in self.action_order:
            numbers = numbers[::-1]
        return np.ascontiguousarray(numbers.reshape(height * width, -1), np.int64)

    @cached_property
    def sources(self) -> np.ndarray:
        """Each board action's places in the flattened `actions`. Its logit is their best score."""
        places = np.argsort(self.actions.ravel(), kind="stable").astype(np.int64)
        return places.reshape(self.actions.max() + 1, -1)

    def unexplained_variance(self, obs: Obs, masks: np.ndarray) -> float:
        """Fit whether a cell has a legal action to its own planes, and return 1 - R^2 over these positions.

        It is least where the actions lie on the cells in the right order.
        """
        cells = self.cells(obs).astype(float)
        has_moves = masks[:, self.actions].any(2).astype(float)
        # Less each cell's mean, so that what is the same in every position explains nothing.
        cells = (cells - cells.mean(0)).reshape(-1, self.n_features)
        has_moves = (has_moves - has_moves.mean(0)).ravel()
        errors = has_moves - cells @ np.linalg.lstsq(cells, has_moves)[0]
        return float((errors @ errors + 1e-9) / (has_moves @ has_moves + 1e-9))

    # As for a table of items

    n_dimensions = 1

    def grid(self, shapes: Any = None) -> tuple[int, ...]:
        return (math.prod(self.sides),)

    def describe(self) -> str:
        height, width = self.sides
        place = "" if self.key is None else f" in {self.key!r}"
        actions = {0: "an action for each column", 1: "an action for each cell"}
        text = actions.get(self.n_kinds, f"{self.n_kinds} actions for each cell")
        if self.extra_actions:
            text += f", and {self.extra_actions} more"
        return f"a board of {height} x {width}{place}, with {text}"

    def notes(self, observation_space: spaces.Space, policy_kwargs: Mapping[str, Any]) -> list[str]:
        return [
            f"BoardPolicy takes {self.describe()}. A cell sees the {self.window} x {self.window} round it."
        ]

    def misfit_of(self, observation_space: spaces.Space, action_space: spaces.Space) -> str | None:
        return "a BoardPolicy plays only on the board of its training"


def board_for(
    observation_space: spaces.Space, action_space: spaces.Space, policy_kwargs: Mapping[str, Any]
) -> Board:
    return Board.find(observation_space, action_space, **policy_kwargs)


def arguments_shown_by(
    observation_space: spaces.Space,
    action_space: spaces.Space,
    policy_kwargs: Mapping[str, Any],
    positions: Sequence[tuple[Obs, np.ndarray]],
) -> dict[str, Any]:
    """Return what some positions and their masks say of the order of actions, which no space tells."""
    usual = board_for(observation_space, action_space, policy_kwargs)
    if usual.n_kinds == 0:
        return {}
    obs: Any = np.array([parts(position)[usual.key] for position, _ in positions])
    if usual.key is not None:
        obs = {usual.key: obs}
    masks = np.array([mask for _, mask in positions])
    best: dict[str, Any] = {}
    least = _CLEARLY_BETTER * usual.unexplained_variance(obs, masks)
    for channels_first in (usual.channels_first, not usual.channels_first):
        for order in ACTION_ORDERS:
            arguments = {"board_key": usual.key, "channels_first": channels_first, "action_order": order}
            with suppress(ConfigError):
                board = board_for(observation_space, action_space, arguments | dict(policy_kwargs))
                unexplained = board.unexplained_variance(obs, masks)
                if unexplained < least:
                    best = arguments
                    least = unexplained - 1e-6
    return {name: value for name, value in best.items() if name != "board_key" and name not in policy_kwargs}


def _no_board(what: str, fix: str) -> ConfigError:
    return ConfigError(Problem("policy_kwargs", " ".join(what.split()), fix, code="no-board"))
