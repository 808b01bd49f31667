"""Rules on how the settings fit the env that the probe saw."""

from collections.abc import Iterator

import numpy as np
from gymnasium import spaces

from vecmask.config.algorithms import ALGORITHMS
from vecmask.config.run_config import RunConfig
from vecmask.envs.adapting import SpaceAdapter
from vecmask.envs.pettingzoo.adapter import PADDING_MASK
from vecmask.errors import Problem
from vecmask.masks.discovery import KNOWN_NAMES
from vecmask.masks.layout import ARRAY_SPACES, MASKABLE_SPACES, MixedActions
from vecmask.preflight.facts import EnvFacts

_MIN_SIDE = 36
"""The side that the convolutions of SB3's NatureCNN need."""


def is_image(space: spaces.Space) -> bool:
    """SB3's own test, which cannot be imported without torch."""
    is_bytes = isinstance(space, spaces.Box) and len(space.shape) == 3 and space.dtype == np.uint8
    return is_bytes and bool((space.low == 0).all() and (space.high == 255).all())  # type: ignore[attr-defined]


def _is_small_image(space: spaces.Space) -> bool:
    return is_image(space) and sorted(space.shape or ())[1] < _MIN_SIDE


def _how_to_flatten(facts: EnvFacts) -> str:
    where = "an env_wrapper" if facts.takes_env_wrappers or facts.agents else "a vec_env_wrapper"
    if not facts.observation_space.is_np_flattenable:
        return f"Pad them to a fixed size, as a Dict of Boxes, in the env or in {where}."
    if facts.takes_env_wrappers:
        return "Add env_wrapper: gymnasium.wrappers.FlattenObservation."
    return f"Make them one flat Box, in the env or in {where}."


def policy_for(config: RunConfig, facts: EnvFacts) -> str:
    space, policies = facts.observation_space, config.algorithm.policies
    # Normalised pixels are no longer bytes, and SB3's CNN refuses them.
    takes_cnn = is_image(space) and not _is_small_image(space) and not normalises_observations(config)
    form = "dict" if isinstance(space, spaces.Dict) else "image" if takes_cnn else "vector"
    return policies.get(form, policies["vector"])


def normalises_observations(config: RunConfig) -> bool:
    kwargs = config.normalize_kwargs
    return kwargs is not None and kwargs.get("norm_obs", True) and not config.uses_set_policy


def algorithm_takes_the_actions(config: RunConfig, facts: EnvFacts) -> Iterator[Problem]:
    space = facts.action_space

    def takes(names: tuple[str, ...]) -> bool:
        return isinstance(space, tuple(getattr(spaces, name) for name in names))

    if not (
        takes(config.algorithm.actions) or isinstance(space, MixedActions)
    ):  # That has a rule of its own.
        others = [name for name, row in ALGORITHMS.items() if takes(row.actions)]
        fix = f"Use one of {', '.join(others)}." if others else "Make it one Box, Discrete or MultiDiscrete."
        taken = " or ".join(config.algorithm.actions)
        what = f"{config.algo} takes {taken} actions, and {config.env} has {space}."
        yield Problem("--algo", what, fix)
    elif isinstance(space, spaces.Box) and not space.is_bounded():
        what = f"SB3 needs bounded actions, and the env has {space}."
        yield Problem("--env", what, "Give them finite bounds.")
    if config.get("use_sde") and not isinstance(space, spaces.Box):
        yield Problem(config.where("use_sde"), f"use_sde needs Box actions, not {space}.", "Remove it.")


