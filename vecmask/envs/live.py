"""What a Python caller's process has and a new process would lack.

That is an env which is given as an object, an id which only the caller has registered, and a value which the
caller has set in a module, as in `shop.INSTANCES = load(...)`.
"""

import hashlib
import importlib
import pickle
import secrets
import sys
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import cloudpickle
import gymnasium as gym
from gymnasium.envs.registration import EnvSpec

from vecmask.config.fingerprints import Place, digest_at
from vecmask.config.references import MAIN, LiveEnv, Ref
from vecmask.errors import ConfigError, Problem, VecmaskError

DEFAULTS = ("__defaults__", "__kwdefaults__")
"""Where a function keeps its default arguments. A caller may have changed one in place."""

_applied: set[str] = set()
"""The tokens of the module states that this process has, since it made them or has been given them."""


def name_env(env: Any) -> tuple[str, LiveEnv | None]:
    """Return what `--env` would be for the caller's env, and what other processes need besides that name."""
    if isinstance(env, str) and env.startswith(f"{MAIN}:"):
        env = getattr(sys.modules[MAIN], env.partition(":")[2], env)
    if isinstance(env, str):
        specs = _specs_registered_here([env])
        if not specs:
            return env, None
        return env, LiveEnv(None, specs)
    if not callable(env):
        what = f"is a {type(env).__name__}, and a run makes many envs, some in other processes."
        fix = "Give its class, or a function that makes one."
        raise ConfigError(Problem("env", what, fix, code="invalid-value"))
    with suppress(Exception):
        path = f"{env.__module__}:{env.__qualname__}"
        if env.__module__ != MAIN and Ref(path).load() is env:
            return path, None
    # A factory may call gym.make, with any id.
    return f"{MAIN}:{_factory_name(env)}", LiveEnv(env, _specs_registered_here(list(gym.registry)))


def _factory_name(factory: Callable[..., Any]) -> str:
    if isinstance(factory, partial):
        return _factory_name(factory.func)
    return getattr(factory, "__name__", type(factory).__name__).strip("<>")


def _specs_registered_here(env_ids: list[str]) -> tuple[EnvSpec, ...]:
    """Return the specs that a new process would lack. One whose class is in `__main__` gets the class."""
    specs = []
    for env_id in env_ids:
        spec = gym.registry.get(env_id)
        if spec is None:
            continue
        target = spec.entry_point or spec.vector_entry_point
        if isinstance(target, str) and target.startswith("gymnasium."):
            continue
        if isinstance(spec.entry_point, str) and spec.entry_point.startswith(f"{MAIN}:"):
            with suppress(AttributeError):
                spec = replace(spec, entry_point=Ref(spec.entry_point).load())
        specs.append(spec)
    return tuple(specs)


def register(live: LiveEnv | None) -> None:
    """Give this process what the caller's has."""
    if live is None:
        return
    for spec in live.specs:
        gym.registry.setdefault(spec.id, spec)
    if live.module_state is not None:
        live.module_state.apply()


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
        modules = {place.module for place in code}
        sources = {module: _hash_of_source(module) for module in modules}
        return cls(token, cloudpickle.dumps(dict(values)), sources, code)

    def apply(self) -> None:
        """Set the values, once in each process. Raises if the code has been edited since preflight."""
        if self.token in _applied:
            return
        self._refuse_edited_code()
        for place, value in pickle.loads(self.values).items():
            owner, name = _owner_and_name(place)
            setattr(owner, name, value)
        _applied.add(self.token)

    def _refuse_edited_code(self) -> None:
        edited = [name for name, digest in self.sources.items() if _hash_of_source(name) not in ("", digest)]
        places = [place for place in self.code if place.module in edited]
        for place, digest in fresh_digests(places).items():
            if digest != self.code[place]:
                what = f"{place.name} in {place.module} has been edited since this command began."
                raise VecmaskError(f"{what} Put it back, or start the command again.")


def fresh_digests(places: Iterable[Place]) -> dict[Place, str]:
    """Return the hash of what this process has in each place, or "". What it cannot import is left out."""
    digests = {}
    for place in places:
        try:
            owner, name = _owner_and_name(place)
        except (Exception, SystemExit):
            continue
        if name in DEFAULTS:
            digests[place] = digest_at(place, getattr(owner, name, None))
        elif name in vars(owner):
            digests[place] = digest_at(place, vars(owner)[name])
        else:
            digests[place] = ""
    return digests


def _owner_and_name(place: Place) -> tuple[Any, str]:
    """Return the module, class or function that holds a place, and the place's name in it."""
    *outer_names, name = place.name.split(".")
    owner = importlib.import_module(place.module)
    for outer_name in outer_names:
        owner = getattr(owner, outer_name)
    return owner, name


def _hash_of_source(module: str) -> str:
    """Return the hash of a module's file, or "" if it has none that can be read."""
    with suppress(ImportError, OSError, AttributeError, TypeError):
        file = importlib.import_module(module).__file__
        return hashlib.sha256(Path(file).read_bytes()).hexdigest()  # type: ignore[arg-type]
    return ""
