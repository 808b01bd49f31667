"""Masks that come for many envs at once: find them, settle their format, and decode them."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from vecmask.errors import MaskError
from vecmask.masks.decode import DECODERS, InvalidMask, NotNumbers, describe
from vecmask.masks.discovery import LIST_NAMES, MASK_NAMES, Finding, agree, ambiguous_format, formats_of
from vecmask.masks.layout import MaskLayout
from vecmask.masks.options import MaskOptions
from vecmask.masks.reader import EmptyMask, MaskDecoder, mask_error
from vecmask.masks.sources import Absent


def find_source(options: MaskOptions, layout: MaskLayout, fetch: Callable[[MaskOptions], Any]) -> MaskOptions:
    """Under "auto", the first known name that `fetch` has rows for. It raises Absent for the others."""
    if options.kind != "auto":
        return options
    for names in (MASK_NAMES, LIST_NAMES):
        for label in (f"{kind}:{name}" for kind in ("env", "info", "obs") for name in names):
            candidate = replace(options, source=label)
            try:
                formats_of(fetch(candidate)[0], candidate, layout)
            except (Absent, NotNumbers):
                continue
            except InvalidMask:
                pass  # Decoding it says what is wrong.
            return candidate
    return replace(options, source="none")


def check_count(rows: Any, count: int, label: str, step: int) -> None:
    if not hasattr(rows, "__len__") or getattr(rows, "ndim", 1) == 0 or len(rows) != count:
        raise MaskError(
            f"step {step}: the mask {label} gave {describe(rows)}; expected one mask for each of "
            f"the {count} envs. For a function of one env, use action_mask: fn:pkg.mod.name.",
            step=step,
        )


class BatchDecoder:
    """Keeps the mask of each env in `masks`. The first rows that it is given settle the format."""

    def __init__(self, layout: MaskLayout, options: MaskOptions, n_envs: int, label: str = "") -> None:
        self.options, self.label = options, label or options.label
        self.masks = np.ones((n_envs, layout.width), dtype=bool)
        self._layout = layout
        self._decoder: MaskDecoder | None = None

    def take(self, rows: Any, ids: np.ndarray, step: int, ages: np.ndarray) -> list[int]:
        """Returns the envs whose episodes must end for want of a legal action. `ages` are those of all."""
        decoder = self._decoder or self._settle(rows, ids, step)
        if self._are_plain(rows) and rows.any(1).all():
            self.masks[ids] = rows
            return []
        stuck = []
        for index, row in zip(ids.tolist(), rows, strict=True):
            try:
                self.masks[index] = np.frombuffer(decoder.decode(row), dtype=bool)
            except (InvalidMask, EmptyMask) as fault:
                age = int(ages[index])
                if not (isinstance(fault, EmptyMask) and self.options.on_empty == "end_episode" and age):
                    raise mask_error(fault, self.label, index, step, age) from None
                stuck.append(index)
        return stuck

    def _are_plain(self, rows: Any) -> bool:
        """Whether they are one byte a flag for a Discrete space, which needs no look at each row."""
        is_array = type(rows) is np.ndarray and rows.itemsize == 1 and rows.shape[1:] == self.masks.shape[1:]
        is_simple = self.options.format == "flags" and len(self._layout.sizes) == 1
        return is_array and is_simple and not rows.tobytes().strip(b"\0\1")

    def final(self, row: Any) -> np.ndarray | None:
        """The mask of an episode's last observation, which may be empty. None if it is no mask."""
        try:
            return np.frombuffer(DECODERS[self.options.format](row, self._layout), dtype=bool).copy()
        except InvalidMask:
            return None

    def _settle(self, rows: Sequence[Any], ids: np.ndarray, step: int) -> MaskDecoder:
        findings = []
        for index, row in zip(ids.tolist(), rows, strict=True):
            try:
                findings.append(Finding(self.label, formats_of(row, self.options, self._layout)))
            except InvalidMask as fault:
                raise mask_error(fault, self.label, index, step, 0) from None
        formats = agree(findings).formats
        if len(formats) > 1:
            raise mask_error(ambiguous_format(rows[0]), self.label, 0, step, 0)
        self.options = replace(self.options, format=next(iter(formats)))
        self._decoder = MaskDecoder(self._layout, self.options)
        return self._decoder
