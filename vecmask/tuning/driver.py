"""The loop that keeps an executor busy with a source's jobs, and the interfaces that it drives."""

import math
import time
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Protocol

import torch

from vecmask.backends.cluster import Cluster, Connection, is_connected
from vecmask.config.backends import is_remote
from vecmask.config.flags import StudyConfig
from vecmask.config.plan import Plan
from vecmask.config.run_config import RunConfig
from vecmask.training.listener import Progress
from vecmask.training.signals import StopSignals
from vecmask.tuning.jobs import Evaluated, Event, Job, Result, Saved
from vecmask.tuning.local_executor import LocalExecutor
from vecmask.tuning.mirror import Files

STOP_SECONDS = 30.0
"""How long jobs have to save after a signal. A second signal ends them at once."""

_TICK_SECONDS = 0.25


@dataclass
class Row:
    """One job's line in the `TrialTable`. A trial of several seeds keeps its line from job to job.

    :param done: the share of its steps that it has trained
    """

    name: str
    settings: dict[str, object] = field(default_factory=dict)
    status: str = "running"
    done: float = 0.0
    n_seeds: int = 1
    seeds_done: int = 0
    score: float | None = None
    means: dict[str, float] = field(default_factory=dict)
    remark: str = ""
    stop_reason: str | None = None
    began: float = field(default_factory=time.monotonic)

    def end(self, result: Result) -> None:
        """Show how the job has ended. With no final score, that of its last evaluation stays."""
        self.status = result.status
        self.remark = result.cause or result.folder or ""
        if result.score is not None:
            self.score = result.score
            self.means = result.means
            self.stop_reason = result.stop_reason


class TrialTable:
    """Is told of each change in a job. The command line's subclass displays them."""

    def changed(self, row: Row) -> None:
        """Hear that a job has begun, got further or ended."""

    def note(self, text: str) -> None:
        """Hear something that the user should know."""


class JobSource:
    """Decides which jobs run, and takes their results."""

    def next_job(self) -> tuple[Row, Job] | None:
        """Return the job to start now, if there is one."""
        raise NotImplementedError

    def finished(self, row: Row, result: Result) -> None:
        """Take a job's result. A source that judges it otherwise tells the row."""
        raise NotImplementedError

    def saved(self, row: Row, files: Files) -> None:
        """Take what has changed in the folder of a job whose files are "sent"."""
        raise NotImplementedError

    def should_continue(self, row: Row, evaluated: Evaluated) -> bool:
        """Return false to prune the job."""
        return True

    def tick(self) -> None:
        """Do what is due by the clock. It is called several times a second."""

    def expects_more(self) -> bool:
        """Return whether a job may yet come up, although none is running here."""
        return False


class JobList(JobSource):
    """A fixed list of jobs. One whose worker vanishes is tried once more."""

    def __init__(self, jobs: dict[str, Job]) -> None:
        self.jobs = jobs
        self.results: dict[str, Result] = {}
        self._queue = list(jobs)

    def next_job(self) -> tuple[Row, Job] | None:
        if not self._queue:
            return None
        name = self._queue.pop(0)
        return Row(name), self.jobs[name]

    def finished(self, row: Row, result: Result) -> None:
        if result.status == "vanished" and self.may_retry(row.name):
            self._queue.append(row.name)
        self.results[row.name] = result

    def may_retry(self, name: str) -> bool:
        return name not in self.results


class Executor(Protocol):
    """Runs up to `n_jobs` jobs at a time, each under a name."""

    n_jobs: int
    shares_disk: bool

    def submit(self, name: str, job: Job) -> None:
        """Start a job."""

    def events(self, timeout: float) -> list[tuple[str, Event]]:
        """Wait for news of the jobs. Each job's last event is a `Result`, whatever became of its worker."""

    def answer(self, name: str, proceed: bool) -> None:
        """Tell a job that has sent `Evaluated` whether to go on."""

    def stop(self) -> None:
        """Ask every job to save and end."""

    def close(self) -> None:
        """End every worker, whatever it is doing."""


