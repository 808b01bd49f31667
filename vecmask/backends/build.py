"""From a row of the backend table to a live backend."""

from collections.abc import Sequence
from dataclasses import replace

from vecmask.backends.base import Backend, BackendConfig
from vecmask.backends.pettingzoo import SharedPolicyBackend
from vecmask.config.backends import BACKENDS
from vecmask.config.plan import EnvSource
from vecmask.envs import registry
from vecmask.masks.options import NO_MASKS


def find_env(name: str, gym_packages: Sequence[str] = (), vec_env: str = "auto") -> EnvSource:
    finder = BACKENDS[vec_env].cls.load() if vec_env in BACKENDS else registry
    return finder.find_env(name, gym_packages)


def make_backend(vec_env: str, config: BackendConfig, absence_refusal: str = "") -> Backend:
    """:param absence_refusal: why it is an error for an agent to be absent, if it is"""
    cls: type[Backend] = BACKENDS[vec_env].cls.load()
    if not config.recipe.source.shares_policy:
        return cls.from_config(config)
    recipe = replace(config.recipe, masks=NO_MASKS) if config.masks.origin == "none" else config.recipe
    envs = cls.from_config(replace(config, recipe=recipe, masks=NO_MASKS))
    try:
        return SharedPolicyBackend(envs, config.masks, recipe.identity, absence_refusal)
    except BaseException:
        envs.close()
        raise
