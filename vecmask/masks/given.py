"""Masks as a caller of `predict` has them, for one observation or a batch."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

import numpy as np

from vecmask.errors import MaskError
from vecmask.masks.arrays import are_zero_or_one, as_array, has_sets, rows_in
from vecmask.masks.decode import asker, decode_flags, decode_indices, possible_formats
from vecmask.masks.dependent import Masks, NextMasks
from vecmask.masks.faults import InvalidMask, describe
from vecmask.masks.joint import combinations_in, decode_table, joint_format
from vecmask.masks.layout import MaskLayout
from vecmask.masks.reader import one_for_each_env
from vecmask.nested import leaves


def given_flags(given: Any, layout: MaskLayout, mask_format: str) -> np.ndarray:
    """Return bool `(rows, width)` for one mask or a batch, of flags or of legal actions.

    :param mask_format: that of the model's training. Under "flags" a count is a flag too, and under "indices"
        even a list of only 0 and 1 may be the legal actions.
    """
    if isinstance(given, Iterator):
        given = list(given)
    as_flags = _as_flags(given, layout, takes_counts=mask_format == "flags")
    if as_flags is not None and mask_format != "indices":
        return as_flags
    as_indices = _as_indices(given, layout, mask_format)
    fix = "Pass flags as bools, true where an action is legal, or the legal actions as a set."
    if as_indices is None:
        if as_flags is None:
            expected = f"{layout.width} flags in each, for {layout.space}"
            raise MaskError(f"the masks are {describe(given)}; expected {expected}. {fix}", fix=fix)
        return as_flags
    if as_flags is not None:
        what = f"the masks are {describe(given)}, which could be flags or the legal actions themselves."
        raise MaskError(f"{what} {fix}", fix=fix)
    return as_indices


def stacked(flags: list[bytes]) -> np.ndarray:
    """Return a row of bools for each mask."""
    return np.frombuffer(bytearray().join(flags), bool).reshape(len(flags), -1)


def _as_flags(given: Any, layout: MaskLayout, takes_counts: bool) -> np.ndarray | None:
    array = None if has_sets(given) else as_array(given)
    if array is not None and array.size and array.size % layout.width == 0 and are_zero_or_one(array):
        is_end_to_end = array.ndim == 1 or array.shape[-1:] == (layout.width,)
        if is_end_to_end:
            return array.astype(bool).reshape(-1, layout.width)
    for masks in ([given], _masks_of_batch(given)):
        with suppress(InvalidMask):
            if masks:
                return stacked([decode_flags(mask, layout, takes_counts) for mask in masks])
    return None


def _as_indices(given: Any, layout: MaskLayout, mask_format: str) -> np.ndarray | None:
    # A batch first: of one dimension, [[0], [2]] would pass for one list too.
    for masks in (_masks_of_batch(given), [given]):
        with suppress(InvalidMask):
            if masks and _list_actions(masks, layout, mask_format):
                return stacked([decode_indices(mask, layout) for mask in masks])
    return None


def _list_actions(masks: list[Any], layout: MaskLayout, mask_format: str) -> bool:
    """Whether these can be nothing but lists of legal actions. It may raise InvalidMask if not."""
    if not all("indices" in possible_formats(mask, layout) for mask in masks):
        return False
    if mask_format == "indices":
        return True
    parts = [part for mask in masks for _, part in leaves(mask) if part is not None]
    if all(map(has_sets, parts)):
        return True
    if mask_format == "flags" or any(joint_format(mask, layout, False) for mask in masks):
        return False
    rows = [row for mask in masks for row in rows_in(_without_keys(mask))]
    may_be_counts = any(len(np.unique(row)) < len(row) for row in rows)
    return not may_be_counts and not are_zero_or_one(np.concatenate(rows))


def _without_keys(mask: Any) -> Any:
    if isinstance(mask, Mapping):
        return [_without_keys(part) for part in mask.values() if part is not None]
    return mask


def _masks_of_batch(given: Any) -> list[Any]:
    """Return each observation's mask, if the value is a batch. Nothing if it cannot be one."""
    with suppress(TypeError, LookupError, MaskError):
        if not isinstance(given, Mapping):
            return list(given)
        batches = [batch for _, batch in leaves(given) if batch is not None]
        return list(one_for_each_env(given, len(batches[0]), "", 0))
    return []


def joined_flags(given: Any, layout: MaskLayout) -> Any:
    """One env's flags end to end, if it has them part by part or in a row for each dimension."""
    with suppress(InvalidMask):
        return np.frombuffer(decode_flags(given, layout), bool).copy()
    return given


def one_for_each(masks: Any, count: int) -> Any:
    """Checked masks for `count` observations. One array serves them all."""
    if len(masks) != count and (len(masks) > 1 or isinstance(masks, NextMasks)):
        raise MaskError(f"there are {len(masks)} masks for {count} observations; expected one for each.")
    return masks if len(masks) == count else masks.repeat(count, 0)


def given_joint_masks(
    given: Any, layout: MaskLayout, trained_format: str | None, takes_counts: bool = False
) -> Masks | None:
    """None for flags of each dimension, which only a model that was trained on those may be given."""
    if isinstance(given, NextMasks):
        return given
    if len(layout.sizes) == 1:
        return None
    is_batch = isinstance(given, list | tuple | np.ndarray) or hasattr(given, "cpu")
    for rows in ([given], given) if is_batch else ([given],):
        with suppress(InvalidMask):
            if len(rows) and (masks := _read(rows, layout, trained_format, takes_counts)) is not None:
                return masks
    if trained_format is None:
        return None
    what = f"the masks are {describe(given)}, and this model's choices depend on each other."
    forms = f"a table of shape {tuple(layout.sizes)}, or what the env gave in training"
    raise MaskError(f"{what} Pass {forms}: its legal combinations, or its next_action_mask itself.")


def _read(rows: Any, layout: MaskLayout, trained_format: str | None, takes_counts: bool) -> Masks | None:
    if callable(rows[0]):
        return _asking(rows, layout, "indices" if trained_format == "indices" else "flags", takes_counts)
    if trained_format == "combinations":
        with suppress(InvalidMask):
            for row in rows:
                combinations_in(row, layout)
            return _asking(rows, layout, trained_format)
    tables = np.array([np.frombuffer(decode_table(row, layout), bool) for row in rows])
    if np.ndim(rows[0]) == 1 and trained_format != "table":
        return None  # Of 2 x 2, flags for each dimension are as many as a flat table's.
    for row in np.flatnonzero(~tables.any(1)).tolist():
        raise MaskError(f"env {row}: its mask is all false; expected at least one legal action.", row)
    return tables.reshape(-1, *layout.sizes)


def _asking(rows: Any, layout: MaskLayout, mask_format: str, takes_counts: bool = False) -> NextMasks:
    asks = [asker(row, layout, mask_format, takes_counts) for row in rows]

    def apply(function: Any, arguments: dict[int, Any]) -> list[Any]:
        try:
            return [function(asks[row], argument) for row, argument in arguments.items()]
        except InvalidMask as fault:
            raise MaskError(f"the mask {fault}") from None

    return NextMasks(apply, range(len(asks)), layout.starts)
