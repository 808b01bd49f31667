"""Run jobs in processes on this machine, each with its share of the cores."""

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
from vecmask.backends.shared_memory.process import cause_of_exit
from vecmask.backends.shared_memory.worker import init_worker
from vecmask.training.signals import StopSignals

if TYPE_CHECKING:
    from vecmask.tuning.jobs import Event, Job

_MOST_HANDLES = 60
"""Windows waits on at most 63 handles at a time, of which Python takes some."""

_POLL_SECONDS = 0.005


class _JobProcess:
    """A process that runs job after job, so that torch is loaded once."""

    def __init__(self, cores: int) -> None:
        # Not by a fork server: a signal to the group would end that, and hide what becomes of this process.
        context = multiprocessing.get_context("spawn")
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

    def end(self) -> int:
        self.process.kill()
        self.process.join()
        code = self.process.exitcode or 0
        for resource in (self.pipe, self.stop_pipe, self.process):
            resource.close()
        return code


class LocalExecutor:
    shares_disk = True

    def __init__(self, n_jobs: int) -> None:
        self.n_jobs = usable_cores() if n_jobs == -1 else n_jobs
        self._cores = max(1, usable_cores() // self.n_jobs)
        self._idle: list[_JobProcess] = []
        self._busy: dict[str, _JobProcess] = {}

    def submit(self, name: str, job: "Job") -> None:
        while self._idle and not self._idle[-1].process.is_alive():
            self._idle.pop().end()
        self._busy[name] = self._idle.pop() if self._idle else _JobProcess(self._cores)
        self._busy[name].send(job)

    def events(self, timeout: float) -> "list[tuple[str, Event]]":
        from vecmask.tuning.jobs import Result

        ends = [end for worker in self._busy.values() for end in (worker.pipe, worker.process.sentinel)]
        wait_for_any(ends, timeout)
        found: list[tuple[str, Event]] = []
        for name, worker in list(self._busy.items()):
            try:
                if worker.pipe.poll():
                    event = worker.pipe.recv()
                elif worker.process.is_alive():
                    continue
                else:
                    raise EOFError
            except (EOFError, OSError):
                worker.process.join(1)
                code = self._busy.pop(name).end()
                # SIGKILL comes from outside, and need not come again. A crash would.
                status = "vanished" if code == -getattr(signal, "SIGKILL", 9) else "failed"
                found.append((name, Result(status, cause=f"its process {cause_of_exit(code)}")))
                continue
            if isinstance(event, Result) and event.status == "interrupted":
                self._busy.pop(name).end()
            elif isinstance(event, Result):
                self._idle.append(self._busy.pop(name))
            found.append((name, event))
        return found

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
        self._idle, self._busy = [], {}


def wait_for_any(ends: Sequence[Any], timeout: float) -> None:
    """Wait until one of these pipes or process sentinels is ready, however many they are."""
    groups = [ends[first : first + _MOST_HANDLES] for first in range(0, len(ends), _MOST_HANDLES)]
    if len(groups) == 1:
        connection.wait(ends, timeout)
        return
    deadline = time.monotonic() + timeout
    while not any(connection.wait(group, 0) for group in groups) and time.monotonic() < deadline:
        time.sleep(_POLL_SECONDS if groups else timeout)


def _serve(pipe: Connection, stop_pipe: Connection, cores: int, environ: dict[str, str]) -> None:
    init_worker(environ)
    take_share(cores)
    # Imported late, so that torch starts with this job's share of threads.
    from vecmask.tuning.jobs import Evaluated, run_job

    def send(event: "Event") -> bool:
        pipe.send(event)
        return pipe.recv() if isinstance(event, Evaluated) else True

    cap_threads(cores)
    gc.freeze()  # The collection after each job need not walk through torch.
    with StopSignals() as stop:
        threading.Thread(target=_stop_on, args=(stop_pipe, stop), daemon=True).start()
        while job := pickle.loads(pipe.recv_bytes()):
            pipe.send(run_job(job, send, stop))


def _stop_on(stop_pipe: Connection, stop: StopSignals) -> None:
    connection.wait([stop_pipe])
    stop.request(signal.SIGTERM)
