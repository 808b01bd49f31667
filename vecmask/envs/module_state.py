"""What the caller has set in a module, as in `shop.INSTANCES = load(...)`, and a new process would lack."""

import hashlib
import importlib
import pickle
import secrets
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import reduce
from pathlib import Path
from typing import Any

import cloudpickle

from vecmask.config.fingerprints import Place, digest_at
from vecmask.errors import VecmaskError

DEFAULTS = ("__defaults__", "__kwdefaults__")
"""Where a function keeps its default arguments. A caller may have changed one in place."""

_applied: set[str] = set()
"""The tokens of the states that this process has, since it made them or has been given them."""


@dataclass(frozen=True)
class ModuleState:
    """The values to set in each new process, and the code that it must find there.

    :param values: pickled together, so that two places with one object still have one
    :param sources: for each module, the hash of its file
    :param code: the hash of each function and class that the run uses from those
    """

    token: str
    values: bytes
    sources: Mapping[str, str]
    code: Mapping[Place, str]

    @classmethod
    def of(cls, values: Mapping[Place, Any], code: Mapping[Place, str]) -> "ModuleState":
        token = secrets.token_hex(8)
        _applied.add(token)
        sources = {module: _hash_of_source(module) for module in {place.module for place in code}}
        return cls(token, cloudpickle.dumps(dict(values)), sources, code)

    def apply(self) -> None:
        """Set the values, once in each process. Raises if a file has been edited since preflight."""
        if self.token in _applied:
            return
        edited = [name for name, digest in self.sources.items() if _hash_of_source(name) not in ("", digest)]
        for place, digest in fresh_digests(place for place in self.code if place.module in edited).items():
            if digest != self.code[place]:
                what = f"{place.name} in {place.module} has been edited since this command began."
                raise VecmaskError(f"{what} Put it back, or start the command again.")
        for place, value in pickle.loads(self.values).items():
            owner, name = _owner_of(place)
            setattr(owner, name, value)
        _applied.add(self.token)


def fresh_digests(places: Iterable[Place]) -> dict[Place, str]:
    """Return the hash of what this process has in each place, or "". It leaves out what it cannot import."""
    digests = {}
    for place in places:
        try:
            owner, name = _owner_of(place)
        except (Exception, SystemExit):
            continue
        members = {name: getattr(owner, name, None)} if name in DEFAULTS else vars(owner)
        digests[place] = digest_at(place, members[name]) if name in members else ""
    return digests


def _owner_of(place: Place) -> tuple[Any, str]:
    *classes, name = place.name.split(".")
    return reduce(getattr, classes, importlib.import_module(place.module)), name


def _hash_of_source(module: str) -> str:
    with suppress(ImportError, OSError, AttributeError, TypeError):
        file = importlib.import_module(module).__file__
        return hashlib.sha256(Path(file).read_bytes()).hexdigest()  # type: ignore[arg-type]
    return ""
