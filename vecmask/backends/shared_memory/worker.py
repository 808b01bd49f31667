"""The life of a worker process: take a request, pass it to the object that it hosts, reply."""

import multiprocessing
import os
import random
import signal
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from multiprocessing import connection
from typing import Any

import gymnasium as gym
import numpy as np

from vecmask.backends.base import EnvFns
from vecmask.backends.buffers import StepBuffers
from vecmask.backends.group import StepExtras
from vecmask.backends.packing import Packer, pack_flat_infos, unpack
from vecmask.backends.shared_memory.channel import Channel
from vecmask.backends.shared_memory.segment import Segment
from vecmask.backends.streams import tolerate_closed_streams
from vecmask.backends.worker_group import WorkerGroup, as_failure, pack_result
from vecmask.seeds import seed_global_generators

CALL, STREAM, CLOSE = 0, 1, 2
"""Request codes. Any other is the `ord` of the dtype code of a step's actions, which are in the buffer."""

DONE, FAILED = 0, 1


class SharedGroup(WorkerGroup):
    """Its buffers are the trainer's own memory."""

    def __init__(self, env_fns: EnvFns, first: int, segment: Segment, threads: int) -> None:
        super().__init__(env_fns, first, threads)
        self._segment = segment

    def map_buffers(self, n_envs: int, observation_space: gym.Space, action_space: gym.Space) -> None:
        self.attach(StepBuffers(n_envs, observation_space, action_space, self._segment.map))
        rows = slice(self.indices.start, self.indices.stop)
        self._actions = {ord(code): buffer[rows] for code, buffer in self.buffers.actions.items()}

    def step_shared(self, code: int) -> list[StepExtras]:
        # Copied: an env may keep its action, and the next step overwrites the buffer.
        return self.step(self._actions[code].copy())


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
                reply = DONE, (pack_flat_infos(extras) or pack_result(packer, extras)) if extras else b""
            elif code == STREAM:
                method, args = unpack(payload)
                for piece in getattr(host, method)(*args):
                    if end.cancelled[0]:
                        break
                    end.busy_with[0] = -1
                    pipe.send_bytes(pack_result(packer, piece))
                reply = DONE, b""
            else:
                method, args = unpack(payload) if code == CALL else ("close", ())
                result = getattr(host, method)(*args)
                reply = DONE, b"" if result is None else pack_result(packer, result)
        except Exception as error:
            reply = FAILED, packer.pack(as_failure(error))
        end.send(*reply)
        if code == STREAM:
            pipe.send_bytes(b"")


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
