"""What a policy depends on in an env's spaces: shapes and numbers of choices, but not bounds."""

from typing import Any

import numpy as np
from gymnasium import spaces


def form_of(holder: Any) -> tuple[Any, Any]:
    """Equal for two envs, or an env and a model, where one policy fits both."""
    return _form(holder.observation_space), _form(holder.action_space)


def _form(space: spaces.Space) -> Any:
    if isinstance(space, spaces.Dict):
        return {key: _form(part) for key, part in space.spaces.items()}
    if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        return "choices", np.ravel(space.n if isinstance(space, spaces.Discrete) else space.nvec).tolist()
    return space.shape
