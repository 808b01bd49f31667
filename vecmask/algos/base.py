"""What our learners add to any SB3 algorithm."""

import math
from collections.abc import Iterator
from typing import ClassVar

import gymnasium as gym
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.env_util import is_wrapped
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.type_aliases import GymEnv
from stable_baselines3.common.vec_env import VecEnv

from vecmask.errors import NonFiniteUpdateError
from vecmask.vec.backends import MaskedDummyVecEnv
from vecmask.vec.keys import renaming_keys


class Learner(BaseAlgorithm):
    """It goes before the stock class among a learner's bases."""

    takes_masks: ClassVar[bool]
    """Whether it trains under action masks, and `predict` takes `action_masks`."""

    @property
    def masked(self) -> bool:
        return self.takes_masks

    @property
    def learner(self) -> tuple[str, str]:
        """The path that the model takes as it stands, "fused" or "torch", and why."""
        reason = next(self._unsupported_reasons(), None)
        return ("torch", reason) if reason else ("fused", "a plain MLP on the CPU")

    def _unsupported_reasons(self) -> Iterator[str]:
        """Each reason why the fused path cannot run this model."""
        raise NotImplementedError

    def _check_loss(self, loss: float) -> None:
        if not math.isfinite(loss):
            raise NonFiniteUpdateError.at(self.num_timesteps, "the loss")

    @classmethod
    def _wrap_env(cls, env: GymEnv, verbose: int = 0, monitor_wrapper: bool = True) -> VecEnv:
        """A single env goes on our backend, which finds its masks wherever it has them."""
        if cls.takes_masks and isinstance(env, gym.Env):
            single = Monitor(env) if monitor_wrapper and not is_wrapped(env, Monitor) else env
            env = MaskedDummyVecEnv([lambda: single])
        return renaming_keys(super()._wrap_env(env, verbose, monitor_wrapper))
