"""Run jobs as Ray tasks. No disk is shared: code goes out with the runtime env, and files come back."""

import pickle
import time
from typing import Any

import ray

from vecmask.backends.cluster.connection import Connection
from vecmask.backends.cores import take_share
from vecmask.config.backends import is_remote
from vecmask.config.plan import Plan
from vecmask.errors import StudyError, one_line
from vecmask.tuning.jobs import Evaluated, Event, Job, Result, run_job

_POLL_SECONDS = 0.05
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
            self.proceed = True

        def post(self, name: str, event: bytes) -> bool:
            self.events.append((name, event))
            return self.proceed

        def collect(self) -> list[tuple[str, bytes]]:
            events, self.events = self.events, []
            return events

        def answer(self, name: str, proceed: bool) -> None:
            self.answers[name] = proceed

        def take_answer(self, name: str) -> bool | None:
            return self.answers.pop(name, None)

        def stop(self) -> None:
            self.proceed = False

    return Mailbox


def _task(name: str, job: Job, mailbox: Any, cores: int) -> Result:
    def send(event: Event) -> bool:
        proceed = ray.get(mailbox.post.remote(name, pickle.dumps(event)))
        if isinstance(event, Evaluated):
            while (proceed := ray.get(mailbox.take_answer.remote(name))) is None:
                time.sleep(_POLL_SECONDS)
        return proceed

    take_share(cores)
    return run_job(job, send)


class RayExecutor:
    shares_disk = False

    def __init__(self, n_jobs: int, connection: Connection, plan: Plan, needs_gpu: bool) -> None:
        self._connection = connection
        nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
        wanted = max(plan.threads, 1 if is_remote(plan.vec_env) else plan.config.n_workers or 1)
        self._cores = min(wanted, int(max(node.get("CPU", 0) for node in nodes)) or wanted)
        most = max(1, int(ray.cluster_resources().get("CPU", 1)) // self._cores)
        self.n_jobs = most if n_jobs == -1 else n_jobs
        self.lacks_gpu = needs_gpu and not any(node.get("GPU") for node in nodes)
        # The driver tries a lost job again, so that the study has a record of it.
        self._task = ray.remote(num_cpus=self._cores, num_gpus=int(needs_gpu), max_retries=0)(_task)
        on_the_head = {"node:__internal_head__": 0.001}
        self._mailbox: Any = ray.remote(num_cpus=0, resources=on_the_head)(_mailbox_class()).remote()
        self._running: dict[ray.ObjectRef, str] = {}

    def submit(self, name: str, job: Job) -> None:
        self._running[self._task.remote(name, job, self._mailbox, self._cores)] = name

    def events(self, timeout: float) -> list[tuple[str, Event]]:
        if not self._running:
            time.sleep(timeout)
            return []
        done, _ = ray.wait(list(self._running), timeout=min(timeout, 2 * _POLL_SECONDS))
        try:
            found = [(name, pickle.loads(event)) for name, event in ray.get(self._mailbox.collect.remote())]
        except ray.exceptions.RayError as error:
            raise StudyError(f"Ray's head node has gone: {one_line(error)[:300]}") from None
        return found + [(self._running.pop(task), _result_of(task)) for task in done]

    def answer(self, name: str, proceed: bool) -> None:
        self._mailbox.answer.remote(name, proceed)

    def stop(self) -> None:
        self._mailbox.stop.remote()
        for task in self._running:
            ray.cancel(task)  # Ends those that still wait for a node. To the others it is a SIGINT.

    def close(self) -> None:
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
