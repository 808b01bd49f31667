"""A worker process on this machine: how the trainer starts, watches and stops it, and its life from inside.

Requests and replies go through a `Channel`. Beside that runs a pipe, for a reply that comes in pieces. What
is in the pipe outlives the worker.
"""

import multiprocessing
import os
import pickle
import random
import signal
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from multiprocessing import connection
from typing import Any

import numpy as np

from vecmask.backends.channel import Channel
from vecmask.backends.cores import thread_variables
from vecmask.backends.packing import Packer, carry_out, pack_flat_infos, pack_request, unpack
from vecmask.backends.streams import tolerate_closed_streams
from vecmask.backends.transport import GRACE_SECONDS, WorkerHandle, close_seconds, warn
from vecmask.errors import ConfigError, Problem, WorkerError, one_line
from vecmask.seeds import seed_global_generators

CALL, STREAM, CLOSE = 0, 1, 2
"""Request codes. Any other is the `ord` of the dtype code of a step's actions, which are in the buffer."""

DONE, FAILED = 0, 1
"""Reply codes."""

_PRELOAD = ["__main__", "vecmask.backends.shared_memory", "vecmask.envs.recipe", "vecmask.kernels.actor"]
"""Loaded once by the fork server, whose pages the workers then share."""

_NO_PROGRESS = (-1, -1)


class WorkerProcess(WorkerHandle):
    """One worker process, from the trainer's side.

    :param make_host: makes the object that it hosts
    :param envs: those that the hosted object stands for, to name in errors
    :param threads: the size of its thread pools
    """

    def __init__(
        self, make_host: Callable[[], Any], envs: range, start_method: str | None, threads: int
    ) -> None:
        super().__init__(envs)
        context = _context(start_method)
        self.channel = Channel(context)
        self.end = self.channel.trainer_end()
        self.end.busy_with[0] = -1
        self.pipe, far_end = context.Pipe(duplex=False)
        self._has_answered = False
        self._progress = _NO_PROGRESS
        self._progress_at = 0.0
        with _environment(thread_variables(threads)), far_end:
            arguments = self.channel, far_end, make_host, dict(os.environ)
            name = f"vecmask-{envs[0]}"
            self.process = context.Process(target=serve, name=name, args=arguments, daemon=True)
            try:
                self.process.start()
            except (pickle.PicklingError, TypeError) as error:
                self.channel.close()
                what = f"a function cannot be sent to a worker: {one_line(error)}."
                fix = "Create that object inside the function, or pass start_method='fork'."
                raise ConfigError(Problem("env_fns", what, fix, code="cannot-pickle")) from error

    def reply(self, check: Callable[[], None]) -> Any:
        """Wait for its result, or raise its failure. During a long wait `check` is called."""
        code, payload = self.end.receive(check)
        if not self._has_answered:
            self._has_answered = True
            self.channel.forget_names()
        if code == FAILED:
            raise unpack(payload)
        if payload:
            return unpack(payload)
        return None

    def unread_failure(self) -> Exception | None:
        """Return the error that it has replied with, without waiting and without taking the reply."""
        if self.end.my_turn and self.end.code == FAILED:
            payload = self.end.peek()
            if payload:
                return unpack(payload)
        return None

    def read_piece(self) -> None:
        """Read from the pipe, which must have something. An empty piece ends the stream."""
        self._progress = _NO_PROGRESS
        try:
            payload = self.pipe.recv_bytes()
        except (EOFError, OSError):
            self.process.join(GRACE_SECONDS)
            self.end_stream(self.death())
            return
        except BaseException:
            self.process.kill()  # Ctrl-C has come in the middle of a piece, and the rest would mean nothing.
            self.end_stream(WorkerError("a worker was stopped while it handed over its steps."))
            raise
        if not payload:
            self.end.receive()
            self.end_stream(self.unread_failure())
        elif not self.end.cancelled[0]:
            self.pieces.append(unpack(payload), len(payload))

    def end_stream(self, failure: Exception | None) -> None:
        self.is_streaming = False
        if failure is not None:
            self.pieces.append(failure)

    def stalled_seconds(self) -> float:
        """Return how long it has been seen at work on the same env and the same request."""
        if self.end.my_turn or self.end.progress != self._progress:
            self._progress = self.end.progress
            self._progress_at = time.monotonic()
        return time.monotonic() - self._progress_at

    def death(self) -> WorkerError:
        """Return the error for a process that has ended."""
        code = self.process.exitcode or 0
        hint = ""
        if code == -getattr(signal, "SIGKILL", 9):
            hint = " If nobody killed it, the machine may have run out of memory."
        elif code == 1 and not self._has_answered:
            hint = " A script that starts workers needs its code under `if __name__ == '__main__':`."
        return self.failure(cause_of_exit(code), hint, self.end.busy_with[0])

    def kill_as_hung(self, timeout: float) -> WorkerError:
        self.process.kill()
        self.process.join(GRACE_SECONDS)
        return self.hang(timeout, self.end.busy_with[0])

    def close_envs(self, seconds: float) -> Iterator[bool]:
        """Let it finish its request and close its envs, each within `seconds`, or else kill it.

        It yields True for as long as there is something to wait for, so that all the workers close at once.
        """
        self.end.cancelled[0] = 1
        deadline = time.monotonic() + GRACE_SECONDS
        while True:
            if not self.process.is_alive():
                return
            self._empty_the_pipe()
            if self.end.my_turn:
                break
            if time.monotonic() > deadline:
                self._kill_unclosed("still busy", self.envs[0])
                return
            self.end.ring()
            yield True
        self.end.send(CLOSE, pack_request("close"))
        while self.process.is_alive() and not self.end.my_turn:
            self._empty_the_pipe()
            if self.stalled_seconds() > seconds:
                self._kill_unclosed(f"close() took over {seconds:g} s", self._current_env())
                return
            yield True
        failure = self.unread_failure()
        if failure is not None:
            warn(str(failure))

    def _empty_the_pipe(self) -> None:
        while self.is_streaming and self.pipe.poll():
            self.read_piece()

    def _current_env(self) -> int:
        if self.end.busy_with[0] in self.envs:
            return self.end.busy_with[0]
        return self.envs[0]

    def _kill_unclosed(self, reason: str, first_unclosed: int) -> None:
        unclosed = f"env {first_unclosed}"
        if first_unclosed < self.envs[-1]:
            unclosed += f" to env {self.envs[-1]}"
        warn(f"env {self._current_env()}: {reason}. Its worker was killed, and {unclosed} did not close.")
        self.process.kill()


