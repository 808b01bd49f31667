"""Read Python-like text, such as `dict(net_arch=[64], activation_fn=nn.ReLU)`, without running it.

The text is parsed to a syntax tree, and only literals, arithmetic, a few pure functions and dotted names
are understood. A dotted name becomes a `Ref`: it is neither imported nor called here. The `key:value` words
of flags such as `-params` are read the same way.
"""

import ast
import math
import operator
import re
import warnings
from collections.abc import Callable, Iterable
from keyword import iskeyword
from typing import Any

from vecmask.config.references import Ref, Values, as_json
from vecmask.errors import Problem, did_you_mean, shown
from vecmask.redaction import is_secret, without_passwords

# Past these limits a config is refused at once, before it can exhaust time or memory.
MAX_DEPTH = 32
MAX_VALUES = 100_000
MAX_EXPRESSION_CHARACTERS = 10_000


def _from_math(*names: str) -> dict[str, Any]:
    return {f"{module}.{name}": getattr(math, name) for module in ("numpy", "math") for name in names}


CONSTANTS = {"true": True, "false": False, "null": None, "inf": math.inf, **_from_math("pi", "e", "inf")}
KNOWN_CLASSES = {
    "HerReplayBuffer": Ref("stable_baselines3.HerReplayBuffer"),
    "RMSpropTFLike": Ref("stable_baselines3.common.sb2_compat.rmsprop_tf_like.RMSpropTFLike"),
}
_MODULE_ALIASES = {
    "nn": "torch.nn",
    "th": "torch",
    "np": "numpy",
    "gym": "gymnasium",
    "spaces": "gymnasium.spaces",
    "sb3": "stable_baselines3",
}


def _array(values: object, dtype: Any = None) -> object:
    import numpy as np

    if isinstance(dtype, Ref):
        dtype = dtype.path.removeprefix("numpy.")
    return np.array(values, dtype=dtype)


def _round(number: float, digits: int | None = None) -> float:
    if digits is None:
        return round(number)
    return round(number, max(digits, -20))  # Python would work out 10 to the power of -digits.


_FUNCTIONS: dict[str, Callable[..., object]] = {
    **{function.__name__: function for function in (dict, list, tuple, int, float, bool, abs, min, max)},
    "round": _round,
    **_from_math("sqrt", "exp", "log", "log2", "log10"),
    "numpy.array": _array,
}
_OPERATORS: dict[type, Callable[..., object]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: operator.pow,
    ast.USub: operator.neg,
    ast.UAdd: operator.pos,
}
_MAX_POWER_BITS = 1024

_LOOKS_LIKE_CODE = re.compile(r"""^[\[{("']|^[\w.]+\(""")
_DATE = re.compile(r"\d{4}-\d\d?-\d\d?")
_COMMA_NUMBER = re.compile(r"-?\d{1,3}(,\d{3})+|-?0,\d+")


class Unreadable(ValueError):
    """Text that is not a value. The message names the cause, and ends a sentence."""

    def __init__(self, cause: str) -> None:
        super().__init__(re.sub(r"(?<![.?])$", ".", cause))


def evaluate_text(text: str, bare_words: bool = False) -> Any:
    """Return the value that `text` spells. With `bare_words`, list items and dict keys need no quotes."""
    if len(text) > MAX_EXPRESSION_CHARACTERS:
        raise Unreadable(f"it is longer than the limit of {MAX_EXPRESSION_CHARACTERS:,} characters")
    try:
        with warnings.catch_warnings(action="ignore"):
            tree = ast.parse(text.strip(), mode="eval")
    except SyntaxError as error:
        raise Unreadable(error.msg) from None
    except (ValueError, RecursionError, MemoryError):
        raise Unreadable("it is nested too deeply, or is not text") from None
    try:
        return _Reader(bare_words).read(tree.body, 0)
    except (ArithmeticError, TypeError, ValueError) as error:
        raise Unreadable(str(error)) from None


