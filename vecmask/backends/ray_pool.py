"""A `Pool` of Ray actors: how the trainer places them, asks them, and learns what became of them."""

import time
from collections import deque
from collections.abc import Callable, Sequence
from concurrent import futures
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import Any, NamedTuple

import cloudpickle
import ray

from vecmask.backends.cluster import count_cpus, with_import_hint
from vecmask.backends.packing import pack_request, unpack
from vecmask.backends.ray_backend import CHUNK_SECONDS, WRITING_METHODS, Host, Reply
from vecmask.backends.transport import (
    CHECK_SECONDS,
    GRACE_SECONDS,
    START_SECONDS,
    HostRecipe,
    Pool,
    WorkerHandle,
    close_seconds,
    name_worker,
    raise_if_failure,
    start_seconds,
    warn,
)
from vecmask.errors import ConfigError, Problem, VecmaskError, WorkerError, one_line
from vecmask.kernels import library

QUIET_SECONDS = 30.0
"""How long it may be that no actor starts, before that is said."""

ROOM_SECONDS = 600.0
"""How long it may be that no actor starts, before that is an error."""

# What a request may take on top of the step timeout.
_COMPILE_SECONDS = 300.0
_NETWORK_SECONDS = 1.0
_PIECE_SECONDS = CHUNK_SECONDS + _NETWORK_SECONDS

_ASKED_AHEAD = 2
"""With a second request in its queue, an actor goes from piece to piece without a pause."""

_RemoteHost: Any = ray.remote(max_restarts=0)(Host)


class _Request(NamedTuple):
    """A call to an actor. `allowance` is the seconds that it may take on top of the step timeout."""

    ref: Any  # Ray drops the answer with its last reference.
    future: futures.Future[bytes | None]
    allowance: float
    is_wanted: bool


class Actor(WorkerHandle):
    """One Ray actor, from the trainer's side.

    It is waited for through futures: `ray.get` and `ray.wait` swallow what a signal's handler raises.

    :param wake: called with this actor, in a thread of Ray's, when it has answered
    :param on_reply: is shown each reply that is read, with `envs`
    """

    def __init__(
        self,
        make_group: bytes,
        envs: range,
        cpus: int,
        wake: Callable[["Actor"], None],
        on_reply: Callable[[range, Reply], None],
    ) -> None:
        super().__init__(envs)
        self._wake = wake
        self._on_reply = on_reply
        self._handle = _RemoteHost.options(num_cpus=cpus).remote(make_group)
        self.is_up: futures.Future[None] = self._handle.is_up.remote().future()
        self.is_warm = False
        self.requests: deque[_Request] = deque()
        self.replies: deque[Any] = deque()
        self.loss: WorkerError | None = None
        self._heard_at = 0.0

    def ask(self, method: str, *args: Any, allowance: float, is_wanted: bool = True) -> None:
        """Call a method of its `Host`. An actor that is lost answers with that failure."""
        if self.loss is not None:
            if is_wanted:
                self._deliver(self.loss)
            return
        if not self.requests:
            self._heard_at = time.monotonic()
        ref = getattr(self._handle, method).remote(*args)
        request = _Request(ref, ref.future(), allowance, is_wanted)
        self.requests.append(request)
        request.future.add_done_callback(lambda _: self._wake(self))

    def ask_for_pieces(self) -> None:
        """Keep a stream going, if there is one. Unasked, the worker waits."""
        while self.is_streaming and len(self.requests) < _ASKED_AHEAD:
            self.ask("next_piece", allowance=_PIECE_SECONDS)

    def take_piece(self) -> Any:
        piece = super().take_piece()
        if not self.pieces.is_full:
            self.ask_for_pieces()
        return piece

    def read(self) -> None:
        """Take in the answers that have come, in the order of the requests."""
        while self.requests and self.requests[0].future.done():
            error = self.requests[0].future.exception()
            if error is not None:
                self._lose(self.failure(f"was lost ({type(error).__name__})", f"\n\n{error}"))
                return
            request = self.requests.popleft()
            self._heard_at = time.monotonic()
            answer = request.future.result()
            if answer is None:
                continue
            reply: Reply = unpack(answer)
            self._on_reply(self.envs, reply)  # Wanted or not, it tells what the envs have done.
            if not request.is_wanted:
                continue
            self._deliver(unpack(reply.result), reply.has_more, len(reply.result))
            if not reply.has_more:
                self.requests.clear()  # The piece that was asked for ahead does not exist.
            elif not self.pieces.is_full:
                self.ask_for_pieces()

    def _deliver(self, result: Any, has_more: bool = False, size: int = 0) -> None:
        if isinstance(result, WorkerError):
            result.args = (with_import_hint(str(result)),)
        if self.is_streaming:
            self.pieces.append(result, size)
        else:
            self.replies.append(result)
        self.is_streaming = has_more

    def forget(self, keeps_pieces: bool = False) -> None:
        """Want no answer to what has been asked so far. A stream then stands still."""
        self.requests = deque(request._replace(is_wanted=False) for request in self.requests)
        self.is_streaming = False
        self.replies.clear()
        if not keeps_pieces:
            self.pieces.clear()

    def is_overdue(self, timeout: float) -> bool:
        if not self.requests or self.requests[0].future.done():
            return False
        # The trainer cannot see which env it is in, so it has the timeout for a step and a reset of each.
        seconds = 2 * timeout * len(self.envs) + self.requests[0].allowance
        return time.monotonic() - self._heard_at > seconds

    def kill_as_hung(self, timeout: float) -> None:
        self.kill()
        self._lose(self.hang(timeout))

    def kill(self) -> None:
        if ray.is_initialized():
            ray.kill(self._handle)

    def _lose(self, failure: WorkerError) -> None:
        self.loss = failure
        if any(request.is_wanted for request in self.requests):
            self._deliver(failure)
        self.requests.clear()


