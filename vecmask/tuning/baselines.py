"""Play the baselines once for a whole sweep or study. That is a job too, since it runs the user's code."""

from dataclasses import replace

from vecmask.config.run_config import RunConfig
from vecmask.errors import StudyError
from vecmask.evaluation.instances import FINAL
from vecmask.evaluation.results import Measures
from vecmask.preflight.facts import EnvFacts
from vecmask.tuning.confirm import Candidate
from vecmask.tuning.driver import Driver, JobList
from vecmask.tuning.jobs import Job, Result
from vecmask.tuning.study import Study, job_for


def for_sweep(config: RunConfig, facts: EnvFacts | None, driver: Driver) -> dict[int, dict[str, Measures]]:
    """On the instances of the seeds' evaluations, and on those of their final scores."""
    if not config.get("baselines") or config.eval_freq <= 0:
        return {}
    result = _play(Job(config, facts, baselines_on=(0, FINAL)), driver)
    if result.status not in ("finished", "interrupted"):
        raise StudyError(f"no seed was started, since the baselines failed: {result.cause}")
    return result.baselines


def for_trial(study: Study, trial: Candidate, held_out: int, driver: Driver) -> dict[str, Measures]:
    """In that trial's env, which a search may have changed. If they fail, the study's results stand."""
    if not study.config.get("baselines"):
        return {}
    job = job_for(study.config, study.facts, trial.settings, study.config.seed, f"trial {trial.number}")
    config = replace(
        job.config, settings={**job.config.settings, "baselines": study.config.settings["baselines"]}
    )
    result = _play(replace(job, config=config, baselines_on=(held_out,)), driver)
    if result.cause:
        driver.table.note(f"The baselines have no scores: {result.cause}")
    return result.baselines.get(held_out, {})


def _play(job: Job, driver: Driver) -> Result:
    driver.run(jobs := JobList({"baselines": job}))
    return jobs.results.get("baselines", Result("interrupted"))
