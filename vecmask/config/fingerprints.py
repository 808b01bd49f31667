"""Name a config's function or object by what it holds, where Python would name it by its address."""

import functools
import hashlib
import inspect
import re
from collections.abc import Mapping
from types import CodeType, FunctionType, MethodType, ModuleType

import numpy as np

from vecmask.config.references import as_json, leaves

ADDRESS = re.compile(r" at 0x[0-9a-fA-F]+")
_DEPTH = 6
_MOST_BYTES_AS_TEXT = 100_000


def stable_repr(value: object) -> str:
    """The same in every process for one lambda, and not for two that differ in their code or its values."""
    if not ADDRESS.search(text := repr(value)):
        return text
    return ADDRESS.sub(f" #{_digest(_contents(value, _DEPTH))}", text)


def fingerprints(values: Mapping[str, object]) -> dict[str, str]:
    """For each value that has functions in it, a hash of their code and of the values that they use.

    It goes no deeper than that: a function that makes an env may hold a whole data set.
    """
    kinds = FunctionType | MethodType | functools.partial
    functions = {
        key: [one for one in leaves(value) if isinstance(one, kinds)] for key, value in values.items()
    }
    return {key: _digest([_contents(one, 2) for one in own]) for key, own in functions.items() if own}


def _digest(contents: object) -> str:
    return hashlib.sha256(repr(contents).encode()).hexdigest()[:8]


def _contents(value: object, depth: int) -> object:
    if isinstance(value, ModuleType):
        return value.__name__
    if isinstance(value, set | frozenset):
        return sorted(repr(as_json(item)) for item in value)
    if isinstance(value, np.ndarray) and value.dtype != object and value.nbytes > _MOST_BYTES_AS_TEXT:
        return hashlib.sha256(value.tobytes()).hexdigest()
    parts = _parts(value)
    if parts is None:
        return as_json(value)
    return [_contents(part, depth - 1) for part in parts] if depth else None


def _parts(value: object) -> list[object] | None:
    if isinstance(value, CodeType):
        return [value.co_code, value.co_names, *value.co_consts]
    if isinstance(value, FunctionType):
        outer = inspect.getclosurevars(value)
        used = sorted({**outer.globals, **outer.nonlocals}.items())
        return [value.__code__, value.__defaults__, value.__kwdefaults__, *(item for _, item in used)]
    if isinstance(value, MethodType):
        return [value.__func__, value.__self__]
    if isinstance(value, functools.partial):
        return [value.func, *value.args, value.keywords]
    if isinstance(value, Mapping):
        return [*value, *value.values()]
    if isinstance(value, list | tuple):
        return list(value)
    if hasattr(value, "on_step"):  # A callback that has been used holds a whole model.
        return [type(value)]
    if hasattr(value, "__dict__") and not isinstance(value, type) and not hasattr(value, "tolist"):
        return [type(value), *vars(value), *vars(value).values()]
    return None
