"""Tell whether two envs, rules or arguments are the same, by their code and the data that they hold.

A `Survey` follows a value to all that it uses: a class to its members, a function to the globals that its
code names, an object to its state, a path to its file. It goes by the bytecode that is loaded, so comments
and docstrings do not count, and a notebook's cell does as well as a file. A library is known by its names.
"""

import dis
import hashlib
import importlib
import importlib.util
import logging
import os
import random
import re
import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from enum import Enum
from functools import cache, cached_property, lru_cache, partial
from pathlib import Path, PurePath
from types import BuiltinFunctionType, CodeType, FunctionType, MappingProxyType, MethodType, ModuleType
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from vecmask.config.references import MAIN, Component, Ref, leaves, package_of
from vecmask.redaction import is_secret, without_passwords

Fingerprint: TypeAlias = dict[str, str]
"""A hash for the value itself, under `ITSELF`, and one for each name and file that it uses."""
ITSELF, FILE = "", "the file "

ADDRESS = re.compile(r" at 0x[0-9a-fA-F]+")

_FRAMEWORKS = frozenset(
    "ale_py envpool gym gymnasium mpe2 numpy pettingzoo rl_zoo3 sb3_contrib shimmy stable_baselines3 "
    "supersuit torch vecmask".split()
)
"""Their code is never followed. They give a changed env a new id."""
_INSTALLED = frozenset({"site-packages", "dist-packages"})
_SCALARS = frozenset({type(None), bool, int, float, complex, bytes, range, slice, type(Ellipsis)})
_LAYOUT_ONLY = frozenset({"NOP", "RESUME", "EXTENDED_ARG", "PUSH_NULL", "PRECALL", "NOT_TAKEN"})
"""Instructions that come and go with line breaks, or between a notebook and a module."""
_READS_OF_A_GLOBAL = frozenset({"LOAD_GLOBAL", "LOAD_NAME"})
_WRITES_OF_A_GLOBAL = frozenset({"STORE_GLOBAL", "DELETE_GLOBAL"})
_WAYS_TO_WRITE = frozenset(
    "a w ab wb a+ w+ dump save savefig savetxt savez to_csv write_bytes write_text FileHandler".split()
)
_MOST_BYTES_READ = 2**30
"""Of one file or folder. Beyond that, the files' sizes stand for their contents."""


class Place(NamedTuple):
    """A global of a module, or with a dotted name a member of one of its classes."""

    module: str
    name: str


def changes_between(then: Fingerprint, now: Fingerprint) -> list[str]:
    """Return the names whose hashes differ.

    A name that only one has is no change by itself: it is a cache or an output, or else the code that names
    it has changed too.
    """
    return sorted(name for name in then.keys() & now.keys() if then[name] != now[name])


def stable_repr(value: object) -> str:
    """Return a `repr` in which a hash of the value's contents stands for its address."""
    text = repr(value)
    if not ADDRESS.search(text):
        return text
    return ADDRESS.sub(f" #{_hash(sorted(Survey(value).fingerprint.items()))[:8]}", text)


def digest_at(place: Place, value: object) -> str:
    """Return an exact hash of the value in a place, without the globals and files that it uses.

    A function in its own place is also hashed without its default arguments, which have places of their own.
    """
    if isinstance(value, FunctionType) and (value.__module__, value.__qualname__) == place:
        without_defaults = FunctionType(value.__code__, value.__globals__, closure=value.__closure__)
        vars(without_defaults).update(vars(value))
        value = without_defaults
    return Survey(None, packages=[package_of(place.module)], is_exact=True).digest(value)


def is_frameworks(cls: type) -> bool:
    """Whether a class is of a library whose code is never followed."""
    return package_of(cls.__module__) in _FRAMEWORKS


