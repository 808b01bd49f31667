"""Hold the source of a mask against the env's others, for as long as it runs.

Two sources often agree at a reset, where all is legal, and part later. Either may then be the wrong one.
"""

import random
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy import ndarray

from vecmask.masks.discovery import CONVENTION, Getter, Sources, formats_of
from vecmask.masks.faults import Conflict, InvalidMask, MaskFault
from vecmask.masks.formats import Decoder, decoder_of, is_joint, possible_formats
from vecmask.masks.forms import as_tables
from vecmask.masks.layout import MaskLayout
from vecmask.masks.options import MaskOptions

SEARCHED_READS = 8
"""For so many masks, other sources are looked for. Some show only once the env has taken a step."""

FIRST_READS = 256
"""For so many masks, which is more than preflight's probe reads, every source is asked each time."""

MEAN_GAP = 16
"""From then on a costly source is asked for one mask in so many."""


@dataclass(frozen=True)
class Rival:
    """Another source of the same mask.

    :param readings: a decoder for each format that it may be in
    :param is_method: asking it runs the env's code
    :param is_joint: it is over combinations
    """

    source: MaskOptions
    get: Getter
    readings: list[Decoder]
    is_method: bool
    is_joint: bool

    @property
    def is_costly(self) -> bool:
        return self.is_method or self.is_joint


