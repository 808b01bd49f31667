"""How the settings fit the env that the probe saw: rules, warnings and repairs.

A repair is for a setting that does not fit, and has exactly one safe value that does. To add a rule, a
warning or a repair, write a function and list it at the end.
"""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
from gymnasium import spaces

from vecmask.config.algorithms import ALGORITHMS
from vecmask.config.entries import is_shipped
from vecmask.config.plan import EnvSource
from vecmask.config.run_config import REWARD, RunConfig
from vecmask.envs.adapting import SpaceAdapter
from vecmask.envs.agents import PADDING_MASK
from vecmask.envs.infos import TRUNCATED
from vecmask.errors import Problem, counted, did_you_mean
from vecmask.masks.discovery import KNOWN_NAMES
from vecmask.masks.layout import ARRAY_SPACES, MASKABLE_SPACES, MixedActions
from vecmask.preflight import game_rules
from vecmask.preflight.findings import EnvFacts, Repair, times_given

_MIN_SIDE = 36
"""The side that the convolutions of SB3's NatureCNN need."""
_NO_MEASURES = (REWARD, "is_success", TRUNCATED, "elapsed_step", "prob", *KNOWN_NAMES)
"""The keys of an info that are reported anyway, and the bookkeeping of Gymnasium and EnvPool."""
_MOST_SUGGESTED = 4
_MOST_LISTED = 12


# The spaces


def algorithm_takes_the_actions(config: RunConfig, facts: EnvFacts) -> Iterator[Problem]:
    space = facts.action_space

    def is_one_of(names: tuple[str, ...]) -> bool:
        return isinstance(space, tuple(getattr(spaces, name) for name in names))

    # Mixed actions have a rule of their own.
    if not (is_one_of(config.algorithm.actions) or isinstance(space, MixedActions)):
        others = [name for name, row in ALGORITHMS.items() if is_one_of(row.actions)]
        fix = "Make it one Box, Discrete or MultiDiscrete."
        if others:
            fix = f"Use one of {', '.join(others)}."
        taken = " or ".join(config.algorithm.actions)
        what = f"{config.algo} takes {taken} actions, and {config.env} has {space}."
        yield Problem("--algo", what, fix, code="unsupported-actions")
    elif isinstance(space, spaces.Box) and not space.is_bounded():
        what = f"SB3 needs bounded actions, and the env has {space}."
        yield Problem("--env", what, "Give them finite bounds.", code="unbounded-actions")
    if config.params.use_sde and not isinstance(space, spaces.Box):
        what = f"use_sde needs Box actions, not {space}."
        yield Problem(config.where("use_sde"), what, "Remove it.", code="unsupported-actions")


def policy_for(config: RunConfig, facts: EnvFacts) -> str:
    """Return the name of the algorithm's policy that suits the observations."""
    space = facts.observation_space
    policies = config.algorithm.policies
    if isinstance(space, spaces.Dict):
        return policies.get("dict", policies["vector"])
    # Normalised pixels are no longer bytes, and SB3's CNN refuses them.
    if _is_image(space) and not _is_small_image(space) and not normalises_observations(config):
        return policies.get("image", policies["vector"])
    return policies["vector"]


def policy_takes_the_observations(config: RunConfig, facts: EnvFacts) -> Iterator[Problem]:
    if config.params.vec_env_wrapper:
        return  # It may change the space. The model check sees the result.
    for key, part in facts.observation_parts.items():
        name = "observations" if key is None else f"observation[{key!r}]"
        if not isinstance(part, ARRAY_SPACES):
            yield _asks_to_flatten("--env", f"SB3 cannot take {name} of {part}.", facts)
            return
        if config.params.frame_stack and not isinstance(part, spaces.Box | spaces.MultiBinary):
            what = f"frame_stack cannot stack {name} of {part}."
            yield _asks_to_flatten(config.where("frame_stack"), what, facts)
    policy = config.params.policy
    policies = config.algorithm.policies
    if not isinstance(policy, str) or config.has_a_policy_for_each_team:  # Each gets the one that fits it.
        return
    if isinstance(facts.observation_space, spaces.Dict) and "dict" not in policies:
        yield _asks_to_flatten("--algo", f"{config.algo} has no policy for Dict observations.", facts)
    if policy in policies.values() and not config.policy_row.name:
        yield from _stock_policy_fits(config, facts)


