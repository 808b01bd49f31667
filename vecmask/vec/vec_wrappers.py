"""The wrappers of a run's stack: one that applies a `Pipeline`, one that keeps counts, one that stops at NaN.

Each takes one step in `step_wait`, and in `follow` many that the workers have taken, with the same result.
"""

import copy
from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cache
from time import perf_counter
from typing import Any

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.vec_env import StackedObservations
from stable_baselines3.common.vec_env.base_vec_env import VecEnv, VecEnvObs, VecEnvStepReturn, VecEnvWrapper
from torch import nn

from vecmask.backends.contract import Info
from vecmask.backends.rollouts import at_step, stacked_over_steps
from vecmask.envs.adapting import SpaceAdapter
from vecmask.envs.infos import FINAL_OBS, NO_TRANSITION, metrics_in, success_in
from vecmask.envs.pipeline import Adapt, EscapeKeys, Frames, Pipeline, StackFrames, Stage, escaped
from vecmask.errors import DivergedError
from vecmask.masks.forms import Masks
from vecmask.nested import Obs, map_leaves, parts, take
from vecmask.vec.adapter import VecRollout
from vecmask.vec.masker import mask_getter

_STEPS_BETWEEN_MASK_SAMPLES = 17
"""Odd, and so unlikely to fall on the same step of every episode."""


class VecPipeline(VecEnvWrapper):
    """Applies one stage to every observation, the final ones too. Masks pass through it unchanged."""

    def __init__(
        self, venv: VecEnv, stage: Stage, space: spaces.Space, action_space: spaces.Space | None = None
    ) -> None:
        super().__init__(venv, space, action_space)
        self.stage = stage
        self.pipeline = Pipeline((stage,))
        self.frames: Frames = ()

    def reset(self) -> Obs:
        obs, self.frames = self.pipeline.observations(self.venv.reset())
        return obs

    def step_async(self, actions: np.ndarray) -> None:
        self.venv.step_async(self.stage.actions(actions))

    def step_wait(self) -> VecEnvStepReturn:
        obs, rewards, dones, infos = self.venv.step_wait()
        ended = [(slot, infos[slot]) for slot in dones.nonzero()[0].tolist()]
        apply_to_final_obs(self.pipeline, self.frames, ended)
        obs, self.frames = self.pipeline.observations(obs, self.frames, dones if ended else None)
        return obs, rewards, dones, infos

    def follow(self, rollout: VecRollout) -> None:
        self.frames = apply_to_rollout(self.pipeline, self.frames, rollout)


def apply_to_final_obs(pipeline: Pipeline, frames: Frames, infos: Iterable[tuple[int, Info]]) -> None:
    """Change the final observations in these slots' infos. `frames` are those from before their step."""
    for slot, info in infos:
        if FINAL_OBS not in info:
            continue
        for_one, for_a_batch = pipeline.halves
        obs, _ = for_one.observations(info[FINAL_OBS])
        if for_a_batch.stages:
            batch, _ = for_a_batch.observations(_batch_of_one(obs), take(frames, [slot]))
            obs = take(batch, 0)
        info[FINAL_OBS] = obs


def _batch_of_one(final_obs: Obs) -> Obs:
    """A final observation is as the env wrote it. Above the adapter, a tuple is the numbers of a Box."""
    if isinstance(final_obs, Mapping):
        return {key: _batch_of_one(part) for key, part in final_obs.items()}
    return np.asarray(final_obs)[None]


def apply_to_rollout(pipeline: Pipeline, frames: Frames, rollout: VecRollout) -> Frames:
    """Change a rollout's observations, the final ones too, and return the frames after its last step."""
    if not frames:  # No row then depends on another, and all the steps are one batch.
        apply_to_final_obs(pipeline, frames, [(slot, info) for _, slot, info in rollout.each_info()])
        rows = rollout.rewards.shape
        batch = map_leaves(lambda array: array.reshape(rows[0] * rows[1], *array.shape[2:]), rollout.obs)
        batch, _ = pipeline.observations(batch)
        rollout.obs = map_leaves(lambda array: array.reshape(*rows, *array.shape[1:]), batch)
        return frames
    batches = []
    for step, infos in enumerate(rollout.infos):
        apply_to_final_obs(pipeline, frames, infos.items())
        starts = rollout.dones[step] if infos else None  # An episode's end always has an info.
        batch, frames = pipeline.observations(at_step(rollout.obs, step), frames, starts)
        batches.append(batch)
    rollout.obs = stacked_over_steps(batches)
    return frames