def as_text(value: object) -> str:
    """Return the text that `evaluate_text` reads as `value`, with classes by their paths."""
    if isinstance(value, dict) and all(str(key).isidentifier() and not iskeyword(key) for key in value):
        return "dict(" + ", ".join(f"{key}={as_text(item)}" for key, item in value.items()) + ")"
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key!r}: {as_text(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list | tuple):
        items = ", ".join(map(as_text, value))
        if isinstance(value, list):
            return f"[{items}]"
        return f"({items},)" if len(value) == 1 else f"({items})"
    if isinstance(value, Ref) or hasattr(value, "__qualname__"):
        return re.sub(r"^torch\.nn\.(modules\.\w+\.)?", "nn.", as_json(value).replace(":", "."))
    if hasattr(value, "dtype") and hasattr(value, "tolist"):
        plain = as_text(value.tolist())
        if getattr(value, "ndim", 0) == 0:
            return plain
        return f"np.array({plain}, dtype={str(value.dtype)!r})"
    return repr(value)


def read_pairs(words: Iterable[str], flag: str) -> tuple[Values, list[Problem]]:
    """Return the values of a flag's `key:value` words, and a problem for each word that is unclear."""
    values: Values = {}
    problems = []
    for word in words:
        key, colon, text = (part.strip() for part in word.partition(":"))
        if not (key and colon and text) or "=" in key:
            fix = "Leave no space after the colon: n_envs:4."
            if "=" in word:
                fix = f"Write {without_passwords(word).replace('=', ':', 1)}."
            problems.append(Problem(flag, f"{shown(word)} is not key:value.", fix, code="not-key-value"))
            continue
        try:
            value = _read_value(text)
        except Unreadable as error:
            what = f"{key}: {shown(text)} cannot be read: {error}"
            fix = "If it has spaces or brackets, quote the whole key:value for the shell."
            problems.append(Problem(flag, what, fix, code="unreadable-value"))
            continue
        if key in values and repr(values[key]) != repr(value):
            what = f"{key} is given twice, as {shown(values[key])} and {shown(value)}."
            if is_secret(key):
                what = f"{key} is given twice."
            problems.append(Problem(flag, what, "Keep one.", code="given-twice"))
        values[key] = value
    return values, problems


def _read_value(text: str) -> object:
    """Return the Python value that the text spells, or else the text: `MlpPolicy` needs no quotes."""
    if _DATE.fullmatch(text):
        raise Unreadable(f"it could be a date or a subtraction; write \"'{text}'\" for the text")
    if _COMMA_NUMBER.fullmatch(text):
        raise Unreadable("a comma could join a number or split a list; write 1_000, 0.5 or [1, 2]")
    try:
        value = evaluate_text(text, bare_words=True)
    except Unreadable:
        if _LOOKS_LIKE_CODE.match(text):
            raise
        return text
    is_path = isinstance(value, Ref) and not text.startswith(("np.", "nn.", "th."))
    # To Python, `#` starts a comment and `a,b` is a tuple.
    is_prose = not _LOOKS_LIKE_CODE.match(text) and ("#" in text or re.match(r"[^\W\d]\w*,", text))
    if is_path or is_prose:
        return text
    return value


class _Reader:
    """Turns a syntax tree into a value."""

    def __init__(self, bare_words: bool) -> None:
        self.bare_words = bare_words

    def read(self, node: ast.expr, depth: int) -> object:
        if depth > MAX_DEPTH:
            raise Unreadable(f"it is nested deeper than the limit of {MAX_DEPTH}")
        depth += 1
        match node:
            case ast.Constant(value=None | bool() | int() | float() | str() as value):
                return value
            case ast.List(elts=items):
                return [self._item(item, depth) for item in items]
            case ast.Tuple(elts=items):
                return tuple(self._item(item, depth) for item in items)
            case ast.Dict(keys=keys, values=values) if None not in keys:
                pairs = ((key, item) for key, item in zip(keys, values, strict=True) if key)
                return _unique((self._item(key, depth), self.read(item, depth)) for key, item in pairs)
            case ast.Name() | ast.Attribute():
                return _named(_dotted(node))
            case ast.UnaryOp(op=op, operand=operand) if type(op) in _OPERATORS:
                return _calculate(op, self.read(operand, depth))
            case ast.BinOp(left=left, op=op, right=right) if type(op) in _OPERATORS:
                return _calculate(op, self.read(left, depth), self.read(right, depth))
            case ast.Call(func=function, args=args, keywords=keywords) if all(word.arg for word in keywords):
                name = _dotted(function)
                if name not in _FUNCTIONS:
                    raise Unreadable(f"it calls {name}(), and config text runs no code (a .py config can)")
                kwargs = _unique((word.arg, self.read(word.value, depth)) for word in keywords)
                return _FUNCTIONS[name](*(self.read(arg, depth) for arg in args), **kwargs)
        syntax = type(node).__name__
        raise Unreadable(f"it holds a {syntax}, and only literals, arithmetic, dict() and names are read")

    def _item(self, node: ast.expr, depth: int) -> object:
        if self.bare_words and isinstance(node, ast.Name) and node.id not in CONSTANTS | KNOWN_CLASSES:
            return node.id
        return self.read(node, depth)


def _unique(pairs: Iterable[tuple]) -> dict:
    result = {}
    for key, value in pairs:
        if key in result:
            raise Unreadable(f"it gives {key} twice")
        result[key] = value
    return result


def _dotted(node: ast.expr) -> str:
    names: list[str] = []
    while isinstance(node, ast.Attribute):
        names.insert(0, node.attr)
        node = node.value
    if not isinstance(node, ast.Name) or any(name.startswith("__") for name in (node.id, *names)):
        raise Unreadable("only plain dotted names, such as nn.ReLU, are read")
    if not names:
        return node.id
    return ".".join([_MODULE_ALIASES.get(node.id, node.id), *names])


def _named(name: str) -> object:
    if name in CONSTANTS:
        return CONSTANTS[name]
    if name in KNOWN_CLASSES:
        return KNOWN_CLASSES[name]
    if "." in name:
        return Ref(name)
    hint = did_you_mean(name, ["True", "False", "None", "nn.ReLU", "nn.Tanh", *KNOWN_CLASSES])
    hint = hint or "Quote text, and give a class with its module."
    raise Unreadable(f"{name} is not a known name. {hint}")


def _calculate(op: ast.AST, *operands: object) -> object:
    numbers = [value for value in operands if isinstance(value, int | float)]
    lists = [value for value in operands if isinstance(value, list | tuple)]
    if len(numbers) == len(operands):
        if isinstance(op, ast.Pow) and abs(numbers[1]) * math.log2(abs(numbers[0]) or 1) > _MAX_POWER_BITS:
            raise Unreadable("the power is too large")
    elif isinstance(op, ast.Add | ast.Mult) and len(numbers) + len(lists) == 2:
        if _count(lists) * math.prod(numbers) > MAX_VALUES:
            raise Unreadable(f"it makes more than the limit of {MAX_VALUES:,} values")
    else:
        raise Unreadable("arithmetic needs numbers")
    result = _OPERATORS[type(op)](*operands)
    if isinstance(result, complex):
        raise Unreadable("the result is not a real number")
    return result


def _count(value: object) -> int:
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list | tuple):
        return 1 + sum(map(_count, value))
    return 1
