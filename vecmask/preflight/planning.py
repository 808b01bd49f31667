"""From the settings and the probe's facts to a Plan: where the envs run, and which mask they carry."""

from dataclasses import replace

from vecmask.backends.cores import default_workers, share_of_cores, usable_cores
from vecmask.config.backends import BACKENDS, resets_as_one
from vecmask.config.plan import EnvSource, InstanceSource, Plan
from vecmask.config.run_config import RunConfig
from vecmask.errors import Problem
from vecmask.evaluation.comparison import FEWEST_FOR_A_VERDICT
from vecmask.preflight.facts import EnvFacts

FINAL_EPISODES = 100
_FINAL_SECONDS = 40.0
"""What a final score may take for each player, on one core."""


def make_plan(config: RunConfig, source: EnvSource, facts: EnvFacts, cpus: int | None = None) -> Plan:
    """The Plan of a new run, a trial or a saved run. Giving each env a worker is among its `repairs`.

    :param cpus: on a cluster, how many workers there is room for
    """
    if source.has_opponents and facts.was_ambiguous:  # The opponents read masks under any algorithm.
        config = config.with_values({"action_mask_format": facts.mask_format})
    shapes = tuple(tuple(map(int, part.shape or ())) for part in facts.observation_parts.values())
    plan = Plan(config, source, agents=facts.agents, own_spaces=facts.own_spaces, observation_shapes=shapes)
    named = config.get("action_mask")
    mask = named if callable(named) else facts.mask, facts.mask_format
    instance_source = facts.instance_source
    if facts.imports.draws and instance_source == InstanceSource.SEED:
        instance_source = InstanceSource.SEED_AND_ENV
    plan = replace(
        plan,
        env_mask=mask,
        has_time_limit=facts.has_time_limit,
        instance_source=instance_source,
        carryover=facts.carryover,
        shares_draws=facts.shares_draws,
        is_cooperative=bool(facts.is_cooperative),
        lives_alone=bool(facts.lives_alone),
        final_episodes=_final_episodes(config, facts),
    )
    plan = _with_evaluation_envs(_with_backend(plan, facts, cpus), cpus)
    return replace(plan, action_mask=mask[0], action_mask_format=mask[1]) if config.algorithm.masks else plan


def _final_episodes(config: RunConfig, facts: EnvFacts) -> int:
    """Return 100 where they are cheap, or else enough for a verdict where those are."""
    if config.get("final_episodes"):
        return config.get("final_episodes")
    if not (config.is_trial or config.get("eval_options")):
        for count in (FINAL_EPISODES, FEWEST_FOR_A_VERDICT):
            if count * facts.episode_seconds <= _FINAL_SECONDS:
                return max(count, config.eval_episodes)
    return config.eval_episodes


def _with_evaluation_envs(plan: Plan, cpus: int | None) -> Plan:
    """One for each worker, so that no core is idle. Envs that need a process or a rank each may be scarce."""
    config = plan.config
    if "n_eval_envs" not in config.left_open or plan.worker_per_env or config.get("rank_kwarg"):
        return plan
    if resets_as_one(plan.vec_env) and config.get("eval_options"):
        return plan  # Only a batch of one can give each episode options of its own.
    count = config.n_envs if plan.env.is_vectorised else min(plan.n_workers, cpus or usable_cores())
    return replace(plan, config=replace(config, n_eval_envs=max(min(count, config.eval_episodes), 1)))


def _with_backend(plan: Plan, facts: EnvFacts, cpus: int | None) -> Plan:
    config, named = plan.config, BACKENDS.get(plan.config.vec_env)
    if plan.env.is_vectorised:
        return replace(plan, vec_env=plan.env.api)
    n_envs = 1 if config.algorithm.population else config.n_envs
    with_workers = config.vec_env if named and named.has_workers else "subproc"
    may_choose = (named is None or named.has_workers) and config.n_workers is None and cpus is None
    may_spread = may_choose and max(n_envs, config.n_eval_envs) > 1
    if reason := facts.own_process or (facts.waits if may_spread else ""):
        fix = "Each env gets a worker process of its own, in evaluation too."
        repair = Problem("--env", f"In {config.env}, {reason}.", fix)
        return replace(plan, vec_env=with_workers, n_workers=n_envs, worker_per_env=True, repairs=(repair,))
    # A job with one core of a busy machine would only take turns with its workers.
    pays = n_envs > 1 and (config.algorithm.masks or plan.env.is_multi_agent) and share_of_cores() != 1
    is_asked = config.n_workers or config.step_timeout or config.max_restarts or config.rollouts == "workers"
    if named.has_workers if named else pays or is_asked:
        n_workers = min(config.n_workers or default_workers(n_envs, cpus), n_envs)
        return replace(plan, vec_env=with_workers, n_workers=n_workers)
    return replace(plan, vec_env=config.vec_env) if named else plan