def policy_takes_the_observations(config: RunConfig, facts: EnvFacts) -> Iterator[Problem]:
    if config.get("vec_env_wrapper"):
        return  # It may change the space. The model check sees the result.
    space, policy, policies = facts.observation_space, config.get("policy"), config.algorithm.policies
    is_dict, policy_kwargs = isinstance(space, spaces.Dict), config.get("policy_kwargs", {})
    for key, part in facts.observation_parts.items():
        name = "observations" if key is None else f"observation[{key!r}]"
        if not isinstance(part, ARRAY_SPACES):
            yield Problem("--env", f"SB3 cannot take {name} of {part}.", _how_to_flatten(facts))
            return
        if config.get("frame_stack") and not isinstance(part, spaces.Box | spaces.MultiBinary):
            yield Problem(
                config.where("frame_stack"),
                f"frame_stack cannot stack {name} of {part}.",
                _how_to_flatten(facts),
            )
    if is_dict and "dict" not in policies and isinstance(policy, str):
        yield Problem("--algo", f"{config.algo} has no policy for Dict observations.", _how_to_flatten(facts))
    if not isinstance(policy, str) or policy not in policies.values() or config.uses_set_policy:
        return
    is_built_in = "features_extractor_class" not in policy_kwargs
    fix = f"Use policy:{policy_for(config, facts)}, or leave it out to have it picked."
    mismatch = Problem(config.where("policy"), f"policy: {policy} does not fit observations of {space}.", fix)
    if "dict" in policies and is_dict != (policy == policies["dict"]) and (is_dict or is_built_in):
        yield mismatch
    elif is_built_in and policy == policies.get("image"):
        is_float_image = len(space.shape or ()) == 3 and not policy_kwargs.get("normalize_images", True)
        if _is_small_image(space) or not (is_image(space) or is_float_image):
            yield mismatch
    elif is_built_in and is_dict and not normalises_observations(config):
        for key in (key for key, part in facts.observation_parts.items() if _is_small_image(part)):
            what = f"observation[{key!r}] is an image, and SB3's CNN needs sides of {_MIN_SIDE} or more."
            yield Problem("--env", what, _how_to_flatten(facts))


def stock_replay_can_be_normalised(config: RunConfig, facts: EnvFacts) -> Iterator[Problem]:
    is_stock = config.algorithm.off_policy and config.algorithm.ours is None
    if is_stock and config.normalizes and isinstance(facts.observation_space, spaces.Discrete):
        what = f"normalize: with Discrete observations, SB3's {config.algo} raises at an episode's end."
        yield Problem(config.where("normalize"), what, f"Remove it. Or: {_how_to_flatten(facts)}")


def nonfinite_observations_are_dropped(config: RunConfig, facts: EnvFacts) -> Iterator[Problem]:
    if not config.get("allow_nonfinite_obs"):
        return
    wrappers = config.get("vec_env_wrapper", ())
    normalizers = [("vec_env_wrapper", one.kwargs) for one in wrappers if one.is_normalizer]
    if normalises_observations(config):
        normalizers.append(("normalize", config.normalize_kwargs))
    for key, kwargs in normalizers:
        if kwargs.get("norm_obs", True) and not kwargs.get("norm_obs_keys"):
            what = (
                f"{key}: one NaN or infinity, which allow_nonfinite_obs lets in, would spoil the statistics."
            )
            fix = 'Use normalize: "dict(norm_obs=False)", or name the parts with no padding in norm_obs_keys.'
            yield Problem(config.where(key), what, fix)
    is_built_in = isinstance(config.get("policy"), str) and all(one.is_normalizer for one in wrappers)
    drops_it = config.uses_set_policy or "features_extractor_class" in config.get("policy_kwargs", {})
    if is_built_in and not drops_it:
        what = f"allow_nonfinite_obs: {config.get('policy')} would pass the padding on to its weights."
        fix = "Use SetPolicy or a features_extractor_class that drops it, or replace it in an env_wrapper."
        yield Problem(config.where("allow_nonfinite_obs"), what, fix)


def her_gets_the_envs_own_goals(config: RunConfig, facts: EnvFacts) -> Iterator[Problem]:
    leaves = SpaceAdapter(*facts.own_spaces).leaves if config.uses_her and facts.own_spaces else {}
    for key, leaf in leaves.items():
        if key in ("achieved_goal", "desired_goal") and leaf.adapted is not leaf.own:
            what = (
                f"HerReplayBuffer would give compute_reward() a {key} of {leaf.adapted}, not of {leaf.own}."
            )
            yield Problem(config.where("replay_buffer_class"), what, f"Make the env's goals {leaf.adapted}.")
            return


