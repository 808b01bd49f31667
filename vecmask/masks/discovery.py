"""Settle, once for a run, where the mask comes from and which format it is in."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import gymnasium as gym
import numpy as np

from vecmask.errors import MaskError
from vecmask.masks.decode import DECODERS, InvalidMask, NotNumbers, describe, possible_formats
from vecmask.masks.layout import MASKABLE_SPACES, MaskLayout
from vecmask.masks.options import MaskOptions
from vecmask.masks.sources import Absent, connect, layers, owner_of, watch_observation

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
FORMAT_PROBE_STEPS = 100


class Ambiguous(Exception):
    """The env can be read in more than one way. The message goes on from the source's label."""


MASK_FAULTS = (Absent, Ambiguous, InvalidMask)


@dataclass(frozen=True)
class Finding:
    """What one env's first observation shows: its source, and the formats that are still possible."""

    label: str
    formats: frozenset[str] = frozenset()


class SurveyFailed(Exception):
    def __init__(self, label: str, fault: Exception) -> None:
        super().__init__(str(fault))
        self.label = label


def prepare(env: gym.Env, options: MaskOptions) -> None:
    """Make sure that the next `reset` leaves everything that `survey` looks for."""
    if isinstance(env.action_space, MASKABLE_SPACES) and options.kind in ("auto", "obs"):
        for key in KNOWN_NAMES if options.kind == "auto" else (options.name,):
            watch_observation(env, key)


def survey(env: gym.Env, options: MaskOptions, obs: Any, info: Mapping[str, Any]) -> Finding:
    """Look at an env that has just been reset."""
    if options.kind == "none":
        return Finding("none")
    if not isinstance(env.action_space, MASKABLE_SPACES):
        if options.kind == "auto":
            return Finding("none")
        fault = Absent(
            f"cannot apply to {env.action_space}: masks need discrete actions. Set action_mask: none."
        )
        raise SurveyFailed(options.label, fault)
    layout = MaskLayout(env.action_space)
    if options.kind == "auto":
        return _choose(list(_published(env, options, obs, info)), layout)
    try:
        return Finding(options.label, formats_of(connect(env, options)(obs, info), options, layout))
    except MASK_FAULTS as fault:
        raise SurveyFailed(options.label, fault) from fault


def formats_of(value: Any, options: MaskOptions, layout: MaskLayout) -> frozenset[str]:
    """The formats that a source can be in, given one of its values. Raises InvalidMask if there is none."""
    if options.format == "auto" and not options.named_a_mask:
        return frozenset(possible_formats(value, layout))
    fixed = "flags" if options.format == "auto" else options.format
    DECODERS[fixed](value, layout)
    return frozenset({fixed})


@dataclass(frozen=True)
class _Candidate:
    options: MaskOptions
    value: Any
    for_other_actions: bool


def _published(env: gym.Env, auto: MaskOptions, obs: Any, info: Mapping[str, Any]) -> Iterator[_Candidate]:
    """Every source with a known name, the most trusted first."""
    stack = list(layers(env))
    rewired = any(getattr(layer, "action_space", env.action_space) != env.action_space for layer in stack)
    for names in (MASK_NAMES, LIST_NAMES):
        owners = {name: owner for name in names if (owner := owner_of(env, name)) is not None}
        labels = [f"env:{name}" for layer in stack for name, owner in owners.items() if owner is layer]
        for label in labels + [f"{kind}:{name}" for kind in ("info", "obs") for name in names]:
            options = replace(auto, source=label)
            try:
                value = connect(env, options)(obs, info)
            except (Absent, NotImplementedError):
                continue
            if value is not None or label == "env:action_masks":
                yield _Candidate(options, list(value) if isinstance(value, Iterator) else value, rewired)
                if label == "env:action_masks" and not rewired:
                    return  # sb3-contrib's own convention: whoever wrote this method meant it.


def _choose(candidates: list[_Candidate], layout: MaskLayout) -> Finding:
    fitting: list[tuple[_Candidate, frozenset[str]]] = []
    first_failure = None
    for candidate in candidates:
        try:
            fitting.append((candidate, formats_of(candidate.value, candidate.options, layout)))
        except InvalidMask as invalid:
            if isinstance(invalid, NotNumbers) and not candidate.options.named_a_mask:
                continue  # `valid_actions = ["buy", "sell"]` is a list of names, not a mask gone wrong.
            first_failure = first_failure or SurveyFailed(candidate.options.label, invalid)
            # Only a wrapper that changes the action space explains a invalid well enough to look further.
            if not fitting and not candidate.for_other_actions:
                break
    if not fitting:
        if first_failure:
            raise first_failure
        return Finding("none")
    (best, formats), *others = fitting
    if best.options.named_a_mask and best.options.label != "env:action_masks":
        decode = DECODERS[next(iter(formats))]
        for other, _ in others:
            if other.options.named_a_mask and decode(other.value, layout) != decode(best.value, layout):
                fault = Ambiguous(
                    f"gave {describe(best.value)}, but {other.options.label} gave {describe(other.value)}. "
                    "Name the right one with action_mask."
                )
                raise SurveyFailed(best.options.label, fault)
    return Finding(best.options.label, formats)


def agree(findings: Sequence[Finding]) -> Finding:
    """What all the envs show together."""
    label, formats = findings[0].label, findings[0].formats
    for index, finding in enumerate(findings):
        if finding.label != label or (formats and not formats & finding.formats):
            raise MaskError(
                f"env {index}, step 0 (at reset): its mask is {_spell(finding)}, but that of env 0 is "
                f"{_spell(Finding(label, formats))}. All envs must publish it in the same way. "
                "Name it with action_mask and action_mask_format.",
                index,
                0,
            )
        formats &= finding.formats
    return Finding(label, formats)


def _spell(finding: Finding) -> str:
    return f"{finding.label} ({' or '.join(sorted(finding.formats))})" if finding.formats else finding.label


def probe_format(env: gym.Env, options: MaskOptions, seed: int | None) -> str:
    """Play actions that both readings allow until a value rules one out. Leaves the env mid-game."""
    layout, fetch, rng = MaskLayout(env.action_space), connect(env, options), np.random.default_rng(0)
    obs, info = env.reset(seed=seed)
    for _ in range(FORMAT_PROBE_STEPS):
        value = fetch(obs, info)
        formats = possible_formats(value, layout)
        if len(formats) == 1:
            return formats.pop()
        safe = np.logical_and(*(np.frombuffer(decode(value, layout), bool) for decode in DECODERS.values()))
        if layout.empty_dimensions(safe.tobytes()):
            break
        obs, _, terminated, truncated, info = env.step(layout.sample(safe, rng))
        if terminated or truncated:
            obs, info = env.reset()
    raise ambiguous_format(value)


def ambiguous_format(value: Any) -> Ambiguous:
    return Ambiguous(
        f"gave {describe(value)}, which could be one flag for each action or a list of the legal actions. "
        "Say which: set action_mask_format to flags or indices."
    )
