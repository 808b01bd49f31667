"""An env's stack of wrappers: what its layers hold, and how to reach an attribute under any of them."""

import copy
import os
import random
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import gymnasium as gym

from vecmask.nested import leaves
from vecmask.seeds import Generator, all_draws_seeded, reseed

LIFE_ATTRIBUTES = ("was_real_done", "lives")
"""What SB3's `EpisodicLifeEnv` and its kin keep."""


def layers(env: Any) -> Iterator[Any]:
    """Yield the wrappers of an env or a vector env from the outside in, and then the env."""
    yield env
    while isinstance(env, gym.Wrapper | gym.vector.VectorWrapper):
        env = env.env
        yield env


def _wrappers_of(env: Any) -> list[Any]:
    return list(layers(env))[:-1]


def owner_of(env: Any, name: str) -> Any:
    """Return the outermost layer that has the attribute, or None. A property is found without being run."""
    for layer in layers(env):
        if hasattr(type(layer), name) or hasattr(layer, name):
            return layer
    return None


def class_path(cls: type) -> str:
    """Return a name for a class that is the same in the trainer and in its workers."""
    # multiprocessing imports the user's script under another name.
    return f"{cls.__module__.replace('__mp_main__', '__main__')}.{cls.__qualname__}"


def is_a(layer: gym.Env, path: str) -> bool:
    """Do `isinstance` by the class's path, so that a worker need not import the class to answer.

    A wrapper of ours that does the work of one of SB3's gives that one's path as `stands_for`.
    """
    if getattr(type(layer), "stands_for", None) == path:
        return True
    return any(class_path(cls) == path for cls in type(layer).__mro__)


def changes_actions(env: gym.Env) -> bool:
    """Return whether a wrapper changes the action space."""
    return any(getattr(layer, "action_space", env.action_space) != env.action_space for layer in layers(env))


def has_lives(env: Any) -> bool:
    """Return whether a wrapper ends an episode at each lost life, as Atari's do, while the game goes on."""
    return any(name in vars(wrapper) for wrapper in _wrappers_of(env) for name in LIFE_ATTRIBUTES)


def holders_of(env: gym.Env) -> list[Any]:
    """Return the objects that hold an env's state: its layers, and below one of our adapters the game."""
    holders = list(layers(env))
    bare = env.unwrapped
    if "game" in vars(bare):
        holders.append(getattr(vars(bare)["game"], "unwrapped", bare))
    return holders


def generators_of(env: gym.Env) -> list[Generator]:
    """Return the random generators that an env, its wrappers and its spaces hold, each once."""
    bare = env.unwrapped
    candidates: list[Any] = [bare.np_random]
    for holder in holders_of(env):
        candidates += getattr(holder, "__dict__", {}).values()
    for name in ("observation_space", "action_space"):
        for _, space in leaves(getattr(bare, name, None)):
            candidates.append(getattr(space, "np_random", None))
    generators = {}
    for candidate in candidates:
        if isinstance(candidate, Generator) and not isinstance(candidate, random.SystemRandom):
            generators[id(candidate)] = candidate
    return list(generators.values())


def seeded_reset(env: gym.Env, reset: Callable[..., Any], arguments: Mapping[str, Any]) -> Any:
    """Call an env's `reset` so that the seed decides all that it draws, even if it passes that to nothing."""
    seed = arguments["seed"]
    if hasattr(type(env.unwrapped), "opening_of"):  # A game is dealt alike for each of its seats.
        seed = env.unwrapped.opening_of(seed)  # type: ignore[attr-defined]
    reseed(generators_of(env), seed)
    with all_draws_seeded(seed):
        return reset(**copy.deepcopy(arguments))


# What `Backend.call` can do to an env. Each of these takes the env and a name.


class Missing:
    """Stands for an attribute that an env does not have. As a class, it is still itself after pickling."""


def cpu_seconds(env: Any, name: str) -> float:
    """Return the CPU time so far of the env's process, with that of the programs which it has run."""
    return time.process_time() + sum(os.times()[2:4])


def itself(env: Any, name: str) -> Any:
    """Return the env with all its wrappers, which is of use only in its own process."""
    return env


def get_attr(env: Any, name: str) -> Any:
    """Return the attribute of the outermost layer that has it, or `Missing`."""
    owner = owner_of(env, name)
    if owner is None:
        return Missing
    return getattr(owner, name, Missing)


def has_attr(env: Any, name: str) -> bool:
    return get_attr(env, name) is not Missing


def set_attr(env: Any, name: str, value: Any) -> None:
    """Set the attribute on the layer that has it, or on the outermost wrapper if none has."""
    bare = env.unwrapped
    if hasattr(type(bare), "set_game_attr"):  # An adapter that shows its game's attributes as its own.
        bare.set_game_attr(name, value)
    elif isinstance(bare, gym.vector.VectorEnv) and hasattr(bare, "set_attr"):
        bare.set_attr(name, value)
    else:
        owner = owner_of(env, name)
        if owner is None:
            owner = env
        setattr(owner, name, value)


def env_method(env: Any, name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """Call the method of the outermost layer that has it. Returns `Missing` if none has."""
    method = get_attr(env, name)
    if method is Missing:
        return Missing
    return method(*args, **kwargs)


def env_is_wrapped(env: Any, class_path: str) -> bool:
    return any(is_a(wrapper, class_path) for wrapper in _wrappers_of(env))


def loses_lives(env: Any, name: str) -> bool:
    """Answer `has_lives` through `Backend.call`, which always passes a name."""
    return has_lives(env)
