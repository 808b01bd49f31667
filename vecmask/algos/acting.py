"""The one path by which a model picks actions outside training."""

import inspect
from typing import Any

import numpy as np

from vecmask.errors import MaskError


class Actor:
    """Hands a model its masks, and carries its recurrent state from step to step."""

    def __init__(self, model: Any, deterministic: bool = True) -> None:
        self.model = model
        self.deterministic = deterministic
        self.takes_masks = "action_masks" in inspect.signature(model.predict).parameters
        self.state: Any = None

    def act(self, obs: Any, masks: np.ndarray | None, episode_starts: np.ndarray | None) -> np.ndarray:
        if self.takes_masks and masks is None:
            raise MaskError(
                f"{type(self.model).__name__} acts under action masks, and there are none. "
                "Use a MaskedSubprocVecEnv or MaskedDummyVecEnv, and name the source with action_mask."
            )
        extra = {"action_masks": masks} if self.takes_masks else {}
        actions, self.state = self.model.predict(
            obs, state=self.state, episode_start=episode_starts, deterministic=self.deterministic, **extra
        )
        return actions
