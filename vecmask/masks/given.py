"""Masks over combinations as a caller of `predict` has them, for one observation or a batch."""

from contextlib import suppress
from typing import Any

import numpy as np

from vecmask.errors import MaskError
from vecmask.masks.decode import asker, decode_flags
from vecmask.masks.dependent import Masks, NextMasks
from vecmask.masks.faults import InvalidMask, describe
from vecmask.masks.joint import combinations_in, decode_table
from vecmask.masks.layout import MaskLayout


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


def given_joint_masks(given: Any, layout: MaskLayout, trained_format: str | None) -> Masks | None:
    """None for flags of each dimension, which only a model that was trained on those may be given."""
    if isinstance(given, NextMasks):
        return given
    if len(layout.sizes) == 1:
        return None
    is_batch = isinstance(given, list | tuple | np.ndarray) or hasattr(given, "cpu")
    for rows in ([given], given) if is_batch else ([given],):
        with suppress(InvalidMask):
            if len(rows) and (masks := _read(rows, layout, trained_format)) is not None:
                return masks
    if trained_format is None:
        return None
    what = f"the masks are {describe(given)}, and this model's choices depend on each other."
    forms = f"a table of shape {tuple(layout.sizes)}, or what the env gave in training"
    raise MaskError(f"{what} Pass {forms}: its legal combinations, or its next_action_mask itself.")


def _read(rows: Any, layout: MaskLayout, trained_format: str | None) -> Masks | None:
    if callable(rows[0]):
        return _asking(rows, layout, "indices" if trained_format == "indices" else "flags")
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


def _asking(rows: Any, layout: MaskLayout, mask_format: str) -> NextMasks:
    asks = [asker(row, layout, mask_format) for row in rows]

    def apply(function: Any, arguments: dict[int, Any]) -> list[Any]:
        try:
            return [function(asks[row], argument) for row, argument in arguments.items()]
        except InvalidMask as fault:
            raise MaskError(f"the mask {fault}") from None

    return NextMasks(apply, range(len(asks)), layout.starts)
