"""`PPO` and `MaskablePPO`: the stock classes, with the same maths and model file, and less overhead."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import sb3_contrib
import stable_baselines3
from gymnasium import spaces
from stable_baselines3.common.buffers import RolloutBuffer

from vecmask.algos.collecting import CollectsRollouts
from vecmask.algos.fused import actor_critic
from vecmask.algos.fused.actor_critic import FusedActorCritic
from vecmask.algos.fused.eligibility import is_patched
from vecmask.algos.rollouts import FusedRollout, TorchRollout
from vecmask.algos.updates import Update
from vecmask.vec.keys import with_safe_keys
from vecmask.vec.masker import checked_masks

_STOCK_PACKAGES = ("stable_baselines3.", "sb3_contrib.")


class _FastLearner(CollectsRollouts):
    """What the two classes share. Its `self` is a stock PPO."""

    _fused: FusedActorCritic | None = None

    def _unsupported_reasons(self: Any) -> Iterator[str]:
        stock = [cls for cls in self.policy_aliases.values() if cls.__module__.startswith(_STOCK_PACKAGES)]
        yield from actor_critic.unsupported_reasons(self.policy, stock)
        buffer = self.rollout_buffer
        if not type(buffer).__module__.startswith(_STOCK_PACKAGES) or is_patched(buffer):
            yield f"the rollout buffer is a {type(buffer).__name__} of the user's own"

    @property
    def learner(self) -> tuple[str, str]:
        """The path that the model takes as it stands, "fused" or "torch", and why."""
        reason = next(self._unsupported_reasons(), None)
        return ("torch", reason) if reason else ("fused", "a plain MLP on the CPU")

    def _fused_policy(self: Any, trust_fingerprint: bool = False) -> FusedActorCritic | None:
        is_current = self._fused is not None and self._fused.fingerprint.matches(self.policy)
        if is_current and trust_fingerprint:
            return self._fused
        if any(self._unsupported_reasons()):
            self._fused = None
        elif not is_current:
            self._fused = FusedActorCritic(self.policy, self.masked)
        return self._fused

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), "_fused"]  # type: ignore[misc]

    def _rollout(self, buffer: RolloutBuffer, watching: bool) -> TorchRollout:
        fused = self._fused_policy()
        return FusedRollout(self, buffer, fused, watching) if fused else TorchRollout(self, buffer)

    def train(self: Any) -> None:
        update = Update(self)
        if not update.has_rows:
            return
        if (fused := self._fused_policy()) is not None:
            update.run_fused(fused)
        else:
            update.run_torch(super().train)  # type: ignore[misc]

    def _predict_fused(self: Any, observation: Any, deterministic: bool, masks: Any) -> np.ndarray | None:
        fused = self._fused_policy(trust_fingerprint=True)
        if fused is None or (batch := fused.features.as_batch(observation)) is None:
            return None
        obs, is_batch = batch
        fused.features.check(obs)
        output = fused.actor(obs)
        noise = None if deterministic else fused.distribution.noise(*output.shape)
        actions = fused.pick(output, None if masks is None else np.broadcast_to(masks, output.shape), noise)
        if isinstance(self.action_space, spaces.Box):
            actions = self._within_bounds(actions)
        return actions if is_batch else actions.squeeze(axis=0)


class PPO(_FastLearner, stable_baselines3.PPO):
    """SB3's `PPO`, with the same arguments. `.learner` says whether it runs fused or through torch."""

    def predict(
        self, observation: Any, state: Any = None, episode_start: Any = None, deterministic: bool = False
    ) -> tuple[np.ndarray, Any]:
        observation = with_safe_keys(observation)
        actions = self._predict_fused(observation, deterministic, None)
        return (
            super().predict(observation, state, episode_start, deterministic)
            if actions is None
            else (actions, state)
        )


class MaskablePPO(_FastLearner, sb3_contrib.MaskablePPO):
    """sb3-contrib's `MaskablePPO`, with the same arguments. A mask that allows nothing is a `MaskError`."""

    masked = True

    def predict(
        self,
        observation: Any,
        state: Any = None,
        episode_start: Any = None,
        deterministic: bool = False,
        action_masks: Any = None,
    ) -> tuple[np.ndarray, Any]:
        observation = with_safe_keys(observation)
        if action_masks is not None:
            action_masks = checked_masks(action_masks, self.action_space)
        actions = self._predict_fused(observation, deterministic, action_masks)
        if actions is None:
            return super().predict(observation, state, episode_start, deterministic, action_masks)
        return actions, state
