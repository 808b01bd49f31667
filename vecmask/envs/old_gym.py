"""Envs and spaces of `gym`, the package that Gymnasium has replaced."""

import inspect
import sys
from typing import Any

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec, load_env_creator

from vecmask.errors import ConfigError, Problem
from vecmask.nested import leaves


def _is_old(value: object, name: str) -> bool:
    """Without importing `gym`, which whoever uses it has done."""
    return isinstance(value, getattr(sys.modules.get("gym"), name, ()))


def through_shimmy(env: Any) -> Any:
    """An env of the old package as a Gymnasium env, and anything else as it is."""
    if isinstance(env, gym.Env) or not (_is_old(env, "Env") and _is_old(env.action_space, "Space")):
        return env
    import shimmy  # type: ignore[import-untyped]

    # Only what it returns tells its API: from 0.22 on, both kinds may take a seed.
    first = env.reset()
    if isinstance(first, tuple) and len(first) == 2 and isinstance(first[1], dict):
        return shimmy.GymV26CompatibilityV0(env=env)
    if not hasattr(env, "seed"):  # shimmy calls it, and gym 0.26 no longer has a default.
        takes_seed = "seed" in inspect.signature(env.reset).parameters
        env.seed = lambda seed: takes_seed and env.reset(seed=seed)
    return shimmy.GymV21CompatibilityV0(env=env)


def old_spec(env_id: str) -> EnvSpec | None:
    """An id of the old package's registry as Gymnasium's spec, with its time limit and arguments."""
    registry = getattr(sys.modules.get("gym.envs.registration"), "registry", {})
    if (old := getattr(registry, "env_specs", registry).get(env_id)) is None:
        return None

    def make(**kwargs: Any) -> gym.Env:
        entry_point = old.entry_point if callable(old.entry_point) else load_env_creator(old.entry_point)
        return through_shimmy(entry_point(**kwargs))

    kwargs = getattr(old, "kwargs", None) or getattr(old, "_kwargs", {})
    return EnvSpec(env_id, make, max_episode_steps=old.max_episode_steps, kwargs=kwargs)


def refuse_old_spaces(*spaces: Any) -> None:
    for space in (leaf for _, leaf in leaves(spaces) if _is_old(leaf, "Space")):
        what = f"its space {space} comes from the old package gym, not from gymnasium."
        raise ConfigError(Problem("--env", what, "Build the spaces with `from gymnasium import spaces`."))
