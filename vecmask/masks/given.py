"""Masks as a caller of `predict` has them, for one observation or a batch, brought to a policy's form."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

import numpy as np
from gymnasium import spaces

from vecmask.errors import MaskError
from vecmask.masks.arrays import are_zero_or_one, as_array, has_sets, rows_in
from vecmask.masks.faults import InvalidMask, describe
from vecmask.masks.formats import (
    MASK_FORMATS,
    Decoder,
    asker,
    decode_flags,
    decode_indices,
    decode_table,
    decoder_of,
    is_joint,
    joint_format,
    possible_formats,
)
from vecmask.masks.forms import MaskForm, Masks, NextMasks
from vecmask.masks.layout import MaskLayout
from vecmask.masks.reader import one_for_each_env
from vecmask.nested import leaves


def checked_masks(
    masks: Any, space: spaces.Space, env_layout: MaskLayout | None = None, mask_format: str = "auto"
) -> np.ndarray:
    """Return masks from anywhere but our backends as bool `(rows, width)`, with a legal action in each row.

    :param env_layout: that of the env's own actions, if `space` is adapted from them
    :param mask_format: the `format_for_predict` of the masks in training
    """
    layout = None  # That of a Discrete space is built only if it is needed: this runs at every step.
    if isinstance(space, spaces.Discrete):
        width, firsts = int(space.n), [0]
    else:
        layout = MaskLayout(space)
        width, firsts = layout.width, [low for low, _ in layout.spans]
    if type(masks) is list and set(map(type, masks)) == {bool}:
        masks = np.array(masks)
    usual_kinds = "biuf" if mask_format in ("auto", "flags") else "b"
    is_usual = type(masks) is np.ndarray and masks.dtype.kind in usual_kinds and masks.shape[-1:] == (width,)
    if is_usual and masks.size and are_zero_or_one(masks):
        flags = masks.astype(bool, copy=False).reshape(-1, width)
    elif env_layout is not None and env_layout.width == width:  # There may be another number of items.
        flags = _given_flags(masks, env_layout, mask_format)
    else:
        flags = _given_flags(masks, layout or MaskLayout(space), mask_format)
    allows_some = np.logical_or.reduceat(flags, firsts, axis=1)
    if np.count_nonzero(allows_some) < allows_some.size:
        raise _all_false(int(allows_some.all(axis=1).argmin()))
    return flags


def checked_dependent_masks(
    masks: Any,
    space: spaces.Space,
    env_layout: MaskLayout | None,
    mask_format: str,
    dependent_format: str | None,
) -> Masks:
    """Do as `checked_masks`, for a policy that can also take masks over combinations.

    :param dependent_format: that of the masks in training, if their choices depended on each other
    """
    if isinstance(space, spaces.Discrete):
        return checked_masks(masks, space, env_layout, mask_format)
    layout = MaskLayout(space)
    if env_layout is not None:
        layout.starts, layout.parts, layout.space = env_layout.starts, env_layout.parts, env_layout.space
    if not dependent_format:  # Of (2, k), a row for each dimension has a table's shape.
        masks = _joined_flags(masks, layout)
    joint = _given_joint_masks(masks, layout, dependent_format, mask_format == "flags")
    if joint is None:
        return checked_masks(masks, space, env_layout, mask_format)
    return joint


def one_for_each(masks: Any, count: int) -> Any:
    """Return checked masks for `count` observations. One array serves them all."""
    if len(masks) == count:
        return masks
    if len(masks) > 1 or isinstance(masks, MaskForm):
        raise MaskError(f"there are {len(masks)} masks for {count} observations; expected one for each.")
    return masks.repeat(count, 0)


def _all_false(row: int) -> MaskError:
    return MaskError(f"env {row}: its mask is all false; expected at least one legal action.", row)


# For each dimension on its own


def _given_flags(given: Any, layout: MaskLayout, mask_format: str) -> np.ndarray:
    """Return bool `(rows, width)` for one mask or a batch, of flags or of legal actions.

    :param mask_format: that of the model's training. Under "flags" a count is a flag too, and under "indices"
        even a list of only 0 and 1 may be the legal actions.
    """
    if isinstance(given, Iterator):
        given = list(given)
    if mask_format not in ("auto", "flags", "indices"):  # Such a format is never guessed, and so goes first.
        decoded = _one_or_a_batch(given, layout, MASK_FORMATS[mask_format].decode)
        if decoded is not None:
            return decoded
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
    return _one_or_a_batch(given, layout, decoder_of("flags", takes_counts))


def _one_or_a_batch(given: Any, layout: MaskLayout, decode: Decoder) -> np.ndarray | None:
    """Decode the value as one mask, or else as a batch of them. None if it is neither."""
    for masks in ([given], _masks_of_batch(given)):
        with suppress(InvalidMask):
            if masks:
                return stacked([decode(mask, layout) for mask in masks])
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


# Over combinations


def _joined_flags(given: Any, layout: MaskLayout) -> Any:
    """Return one env's flags end to end, if it has them part by part or in a row for each dimension."""
    with suppress(InvalidMask):
        return np.frombuffer(decode_flags(given, layout), bool).copy()
    return given