def stop(workers: list[WorkerProcess], step_timeout: float | None) -> None:
    """Close the workers' envs if they let us, and end the processes whether they do or not."""
    try:
        closings = [worker.close_envs(close_seconds(step_timeout)) for worker in workers]
        while closings:
            closings = [closing for closing in closings if next(closing, False)]
            if closings:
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
            worker.channel.close()
            worker.pipe.close()
        workers.clear()


def cause_of_exit(code: int) -> str:
    """Return a process's exit code in words."""
    if code >= 0:
        return f"exited with code {code}"
    names = {number.value: number.name for number in signal.Signals}
    return f"was killed by {names.get(-code, f'signal {-code}')}"


# Starting


def warm_up() -> None:
    """Start the fork server now, so that it loads its modules while this process loads torch."""
    if _context(None).get_start_method() == "forkserver":
        from multiprocessing import forkserver

        with _environment(thread_variables(1)):
            forkserver.ensure_running()


def default_start_method() -> str:
    """Return "forkserver" where it works, and else "spawn".

    A fork would copy the locks of the threads that it leaves behind, and torch has threads.
    """
    # The fork server listens on a socket in the temporary folder, and a socket's path has 103 bytes at most.
    socket_path = os.fsencode(tempfile.gettempdir()) + b"/pymp-12345678/listener-12345678"
    if len(socket_path) <= 103 and "forkserver" in multiprocessing.get_all_start_methods():
        return "forkserver"
    return "spawn"


def _context(start_method: str | None) -> Any:
    start_method = start_method or default_start_method()
    context = multiprocessing.get_context(start_method)
    if start_method == "forkserver":
        context.set_forkserver_preload(_PRELOAD)
    return context


@contextmanager
def _environment(variables: dict[str, str]) -> Iterator[None]:
    """Set environment variables while a process is started.

    A new interpreter loads NumPy, which starts its threads, before any code of ours can run in it.
    """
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


# Inside the worker


def serve(
    channel: Channel, pipe: connection.Connection, make_host: Callable[[], Any], environ: dict[str, str]
) -> None:
    """Be a worker: take a request, pass it to the hosted object, and reply, until that is closed."""
    init_worker(environ)
    end = channel.worker_end()
    packer = Packer()
    host = make_host()
    host.busy_with = end.busy_with
    code = CALL
    while code != CLOSE:
        end.busy_with[0] = -1
        code, request = end.receive()
        status = DONE
        reply = b""
        try:
            if code > CLOSE:
                extras = host.step_shared(code)
                if extras:
                    reply = pack_flat_infos(extras) or packer.pack_result(extras)
            elif code == STREAM:
                for piece in carry_out(request, host):
                    if end.cancelled[0]:
                        break
                    end.busy_with[0] = -1
                    pipe.send_bytes(packer.pack_result(piece))
            else:
                result = carry_out(request, host)
                if result is not None:
                    reply = packer.pack_result(result)
        except Exception as error:
            status = FAILED
            reply = packer.pack_failure(error)
        end.send(status, reply)
        if code == STREAM:
            pipe.send_bytes(b"")


def init_worker(environ: dict[str, str]) -> None:
    """Make a new process fit to host envs, with the environment variables of the one that started it."""
    follow_the_trainer()
    # A fork server hands on the environment of the day it started.
    os.environ.clear()
    os.environ.update(environ)
    tolerate_closed_streams()
    # A forked process begins with its parent's generators, and so with those of every other worker.
    random.seed()
    seed_global_generators(int(np.random.SeedSequence().generate_state(1)[0]))
    # The flag has done its work in the trainer. Here it would only forbid an env to start processes.
    multiprocessing.current_process().daemon = False


def follow_the_trainer() -> None:
    """Leave Ctrl-C to the process that started this one, and end when that does, however it ends."""
    # A terminal sends Ctrl-C to the whole group. The trainer decides what follows, and closes the workers.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    trainer = multiprocessing.parent_process()
    if trainer is None:
        return
    if sys.platform == "linux":
        import fcntl

        # The kernel sends SIGKILL when the trainer's end of this pipe closes. That needs no thread here,
        # so it also ends a worker that hangs in C code with the GIL held.
        with suppress(OSError):
            fcntl.fcntl(trainer.sentinel, fcntl.F_SETOWN, os.getpid())
            fcntl.fcntl(trainer.sentinel, fcntl.F_SETSIG, signal.SIGKILL)
            fcntl.fcntl(trainer.sentinel, fcntl.F_SETFL, os.O_ASYNC)
    threading.Thread(target=_exit_with, args=(trainer.sentinel,), daemon=True).start()


def _exit_with(sentinel: int) -> None:
    connection.wait([sentinel])
    os._exit(1)
