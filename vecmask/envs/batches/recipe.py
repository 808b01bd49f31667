"""Make the engine that a config asks for."""

import importlib
import inspect
from typing import Any

import gymnasium as gym
from gymnasium.envs.registration import load_env_creator
from gymnasium.vector import AutoresetMode

from vecmask.config.references import Component, Ref, as_json, load_refs
from vecmask.envs.batches.engine import Engine
from vecmask.envs.batches.native import AleEngine, NativeEngine
from vecmask.envs.batches.pool import ZOO_ATARI, PoolEngine
from vecmask.envs.recipe import EnvRecipe
from vecmask.errors import ConfigError, Problem

ATARI_WRAPPER_ARGUMENTS = {
    "noop_max": ["noop_max"],
    "frame_skip": ["frame_skip"],
    "screen_size": ["img_height", "img_width"],
    "terminal_on_life_loss": ["episodic_life"],
    "clip_reward": ["reward_clip"],
    "action_repeat_probability": ["repeat_action_probability"],
}
"""What EnvPool calls each argument of SB3's AtariWrapper."""


def is_atari_wrapper(wrapper: Component) -> bool:
    return str(as_json(wrapper.target)).endswith("atari_wrappers.AtariWrapper")


def make_engine(recipe: EnvRecipe, n_envs: int, seed: int, frame_stack: int | None, cores: int) -> Engine:
    source, kwargs = recipe.source, load_refs(dict(recipe.kwargs))
    if source.is_atari:
        kwargs = _atari_settings(recipe, frame_stack) | kwargs
    threads = {"num_threads": min(n_envs, cores)}
    if source.kind == "envpool":
        return PoolEngine(source.target, n_envs, seed, threads | {"render_mode": recipe.render_mode} | kwargs)
    for module in source.modules:
        importlib.import_module(module)
    if source.is_atari:
        return _ale(source.target, n_envs, ZOO_ATARI | threads | kwargs)
    creator: Any = Ref(source.target).load() if source.is_path else gym.spec(source.target).vector_entry_point
    takes = inspect.signature(load_env_creator(creator) if isinstance(creator, str) else creator).parameters
    wishes = {"autoreset_mode": AutoresetMode.SAME_STEP, "render_mode": recipe.render_mode}
    kwargs = {key: value for key, value in wishes.items() if key in takes and value} | kwargs
    env = creator(num_envs=n_envs, **kwargs) if source.is_path else _make_vec(source.target, n_envs, kwargs)
    if not isinstance(env, gym.vector.VectorEnv) or env.num_envs != n_envs:
        what = f"{source.target}(num_envs={n_envs}) gave {env}, not a Gymnasium VectorEnv of that size."
        raise ConfigError(Problem("--env", what, "For a single env, use --vec-env subproc."))
    return NativeEngine(env, source.target, source.obeys_reset_mask)


def _make_vec(env_id: str, n_envs: int, kwargs: dict[str, Any]) -> gym.vector.VectorEnv:
    return gym.make_vec(gym.spec(env_id), n_envs, "vector_entry_point", **kwargs)


def _atari_settings(recipe: EnvRecipe, frame_stack: int | None) -> dict[str, Any]:
    """The zoo's AtariWrapper and frame_stack, as settings of an engine that does both itself."""
    settings = {"stack_num": frame_stack or 1} if frame_stack or recipe.wrappers else {}
    for wrapper in recipe.wrappers:
        settings |= {
            ours: value for key, value in wrapper.kwargs.items() for ours in ATARI_WRAPPER_ARGUMENTS[key]
        }
    return settings


def _ale(env_id: str, n_envs: int, kwargs: dict[str, Any]) -> AleEngine:
    episodic_life, clip = kwargs.pop("episodic_life"), kwargs.pop("reward_clip")
    if "frame_skip" in kwargs:
        kwargs["frameskip"] = kwargs.pop("frame_skip")
    ours = {"autoreset_mode": AutoresetMode.SAME_STEP, "reward_clipping": False, "batch_size": 0}
    return AleEngine(
        _make_vec(env_id, n_envs, kwargs | ours), env_id, episodic_life, kwargs.get("reward_clipping", clip)
    )