def _given_joint_masks(
    given: Any, layout: MaskLayout, trained_format: str | None, takes_counts: bool = False
) -> Masks | None:
    """Return None for flags of each dimension, which only a model that was trained on those may be given."""
    if isinstance(given, MaskForm):
        return given
    if len(layout.sizes) == 1:
        return None
    readings = [[given]]
    if isinstance(given, list | tuple | np.ndarray) or hasattr(given, "cpu"):
        readings.append(given)  # It may be a batch.
    for rows in filter(len, readings):
        with suppress(InvalidMask):
            masks = _joint_masks(rows, layout, trained_format, takes_counts)
            if masks is not None:
                return masks
    if trained_format is None:
        return None
    what = f"the masks are {describe(given)}, and this model's choices depend on each other."
    forms = f"a table of shape {tuple(layout.sizes)}, or what the env gave in training"
    raise MaskError(f"{what} Pass {forms}: its legal combinations, or its next_action_mask itself.")


def _joint_masks(rows: Any, layout: MaskLayout, trained: str | None, takes_counts: bool) -> Masks | None:
    """Read a mask for each observation: as a function, in the format of training, or as a table."""
    if callable(rows[0]):
        if trained not in MASK_FORMATS or is_joint(trained):
            trained = "flags"
        return _asking(rows, layout, trained, takes_counts)
    if trained is not None and is_joint(trained) and trained != "table":
        with suppress(InvalidMask):
            if MASK_FORMATS[trained].ask is not None:
                return _asking(rows, layout, trained)
            return _checked_tables([MASK_FORMATS[trained].decode(row, layout) for row in rows], layout)
    tables = [decode_table(row, layout) for row in rows]
    if np.ndim(rows[0]) == 1 and trained != "table":
        return None  # Of 2 x 2, flags for each dimension are as many as a flat table's.
    return _checked_tables(tables, layout)


def _checked_tables(tables: list[bytes], layout: MaskLayout) -> np.ndarray:
    for row, table in enumerate(tables):
        if 1 not in table:
            raise _all_false(row)
    return stacked(tables).reshape(-1, *layout.sizes)


def _asking(rows: Any, layout: MaskLayout, mask_format: str, takes_counts: bool = False) -> NextMasks:
    asks = [asker(row, layout, mask_format, takes_counts) for row in rows]

    def apply(function: Any, arguments: dict[int, Any]) -> list[Any]:
        try:
            return [function(asks[row], argument) for row, argument in arguments.items()]
        except InvalidMask as fault:
            raise MaskError(f"the mask {fault}") from None

    return NextMasks(apply, range(len(asks)), layout.starts, layout.sizes)
