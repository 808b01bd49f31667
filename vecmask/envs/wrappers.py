"""Look through an env's stack of wrappers, and add to it."""

import random
from collections.abc import Iterator
from typing import Any

import gymnasium as gym

from vecmask.envs.info_keys import FINAL_FRAME
from vecmask.nested import leaves
from vecmask.seeds import Generator

LIFE_ATTRIBUTES = ("was_real_done", "lives")
"""What SB3's `EpisodicLifeEnv` and its kin keep."""


def layers(env: Any) -> Iterator[Any]:
    """The wrappers of an env or a vector env from the outside in, and then the env."""
    yield env
    while isinstance(env, gym.Wrapper | gym.vector.VectorWrapper):
        env = env.env
        yield env


def owner_of(env: Any, name: str) -> Any:
    """The outermost layer that has the attribute, or None. A property is found without being run."""
    return next((layer for layer in layers(env) if hasattr(type(layer), name) or hasattr(layer, name)), None)


def changes_actions(env: gym.Env) -> bool:
    """Whether a wrapper changes the action space."""
    return any(getattr(layer, "action_space", env.action_space) != env.action_space for layer in layers(env))


def has_lives(env: Any) -> bool:
    """Whether a wrapper ends an episode at each lost life, as Atari's do, while the game goes on."""
    wrappers = list(layers(env))[:-1]
    return any(name in vars(wrapper) for wrapper in wrappers for name in LIFE_ATTRIBUTES)


def holders_of(env: gym.Env) -> list[Any]:
    """Return the objects that hold an env's state: its layers, and below one of our adapters the game."""
    bare, holders = env.unwrapped, list(layers(env))
    if "game" in vars(bare):
        holders.append(getattr(vars(bare)["game"], "unwrapped", bare))
    return holders


def generators_of(env: gym.Env) -> list[Generator]:
    """Return the random generators that an env, its wrappers and its spaces hold, each once."""
    bare = env.unwrapped
    found: list[Any] = [bare.np_random]
    for holder in holders_of(env):
        found += getattr(holder, "__dict__", {}).values()
    for name in ("observation_space", "action_space"):
        found += [getattr(space, "np_random", None) for _, space in leaves(getattr(bare, name, None))]
    generators = {}
    for value in found:
        if isinstance(value, Generator) and not isinstance(value, random.SystemRandom):
            generators[id(value)] = value
    return list(generators.values())


def class_path(cls: type) -> str:
    # multiprocessing imports the user's script under another name.
    return f"{cls.__module__.replace('__mp_main__', '__main__')}.{cls.__qualname__}"


class RecordFinalFrame(gym.Wrapper):
    """Puts an episode's last picture in its info, before the automatic reset wipes it out."""

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        obs, reward, terminated, truncated, info = self.env.step(action)
        if terminated or truncated:
            info = {**info, FINAL_FRAME: self.env.render()}
        return obs, reward, terminated, truncated, info