# Spaces


def with_adapted_spaces(venv: VecEnv, keeps_boxes: bool = False) -> VecEnv:
    """Return `venv` under a layer that adapts its spaces, or as it is if they need none."""
    adapter = SpaceAdapter(venv.observation_space, venv.action_space, keeps_boxes)
    if not any(adapter.notes()):
        return venv
    return VecPipeline(venv, Adapt(adapter), adapter.observation_space, adapter.action_space)


class VecAdaptedForModel(VecPipeline):
    """The layer that a model adds by itself, and so must make up for in `predict`."""

    def __init__(self, venv: VecEnv, adapter: SpaceAdapter) -> None:
        super().__init__(venv, Adapt(adapter), adapter.observation_space, adapter.action_space)
        self.space_adapter = adapter


def adapted_for_model(venv: VecEnv) -> VecEnv:
    """Return `venv` under a model's layer if SB3 would refuse its spaces or ignore their `start`."""
    adapter = SpaceAdapter(venv.observation_space, venv.action_space, keeps_boxes=True)
    if not any(adapter.notes()):
        return venv
    return VecAdaptedForModel(venv, adapter)


def adapter_in(venv: VecEnv | None) -> SpaceAdapter | None:
    """Return the adapter of the layer, a run's or a model's, that adapts the env's spaces."""
    while isinstance(venv, VecEnvWrapper):
        if isinstance(venv, VecPipeline) and isinstance(venv.stage, Adapt):
            return venv.stage.adapter
        venv = venv.venv
    return None


@cache
def safe_key(key: Any) -> str:
    """Return the policy's name for a key. SB3 keeps a module under each, and torch refuses some names."""
    name = str(key)
    if name == key and name and "." not in name and not hasattr(nn.ModuleDict(), name):
        return name
    return escaped(key)


def with_escaped_keys(venv: VecEnv) -> VecEnv:
    """Return `venv` under a layer that renames the keys which torch refuses, or as it is if it has none."""
    space = venv.observation_space
    if not isinstance(space, spaces.Dict):
        return venv
    stage = EscapeKeys(frozenset(key for key in space if safe_key(key) == key))
    if len(stage.kept) == len(space):
        return venv
    return VecPipeline(venv, stage, spaces.Dict(list(stage.observations(space.spaces).items())))


def with_stacked_frames(venv: VecEnv, n_stack: int) -> VecEnv:
    """Return `venv` under a layer that stacks frames, in the space that SB3's `VecFrameStack` would have."""
    space = _as_box(venv.observation_space)
    if not isinstance(space, spaces.Box | spaces.Dict):
        raise ValueError(f"frame_stack needs Box or Dict observations, not {space}")
    stacking = StackedObservations(1, n_stack, space)
    return VecPipeline(venv, stage_of_stacking(stacking), stacking.stacked_observation_space)


def stackings_by_key(stacking: StackedObservations) -> dict[Any, StackedObservations]:
    return getattr(stacking, "sub_stacked_observations", {None: stacking})


def stage_of_stacking(stacking: StackedObservations) -> StackFrames:
    by_key = stackings_by_key(stacking)
    on_first_axis = frozenset(key for key, part in by_key.items() if part.channels_first)
    dtypes = {key: part.stacked_obs.dtype for key, part in by_key.items()}
    return StackFrames(stacking.n_stack, on_first_axis, dtypes)


def _as_box(space: spaces.Space) -> spaces.Space:
    """SB3 stacks only Box spaces, and a mask inside an observation is often a MultiBinary."""
    if isinstance(space, spaces.Dict):
        return spaces.Dict([(key, _as_box(part)) for key, part in space.items()])
    if isinstance(space, spaces.MultiBinary):
        return spaces.Box(0, 1, space.shape, np.int8)
    return space


