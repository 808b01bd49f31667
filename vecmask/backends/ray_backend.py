"""`--vec-env ray`: the groups live in Ray actors, which share neither memory nor a disk with the trainer.

So the trainer keeps a copy of their buffers and writes their monitor files, and each `Reply` brings what is
new in both. This module has the two ends of that. `ray_pool` carries the messages.
"""

import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing
from dataclasses import replace
from typing import Any, NamedTuple, Self

import gymnasium as gym
import numpy as np

from vecmask.backends.buffers import StepBuffers
from vecmask.backends.cluster import Connection
from vecmask.backends.contract import BackendConfig, EnvFns, Info, Spaces
from vecmask.backends.packing import Packer, carry_out, unpack
from vecmask.backends.rollouts import Chunk
from vecmask.backends.transport import WorkerGroup
from vecmask.backends.worker_backend import WorkerBackend, share_out
from vecmask.envs.monitor import EpisodeLog, find_monitor, monitor_file
from vecmask.kernels import library

CHUNK_SECONDS = 1.0
"""A rollout that is shorter takes one message each way. A longer one still shows progress, and can stop."""

WRITING_METHODS = ("reset", "step_some", "end_episodes", "refresh_masks", "call")
"""The methods of a group that may change its buffers."""


class Reply(NamedTuple):
    """One message from an actor to the trainer.

    :param result: packed. It may be the error to raise.
    :param rows: the group's part of the buffers, if that may have changed
    :param episodes: by env, the new rows of its monitor file
    :param has_more: the result is a piece of a stream, and not the last
    """

    result: bytes
    rows: list[np.ndarray] | None
    episodes: dict[int, list[Info]]
    has_more: bool


class RayBackend(WorkerBackend):
    """Groups of envs in Ray actors."""

    def __init__(self, config: BackendConfig) -> None:
        self._monitor_dir = config.monitor_dir
        self._logs: dict[int, EpisodeLog] = {}
        shares = share_out(config.n_envs, config.n_workers)
        hosts = RemoteGroup.recipes(replace(config, monitor_dir=None).env_fns(), shares)
        with ExitStack() as resources:
            connection = resources.enter_context(closing(Connection(config.cluster, "--vec-env ray")))
            from vecmask.backends.ray_pool import ActorPool  # Only now, since it imports Ray.

            # An evaluation's workers need no CPUs of their own, since training waits while they play.
            cpus = 0 if config.recipe.evaluating or connection.is_local else 1
            pool = ActorPool(hosts, cpus, config.step_timeout, self._take_in)
            resources.callback(pool.close)
            self._resources = resources.pop_all()
        super().__init__(pool, shares, config.masks, config.max_restarts, CHUNK_SECONDS)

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
        for headers in call("find_logs"):
            for index, (env_id, columns) in headers.items():
                if index not in self._logs:  # A rebuilt worker's envs have theirs.
                    log = EpisodeLog(monitor_file(self._monitor_dir, index), env_id, columns)
                    self._logs[index] = self._resources.enter_context(closing(log))
        call("relay_logs", {index: time.time() - log.t_start for index, log in self._logs.items()})

    def _take_in(self, envs: range, reply: Reply) -> None:
        """Bring the trainer's buffers and monitor files up to date with one worker's reply."""
        if reply.rows is not None:
            for view, rows in zip(self._buffers.results_of(envs), reply.rows, strict=True):
                view[...] = rows
        for index, episodes in reply.episodes.items():
            for episode in episodes:
                self._logs[index].write(episode)

    def close(self) -> None:
        self._resources.close()


class RemoteGroup(WorkerGroup):
    """An actor's group, with buffers of its own, and monitors that keep their rows for the trainer."""

    def __init__(self, env_fns: EnvFns, first: int) -> None:
        super().__init__(env_fns, first, threads=1)
        self._logs: dict[int, EpisodeLog] = {}

    def make_buffers(self, n_envs: int, observation_space: gym.Space, action_space: gym.Space) -> None:
        self.attach(StepBuffers(n_envs, observation_space, action_space))

    def find_logs(self) -> dict[int, tuple[str | None, tuple[str, ...]]]:
        """Return each env's id and columns, with which the trainer opens its monitor file."""
        for index, env in self.envs.items():
            monitor: Any = find_monitor(env) or env.unwrapped  # A parallel env monitors itself.
            self._logs[index] = monitor.episode_log
        return {index: (log.env_id, log.columns) for index, log in self._logs.items()}

    def relay_logs(self, elapsed: dict[int, float]) -> None:
        """Start to keep the rows. `elapsed` is each file's age, since the nodes' clocks may differ."""
        for index, log in self._logs.items():
            log.t_start = time.time() - elapsed[index]
            log.unsent = []

    def take_episodes(self) -> dict[int, list[Info]]:
        episodes = {}
        for index, log in self._logs.items():
            if log.unsent:
                episodes[index] = log.unsent
                log.unsent = []
        return episodes


class Host:
    """The class of the Ray actors. Its methods raise nothing: a failure is a reply."""

    def __init__(self, make_group: bytes) -> None:
        self._group: RemoteGroup = unpack(make_group)()
        self._packer = Packer()
        self._chunks: Iterator[Chunk] = iter(())
        self._steps_left = 0

    def is_up(self) -> None:
        """Do nothing. The answer comes once Ray has found room for the actor."""

    def warm_up(self, kernels: dict[str, tuple[str, bytes]], request: bytes) -> bytes:
        """Import and compile what a stream needs, which no step timeout should count."""

        def load() -> None:
            library.load_like(kernels)
            unpack(request)

        return self._reply(load, writes=False)

    def call(self, request: bytes, writes: bool) -> bytes:
        self._steps_left = 0
        return self._reply(lambda: carry_out(request, self._group), writes)

    def stream(self, request: bytes) -> bytes:
        """Start a rollout, and give its first chunk."""

        def start() -> Chunk:
            method, (rollout,) = unpack(request)
            self._chunks = getattr(self._group, method)(rollout)
            self._steps_left = len(rollout.steps)
            return self._next_chunk()

        return self._reply(start, writes=True)

    def next_piece(self) -> bytes | None:
        """Give the next chunk, or None if there is none: the trainer asks ahead, and so once too often."""
        if not self._steps_left:
            return None
        return self._reply(self._next_chunk, writes=True)

    def _next_chunk(self) -> Chunk:
        chunk = next(self._chunks)
        self._steps_left -= len(chunk.extras)
        if chunk.is_at_rest:
            self._steps_left = 0
        return chunk

    def _reply(self, work: Callable[[], Any], writes: bool) -> bytes:
        """Do the work, and pack a `Reply`. `writes` says whether it may change the buffers."""
        group = self._group
        packer = self._packer
        try:
            result = packer.pack_result(work())
            has_more = self._steps_left > 0
            rows = None
            if writes and not has_more:
                rows = group.buffers.results_of(group.indices)
            return packer.pack(Reply(result, rows, group.take_episodes(), has_more))
        except Exception as error:
            self._steps_left = 0
            return packer.pack(Reply(packer.pack_failure(error), None, group.take_episodes(), False))
