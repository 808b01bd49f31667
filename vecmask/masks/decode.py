"""Turn what an env calls a mask into flags, or say exactly why it does not fit.

Flags are `bytes`, one 0 or 1 each. This runs for every env at every step, and on a few dozen flags the
methods of `bytes` are ten times as fast as NumPy's.
"""

import math
import reprlib
from collections.abc import Iterable, Mapping
from functools import cache
from itertools import starmap
from operator import add
from typing import Any

import numpy as np
from gymnasium import spaces

from vecmask.masks.dependent import Ask
from vecmask.masks.faults import InvalidMask, NotNumbers
from vecmask.masks.joint import combinations_in, decode_combinations, decode_table
from vecmask.masks.layout import MaskLayout
from vecmask.nested import parts

USE_INDICES = "If these are the legal actions themselves, set action_mask_format: indices."
USE_FLAGS = "If these are one flag for each action, set action_mask_format: flags."
NAME_ANOTHER = "Fix the env, or name another source with action_mask."
USE_TABLE = "If it has a flag for each combination, set action_mask_format: table."
USE_COMBINATIONS = "If these are whole legal actions, set action_mask_format: combinations."


def decode_flags(value: Any, layout: MaskLayout) -> bytes:
    """Read one flag for each action: flat, or one row for each dimension."""
    if type(value) is np.ndarray and value.shape == (layout.width,):
        if value.itemsize == 1:
            flags = value.tobytes()
            if not flags.strip(b"\0\1"):
                return flags
        elif value.dtype.kind in "iuf":
            truth = value.astype(bool)
            if truth.astype(value.dtype).tobytes() == value.tobytes():
                return truth.tobytes()
    return _decode_any_flags(value, layout)


def _by_part(value: Any, layout: MaskLayout) -> list[tuple[Any, MaskLayout]]:
    """Each part's own mask, if the value is a tuple or dict like the actions, as in Gymnasium's `sample`."""
    keys = layout.parts.keys(), parts(layout.space).keys()  # A Box part's is None, or left out.
    is_alike = bool(layout.parts) and isinstance(value, Mapping | tuple) and parts(value).keys() in keys
    if not is_alike or all(map(np.isscalar, parts(value).values())):
        return []
    return [(value[key], part) for key, part in layout.parts.items()]


def _decode_any_flags(value: Any, layout: MaskLayout) -> bytes:
    if by_part := _by_part(value, layout):
        return b"".join(starmap(decode_flags, by_part))
    rows = _rows(value)
    flat = rows[0] if len(rows) == 1 else _join_dimensions(value, rows, layout)
    if len(flat) != layout.width:
        raise InvalidMask(value, _expected_flags(layout), _fix_for_length(flat, layout))
    truth = flat.astype(bool)
    if flat.dtype != bool and (truth != flat).any():
        fix = "Return True or 1 for a legal action, and False or 0 for the others."
        raise InvalidMask(value, "flags of 0 or 1", f"{fix} {USE_INDICES}" if _are_whole(flat) else fix)
    return truth.tobytes()


def _join_dimensions(value: Any, rows: list[np.ndarray], layout: MaskLayout) -> np.ndarray:
    lengths, sizes, expected = [len(row) for row in rows], layout.sizes, _expected_flags(layout)
    if len(sizes) == 1:
        if sum(lengths) == layout.width and set(lengths) == {1}:
            return np.concatenate(rows)
        fix = "Flatten it in the order of the actions, or name an action_mask that does."
        raise InvalidMask(value, expected, fix)
    padded = len(rows) == len(sizes) and set(lengths) == {max(sizes)}
    if padded and not any(row[size:].any() for row, size in zip(rows, sizes, strict=True)):
        return np.concatenate([row[:size] for row, size in zip(rows, sizes, strict=True)])
    if lengths != sizes:
        hint = USE_TABLE if sum(lengths) == math.prod(sizes) else USE_INDICES
        raise InvalidMask(value, expected, f"{hint} {NAME_ANOTHER}")
    return np.concatenate(rows)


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
    return f"{USE_INDICES} {NAME_ANOTHER}" if flat.dtype != bool and _are_whole(flat) else NAME_ANOTHER


