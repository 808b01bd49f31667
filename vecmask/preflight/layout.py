"""Decide where the envs run, and which mask they carry."""

from dataclasses import replace

from vecmask.backends.cores import default_workers, share_of_cores
from vecmask.config.plan import Plan
from vecmask.errors import Problem
from vecmask.preflight.facts import EnvFacts


def place_envs(plan: Plan, facts: EnvFacts) -> tuple[Plan, list[Problem]]:
    """The Plan with its backend, and the repair that this took, if any."""
    config = plan.config
    n_envs = 1 if config.algorithm.population else config.n_envs
    left_to_us = config.vec_env != "dummy" and config.n_workers is None
    reason = facts.own_process or (facts.waits if left_to_us and max(n_envs, config.n_eval_envs) > 1 else "")
    asked = config.vec_env == "subproc" or config.n_workers or config.step_timeout or config.max_restarts
    # A job with one core of a busy machine would only take turns with its workers.
    pays = (
        config.vec_env == "auto"
        and n_envs > 1
        and (config.algorithm.masks or plan.env.is_multi_agent)
        and share_of_cores() != 1
    )
    if plan.env.is_batch:
        plan = replace(
            plan, vec_env=plan.env.kind, env=replace(plan.env, obeys_reset_mask=facts.obeys_reset_mask)
        )
    elif reason:
        plan = replace(plan, vec_env="subproc", n_workers=n_envs, worker_per_env=True)
    elif asked or pays:
        plan = replace(
            plan, vec_env="subproc", n_workers=min(config.n_workers or default_workers(n_envs), n_envs)
        )
    if config.algorithm.masks:
        named = config.get("action_mask")
        mask_format = (
            config.get("action_mask_format", "auto") if facts.mask_format == "auto" else facts.mask_format
        )
        plan = replace(
            plan, action_mask=named if callable(named) else facts.mask, action_mask_format=mask_format
        )
    fix = "Each env gets a worker process of its own, in evaluation too."
    return plan, [Problem("--env", f"In {config.env}, {reason}.", fix)] if reason else []
