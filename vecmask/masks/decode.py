"""Turn what an env calls a mask into flags, or say exactly why it does not fit.

Flags are `bytes`, one 0 or 1 each. This runs for every env at every step, and on a few dozen flags the
methods of `bytes` are ten times as fast as NumPy's.
"""

import math
import reprlib
from collections.abc import Callable, Mapping
from functools import cache, partial
from itertools import starmap
from operator import add
from typing import Any

import numpy as np
from gymnasium import spaces

from vecmask.masks.arrays import are_whole, are_zero_or_one, arrays_in, has_sets, long_axes, rows_in
from vecmask.masks.dependent import Ask
from vecmask.masks.faults import NAME_ANOTHER, InvalidMask
from vecmask.masks.joint import combinations_in, decode_combinations, decode_table
from vecmask.masks.layout import MaskLayout
from vecmask.nested import parts

Decoder = Callable[[Any, MaskLayout], bytes]

USE_COUNTS = "If any number above 0 means legal, set action_mask_format: flags."
USE_INDICES = "If these are the legal actions themselves, set action_mask_format: indices."
USE_FLAGS = "If these are one flag for each action, set action_mask_format: flags."
USE_TABLE = "If it has a flag for each combination, set action_mask_format: table."
USE_COMBINATIONS = "If these are whole legal actions, set action_mask_format: combinations."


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
    """Each part's own mask, if the value is a tuple or dict like the actions, as in Gymnasium's `sample`."""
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
    return None if rows[~is_flag].any() else rows[is_flag]


def _expected_flags(layout: MaskLayout) -> str:
    rows = f" (flat, or rows of {reprlib.repr(layout.sizes)})" if len(layout.sizes) > 1 else ""
    return f"{layout.width} flags{rows} for {layout.space}"


def _fix_for_length(flat: np.ndarray, layout: MaskLayout) -> str:
    if isinstance(layout.space, spaces.MultiBinary) and len(flat) == len(layout.sizes):
        return (
            'One flag for a bit could mean "may be 1" or "may change". '
            "Give two for each bit, [may be 0, may be 1], or name an action_mask that does."
        )
    if len(layout.sizes) > 1 and len(flat) == math.prod(layout.sizes):
        return f"{USE_TABLE} {NAME_ANOTHER}"
    return f"{USE_INDICES} {NAME_ANOTHER}" if flat.dtype != bool and are_whole(flat) else NAME_ANOTHER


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
    if by_part := _by_part(value, layout):
        return b"".join(starmap(decode_indices, by_part))
    rows = rows_in(value)
    if len(layout.sizes) == 1 and all(len(row) == 1 for row in rows):
        rows = [np.concatenate(rows)]
    if len(rows) == 1 and not len(rows[0]):
        return bytes(layout.width)
    if len(rows) != len(layout.sizes):
        fix = USE_COMBINATIONS if len(layout.sizes) > 1 else NAME_ANOTHER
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
    """The quick way for the usual list of legal actions. None unless they are distinct ints in range."""
    start, width = layout.starts[0], layout.width
    flags = bytearray(width)
    for action in legal:
        if type(action) is not int or not 0 <= action - start < width:
            return None
        flags[action - start] = 1
    return bytes(flags) if flags.count(1) == len(legal) else None


DECODERS: dict[str, Decoder] = {
    "flags": decode_flags,
    "indices": decode_indices,
    "table": decode_table,
    "combinations": decode_combinations,
}


def decoder_of(mask_format: str, takes_counts: bool = False) -> Decoder:
    if mask_format == "flags" and takes_counts:
        return partial(decode_flags, takes_counts=True)
    return DECODERS[mask_format]


def possible_formats(value: Any, layout: MaskLayout) -> set[str]:
    """The formats that `value` could be in, judged by itself alone. Raises InvalidMask if there is none."""
    if by_part := _by_part(value, layout):
        if formats := set.intersection(*starmap(possible_formats, by_part)):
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
    formats, faults = set[str](), {}
    for name in ("flags", "indices"):
        try:
            DECODERS[name](value, layout)
            formats.add(name)
        except InvalidMask as invalid:
            faults[name] = invalid
    if not formats:
        are_like_flags = are_zero_or_one(numbers) or len(numbers) == layout.width
        raise faults["flags" if are_like_flags else "indices"]
    return formats


def asker(value: Any, layout: MaskLayout, mask_format: str, takes_counts: bool = False) -> Ask:
    """For a list of combinations, or a function such as `next_action_mask`, which takes the env's values."""
    listed = combinations_in(value, layout) if mask_format == "combinations" else None
    decode = decoder_of(mask_format, takes_counts)

    def ask(chosen: tuple[int, ...]) -> np.ndarray:
        depth = len(chosen)
        if listed is not None:
            following = listed[(listed[:, :depth] == chosen).all(1), depth]
            return np.bincount(following, minlength=layout.sizes[depth]) > 0
        own = tuple(map(add, chosen, layout.starts))
        try:
            flags = decode(value(own), _dimension(layout.sizes[depth], layout.starts[depth]))
        except InvalidMask as fault:
            fault.args = (f"after the choice {own} {fault}",)
            raise
        return np.frombuffer(flags, bool).copy()

    return ask


@cache
def _dimension(size: int, start: int) -> MaskLayout:
    return MaskLayout(spaces.Discrete(size, start=start))
