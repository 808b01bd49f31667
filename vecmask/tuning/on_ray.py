"""Run jobs as Ray tasks. No disk is shared: code goes out with the runtime env, and files come back."""

import pickle
import signal
import threading
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import ray

from vecmask.backends.cluster.connection import Connection, with_import_hint
from vecmask.backends.cores import take_share
from vecmask.errors import StudyError, one_line
from vecmask.training.signals import StopSignals
from vecmask.tuning.jobs import NEEDS_GPU, Evaluated, Event, Job, Result, run_job
from vecmask.tuning.resources import Resources

_POLL_SECONDS = 0.05
_STOP_POLL_SECONDS = 0.5
_WORKER_LOST = (
    ray.exceptions.WorkerCrashedError,
    ray.exceptions.NodeDiedError,
    ray.exceptions.LocalRayletDiedError,
    ray.exceptions.ObjectLostError,
    ray.exceptions.OutOfMemoryError,
)


def _mailbox_class() -> type:
    """The actor that relays events. A local class is pickled by value, so its process loads no torch."""

    class Mailbox:
        def __init__(self) -> None:
            self.events: list[tuple[str, bytes]] = []
            self.answers: dict[str, bool] = {}
            self.begun: set[str] = set()
            self.stopped = False

        def begin(self, task: str) -> bool:
            self.begun.add(task)
            return not self.stopped

        def post(self, name: str, event: bytes) -> None:
            self.events.append((name, event))

        def collect(self) -> list[tuple[str, bytes]]:
            events, self.events = self.events, []
            return events

        def answer(self, name: str, proceed: bool) -> None:
            self.answers[name] = proceed

        def take_answer(self, name: str) -> bool | None:
            return self.answers.pop(name, None)

        def stop(self) -> set[str]:
            self.stopped = True
            return self.begun

        def is_stopped(self) -> bool:
            return self.stopped

    return Mailbox


def _call(method: Any, *args: object) -> Any:
    """Not by `ray.get`: while a task waits in that, Ray lends its CPUs to another."""
    return method.remote(*args).future().result()


def _task(name: str, job: Job, mailbox: Any, cores: int) -> Result:
    def send(event: Event) -> bool:
        _call(mailbox.post, name, pickle.dumps(event))
        if not isinstance(event, Evaluated):
            return True
        while (proceed := _call(mailbox.take_answer, name)) is None:
            time.sleep(_POLL_SECONDS)
        return proceed

    def stop_when_asked() -> None:
        while not has_ended.wait(_STOP_POLL_SECONDS):
            if _call(mailbox.is_stopped):
                stop.request(signal.SIGTERM)

    if not _call(mailbox.begin, ray.get_runtime_context().get_task_id()):
        return Result("interrupted")
    take_share(cores)
    has_ended = threading.Event()
    with StopSignals() as stop:
        threading.Thread(target=stop_when_asked, daemon=True).start()
        try:
            return run_job(job, send, stop)
        finally:
            has_ended.set()


def nodes() -> list[dict[str, float]]:
    """The resources of each node that is alive."""
    return [node["Resources"] for node in ray.nodes() if node["Alive"]]


class RayExecutor:
    shares_disk = False

    def __init__(self, connection: Connection, resources: Resources, note: Callable[[str], None]) -> None:
        self._connection, self._resources, self._note = connection, resources, note
        self.n_jobs = resources.n_jobs(nodes())
        on_the_head = {"node:__internal_head__": 0.001}
        self._mailbox: Any = ray.remote(num_cpus=0, resources=on_the_head)(_mailbox_class()).remote()
        self._running: dict[ray.ObjectRef, tuple[str, Job]] = {}
        self._notes: set[str] = set()
        self._is_stopping = False

    def submit(self, name: str, job: Job, needs_gpu: bool = False) -> None:
        request = self._resources.request(job, nodes(), needs_gpu)
        if request.note and request.note not in self._notes:
            self._notes.add(request.note)
            self._note(request.note)
        # The driver tries a lost job again, from its last checkpoint. Ray would start it anew.
        # Not by `options`: only a function that is defined with a GPU frees it by ending its worker.
        task = ray.remote(num_cpus=request.cpus, num_gpus=request.gpus, max_retries=0)(_task)
        ref = task.options(name=name).remote(name, request.job, self._mailbox, request.cpus)
        self._running[ref] = name, job

    def events(self, timeout: float) -> list[tuple[str, Event]]:
        if not self._running:
            time.sleep(timeout)
            return []
        done, _ = ray.wait(list(self._running), timeout=min(timeout, 2 * _POLL_SECONDS))
        found = [(name, pickle.loads(event)) for name, event in self._ask(self._mailbox.collect)]
        for task in done:
            (name, job), result = self._running.pop(task), _result_of(task)
            if result.status == NEEDS_GPU and not self._is_stopping:
                self.submit(name, job, needs_gpu=True)
                continue
            if result.status == NEEDS_GPU:
                result = Result("interrupted")
            elif result.status == "interrupted" and not self._is_stopping:
                result = replace(result, status="vanished", cause="its Ray worker was told to end")
            found.append((name, replace(result, cause=with_import_hint(result.cause))))
        return found

    def _ask(self, method: Any) -> Any:
        try:
            return ray.get(method.remote())
        except ray.exceptions.RayError as error:
            raise StudyError(f"Ray's head node has gone: {one_line(error)[:300]}") from None

    def answer(self, name: str, proceed: bool) -> None:
        self._mailbox.answer.remote(name, proceed)

    def stop(self) -> None:
        self._is_stopping = True
        begun = self._ask(self._mailbox.stop)
        for task in self._running:
            if task.task_id().hex() not in begun:
                ray.cancel(task)

    def close(self) -> None:
        """A Ray of the caller's stays up, and must be left with nothing of ours."""
        try:
            for task in self._running:
                ray.cancel(task, force=True)
            ray.kill(self._mailbox)
        finally:
            self._connection.close()


def _result_of(task: ray.ObjectRef) -> Result:
    try:
        return ray.get(task)
    except ray.exceptions.TaskCancelledError:
        return Result("interrupted")
    except _WORKER_LOST as error:
        return Result("vanished", cause=f"its Ray worker was lost ({type(error).__name__})")
    except ray.exceptions.RayError as error:
        return Result("failed", cause=one_line(getattr(error, "cause", error))[:500], details=str(error))
