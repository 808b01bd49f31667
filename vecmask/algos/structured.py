"""What `MaskablePPO` does for the two policies that know more of an action than its number."""

import math
from typing import Any, ClassVar, Self

import numpy as np
import sb3_contrib
from gymnasium import spaces
from sb3_contrib import ppo_mask
from sb3_contrib.common.maskable.buffers import MaskableDictRolloutBuffer, MaskableRolloutBuffer
from stable_baselines3.common.buffers import RolloutBuffer
from stable_baselines3.common.torch_layers import CombinedExtractor, FlattenExtractor, NatureCNN
from stable_baselines3.common.type_aliases import GymEnv
from stable_baselines3.common.vec_env import VecEnv, VecEnvWrapper

from vecmask.envs.pipeline import Adapt
from vecmask.errors import ConfigError, Problem
from vecmask.masks.layout import MaskLayout, MixedActions
from vecmask.nested import Obs, parts, take, with_rows
from vecmask.policies.autoregressive import AutoregressivePolicy
from vecmask.policies.sets import SetPolicy
from vecmask.vec.masker import dependent_masks
from vecmask.vec.vec_wrappers import VecPipeline, safe_key

_EXTRACTORS = {
    ppo_mask.MlpPolicy: FlattenExtractor,
    ppo_mask.CnnPolicy: NatureCNN,
    ppo_mask.MultiInputPolicy: CombinedExtractor,
}
_ROWS_FOR_SCALING = 512


class _KeepsTables(RolloutBuffer):
    """A `SetPolicy` pools over all the legal combinations. Its observations are larger than their table."""

    def reset(self) -> None:
        super().reset()
        self.mask_dims = math.prod(MaskLayout(self.action_space).sizes)
        self.action_masks = np.ones((self.buffer_size, self.n_envs, self.mask_dims), bool)

    def _get_samples(self, batch_inds: np.ndarray, env: Any = None) -> Any:
        samples: Any = super()._get_samples(batch_inds, env)
        return samples._replace(
            action_masks=samples.action_masks.unflatten(1, MaskLayout(self.action_space).sizes)
        )


class TableRolloutBuffer(_KeepsTables, MaskableRolloutBuffer):
    pass


class TableDictRolloutBuffer(_KeepsTables, MaskableDictRolloutBuffer):
    pass


TABLE_BUFFERS = TableRolloutBuffer, TableDictRolloutBuffer


def table_buffer_for(observation_space: spaces.Space) -> type[RolloutBuffer]:
    if isinstance(observation_space, spaces.Dict):
        return TableDictRolloutBuffer
    return TableRolloutBuffer


def _first_indices(policy: SetPolicy, env: VecEnv | None) -> list[int] | None:
    """By the layer, a run's or the model's, that adapts the env's spaces. None if there is no such layer."""
    while isinstance(env, VecEnvWrapper):
        if isinstance(env, VecPipeline) and isinstance(env.stage, Adapt):
            adapter, table = env.stage.adapter, policy.table
            env_parts = parts(policy.observation_space)
            env_parts = env_parts | {safe_key(key): leaf.own for key, leaf in adapter.leaves.items()}
            first_action = adapter.layout.starts[0] if adapter.layout and table.n_dimensions == 1 else 0
            n_items = math.prod(MaskLayout(policy.action_space).sizes) - table.extra_actions
            return table.first_indices(env_parts, first_action, n_items)
        env = env.venv
    return None


