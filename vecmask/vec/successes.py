"""Count an episode that ends with no `is_success` as a failure, in an env that sets it on others."""

from collections import deque

import numpy as np
from stable_baselines3.common.vec_env.base_vec_env import VecEnvObs, VecEnvStepReturn, VecEnvWrapper

from vecmask.envs.infos import NO_TRANSITION, success_in


class VecSuccesses(VecEnvWrapper):
    """SB3 averages only the episodes that have the key, so an env that sets it on wins would log 100%."""

    window: "deque[bool] | None" = None
    """The model's `ep_success_buffer`. The first success adds the failures that came before it."""

    _unreported = 0

    def reset(self) -> VecEnvObs:
        return self.venv.reset()

    def step_wait(self) -> VecEnvStepReturn:
        result = _, _, dones, infos = self.venv.step_wait()
        if self.window is None or not np.count_nonzero(dones):
            return result
        ended = [infos[slot] for slot in np.flatnonzero(dones) if not infos[slot].get(NO_TRANSITION)]
        for info in ended:
            if "is_success" in info:  # SB3 would average the values as they are.
                info["is_success"] = success_in(info)
        silent = [info for info in ended if info.get("is_success") is None]
        if self.window or len(silent) < len(ended):
            self.window.extend([False] * min(self._unreported, self.window.maxlen or 0))
            self._unreported = 0
            for info in silent:
                info["is_success"] = False
        else:
            self._unreported += len(silent)
        return result
