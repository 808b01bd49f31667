"""An env that a Python caller gives as an object, or has registered in its own process alone."""

import sys
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec

from vecmask.config.references import MAIN, LiveEnv, Ref
from vecmask.errors import ConfigError, Problem


def name_env(env: Any) -> tuple[str, LiveEnv | None]:
    """What `--env` would be, and what other processes need besides that name."""
    if isinstance(env, str) and env.startswith(f"{MAIN}:"):
        env = getattr(sys.modules[MAIN], env.partition(":")[2], env)
    if isinstance(env, str):
        specs = _registered_here(env)
        return env, LiveEnv(None, specs) if specs else None
    if not callable(env):
        what = f"is a {type(env).__name__}, and a run makes many envs, some in other processes."
        raise ConfigError(Problem("env", what, "Give its class, or a function that makes one."))
    with suppress(Exception):
        path = f"{env.__module__}:{env.__qualname__}"
        if env.__module__ != MAIN and Ref(path).load() is env:
            return path, None
    # A factory may call gym.make, with any id.
    return f"{MAIN}:{_name_of(env)}", LiveEnv(env, _registered_here(*gym.registry))


def _name_of(factory: Callable[..., Any]) -> str:
    if isinstance(factory, partial):
        return _name_of(factory.func)
    return getattr(factory, "__name__", type(factory).__name__).strip("<>")


def _registered_here(*ids: str) -> tuple[EnvSpec, ...]:
    """Those that a new process would not have. One whose class is in `__main__` gets the class itself."""
    specs = []
    for spec in filter(None, map(gym.registry.get, ids)):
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
