"""Every key of a config entry, with its type, and the check of a whole entry against an algorithm."""

import math
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from vecmask.config import value_types
from vecmask.config.algorithms import ALGORITHMS, SET_POLICY, Algorithm
from vecmask.config.declarations import Setting, Tag
from vecmask.config.references import Component, Ref, Values, as_json, leaves, load_refs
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
    Linear,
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
class Written:
    """A value as the user wrote it, and its place: `my.yml:7` or `-params`.

    :param overridden: the entry's own setting, if a flag has replaced it
    """

    value: Any
    where: str
    overridden: "Written | None" = None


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

_OPPONENTS = ValueType("random, self, a rule, a run, or a list of those", _opponents)
_MASK_SOURCE = ValueType(
    "auto, none, env:NAME, info:KEY, obs:KEY, next:NAME, fn:PATH or batch:PATH", _mask_source
)
_FROM_MINUS_ONE = number("a whole number, -1 or more", int, ge=-1)

MASK_FORMATS = ("auto", "flags", "indices", "table", "combinations")

Schedule = float | Linear | Callable[[float], float]


class Arguments:
    """The arguments of the algorithms' classes. A row of `algorithms.py` says which its class takes.

    None stands for the class's own default, which vecmask has no need to know.
    """

    # The first of the suspects gives a failure its place, so the likeliest come first.
    policy_kwargs = Setting[Values](optional(MAPPING), {}, Tag.IN_MODEL, Tag.BUILDS_MODEL)
    replay_buffer_kwargs = Setting[Values](optional(MAPPING), {}, Tag.IN_BUFFER, Tag.BUILDS_MODEL)
    rollout_buffer_kwargs = Setting[Values](optional(MAPPING), {}, Tag.BUILDS_MODEL)
    optimize_memory_usage = Setting[bool](FLAG, False, Tag.IN_BUFFER, Tag.BUILDS_MODEL)
    replay_buffer_class = Setting[Any](optional(CLASS), None, Tag.IN_BUFFER, Tag.BUILDS_MODEL)
    rollout_buffer_class = Setting[Any](optional(CLASS), None, Tag.BUILDS_MODEL)
    action_noise = Setting[Any](optional(value_types.NOISE), None, Tag.BUILDS_MODEL)
    policy = Setting[Any](
        either(matching("a policy's name", r"\w+"), CLASS),
        None,
        Tag.IN_MODEL,
        Tag.BUILDS_MODEL,
        help="[a name or a class](policies.md); without it, the one that fits the observations",
    )

    # Most algorithms
    learning_rate = Setting[Schedule | None](schedule(NON_NEGATIVE), None)
    gamma = Setting[float](FRACTION, 0.99)
    n_steps = Setting[int](COUNT, 1, Tag.IN_BUFFER)
    batch_size = Setting[int](COUNT, 0)  # 0 where the algorithm has no minibatches.
    ent_coef = Setting[Schedule | str | None](schedule(NON_NEGATIVE), None)
    max_grad_norm = Setting[float | None](BOUND, None)
    stats_window_size = Setting[int | None](COUNT, None)
    use_sde = Setting[bool](FLAG, False, Tag.IN_MODEL)
    sde_sample_freq = Setting[int | None](_FROM_MINUS_ONE, None)

    # On-policy algorithms
    gae_lambda = Setting[float | None](FRACTION, None)
    normalize_advantage = Setting[bool](FLAG, False)
    vf_coef = Setting[float | None](NON_NEGATIVE, None)
    n_epochs = Setting[int | None](COUNT, None, Tag.REPEATS)
    clip_range = Setting[Schedule | None](schedule(POSITIVE), None)
    clip_range_vf = Setting[Schedule | None](optional(schedule(POSITIVE)), None)
    target_kl = Setting[float | None](optional(POSITIVE), None)
    use_rms_prop = Setting[bool | None](FLAG, None)
    rms_prop_eps = Setting[float | None](POSITIVE, None)

    # TRPO
    cg_max_steps = Setting[int | None](COUNT, None, Tag.REPEATS)
    cg_damping = Setting[float | None](NON_NEGATIVE, None)
    line_search_max_iter = Setting[int | None](COUNT, None)
    line_search_shrinking_factor = Setting[float | None](FRACTION, None)
    n_critic_updates = Setting[int | None](WHOLE, None, Tag.REPEATS)
    sub_sampling_factor = Setting[int | None](COUNT, None)

    # Off-policy algorithms
    buffer_size = Setting[int](COUNT, 0, Tag.IN_BUFFER)  # 0 where the algorithm has no replay buffer.
    learning_starts = Setting[int](WHOLE, 0)
    train_freq = Setting[int | tuple[int, str]](value_types.TRAIN_FREQ, 1)
    gradient_steps = Setting[int](_FROM_MINUS_ONE, 1, Tag.REPEATS)
    tau = Setting[float | None](FRACTION, None)
    target_update_interval = Setting[int | None](COUNT, None)
    double_q = Setting[bool | None](FLAG, None)
    exploration_fraction = Setting[float | None](number("a number above 0, up to 1", gt=0, le=1), None)
    exploration_initial_eps = Setting[float | None](FRACTION, None)
    exploration_final_eps = Setting[float | None](FRACTION, None)
    policy_delay = Setting[int | None](COUNT, None, Tag.REPEATS)
    target_policy_noise = Setting[float | None](NON_NEGATIVE, None)
    target_noise_clip = Setting[float | None](NON_NEGATIVE, None)
    target_entropy = Setting[float | str | None](either(REAL, choice("auto")), None)
    use_sde_at_warmup = Setting[bool | None](FLAG, None)
    top_quantiles_to_drop_per_net = Setting[int | None](WHOLE, None)

    # ARS
    n_delta = Setting[int | None](COUNT, None, Tag.REPEATS)
    n_top = Setting[int | None](optional(COUNT), None, Tag.REPEATS)
    n_eval_episodes = Setting[int | None](COUNT, None, Tag.REPEATS)
    delta_std = Setting[Schedule | None](schedule(POSITIVE), None)
    zero_policy = Setting[bool | None](FLAG, None, Tag.IN_MODEL)
    alive_bonus_offset = Setting[float | None](REAL, None)


