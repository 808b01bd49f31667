"""The trainer's side: spread the envs over workers, and hand them each step."""

from collections.abc import Callable, Generator
from contextlib import suppress
from functools import partial
from itertools import accumulate, pairwise
from operator import itemgetter
from typing import Any, Self

import cloudpickle
import gymnasium as gym
import numpy as np

from vecmask.backends.base import Actions, BackendConfig, EnvFns, RolloutActor, StepBatch
from vecmask.backends.buffers import StepBuffers
from vecmask.backends.collecting import CHUNK_SECONDS, Chunk, Request, join
from vecmask.backends.cores import usable_cores
from vecmask.backends.group import StepExtras
from vecmask.backends.grouped import GroupedBackend, Spaces
from vecmask.backends.shared_memory.packing import ByValue
from vecmask.backends.shared_memory.pool import WorkerPool
from vecmask.backends.shared_memory.segment import Segment
from vecmask.backends.shared_memory.worker import WorkerGroup
from vecmask.errors import VecmaskError, WorkerError
from vecmask.masks.options import MaskOptions
from vecmask.nested import map_leaves, take


class SharedMemoryBackend(GroupedBackend):
    """A worker that fails is rebuilt, `max_restarts` times in all. A MaskError is no crash, and is raised.

    The episodes of a rebuilt worker end as truncated at their last observation, in rows that are not valid.
    """

    has_workers = True

    def __init__(
        self,
        env_fns: EnvFns,
        masks: MaskOptions,
        n_workers: int,
        start_method: str | None = None,
        step_timeout: float | None = None,
        max_restarts: int = 0,
    ) -> None:
        n_workers = min(n_workers, len(env_fns))
        size, extra = divmod(len(env_fns), n_workers)
        bounds = accumulate((size + (worker < extra) for worker in range(n_workers)), initial=0)
        self.shares = [range(low, high) for low, high in pairwise(bounds)]
        self.restarts: list[WorkerError] = []
        self.has_invalid_rows = max_restarts > 0
        self._max_restarts = max_restarts
        self._seeds: dict[int, int] = {}
        self._env_ids: np.ndarray | None = None
        self._followed: StepBatch | None = None
        self._segment = Segment()
        threads = max(1, usable_cores() // n_workers)
        hosts = [
            (partial(WorkerGroup, [ByValue(env_fns[i]) for i in envs], envs[0], self._segment, threads), envs)
            for envs in self.shares
        ]
        try:
            self.pool = WorkerPool(hosts, start_method, threads, step_timeout)
        except BaseException:
            self._segment.close()
            raise
        super().__init__(masks)

    @classmethod
    def from_config(cls, config: BackendConfig) -> Self:
        limits = config.step_timeout, config.max_restarts
        return cls(config.env_fns(), config.masks, config.n_workers, None, *limits)

    def _build(self, call: Callable[..., list[Any]] | None = None) -> list[Spaces]:
        call = call or self.pool.call
        if None in (found := call("build", makes_envs=True)):
            # The id may have been registered in a notebook or a function, which no worker has run.
            call("register", _registered_specs())
            found = call("build", makes_envs=True)
        return [spaces for group in found for spaces in group]

    def _allocate(self, n_envs: int, spaces: Spaces) -> StepBuffers:
        buffers = StepBuffers(n_envs, *spaces, self._segment.map)
        self.pool.call("map_buffers", n_envs, *spaces)
        return buffers

    def _on_groups(self, method: str, *args: Any) -> list[Any]:
        if method != "reset" or not self.has_invalid_rows:
            return self.pool.call(method, *args)
        self._seeds |= {index: own["seed"] for index, own in args[0].items() if own["seed"] is not None}
        self._remember()
        self.pool.send_calls(method, [args] * len(self.shares))
        return self._gather_or_restart(starting=args[0])

    def send(self, actions: Actions, env_ids: np.ndarray | None = None) -> None:
        self.pool.settle()
        self._env_ids = env_ids
        if self.has_invalid_rows:
            self._remember()
        if env_ids is None and (code := self._buffers.write_actions(actions)) is not None:
            self.pool.send_step(ord(code))
            return
        by_env = dict(zip(range(len(actions)) if env_ids is None else env_ids.tolist(), actions, strict=True))
        shares = [({index: by_env[index] for index in envs if index in by_env},) for envs in self.shares]
        self.pool.send_calls("step_some", shares)

    def recv(self) -> StepBatch:
        groups = self._gather_or_restart() if self.has_invalid_rows else self.pool.gather()
        return self._batch(groups, self._env_ids)

    def collect(
        self, actor: RolloutActor, n_steps: int, keeps_infos: bool = True
    ) -> Generator[tuple[np.ndarray, StepBatch]]:
        self.pool.settle()
        # A worker that is killed takes with it the steps that it has not handed over.
        seconds = 0.0 if self.has_invalid_rows else CHUNK_SECONDS
        request = Request(actor, range(n_steps), self._observations(), self.masks(), keeps_infos, seconds)
        chunks: dict[int, Chunk] = {}
        try:
            self.pool.stream(range(len(self.shares)), "collect", request)
            while request.steps:
                for position in range(len(self.shares)):
                    if position not in chunks or not chunks[position].extras:
                        chunks[position] = self._next_chunk(position, request)
                actions, obs, rewards, masks, extras = join(list(chunks.values()))
                for step, own in enumerate(extras):
                    rows = obs[step] if type(obs) is np.ndarray else map_leaves(itemgetter(step), obs)
                    arrays = rows, rewards[step], masks[step] if self._has_masks else None
                    batch = self._followed = self._batch((own,), None, arrays)
                    yield actions[step], batch
                chunks = {position: chunk.after(len(extras)) for position, chunk in chunks.items()}
                request = request._replace(
                    steps=request.steps[len(extras) :], obs=batch.obs, masks=batch.masks
                )
        finally:
            self._followed = None
            self.pool.cancel_streams()

    def _next_chunk(self, position: int, request: Request) -> Chunk:
        """`request` is for the steps that are left."""
        while True:
            try:
                return self.pool.next_piece(position, watches_all=not self.has_invalid_rows)
            except VecmaskError as failure:
                if not self.has_invalid_rows:
                    raise
                self._before = request.obs, request.masks
                extras = list(map(self._cut_short, self._restart(position, failure)))
                self.pool.stream([position], "collect", request._replace(restart=extras))

    def masks(self) -> np.ndarray | None:
        if self._followed is None:
            return super().masks()
        return None if self._followed.masks is None else self._followed.masks.copy()

    def close(self) -> None:
        self.pool.close()
        self._segment.close()
        vars(self).pop("_buffers", None)

    # Restarts

    def _remember(self) -> None:
        """A worker that fails may have overwritten any of its rows."""
        has_begun = not self._buffers.pickled_keys or all(own[-1] is not None for own in self._extras)
        obs = self._observations() if has_begun else None
        self._before = obs, self._buffers.masks.copy() if self._has_masks else None

    def _gather_or_restart(self, starting: Any = ()) -> list[list[StepExtras] | None]:
        """`starting` has the envs that were to be reset anyway, whose episodes no restart can cut short."""
        groups = self.pool.gather_each()
        for position, failure in enumerate(groups):
            if isinstance(failure, VecmaskError):
                extras = self._restart(position, failure)
                groups[position] = [
                    extra if extra[0] in starting else self._cut_short(extra) for extra in extras
                ]
        return groups

    def _cut_short(self, extra: StepExtras) -> StepExtras:
        (index, info, start, pickled), (obs, masks) = extra, self._before
        assert start is not None
        self._buffers.rewards[index] = 0
        final_mask = None if masks is None else masks[index]
        start = start._replace(truncated=True, final_obs=take(obs, index), final_mask=final_mask, valid=False)
        return index, info, start, pickled

    def _restart(self, position: int, failure: VecmaskError) -> list[StepExtras]:
        call = partial(self.pool.call_one, position)
        while isinstance(failure, WorkerError) and len(self.restarts) < self._max_restarts:
            self.restarts.append(failure)
            try:
                self.pool.replace(position)
                self._build(lambda *request, **options: [call(*request, **options)])
                call("map_buffers", self.num_envs, self.observation_space, self.action_space)
                call("use_masks", self.mask_options)
                arguments = {index: {"seed": self._fresh_seed(index)} for index in self.shares[position]}
                return call("reset", arguments)
            except WorkerError as error:
                failure = error
        if isinstance(failure, WorkerError):
            headline, newline, details = str(failure).partition("\n")
            failure.args = (f"{headline} All {self._max_restarts} restarts are used up.{newline}{details}",)
        raise failure

    def _fresh_seed(self, index: int) -> int | None:
        """Repeatable, and not the seed whose episodes have led to the failure."""
        if index not in self._seeds:
            return None
        return int(np.random.SeedSequence([self._seeds[index], len(self.restarts)]).generate_state(1)[0] >> 2)


def _registered_specs() -> dict[str, bytes]:
    specs = {}
    for env_id, spec in gym.registry.items():
        with suppress(Exception):  # If this is the id that is wanted, the worker says that it is unknown.
            specs[env_id] = cloudpickle.dumps(spec)
    return specs
