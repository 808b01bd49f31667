"""Run the probe in a process of its own, so that a crash, a hang or global state stays there."""

import sys
import threading
from collections.abc import Iterator
from contextlib import closing, suppress
from dataclasses import replace
from functools import partial

from vecmask.backends.packing import ByValue
from vecmask.backends.shared_memory.pool import WorkerPool
from vecmask.config.plan import EnvSource, InstanceSource
from vecmask.config.run_config import RunConfig
from vecmask.envs.shapes import same_shapes
from vecmask.errors import ConfigError, Problem, WorkerError
from vecmask.preflight import structure
from vecmask.preflight.facts import EnvFacts
from vecmask.preflight.probe import Probe
from vecmask.preflight.replay import are_alike


def probe_env(config: RunConfig, source: EnvSource, is_compared: bool = False) -> EnvFacts:
    """:param is_compared: players will be compared on this env, though the config has no evaluations"""
    needs_several = is_compared or config.n_envs > 1 or config.eval_freq > 0
    facts = _probe(config, source, evaluating=False, needs_several=needs_several)
    if api := facts.other_api:
        return replace(probe_env(config, replace(source, api=api), is_compared), other_api=api)
    if facts.mask_fault and not config.algorithm.masks:  # Training will not read the mask.
        unmasked = config.with_values({"action_mask": "none"})
        return replace(probe_env(unmasked, source, is_compared), mask=facts.mask)
    if not (facts.problems or facts.mask_fault) and _has_evaluation_env(config):
        other = _probe(config, source, evaluating=True, needs_several=True)
        facts.problems += _evaluation_env_fits(config, other, facts)
        facts.notes += [note for note in other.notes if note not in facts.notes]
        facts.endings = other.endings
        facts.ignores_seed, facts.instance_source = other.ignores_seed, other.instance_source
        facts.carryover = other.carryover
        facts.shares_draws, facts.episode_seconds = other.shares_draws, other.episode_seconds
    return facts


def _has_evaluation_env(config: RunConfig) -> bool:
    """Whether evaluations play an env with other arguments than training's."""
    return bool(config.eval_env_kwargs or config.get("eval_env_kwargs")) and config.eval_freq > 0


def _evaluation_env_fits(config: RunConfig, other: EnvFacts, training: EnvFacts) -> Iterator[Problem]:
    where = config.where_eval_env_kwargs
    misfit = None if same_shapes(other, training) else "Give both the same shapes."
    with suppress(ConfigError):  # A rule reports that.
        if misfit and (table := structure.table_of(config, training)):
            reason = table.misfit_of(other.observation_space, other.action_space)
            misfit = reason and f"Only the number of items may differ, and {reason}."
    if misfit:
        what = (
            f"the evaluation env has the spaces {other.observation_space} and {other.action_space}, "
            f"but the training env has {training.observation_space} and {training.action_space}."
        )
        yield Problem(where, what, misfit)
        return
    faults = [Problem("--env", *other.mask_fault)] if other.mask_fault and config.algorithm.masks else []
    for one in (*other.problems, *faults):
        yield Problem(where, f"in the evaluation env, {one.what}", one.fix) if one.where == "--env" else one


def _process(config: RunConfig, source: EnvSource, evaluating: bool) -> closing[WorkerPool]:
    # A fork starts in milliseconds. It is safe while nothing here has started threads.
    may_fork = sys.platform == "linux" and "torch" not in sys.modules and threading.active_count() == 1
    host = ByValue(partial(Probe, config.without("callback", "policy_kwargs"), source, evaluating))
    return closing(WorkerPool([(host, range(1))], "fork" if may_fork else None, timeout=config.step_timeout))


def _begin(pool: WorkerPool) -> EnvFacts:
    (facts,) = pool.call("make", makes_envs=True)
    return facts if facts.other_api else pool.call("reset")[0]


def _probe(config: RunConfig, source: EnvSource, evaluating: bool, needs_several: bool) -> EnvFacts:
    with _process(config, source, evaluating) as pool:
        try:
            facts = _begin(pool)
            if facts.other_api or facts.problems or facts.mask_fault:
                return facts
            (facts,) = pool.call("play")
            if not (facts.problems or facts.mask_fault):
                is_evaluated = evaluating or (config.eval_freq > 0 and not _has_evaluation_env(config))
                (facts,) = pool.call("try_evaluation", is_evaluated)
        except WorkerError as error:
            what = f"{config.env} did not survive a short probe: {error.cause}."
            raise ConfigError(Problem("--env", what, "Run the env on its own to see why.")) from None
        if facts.problems or not needs_several:
            return facts
        try:
            (facts,) = pool.call("try_a_second_env", makes_envs=True)
        except WorkerError:
            facts.own_process = "a second instance in one process ends that process"
    if facts.own_process or facts.instance_source == InstanceSource.CHANCE:
        _try_new_processes(config, source, evaluating, facts)
    return facts


def _try_new_processes(config: RunConfig, source: EnvSource, evaluating: bool, facts: EnvFacts) -> None:
    """See whether envs in two processes can live at once, and whether they start with the same instance.

    A process for each is no help to envs that want the same port, file or licence.
    """
    next_rank = replace(config, first_rank=config.first_rank + 1)
    with _process(config, source, evaluating) as first, _process(next_rank, source, evaluating) as second:
        try:
            causes = [problem.what for pool in (first, second) for problem in _begin(pool).problems]
            traces = [] if causes else [pool.call("trace")[0] for pool in (first, second)]
        except ConfigError as error:
            causes = [problem.what for problem in error.problems]
        except WorkerError as error:
            causes = [f"{error.cause}."]
    if causes:
        facts.lives_alone = causes[0] if facts.own_process else ""
    elif None not in traces:
        start_alike = are_alike(*traces)
        if facts.instance_source == InstanceSource.SEED and not start_alike:
            facts.instance_source = InstanceSource.SEED_AND_ENV
        elif facts.instance_source == InstanceSource.CHANCE and start_alike and not source.is_vectorised:
            facts.instance_source = InstanceSource.ORDER
