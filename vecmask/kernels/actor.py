"""An MLP that picks actions, in the trainer or in a worker."""

import threading
from typing import Any

import numpy as np

from vecmask.errors import DivergedError
from vecmask.kernels.arguments import ACTED, CATEGORICAL, Acting, Distribution, Layer
from vecmask.kernels.features import Features
from vecmask.kernels.library import kernel
from vecmask.nested import Obs

GREEDY = -1
"""In the place of a seed: take the likeliest action."""


class CompiledActor:
    """It reads the layers' own memory, so new weights take effect at once. A pickle is a copy."""

    def __init__(
        self,
        features: Features,
        layers: list[Layer],
        distribution: Distribution,
        action_shape: tuple[int, ...],
    ) -> None:
        self.features, self.layers, self.distribution = features, layers, distribution
        self._action_shape = action_shape
        self._room_for = -1, False
        self._lock = threading.Lock()  # The kernel lets other threads run, and they would share its room.

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.features, self.layers, self.distribution, self._action_shape)

    def __call__(self, obs: Obs, masks: np.ndarray | None, seed: int, first_draw: int = 0) -> np.ndarray:
        """An action for each row. Row i's random draw depends on the seed and on `first_draw + i` alone."""
        with self._lock:
            if (size := (self.features.count(obs), masks is not None)) != self._room_for:
                self._make_room(*size)
            acting = self._acting
            self.features.write(obs, acting.inputs)
            if masks is not None:
                acting.masks[...] = masks
            if self._act(acting.address, seed, first_draw) != ACTED:
                self.features.check(acting.inputs)
                is_sound = np.isfinite(acting.inputs.numbers).all()
                cause = (
                    "its weights or its observations are too large" if is_sound else "so is an observation"
                )
                raise DivergedError(f"the policy's output is NaN or infinite: {cause}.")
            return self._actions.copy()

    def _make_room(self, n_rows: int, has_masks: bool) -> None:
        n_outputs, n_dimensions = self.layers[-1].bias.size, self.distribution.ends.size
        widest = max(max(layer.weights.shape) for layer in self.layers)
        acting = self._acting = Acting(
            layers=self.layers,
            distribution=self.distribution,
            inputs=self.features.room(n_rows),
            masks=np.zeros((n_rows, n_outputs * has_masks), bool),
            choices=np.zeros((n_rows, n_dimensions), np.int64),
            numbers=np.zeros((n_rows, n_dimensions), np.float32),
            activations=np.zeros((3, widest), np.float32),
            legal=np.arange(n_outputs, dtype=np.int64),
        )
        actions = acting.choices if self.distribution.kind == CATEGORICAL else acting.numbers
        self._actions, self._act = actions.reshape(n_rows, *self._action_shape), kernel("act", 3)
        self._room_for = n_rows, has_masks
