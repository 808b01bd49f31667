"""`opponent: self`: learn from every seat of a turn-based game.

An env has one slot, whose rows belong to whichever seat is to move. So a row's next one is not the row below
it, but that seat's next turn, and its reward is all that the seat has earned by then. Each seat thus has an
ordinary trajectory, whoever moves how often, and whether the players compete or not.
"""

from typing import Any

import numpy as np
from stable_baselines3.common.buffers import RolloutBuffer
from stable_baselines3.common.vec_env import VecNormalize

from vecmask.algos.rollout_buffers import arrays_of
from vecmask.backends.contract import Info
from vecmask.envs.infos import IS_CUT_OFF, MOVES_NEXT, TURN
from vecmask.nested import map_leaves

_UNKNOWN, _NOTHING = -2, -1
"""In the place of a next row. As indices, they are two rows of zeros below the values."""


class Turns:
    """Links each move to its seat's next one.

    A move whose seat has not come up again by the rollout's end waits for the next rollout. To drop it
    would keep just those last moves that end a game. So the buffer gains a first row for each seat.
    """

    def __init__(self, n_seats: int) -> None:
        self._n_seats = n_seats
        self.forget()

    def forget(self) -> None:
        """Give up the moves that wait, since the envs are about to be reset."""
        self._waiting: dict[int, dict[int, int]] = {}
        """By env and seat, the row of its last move, while that has had no reward."""
        self._carried: dict[str, Any] | None = None

    def begin(self, buffer: RolloutBuffer) -> None:
        shape = self._n_seats + buffer.buffer_size, buffer.n_envs
        self._rewards = np.zeros(shape, np.float32)
        self._next_rows = np.full(shape, _UNKNOWN)
        if self._carried is None:  # Or the last rollout was broken off.
            self.forget()
        self._arrived, self._carried = self._carried, None

    def take(self, step: int, env: int, info: Info, is_done: bool) -> None:
        """Take in one env's step."""
        waiting = self._waiting.setdefault(env, {})
        if TURN not in info:  # Its worker has been rebuilt.
            waiting.clear()
            return
        row = self._n_seats + step
        mover, payments = info[TURN]
        waiting[mover] = row
        for seat, reward, status in payments:
            last_move = waiting.pop(seat, None)
            if last_move is None:
                continue
            self._rewards[last_move, env] = reward
            if status == MOVES_NEXT and not is_done:
                self._next_rows[last_move, env] = row + 1
            elif status == IS_CUT_OFF:
                # The critic has never seen a seat off its turn, so the value of its last move stands in.
                self._next_rows[last_move, env] = last_move
            else:
                self._next_rows[last_move, env] = _NOTHING
        if is_done:
            self._next_rows[list(waiting.values()), env] = _NOTHING
            waiting.clear()

    def finish(self, buffer: Any, last_values: np.ndarray, normalizer: VecNormalize | None) -> None:
        """Give a full buffer the moves that have waited, each row's own reward, and the advantages."""
        arrays = arrays_of(buffer)
        arrived = self._arrived or map_leaves(lambda array: array[[0] * self._n_seats], arrays)
        arrays = map_leaves(lambda first, rest: np.concatenate([first, rest]), arrived, arrays)
        vars(buffer).update(arrays)
        buffer.buffer_size = buffer.pos = len(self._rewards)
        buffer.rewards = self._rewards if normalizer is None else normalizer.normalize_reward(self._rewards)
        buffer.valid = self._next_rows != _UNKNOWN
        with np.errstate(all="ignore"):  # A far reward's share underflows. The update checks its loss.
            buffer.advantages = self._advantages(buffer, last_values)
        buffer.returns = buffer.advantages + buffer.values

        rows = np.zeros((self._n_seats, buffer.n_envs), int)
        for env, waiting in self._waiting.items():
            for seat in waiting:
                rows[seat, env] = waiting[seat]
                waiting[seat] = seat
        self._carried = map_leaves(lambda array: array[rows, np.arange(buffer.n_envs)], arrays)

    def _advantages(self, buffer: Any, last_values: np.ndarray) -> np.ndarray:
        """Generalised advantage estimation along each seat's own moves. A move that waits has none yet."""
        envs = np.arange(buffer.n_envs)
        values = np.vstack([buffer.values, last_values.ravel(), np.zeros((2, buffer.n_envs))])
        deltas = buffer.rewards + buffer.gamma * values[self._next_rows, envs] - buffer.values
        deltas[~buffer.valid] = 0
        advantages = np.zeros_like(values)
        for row in reversed(range(len(deltas))):
            later = advantages[self._next_rows[row], envs]
            advantages[row] = deltas[row] + buffer.gamma * buffer.gae_lambda * later
        return advantages[: len(deltas)].astype(np.float32)