class Survey:
    """All that a value uses, as far as the user's own code and the value's own package reach.

    :param cwd: where relative paths start. Without it no file is read.
    :param outputs: a folder that holds one of these is no data set
    :param packages: installed ones to follow beside the value's own
    :param is_exact: secrets and whole paths count. Such a hash is never stored.
    :ivar places: the globals and class members that were met, with their values
    :ivar files: by their names in the fingerprint
    :ivar may_keep_state: something was met that a call could change, or code that draws or assigns globally
    :ivar may_write_files: its code names a way to write one
    :ivar filled: the globals into which its code stores items, as it would into a cache
    """

    def __init__(
        self,
        value: object,
        cwd: str | None = None,
        outputs: Iterable[str] = (),
        packages: Iterable[str] = (),
        is_exact: bool = False,
    ) -> None:
        self.places: dict[Place, object] = {}
        self.files: dict[str, Path] = {}
        self.may_keep_state = False
        self.may_write_files = False
        self.filled: set[Place] = set()
        self._is_exact = is_exact
        self._cwd = cwd
        self._outputs = [Path(folder).absolute() for folder in outputs]
        self._packages = {*map(_package_of, leaves(value)), *packages} - _FRAMEWORKS - sys.stdlib_module_names
        self._unvisited: list[tuple[Place, object]] = []
        self._is_in_the_value = True
        self._own_digest = self.digest(value)
        self._is_in_the_value = False
        self._digests: dict[Place, str] = {}
        while self._unvisited:
            place, used = self._unvisited.pop()
            self._digests[place] = self.digest(used)

    @cached_property
    def fingerprint(self) -> Fingerprint:
        """Names go without their modules, so that code may move from a notebook into a file."""
        by_name = defaultdict(set)
        for place, digest in self._digests.items():
            if not self._is_hidden(place.name, self.places[place]):
                by_name[place.name].add(digest)
        fingerprint = {name: _hash(sorted(digests)) for name, digests in sorted(by_name.items())}
        for name, path in self.files.items():
            with suppress(OSError):
                fingerprint[name] = _digest_of_files(path, stamps_of(path))
        return {ITSELF: self._own_digest, **fingerprint}

    def digest(self, value: object) -> str:
        """Return the hash of a value's contents, and note the names that it uses. Any depth will do."""
        hasher = hashlib.sha256()
        stack = [value]
        seen: dict[int, tuple[int, object]] = {}  # Holding each object keeps its id from being used again.
        while stack:
            item = stack.pop()
            if id(item) in seen:
                hasher.update(f"again {seen[id(item)][0]};".encode())
                continue
            label, parts = self._split(item)
            if parts and not isinstance(item, tuple | frozenset | CodeType):
                seen[id(item)] = len(seen), item
            if isinstance(label, str):
                label = label.encode(errors="backslashreplace")
            hasher.update(label)
            hasher.update(f"({len(parts)});".encode())
            stack += reversed(parts)
        return hasher.hexdigest()[:12]

    def _split(self, value: Any) -> tuple[str | bytes, list[Any]]:
        """Return what a value is by itself, and the values in it."""
        if isinstance(value, np.generic):
            value = value.item()
        if type(value) in _SCALARS or isinstance(value, re.Pattern | np.dtype):
            return repr(value), []
        if isinstance(value, Enum):
            return f"{value.name} of", [type(value), value.value]
        if isinstance(value, str | PurePath):
            return self._split_text(value)
        if isinstance(value, Ref):
            with suppress(Exception, SystemExit):  # Preflight says why it cannot be imported.
                return self._split(value.load())
            return value.path, []
        if isinstance(value, Component):
            return "component", [value.target, value.kwargs or None]
        if isinstance(value, ModuleType):
            self.may_keep_state |= value.__name__ in ("random", "numpy.random")
            return f"module {value.__name__}", []
        if isinstance(value, type):
            return self._split_class(value)
        if isinstance(value, CodeType):
            return _instructions(value), [part for part in value.co_consts if isinstance(part, CodeType)]
        if isinstance(value, FunctionType):
            return self._split_function(value)
        if isinstance(value, MethodType):
            return "method", [value.__func__, value.__self__]
        if isinstance(value, BuiltinFunctionType | np.ufunc):
            owner = getattr(value, "__self__", None)
            return value.__name__, [owner] if owner is not None else []
        if isinstance(value, property):
            return "property", [value.fget, value.fset]
        if isinstance(value, cached_property):
            return "property", [value.func]
        if isinstance(value, partial):
            return "partial", [value.func, value.args, *sorted(self._without_secrets(value.keywords))]
        if isinstance(value, tuple) and not hasattr(value, "__dict__"):
            return self._split_sequence(value)
        if isinstance(value, frozenset):
            return "set", sorted(map(self.digest, value))
        if isinstance(value, logging.Logger):
            return "logger", []
        if hasattr(type(value), "__call__") and hasattr(value, "__wrapped__"):  # noqa: B004
            return "wrapper", [value.__wrapped__]  # Such as a static method, a cache or numba's.
        return self._split_mutable(value)

    def _split_mutable(self, value: Any) -> tuple[str | bytes, list[Any]]:
        if not isinstance(value, np.ndarray) or value.flags.writeable:
            self.may_keep_state = True
        if type(value) is list:
            return self._split_sequence(value)
        if isinstance(value, set):
            return "set", sorted(map(self.digest, value))
        if isinstance(value, dict | MappingProxyType):
            items = self._without_secrets(value)
            if all(isinstance(key, str) for key in value):
                items.sort(key=lambda item: item[0])
            return "mapping", [part for item in items for part in item]
        if isinstance(value, np.ndarray):
            if value.dtype.hasobject:
                return f"array {value.shape}", [value.tolist()]
            contents = hashlib.sha256(np.ascontiguousarray(value).reshape(-1).view(np.uint8).data).digest()
            return f"array {value.shape} {value.dtype}".encode() + contents, []
        if isinstance(value, np.random.Generator):
            # Where it has got to says nothing. Its seed does, unless that was the system's 128 bits.
            seed = getattr(value.bit_generator.seed_seq, "entropy", None)
            if not isinstance(seed, int) or seed >= 2**64:
                seed = None
            return "generator", [seed]
        if isinstance(value, np.random.RandomState | random.Random):
            return "generator", []
        if _is_a(value, "gymnasium", "Space"):
            return "space", [
                type(value),
                {key: part for key, part in vars(value).items() if key != "_np_random"},
            ]
        if _is_a(value, "torch", "Tensor"):
            return "tensor", [value.detach().cpu().double().numpy()]
        if _is_a(value, "pandas", "DataFrame"):
            columns = [(name, column.to_numpy()) for name, column in value.items()]
            return "table", [value.index.to_numpy(), *columns]
        if _is_a(value, "stable_baselines3.common.callbacks", "BaseCallback"):
            return "callback", [type(value)]  # One that has been used holds a whole model.
        return "object", [type(value), *_state_of(value)]

    def _without_secrets(self, mapping: Mapping[Any, Any]) -> list[tuple[Any, Any]]:
        return [(key, value) for key, value in list(mapping.items()) if not self._is_hidden(key, value)]

    def _is_hidden(self, key: object, value: object) -> bool:
        """A key that was rotated is no change, and a hash of a short password would give it away."""
        if self._is_exact or not isinstance(key, str) or not is_secret(key):
            return False
        if callable(value):
            return False  # Such as a method `next_token`.
        # As in `token: ETH` or `secret: 7`. No service gives out one so short.
        is_a_name = isinstance(value, str | int) and len(str(value)) < 6
        return not (is_a_name and key.lower().endswith(("token", "secret")))

    def _split_sequence(self, items: list[Any] | tuple[Any, ...]) -> tuple[str, list[Any]]:
        if _SCALARS.issuperset(map(type, items)):
            return repr(list(items)), []
        return "sequence", list(items)

    def _split_text(self, value: str | PurePath) -> tuple[str, list[Any]]:
        if self._is_exact:
            return repr(str(value)), []
        text = without_passwords(str(value))
        spec = _spec_of(text)
        if spec is not None:
            maker: Any = spec.entry_point or spec.vector_entry_point
            if isinstance(maker, str):
                maker = Ref(maker)
            if _package_of(maker) not in _FRAMEWORKS:
                self._packages.add(_package_of(maker))
                return text, [maker, spec.kwargs, spec.max_episode_steps]
        if os.path.isabs(text):  # noqa: PTH117
            text = PurePath(text).name  # The same data may lie elsewhere on another machine.
        if self._cwd is not None and text:
            self._note_file(text, os.path.join(self._cwd, value))  # noqa: PTH118
        return repr(text), []

    def _note_file(self, name: str, path: str) -> None:
        """Files of one name in several folders are numbered as they are met."""
        if not self._is_data(path) or Path(path) in self.files.values():
            return
        key = FILE + name
        number = 1
        while key in self.files:
            number += 1
            key = f"{FILE}{name} ({number})"
        self.files[key] = Path(path)

    def _is_data(self, path: str) -> bool:
        """Whether a path holds data. Any file does, and a folder does if no run is written into it.

        One that only the code names must lie inside the project and hold no code, or "/tmp" would be one.
        """
        if os.path.isfile(path):  # noqa: PTH113
            return True
        if self._cwd is None or not os.path.isdir(path):  # noqa: PTH112
            return False
        folder = Path(path).resolve()
        if any(output.resolve().is_relative_to(folder) for output in self._outputs):
            return False
        is_in_project = folder.is_relative_to(Path(self._cwd).resolve())
        if not self._is_in_the_value and (not is_in_project or any(folder.glob("*.py"))):
            return False
        return bool(stamps_of(folder))

    def _split_class(self, cls: type) -> tuple[str, list[Any]]:
        if not self._follows(cls.__module__):
            return f"{package_of(str(cls.__module__))}.{cls.__qualname__}", []
        overriding = []  # A new name in a class changes nothing until code reads it, unless a base has it.
        for name, member in list(vars(cls).items()):
            is_code = isinstance(member, FunctionType | staticmethod | classmethod | property)
            if not is_code and (name.startswith(_OWN_NAMES) or isinstance(member, _BOOKKEEPING)):
                continue
            if is_code or any(name in vars(base) for base in cls.__mro__[1:]):
                overriding.append(name)
            self._note(Place(cls.__module__, f"{cls.__qualname__}.{name}"), member)
        return f"class {cls.__name__} {sorted(overriding)}", list(cls.__bases__)

    def _split_function(self, function: FunctionType) -> tuple[str, list[Any]]:
        closure = []
        for cell in function.__closure__ or ():
            with suppress(ValueError):  # The variable has no value yet.
                closure.append(cell.cell_contents)
        module = function.__globals__.get("__name__", MAIN)
        if not self._follows(module):
            return f"{package_of(module)}.{function.__qualname__}", closure
        attributes = {key: part for key, part in vars(function).items() if not key.startswith("__")}
        for code in _codes_in(function.__code__):
            self._note_names_in(code, function)
        keywords = sorted(self._without_secrets(function.__kwdefaults__ or {}))
        label = f"function of {function.__code__.co_varnames[: function.__code__.co_argcount]}"
        return label, [function.__code__, function.__defaults__, *keywords, attributes or None, *closure]

    def _note_names_in(self, code: CodeType, function: FunctionType) -> None:
        """Note the globals that this code reads, and what it may take from the modules that it names."""
        variables = function.__globals__
        module_name = variables.get("__name__", MAIN)
        steps = _steps_of(code)
        modules = []
        self.filled.update(Place(module_name, name) for name in _globals_stored_into(code))
        self.may_write_files |= not _WAYS_TO_WRITE.isdisjoint([*code.co_names, *map(str, code.co_consts)])
        for index, step in enumerate(steps):
            assigns_outside = step.opname == "STORE_DEREF" and step.argval in function.__code__.co_freevars
            if step.opname in _WRITES_OF_A_GLOBAL or assigns_outside:
                self.may_keep_state = True
            elif step.opname == "STORE_ATTR":
                owner = steps[index - 1]  # A function, a class, a module, or the env that a rule is given.
                self.may_keep_state |= owner.opname in _READS_OF_A_GLOBAL or owner.argval == "env"
            elif step.opname == "IMPORT_NAME":
                level = steps[index - 2].argval
                modules += self._imported("." * level + step.argval, variables.get("__package__"))
            elif step.opname in _READS_OF_A_GLOBAL and step.argval in variables:
                if isinstance(variables[step.argval], ModuleType):
                    modules.append(variables[step.argval])
                else:
                    self._note(Place(module_name, step.argval), variables[step.argval])
        if "random" in code.co_names:
            self.may_keep_state = True
        constants = code.co_consts
        if constants[:1] == (function.__doc__,):
            constants = constants[1:]
        for text in constants:
            if isinstance(text, str):
                self._note_constant(text, code)
        for module in modules:  # It grows by the submodules that are named.
            if not self._follows(module.__name__):
                continue
            for name in code.co_names:
                used = vars(module).get(name, module)
                if not isinstance(used, ModuleType):
                    self._note(Place(module.__name__, name), used)
                elif used not in modules:
                    modules.append(used)

    def _note_constant(self, text: str, code: CodeType) -> None:
        """Code may name an env by its id, or a file by its path, from the working folder or from its own."""
        if _spec_of(text) is not None:
            self._note(Place("", text), text)
        elif "." in text.strip("."):
            self._split_text(text)
            if self._cwd is not None and not os.path.isabs(text):  # noqa: PTH117
                self._note_file(text, str(Path(code.co_filename).parent / text))

    def _imported(self, name: str, package: str | None) -> list[ModuleType]:
        """Return a module that a function imports as it runs, and its package, if they are followed."""
        with suppress(Exception, SystemExit):
            name = importlib.util.resolve_name(name, package)
            if self._follows(name):
                return [importlib.import_module(name), sys.modules[package_of(name)]]
        return []

    def _note(self, place: Place, value: object) -> None:
        if place not in self.places and place.name != "__file__":
            self.places[place] = value
            self._unvisited.append((place, value))

    def _follows(self, module: object) -> bool:
        package = package_of(str(module))
        if package in _FRAMEWORKS or package in sys.stdlib_module_names:
            return False
        return package in self._packages or not _is_installed(package)


