"""A `SetPolicy` or a `BoardPolicy` that picks actions, in the trainer or in a worker."""

import math
import threading
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces

from vecmask.boards import Board
from vecmask.errors import DivergedError
from vecmask.items import ItemTable, shapes_in
from vecmask.kernels.actor import Features, copy_rounded
from vecmask.kernels.arguments import ACTED, WITH_LOGITS
from vecmask.kernels.library import SETS, kernel
from vecmask.kernels.set_arguments import Items, Scale, SetActing, SetNet
from vecmask.masks.forms import Masks, as_tables
from vecmask.nested import Obs, parts


class Curve(NamedTuple):
    """A function in float64 that is straight between its knots, and level beyond them."""

    knots: np.ndarray
    heights: np.ndarray

    def at(self, values: np.ndarray) -> np.ndarray:
        return np.interp(values, self.knots, self.heights)


class ItemFeatures:
    """Observations as the kernels' `Items`. The curves are the policy's own dicts, by feature."""

    def __init__(
        self,
        table: ItemTable,
        pool_illegal: bool,
        item_curves: Mapping[int, Curve],
        context_curves: Mapping[int, Curve],
    ) -> None:
        self.table = table
        self.as_batch = table.as_batch
        self._pool_illegal = pool_illegal
        self._item_curves = item_curves
        self._context_curves = context_curves
        self._context = Features(spaces.Dict(list(table.context.items())))

    def count(self, obs: Obs) -> int:
        return len(parts(obs)[next(iter(self.table.items))])

    def room(self, n_rows: int, n_items: int) -> Items:
        masks = np.empty((n_rows, n_items + self.table.extra_actions), bool)
        return Items(
            table=np.empty((n_rows, n_items * self.table.n_features), np.float32),
            indices=np.empty((n_rows, len(self.table.indices)), np.int64),
            context=self._context.room(n_rows),
            masks=masks,
            present=masks.copy() if self._pool_illegal else masks,
            **dict.fromkeys(("neighbours", "actions", "sources"), np.zeros((0, 0), np.int64)),
        )

    def write(self, obs: Obs, masks: Masks | None, grid: tuple[int, ...], items: Items) -> None:
        table = self.table
        n_items = math.prod(grid)
        rows = items.table.reshape(len(items.table), n_items, -1)
        given = obs.reshape(rows.shape) if type(obs) is np.ndarray else table.rows(obs)
        copy_rounded(given, rows)
        if table.indices:
            for column, index in enumerate(table.pointed_at(obs)):
                items.indices[:, column] = index
        if table.context:
            self._context.write(obs, items.context)
            self._context.check(items.context)
        if masks is None or self._pool_illegal:
            items.present[:, :n_items] = np.isfinite(rows).all(2) & rows.any(2)
            items.present[:, n_items:] = True
        if masks is None:
            items.masks[...] = items.present
        else:
            if table.n_dimensions > 1:
                masks = as_tables(masks, grid)
            items.masks[...] = np.asarray(masks).reshape(items.masks.shape)
        if self._pool_illegal:
            items.present[...] |= items.masks
        for feature, curve in self._item_curves.items():
            copy_rounded(curve.at(given[..., feature]), rows[..., feature])
        for feature, curve in self._context_curves.items():
            column, key, position = self._context.number_at(feature)
            values = obs[key].reshape(len(rows), -1)[:, position]
            copy_rounded(curve.at(values), items.context.numbers[:, column])


