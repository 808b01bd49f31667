"""Spaces that SB3 cannot take, but that have one obvious meaning in spaces that it can."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces

from vecmask import nested
from vecmask.masks.layout import ARRAY_SPACES, MaskLayout, MixedActions, has_choices
from vecmask.nested import Obs


class Leaf(NamedTuple):
    """One array of an observation: where the env has it, its space there, and the policy's for it."""

    path: nested.Path
    own: spaces.Space
    adapted: spaces.Space

    @property
    def start(self) -> Any:
        return getattr(self.own, "start", 0)


class SpaceAdapter:
    """The spaces that a policy sees in the place of an env's own, and the way between the two.

    Choices count from 0 and have one dimension. A Tuple or Dict of discrete actions is one MultiDiscrete,
    with the same mask. A nested observation is one Dict, whose keys are the paths joined by `_`.

    :param keeps_boxes: leave a Box observation of shape () as it is
    """

    def __init__(
        self, observation_space: spaces.Space, action_space: spaces.Space, keeps_boxes: bool = False
    ) -> None:
        self.arguments = observation_space, action_space, keeps_boxes
        self.observation_space, self.action_space = observation_space, _flat_actions(action_space)
        self.layout = MaskLayout(action_space) if self.action_space is not action_space else None
        self.leaves: dict[Any, Leaf] = {}
        found = [
            Leaf(path, own, _flat_leaf(own, keeps_boxes)) for path, own in nested.leaves(observation_space)
        ]
        is_nested = isinstance(observation_space, spaces.Tuple) or any(len(leaf.path) > 1 for leaf in found)
        are_arrays = all(isinstance(leaf.own, ARRAY_SPACES) for leaf in found)
        if are_arrays and (is_nested or any(leaf.adapted is not leaf.own for leaf in found)):
            for leaf in found:
                key = "_".join(map(str, leaf.path)) if is_nested else next(iter(leaf.path), None)
                while key in self.leaves:
                    key = f"{key}_"
                self.leaves[key] = leaf
            parts = {key: leaf.adapted for key, leaf in self.leaves.items()}
            self.observation_space = parts[None] if None in parts else spaces.Dict(list(parts.items()))

    def notes(self) -> Iterator[str]:
        """A sentence for each space that is adapted."""
        adapted = self.observation_space, self.action_space
        for name, own, new in zip(("observations", "actions"), self.arguments[:2], adapted, strict=True):
            if new is not own:
                yield adapted_note(name, own, new)

    def observation(self, obs: Obs) -> Obs:
        """One of the env's observations, or a batch of them, as the policy takes it."""
        parts = {key: _convert(_array_at(obs, leaf.path), leaf) for key, leaf in self.leaves.items()}
        return parts.get(None, parts) if parts else obs

    def actions(self, actions: np.ndarray) -> np.ndarray:
        """A batch of the policy's actions, as the env takes them."""
        return self.layout.actions(actions) if self.layout else actions


def adapted_note(name: str, own: spaces.Space, new: spaces.Space) -> str:
    return " ".join(f"the env's {name} of {own} are adapted to {new} for the policy.".split())


def _flat_actions(space: spaces.Space) -> spaces.Space:
    if not has_choices(space):
        return space
    layout = MaskLayout(space)
    if layout.parts and layout.n_reals:
        return MixedActions(layout.sizes, layout.n_reals)
    if not (layout.parts or any(layout.starts) or len(space.shape or ()) > 1):
        return space
    if isinstance(space, spaces.MultiBinary):
        return spaces.MultiBinary(len(layout.sizes))
    return spaces.MultiDiscrete(layout.sizes) if len(layout.sizes) > 1 else spaces.Discrete(layout.width)


def _flat_leaf(space: spaces.Space, keeps_boxes: bool) -> spaces.Space:
    if isinstance(space, spaces.Discrete) and space.start:
        return spaces.Discrete(space.n)
    if isinstance(space, spaces.MultiDiscrete) and (space.start.any() or space.nvec.ndim != 1):
        return spaces.MultiDiscrete(space.nvec.ravel())
    if isinstance(space, spaces.Box) and not space.shape and not keeps_boxes:
        return spaces.Box(space.low[None], space.high[None], dtype=space.dtype.type)
    return space


def _array_at(obs: Obs, path: nested.Path) -> np.ndarray:
    for depth, key in enumerate(path):
        if depth and isinstance(obs, np.ndarray):  # A VecEnv stacks one level deep. Each row holds the rest.
            return np.array([nested.at(row, path[depth:]) for row in obs])
        obs = obs[key]
    return np.asarray(obs)


def _convert(array: np.ndarray, leaf: Leaf) -> np.ndarray:
    array = array.astype(leaf.adapted.dtype, copy=False)
    if leaf.adapted is leaf.own:
        return array
    batch = array.shape[: array.ndim - len(leaf.own.shape or ())]
    return np.reshape(array - leaf.start, (*batch, *(leaf.adapted.shape or ())))