class Params(Arguments):
    """The settings of a run, each with its type: `config.params.eval_seed`.

    Those declared here are the keys that vecmask itself acts on, in the order of the manual's table.

    :param given: the valid settings, converted
    :param algorithm_defaults: those of the algorithm's row, which go before a declaration's
    """

    def __init__(self, given: Values, algorithm_defaults: Mapping[str, object]) -> None:
        self.given = given
        self.algorithm_defaults = algorithm_defaults

    # The run
    n_timesteps = Setting[int](COUNT, 0, Tag.TRAINING_ONLY, Tag.TUNED_FOR_POLICY, help="the run's length")
    n_envs = Setting[int](COUNT, 1, Tag.TUNED_FOR_POLICY, help="the envs that step side by side")
    callback = Setting[tuple[Any, ...]](
        optional(COMPONENTS),
        (),
        Tag.TRAINING_ONLY,
        help="SB3's callbacks: an import path or a list of them, each with any arguments",
    )
    search = Setting[Values](
        optional(MAPPING),
        {},
        Tag.TRAINING_ONLY,
        Tag.TUNED_FOR_POLICY,
        Tag.NOT_COMPARED,
        help="[what a study varies](tuning.md#the-search-space)",
    )

    # The env and its stack
    env_kwargs = Setting[Values](
        optional(MAPPING), {}, Tag.PROBED, Tag.FINGERPRINTED, help="the env's arguments, in evaluation too"
    )
    rank_kwarg = Setting[str | None](
        optional(matching("the name of an argument of the env", r"[^\W\d]\w*")),
        None,
        Tag.PROBED,
        help="[a port or a folder for each env](own-env.md#a-port-or-a-folder-for-each-env)",
    )
    allow_nonfinite_obs = Setting[bool](
        FLAG, False, Tag.PROBED, help="[NaN or infinity as padding](own-env.md#what-an-env-may-return)"
    )
    monitor_kwargs = Setting[Values](
        optional(MAPPING), {}, Tag.PROBED, help="as for SB3's `Monitor`, such as `info_keywords`"
    )
    env_wrapper = Setting[tuple[Component, ...]](
        optional(COMPONENTS),
        (),
        Tag.WRAPS,
        Tag.PROBED,
        Tag.FINGERPRINTED,
        help="wrappers of each env, written as `callback` is",
    )
    vec_env_wrapper = Setting[tuple[Component, ...]](
        optional(COMPONENTS),
        (),
        Tag.WRAPS,
        Tag.FINGERPRINTED,
        Tag.BUILDS_STACK,
        help="wrappers of the whole batch, written as `callback` is",
    )
    action_mask = Setting[str | Callable[..., Any]](
        _MASK_SOURCE,
        "auto",
        Tag.FINDS_MASK,
        Tag.PROBED,
        Tag.FINGERPRINTED,
        Tag.BUILDS_STACK,
        help="[where the mask is](own-env.md)",
    )
    action_mask_format = Setting[str](
        choice(*MASK_FORMATS),
        "auto",
        Tag.FINDS_MASK,
        Tag.PROBED,
        help="[how to read it](own-env.md)",
    )
    on_empty_mask = Setting[str](
        choice("error", "allow_all", "end_episode"),
        "error",
        Tag.PROBED,
        help="[what happens when no action is legal](own-env.md)",
    )
    normalize = Setting[bool | Values](
        optional(either(FLAG, MAPPING)),
        False,
        Tag.PREPROCESSES,
        Tag.TUNED_FOR_POLICY,
        Tag.IN_MODEL,
        Tag.BUILDS_STACK,
        help="`true`, or the arguments of `VecNormalize`",
    )
    frame_stack = Setting[int | None](
        optional(COUNT),
        None,
        Tag.PREPROCESSES,
        Tag.BUILDS_STACK,
        help="how many observations the policy sees",
    )

    # Several agents
    agent_identity = Setting[bool](
        FLAG, False, Tag.PREPROCESSES, Tag.PROBED, help="[each agent observes which it is](multi-agent.md)"
    )
    opponent = Setting[tuple[Any, ...]](
        _OPPONENTS,
        ("self",),
        Tag.NAMES_OPPONENTS,
        Tag.PROBED,
        Tag.FINGERPRINTED,
        help="[who plays the other seats](multi-agent.md) of a turn-based game",
    )
    eval_opponent = Setting[tuple[Any, ...]](
        _OPPONENTS,
        (),
        Tag.NAMES_OPPONENTS,
        Tag.SCORES,
        Tag.FINGERPRINTED,
        help="who plays them in an evaluation",
    )

    # Stopping early
    stop_at = Setting[float | None](
        optional(REAL),
        None,
        Tag.STOPS,
        Tag.NEEDS_EVALUATION,
        Tag.MAY_CHANGE,
        help="[stop](evaluation.md#stopping) once an evaluation reaches this score",
    )
    stop_patience = Setting[int | None](
        optional(COUNT),
        None,
        Tag.STOPS,
        Tag.NEEDS_EVALUATION,
        Tag.MAY_CHANGE,
        help="stop after so many evaluations with no new best",
    )
    time_limit = Setting[float](
        optional(DURATION), math.inf, Tag.STOPS, Tag.MAY_CHANGE, help="stop after a time such as `30m`"
    )

    # Evaluation
    metrics = Setting[tuple[str, ...]](
        optional(one_or_more(ValueType("a key of the info", _metric))),
        (),
        Tag.SCORES,
        Tag.NOT_COMPARED,
        Tag.ONLY_REPORTS,
        help="[your own measures](evaluation.md#metrics-and-the-objective); "
        "`metrics: []` silences the Plan's suggestions",
    )
    objective = Setting[str](
        optional(ValueType("min or max, and then reward or a metric", _objective)),
        "max reward",
        Tag.SCORES,
        help="the measure that ranks models, such as `min makespan`",
    )
    baselines = Setting[tuple[Any, ...]](
        optional(one_or_more(_BASELINE)),
        (),
        Tag.SCORES,
        Tag.NEEDS_EVALUATION,
        Tag.PROBED,
        Tag.MAY_CHANGE,
        Tag.NOT_COMPARED,
        Tag.ONLY_REPORTS,
        help="[rules to compare with](evaluation.md#baselines-and-rules)",
    )
    eval_seed = Setting[int](
        optional(WHOLE),
        0,
        Tag.SCORES,
        Tag.NEEDS_EVALUATION,
        help="names the set of [an evaluation's instances](evaluation.md#instances)",
    )
    eval_options = Setting[tuple[Values, ...]](
        optional(one_or_more(ValueType("a mapping of options for reset()", MAPPING.convert))),
        (),
        Tag.SCORES,
        Tag.NEEDS_EVALUATION,
        Tag.PROBED,
        Tag.FINGERPRINTED,
        help="the options of `reset()` for each instance",
    )
    eval_episodes = Setting[int | None](
        optional(COUNT), None, Tag.SCORES, Tag.NEEDS_EVALUATION, help="the episodes of each evaluation"
    )
    final_episodes = Setting[int | None](
        optional(COUNT),
        None,
        Tag.SCORES,
        Tag.NEEDS_EVALUATION,
        Tag.MAY_CHANGE,
        Tag.NOT_COMPARED,
        help="the episodes of the final score",
    )
    eval_deterministic = Setting[bool | None](
        optional(FLAG),
        None,
        Tag.PICKS_ACTIONS,
        Tag.NEEDS_EVALUATION,
        help="`false` samples an evaluation's actions",
    )
    eval_env_kwargs = Setting[Values](
        optional(MAPPING),
        {},
        Tag.SCORES,
        Tag.NEEDS_EVALUATION,
        Tag.PROBED,
        Tag.FINGERPRINTED,
        help="changes to `env_kwargs` for the evaluation's envs",
    )

    # Only for some algorithms
    imitate = Setting[Any](
        optional(RULE),
        None,
        Tag.PROBED,
        help="[a rule to start from](evaluation.md#starting-from-a-rule)",
        only_for=lambda algorithm: algorithm.imitates,
    )
    imitate_steps = Setting[int | None](
        optional(number("a whole number, 100 or more", int, ge=100)),
        None,
        help="how many of that rule's steps are recorded",
        only_for=lambda algorithm: algorithm.imitates,
    )
    noise_type = Setting[str | None](
        optional(choice("normal", "ornstein-uhlenbeck")),
        None,
        help="`normal` or `ornstein-uhlenbeck` action noise",
        only_for=lambda algorithm: algorithm.takes("action_noise"),
    )
    noise_std = Setting[float](
        NON_NEGATIVE,
        0.0,
        help="its standard deviation",
        only_for=lambda algorithm: algorithm.takes("action_noise"),
    )


