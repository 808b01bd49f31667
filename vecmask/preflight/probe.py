"""The probe: play an env briefly through its backend, whichever that is, and note what it does.

This file gives the order of the tries. A `Probe`, in `probing/`, makes them in a process of its own, so that
a crash, a hang or global state stays there.
"""

import sys
import threading
from collections.abc import Iterator
from contextlib import closing, suppress
from dataclasses import replace
from functools import partial

from vecmask.backends.shared_memory import WorkerPool
from vecmask.backends.transport import ByValue
from vecmask.config.plan import EnvSource, InstanceSource
from vecmask.config.run_config import RunConfig
from vecmask.envs.shapes import same_shapes
from vecmask.errors import ConfigError, Problem, WorkerError
from vecmask.preflight import group_rules
from vecmask.preflight.findings import EnvFacts
from vecmask.preflight.probing.host import Probe
from vecmask.preflight.probing.openings import are_alike
from vecmask.preflight.structure import structure_of

_MOST_FAULTY_INSTANCES = 5


def probe_env(config: RunConfig, source: EnvSource, is_compared: bool = False) -> EnvFacts:
    """Return the facts of the training env, and of the evaluation env where that has other arguments.

    :param is_compared: players will be compared on this env, though the config has no evaluations
    """
    needs_several = is_compared or config.n_envs > 1 or config.eval_freq > 0
    facts = _probe(config, source, evaluating=False, needs_several=needs_several)
    if facts.whole_episodes is not None:
        facts.whole_episodes.instance_source = facts.instance_source
        facts.whole_episodes.ignores_seed = facts.ignores_seed
    if facts.other_api:
        source = replace(source, api=facts.other_api)
        return replace(probe_env(config, source, is_compared), other_api=facts.other_api)
    if facts.mask_fault and not config.algorithm.masks:  # Training will not read the mask.
        unmasked = config.with_values({"action_mask": "none"})
        return replace(probe_env(unmasked, source, is_compared), mask=facts.mask)
    if facts.has_faults or not _has_evaluation_env(config):
        return facts

    evaluated = _probe(config, source, evaluating=True, needs_several=True)
    facts.problems += _evaluation_env_fits(config, evaluated, facts)
    facts.notes += [note for note in evaluated.notes if note not in facts.notes]
    return replace(
        facts,
        endings=evaluated.endings,
        ignores_seed=evaluated.ignores_seed,
        instance_source=evaluated.instance_source,
        carryover=evaluated.carryover,
        shares_draws=evaluated.shares_draws,
        episode_seconds=evaluated.episode_seconds,
    )


def try_test_instances(
    config: RunConfig, source: EnvSource, training: EnvFacts | None = None
) -> list[Problem]:
    """Make the env of each test instance, and reset it. Raise the problems, and return the warnings.

    :param training: the facts of the env that the policy is made for, if it is yet to be trained
    """
    where = config.where("test_instances")
    with _new_process(config, source, evaluating=True) as pool:
        try:
            (tried,) = pool.call("try_test_instances", makes_envs=True)
        except WorkerError as error:
            what = f"test_instances: {config.env} did not survive them: {error.cause}."
            raise ConfigError(
                Problem(where, what, "Run the env on its own to see why.", code="env-died")
            ) from None
    problems = []
    for name, facts in tried.items():
        fix = "" if training is None or facts.problems else _fix_for_other_spaces(config, facts, training)
        if fix:
            spaces = f"{facts.observation_space} and {facts.action_space}"
            what = f"its env has the spaces {spaces}, unlike training's."
            if not config.policy_row.scores_items:
                fix = "Give both the same shapes, or use policy: SetPolicy, which takes any number of items."
            facts.problems.append(Problem("", what, fix, code="spaces-differ"))
        problems += [
            replace(problem, where=where, what=f"test_instances: {name}: {problem.what}")
            for problem in facts.problems
        ]
    if problems:
        raise ConfigError(*problems[:_MOST_FAULTY_INSTANCES])
    ignored = [name for name, facts in tried.items() if facts.ignores_options]
    if not ignored:
        return []
    what = (
        f"test_instances: the options of {ignored[0]} change no first observation, so it may be any instance."
    )
    return [Problem(where, what, "Have reset() read its options.", code="options-ignored")]


