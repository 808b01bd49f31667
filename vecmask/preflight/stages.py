"""Preflight's stages, in their order: from cheap to expensive, so that a mistake is refused early.

1. The flags, and the settings of the env's entry: `flag_rules.py` and `rules.py`.
2. The probe plays the real env in another process: `probe.py`. It gives the `EnvFacts` of `findings.py`.
3. The settings are held to those facts, and repaired where that is safe: `fit.py`, `structure.py` and
   `group_rules.py`.
4. The Plan says where the envs run, if the machine has room for them: `planner.py`.
5. `--resume` finds its run: `resume.py`.
6. The model is built and updated once: `model_check.py`, the only stage that loads torch. With the learner
   known, `planner.py` says who picks the actions.
"""

from collections.abc import Iterable
from dataclasses import replace

from vecmask.backends.factory import find_env
from vecmask.backends.processes import warm_up
from vecmask.config.algorithms import ALGORITHMS
from vecmask.config.backends import is_remote, is_vectorised
from vecmask.config.entries import Entry, find_entry, for_its_policy, is_shipped
from vecmask.config.fingerprints import stamps_of
from vecmask.config.plan import EnvSource, Plan
from vecmask.config.references import LiveEnv
from vecmask.config.run_config import RunConfig
from vecmask.errors import ConfigError, Problem
from vecmask.preflight import fit, flag_rules, game_rules, group_rules, planner, rules, structure
from vecmask.preflight.findings import EnvFacts, ImportFacts, Report
from vecmask.preflight.imports import compare_with_a_new_process, values_reach_the_workers
from vecmask.preflight.probe import probe_env, try_test_instances
from vecmask.preflight.resume import Inheritance, find_run
from vecmask.run.identity import identity_of, surveys_of


def preflight(
    config: RunConfig,
    *,
    strict: bool = False,
    found: Iterable[Problem] = (),
    warned: Iterable[Problem] = (),
    facts: EnvFacts | None = None,
) -> Report:
    """Run all the stages for a run that is to be trained.

    :param strict: count each repair and warning as a problem
    :param found: the problems that the caller has found already
    :param warned: the caller's warnings
    :param facts: those of an earlier probe of the same env, which is then not probed again
    """
    config = config.with_absolute_paths()
    inherited = Inheritance(config)
    config = inherited.with_spaces(inherited.with_backend(config))
    report = Report(config, list(found), warnings=list(warned), facts=facts)
    report.problems += report.apply(flag_rules.RULES)
    source = report.attempt(find_env, config)
    if config.algo not in ALGORITHMS:
        report.problems += config.invalid_settings
        return report
    _check_settings(report, source, inherited)
    report.warnings += report.apply(flag_rules.WARNINGS)
    report.looked_up = report.config

    plan = None
    if source is not None and _is_worth_probing(report):
        plan = _check_with_the_env(report, source, inherited)

    if strict:
        for remark in report.repairs + report.warnings:
            report.problems.append(replace(remark, fix=f"{remark.fix} (--strict)"))
    if plan is not None and not report.problems:
        report.plan = replace(
            plan, repairs=tuple(report.repairs), warnings=tuple(report.warnings), notes=tuple(report.notes)
        )
    return report


def _is_worth_probing(report: Report) -> bool:
    """A misspelling should not wait for an env that is slow to start. But a rule may judge anew after it."""
    only_rules_object = set(report.problems) <= set(report.apply(rules.RULES))
    return only_rules_object and rules.env_can_be_made(report.config)


def _check_with_the_env(report: Report, source: EnvSource, inherited: Inheritance) -> Plan | None:
    """Run the stages from the probe on. Return None once one of them has found a problem."""
    report.env_is_checked = True
    facts = report.facts
    if facts is None or (facts.whole_episodes is None and group_rules.may_be_used(report.config)):
        facts = report.attempt(_probe, report, source)
    if facts is not None and not inherited.has_a_run:  # A run keeps its teams, or its lack of any.
        facts = _settle_teams(report, source, facts)
    if facts is None:
        return None
    if facts.unlike_agents:
        report.problems.append(facts.unlike_agents)
        return None
    report.facts = facts
    source = _with_facts(_share_module_state(report, source, facts.imports), facts)

    critic_reason = _settle_groups(report, source, facts)
    _check_fit(report, source, facts)
    plan = replace(_lay_out(report, source, facts), critic_reason=critic_reason)
    if report.config.params.test_instances and report.config.eval_freq > 0 and not report.problems:
        report.warnings += report.attempt(try_test_instances, report.config, source, facts) or []
    if report.problems:
        return None

    identity = identity_of(report.config, source, facts.unstable)
    resumed = report.attempt(find_run, replace(plan, identity=identity, writable_files=facts.writable_files))
    if resumed is None:
        return None
    if resumed.is_finished:
        report.notes = list(resumed.notes)  # The others are advice on training.
        return resumed
    report.notes += resumed.notes

    return report.attempt(_check_learner, report, replace(resumed, notes=()), facts)


