"""What the transports share. A transport reaches workers: through shared memory, or over Ray.

On the trainer's side it is a `Pool`, and each worker hosts a `WorkerGroup`. `packing` has what goes between.
"""

import copy
import time
import warnings
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any, Generic, TypeVar

import cloudpickle
import gymnasium as gym

from vecmask.backends.contract import EnvFns, Info, Spaces
from vecmask.backends.cores import cap_threads, usable_cores
from vecmask.backends.group import EnvGroup, StepExtras
from vecmask.backends.packing import pack_request, unpack
from vecmask.backends.rollouts import Chunk, Request, collect
from vecmask.errors import VecmaskError, WorkerError
from vecmask.seeds import seed_global_generators

GRACE_SECONDS = 2.0
"""How long a worker has to finish its step before it is asked to close, and to exit afterwards."""

CLOSE_SECONDS = 10.0
"""How long each env's `close()` may take, unless the step timeout is longer."""

START_SECONDS = 10.0
"""What a worker with a core to itself gets on top of the timeout, to start, to import, or to make an env."""

SECONDS_TO_CATCH_UP = 1.0
"""How long one worker's failure in a rollout waits for the others' steps before it."""

CHECK_SECONDS = 0.1
"""How often a waiting trainer looks whether a worker has died or hung."""

MOST_WAITING_BYTES = 2**24
"""How far one worker's stream may run ahead of what the trainer has taken. Then it waits."""


def start_seconds(n_workers: int) -> float:
    """Return `START_SECONDS` for workers that share this machine's cores."""
    return START_SECONDS * max(1.0, n_workers / usable_cores())


def close_seconds(step_timeout: float | None) -> float:
    return max(CLOSE_SECONDS, step_timeout or 0)


# The trainer's side

HostRecipe = tuple[Callable[[], Any], range]
"""A function that makes the object which a worker hosts, and the envs that this object stands for."""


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


class WorkerHandle:
    """One worker, as the trainer knows it."""

    def __init__(self, envs: range) -> None:
        self.envs = envs
        self.pieces = Pieces()
        self.is_streaming = False

    def take_piece(self) -> Any:
        return self.pieces.popleft()

    def failure(self, cause: str, hint: str = "", busy_with: int = -1) -> WorkerError:
        """Return the error for a worker that has ended or hung, in the env `busy_with` if that is known."""
        suspects = self.envs
        if busy_with >= 0:
            index = max(busy_with, self.envs[0])
            suspects = range(index, index + 1)
        return WorkerError(f"{name_worker(suspects)} {cause}.{hint}", suspects[0], f"its process {cause}")

    def hang(self, timeout: float, busy_with: int = -1) -> WorkerError:
        return self.failure(f"hung: no answer within the step timeout of {timeout:g} s", busy_with=busy_with)


Handle = TypeVar("Handle", bound=WorkerHandle)


class Pool(ABC, Generic[Handle]):
    """Workers, known by their position, that each host one object and answer calls to it.

    A worker's failure is raised as a VecmaskError.

    :param timeout: the seconds that a worker may spend in one env at a time, whatever the call
    """

    def __init__(self, timeout: float | None) -> None:
        self._workers: list[Handle] = []
        self._timeout = timeout
        self._in_flight = False
        self._has_streamed = False
        self._next_check = 0.0

    def call(self, method: str, *args: Any, makes_envs: bool = False) -> list[Any]:
        """Call a method of every worker's object, and return the results in the workers' order."""
        self._ask_all(method, [pack_request(method, args)] * len(self._workers), makes_envs)
        return self.gather()

    def call_one(self, position: int, method: str, *args: Any, makes_envs: bool = False) -> Any:
        worker = self._workers[position]
        self._in_flight = True
        self._ask(worker, method, pack_request(method, args), makes_envs)
        result = self._reply_of(worker, False)
        self._in_flight = False
        return result

    def send_calls(self, method: str, args_by_worker: Sequence[tuple[Any, ...]]) -> None:
        """Start a call in every worker. `gather` or `gather_each` has the results."""
        self._ask_all(method, [pack_request(method, args) for args in args_by_worker], makes_envs=False)

    def _ask_all(self, method: str, requests: list[bytes], makes_envs: bool) -> None:
        self.settle()
        self._in_flight = True
        for worker, request in zip(self._workers, requests, strict=True):
            self._ask(worker, method, request, makes_envs)

    def gather(self) -> list[Any]:
        """Wait for every worker's reply. Raises the first failure."""
        if not self._in_flight:
            raise WorkerError("there is no step to wait for: call step_async() first.")
        results = [self._reply_of(worker, True) for worker in self._workers]
        self._in_flight = False
        return results

    def gather_each(self) -> list[Any]:
        """Wait for every worker's reply. One that fails has its error in the place of its result."""
        results = []
        for worker in self._workers:
            try:
                results.append(self._reply_of(worker, False))
            except VecmaskError as error:
                results.append(error)
        self._in_flight = False
        return results

    def stream(self, positions: Iterable[int], method: str, *args: Any) -> None:
        """Have some workers run a generator of their object, each at its own pace. Call `settle` first."""
        self._has_streamed = True
        self._start_streams([self._workers[position] for position in positions], pack_request(method, args))

    def next_piece(self, position: int, watches_all: bool) -> Any:
        """Return what that generator has yielded next. Its failure is raised in its turn.

        :param watches_all: while this worker gives nothing, raise another's failure
        """
        worker = self._workers[position]
        self._wait_for(worker, lambda other: other.pieces, watches_all)
        return raise_if_failure(worker.take_piece())

    def _wait_for(
        self, worker: Handle, inbox_of: Callable[[Handle], Sequence[Any] | Pieces], watches_all: bool
    ) -> None:
        """Listen until the worker's inbox has something. Its slowness must not hide another's failure."""
        patience = time.monotonic() + SECONDS_TO_CATCH_UP
        while not inbox_of(worker):
            if watches_all and time.monotonic() > patience:
                patience = time.monotonic() + CHECK_SECONDS
                for inbox in map(inbox_of, self._workers):
                    if inbox:
                        raise_if_failure(inbox[-1])
            self._listen()

    def settle(self) -> None:
        """Wait out a request whose replies nobody took, after a failure or a Ctrl-C, and drop them.

        A stream is waited out too. Its pieces are kept, unless it was cancelled.
        """
        if not self._workers:
            raise WorkerError("the workers have been closed.")
        if self._has_streamed:
            self._finish_streams()
            self._has_streamed = False
        if self._in_flight:
            self._drop_replies()
            self._in_flight = False

    def _is_check_due(self) -> bool:
        """Return True once in `CHECK_SECONDS`."""
        now = time.monotonic()
        if now <= self._next_check:
            return False
        self._next_check = now + CHECK_SECONDS
        return True

    @abstractmethod
    def cancel_streams(self) -> None: ...

    @abstractmethod
    def is_lost(self, position: int) -> bool:
        """Return whether the worker's process has ended."""

    @abstractmethod
    def replace(self, position: int) -> None:
        """End one worker, and start another in its place."""

    @abstractmethod
    def close(self) -> None:
        """Close the workers' envs if they let us, and end the workers whether they do or not."""

    @abstractmethod
    def _ask(self, worker: Handle, method: str, request: bytes, makes_envs: bool) -> None: ...

    @abstractmethod
    def _reply_of(self, worker: Handle, watches_all: bool) -> Any:
        """Wait for the worker's result, or raise its failure."""

    @abstractmethod
    def _drop_replies(self) -> None: ...

    @abstractmethod
    def _start_streams(self, workers: list[Handle], request: bytes) -> None: ...

    @abstractmethod
    def _listen(self) -> None:
        """Take in what the workers have sent, waiting `CHECK_SECONDS` at most."""

    @abstractmethod
    def _finish_streams(self) -> None: ...


