"""Where a run's actions are picked: in the workers, or by the trainer in lockstep. The settings decide."""

from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING

from vecmask.config.algorithms import ALGORITHMS
from vecmask.config.backends import BACKENDS, is_remote
from vecmask.config.plan import Plan
from vecmask.config.references import Component, load_refs
from vecmask.config.run_config import RunConfig
from vecmask.errors import ConfigError, Problem
from vecmask.preflight.fit import normalises_observations

if TYPE_CHECKING:
    from vecmask.preflight.findings import EnvFacts


def _refusal(reason: str) -> Problem:
    return Problem("--rollouts", f"the workers cannot act by themselves: {reason}.", "Leave the flag out.")


def workers_can_act(config: RunConfig) -> Iterator[Problem]:
    if config.rollouts == "workers":
        yield from map(_refusal, _obstacles_in(config))


def _obstacles_in(config: RunConfig) -> Iterator[str]:
    """What no flag can get past."""
    if config.learner == "stock" or not config.algorithm.acts_in_workers:
        able = " and ".join(name for name, row in ALGORITHMS.items() if row.acts_in_workers)
        yield f"only our {able} can, not {config.learner_name}"
    if config.vec_env in BACKENDS and not BACKENDS[config.vec_env].has_workers:
        yield f"--vec-env {config.vec_env} has no workers"
    if config.get("vec_env_wrapper"):
        yield "a vec_env_wrapper may change each step"
    if str(config.get("action_mask")).startswith("batch:"):
        yield "a batch: mask needs each step of all the envs"
    if config.get("use_sde"):
        yield "gSDE is on"


def _differences(plan: Plan) -> Iterator[tuple[str, str]]:
    """Why workers would give another result than lockstep, and what the user accepts with the flag."""
    config = plan.config
    if plan.learner != "fused":
        yield "the policy runs in torch", "each worker loads torch"
    if normalises_observations(config) and (config.normalize_kwargs or {}).get("training", True):
        yield "observation statistics change at each step", "observation statistics are frozen for a rollout"
    for given in config.get("callback", ()):
        if getattr(load_refs(given.target) if isinstance(given, Component) else given, "reads_locals", True):
            yield "a callback may read each step", "callbacks are called after the envs have gone on"


def with_rollouts(plan: Plan, facts: "EnvFacts") -> Plan:
    """For a Plan that has its learner and its device."""
    config, differences = plan.config, dict(_differences(plan))
    obstacles = list(_obstacles_in(config))
    if not plan.device.startswith("cpu"):
        obstacles.append(f"the policy is on {plan.device}")
    if plan.env.is_vectorised:
        obstacles.append(f"{plan.vec_env} has no workers")
    if facts.masks_are_asked_for and config.algorithm.masks:
        obstacles.append("the mask is asked for by dimension")
    if config.rollouts == "workers":
        if obstacles:
            raise ConfigError(_refusal(obstacles[0]))
        reason = "; ".join(["--rollouts workers", *differences.values()])
        return replace(plan, rollouts="workers", rollouts_reason=reason)
    if config.rollouts == "lockstep":
        return _in_lockstep(plan, "--rollouts lockstep", "Leave that flag out.")
    reasons = [*obstacles, *differences]
    if not plan.n_workers:
        reasons.append("the envs run in the trainer's process")
    if not reasons:
        return replace(plan, rollouts="workers", rollouts_reason="the same result as in lockstep")
    if facts.uneven and not obstacles and plan.n_envs > 1:
        note = f"{facts.uneven}, and in lockstep every env waits for those. Try --rollouts workers."
        plan = replace(plan, notes=(*plan.notes, note))
    fix = "Unless the env's step is slow, use --vec-env subproc."
    return _in_lockstep(plan, reasons[0], fix if obstacles else "Try --rollouts workers.")


def _in_lockstep(plan: Plan, reason: str, fix: str) -> Plan:
    if is_remote(plan.vec_env):
        what = (
            f"the run is in lockstep ({reason}). So each step costs a round trip to every worker, "
            "and waits for the slowest."
        )
        plan = replace(plan, warnings=(*plan.warnings, Problem(f"--vec-env {plan.vec_env}", what, fix)))
    return replace(plan, rollouts_reason=reason)
