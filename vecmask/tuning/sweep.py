"""One ordinary run for each seed."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from vecmask.config.objective import REWARD, Objective
from vecmask.config.plan import Plan
from vecmask.config.run_config import RunConfig
from vecmask.errors import VecmaskError, one_line, without_passwords
from vecmask.evaluation.comparison import score_of
from vecmask.evaluation.results import Measures
from vecmask.experiment import Scoring
from vecmask.preflight.facts import EnvFacts
from vecmask.preflight.resume import find_run
from vecmask.runs.damage import read_evaluations
from vecmask.runs.folder import RunFolder
from vecmask.runs.record import Record, identity, resumable_runs, started_from
from vecmask.tuning.driver import JobList, Row
from vecmask.tuning.jobs import Job, Result


class Sweep(JobList):
    """A job for each seed. With `--resume`, finished seeds are kept and stopped ones are resumed."""

    def __init__(
        self, seeds: Sequence[int], config: RunConfig, plan: Plan, facts: EnvFacts | None, shares_disk: bool
    ) -> None:
        self._config = config
        newest = {record["seed"]: (folder, record) for folder, record in reversed(resumable_runs(config))}
        jobs, done = {}, {}
        for seed in seeds:
            folder, record = newest.get(seed, (None, {"status": None}))
            as_planned = replace(plan.config, seed=seed, resume=True)
            # Other baselines are no reason to train a seed again.
            then, now = without_passwords(record.get("config") or {}), identity(as_planned)
            is_same = then | {"baselines": None} == now | {"baselines": None}
            is_same &= started_from(record, as_planned.trained_agent)
            if folder and record["status"] == "finished" and is_same:
                done[f"seed {seed}"] = _result_of(folder, record, config.objective)
                continue
            resumes = shares_disk and record["status"] not in (None, "finished")
            if resumes:
                find_run(replace(plan, config=as_planned))  # Refuses a changed config before anything starts.
            job = Job(replace(config, seed=seed, resume=resumes), facts, "here" if shares_disk else "sent")
            jobs[f"seed {seed}"] = job
        super().__init__(jobs)
        self.results |= done

    def share(self, baselines: Mapping[int, dict[str, Measures]]) -> None:
        """Each run records these as its own, and does not play them."""
        self.jobs = {
            name: replace(job, scoring=Scoring(baselines=baselines)) for name, job in self.jobs.items()
        }

    def finished(self, row: Row, result: Result) -> None:
        config, job = self._config, self.jobs[row.name]
        if result.files:
            try:
                folder = RunFolder.create(config.log_folder, config.algo, config.env, config.uuid).path
                result.unpack(folder)
                result = replace(result, folder=str(folder), files={})
                row.remark = row.remark or str(folder)
            except (VecmaskError, OSError) as error:
                result = Result("failed", cause=one_line(error))
                row.status, row.remark = result.status, result.cause
        if result.status == "vanished" and job.files == "here":
            records = (record for _, record in resumable_runs(replace(config, resume=True)))
            began = any(one.get("seed") == job.config.seed and one["status"] == "running" for one in records)
            self.jobs[row.name] = replace(job, config=replace(job.config, resume=began))
        super().finished(row, result)


def _result_of(folder: RunFolder, record: Record, objective: Objective) -> Result:
    """A run of 0.1.0 that was started alone has no final score, so its last evaluation stands in."""
    score, means = record.get("score"), {}
    if "held_out" in record:
        final = record["held_out"]["players"][0]
        means = {REWARD: final["mean_reward"], **final["metrics"]}
    elif "score" not in record and folder.evaluations.exists():
        score = score_of({REWARD: read_evaluations(folder.evaluations)["results"][-1]}, objective)
    known = {name: mean for name, mean in ({objective.measure: score} | means).items() if mean is not None}
    return Result(
        "finished", score, folder=str(folder.path), means=known, stop_reason=record.get("stop_reason")
    )
