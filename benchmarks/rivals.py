"""A fixed opponent for Connect Four."""

import numpy as np


class OneMoveAhead:
    """Takes each win and blocks each loss that is one move away, and otherwise plays at random."""

    def __init__(self, agent, rng):
        self.rng = rng

    def __call__(self, obs, mask):
        board, legal = obs["observation"], np.flatnonzero(mask)
        for stones in (board[..., 0], board[..., 1]):
            for column in legal:
                if _makes_four(stones, np.flatnonzero(board[:, column].sum(1) == 0)[-1], column):
                    return column
        return self.rng.choice(legal)


def _makes_four(stones, row, column):
    def run(down, right):
        y, x, length = row + down, column + right, 0
        while 0 <= y < 6 and 0 <= x < 7 and stones[y, x]:
            y, x, length = y + down, x + right, length + 1
        return length

    return any(
        run(down, right) + run(-down, -right) >= 3 for down, right in ((0, 1), (1, 0), (1, 1), (1, -1))
    )
