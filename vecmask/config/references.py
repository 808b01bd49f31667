"""Classes and functions by name, so that a config stays plain data until something needs the object."""

import math
import pkgutil
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

Values = dict[str, Any]
"""Settings or keyword arguments by name. Their types are the user's to choose."""

Factory = Callable[..., Any]
"""An env's class, or a function that makes an env."""

MAIN = "__main__"


@dataclass(frozen=True)
class LiveEnv:
    """What a Python caller has of an env that no other process could import. It travels by value.

    :param specs: from the caller's Gymnasium registry
    :param module_state: a `ModuleState`, with what the caller has set in the modules that the run uses
    """

    factory: Factory | None
    specs: tuple[Any, ...] = ()
    module_state: Any = None


@dataclass(frozen=True)
class Ref:
    """An import path, `pkg.mod.name` or `pkg.mod:name`, that has not been imported yet."""

    path: str

    def load(self) -> Any:
        if ":" in self.path or "." not in self.path:
            return pkgutil.resolve_name(self.path)
        module, _, name = self.path.rpartition(".")
        try:
            return pkgutil.resolve_name(f"{module}:{name}")
        except ModuleNotFoundError as error:
            # The path may lead through a class. A module that lacks one of its own imports is another matter.
            if error.name != module or "." not in module:
                raise
        return pkgutil.resolve_name(self.path)

    def __repr__(self) -> str:
        return self.path


def load_refs(value: Any) -> Any:
    """Return a copy of `value` with each `Ref` in it replaced by the object that it names."""
    if isinstance(value, Ref):
        return value.load()
    if type(value) is dict:
        return {key: load_refs(item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(load_refs(item) for item in value)
    return value


def leaves(value: object) -> Iterator[object]:
    """Yield every value inside nested dicts, lists, tuples and components."""
    if isinstance(value, Component):
        value = [value.target, value.kwargs]
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list | tuple):
        for item in value:
            yield from leaves(item)
    else:
        yield value


def references_in(value: object) -> Iterator[Ref]:
    return (leaf for leaf in leaves(value) if isinstance(leaf, Ref))


def at_path(value: object, path: str) -> object:
    """Return what nested dicts have at `env_kwargs.size`, or None."""
    for key in path.split("."):
        if not isinstance(value, Mapping):
            return None
        value = value.get(key)
    return value


def package_of(path: str) -> str:
    """Return the first name of an import path."""
    return path.replace(":", ".").partition(".")[0]


def as_json(value: object) -> Any:
    """Return a config's value as JSON data that is the same in every process, to record or compare it."""
    if isinstance(value, Component):
        if not value.kwargs:
            return as_json(value.target)
        return {as_json(value.target): as_json(value.kwargs)}
    if isinstance(value, Mapping):
        return {str(key): as_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [as_json(item) for item in value]
    if hasattr(value, "__qualname__"):
        return f"{value.__module__}.{value.__qualname__}"
    if hasattr(value, "tolist"):
        return as_json(value.tolist())
    if value is None or isinstance(value, int | str) or (isinstance(value, float) and math.isfinite(value)):
        return value
    return re.sub(r" at 0x[0-9a-fA-F]+", "", repr(value))


@dataclass(frozen=True)
class Component:
    """A wrapper or callback of a config: a class or function, and its keyword arguments."""

    target: Any
    kwargs: Values

    @property
    def is_normalizer(self) -> bool:
        """Whether it is a `VecNormalize`, by its name."""
        return str(as_json(self.target)).replace(":", ".").endswith(".VecNormalize")

    def build(self, *args: object) -> Any:
        return load_refs(self.target)(*args, **load_refs(self.kwargs))
