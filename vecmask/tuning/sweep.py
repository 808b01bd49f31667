"""One ordinary run for each seed, of each combination of a grid."""

import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from statistics import fmean

from vecmask.config.plan import Plan
from vecmask.config.run_config import REWARD, Objective, RunConfig
from vecmask.config.search import env_of
from vecmask.errors import ConfigError, VecmaskError, one_line
from vecmask.evaluation.comparison import ILLEGAL_ACTIONS, score_of
from vecmask.preflight.carry_over import with_entry_of_its_run
from vecmask.preflight.facts import EnvFacts
from vecmask.preflight.report import Report
from vecmask.preflight.resume import find_run
from vecmask.preflight.stages import with_eval_episodes
from vecmask.runs.damage import read_evaluations
from vecmask.runs.evaluation import Played
from vecmask.runs.folder import RunFolder
from vecmask.runs.provenance import git_state
from vecmask.runs.record import read_record
from vecmask.training.trainer import Scoring
from vecmask.tuning.driver import Driver, JobList, Row
from vecmask.tuning.jobs import Job, Result
from vecmask.tuning.mirror import Files, Mirror, files_to_resume

PlayedByEnv = Mapping[str, Played]
"""The baselines' scores, for each env that a grid has."""


@dataclass(frozen=True, eq=False)
class Combination:
    """One point of the grid. A sweep over seeds alone has one, with no label.

    :param config: what its jobs get
    :param plan: what preflight has made of that here, which earlier runs are held against
    """

    label: str
    config: RunConfig
    plan: Plan
    facts: EnvFacts | None

    @classmethod
    def of(cls, label: str, config: RunConfig, report: Report) -> "Combination":
        """A sweep that an upgrade has interrupted keeps its entry, for the seeds that have not begun too."""
        assert report.plan is not None
        own, planned = (
            with_eval_episodes(with_entry_of_its_run(one, in_sweep=True))
            for one in (config, replace(report.plan.config, resume=config.resume))
        )
        return cls(label, own, replace(report.plan, config=planned, notes=()), report.facts)

    @property
    def env(self) -> str:
        return env_of(self.config.grid_point)

    def earlier_run(self, seed: int, resume: bool) -> Plan:
        return find_run(replace(self.plan, config=replace(self.plan.config, seed=seed, resume=resume)), True)


