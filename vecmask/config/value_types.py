"""The types of settings: how each is converted and checked, and what a message calls it."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from pathlib import PurePath
from typing import Annotated, Any

from vecmask.config.expressions import KNOWN_CLASSES, Unreadable, evaluate_text
from vecmask.config.references import Component, Ref, Values
from vecmask.errors import did_you_mean, shown

_IMPORT_PATH = re.compile(r"[^\W\d]\w*([.:][^\W\d]\w*)+")
_ARRAYS_OF_EVALUATIONS = ("timesteps", "results", "ep_lengths", "successes", "file", "allow_pickle")


class InvalidValue(ValueError):
    """A value is not of its setting's type. The message, if there is one, says how to fix it."""


@dataclass(frozen=True)
class ValueType:
    """`expected` ends the sentence "x is not ...". `convert` gives the value, or raises InvalidValue."""

    expected: str
    convert: Callable[[object], Any]


@dataclass(frozen=True)
class Linear:
    """The schedule `lin_X`: from X at the first step to 0 at the last."""

    start: float

    def __repr__(self) -> str:
        return f"lin_{self.start}"


def is_schedule(value: object) -> bool:
    return isinstance(value, Linear) or callable(value)


@cache
def _validator(cls: type, **bounds: Any) -> Callable[[object], object]:
    # Imported late: workers and `vecmask ls` need the declarations, and convert nothing.
    from pydantic import Field, TypeAdapter

    annotation: Any = Annotated[cls, Field(**bounds)]
    return TypeAdapter(annotation).validate_python


def _validated(cls: type, value: object, **bounds: Any) -> object:
    try:
        return _validator(cls, **bounds)(value)
    except ValueError:
        raise InvalidValue from None


def number(expected: str, cls: type = float, **bounds: Any) -> ValueType:
    def convert(value: object) -> object:
        if isinstance(value, str):
            if "," in value:
                raise InvalidValue("A comma is ambiguous: write 1_000 or 0.5.")
            try:
                value = evaluate_text(value)
            except Unreadable:
                raise InvalidValue from None
        if isinstance(value, bool | str):
            raise InvalidValue
        finite = {"allow_inf_nan": False} if cls is float else {"lt": 2**62}
        return _validated(cls, value, **(finite | bounds))

    return ValueType(expected, convert)


def choice(*options: str) -> ValueType:
    def convert(value: object) -> str:
        if not isinstance(value, str) or value.strip() not in options:
            raise InvalidValue(did_you_mean(value, options))
        return value.strip()

    return ValueType(f"one of {', '.join(options)}", convert)


def optional(inner: ValueType) -> ValueType:
    def convert(value: object) -> object:
        if value is None or (isinstance(value, str) and value.lower() in ("none", "null")):
            return None
        return inner.convert(value)

    return ValueType(inner.expected, convert)


def either(first: ValueType, second: ValueType) -> ValueType:
    def convert(value: object) -> object:
        try:
            return first.convert(value)
        except InvalidValue:
            return second.convert(value)

    return ValueType(f"{first.expected}, or {second.expected}", convert)


def matching(expected: str, pattern: str) -> ValueType:
    def convert(value: object) -> str:
        if not isinstance(value, str) or not re.fullmatch(pattern, value):
            raise InvalidValue
        return value

    return ValueType(expected, convert)


def schedule(constant: ValueType) -> ValueType:
    def convert(value: object) -> object:
        if callable(value):
            return value
        if not isinstance(value, str):
            return constant.convert(value)
        named = re.fullmatch(r"([a-zA-Z]+)_(.+)", value)
        if named is None:
            return constant.convert(value)
        if named[1] != "lin":
            raise InvalidValue(f"The one schedule is lin_{named[2]}; a .py config can give any function.")
        return Linear(constant.convert(named[2]))

    return ValueType(f"{constant.expected}, or a schedule such as lin_0.001", convert)


def one_or_more(inner: ValueType) -> ValueType:
    def convert(value: object) -> tuple[object, ...]:
        return tuple(map(inner.convert, _as_tuple(value)))

    return ValueType(f"{inner.expected}, or a list of those", convert)


def _as_tuple(value: object) -> tuple[Any, ...]:
    if isinstance(value, list | tuple):
        return tuple(value)
    return (value,)


def _parsed(value: object) -> object:
    """Return the value that a Python-like text spells, or any other value as it is."""
    if not isinstance(value, str):
        return value
    try:
        return evaluate_text(value)
    except Unreadable as error:
        raise InvalidValue(f"It cannot be read: {error}") from None


def _mapping(value: object) -> Values:
    value = _parsed(value)
    if not isinstance(value, dict) or not all(isinstance(key, str) for key in value):
        raise InvalidValue
    return value


