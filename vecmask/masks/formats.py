"""The formats in which an env may write a mask: how each is told and decoded, or why a value does not fit.

`MASK_FORMATS`, at the end, lists them. A decoder gives `bytes`, one 0 or 1 for each flag. It runs for every
env at every step, and on a few dozen flags the methods of `bytes` are ten times as fast as NumPy's.
"""

import math
import reprlib
from collections.abc import Callable, Mapping, Set
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, partial
from itertools import starmap
from operator import add
from typing import Any

import numpy as np
from gymnasium import spaces

from vecmask.masks.arrays import are_whole, are_zero_or_one, arrays_in, as_array, has_sets, long_axes, rows_in
from vecmask.masks.faults import NAME_ANOTHER, InvalidMask
from vecmask.masks.forms import Ask
from vecmask.masks.layout import MOST_COMBINATIONS, MaskLayout
from vecmask.nested import parts

Decoder = Callable[[Any, MaskLayout], bytes]

USE_COUNTS = "If any number above 0 means legal, set action_mask_format: flags."
USE_INDICES = "If these are the legal actions themselves, set action_mask_format: indices."
USE_FLAGS = "If these are one flag for each action, set action_mask_format: flags."
USE_TABLE = "If it has a flag for each combination, set action_mask_format: table."
USE_COMBINATIONS = "If these are whole legal actions, set action_mask_format: combinations."
_SAY_WHICH = "Say which: set action_mask_format to"

# For each dimension on its own: flags, or the legal values


def decode_flags(value: Any, layout: MaskLayout, takes_counts: bool = False) -> bytes:
    """Read one flag for each action: flat, or in any shape that leaves no doubt of their order.

    :param takes_counts: any whole number above 0 means legal. Only the user can say so, since such numbers
        could as well be the legal actions themselves.
    """
    if type(value) is np.ndarray and value.shape == (layout.width,):
        if value.itemsize == 1:
            flags = value.tobytes()
            if not flags.strip(b"\0\1"):
                return flags
        elif value.dtype.kind in "iuf":
            truth = value.astype(bool)
            if truth.astype(value.dtype).tobytes() == value.tobytes():
                return truth.tobytes()
    elif type(value) is list and len(value) == layout.width and set(map(type, value)) == {bool}:
        return bytes(value)
    by_part = _by_part(value, layout)
    if by_part:
        return b"".join(decode_flags(mask, part, takes_counts) for mask, part in by_part)
    numbers = _end_to_end(value, layout)
    if not are_zero_or_one(numbers):
        are_counts = are_whole(numbers) and numbers.min() >= 0
        if not (are_counts and takes_counts):
            raise InvalidMask(value, "flags of 0 or 1", _fix_for_numbers(numbers))
    return numbers.astype(bool).tobytes()


def _by_part(value: Any, layout: MaskLayout) -> list[tuple[Any, MaskLayout]]:
    """Return each part's mask, if the value is a tuple or dict like the actions, as Gymnasium has them."""
    if not layout.parts or not isinstance(value, Mapping | tuple):
        return []
    keys = layout.parts.keys(), parts(layout.space).keys()  # A Box part's is None, or left out.
    if parts(value).keys() not in keys or all(map(np.isscalar, parts(value).values())):
        return []
    return [(value[key], part) for key, part in layout.parts.items()]


def _end_to_end(value: Any, layout: MaskLayout) -> np.ndarray:
    """Return the value's numbers in the order of the layout's flags, or raise if that order is in doubt."""
    if has_sets(value):
        raise InvalidMask(value, _expected_flags(layout), f"{USE_INDICES} {NAME_ANOTHER}")
    arrays = arrays_in(value)
    numbers = arrays[0].ravel() if len(arrays) == 1 else np.concatenate(arrays, axis=None)
    if len(numbers) != layout.width:
        unpadded = _without_padding(arrays, layout)
        if unpadded is None:
            raise InvalidMask(value, _expected_flags(layout), _fix_for_length(numbers, layout))
        return unpadded
    if len(arrays) == 1:
        is_in_order = layout.is_shape_of_flags(arrays[0].shape)
    else:
        is_in_order = _follow_the_dimensions(arrays, layout)
    if not is_in_order:
        fix = "Flatten it in the order of the actions, or put each dimension's flags on the last axis."
        raise InvalidMask(value, _expected_flags(layout), fix)
    return numbers