_OWN_NAMES = ("__", "_abc_", "_member_", "_value2member_")
"""How the names begin that Python keeps for itself in a class, an abstract one or an enum."""
_BOOKKEEPING = (type(Place.module), type(FunctionType.__globals__), type(FunctionType.__code__))
"""The descriptors of a named tuple's fields and of `__slots__`."""


def _spec_of(env_id: str) -> Any:
    import gymnasium  # Listing runs needs this module, and is quicker without it.

    return gymnasium.registry.get(env_id)


def _package_of(value: object) -> str:
    if isinstance(value, partial):
        return _package_of(value.func)
    if isinstance(value, Ref):
        return package_of(value.path)
    if callable(value):
        return package_of(str(getattr(value, "__module__", "")))
    return ""


@cache
def _is_installed(package: str) -> bool:
    if package == MAIN:
        return False
    with suppress(ImportError, ValueError):
        spec = importlib.util.find_spec(package)
        if spec is None:
            return False
        places = [spec.origin, *(spec.submodule_search_locations or ())]
        return any(not _INSTALLED.isdisjoint(Path(place).parts) for place in places if place)
    return False


def _is_a(value: object, module: str, name: str) -> bool:
    """Whether it is of that class. The module is not imported: whoever has such a value has done that."""
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def _state_of(value: Any) -> list[Any]:
    """Return what pickle would store of an object, or else its attributes."""
    try:
        _, arguments, *rest = value.__reduce_ex__(4)
        return [arguments, *(list(part) if isinstance(part, Iterator) else part for part in rest)]
    except Exception:
        return [getattr(value, "__dict__", None)]


