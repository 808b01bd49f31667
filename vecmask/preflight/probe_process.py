"""Run the probe in a process of its own, so that a crash, a hang or global state stays there."""

import sys
import threading
from contextlib import closing, suppress
from dataclasses import replace
from functools import partial
from typing import Any

from vecmask.backends.shared_memory.packing import ByValue
from vecmask.backends.shared_memory.pool import WorkerPool
from vecmask.config.plan import EnvSource
from vecmask.config.run_config import RunConfig
from vecmask.envs.shapes import same_shapes
from vecmask.errors import ConfigError, Problem, WorkerError
from vecmask.preflight.facts import EnvFacts
from vecmask.preflight.probe import PLAY_SECONDS, Probe


def probe_env(config: RunConfig, source: EnvSource, patience: float | None = None) -> EnvFacts | None:
    """With `patience`, in seconds, an env that is slow to answer is left untried."""
    if (facts := _probe(config, source, patience, evaluating=False)) is None:
        return None
    if api := facts.other_api:
        facts = probe_env(config, replace(source, api=api), patience)
        return facts and replace(facts, other_api=api)
    if facts.mask_fault and not config.algorithm.masks:  # Training will not read the mask.
        unmasked = probe_env(config.with_values({"action_mask": "none"}), source, patience)
        return unmasked and replace(unmasked, mask=facts.mask)
    if not facts.problems and config.eval_env_kwargs and config.eval_freq > 0:
        other = _probe(config, source, patience, evaluating=True) or facts
        facts.problems += other.problems
        if not same_shapes(other, facts):
            what = (
                f"the evaluation env has the spaces {other.observation_space} and {other.action_space}, "
                f"but the training env has {facts.observation_space} and {facts.action_space}."
            )
            facts.problems.append(Problem("--eval-env-kwargs", what, "Give both the same shapes."))
    return facts


def _probe(config: RunConfig, source: EnvSource, patience: float | None, evaluating: bool) -> EnvFacts | None:
    # A fork starts in milliseconds. It is safe while nothing here has started threads.
    may_fork = sys.platform == "linux" and "torch" not in sys.modules and threading.active_count() == 1
    host = ByValue(partial(Probe, config, source, evaluating))
    with closing(WorkerPool([(host, range(1))], "fork" if may_fork else None)) as pool:

        def call(method: str, timeout: float | None) -> Any:
            pool.send_calls(method, [()])
            return pool.gather(timeout)[0]

        facts = None
        try:
            facts = call("begin", patience)
            if facts.other_api or facts.problems or facts.mask_fault or evaluating:
                return facts
            facts = call("play", patience or (config.step_timeout and config.step_timeout + PLAY_SECONDS))
        except WorkerError as error:
            if patience is not None:
                return facts
            what = f"{config.env} did not survive a short probe: {error.cause}."
            raise ConfigError(Problem("--env", what, "Run the env on its own to see why.")) from None
        if patience is None and not facts.problems and (config.n_envs > 1 or config.eval_freq > 0):
            facts.own_process = "a second instance in one process ends that process"
            with suppress(WorkerError):
                facts.own_process = call("why_not_two", None)
        return facts
