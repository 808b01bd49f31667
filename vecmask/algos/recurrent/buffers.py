"""sb3-contrib's recurrent rollout buffers, with masks, and with each minibatch gathered in one go."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from sb3_contrib.common.recurrent.buffers import RecurrentDictRolloutBuffer, RecurrentRolloutBuffer
from sb3_contrib.common.recurrent.type_aliases import RecurrentRolloutBufferSamples, RNNStates
from stable_baselines3.common.buffers import RolloutBuffer

from vecmask.masks.layout import MaskLayout
from vecmask.nested import map_leaves


class MaskedSequences(RolloutBuffer):
    """It goes before a stock recurrent buffer, and leaves its arrays as `(step, env, ...)`."""

    hidden_state_shape: tuple[int, int, int, int]
    minibatch_masks: torch.Tensor
    """Those of the minibatch that `get` has last given."""

    def reset(self) -> None:
        super().reset()
        self.valid = np.ones((self.buffer_size, self.n_envs), dtype=bool)
        self.action_masks = np.ones((*self.valid.shape, MaskLayout(self.action_space).width), dtype=bool)

    def add(self, *args: Any, action_masks: np.ndarray | None = None, **kwargs: Any) -> None:
        if action_masks is not None:
            self.action_masks[self.pos] = action_masks
        super().add(*args, **kwargs)

    def get(self, batch_size: int | None = None) -> Iterator[RecurrentRolloutBufferSamples]:  # type: ignore[override]
        """Stock's minibatches: the rows env by env, begun at a random one. Invalid rows are left out."""
        valid = self.valid.T.ravel()
        rows = np.roll(np.arange(valid.size), -np.random.randint(valid.size))
        rows, size = rows[valid[rows]], batch_size or valid.size
        # One advantage cannot be normalised, so a last row joins the minibatch before it.
        for minibatch in np.split(rows, range(size, len(rows) - (size > 1), size)):
            yield self._gather(minibatch)

    def _gather(self, rows: np.ndarray) -> RecurrentRolloutBufferSamples:
        envs, steps = np.divmod(rows, self.buffer_size)
        begins = (self.episode_starts[steps, envs] != 0) | (steps == 0) | (np.diff(rows, prepend=-2) != 1)
        firsts = begins.nonzero()[0]
        lengths = np.diff(firsts, append=len(rows))
        is_row = np.arange(lengths.max()) < lengths[:, None]
        # A sequence is padded with its own last row, whose action is legal under its mask.
        lasts = firsts + lengths - 1
        padded = np.minimum(firsts[:, None] + np.arange(lengths.max()), lasts[:, None]).ravel()
        place = steps[padded], envs[padded]

        def tensor(array: np.ndarray) -> torch.Tensor:
            return torch.as_tensor(array[place], device=self.device)

        def states(net: str) -> tuple[torch.Tensor, ...]:
            arrays = (getattr(self, f"{kind}_states_{net}") for kind in ("hidden", "cell"))
            first = (array[steps[firsts], :, envs[firsts]].swapaxes(0, 1).copy() for array in arrays)
            return tuple(torch.as_tensor(array, device=self.device) for array in first)

        self.minibatch_masks = tensor(self.action_masks)
        mask = torch.as_tensor(is_row.ravel(), device=self.device)
        return RecurrentRolloutBufferSamples(
            observations=map_leaves(tensor, self.observations),
            actions=tensor(self.actions).float(),
            old_values=tensor(self.values),
            old_log_prob=tensor(self.log_probs),
            advantages=tensor(self.advantages) * mask,
            returns=tensor(self.returns),
            lstm_states=RNNStates(states("pi"), states("vf")),
            episode_starts=tensor(self.episode_starts) * mask,
            mask=mask.float(),
        )


class MaskedRecurrentBuffer(MaskedSequences, RecurrentRolloutBuffer):  # type: ignore[misc]
    pass


class MaskedRecurrentDictBuffer(MaskedSequences, RecurrentDictRolloutBuffer):  # type: ignore[misc]
    pass