class ActorPool(Pool[Actor]):
    """Actors that each host one group. Ray places them, and carries their messages.

    :param cpus: what each asks Ray for
    :param on_reply: is shown each reply as it comes, with its worker's envs
    """

    def __init__(
        self,
        hosts: Sequence[HostRecipe],
        cpus: int,
        timeout: float | None,
        on_reply: Callable[[range, Reply], None],
    ) -> None:
        super().__init__(timeout)
        try:
            self._hosts = [(cloudpickle.dumps(make_group), envs) for make_group, envs in hosts]
        except Exception as error:
            what = f"the env cannot be sent to a worker: {one_line(error)}."
            fix = "Create that object inside the env."
            raise ConfigError(Problem("--env", what, fix, code="cannot-pickle")) from error
        self._cpus = cpus
        self._on_reply = on_reply
        self._start_seconds = START_SECONDS if cpus else start_seconds(len(hosts))
        self._answered: SimpleQueue[Actor] = SimpleQueue()
        try:
            quiet_seconds = QUIET_SECONDS
            if cpus * len(hosts) > count_cpus().free:
                quiet_seconds = GRACE_SECONDS
            for position in range(len(hosts)):
                self._workers.append(self._start(position, cpus))
            self._wait_until_up(self._workers, quiet_seconds)
        except BaseException:
            for actor in self._workers:
                actor.kill()
            raise

    def _start(self, position: int, cpus: int) -> Actor:
        make_group, envs = self._hosts[position]
        return Actor(make_group, envs, cpus, self._answered.put, self._on_reply)

    def _wait_until_up(self, actors: list[Actor], quiet_seconds: float) -> None:
        """Wait until each actor has started or failed to. One that has failed is lost at its first call."""
        waiting = {actor.is_up for actor in actors}
        last_start = time.monotonic()
        has_warned = False
        while waiting:
            started, waiting = futures.wait(waiting, CHECK_SECONDS)
            if started:
                last_start = time.monotonic()
            elif time.monotonic() - last_start > ROOM_SECONDS:
                what = self._shortage(len(waiting))
                fix = "Lower it, add nodes, or end other jobs."
                raise ConfigError(Problem("--n-workers", what, fix, code="not-enough-cpus"))
            elif time.monotonic() - last_start > quiet_seconds and not has_warned:
                warn(f"{self._shortage(len(waiting))} The run waits for {ROOM_SECONDS:g} s at most.")
                has_warned = True

    def _shortage(self, n_waiting: int) -> str:
        total, free = count_cpus()
        return (
            f"{n_waiting} of {len(self._hosts)} workers have not started, "
            f"and {free} of the Ray cluster's {total} CPUs are free."
        )

    # Calls

    def _ask(self, worker: Actor, method: str, request: bytes, makes_envs: bool) -> None:
        allowance = self._start_seconds  # A call may import what its arguments need.
        if method in ("step_some", "close"):
            allowance = _NETWORK_SECONDS
        if makes_envs:
            allowance *= len(worker.envs)
        worker.ask("call", request, method in WRITING_METHODS, allowance=allowance)

    def _reply_of(self, worker: Actor, watches_all: bool) -> Any:
        self._wait_for(worker, lambda actor: actor.replies, watches_all)
        return raise_if_failure(worker.replies.popleft())

    def _drop_replies(self) -> None:
        for actor in self._workers:
            actor.forget(keeps_pieces=True)

    def _listen(self) -> None:
        with suppress(Empty):
            self._answered.get(timeout=CHECK_SECONDS).read()
        if self._is_check_due():
            for actor in self._workers:
                actor.read()  # A Ctrl-C may have come between its waking and its reading.
                if self._timeout is not None and actor.is_overdue(self._timeout):
                    actor.kill_as_hung(self._timeout)

    # Streams

    def _start_streams(self, workers: list[Actor], request: bytes) -> None:
        shared_request = ray.put(request)  # The weights reach each node once.
        cold = [actor for actor in workers if not actor.is_warm]
        if cold:
            kernels = ray.put(library.loaded)
            for actor in cold:
                actor.ask("warm_up", kernels, shared_request, allowance=_COMPILE_SECONDS, is_wanted=False)
                actor.is_warm = True
        for actor in workers:
            actor.is_streaming = True
            actor.ask("stream", shared_request, allowance=_PIECE_SECONDS)

    def cancel_streams(self) -> None:
        for actor in self._workers:
            actor.forget()

    def _finish_streams(self) -> None:
        for actor in self._workers:
            while actor.is_streaming:
                actor.ask_for_pieces()
                self._listen()

    # Replacing and closing

    def is_lost(self, position: int) -> bool:
        return self._workers[position].loss is not None

    def replace(self, position: int) -> None:
        self._stop([self._workers[position]])
        self._workers[position] = self._start(position, self._cpus)
        if self._cpus and not self._may_find_a_cpu(self._workers[position]):
            # A slower run is better than one that stands still.
            total = count_cpus().total
            warn(f"The Ray cluster has no CPU left for a rebuilt worker, which shares the {total} it has.")
            self._workers[position].kill()
            self._workers[position] = self._start(position, 0)
        self._wait_until_up([self._workers[position]], QUIET_SECONDS)

    def _may_find_a_cpu(self, actor: Actor) -> bool:
        """Watch a new actor for a while, and return False if the cluster turns out to have no room for it."""
        deadline = time.monotonic() + START_SECONDS
        while futures.wait([actor.is_up], CHECK_SECONDS).not_done:
            total, free = count_cpus()  # Asked again and again: Ray is slow to write off a node.
            if total < len(self._workers):
                return False
            if time.monotonic() > deadline:
                return free > 0
        return True

    def close(self) -> None:
        actors = self._workers
        self._workers = []
        self._stop(actors)

    def _stop(self, actors: list[Actor]) -> None:
        try:
            reachable = [actor for actor in actors if actor.loss is None and ray.is_initialized()]
            for actor in reachable:
                actor.forget()
                self._ask(actor, "close", pack_request("close"), makes_envs=False)
            asked_at = time.monotonic()
            for actor in reachable:
                self._wait_until_closed(actor, asked_at)
        finally:
            for actor in actors:
                actor.kill()

    def _wait_until_closed(self, actor: Actor, asked_at: float) -> None:
        *earlier, closing = (request.future for request in actor.requests)
        free_by = asked_at + GRACE_SECONDS + len(earlier) * CHUNK_SECONDS
        seconds = close_seconds(self._timeout)
        if not _are_done(earlier, free_by):
            warn(f"{name_worker(actor.envs)} was still busy, and was killed with no close().")
        elif not _are_done([closing], free_by + seconds * len(actor.envs)):
            warn(f"{name_worker(actor.envs)} was killed: close() took over {seconds:g} s.")
        else:
            actor.read()
            if actor.loss is None:
                result = actor.replies.pop()
                if isinstance(result, VecmaskError):
                    warn(str(result))


def _are_done(awaited: Sequence[futures.Future[Any]], deadline: float) -> bool:
    return not futures.wait(awaited, max(0.0, deadline - time.monotonic())).not_done
