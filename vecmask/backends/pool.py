"""What a `WorkerBackend` asks of its transport, and the limits and words that all transports share."""

from collections import deque
from collections.abc import Iterable, Sequence
from typing import Any, Protocol

from vecmask.errors import WorkerError

GRACE_SECONDS = 2.0
"""How long a worker has to finish its step before it is asked to close, and to exit afterwards."""

CLOSE_SECONDS = 10.0
"""How long each env's `close()` may take, unless the step timeout is longer."""

START_SECONDS = 10.0
"""What a worker with a core to itself gets on top of the timeout, to start, to import, or to make an env."""

SECONDS_TO_CATCH_UP = 1.0
"""How long one worker's failure in a rollout waits for the others' steps before it."""


MOST_WAITING_BYTES = 2**24
"""How far one worker's stream may run ahead of what the trainer has taken. Then it waits."""


class Pieces:
    """What has come of a streamed reply and is yet to be taken. If that has failed, the error is last."""

    def __init__(self) -> None:
        self._waiting: deque[tuple[Any, int]] = deque()
        self._bytes = 0

    def __len__(self) -> int:
        return len(self._waiting)

    def __getitem__(self, index: int) -> Any:
        return self._waiting[index][0]

    @property
    def is_full(self) -> bool:
        return self._bytes > MOST_WAITING_BYTES

    def append(self, piece: Any, size: int = 0) -> None:
        self._waiting.append((piece, size))
        self._bytes += size

    def popleft(self) -> Any:
        piece, size = self._waiting.popleft()
        self._bytes -= size
        return piece

    def clear(self) -> None:
        self._waiting.clear()
        self._bytes = 0


class Pool(Protocol):
    """Workers that each host a `WorkerGroup`, known by position. A failure is a VecmaskError."""

    def call(self, method: str, *args: Any, makes_envs: bool = False) -> list[Any]:
        """Call a method of every worker's group, and return the results in the workers' order."""

    def call_one(self, position: int, method: str, *args: Any, makes_envs: bool = False) -> Any: ...

    def send_calls(self, method: str, args_by_worker: Sequence[tuple[Any, ...]]) -> None: ...

    def gather(self) -> list[Any]:
        """Wait for every worker's reply. Raises the first failure."""

    def gather_each(self) -> list[Any]:
        """Like `gather`, but a worker that fails has its error in the place of its result."""

    def stream(self, positions: Iterable[int], method: str, *args: Any) -> None:
        """Have some workers run a generator of their group, each at its own pace. Call `settle` first."""

    def next_piece(self, position: int, watches_all: bool) -> Any:
        """What that generator has yielded next. Its failure is raised in its turn.

        :param watches_all: while this worker gives nothing, raise another's failure
        """

    def cancel_streams(self) -> None: ...

    def settle(self) -> None:
        """Wait out a request whose replies nobody took, after a failure or a Ctrl-C, and drop them.

        A stream is waited out too. Its pieces are kept, unless it was cancelled.
        """

    def is_lost(self, position: int) -> bool:
        """Whether its process has ended."""

    def replace(self, position: int) -> None:
        """End one worker, and start another in its place."""


def worker_failure(envs: range, cause: str, hint: str = "", busy_with: int = -1) -> WorkerError:
    """The process that hosts these envs has ended or hung, in the env `busy_with` if that is known."""
    index = max(busy_with, envs[0])
    name = name_worker(range(index, index + 1) if busy_with >= 0 else envs)
    return WorkerError(f"{name} {cause}.{hint}", index, f"its process {cause}")


def name_worker(envs: range) -> str:
    return f"the worker of env {envs[0]} to env {envs[-1]}" if envs[1:] else f"env {envs[0]}: its worker"


def hung(timeout: float) -> str:
    return f"hung: no answer within the step timeout of {timeout:g} s"
