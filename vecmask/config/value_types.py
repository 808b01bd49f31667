"""The types of settings: how each is converted and checked, and what a message calls it."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any

from pydantic import Field, TypeAdapter, ValidationError

from vecmask.config.expressions import KNOWN_CLASSES, Unreadable, evaluate_text
from vecmask.config.references import Component, Ref, Values
from vecmask.errors import did_you_mean, shown

_IMPORT_PATH = re.compile(r"[^\W\d]\w*([.:][^\W\d]\w*)+")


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


def _validated(annotation: Any, value: object) -> object:
    try:
        return TypeAdapter(annotation).validate_python(value)
    except ValidationError:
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
        return _validated(Annotated[cls, Field(**(finite | bounds))], value)

    return ValueType(expected, convert)


def choice(*options: str) -> ValueType:
    def convert(value: object) -> str:
        if not isinstance(value, str) or value.strip() not in options:
            raise InvalidValue(did_you_mean(value, options))
        return value.strip()

    return ValueType(f"one of {', '.join(options)}", convert)


def optional(inner: ValueType) -> ValueType:
    def convert(value: object) -> object:
        is_none = value is None or (isinstance(value, str) and value.lower() in ("none", "null"))
        return None if is_none else inner.convert(value)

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
        if isinstance(value, str) and (named := re.fullmatch(r"([a-zA-Z]+)_(.+)", value)):
            if named[1] != "lin":
                raise InvalidValue(f"The one schedule is lin_{named[2]}; a .py config can give any function.")
            return Linear(constant.convert(named[2]))
        return constant.convert(value)

    return ValueType(f"{constant.expected}, or a schedule such as lin_0.001", convert)


def _parsed(value: object) -> object:
    """Text is read as a Python-like expression. Any other value is returned as it is."""
    try:
        return evaluate_text(value) if isinstance(value, str) else value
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
        return Ref(value) if ":" in value else _parsed(value)
    if isinstance(value, Ref) or callable(value):
        return value
    raise InvalidValue(did_you_mean(value, KNOWN_CLASSES, "Give its whole import path."))


def _components(value: object) -> tuple[object, ...]:
    components = []
    for item in value if isinstance(value, list | tuple) else [value]:
        target, kwargs = item, None
        if isinstance(item, dict):
            if len(item) != 1:
                raise InvalidValue(f"Indent the arguments in {shown(item)} further than the name above them.")
            ((target, kwargs),) = item.items()
        if hasattr(target, "on_step") and not isinstance(target, type):
            components.append(target)  # A callback that a .py config has built.
        else:
            components.append(Component(_reference(target), {} if kwargs is None else _mapping(kwargs)))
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


def _noise(value: object) -> object:
    if not callable(value):
        raise InvalidValue("In YAML, use noise_type and noise_std.")
    return value


def one_or_more(inner: ValueType) -> ValueType:
    def convert(value: object) -> tuple[object, ...]:
        return tuple(map(inner.convert, value if isinstance(value, list | tuple) else [value]))

    return ValueType(f"{inner.expected}, or a list of those", convert)


def _duration(value: object) -> float:
    if not (match := re.fullmatch(r"\s*([\d._]+)\s*([smh])\s*", str(value))):
        raise InvalidValue("Give it a unit: s, m or h.")
    return POSITIVE.convert(match[1]) * {"s": 1, "m": 60, "h": 3600}[match[2]]


COUNT = number("a whole number above 0", int, gt=0)
WHOLE = number("a whole number, 0 or more", int, ge=0)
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
NOISE = ValueType("an ActionNoise object", _noise)
DURATION = ValueType("a time such as 90s, 30m or 1.5h", _duration)
RULE = ValueType("the import path of a rule", _reference)
