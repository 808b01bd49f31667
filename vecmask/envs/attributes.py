"""What `Backend.call` does to one env for SB3's `get_attr`, `env_method` and the like, under any wrappers."""

from collections.abc import Mapping, Sequence
from typing import Any

import gymnasium as gym

from vecmask.envs.monitor import is_a
from vecmask.envs.pettingzoo.parallel import ParallelToGym
from vecmask.envs.wrappers import has_lives, layers, owner_of


class Missing:
    """Stands for an attribute that an env does not have. A class, so that it is itself after pickling."""


def get_attr(env: Any, name: str) -> Any:
    owner = owner_of(env, name)
    return Missing if owner is None else getattr(owner, name, Missing)


def has_attr(env: Any, name: str) -> bool:
    return get_attr(env, name) is not Missing


def set_attr(env: Any, name: str, value: Any) -> None:
    """On the layer that has the attribute, or on the outermost wrapper if none has."""
    if isinstance(bare := env.unwrapped, ParallelToGym):
        setattr(bare.game.unwrapped, name, value)
    elif isinstance(bare, gym.vector.VectorEnv) and hasattr(bare, "set_attr"):
        bare.set_attr(name, value)
    else:
        setattr(env if (owner := owner_of(env, name)) is None else owner, name, value)


def env_method(env: Any, name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    return Missing if (method := get_attr(env, name)) is Missing else method(*args, **kwargs)


def loses_lives(env: Any, name: str) -> bool:
    return has_lives(env)


def env_is_wrapped(env: Any, class_path: str) -> bool:
    return any(is_a(layer, class_path) for layer in list(layers(env))[:-1])