def _follow_the_dimensions(arrays: list[np.ndarray], layout: MaskLayout) -> bool:
    """Whether each of several arrays is one dimension's, or has rows that hold whole dimensions."""
    end_by_start = dict(layout.spans)
    start = 0
    for array in arrays:
        end = start + array.size
        if end_by_start.get(start) != end:
            if not array.size:
                return False
            if any(row_start not in end_by_start for row_start in range(start, end, array.shape[-1])):
                return False
        start = end
    return True


def _without_padding(arrays: list[np.ndarray], layout: MaskLayout) -> np.ndarray | None:
    """Join a row for each dimension, all as long as the longest. None unless all the padding is false."""
    longest, count = max(layout.sizes), len(layout.sizes)
    shapes = long_axes((count, longest)), long_axes((*layout.action_shape, longest))
    if len(arrays) > 1 or long_axes(arrays[0].shape) not in shapes:
        return None
    rows = arrays[0].reshape(count, longest)
    is_flag = np.arange(longest) < np.array(layout.sizes)[:, None]
    if rows[~is_flag].any():
        return None
    return rows[is_flag]


def _expected_flags(layout: MaskLayout) -> str:
    if len(layout.sizes) == 1:
        return f"{layout.width} flags for {layout.space}"
    return f"{layout.width} flags (flat, or rows of {reprlib.repr(layout.sizes)}) for {layout.space}"


def _fix_for_length(flat: np.ndarray, layout: MaskLayout) -> str:
    if isinstance(layout.space, spaces.MultiBinary) and len(flat) == len(layout.sizes):
        return (
            'One flag for a bit could mean "may be 1" or "may change". '
            "Give two for each bit, [may be 0, may be 1], or name an action_mask that does."
        )
    if len(layout.sizes) > 1 and len(flat) == math.prod(layout.sizes):
        return f"{USE_TABLE} {NAME_ANOTHER}"
    if flat.dtype != bool and are_whole(flat):
        return f"{USE_INDICES} {NAME_ANOTHER}"
    return NAME_ANOTHER


def _fix_for_numbers(numbers: np.ndarray) -> str:
    fix = "Return True or 1 for a legal action, and False or 0 for the others."
    if numbers.max() == 0:
        return f"{fix} For a mask that is added to the logits, that is `mask == 0`."
    if not are_whole(numbers):
        return fix
    if numbers.min() < 0:
        return f"{fix} {USE_INDICES}"
    return f"{fix} {USE_COUNTS} {USE_INDICES}"


def decode_indices(value: Any, layout: MaskLayout) -> bytes:
    """Read the legal actions themselves: one list, or one list for each dimension."""
    if type(value) is list and len(layout.sizes) == 1:
        usual = _flags_of_ints(value, layout)
        if usual is not None:
            return usual
    by_part = _by_part(value, layout)
    if by_part:
        return b"".join(starmap(decode_indices, by_part))
    rows = rows_in(value)
    if len(layout.sizes) == 1 and all(len(row) == 1 for row in rows):
        rows = [np.concatenate(rows)]
    if len(rows) == 1 and not len(rows[0]):
        return bytes(layout.width)
    if len(rows) != len(layout.sizes):
        fix = NAME_ANOTHER
        if len(layout.sizes) > 1:
            fix = USE_COMBINATIONS
        expected = f"one list of legal values for each dimension of {layout.space}"
        raise InvalidMask(value, expected, f"{USE_FLAGS} {fix}")
    flags = bytearray(layout.width)
    for row, start, (low, high) in zip(rows, layout.starts, layout.spans, strict=True):
        size, legal = high - low, row.tolist()
        if not legal:
            continue
        expected = f"legal actions from {start} to {start + size - 1} for {layout.space}"
        if row.dtype == bool or (len(legal) == size > 2 and set(legal) <= {0, 1}):
            raise InvalidMask(value, expected, USE_FLAGS)
        if not are_whole(row) or min(legal) < start or max(legal) >= start + size:
            raise InvalidMask(value, expected, NAME_ANOTHER)
        for action in legal:
            flags[low + int(action) - start] = 1
    return bytes(flags)


