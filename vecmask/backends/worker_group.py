"""What any worker hosts, wherever its process is, and how it words its replies."""

import copy
import traceback
from collections.abc import Iterator
from itertools import chain
from typing import Any

import gymnasium as gym

from vecmask.backends import collecting
from vecmask.backends.base import EnvFns
from vecmask.backends.cores import cap_threads
from vecmask.backends.group import EnvGroup, StepExtras
from vecmask.backends.packing import Packer, unpack
from vecmask.errors import VecmaskError, WorkerError, one_line
from vecmask.seeds import seed_global_generators


class WorkerGroup(EnvGroup):
    """An `EnvGroup` with a process of its own, whose global state it may therefore change."""

    keep_info = dict  # Sending it makes the deep copy.

    def __init__(self, env_fns: EnvFns, first: int, threads: int) -> None:
        super().__init__(env_fns, first)
        self._threads, self._knows_all_ids = threads, False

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

    def collect(self, request: collecting.Request) -> Iterator[collecting.Chunk]:
        return collecting.collect(self, request)

    def reset(self, arguments: dict[int, dict[str, Any]]) -> list[StepExtras]:
        seed = arguments.get(self.indices.start, {}).get("seed")
        if seed is not None and not self._queues:
            seed_global_generators(seed)
        return super().reset(arguments)


def as_failure(error: Exception) -> VecmaskError:
    """What the trainer is to raise. Call it while `error` is being handled."""
    if isinstance(error, VecmaskError):
        return error
    return WorkerError(f"a worker failed: {traceback.format_exc()}", cause=one_line(error))


def pack_result(packer: Packer, result: Any) -> bytes:
    """If it cannot be pickled, the error names the env and the key."""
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
