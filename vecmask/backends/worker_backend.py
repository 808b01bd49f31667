"""Envs in workers, from the trainer's side: their shares, rollouts and restarts, whatever the transport."""

from abc import abstractmethod
from collections.abc import Callable, Generator, Sequence
from contextlib import suppress
from itertools import accumulate, pairwise
from operator import itemgetter
from typing import Any

import cloudpickle
import gymnasium as gym
import numpy as np

from vecmask.backends.collecting import Chunk, ChunkSeconds, Request, join
from vecmask.backends.contract import Actions, RolloutActor, Spaces, StepBatch
from vecmask.backends.group import StepExtras
from vecmask.backends.in_process import GroupedBackend
from vecmask.backends.transport import Pool
from vecmask.errors import VecmaskError, WorkerError
from vecmask.masks.options import MaskOptions
from vecmask.nested import map_leaves, take
from vecmask.seeds import Stream, seed_for


def share_out(n_envs: int, n_workers: int) -> list[range]:
    n_workers = min(n_workers, n_envs)
    size, extra = divmod(n_envs, n_workers)
    bounds = accumulate((size + (worker < extra) for worker in range(n_workers)), initial=0)
    return [range(low, high) for low, high in pairwise(bounds)]


class WorkerBackend(GroupedBackend):
    """A worker that fails is rebuilt, `max_restarts` times in all. A MaskError is no crash, and is raised.

    The episodes of a rebuilt worker end as truncated at their last observation, in rows that are not valid.

    :param shares: the envs of each of the pool's workers
    :param chunk_seconds: how often a worker hands over the steps of a rollout
    """

    has_workers = True

    def __init__(
        self,
        pool: Pool,
        shares: list[range],
        masks: MaskOptions,
        max_restarts: int,
        chunk_seconds: ChunkSeconds,
    ) -> None:
        self.pool, self.shares = pool, shares
        self.restarts: list[WorkerError] = []
        self.has_invalid_rows = max_restarts > 0
        self._max_restarts, self._chunk_seconds = max_restarts, chunk_seconds
        self._seeds: dict[int, int] = {}
        self._env_ids: np.ndarray | None = None
        self._followed: StepBatch | None = None
        self._unreported: dict[int, list[StepExtras]] = {}
        """For each worker that was rebuilt between two steps, what it gives in the place of the next."""
        super().__init__(masks)

    @property
    def envs_by_process(self) -> Sequence[range]:
        return self.shares

    @abstractmethod
    def _attach(self, call: Callable[..., list[Any]], n_envs: int, spaces: Spaces) -> None:
        """Give the groups that `call` reaches their buffers, once they have made their envs."""

    def _build(self, call: Callable[..., list[Any]] | None = None) -> list[Spaces]:
        call = call or self.pool.call
        if None in (found := call("build", makes_envs=True)):
            # The id may have been registered in a notebook or a function, which no worker has run.
            call("register", _registered_specs())
            found = call("build", makes_envs=True)
        return [spaces for group in found for spaces in group]

    def _on_groups(self, method: str, *args: Any) -> list[Any]:
        if not self.has_invalid_rows or self._followed is not None:
            return self.pool.call(method, *args)
        self.pool.settle()
        self._remember()
        self.pool.send_calls(method, [args] * len(self.shares))
        if method != "reset":
            return self._gather_or_repeat(method, args)
        self._seeds |= {index: own["seed"] for index, own in args[0].items() if own["seed"] is not None}
        return self._gather_or_restart(starting=args[0])

    def send(self, actions: Actions, env_ids: np.ndarray | None = None) -> None:
        self.pool.settle()
        self._env_ids = env_ids
        if self.has_invalid_rows:
            self._remember()
        if env_ids is None and not self._unreported and self._send_to_all(actions):
            return
        by_env = dict(zip(range(len(actions)) if env_ids is None else env_ids.tolist(), actions, strict=True))
        shares = [() if position in self._unreported else envs for position, envs in enumerate(self.shares)]
        own = [({index: by_env[index] for index in envs if index in by_env},) for envs in shares]
        self.pool.send_calls("step_some", own)

    def _send_to_all(self, actions: Actions) -> bool:
        """Start a step of all the envs in a quicker way, if there is one for such actions."""
        return False

    def recv(self) -> StepBatch:
        groups = self._gather_or_restart() if self.has_invalid_rows else self.pool.gather()
        return self._batch(groups, self._env_ids)

    def collect(
        self, actor: RolloutActor, n_steps: int, keeps_infos: bool = True
    ) -> Generator[tuple[np.ndarray, StepBatch]]:
        self.pool.settle()
        obs, masks = self._observations(), self.masks()
        request = Request(actor, range(n_steps), obs, masks, keeps_infos, self._chunk_seconds)
        chunks: dict[int, Chunk] = {}
        try:
            rebuilt, self._unreported = self._unreported, {}
            self.pool.stream(sorted(set(range(len(self.shares))) - set(rebuilt)), "collect", request)
            for position, own in rebuilt.items():
                self.pool.stream([position], "collect", request._replace(restart=own))
            while request.steps:
                for position in range(len(self.shares)):
                    if position not in chunks or not chunks[position].extras:
                        chunks[position] = self._next_chunk(position, request)
                actions, obs, rewards, masks, extras, _ = join(list(chunks.values()))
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

    # Restarts

    def _remember(self) -> None:
        """A worker that fails may have overwritten any of its rows."""
        has_begun = not self._buffers.pickled_keys or all(own[-1] is not None for own in self._extras)
        obs = self._observations() if has_begun else None
        self._before = obs, self._buffers.masks.copy() if self._has_masks else None

    def _gather_or_restart(self, starting: Any = ()) -> list[list[StepExtras] | None]:
        """`starting` has the envs that were to be reset anyway, whose episodes no restart can cut short."""
        groups, rebuilt, self._unreported = self.pool.gather_each(), self._unreported, {}
        for position, failure in enumerate(groups):
            if isinstance(failure, VecmaskError):
                extras = self._restart(position, failure)
                groups[position] = [
                    extra if extra[0] in starting else self._cut_short(extra) for extra in extras
                ]
            if position in rebuilt:
                cut_short = [extra for extra in rebuilt[position] if extra[0] not in starting]
                groups[position] = [*(groups[position] or ()), *cut_short]
        return groups

    def _gather_or_repeat(self, method: str, args: tuple[Any, ...]) -> list[Any]:
        """A worker may be lost while it idles, as an evaluation's mostly does. An env's error is raised."""
        results = self.pool.gather_each()
        for position, failure in enumerate(results):
            if isinstance(failure, VecmaskError):
                if not self.pool.is_lost(position):
                    raise failure
                extras = list(map(self._cut_short, self._restart(position, failure)))
                self._unreported.setdefault(position, extras)
                results[position] = self.pool.call_one(position, method, *args)
        return results

    def _cut_short(self, extra: StepExtras) -> StepExtras:
        (index, info, start, pickled), (obs, masks) = extra, self._before
        assert start is not None
        self._buffers.rewards[index] = 0
        final_obs = None if obs is None else take(obs, index)
        final_mask = None if masks is None else masks[index]
        start = start._replace(truncated=True, final_obs=final_obs, final_mask=final_mask, valid=False)
        return index, info, start, pickled

    def _restart(self, position: int, failure: VecmaskError) -> list[StepExtras]:
        def call(*request: Any, **options: Any) -> list[Any]:
            return [self.pool.call_one(position, *request, **options)]

        while isinstance(failure, WorkerError) and len(self.restarts) < self._max_restarts:
            self.restarts.append(failure)
            try:
                self.pool.replace(position)
                self._build(call)
                self._attach(call, self.num_envs, (self.observation_space, self.action_space))
                call("use_masks", self.mask_options)
                arguments = {index: {"seed": self._fresh_seed(index)} for index in self.shares[position]}
                return call("reset", arguments)[0]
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
        return seed_for(Stream.RESTARTED_ENV, self._seeds[index], len(self.restarts))


def _registered_specs() -> dict[str, bytes]:
    specs = {}
    for env_id, spec in gym.registry.items():
        with suppress(Exception):  # If this is the id that is wanted, the worker says that it is unknown.
            specs[env_id] = cloudpickle.dumps(spec)
    return specs
