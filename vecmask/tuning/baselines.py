"""Play the baselines once for a whole sweep or study. That is a job too, since it runs the user's code."""

from collections.abc import Sequence
from dataclasses import replace

from vecmask.config.plan import InstanceSource
from vecmask.errors import StudyError
from vecmask.evaluation.comparison import Scores
from vecmask.seeds import Stream
from vecmask.tuning.confirm import Candidate
from vecmask.tuning.driver import Driver, JobList
from vecmask.tuning.jobs import Job, Result
from vecmask.tuning.study import Study, job_for
from vecmask.tuning.sweep import Combination, PlayedByEnv


def for_sweep(combinations: Sequence[Combination], driver: Driver) -> PlayedByEnv:
    """On the instances of the runs' evaluations, and on those of their final scores."""
    envs = {}
    for combination in combinations:
        config = combination.config
        # Where envs differ from one to the next, each run must play the baselines on its own.
        can_be_shared = combination.plan.instance_source != InstanceSource.SEED_AND_ENV
        if config.get("baselines") and config.eval_freq > 0 and can_be_shared:
            envs[combination.env] = combination
    purposes = Stream.EVALUATION, Stream.HELD_OUT
    names = {f"baselines, {env}".removesuffix(", "): env for env in envs}
    jobs = {
        name: Job(replace(envs[env].config, resume=False), envs[env].facts, baselines_on=purposes)
        for name, env in names.items()
    }
    driver.run(job_list := JobList(jobs))
    for result in job_list.results.values():
        if result.status not in ("finished", "interrupted"):
            raise StudyError(f"no seed was started, since the baselines failed: {result.cause}")
    return {names[name]: result.baselines for name, result in job_list.results.items()}


def for_trial(study: Study, trial: Candidate, purpose: Stream, driver: Driver) -> dict[str, Scores]:
    """In that trial's env, which a search may have changed. If they fail, the study's results stand."""
    if not study.config.get("baselines"):
        return {}
    job = job_for(study.config, study.facts, trial.settings, study.config.seed, f"trial {trial.number}")
    config = replace(
        job.config, settings={**job.config.settings, "baselines": study.config.settings["baselines"]}
    )
    driver.run(job_list := JobList({"baselines": replace(job, config=config, baselines_on=(purpose,))}))
    result = job_list.results.get("baselines", Result("interrupted"))
    if result.cause:
        driver.table.note(f"The baselines have no scores: {result.cause}")
    return result.baselines.get(purpose, {})
