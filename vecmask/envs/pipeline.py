"""What lies between an env and its policy, as data: adapted spaces, keys, normalisation, frames and images.

The VecEnv stack, the workers, an `Agent` and an ONNX graph all apply these stages. None of them loads torch.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Self, TypeAlias

import numpy as np
from gymnasium import spaces

from vecmask.envs.adapting import AsArray, SpaceAdapter
from vecmask.nested import Obs, parts

Frames: TypeAlias = tuple[Obs, ...]
"""What a pipeline remembers: the last output of each of its `StackFrames`, with a row for each env."""


class Stage:
    """One change to a batch of observations, and the matching change to the actions that come back."""

    def observations(self, obs: Obs, asarray: AsArray = np.asarray) -> Obs:
        return obs

    def actions(self, actions: np.ndarray) -> np.ndarray:
        return actions


@dataclass(frozen=True)
class Pipeline:
    """Stages in order, from the env up to the policy. It has no state: the caller keeps the `Frames`."""

    stages: tuple[Stage, ...] = ()

    @classmethod
    def for_policy(
        cls,
        space: spaces.Space,
        adapter: SpaceAdapter | None = None,
        normalizer: Any = None,
        n_stack: int = 1,
    ) -> Self:
        """Return what a run's stack did for a policy with this observation space, where there is no stack.

        :param normalizer: a `VecNormalize`, whose statistics are taken as they are now, or its stage
        """
        stages: list[Stage] = []
        if adapter is not None:
            stages.append(Adapt(adapter))
        if isinstance(space, spaces.Dict):
            stages.append(EscapeKeys(frozenset(space.keys())))
        if isinstance(normalizer, Stage):
            stages.append(normalizer)
        elif normalizer is not None and normalizer.norm_obs:
            stages.append(normalizing_stage(normalizer))
        # A policy's space does not tell where the env has an image's channels. So frames are turned first.
        images = {key: frame_shapes(part, n_stack)[0] for key, part in parts(space).items() if is_image(part)}
        if images:
            stages.append(ChannelsFirst(images))
        if n_stack > 1:
            stages.append(StackFrames(n_stack, frozenset(images)))
        return cls(tuple(stages))

    @cached_property
    def halves(self) -> tuple["Pipeline", "Pipeline"]:
        """The first stages, which take a single observation too, and those that need a batch."""
        count = 0
        while count < len(self.stages) and isinstance(self.stages[count], Adapt | EscapeKeys):
            count += 1
        return Pipeline(self.stages[:count]), Pipeline(self.stages[count:])

    def observations(
        self,
        obs: Obs,
        frames: Frames | None = None,
        starts: np.ndarray | None = None,
        asarray: AsArray = np.asarray,
    ) -> tuple[Obs, Frames]:
        """Return a batch as the policy takes it, and the frames to pass with the next one.

        :param frames: None if every episode begins here
        :param starts: the rows in which an episode begins; None if there are none
        :param asarray: another library's `asarray`, to apply the stages to its arrays. It stacks no frames.
        """
        stacked: Frames = ()
        for stage in self.stages:
            if isinstance(stage, StackFrames):
                obs = stage.with_frame(frames[len(stacked)] if frames else None, obs, starts)
                stacked += (obs,)
            else:
                obs = stage.observations(obs, asarray)
        return obs, stacked

    def actions(self, actions: np.ndarray) -> np.ndarray:
        """Return a batch of the policy's actions as the env takes them."""
        for stage in reversed(self.stages):
            actions = stage.actions(actions)
        return actions


@dataclass(frozen=True)
class Adapt(Stage):
    """Gives the policy spaces that SB3 can take."""

    adapter: SpaceAdapter

    def observations(self, obs: Obs, asarray: AsArray = np.asarray) -> Obs:
        return self.adapter.observation(obs, asarray)

    def actions(self, actions: np.ndarray) -> np.ndarray:
        return self.adapter.actions(actions)


@dataclass(frozen=True)
class EscapeKeys(Stage):
    """Renames each key of a Dict observation that is not among `kept`."""

    kept: frozenset[Any]

    def observations(self, obs: Obs, asarray: AsArray = np.asarray) -> Obs:
        if not isinstance(obs, dict):
            return obs
        return {key if key in self.kept else escaped(key): part for key, part in obs.items()}


def escaped(key: Any) -> str:
    """Return a name that torch accepts for a module, in the place of one such as `values` or `a.b`."""
    return str(key).replace(".", "_") + "_"


