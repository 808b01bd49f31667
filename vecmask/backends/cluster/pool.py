"""A `Pool` of Ray actors."""

import time
import warnings
from collections.abc import Callable, Iterable, Sequence
from concurrent import futures
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import Any

import cloudpickle
import ray

from vecmask.backends.cluster.actor import Actor
from vecmask.backends.cluster.connection import count_cpus
from vecmask.backends.cluster.host import Reply
from vecmask.backends.cores import usable_cores
from vecmask.backends.pool import (
    CLOSE_SECONDS,
    GRACE_SECONDS,
    SECONDS_TO_CATCH_UP,
    START_SECONDS,
    Pieces,
    name_worker,
)
from vecmask.errors import ConfigError, Problem, VecmaskError, WorkerError, one_line
from vecmask.kernels import library

CHUNK_SECONDS = 1.0
"""A rollout that is shorter takes one message each way. A longer one still shows progress, and can stop."""

QUIET_SECONDS, ROOM_SECONDS = 30.0, 600.0
"""How long it may be that no actor starts, before that is said, and before it is an error."""

_COMPILE_SECONDS = 300.0
_NETWORK_SECONDS = 1.0
_PIECE_SECONDS = CHUNK_SECONDS + _NETWORK_SECONDS
_CHECK_SECONDS = 0.1


