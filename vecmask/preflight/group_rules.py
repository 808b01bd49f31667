"""`group_size`: settle `auto`, and refuse an env whose episodes cannot be compared in groups."""

import math
from collections.abc import Iterator
from dataclasses import replace

from vecmask.config.backends import BACKENDS
from vecmask.config.declarations import Tag
from vecmask.config.entries import is_shipped, with_defaults_for_groups
from vecmask.config.plan import EnvSource, InstanceSource
from vecmask.config.run_config import REWARD, RunConfig
from vecmask.config.settings import AUTO, keys_with
from vecmask.errors import Problem
from vecmask.preflight.findings import Ending, EnvFacts, WholeEpisodes

DEFAULT_SIZE = 4

_LONGEST_WITH_NO_END = 250
"""A long stretch of an endless task is many small problems, whose luck drowns each choice in their sum."""

_CRITIC_KEYS = keys_with(Tag.FOR_CRITIC)
_USE_A_CRITIC = "learn with a critic: group_size: null."
_SEED_THE_INSTANCE = "Call super().reset(seed=seed), and draw the whole instance there, from self.np_random"
_SOURCES = {
    InstanceSource.SEED_AND_ENV: "two envs that are made alike play one seed differently",
    InstanceSource.ORDER: "the env takes its instances in turn, whatever the seed",
    InstanceSource.CHANCE: "two resets with one seed went different ways",
}


def may_be_used(config: RunConfig) -> bool:
    """Return whether the probe must try the env for groups."""
    if config.params.group_size == AUTO:
        return not _settings_against(config)
    return config.group_size is not None


def settled(config: RunConfig, source: EnvSource, facts: EnvFacts) -> tuple[RunConfig, str]:
    """Return the config with a number or nothing for `auto`, and why that has come to a critic, if it has.

    In groups it loses the shipped settings that serve a critic, and gets its policy's defaults for groups.
    """
    if config.params.group_size == AUTO:
        reason = _settings_against(config) or _env_against(config, source, facts)
        if reason:
            return config.without("group_size"), reason
        config = config.with_values({"group_size": DEFAULT_SIZE})
    if config.group_size is None:
        return config, ""
    unused = [*_CRITIC_KEYS]
    if config.policy_row.scales_observations:
        unused.append("normalize")  # It would scale only the rewards.
    config = config.without(*(key for key in unused if is_shipped(config.where(key))))
    settings = with_defaults_for_groups(config.settings, config.algo, config.params.policy)
    return replace(config, settings=settings), ""


def _critic_keys_set_by_user(config: RunConfig) -> list[str]:
    keys = [key for key in _CRITIC_KEYS if key in config.settings and not is_shipped(config.where(key))]
    if not is_shipped(config.where("search")):
        keys += [key for key in _CRITIC_KEYS if config.params.search.get(key, "keep") != "keep"]
    return list(dict.fromkeys(keys))


def _settings_against(config: RunConfig) -> str:
    """Return which setting speaks for a critic, or nothing."""
    params = config.params
    for key in _critic_keys_set_by_user(config):
        return f"{key} is set"
    if config.learner == "stock":
        return "--learner stock"
    if params.rollout_buffer_class:
        return "rollout_buffer_class is set"
    if params.vec_env_wrapper:
        return "a vec_env_wrapper may shape the rewards"
    return ""


def _env_against(config: RunConfig, source: EnvSource, facts: EnvFacts) -> str:
    """Return why groups would fail on this env, or learn less than a critic, or nothing."""
    if source.is_vectorised or source.is_multi_agent:
        return "it is no single Gymnasium env"
    for reason, _ in _obstacles(config, source, facts):
        return reason
    played = facts.whole_episodes or WholeEpisodes()
    if not played.are_short:
        return "its episodes are long"
    if all(not ending.terminated and ending.length > _LONGEST_WITH_NO_END for ending in played.endings):
        return "its episodes end only at a long time limit"
    if played.has_shaped_rewards:
        return "an env_wrapper shapes the rewards"
    measure = config.objective.measure
    values = [_value_of(ending, measure) for ending in played.endings]
    if measure != REWARD and any(ending.reward for ending in played.endings):
        # The reward may be all that leads to the objective. Where it is 0 throughout, nothing else does.
        if not all(map(math.isfinite, values)):
            return f"random play often ends with no {measure}"
        if len(set(values)) == 1:
            return f"random play always has the same {measure}"
    return ""


def _value_of(ending: Ending, measure: str) -> float:
    value = ending.info.get(measure)
    return value if isinstance(value, float) else math.nan


def _obstacles(config: RunConfig, source: EnvSource, facts: EnvFacts) -> Iterator[tuple[str, str]]:
    """Yield each reason why the env cannot be played in groups, with what would cure it."""
    played = facts.whole_episodes or WholeEpisodes()
    if source.shares_policy:
        yield "several agents share each episode", "Make it one agent's env"
    elif source.is_vectorised and not BACKENDS[source.api].cls.load().seeds_each_env:
        yield f"--vec-env {source.api} takes one seed for the whole batch", "Use --vec-env subproc"
    elif played.instance_source in _SOURCES:
        yield _SOURCES[played.instance_source], _SEED_THE_INSTANCE
    elif played.ignores_seed:
        yield _SOURCES[InstanceSource.CHANCE], _SEED_THE_INSTANCE
    elif played.draws_as_it_is_made:
        yield "each env draws its instance as it is made", _SEED_THE_INSTANCE
    if played.endless_after:
        yield f"an episode has not ended after {played.endless_after:,} random steps", "Give it a time limit"


def problems(config: RunConfig, source: EnvSource, facts: EnvFacts) -> Iterator[Problem]:
    size = config.group_size
    if size is None:
        return
    where = config.where("group_size")
    if config.learner == "stock":
        what = "group_size needs our learner, and --learner stock has only a critic."
        yield Problem(where, what, "Leave one of them out.", code="needs-our-learner")
    for reason, cure in _obstacles(config, source, facts):
        what = f"group_size plays whole episodes on one seed's instance, but {reason}."
        yield Problem(where, what, f"{cure}, or {_USE_A_CRITIC}", code="cannot-group")
    if source.is_vectorised and config.n_envs % size:
        what = f"with --vec-env {source.api} a group's episodes run side by side, and {size} does not divide "
        fix = f"Use n_envs:{math.ceil(config.n_envs / size) * size}."
        yield Problem(where, f"{what}{config.spell('n_envs')}.", fix, code="cannot-group")


def warnings(config: RunConfig, facts: EnvFacts) -> Iterator[Problem]:
    if config.group_size is None:
        return
    unused = Problem("", "", "Remove it, or " + _USE_A_CRITIC, code="no-effect")
    for key in _critic_keys_set_by_user(config):
        what = f"{key} has no effect: with group_size there is no critic, and no discount."
        yield replace(unused, where=config.where(key if key in config.settings else "search"), what=what)
    if facts.whole_episodes is not None and facts.whole_episodes.has_shaped_rewards:
        what = "an env_wrapper changes the rewards, and group_size learns from the env's own objective."
        yield replace(unused, where=config.where("env_wrapper"), what=what)
