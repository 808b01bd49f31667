"""Let an LSTM follow a MultiDiscrete observation.

SB3's extractors count its features in a NumPy integer, and `nn.LSTM` takes only an `int`.
"""

import inspect
from typing import Any

from gymnasium import spaces
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.torch_layers import CombinedExtractor, FlattenExtractor

from vecmask.nested import parts


class IntFlattenExtractor(FlattenExtractor):
    @property
    def features_dim(self) -> int:
        return int(super().features_dim)


class IntCombinedExtractor(CombinedExtractor):
    @property
    def features_dim(self) -> int:
        return int(super().features_dim)


_TWINS = {FlattenExtractor: IntFlattenExtractor, CombinedExtractor: IntCombinedExtractor}


def kwargs_for_lstm(policy: type[BasePolicy], space: spaces.Space, kwargs: dict[str, Any]) -> dict[str, Any]:
    """`policy_kwargs`, changed only where stock would fail, so that other models load without vecmask."""
    key = "features_extractor_class"
    default: Any = getattr(inspect.signature(policy).parameters.get(key), "default", None)
    twin = _TWINS.get(kwargs.get(key, default))
    needs_it = any(isinstance(part, spaces.MultiDiscrete) for part in parts(space).values())
    return kwargs | {key: twin} if twin and needs_it else kwargs
