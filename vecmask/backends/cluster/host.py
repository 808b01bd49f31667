"""The actor's side: take a request, pass it to the group, and reply with what shared memory would show."""

import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np

from vecmask.backends.buffers import StepBuffers
from vecmask.backends.collecting import Chunk
from vecmask.backends.packing import Packer, unpack
from vecmask.backends.worker_group import WorkerGroup, as_failure, pack_result
from vecmask.envs.episode_log import EpisodeLog
from vecmask.envs.monitor import find_monitor
from vecmask.kernels import library

_WRITE_BUFFERS = ("reset", "step_some", "end_episodes", "refresh_masks", "call")


class Reply(NamedTuple):
    """One message to the trainer.

    :param result: packed. It may be the error to raise.
    :param rows: the group's part of the buffers, if that may have changed
    :param episodes: by env, the new rows of its monitor file
    :param has_more: the result is a piece of a stream, and not the last
    """

    result: bytes
    rows: list[np.ndarray] | None
    episodes: dict[int, list[dict[str, Any]]]
    has_more: bool


class RemoteGroup(WorkerGroup):
    """It shares neither memory nor a disk with the trainer."""

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._logs: dict[int, EpisodeLog] = {}

    def make_buffers(self, n_envs: int, observation_space: gym.Space, action_space: gym.Space) -> None:
        self.attach(StepBuffers(n_envs, observation_space, action_space))

    def find_logs(self) -> dict[int, tuple[str | None, tuple[str, ...]]]:
        """By env, what the trainer needs to open its monitor file."""
        self._logs = {index: _log_of(env) for index, env in self.envs.items()}
        return {index: (log.env_id, log.columns) for index, log in self._logs.items()}

    def relay_logs(self, elapsed: dict[int, float]) -> None:
        """`elapsed` is each file's age, since this node's clock may not be the trainer's."""
        for index, log in self._logs.items():
            log.t_start, log.unsent = time.time() - elapsed[index], []

    def take_episodes(self) -> dict[int, list[dict[str, Any]]]:
        taken = {}
        for index, log in self._logs.items():
            if log.unsent:
                taken[index], log.unsent = log.unsent, []
        return taken


def _log_of(env: gym.Env) -> EpisodeLog:
    """Of the recipe's own monitor, which a parallel env has built in."""
    monitor: Any = find_monitor(env) or env.unwrapped
    return monitor.episode_log


class Host:
    """The class of the Ray actors. Its methods raise nothing: a failure is a reply."""

    def __init__(self, make_group: bytes) -> None:
        self._group: RemoteGroup = unpack(make_group)()
        self._packer = Packer()
        self._chunks: Iterator[Chunk] = iter(())
        self._steps_left = 0

    def is_up(self) -> None:
        """Answered once Ray has found room for the actor."""

    def warm_up(self, kernels: dict[str, tuple[str, bytes]], request: bytes) -> bytes:
        """Import and compile what a stream needs, which no step timeout should count."""

        def load() -> None:
            library.load_like(kernels)
            unpack(request)

        return self._reply(load)

    def call(self, method: str, args: bytes) -> bytes:
        self._steps_left = 0
        return self._reply(lambda: getattr(self._group, method)(*unpack(args)), method in _WRITE_BUFFERS)

    def stream(self, request: bytes) -> bytes:
        """Start a rollout, and give its first chunk."""

        def start() -> Chunk:
            method, (rollout,) = unpack(request)
            self._chunks, self._steps_left = getattr(self._group, method)(rollout), len(rollout.steps)
            return self._next_chunk()

        return self._reply(start, writes=True)

    def next_piece(self) -> bytes | None:
        """The trainer asks ahead, and so once too often."""
        return self._reply(self._next_chunk, writes=True) if self._steps_left else None

    def _next_chunk(self) -> Chunk:
        chunk = next(self._chunks)
        self._steps_left = 0 if chunk.is_at_rest else self._steps_left - len(chunk.extras)
        return chunk

    def _reply(self, work: Callable[[], Any], writes: bool = False) -> bytes:
        group, packer = self._group, self._packer
        try:
            result = pack_result(packer, work())
            rows = group.buffers.results_of(group.indices) if writes and not self._steps_left else None
            return packer.pack(Reply(result, rows, group.take_episodes(), self._steps_left > 0))
        except Exception as error:
            self._steps_left = 0
            return packer.pack(Reply(packer.pack(as_failure(error)), None, group.take_episodes(), False))
