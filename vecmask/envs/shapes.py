"""What a policy depends on in an env's spaces: shapes and numbers of choices, but not bounds."""

from typing import Any, Protocol

import numpy as np
from gymnasium import spaces

from vecmask.envs.nested import map_leaves


class HasSpaces(Protocol):
    observation_space: spaces.Space
    action_space: spaces.Space


def same_shapes(first: HasSpaces, second: HasSpaces) -> bool:
    """Whether one policy fits both: two envs, or an env and a model."""
    shapes = [map_leaves(_shape, (one.observation_space, one.action_space)) for one in (first, second)]
    return shapes[0] == shapes[1]


def _shape(space: spaces.Space) -> Any:
    if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        return np.ravel(space.n if isinstance(space, spaces.Discrete) else space.nvec).tolist()
    return space.shape
