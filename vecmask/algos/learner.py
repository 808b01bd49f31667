"""What our learners add to any SB3 algorithm: masks, spaces that SB3 cannot take, and a fused path."""

import io
import math
import zipfile
from collections.abc import Iterator
from contextlib import nullcontext
from typing import Any, ClassVar

import gymnasium as gym
import numpy as np
import torch
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.env_util import is_wrapped
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.save_util import open_path
from stable_baselines3.common.type_aliases import GymEnv
from stable_baselines3.common.vec_env import VecEnv, unwrap_vec_wrapper

from vecmask.algos.callback_traits import evaluations_without_masks
from vecmask.algos.compiled_model import CompiledModel, missing_masks
from vecmask.algos.internals import without_dynamo
from vecmask.backends.cores import usable_cores
from vecmask.backends.rollouts import ActFn
from vecmask.config.algorithms import ALGORITHMS
from vecmask.config.policies import policy_row
from vecmask.envs.adapting import SpaceAdapter
from vecmask.envs.pipeline import CustomNormalize, EscapeKeys, normalizing_stage
from vecmask.errors import ConfigError, NonFiniteUpdateError
from vecmask.items import ItemTable
from vecmask.kernels.set_actor import CompiledSetActor
from vecmask.masks.given import checked_masks
from vecmask.masks.layout import MaskLayout, MixedActions
from vecmask.nested import Obs, parts
from vecmask.policies.traits import traits_of
from vecmask.vec.masker import format_for_predict
from vecmask.vec.normalizers import normalizers_in
from vecmask.vec.vec_envs import MaskedDummyVecEnv
from vecmask.vec.vec_wrappers import VecAdaptedForModel, adapted_for_model, widen_sizes, with_escaped_keys


