"""Stop at the first NaN or infinity that an env gives, before it reaches statistics or weights."""

from typing import Any

import numpy as np
from stable_baselines3.common.vec_env.base_vec_env import VecEnv, VecEnvObs, VecEnvStepReturn, VecEnvWrapper

from vecmask.envs.infos import FINAL_OBS
from vecmask.errors import DivergedError

_PADDING = " If it is padding that your policy drops, set allow_nonfinite_obs: true."


class VecFiniteCheck(VecEnvWrapper):
    """Unlike SB3's `VecCheckNan`, it names the env and the entry, and sees final observations too."""

    def __init__(self, venv: VecEnv, label: str = "env", checks_obs: bool = True) -> None:
        super().__init__(venv)
        self._label, self._checks_obs = label, checks_obs
        self._steps_checked = 0

    def reset(self) -> VecEnvObs:
        obs = self.venv.reset()
        if self._checks_obs:
            self._check(obs, "observation")
        return obs

    def step_wait(self) -> VecEnvStepReturn:
        obs, rewards, dones, infos = self.venv.step_wait()
        self._steps_checked += 1
        self._check(rewards, "reward")
        if self._checks_obs:
            self._check(obs, "observation")
            for index in dones.nonzero()[0].tolist():
                self._check(infos[index].get(FINAL_OBS, 0), "final observation", index)
        return obs, rewards, dones, infos

    def _check(self, values: Any, name: str, *env_index: int) -> None:
        if isinstance(values, dict):
            for key, part in values.items():
                self._check(part, f"{name}[{key!r}]", *env_index)
            return
        values = np.asarray(values)
        if values.dtype.kind == "f" and np.count_nonzero(np.isfinite(values)) < values.size:
            place = [int(axis) for axis in np.argwhere(~np.isfinite(values))[0]]
            index, *entry = (*env_index, *place)
            found = "NaN" if np.isnan(values[tuple(place)]) else "infinite"
            raise DivergedError(
                f"{self._label} {index}, step {self._steps_checked}: its {name}{entry or ''} is {found}. "
                "Fix the env, or clip the value in an env_wrapper." + ("" if name == "reward" else _PADDING)
            )
