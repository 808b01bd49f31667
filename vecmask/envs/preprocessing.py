"""What the VecEnv stack does to a batch of observations, for an actor that runs where SB3 is not loaded."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from vecmask.envs.adapting import SpaceAdapter
from vecmask.nested import Obs, parts, take


class Stage:
    """One layer of the stack. `starts` says where an episode has just begun, and is None if nowhere."""

    def keep(self, slots: slice) -> None:
        """From now on it sees these slots alone."""

    def observations(self, obs: Obs, starts: np.ndarray | None) -> Obs:
        return obs

    def actions(self, actions: np.ndarray) -> np.ndarray:
        return actions


@dataclass
class Adapt(Stage):
    adapter: SpaceAdapter

    def observations(self, obs: Obs, starts: np.ndarray | None) -> Obs:
        return self.adapter.observation(obs)

    def actions(self, actions: np.ndarray) -> np.ndarray:
        return self.adapter.actions(actions)


@dataclass
class Rename(Stage):
    names: dict[Any, str]

    def observations(self, obs: Obs, starts: np.ndarray | None) -> Obs:
        return {self.names[key]: part for key, part in obs.items()}


@dataclass
class Normalize(Stage):
    """`moments` has the mean and the standard deviation of each part that is normalised."""

    moments: dict[Any, tuple[np.ndarray, np.ndarray]]
    clip: float

    def observations(self, obs: Obs, starts: np.ndarray | None) -> Obs:
        own = parts(obs)
        for key, (mean, std) in self.moments.items():
            own[key] = np.minimum(np.maximum((own[key] - mean) / std, -self.clip), self.clip).astype(
                np.float32
            )
        return own.get(None, own)


@dataclass
class StackFrames(Stage):
    frames: dict[Any, np.ndarray]
    axes: dict[Any, int]

    def keep(self, slots: slice) -> None:
        self.frames = take(self.frames, slots)

    def observations(self, obs: Obs, starts: np.ndarray | None) -> Obs:
        self.frames = {
            key: with_new_frame(self.frames[key], frame, self.axes[key], starts)
            for key, frame in parts(obs).items()
        }
        return self.frames.get(None, self.frames)


def with_new_frame(frames: np.ndarray, frame: np.ndarray, axis: int, starts: np.ndarray | None) -> np.ndarray:
    """As `VecFrameStack`: the oldest frame first, and zeros before an episode's start."""
    kept = np.delete(frames, slice(frame.shape[axis]), axis)
    if starts is not None:
        kept[starts] = 0
    return np.concatenate([kept, frame], axis, dtype=frames.dtype, casting="unsafe")


@dataclass
class ChannelsFirst(Stage):
    keys: list[Any]

    def observations(self, obs: Obs, starts: np.ndarray | None) -> Obs:
        own = {
            key: part.transpose(0, 3, 1, 2) if key in self.keys else part for key, part in parts(obs).items()
        }
        return own.get(None, own)


@dataclass
class ClipActions(Stage):
    low: np.ndarray
    high: np.ndarray

    def actions(self, actions: np.ndarray) -> np.ndarray:
        return np.minimum(np.maximum(actions, self.low), self.high)