def _flags_of_ints(legal: list[Any], layout: MaskLayout) -> bytes | None:
    """Read the usual list of legal actions quickly. Return None unless they are distinct ints in range."""
    start, width = layout.starts[0], layout.width
    flags = bytearray(width)
    for action in legal:
        if type(action) is not int or not 0 <= action - start < width:
            return None
        flags[action - start] = 1
    if flags.count(1) == len(legal):
        return bytes(flags)
    return None


def possible_formats(value: Any, layout: MaskLayout) -> set[str]:
    """Return which of flags and indices a value could be, judged by itself. Raises InvalidMask if neither."""
    by_part = _by_part(value, layout)
    if by_part:
        formats = set.intersection(*starmap(possible_formats, by_part))
        if formats:
            return formats
        raise InvalidMask(value, "flags in all its parts, or lists of legal actions in all", NAME_ANOTHER)
    if has_sets(value):
        decode_indices(value, layout)
        return {"indices"}
    rows = rows_in(value)
    numbers = np.concatenate(rows)
    repeats = any(len(set(row.tolist())) < len(row) for row in rows)
    if len(numbers) and (numbers.dtype == bool or (repeats and np.isin(numbers, (0, 1)).all())):
        decode_flags(value, layout)
        return {"flags"}
    formats = set()
    faults = {}
    for name in ("flags", "indices"):
        try:
            decoder_of(name)(value, layout)
            formats.add(name)
        except InvalidMask as invalid:
            faults[name] = invalid
    if not formats:
        are_like_flags = are_zero_or_one(numbers) or len(numbers) == layout.width
        raise faults["flags" if are_like_flags else "indices"]
    return formats


# Over whole combinations: a table of shape `nvec`, or a list of the legal ones


def decode_table(value: Any, layout: MaskLayout) -> bytes:
    """Read a flag for each combination, flat or with an axis for each dimension."""
    sizes, array = tuple(layout.sizes), as_array(value)
    if array is None or not _is_shape_of_table(array.shape, sizes) or not are_zero_or_one(array):
        expected = f"a table of flags of shape {sizes} for {layout.space}"
        raise InvalidMask(value, expected, "Give it an axis for each dimension, in the action's order.")
    return array.astype(bool).tobytes()


def _is_shape_of_table(shape: tuple[int, ...], sizes: tuple[int, ...]) -> bool:
    return shape == sizes or long_axes(shape) in (long_axes(sizes), (math.prod(sizes),))


def decode_combinations(value: Any, layout: MaskLayout) -> bytes:
    """Read a list of the legal combinations as their table."""
    choices = combinations_in(value, layout)
    table = np.zeros(layout.sizes, bool)
    table[tuple(choices.T)] = True
    return table.tobytes()


def ask_combinations(value: Any, layout: MaskLayout) -> Ask:
    """Return what looks up the next dimension's flags in a list of the legal combinations."""
    listed = combinations_in(value, layout)

    def ask(chosen: tuple[int, ...]) -> np.ndarray:
        depth = len(chosen)
        following = listed[(listed[:, :depth] == chosen).all(1), depth]
        return np.bincount(following, minlength=layout.sizes[depth]) > 0

    return ask


def combinations_in(value: Any, layout: MaskLayout) -> np.ndarray:
    """Return a row for each, counting from 0. They may be the actions of a Dict or a Tuple themselves."""
    items = value
    if hasattr(value, "__iter__") and not isinstance(value, np.ndarray):
        items = list(value)
    array = as_array(items)
    if array is None and isinstance(items, list) and layout.parts:
        with suppress(LookupError, TypeError, ValueError):
            if isinstance(items[0], Mapping | tuple):
                array = layout.choices(items) + layout.starts
    if array is not None:
        if not array.size:
            return np.zeros((0, len(layout.sizes)), int)
        if array.dtype != bool and array.shape[1:] == (len(layout.sizes),) and _are_actions(array, layout):
            return array.astype(int) - layout.starts
    expected = f"a list of legal actions of {layout.space}, each with a value for every dimension"
    raise InvalidMask(value, expected, NAME_ANOTHER)


