"""Find where a mask comes from and which format it is in: for an env, a batch of envs or an agent alike."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import takewhile
from typing import Any

from gymnasium import spaces

from vecmask.errors import MaskError
from vecmask.masks.decode import DECODERS, possible_formats
from vecmask.masks.faults import InvalidMask, MaskFault, MissingMask, NotNumbers, describe
from vecmask.masks.joint import check_size, combinations_in, joint_format
from vecmask.masks.layout import MaskLayout, has_choices, is_maskable
from vecmask.masks.options import JOINT_FORMATS, MaskOptions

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


@dataclass(frozen=True)
class Sources:
    """The places where one env, batch or agent may publish its mask.

    :param getter: makes the getter of the source that the options name. Raises MissingMask.
    :param depth: how many wrappers lie above an attribute, or None if there is no such attribute
    :param changes_actions: a wrapper changes the action space, so a source may be meant for other actions
    :param is_lenient: two sources that disagree are a warning, not an error
    :param can_be_asked: it is a single env, which can be asked for one dimension's mask at a time
    :param is_an_agent: it is one of a PettingZoo env, whose masks travel only as flags for each dimension
    """

    getter: Callable[[MaskOptions], Getter]
    depth: Callable[[str], int | None] = lambda name: 0
    changes_actions: bool = False
    is_lenient: bool = False
    can_be_asked: bool = False
    is_an_agent: bool = False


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
        return MaskFault(
            f"gave {self.example}, which could be one flag for each action or a list of the legal actions.",
            "Say which: set action_mask_format to flags or indices.",
            f"{self.label} of {self.agent}" if self.agent else self.label,
        )

    def __str__(self) -> str:
        return f"{self.label} ({' or '.join(sorted(self.formats))})" if self.formats else self.label


def discover(options: MaskOptions, space: spaces.Space, sources: Sources, obs: Any, info: Any) -> Finding:
    """Look at a live observation and its info. Raises a MaskFault."""
    if not (is_maskable if sources.is_an_agent else has_choices)(space) or options.origin == "none":
        if options.origin in ("auto", "none") or sources.is_lenient:
            return Finding()
        raise MissingMask(f"cannot apply to {space}: masks need discrete actions.", "Set action_mask: none.")
    layout = MaskLayout(space)
    has_next = sources.can_be_asked and sources.depth(NEXT.partition(":")[2]) is not None
    if (
        options.origin == "auto"
        and has_next
        and len(layout.sizes) > 1
        and options.format not in JOINT_FORMATS
    ):
        options = replace(options, source=NEXT)
    if options.origin == "next":
        if not sources.can_be_asked:
            raise MissingMask("needs a single Gymnasium env to ask.", "Publish a table of shape nvec.")
        sources.getter(options)
        return Finding(options.label, frozenset({"indices" if options.format == "indices" else "flags"}))
    if options.origin != "auto":
        return _finding(options, sources.getter(options)(obs, info), layout, sources)

    candidates, faults = _published(options, sources, obs, info), []
    for source, value in candidates:
        try:
            finding = _finding(source, value, layout, sources)
        except InvalidMask as fault:
            if isinstance(fault, NotNumbers) and (sources.is_lenient or not source.is_named_mask):
                continue  # `valid_actions = ["buy", "sell"]` is a list of names, not a mask gone wrong.
            fault.label = source.label
            faults.append(fault)
            if sources.changes_actions:
                continue
            break
        is_meant = source.label == CONVENTION or not finding.formats.isdisjoint(JOINT_FORMATS)
        conflict = None if is_meant else _conflict(finding, value, candidates, layout)
        if conflict and not sources.is_lenient:
            raise conflict
        return replace(finding, warnings=(f"the mask {finding.label} {conflict}",)) if conflict else finding
    if faults:
        raise faults[0]
    return Finding()


def _published(auto: MaskOptions, sources: Sources, obs: Any, info: Any) -> Iterator[tuple[MaskOptions, Any]]:
    """Every source with a known name and its value, the most trusted first."""
    for names in (MASK_NAMES, LIST_NAMES):
        depths = {name: depth for name in names if (depth := sources.depth(name)) is not None}
        labels = [f"env:{name}" for name in sorted(depths, key=depths.__getitem__)]
        for label in labels + [f"{origin}:{name}" for origin in ("info", "obs") for name in names]:
            source = replace(auto, source=label)
            try:
                value = sources.getter(source)(obs, info)
            except (MissingMask, NotImplementedError):
                continue
            if value is not None or label == CONVENTION:
                yield source, list(value) if isinstance(value, Iterator) else value


def _finding(source: MaskOptions, value: Any, layout: MaskLayout, sources: Sources) -> Finding:
    value = list(value) if isinstance(value, Iterator) else value
    named = joint_format(value, layout, source.is_named_mask) if source.format == "auto" else source.format
    if named in JOINT_FORMATS:
        if sources.is_an_agent or len(layout.sizes) == 1:
            why = "for an agent of a PettingZoo env" if sources.is_an_agent else f"for {layout.space}"
            fix = "Number the combinations as one Discrete space." if sources.is_an_agent else ""
            raise InvalidMask(
                value, f"flags or indices {why}, not {named}", fix or "Change action_mask_format."
            )
        if named == "table" or not sources.can_be_asked:
            check_size(value, layout)
        (DECODERS[named] if named == "table" else combinations_in)(value, layout)
        formats = {named}
    elif source.format == "auto" and not source.is_named_mask:
        formats = possible_formats(value, layout)
    else:
        formats = {"flags" if source.format == "auto" else source.format}
        DECODERS[min(formats)](value, layout)
    return Finding(source.label, frozenset(formats), describe(value) if len(formats) > 1 else "")


def _conflict(
    chosen: Finding, value: Any, others: Iterator[tuple[MaskOptions, Any]], layout: MaskLayout
) -> MaskFault | None:
    """The first other source that is called a mask too, and allows other actions."""
    decode = DECODERS[min(chosen.formats)]
    with suppress(Exception):  # A source that is not going to be used need not answer.
        for other, other_value in takewhile(lambda pair: pair[0].is_named_mask, others):
            with suppress(InvalidMask):
                if decode(other_value, layout) != decode(value, layout):
                    what = f"gave {describe(value)}, but {other.label} gave {describe(other_value)}."
                    return MaskFault(what, "Name the right one with action_mask.", chosen.label)
    return None


def agree(findings: Sequence[Finding]) -> Finding:
    """What all the envs, or all their agents, show together. Only agents may differ."""
    first = common = next((finding for finding in findings if finding.formats or not finding.agent), None)
    if first is None or common is None:
        return max(findings, key=lambda finding: finding.label != "none", default=Finding())
    warnings = [warning for finding in findings for warning in finding.warnings][:1]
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