def _codes_in(code: CodeType) -> Iterator[CodeType]:
    """Yield a function's code, and that of the lambdas and comprehensions in it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _codes_in(constant)


@lru_cache(maxsize=4096)
def _steps_of(code: CodeType) -> list[dis.Instruction]:
    return [step for step in dis.get_instructions(code) if step.opname not in _LAYOUT_ONLY]


def _globals_stored_into(code: CodeType) -> set[str]:
    """Return each `name` of a `name[key] = value`. Its load and the store begin at the same column."""

    def start_of(step: dis.Instruction) -> object:
        if step.positions is None:
            return None
        return step.positions.lineno, step.positions.col_offset

    steps = _steps_of(code)
    stores = {start_of(step) for step in steps if step.opname == "STORE_SUBSCR"}
    return {step.argval for step in steps if step.opname == "LOAD_GLOBAL" and start_of(step) in stores}


def _instructions(code: CodeType) -> str:
    """Return the code's instructions as text, without what depends on its place or its layout."""
    steps = _steps_of(code)
    offsets = [step.offset for step in steps]
    lines = []
    for step in steps:
        argument = step.argval
        if step.opcode in dis.hasjrel or step.opcode in dis.hasjabs:
            argument = np.searchsorted(offsets, argument)
        elif isinstance(argument, CodeType):
            argument = "code"
        elif isinstance(argument, frozenset):
            argument = sorted(map(repr, argument))
        elif step.opname == "KW_NAMES":
            argument = code.co_consts[step.arg or 0]
        lines.append(f"{step.opname.replace('LOAD_METHOD', 'LOAD_ATTR')} {argument!r}")
    return without_passwords("\n".join(lines))


def stamps_of(path: Path) -> tuple[tuple[str, int, int], ...]:
    """Return the name, the size and the time of the last change of a file, or of each file in a folder."""
    files = sorted(path.rglob("[!.]*")) if path.is_dir() else [path]
    stamps = []
    for file in files:
        if file.is_file() and "__pycache__" not in file.parts:
            status = file.stat()
            stamps.append((file.relative_to(path).as_posix(), status.st_size, status.st_mtime_ns))
    return tuple(stamps)


@lru_cache(maxsize=256)
def _digest_of_files(path: Path, stamps: tuple[tuple[str, int, int], ...]) -> str:
    contents = []
    total = 0
    for name, size, _ in stamps:
        total += size
        if total > _MOST_BYTES_READ:
            contents.append((name, str(size)))
            continue
        with (path / name).open("rb") as file:
            contents.append((name, hashlib.file_digest(file, "sha256").hexdigest()))
    return _hash(contents)


def _hash(data: object) -> str:
    return hashlib.sha256(repr(data).encode()).hexdigest()[:12]