def joint_format(value: Any, layout: MaskLayout, is_named_mask: bool) -> str | None:
    """Return "table", "combinations" or None. Raises InvalidMask for a value that has two readings."""
    sizes, count = tuple(layout.sizes), len(layout.sizes)
    array = as_array(value)
    if count == 1 or isinstance(layout.space, spaces.MultiBinary):
        return None
    if array is None:
        if _lists_actions(value, layout):
            return "combinations"
        return None
    if has_sets(value) and not isinstance(value, Set):
        return None  # The legal values of each dimension.
    are_flags = are_zero_or_one(array) and not isinstance(value, Set)
    is_table = long_axes(array.shape) == long_axes(sizes) and are_flags
    is_list = array.ndim == 2 and array.shape[1] == count and array.dtype != bool
    if is_table and sizes == (count, max(sizes)):
        if type(value) is tuple and len(set(sizes)) == 1:
            return None  # Gymnasium's own way to write one mask for each dimension.
        what = "one reading: this could be a table of combinations, or a row for each dimension"
        fix = f"{_SAY_WHICH} table or flags."
        if is_list:
            fix += " If these are whole legal actions, set it to combinations."
        raise InvalidMask(value, what, fix)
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


def check_size(value: Any, layout: MaskLayout) -> None:
    """Raise InvalidMask if the actions have too many combinations for a table."""
    if not layout.has_table:
        expected = f"a mask over at most {MOST_COMBINATIONS:,} combinations, and {layout.space} has more"
        raise InvalidMask(value, expected, "Give each single env a method next_action_mask(chosen).")


# The table of formats


@dataclass(frozen=True)
class MaskFormat:
    """One value of `action_mask_format`. Its functions raise InvalidMask for a value that does not fit.

    :param decode: gives a flag for each value of each dimension, or if `is_joint` for each combination
    :param is_joint: it says which whole combinations are legal
    :param ask: answers for one dimension at a time, so that a joint format may be too large for a table
    """

    decode: Decoder
    is_joint: bool = False
    ask: Callable[[Any, MaskLayout], Ask] | None = None


MASK_FORMATS = {
    "flags": MaskFormat(decode_flags),
    "indices": MaskFormat(decode_indices),
    "table": MaskFormat(decode_table, is_joint=True),
    "combinations": MaskFormat(decode_combinations, is_joint=True, ask=ask_combinations),
}


def is_joint(mask_format: str | None) -> bool:
    """Whether it is the name of a format over whole combinations."""
    return mask_format in MASK_FORMATS and MASK_FORMATS[mask_format].is_joint


def decoder_of(mask_format: str, takes_counts: bool = False) -> Decoder:
    if mask_format == "flags" and takes_counts:
        return partial(decode_flags, takes_counts=True)
    return MASK_FORMATS[mask_format].decode


def asker(value: Any, layout: MaskLayout, mask_format: str, takes_counts: bool = False) -> Ask:
    """Return what answers for one dimension at a time.

    :param value: a mask in a joint format, or a function of the env's values like `next_action_mask`
    """
    ask_of_format = MASK_FORMATS[mask_format].ask
    if ask_of_format is not None:
        return ask_of_format(value, layout)
    decode = decoder_of(mask_format, takes_counts)

    def ask(chosen: tuple[int, ...]) -> np.ndarray:
        depth, env_values = len(chosen), tuple(map(add, chosen, layout.starts))
        try:
            flags = decode(value(env_values), _dimension(layout.sizes[depth], layout.starts[depth]))
        except InvalidMask as fault:
            fault.args = (f"after the choice {env_values} {fault}",)
            raise
        return np.frombuffer(flags, bool).copy()

    return ask


@cache
def _dimension(size: int, start: int) -> MaskLayout:
    return MaskLayout(spaces.Discrete(size, start=start))