def _stock_policy_fits(config: RunConfig, facts: EnvFacts) -> Iterator[Problem]:
    space = facts.observation_space
    policy = config.params.policy
    policies = config.algorithm.policies
    is_dict = isinstance(space, spaces.Dict)
    has_stock_extractor = "features_extractor_class" not in config.params.policy_kwargs
    what = f"policy: {policy} does not fit observations of {space}."
    fix = f"Use policy:{policy_for(config, facts)}, or leave it out to have it picked."
    mismatch = Problem(config.where("policy"), what, fix, code="wrong-policy")

    if "dict" in policies and is_dict != (policy == policies["dict"]) and (is_dict or has_stock_extractor):
        yield mismatch
    elif has_stock_extractor and policy == policies.get("image"):
        takes_floats = not config.params.policy_kwargs.get("normalize_images", True)
        is_float_image = takes_floats and len(space.shape or ()) == 3
        if _is_small_image(space) or not (_is_image(space) or is_float_image):
            yield mismatch
    elif has_stock_extractor and is_dict and not normalises_observations(config):
        for key, part in facts.observation_parts.items():
            if _is_small_image(part):
                what = f"observation[{key!r}] is an image, and SB3's CNN needs sides of {_MIN_SIDE} or more."
                yield _asks_to_flatten("--env", what, facts)


def _is_image(space: spaces.Space) -> bool:
    """This is SB3's own test, which cannot be imported without torch."""
    if not isinstance(space, spaces.Box) or len(space.shape) != 3 or space.dtype != np.uint8:
        return False
    return bool((space.low == 0).all() and (space.high == 255).all())


def _is_small_image(space: spaces.Space) -> bool:
    return _is_image(space) and sorted(space.shape or ())[1] < _MIN_SIDE


def _asks_to_flatten(where: str, what: str, facts: EnvFacts) -> Problem:
    return Problem(where, what, _how_to_flatten(facts), code="unsupported-observations")


def _how_to_flatten(facts: EnvFacts) -> str:
    wrapper = "a vec_env_wrapper"
    if facts.takes_env_wrappers or facts.agents:
        wrapper = "an env_wrapper"
    if not facts.observation_space.is_np_flattenable:
        return f"Pad them to a fixed size, as a Dict of Boxes, in the env or in {wrapper}."
    if facts.takes_env_wrappers:
        return "Add env_wrapper: gymnasium.wrappers.FlattenObservation."
    return f"Make them one flat Box, in the env or in {wrapper}."


# Normalisation


def normalises_observations(config: RunConfig) -> bool:
    kwargs = config.normalize_kwargs
    return kwargs is not None and kwargs.get("norm_obs", True) and not config.policy_row.scales_observations


def normalise_only_what_can_be(config: RunConfig, facts: EnvFacts) -> Repair:
    """VecNormalize raises on any observation that is not a Box, and SB3 one-hot encodes those anyway."""
    kwargs = config.normalize_kwargs or {}
    others = {key: part for key, part in facts.observation_parts.items() if not isinstance(part, spaces.Box)}
    if not (others and normalises_observations(config)) or "norm_obs_keys" in kwargs:
        return None
    # A wrapper may change the observations first. Which parts have padding, only the user knows.
    if config.params.vec_env_wrapper or config.params.allow_nonfinite_obs:
        return None
    keys = [key for key in facts.observation_parts if key not in others and key not in KNOWN_NAMES]
    if keys:
        kwargs = kwargs | {"norm_obs_keys": keys}
        fix = f"Only {', '.join(map(repr, keys))} and rewards are normalised."
    else:
        kwargs = kwargs | {"norm_obs": False}
        fix = "Only rewards are normalised."
    what = f"normalize cannot scale observations of {', '.join(map(str, others.values()))}."
    remark = Problem(config.where("normalize"), what, fix, code="cannot-normalize")
    return config.with_values({"normalize": kwargs}), remark


def stock_replay_can_be_normalised(config: RunConfig, facts: EnvFacts) -> Iterator[Problem]:
    is_stock = config.algorithm.off_policy and (config.algorithm.ours is None or config.learner == "stock")
    if is_stock and config.normalizes and isinstance(facts.observation_space, spaces.Discrete):
        what = f"normalize: with Discrete observations, SB3's {config.algo} raises at an episode's end."
        fix = f"Remove it. Or: {_how_to_flatten(facts)}"
        yield Problem(config.where("normalize"), what, fix, code="cannot-normalize")