def decode_indices(value: Any, layout: MaskLayout) -> bytes:
    """Read the legal actions themselves: one list, or one list for each dimension."""
    if by_part := _by_part(value, layout):
        return b"".join(starmap(decode_indices, by_part))
    rows = _rows(value)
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
        if not _are_whole(row) or min(legal) < start or max(legal) >= start + size:
            raise InvalidMask(value, expected, NAME_ANOTHER)
        for action in legal:
            flags[low + int(action) - start] = 1
    return bytes(flags)


DECODERS = {
    "flags": decode_flags,
    "indices": decode_indices,
    "table": decode_table,
    "combinations": decode_combinations,
}


def possible_formats(value: Any, layout: MaskLayout) -> set[str]:
    """The formats that `value` could be in, judged by itself alone. Raises InvalidMask if there is none."""
    if by_part := _by_part(value, layout):
        if formats := set.intersection(*starmap(possible_formats, by_part)):
            return formats
        raise InvalidMask(value, "flags in all its parts, or lists of legal actions in all", NAME_ANOTHER)
    rows = _rows(value)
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
        raise faults["flags" if np.isin(numbers, (0, 1)).all() else "indices"]
    return formats


def _rows(value: Any) -> list[np.ndarray]:
    """`value` as one or more rows of numbers, without a leading batch axis of one."""
    try:
        array = np.asarray(plain := _plain(value))
    except ValueError:  # Rows of unequal length.
        array = None
    if array is None or (array.dtype == object and array.ndim == 1):
        if all(np.isscalar(item) for item in plain) and not any(isinstance(item, str) for item in plain):
            array = np.array(list(plain))
        elif all(isinstance(item, Iterable) for item in plain):
            return [row for item in plain for row in _rows(item)]
    if array is None or array.dtype.kind not in "biuf" or array.ndim == 0:
        raise NotNumbers(value, "a list, array or tensor of numbers", NAME_ANOTHER)
    return list(array.reshape(-1, array.shape[-1])) if array.size else [np.zeros(0, dtype=int)]


def _plain(value: Any) -> Any:
    """Tensors, sets and iterators as lists. Everything else as it is."""
    if isinstance(value, np.ndarray | str | bytes | Mapping):
        return value
    if hasattr(value, "tolist"):
        return value.tolist()
    if not isinstance(value, Iterable):
        return value
    items = value if type(value) is list else list(value)
    return [_plain(item) for item in items] if items and isinstance(items[0], Iterable) else items


def _are_whole(numbers: np.ndarray) -> bool:
    return numbers.dtype.kind != "f" or bool(np.isfinite(numbers).all() and (numbers % 1 == 0).all())


def asker(value: Any, layout: MaskLayout, mask_format: str) -> Ask:
    """For a list of combinations, or a function such as `next_action_mask`, which takes the env's values."""
    listed = combinations_in(value, layout) if mask_format == "combinations" else None

    def ask(chosen: tuple[int, ...]) -> np.ndarray:
        depth = len(chosen)
        if listed is not None:
            following = listed[(listed[:, :depth] == chosen).all(1), depth]
            return np.bincount(following, minlength=layout.sizes[depth]) > 0
        own = tuple(map(add, chosen, layout.starts))
        try:
            flags = DECODERS[mask_format](value(own), _dimension(layout.sizes[depth], layout.starts[depth]))
        except InvalidMask as fault:
            fault.args = (f"after the choice {own} {fault}",)
            raise
        return np.frombuffer(flags, bool).copy()

    return ask


@cache
def _dimension(size: int, start: int) -> MaskLayout:
    return MaskLayout(spaces.Discrete(size, start=start))