def widen_sizes(venv: VecEnv) -> VecEnv:
    """Give `venv` equal spaces that count in int64. In uint8, SB3's `sum([200, 100])` is 44."""
    venv.observation_space = _widened(venv.observation_space)
    venv.action_space = _widened(venv.action_space)
    return venv


def _widened(space: spaces.Space) -> spaces.Space:
    if isinstance(space, spaces.Dict):
        widened = [(key, _widened(part)) for key, part in space.items()]
        if any(part is not space[key] for key, part in widened):
            return spaces.Dict(widened)
    elif isinstance(space, spaces.MultiDiscrete) and space.nvec.dtype != np.int64:
        space = copy.copy(space)
        space.nvec = space.nvec.astype(np.int64)
    return space


# Counts


class VecTally(VecEnvWrapper):
    """Keeps the counts of a run: the envs' time, the share of legal actions, metrics and successes.

    :param metrics: the keys of an episode's last info that go into `info["episode"]["metrics"]`
    """

    window: "deque[bool] | None" = None
    """The model's `ep_success_buffer`, if successes are to be counted."""

    def __init__(self, venv: VecEnv, metrics: Sequence[str] = ()) -> None:
        super().__init__(venv)
        self._metrics = metrics
        self._seconds = self._sent_at = 0.0
        self._env_tells_success = False
        self._unreported_failures = 0
        self._get_masks: Callable[[], Masks] | None = None
        self._mask_totals: dict[str, float] = {}
        self._steps = 0

    def reset(self) -> VecEnvObs:
        return self.venv.reset()

    def step_async(self, actions: np.ndarray) -> None:
        self._sent_at = perf_counter()
        self.venv.step_async(actions)

    def step_wait(self) -> VecEnvStepReturn:
        obs, rewards, dones, infos = self.venv.step_wait()
        self._seconds += perf_counter() - self._sent_at
        if self._metrics:
            self._add_metrics(infos)
        if self.window is not None and np.count_nonzero(dones):
            self._count_failures([infos[slot] for slot in np.flatnonzero(dones)], self.window)
        if self._get_masks is not None:
            if self._steps % _STEPS_BETWEEN_MASK_SAMPLES == 0:
                self._count_flags(self._get_masks())
            self._steps += 1
        return obs, rewards, dones, infos

    def follow(self, rollout: VecRollout) -> None:
        for step, infos in enumerate(rollout.infos):
            if infos and self._metrics:
                self._add_metrics(infos.values())
            if infos and self.window is not None:
                ended = [info for slot, info in infos.items() if rollout.dones[step, slot]]
                self._count_failures(ended, self.window)
        if self._get_masks is not None and rollout.masks is not None:
            first = -self._steps % _STEPS_BETWEEN_MASK_SAMPLES
            if first < len(rollout):
                self._count_flags(rollout.masks[first::_STEPS_BETWEEN_MASK_SAMPLES])
            self._steps += len(rollout)

    def add_seconds(self, seconds: float) -> None:
        """Count a wait for envs that run ahead."""
        self._seconds += seconds

    def take_seconds(self) -> float:
        """Return the time spent in the envs since the last call."""
        seconds = self._seconds
        self._seconds = 0.0
        return seconds

    def count_masks(self, totals: dict[str, float]) -> None:
        """From now on, add the flags of some steps' masks to `totals["flags"]` and `totals["legal"]`."""
        self._get_masks = mask_getter(self.venv)
        self._mask_totals = totals

    def _count_flags(self, masks: Masks) -> None:
        if isinstance(masks, np.ndarray):  # Those that must be asked for have no flags to count.
            totals = self._mask_totals
            totals["legal"] = totals.get("legal", 0.0) + int(np.count_nonzero(masks))
            totals["flags"] = totals.get("flags", 0.0) + masks.size

    def _add_metrics(self, infos: Iterable[Info]) -> None:
        for info in infos:
            if "episode" in info:
                info["episode"] = info["episode"] | {"metrics": metrics_in(info, self._metrics)}

    def _count_failures(self, ended: list[Info], window: "deque[bool]") -> None:
        """Count an episode that ends with no `is_success` as a failure, in an env that sets it on others.

        SB3 averages only the episodes that have the key, so an env that sets it on wins would log 100%.
        The first success adds the failures that came before it.
        """
        ended = [info for info in ended if not info.get(NO_TRANSITION)]
        for info in ended:
            if "is_success" in info:  # SB3 would average the values as they are.
                info["is_success"] = success_in(info)
        silent = [info for info in ended if info.get("is_success") is None]
        if window or len(silent) < len(ended):
            self._env_tells_success = True
        if self._env_tells_success:
            window.extend([False] * min(self._unreported_failures, window.maxlen or 0))
            self._unreported_failures = 0
            for info in silent:
                info["is_success"] = False
        else:
            self._unreported_failures += len(silent)


