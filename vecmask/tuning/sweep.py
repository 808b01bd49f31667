"""One ordinary run for each seed, of each combination of a grid."""

import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from statistics import fmean

from vecmask.config.plan import InstanceSource, Plan
from vecmask.config.run_config import Objective, RunConfig
from vecmask.config.variations import env_of
from vecmask.errors import ConfigError, StudyError, VecmaskError, one_line
from vecmask.play.standings import standings_in
from vecmask.play.verdicts import ILLEGAL_ACTIONS
from vecmask.preflight.findings import EnvFacts, Report
from vecmask.preflight.resume import Inheritance, find_run
from vecmask.preflight.stages import with_eval_episodes
from vecmask.run.folder import RunFolder
from vecmask.run.provenance import git_state
from vecmask.run.run import Run
from vecmask.run.summary import PlayerScores
from vecmask.seeds import Stream
from vecmask.training.run_evaluator import Played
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
        assert report.plan is not None
        planned = _with_its_entry(replace(report.plan.config, resume=config.resume))
        plan = replace(report.plan, config=planned, notes=())
        return cls(label, _with_its_entry(config), plan, report.facts)

    @property
    def env(self) -> str:
        return env_of(self.config.grid_point)

    @property
    def can_share_baselines(self) -> bool:
        """Whether one play of them serves all its runs: not where envs differ from one to the next."""
        has_baselines = bool(self.config.params.baselines) and self.config.eval_freq > 0
        return has_baselines and self.plan.instance_source != InstanceSource.SEED_AND_ENV

    def earlier_run(self, seed: int, resume: bool) -> Plan:
        """Return its Plan for this seed, which names the earlier run to go on with if there is one."""
        config = replace(self.plan.config, seed=seed, resume=resume)
        return find_run(replace(self.plan, config=config), in_sweep=True)


def _with_its_entry(config: RunConfig) -> RunConfig:
    """Keep the entry of a sweep that an upgrade has interrupted, for the seeds that have not begun too."""
    return with_eval_episodes(Inheritance(config, in_sweep=True).with_entry(config))


