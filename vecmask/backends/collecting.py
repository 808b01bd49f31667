"""Rollouts beside the envs: a group steps by itself with an actor, and hands over its steps in chunks."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from operator import itemgetter
from time import perf_counter
from typing import Any, NamedTuple

import numpy as np

from vecmask import nested
from vecmask.backends.contract import RolloutActor
from vecmask.backends.group import EnvGroup, StepExtras
from vecmask.envs.preprocessing import Stage
from vecmask.nested import Obs, map_leaves, snapshot

ActFn = Callable[[Obs, np.ndarray | None, int, int], np.ndarray]
"""Takes a batch as the model sees it, its masks, a seed and the first row's draw, like `CompiledActor`."""


_CHUNK_BYTES = 2**22
"""The most that a chunk's observations take, unless one step's do."""


class ChunkSeconds(NamedTuple):
    """How long a group steps before it hands its steps over: at first, and at most as the chunks grow."""

    first: float
    longest: float


@dataclass
class PolicyActor:
    """A policy under a copy of the trainer's stack, from the bottom up.

    :param first_obs: the stack's newest output, for all the slots
    """

    policy: ActFn
    stages: Sequence[Stage]
    first_obs: Obs
    n_slots: int
    seed: int
    uses_masks: bool

    def begin(self, slots: range, envs: Sequence[Any]) -> None:
        rows = slice(slots.start, slots.stop)
        self.first_obs, self._first_slot = nested.take(self.first_obs, rows), slots.start
        for stage in self.stages:
            stage.keep(rows)

    def rest(self, slots: Iterable[int]) -> None:
        """A policy keeps no state that such rows could spoil."""

    def act(
        self, step: int, obs: Obs, masks: np.ndarray | None, starts: np.ndarray | None
    ) -> tuple[Any, Any]:
        if self.first_obs is not None:
            obs, self.first_obs = self.first_obs, None
        else:
            for stage in self.stages:
                obs = stage.observations(obs, starts)
        masks = masks if self.uses_masks else None
        own = actions = self.policy(obs, masks, self.seed, step * self.n_slots + self._first_slot)
        for stage in self.stages[::-1]:
            own = stage.actions(own)
        return actions, own.copy() if own is actions else own  # An env may change its action in place.


class Chunk(NamedTuple):
    """Steps in a row, stacked over time. `extras` has a list for each.

    :param is_at_rest: its envs stand still from its last step on, so no chunk follows it
    """

    actions: np.ndarray
    obs: Obs
    rewards: np.ndarray
    masks: np.ndarray
    extras: list[list[StepExtras]]
    is_at_rest: bool = False

    def after(self, count: int) -> "Chunk":
        """Spelt out for speed: among many workers, it is called for each at nearly every step."""
        (actions, obs, rewards, masks, extras, is_at_rest), rest = self, itemgetter(slice(count, None))
        if is_at_rest and count == len(extras):
            return self._last_step_repeated(times=256)
        return Chunk(
            rest(actions), map_leaves(rest, obs), rest(rewards), rest(masks), rest(extras), is_at_rest
        )

    def _last_step_repeated(self, times: int) -> "Chunk":
        arrays = map_leaves(lambda array: np.broadcast_to(array[-1], (times, *array.shape[1:])), self[:4])
        return Chunk(*arrays, [self.extras[-1]] * times, True)  # type: ignore[call-arg]


def join(chunks: Sequence[Chunk]) -> Chunk:
    """The steps that all the groups have, side by side."""
    count = min(len(chunk.extras) for chunk in chunks)
    arrays = map_leaves(
        lambda *own: np.concatenate([one[:count] for one in own], 1), *(one[:4] for one in chunks)
    )
    extras = [
        [one for own in step for one in own] for step in zip(*(one.extras for one in chunks), strict=False)
    ]
    return Chunk(*arrays, extras)  # type: ignore[call-arg]


class Request(NamedTuple):
    """What a group is to collect, from `obs` and `masks`, which are the whole backend's.

    :param keeps_infos: those of steps in the middle of an episode too
    :param restart: for a rebuilt group, what happened in the first step, which is then not taken
    """

    actor: RolloutActor
    steps: range
    obs: Obs
    masks: np.ndarray | None
    keeps_infos: bool
    chunk_seconds: ChunkSeconds
    restart: list[StepExtras] | None = None


def collect(group: EnvGroup, request: Request) -> Iterator[Chunk]:
    """If a step fails, those before it are handed over first."""
    actor, steps, obs, masks, keeps_infos, chunk_seconds, restart = request
    buffers, rows = group.buffers, slice(group.indices.start, group.indices.stop)
    obs, masks = nested.take(obs, rows), None if masks is None else masks[rows]
    rewards, flags = buffers.rewards[rows], buffers.masks[rows, : 0 if masks is None else None]
    actor.begin(group.indices, list(group.envs.values()))
    starts: np.ndarray | None = None
    taken: list[tuple[Any, ...]] = []
    seconds = chunk_seconds.first
    due = perf_counter() + seconds
    step_bytes = sum(array.nbytes for _, array in nested.leaves(obs)) + flags.nbytes
    resting: set[int] = set()
    try:
        for step in steps:
            if len(group.resting) > len(resting):
                actor.rest(group.resting - resting)
                resting = set(group.resting)
            actions, own = actor.act(step, obs, masks, starts)
            extras, restart = restart or group.step(own), None
            starts, kept = _starts_in(extras, group.indices), _worth_sending(extras, keeps_infos)
            obs, new_masks = buffers.read_observations(rows, extras), flags.copy()
            masks = None if masks is None else new_masks
            taken.append((actions, obs, rewards.copy(), new_masks, kept))
            if len(resting) == len(group.indices):
                yield _stacked(taken)._replace(is_at_rest=True)
                return
            if perf_counter() > due or len(taken) * step_bytes > _CHUNK_BYTES:
                chunk, taken = _stacked(taken), []
                yield chunk
                due = perf_counter() + (seconds := min(1.5 * seconds, chunk_seconds.longest))
    except Exception:
        if taken:
            yield _stacked(taken)
        raise
    if taken:
        yield _stacked(taken)


def _starts_in(extras: list[StepExtras], indices: range) -> np.ndarray | None:
    """Which of the group's envs have begun an episode. None in most steps, where none has."""
    starts = None
    for index, _, start, _ in extras:
        if start is not None:
            starts = np.zeros(len(indices), bool) if starts is None else starts
            starts[index - indices.start] = True
    return starts


def _worth_sending(extras: list[StepExtras], keeps_infos: bool) -> list[StepExtras]:
    """Copied, since an env may change its infos before the chunk leaves. A final info is a copy already."""
    kept: list[StepExtras] = []
    for index, info, start, pickled in extras:
        if start is not None:
            kept.append((index, info, start._replace(reset_info=snapshot(start.reset_info)), pickled))
        elif keeps_infos or "episode" in info:
            kept.append((index, snapshot(info), None, pickled))
        elif pickled is not None:
            kept.append((index, {}, None, pickled))
    return kept


def _stacked(steps: list[tuple[Any, ...]]) -> Chunk:
    actions, obs, rewards, masks, extras = zip(*steps, strict=True)
    observations = map_leaves(lambda *arrays: np.array(arrays), *obs)
    return Chunk(np.array(actions), observations, np.array(rewards), np.array(masks), list(extras))
