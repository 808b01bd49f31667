"""From a row of the backend table to a live backend."""

from dataclasses import replace

from vecmask.backends.base import Backend, BackendConfig
from vecmask.backends.pettingzoo import SharedPolicyBackend
from vecmask.config.backends import BACKENDS
from vecmask.config.plan import EnvSource
from vecmask.config.run_config import RunConfig
from vecmask.envs import live, registry
from vecmask.masks.options import NO_MASKS
from vecmask.seeds import all_draws_seeded


def find_env(config: RunConfig) -> EnvSource:
    live.register(held := config.live_env)
    finder = BACKENDS[config.vec_env].cls.load() if config.vec_env in BACKENDS else registry
    return replace(finder.find_env(config.env, config.gym_packages, held and held.factory), live=held)


def make_backend(vec_env: str, config: BackendConfig, absence_refusal: str = "") -> Backend:
    """:param absence_refusal: why it is an error for an agent to be absent, if it is"""
    cls: type[Backend] = BACKENDS[vec_env].cls.load()
    if config.recipe.source.is_vectorised:
        with all_draws_seeded(config.seed):  # Single envs do that as each is made.
            return cls.from_config(config)
    if not config.recipe.source.shares_policy:
        return cls.from_config(config)
    recipe = replace(config.recipe, masks=NO_MASKS) if config.masks.origin == "none" else config.recipe
    envs = cls.from_config(replace(config, recipe=recipe, masks=NO_MASKS))
    try:
        return SharedPolicyBackend(envs, config.masks, recipe.identity, absence_refusal)
    except BaseException:
        envs.close()
        raise
