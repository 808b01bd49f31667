"""One worker process, from the trainer's side: how it is started, what became of it, how it is stopped."""

import multiprocessing
import os
import pickle
import signal
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from vecmask.backends.cores import thread_variables
from vecmask.backends.packing import unpack
from vecmask.backends.pool import CLOSE_SECONDS, GRACE_SECONDS, Pieces, hung, worker_failure
from vecmask.backends.shared_memory.channel import Channel
from vecmask.backends.shared_memory.worker import CLOSE, FAILED, serve
from vecmask.errors import ConfigError, Problem, WorkerError, one_line

# Loaded once by the fork server, whose pages the workers then share.
_PRELOAD = [
    "__main__",
    "vecmask.backends.shared_memory.worker",
    "vecmask.envs.recipe",
    "vecmask.kernels.actor",
]


class WorkerProcess:
    """:param envs: those that the hosted object stands for, to name in errors"""

    def __init__(
        self, make_host: Callable[[], Any], envs: range, start_method: str | None, threads: int
    ) -> None:
        context = _context(start_method)
        self.envs, self.has_answered = envs, False
        self.channel = Channel(context)
        self.end = self.channel.trainer_end()
        self.end.busy_with[0] = -1
        self._progress, self._progress_at = (-1, -1), 0.0
        self.pipe, far_end = context.Pipe(duplex=False)
        self.is_streaming = False
        self.pieces = Pieces()
        with _environment(thread_variables(threads)), far_end:
            arguments = self.channel, far_end, make_host, dict(os.environ)
            self.process = context.Process(None, serve, f"vecmask-{envs[0]}", arguments, daemon=True)
            try:
                self.process.start()
            except (pickle.PicklingError, TypeError) as error:
                self.channel.mailbox.close()
                what = f"a function cannot be sent to a worker: {one_line(error)}."
                fix = "Create that object inside the function, or pass start_method='fork'."
                raise ConfigError(Problem("env_fns", what, fix)) from error

    def answered(self) -> None:
        if not self.has_answered:
            self.has_answered = True
            self.channel.forget_names()

    def read_piece(self) -> None:
        """Call it when the pipe has something."""
        self._progress = -1, -1
        try:
            payload = self.pipe.recv_bytes()
        except (EOFError, OSError):
            self.process.join(GRACE_SECONDS)
            return self.end_stream(self.death())
        except BaseException:
            self.process.kill()  # Ctrl-C has come in the middle of a piece, and the rest would mean nothing.
            self.end_stream(WorkerError("a worker was stopped while it handed over its steps."))
            raise
        if not payload:
            code, reply = self.end.receive()
            self.end_stream(unpack(reply) if code == FAILED else None)
        elif not self.end.cancelled[0]:
            self.pieces.append(unpack(payload), len(payload))

    def end_stream(self, failure: Exception | None) -> None:
        self.is_streaming = False
        if failure is not None:
            self.pieces.append(failure)

    def stalled_seconds(self) -> float:
        """How long it has been seen at work on the same env and the same request."""
        if self.end.my_turn or self.end.progress != self._progress:
            self._progress, self._progress_at = self.end.progress, time.monotonic()
        return time.monotonic() - self._progress_at

    def death(self) -> WorkerError:
        code = self.process.exitcode or 0
        cause = cause_of_exit(code)
        hint = ""
        if code == -getattr(signal, "SIGKILL", 9):
            hint = " If nobody killed it, the machine may have run out of memory."
        elif code == 1 and not self.has_answered:
            hint = " A script that starts workers needs its code under `if __name__ == '__main__':`."
        return worker_failure(self.envs, cause, hint, self.end.busy_with[0])

    def kill_as_hung(self, timeout: float) -> WorkerError:
        self.process.kill()
        self.process.join(GRACE_SECONDS)
        return worker_failure(self.envs, hung(timeout), busy_with=self.end.busy_with[0])


def stop(workers: list[WorkerProcess], step_timeout: float | None) -> None:
    """Close the workers' envs if they let us, and end the processes whether they do or not."""
    try:
        closing = {worker: _close(worker, max(CLOSE_SECONDS, step_timeout or 0)) for worker in workers}
        while closing := {worker: steps for worker, steps in closing.items() if next(steps, False)}:
            time.sleep(0.002)
        deadline = time.monotonic() + GRACE_SECONDS
        for worker in workers:
            worker.process.join(max(0.0, deadline - time.monotonic()))
    finally:
        for worker in workers:
            if worker.process.is_alive():
                worker.process.kill()
        for worker in workers:
            worker.process.join(1.0)
            worker.channel.forget_names()
            worker.channel.mailbox.close()
            worker.pipe.close()
        workers.clear()


def _close(worker: WorkerProcess, seconds: float) -> Iterator[bool]:
    """Yields for as long as there is something to wait for, so that all the workers close at once."""
    deadline, is_asked, worker.end.cancelled[0] = time.monotonic() + GRACE_SECONDS, False, 1
    while worker.process.is_alive() and not (is_asked and worker.end.my_turn):
        while worker.is_streaming and worker.pipe.poll():
            worker.read_piece()
        if worker.end.my_turn and not is_asked:
            worker.end.send(CLOSE)
            is_asked = True
        elif worker.stalled_seconds() > seconds if is_asked else time.monotonic() > deadline:
            envs = worker.envs
            stuck = worker.end.busy_with[0] if worker.end.busy_with[0] in envs else envs[0]
            what, first = (f"close() took over {seconds:g} s", stuck) if is_asked else ("still busy", envs[0])
            left = f"env {first} to env {envs[-1]}" if first < envs[-1] else f"env {first}"
            warnings.warn(
                f"env {stuck}: {what}. Its worker was killed, and {left} did not close.", RuntimeWarning, 1
            )
            worker.process.kill()
            return
        elif not is_asked:
            worker.end.ring()
        yield True
    if is_asked and worker.end.my_turn and worker.end.code == FAILED:
        warnings.warn(str(unpack(worker.end.peek())), RuntimeWarning, stacklevel=1)


def warm_up() -> None:
    """Start the fork server now, so that it loads its modules while this process loads torch."""
    if _context(None).get_start_method() == "forkserver":
        from multiprocessing import forkserver

        with _environment(thread_variables(1)):
            forkserver.ensure_running()


def default_start_method() -> str:
    """Not fork: it copies the locks of threads that it leaves behind, and torch has threads."""
    # The fork server listens on a socket in the temporary folder, and a socket's path has 103 bytes at most.
    fits = len(os.fsencode(tempfile.gettempdir()) + b"/pymp-12345678/listener-12345678") <= 103
    return "forkserver" if fits and "forkserver" in multiprocessing.get_all_start_methods() else "spawn"


def _context(start_method: str | None) -> Any:
    start_method = start_method or default_start_method()
    context = multiprocessing.get_context(start_method)
    if start_method == "forkserver":
        context.set_forkserver_preload(_PRELOAD)
    return context


def cause_of_exit(code: int) -> str:
    if code >= 0:
        return f"exited with code {code}"
    names = {number.value: number.name for number in signal.Signals}
    return f"was killed by {names.get(-code, f'signal {-code}')}"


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