def nonfinite_observations_are_dropped(config: RunConfig, facts: EnvFacts) -> Iterator[Problem]:
    params = config.params
    if not params.allow_nonfinite_obs:
        return
    normalizers = [
        ("vec_env_wrapper", layer.kwargs) for layer in params.vec_env_wrapper if layer.is_normalizer
    ]
    if normalises_observations(config):
        normalizers.append(("normalize", config.normalize_kwargs or {}))
    for key, kwargs in normalizers:
        if kwargs.get("norm_obs", True) and not kwargs.get("norm_obs_keys"):
            what = (
                f"{key}: one NaN or infinity, which allow_nonfinite_obs lets in, would spoil the statistics."
            )
            fix = 'Use normalize: "dict(norm_obs=False)", or name the parts with no padding in norm_obs_keys.'
            yield Problem(config.where(key), what, fix, code="padding-not-dropped")
    is_built_in = isinstance(params.policy, str) and _only_normalizers_wrap(config)
    drops_padding = config.policy_row.scores_items or "features_extractor_class" in params.policy_kwargs
    if is_built_in and not drops_padding:
        what = f"allow_nonfinite_obs: {params.policy} would pass the padding on to its weights."
        fix = "Use SetPolicy or a features_extractor_class that drops it, or replace it in an env_wrapper."
        yield Problem(config.where("allow_nonfinite_obs"), what, fix, code="padding-not-dropped")


def _only_normalizers_wrap(config: RunConfig) -> bool:
    """The probe plays below `vec_env_wrapper`, where any other kind may change observations and infos."""
    return all(wrapper.is_normalizer for wrapper in config.params.vec_env_wrapper)


# Hindsight experience replay


def her_has_goals(config: RunConfig, facts: EnvFacts) -> Iterator[Problem]:
    if not config.uses_her:
        return
    if not {"achieved_goal", "desired_goal"} <= set(facts.observation_parts):
        lack = "Dict observation with achieved_goal and desired_goal"
    elif not facts.has_compute_reward:
        lack = "compute_reward()"
    else:
        return
    what = f"HerReplayBuffer needs a goal env, and {config.env} has no {lack}."
    fix = "Add that, or remove replay_buffer_class."
    yield Problem(config.where("replay_buffer_class"), what, fix, code="not-a-goal-env")


def her_gets_the_envs_own_goals(config: RunConfig, facts: EnvFacts) -> Iterator[Problem]:
    if not (config.uses_her and facts.own_spaces):
        return
    for key, leaf in SpaceAdapter(*facts.own_spaces).leaves.items():
        if key in ("achieved_goal", "desired_goal") and leaf.adapted is not leaf.own:
            what = (
                f"HerReplayBuffer would give compute_reward() a {key} of {leaf.adapted}, not of {leaf.own}."
            )
            fix = f"Make the env's goals {leaf.adapted}."
            yield Problem(config.where("replay_buffer_class"), what, fix, code="unsupported-observations")
            return


def her_waits_for_an_episode(config: RunConfig, facts: EnvFacts) -> Repair:
    """HER samples whole episodes, and with n envs the first one ends n times later."""
    if not config.uses_her or not facts.episode_steps or config.train_freq[1] == "episode":
        return None
    needed = config.n_envs * facts.episode_steps
    if config.params.learning_starts >= needed:
        return None
    what = (
        f"{config.spell('learning_starts')} would have HER sample before an episode has ended "
        f"({counted(config.n_envs, 'env')} x {counted(facts.episode_steps, 'step')})."
    )
    where = config.where("learning_starts", "n_envs")
    remark = Problem(where, what, f"Raised to {needed}.", code="her-starts-early")
    return config.with_values({"learning_starts": needed}), remark


def her_knows_the_episode_length(config: RunConfig, facts: EnvFacts) -> Iterator[Problem]:
    if config.uses_her and facts.episode_steps is None and not facts.problems:
        what = "HER cannot learn until an episode has ended, and the env has no time limit."
        fix = "Keep learning_starts above n_envs times the longest episode."
        yield Problem(config.where("replay_buffer_class"), what, fix, code="her-starts-early")


# The mask


def masked_algorithm_has_a_mask(config: RunConfig, facts: EnvFacts) -> Iterator[Problem]:
    if not config.algorithm.masks or not isinstance(facts.action_space, MASKABLE_SPACES):
        return
    if facts.mask_fault and "action_mask" in config.settings:
        yield replace(facts.mask_fault, where=config.where("action_mask"))
    elif facts.mask_fault:
        yield facts.mask_fault
    elif facts.mask == "none" and not facts.problems and config.params.action_mask != "none":
        what = (
            f"{config.algo} needs an action mask, and {config.env} has none. Looked for a method, an "
            f"attribute, an info key and an observation key named {', '.join(KNOWN_NAMES)}."
        )
        other_way = f"use --algo {config.algo.removesuffix('_mask')}"
        if config.policy_row.critic_uses_masks or isinstance(facts.action_space, MixedActions):
            other_way = "add one that allows all"  # No algorithm without masks could take this run.
        fix = f"Name yours (-params action_mask:env:NAME), or {other_way}."
        yield Problem("--algo", what, fix, code="no-mask")


