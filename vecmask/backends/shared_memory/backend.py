"""`--vec-env subproc`: workers on this machine, which write each step into the trainer's memory."""

from collections.abc import Callable
from functools import partial
from typing import Any, Self

from vecmask.backends.base import Actions, BackendConfig, EnvFns
from vecmask.backends.buffers import StepBuffers
from vecmask.backends.collecting import ChunkSeconds
from vecmask.backends.cores import usable_cores
from vecmask.backends.grouped import Spaces
from vecmask.backends.packing import ByValue
from vecmask.backends.shared_memory.pool import WorkerPool
from vecmask.backends.shared_memory.segment import Segment
from vecmask.backends.shared_memory.worker import SharedGroup
from vecmask.backends.worker_backend import WorkerBackend, share_out
from vecmask.masks.options import MaskOptions

_CHUNKS = ChunkSeconds(0.00125, 0.01)
"""Long enough that handing one over costs little. Short at first, so the trainer soon has steps to follow."""


class SharedMemoryBackend(WorkerBackend):
    pool: WorkerPool

    def __init__(
        self,
        env_fns: EnvFns,
        masks: MaskOptions,
        n_workers: int,
        start_method: str | None = None,
        step_timeout: float | None = None,
        max_restarts: int = 0,
    ) -> None:
        self._segment, shares = Segment(), share_out(len(env_fns), n_workers)
        threads = max(1, usable_cores() // len(shares))
        hosts = [
            (partial(SharedGroup, [ByValue(env_fns[i]) for i in envs], envs[0], self._segment, threads), envs)
            for envs in shares
        ]
        try:
            pool = WorkerPool(hosts, start_method, threads, step_timeout)
        except BaseException:
            self._segment.close()
            raise
        # A worker that is killed takes with it the steps that it has not handed over.
        super().__init__(pool, shares, masks, max_restarts, ChunkSeconds(0, 0) if max_restarts else _CHUNKS)

    @classmethod
    def from_config(cls, config: BackendConfig) -> Self:
        limits = config.step_timeout, config.max_restarts
        return cls(config.env_fns(), config.masks, config.n_workers, None, *limits)

    def _allocate(self, n_envs: int, spaces: Spaces) -> StepBuffers:
        buffers = StepBuffers(n_envs, *spaces, self._segment.map)
        self._attach(self.pool.call, n_envs, spaces)
        return buffers

    def _attach(self, call: Callable[..., list[Any]], n_envs: int, spaces: Spaces) -> None:
        call("map_buffers", n_envs, *spaces)

    def _send_to_all(self, actions: Actions) -> bool:
        if (code := self._buffers.write_actions(actions)) is not None:
            self.pool.send_step(ord(code))
        return code is not None

    def close(self) -> None:
        self.pool.close()
        self._segment.close()
        vars(self).pop("_buffers", None)
