"""The one answer to "is this the same experiment?", for resuming, studies, baselines and the report."""

from collections.abc import Collection, Mapping
from contextlib import suppress
from functools import partial
from typing import Any, TypeAlias

import gymnasium as gym

from vecmask.config.declarations import Tag
from vecmask.config.fingerprints import FILE, ITSELF, Fingerprint, Survey, changes_between
from vecmask.config.plan import EnvSource, Plan
from vecmask.config.references import Ref, leaves, load_refs
from vecmask.config.run_config import RunConfig
from vecmask.config.settings import keys_with
from vecmask.config.value_types import names_solutions
from vecmask.envs.players import Rule

Identity: TypeAlias = dict[str, Fingerprint]
"""A fingerprint for the env, for each setting that may hold code or data, and under `PROBLEM`."""

PROBLEM = "problem"
"""All that decides what a score is a score of. Only runs that share it are ranked together."""
BASELINE = "baseline "
"""Before a baseline's name, the key of its rule. A changed rule is played again, and changes nothing else."""

_first_hashes: dict[tuple[str, str, str], str] = {}
"""For a key, a name and a hash that a run in this process has left behind, the hash that it began with."""


def surveys_of(config: RunConfig, source: EnvSource) -> dict[str, Survey]:
    """Return what the env, the settings and the rules use, by the keys of an `Identity`."""
    values: dict[str, Any] = {"env": _maker_of(source)}
    for key, value in config.without("callback", "search", "baselines", "test_instances").hyperparams.items():
        if key in keys_with(Tag.FINGERPRINTED):
            values[key] = _with_code_named(key, value, config)
            continue
        # Not its objects: a module among the policy's arguments has other weights at each start.
        code = [leaf for leaf in leaves(value) if _is_code(leaf) or names_solutions(leaf)]
        if code:
            values[key] = code
    if config.eval_env_kwargs:
        values["--eval-env-kwargs"] = dict(config.eval_env_kwargs)
    for name, player in config.named_baselines.items():
        values[BASELINE + name] = player
    values[PROBLEM] = _problem_of(config, source)
    outputs = config.cwd, config.log_folder
    return {key: Survey(value, config.cwd, outputs) for key, value in values.items()}


def identity_of(config: RunConfig, source: EnvSource, unstable: Collection[str] = ()) -> Identity:
    """Return the hashes of what the env, the settings and the rules use.

    :param unstable: the names that say nothing: files that the env writes, values new at each import
    """
    identity = {}
    for key, survey in surveys_of(config, source).items():
        hashes = {name: digest for name, digest in survey.fingerprint.items() if name not in unstable}
        identity[key] = {name: _first_hashes.get((key, name, new), new) for name, new in hashes.items()}
    return identity


def discount_own_changes(plan: Plan) -> None:
    """Call it after a run in this process, whose envs and rules may have counted, cached or shuffled.

    That is no edit of the user's, so the next call still meets the same experiment.
    """
    for key, survey in surveys_of(plan.config, plan.env).items():
        first = plan.identity.get(key, {})
        for name in changes_between(first, survey.fingerprint):
            if not name.startswith(FILE):
                _first_hashes[key, name, survey.fingerprint[name]] = first[name]


def changes_in(then: Mapping[str, Fingerprint], now: Mapping[str, Fingerprint]) -> dict[str, list[str]]:
    """Return the names that have changed, by key. The baselines do not count."""
    changes = {}
    for key in then.keys() & now.keys():
        names = changes_between(then[key], now[key])
        if names and key != PROBLEM and not key.startswith(BASELINE):
            changes[key] = names
    return dict(sorted(changes.items()))


def describe_changes(changes: Mapping[str, list[str]]) -> list[str]:
    """Return a phrase for each key, such as "the env (Shop.step)"."""
    phrases = []
    for key, names in changes.items():
        phrase = "the env" if key == "env" else key
        named = [name for name in names if name != ITSELF]
        if len(named) > 4:
            named[4:] = ["..."]
        if named:
            phrase += f" ({', '.join(named)})"
        phrases.append(phrase)
    return phrases


def _maker_of(source: EnvSource) -> Any:
    if source.is_path:
        return source.load()
    if source.target in gym.registry and source.api != "envpool":
        return source.target  # A survey follows an id to the class that it names.
    if source.is_multi_agent:
        return [source.target, Ref(source.entry_point)]
    return [source.target, source.api]


def _is_code(value: object) -> bool:
    return isinstance(value, Ref | partial | type) or (callable(value) and hasattr(value, "__qualname__"))


def _with_code_named(key: str, value: Any, config: RunConfig) -> Any:
    """Return a setting with a `Ref` for each import path that it has as text."""
    if key == "action_mask" and isinstance(value, str) and value.startswith(("fn:", "batch:")):
        return Ref(value.partition(":")[2])
    if key in keys_with(Tag.NAMES_OPPONENTS) and isinstance(value, dict):
        return {team: _with_code_named(key, names, config) for team, names in value.items()}
    if key in keys_with(Tag.NAMES_OPPONENTS):
        rules = [Rule.named(name, config.cwd) for name in value]
        return [rule.function if rule else name for rule, name in zip(rules, value, strict=True)]
    return value


def _problem_of(config: RunConfig, source: EnvSource) -> list[Any]:
    wrappers = config.params.env_wrapper
    opponents: Any = ()
    if config.params.teams:
        opponents = config.opponents_by_team(evaluating=True)
    elif source.has_opponents:
        opponents = config.opponents(evaluating=True)
    return [
        _maker_of(source),
        dict(config.env_kwargs(evaluating=True)),
        {key: config.hyperparams[key] for key in keys_with(Tag.SETS_TASK) if config.hyperparams.get(key)},
        _with_code_named("eval_opponent", opponents, config),
        [wrapper for wrapper in wrappers if source.is_multi_agent or not _keeps_scores(wrapper.target)],
    ]


def _keeps_scores(wrapper: object) -> bool:
    """Scores are taken below `env_wrapper`, so one that only changes observations or rewards keeps them."""
    with suppress(Exception):  # It is a function, or cannot be imported.
        cls = load_refs(wrapper)
        if cls.step in (gym.ObservationWrapper.step, gym.RewardWrapper.step):
            return True
        module = cls.__module__
        return module.startswith("gymnasium.") and module.endswith(("_observation", "_reward"))
    return False