def targets_have_final_masks(config: RunConfig, facts: EnvFacts) -> Iterator[Problem]:
    """After a truncation the target looks at the final observation, so it needs that one's mask."""
    is_given = facts.has_final_masks and not facts.mask.startswith("batch:")
    if config.algorithm.masks and config.algorithm.off_policy and not is_given:
        what = (
            f"{config.algo} needs the mask of a truncated episode's final observation, and {facts.mask} "
            "cannot give it."
        )
        fix = "Publish the mask in the env's info or observation, at the last step too; or use ppo_mask."
        yield Problem(config.where("action_mask"), what, fix, code="no-final-mask")


def mask_is_not_ignored(config: RunConfig, facts: EnvFacts) -> Iterator[Problem]:
    if facts.mask not in ("none", PADDING_MASK) and not config.algorithm.masks:
        what = f"{config.env} has an action mask ({facts.mask}), and {config.algo} ignores it."
        fix = f"--algo {config.algorithm.masked_twin} would use it; -params action_mask:none silences this."
        yield Problem("--algo", what, fix, code="mask-ignored")


# Several envs, and several agents


def envs_can_live_at_once(config: RunConfig, facts: EnvFacts) -> Iterator[Problem]:
    """A trial can do with one env: it is scored once the one that it has trained on is closed."""
    if not facts.lives_alone or (config.is_trial and config.n_envs == 1):
        return
    alone = "-params n_envs:1"
    if not config.is_trial:
        alone = f"--eval-freq -1 {alone}"
    what = f"two instances cannot live at once, even in two processes: {facts.lives_alone}"
    fix = (
        "If each needs a port or a folder of its own, set rank_kwarg to the argument that should get "
        f"its index. Or run one alone: {alone}"
    )
    yield Problem("--env", what, fix, code="lives-alone")


def settings_fit_the_api(config: RunConfig, source: EnvSource, facts: EnvFacts) -> Iterator[Problem]:
    """Some settings are for one kind of env only, most of them for PettingZoo's."""
    params = config.params

    def misplaced(key: str, what: str, fix: str = "Remove it.") -> Problem:
        return Problem(config.where(key), what, fix, code="wrong-kind-of-env")

    if params.rank_kwarg and source.is_vectorised:
        what = f"rank_kwarg gives each env an index, and {config.env} is made as one whole batch."
        yield misplaced("rank_kwarg", what, "Remove it, or use --vec-env subproc.")
    elif params.rank_kwarg and params.rank_kwarg in (*params.env_kwargs, *(config.eval_env_kwargs or ())):
        what = f"rank_kwarg sets {params.rank_kwarg}, and so do the env's kwargs."
        fix = f"Take {params.rank_kwarg} out of the kwargs."
        yield Problem(config.where("rank_kwarg"), what, fix, code="given-twice")
    if params.agent_identity and not source.is_multi_agent:
        yield misplaced("agent_identity", "agent_identity needs a PettingZoo env.")
    if source.is_multi_agent and str(params.action_mask).startswith("batch:"):
        what = "action_mask: a function of the batch cannot see the opponents' turns or the absent agents."
        yield misplaced("action_mask", what, "Use fn:pkg.mod.name, which takes the env and the agent.")
    if source.is_multi_agent and config.algorithm.population:
        what = f"{config.algo} plays whole episodes alone, so it has no place for other agents."
        yield Problem("--algo", what, "Use ppo or ppo_mask.", code="wrong-kind-of-env")
    if source.shares_policy and (params.monitor_kwargs or config.uses_her):
        key = "monitor_kwargs" if params.monitor_kwargs else "replay_buffer_class"
        yield misplaced(key, f"{key} is about one agent's env, and this one has several.")


# The metrics and the objective, against the last infos of the probe's episodes


def metrics_are_numbers(config: RunConfig, facts: EnvFacts) -> Iterator[Problem]:
    for name in config.metrics:
        yield from _metric_can_be_read(config, facts, name)