class Rivals:
    """The other sources of one env, agent or batch.

    One that lies ready in an info, an observation or an attribute is compared at every step.

    :param chosen: the source in use
    :param formats: those that its values may be in
    """

    def __init__(
        self, chosen: MaskOptions, formats: Collection[str], layout: MaskLayout, sources: Sources
    ) -> None:
        self._chosen, self._layout, self._sources = chosen, layout, sources
        self._is_joint = any(map(is_joint, formats))
        self.narrow(formats)
        self._rivals: list[Rival] = []
        self._seen = {chosen.label}
        self._reads, self._next_full_read = 0, 0
        # Uneven gaps, since an even one could miss the same step of every episode.
        self._gaps = random.Random(0)

    @staticmethod
    def may_question(chosen: MaskOptions, sources: Sources) -> bool:
        """Not a source that the user has named, nor sb3-contrib's method."""
        is_convention = chosen.label == CONVENTION and sources.is_method(chosen.name)
        return chosen.source_was_found and not is_convention

    @property
    def are_ruled_out(self) -> bool:
        """Whether the env has turned out to have only one source."""
        return not self._rivals and self._reads >= SEARCHED_READS

    def narrow(self, formats: Collection[str]) -> None:
        self._readings = [decoder_of(name, self._chosen.takes_counts) for name in formats]

    def compare(self, value: Any, obs: Any, info: Any) -> None:
        """Raise a Conflict if another source allows other actions than `value`, in any row of a batch."""
        self._reads += 1
        if self._reads <= SEARCHED_READS:
            self._search(obs, info)
        asks_all = self._reads >= self._next_full_read
        if asks_all and self._reads >= FIRST_READS:
            self._next_full_read = self._reads + self._gaps.randrange(1, 2 * MEAN_GAP)
        for rival in self._rivals:
            if rival.is_costly and not asks_all:
                continue
            conflict = self._conflict_with(rival, value, obs, info)
            if conflict is None:
                continue
            if not self._was_stale(rival, value, obs, info):
                raise conflict
            self._rivals = [other for other in self._rivals if other is not rival]

    def _search(self, obs: Any, info: Any) -> None:
        for label in self._sources.labels(obs, info):
            if label not in self._seen:
                with suppress(Exception):  # A source that is not in use need not answer, or be a mask.
                    self._add(replace(self._chosen, source=label), obs, info)

    def _add(self, source: MaskOptions, obs: Any, info: Any) -> None:
        get = self._sources.getter(source)
        formats = self._formats_of(source, self._sources.first_value(get, obs, info))
        if not formats:
            return
        self._seen.add(source.label)
        is_over_combinations = any(map(is_joint, formats))
        if self._is_joint and not is_over_combinations:
            return  # A mask for each dimension cannot say what a table does.
        if is_over_combinations and not self._layout.has_table:
            return
        readings = [decoder_of(name, takes_counts=True) for name in formats]
        is_method = source.origin == "env" and self._sources.is_method(source.name)
        self._rivals.append(Rival(source, get, readings, is_method, is_over_combinations))

    def _formats_of(self, source: MaskOptions, value: Any) -> set[str]:
        """Return the formats that a rival may be in. The user's setting speaks only of the source in use."""
        layout, sources = self._layout, self._sources
        with suppress(InvalidMask):
            return formats_of(value, MaskOptions(source.source), layout, sources)
        if is_joint(self._chosen.format):
            with suppress(InvalidMask):
                return formats_of(value, source, layout, sources)
        # Counts, or the legal actions under the name of a mask.
        formats = set()
        with suppress(InvalidMask):
            formats |= formats_of(value, MaskOptions(source.source, "flags"), layout, sources)
        with suppress(InvalidMask):
            formats |= possible_formats(value, layout)
        return formats

    def _conflict_with(self, rival: Rival, value: Any, obs: Any, info: Any) -> Conflict | None:
        try:
            other = rival.get(obs, info)
        except Exception:
            return None  # A source that is not in use need not answer.
        if _are_identical(value, other):
            return None
        pairs = zip(value, other, strict=True) if self._sources.is_batch else [(value, other)]
        for row, (mask, other_mask) in enumerate(pairs):
            if isinstance(other_mask, Iterator):
                other_mask = list(other_mask)
            difference = self._difference(rival, mask, other_mask)
            if difference is not None:
                return Conflict(self._chosen.label, mask, rival.source.label, other_mask, difference, row)
        return None

    def _difference(self, rival: Rival, mask: Any, other_mask: Any) -> str | None:
        """Say what only one of two masks allows. None if they can be read alike, or if one cannot be read."""
        if _are_identical(mask, other_mask):
            return None
        ours, theirs = self._flags(mask, self._readings), self._flags(other_mask, rival.readings)
        if rival.is_joint and not self._is_joint:
            ours = [self._as_table(flags) for flags in ours]
        if not ours or not theirs:
            return None
        for flags in theirs:
            # Under a name such as `valid_actions`, an env often lists all the actions that it has.
            is_catalogue = not rival.source.is_named_mask and 0 not in flags
            if flags in ours or is_catalogue:
                return None
        place = int(np.argmax(np.frombuffer(ours[0], bool) != np.frombuffer(theirs[0], bool)))
        allowing = self._chosen if ours[0][place] else rival.source
        return f"Only {allowing.label} allows {self._name_of(place, rival.is_joint)}."

    def _flags(self, mask: Any, readings: list[Decoder]) -> list[bytes]:
        """Return the flags of each reading that the mask has."""
        decoded = []
        for decode in readings:
            try:
                decoded.append(decode(mask, self._layout))
            except MaskFault:
                continue
        return decoded

    def _as_table(self, flags: bytes) -> bytes:
        return as_tables(np.frombuffer(flags, bool)[None], self._layout.sizes).tobytes()

    def _name_of(self, place: int, is_in_table: bool) -> str:
        """Return the choice that the flag at this place stands for."""
        layout = self._layout
        if is_in_table:
            choices = np.add(np.unravel_index(place, layout.sizes), layout.starts)
            return f"the combination {tuple(choices.tolist())}"
        dimension = next(index for index, (_, end) in enumerate(layout.spans) if place < end)
        choice = place - layout.spans[dimension][0] + layout.starts[dimension]
        if len(layout.sizes) == 1:
            return f"action {choice}"
        return f"{choice} in dimension {dimension}"

    def _was_stale(self, rival: Rival, value: Any, obs: Any, info: Any) -> bool:
        """Whether it is an attribute that agrees once the env's methods, which may keep it, have run."""
        if rival.source.origin != "env" or rival.is_method:
            return False
        for other in self._rivals:
            if other.is_method:
                with suppress(Exception):
                    other.get(obs, info)
        return self._conflict_with(rival, value, obs, info) is None


def _are_identical(first: Any, second: Any) -> bool:
    """Whether two sources hand out the same array, or copies of it, which is quick to tell."""
    if first is second:
        return True
    if type(first) is not ndarray or type(second) is not ndarray:
        return False
    if first.dtype != second.dtype and not first.itemsize == second.itemsize == 1:
        return False
    return first.tobytes() == second.tobytes()