class ActorPool:
    """Actors that each host one group. Ray places them, and carries their messages.

    :param hosts: for each worker, a function that makes its group, and that group's envs
    :param cpus: what each asks Ray for
    :param timeout: the seconds that a worker may spend in each of its envs, whatever the call
    :param on_reply: is shown each reply as it comes, with its worker's envs
    """

    def __init__(
        self,
        hosts: Sequence[tuple[Callable[[], Any], range]],
        cpus: int,
        timeout: float | None,
        on_reply: Callable[[range, Reply], None],
    ) -> None:
        try:
            self._recipes = [(cloudpickle.dumps(make_group), envs) for make_group, envs in hosts]
        except Exception as error:
            what = f"the env cannot be sent to a worker: {one_line(error)}."
            raise ConfigError(Problem("--env", what, "Create that object inside the env.")) from error
        self._cpus, self._timeout, self._on_reply = cpus, timeout, on_reply
        self._start_seconds = START_SECONDS * (1.0 if cpus else max(1.0, len(hosts) / usable_cores()))
        self._answered: SimpleQueue[Actor] = SimpleQueue()
        self._in_flight, self._next_check = False, 0.0
        self._actors: list[Actor] = []
        try:
            has_room = cpus * len(hosts) <= count_cpus().free
            self._actors.extend(self._start(position, cpus) for position in range(len(hosts)))
            self._wait_until_up(self._actors, QUIET_SECONDS if has_room else GRACE_SECONDS)
        except BaseException:
            for actor in self._actors:
                actor.kill()
            raise

    def _start(self, position: int, cpus: int) -> Actor:
        return Actor(*self._recipes[position], cpus, self._answered.put, self._on_reply, _PIECE_SECONDS)

    def _wait_until_up(self, actors: list[Actor], quiet_seconds: float = QUIET_SECONDS) -> None:
        """An actor that has failed to start is no longer waited for. It is lost at its first call."""
        waiting, since, is_said = {actor.is_up for actor in actors}, time.monotonic(), False
        while waiting:
            started, waiting = futures.wait(waiting, _CHECK_SECONDS)
            if started:
                since = time.monotonic()
            elif time.monotonic() - since > ROOM_SECONDS:
                fix = "Lower it, add nodes, or end other jobs."
                raise ConfigError(Problem("--n-workers", self._shortage(len(waiting)), fix))
            elif time.monotonic() - since > quiet_seconds and not is_said:
                _warn(f"{self._shortage(len(waiting))} The run waits for {ROOM_SECONDS:g} s at most.")
                is_said = True

    def _shortage(self, n_waiting: int) -> str:
        total, free = count_cpus()
        return (
            f"{n_waiting} of {len(self._recipes)} workers have not started, "
            f"and {free} of the Ray cluster's {total} CPUs are free."
        )

    def call(self, method: str, *args: Any, makes_envs: bool = False) -> list[Any]:
        self._send(method, [cloudpickle.dumps(args)] * len(self._actors), makes_envs)
        return self.gather()

    def send_calls(self, method: str, args_by_worker: Sequence[tuple[Any, ...]]) -> None:
        self._send(method, [cloudpickle.dumps(args) for args in args_by_worker])

    def _send(self, method: str, args_by_worker: list[bytes], makes_envs: bool = False) -> None:
        self.settle()
        self._in_flight = True
        for actor, args in zip(self._actors, args_by_worker, strict=True):
            self._ask(actor, method, args, makes_envs)

    def _ask(self, actor: Actor, method: str, args: bytes, makes_envs: bool = False) -> None:
        # Any call but a step may import what its arguments need.
        allowance = _NETWORK_SECONDS if method in ("step_some", "close") else self._start_seconds
        actor.ask("call", method, args, allowance=allowance * (len(actor.envs) if makes_envs else 1))

    def call_one(self, position: int, method: str, *args: Any, makes_envs: bool = False) -> Any:
        self._ask(actor := self._actors[position], method, cloudpickle.dumps(args), makes_envs)
        return _raised(self._reply_of(actor))

    def gather(self) -> list[Any]:
        if not self._in_flight:
            raise WorkerError("there is no step to wait for: call step_async() first.")
        results = [_raised(self._reply_of(actor, watches_all=True)) for actor in self._actors]
        self._in_flight = False
        return results

    def gather_each(self) -> list[Any]:
        results = [self._reply_of(actor) for actor in self._actors]
        self._in_flight = False
        return results

    def stream(self, positions: Iterable[int], method: str, *args: Any) -> None:
        request = ray.put(cloudpickle.dumps((method, args)))  # The weights reach each node once.
        actors = [self._actors[position] for position in positions]
        if cold := [actor for actor in actors if not actor.is_warm]:
            kernels = ray.put(library.loaded)
            for actor in cold:
                actor.ask("warm_up", kernels, request, allowance=_COMPILE_SECONDS, is_wanted=False)
        for actor in actors:
            actor.is_warm = actor.is_streaming = True
            actor.ask("stream", request, allowance=_PIECE_SECONDS)

    def next_piece(self, position: int, watches_all: bool) -> Any:
        actor = self._actors[position]
        self._wait_for(actor, lambda one: one.pieces, watches_all)
        piece = actor.pieces.popleft()
        if not actor.pieces.is_full:
            actor.ask_for_pieces()
        return _raised(piece)

    def cancel_streams(self) -> None:
        for actor in self._actors:
            actor.forget()

    def settle(self) -> None:
        if not self._actors:
            raise WorkerError("the workers have been closed.")
        for actor in self._actors:
            while actor.is_streaming:
                actor.ask_for_pieces()
                self._listen()
            if self._in_flight:
                actor.forget(keeps_pieces=True)
        self._in_flight = False

    def _reply_of(self, actor: Actor, watches_all: bool = False) -> Any:
        self._wait_for(actor, lambda one: one.replies, watches_all)
        return actor.replies.popleft()

    def _wait_for(
        self, actor: Actor, inbox: Callable[[Actor], Sequence[Any] | Pieces], watches_all: bool
    ) -> None:
        """One slow worker must not hide that another has failed."""
        patience = time.monotonic() + SECONDS_TO_CATCH_UP
        while not inbox(actor):
            if watches_all and time.monotonic() > patience:
                patience = time.monotonic() + _CHECK_SECONDS
                for own in filter(None, map(inbox, self._actors)):
                    _raised(own[-1])
            self._listen()

    def _listen(self) -> None:
        with suppress(Empty):
            self._answered.get(timeout=_CHECK_SECONDS).read()
        if time.monotonic() > self._next_check:
            self._next_check = time.monotonic() + _CHECK_SECONDS
            for actor in self._actors:
                actor.read()  # A Ctrl-C may have come between its waking and its reading.
                if self._timeout is not None and actor.is_overdue(self._timeout):
                    actor.kill_as_hung(self._timeout)

    def is_lost(self, position: int) -> bool:
        return self._actors[position].loss is not None

    def replace(self, position: int) -> None:
        """Where the cluster no longer has a CPU for it, a slower run is better than one that stands still."""
        self._stop([self._actors[position]])
        actor = self._actors[position] = self._start(position, self._cpus)
        patience = time.monotonic() + START_SECONDS
        while self._cpus and futures.wait([actor.is_up], _CHECK_SECONDS).not_done:
            total, free = count_cpus()  # Asked again and again: Ray is slow to write off a node.
            if total < len(self._actors) or (not free and time.monotonic() > patience):
                _warn(
                    f"The Ray cluster has no CPU left for a rebuilt worker, which shares the {total} it has."
                )
                actor.kill()
                actor = self._actors[position] = self._start(position, 0)
                break
            if time.monotonic() > patience:
                break
        self._wait_until_up([actor])

    def close(self) -> None:
        actors, self._actors = self._actors, []
        self._stop(actors)

    def _stop(self, actors: list[Actor]) -> None:
        """Close the actors' envs if they let us, and end the actors whether they do or not."""
        try:
            closing = [actor for actor in actors if actor.loss is None and ray.is_initialized()]
            for actor in closing:
                actor.forget()
                self._ask(actor, "close", cloudpickle.dumps(()))
            began = time.monotonic()
            for actor in closing:
                self._wait_until_closed(actor, began)
        finally:
            for actor in actors:
                actor.kill()

    def _wait_until_closed(self, actor: Actor, asked_at: float) -> None:
        *earlier, last = (request.future for request in actor.requests)
        free_by = asked_at + GRACE_SECONDS + len(earlier) * CHUNK_SECONDS
        seconds = max(CLOSE_SECONDS, self._timeout or 0)
        if not _are_done(earlier, free_by):
            _warn(f"{name_worker(actor.envs)} was still busy, and was killed with no close().")
        elif not _are_done([last], free_by + seconds * len(actor.envs)):
            _warn(f"{name_worker(actor.envs)} was killed: close() took over {seconds:g} s.")
        else:
            actor.read()
            if actor.loss is None and isinstance(failure := actor.replies.pop(), VecmaskError):
                _warn(str(failure))


def _are_done(awaited: Sequence[futures.Future[Any]], deadline: float) -> bool:
    return not futures.wait(awaited, max(0.0, deadline - time.monotonic())).not_done


def _warn(text: str) -> None:
    warnings.warn(text, RuntimeWarning, stacklevel=1)


def _raised(result: Any) -> Any:
    if isinstance(result, VecmaskError):
        raise result
    return result
