"""Spaces that SB3 cannot take, but that have one obvious meaning in spaces that it can.

A model's file holds its `SpaceAdapter`, so this module, its two classes and their fields keep their names.
"""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from gymnasium import spaces

from vecmask import nested
from vecmask.masks.layout import ARRAY_SPACES, MaskLayout, MixedActions, has_choices
from vecmask.nested import Obs

AsArray: TypeAlias = Callable[..., Any]
"""`np.asarray(value, dtype=None)`, or its like for the arrays of another library, with NumPy's dtypes."""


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
    :ivar layout: that of the env's actions, if they are adapted
    :ivar leaves: by the policy's key, the arrays of an observation that is adapted
    """

    def __init__(
        self, observation_space: spaces.Space, action_space: spaces.Space, keeps_boxes: bool = False
    ) -> None:
        self.arguments = observation_space, action_space, keeps_boxes
        self.action_space = _flat_actions(action_space)
        self.layout: MaskLayout | None = None
        if self.action_space is not action_space:
            self.layout = MaskLayout(action_space)
        self.leaves = _adapted_leaves(observation_space, keeps_boxes)
        self.observation_space = observation_space
        if None in self.leaves:
            self.observation_space = self.leaves[None].adapted
        elif self.leaves:
            self.observation_space = spaces.Dict([(key, leaf.adapted) for key, leaf in self.leaves.items()])

    def notes(self) -> Iterator[str]:
        """Yield a sentence for each space that is adapted."""
        env_observations, env_actions, _ = self.arguments
        if self.observation_space is not env_observations:
            yield adapted_note("observations", env_observations, self.observation_space)
        if self.action_space is not env_actions:
            yield adapted_note("actions", env_actions, self.action_space)

    def observation(self, obs: Obs, asarray: AsArray = np.asarray) -> Obs:
        """Return one of the env's observations, or a batch of them, as the policy takes it."""
        if not self.leaves:
            return obs
        parts = {
            key: _converted(_value_at(obs, leaf.path), leaf, asarray) for key, leaf in self.leaves.items()
        }
        return parts.get(None, parts)

    def actions(self, actions: np.ndarray) -> np.ndarray:
        """Return a batch of the policy's actions as the env takes them."""
        if self.layout is None:
            return actions
        return self.layout.actions(actions)


def adapted_note(name: str, env_space: spaces.Space, adapted: spaces.Space) -> str:
    return " ".join(f"the env's {name} of {env_space} are adapted to {adapted} for the policy.".split())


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
    if len(layout.sizes) > 1:
        return spaces.MultiDiscrete(layout.sizes)
    return spaces.Discrete(layout.width)


def _adapted_leaves(space: spaces.Space, keeps_boxes: bool) -> dict[Any, Leaf]:
    """Return the leaves by the policy's key, or none if the space needs no adapting or has no flat form."""
    leaves = [Leaf(path, part, _flat_leaf(part, keeps_boxes)) for path, part in nested.leaves(space)]
    if not all(isinstance(leaf.own, ARRAY_SPACES) for leaf in leaves):
        return {}
    is_nested = isinstance(space, spaces.Tuple) or any(len(leaf.path) > 1 for leaf in leaves)
    if not is_nested and all(leaf.adapted is leaf.own for leaf in leaves):
        return {}
    by_key: dict[Any, Leaf] = {}
    for leaf in leaves:
        key = "_".join(map(str, leaf.path)) if is_nested else next(iter(leaf.path), None)
        while key in by_key:
            key = f"{key}_"
        by_key[key] = leaf
    return by_key


def _flat_leaf(space: spaces.Space, keeps_boxes: bool) -> spaces.Space:
    if isinstance(space, spaces.Discrete) and space.start:
        return spaces.Discrete(space.n)
    if isinstance(space, spaces.MultiDiscrete) and (space.start.any() or space.nvec.ndim != 1):
        return spaces.MultiDiscrete(space.nvec.ravel())
    if isinstance(space, spaces.Box) and not space.shape and not keeps_boxes:
        return spaces.Box(space.low[None], space.high[None], dtype=space.dtype.type)
    return space


def _value_at(obs: Obs, path: nested.Path) -> Any:
    for depth, key in enumerate(path):
        if depth and isinstance(obs, np.ndarray):  # A VecEnv stacks one level deep. Each row holds the rest.
            return np.array([nested.at(row, path[depth:]) for row in obs])
        obs = obs[key]
    return obs


def _converted(value: Any, leaf: Leaf, asarray: AsArray) -> Any:
    array = asarray(asarray(value), leaf.adapted.dtype)
    if leaf.adapted is leaf.own:
        return array
    batch = array.shape[: array.ndim - len(leaf.own.shape or ())]
    if not isinstance(leaf.own, spaces.Box):  # A Box has no start, and bools cannot be subtracted.
        array = array - asarray(leaf.start, leaf.adapted.dtype)
    return array.reshape((*batch, *(leaf.adapted.shape or ())))
