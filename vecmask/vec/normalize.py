"""`VecNormalize` for a VecEnv that has invalid rows."""

from typing import Any, Self

import numpy as np
from stable_baselines3.common.vec_env import VecNormalize
from stable_baselines3.common.vec_env.base_vec_env import VecEnvStepReturn

from vecmask.envs import nested
from vecmask.envs.info_keys import NO_TRANSITION
from vecmask.vec.adapter import map_final_obs


class VecNormalizeValidRows(VecNormalize):
    """Keeps made-up rewards and observations out of the statistics. It pickles as the stock class.

    An observation counts one step late, when it is known whether anyone has acted on it.
    """

    @classmethod
    def like(cls, saved: VecNormalize) -> Self:
        """A copy of one that has been unpickled, and so waits for `set_venv`."""
        vars(copy := cls.__new__(cls)).update(vars(saved))
        return copy

    def reset(self) -> Any:
        self.old_obs = self.venv.reset()  # type: ignore[assignment]
        self.returns = np.zeros(self.num_envs)
        return self.normalize_obs(self.old_obs)

    def step_wait(self) -> VecEnvStepReturn:
        acted_on = self.old_obs
        self.old_obs, self.old_reward, dones, infos = self.venv.step_wait()  # type: ignore[assignment]
        valid = np.array([not info.get(NO_TRANSITION) for info in infos])
        if self.training and valid.any():
            for path, obs_rms in nested.leaves(self.obs_rms) if self.norm_obs else ():
                obs_rms.update(nested.at(acted_on, path)[valid])
            self.returns = self.returns * self.gamma + self.old_reward
            self.ret_rms.update(self.returns[valid])
        rewards = self.normalize_reward(self.old_reward)
        self.returns[dones] = 0
        map_final_obs(infos, self.normalize_obs)
        return self.normalize_obs(self.old_obs), rewards, dones, infos

    def __reduce__(self) -> tuple[Any, ...]:
        return object.__new__, (VecNormalize,), self.__getstate__()