def her_has_goals(config: RunConfig, facts: EnvFacts) -> Iterator[Problem]:
    has_goals = {"achieved_goal", "desired_goal"} <= set(facts.observation_parts)
    if config.uses_her and not (has_goals and facts.has_compute_reward):
        lack = "compute_reward()" if has_goals else "Dict observation with achieved_goal and desired_goal"
        what = f"HerReplayBuffer needs a goal env, and {config.env} has no {lack}."
        yield Problem(config.where("replay_buffer_class"), what, "Add that, or remove replay_buffer_class.")


def masked_algorithm_has_a_mask(config: RunConfig, facts: EnvFacts) -> Iterator[Problem]:
    if not config.algorithm.masks or not isinstance(facts.action_space, MASKABLE_SPACES):
        return
    if facts.mask_fault:
        where = config.where("action_mask") if "action_mask" in config.settings else "--env"
        yield Problem(where, *facts.mask_fault)
    elif facts.mask == "none" and not facts.problems and config.get("action_mask") != "none":
        is_the_only_one = config.uses_set_policy or isinstance(facts.action_space, MixedActions)
        other = (
            "add one that allows all"
            if is_the_only_one
            else f"use --algo {config.algo.removesuffix('_mask')}"
        )
        yield Problem(
            "--algo",
            f"{config.algo} needs an action mask, and {config.env} has none. Looked for a method, an "
            f"attribute, an info key and an observation key named {', '.join(KNOWN_NAMES)}.",
            f"Name yours (-params action_mask:env:NAME), or {other}.",
        )


def targets_have_final_masks(config: RunConfig, facts: EnvFacts) -> Iterator[Problem]:
    """After a truncation the target looks at the final observation, so it needs that one's mask."""
    is_given = facts.has_final_masks and not facts.mask.startswith("batch:")
    if config.algorithm.masks and config.algorithm.off_policy and not is_given:
        what = f"{config.algo} needs the mask of a truncated episode's final observation, and {facts.mask}"
        what += " cannot give it."
        fix = "Publish the mask in the env's info or observation, at the last step too; or use ppo_mask."
        yield Problem(config.where("action_mask"), what, fix)


def envs_can_live_at_once(config: RunConfig, facts: EnvFacts) -> Iterator[Problem]:
    """A trial can do with one env: it is scored once the one that it has trained on is closed."""
    if not facts.lives_alone or (config.is_trial and config.n_envs == 1):
        return
    alone = "-params n_envs:1" if config.is_trial else "--eval-freq -1 -params n_envs:1"
    what = f"two instances cannot live at once, even in two processes: {facts.lives_alone}"
    fix = (
        "If each needs a port or a folder of its own, set rank_kwarg to the argument that should get "
        f"its index. Or run one alone: {alone}"
    )
    yield Problem("--env", what, fix)


def mask_is_not_ignored(config: RunConfig, facts: EnvFacts) -> Iterator[Problem]:
    if facts.mask not in ("none", PADDING_MASK) and not config.algorithm.masks:
        yield Problem(
            "--algo",
            f"{config.env} has an action mask ({facts.mask}), and {config.algo} ignores it.",
            f"--algo {config.algorithm.masked_twin} would use it; -params action_mask:none silences this.",
        )


def her_knows_the_episode_length(config: RunConfig, facts: EnvFacts) -> Iterator[Problem]:
    if config.uses_her and facts.episode_steps is None and not facts.problems:
        what = "HER cannot learn until an episode has ended, and the env has no time limit."
        fix = "Keep learning_starts above n_envs times the longest episode."
        yield Problem(config.where("replay_buffer_class"), what, fix)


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
WARNINGS = (mask_is_not_ignored, her_knows_the_episode_length)
