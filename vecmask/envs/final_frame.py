"""An episode's last picture, which the automatic reset would wipe out before anyone could ask for it."""

from typing import Any

import gymnasium as gym

FINAL_FRAME = "final_frame"


class RecordFinalFrame(gym.Wrapper):
    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        obs, reward, terminated, truncated, info = self.env.step(action)
        if terminated or truncated:
            info = {**info, FINAL_FRAME: self.env.render()}
        return obs, reward, terminated, truncated, info
