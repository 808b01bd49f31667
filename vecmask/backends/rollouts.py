"""Rollouts in the workers: when they may act by themselves, how they do, and the arrays that come of it.

A worker steps its group with a copy of the actor, and sends a `Chunk` now and then. The trainer joins
the chunks of all the workers into a `Rollout`.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from operator import itemgetter
from time import perf_counter
from typing import Any, NamedTuple, Self

import numpy as np

from vecmask import nested
from vecmask.backends.buffers import StepBuffers
from vecmask.backends.contract import Info, RolloutActor, StepBatch
from vecmask.backends.group import EnvGroup, StepExtras
from vecmask.envs.infos import TURN
from vecmask.envs.pipeline import Frames, Pipeline
from vecmask.nested import Obs, map_leaves, snapshot

ActFn = Callable[[Obs, np.ndarray | None, int, int], np.ndarray]
"""Takes a batch as the model sees it, its masks, a seed and the first row's draw, like `CompiledActor`."""

_CHUNK_BYTES = 2**22
"""The most that a chunk's arrays take, but for its last step."""

_STEPS_AT_REST = 256
"""The length of the chunks that stand for a group whose envs have all played their last episode."""


# Who acts


@dataclass(frozen=True)
class Conditions:
    """All that decides who picks the actions. Preflight reads it off the settings, and a model off itself.

    :param stack_obstacles: each reason why the envs cannot run ahead of their learner and its wrappers
    """

    stack_obstacles: Sequence[str]
    uses_sde: bool = False
    device: str = "cpu"
    runs_in_torch: bool = False
    has_running_statistics: bool = False
    callback_reads_steps: bool = False

    def obstacles(self) -> list[str]:
        """Return the reasons why the workers cannot act, whatever the user asks for."""
        obstacles = list(self.stack_obstacles)
        if self.uses_sde:
            obstacles.append("gSDE is on")
        if not self.device.startswith("cpu"):
            obstacles.append(f"the policy is on {self.device}")
        return obstacles

    def differences(self) -> dict[str, str]:
        """Return why the workers would not give lockstep's result, each with what they would do."""
        differences = {}
        if self.runs_in_torch:
            differences["the policy runs in torch"] = "each worker loads torch"
        if self.has_running_statistics:
            frozen = "observation statistics are frozen for a rollout"
            differences["observation statistics change at each step"] = frozen
        if self.callback_reads_steps:
            differences["a callback may read each step"] = "callbacks are called after the envs have gone on"
        return differences

    def reason_for_lockstep(self, rollouts: str) -> str | None:
        """Return why the trainer acts under this choice of `--rollouts`, or None if the workers do."""
        if rollouts == "lockstep":
            return "--rollouts lockstep"
        reasons = self.obstacles()
        if rollouts == "auto":
            reasons.extend(self.differences())
        return next(iter(reasons), None)


# In a worker


@dataclass
class PolicyActor:
    """A policy on top of the `Pipeline` of the trainer's stack.

    :param frames: those that the stack holds, for all the slots
    :param first_obs: the stack's newest output, for all the slots
    """

    policy: ActFn
    pipeline: Pipeline
    frames: Frames
    first_obs: Obs
    n_slots: int
    seed: int
    uses_masks: bool

    def begin(self, slots: range, envs: Sequence[Any]) -> None:
        rows = slice(slots.start, slots.stop)
        self._first_slot = slots.start
        self.first_obs = nested.take(self.first_obs, rows)
        self.frames = nested.take(self.frames, rows)

    def rest(self, slots: Iterable[int]) -> None:
        """A policy keeps no state that such rows could spoil."""

    def act(
        self, step: int, obs: Obs, masks: np.ndarray | None, starts: np.ndarray | None
    ) -> tuple[Any, Any]:
        has_stages = bool(self.pipeline.stages)  # Most have none, and a cheap env would feel the calls.
        if self.first_obs is not None:
            obs = self.first_obs
            self.first_obs = None
        elif has_stages:
            obs, self.frames = self.pipeline.observations(obs, self.frames, starts)
        if not self.uses_masks:
            masks = None
        actions = self.policy(obs, masks, self.seed, step * self.n_slots + self._first_slot)
        env_actions = self.pipeline.actions(actions) if has_stages else actions
        if env_actions is actions and actions.ndim > 1:
            env_actions = actions.copy()  # An env may change its action in place, unless that is a scalar.
        return actions, env_actions


class Request(NamedTuple):
    """What a group is to collect, from `obs` and `masks`, which are the whole backend's.

    :param keeps_infos: those of steps in the middle of an episode too
    :param chunk_seconds: how long it steps before it hands its steps over
    :param restart: for a rebuilt group, what happened in the first step, which is then not taken
    """

    actor: RolloutActor
    steps: range
    obs: Obs
    masks: np.ndarray | None
    keeps_infos: bool
    chunk_seconds: float
    restart: list[StepExtras] | None = None

    def after(self, rollout: "Rollout") -> "Request":
        """Return the request for the steps that follow these."""
        masks = None if rollout.masks is None else rollout.masks[-1].copy()
        steps = self.steps[len(rollout.rewards) :]
        return self._replace(steps=steps, obs=nested.take(rollout.obs, -1), masks=masks)


