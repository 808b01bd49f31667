"""An MLP that picks actions, in the trainer or in a worker, and the features that it reads."""

import math
import threading
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces

from vecmask.errors import DivergedError, OutOfRangeError
from vecmask.kernels.arguments import ACTED, CATEGORICAL, WITH_LOGITS, Acting, Distribution, Inputs, Layer
from vecmask.kernels.library import kernel
from vecmask.nested import Obs, parts

GREEDY = -1
"""In the place of a seed: take the likeliest action."""

_FEATURES_PER_LOOKUP = 48
"""Below this many features for each choice, multiplying by a one-hot row is quicker than looking it up."""


class _Part(NamedTuple):
    key: Any
    shape: tuple[int, ...]
    is_choice: bool
    columns: slice
    """Among the choices, or else among the numbers."""
    is_image: bool


def copy_rounded(source: np.ndarray, target: np.ndarray) -> None:
    """Copy as torch converts to float32, whatever `np.seterr` says. That is free until NumPy objects."""
    try:
        target[...] = source
    except (FloatingPointError, RuntimeWarning):
        with np.errstate(all="ignore"):
            target[...] = source


def _sizes_of(space: spaces.Discrete | spaces.MultiDiscrete) -> list[int]:
    if isinstance(space, spaces.Discrete):
        return [int(space.n)]
    return space.nvec.ravel().tolist()


class Features:
    """Writes observations as the kernels' `Inputs`, which stand for the rows of SB3's flattening extractors.

    :param images: the keys of the parts that are divided by 255. A whole observation's key is None
    """

    def __init__(self, space: spaces.Space, images: Collection[Any] = ()) -> None:
        self._parts: list[_Part] = []
        numbers: list[int] = []
        firsts: list[int] = []
        sizes: list[int] = []
        self.width = 0
        for key, part in parts(space).items():
            count = math.prod(part.shape)
            is_choice = isinstance(part, spaces.Discrete | spaces.MultiDiscrete)
            if is_choice:
                columns = slice(len(sizes), len(sizes) + count)
                for size in _sizes_of(part):
                    firsts.append(self.width)
                    sizes.append(size)
                    self.width += size
            else:
                columns = slice(len(numbers), len(numbers) + count)
                numbers += range(self.width, self.width + count)
                self.width += count
            self._parts.append(_Part(key, part.shape, is_choice, columns, key in images))
        self._numbers = np.array(numbers, np.int64)
        self._firsts = np.array(firsts, np.int64)
        self._sizes = np.array(sizes, np.int64)
        self._limits = self._sizes.view(np.uint64)  # Unsigned, a negative choice is a large one.

    def room(self, n_rows: int) -> Inputs:
        return Inputs(
            numbers=np.empty((n_rows, len(self._numbers)), np.float32),
            number_features=self._numbers,
            choices=np.empty((n_rows, len(self._sizes)), np.int64),
            first_features=self._firsts,
            sizes=self._sizes,
            width=self.width,
            is_sparse=not len(self._numbers) and self.width >= _FEATURES_PER_LOOKUP * len(self._sizes),
        )

    def count(self, obs: Obs) -> int:
        """Return the number of rows in a batch."""
        if type(obs) is np.ndarray:
            return len(obs)
        return len(obs[self._parts[0].key])

    def write(self, obs: Obs, inputs: Inputs) -> None:
        """Fill `inputs` from a batch that has as many rows, on any number of leading axes."""
        for key, _, is_choice, columns, is_image in self._parts:
            source = obs
            target = inputs.choices if is_choice else inputs.numbers
            if key is not None:
                source = obs[key]
                target = target[:, columns]
            copy_rounded(source.reshape(target.shape), target)
            if is_image:
                target /= 255

    def whole_in(self, inputs: Inputs) -> np.ndarray:
        """Return the inputs in the shape of a batch that goes into them unchanged, or else an empty array."""
        part = self._parts[0]
        if part.key is not None or part.is_image:
            return np.empty(0)
        target = inputs.choices if part.is_choice else inputs.numbers
        return target.reshape(len(target), *part.shape)

    def number_at(self, feature: int) -> tuple[int, Any, int]:
        """Return a feature's column among the numbers, the key of its part, and its position in that part."""
        column = int(np.searchsorted(self._numbers, feature))
        part = next(part for part in self._parts if not part.is_choice and column < part.columns.stop)
        return column, part.key, column - part.columns.start

    def check(self, inputs: Inputs) -> None:
        """Raise for a choice that is out of range, with which a kernel would use memory not its own."""
        if self._sizes.size == 0:
            return
        outside = inputs.choices.view(np.uint64) >= self._limits
        if np.count_nonzero(outside):
            row, column = np.argwhere(outside)[0]
            key = next(part.key for part in self._parts if part.is_choice and column < part.columns.stop)
            where = "" if key is None else f"[{key!r}]"
            raise OutOfRangeError(
                f"a discrete observation{where} is {inputs.choices[row, column]}, "
                f"which is outside 0 to {self._sizes[column] - 1}. Widen observation_space, or fix the env."
            )

    def as_batch(self, obs: Obs) -> tuple[Obs, bool] | None:
        """Return one observation or several as a batch, and whether it was a batch. None for other forms."""
        has_keys = self._parts[0].key is not None
        if isinstance(obs, tuple) or isinstance(obs, dict) != has_keys:
            return None
        by_key = obs if has_keys else {None: obs}
        arrays = {}
        leading_shapes = set()
        for part in self._parts:
            array = np.asarray(by_key[part.key])
            if array.dtype.kind not in "biuf" or part.shape not in (array.shape, array.shape[1:]):
                return None
            leading_shapes.add(array.shape[: array.ndim - len(part.shape)])
            arrays[part.key] = array.reshape(-1, *part.shape)
        if len(leading_shapes) != 1:
            return None
        return arrays.get(None, arrays), leading_shapes != {()}


