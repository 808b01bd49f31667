"""What EnvPool and Gymnasium's vector envs have in common in their arguments and their infos."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from vecmask.backends.base import BackendConfig, Info
from vecmask.backends.cores import usable_cores
from vecmask.config.references import as_json, load_refs
from vecmask.errors import ConfigError, Problem

ZOO_ATARI = {"episodic_life": True, "reward_clip": True}
_ATARI_WRAPPER_ARGUMENTS = {
    "noop_max": ["noop_max"],
    "frame_skip": ["frame_skip"],
    "screen_size": ["img_height", "img_width"],
    "terminal_on_life_loss": ["episodic_life"],
    "clip_reward": ["reward_clip"],
    "action_repeat_probability": ["repeat_action_probability"],
}
"""What EnvPool calls each argument of SB3's AtariWrapper."""


def library_kwargs(config: BackendConfig) -> Info:
    """`env_kwargs`, over the zoo's AtariWrapper and frame_stack as settings of a library that does both."""
    recipe, settings = config.recipe, dict[str, Any]()
    if recipe.source.is_atari and (config.frame_stack or recipe.wrappers):
        settings["stack_num"] = config.frame_stack or 1
    for wrapper in recipe.wrappers:
        is_atari = recipe.source.is_atari and as_json(wrapper.target).endswith("atari_wrappers.AtariWrapper")
        if not (is_atari and wrapper.kwargs.keys() <= _ATARI_WRAPPER_ARGUMENTS.keys()):
            what = f"env_wrapper: {wrapper.target} wraps one env, and here there is only a whole batch."
            raise ConfigError(Problem("env_wrapper", what, "Use a vec_env_wrapper, or --vec-env subproc."))
        for key, value in wrapper.kwargs.items():
            settings |= dict.fromkeys(_ATARI_WRAPPER_ARGUMENTS[key], value)
    return settings | load_refs(dict(recipe.kwargs))


def default_threads(n_envs: int) -> Info:
    return {"num_threads": min(n_envs, usable_cores())}


def unbatch(info: Mapping[str, Any], count: int) -> list[Info]:
    """Gymnasium's `{key: array, _key: which envs have it}` as a dict for each env."""
    infos: list[Info] = [{} for _ in range(count)]
    for key, values in info.items():
        if key[:1] == "_" and key[1:] in info:
            continue
        if isinstance(values, Mapping):
            values = unbatch(values, count)
        elif isinstance(values, np.ndarray) and values.shape[:1] == (count,):
            values = values.tolist() if values.ndim == 1 else values.copy()
        elif hasattr(values, "clone") and getattr(values, "shape", ())[:1] == (count,):  # A tensor.
            values = values.clone()
        elif not (isinstance(values, list | tuple) and len(values) == count):
            values = [values] * count
        for row, value, has_it in zip(infos, values, info.get(f"_{key}", [True] * count), strict=True):
            if has_it:
                row[key] = value
    return infos
