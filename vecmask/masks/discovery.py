"""Find where a mask comes from and which format it is in: for an env, a batch of envs or an agent alike."""

import inspect
from collections.abc import Callable, Container, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from gymnasium import spaces

from vecmask.errors import MaskError
from vecmask.masks.arrays import has_sets
from vecmask.masks.faults import InvalidMask, MaskFault, MissingMask, NotNumbers, describe
from vecmask.masks.formats import (
    MASK_FORMATS,
    check_size,
    decoder_of,
    is_joint,
    joint_format,
    possible_formats,
)
from vecmask.masks.layout import MaskLayout, has_choices, is_maskable
from vecmask.masks.options import MaskOptions

MASK_NAMES = (
    "action_masks",
    "action_mask",
    "valid_action_mask",
    "legal_action_mask",
    "legal_actions_mask",
    "get_action_masks",
    "get_action_mask",
)
LIST_NAMES = (
    "get_valid_actions",
    "get_legal_actions",
    "get_available_actions",
    "valid_actions",
    "legal_actions",
    "available_actions",
)
KNOWN_NAMES = MASK_NAMES + LIST_NAMES
CONVENTION = "env:action_masks"
"""sb3-contrib's. Whoever wrote this method meant it, so no other source is held against it."""
NEXT = "next:next_action_mask"
"""It says more than any other source can, and so comes before them."""

Getter = Callable[[Any, Any], Any]
"""Takes the newest observation and info, and gives the mask as the env wrote it. Raises MissingMask."""


Keys = Callable[[Any, Any], tuple[Container[str], Container[str]]]
"""Takes what a getter takes, and gives the keys of the info and those of the observation."""


@dataclass(frozen=True)
class Sources:
    """The places where one env, batch or agent may publish its mask.

    :param getter: makes the getter of the source that the options name. Raises MissingMask.
    :param layers: the objects whose methods and attributes may be a source, from the outside in
    :param changes_actions: a wrapper changes the action space, so a source may be meant for other actions
    :param is_batch: a getter gives a mask for each of several envs
    :param can_be_asked: it is a single env, which can be asked for one dimension's mask at a time
    :param is_an_agent: it is one of a PettingZoo env, whose masks travel only as flags for each dimension
    """

    getter: Callable[[MaskOptions], Getter]
    layers: Sequence[Any] = ()
    keys: Keys = lambda obs, info: ((), ())
    changes_actions: bool = False
    is_batch: bool = False
    can_be_asked: bool = False
    is_an_agent: bool = False

    def labels(self, obs: Any, info: Any) -> list[str]:
        """Return each source with a known name that is there now, the most trusted first.

        A method comes before an attribute of the same layer, which may only be where it keeps its result.
        """
        info_keys, obs_keys = self.keys(obs, info)
        labels = []
        for names in (MASK_NAMES, LIST_NAMES):
            ranks = {}
            for name in names:
                depth = self.depth(name)
                if depth is not None:
                    ranks[name] = depth, not self.is_method(name)
            labels += [f"env:{name}" for name in sorted(ranks, key=ranks.__getitem__)]
            labels += [f"info:{name}" for name in names if name in info_keys]
            labels += [f"obs:{name}" for name in names if name in obs_keys]
        return labels

    def depth(self, name: str) -> int | None:
        """Return how many layers lie above an attribute, or None if none has it."""
        for depth, layer in enumerate(self.layers):
            try:
                if hasattr(type(layer), name) or hasattr(layer, name):
                    return depth
            except Exception:  # A wrapper has passed the question on to a property, which raised.
                return depth
        return None

    def is_method(self, name: str) -> bool:
        """Whether the env works the attribute out each time that it is asked. A property counts."""
        for layer in self.layers:
            if isinstance(getattr(type(layer), name, None), property):
                return True
            if hasattr(type(layer), name) or name in getattr(layer, "__dict__", ()):
                break
        return callable(self.attribute(name))

    def attribute(self, name: str) -> Any:
        depth = self.depth(name)
        if depth is None:
            return None
        return getattr(self.layers[depth], name, None)

    def first_value(self, get: Getter, obs: Any, info: Any) -> Any:
        """Return the mask of the env, or of a batch's first, in a form that can be read more than once."""
        value = get(obs, info)
        if self.is_batch:
            value = value[0]
        if isinstance(value, Iterator):
            return list(value)
        return value


def check_takes_no_arguments(method: Callable[..., Any]) -> None:
    try:
        inspect.signature(method).bind()
    except TypeError:
        fix = "Call it from a function of the env: fn:pkg.mod.name."
        raise MissingMask("needs arguments.", fix) from None
    except ValueError:
        pass  # A compiled method may have no signature to check.


@dataclass(frozen=True)
class Finding:
    """What discovery found for one env or agent.

    :param formats: those that all its values so far could be in
    :param example: one of those values, described for a message
    :param agent: whose mask it is, in a PettingZoo env
    """

    label: str = "none"
    formats: frozenset[str] = frozenset()
    example: str = ""
    warnings: tuple[str, ...] = ()
    agent: str = ""

    @property
    def is_ambiguous(self) -> bool:
        return len(self.formats) > 1

    def ambiguity(self) -> MaskFault:
        label = self.label
        if self.agent:
            label += f" of {self.agent}"
        return MaskFault(
            f"gave {self.example}, which could be one flag for each action or a list of the legal actions.",
            "Say which: set action_mask_format to flags or indices.",
            label,
        )

    def __str__(self) -> str:
        if not self.formats:
            return self.label
        return f"{self.label} ({' or '.join(sorted(self.formats))})"


