"""Start worker processes, talk to them all at once, notice when one is gone, and stop them."""

import multiprocessing
import os
import pickle
import signal
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from multiprocessing import util
from multiprocessing.process import BaseProcess
from typing import Any

import cloudpickle

from vecmask.errors import ConfigError, Problem, WorkerError, one_line
from vecmask.transport.channel import Channel, End
from vecmask.transport.cores import thread_variables
from vecmask.transport.packing import unpack
from vecmask.transport.worker import CALL, CLOSE, FAILED, serve

CLOSE_SECONDS = 3.0
"""How long the envs have to finish a step and close before their workers are killed."""

# Loaded once by the fork server, whose pages the workers then share.
_PRELOAD = ["__main__", "numpy", "gymnasium", "cloudpickle", "threadpoolctl", "vecmask.transport.worker"]


@dataclass
class _Worker:
    process: BaseProcess
    channel: Channel
    end: End
    envs: range

    @property
    def name(self) -> str:
        if len(self.envs) == 1:
            return f"the worker of env {self.envs[0]}"
        return f"the worker of envs {self.envs[0]} to {self.envs[-1]}"


class WorkerPool:
    """Processes that each host one object and answer calls to it.

    :param hosts: for each worker, a function that makes its object, and the envs that this stands for
    :param threads: the size of each worker's thread pools
    """

    def __init__(
        self,
        hosts: Sequence[tuple[Callable[[], Any], range]],
        start_method: str | None = None,
        threads: int = 1,
    ) -> None:
        context = _context(start_method)
        self._workers: list[_Worker] = []
        self._ends: list[End] = []
        self._in_flight = False
        self._answered = False
        self._timeout: float | None = None
        self._waiting_since: float | None = None
        # Runs when the pool is collected or the program ends, but never in a forked child.
        self._stop = util.Finalize(self, _stop_workers, (self._workers,), exitpriority=10)
        try:
            with _environment(thread_variables(threads)):
                for make_host, envs in hosts:
                    self._start(context, make_host, envs)
        except BaseException:
            self.close()
            raise

    def _start(self, context: Any, make_host: Callable[[], Any], envs: range) -> None:
        channel = Channel(context)
        process = context.Process(
            target=serve, args=(channel, make_host, dict(os.environ)), name=f"vecmask-{envs[0]}", daemon=True
        )
        try:
            process.start()
        except (pickle.PicklingError, TypeError) as error:
            channel.mailbox.close()
            what = f"a function cannot be sent to a worker: {one_line(error)}."
            fix = "Create that object inside the function, or pass start_method='fork'."
            raise ConfigError(Problem("env_fns", what, fix)) from error
        self._workers.append(_Worker(process, channel, channel.trainer_end(), envs))
        self._ends.append(self._workers[-1].end)

    @property
    def processes(self) -> list[BaseProcess]:
        return [worker.process for worker in self._workers]

    def call(self, method: str, *args: Any) -> list[Any]:
        """Call a method of every worker's object, and return the results in the workers' order."""
        self.send_calls(method, [args] * len(self._workers))
        results = self.gather()
        if not self._answered:
            self._answered = True
            for worker in self._workers:
                worker.channel.forget_names()
        return results

    def send_calls(self, method: str, args_by_worker: Sequence[tuple[Any, ...]]) -> None:
        payloads = [cloudpickle.dumps((method, args)) for args in args_by_worker]
        self.settle()
        self._in_flight = True
        for end, payload in zip(self._ends, payloads, strict=True):
            end.send(CALL, payload)

    def send_step(self, code: int) -> None:
        """Wake each worker once. Call `settle` before writing the actions."""
        self._in_flight = True
        for end in self._ends:
            end.send(code)

    def gather(self, timeout: float | None = None) -> list[Any]:
        """Wait for every worker's reply. Raises the first failure."""
        if not self._in_flight:
            raise WorkerError("there is no step to wait for: call step_async() first.")
        self._timeout, self._waiting_since = timeout, None
        results, check = [], self._check
        for end in self._ends:
            code, payload = end.receive(check)
            if code == FAILED:
                raise unpack(payload)
            results.append(unpack(payload) if payload else None)
        self._in_flight = False
        return results

    def settle(self) -> None:
        """Wait out a request whose replies nobody took, after a failure or a Ctrl-C, and drop them."""
        if self._in_flight:
            self._waiting_since = None
            for end in self._ends:
                if not end.my_turn:
                    end.ring()
                    end.receive(self._check_alive)
            self._in_flight = False
        elif not self._ends:
            raise WorkerError("the workers have been closed.")

    def _check(self) -> None:
        """One slow worker must not hide that another has failed."""
        for end in self._ends:
            if end.my_turn and end.code == FAILED and (failure := end.peek()):
                raise unpack(failure)
        self._check_alive()

    def _check_alive(self) -> None:
        for worker in self._workers:
            if not worker.process.is_alive():
                raise self._death_of(worker)
        if self._waiting_since is None:
            self._waiting_since = time.monotonic()
        elif self._timeout is not None and time.monotonic() - self._waiting_since > self._timeout:
            for worker in self._workers:
                if not worker.end.my_turn:
                    worker.process.kill()
                    cause = f"no answer within step_timeout, {self._timeout:g} s"
                    raise WorkerError(f"{worker.name} hung: {cause}.", worker.envs[0], cause)

    def _death_of(self, worker: _Worker) -> WorkerError:
        code = worker.process.exitcode or 0
        cause = f"was killed by {_signal_name(-code)}" if code < 0 else f"exited with code {code}"
        hint = ""
        if code == -getattr(signal, "SIGKILL", 9):
            hint = " If nobody killed it, the machine may have run out of memory."
        elif code == 1 and not self._answered:
            hint = " A script that starts workers needs its code under `if __name__ == '__main__':`."
        return WorkerError(f"{worker.name} {cause}.{hint}", worker.envs[0], f"the worker {cause}")

    def close(self) -> None:
        """Always returns, and leaves no process."""
        self._ends.clear()
        self._in_flight = False
        self._stop()


