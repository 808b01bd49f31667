"""sb3-contrib's recurrent rollout buffers, with masks, and with each minibatch gathered in one go."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from sb3_contrib.common.recurrent.buffers import RecurrentDictRolloutBuffer, RecurrentRolloutBuffer
from sb3_contrib.common.recurrent.type_aliases import RecurrentRolloutBufferSamples, RNNStates

from vecmask.masks.layout import MaskLayout


class _WithMasks:
    """Its `self` is one of the stock buffers, whose arrays it leaves as `(step, env, ...)`."""

    minibatch_masks: torch.Tensor
    """Those of the minibatch that `get` has last given."""

    def reset(self: Any) -> None:
        super().reset()  # type: ignore[misc]
        self.void_rows = np.zeros((self.buffer_size, self.n_envs), dtype=bool)
        self.action_masks = np.ones((*self.void_rows.shape, MaskLayout(self.action_space).width), dtype=bool)

    def add(self: Any, *args: Any, action_masks: np.ndarray | None = None, **kwargs: Any) -> None:
        if action_masks is not None:
            self.action_masks[self.pos] = action_masks
        super().add(*args, **kwargs)  # type: ignore[misc]

    def get(self: Any, batch_size: int | None = None) -> Iterator[RecurrentRolloutBufferSamples]:
        """Stock's minibatches: the rows env by env, begun at a random one. Invalid rows are left out."""
        is_real = ~self.void_rows.T.ravel()
        rows = np.roll(np.arange(is_real.size), -np.random.randint(is_real.size))
        rows, size = rows[is_real[rows]], batch_size or is_real.size
        # One advantage cannot be normalised, so a last row joins the minibatch before it.
        for minibatch in np.split(rows, range(size, len(rows) - (size > 1), size)):
            yield self._gather(minibatch)

    def _gather(self: Any, rows: np.ndarray) -> RecurrentRolloutBufferSamples:
        envs, steps = np.divmod(rows, self.buffer_size)
        begins = (self.episode_starts[steps, envs] != 0) | (steps == 0) | (np.diff(rows, prepend=-2) != 1)
        firsts = begins.nonzero()[0]
        lengths = np.diff(firsts, append=len(rows))
        is_row = np.arange(lengths.max()) < lengths[:, None]
        # A sequence is padded with its own last row, whose action is legal under its mask.
        lasts = firsts + lengths - 1
        padded = np.minimum(firsts[:, None] + np.arange(lengths.max()), lasts[:, None]).ravel()
        place = steps[padded], envs[padded]

        def tensor(array: Any) -> Any:
            if isinstance(array, dict):
                return {key: tensor(part) for key, part in array.items()}
            return torch.as_tensor(array[place], device=self.device)

        def state(array: np.ndarray) -> torch.Tensor:
            return torch.as_tensor(
                array[steps[firsts], :, envs[firsts]].swapaxes(0, 1).copy(), device=self.device
            )

        self.minibatch_masks = tensor(self.action_masks)
        mask = torch.as_tensor(is_row.ravel(), device=self.device)
        return RecurrentRolloutBufferSamples(
            observations=tensor(self.observations),
            actions=tensor(self.actions).float(),
            old_values=tensor(self.values),
            old_log_prob=tensor(self.log_probs),
            advantages=tensor(self.advantages) * mask,
            returns=tensor(self.returns),
            lstm_states=RNNStates(
                (state(self.hidden_states_pi), state(self.cell_states_pi)),
                (state(self.hidden_states_vf), state(self.cell_states_vf)),
            ),
            episode_starts=tensor(self.episode_starts) * mask,
            mask=mask.float(),
        )


class MaskedRecurrentBuffer(_WithMasks, RecurrentRolloutBuffer):  # type: ignore[misc]
    pass


class MaskedRecurrentDictBuffer(_WithMasks, RecurrentDictRolloutBuffer):  # type: ignore[misc]
    pass
