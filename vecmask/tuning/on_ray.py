"""Run jobs as Ray tasks. No disk is shared: code goes out with the runtime env, and files come back."""

import importlib.util
import logging
import os
import pickle
import site
import sys
import sysconfig
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import ray

from vecmask.backends.cores import take_share
from vecmask.config.plan import Plan
from vecmask.config.references import package_of
from vecmask.errors import ConfigError, Problem, StudyError, one_line
from vecmask.preflight.rules import references_in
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

    def __init__(self, n_jobs: int, address: str | None, plan: Plan, needs_gpu: bool) -> None:
        local = {"env_vars": {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}}
        try:
            ray.init(
                address or "local",
                runtime_env=_runtime_env(plan) if address else local,
                logging_level=logging.ERROR,
                include_dashboard=None if address else False,
            )
        except Exception as error:
            fix = "Check the address, and run from a folder that holds only what the nodes need."
            what = f"Ray cannot be used: {one_line(error)[:300]}."
            raise ConfigError(Problem("--ray-address" if address else "--executor", what, fix)) from None
        nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
        wanted = max(plan.threads, plan.config.n_workers or 1)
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
        ray.shutdown()


def _result_of(task: ray.ObjectRef) -> Result:
    try:
        return ray.get(task)
    except ray.exceptions.TaskCancelledError:
        return Result("interrupted")
    except _WORKER_LOST as error:
        return Result("vanished", cause=f"its Ray worker was lost ({type(error).__name__})")
    except ray.exceptions.RayError as error:
        return Result("failed", cause=one_line(getattr(error, "cause", error))[:500], details=str(error))


def _runtime_env(plan: Plan) -> dict[str, Any]:
    """The working folder, less what Git ignores, and the modules from elsewhere that pip did not install."""
    here, config = Path.cwd().resolve(), plan.config
    folders = filter(None, (config.log_folder, config.tensorboard_log, sys.prefix))
    unwanted = [Path(folder).resolve() for folder in folders]
    excludes = [f"/{path.relative_to(here).as_posix()}" for path in unwanted if here in path.parents]
    excludes += [".git", "__pycache__", "*.db"]
    modules = sorted({str(path) for path in _own_modules(plan) if path.parent != here})
    return {"working_dir": str(here), "py_modules": modules, "excludes": excludes}


def _own_modules(plan: Plan) -> Iterator[Path]:
    paths = [ref.path for ref in references_in(plan.config.hyperparams)]
    if str(plan.action_mask).startswith(("fn:", "batch:")):
        paths.append(str(plan.action_mask).partition(":")[2])
    names = set(map(package_of, (*sys.modules, *paths)))
    installed = [*site.getsitepackages(), site.getusersitepackages(), sysconfig.get_path("stdlib")]
    for name in names - {"__main__", "__mp_main__", ""}:
        with suppress(ValueError, ImportError):  # A module that was made at run time has no spec.
            spec = importlib.util.find_spec(name)
            if spec is None:
                continue
            places = spec.submodule_search_locations or [spec.origin or ""] * spec.has_location
            for path in (Path(place).resolve() for place in places if place):
                is_installed = any(path.is_relative_to(Path(folder).resolve()) for folder in installed)
                if not is_installed and (path.is_dir() or path.suffix == ".py"):
                    yield path
