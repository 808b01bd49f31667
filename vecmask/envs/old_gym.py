"""Envs and spaces of `gym`, the package that Gymnasium has replaced."""

import inspect
import sys
from typing import Any

import gymnasium as gym

from vecmask.envs.nested import leaves
from vecmask.errors import ConfigError, Problem


def _is_old(value: object, name: str) -> bool:
    """Without importing `gym`, which whoever uses it has done."""
    return isinstance(value, getattr(sys.modules.get("gym"), name, ()))


def through_shimmy(env: Any) -> Any:
    """An env of the old package as a Gymnasium env, and anything else as it is."""
    if isinstance(env, gym.Env) or not _is_old(env, "Env"):
        return env
    import shimmy  # type: ignore[import-untyped]

    takes = inspect.signature(env.unwrapped.reset).parameters.values()
    takes_seed = any(one.name == "seed" or one.kind is one.VAR_KEYWORD for one in takes)
    if not takes_seed and not hasattr(env, "seed"):
        env.seed = lambda seed: None  # shimmy calls it, and gym 0.26 no longer has this default.
    return (shimmy.GymV26CompatibilityV0 if takes_seed else shimmy.GymV21CompatibilityV0)(env=env)


def old_entry_point(env_id: str) -> Any:
    """That of an id which only the old package's registry has, or None."""
    registry = getattr(sys.modules.get("gym.envs.registration"), "registry", {})
    spec = getattr(registry, "env_specs", registry).get(env_id)
    return spec and spec.entry_point


def refuse_old_spaces(*spaces: Any) -> None:
    for space in (leaf for _, leaf in leaves(spaces) if _is_old(leaf, "Space")):
        what = f"its space {space} comes from the old package gym, not from gymnasium."
        raise ConfigError(Problem("--env", what, "Build the spaces with `from gymnasium import spaces`."))
