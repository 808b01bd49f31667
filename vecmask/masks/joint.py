"""Read a mask over whole combinations: a table of shape `nvec`, or a list of the legal ones."""

import math
from collections.abc import Mapping, Set
from contextlib import suppress
from typing import Any

import numpy as np
from gymnasium import spaces

from vecmask.masks.arrays import are_zero_or_one, as_array, has_sets, long_axes
from vecmask.masks.faults import NAME_ANOTHER, InvalidMask
from vecmask.masks.layout import MOST_COMBINATIONS, MaskLayout

_SAY_WHICH = "Say which: set action_mask_format to"


def _is_shape_of_table(shape: tuple[int, ...], sizes: tuple[int, ...]) -> bool:
    """With an axis for each dimension, or flat."""
    return shape == sizes or long_axes(shape) in (long_axes(sizes), (math.prod(sizes),))


def _has_repeats(rows: np.ndarray) -> bool:
    return len(np.unique(rows, axis=0)) < len(rows)


def _are_actions(rows: np.ndarray, layout: MaskLayout) -> bool:
    choices = rows - np.array(layout.starts)
    return bool(((choices >= 0) & (choices < layout.sizes) & (choices % 1 == 0)).all())


def _lists_actions(value: Any, layout: MaskLayout) -> bool:
    """Whether it is a list of dicts, or of tuples with an array in them, like the actions themselves."""
    if not (layout.parts and isinstance(value, list | tuple | Set) and value):
        return False
    if all(isinstance(item, Mapping) for item in value) and isinstance(layout.space, spaces.Dict):
        return True
    if len(layout.parts) == len(layout.sizes) or type(value) is tuple:  # Rather a mask for each part.
        return False
    with suppress(InvalidMask):
        return bool(combinations_in(value, layout).size)
    return False


def joint_format(value: Any, layout: MaskLayout, is_named_mask: bool) -> str | None:
    """The name of its format, or None if it is neither. A value that has two readings is InvalidMask."""
    sizes, count, array = tuple(layout.sizes), len(layout.sizes), as_array(value)
    if count == 1 or isinstance(layout.space, spaces.MultiBinary):
        return None
    if array is None:
        return "combinations" if _lists_actions(value, layout) else None
    if has_sets(value) and not isinstance(value, Set):
        return None  # The legal values of each dimension.
    are_flags = are_zero_or_one(array) and not isinstance(value, Set)
    is_table = long_axes(array.shape) == long_axes(sizes) and are_flags
    is_list = array.ndim == 2 and array.shape[1] == count and array.dtype != bool
    if is_table and sizes == (count, max(sizes)):
        if type(value) is tuple and len(set(sizes)) == 1:
            return None  # Gymnasium's own way to write one mask for each dimension.
        what = "one reading: this could be a table of combinations, or a row for each dimension"
        third = " If these are whole legal actions, set it to combinations." if is_list else ""
        raise InvalidMask(value, what, f"{_SAY_WHICH} table or flags.{third}")
    if is_table and is_list and not is_named_mask and not _has_repeats(array):
        what = "one reading: this could be a table of flags, or a list of the legal combinations"
        raise InvalidMask(value, what, f"{_SAY_WHICH} table or combinations.")
    if is_table:
        return "table"
    if is_list and len(array) != count and are_flags and layout.is_shape_of_flags(array.shape):
        if is_named_mask or _has_repeats(array):
            return None
        what = "one reading: these could be rows of flags, or a list of the legal combinations"
        raise InvalidMask(value, what, f"{_SAY_WHICH} flags or combinations.")
    if is_list and (len(array) != count or isinstance(value, Set)):
        return "combinations"
    if not is_list:
        return None
    is_written_as_actions = type(value) is list and type(value[0]) is tuple and not is_named_mask
    may_be_flags = max(sizes) == count and are_flags and not is_written_as_actions
    if may_be_flags or not _are_actions(array, layout) or _has_repeats(array):
        return None
    if not _are_actions(array.T, layout):  # Row i has a value that dimension i has not.
        return "combinations"
    what = "one reading: these could be the legal combinations, or the legal values of each dimension"
    raise InvalidMask(value, what, f"{_SAY_WHICH} combinations or indices.")


def decode_table(value: Any, layout: MaskLayout) -> bytes:
    """A flag for each combination, flat or with an axis for each dimension."""
    sizes, array = tuple(layout.sizes), as_array(value)
    if array is None or not _is_shape_of_table(array.shape, sizes) or not are_zero_or_one(array):
        expected = f"a table of flags of shape {sizes} for {layout.space}"
        raise InvalidMask(value, expected, "Give it an axis for each dimension, in the action's order.")
    return array.astype(bool).tobytes()


def combinations_in(value: Any, layout: MaskLayout) -> np.ndarray:
    """A row for each, counting from 0. They may be the actions of a Dict or a Tuple themselves."""
    items = value if isinstance(value, np.ndarray) or not hasattr(value, "__iter__") else list(value)
    if (array := as_array(items)) is None and isinstance(items, list) and layout.parts:
        try:
            array = layout.choices(items) + layout.starts if isinstance(items[0], Mapping | tuple) else None
        except (LookupError, TypeError, ValueError):
            array = None
    if array is not None and not array.size:
        return np.zeros((0, len(layout.sizes)), int)
    is_list = array is not None and array.dtype != bool and array.shape[1:] == (len(layout.sizes),)
    if array is not None and is_list and _are_actions(array, layout):
        return array.astype(int) - layout.starts
    expected = f"a list of legal actions of {layout.space}, each with a value for every dimension"
    raise InvalidMask(value, expected, NAME_ANOTHER)


def decode_combinations(value: Any, layout: MaskLayout) -> bytes:
    """As their table."""
    choices, table = combinations_in(value, layout), np.zeros(layout.sizes, bool)
    table[tuple(choices.T)] = True
    return table.tobytes()


def check_size(value: Any, layout: MaskLayout) -> None:
    if not layout.has_table:
        expected = f"a mask over at most {MOST_COMBINATIONS:,} combinations, and {layout.space} has more"
        raise InvalidMask(value, expected, "Give each single env a method next_action_mask(chosen).")
