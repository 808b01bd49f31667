"""The three mask settings, as the YAML and the VecEnv constructors take them."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from vecmask.config.run_config import RunConfig
from vecmask.config.settings import ON_EMPTY_MASK
from vecmask.errors import ConfigError, Problem, not_one_of
from vecmask.masks.formats import MASK_FORMATS, is_joint
from vecmask.masks.layout import MaskLayout

ORIGINS = ("env", "info", "obs", "fn", "batch", "next")


@dataclass(frozen=True)
class MaskOptions:
    """Where the mask comes from, how it is written, and what to do when it allows nothing.

    :param source_was_found: discovery has picked the source, so it is held against the env's others
    :param format_was_found: discovery has told the format, which the user has left open
    """

    source: str | Callable[..., Any] = "auto"
    format: str = "auto"
    on_empty: str = "error"
    source_was_found: bool = False
    format_was_found: bool = False

    @classmethod
    def of(cls, config: RunConfig) -> "MaskOptions":
        params = config.params
        return cls(params.action_mask, params.action_mask_format, params.on_empty_mask)

    def settled(self, source: str | Callable[..., Any], mask_format: str) -> "MaskOptions":
        """Return these options with a source and a format, and a note of which the user has left open."""
        return replace(
            self,
            source=source,
            format=mask_format,
            source_was_found=self.source_was_found or self.source == "auto",
            format_was_found=self.format_was_found or self.format == "auto",
        )

    def __post_init__(self) -> None:
        problems = list(self._problems())
        if problems:
            raise ConfigError(*problems)

    def _problems(self) -> Iterator[Problem]:
        if self.source not in ("auto", "none") and not (self.origin in ORIGINS and self.name):
            fix = "Use auto, none, env:NAME, info:KEY, obs:KEY, next:NAME, fn:pkg.name or batch:pkg.name."
            yield Problem("action_mask", f"{self.source!r} is not a mask source.", fix, code="invalid-value")
        formats = ("auto", *MASK_FORMATS)
        if self.format not in formats:
            yield not_one_of("action_mask_format", self.format, formats)
        elif self.origin == "next" and is_joint(self.format):
            what = f"{self.label} masks one dimension at a time, and {self.format} is a format for them all."
            yield Problem("action_mask_format", what, "Use flags or indices.", code="conflict")
        if self.on_empty not in ON_EMPTY_MASK:
            yield not_one_of("on_empty_mask", self.on_empty, ON_EMPTY_MASK)

    @property
    def origin(self) -> str:
        """The source without its name: one of `ORIGINS`, "auto" or "none"."""
        if callable(self.source):
            return "fn"
        return str(self.source).partition(":")[0]

    @property
    def name(self) -> str:
        if callable(self.source):
            return getattr(self.source, "__name__", type(self.source).__name__)
        return str(self.source).partition(":")[2]

    @property
    def label(self) -> str:
        """The source as the `action_mask` setting spells it."""
        if self.name:
            return f"{self.origin}:{self.name}"
        return self.origin

    @cached_property  # Each step asks.
    def is_dependent(self) -> bool:
        """Whether what is legal in a dimension depends on the choices in the earlier ones."""
        return self.origin == "next" or (is_joint(self.format) and self.origin != "none")

    @property
    def takes_counts(self) -> bool:
        """Whether the user has said that the masks are flags, so that a count or 255 is one too."""
        return self.format == "flags" and not self.format_was_found

    @property
    def format_for_predict(self) -> str:
        """The format, if `predict` must know it to read masks as the env writes them, or else "auto"."""
        if is_joint(self.format) or (self.format == "flags" and not self.takes_counts):
            return "auto"
        return self.format

    def is_asked(self, layout: MaskLayout) -> bool:
        """Whether it stays beside its env, which then hands over only the first dimension's flags."""
        return self.is_dependent and (self.origin == "next" or not layout.has_table)

    def shape(self, layout: MaskLayout) -> tuple[int, ...]:
        """Return the shape of the flags that an env hands over at each step."""
        if self.is_dependent and not self.is_asked(layout):
            return tuple(layout.sizes)
        return (layout.width,)

    @property
    def is_named_mask(self) -> bool:
        """Whether the source's own name, not that of its module, has "mask" in it."""
        return "mask" in self.name.replace(":", ".").rpartition(".")[2].lower()


NO_MASKS = MaskOptions("none")