class Sweep(JobList):
    """The jobs of a sweep.

    With `--resume`, finished runs are kept and stopped ones are resumed. A changed config is refused.
    A run whose worker vanishes goes on from its last checkpoint, until it is lost twice with no new one.

    :ivar names: each run's combination and seed
    """

    def __init__(self, combinations: Sequence[Combination], seeds: Sequence[int], driver: Driver) -> None:
        self.combinations = combinations
        self.seeds = seeds
        self._driver = driver
        self._resumed: dict[str, RunFolder] = {}
        self._lost_at: dict[str, int] = {}  # The step of each run's newest checkpoint when it was last lost.
        self._mirrors: dict[str, Mirror] = {}
        self.names: dict[str, tuple[Combination, int]] = {}
        for seed in seeds:  # Seed by seed, so that a grid that is cut short has been tried evenly.
            for combination in combinations:
                self.names[_joined(combination.label, f"seed {seed}")] = combination, seed

        templates = {combination: self._job_of(combination) for combination in combinations}
        jobs = {}
        finished = {}
        for name, (combination, seed) in self.names.items():
            plan = combination.earlier_run(seed, combination.config.resume)
            for note in plan.notes:
                driver.table.note(f"{name}: {note}")
            if plan.resume_from:
                folder = RunFolder.at(Path(plan.resume_from))
                if plan.is_finished:
                    finished[name] = _result_of(folder, combination.config.objective)
                    continue
                self._resumed[name] = folder
            jobs[name] = templates[combination].with_flags(seed=seed)
        super().__init__(jobs)
        self.results |= finished

    def _job_of(self, combination: Combination) -> Job:
        config = replace(combination.config, resume=False)
        if self._driver.executor.shares_disk:
            return Job(config, combination.facts, files="here")
        return Job(config, combination.facts, files="sent", git_state=git_state(combination.plan))

    def play_baselines(self) -> PlayedByEnv:
        """Play them once for each env, on the instances of the evaluations and of the final scores.

        That is a job too, since it runs the user's code. Each run then records these scores as its own.
        """
        purposes = Stream.EVALUATION, Stream.HELD_OUT
        jobs = {}
        envs = {}
        for combination in self.combinations:
            if combination.can_share_baselines:
                name = _joined("baselines", combination.env)
                config = replace(combination.config, resume=False)
                jobs[name] = Job(config, combination.facts, baselines_on=purposes)
                envs[name] = combination.env
        played = {}
        for name, result in self._driver.run_all(jobs).items():
            if result.status not in ("finished", "interrupted"):
                raise StudyError(f"no seed was started, since the baselines failed: {result.cause}")
            played[envs[name]] = result.baselines
        for name, job in self.jobs.items():
            combination, _ = self.names[name]
            self.jobs[name] = replace(job, scoring=Scoring(baselines=played.get(combination.env, {})))
        return played

    def next_job(self) -> tuple[Row, Job] | None:
        while True:
            work = super().next_job()
            if work is None:
                return None
            row, job = work
            try:
                return row, self._with_its_folder(row.name, job)
            except (VecmaskError, OSError) as error:
                self.finished(row, Result("failed", cause=one_line(error)))

    def _with_its_folder(self, name: str, job: Job) -> Job:
        """Point the job at the run that it resumes, and open a mirror for one that has a disk of its own."""
        config = job.config.with_absolute_paths()
        folder = self._resumed.get(name)
        if folder is None:
            if job.files == "sent":
                create = partial(RunFolder.create, config.log_folder, config.algo, config.env, config.uuid)
                self._mirrors[name] = Mirror(create)
            return job
        job = job.with_flags(resume=True, exp_id=folder.number)
        if job.files == "sent":
            self._mirrors[name] = Mirror(lambda: folder)
            self._mirrors[name].open()
            job = replace(job, resumes=(folder.path.name, files_to_resume(folder)))
        return job

    def saved(self, row: Row, files: Files) -> None:
        mirror = self._mirrors[row.name]
        was_writable = mirror.error is None
        mirror.update(files)
        if mirror.error and was_writable:
            note = f"{row.name}: {mirror.error} The driver tries again at the next checkpoint."
            self._driver.table.note(note)

    def finished(self, row: Row, result: Result) -> None:
        mirror = self._mirrors.pop(row.name, None)
        if mirror is not None:
            mirror.close()
            if mirror.error is not None:
                result = Result("failed", cause=one_line(mirror.error))
            elif mirror.folder is not None:
                result = replace(result, folder=str(mirror.folder.path))
        may_have_begun = mirror is None or result.folder is not None
        if result.status == "vanished" and may_have_begun:
            result = self._after_loss(row.name, result)
        row.end(result)
        super().finished(row, result)

    def _after_loss(self, name: str, result: Result) -> Result:
        """Find the run that the job is to go on with. One that had saved all its work has finished."""
        combination, seed = self.names[name]
        with suppress(ConfigError):  # That is about another run, so this one had not begun.
            plan = combination.earlier_run(seed, resume=True)
            if not plan.resume_from:
                return result
            folder = RunFolder.at(Path(plan.resume_from))
            if not plan.is_finished:
                self._resumed[name] = folder
            elif plan.resume_from == result.folder:
                return _result_of(folder, combination.config.objective)
        return result

    def may_retry(self, name: str) -> bool:
        steps = 0
        if name in self._resumed:
            steps = max((steps for steps, _ in self._resumed[name].checkpoints()), default=0)
        has_got_further = steps > self._lost_at.get(name, -1)
        self._lost_at[name] = steps
        return has_got_further

    def close(self) -> None:
        for mirror in self._mirrors.values():
            mirror.close()

    def results_of(self, combination: Combination) -> dict[str, Result]:
        """Return the results of a combination's runs that have ended, by name."""
        names = [name for name, (owner, _) in self.names.items() if owner is combination]
        return {name: self.results[name] for name in names if name in self.results}

    def ranking(self) -> list[Combination]:
        """Rank by the objective's mean. Those with illegal actions, or a seed with no score, come last."""

        def merit(combination: Combination) -> tuple[bool, bool, float]:
            results = self.results_of(combination).values()
            scores = [result.as_scored().score for result in results]
            merits = [combination.config.objective.sign * score for score in scores if score is not None]
            is_legal = not any(ILLEGAL_ACTIONS in result.means for result in results)
            return len(merits) == len(self.seeds), is_legal, fmean(merits or [-math.inf])

        return sorted(self.combinations, key=merit, reverse=True)


def _joined(*parts: str) -> str:
    return ", ".join(part for part in parts if part)


def _result_of(folder: RunFolder, objective: Objective) -> Result:
    """Return the result that a finished run's job would have had."""
    run = Run(folder)
    summary = run.summary()
    score = run.record.get("score")
    if "score" not in run.record and summary.scored_by == "evaluation":
        score = summary.score  # With no final score, its last evaluation stands in.
    means = {}
    if score is not None:
        means[objective.measure] = score
    held_out = run.record.get("held_out")  # Not the summary's, which is blank if config.yml is damaged.
    if held_out is not None:
        final_model = PlayerScores.of("final model", held_out["players"][0])
        means |= {measure: estimate.value for measure, estimate in final_model.measures.items()}
        if final_model.illegal_actions:
            means[ILLEGAL_ACTIONS] = final_model.illegal_actions / held_out["n_episodes"]
    return Result(
        "finished",
        score,
        folder=str(folder.path),
        means=means,
        stop_reason=run.record.get("stop_reason"),
        standings=standings_in(run.record, run.record.get("baselines", ()), objective),
    )
