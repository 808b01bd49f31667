"""`--vec-env subproc`: workers on this machine, which write each step into the trainer's memory."""

from collections.abc import Callable, Sequence
from multiprocessing import connection, util
from multiprocessing.process import BaseProcess
from typing import Any, Self

import gymnasium as gym

from vecmask.backends.buffers import StepBuffers
from vecmask.backends.channel import Segment
from vecmask.backends.contract import Actions, BackendConfig, EnvFns, Spaces
from vecmask.backends.cores import usable_cores
from vecmask.backends.group import StepExtras
from vecmask.backends.processes import CALL, STREAM, WorkerProcess, stop
from vecmask.backends.transport import CHECK_SECONDS, HostRecipe, Pool, WorkerGroup, start_seconds
from vecmask.backends.worker_backend import WorkerBackend, share_out
from vecmask.errors import WorkerError
from vecmask.masks.options import MaskOptions

_CHUNK_SECONDS = 0.04
"""How often a worker hands over its steps: rarely enough to cost little, yet a signal is soon seen."""


class SharedMemoryBackend(WorkerBackend):
    """Groups of envs in worker processes, whose buffers are one block of memory with the trainer's."""

    pool: "WorkerPool"

    def __init__(
        self,
        env_fns: EnvFns,
        masks: MaskOptions,
        n_workers: int,
        start_method: str | None = None,
        step_timeout: float | None = None,
        max_restarts: int = 0,
    ) -> None:
        self._segment = Segment()
        shares = share_out(len(env_fns), n_workers)
        threads = max(1, usable_cores() // len(shares))
        hosts = SharedGroup.recipes(env_fns, shares, threads=threads, segment=self._segment)
        try:
            pool = WorkerPool(hosts, start_method, threads, step_timeout)
        except BaseException:
            self._segment.close()
            raise
        chunk_seconds = _CHUNK_SECONDS
        if max_restarts:  # A worker that is killed takes with it the steps that it has not handed over.
            chunk_seconds = 0.0
        super().__init__(pool, shares, masks, max_restarts, chunk_seconds)

    @classmethod
    def from_config(cls, config: BackendConfig) -> Self:
        return cls(
            config.env_fns(),
            config.masks,
            config.n_workers,
            step_timeout=config.step_timeout,
            max_restarts=config.max_restarts,
        )

    def _allocate(self, n_envs: int, spaces: Spaces) -> StepBuffers:
        buffers = StepBuffers(n_envs, *spaces, self._segment.map)
        self._attach(self.pool.call, n_envs, spaces)
        return buffers

    def _attach(self, call: Callable[..., list[Any]], n_envs: int, spaces: Spaces) -> None:
        call("map_buffers", n_envs, *spaces)

    def _send_to_all(self, actions: Actions) -> bool:
        dtype_code = self._buffers.write_actions(actions)
        if dtype_code is None:
            return False
        self.pool.send_step(ord(dtype_code))
        return True

    def close(self) -> None:
        self.pool.close()
        self._segment.close()
        vars(self).pop("_buffers", None)  # The memory is unmapped with the last array on it.


class SharedGroup(WorkerGroup):
    """A worker's group, whose buffers are the trainer's own memory."""

    def __init__(self, env_fns: EnvFns, first: int, threads: int, segment: Segment) -> None:
        super().__init__(env_fns, first, threads)
        self._segment = segment

    def map_buffers(self, n_envs: int, observation_space: gym.Space, action_space: gym.Space) -> None:
        self.attach(StepBuffers(n_envs, observation_space, action_space, self._segment.map))
        rows = slice(self.indices.start, self.indices.stop)
        self._actions = {ord(code): buffer[rows] for code, buffer in self.buffers.actions.items()}

    def step_shared(self, code: int) -> list[StepExtras]:
        """Step with the actions in the buffer, whose dtype the code stands for."""
        # Copied: an env may keep its action, and the next step overwrites the buffer.
        return self.step(self._actions[code].copy())


class WorkerPool(Pool[WorkerProcess]):
    """A `Pool` of processes on this machine.

    :param threads: the size of each worker's thread pools
    """

    def __init__(
        self,
        hosts: Sequence[HostRecipe],
        start_method: str | None = None,
        threads: int = 1,
        timeout: float | None = None,
    ) -> None:
        super().__init__(timeout)
        self._hosts = hosts
        self._start_method = start_method
        self._threads = threads
        self._start_seconds = start_seconds(len(hosts))
        self._makes_envs = False
        # It also runs when the pool is collected or the program ends. Unlike `weakref.finalize` it never runs
        # in a forked child, and it comes before multiprocessing terminates the workers.
        self._stop = util.Finalize(self, stop, (self._workers, timeout), exitpriority=10)
        try:
            for position in range(len(hosts)):
                self._workers.append(self._start(position))
        except BaseException:
            self.close()
            raise

    def _start(self, position: int) -> WorkerProcess:
        make_host, envs = self._hosts[position]
        return WorkerProcess(make_host, envs, self._start_method, self._threads)

    @property
    def processes(self) -> list[BaseProcess]:
        return [worker.process for worker in self._workers]

    def is_lost(self, position: int) -> bool:
        return not self._workers[position].process.is_alive()

    def replace(self, position: int) -> None:
        stop([self._workers[position]], self._timeout)
        self._workers[position] = self._start(position)

    def close(self) -> None:
        self._stop()

    # Calls

    def send_step(self, code: int) -> None:
        """Wake each worker once, to step with the actions in the buffer. Write those after `settle`."""
        self._in_flight = True
        self._makes_envs = False
        for worker in self._workers:
            worker.end.send(code)

    def _ask(self, worker: WorkerProcess, method: str, request: bytes, makes_envs: bool) -> None:
        self._makes_envs = makes_envs
        worker.end.send(CALL, request)

    def _reply_of(self, worker: WorkerProcess, watches_all: bool) -> Any:
        if watches_all:
            return worker.reply(self._check_all)
        return worker.reply(lambda: self._check_alive([worker]))

    def _drop_replies(self) -> None:
        for worker in self._workers:
            if not worker.end.my_turn:
                worker.end.ring()  # A Ctrl-C may have come between the request and its ring.
                worker.end.receive(lambda: self._check_alive(self._workers))

    def _check_all(self) -> None:
        """Raise any worker's failure, which one slow worker must not hide."""
        for worker in self._workers:
            failure = worker.unread_failure()
            if failure is not None:
                raise failure
        self._check_alive(self._workers)

    def _check_alive(self, workers: list[WorkerProcess]) -> None:
        """Raise if one of these has died, or kill it and raise if it has hung."""
        for worker in workers:
            if not worker.process.is_alive():
                raise worker.death()
            if self._timeout is None:
                continue
            seconds = self._timeout
            if self._makes_envs or worker.end.busy_with[0] < 0:
                seconds += self._start_seconds
            if worker.stalled_seconds() > seconds:
                raise worker.kill_as_hung(self._timeout)

    # Streams

    def _start_streams(self, workers: list[WorkerProcess], request: bytes) -> None:
        self._makes_envs = False
        for worker in workers:
            worker.pieces.clear()
            worker.end.cancelled[0] = 0
            worker.is_streaming = True
            worker.end.send(STREAM, request)

    def cancel_streams(self) -> None:
        for worker in self._workers:
            worker.end.cancelled[0] = 1
            worker.pieces.clear()

    def _listen(self) -> None:
        # A worker that is far ahead is not read from, and so waits for room in its pipe.
        self._read_pieces([worker for worker in self._workers if not worker.pieces.is_full])

    def _finish_streams(self) -> None:
        while any(worker.is_streaming for worker in self._workers):
            self._read_pieces(self._workers)

    def _read_pieces(self, workers: list[WorkerProcess]) -> None:
        """Read a piece from each of these that has one, and end the stream of any that has died or hung."""
        silent = {worker.pipe: worker for worker in workers if worker.is_streaming}
        for pipe in connection.wait(silent, CHECK_SECONDS):
            silent.pop(pipe).read_piece()
        if not self._is_check_due():
            return
        for worker in silent.values():
            if not worker.pipe.poll():
                try:
                    self._check_alive([worker])
                except WorkerError as error:
                    worker.end_stream(error)
