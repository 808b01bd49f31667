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
    """

    def __init__(
        self,
        n_envs: int,
        observation_space: spaces.Space,
        action_space: spaces.Space,
        allocate: Callable[[int], Any] = lambda size: np.zeros(size, np.uint8),
    ) -> None:
        parts = nested.parts(observation_space)
        fixed = {key: part for key, part in parts.items() if isinstance(part, ARRAY_SPACES)}
        layout = self.mask_layout = MaskLayout(action_space) if has_choices(action_space) else None
        # Room for a table, should the masks turn out to be one. Pages cost nothing until they are written.
        mask_width = max(layout.width, math.prod(layout.sizes) * layout.has_table) if layout else 0
        action_shape = action_space.shape if isinstance(action_space, ARRAY_SPACES) else None

        rows: list[tuple[Any, Any]] = [((), np.float32), ((mask_width,), bool)]
        rows.append((action_shape or (), np.float64))
        rows.extend((part.shape, part.dtype) for part in fixed.values())
        offsets = [0]
        for shape, dtype in rows:
            size = n_envs * math.prod(shape) * np.dtype(dtype).itemsize
            offsets.append(offsets[-1] + math.ceil(size / _CACHE_LINE) * _CACHE_LINE)
        memory = allocate(offsets[-1])
        self.rewards, self._mask_room, actions, *observations = (
            np.ndarray((n_envs, *shape), np.dtype(dtype).type, memory, offset)
            for (shape, dtype), offset in zip(rows, offsets, strict=False)
        )
        self.actions: dict[str, np.ndarray] = {
            code: np.ndarray(actions.shape, code, actions)
            for code in ACTION_TYPES
            if action_shape is not None
        }
        self.observations: dict[Any, np.ndarray] = dict(zip(fixed, observations, strict=True))
        self.whole_observation = self.observations.get(None)
        self.pickled_keys = [key for key in parts if key not in fixed]
        self._parts = parts
        self._is_tuple = isinstance(observation_space, spaces.Tuple)
        self.shape_masks(MaskOptions())

    def shape_masks(self, options: MaskOptions) -> None:
        shape = options.shape(self.mask_layout) if self.mask_layout else (0,)
        self.masks: np.ndarray = np.ndarray((len(self.rewards), *shape), bool, self._mask_room)

    def results_of(self, envs: range) -> list[np.ndarray]:
        """Views of all that a step writes for these envs."""
        arrays = self.rewards, self.masks, *self.observations.values()
        return [array[envs.start : envs.stop] for array in arrays]

    def write_actions(self, actions: Any) -> str | None:
        """Store a batch of actions and return its dtype's code. None if it is no array of the right shape."""
        if type(actions) is not np.ndarray:
            try:
                actions = np.asarray(actions) if self.actions else None
            except (ValueError, TypeError, RuntimeError):
                return None
            if actions is None:
                return None
        code = actions.dtype.char
        buffer = self.actions.get(code)
        if buffer is None or buffer.shape != actions.shape:
            return None
        buffer[...] = actions
        return code

    def write_observation(self, index: int, obs: Any) -> None:
        for key, buffer in self.observations.items():
            try:
                part, shape = obs if key is None else obs[key], buffer.shape[1:]
            except (LookupError, TypeError):
                raise InvalidObservation(f"no {name_of((key,))}.") from None
            if not (type(part) is np.ndarray and part.dtype is buffer.dtype and part.shape == shape):
                part = fitted(part, shape, buffer.dtype, () if key is None else (key,))
            buffer[index] = part
        for key in self.pickled_keys:
            check_fit(obs if key is None else obs[key], self._parts[key], () if key is None else (key,))

    def pickled_parts(self, obs: Any) -> list[Any]:
        return [nested.snapshot(obs if key is None else obs[key]) for key in self.pickled_keys]

    def read_observations(self, rows: slice, extras: Sequence[tuple[Any, ...]]) -> Any:
        """Some envs' observations, stacked as SB3 stacks them. Copied: the next step overwrites these.

        :param extras: for each of those envs, a tuple that ends in its pickled parts
        """
        if self.whole_observation is not None:
            return self.whole_observation[rows].copy()
        stacked = {key: buffer[rows].copy() for key, buffer in self.observations.items()}
        for column, key in enumerate(self.pickled_keys):
            stacked[key] = _stack([own[-1][column] for own in extras])
        if None in stacked:
            return stacked[None]
        if self._is_tuple:
            return tuple(stacked[key] for key in self._parts)
        return {key: stacked[key] for key in self._parts}


def _stack(values: list[Any]) -> np.ndarray:
    try:
        return np.stack(values)
    except ValueError:  # Of unequal length.
        return np.fromiter(values, dtype=object, count=len(values))
