"""Run jobs as Ray tasks. No disk is shared: code goes out with the runtime env, and files come back."""

import gc
import pickle
import signal
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import ray

from vecmask.backends.cluster import Connection, with_import_hint
from vecmask.backends.cores import take_share
from vecmask.config.flags import StudyConfig
from vecmask.errors import StudyError, one_line
from vecmask.training.signals import StopSignals
from vecmask.tuning.jobs import NEEDS_GPU, Evaluated, Event, Job, Result, run_job

_POLL_SECONDS = 0.05
_STOP_POLL_SECONDS = 0.5
_WORKER_LOST = (
    ray.exceptions.WorkerCrashedError,
    ray.exceptions.NodeDiedError,
    ray.exceptions.LocalRayletDiedError,
    ray.exceptions.ObjectLostError,
    ray.exceptions.OutOfMemoryError,
)


Nodes = Sequence[Mapping[str, float]]
"""Each node's resources, under Ray's names."""


class RayExecutor:
    """The `Executor` of `--executor ray`."""

    shares_disk = False

    def __init__(self, connection: Connection, resources: "Resources", note: Callable[[str], None]) -> None:
        self._connection = connection
        self._resources = resources
        self._note = note
        self.n_jobs = resources.n_jobs(_live_nodes())
        on_the_head = {"node:__internal_head__": 0.001}
        self._mailbox: Any = ray.remote(num_cpus=0, resources=on_the_head)(_mailbox_class()).remote()
        self._running: dict[ray.ObjectRef, tuple[str, Job]] = {}
        self._notes: set[str] = set()
        self._is_stopping = False

    def submit(self, name: str, job: Job, needs_gpu: bool = False) -> None:
        request = self._resources.request(job, _live_nodes(), needs_gpu)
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
        events = [(name, pickle.loads(event)) for name, event in self._ask(self._mailbox.collect)]
        for task in done:
            name, job = self._running.pop(task)
            result = _result_of(task)
            if result.status == NEEDS_GPU and not self._is_stopping:
                self.submit(name, job, needs_gpu=True)
                continue
            if result.status == NEEDS_GPU:
                result = Result("interrupted")
            elif result.status == "interrupted" and not self._is_stopping:
                result = replace(result, status="vanished", cause="its Ray worker was told to end")
            events.append((name, replace(result, cause=with_import_hint(result.cause))))
        return events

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
        """End the tasks and the mailbox: a Ray of the caller's stays up, and must keep nothing of ours."""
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


def _live_nodes() -> Nodes:
    return [node["Resources"] for node in ray.nodes() if node["Alive"]]


class TaskRequest(NamedTuple):
    """What a job asks Ray for. `job` has the device that goes with `gpus`; `note` says why it may wait."""

    job: Job
    cpus: int
    gpus: float
    note: str


class Resources:
    """Decides what each job asks Ray for.

    With `--device auto` only a job's own preflight shows whether it has a use for a GPU, since a trial's
    settings may rule out the fused learner. So it starts with none, and asks for one before it trains.

    :param cores: those that a job can use
    :param device: the flag's
    :param counts_gpus: false if it is known that torch cannot use them
    """

    def __init__(self, flags: StudyConfig, cores: int, device: str, counts_gpus: bool = True) -> None:
        self._flags = flags
        self._cores = cores
        self._device = device
        self._counts_gpus = counts_gpus
        self._gpu_share = flags.gpus_per_job or 1
        self._names_a_gpu = device.startswith(("cuda", "xpu"))
        self._has_seen_a_gpu = False  # A lost GPU node is waited for: on the CPU its job might take weeks.

    def n_jobs(self, nodes: Nodes) -> int:
        """Return `--n-jobs`, or for -1 how many jobs fit at once. A job's share lies on one GPU."""
        if self._flags.n_jobs != -1:
            return self._flags.n_jobs
        gpus = self._gpu_share if self._names_a_gpu else 0
        cpus = self._cpus(nodes, gpus)
        total = 0
        for node in nodes:
            room = int(node.get("CPU", 0)) // cpus
            if gpus:
                room = min(room, int(node.get("GPU", 0)) * int(1 / gpus))
            total += room
        return max(total, 1)

    def request(self, job: Job, nodes: Nodes, needs_gpu: bool = False) -> TaskRequest:
        if self._counts_gpus and any(node.get("GPU") for node in nodes):
            self._has_seen_a_gpu = True
        trains = not job.baselines_on
        if trains and (needs_gpu or self._names_a_gpu):
            cpus = self._cpus(nodes, self._gpu_share)
            return TaskRequest(replace(job, gpu="reserved"), cpus, self._gpu_share, self._note_on_gpus(nodes))

        is_auto = self._device == "auto"
        job = job.with_flags(device=self._device)
        if is_auto or self._names_a_gpu:
            # Ray does not hide the GPUs from a task that has none, and `auto` would take the first.
            job = job.with_flags(device="cpu")
        if is_auto and trains and self._has_seen_a_gpu:
            job = replace(job, gpu="on request")
        note = ""
        if is_auto and self._flags.gpus_per_job and not self._has_seen_a_gpu:
            note = "--gpus-per-job has no effect while no Ray node has a GPU to use."
        return TaskRequest(job, self._cpus(nodes, 0), 0, note)

    def _cpus(self, nodes: Nodes, gpus: float) -> int:
        """Return a job's CPUs: no more than a node that can take the job has."""
        most = int(max((node.get("CPU", 0) for node in nodes if node.get("GPU", 0) >= gpus), default=0))
        if most == 0:
            return self._cores
        return min(self._cores, most)

    def _note_on_gpus(self, nodes: Nodes) -> str:
        gpus = int(sum(node.get("GPU", 0) for node in nodes))
        if gpus == 0:
            return "No Ray node has a GPU. The jobs that need one wait until one joins."
        room = gpus * int(1 / self._gpu_share)
        if room >= self.n_jobs(nodes):
            return ""
        return f"Ray's GPUs take {room} of the jobs at a time. With a lower --gpus-per-job, more share each."


# What runs on Ray's nodes


def _mailbox_class() -> type:
    """Return the actor that relays events. A local class is pickled by value, so it loads no torch."""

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
            events = self.events
            self.events = []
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
    """Call the mailbox. Not by `ray.get`: while a task waits in that, Ray lends its CPUs to another."""
    return method.remote(*args).future().result()


def _task(name: str, job: Job, mailbox: Any, cores: int) -> Result:
    def send(event: Event) -> bool:
        _call(mailbox.post, name, pickle.dumps(event))
        if not isinstance(event, Evaluated):
            return True
        while True:
            proceed = _call(mailbox.take_answer, name)
            if proceed is not None:
                return proceed
            time.sleep(_POLL_SECONDS)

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
            gc.collect()  # A model is a cycle, and this worker is about to make the next one.
