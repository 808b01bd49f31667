"""Play the baselines once for a whole sweep or study. That is a job too, since it runs the user's code."""

from collections.abc import Sequence
from dataclasses import replace

from vecmask.errors import StudyError
from vecmask.evaluation.instances import FINAL
from vecmask.evaluation.results import Measures
from vecmask.tuning.confirm import Candidate
from vecmask.tuning.driver import Driver, JobList
from vecmask.tuning.jobs import Job, Result
from vecmask.tuning.study import Study, job_for
from vecmask.tuning.sweep import Combination, Played


def for_sweep(combinations: Sequence[Combination], driver: Driver) -> Played:
    """On the instances of the runs' evaluations, and on those of their final scores."""
    envs = {one.env: one for one in combinations if one.config.get("baselines") and one.config.eval_freq > 0}
    names = {f"baselines, {env}".removesuffix(", "): env for env in envs}
    jobs = {
        name: Job(replace(envs[env].config, resume=False), envs[env].facts, baselines_on=(0, FINAL))
        for name, env in names.items()
    }
    driver.run(job_list := JobList(jobs))
    for result in job_list.results.values():
        if result.status not in ("finished", "interrupted"):
            raise StudyError(f"no seed was started, since the baselines failed: {result.cause}")
    return {names[name]: result.baselines for name, result in job_list.results.items()}


def for_trial(study: Study, trial: Candidate, held_out: int, driver: Driver) -> dict[str, Measures]:
    """In that trial's env, which a search may have changed. If they fail, the study's results stand."""
    if not study.config.get("baselines"):
        return {}
    job = job_for(study.config, study.facts, trial.settings, study.config.seed, f"trial {trial.number}")
    config = replace(
        job.config, settings={**job.config.settings, "baselines": study.config.settings["baselines"]}
    )
    driver.run(job_list := JobList({"baselines": replace(job, config=config, baselines_on=(held_out,))}))
    result = job_list.results.get("baselines", Result("interrupted"))
    if result.cause:
        driver.table.note(f"The baselines have no scores: {result.cause}")
    return result.baselines.get(held_out, {})
