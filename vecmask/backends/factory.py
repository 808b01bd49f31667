"""From a row of the backend table to a live backend.

This stands above the backends, which all import the contract, and so cannot be a part of that.
"""

from dataclasses import replace

from vecmask.backends.contract import Backend, BackendConfig
from vecmask.backends.shared_policy import SharedPolicyBackend
from vecmask.config.backends import BACKENDS
from vecmask.config.plan import EnvSource
from vecmask.config.run_config import RunConfig
from vecmask.envs import live, registry
from vecmask.masks.options import NO_MASKS
from vecmask.seeds import all_draws_seeded


def find_env(config: RunConfig) -> EnvSource:
    """Return what a run's `--env` means on its backend."""
    live.register(config.live_env)
    find = registry.find_env
    if config.vec_env in BACKENDS:
        find = BACKENDS[config.vec_env].cls.load().find_env
    factory = None
    if config.live_env is not None:
        factory = config.live_env.factory
    return replace(find(config.env, config.gym_packages, factory), live=config.live_env)


def make_backend(vec_env: str, config: BackendConfig, absence_refusal: str = "") -> Backend:
    """Make the envs on the named backend. A PettingZoo parallel env gets a slot for each agent.

    :param absence_refusal: why it is an error for an agent to be absent, if it is
    """
    cls: type[Backend] = BACKENDS[vec_env].cls.load()
    recipe = config.recipe
    if recipe.source.is_vectorised:
        with all_draws_seeded(config.seed):  # Single envs do that as each is made.
            return cls.from_config(config)
    if not recipe.source.shares_policy:
        return cls.from_config(config)
    if config.masks.origin == "none":
        recipe = replace(recipe, masks=NO_MASKS)
    # The agents' masks are packed into the observation, so the backend below reads none.
    envs = cls.from_config(replace(config, recipe=recipe, masks=NO_MASKS))
    try:
        return SharedPolicyBackend(envs, config.masks, absence_refusal)
    except BaseException:
        envs.close()
        raise
