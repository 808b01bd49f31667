"""What the Plan says of who picks the actions. `Conditions` decides, from what the settings tell."""

from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING

from vecmask.backends.rollouts import Conditions
from vecmask.config.algorithms import ALGORITHMS
from vecmask.config.backends import BACKENDS, is_remote
from vecmask.config.plan import Plan
from vecmask.config.references import Component, load_refs
from vecmask.config.run_config import RunConfig
from vecmask.errors import ConfigError, Problem
from vecmask.preflight.fit import normalises_observations

if TYPE_CHECKING:
    from vecmask.preflight.findings import EnvFacts


def workers_can_act(config: RunConfig) -> Iterator[Problem]:
    """Yield what rules out `--rollouts workers` before any env is made."""
    if config.rollouts == "workers":
        conditions = Conditions(list(_obstacles_in(config)), uses_sde=_uses_sde(config))
        yield from map(_refusal, conditions.obstacles())


def with_rollouts(plan: Plan, facts: "EnvFacts") -> Plan:
    """Return a Plan that has its learner and its device, with who acts and why."""
    choice = plan.config.rollouts
    conditions = _conditions_of(plan, facts)
    reason = conditions.reason_for_lockstep(choice)
    if choice == "workers":
        if reason:
            raise ConfigError(_refusal(reason))
        accepted = ["--rollouts workers", *conditions.differences().values()]
        return replace(plan, rollouts="workers", rollouts_reason="; ".join(accepted))
    if reason is None and plan.n_workers:
        return replace(plan, rollouts="workers", rollouts_reason="the same result as in lockstep")

    reason = reason or "the envs run in the trainer's process"  # The flag would give them workers.
    if choice == "lockstep":
        return _in_lockstep(plan, reason, "Leave that flag out.")
    if conditions.obstacles():
        return _in_lockstep(plan, reason, "Unless the env's step is slow, use --vec-env subproc.")
    if facts.uneven and plan.n_envs > 1:
        note = f"{facts.uneven}, and in lockstep every env waits for those. Try --rollouts workers."
        plan = replace(plan, notes=(*plan.notes, note))
    return _in_lockstep(plan, reason, "Try --rollouts workers.")


def _conditions_of(plan: Plan, facts: "EnvFacts") -> Conditions:
    config = plan.config
    obstacles = list(_obstacles_in(config))
    if plan.env.is_vectorised:
        obstacles.append(f"{plan.vec_env} has no workers")
    if facts.masks_are_asked_for and config.algorithm.masks:
        obstacles.append("the mask is asked for by dimension")
    updates_statistics = (config.normalize_kwargs or {}).get("training", True)
    return Conditions(
        stack_obstacles=obstacles,
        uses_sde=_uses_sde(config),
        device=plan.device,
        runs_in_torch=plan.learner != "fused",
        has_running_statistics=normalises_observations(config) and updates_statistics,
        callback_reads_steps=any(map(_reads_steps, config.params.callback)),
    )


def _obstacles_in(config: RunConfig) -> Iterator[str]:
    if config.learner == "stock" or not config.algorithm.acts_in_workers:
        able = " and ".join(name for name, row in ALGORITHMS.items() if row.acts_in_workers)
        yield f"only our {able} can, not {config.learner_name}"
    if config.vec_env in BACKENDS and not BACKENDS[config.vec_env].has_workers:
        yield f"--vec-env {config.vec_env} has no workers"
    if config.params.vec_env_wrapper:
        yield "a vec_env_wrapper may change each step"
    if str(config.params.action_mask).startswith("batch:"):
        yield "a batch: mask needs each step of all the envs"


def _uses_sde(config: RunConfig) -> bool:
    return bool(config.hyperparams.get("use_sde"))


def _reads_steps(callback: object) -> bool:
    """A user's callback is not built yet, so its class must tell."""
    if isinstance(callback, Component):
        callback = load_refs(callback.target)
    return getattr(callback, "reads_locals", True)


def _refusal(reason: str) -> Problem:
    what = f"the workers cannot act by themselves: {reason}."
    return Problem("--rollouts", what, "Leave the flag out.", code="workers-cannot-act")


def _in_lockstep(plan: Plan, reason: str, fix: str) -> Plan:
    if is_remote(plan.vec_env):
        what = (
            f"the run is in lockstep ({reason}). So each step costs a round trip to every worker, "
            "and waits for the slowest."
        )
        warning = Problem(f"--vec-env {plan.vec_env}", what, fix, code="remote-lockstep")
        plan = replace(plan, warnings=(*plan.warnings, warning))
    return replace(plan, rollouts_reason=reason)
