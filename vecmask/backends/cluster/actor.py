"""One Ray actor, from the trainer's side: what it has been asked, and what became of it."""

import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, NamedTuple

import ray

from vecmask.backends.cluster.connection import with_import_hint
from vecmask.backends.cluster.host import Host, Reply
from vecmask.backends.packing import unpack
from vecmask.backends.pool import Pieces, hung, worker_failure
from vecmask.errors import WorkerError

_ASKED_AHEAD = 2
"""With a second request in its queue, an actor goes from piece to piece without a pause."""

_RemoteHost: Any = ray.remote(max_restarts=0)(Host)


class _Request(NamedTuple):
    """`allowance` is the seconds that it may take on top of the step timeout."""

    ref: Any  # Ray drops the answer with its last reference.
    future: Future[bytes | None]
    allowance: float
    is_wanted: bool


class Actor:
    """It is waited for through futures: `ray.get` and `ray.wait` swallow what a signal's handler raises.

    :param wake: called with this actor, in a thread of Ray's, when it has answered
    :param on_reply: is shown each reply that is read, with `envs`
    :param piece_seconds: the allowance of each piece of a stream
    """

    def __init__(
        self,
        make_group: bytes,
        envs: range,
        cpus: int,
        wake: Callable[["Actor"], None],
        on_reply: Callable[[range, Reply], None],
        piece_seconds: float,
    ) -> None:
        self.envs, self._wake, self._on_reply, self._piece_seconds = envs, wake, on_reply, piece_seconds
        self._handle = _RemoteHost.options(num_cpus=cpus).remote(make_group)
        self.is_up: Future[None] = self._handle.is_up.remote().future()
        self.requests: deque[_Request] = deque()
        self.replies: deque[Any] = deque()
        self.pieces = Pieces()
        self.loss: WorkerError | None = None
        self.is_warm = self.is_streaming = False
        self._heard_at = 0.0

    def ask(self, method: str, *args: Any, allowance: float = 0.0, is_wanted: bool = True) -> None:
        if self.loss is not None:
            if is_wanted:
                self._deliver(self.loss)
            return
        if not self.requests:
            self._heard_at = time.monotonic()
        ref = getattr(self._handle, method).remote(*args)
        self.requests.append(request := _Request(ref, ref.future(), allowance, is_wanted))
        request.future.add_done_callback(lambda _: self._wake(self))

    def read(self) -> None:
        """Take in the answers that have come, in the order of the requests."""
        while self.requests and self.requests[0].future.done():
            if (error := self.requests[0].future.exception()) is not None:
                return self._lose(f"was lost ({type(error).__name__})", f"\n\n{error}")
            request, self._heard_at = self.requests.popleft(), time.monotonic()
            if (answer := request.future.result()) is None:
                continue
            reply: Reply = unpack(answer)
            self._on_reply(self.envs, reply)  # Wanted or not, it tells what the envs have done.
            if request.is_wanted:
                self._deliver(unpack(reply.result), reply.has_more, len(reply.result))
                if not self.pieces.is_full:
                    self.ask_for_pieces()
            if request.is_wanted and not reply.has_more:
                self.requests.clear()  # The piece that was asked for ahead does not exist.

    def ask_for_pieces(self) -> None:
        """Keep a stream going, if there is one. Unasked, the worker waits."""
        while self.is_streaming and len(self.requests) < _ASKED_AHEAD:
            self.ask("next_piece", allowance=self._piece_seconds)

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
        """The trainer cannot see which env it is in, so it has the timeout for a step and a reset of each."""
        if not self.requests or self.requests[0].future.done():
            return False
        seconds = 2 * timeout * len(self.envs) + self.requests[0].allowance
        return time.monotonic() - self._heard_at > seconds

    def kill_as_hung(self, timeout: float) -> None:
        self.kill()
        self._lose(hung(timeout))

    def kill(self) -> None:
        if ray.is_initialized():
            ray.kill(self._handle)

    def _lose(self, cause: str, details: str = "") -> None:
        self.loss = worker_failure(self.envs, cause, details)
        if any(request.is_wanted for request in self.requests):
            self._deliver(self.loss)
        self.requests.clear()
