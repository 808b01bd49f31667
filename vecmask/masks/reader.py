"""Read the masks of an env, an agent or a batch, step after step."""

import math
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from gymnasium import spaces
from numpy import ndarray

from vecmask.errors import MaskError
from vecmask.masks.discovery import Finding, Getter, Sources, discover
from vecmask.masks.faults import Conflict, DeadEnd, EmptyMask, MaskFault, describe
from vecmask.masks.formats import Decoder, asker, decoder_of, possible_formats
from vecmask.masks.layout import MaskLayout
from vecmask.masks.options import MaskOptions
from vecmask.masks.rivals import Rivals
from vecmask.nested import leaves, take


class MaskReader:
    """The masks of one env, one agent or one batch of envs. The first observation shows their source.

    From then on, `shape` is that of one mask, and `is_asked` says whether only `ask` has all of it.
    While the values fit both formats, it allows only the actions that are legal in both readings.
    A source that the user has not named is held against the env's others, if it has any.
    """

    def __init__(self, space: spaces.Space, options: MaskOptions, sources: Sources) -> None:
        self.options = options
        self.finding = Finding()
        self.has_discovered = False
        self._space, self._sources = space, sources
        self._get: Getter | None = None
        self._rivals: Rivals | None = None

    def discover(self, obs: Any, info: Any) -> None:
        """Run discovery, which gives `finding` and names the source in `options`."""
        try:
            self.finding = discover(self.options, self._space, self._sources, obs, info)
        except MaskFault as fault:
            fault.label = fault.label or self.options.label
            raise
        self.has_discovered = True
        if self.options.origin == "auto" or not self.finding.formats:
            self.options = self.options.settled(self.finding.label, self.options.format)
        if self.finding.formats:
            self._prepare_to_read()

    def _prepare_to_read(self) -> None:
        self._get = self._sources.getter(self.options)
        self._layout = MaskLayout(self._space)
        settled = replace(self.options, format=min(self.finding.formats))
        self.shape = settled.shape(self._layout)
        self.is_asked = settled.is_asked(self._layout)
        self._flag_layout = self._layout
        if len(self.shape) > 1:  # A table is empty only as a whole.
            self._flag_layout = MaskLayout(spaces.Discrete(math.prod(self.shape)))
        self._is_flat = len(self._flag_layout.sizes) == 1 and not self.is_asked
        if Rivals.may_question(self.options, self._sources) and not self.is_asked:
            self._rivals = Rivals(self.options, self.finding.formats, self._layout, self._sources)
        self.narrow(self.finding.formats)

    def narrow(self, formats: Collection[str]) -> None:
        """Rule out the other formats, unless that would leave none."""
        left = self.finding.formats.intersection(formats)
        if not left:
            return
        self.finding = replace(self.finding, formats=left)
        if self.is_asked:
            self._decode: Decoder = self._first_dimension
        elif len(left) > 1:
            self._decode = self._decode_both_ways
        else:
            self._decode = decoder_of(min(left), self.options.takes_counts)
        if self._rivals is not None:
            self._rivals.narrow(left)
        # One byte a flag, for a Discrete space or in a table, is the usual mask and needs no decoding.
        is_plain = self._is_flat and left in ({"flags"}, {"table"})
        self._plain_shape = self.shape if is_plain else None

    def _first_dimension(self, value: Any, layout: MaskLayout) -> bytes:
        """The other dimensions' flags are all true. `ask` has the real ones."""
        self._ask = asker(value, layout, min(self.finding.formats), self.options.takes_counts)
        first = self._ask(())
        self._allows_all = not first.any()
        return first.tobytes().ljust(layout.width, b"\1")

    def ask(self, chosen: tuple[int, ...]) -> np.ndarray:
        """Return the flags of the dimension that follows these choices, which count from 0."""
        if self._allows_all:  # Only `on_empty_mask: allow_all` lets an episode go on with no first choice.
            return np.ones(self._layout.sizes[len(chosen)], bool)
        try:
            return self._ask(chosen)
        except MaskFault as fault:
            fault.label = self.options.label
            raise

    def _decode_both_ways(self, value: Any, layout: MaskLayout) -> bytes:
        if isinstance(value, Iterator):
            value = list(value)
        self.narrow(possible_formats(value, layout))
        readings = [np.frombuffer(decoder_of(name)(value, layout), bool) for name in self.finding.formats]
        flags = np.logical_and.reduce(readings).tobytes()
        if self.finding.is_ambiguous and layout.empty_dimensions(flags):
            raise self.finding.ambiguity()
        return flags

    def read(self, obs: Any, info: Any, may_be_empty: bool = False, is_last: bool = False) -> bytes | None:
        """Return one byte for each flag, or None if there is no mask. An empty one follows `on_empty_mask`.

        :param obs: None to ask the env again between two steps, when its other sources may be out of date
        :param is_last: no action follows, so the env's sources need not agree
        """
        get = self._get
        if get is None:
            if self.has_discovered:
                return None
            self.discover(obs, info)
            return self.read(obs, info, may_be_empty, is_last)
        try:
            value = get(obs, info)
            if self._rivals is not None and obs is not None and not is_last:
                if isinstance(value, Iterator):
                    value = list(value)
                self._compare(value, obs, info)
            if type(value) is ndarray and value.shape == self._plain_shape and value.itemsize == 1:
                flags = value.tobytes()
                if 1 in flags and not flags.strip(b"\0\1"):
                    return flags
            flags = self._decode(value, self._layout)
            if (self._is_flat and 1 in flags) or may_be_empty:
                return flags
            return self._if_empty(flags)
        except MaskFault as fault:
            fault.label = fault.label or self.options.label
            raise

    def _compare(self, value: Any, obs: Any, info: Any) -> None:
        if self._rivals is not None:
            self._rivals.compare(value, obs, info)
            if self._rivals.are_ruled_out:
                self._rivals = None

    def read_final(self, obs: Any, info: Any) -> np.ndarray | None:
        """Return the mask of an episode's last observation, which may be empty, or None if the env has none.

        Of a batch, it is the first row's.
        """
        try:
            if not self.has_discovered:
                self.discover(obs, info)
            if self._get is None:
                return None
            flags = self._decode(self._sources.first_value(self._get, obs, info), self._layout)
        except Exception:
            # No action follows, so a correct env need not answer: its mask may look past the end of its data.
            return None
        return np.frombuffer(flags, bool).reshape(self.shape).copy()

    def _if_empty(self, flags: bytes) -> bytes:
        empty = self._flag_layout.empty_dimensions(flags)
        if not empty:
            return flags
        if self.options.on_empty == "allow_all":
            opened = bytearray(flags)
            for low, high in (self._flag_layout.spans[dim] for dim in empty):
                opened[low:high] = b"\1" * (high - low)
            return bytes(opened)
        where = "" if self._is_flat else f" in dimension {empty[0]}"
        what = f"is all false{where}; expected at least one legal action in a live episode."
        if self.options.on_empty == "end_episode":
            raise DeadEnd(what)
        raise EmptyMask(what)

    def room(self, masks: np.ndarray) -> np.ndarray:
        """Return `masks`, or as many new ones if discovery has found another shape."""
        if self.finding.formats and masks.shape[1:] != self.shape:
            return np.ones((len(masks), *self.shape), bool)
        return masks

    def compare_rows(
        self, rows: Any, obs: Any, info: Any, ids: np.ndarray, step: int, ages: np.ndarray
    ) -> None:
        """Hold the masks of a batch against its other sources. `obs` and `info` are for their getters."""
        try:
            self._compare(rows, obs, info)
        except Conflict as conflict:
            index = int(ids[conflict.row])
            raise conflict.at(index, step, int(ages[index])) from None

    def read_rows(
        self, rows: Any, out: np.ndarray, ids: np.ndarray, step: int, ages: np.ndarray
    ) -> list[int]:
        """Decode a value for each env of `ids` into `out`, and return the envs that are at a dead end.

        :param ages: the steps that each env of the whole batch has taken in its episode
        """
        is_plain = type(rows) is ndarray and rows.itemsize == 1 and rows.shape[1:] == self._plain_shape
        if is_plain and not rows.tobytes().strip(b"\0\1") and rows.reshape(len(rows), -1).any(1).all():
            out[ids] = rows
            return []
        dead_ends = []
        before = self.finding
        for index, row in zip(ids.tolist(), rows, strict=True):
            try:
                out[index].flat = np.frombuffer(self._if_empty(self._decode(row, self._layout)), bool)
            except MaskFault as fault:
                fault.label = self.options.label
                if not (isinstance(fault, DeadEnd) and ages[index]):
                    raise fault.at(index, step, int(ages[index])) from None
                dead_ends.append(index)
        if self.finding != before:  # A later row has shown the format of the earlier ones.
            return self.read_rows(rows, out, ids, step, ages)
        return dead_ends


def one_for_each_env(rows: Any, n_envs: int, label: str, step: int) -> Any:
    """Return `rows`, which a batch's source gave, once it is known to have that many.

    A dict with a batch for each part of the action becomes a dict for each env.
    """
    if isinstance(rows, Mapping) and rows and not all(index in rows for index in range(n_envs)):
        batches = {key: batch for key, batch in rows.items() if batch is not None}
        for _, batch in leaves(batches):
            one_for_each_env(batch, n_envs, label, step)
        return [take(batches, index) for index in range(n_envs)]
    if not hasattr(rows, "__len__") or getattr(rows, "ndim", 1) == 0 or len(rows) != n_envs:
        what = f"step {step}: the mask {label} gave {describe(rows)}; expected one mask for each of the"
        fix = "For a function of one env, use action_mask: fn:pkg.mod.name."
        raise MaskError(f"{what} {n_envs} envs. {fix}", None, step, fix)
    return rows