def _reference(value: object) -> object:
    if isinstance(value, str) and value in KNOWN_CLASSES:
        return KNOWN_CLASSES[value]
    if isinstance(value, str) and _IMPORT_PATH.fullmatch(value):
        if ":" in value:
            return Ref(value)
        return _parsed(value)  # Which spells out `nn.` and the like.
    if isinstance(value, Ref) or callable(value):
        return value
    raise InvalidValue(did_you_mean(value, KNOWN_CLASSES, "Give its whole import path."))


def names_solutions(value: object) -> bool:
    """Return whether a player's name is that of a file of solutions. It may have been read as an import."""
    return isinstance(value, str | Ref | PurePath) and str(value).lower().endswith(".jsonl")


def _teacher(value: object) -> object:
    return str(value) if names_solutions(value) else _reference(value)


def _baseline(value: object) -> object:
    if names_solutions(value):
        raise InvalidValue("A file lacks a run's own instances. Name it as a player of vecmask evaluate.")
    return either(choice("random"), RULE).convert(value)


def _components(value: object) -> tuple[object, ...]:
    components = []
    for item in _as_tuple(value):
        target = item
        kwargs = None
        if isinstance(item, dict):
            if len(item) != 1:
                raise InvalidValue(f"Indent the arguments in {shown(item)} further than the name above them.")
            ((target, kwargs),) = item.items()
        if hasattr(target, "on_step") and not isinstance(target, type):
            components.append(target)  # A callback that a .py config has built.
        elif kwargs is None:
            components.append(Component(_reference(target), {}))
        else:
            components.append(Component(_reference(target), _mapping(kwargs)))
    return tuple(components)


def _train_freq(value: object) -> int | tuple[int, str]:
    if isinstance(value, str) and value.lstrip().startswith(("(", "[")):
        value = _parsed(value)
    if not isinstance(value, list | tuple):
        return COUNT.convert(value)
    if len(value) != 2:
        raise InvalidValue
    return COUNT.convert(value[0]), choice("step", "episode").convert(value[1])


def _net_arch(value: object) -> object:
    if isinstance(value, dict):
        return {choice("pi", "vf", "qf").convert(key): _layers(widths) for key, widths in value.items()}
    if isinstance(value, list) and len(value) == 1 and isinstance(value[0], dict):
        return [_net_arch(value[0])]  # The spelling before SB3 1.8, which it still takes.
    return _layers(value)


def _layers(value: object) -> list[int]:
    if not isinstance(value, list | tuple):
        raise InvalidValue
    if any(isinstance(width, dict) for width in value):
        raise InvalidValue("SB3 has no shared layers any more: give each net its own list.")
    return [COUNT.convert(width) for width in value]


def _widths(value: object) -> list[int]:
    return [COUNT.convert(width) for width in _as_tuple(value)]


def _observation_keys(value: object) -> object:
    if not isinstance(value, str | list | tuple | dict):
        raise InvalidValue
    return value


def _names(value: object) -> list[str]:
    if not isinstance(value, list | tuple) or not all(isinstance(name, str) for name in value):
        raise InvalidValue
    return list(value)


def _noise(value: object) -> object:
    if not callable(value):
        raise InvalidValue("In YAML, use noise_type and noise_std.")
    return value


def _duration(value: object) -> float:
    match = re.fullmatch(r"\s*([\d._]+)\s*([smh])\s*", str(value))
    if match is None:
        raise InvalidValue("Give it a unit: s, m or h.")
    return POSITIVE.convert(match[1]) * {"s": 1, "m": 60, "h": 3600}[match[2]]


def _mask_source(value: object) -> object:
    if value is None or value is False or value == "None":
        return "none"
    if callable(value):
        return value
    return matching("", r"auto|none|(env|info|obs|next|fn|batch):\S.*").convert(value)


def _opponents_by_team(value: object) -> object:
    if isinstance(value, str) and value.lstrip().startswith(("{", "dict(")):
        value = _parsed(value)
    if isinstance(value, dict) and value:
        return {_label(team): _opponents(players) for team, players in value.items()}
    return _opponents(value)


def _opponents(value: object) -> tuple[object, ...]:
    opponents = []
    for opponent in _as_tuple(value):
        if not (isinstance(opponent, str | Ref) or callable(opponent)) or not opponent:
            raise InvalidValue
        opponents.append(opponent.path if isinstance(opponent, Ref) else opponent)
    if not opponents:
        raise InvalidValue
    return tuple(opponents)


