"""The rows of a rollout that an update learns from, and their minibatches."""

from collections.abc import Iterator

import numpy as np
from stable_baselines3.common.buffers import RolloutBuffer

from vecmask.algos import internals


class ValidRows:
    """A full rollout buffer as an update reads it: in minibatches, without its invalid rows."""

    def __init__(self, buffer: RolloutBuffer, batch_size: int | None, join_lone_row: bool) -> None:
        self.buffer, self.size = buffer, buffer.buffer_size * buffer.n_envs
        # In SB3's order, env by env, so that one seed gives stock's minibatches.
        self.rows = np.flatnonzero(getattr(buffer, "valid", np.ones(self.size)).T)
        bounds = [*range(0, len(self.rows), batch_size or self.size), len(self.rows)]
        joins = join_lone_row and len(bounds) > 2 and bounds[-1] == bounds[-2] + 1
        self.bounds = np.delete(bounds, -2) if joins else np.array(bounds)
        self.is_as_stock = len(self.rows) == self.size and not joins
        self.values, self.returns = (
            array.ravel()[self.stored(self.rows)] for array in (buffer.values, buffer.returns)
        )

    def stored(self, rows: np.ndarray) -> np.ndarray:
        """Where these rows lie in the buffer's arrays, which go step by step until SB3 has flattened them."""
        env, step = np.divmod(rows, self.buffer.buffer_size)
        return rows if self.buffer.generator_ready else step * self.buffer.n_envs + env

    def shuffled(self) -> np.ndarray:
        return self.rows[np.random.permutation(len(self.rows))]

    def get(self, batch_size: int | None) -> Iterator[tuple]:
        return internals.minibatches(self.buffer, lambda: np.split(self.shuffled(), self.bounds[1:-1]))
