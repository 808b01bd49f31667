"""Carry the user's metrics into the statistics that SB3 keeps of training's last episodes."""

from collections.abc import Sequence

from stable_baselines3.common.vec_env.base_vec_env import VecEnv, VecEnvObs, VecEnvStepReturn, VecEnvWrapper

from vecmask.envs.infos import metrics_in


class VecMetrics(VecEnvWrapper):
    """Adds `info["episode"]["metrics"]`."""

    def __init__(self, venv: VecEnv, names: Sequence[str]) -> None:
        super().__init__(venv)
        self._names = names

    def reset(self) -> VecEnvObs:
        return self.venv.reset()

    def step_wait(self) -> VecEnvStepReturn:
        result = self.venv.step_wait()
        for info in result[-1]:
            if "episode" in info:
                info["episode"] = info["episode"] | {"metrics": metrics_in(info, self._names)}
        return result
