"""Every key of a config entry, with its type, and the check of a whole entry against an algorithm."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from vecmask.config import value_types
from vecmask.config.algorithms import ALGORITHMS, SET_POLICY, Algorithm
from vecmask.config.references import Ref, Values, as_json, leaves, load_refs
from vecmask.config.value_types import (
    BOUND,
    CLASS,
    COMPONENTS,
    COUNT,
    DURATION,
    FLAG,
    FRACTION,
    MAPPING,
    NON_NEGATIVE,
    POSITIVE,
    REAL,
    RULE,
    WHOLE,
    InvalidValue,
    ValueType,
    choice,
    either,
    matching,
    number,
    one_or_more,
    optional,
    schedule,
)
from vecmask.config.yaml_files import Opaque
from vecmask.config.yaml_text import look_alike_in
from vecmask.errors import Problem, did_you_mean, shown


@dataclass(frozen=True)
class Setting:
    """A value as the user wrote it, and its place: `my.yml:7` or `-params`.

    :param overridden: the entry's own setting, if a flag has replaced it
    """

    value: Any
    where: str
    overridden: "Setting | None" = None


class UnknownKey(Problem):
    """A setting that does not exist, as opposed to one with a bad value."""


def _mask_source(value: object) -> object:
    if value is None or value is False or value == "None":
        return "none"
    if callable(value):
        return value
    return matching("", r"auto|none|(env|info|obs|next|fn|batch):\S.*").convert(value)


def _opponents(value: object) -> tuple[object, ...]:
    named = tuple(value) if isinstance(value, list | tuple) else (value,)
    if not named or not all(one and (isinstance(one, str | Ref) or callable(one)) for one in named):
        raise InvalidValue
    return tuple(one.path if isinstance(one, Ref) else one for one in named)


def _keys(value: object) -> object:
    if not isinstance(value, str | list | tuple | dict):
        raise InvalidValue
    return value


def _set_policy_classes(policy: object) -> list[type] | None:
    """The classes that a policy has on top of `SetPolicy`, or None if it is no such policy.

    Only a policy of the user's own is imported for this.
    """
    if isinstance(policy, str | Ref) and str(policy).replace(":", ".") in _SET_POLICY_NAMES:
        return []
    try:
        classes = list(load_refs(SETTING_TYPES["policy"].convert(policy)).__mro__)
    except (Exception, SystemExit):  # It is a built-in's name, or preflight says what is wrong with it.
        return None
    paths = [as_json(cls) for cls in classes]
    return classes[: paths.index(_SET_POLICY_PATH)] if _SET_POLICY_PATH in paths else None


def names_set_policy(policy: object) -> bool:
    """Whether it is `SetPolicy` or a subclass: by its name, by an import path, or as a class."""
    return _set_policy_classes(policy) is not None


def has_own_constructor(policy: object) -> bool:
    """Whether it is a subclass of `SetPolicy` that may bring arguments of its own."""
    return any("__init__" in vars(cls) for cls in _set_policy_classes(policy) or ())


def _metric(value: object) -> str:
    if not isinstance(value, str) or not value.strip():
        raise InvalidValue
    if value.strip() in _ARRAYS_OF_EVALUATIONS:
        raise InvalidValue(f"evaluations.npz has another use for {value!r}: give that key another name.")
    return value.strip()


def _objective(value: object) -> str:
    match = (
        re.fullmatch(r"(min|max)(?:imi[sz]e)?\s+(\S.*)", value.strip()) if isinstance(value, str) else None
    )
    if not match:
        raise InvalidValue("Write it as: min makespan")
    return f"{match[1]} {_metric(match[2])}"


def _each(value_type: ValueType, keys: str) -> dict[str, ValueType]:
    return dict.fromkeys(keys.split(), value_type)


_SET_POLICY_PATH = f"vecmask.policies.sets.{SET_POLICY}"
_SET_POLICY_NAMES = SET_POLICY, f"vecmask.{SET_POLICY}", _SET_POLICY_PATH
_ARRAYS_OF_EVALUATIONS = ("timesteps", "results", "ep_lengths", "successes", "file", "allow_pickle")
_BASELINE = ValueType("random or the import path of a rule", either(choice("random"), RULE).convert)

RUN_TYPES: dict[str, ValueType] = {
    "metrics": optional(one_or_more(ValueType("a key of the info", _metric))),
    "objective": optional(ValueType("min or max, and then reward or a metric", _objective)),
    "baselines": optional(one_or_more(_BASELINE)),
    "eval_seed": optional(WHOLE),
    "eval_options": optional(one_or_more(ValueType("a mapping of options for reset()", MAPPING.convert))),
    "eval_deterministic": optional(FLAG),
    "eval_env_kwargs": optional(MAPPING),
    **_each(optional(COUNT), "eval_episodes final_episodes stop_patience"),
    "stop_at": optional(REAL),
    "time_limit": optional(DURATION),
    **_each(COUNT, "n_timesteps n_envs"),
    **_each(optional(COMPONENTS), "env_wrapper vec_env_wrapper callback"),
    **_each(optional(MAPPING), "env_kwargs monitor_kwargs search"),
    "normalize": optional(either(FLAG, MAPPING)),
    "frame_stack": optional(COUNT),
    **_each(FLAG, "agent_identity allow_nonfinite_obs"),
    "rank_kwarg": optional(matching("the name of an argument of the env", r"[^\W\d]\w*")),
    **_each(
        ValueType("random, self, a rule, a run, or a list of those", _opponents), "opponent eval_opponent"
    ),
    "action_mask": ValueType(
        "auto, none, env:NAME, info:KEY, obs:KEY, next:NAME, fn:PATH or batch:PATH", _mask_source
    ),
    "action_mask_format": choice("auto", "flags", "indices", "table", "combinations"),
    "on_empty_mask": choice("error", "allow_all", "end_episode"),
}
"""The keys that vecmask acts on. The others go to the algorithm's constructor."""

