"""The arrays that hold one step of all the envs, laid out in one block of memory."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from gymnasium import spaces

from vecmask import nested
from vecmask.envs.shapes import InvalidObservation, check_fit, fitted, name_of
from vecmask.masks.layout import ARRAY_SPACES, MaskLayout, has_choices
from vecmask.masks.options import MaskOptions

ACTION_TYPES = "?bBhHiIlLqQefd"
"""Actions reach an env in the dtype that the caller gave them, as they would through a pipe."""

_CACHE_LINE = 64


class StepBuffers:
    """Observations, rewards, masks and actions, with a row for each env.

    As in SB3, observations are stacked one level deep. A part that has no fixed size (Text, Graph, a nested
    Dict) has no buffer, and is pickled with the infos.

    :param allocate: returns a block of so many bytes
    """

    def __init__(
        self,
        n_envs: int,
        observation_space: spaces.Space,
        action_space: spaces.Space,
        allocate: Callable[[int], Any] = lambda size: np.zeros(size, np.uint8),
    ) -> None:
        self._parts = nested.parts(observation_space)
        self._is_tuple = isinstance(observation_space, spaces.Tuple)
        fixed = {key: part for key, part in self._parts.items() if isinstance(part, ARRAY_SPACES)}
        self.pickled_keys = [key for key in self._parts if key not in fixed]

        self.mask_layout: MaskLayout | None = None
        mask_width = 0
        if has_choices(action_space):
            self.mask_layout = MaskLayout(action_space)
            mask_width = self.mask_layout.width
            # Room for a table, should the masks turn out to be one. Pages cost nothing until written.
            if self.mask_layout.has_table:
                mask_width = max(mask_width, math.prod(self.mask_layout.sizes))
        actions_fit = isinstance(action_space, ARRAY_SPACES)
        action_shape = action_space.shape if actions_fit else ()

        row_forms: list[tuple[Any, Any]] = [
            ((), np.float32),
            ((mask_width,), bool),
            (action_shape, np.float64),
        ]
        row_forms += [(part.shape, part.dtype) for part in fixed.values()]
        self.rewards, self._mask_room, action_room, *observations = _lay_out(n_envs, row_forms, allocate)
        self.actions: dict[str, np.ndarray] = {}
        """The same memory in each dtype, by the dtype's code."""
        if actions_fit:
            self.actions = {code: np.ndarray(action_room.shape, code, action_room) for code in ACTION_TYPES}
        self.observations: dict[Any, np.ndarray] = dict(zip(fixed, observations, strict=True))
        self.whole_observation = self.observations.get(None)
        self.shape_masks(MaskOptions())

    def shape_masks(self, options: MaskOptions) -> None:
        """Give `masks` the shape that these options call for."""
        shape: tuple[int, ...] = (0,)
        if self.mask_layout is not None:
            shape = options.shape(self.mask_layout)
        self.masks: np.ndarray = np.ndarray((len(self.rewards), *shape), bool, self._mask_room)

    def results_of(self, envs: range) -> list[np.ndarray]:
        """Return views of all that a step writes for these envs."""
        arrays = self.rewards, self.masks, *self.observations.values()
        return [array[envs.start : envs.stop] for array in arrays]

    def write_actions(self, actions: Any) -> str | None:
        """Store a batch of actions and return its dtype's code, or None if it is no array of their shape."""
        if not self.actions:
            return None
        if type(actions) is not np.ndarray:
            try:
                actions = np.asarray(actions)
            except (ValueError, TypeError, RuntimeError):
                return None
        code = actions.dtype.char
        buffer = self.actions.get(code)
        if buffer is None or buffer.shape != actions.shape:
            return None
        buffer[...] = actions
        return code

    def write_observation(self, index: int, obs: Any) -> None:
        """Store one env's observation. Raises InvalidObservation if that would change it."""
        for key, buffer in self.observations.items():
            try:
                part = obs if key is None else obs[key]
            except (LookupError, TypeError):
                raise InvalidObservation(f"no {name_of((key,))}.") from None
            shape = buffer.shape[1:]
            if not (type(part) is np.ndarray and part.dtype is buffer.dtype and part.shape == shape):
                part = fitted(part, shape, buffer.dtype, () if key is None else (key,))
            buffer[index] = part
        for key in self.pickled_keys:
            check_fit(nested.at(obs, _path_of(key)), self._parts[key], _path_of(key))

    def pickled_parts(self, obs: Any) -> list[Any]:
        """Return copies of the parts of an observation that have no buffer."""
        return [nested.snapshot(nested.at(obs, _path_of(key))) for key in self.pickled_keys]

    def read_observations(self, rows: slice, extras: Sequence[tuple[Any, ...]]) -> Any:
        """Return a copy of some envs' observations, stacked as SB3 stacks them.

        :param extras: for each of those envs, a tuple that ends in its pickled parts
        """
        if self.whole_observation is not None:
            return self.whole_observation[rows].copy()
        stacked = {key: buffer[rows].copy() for key, buffer in self.observations.items()}
        for column, key in enumerate(self.pickled_keys):
            stacked[key] = _stack([env_extras[-1][column] for env_extras in extras])
        return self._nested(stacked)

    def live_observations(self, rows: slice) -> Any:
        """Return some envs' observations as views, which each step rewrites. None if a part is pickled."""
        if self.pickled_keys:
            return None
        return self._nested({key: buffer[rows] for key, buffer in self.observations.items()})

    def observations_over_steps(
        self, parts: list[np.ndarray], steps: Sequence[Sequence[tuple[Any, ...]]]
    ) -> Any:
        """Return some steps' observations, given those of each buffer, and each step's extras."""
        stacked = dict(zip(self.observations, parts, strict=True))
        for column, key in enumerate(self.pickled_keys):
            stacked[key] = np.array(
                [_stack([env_extras[-1][column] for env_extras in extras]) for extras in steps]
            )
        return self._nested(stacked)

    def _nested(self, stacked: dict[Any, Any]) -> Any:
        if None in stacked:
            return stacked[None]
        if self._is_tuple:
            return tuple(stacked[key] for key in self._parts)
        return {key: stacked[key] for key in self._parts}


def _lay_out(
    n_envs: int, row_forms: list[tuple[Any, Any]], allocate: Callable[[int], Any]
) -> list[np.ndarray]:
    """Return an array for each shape and dtype of a row, all in one block and each on its own cache lines."""
    offsets = []
    total = 0
    for shape, dtype in row_forms:
        offsets.append(total)
        size = n_envs * math.prod(shape) * np.dtype(dtype).itemsize
        total += math.ceil(size / _CACHE_LINE) * _CACHE_LINE
    memory = allocate(total)
    return [
        np.ndarray((n_envs, *shape), np.dtype(dtype).type, memory, offset)
        for (shape, dtype), offset in zip(row_forms, offsets, strict=True)
    ]


def _path_of(key: Any) -> nested.Path:
    """Return the path of a part. The key None stands for an observation that is not nested."""
    if key is None:
        return ()
    return (key,)


def _stack(values: list[Any]) -> np.ndarray:
    try:
        return np.stack(values)
    except ValueError:  # Of unequal length.
        return np.fromiter(values, dtype=object, count=len(values))
