"""The order of preflight's stages."""

from collections.abc import Iterable
from dataclasses import replace
from typing import TYPE_CHECKING

from vecmask.backends.build import find_env
from vecmask.config.algorithms import ALGORITHMS
from vecmask.config.backends import is_remote, is_vectorised
from vecmask.config.entries import Entry, find_entry, for_its_policy, is_shipped
from vecmask.config.fingerprints import stamps_of
from vecmask.config.plan import EnvSource, Plan
from vecmask.config.references import LiveEnv
from vecmask.config.run_config import RunConfig
from vecmask.errors import ConfigError, Problem
from vecmask.preflight import flag_rules, rules
from vecmask.preflight import rules as evaluation
from vecmask.preflight import rules as legacy
from vecmask.preflight.carry_over import (
    with_backend_of_its_run,
    with_entry_of_its_run,
    with_spaces_of_its_model,
)
from vecmask.preflight.report import Report
from vecmask.preflight.resume import find_run
from vecmask.preflight.rollouts import with_rollouts, workers_can_act
from vecmask.runs.identity import identity_of, surveys_of

if TYPE_CHECKING:
    from vecmask.preflight.facts import EnvFacts


def preflight(
    config: RunConfig,
    *,
    strict: bool = False,
    found: Iterable[Problem] = (),
    warned: Iterable[Problem] = (),
    facts: "EnvFacts | None" = None,
) -> Report:
    """`found` and `warned` are the caller's own problems and warnings, and `facts` an earlier probe's."""
    config = with_spaces_of_its_model(with_backend_of_its_run(config.with_absolute_paths()))
    report = Report(config, list(found), warnings=list(warned), facts=facts)
    report.problems += report.apply(flag_rules.RULES)
    source = report.attempt(find_env, config)
    if config.algo not in ALGORITHMS:
        report.problems += config.invalid_settings
        return report
    _check_settings(report, source)
    report.warnings += report.apply(flag_rules.WARNINGS)
    report.looked_up = report.config
    # A misspelling should not wait for an env that is slow to start. But a rule may judge anew after it.
    plan = None
    if (
        source is not None
        and rules.env_can_be_made(report.config)
        and set(report.problems) <= set(report.apply(rules.RULES))
    ):
        plan = _check_env(report, source)
    if strict:
        remarks = report.repairs + report.warnings
        report.problems += [replace(remark, fix=f"{remark.fix} (--strict)") for remark in remarks]
    if plan is not None and not report.problems:
        repairs, warnings, notes = tuple(report.repairs), tuple(report.warnings), tuple(report.notes)
        report.plan = replace(plan, repairs=repairs, warnings=warnings, notes=notes)
    return report


def plan_to_play(config: RunConfig, strict: bool = False) -> Plan:
    """A saved run's Plan, from the same probe as a new run's, less the rules on training.

    :param strict: refuse all that the probe finds, for an env that may not be the one that the run knew
    """
    from vecmask.preflight import agents, fit, planning

    env_alone = config.without("baselines", "imitate", "metrics")
    source, facts = _probe(Report(env_alone), find_env(config), is_compared=strict)
    problems = [*facts.problems, *fit.masked_algorithm_has_a_mask(config, facts)]
    if config.n_envs > 1:
        problems += fit.envs_can_live_at_once(config, facts)
    if strict:
        problems += Report(config).apply(agents.RULES_OF_PLAY, source, facts)
    if problems and (strict or (config.algorithm.masks and facts.observation is None)):
        raise ConfigError(*problems)
    return replace(planning.make_plan(config, source, facts), warnings=tuple(facts.warnings))


def look_up(config: RunConfig) -> Report:
    """Only the static stage, whose config has the entry's settings."""
    report = Report(config, list(flag_rules.choices_are_known(config)))
    if not report.problems:
        _check_settings(report, report.attempt(find_env, config))
    return report


def entry_of(config: RunConfig, source: EnvSource | None) -> Entry:
    names = [config.env, config.env.rpartition(":")[2], source.target if source else config.env]
    is_atari = source is not None and source.is_atari
    prefix = f"{config.vec_env}/" if is_vectorised(config.vec_env) else ""
    conf_file = config.conf_file and config.locate(config.conf_file)
    entry, policy = find_entry(config.algo, names, conf_file, is_atari, prefix), config.settings.get("policy")
    return for_its_policy(entry, config.algo, policy and policy.value, config.learner == "stock")


def _check_settings(report: Report, source: EnvSource | None) -> None:
    config = report.config
    if config.entry is None and (entry := report.attempt(entry_of, config, source)):
        tuned = entry.settings
        overrides = {key: replace(new, overridden=tuned.get(key)) for key, new in config.settings.items()}
        report.config = replace(config, settings=tuned | overrides, entry=f"{entry.file}, {entry.name}")
        report.problems += entry.problems
        if config.grid_point and not report.config.invalid_settings:
            report.config = report.config.with_paths(config.grid_point, "--grid")
        report.notes += [entry.note] if entry.note else []
    report.config = with_eval_episodes(with_entry_of_its_run(report.config))
    report.repair(legacy.REPAIRS)
    report.problems += report.config.invalid_settings
    if report.config.entry is not None:
        report.problems += report.apply((*rules.RULES, workers_can_act))
        report.warnings += report.apply(rules.WARNINGS)


