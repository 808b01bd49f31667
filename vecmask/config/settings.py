"""Every key of an entry, declared once: with its type, its default, its tags and its row in the manual.

To add a setting, declare it in `Params`, and read it as `config.params.its_key` where it takes effect.
"""

import math
from collections.abc import Callable, Mapping
from typing import Any

from vecmask.config import value_types
from vecmask.config.algorithms import Algorithm
from vecmask.config.declarations import Setting, Tag
from vecmask.config.references import Component, Values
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
    WHOLE,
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

MASK_FORMATS = ("auto", "flags", "indices", "table", "combinations")
ON_EMPTY_MASK = ("error", "allow_all", "end_episode")

AUTO = "auto"

SELF, PAST, RANDOM = "self", "past", "random"
"""The opponents that are no rule and no run: the live policy, its snapshots, and any legal move."""

Opponents = tuple[Any, ...] | dict[str, tuple[Any, ...]]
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
    gamma = Setting[float](FRACTION, 0.99, Tag.FOR_CRITIC)
    n_steps = Setting[int](COUNT, 1, Tag.IN_BUFFER)
    batch_size = Setting[int](COUNT, 0)  # 0 where the algorithm has no minibatches.
    ent_coef = Setting[Schedule | str | None](schedule(NON_NEGATIVE), None)
    max_grad_norm = Setting[float | None](BOUND, None)
    stats_window_size = Setting[int | None](COUNT, None)
    use_sde = Setting[bool](FLAG, False, Tag.IN_MODEL)
    sde_sample_freq = Setting[int | None](value_types.FROM_MINUS_ONE, None)

    # On-policy algorithms
    gae_lambda = Setting[float | None](FRACTION, None, Tag.FOR_CRITIC)
    normalize_advantage = Setting[bool](FLAG, False)
    vf_coef = Setting[float | None](NON_NEGATIVE, None, Tag.FOR_CRITIC)
    n_epochs = Setting[int | None](COUNT, None, Tag.REPEATS)
    clip_range = Setting[Schedule | None](schedule(POSITIVE), None)
    clip_range_vf = Setting[Schedule | None](optional(schedule(POSITIVE)), None, Tag.FOR_CRITIC)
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
    gradient_steps = Setting[int](value_types.FROM_MINUS_ONE, 1, Tag.REPEATS)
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
        value_types.MASK_SOURCE,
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
        choice(*ON_EMPTY_MASK),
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
    perfect_information = Setting[bool](
        FLAG,
        False,
        Tag.PICKS_ACTIONS,
        Tag.MAY_CHANGE,
        Tag.NOT_COMPARED,
        Tag.ONLY_REPORTS,
        help="the game hides nothing, so [search](search.md#games) may copy it, and play need not sample",
    )
    opening_moves = Setting[int](
        optional(WHOLE),
        0,
        Tag.PROBED,
        Tag.SCORES,
        Tag.SETS_TASK,
        help="so many [random moves](games.md#self-play) begin each turn-based game",
    )
    teams = Setting[dict[str, tuple[str, ...]]](
        optional(value_types.TEAMS),
        {},
        Tag.PROBED,
        Tag.SCORES,
        Tag.SETS_TASK,
        help="[a policy and a score for each](multi-agent.md#teams)",
    )
    shared_policy = Setting[bool](
        FLAG,
        False,
        Tag.PREPROCESSES,
        Tag.PROBED,
        help="one policy plays all the teams, which are scored apart",
    )
    opponent = Setting[Opponents](
        value_types.OPPONENTS,
        (SELF,),
        Tag.NAMES_OPPONENTS,
        Tag.PROBED,
        Tag.FINGERPRINTED,
        help="[who plays the other seats](games.md#self-play) of a turn-based game, or a team",
    )
    eval_opponent = Setting[Opponents](
        value_types.OPPONENTS,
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
        optional(one_or_more(value_types.METRIC)),
        (),
        Tag.SCORES,
        Tag.NOT_COMPARED,
        Tag.ONLY_REPORTS,
        help="[your own measures](evaluation.md#metrics-and-the-objective); "
        "`metrics: []` silences the Plan's suggestions",
    )
    objective = Setting[str](
        optional(value_types.OBJECTIVE),
        "max reward",
        Tag.SCORES,
        help="the measure that ranks models, such as `min makespan`",
    )
    baselines = Setting[tuple[Any, ...]](
        optional(one_or_more(value_types.BASELINE)),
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
        Tag.SETS_TASK,
        Tag.NEEDS_EVALUATION,
        help="names the set of [an evaluation's instances](evaluation.md#instances)",
    )
    eval_options = Setting[tuple[Values, ...]](
        optional(one_or_more(ValueType("a mapping of options for reset()", MAPPING.convert))),
        (),
        Tag.SCORES,
        Tag.SETS_TASK,
        Tag.NEEDS_EVALUATION,
        Tag.PROBED,
        Tag.FINGERPRINTED,
        help="the options of `reset()` for each instance",
    )
    test_instances = Setting[dict[str, Values]](
        optional(value_types.TEST_INSTANCES),
        {},
        Tag.SCORES,
        Tag.NEEDS_EVALUATION,
        Tag.PROBED,
        Tag.MAY_CHANGE,
        Tag.NOT_COMPARED,
        Tag.ONLY_REPORTS,
        help="[your own benchmark](evaluation.md#your-own-benchmark), which picks no model",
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
    group_size = Setting[int | str | None](
        optional(either(number("a whole number, 2 or more", int, ge=2), choice(AUTO))),
        None,
        Tag.TRAINING_ONLY,
        Tag.PROBED,
        help="[learn from the objective](objective.md), by playing each instance so many times; or `auto`",
        only_for=lambda algorithm: algorithm.learns_in_groups,
    )
    imitate = Setting[Any](
        optional(value_types.TEACHER),
        None,
        Tag.PROBED,
        help="[a rule, or a file of solutions, to start from](evaluation.md#starting-from-a-rule)",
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


def types_for(algorithm: Algorithm | None) -> dict[str, ValueType]:
    """Return the type of each key that an entry for this algorithm may have, or for any if it is None."""
    keys = list(SETTINGS)
    if algorithm is not None:
        optional_keys = [key for key in keys if SETTINGS[key].is_only_for(algorithm)]
        keys = [*RUN_KEYS, *algorithm.parameters.split(), *optional_keys]
    types = {key: SETTINGS[key].value_type for key in keys}
    if algorithm is None or algorithm.takes("target_entropy"):
        learned = matching("auto, auto_0.1", r"auto(_[\d.]+(e-?\d+)?)?")
        types["ent_coef"] = either(learned, types["ent_coef"])
    if algorithm is not None:
        types |= {key: optional(types[key]) for key, value in algorithm.defaults.items() if value is None}
    return types


# The keys inside the settings that are mappings. vecmask checks them, and passes them on to SB3.


def _each(value_type: ValueType, keys: str) -> dict[str, ValueType]:
    return dict.fromkeys(keys.split(), value_type)


POLICY_TYPES: dict[str, ValueType] = {
    **_each(CLASS, "activation_fn features_extractor_class optimizer_class"),
    **_each(optional(MAPPING), "features_extractor_kwargs optimizer_kwargs lstm_kwargs"),
    **_each(COUNT, "n_critics n_quantiles lstm_hidden_size n_lstm_layers"),
    **_each(FLAG, "ortho_init share_features_extractor normalize_images use_sde full_std use_expln"),
    **_each(FLAG, "squash_output shared_lstm enable_critic_lstm with_bias batch_norm"),
    **_each(REAL, "log_std_init clip_mean batch_norm_momentum batch_norm_eps"),
    "renorm_warmup_steps": WHOLE,
    "net_arch": optional(value_types.NET_ARCH),
}
NORMALIZE_TYPES: dict[str, ValueType] = {
    **_each(FLAG, "training norm_obs norm_reward"),
    **_each(BOUND, "clip_obs clip_reward"),
    "gamma": FRACTION,
    "epsilon": NON_NEGATIVE,
    "norm_obs_keys": ValueType("", lambda keys: keys),
}
_KEYWORDS = ValueType("", lambda keys: (keys,) if isinstance(keys, str) else keys)
MONITOR_TYPES: dict[str, ValueType] = {
    **_each(FLAG, "allow_early_resets override_existing"),
    **_each(_KEYWORDS, "reset_keywords info_keywords"),
}