class CellFeatures:
    """Observations of a board as the kernels' `Items`. It answers as `ItemFeatures` does."""

    def __init__(self, board: Board, observation_space: spaces.Space) -> None:
        self.table = board
        whole = Features(observation_space)
        self.as_batch = whole.as_batch
        self.count = whole.count
        self._context = Features(spaces.Dict(list(board.context.items())))

    def room(self, n_rows: int, n_items: int) -> Items:
        board = self.table
        n_cells = len(board.neighbours)
        return Items(
            table=np.zeros((n_rows, (n_cells + 1) * board.n_features), np.float32),
            indices=np.zeros((n_rows, 0), np.int64),
            context=self._context.room(n_rows),
            masks=np.ones((n_rows, len(board.sources) + board.extra_actions), bool),
            present=np.ones((n_rows, n_cells), bool),
            neighbours=board.neighbours,
            actions=board.actions,
            sources=board.sources,
        )

    def write(self, obs: Obs, masks: Masks | None, grid: tuple[int, ...], items: Items) -> None:
        rows = items.table.reshape(len(items.table), -1, self.table.n_features)
        copy_rounded(self.table.cells(obs), rows[:, :-1])
        if self.table.context:
            self._context.write(obs, items.context)
            self._context.check(items.context)
        items.masks[...] = True if masks is None else np.asarray(masks).reshape(items.masks.shape)


class CompiledSetActor:
    """Picks items. Like `CompiledActor`, it reads the layers' own memory, and a pickle is a copy.

    :param is_fixed: its weights will not change, so each call need not lay them out for the kernels anew
    :param gives_values: it returns the critic's values in the place of the actions
    """

    def __init__(
        self,
        features: ItemFeatures | CellFeatures,
        layers: Mapping[str, Any],
        scales: Mapping[str, Scale],
        gain: float,
        is_fixed: bool = False,
        gives_values: bool = False,
    ) -> None:
        self._is_fixed = is_fixed
        self._gives_values = gives_values
        self.features = features
        self.layers = layers
        self.scales = scales
        self.gain = gain
        self._room_for: object = None
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (
            self.features,
            self.layers,
            self.scales,
            self.gain,
            self._is_fixed,
            self._gives_values,
        )

    def fixed(self) -> "CompiledSetActor":
        """Return a quicker one, for as long as nothing is learnt."""
        return CompiledSetActor(self.features, self.layers, self.scales, self.gain, is_fixed=True)

    def __call__(self, obs: Obs, masks: Masks | None, seed: int, first_draw: int = 0) -> np.ndarray:
        features = self.features
        shapes = obs.shape if type(obs) is np.ndarray else [part.shape for part in obs.values()]
        with self._lock:
            if shapes != self._room_for:
                self._make_room(obs)
                self._room_for = shapes
            acting = self._acting
            features.write(obs, masks, self._grid, acting.items)
            if self._act(acting.address, seed, first_draw) != ACTED:
                raise DivergedError(f"the policy's output is NaN or infinite: {_cause(acting.items)}.")
            if self._is_fixed and acting.takes_weights:
                acting.takes_weights = False
            if self._gives_values:
                return acting.values.copy()
            if seed == WITH_LOGITS:
                return acting.logits.copy()
            if features.table.n_dimensions > 1:
                return np.stack(np.unravel_index(acting.choices, self._grid), 1)
            return acting.choices.copy()

    def _make_room(self, obs: Obs) -> None:
        features = self.features
        self._grid = features.table.grid(shapes_in(obs))
        n_rows = features.count(obs)
        items = features.room(n_rows, math.prod(self._grid))
        self._acting = SetActing(
            net=SetNet.of(
                self.layers, self.scales, self.gain, max(items.masks.shape[1], math.prod(self._grid))
            ),
            items=items,
            choices=np.zeros(n_rows, np.int64),
            logits=np.zeros(items.masks.shape, np.float32),
            values=np.zeros(n_rows if self._gives_values else 0, np.float32),
            takes_weights=True,
        )
        self._act = kernel("act_on_items", 3, SETS)


def _cause(items: Items) -> str:
    if not np.isfinite(items.context.numbers).all():
        return "so is a part of the observation's context"
    if not np.isfinite(items.table).all():
        return "so is the row of an item that is legal or pointed at"
    return "its weights are too large"
