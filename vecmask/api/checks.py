"""Preflight for a whole request: a run, each combination of a grid, or a study."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, Literal

from vecmask.backends.cluster import is_connected
from vecmask.config.backends import resets_as_one
from vecmask.config.differences import labels
from vecmask.config.flags import StudyConfig
from vecmask.config.plan import Plan
from vecmask.config.references import as_json
from vecmask.config.request import Request
from vecmask.config.run_config import RunConfig
from vecmask.config.variations import combinations, env_of
from vecmask.errors import ConfigError, Problem
from vecmask.preflight.findings import EnvFacts, Report
from vecmask.preflight.flag_rules import jobs_have_an_env_each, study_problems
from vecmask.preflight.planner import address_is_used, jobs_leave_cpus
from vecmask.preflight.resume import Inheritance, notes_on_namesakes
from vecmask.preflight.stages import look_up, preflight


@dataclass(frozen=True)
class Checked:
    """A request, and preflight's report on each combination of its grid. With no grid there is one."""

    request: Request
    reports: dict[str, Report]

    @property
    def first(self) -> Report:
        return next(iter(self.reports.values()))

    def found(self, kind: Literal["problems", "repairs", "warnings"]) -> list[Problem]:
        """Return the remarks of this kind. One that not all combinations have names the first that has it."""
        labels_by_problem: dict[Problem, list[str]] = {}
        for label, report in self.reports.items():
            for problem in getattr(report, kind):
                labels_by_problem.setdefault(problem, []).append(label)
        problems = []
        for problem, affected in labels_by_problem.items():
            if set(affected) != set(self.reports):
                problem = replace(problem, what=f"with {affected[0]}: {problem.what}")
            problems.append(problem)
        return problems

    @property
    def plan(self) -> Plan:
        """The first Plan, with the remarks on all of them. Raises the problems, if there are any."""
        problems = self.found("problems")
        if problems:
            raise ConfigError(*problems)
        assert self.first.plan is not None
        return replace(
            self.first.plan,
            repairs=tuple(self.found("repairs")),
            warnings=tuple(self.found("warnings")),
            notes=tuple(dict.fromkeys(note for report in self.reports.values() for note in report.notes)),
        )

    def as_json(self) -> dict[str, Any]:
        whole = Report(
            self.first.config, self.found("problems"), self.found("repairs"), self.found("warnings")
        )
        if not whole.problems:
            whole.plan = self.plan
        result = whole.as_json()
        if self.request.study.grid:
            result["grid"] = [
                {"settings": as_json(report.config.grid_point), **report.as_json()}
                for report in self.reports.values()
            ]
        return result

    def configs_of_jobs(self) -> Iterator[RunConfig]:
        """Yield each combination as it was asked for, with its entry's settings. Each job repairs its own."""
        for report in self.reports.values():
            assert report.looked_up is not None
            yield replace(
                self.request.config,
                settings=report.looked_up.settings,
                entry=report.looked_up.entry,
                eval_episodes=report.looked_up.eval_episodes,
                grid_point=report.looked_up.grid_point,
                live_env=report.config.live_env,
            )


def check(request: Request) -> Checked:
    """Run preflight on each combination that the request asks for."""
    config = request.config
    study = request.study
    problems = [*request.problems, *study_problems(study, config)]
    warnings: list[Problem] = []
    if not problems:
        config, warnings = _with_stored_settings(config, study, request.dry_run)
    warnings += address_is_used(config.ray_address)
    facts_by_env: dict[str, EnvFacts | None] = {}

    def check_each(config: RunConfig) -> dict[str, Report]:
        points = combinations(_as_checked_here(config, study), study.grid)
        reports = {}
        for label, point in zip(labels([point.grid_point for point in points]), points, strict=True):
            env = env_of(point.grid_point)
            facts = facts_by_env.get(env)
            report = preflight(point, strict=request.strict, found=problems, warned=warnings, facts=facts)
            facts_by_env[env] = report.facts
            if report.plan is not None:
                report.problems += jobs_have_an_env_each(report.plan, study)
                report.problems += report.attempt(list, jobs_leave_cpus(report.plan, study)) or []
            reports[label] = report
        return reports

    reports = check_each(config)
    alike = _scored_alike(config, [report.plan for report in reports.values() if report.plan is not None])
    if alike is not config:
        config = alike
        reports = check_each(config)
    last = list(reports.values())[-1]
    if last.plan is not None and not study.optimize_hyperparameters:
        last.notes += notes_on_namesakes(replace(last.plan.config, resume=config.resume, seed=config.seed))
    return Checked(replace(request, config=config), reports)


def _scored_alike(config: RunConfig, plans: list[Plan]) -> RunConfig:
    """Return the config with whatever of a grid's evaluations would otherwise follow the varied settings."""
    settings: dict[str, object] = {}
    n_episodes = {plan.config.eval_episodes for plan in plans}
    if len(n_episodes) > 1:
        settings["eval_episodes"] = max(n_episodes)
    if len({plan.final_episodes for plan in plans}) > 1:
        settings["final_episodes"] = max(min(plan.final_episodes for plan in plans), *n_episodes)
    if len({plan.opponents(evaluating=True) for plan in plans}) > 1:
        # None of those that they train against, which would favour its own run.
        settings["eval_opponent"] = "self" if plans[0].is_cooperative else "random"
    if settings:
        config = config.with_values(settings, "--grid")
    n_envs = {plan.config.n_eval_envs for plan in plans}
    if len(n_envs) > 1 and resets_as_one(plans[0].vec_env):
        left_open = tuple(name for name in config.left_open if name != "n_eval_envs")
        config = replace(config, n_eval_envs=min(n_envs), left_open=left_open)
    return config


def _with_stored_settings(
    config: RunConfig, study: StudyConfig, dry_run: bool
) -> tuple[RunConfig, list[Problem]]:
    """Return the config with the backend of a resumed study or sweep, and the settings of `--trial-id`.

    The warnings say where it is not as the trial's was.
    """
    if study.is_sweep:
        config = Inheritance(config, in_sweep=True).with_backend(config)
    may_resume = study.optimize_hyperparameters and (study.study_name or config.resume) and not dry_run
    if study.trial_id is None and not may_resume:
        return config, []
    from vecmask.tuning import conditions, space, storage

    try:
        stored = storage.stored_study(study, config)
    except ConfigError:
        if study.trial_id is None:
            return config, []  # It is about to be made.
        raise
    if config.vec_env == "auto":
        config = replace(config, vec_env=stored.user_attrs.get("vec_env", "auto"))
    if study.trial_id is None:
        return config, []
    # As in the zoo, a trial's settings go over the entry's, and `-params` over both.
    trial = storage.stored_trial(stored, study.trial_id)
    report = look_up(config)
    if report.problems:
        return config, []
    pinned = space.pinned(report.config)
    settings = space.settings_of(trial, report.config)
    warnings = list(conditions.departures(stored, report.config, settings))
    settings = {path: value for path, value in settings.items() if path not in pinned}
    return report.config.with_paths(settings, f"trial {trial.number}"), warnings


def _as_checked_here(config: RunConfig, study: StudyConfig) -> RunConfig:
    """Return the config for this process's preflight, which in a study or a sweep stands in for the jobs'."""
    if study.optimize_hyperparameters:
        config = replace(config, eval_freq=1, is_trial=True)
    if study.runs_jobs:
        config = replace(config, resume=False)
    if study.executor == "ray" and (study.ray_address or is_connected()):
        config = replace(config, device="cpu")  # The nodes may have a GPU that this machine lacks.
    return config
