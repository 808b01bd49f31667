"""The life of a worker process: take a request, pass it to the object that it hosts, reply."""

import copy
import multiprocessing
import os
import random
import signal
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import chain
from multiprocessing import connection
from typing import Any

import gymnasium as gym
import numpy as np

from vecmask.backends import collecting
from vecmask.backends.base import EnvFns
from vecmask.backends.buffers import StepBuffers
from vecmask.backends.cores import cap_threads
from vecmask.backends.group import EnvGroup, StepExtras
from vecmask.backends.shared_memory.channel import Channel
from vecmask.backends.shared_memory.packing import Packer, pack_flat_infos, unpack
from vecmask.backends.shared_memory.segment import Segment
from vecmask.backends.streams import tolerate_closed_streams
from vecmask.envs.seeding import seed_global_generators
from vecmask.errors import VecmaskError, WorkerError, one_line

CALL, STREAM, CLOSE = 0, 1, 2
"""Request codes. Any other is the `ord` of the dtype code of a step's actions, which are in the buffer."""

DONE, FAILED = 0, 1


class WorkerGroup(EnvGroup):
    """An `EnvGroup` with a process of its own, whose global state it may therefore change."""

    keep_info = dict  # Sending it makes the deep copy.

    def __init__(self, env_fns: EnvFns, first: int, segment: Segment, threads: int) -> None:
        super().__init__(env_fns, first)
        self._segment, self._threads, self._knows_all_ids = segment, threads, False

    def build(self) -> list[tuple[gym.Space, gym.Space]] | None:
        """None if an env's id is unknown here, and the trainer has not been asked for its own yet."""
        try:
            found = super().build()
        except WorkerError as error:
            if self._knows_all_ids or not isinstance(error.__cause__, gym.error.UnregisteredEnv):
                raise
            return None
        cap_threads(self._threads)
        return found

    def _own_copy(self, env: gym.Env, index: int) -> gym.Env:
        """Under SubprocVecEnv it would have a process, and so a copy, of its own."""
        return copy.deepcopy(env)

    def register(self, specs: dict[str, bytes]) -> None:
        """Learn the env ids that only the trainer's process knows."""
        self._knows_all_ids = True
        for env_id, spec in specs.items():
            if env_id not in gym.registry:
                gym.registry[env_id] = unpack(spec)

    def map_buffers(self, n_envs: int, observation_space: gym.Space, action_space: gym.Space) -> None:
        self.attach(StepBuffers(n_envs, observation_space, action_space, self._segment.map))
        rows = slice(self.indices.start, self.indices.stop)
        self._actions = {ord(code): buffer[rows] for code, buffer in self.buffers.actions.items()}

    def step_shared(self, code: int) -> list[StepExtras]:
        # Copied: an env may keep its action, and the next step overwrites the buffer.
        return self.step(self._actions[code].copy())

    def collect(self, request: collecting.Request) -> Iterator[collecting.Chunk]:
        return collecting.collect(self, request)

    def reset(self, arguments: dict[int, dict[str, Any]]) -> list[StepExtras]:
        seed = arguments.get(self.indices.start, {}).get("seed")
        if seed is not None:
            seed_global_generators(seed)
        return super().reset(arguments)


def serve(
    channel: Channel, pipe: connection.Connection, make_host: Callable[[], Any], environ: dict[str, str]
) -> None:
    """The worker's main function."""
    init_worker(environ)
    end, packer, host = channel.worker_end(), Packer(), make_host()
    code, host.busy_with = CALL, end.busy_with
    while code != CLOSE:
        end.busy_with[0] = -1
        code, payload = end.receive()
        try:
            if code > CLOSE:
                extras = host.step_shared(code)
                reply = DONE, (pack_flat_infos(extras) or _pack(packer, extras)) if extras else b""
            elif code == STREAM:
                method, args = unpack(payload)
                for piece in getattr(host, method)(*args):
                    if end.cancelled[0]:
                        break
                    end.busy_with[0] = -1
                    pipe.send_bytes(_pack(packer, piece))
                reply = DONE, b""
            else:
                method, args = unpack(payload) if code == CALL else ("close", ())
                result = getattr(host, method)(*args)
                reply = DONE, b"" if result is None else _pack(packer, result)
        except VecmaskError as error:
            reply = FAILED, packer.pack(error)
        except Exception as error:
            failure = WorkerError(f"a worker failed: {traceback.format_exc()}", cause=one_line(error))
            reply = FAILED, packer.pack(failure)
        end.send(*reply)
        if code == STREAM:
            pipe.send_bytes(b"")


def _pack(packer: Packer, result: Any) -> bytes:
    try:
        return packer.pack(result)
    except Exception as error:
        entries = chain(*result.extras) if isinstance(result, collecting.Chunk) else result
        for index, value, *rest in (entry for entry in entries if isinstance(entry, tuple)):
            infos = [getattr(part, "reset_info", part) for part in (value, *rest)]
            parts = [item for info in infos if isinstance(info, dict) for item in info.items()]
            for key, part in (*parts, (None, (value, rest))):
                try:
                    packer.pack(part)
                except Exception:
                    what = "a value" if key is None else f"a value under the key {key!r}"
                    raise WorkerError(
                        f"env {index} gave {what} that cannot leave its process: {one_line(error)}. "
                        "Return plain data, or use the dummy backend.",
                        index if isinstance(index, int) else None,
                        one_line(error),
                    ) from error
        raise


def init_worker(environ: dict[str, str]) -> None:
    follow_the_trainer()
    # A fork server hands on the environment of the day it started.
    os.environ.clear()
    os.environ.update(environ)
    tolerate_closed_streams()
    # A forked process begins with its parent's generators, and so with those of every other worker.
    random.seed()
    seed_global_generators(int(np.random.SeedSequence().generate_state(1)[0]))
    # The flag has done its work in the trainer. Here it would only forbid an env to start processes.
    multiprocessing.current_process().daemon = False


def follow_the_trainer() -> None:
    """Leave Ctrl-C to the process that started this one, and end when that does, however it ends."""
    # A terminal sends Ctrl-C to the whole group. The trainer decides what follows, and closes the workers.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    trainer = multiprocessing.parent_process()
    if trainer is None:
        return
    if sys.platform == "linux":
        import fcntl

        # The kernel sends SIGKILL when the trainer's end of this pipe closes. That needs no thread here,
        # so it also ends a worker that hangs in C code with the GIL held.
        with suppress(OSError):
            fcntl.fcntl(trainer.sentinel, fcntl.F_SETOWN, os.getpid())
            fcntl.fcntl(trainer.sentinel, fcntl.F_SETSIG, signal.SIGKILL)
            fcntl.fcntl(trainer.sentinel, fcntl.F_SETFL, os.O_ASYNC)
    threading.Thread(target=_exit_with, args=(trainer.sentinel,), daemon=True).start()


def _exit_with(sentinel: int) -> None:
    connection.wait([sentinel])
    os._exit(1)