def _probe(config: RunConfig, source: EnvSource, evaluating: bool, needs_several: bool) -> EnvFacts:
    """Make all the tries on one of the two envs, up to the first that finds a fault."""
    with _new_process(config, source, evaluating) as pool:
        try:
            facts = _make_and_reset(pool)
            if facts.other_api or facts.has_faults:
                return facts
            (facts,) = pool.call("play")
            if not facts.has_faults:
                is_evaluated = evaluating or (config.eval_freq > 0 and not _has_evaluation_env(config))
                (facts,) = pool.call("try_evaluation", is_evaluated)
            if not (facts.has_faults or evaluating) and group_rules.may_be_used(config):
                (facts,) = pool.call("try_whole_episodes")
        except WorkerError as error:
            what = f"{config.env} did not survive a short probe: {error.cause}."
            problem = Problem("--env", what, "Run the env on its own to see why.", code="env-died")
            raise ConfigError(problem) from None
        if facts.problems or not needs_several:
            return facts
        try:
            (facts,) = pool.call("try_a_second_env", makes_envs=True)
        except WorkerError:
            facts.own_process = "a second instance in one process ends that process"
    if facts.own_process or facts.instance_source == InstanceSource.CHANCE:
        _try_two_processes(config, source, evaluating, facts)
    return facts


def _new_process(config: RunConfig, source: EnvSource, evaluating: bool) -> closing[WorkerPool]:
    start_method = None
    # A fork starts in milliseconds. It is safe while nothing here has started threads.
    if sys.platform == "linux" and "torch" not in sys.modules and threading.active_count() == 1:
        start_method = "fork"
    host = ByValue(partial(Probe, config.without("callback", "policy_kwargs"), source, evaluating))
    return closing(WorkerPool([(host, range(1))], start_method, timeout=config.step_timeout))


def _make_and_reset(pool: WorkerPool) -> EnvFacts:
    (facts,) = pool.call("make", makes_envs=True)
    if not (facts.other_api or facts.unlike_agents):
        (facts,) = pool.call("reset")
    return facts


def _try_two_processes(config: RunConfig, source: EnvSource, evaluating: bool, facts: EnvFacts) -> None:
    """See whether envs in two processes can live at once, and whether they start with the same instance.

    A process for each is no help to envs that want the same port, file or licence.
    """
    next_rank = replace(config, first_rank=config.first_rank + 1)
    traces = []
    with (
        _new_process(config, source, evaluating) as first,
        _new_process(next_rank, source, evaluating) as second,
    ):
        try:
            causes = [problem.what for pool in (first, second) for problem in _make_and_reset(pool).problems]
            if not causes:
                traces = [pool.call("trace")[0] for pool in (first, second)]
        except ConfigError as error:
            causes = [problem.what for problem in error.problems]
        except WorkerError as error:
            causes = [f"{error.cause}."]
    if causes:
        if facts.own_process:
            facts.lives_alone = causes[0]
    elif None not in traces:
        start_alike = are_alike(*traces)
        if facts.instance_source == InstanceSource.SEED and not start_alike:
            facts.instance_source = InstanceSource.SEED_AND_ENV
        elif facts.instance_source == InstanceSource.CHANCE and start_alike and not source.is_vectorised:
            facts.instance_source = InstanceSource.ORDER


def _has_evaluation_env(config: RunConfig) -> bool:
    """Return whether evaluations play an env with other arguments than training's."""
    return bool(config.eval_env_kwargs or config.params.eval_env_kwargs) and config.eval_freq > 0


def _evaluation_env_fits(config: RunConfig, evaluated: EnvFacts, training: EnvFacts) -> Iterator[Problem]:
    where = config.where_eval_env_kwargs
    fix = _fix_for_other_spaces(config, evaluated, training)
    if fix:
        what = (
            f"the evaluation env has the spaces {evaluated.observation_space} and {evaluated.action_space}, "
            f"but the training env has {training.observation_space} and {training.action_space}."
        )
        yield Problem(where, what, fix, code="spaces-differ")
        return
    problems = list(evaluated.problems)
    if evaluated.mask_fault and config.algorithm.masks:
        problems.append(evaluated.mask_fault)
    for problem in problems:
        if problem.where == "--env":
            problem = replace(problem, where=where, what=f"in the evaluation env, {problem.what}")
        yield problem


def _fix_for_other_spaces(config: RunConfig, evaluated: EnvFacts, training: EnvFacts) -> str:
    """Return what to change so that one policy can play both envs, or nothing if it can already."""
    if same_shapes(evaluated, training):
        return ""
    structure = None
    with suppress(ConfigError):  # A rule reports that.
        structure = structure_of(config, training)
    if structure is None:
        return "Give both the same shapes."
    reason = structure.misfit_of(evaluated.observation_space, evaluated.action_space)
    if reason:
        return f"Only the number of items may differ, and {reason}."
    return ""