def raise_if_failure(result: Any) -> Any:
    if isinstance(result, VecmaskError):
        raise result
    return result


def name_worker(envs: range) -> str:
    if len(envs) == 1:
        return f"env {envs[0]}: its worker"
    return f"the worker of env {envs[0]} to env {envs[-1]}"


def warn(text: str) -> None:
    warnings.warn(text, RuntimeWarning, stacklevel=1)


# The worker's side


class WorkerGroup(EnvGroup):
    """An `EnvGroup` with a process of its own, whose global state it may therefore change."""

    keep_info = dict  # Sending it makes the deep copy.

    def __init__(self, env_fns: EnvFns, first: int, threads: int) -> None:
        super().__init__(env_fns, first)
        self._threads = threads
        self._knows_all_ids = False

    @classmethod
    def recipes(cls, env_fns: EnvFns, shares: Sequence[range], **arguments: Any) -> list[HostRecipe]:
        """Return what a pool needs to host a group of this class for each share of the envs."""
        recipes: list[HostRecipe] = []
        for envs in shares:
            functions = [ByValue(env_fns[index]) for index in envs]
            recipes.append((partial(cls, functions, envs[0], **arguments), envs))
        return recipes

    def build(self) -> list[Spaces] | None:
        """Make the envs. Returns None if an id is unknown here, and `register` has not been called yet."""
        try:
            spaces = super().build()
        except WorkerError as error:
            if self._knows_all_ids or not isinstance(error.__cause__, gym.error.UnregisteredEnv):
                raise
            return None
        cap_threads(self._threads)
        return spaces

    def _unshared(self, env: gym.Env, index: int) -> gym.Env:
        # Under SubprocVecEnv it would have a process, and so a copy, of its own.
        return copy.deepcopy(env)

    def register(self, specs: dict[str, bytes]) -> None:
        """Learn the env ids that only the trainer's process knows."""
        self._knows_all_ids = True
        for env_id, spec in specs.items():
            if env_id not in gym.registry:
                gym.registry[env_id] = unpack(spec)

    def collect(self, request: Request) -> Iterator[Chunk]:
        return collect(self, request)

    def reset(self, arguments: dict[int, Info]) -> list[StepExtras]:
        seed = arguments.get(self.indices.start, {}).get("seed")
        if seed is not None and not self._queues:
            seed_global_generators(seed)
        return super().reset(arguments)


class ByValue:
    """Carries a function into a worker: by cloudpickle if it must be pickled, and untouched through a fork.

    It is unpickled only when called, so that a failure is reported for the env that it belongs to.
    """

    def __init__(self, function: Any) -> None:
        self._function = function

    def __getstate__(self) -> dict[str, bytes]:
        return {"_function": cloudpickle.dumps(self._function)}

    def __call__(self) -> Any:
        if isinstance(self._function, bytes):
            return unpack(self._function)()
        return self._function()
