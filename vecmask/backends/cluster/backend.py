"""`--vec-env ray`: the groups live in Ray actors, and the trainer keeps a copy of their buffers."""

import time
from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial
from typing import Any, Self

from vecmask.backends.base import BackendConfig
from vecmask.backends.buffers import StepBuffers
from vecmask.backends.cluster.connection import Connection
from vecmask.backends.cluster.host import RemoteGroup, Reply
from vecmask.backends.collecting import ChunkSeconds
from vecmask.backends.grouped import Spaces
from vecmask.backends.packing import ByValue
from vecmask.backends.worker_backend import WorkerBackend, share_out
from vecmask.envs.episode_log import EpisodeLog, monitor_file


class RayBackend(WorkerBackend):
    """On a cluster each worker asks for a CPU, but an evaluation's: training waits while those play."""

    def __init__(self, config: BackendConfig) -> None:
        self._monitor_dir = config.monitor_dir
        self._logs: dict[int, EpisodeLog] = {}
        env_fns = replace(config, monitor_dir=None).env_fns()
        shares = share_out(config.n_envs, config.n_workers)
        hosts = [
            (partial(RemoteGroup, [ByValue(env_fns[i]) for i in envs], envs[0], 1), envs) for envs in shares
        ]
        with ExitStack() as resources:
            connection = resources.enter_context(closing(Connection(config.cluster, "--vec-env ray")))
            from vecmask.backends.cluster.pool import CHUNK_SECONDS, ActorPool  # It imports Ray.

            cpus = 0 if config.recipe.evaluating or connection.is_local else 1
            pool = resources.enter_context(
                closing(ActorPool(hosts, cpus, config.step_timeout, self._take_in))
            )
            self._resources = resources.pop_all()
        super().__init__(
            pool, shares, config.masks, config.max_restarts, ChunkSeconds(CHUNK_SECONDS, CHUNK_SECONDS)
        )

    @classmethod
    def from_config(cls, config: BackendConfig) -> Self:
        return cls(config)

    def _allocate(self, n_envs: int, spaces: Spaces) -> StepBuffers:
        self._attach(self.pool.call, n_envs, spaces)
        return StepBuffers(n_envs, *spaces)

    def _attach(self, call: Callable[..., list[Any]], n_envs: int, spaces: Spaces) -> None:
        call("make_buffers", n_envs, *spaces)
        if self._monitor_dir is None:
            return
        for group in call("find_logs"):
            for index in sorted(group.keys() - self._logs.keys()):
                log = EpisodeLog(monitor_file(self._monitor_dir, index), *group[index])
                self._logs[index] = self._resources.enter_context(closing(log))
        call("relay_logs", {index: time.time() - log.t_start for index, log in self._logs.items()})

    def _take_in(self, envs: range, reply: Reply) -> None:
        if reply.rows is not None:
            for own, new in zip(self._buffers.results_of(envs), reply.rows, strict=True):
                own[...] = new
        for index, episodes in reply.episodes.items():
            for episode in episodes:
                self._logs[index].write(episode)

    def close(self) -> None:
        self._resources.close()