NOISE_TYPES: dict[str, ValueType] = {
    "noise_type": optional(choice("normal", "ornstein-uhlenbeck")),
    "noise_std": NON_NEGATIVE,
}

IMITATION_TYPES: dict[str, ValueType] = {
    "imitate": optional(RULE),
    "imitate_steps": optional(number("a whole number, 100 or more", int, ge=100)),
}

SETTING_TYPES: dict[str, ValueType] = {
    **RUN_TYPES,
    **IMITATION_TYPES,
    **NOISE_TYPES,
    **_each(COUNT, "n_steps batch_size n_epochs buffer_size stats_window_size target_update_interval"),
    **_each(COUNT, "policy_delay n_delta n_eval_episodes"),
    **_each(COUNT, "cg_max_steps line_search_max_iter sub_sampling_factor"),
    **_each(WHOLE, "learning_starts top_quantiles_to_drop_per_net n_critic_updates"),
    **_each(FRACTION, "gamma gae_lambda tau line_search_shrinking_factor"),
    **_each(FRACTION, "exploration_initial_eps exploration_final_eps"),
    **_each(NON_NEGATIVE, "vf_coef cg_damping target_policy_noise target_noise_clip"),
    **_each(FLAG, "double_q normalize_advantage use_sde use_sde_at_warmup use_rms_prop"),
    **_each(FLAG, "optimize_memory_usage zero_policy"),
    **_each(optional(MAPPING), "policy_kwargs replay_buffer_kwargs rollout_buffer_kwargs"),
    **_each(optional(CLASS), "replay_buffer_class rollout_buffer_class"),
    **_each(number("a whole number, -1 or more", int, ge=-1), "gradient_steps sde_sample_freq"),
    **_each(schedule(POSITIVE), "clip_range delta_std"),
    "policy": either(matching("a policy's name", r"\w+"), CLASS),
    **_each(schedule(NON_NEGATIVE), "learning_rate ent_coef"),
    "clip_range_vf": optional(schedule(POSITIVE)),
    "exploration_fraction": number("a number above 0, up to 1", gt=0, le=1),
    "max_grad_norm": BOUND,
    "target_kl": optional(POSITIVE),
    "target_entropy": either(REAL, choice("auto")),
    "rms_prop_eps": POSITIVE,
    "n_top": optional(COUNT),
    "alive_bonus_offset": REAL,
    "train_freq": value_types.TRAIN_FREQ,
    "action_noise": optional(value_types.NOISE),
}
_LEARNED_ENT_COEF = either(matching("auto, auto_0.1", r"auto(_[\d.]+(e-?\d+)?)?"), SETTING_TYPES["ent_coef"])

_POLICY_TYPES: dict[str, ValueType] = {
    **_each(CLASS, "activation_fn features_extractor_class optimizer_class"),
    **_each(optional(MAPPING), "features_extractor_kwargs optimizer_kwargs lstm_kwargs"),
    **_each(COUNT, "n_critics n_quantiles lstm_hidden_size n_lstm_layers"),
    **_each(FLAG, "ortho_init share_features_extractor normalize_images use_sde full_std use_expln"),
    **_each(FLAG, "squash_output shared_lstm enable_critic_lstm with_bias batch_norm"),
    **_each(REAL, "log_std_init clip_mean batch_norm_momentum batch_norm_eps"),
    "renorm_warmup_steps": WHOLE,
    "net_arch": optional(value_types.NET_ARCH),
}
_KEYS = ValueType("a key of the observation, or a list of those", _keys)
SET_POLICY_TYPES: dict[str, ValueType] = {
    **{key: _POLICY_TYPES[key] for key in ("activation_fn", "optimizer_class", "optimizer_kwargs")},
    "net_arch": ValueType("a list of widths", lambda widths: list(one_or_more(COUNT).convert(widths))),
    **_each(optional(_KEYS), "item_keys context_keys"),
    "index_keys": _KEYS,
    **_each(WHOLE, "extra_actions attention_layers"),
    **_each(FLAG, "pool_illegal scale_features"),
}
_NORMALIZE_TYPES: dict[str, ValueType] = {
    **_each(FLAG, "training norm_obs norm_reward"),
    **_each(BOUND, "clip_obs clip_reward"),
    "gamma": FRACTION,
    "epsilon": NON_NEGATIVE,
    "norm_obs_keys": ValueType("", lambda keys: keys),
}
_KEYWORDS = ValueType("", lambda keys: (keys,) if isinstance(keys, str) else keys)
_MONITOR_TYPES: dict[str, ValueType] = {
    **_each(FLAG, "allow_early_resets override_existing"),
    **_each(_KEYWORDS, "reset_keywords info_keywords"),
}
_FLAGS_INSTEAD = {
    "seed": "--seed",
    "device": "--device",
    "verbose": "--verbose",
    "tensorboard_log": "-tb",
    "eval_freq": "--eval-freq",
    "n_eval_envs": "--n-eval-envs",
}


