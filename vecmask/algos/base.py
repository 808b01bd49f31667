"""What our learners add to any SB3 algorithm."""

import math
import warnings
from collections.abc import Iterator
from typing import Any, ClassVar

import gymnasium as gym
import numpy as np
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.env_util import is_wrapped
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.type_aliases import GymEnv
from stable_baselines3.common.vec_env import VecEnv

from vecmask.algos.callbacks import evaluations_without_masks
from vecmask.algos.internals import without_dynamo
from vecmask.backends.base import MaskWarning
from vecmask.backends.collecting import ActFn
from vecmask.errors import ConfigError, NonFiniteUpdateError
from vecmask.masks.layout import MaskLayout
from vecmask.nested import Obs
from vecmask.policies.sets import SetPolicy
from vecmask.vec.backends import MaskedDummyVecEnv
from vecmask.vec.keys import renaming_keys
from vecmask.vec.masker import checked_masks
from vecmask.vec.sizes import widen_sizes


class Learner(BaseAlgorithm):
    """It goes before the stock class among a learner's bases."""

    takes_masks: ClassVar[bool]
    """Whether it trains under action masks, and `predict` takes `action_masks`."""

    trained_with_masks = True
    """False after `learn(use_masking=False)`. It is saved with the model."""

    _has_warned = False

    @property
    def masked(self) -> bool:
        """0.1.0's name for `takes_masks`."""
        return self.takes_masks

    def _predicts_as(self, cls: type[Any]) -> bool:
        """False if a subclass, or a patch on this model, has a `predict` of its own."""
        return getattr(self.predict, "__func__", None) is cls.predict

    @property
    def learner(self) -> tuple[str, str]:
        """The path that the model takes as it stands, "fused" or "torch", and why."""
        reason = next(self._unsupported_reasons(), None)
        net = "a SetPolicy" if isinstance(self.policy, SetPolicy) else "a plain MLP"
        return ("torch", reason) if reason else ("fused", f"{net} on the CPU")

    def _unsupported_reasons(self) -> Iterator[str]:
        """Each reason why the fused path cannot run this model."""
        raise NotImplementedError

    def compiled_actor(self, deterministic: bool) -> ActFn | None:
        """What picks the actions of `predict` with no torch, if anything does. Box actions need clipping."""
        return None

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), "_has_warned"]

    @without_dynamo()
    def _setup_model(self) -> None:
        super()._setup_model()  # type: ignore[safe-super]

    @without_dynamo()
    def get_parameters(self) -> dict[str, dict]:
        return super().get_parameters()

    @without_dynamo()
    def set_parameters(self, *args: Any, **kwargs: Any) -> None:
        super().set_parameters(*args, **kwargs)

    def masks_for(self, obs: Obs, action_masks: Any, own: MaskLayout | None = None) -> Any:
        """Checked, and as a batch. `own` is the layout of the env's actions, if they are adapted."""
        return checked_masks(action_masks, self.action_space)

    def _masks_to_predict(
        self, action_masks: np.ndarray | None, obs: Obs = None, own: MaskLayout | None = None
    ) -> np.ndarray | None:
        if action_masks is not None:
            return self.masks_for(obs, action_masks, own)
        if self.trained_with_masks and not self._has_warned:
            self._has_warned = True
            warnings.warn(
                f"{type(self).__name__}.predict got no action_masks, so it may pick illegal actions. Pass "
                "them. SB3's evaluate_policy does not: use vecmask.evaluate.",
                MaskWarning,
                stacklevel=3,
            )
        return None

    def _refuse_unmasked_evaluation(self, callback: BaseCallback) -> None:
        recurrent = hasattr(self.policy, "lstm_actor")
        if problems := list(evaluations_without_masks(callback, "callback", not recurrent)):
            raise ConfigError(*problems)

    def _check_loss(self, loss: float) -> None:
        if not math.isfinite(loss):
            raise NonFiniteUpdateError.at(self.num_timesteps, "the loss")

    @classmethod
    def _wrap_env(cls, env: GymEnv, verbose: int = 0, monitor_wrapper: bool = True) -> VecEnv:
        """A single env goes on our backend, which finds its masks wherever it has them."""
        if cls.takes_masks and isinstance(env, gym.Env):
            single = Monitor(env) if monitor_wrapper and not is_wrapped(env, Monitor) else env
            env = MaskedDummyVecEnv([lambda: single])
        return widen_sizes(renaming_keys(super()._wrap_env(env, verbose, monitor_wrapper)))
