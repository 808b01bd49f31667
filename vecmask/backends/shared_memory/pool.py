"""Talk to several workers at once, and notice when one of them has failed."""

import time
from collections.abc import Callable, Iterable, Sequence
from multiprocessing import connection, util
from multiprocessing.process import BaseProcess
from typing import Any

import cloudpickle

from vecmask.backends.cores import usable_cores
from vecmask.backends.packing import unpack
from vecmask.backends.pool import SECONDS_TO_CATCH_UP, START_SECONDS
from vecmask.backends.shared_memory.channel import CHECK_SECONDS
from vecmask.backends.shared_memory.process import WorkerProcess, stop
from vecmask.backends.shared_memory.worker import CALL, FAILED, STREAM
from vecmask.errors import VecmaskError, WorkerError


class WorkerPool:
    """A `Pool` of processes that each host one object and answer calls to it.

    :param hosts: for each worker, a function that makes its object, and the envs that this stands for
    :param threads: the size of each worker's thread pools
    :param timeout: the seconds that a worker may spend in one env at a time, whatever the call
    """

    def __init__(
        self,
        hosts: Sequence[tuple[Callable[[], Any], range]],
        start_method: str | None = None,
        threads: int = 1,
        timeout: float | None = None,
    ) -> None:
        self._recipes = [(make_host, envs, start_method, threads) for make_host, envs in hosts]
        self._workers: list[WorkerProcess] = []
        self._in_flight = self._has_streamed = False
        self._timeout, self._next_check = timeout, 0.0
        self._start_seconds = START_SECONDS * max(1.0, len(hosts) / usable_cores())
        self._makes_envs = False
        # Runs when the pool is collected or the program ends, but never in a forked child.
        self.close = util.Finalize(self, stop, (self._workers, timeout), exitpriority=10)
        try:
            for recipe in self._recipes:
                self._workers.append(WorkerProcess(*recipe))
        except BaseException:
            self.close()
            raise

    @property
    def processes(self) -> list[BaseProcess]:
        return [worker.process for worker in self._workers]

    def call(self, method: str, *args: Any, makes_envs: bool = False) -> list[Any]:
        self.send_calls(method, [args] * len(self._workers))
        self._makes_envs = makes_envs
        results = self.gather()
        for worker in self._workers:
            worker.answered()
        return results

    def send_calls(self, method: str, args_by_worker: Sequence[tuple[Any, ...]]) -> None:
        payloads = [cloudpickle.dumps((method, args)) for args in args_by_worker]
        self.settle()
        self._in_flight, self._makes_envs = True, False
        for worker, payload in zip(self._workers, payloads, strict=True):
            worker.end.send(CALL, payload)

    def send_step(self, code: int) -> None:
        """Wake each worker once. Call `settle` before writing the actions."""
        self._in_flight, self._makes_envs = True, False
        for worker in self._workers:
            worker.end.send(code)

    def gather(self) -> list[Any]:
        if not self._in_flight:
            raise WorkerError("there is no step to wait for: call step_async() first.")
        results = [self._reply_of(worker, self._check_all) for worker in self._workers]
        self._in_flight = False
        return results

    def gather_each(self) -> list[Any]:
        results = []
        for worker in self._workers:
            try:
                results.append(self._reply_of(worker))
            except VecmaskError as error:
                results.append(error)
        self._in_flight = False
        return results

    def call_one(self, position: int, method: str, *args: Any, makes_envs: bool = False) -> Any:
        worker = self._workers[position]
        self._in_flight, self._makes_envs = True, makes_envs
        worker.end.send(CALL, cloudpickle.dumps((method, args)))
        result = self._reply_of(worker)
        worker.answered()
        self._in_flight = False
        return result

    def stream(self, positions: Iterable[int], method: str, *args: Any) -> None:
        payload, self._makes_envs = cloudpickle.dumps((method, args)), False
        for worker in (self._workers[position] for position in positions):
            worker.pieces.clear()
            worker.end.cancelled[0] = 0
            worker.is_streaming = self._has_streamed = True
            worker.end.send(STREAM, payload)

    def next_piece(self, position: int, watches_all: bool) -> Any:
        worker, patience = self._workers[position], time.monotonic() + SECONDS_TO_CATCH_UP
        while not worker.pieces:
            self._read_pieces([other for other in self._workers if not other.pieces.is_full])
            for other in self._workers if watches_all and time.monotonic() > patience else ():
                if other.pieces and isinstance(other.pieces[-1], Exception):
                    raise other.pieces[-1]
        if isinstance(piece := worker.pieces.popleft(), Exception):
            raise piece
        return piece

    def cancel_streams(self) -> None:
        for worker in self._workers:
            worker.end.cancelled[0] = 1
            worker.pieces.clear()

    def _read_pieces(self, workers: list[WorkerProcess]) -> None:
        """Read a piece from each of these that has one. The others wait for room in their pipes."""
        streaming = {worker.pipe: worker for worker in workers if worker.is_streaming}
        for pipe in connection.wait(streaming, CHECK_SECONDS):
            streaming.pop(pipe).read_piece()
        if time.monotonic() > self._next_check:
            self._next_check = time.monotonic() + CHECK_SECONDS
            for worker in streaming.values():
                try:
                    self._check_alive([] if worker.pipe.poll() else [worker])
                except WorkerError as error:
                    worker.end_stream(error)

    def is_lost(self, position: int) -> bool:
        return not self._workers[position].process.is_alive()

    def replace(self, position: int) -> None:
        stop([self._workers[position]], self._timeout)
        self._workers[position] = WorkerProcess(*self._recipes[position])

    def settle(self) -> None:
        if not self._workers:
            raise WorkerError("the workers have been closed.")
        while self._has_streamed and any(worker.is_streaming for worker in self._workers):
            self._read_pieces(self._workers)
        self._has_streamed = False
        if self._in_flight:
            for worker in self._workers:
                if not worker.end.my_turn:
                    worker.end.ring()
                    worker.end.receive(lambda: self._check_alive(self._workers))
            self._in_flight = False

    def _reply_of(self, worker: WorkerProcess, check: Callable[[], None] | None = None) -> Any:
        code, payload = worker.end.receive(check or (lambda: self._check_alive([worker])))
        if code == FAILED:
            raise unpack(payload)
        return unpack(payload) if payload else None

    def _check_all(self) -> None:
        """One slow worker must not hide that another has failed."""
        for worker in self._workers:
            if worker.end.my_turn and worker.end.code == FAILED and (failure := worker.end.peek()):
                raise unpack(failure)
        self._check_alive(self._workers)

    def _check_alive(self, workers: list[WorkerProcess]) -> None:
        for worker in workers:
            if not worker.process.is_alive():
                raise worker.death()
            allowance = self._start_seconds if self._makes_envs or worker.end.busy_with[0] < 0 else 0
            if self._timeout is not None and worker.stalled_seconds() > self._timeout + allowance:
                raise worker.kill_as_hung(self._timeout)