@dataclass(frozen=True)
class Normalize(Stage):
    """`moments` has the mean and the standard deviation of each part that is normalised."""

    moments: Mapping[Any, tuple[np.ndarray, np.ndarray]]
    clip: float

    @classmethod
    def of(cls, normalizer: Any) -> Self:
        """Return the stage that does what a `VecNormalize` does with its present statistics."""
        statistics = parts(normalizer.obs_rms) if normalizer.norm_obs else {}
        moments = {key: (rms.mean, np.sqrt(rms.var + normalizer.epsilon)) for key, rms in statistics.items()}
        return cls(moments, normalizer.clip_obs)

    def observations(self, obs: Obs, asarray: AsArray = np.asarray) -> Obs:
        by_key = {None: obs} if None in self.moments else parts(obs)  # An env may write a Box as a tuple.
        for key, (mean, std) in self.moments.items():
            scaled = (asarray(by_key[key], np.float64) - asarray(mean)) / asarray(std)
            by_key[key] = asarray(scaled.clip(-self.clip, self.clip), np.float32)
        return by_key.get(None, by_key)


@dataclass(frozen=True)
class CustomNormalize(Stage):
    """Asks a subclass of `VecNormalize` that has a formula of its own. It takes only NumPy's arrays."""

    normalizer: Any

    def observations(self, obs: Obs, asarray: AsArray = np.asarray) -> Obs:
        return self.normalizer.normalize_obs(obs)


def normalizing_stage(normalizer: Any) -> Stage:
    for method in (normalizer.normalize_obs, normalizer._normalize_obs):
        if not method.__module__.startswith(("stable_baselines3.", "vecmask.")):
            return CustomNormalize(normalizer)
    return Normalize.of(normalizer)


@dataclass(frozen=True)
class StackFrames(Stage):
    """Joins frames as SB3's `VecFrameStack` does: the oldest first, and zeros before an episode's start.

    :param on_first_axis: the keys of the parts that are stacked on their first axis, and not on their last
    :param dtypes: by key, what the frames are cast to. Any other part has the dtype of its newest frame.
    """

    n_stack: int
    on_first_axis: frozenset[Any] = frozenset()
    dtypes: Mapping[Any, Any] = field(default_factory=dict)

    def with_frame(self, earlier: Obs | None, obs: Obs, starts: np.ndarray | None = None) -> Obs:
        """Return the stack that follows `earlier`. It is None before the first frame."""
        frames = parts(obs)
        if earlier is None:
            earlier = {
                key: np.zeros_like(part).repeat(self.n_stack, self._axis(key)) for key, part in frames.items()
            }
        stacks = {}
        for key, stack in parts(earlier).items():
            frame, axis = frames[key], self._axis(key)
            newer = slice(frame.shape[axis], None)
            kept = stack[:, newer] if axis == 1 else stack[..., newer]
            if starts is not None:
                kept = kept.copy()
                kept[starts] = 0
            dtype = self.dtypes.get(key, frame.dtype)
            stacks[key] = np.concatenate([kept, frame], axis, dtype=dtype, casting="unsafe")
        return stacks.get(None, stacks)

    def _axis(self, key: Any) -> int:
        return 1 if key in self.on_first_axis else -1


@dataclass(frozen=True)
class ChannelsFirst(Stage):
    """Turns images for torch. `shapes` has each one's shape with its channels last; any other is left."""

    shapes: Mapping[Any, tuple[int, ...]]

    def observations(self, obs: Obs, asarray: AsArray = np.asarray) -> Obs:
        by_key = parts(obs)
        for key, shape in self.shapes.items():
            is_a_cube = len(set(shape)) == 1  # SB3 takes its first axis for the channels.
            if tuple(by_key[key].shape[1:]) == shape and not is_a_cube:
                by_key[key] = by_key[key].swapaxes(1, 3).swapaxes(2, 3)
        return by_key.get(None, by_key)


@dataclass(frozen=True)
class ClipActions(Stage):
    """Keeps a Gaussian policy's actions within their Box."""

    low: np.ndarray
    high: np.ndarray

    def actions(self, actions: np.ndarray) -> np.ndarray:
        return clipped(actions, self.low, self.high)


def clipped(values: Any, low: Any, high: Any) -> np.ndarray:
    """Do what `np.clip` does, with less overhead, which on a small array is most of the cost."""
    return np.minimum(np.maximum(values, low), high)


def is_image(space: spaces.Space) -> bool:
    """Return whether SB3 takes the space for an image. Its own function would load torch."""
    if not isinstance(space, spaces.Box) or len(space.shape) != 3 or space.dtype != np.uint8:
        return False
    return bool((space.low == 0).all() and (space.high == 255).all())


def frame_shapes(space: spaces.Space, n_stack: int) -> list[tuple[int, ...]]:
    """Return the shapes that one frame of this part of a policy's space can have in the env.

    An image has two: with its channels last, and with them first.
    """
    shape = space.shape or ()
    if is_image(space):
        channels = shape[0] // n_stack
        return [(*shape[1:], channels), (channels, *shape[1:])]
    if not shape:
        return [()]
    return [(*shape[:-1], shape[-1] // n_stack)]
