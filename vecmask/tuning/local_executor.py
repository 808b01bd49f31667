"""Run jobs in processes on this machine, each with its share of the cores.

A job's process imports this module before it limits its threads, so nothing here loads torch at import.
"""

import gc
import multiprocessing
import os
import pickle
import signal
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from multiprocessing import connection
from multiprocessing.connection import Connection
from typing import TYPE_CHECKING, Any

import cloudpickle

from vecmask.backends.cores import cap_threads, take_share, usable_cores
from vecmask.backends.processes import cause_of_exit, init_worker
from vecmask.training.signals import StopSignals

if TYPE_CHECKING:
    from vecmask.tuning.jobs import Event, Job

_MOST_HANDLES = 60
"""Windows waits on at most 63 handles at a time, of which Python takes some."""

_POLL_SECONDS = 0.005

START_METHOD = "spawn"
"""Not a fork server: a signal to the group would end that, and hide what becomes of a job's process."""


class LocalExecutor:
    """The `Executor` of `--executor local`."""

    shares_disk = True

    def __init__(self, n_jobs: int) -> None:
        self.n_jobs = usable_cores() if n_jobs == -1 else n_jobs
        self._cores = max(1, usable_cores() // self.n_jobs)
        self._idle: list[_JobProcess] = []
        self._busy: dict[str, _JobProcess] = {}

    def submit(self, name: str, job: "Job") -> None:
        while self._idle and not self._idle[-1].process.is_alive():
            self._idle.pop().end()
        worker = self._idle.pop() if self._idle else _JobProcess(self._cores)
        self._busy[name] = worker
        worker.send(job)

    def events(self, timeout: float) -> "list[tuple[str, Event]]":
        ends = [end for worker in self._busy.values() for end in (worker.pipe, worker.process.sentinel)]
        wait_for_any(ends, timeout)
        events = [(name, self._next_event(name)) for name in list(self._busy)]
        return [(name, event) for name, event in events if event is not None]

    def _next_event(self, name: str) -> "Event | None":
        """Return a job's next event, if it has one. After its last, its process is free or ended."""
        from vecmask.tuning.jobs import Result

        worker = self._busy[name]
        try:
            event = worker.receive()
        except (EOFError, OSError):
            del self._busy[name]
            worker.process.join(1)
            code = worker.end()
            # SIGKILL comes from outside, and need not come again. A crash would.
            was_killed = code == -getattr(signal, "SIGKILL", 9)
            return Result("vanished" if was_killed else "failed", cause=f"its process {cause_of_exit(code)}")
        if isinstance(event, Result):
            del self._busy[name]
            if event.status == "interrupted":  # It has had a signal, which would stop its next job too.
                worker.end()
            else:
                self._idle.append(worker)
        return event

    def answer(self, name: str, proceed: bool) -> None:
        self._busy[name].send(proceed)

    def stop(self) -> None:
        # Not by a signal: after one to the whole group it would be the second, which ends a process unsaved.
        for worker in self._busy.values():
            with suppress(OSError):
                worker.stop_pipe.send(None)

    def close(self) -> None:
        for worker in self._idle:
            worker.send(None)
        for worker in self._idle:
            worker.process.join(2)
        for worker in (*self._idle, *self._busy.values()):
            worker.end()
        self._idle.clear()
        self._busy.clear()


def wait_for_any(ends: Sequence[Any], timeout: float) -> None:
    """Wait until one of these pipes or process sentinels is ready, however many they are."""
    if not ends:
        time.sleep(timeout)
        return
    if len(ends) <= _MOST_HANDLES:
        connection.wait(ends, timeout)
        return
    groups = [ends[first : first + _MOST_HANDLES] for first in range(0, len(ends), _MOST_HANDLES)]
    deadline = time.monotonic() + timeout
    while not any(connection.wait(group, 0) for group in groups) and time.monotonic() < deadline:
        time.sleep(_POLL_SECONDS)


class _JobProcess:
    """A process that runs job after job, so that torch is loaded once."""

    def __init__(self, cores: int) -> None:
        context: Any = multiprocessing.get_context(START_METHOD)
        self.pipe, child_pipe = context.Pipe()
        child_stop, self.stop_pipe = context.Pipe(duplex=False)
        args = child_pipe, child_stop, cores, dict(os.environ)
        self.process = context.Process(target=_serve, args=args, daemon=True)
        self.process.start()
        child_pipe.close()
        child_stop.close()

    def send(self, message: object) -> None:
        with suppress(OSError):  # Its death is noticed when its answer is awaited.
            self.pipe.send_bytes(cloudpickle.dumps(message))

    def receive(self) -> "Event | None":
        """Return an event that is waiting, if there is one. Raise EOFError if the process has died."""
        if self.pipe.poll():
            return self.pipe.recv()
        if not self.process.is_alive():
            raise EOFError
        return None

    def end(self) -> int:
        """Kill the process, and return its exit code."""
        self.process.kill()
        self.process.join()
        code = self.process.exitcode or 0
        for resource in (self.pipe, self.stop_pipe, self.process):
            resource.close()
        return code


def _serve(pipe: Connection, stop_pipe: Connection, cores: int, environ: dict[str, str]) -> None:
    """Run jobs, in a `_JobProcess`, until None comes in place of one."""
    init_worker(environ)
    take_share(cores)
    gc.set_threshold(50_000)  # As a command does: loading torch makes many objects and little garbage.
    # Imported late, so that torch starts with this job's share of threads.
    from vecmask.tuning.jobs import Evaluated, run_job

    def send(event: "Event") -> bool:
        pipe.send(event)
        if isinstance(event, Evaluated):
            return pipe.recv()
        return True

    cap_threads(cores)
    gc.freeze()  # The collection after each job need not walk through torch.
    with StopSignals() as stop:
        threading.Thread(target=_stop_on, args=(stop_pipe, stop), daemon=True).start()
        while True:
            job = pickle.loads(pipe.recv_bytes())
            if job is None:
                return
            pipe.send(run_job(job, send, stop))
            gc.collect()  # A model is a cycle. It is freed while the driver draws the next job.


def _stop_on(stop_pipe: Connection, stop: StopSignals) -> None:
    connection.wait([stop_pipe])
    stop.request(signal.SIGTERM)