def plan_to_play(config: RunConfig, strict: bool = False) -> Plan:
    """Return a saved run's Plan, from the same probe as a new run's, less the rules on training.

    :param strict: refuse all that the probe finds, for an env that may not be the one that the run knew
    """
    source = find_env(config)
    unplayed = ("baselines", "imitate", "metrics", "group_size")
    facts = probe_env(config.without(*unplayed), source, is_compared=strict)
    found = game_rules.with_found_teams(config, facts, has_one_policy=True)
    if found is not None:
        config = found[0]
        facts = probe_env(config.without(*unplayed), source, is_compared=strict)
    if facts.unlike_agents:
        raise ConfigError(facts.unlike_agents)
    source = _with_facts(source, facts)
    problems = [*facts.problems, *fit.masked_algorithm_has_a_mask(config, facts)]
    if config.n_envs > 1:
        problems += fit.envs_can_live_at_once(config, facts)
    if strict:
        problems += Report(config).apply(fit.RULES_OF_PLAY, source, facts)
        problems += game_rules.rivals_are_scored_apart(config, facts)
    mask_is_unknown = config.algorithm.masks and facts.observation is None
    if problems and (strict or mask_is_unknown):
        raise ConfigError(*problems)
    return replace(planner.make_plan(config, source, facts), warnings=tuple(facts.warnings))


# 1. The settings


def look_up(config: RunConfig) -> Report:
    """Run only the check of the settings. The report's config then has those of the env's entry."""
    report = Report(config, list(flag_rules.choices_are_known(config)))
    if not report.problems:
        _check_settings(report, report.attempt(find_env, config), Inheritance(config))
    return report


def _check_settings(report: Report, source: EnvSource | None, inherited: Inheritance) -> None:
    if report.config.entry is None:
        entry = report.attempt(entry_of, report.config, source)
        if entry is not None:
            _add_entry(report, entry)
    config = inherited.with_entry(report.config)
    config = inherited.with_teams(config)
    config = inherited.with_groups(config)
    report.config = with_eval_episodes(config)
    report.repair(rules.REPAIRS)
    report.problems += report.config.invalid_settings
    if report.config.entry is not None:
        report.problems += report.apply((*rules.RULES, planner.workers_can_act))
        report.warnings += report.apply(rules.WARNINGS)


def entry_of(config: RunConfig, source: EnvSource | None) -> Entry:
    """Return the entry for this env and this policy, from `-conf` or from the shipped files."""
    names = [config.env, config.env.rpartition(":")[2]]
    names.append(source.target if source else config.env)
    is_atari = source is not None and source.is_atari
    prefix = ""
    if is_vectorised(config.vec_env):
        prefix = f"{config.vec_env}/"
    conf_file = config.conf_file
    if conf_file:
        conf_file = config.locate(conf_file)
    entry = find_entry(config.algo, names, conf_file, is_atari, prefix)
    policy = None
    if "policy" in config.settings:
        policy = config.settings["policy"].value
    return for_its_policy(entry, config.algo, policy, config.learner == "stock")


def _add_entry(report: Report, entry: Entry) -> None:
    """Put the entry's settings below those that flags have given, and a grid's values over both."""
    settings = dict(entry.settings)
    for key, override in report.config.settings.items():
        settings[key] = replace(override, overridden=entry.settings.get(key))
    config = replace(report.config, settings=settings, entry=f"{entry.file}, {entry.name}")
    if config.grid_point and not config.invalid_settings:
        config = config.with_paths(config.grid_point, "--grid")
    report.config = config
    report.problems += entry.problems
    if entry.note:
        report.notes.append(entry.note)


def with_eval_episodes(config: RunConfig) -> RunConfig:
    """Return the config with the number of episodes in an evaluation.

    The flag goes first, then the user's own key, then one for each of their instances, then a shipped entry.
    """
    if "eval_episodes" not in config.left_open or config.algo not in ALGORITHMS:
        return config
    by_key = config.params.eval_episodes
    n_instances = len(config.params.eval_options)
    if by_key and not is_shipped(config.where("eval_episodes")):
        return replace(config, eval_episodes=by_key)
    return replace(config, eval_episodes=n_instances or by_key or config.eval_episodes)


# 2. The probe


def _probe(report: Report, source: EnvSource) -> EnvFacts:
    """Probe the env as the caller has set it up, and note what of its code and files changes by itself."""
    surveys = surveys_of(report.config, source).values()
    imports = compare_with_a_new_process(surveys, report.config.step_timeout)
    files = {name: path for survey in surveys for name, path in survey.files.items()}
    stamps = {name: stamps_of(path) for name, path in files.items()}

    source = _share_module_state(report, source, imports)
    facts = probe_env(report.config, source)

    written = {name for name, path in files.items() if stamps_of(path) != stamps[name]}
    facts.imports = imports
    facts.unstable = imports.volatile | imports.caches | written
    if any(survey.may_write_files for survey in surveys):
        facts.writable_files = {name: str(path) for name, path in files.items()}
    return facts