def open_executor(flags: StudyConfig, plan: Plan, device: str, table: TrialTable) -> Executor:
    """Open the executor of `--executor`. `device` is the flag's: on a cluster this Plan has the CPU."""
    if flags.executor == "local":
        return LocalExecutor(flags.n_jobs)
    is_on_this_machine = not (flags.ray_address or is_connected())
    connection = Connection(replace(Cluster.of(plan), address=flags.ray_address), "--executor")
    from vecmask.tuning.ray_executor import RayExecutor, Resources

    cores = plan.threads
    if not is_remote(plan.vec_env):
        cores = max(cores, plan.config.n_workers or 1)
    # Ray counts a GPU whether or not torch is built for it.
    counts_gpus = not is_on_this_machine or torch.cuda.is_available()
    return RayExecutor(connection, Resources(flags, cores, device, counts_gpus), table.note)


class Driver:
    """Runs jobs on an executor, and keeps the table up to date."""

    def __init__(self, executor: Executor, table: TrialTable, stop: StopSignals) -> None:
        self.executor = executor
        self.table = table
        self.stop = stop
        self._rows: dict[str, Row] = {}  # Of the jobs that are running.
        self._ranks: dict[str, range] = {}

    @property
    def is_stopping(self) -> bool:
        return self.stop.number is not None

    def run(self, source: JobSource) -> None:
        """Run the source's jobs until it has no more, or a signal stops them."""
        deadline = math.inf
        while time.monotonic() < deadline:
            if self.is_stopping and deadline == math.inf:
                deadline = time.monotonic() + STOP_SECONDS
                self.executor.stop()
            self._start_jobs(source)
            if not self._rows and (self.is_stopping or not source.expects_more()):
                return
            source.tick()
            for name, event in self.executor.events(_TICK_SECONDS):
                if name in self._rows:
                    self._pass_on(event, self._rows[name], source)
        for row in list(self._rows.values()):
            self._finish(row, Result("interrupted"), source)

    def run_all(self, jobs: dict[str, Job]) -> dict[str, Result]:
        """Run these jobs, and return the result of each. One that never began was interrupted."""
        job_list = JobList(jobs)
        self.run(job_list)
        return {name: job_list.results.get(name, Result("interrupted")) for name in jobs}

    def _start_jobs(self, source: JobSource) -> None:
        while not self.is_stopping and len(self._rows) < self.executor.n_jobs:
            work = source.next_job()
            if work is None:
                return
            row, job = work
            ranks = free_ranks(job.config, self._ranks.values())
            self._rows[row.name] = row
            self._ranks[row.name] = ranks
            self.executor.submit(row.name, job.with_flags(first_rank=ranks.start))
            self.table.changed(row)

    def _pass_on(self, event: Event, row: Row, source: JobSource) -> None:
        if isinstance(event, Result):
            # A signal to the whole group may end a job before the job can say why.
            if self.is_stopping and event.status in ("failed", "vanished"):
                event = Result("interrupted", folder=event.folder)
            self._finish(row, event, source)
        elif isinstance(event, Evaluated):
            row.score = event.score
            row.means = event.means
            self.executor.answer(row.name, source.should_continue(row, event))
        elif isinstance(event, Saved):
            source.saved(row, event.files)
        elif isinstance(event, Progress):
            row.done = (row.seeds_done + min(event.steps / event.total, 1)) / row.n_seeds
            self.table.changed(row)
        else:
            self.table.note(f"{row.name}: {event}")

    def _finish(self, row: Row, result: Result, source: JobSource) -> None:
        del self._rows[row.name]
        del self._ranks[row.name]
        row.end(result)
        source.finished(row, result)
        self.table.changed(row)


def free_ranks(config: RunConfig, taken: Iterable[range]) -> range:
    """Return the lowest ranks that are free for all the envs of a job."""
    first = config.first_rank
    count = config.n_training_envs + config.n_eval_envs
    for ranks in sorted(taken, key=lambda ranks: ranks.start):
        if first + count > ranks.start:
            first = max(first, ranks.stop)
    return range(first, first + count)
