"""What our learners add to any SB3 algorithm."""

import math
from collections.abc import Iterator
from typing import Any, ClassVar

import gymnasium as gym
import numpy as np
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.env_util import is_wrapped
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.type_aliases import GymEnv
from stable_baselines3.common.vec_env import VecEnv, unwrap_vec_wrapper

from vecmask.algos.callbacks import evaluations_without_masks
from vecmask.algos.internals import without_dynamo
from vecmask.backends.collecting import ActFn
from vecmask.envs.adapting import SpaceAdapter
from vecmask.errors import ConfigError, MaskError, NonFiniteUpdateError
from vecmask.masks.layout import MaskLayout, MixedActions
from vecmask.nested import Obs
from vecmask.policies.sets import SetPolicy
from vecmask.vec.adapting import VecAdaptedForModel, adapted_for_model
from vecmask.vec.backends import MaskedDummyVecEnv
from vecmask.vec.keys import renaming_keys, with_safe_keys
from vecmask.vec.masker import checked_masks, format_for_predict
from vecmask.vec.sizes import widen_sizes


class Learner(BaseAlgorithm):
    """It goes before the stock class among a learner's bases."""

    takes_masks: ClassVar[bool]
    """Whether it trains under action masks, and `predict` takes `action_masks`."""

    takes_mixed_actions: ClassVar[bool] = False
    """Whether an action may have both discrete and Box parts."""

    adapter: SpaceAdapter | None = None
    """For an env whose spaces SB3 cannot take. `predict` and `get_env` then speak in the env's own."""

    mask_format = "auto"
    """Either "indices" or "flags", if `predict` needs that to read masks as the training's env wrote them."""

    trained_with_masks = True
    """False after `learn(use_masking=False)`. It is saved with the model."""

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

    @without_dynamo()
    def _setup_model(self) -> None:
        self._take_adapter_of_env()
        super()._setup_model()  # type: ignore[safe-super]
        self._note_mask_format()

    def _setup_learn(self, *args: Any, **kwargs: Any) -> Any:
        started = super()._setup_learn(*args, **kwargs)
        self._note_mask_format()  # It may have shown only at the first reset.
        return started

    def _note_mask_format(self) -> None:
        mask_format = "auto" if self.env is None else format_for_predict(self.env)
        if mask_format != "auto":
            self.mask_format = mask_format

    def _adapting_layer(self) -> Any:
        return None if self.env is None else unwrap_vec_wrapper(self.env, VecAdaptedForModel)

    def _take_adapter_of_env(self) -> None:
        if self.env is not None:
            layer = self._adapting_layer()
            self.adapter = layer.space_adapter if layer else None

    def get_env(self) -> VecEnv | None:
        layer = self._adapting_layer()
        return layer.venv if layer else self.env

    def set_env(self, env: GymEnv, force_reset: bool = True) -> None:
        super().set_env(env, force_reset)
        self._take_adapter_of_env()

    def _for_the_policy(self, obs: Obs) -> Obs:
        """One of the env's observations, or a batch, in the policy's spaces."""
        return with_safe_keys(self.adapter.observation(obs) if self.adapter else obs)

    def _for_the_env(self, actions: np.ndarray) -> Any:
        """One of the policy's actions, or a batch, in the env's spaces."""
        if self.adapter is None or self.adapter.layout is None:
            return actions
        if actions.shape == self.action_space.shape:
            return self.adapter.actions(actions[None])[0]
        return self.adapter.actions(actions)

    @without_dynamo()
    def get_parameters(self) -> dict[str, dict]:
        return super().get_parameters()

    @without_dynamo()
    def set_parameters(self, *args: Any, **kwargs: Any) -> None:
        super().set_parameters(*args, **kwargs)

    def masks_for(self, obs: Obs, action_masks: Any, own: MaskLayout | None = None) -> Any:
        """Checked, and as a batch. `own` is the layout of the env's actions, if they are adapted."""
        return checked_masks(action_masks, self.action_space, own, self.mask_format)

    def _masks_to_predict(self, action_masks: Any, obs: Obs = None) -> np.ndarray | None:
        if action_masks is not None:
            return self.masks_for(obs, action_masks, self.adapter.layout if self.adapter else None)
        if self.trained_with_masks:
            raise MaskError(
                f"this {type(self).__name__} was trained with action masks, and would act illegally without: "
                "pass action_masks. SB3's evaluate_policy does not: use vecmask.evaluate."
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
        if not isinstance(env, VecEnv):
            env = super()._wrap_env(env, verbose, monitor_wrapper)
        adapted = adapted_for_model(env)
        if cls.takes_mixed_actions or not isinstance(adapted.action_space, MixedActions):
            env = adapted  # Otherwise SB3 refuses the env's actions by name.
        return widen_sizes(renaming_keys(super()._wrap_env(env, verbose, monitor_wrapper)))
