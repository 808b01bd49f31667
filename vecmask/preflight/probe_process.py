"""Run the probe in a process of its own, so that a crash, a hang or global state stays there."""

import sys
import threading
from collections.abc import Iterator
from contextlib import closing, suppress
from dataclasses import replace
from functools import partial

from vecmask.backends.packing import ByValue
from vecmask.backends.shared_memory.pool import WorkerPool
from vecmask.config.plan import EnvSource
from vecmask.config.run_config import RunConfig
from vecmask.envs.shapes import same_shapes
from vecmask.errors import ConfigError, Problem, WorkerError
from vecmask.preflight import structure
from vecmask.preflight.facts import EnvFacts
from vecmask.preflight.probe import Probe


def probe_env(config: RunConfig, source: EnvSource) -> EnvFacts:
    facts = _probe(config, source, evaluating=False)
    if api := facts.other_api:
        return replace(probe_env(config, replace(source, api=api)), other_api=api)
    if facts.mask_fault and not config.algorithm.masks:  # Training will not read the mask.
        return replace(probe_env(config.with_values({"action_mask": "none"}), source), mask=facts.mask)
    if not (facts.problems or facts.mask_fault) and _has_evaluation_env(config):
        other = _probe(config, source, evaluating=True)
        facts.problems += _evaluation_env_fits(config, other, facts)
        facts.notes += [note for note in other.notes if note not in facts.notes]
        facts.endings = other.endings
        facts.ignores_seed, facts.follows_global_seed = other.ignores_seed, other.follows_global_seed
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
    host = ByValue(partial(Probe, config.without("callback"), source, evaluating))
    return closing(WorkerPool([(host, range(1))], "fork" if may_fork else None, timeout=config.step_timeout))


def _begin(pool: WorkerPool) -> EnvFacts:
    (facts,) = pool.call("make", makes_envs=True)
    return facts if facts.other_api else pool.call("reset")[0]


def _probe(config: RunConfig, source: EnvSource, evaluating: bool) -> EnvFacts:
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
        if not (facts.problems or evaluating) and (config.n_envs > 1 or config.eval_freq > 0):
            facts.own_process = "a second instance in one process ends that process"
            with suppress(WorkerError):
                (facts.own_process,) = pool.call("why_not_two", makes_envs=True)
    if facts.own_process:
        facts.problems += _two_processes_work(config, source)
    return facts


def _two_processes_work(config: RunConfig, source: EnvSource) -> Iterator[Problem]:
    """A process for each is no help to envs that want the same port, file or licence."""
    next_rank = replace(config, first_rank=config.first_rank + 1)
    with _process(config, source, False) as first, _process(next_rank, source, False) as second:
        try:
            causes = [problem.what for pool in (first, second) for problem in _begin(pool).problems]
        except ConfigError as error:
            causes = [problem.what for problem in error.problems]
        except WorkerError as error:
            causes = [f"{error.cause}."]
    fix = (
        "If each needs a port or a folder of its own, set rank_kwarg to the argument that should get "
        "its index. Or run one alone: --eval-freq -1 -params n_envs:1"
    )
    for cause in causes[:1]:
        yield Problem("--env", f"two instances cannot live at once, even in two processes: {cause}", fix)