def _teams(value: object) -> dict[str, tuple[str, ...]]:
    value = _parsed(value)
    if not isinstance(value, dict):
        raise InvalidValue('Write it as: {hunters: "adversary_*", prey: "agent_*"}')
    teams = {}
    for key, agents in value.items():
        name = _metric(_label(key))  # Its return is reported as one.
        if name in ("reward", "episode") or not re.fullmatch(r"[\w-]+", name):
            raise InvalidValue(f"Give the team {shown(name)} another name, of letters, digits, _ and -.")
        teams[name] = tuple(map(_label, _as_tuple(agents)))
    return teams


def _metric(value: object) -> str:
    if not isinstance(value, str) or not value.strip():
        raise InvalidValue
    if value.strip() in _ARRAYS_OF_EVALUATIONS:
        raise InvalidValue(f"evaluations.npz has another use for {value!r}: give that key another name.")
    return value.strip()


def _test_instances(value: object) -> dict[str, Values]:
    value = _parsed(value)
    if not isinstance(value, dict):
        raise InvalidValue("Write it as: {ta01: {options: {...}, group: small, reference: 1231}}")
    label = ValueType("a name", _label)
    types = {"options": MAPPING, "env_kwargs": MAPPING, "group": label, "reference": REAL}
    instances: dict[str, Values] = {}
    for key, given in value.items():
        name = _label(key)
        if name in instances:
            raise InvalidValue(f"It has {name} twice.")
        if not isinstance(given, dict | None):
            raise InvalidValue(f"Give {name} a mapping with any of {', '.join(types)}.")
        instances[name] = {}
        for part, written in (given or {}).items():
            if part not in types:
                otherwise = f"It takes {', '.join(types)}."
                raise InvalidValue(f"{name} has {part}. {did_you_mean(part, types, otherwise)}")
            try:
                converted = optional(types[part]).convert(written)
            except InvalidValue as error:
                what = f"The {part} of {name}, {shown(written)}, is not {types[part].expected}. {error}"
                raise InvalidValue(what.strip()) from None
            if converted is not None:
                instances[name][part] = converted
    return instances


def _label(value: object) -> str:
    """YAML reads a name such as 20 or 2024-01-31 as a number or a date."""
    if isinstance(value, bool | list | tuple | dict | None) or not str(value).strip():
        raise InvalidValue(f"Put the name {shown(value)} in quotes.")
    return str(value)


def _objective(value: object) -> str:
    match = re.fullmatch(r"(min|max)(?:imi[sz]e)?\s+(\S.*)", str(value).strip())
    if match is None:
        raise InvalidValue("Write it as: min makespan")
    return f"{match[1]} {_metric(match[2])}"


COUNT = number("a whole number above 0", int, gt=0)
WHOLE = number("a whole number, 0 or more", int, ge=0)
FROM_MINUS_ONE = number("a whole number, -1 or more", int, ge=-1)
REAL = number("a number")
POSITIVE = number("a number above 0", gt=0)
NON_NEGATIVE = number("a number, 0 or more", ge=0)
FRACTION = number("a number from 0 to 1", ge=0, le=1)
BOUND = number("a number above 0", gt=0, allow_inf_nan=True)
FLAG = ValueType("true or false", lambda value: _validated(bool, value))
MAPPING = ValueType("a mapping of names to values", _mapping)
CLASS = ValueType("a class", _reference)
COMPONENTS = ValueType("an import path, or a list of them with their arguments", _components)
TRAIN_FREQ = ValueType("a number of steps, [n, step] or [n, episode]", _train_freq)
NET_ARCH = ValueType("a list of layer widths, or dict(pi=[...], vf=[...])", _net_arch)
WIDTHS = ValueType("a list of widths", _widths)
OBSERVATION_KEYS = ValueType("a key of the observation, or a list of those", _observation_keys)
NAMES = ValueType("a list of names", _names)
NOISE = ValueType("an ActionNoise object", _noise)
DURATION = ValueType("a time such as 90s, 30m or 1.5h", _duration)
RULE = ValueType("the import path of a rule", _reference)
TEACHER = ValueType("the import path of a rule, or a .jsonl file of solutions", _teacher)
BASELINE = ValueType("random or the import path of a rule", _baseline)
OPPONENTS = ValueType(
    "random, self, past, a rule, a run, a list of those, or those by team", _opponents_by_team
)
TEAMS = ValueType("a mapping of names to a pattern or a list of agents", _teams)
METRIC = ValueType("a key of the info", _metric)
OBJECTIVE = ValueType("min or max, and then reward or a metric", _objective)
MASK_SOURCE = ValueType(
    "auto, none, env:NAME, info:KEY, obs:KEY, next:NAME, fn:PATH or batch:PATH", _mask_source
)
TEST_INSTANCES = ValueType("a mapping of names to instances", _test_instances)