def _declared_in(cls: type) -> dict[str, Setting[Any]]:
    return {key: member for key, member in vars(cls).items() if isinstance(member, Setting)}


SETTINGS = _declared_in(Params) | _declared_in(Arguments)
"""Every declaration, by its key."""

RUN_KEYS = tuple(key for key, setting in _declared_in(Params).items() if setting.only_for is None)
"""The keys that are about the env and the run, whichever algorithm learns."""


def keys_with(*tags: Tag) -> tuple[str, ...]:
    """Return the keys that have any of these tags, in the order of their declarations."""
    return tuple(key for key, setting in SETTINGS.items() if not setting.tags.isdisjoint(tags))


def run_keys_without(*tags: Tag) -> tuple[str, ...]:
    """Return the `RUN_KEYS` that have none of these tags."""
    return tuple(key for key in RUN_KEYS if SETTINGS[key].tags.isdisjoint(tags))


SETTING_TYPES = {key: setting.value_type for key, setting in SETTINGS.items()}
RUN_TYPES = {key: SETTING_TYPES[key] for key in RUN_KEYS}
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
    for key, setting in SETTINGS.items():
        if setting.only_for is not None and setting.only_for(algorithm):
            table[key] = setting.value_type
    if algorithm.takes("target_entropy"):
        table["ent_coef"] = _LEARNED_ENT_COEF
    return table | {key: optional(table[key]) for key, value in algorithm.defaults.items() if value is None}


def read_settings(
    settings: Mapping[str, Written], algorithm: Algorithm | None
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
