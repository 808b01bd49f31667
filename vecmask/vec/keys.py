"""Keys of a Dict observation that SB3 can take.

Its extractor keeps a module under each key, and torch refuses a name such as `values`, `items` or `a.b`.
"""

from functools import cache, partial
from typing import Any

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.vec_env.base_vec_env import VecEnv, VecEnvStepReturn, VecEnvWrapper
from torch import nn

from vecmask.envs.preprocessing import Rename, Stage
from vecmask.nested import Obs
from vecmask.vec.adapter import map_final_obs


@cache
def safe_key(key: Any) -> str:
    name = str(key).replace(".", "_")
    return name if name == key and name and not hasattr(nn.ModuleDict(), name) else f"{name}_"


def with_safe_keys(obs: Obs) -> Obs:
    return {safe_key(key): part for key, part in obs.items()} if isinstance(obs, dict) else obs


def renaming_keys(venv: VecEnv) -> VecEnv:
    """`venv` itself, unless a key needs another name."""
    space = venv.observation_space
    if not isinstance(space, spaces.Dict) or all(safe_key(key) == key for key in space):
        return venv
    renamed = spaces.Dict(list(with_safe_keys(space.spaces).items()))
    return VecMapObservation(venv, renamed, Rename({key: safe_key(key) for key in space}))


class VecMapObservation(VecEnvWrapper):
    """Applies a stage with no memory to every observation, the final ones too, which puts them in `space`.

    Masks pass through it unchanged.
    """

    def __init__(
        self, venv: VecEnv, space: spaces.Space, stage: Stage, action_space: spaces.Space | None = None
    ) -> None:
        super().__init__(venv, space, action_space)
        self.stage, self._function = stage, partial(stage.observations, starts=None)

    def reset(self) -> Obs:
        return self._function(self.venv.reset())

    def step_async(self, actions: np.ndarray) -> None:
        self.venv.step_async(self.stage.actions(actions))

    def step_wait(self) -> VecEnvStepReturn:
        obs, rewards, dones, infos = self.venv.step_wait()
        map_final_obs([infos[index] for index in dones.nonzero()[0]], self._function)
        return self._function(obs), rewards, dones, infos
