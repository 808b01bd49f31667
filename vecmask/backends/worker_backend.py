"""Envs in workers, from the trainer's side: their shares, rollouts and restarts, whatever the transport."""

from abc import abstractmethod
from collections.abc import Callable, Collection, Generator, Sequence
from contextlib import suppress
from itertools import accumulate, pairwise
from typing import Any

import cloudpickle
import gymnasium as gym
import numpy as np

from vecmask.backends.contract import Actions, RolloutActor, Spaces, StepBatch
from vecmask.backends.group import StepExtras
from vecmask.backends.in_process import GroupedBackend
from vecmask.backends.rollouts import Chunk, Request, Rollout
from vecmask.backends.transport import Pool
from vecmask.errors import VecmaskError, WorkerError
from vecmask.masks.options import MaskOptions
from vecmask.nested import take
from vecmask.seeds import Stream, seed_for


def share_out(n_envs: int, n_workers: int) -> list[range]:
    """Return the envs of each worker. The first ones get one more where they do not divide evenly."""
    n_workers = min(n_workers, n_envs)
    size, n_larger = divmod(n_envs, n_workers)
    sizes = [size + 1] * n_larger + [size] * (n_workers - n_larger)
    return [range(low, high) for low, high in pairwise(accumulate(sizes, initial=0))]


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
        chunk_seconds: float,
    ) -> None:
        self.pool = pool
        self.shares = shares
        self.restarts: list[WorkerError] = []
        self.has_invalid_rows = max_restarts > 0
        self._max_restarts = max_restarts
        self._chunk_seconds = chunk_seconds
        self._seeds: dict[int, int] = {}
        self._env_ids: np.ndarray | None = None
        self._is_collecting = False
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
        groups = call("build", makes_envs=True)
        if None in groups:
            # The id may have been registered in a notebook or a function, which no worker has run.
            call("register", _registered_specs())
            groups = call("build", makes_envs=True)
        return [spaces for group in groups for spaces in group]

    def _on_groups(self, method: str, *args: Any) -> list[Any]:
        if not self.has_invalid_rows or self._is_collecting:
            return self.pool.call(method, *args)
        self.pool.settle()
        self._remember()
        self.pool.send_calls(method, [args] * len(self.shares))
        if method != "reset":
            return self._gather_or_repeat(method, args)
        (arguments_by_env,) = args
        for index, arguments in arguments_by_env.items():
            if arguments["seed"] is not None:
                self._seeds[index] = arguments["seed"]
        return self._gather_or_restart(starting=arguments_by_env)

    def send(self, actions: Actions, env_ids: np.ndarray | None = None) -> None:
        self.pool.settle()
        self._env_ids = env_ids
        if self.has_invalid_rows:
            self._remember()
        if env_ids is None and not self._unreported and self._send_to_all(actions):
            return
        picked = range(len(actions)) if env_ids is None else env_ids.tolist()
        by_env = dict(zip(picked, actions, strict=True))
        calls: list[tuple[Any, ...]] = []
        for position, envs in enumerate(self.shares):
            if position in self._unreported:
                calls.append(({},))
            else:
                calls.append(({index: by_env[index] for index in envs if index in by_env},))
        self.pool.send_calls("step_some", calls)

    def _send_to_all(self, actions: Actions) -> bool:
        """Start a step of all the envs in a quicker way, if there is one for such actions."""
        return False

    def recv(self) -> StepBatch:
        if self.has_invalid_rows:
            return self._batch(self._gather_or_restart(), self._env_ids)
        return self._batch(self.pool.gather(), self._env_ids)

    def rollouts(self, actor: RolloutActor, n_steps: int, keeps_infos: bool = True) -> Generator[Rollout]:
        self.pool.settle()
        obs, masks = self._observations(), self.masks()
        request = Request(actor, range(n_steps), obs, masks, keeps_infos, self._chunk_seconds)
        positions = range(len(self.shares))
        rebuilt = self._unreported
        self._unreported = {}
        chunks: dict[int, Chunk] = {}
        try:
            self._is_collecting = True
            self.pool.stream(sorted(set(positions) - set(rebuilt)), "collect", request)
            for position, extras in rebuilt.items():
                self.pool.stream([position], "collect", request._replace(restart=extras))
            while request.steps:
                for position in positions:
                    if position not in chunks or not chunks[position].extras:
                        chunks[position] = self._next_chunk(position, request)
                rollout = Rollout.joining(list(chunks.values()), self._has_masks)
                count = len(rollout.rewards)
                for position, chunk in chunks.items():
                    for extra in chunk.extras[count - 1]:
                        self._extras[extra[0]] = extra  # For the parts of its observation that are pickled.
                    chunks[position] = chunk.after(count)
                request = request.after(rollout)
                yield rollout
        finally:
            self._is_collecting = False
            self.pool.cancel_streams()

    def _next_chunk(self, position: int, request: Request) -> Chunk:
        """Wait for a worker's next chunk. One that is rebuilt gets `request`, for the steps that are left."""
        while True:
            try:
                return self.pool.next_piece(position, watches_all=not self.has_invalid_rows)
            except VecmaskError as failure:
                if not self.has_invalid_rows:
                    raise
                self._before = request.obs, request.masks
                extras = self._restart_mid_episode(position, failure)
                self.pool.stream([position], "collect", request._replace(restart=extras))

    # Restarts

    def _remember(self) -> None:
        """Keep the observations and masks, since a worker that fails may overwrite any of its rows."""
        has_begun = not self._buffers.pickled_keys or all(extra[-1] is not None for extra in self._extras)
        obs = self._observations() if has_begun else None
        masks = self._buffers.masks.copy() if self._has_masks else None
        self._before = obs, masks

    def _gather_or_restart(self, starting: Collection[int] = ()) -> list[list[StepExtras] | None]:
        """Wait for each worker's step or reset, and rebuild those that have failed.

        :param starting: the envs that were to be reset anyway, whose episodes no restart can cut short
        """
        groups = self.pool.gather_each()
        rebuilt = self._unreported
        self._unreported = {}
        for position, result in enumerate(groups):
            if isinstance(result, VecmaskError):
                groups[position] = self._restart_mid_episode(position, result, starting)
            if position in rebuilt:
                cut_short = [extra for extra in rebuilt[position] if extra[0] not in starting]
                groups[position] = [*(groups[position] or ()), *cut_short]
        return groups

    def _gather_or_repeat(self, method: str, args: tuple[Any, ...]) -> list[Any]:
        """Wait for a call's results, and repeat it in the place of each worker that was lost.

        That may happen while it idles, as an evaluation's mostly does. An env's own error is raised.
        """
        results = self.pool.gather_each()
        for position, failure in enumerate(results):
            if isinstance(failure, VecmaskError):
                if not self.pool.is_lost(position):
                    raise failure
                self._unreported.setdefault(position, self._restart_mid_episode(position, failure))
                results[position] = self.pool.call_one(position, method, *args)
        return results

    def _restart_mid_episode(
        self, position: int, failure: VecmaskError, starting: Collection[int] = ()
    ) -> list[StepExtras]:
        """Rebuild a worker, and return a step that cuts short the episode of each env not in `starting`."""
        resets = self._restart(position, failure)
        return [extra if extra[0] in starting else self._cut_short(extra) for extra in resets]

    def _cut_short(self, extra: StepExtras) -> StepExtras:
        """Return a rebuilt env's reset as the truncation of its episode, in an invalid row."""
        index, info, start, pickled = extra
        obs, masks = self._before
        assert start is not None
        self._buffers.rewards[index] = 0
        final_obs = None if obs is None else take(obs, index)
        final_mask = None if masks is None else masks[index]
        start = start._replace(truncated=True, final_obs=final_obs, final_mask=final_mask, valid=False)
        return index, info, start, pickled

    def _restart(self, position: int, failure: VecmaskError) -> list[StepExtras]:
        """Rebuild a worker and reset its envs, or raise its failure if no restart is left."""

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
        """Return a seed that is repeatable, and not the one whose episodes have led to the failure."""
        if index not in self._seeds:
            return None
        return seed_for(Stream.RESTARTED_ENV, self._seeds[index], len(self.restarts))


def _registered_specs() -> dict[str, bytes]:
    specs = {}
    for env_id, spec in gym.registry.items():
        with suppress(Exception):  # If this is the id that is wanted, the worker says that it is unknown.
            specs[env_id] = cloudpickle.dumps(spec)
    return specs