# NaN


class VecFiniteCheck(VecEnvWrapper):
    """Stops at the first NaN or infinity that an env gives, before it reaches statistics or weights.

    Unlike SB3's `VecCheckNan`, it names the env and the entry, and sees final observations too.
    """

    def __init__(self, venv: VecEnv, label: str = "env", checks_obs: bool = True) -> None:
        super().__init__(venv)
        self._label = label
        self._checks_obs = checks_obs
        self._steps_checked = 0

    def reset(self) -> VecEnvObs:
        obs = self.venv.reset()
        if self._checks_obs:
            self._check(obs, "observation")
        return obs

    def step_wait(self) -> VecEnvStepReturn:
        obs, rewards, dones, infos = self.venv.step_wait()
        self._check_step(obs, rewards, dones, infos)
        return obs, rewards, dones, infos

    def follow(self, rollout: VecRollout) -> None:
        """Check the first step, and count the others. A rollout is cut where `finite_steps` says."""
        self._check_step(at_step(rollout.obs, 0), rollout.rewards[0], rollout.dones[0], rollout.infos[0])
        self._steps_checked += len(rollout) - 1

    def finite_steps(self, rollout: VecRollout) -> int:
        """Return how many steps at the start of a rollout would pass. It may come from a lower layer."""
        if self._passes(rollout):
            return len(rollout)
        return next(step for step in range(len(rollout)) if not self._passes(rollout[step : step + 1]))

    def _passes(self, rollout: VecRollout) -> bool:
        values = [rollout.rewards]
        if self._checks_obs:
            values += [rollout.obs, *(info.get(FINAL_OBS, 0) for _, _, info in rollout.each_info())]
        return all(map(_is_finite, values))

    def _check_step(
        self, obs: Obs, rewards: np.ndarray, dones: np.ndarray, infos: list[Info] | dict[int, Info]
    ) -> None:
        self._steps_checked += 1
        self._check(rewards, "reward")
        if self._checks_obs:
            self._check(obs, "observation")
            for index in dones.nonzero()[0].tolist():
                self._check(infos[index].get(FINAL_OBS, 0), "final observation", index)

    def _check(self, values: Any, name: str, *env_index: int) -> None:
        if isinstance(values, dict):
            for key, part in values.items():
                self._check(part, f"{name}[{key!r}]", *env_index)
            return
        values = np.asarray(values)
        if values.dtype.kind != "f" or np.count_nonzero(np.isfinite(values)) == values.size:
            return
        place = [int(axis) for axis in np.argwhere(~np.isfinite(values))[0]]
        index, *entry = (*env_index, *place)
        fault = "NaN" if np.isnan(values[tuple(place)]) else "infinite"
        what = f"{self._label} {index}, step {self._steps_checked}: its {name}{entry or ''} is {fault}."
        fix = "Fix the env, or clip the value in an env_wrapper."
        if name != "reward":
            fix += " If it is padding that your policy drops, set allow_nonfinite_obs: true."
        raise DivergedError(f"{what} {fix}")


def _is_finite(value: Any) -> bool:
    """Return whether an observation of any nesting, or an array of such, has only finite numbers."""
    if isinstance(value, dict | tuple):
        return all(map(_is_finite, parts(value).values()))
    if isinstance(value, list):
        return all(map(_is_finite, value))
    if not isinstance(value, np.ndarray | np.floating | float):
        return True
    array = np.asarray(value)
    if array.dtype.kind == "O":
        return all(map(_is_finite, array.flat))
    return array.dtype.kind != "f" or bool(np.isfinite(array).all())
