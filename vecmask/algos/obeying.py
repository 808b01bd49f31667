"""Make a model that was trained without masks obey them, as every opponent in a game must."""

from functools import partial
from typing import Any

import numpy as np
import torch
from stable_baselines3.common.base_class import BaseAlgorithm

from vecmask.nested import Obs
from vecmask.policies.masking import mask_logits

_HEADS = ("q_net", "quantile_net", "action_net")
"""The modules of SB3's and sb3-contrib's policies that give a score for each discrete action."""


class UnderMasks:
    """Stands in for the model. It acts as the model would if the illegal actions did not exist."""

    takes_masks = True

    def __init__(self, model: BaseAlgorithm) -> None:
        self._model = model
        self._head = next(getattr(model.policy, name) for name in _HEADS if hasattr(model.policy, name))

    def predict(self, obs: Obs, action_masks: np.ndarray, **options: Any) -> tuple[np.ndarray, Any]:
        with self._head.register_forward_hook(partial(_masked, torch.as_tensor(action_masks))):
            return self._model.policy.predict(obs, **options)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._model, name)


def _masked(masks: torch.Tensor, head: torch.nn.Module, inputs: object, scores: torch.Tensor) -> torch.Tensor:
    if scores.shape[-1] < masks.shape[1]:  # One logit for each bit, which is that of 1 less that of 0.
        pairs = mask_logits(torch.stack([torch.zeros_like(scores), scores], 2).flatten(1), masks)
        return pairs[:, 1::2] - pairs[:, ::2]
    # QR-DQN has a row of scores for each quantile.
    rows = scores.reshape(-1, scores.shape[-1])
    return mask_logits(rows, masks.repeat_interleave(len(rows) // len(masks), 0)).reshape(scores.shape)
