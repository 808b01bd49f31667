"""How our learners take an env."""

from typing import Any

import gymnasium as gym
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.env_util import is_wrapped
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import VecEnv

from vecmask.vec.backends import MaskedDummyVecEnv
from vecmask.vec.keys import renaming_keys


class FindsMasks:
    masked = False

    @classmethod
    def _wrap_env(cls, env: Any, verbose: int = 0, monitor_wrapper: bool = True) -> VecEnv:
        """A single env goes on our backend, which finds its masks wherever it has them."""
        if cls.masked and isinstance(env, gym.Env):
            single = Monitor(env) if monitor_wrapper and not is_wrapped(env, Monitor) else env
            env = MaskedDummyVecEnv([lambda: single])
        return renaming_keys(BaseAlgorithm._wrap_env(env, verbose, monitor_wrapper))
