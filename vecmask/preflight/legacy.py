"""Repairs for configs that were written for an older SB3."""

from contextlib import suppress

from vecmask.config.references import Values
from vecmask.config.run_config import RunConfig
from vecmask.config.value_types import FLAG, MAPPING, InvalidValue
from vecmask.errors import Problem
from vecmask.preflight.report import Repair

_OLD_HER_KEYS = ("n_sampled_goal", "goal_selection_strategy", "online_sampling", "max_episode_length")


def _as_typed(config: RunConfig, key: str) -> Values:
    with suppress(InvalidValue, KeyError):
        return MAPPING.convert(config.settings[key].value)
    return {}


def _is(value: object, expected: bool) -> bool:
    with suppress(InvalidValue):
        return FLAG.convert(value) is expected
    return False


def her_is_a_replay_buffer(config: RunConfig) -> Repair:
    """HER was once an algorithm with keys of its own, as the zoo's her.yml still has them."""
    old = {key: config.settings[key].value for key in _OLD_HER_KEYS if key in config.settings}
    wraps_this = "model_class" in config.settings and config.settings["model_class"].value == config.algo
    if not (old and config.algorithm.off_policy and (wraps_this or config.uses_her)):
        return None
    values: Values = {"replay_buffer_kwargs": _as_typed(config, "replay_buffer_kwargs") | old}
    where, repaired = config.where(*old), config.without(*old)
    if wraps_this:
        repaired = repaired.without("model_class", "policy")
        values = {"replay_buffer_class": "HerReplayBuffer", **values}
    what = f"{', '.join(old)}: HER is now a replay buffer, and these are its arguments."
    return repaired.with_values(values, where), Problem(where, what, "Moved to replay_buffer_kwargs.")


def dropped_options(config: RunConfig) -> Repair:
    """Options that SB3 has dropped, set to what is now its only behaviour."""
    buffer, policy = _as_typed(config, "replay_buffer_kwargs"), _as_typed(config, "policy_kwargs")
    dropped = []
    if config.uses_her and _is(buffer.get("online_sampling"), True):
        dropped.append(("replay_buffer_kwargs", "online_sampling"))
    if config.uses_her and "max_episode_length" in buffer:
        dropped.append(("replay_buffer_kwargs", "max_episode_length"))
    if policy.get("sde_net_arch", ()) is None:
        dropped.append(("policy_kwargs", "sde_net_arch"))
    if "create_eval_env" in config.settings and _is(config.settings["create_eval_env"].value, False):
        dropped.append(("create_eval_env", "create_eval_env"))
    if not dropped:
        return None
    where = config.where(*(key for key, _ in dropped))
    for key, name in dropped:
        kept = {other: value for other, value in _as_typed(config, key).items() if other != name}
        config = config.with_values({key: kept}) if kept else config.without(key)
    names = ", ".join(name for _, name in dropped)
    return config, Problem(where, f"{names}: SB3 has dropped this, and always behaves that way.", "Removed.")


REPAIRS = (her_is_a_replay_buffer, dropped_options)
