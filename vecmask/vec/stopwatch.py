"""Time the envs' steps."""

from time import perf_counter

import numpy as np
from stable_baselines3.common.vec_env.base_vec_env import VecEnvObs, VecEnvStepReturn, VecEnvWrapper


class VecStopwatch(VecEnvWrapper):
    _seconds = _sent_at = 0.0

    def reset(self) -> VecEnvObs:
        return self.venv.reset()

    def step_async(self, actions: np.ndarray) -> None:
        self._sent_at = perf_counter()
        self.venv.step_async(actions)

    def step_wait(self) -> VecEnvStepReturn:
        result = self.venv.step_wait()
        self._seconds += perf_counter() - self._sent_at
        return result

    def add(self, seconds: float) -> None:
        """Count a wait for envs that run ahead."""
        self._seconds += seconds

    def take_seconds(self) -> float:
        """Those since the last call."""
        seconds, self._seconds = self._seconds, 0.0
        return seconds