def types_for(algorithm: Algorithm) -> dict[str, ValueType]:
    """The keys that an entry for this algorithm may have."""
    table = RUN_TYPES | {key: SETTING_TYPES[key] for key in algorithm.parameters.split()}
    if algorithm.takes("action_noise"):
        table |= NOISE_TYPES
    if algorithm.imitates:
        table |= IMITATION_TYPES
    if algorithm.takes("target_entropy"):
        table["ent_coef"] = _LEARNED_ENT_COEF
    return table | {key: optional(table[key]) for key, value in algorithm.defaults.items() if value is None}


def read_settings(
    settings: Mapping[str, Setting], algorithm: Algorithm | None
) -> tuple[Values, list[Problem]]:
    """The valid values, converted, and a problem for each of the others."""
    values: Values = {}
    problems: list[Problem] = []
    table = types_for(algorithm) if algorithm else SETTING_TYPES | {"ent_coef": _LEARNED_ENT_COEF}
    for key, setting in settings.items():
        if key in table:
            problems += _convert_into(values, key, setting.value, table[key], setting.where)
        else:
            what = f"{key} is not a parameter of {algorithm.name if algorithm else 'any algorithm'}."
            problems.append(UnknownKey(setting.where, what, _fix_for_unknown(key, table, algorithm)))
    for key, inner in (
        ("policy_kwargs", _policy_types(values, algorithm)),
        ("normalize", _NORMALIZE_TYPES),
        ("monitor_kwargs", _MONITOR_TYPES),
    ):
        if inner is not None and isinstance(values.get(key), dict):
            given, values[key], where = values[key], {}, settings[key].where
            for name, value in given.items():
                if name in inner:
                    problems += _convert_into(values[key], name, value, inner[name], where, f"{key}.")
                else:
                    fix = did_you_mean(name, inner, f"It takes {', '.join(inner)}.")
                    problems.append(UnknownKey(where, f"{name} is not a key of {key}.", fix))
    return values, problems


def _policy_types(values: Values, algorithm: Algorithm | None) -> dict[str, ValueType] | None:
    """Those of `policy_kwargs`. None where only the policy's own constructor can tell."""
    policy, given = values.get("policy", ""), values.get("policy_kwargs")
    if not given:
        return None
    if has_own_constructor(policy):
        as_given = ValueType("", lambda value: value)
        return {key: either(SET_POLICY_TYPES.get(key, as_given), as_given) for key in given}
    if names_set_policy(policy):
        return SET_POLICY_TYPES
    if algorithm is not None and isinstance(policy, str):
        return {name: _POLICY_TYPES[name] for name in algorithm.policy_parameters.split()}
    return None


def _convert_into(
    values: Values, key: str, value: object, value_type: ValueType, where: str, prefix: str = ""
) -> Iterator[Problem]:
    if opaque := next((leaf for leaf in leaves(value) if isinstance(leaf, Opaque)), None):
        what = f"{prefix}{key} has the tag {opaque!r}, and YAML is not allowed to run code."
        yield Problem(where, what, "Write plain values, or use a .py config.")
        return
    try:
        values[key] = value_type.convert(value)
    except InvalidValue as error:
        fix = look_alike_in(str(value)) or str(error) or "Change it, or leave it out for the default."
        yield Problem(where, f"{prefix}{key}: {shown(value)} is not {value_type.expected}.", fix)


def _fix_for_unknown(key: str, known: Mapping[str, ValueType], algorithm: Algorithm | None) -> str:
    if key in _FLAGS_INSTEAD:
        return f"Use the flag {_FLAGS_INSTEAD[key]}."
    if algorithm and key in algorithm.policy_parameters.split():
        return f'Put it in policy_kwargs: "dict({key}=...)".'
    if owners := [name for name, other in ALGORITHMS.items() if key in types_for(other)]:
        return f"Remove it: it belongs to {', '.join(owners)}."
    return look_alike_in(key) or did_you_mean(key, known, "Remove it. An env's arguments go in env_kwargs.")