class StructuredActions(sb3_contrib.MaskablePPO):
    """It goes just before the stock class among `MaskablePPO`'s bases."""

    policy_aliases: ClassVar = sb3_contrib.MaskablePPO.policy_aliases | {"SetPolicy": SetPolicy}

    dependent_format: str | None = None
    """That of its training's masks, if their choices depended on each other."""

    first_indices: list[int] | None = None
    """For each of a `SetPolicy`'s `index_keys`, the adapted value that points at the first item."""

    @property
    def obeys_dependent_masks(self) -> bool:
        return isinstance(self.policy, AutoregressivePolicy | SetPolicy)

    def _setup_model(self) -> None:
        if self.env is not None and (masks := dependent_masks(self.env)):
            self.dependent_format = masks.format
        is_new = not hasattr(self, "lr_schedule")  # A saved policy stays what it is.
        if is_new and (self.dependent_format or isinstance(self.action_space, MixedActions)):
            self._pick_in_order()
        if issubclass(self.policy_class, SetPolicy) and isinstance(self.action_space, spaces.MultiDiscrete):
            is_dict = isinstance(self.observation_space, spaces.Dict)
            self.rollout_buffer_class = self.rollout_buffer_class or TABLE_BUFFERS[is_dict]
        super()._setup_model()
        self.rollout_buffer.action_dim += getattr(self.action_space, "n_reals", 0)
        if isinstance(self.policy, SetPolicy) and self.policy.table.indices:
            if is_new:
                self.first_indices = _first_indices(self.policy, self.env)
            if self.first_indices is not None:
                self.policy.count_indices_from(self.first_indices)

    def _pick_in_order(self) -> None:
        if self.policy_class in _EXTRACTORS:
            self.policy_kwargs = {
                "features_extractor_class": _EXTRACTORS[self.policy_class]
            } | self.policy_kwargs
            self.policy_class = AutoregressivePolicy
        elif not issubclass(self.policy_class, AutoregressivePolicy | SetPolicy):
            what = f"{self.policy_class.__name__} cannot pick the action's dimensions in order."
            fix = "Subclass vecmask.policies.autoregressive.AutoregressivePolicy."
            raise ConfigError(Problem("policy", what, fix))

    def _count(self, obs: Obs) -> int:
        """How many observations these are."""
        if isinstance(self.policy, SetPolicy):
            return len(next(iter(parts(self.policy.table.as_batch(obs)[0]).values())))
        key, space = next(iter(parts(self.observation_space).items()))
        return np.size(parts(obs)[key]) // math.prod(space.shape)

    def _update_scaling(self, rows: np.ndarray) -> None:
        """With some of these rows of the buffer. After the update, so that its ratios start at 1."""
        if isinstance(self.policy, SetPolicy):
            buffer: Any = self.rollout_buffer
            rows = np.random.default_rng(self.num_timesteps).permutation(rows)[:_ROWS_FOR_SCALING]
            masks = buffer.action_masks.reshape(-1, *MaskLayout(self.action_space).sizes)[rows]
            self.policy.update_scaling(
                take(with_rows(buffer.observations, self.observation_space), rows), masks
            )

    # A SetPolicy on another number of items

    def _resized_for(self, env: GymEnv) -> dict[str, Any]:
        """The attributes that change for this env. None do for another policy, or at the same size."""
        own = self.observation_space, self.action_space
        if not isinstance(self.policy, SetPolicy) or own == (env.observation_space, env.action_space):
            return {}
        if reason := self.policy.table.misfit_of(env.observation_space, env.action_space):
            what = f"only the number of items may differ from that of this SetPolicy's training: {reason}."
            raise ConfigError(
                Problem("env", what, "Name its parts in item_keys and index_keys, and train anew.")
            )
        kwargs = self.policy.arguments_for_any_size(self.policy_kwargs)
        return {
            "observation_space": env.observation_space,
            "action_space": env.action_space,
            "policy_kwargs": kwargs,
        }

    def set_env(self, env: GymEnv, force_reset: bool = True) -> None:
        env = self._wrap_env(env, self.verbose)
        if resized := self._resized_for(env):
            parameters, seed = self.get_parameters(), self.seed
            vars(self).update(resized, env=env, seed=None)
            self._setup_model()
            self.set_parameters(parameters)  # type: ignore[arg-type]
            self.seed, force_reset = seed, True
        super().set_env(env, force_reset)

    @classmethod
    def load(cls, path: Any, env: GymEnv | None = None, *args: Any, **kwargs: Any) -> Self:
        try:
            return super().load(path, env, *args, **kwargs)
        except ValueError:  # The spaces may differ.
            if env is None or not (
                resized := super().load(path, None, *args, **kwargs)._resized_for(cls._wrap_env(env))
            ):
                raise
        kwargs["custom_objects"] = (kwargs.get("custom_objects") or {}) | resized
        return super().load(path, env, *args, **kwargs)