class Sweep(JobList):
    """With `--resume`, finished runs are kept and stopped ones are resumed. A changed config is refused.

    A run whose worker vanishes goes on from its last checkpoint, until it is lost twice with no new one.
    """

    def __init__(self, combinations: Sequence[Combination], seeds: Sequence[int], driver: Driver) -> None:
        self.combinations, self.seeds, self._note = combinations, seeds, driver.table.note
        # Seed by seed, so that a grid that is cut short has been tried evenly.
        self.names = {
            ", ".join(filter(None, [one.label, f"seed {seed}"])): (one, seed)
            for seed in seeds
            for one in combinations
        }
        self._resumed: dict[str, RunFolder] = {}
        self._lost_at: dict[str, int] = {}
        """The step of each run's newest checkpoint when it was last lost."""
        self._mirrors: dict[str, Mirror] = {}
        jobs, done = {}, {}
        files = "here" if driver.executor.shares_disk else "sent"
        commits = {one: git_state(one.plan) for one in combinations if files == "sent"}
        for name, (one, seed) in self.names.items():
            plan = one.earlier_run(seed, one.config.resume)
            for note in plan.notes:
                self._note(f"{name}: {note}")
            if plan.is_finished and plan.resume_from:
                done[name] = _result_of(RunFolder.at(Path(plan.resume_from)), one.config.objective)
                continue
            if plan.resume_from:
                self._resumed[name] = RunFolder.at(Path(plan.resume_from))
            config = replace(one.config, seed=seed, resume=False)
            jobs[name] = Job(config, one.facts, files, git_state=commits.get(one))
        super().__init__(jobs)
        self.results |= done

    def share(self, played: PlayedByEnv) -> None:
        """Each run records these as its own, and does not play them."""
        for name, job in self.jobs.items():
            self.jobs[name] = replace(job, scoring=Scoring(baselines=played.get(self.names[name][0].env, {})))

    def next_job(self) -> tuple[Row, Job] | None:
        while work := super().next_job():
            row, job = work
            try:
                return row, self._with_its_folder(row.name, job)
            except (VecmaskError, OSError) as error:
                self.finished(row, Result("failed", cause=one_line(error)))
        return None

    def _with_its_folder(self, name: str, job: Job) -> Job:
        config, folder = job.config.with_absolute_paths(), self._resumed.get(name)
        if folder is not None:
            job = replace(job, config=replace(job.config, resume=True, exp_id=folder.number))
        if job.files == "here":
            return job
        create = partial(RunFolder.create, config.log_folder, config.algo, config.env, config.uuid)
        mirror = self._mirrors[name] = Mirror(lambda: folder or create())
        return replace(job, resumes=(folder.path.name, files_to_resume(mirror.open()))) if folder else job

    def saved(self, row: Row, files: Files) -> None:
        mirror = self._mirrors[row.name]
        was_writable = mirror.error is None
        mirror.update(files)
        if mirror.error and was_writable:
            self._note(f"{row.name}: {mirror.error} The driver tries again at the next checkpoint.")

    def finished(self, row: Row, result: Result) -> None:
        if mirror := self._mirrors.pop(row.name, None):
            mirror.close()
            result = replace(result, folder=str(mirror.folder.path) if mirror.folder else None)
            if mirror.error:
                result = Result("failed", cause=one_line(mirror.error))
        if result.status == "vanished" and (result.folder or mirror is None):
            result = self._after_loss(row.name, result)
        row.status, row.remark = result.status, result.cause or result.folder or ""
        super().finished(row, result)

    def _after_loss(self, name: str, result: Result) -> Result:
        """Find the run that the job is to go on with. One that had saved all its work has finished."""
        combination, seed = self.names[name]
        with suppress(ConfigError):  # That is about another run, so this one had not begun.
            plan = combination.earlier_run(seed, resume=True)
            folder = RunFolder.at(Path(plan.resume_from)) if plan.resume_from else None
            if folder and not plan.is_finished:
                self._resumed[name] = folder
            elif folder and plan.resume_from == result.folder:
                return _result_of(folder, combination.config.objective)
        return result

    def may_retry(self, name: str) -> bool:
        checkpoints = self._resumed[name].checkpoints() if name in self._resumed else []
        before, self._lost_at[name] = self._lost_at.get(name, -1), checkpoints[0][0] if checkpoints else 0
        return self._lost_at[name] > before

    def close(self) -> None:
        for mirror in self._mirrors.values():
            mirror.close()

    def results_of(self, combination: Combination) -> dict[str, Result]:
        """Of those that have ended, by name."""
        names = [name for name, (one, _) in self.names.items() if one is combination]
        return {name: self.results[name] for name in names if name in self.results}

    def ranking(self) -> list[Combination]:
        """By the mean of the objective. Those with illegal actions, or a seed with no score, come last."""

        def merit(combination: Combination) -> tuple[bool, bool, float]:
            results = self.results_of(combination).values()
            scores = [result.as_scored().score for result in results]
            known = [combination.config.objective.sign * score for score in scores if score is not None]
            is_legal = not any(ILLEGAL_ACTIONS in result.means for result in results)
            return len(known) == len(self.seeds), is_legal, fmean(known) if known else -math.inf

        return sorted(self.combinations, key=merit, reverse=True)


def _result_of(folder: RunFolder, objective: Objective) -> Result:
    """A run of 0.1.0 that was started alone has no final score, so its last evaluation stands in."""
    record = read_record(folder) or {}
    score, means = record.get("score"), {}
    if "held_out" in record:
        final = record["held_out"]["players"][0]
        means = {REWARD: final["mean_reward"], **final["metrics"]}
        if final.get("illegal_actions"):
            means[ILLEGAL_ACTIONS] = final["illegal_actions"] / record["held_out"]["n_episodes"]
    elif "score" not in record and folder.evaluations.exists():
        score = score_of({REWARD: read_evaluations(folder.evaluations)["results"][-1]}, objective)
    known = {name: mean for name, mean in ({objective.measure: score} | means).items() if mean is not None}
    return Result(
        "finished", score, folder=str(folder.path), means=known, stop_reason=record.get("stop_reason")
    )