def _metric_can_be_read(config: RunConfig, facts: EnvFacts, name: str) -> Iterator[Problem]:
    if not facts.endings or times_given(name, facts) or not _only_normalizers_wrap(config):
        return
    keys = _keys_of_last_infos(facts)
    listed = ", ".join(keys[:_MOST_LISTED]) or "no keys"
    if len(keys) > _MOST_LISTED:
        listed += ", ..."
    if name in keys:
        for ending in facts.endings:
            if isinstance(ending.info.get(name), str):
                what = f"the last info has {ending.info[name]} under {name!r}, not a number. It has {listed}."
                yield _metric_problem(config, name, what, "Put one number there.", "metric-not-a-number")
                break
        return

    words = name.replace(",", " ").split()
    if len(words) > 1 and set(words) <= set(keys):
        fix = f"Write them as a list: [{', '.join(words)}]"
    else:
        fix = did_you_mean(name, [REWARD, *(key for key in keys if key not in config.metrics)])
    if not fix and config.learning_teams:
        fix = f"For a team's return, name one of {', '.join(config.learning_teams)}."
    if not fix and not any(ending.terminated for ending in facts.endings):
        return  # Random play may never get to the kind of end that has it.
    fix = fix or "Put it there, as NaN where an episode has no such number."
    whose = "the first agent's" if facts.slots_per_env > 1 else "the"
    played = counted(len(facts.endings), "episode")
    what = f"{name!r} is not in {whose} last info, in {played} of random play. It has {listed}."
    yield _metric_problem(config, name, what, fix, "unknown-metric")


def metrics_are_given(config: RunConfig, facts: EnvFacts) -> Iterator[Problem]:
    """A metric may come with some episodes only. The objective must come with all."""
    n_episodes = len(facts.endings)
    if not n_episodes or not _only_normalizers_wrap(config):
        return
    for name in config.metrics:
        is_objective = name == config.objective.measure
        n_given = times_given(name, facts)
        is_enough = n_given == n_episodes or (n_given > 0 and not is_objective)
        if is_enough or any(_metric_can_be_read(config, facts, name)):
            continue
        share = f"{n_episodes - n_given} of {counted(n_episodes, 'episode')}"
        what = f"{share} of random play ended with no number under {name!r}."
        if is_objective:
            what += " An evaluation with such an episode has no score."
        fix = "Put it in the last info of every episode, a truncated one too."
        yield _metric_problem(config, name, what, fix, "metric-missing")


def notes_on_metrics(config: RunConfig, facts: EnvFacts) -> Iterator[str]:
    unseen = ", ".join(name for name in config.metrics if not times_given(name, facts))
    if unseen and not facts.endings:
        yield f"No episode ended in the probe, so these metrics are unchecked: {unseen}."
    elif unseen and not _only_normalizers_wrap(config):
        yield f"These metrics are unchecked, since they must come from vec_env_wrapper: {unseen}."
    entry = config.entry or ""
    is_tuned_by_us = is_shipped(entry) and not entry.endswith("default")
    if config.metrics or "metrics" in config.settings or is_tuned_by_us:
        return
    numbers = [
        key for key in _keys_of_last_infos(facts) if key not in _NO_MEASURES and times_given(key, facts)
    ]
    listed = ", ".join(numbers[:_MOST_SUGGESTED])
    if listed:
        yield f"The last info has numbers. To report them, set metrics: [{listed}]"


def _keys_of_last_infos(facts: EnvFacts) -> list[str]:
    return list(dict.fromkeys(key for ending in facts.endings for key in ending.info))


def _metric_problem(config: RunConfig, name: str, what: str, fix: str, code: str) -> Problem:
    key = "objective" if name == config.objective.measure else "metrics"
    return Problem(config.where(key), f"{key}: {what}", fix, code=code)


RULES = (
    algorithm_takes_the_actions,
    policy_takes_the_observations,
    stock_replay_can_be_normalised,
    nonfinite_observations_are_dropped,
    her_gets_the_envs_own_goals,
    her_has_goals,
    masked_algorithm_has_a_mask,
    targets_have_final_masks,
    envs_can_live_at_once,
)
METRIC_RULES = (metrics_are_numbers,)
WARNINGS = (mask_is_not_ignored, her_knows_the_episode_length, metrics_are_given)
REPAIRS = (her_waits_for_an_episode, normalise_only_what_can_be)

RULES_OF_PLAY = (settings_fit_the_api, *game_rules.RULES_OF_PLAY)
"""These hold for a saved run too. Like `AGENT_RULES`, they also take the env's source."""
AGENT_RULES = (settings_fit_the_api, *game_rules.RULES)