def with_eval_episodes(config: RunConfig) -> RunConfig:
    """The flag; else the user's own key; else one for each of their instances; else a shipped entry's."""
    if "eval_episodes" not in config.left_open or config.algo not in ALGORITHMS:
        return config
    named, listed = config.get("eval_episodes"), len(config.get("eval_options", ()))
    count = listed or named if is_shipped(config.where("eval_episodes")) else named or listed
    return replace(config, eval_episodes=count or config.eval_episodes)


def _count_slots(report: Report, agents: int) -> None:
    """The static rules took each env for one row of the rollout. Judge again."""
    for found, checks in ((report.problems, rules.RULES), (report.warnings, rules.WARNINGS)):
        outdated = report.apply(checks)
        found[:] = [problem for problem in found if problem not in outdated]
    report.config = replace(report.config, slots_per_env=agents)
    report.problems += report.apply(rules.RULES)
    report.warnings += report.apply(rules.WARNINGS)


def _probe(report: Report, source: EnvSource, is_compared: bool = False) -> "tuple[EnvSource, EnvFacts]":
    """The facts, and the source with what they add to it."""
    from vecmask.preflight.probe_process import probe_env

    facts = report.facts = report.facts or probe_env(report.config, source, is_compared)
    return replace(source, api=facts.other_api or source.api, obeys_reset_mask=facts.obeys_reset_mask), facts


def _probe_for_a_run(report: Report, source: EnvSource) -> "tuple[EnvSource, EnvFacts]":
    """As `_probe`, on the env as the caller has set it up, and noting what of it changes by itself."""
    from vecmask.preflight.imports import compare_with_a_new_process

    config, is_known = report.config, report.facts is not None
    if report.facts is None:
        surveys = surveys_of(config, source).values()
        imports = compare_with_a_new_process(surveys, config.step_timeout)
        files = {name: (path, stamps_of(path)) for survey in surveys for name, path in survey.files.items()}
    else:
        imports = report.facts.imports
    if imports.state is not None:
        live = replace(config.live_env or LiveEnv(None), module_state=imports.state)
        report.config, source = replace(config, live_env=live), replace(source, live=live)
    source, facts = _probe(report, source)
    if not is_known:
        written = {name for name, (path, stamps) in files.items() if stamps_of(path) != stamps}
        facts.imports, facts.unstable = imports, imports.volatile | imports.caches | written
        if any(survey.may_write_files for survey in surveys):
            facts.writable_files = {name: str(path) for name, (path, _) in files.items()}
    return source, facts


def _check_env(report: Report, source: EnvSource) -> Plan | None:
    report.env_is_checked = True
    # Each stage's modules load only once it is reached, so that a refusal comes early.
    from vecmask.preflight import agents, cluster, fit, imports, memory, metrics, planning, repairs, structure

    if (probed := report.attempt(_probe_for_a_run, report, source)) is None:
        return None
    source, facts = probed
    if source.shares_policy and facts.agents:
        _count_slots(report, len(facts.agents[0]))
    report.problems += report.apply(agents.RULES, source, facts)
    report.notes += facts.notes
    report.repair(repairs.REPAIRS, facts)
    if "policy" not in report.config.settings:
        report.config = report.config.with_values({"policy": fit.policy_for(report.config, facts)})
    report.problems += facts.problems + report.apply(
        (*fit.RULES, *structure.RULES, *metrics.RULES, memory.buffers_fit), facts
    )
    report.warnings += facts.warnings + report.apply((*fit.WARNINGS, *metrics.WARNINGS), facts)
    cpus = None if report.problems else report.attempt(cluster.cpus_for, report.config)
    plan = planning.make_plan(report.config, source, facts, cpus and cpus.to_plan_for)
    report.problems += cluster.workers_have_cpus(plan, cpus)
    report.problems += imports.values_reach_the_workers(plan, facts.imports)
    report.repairs += plan.repairs
    report.notes += structure.notes(report.config, facts)
    report.notes += [*metrics.notes(report.config, facts), *evaluation.notes_on_instances(plan, facts)]
    if report.problems:
        return None
    identity = identity_of(report.config, source, facts.unstable)
    plan = replace(plan, identity=identity, writable_files=facts.writable_files)
    if (plan := report.attempt(find_run, plan)) is None:
        return None
    if plan.is_finished:
        report.notes[:] = plan.notes  # The others are advice on training.
        return plan
    report.notes += plan.notes
    plan = replace(plan, notes=())
    if plan.n_workers and not is_remote(plan.vec_env):
        from vecmask.backends.shared_memory.process import warm_up

        warm_up()
    from vecmask.preflight.model_check import check_model

    if (plan := report.attempt(check_model, plan, facts)) and (
        plan := report.attempt(with_rollouts, plan, facts)
    ):
        report.notes += plan.notes
        report.config = replace(report.config, settings=plan.config.settings)
        report.warnings += plan.warnings
    return plan
