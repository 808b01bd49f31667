"""Where the env groups of a VecEnv run: in this process, or spread over workers."""

import warnings
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from itertools import accumulate, pairwise
from typing import Any, Protocol

import cloudpickle
import gymnasium as gym

from vecmask.backends.buffers import StepBuffers
from vecmask.backends.cores import usable_cores
from vecmask.backends.group import EnvGroup, Note
from vecmask.backends.shared_memory.packing import ByValue, snapshot
from vecmask.backends.shared_memory.pool import WorkerPool
from vecmask.backends.shared_memory.segment import Segment
from vecmask.backends.shared_memory.worker import WorkerGroup
from vecmask.errors import WorkerError

Spaces = tuple[gym.Space, gym.Space]
EnvFns = Sequence[Callable[[], gym.Env]]


class Runner(Protocol):
    def build(self) -> list[Spaces]:
        """Make the envs, and return each one's observation and action space."""

    def allocate(self, n_envs: int, spaces: Spaces) -> StepBuffers: ...

    def call(self, method: str, *args: Any) -> list[Any]:
        """Call an `EnvGroup` method on each group."""

    def step_async(self, actions: Any) -> None: ...

    def step_wait(self) -> list[list[Note] | None]: ...

    def close(self) -> None: ...


class LocalRunner:
    def __init__(self, env_fns: EnvFns) -> None:
        self.group = EnvGroup(env_fns, first=0, in_worker=False)

    def build(self) -> list[Spaces]:
        return self.group.build()

    def allocate(self, n_envs: int, spaces: Spaces) -> StepBuffers:
        self.group.attach(StepBuffers(n_envs, *spaces))
        return self.group.buffers

    def call(self, method: str, *args: Any) -> list[Any]:
        return [getattr(self.group, method)(*args)]

    def step_async(self, actions: Any) -> None:
        self._actions = actions

    def step_wait(self) -> list[list[Note] | None]:
        notes = self.group.step(self._actions)
        # Copied, as a worker's are: the env may change these objects at its next step.
        return [[(i, snapshot(info), reset, loose and snapshot(loose)) for i, info, reset, loose in notes]]

    def close(self) -> None:
        try:
            self.group.close()
        except WorkerError as error:
            warnings.warn(str(error), RuntimeWarning, stacklevel=1)


class ProcessRunner:
    def __init__(
        self, env_fns: EnvFns, n_workers: int, start_method: str | None, step_timeout: float | None
    ) -> None:
        size, extra = divmod(len(env_fns), n_workers)
        bounds = accumulate((size + (worker < extra) for worker in range(n_workers)), initial=0)
        self._shares = [range(low, high) for low, high in pairwise(bounds)]
        self._step_timeout = step_timeout
        self._segment = Segment()
        threads = max(1, usable_cores() // n_workers)
        hosts = [
            (partial(WorkerGroup, [ByValue(env_fns[i]) for i in envs], envs[0], self._segment, threads), envs)
            for envs in self._shares
        ]
        try:
            self.pool = WorkerPool(hosts, start_method, threads)
        except BaseException:
            self._segment.close()
            raise

    def call(self, method: str, *args: Any) -> list[Any]:
        return self.pool.call(method, *args)

    def build(self) -> list[Spaces]:
        return self._build_by(self.call)

    @staticmethod
    def _build_by(call: Callable[..., list[Any]]) -> list[Spaces]:
        try:
            found = call("build")
        except WorkerError as error:
            if not error.cause.startswith(("NameNotFound", "NamespaceNotFound", "VersionNotFound")):
                raise
            # The id may have been registered in a notebook or a function, which no worker has run.
            call("register", _registered_specs())
            found = call("build")
        return [spaces for group in found for spaces in group]

    def allocate(self, n_envs: int, spaces: Spaces) -> StepBuffers:
        self._layout = n_envs, *spaces
        self._buffers = StepBuffers(*self._layout, self._segment.map)
        self.call("map_buffers", *self._layout)
        return self._buffers

    def step_async(self, actions: Any) -> None:
        self.pool.settle()
        code = self._buffers.write_actions(actions)
        if code is not None:
            self.pool.send_step(ord(code))
        else:
            self.pool.send_calls("step", [([actions[i] for i in envs],) for envs in self._shares])

    def step_wait(self) -> list[list[Note] | None]:
        return self.pool.gather(self._step_timeout)

    def close(self) -> None:
        self.pool.close()
        self._segment.close()
        self.__dict__.pop("_buffers", None)


def _registered_specs() -> dict[str, bytes]:
    specs = {}
    for env_id, spec in gym.registry.items():
        with suppress(Exception):  # If this is the id that is wanted, the worker says that it is unknown.
            specs[env_id] = cloudpickle.dumps(spec)
    return specs