class Learner(BaseAlgorithm):
    """The base of all our algorithms. It goes before the stock class among their bases."""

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

    update_threads: int | None = None
    """With 2, the fused update may use a second core. None follows `torch.get_num_threads()`."""

    # The fused path

    @property
    def learner(self) -> tuple[str, str]:
        """The path that the model takes as it stands, "fused" or "torch", and why."""
        reason = next(self._unsupported_reasons(), None)
        if reason:
            return "torch", reason
        return "fused", f"{policy_row(self.policy).description} on the CPU"

    def _unsupported_reasons(self) -> Iterator[str]:
        """Yield each reason why the fused path cannot run this model."""
        raise NotImplementedError

    def _update_threads(self) -> int:
        return min(self.update_threads or torch.get_num_threads(), usable_cores())

    def compiled_actor(self, deterministic: bool) -> ActFn | None:
        """Return what picks the actions of `predict` with no torch, if anything does. It clips none."""
        return None

    def compiled_critic(self) -> ActFn | None:
        """Return what gives a batch's values with no torch, if anything does."""
        return None

    def _predicts_as(self, cls: type[Any]) -> bool:
        """Return False if a subclass, or a patch on this model, has a `predict` of its own."""
        return getattr(self.predict, "__func__", None) is cls.predict

    # Saving

    def save(self, path: Any, exclude: Any = None, include: Any = None) -> None:
        """Write SB3's zip, with the compiled form of the model as one more member, which SB3 ignores."""
        content = io.BytesIO()
        super().save(content, exclude, include)
        compiled = self._compiled_model()
        if compiled is not None:
            with zipfile.ZipFile(content, "a") as archive:
                compiled.add_to(archive)
        file = open_path(path, "w", suffix="zip")
        with nullcontext() if file is path else file:
            file.write(content.getvalue())

    def _compiled_model(self) -> CompiledModel | None:
        """Return its form that needs no torch, or None if that would not act just as the loaded model."""
        actor = self.compiled_actor(deterministic=True)
        if actor is None or not self.trained_with_masks or policy_row(self.policy).has_members:
            return None
        normalizers: list[Any] = normalizers_in(self.env)
        if len(normalizers) > 1:
            return None
        stage: Any = None
        for normalizer in normalizers:
            if normalizer.norm_obs:
                stage = normalizing_stage(normalizer)
            has_our_keys = parts(normalizer.observation_space).keys() <= parts(self.observation_space).keys()
            if isinstance(stage, CustomNormalize) or not has_our_keys:
                return None
        classes = [f"{cls.__module__}.{cls.__name__}" for cls in type(self).__mro__]
        row = next(row for row in ALGORITHMS.values() if str(row.ours) in classes)
        structure = traits_of(self.policy).structure
        return CompiledModel(
            name=str(row.ours).rpartition(".")[2],
            algo=row.name,
            observation_space=self.observation_space,
            action_space=self.action_space,
            actor=actor.fixed() if isinstance(actor, CompiledSetActor) else actor,
            can_sample=self.compiled_actor(deterministic=False) is not None,
            takes_masks=self.takes_masks,
            mask_format=self.mask_format,
            dependent_format=getattr(self, "dependent_format", None),
            table=structure if isinstance(structure, ItemTable) else None,
            normalize=stage,
            was_normalised=not row.off_policy and self._last_original_obs is not None,
        )

    # The env

    @classmethod
    def _wrap_env(cls, env: GymEnv, verbose: int = 0, monitor_wrapper: bool = True) -> VecEnv:
        """A single env goes on our backend, which finds its masks wherever it has them."""
        if cls.takes_masks and isinstance(env, gym.Env):
            single = env
            if monitor_wrapper and not is_wrapped(env, Monitor):
                single = Monitor(env)
            env = MaskedDummyVecEnv([lambda: single])
        if not isinstance(env, VecEnv):
            env = super()._wrap_env(env, verbose, monitor_wrapper)
        adapted = adapted_for_model(env)
        if cls.takes_mixed_actions or not isinstance(adapted.action_space, MixedActions):
            env = adapted  # Otherwise SB3 refuses the env's actions by name.
        return widen_sizes(with_escaped_keys(super()._wrap_env(env, verbose, monitor_wrapper)))

    def get_env(self) -> VecEnv | None:
        layer = self._adapting_layer()
        return self.env if layer is None else layer.venv

    def set_env(self, env: GymEnv, force_reset: bool = True) -> None:
        super().set_env(env, force_reset)
        self._take_adapter_of_env()

    def _adapting_layer(self) -> Any:
        if self.env is None:
            return None
        return unwrap_vec_wrapper(self.env, VecAdaptedForModel)

    def _take_adapter_of_env(self) -> None:
        if self.env is not None:
            self.adapter = getattr(self._adapting_layer(), "space_adapter", None)

    def _note_mask_format(self) -> None:
        if self.env is not None:
            mask_format = format_for_predict(self.env)
            if mask_format != "auto":
                self.mask_format = mask_format

    # Setting up and learning

    @without_dynamo()
    def _setup_model(self) -> None:
        self._take_adapter_of_env()
        super()._setup_model()  # type: ignore[safe-super]
        self._note_mask_format()

    def _setup_learn(self, *args: Any, **kwargs: Any) -> Any:
        started = super()._setup_learn(*args, **kwargs)
        self._note_mask_format()  # It may have shown only at the first reset.
        return started

    @without_dynamo()
    def get_parameters(self) -> dict[str, dict]:
        return super().get_parameters()

    @without_dynamo()
    def set_parameters(self, *args: Any, **kwargs: Any) -> None:
        super().set_parameters(*args, **kwargs)

    def _refuse_unmasked_evaluation(self, callback: BaseCallback) -> None:
        maskable_works = not traits_of(self.policy).is_recurrent
        problems = list(evaluations_without_masks(callback, "callback", maskable_works))
        if problems:
            raise ConfigError(*problems)

    def _check_loss(self, loss: float) -> None:
        if not math.isfinite(loss):
            raise NonFiniteUpdateError.at(self.num_timesteps, "the loss")

    # For `predict`

    def _for_the_policy(self, obs: Obs) -> Obs:
        """Return one of the env's observations, or a batch, as the layers of `_wrap_env` would."""
        if self.adapter is not None:
            obs = self.adapter.observation(obs)
        if isinstance(obs, dict) and isinstance(self.observation_space, gym.spaces.Dict):
            obs = EscapeKeys(frozenset(self.observation_space.spaces)).observations(obs)
        return obs

    def _for_the_env(self, actions: np.ndarray) -> Any:
        """Return one of the policy's actions, or a batch, in the env's spaces."""
        if self.adapter is None or self.adapter.layout is None:
            return actions
        if actions.shape == self.action_space.shape:
            return self.adapter.actions(actions[None])[0]
        return self.adapter.actions(actions)

    def masks_for(self, obs: Obs, action_masks: Any, env_layout: MaskLayout | None = None) -> Any:
        """Return the masks checked and as a batch. `env_layout` is the env's, if its actions are adapted."""
        return checked_masks(action_masks, self.action_space, env_layout, self.mask_format)

    def _masks_to_predict(self, action_masks: Any, obs: Obs = None) -> np.ndarray | None:
        if action_masks is not None:
            return self.masks_for(obs, action_masks, self.adapter.layout if self.adapter else None)
        if self.trained_with_masks:
            raise missing_masks(type(self).__name__)
        return None
