"""Rollout buffers that keep each step's whole table of legal combinations.

Model files name these classes by this module's path, so they stay here.
"""

import math
from typing import Any

import numpy as np
from gymnasium import spaces
from sb3_contrib.common.maskable.buffers import MaskableDictRolloutBuffer, MaskableRolloutBuffer
from stable_baselines3.common.buffers import RolloutBuffer

from vecmask.masks.layout import MaskLayout


class _KeepsTables(RolloutBuffer):
    """A policy that pools over all the legal combinations has observations larger than their table."""

    def reset(self) -> None:
        super().reset()
        self.mask_dims = math.prod(MaskLayout(self.action_space).sizes)
        self.action_masks = np.ones((self.buffer_size, self.n_envs, self.mask_dims), bool)

    def _get_samples(self, batch_inds: np.ndarray, env: Any = None) -> Any:
        samples: Any = super()._get_samples(batch_inds, env)
        tables = samples.action_masks.unflatten(1, MaskLayout(self.action_space).sizes)
        return samples._replace(action_masks=tables)


class TableRolloutBuffer(_KeepsTables, MaskableRolloutBuffer):
    pass


class TableDictRolloutBuffer(_KeepsTables, MaskableDictRolloutBuffer):
    pass


TABLE_BUFFERS = TableRolloutBuffer, TableDictRolloutBuffer


def table_buffer_for(observation_space: spaces.Space) -> type[RolloutBuffer]:
    if isinstance(observation_space, spaces.Dict):
        return TableDictRolloutBuffer
    return TableRolloutBuffer