def _share_module_state(report: Report, source: EnvSource, imports: ImportFacts) -> EnvSource:
    """Have the config and the source carry what the caller has set in its modules. Return that source."""
    if imports.state is None:
        return source
    live = replace(report.config.live_env or LiveEnv(None), module_state=imports.state)
    report.config = replace(report.config, live_env=live)
    return replace(source, live=live)


def _with_facts(source: EnvSource, facts: EnvFacts) -> EnvSource:
    return replace(source, api=facts.other_api or source.api, obeys_reset_mask=facts.obeys_reset_mask)


# 3. The fit


def _settle_teams(report: Report, source: EnvSource, facts: EnvFacts) -> EnvFacts | None:
    """Find the teams, for the run's trials and seeds too. They change the spaces, so the probe runs again."""
    assert report.looked_up is not None
    found = game_rules.with_found_teams(
        report.config, facts, has_one_policy=bool(report.config.trained_agent)
    )
    if found is not None:
        report.config, remark = found
        report.repairs.append(remark)
        report.looked_up = replace(report.looked_up, settings=report.config.settings)
        with_teams = report.attempt(_probe, report, source)
        if with_teams is None:
            return None
        facts = with_teams
    report.problems += game_rules.rivals_are_scored_apart(report.config, facts)
    return facts


def _settle_groups(report: Report, source: EnvSource, facts: EnvFacts) -> str:
    """Settle `group_size`, for the run's trials and seeds too. Return why `auto` has come to a critic."""
    assert report.looked_up is not None
    outdated = report.apply((*rules.SLOT_RULES, *rules.SLOT_WARNINGS))
    report.config, reason = group_rules.settled(report.config, source, facts)
    report.looked_up = replace(report.looked_up, settings=report.config.settings)
    if report.config.group_size:  # A round has any length, so its minibatches are cut to fit.
        report.withdraw(outdated)
    report.problems += group_rules.problems(report.config, source, facts)
    report.warnings += group_rules.warnings(report.config, facts)
    return reason


def _check_fit(report: Report, source: EnvSource, facts: EnvFacts) -> None:
    if facts.slots_per_env > 1:
        _judge_again_with_agents(report, facts.slots_per_env)
    report.problems += report.apply(fit.AGENT_RULES, source, facts)
    report.notes += facts.notes
    report.repair(
        (*fit.REPAIRS, structure.with_what_positions_show, planner.allocate_only_what_is_filled), facts
    )
    if "policy" not in report.config.settings:
        report.config = report.config.with_values({"policy": fit.policy_for(report.config, facts)})
    report.problems += facts.problems
    report.problems += report.apply((*fit.RULES, *structure.RULES, *fit.METRIC_RULES), facts)
    report.warnings += facts.warnings
    report.warnings += report.apply(fit.WARNINGS, facts)
    report.notes += structure.notes(report.config, facts)
    report.notes += fit.notes_on_metrics(report.config, facts)


def _judge_again_with_agents(report: Report, slots_per_env: int) -> None:
    """The rules on the settings took each env for one row of the rollout, and each agent has one."""
    report.withdraw(report.apply((*rules.SLOT_RULES, *rules.SLOT_WARNINGS)))
    report.problems += report.apply(rules.SLOT_RULES, slots_per_env)
    report.warnings += report.apply(rules.SLOT_WARNINGS, slots_per_env)


# 4. The Plan


def _lay_out(report: Report, source: EnvSource, facts: EnvFacts) -> Plan:
    report.problems += planner.buffers_fit(report.config, facts)
    cpus = None
    if not report.problems:
        cpus = report.attempt(planner.cpus_for, report.config)
    plan = planner.make_plan(report.config, source, facts, cpus.to_plan_for if cpus else None)
    report.problems += planner.workers_have_cpus(plan, cpus)
    report.problems += values_reach_the_workers(plan, facts.imports)
    report.repairs += plan.repairs
    report.notes += rules.notes_on_instances(plan, facts)
    return plan


# 6. The learner


def _check_learner(report: Report, plan: Plan, facts: EnvFacts) -> Plan:
    if plan.n_workers and not is_remote(plan.vec_env):
        warm_up()  # The workers' server starts while torch loads.
    from vecmask.preflight.model_check import check_model

    plan = planner.with_rollouts(check_model(plan, facts), facts)
    report.config = replace(report.config, settings=plan.config.settings)
    report.notes += plan.notes
    report.warnings += plan.warnings
    return plan
