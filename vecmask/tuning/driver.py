"""The loop that keeps an executor busy, and the board that shows it."""

import time
from dataclasses import dataclass, field
from typing import Any, Protocol

from vecmask.runs.callback import Progress
from vecmask.runs.signals import StopSignals
from vecmask.tuning.jobs import Evaluated, Event, Job, Result

STOP_SECONDS = 30.0
"""How long jobs have to save after a signal. A second signal ends them at once."""

_TICK_SECONDS = 0.25


class Executor(Protocol):
    n_jobs: int
    shares_disk: bool

    def submit(self, name: str, job: Job) -> None: ...

    def events(self, timeout: float) -> list[tuple[str, Event]]:
        """Each job's last event is a `Result`, whatever has become of its worker."""

    def answer(self, name: str, go_on: bool) -> None: ...

    def stop(self) -> None:
        """Ask every job to save and end."""

    def close(self) -> None: ...


@dataclass
class Row:
    name: str
    settings: dict[str, Any] = field(default_factory=dict)
    status: str = "running"
    done: float = 0.0
    score: float | None = None
    remark: str = ""
    began: float = field(default_factory=time.monotonic)


class TrialTable:
    """Hears how the jobs go. The command line shows it."""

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

    def may_go_on(self, row: Row, evaluated: Evaluated) -> bool:
        return True

    def tick(self) -> None:
        """Called several times a second."""

    def expects_more(self) -> bool:
        """Whether a job may yet come up, although none is running here."""
        return False


def drive(source: JobSource, executor: Executor, board: TrialTable, stop: StopSignals) -> None:
    running: dict[str, Row] = {}
    deadline = None

    def finish(name: str, result: Result) -> None:
        row = running.pop(name)
        row.status, row.remark = result.status, result.cause or result.folder or ""
        row.score = row.score if result.score is None else result.score
        source.finished(row, result)
        board.changed(row)

    while deadline is None or time.monotonic() < deadline:
        if stop.number is not None and deadline is None:
            deadline = time.monotonic() + STOP_SECONDS
            executor.stop()
        while stop.number is None and len(running) < executor.n_jobs and (work := source.next_job()):
            row, job = work
            running[row.name] = row
            executor.submit(row.name, job)
            board.changed(row)
        if not running and (stop.number is not None or not source.expects_more()):
            return
        source.tick()
        for name, event in executor.events(_TICK_SECONDS):
            if name not in running:
                continue
            if isinstance(event, Result):
                # A signal to the whole group may end a job before the job can say why.
                is_casualty = stop.number is not None and event.status in ("failed", "vanished")
                finish(name, Result("interrupted", folder=event.folder) if is_casualty else event)
            elif isinstance(event, Evaluated):
                running[name].score = event.mean_reward
                executor.answer(name, source.may_go_on(running[name], event))
            elif isinstance(event, Progress):
                running[name].done = min(event.steps / event.total, 1)
                board.changed(running[name])
            else:
                board.note(f"{name}: {event}")
    for name in list(running):
        finish(name, Result("interrupted"))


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
        if result.status == "vanished" and row.name not in self.results:
            self._queue.append(row.name)
        self.results[row.name] = result
