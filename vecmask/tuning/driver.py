"""The loop that keeps an executor busy, and the interfaces that it drives."""

import time
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Protocol

from vecmask.config.run_config import RunConfig
from vecmask.training.listener import Progress
from vecmask.training.signals import StopSignals
from vecmask.tuning.jobs import Evaluated, Event, Job, Result, Saved
from vecmask.tuning.mirror import Files

STOP_SECONDS = 30.0
"""How long jobs have to save after a signal. A second signal ends them at once."""

_TICK_SECONDS = 0.25


class Executor(Protocol):
    """Runs up to `n_jobs` jobs at a time, each under a name."""

    n_jobs: int
    shares_disk: bool

    def submit(self, name: str, job: Job) -> None: ...

    def events(self, timeout: float) -> list[tuple[str, Event]]:
        """Each job's last event is a `Result`, whatever has become of its worker."""

    def answer(self, name: str, proceed: bool) -> None: ...

    def stop(self) -> None:
        """Ask every job to save and end."""

    def close(self) -> None: ...


@dataclass
class Row:
    """One job's line in the `TrialTable`. `done` is the share of its steps that it has trained."""

    name: str
    settings: dict[str, object] = field(default_factory=dict)
    status: str = "running"
    done: float = 0.0
    score: float | None = None
    means: dict[str, float] = field(default_factory=dict)
    remark: str = ""
    stop_reason: str | None = None
    began: float = field(default_factory=time.monotonic)


class TrialTable:
    """Is told of each change in a job. The command line's subclass displays them."""

    def changed(self, row: Row) -> None:
        pass

    def note(self, text: str) -> None:
        pass


class JobSource:
    """Decides which jobs run, and takes their results."""

    def next_job(self) -> tuple[Row, Job] | None:
        raise NotImplementedError

    def finished(self, row: Row, result: Result) -> None:
        raise NotImplementedError

    def saved(self, row: Row, files: Files) -> None:
        """For a job whose files are "sent"."""
        raise NotImplementedError

    def should_continue(self, row: Row, evaluated: Evaluated) -> bool:
        return True

    def tick(self) -> None:
        """Called several times a second."""

    def expects_more(self) -> bool:
        """Whether a job may yet come up, although none is running here."""
        return False


@dataclass
class Driver:
    executor: Executor
    table: TrialTable
    stop: StopSignals

    def run(self, source: JobSource) -> None:
        """Run the source's jobs until it has no more, or a signal stops them."""
        executor, table, stop = self.executor, self.table, self.stop
        running: dict[str, Row] = {}
        ranks: dict[str, range] = {}
        deadline = None

        def finish(name: str, result: Result) -> None:
            row = running.pop(name)
            del ranks[name]
            row.status, row.remark = result.status, result.cause or result.folder or ""
            if result.score is not None:
                row.score, row.means, row.stop_reason = result.score, result.means, result.stop_reason
            source.finished(row, result)
            table.changed(row)

        while deadline is None or time.monotonic() < deadline:
            if stop.number is not None and deadline is None:
                deadline = time.monotonic() + STOP_SECONDS
                executor.stop()
            while stop.number is None and len(running) < executor.n_jobs and (work := source.next_job()):
                row, job = work
                running[row.name] = row
                ranks[row.name] = free_ranks(job.config, ranks.values())
                config = replace(job.config, first_rank=ranks[row.name].start)
                executor.submit(row.name, replace(job, config=config))
                table.changed(row)
            if not running and (stop.number is not None or not source.expects_more()):
                return
            source.tick()
            for name, event in executor.events(_TICK_SECONDS):
                if name not in running:
                    continue
                if isinstance(event, Result):
                    # A signal to the whole group may end a job before the job can say why.
                    was_signalled = stop.number is not None and event.status in ("failed", "vanished")
                    finish(name, Result("interrupted", folder=event.folder) if was_signalled else event)
                elif isinstance(event, Evaluated):
                    running[name].score, running[name].means = event.score, event.means
                    executor.answer(name, source.should_continue(running[name], event))
                elif isinstance(event, Saved):
                    source.saved(running[name], event.files)
                elif isinstance(event, Progress):
                    running[name].done = min(event.steps / event.total, 1)
                    table.changed(running[name])
                else:
                    table.note(f"{name}: {event}")
        for name in list(running):
            finish(name, Result("interrupted"))


def free_ranks(config: RunConfig, taken: Iterable[range]) -> range:
    """The lowest ranks that are free for all the envs of a job."""
    first, count = config.first_rank, config.n_training_envs + config.n_eval_envs
    for ranks in sorted(taken, key=lambda ranks: ranks.start):
        if first + count > ranks.start:
            first = max(first, ranks.stop)
    return range(first, first + count)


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
