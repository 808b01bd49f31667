"""Settings that do not fit the env that the probe saw, and have exactly one safe repair."""

import psutil
from gymnasium import spaces

from vecmask.config.run_config import RunConfig
from vecmask.errors import Problem, counted
from vecmask.masks.discovery import KNOWN_NAMES
from vecmask.preflight import memory
from vecmask.preflight.facts import EnvFacts
from vecmask.preflight.fit import normalises_observations
from vecmask.preflight.report import Repair


def her_waits_for_an_episode(config: RunConfig, facts: EnvFacts) -> Repair:
    """HER samples whole episodes, and with n envs the first one ends n times later."""
    if not config.uses_her or not facts.episode_steps or config.train_freq[1] == "episode":
        return None
    needed = config.n_envs * facts.episode_steps
    if config.get("learning_starts") >= needed:
        return None
    what = (
        f"{config.spell('learning_starts')} would have HER sample before an episode has ended "
        f"({counted(config.n_envs, 'env')} x {counted(facts.episode_steps, 'step')})."
    )
    problem = Problem(config.where("learning_starts", "n_envs"), what, f"Raised to {needed}.")
    return config.with_values({"learning_starts": needed}), problem


def normalise_only_what_can_be(config: RunConfig, facts: EnvFacts) -> Repair:
    """VecNormalize raises on any observation that is not a Box, and SB3 one-hot encodes those anyway."""
    kwargs, parts = config.normalize_kwargs or {}, facts.observation_parts
    others = [key for key, part in parts.items() if not isinstance(part, spaces.Box)]
    if not (others and normalises_observations(config)) or "norm_obs_keys" in kwargs:
        return None
    # A wrapper may change the observations first. Which parts have padding, only the user knows.
    if config.get("vec_env_wrapper") or config.get("allow_nonfinite_obs"):
        return None
    keys = [key for key in parts if key not in others and key not in KNOWN_NAMES]
    change: dict[str, object] = {"norm_obs_keys": keys} if keys else {"norm_obs": False}
    what = f"normalize cannot scale observations of {', '.join(str(parts[key]) for key in others)}."
    fix = f"Only {', '.join(map(repr, keys))}{' and ' if keys else ''}rewards are normalised."
    return config.with_values({"normalize": kwargs | change}), Problem(config.where("normalize"), what, fix)


def allocate_only_what_is_filled(config: RunConfig, facts: EnvFacts) -> Repair:
    """The system refuses an array that is larger than its memory, even if little of it will be written."""
    if not config.algorithm.off_policy or not config.n_timesteps or config.trained_agent:
        return None
    (count, unit), row = config.train_freq, sum(memory.row_bytes(config, facts).values())
    overshoot = count * config.n_slots * (1 if unit == "step" else facts.episode_steps or config.n_timesteps)
    filled, whole = config.n_timesteps + overshoot + config.n_slots, config.get("buffer_size")
    fits_already = whole * row <= psutil.virtual_memory().total
    if fits_already or filled >= whole or filled * row > memory.available_bytes():
        return None
    what = f"{config.spell('buffer_size')} asks for {memory.size(whole * row)}, more than there is."
    problem = Problem(config.where("buffer_size"), what, f"Lowered to {filled}, which holds the whole run.")
    return config.with_values({"buffer_size": filled}), problem


REPAIRS = (her_waits_for_an_episode, normalise_only_what_can_be, allocate_only_what_is_filled)
