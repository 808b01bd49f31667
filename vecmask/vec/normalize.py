"""`VecNormalize` for a VecEnv that has rows which are not transitions."""

from typing import Any

import numpy as np
from stable_baselines3.common.vec_env import VecNormalize
from stable_baselines3.common.vec_env.base_vec_env import VecEnvStepReturn

from vecmask.backends.base import NO_TRANSITION
from vecmask.envs.nested import take


class VecNormalizeTransitions(VecNormalize):
    """Keeps made-up rewards and observations out of the statistics. It pickles as the stock class.

    An observation counts one step late, when it is known whether anyone has acted on it.
    """

    def reset(self) -> Any:
        self.old_obs = self.venv.reset()  # type: ignore[assignment]
        self.returns = np.zeros(self.num_envs)
        return self.normalize_obs(self.old_obs)

    def step_wait(self) -> VecEnvStepReturn:
        acted_on = self.old_obs
        self.old_obs, self.old_reward, dones, infos = self.venv.step_wait()  # type: ignore[assignment]
        is_real = np.array([not info.get(NO_TRANSITION) for info in infos])
        if self.training and is_real.any():
            self._learn_observations(take(acted_on, is_real))
            self.returns = self.returns * self.gamma + self.old_reward
            self.ret_rms.update(self.returns[is_real])
        rewards = self.normalize_reward(self.old_reward)
        self.returns[dones] = 0
        for info in infos:
            if "terminal_observation" in info:
                info["terminal_observation"] = self.normalize_obs(info["terminal_observation"])
        return self.normalize_obs(self.old_obs), rewards, dones, infos

    def _learn_observations(self, obs: Any) -> None:
        if self.norm_obs:
            for key, statistics in (
                self.obs_rms.items() if isinstance(self.obs_rms, dict) else [(None, self.obs_rms)]
            ):
                statistics.update(obs if key is None else obs[key])

    def __reduce__(self) -> tuple[Any, ...]:
        return object.__new__, (VecNormalize,), self.__getstate__()