class CompiledActor:
    """Picks actions from the layers' own memory, so new weights take effect at once. A pickle is a copy."""

    def __init__(
        self,
        features: Features,
        layers: list[Layer],
        distribution: Distribution,
        action_shape: tuple[int, ...],
    ) -> None:
        self.features = features
        self.layers = layers
        self.distribution = distribution
        self._action_shape = action_shape
        self._room_for = -1, False
        self._lock = threading.Lock()  # The kernel lets other threads run, and they would share its room.

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.features, self.layers, self.distribution, self._action_shape)

    def __call__(self, obs: Obs, masks: np.ndarray | None, seed: int, first_draw: int = 0) -> np.ndarray:
        """Return an action for each row. Row i's draw depends on the seed and `first_draw + i` alone.

        With `WITH_LOGITS` it returns the net's outputs instead, of which those of illegal actions are junk.
        """
        with self._lock:
            is_whole = type(obs) is np.ndarray
            size = len(obs) if is_whole else self.features.count(obs), masks is not None
            if size != self._room_for:
                self._make_room(*size)
            acting = self._acting
            if is_whole and obs.dtype is self._whole.dtype and obs.shape == self._whole.shape:
                self._whole[...] = obs  # The usual case, in which a cheap env would feel any more calls.
            else:
                self.features.write(obs, acting.inputs)
            if masks is not None:
                acting.masks[...] = masks
            if self._act(acting.address, seed, first_draw) != ACTED:
                self.features.check(acting.inputs)
                cause = "so is an observation"
                if np.isfinite(acting.inputs.numbers).all():
                    cause = "its weights or its observations are too large"
                raise DivergedError(f"the policy's output is NaN or infinite: {cause}.")
            if seed == WITH_LOGITS:
                return acting.logits.copy()
            return self._actions.copy()

    def _make_room(self, n_rows: int, has_masks: bool) -> None:
        n_outputs = self.layers[-1].bias.size
        n_dimensions = self.distribution.ends.size
        widest = max(max(layer.weights.shape) for layer in self.layers)
        acting = self._acting = Acting(
            layers=self.layers,
            distribution=self.distribution,
            inputs=self.features.room(n_rows),
            masks=np.zeros((n_rows, n_outputs if has_masks else 0), bool),
            choices=np.zeros((n_rows, n_dimensions), np.int64),
            numbers=np.zeros((n_rows, n_dimensions), np.float32),
            logits=np.zeros((n_rows, n_outputs), np.float32),
            activations=np.zeros((3, widest), np.float32),
            legal=np.arange(n_outputs, dtype=np.int64),
        )
        actions = acting.choices if self.distribution.kind == CATEGORICAL else acting.numbers
        self._actions = actions.reshape(n_rows, *self._action_shape)
        self._whole = self.features.whole_in(acting.inputs)
        self._act = kernel("act", 3)
        self._room_for = n_rows, has_masks


@dataclass(frozen=True)
class WithoutMasks:
    """A net whose outputs are no actions, such as a critic, in a place where masks are passed."""

    net: CompiledActor

    def __call__(self, obs: Obs, masks: np.ndarray | None, seed: int, first_draw: int = 0) -> np.ndarray:
        return self.net(obs, None, seed, first_draw)


@dataclass(frozen=True)
class SquashedActor:
    """The likeliest action of SAC, TD3 or their kin: a net's outputs, squashed into a Box."""

    net: CompiledActor
    box: spaces.Box

    def __call__(self, obs: Obs, masks: np.ndarray | None, seed: int, first_draw: int = 0) -> np.ndarray:
        box = self.box
        with np.errstate(all="ignore"):
            scaled = np.tanh(self.net(obs, None, WITH_LOGITS)).reshape(-1, *box.shape)
            return box.low + 0.5 * (scaled + 1) * (box.high - box.low)
