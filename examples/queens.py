"""Put as many queens as will fit on a board with holes, so that none attacks another.

python train.py --algo ppo_mask --env examples.queens:Queens -params policy:BoardPolicy
"""

from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces


class Queens(gym.Env):
    """An action puts a queen on a free cell, and earns 1. The planes are the queens, and the free cells."""

    def __init__(self, size: int = 7, holes: float = 0.3) -> None:
        self.holes = holes
        self.rows, self.columns = np.indices((size, size))
        self.observation_space = spaces.Box(0, 1, (size, size, 2), np.int8)
        self.action_space = spaces.Discrete(size * size)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        self.free = self.np_random.random(self.rows.shape) > self.holes
        self.free[0, 0] = True
        self.queens = np.zeros_like(self.free)
        return self._observe(), {}

    def _observe(self) -> np.ndarray:
        return np.stack([self.queens, self.free], 2).astype(np.int8)

    def action_masks(self) -> np.ndarray:
        return self.free.ravel()

    def step(self, action: Any) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        row, column = divmod(int(action), len(self.free))
        down, across = abs(self.rows - row), abs(self.columns - column)
        self.queens[row, column] = True
        self.free = self.free & (down > 0) & (across > 0) & (down != across)
        return self._observe(), 1.0, not self.free.any(), False, {}