class Chunk(NamedTuple):
    """One group's steps in a row, stacked over time. `extras` has a list for each step.

    :param is_at_rest: its envs stand still from its last step on, so no chunk follows it
    """

    actions: np.ndarray
    obs: Obs
    rewards: np.ndarray
    masks: np.ndarray
    extras: list[list[StepExtras]]
    is_at_rest: bool = False

    def after(self, count: int) -> "Chunk":
        """Return the steps that follow the first `count`."""
        if self.is_at_rest and count == len(self.extras):
            return self._last_step_repeated()
        rest = itemgetter(slice(count, None))
        actions, obs, rewards, masks, extras, is_at_rest = self
        return Chunk(
            rest(actions), map_leaves(rest, obs), rest(rewards), rest(masks), rest(extras), is_at_rest
        )

    def _last_step_repeated(self) -> "Chunk":
        def repeated(array: np.ndarray) -> np.ndarray:
            return np.broadcast_to(array[-1], (_STEPS_AT_REST, *array.shape[1:]))

        actions, obs, rewards, masks = map_leaves(repeated, self[:4])
        return Chunk(actions, obs, rewards, masks, [self.extras[-1]] * _STEPS_AT_REST, is_at_rest=True)


class _Tape:
    """Records a group's rows of the buffers after each step.

    It appends their bytes, which is quicker than copying small arrays and stacking those.

    :ivar tracks: for each buffer, the bytes so far, and a view of what its rows hold now
    """

    def __init__(self, buffers: StepBuffers, envs: range, has_masks: bool) -> None:
        self.actions: list[Any] = []
        self.extras: list[list[StepExtras]] = []
        self._buffers = buffers
        self._has_masks = has_masks
        self._rows = buffers.results_of(envs)
        self.tracks = [(bytearray(), rows.data) for rows in self._rows]
        self.most_steps = _CHUNK_BYTES // sum(rows.nbytes for rows in self._rows) + 1

    def cut(self) -> Chunk:
        """Return the steps since the last cut."""
        arrays = []
        for rows, (track, _) in zip(self._rows, self.tracks, strict=True):
            arrays.append(np.ndarray((len(self.actions), *rows.shape), rows.dtype, track.copy()))
            track.clear()
        rewards, masks, *parts = arrays
        if not self._has_masks:
            masks = masks[:, :, :0]
        obs = self._buffers.observations_over_steps(parts, self.extras)
        chunk = Chunk(np.array(self.actions), obs, rewards, masks, self.extras)
        self.actions = []
        self.extras = []
        return chunk


def collect(group: EnvGroup, request: Request) -> Iterator[Chunk]:
    """Step the group with the request's actor. If a step fails, those before it are handed over first."""
    actor, buffers, indices = request.actor, group.buffers, group.indices
    rows = slice(indices.start, indices.stop)
    obs = nested.take(request.obs, rows)
    masks = live_masks = None
    if request.masks is not None:
        masks, live_masks = request.masks[rows], buffers.masks[rows]
    live_obs = buffers.live_observations(rows)
    tape = _Tape(buffers, indices, masks is not None)

    actor.begin(indices, list(group.envs.values()))
    starts: np.ndarray | None = None
    resting: set[int] = set()
    restart = request.restart
    due = perf_counter() + request.chunk_seconds
    try:
        for step in request.steps:
            if group.resting and len(group.resting) > len(resting):
                actor.rest(group.resting - resting)
                resting = set(group.resting)
            actions, env_actions = actor.act(step, obs, masks, starts)
            extras = restart or group.step(env_actions)
            restart = starts = None
            obs = buffers.read_observations(rows, extras) if live_obs is None else live_obs
            masks = live_masks
            if extras:
                extras, starts = _worth_sending(extras, indices, request.keeps_infos)
            tape.actions.append(actions)
            tape.extras.append(extras)
            for track, content in tape.tracks:
                track += content
            if resting and len(resting) == len(indices):
                yield tape.cut()._replace(is_at_rest=True)
                return
            if perf_counter() > due or len(tape.actions) >= tape.most_steps:
                yield tape.cut()
                due = perf_counter() + request.chunk_seconds
    except Exception:
        if tape.actions:
            yield tape.cut()
        raise
    if tape.actions:
        yield tape.cut()