def discover(options: MaskOptions, space: spaces.Space, sources: Sources, obs: Any, info: Any) -> Finding:
    """Look at a live observation and its info. Raises a MaskFault."""
    is_lenient = sources.is_batch or sources.is_an_agent
    can_be_masked = is_maskable(space) if sources.is_an_agent else has_choices(space)
    if not can_be_masked or options.origin == "none":
        if options.origin in ("auto", "none") or is_lenient:
            return Finding()
        raise MissingMask(f"cannot apply to {space}: masks need discrete actions.", "Set action_mask: none.")
    layout = MaskLayout(space)
    has_next = sources.can_be_asked and sources.depth(NEXT.partition(":")[2]) is not None
    if options.origin == "auto" and has_next and len(layout.sizes) > 1 and not is_joint(options.format):
        options = replace(options, source=NEXT)
    if options.origin == "next":
        if not sources.can_be_asked:
            raise MissingMask("needs a single Gymnasium env to ask.", "Publish a table of shape nvec.")
        sources.getter(options)
        return Finding(options.label, frozenset({_named_or_flags(options)}))
    if options.origin != "auto":
        return _finding(options, sources.first_value(sources.getter(options), obs, info), layout, sources)

    faults = []
    for source, value in _published(options, sources, obs, info):
        try:
            return _finding(source, value, layout, sources)
        except InvalidMask as fault:
            if isinstance(fault, NotNumbers) and (is_lenient or not source.is_named_mask):
                continue  # `valid_actions = ["buy", "sell"]` is a list of names, not a mask gone wrong.
            fault.label = source.label
            faults.append(fault)
            if not sources.changes_actions:
                break
    if faults:
        raise faults[0]
    return Finding()


def _published(auto: MaskOptions, sources: Sources, obs: Any, info: Any) -> Iterator[tuple[MaskOptions, Any]]:
    """Yield every source with a known name and its value, the most trusted first."""
    candidates = [replace(auto, source=label) for label in sources.labels(obs, info)]
    for candidate in candidates:
        source = _writer_of(candidate, candidates, sources, obs, info) or candidate
        try:
            value = sources.first_value(sources.getter(source), obs, info)
        except (MissingMask, NotImplementedError):
            continue
        if value is not None or source.label == CONVENTION:
            yield source, value


def _writer_of(
    source: MaskOptions, candidates: list[MaskOptions], sources: Sources, obs: Any, info: Any
) -> MaskOptions | None:
    """Return the method that sets this attribute anew. Until that has run, the attribute is out of date."""
    if source.origin != "env" or sources.is_method(source.name):
        return None
    for candidate in candidates:
        if candidate.origin == "env" and sources.is_method(candidate.name):
            before = sources.attribute(source.name)
            with suppress(Exception):  # A source that is not going to be used need not answer.
                result = sources.getter(candidate)(obs, info)
                if result is not None and sources.attribute(source.name) is not before:
                    return candidate
    return None


def _finding(source: MaskOptions, value: Any, layout: MaskLayout, sources: Sources) -> Finding:
    formats = formats_of(value, source, layout, sources)
    if len(formats) > 1:
        return Finding(source.label, frozenset(formats), describe(value))
    return Finding(source.label, frozenset(formats))


def _named_or_flags(options: MaskOptions) -> str:
    if options.format == "auto":
        return "flags"
    return options.format


def formats_of(value: Any, source: MaskOptions, layout: MaskLayout, sources: Sources) -> set[str]:
    """Return the formats that a source's value could be in. Raises InvalidMask if there is none."""
    named: str | None = source.format
    if named == "auto":
        named = joint_format(value, layout, source.is_named_mask)
    if named is not None and is_joint(named):
        _check_joint(value, named, layout, sources)
        return {named}
    if source.format == "auto" and (not source.is_named_mask or has_sets(value)):
        return possible_formats(value, layout)
    mask_format = _named_or_flags(source)
    decoder_of(mask_format, source.takes_counts)(value, layout)
    return {mask_format}


def _check_joint(value: Any, name: str, layout: MaskLayout, sources: Sources) -> None:
    """Raise InvalidMask unless the value is in this format over combinations, and can be used here."""
    if sources.is_an_agent:
        expected = f"flags or indices for an agent of a PettingZoo env, not {name}"
        raise InvalidMask(value, expected, "Number the combinations as one Discrete space.")
    if len(layout.sizes) == 1:
        expected = f"flags or indices for {layout.space}, not {name}"
        raise InvalidMask(value, expected, "Change action_mask_format.")
    mask_format = MASK_FORMATS[name]
    if mask_format.ask is None or not sources.can_be_asked:
        check_size(value, layout)
    read = mask_format.ask or mask_format.decode
    read(value, layout)


def agree(findings: Sequence[Finding]) -> Finding:
    """Return what all the envs, or all their agents, show together. Only agents may differ."""
    first = next((finding for finding in findings if finding.formats or not finding.agent), None)
    if first is None:
        return max(findings, key=lambda finding: finding.label != "none", default=Finding())
    common = first
    warnings = []
    for index, finding in enumerate(findings):
        formats = common.formats & finding.formats
        if finding.label == common.label and (formats or not common.formats):
            common = replace(common, formats=formats)
        elif not finding.agent:
            fix = "All envs must publish it in the same way. Name it with action_mask and action_mask_format."
            what = f"env {index}, step 0 (at reset): its mask is {finding}, but that of env 0 is {common}."
            raise MaskError(f"{what} {fix}", index, 0, fix)
        elif finding.is_ambiguous:
            return finding
        elif finding.formats:
            what = f"the mask of {finding.agent} is {finding}, but that of {first.agent} is {first}."
            warnings.append(f"{what} Each agent keeps its own.")
    return replace(common, warnings=tuple(dict.fromkeys(warnings)))