def warm_up() -> None:
    """Start the fork server now, so that it loads its modules while this process loads torch."""
    if _context(None).get_start_method() == "forkserver":
        from multiprocessing import forkserver

        with _environment(thread_variables(1)):
            forkserver.ensure_running()


def _context(start_method: str | None) -> Any:
    if start_method is None:
        # Not fork: it copies the locks of threads that it leaves behind, and torch has threads.
        start_method = "forkserver" if "forkserver" in multiprocessing.get_all_start_methods() else "spawn"
    context = multiprocessing.get_context(start_method)
    if start_method == "forkserver":
        context.set_forkserver_preload(_PRELOAD)
    return context


def _stop_workers(workers: list[_Worker]) -> None:
    deadline = time.monotonic() + CLOSE_SECONDS
    try:
        busy = list(workers)
        while busy and time.monotonic() < deadline:
            for worker in list(busy):
                if worker.end.my_turn:
                    worker.end.send(CLOSE)
                    busy.remove(worker)
                elif worker.process.is_alive():
                    worker.end.ring()
                    time.sleep(0.002)
                else:
                    busy.remove(worker)
        for worker in workers:
            worker.process.join(max(0.0, deadline - time.monotonic()))
            if worker.process.exitcode == 0 and worker.end.code == FAILED:
                warnings.warn(str(unpack(worker.end.peek())), RuntimeWarning, stacklevel=1)
    finally:
        for worker in workers:
            if worker.process.is_alive():
                worker.process.kill()
        for worker in workers:
            worker.process.join(1.0)
            worker.channel.forget_names()
            worker.channel.mailbox.close()
        workers.clear()


def _signal_name(number: int) -> str:
    try:
        return signal.Signals(number).name
    except ValueError:
        return f"signal {number}"


@contextmanager
def _environment(variables: dict[str, str]) -> Iterator[None]:
    """A new interpreter loads NumPy, which starts its threads, before any code of ours can run in it."""
    before = {name: os.environ.get(name) for name in variables}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                del os.environ[name]
            else:
                os.environ[name] = value
