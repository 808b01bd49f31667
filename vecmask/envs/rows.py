"""The rows of a batch of observations, and the flag for those that are not transitions.

A VecEnv must return a row for every slot, even for an agent that is absent or an env whose worker was just
rebuilt. Such a row has `info["no_transition"] = True`: its action was not taken and its reward is made up.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np

NO_TRANSITION = "no_transition"


def take(obs: Any, rows: Any) -> Any:
    """A copy of some rows of a batch of observations, or of one."""
    if isinstance(obs, Mapping):
        return {key: take(part, rows) for key, part in obs.items()}
    if isinstance(obs, tuple):
        return tuple(take(part, rows) for part in obs)
    some = obs[rows]
    return some.copy() if isinstance(some, np.ndarray) and some.base is not None else some


def put(obs: Any, rows: Any, new: Any) -> None:
    if isinstance(obs, Mapping | tuple):
        for key in obs if isinstance(obs, Mapping) else range(len(obs)):
            put(obs[key], rows, new[key])
    else:
        obs[rows] = new
