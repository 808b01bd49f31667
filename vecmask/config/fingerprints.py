"""Name a config's function or object by what it holds, where Python would name it by its address."""

import functools
import hashlib
import inspect
import re
from collections.abc import Mapping
from types import CodeType, FunctionType, MethodType, ModuleType

from vecmask.config.references import as_json

ADDRESS = re.compile(r" at 0x[0-9a-fA-F]+")
_DEPTH = 6


def stable_repr(value: object) -> str:
    """The same in every process for one lambda, and not for two that differ in their code or its values."""
    if not ADDRESS.search(text := repr(value)):
        return text
    digest = hashlib.sha256(repr(_contents(value, _DEPTH)).encode()).hexdigest()
    return ADDRESS.sub(f" #{digest[:8]}", text)


def _contents(value: object, depth: int) -> object:
    if isinstance(value, ModuleType):
        return value.__name__
    if isinstance(value, set | frozenset):
        return sorted(repr(as_json(item)) for item in value)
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