def _worth_sending(
    extras: list[StepExtras], indices: range, keeps_infos: bool
) -> tuple[list[StepExtras], np.ndarray | None]:
    """Return the extras that the trainer needs, and which envs have begun an episode, if any has.

    They are copies, since an env may change its infos before the chunk leaves. A final info is one already.
    """
    kept: list[StepExtras] = []
    starts = None
    for index, info, start, pickled in extras:
        if start is not None:
            kept.append((index, info, start._replace(reset_info=snapshot(start.reset_info)), pickled))
            if starts is None:
                starts = np.zeros(len(indices), bool)
            starts[index - indices.start] = True
        elif keeps_infos or "episode" in info or TURN in info:
            kept.append((index, snapshot(info), None, pickled))
        elif pickled is not None:
            kept.append((index, {}, None, pickled))
    return kept, starts


def stacked_over_steps(batches: Sequence[Obs]) -> Obs:
    return map_leaves(lambda *arrays: np.array(arrays), *batches)


def at_step(obs: Obs, step: int | slice) -> Obs:
    """Return a view of one step, or of some, of observations that are stacked over time."""
    if type(obs) is np.ndarray:
        return obs[step]
    return map_leaves(itemgetter(step), obs)


# In the trainer


class Rollout(NamedTuple):
    """Steps in a row of all the slots: the actions, and the fields of `StepBatch` with a first axis of steps.

    Each list has a dict for each step, by slot. `infos` leaves out those that are empty.
    """

    actions: np.ndarray
    obs: Obs
    rewards: np.ndarray
    terminated: np.ndarray
    truncated: np.ndarray
    masks: np.ndarray | None
    valid: np.ndarray
    final_obs: list[dict[int, Obs]]
    final_masks: list[dict[int, np.ndarray]]
    infos: list[dict[int, Info]]
    reset_infos: list[dict[int, Info]]

    @classmethod
    def joining(cls, chunks: Sequence[Chunk], has_masks: bool) -> Self:
        """Return the steps that all the groups have reached, side by side."""
        count = min(len(chunk.extras) for chunk in chunks)

        def side_by_side(*arrays: np.ndarray) -> np.ndarray:
            return np.concatenate([array[:count] for array in arrays], axis=1)

        rewards = side_by_side(*(chunk.rewards for chunk in chunks))
        rollout = cls(
            actions=side_by_side(*(chunk.actions for chunk in chunks)),
            obs=map_leaves(side_by_side, *(chunk.obs for chunk in chunks)),
            rewards=rewards,
            terminated=np.zeros(rewards.shape, bool),
            truncated=np.zeros(rewards.shape, bool),
            masks=side_by_side(*(chunk.masks for chunk in chunks)) if has_masks else None,
            valid=np.ones(rewards.shape, bool),
            final_obs=[{} for _ in range(count)],
            final_masks=[{} for _ in range(count)],
            infos=[{} for _ in range(count)],
            reset_infos=[{} for _ in range(count)],
        )
        for chunk in chunks:
            for step, extras in enumerate(chunk.extras[:count]):
                if extras:
                    rollout._take_in(step, extras)
        return rollout

    def _take_in(self, step: int, extras: list[StepExtras]) -> None:
        for slot, info, start, _ in extras:
            if info:
                self.infos[step][slot] = info
            if start is None:
                continue
            self.reset_infos[step][slot] = start.reset_info
            self.valid[step, slot] = start.valid
            if start.terminated or start.truncated:
                self.terminated[step, slot] = start.terminated
                self.truncated[step, slot] = start.truncated
                self.final_obs[step][slot] = start.final_obs
            if start.final_mask is not None:
                self.final_masks[step][slot] = start.final_mask

    @classmethod
    def of(cls, steps: Sequence[tuple[np.ndarray, StepBatch]]) -> Self:
        """Return the rollout of these actions and batches."""
        batches = [batch for _, batch in steps]
        return cls(
            actions=np.array([actions for actions, _ in steps]),
            obs=stacked_over_steps([batch.obs for batch in batches]),
            rewards=np.array([batch.rewards for batch in batches]),
            terminated=np.array([batch.terminated for batch in batches]),
            truncated=np.array([batch.truncated for batch in batches]),
            masks=None if batches[0].masks is None else np.array([batch.masks for batch in batches]),
            valid=np.array([batch.valid for batch in batches]),
            final_obs=[batch.final_obs for batch in batches],
            final_masks=[batch.final_masks for batch in batches],
            infos=[{slot: info for slot, info in enumerate(batch.infos) if info} for batch in batches],
            reset_infos=[batch.reset_infos for batch in batches],
        )

    def steps(self) -> Iterator[tuple[np.ndarray, StepBatch]]:
        """Yield each step's actions, with the batch that `send` and `recv` would have given."""
        slots = range(self.rewards.shape[1])
        for step, infos in enumerate(self.infos):
            batch = StepBatch(
                at_step(self.obs, step),
                self.rewards[step],
                self.terminated[step],
                self.truncated[step],
                None if self.masks is None else self.masks[step],
                self.valid[step],
                self.final_obs[step],
                self.final_masks[step],
                [infos.get(slot, {}) for slot in slots],
                self.reset_infos[step],
            )
            yield self.actions[step], batch
