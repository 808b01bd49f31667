"""Keys of a Dict observation that SB3 can take.

Its extractor keeps a module under each key, and torch refuses a name such as `values`, `items` or `a.b`.
"""

from functools import cache
from typing import Any

from gymnasium import spaces
from stable_baselines3.common.vec_env.base_vec_env import VecEnv, VecEnvStepReturn, VecEnvWrapper
from torch import nn


@cache
def safe_key(key: Any) -> str:
    name = str(key).replace(".", "_")
    return name if name == key and name and not hasattr(nn.ModuleDict(), name) else f"{name}_"


def with_safe_keys(obs: Any) -> Any:
    return {safe_key(key): part for key, part in obs.items()} if isinstance(obs, dict) else obs


def renaming_keys(venv: VecEnv) -> VecEnv:
    """`venv` itself, unless a key needs another name."""
    space = venv.observation_space
    return (
        _VecSafeKeys(venv)
        if isinstance(space, spaces.Dict) and any(safe_key(key) != key for key in space)
        else venv
    )


class _VecSafeKeys(VecEnvWrapper):
    def __init__(self, venv: Any) -> None:
        super().__init__(venv, spaces.Dict(list(with_safe_keys(venv.observation_space.spaces).items())))

    def reset(self) -> Any:
        return with_safe_keys(self.venv.reset())

    def step_wait(self) -> VecEnvStepReturn:
        obs, rewards, dones, infos = self.venv.step_wait()
        for index in dones.nonzero()[0].tolist():
            if "terminal_observation" in infos[index]:
                infos[index]["terminal_observation"] = with_safe_keys(infos[index]["terminal_observation"])
        return with_safe_keys(obs), rewards, dones, infos
