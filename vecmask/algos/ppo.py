"""`PPO` and `MaskablePPO`: the stock classes, with the same maths and model file, and less overhead.

`rollouts.py` collects the data, `train` here updates on it, and `fused/ppo_update.py` has the loss.
"""

import math
from collections.abc import Iterator
from typing import Any, cast

import numpy as np
import sb3_contrib
import stable_baselines3
from gymnasium import spaces
from sb3_contrib.common.maskable.buffers import MaskableDictRolloutBuffer, MaskableRolloutBuffer
from stable_baselines3.common.buffers import DictRolloutBuffer, RolloutBuffer
from stable_baselines3.common.utils import explained_variance

from vecmask.algos import cpu, internals
from vecmask.algos.fused import actor_critic
from vecmask.algos.fused.actor_critic import FusedActorCritic
from vecmask.algos.fused.eligibility import is_patched
from vecmask.algos.fused.ppo_update import Epoch, Rollout, Settings, train_epoch
from vecmask.algos.rollouts import Collector, FusedCollector, OnPolicyLearner
from vecmask.nested import Obs, map_leaves
from vecmask.policies.masking import masked_distribution
from vecmask.vec.keys import with_safe_keys

_STOCK_BUFFERS = (RolloutBuffer, DictRolloutBuffer, MaskableRolloutBuffer, MaskableDictRolloutBuffer)


class _ValidRows:
    """A full rollout buffer as an update reads it: in minibatches, without its invalid rows."""

    def __init__(self, buffer: RolloutBuffer, batch_size: int | None, join_lone_row: bool) -> None:
        self.buffer, self.size = buffer, buffer.buffer_size * buffer.n_envs
        # In SB3's order, env by env, so that one seed gives stock's minibatches.
        self.rows = np.flatnonzero(getattr(buffer, "valid", np.ones(self.size)).T)
        bounds = [*range(0, len(self.rows), batch_size or self.size), len(self.rows)]
        joins = join_lone_row and len(bounds) > 2 and bounds[-1] == bounds[-2] + 1
        self.bounds = np.delete(bounds, -2) if joins else np.array(bounds)
        self.is_as_stock = len(self.rows) == self.size and not joins
        self.values = self.flat(buffer.values)[self.rows, 0]
        self.returns = self.flat(buffer.returns)[self.rows, 0]

    def flat(self, array: np.ndarray) -> np.ndarray:
        return array if self.buffer.generator_ready else self.buffer.swap_and_flatten(array)

    def shuffled(self) -> np.ndarray:
        return self.rows[np.random.permutation(len(self.rows))]

    def get(self, batch_size: int | None) -> Iterator[tuple]:
        return internals.minibatches(self.buffer, lambda: np.split(self.shuffled(), self.bounds[1:-1]))


class _BasePPO(OnPolicyLearner):
    """What the two classes share. These settings are the stock class's."""

    batch_size: Any
    n_epochs: int
    clip_range: Any
    clip_range_vf: Any
    normalize_advantage: bool
    target_kl: float | None
    _fused: FusedActorCritic | None = None

    def _unsupported_reasons(self) -> Iterator[str]:
        yield from actor_critic.unsupported_reasons(self.policy)
        if type(buffer := self.rollout_buffer) not in _STOCK_BUFFERS or is_patched(buffer):
            yield f"the rollout buffer is a {type(buffer).__name__} of the user's own"

    def _fused_policy(self, trust_fingerprint: bool = False) -> FusedActorCritic | None:
        is_current = self._fused is not None and self._fused.fingerprint.matches(self.policy)
        if is_current and trust_fingerprint:
            return self._fused
        if any(self._unsupported_reasons()):
            self._fused = None
        elif not is_current:
            self._fused = FusedActorCritic(self.policy, self.takes_masks)
        return self._fused

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), "_fused"]

    def _collector(self, buffer: RolloutBuffer, reads_locals: bool) -> Collector:
        fused = self._fused_policy()
        return FusedCollector(self, buffer, fused, reads_locals) if fused else Collector(self, buffer)

    def train(self) -> None:
        # The stock MaskablePPO makes NaN of a last minibatch of one. Here that row joins the one before.
        data = _ValidRows(self.rollout_buffer, self.batch_size, self.takes_masks and self.normalize_advantage)
        if len(data.rows) < min(2, data.size):
            return
        if (fused := self._fused_policy()) is not None:
            return self._train_fused(fused, data)
        if not data.is_as_stock:
            self.rollout_buffer = data  # type: ignore[assignment]
        try:
            with cpu.lean_torch(self.policy.optimizer):
                super().train()
        finally:
            self.rollout_buffer = data.buffer
        self._check_loss(self.logger.name_to_value.get("train/loss", 0))

    def _train_fused(self, fused: FusedActorCritic, data: _ValidRows) -> None:
        buffer, net, progress = data.buffer, fused.trainable, self._current_progress_remaining
        self.policy.set_training_mode(True)
        self._update_learning_rate(self.policy.optimizer)
        settings = Settings(
            clip_range=self.clip_range(progress),
            clip_range_vf=None if self.clip_range_vf is None else self.clip_range_vf(progress),
            normalize_advantage=self.normalize_advantage,
            ent_coef=float(self.ent_coef),
            vf_coef=float(self.vf_coef),
            max_grad_norm=float(self.max_grad_norm),
            target_kl=self.target_kl,
        )
        scalars = (buffer.log_probs, buffer.values, buffer.advantages, buffer.returns)
        rollout = Rollout(
            map_leaves(data.flat, buffer.observations),
            data.flat(buffer.actions).astype(fused.action_dtype),
            data.flat(cast(MaskableRolloutBuffer, buffer).action_masks == 0) if self.takes_masks else None,
            *(data.flat(array)[:, 0].astype(np.float32) for array in scalars),
        )

        epochs: list[Epoch] = []
        with cpu.numpy_arithmetic(cpu.threads_worth_using(net.parameters.size, int(data.bounds[1]))):
            net.parameters.load()
            while len(epochs) < self.n_epochs and not (epochs and epochs[-1].stopped_early):
                epochs.append(train_epoch(net, rollout, data.shuffled(), data.bounds, settings))
        last = epochs[-1]
        loss = last.policy_gradient_loss + settings.ent_coef * last.entropy_loss
        loss += settings.vf_coef * last.value_loss
        self._check_loss(loss[-1] if net.parameters.are_finite() else math.nan)
        net.parameters.store()
        self._n_updates += len(epochs)

        if last.stopped_early and self.verbose >= 1:
            print(f"Early stopping in epoch {len(epochs) - 1}: approx_kl is {last.approx_kl[-1]:.2f}.")
        record = self.logger.record
        for name in ("entropy_loss", "policy_gradient_loss", "value_loss", "clip_fraction"):
            record(f"train/{name}", float(np.concatenate([getattr(epoch, name) for epoch in epochs]).mean()))
        record("train/approx_kl", float(last.approx_kl.mean()))
        record("train/loss", float(loss[-1]))
        record("train/explained_variance", explained_variance(data.values, data.returns))
        record("train/n_updates", self._n_updates, exclude="tensorboard")
        record("train/clip_range", settings.clip_range)
        if settings.clip_range_vf is not None:
            record("train/clip_range_vf", settings.clip_range_vf)
        if hasattr(self.policy, "log_std"):
            record("train/std", self.policy.log_std.exp().mean().item())

    def _predict_fused(self, obs: Obs, deterministic: bool, masks: np.ndarray | None) -> np.ndarray | None:
        fused = self._fused_policy(trust_fingerprint=True)
        if fused is None or (batch := fused.features.as_batch(obs)) is None:
            return None
        obs, is_batch = batch
        fused.features.check(obs)
        output = fused.actor(obs)
        noise = None if deterministic else fused.distribution.noise(*output.shape)
        actions = fused.pick(output, None if masks is None else np.broadcast_to(masks, output.shape), noise)
        if isinstance(self.action_space, spaces.Box):
            actions = self._within_bounds(actions, self.action_space)
        return actions if is_batch else actions.squeeze(axis=0)


class PPO(_BasePPO, stable_baselines3.PPO):
    """Proximal Policy Optimization (Schulman et al., 2017, https://arxiv.org/abs/1707.06347).

    The arguments are SB3's: https://stable-baselines3.readthedocs.io/en/master/modules/ppo.html.
    `.learner` says whether the model runs fused or through torch, and why.

    :param policy: "MlpPolicy", "CnnPolicy" for images, "MultiInputPolicy" for a Dict, or a class
    :param env: a `VecEnv`, one env, or an env's id
    :param learning_rate: a number, or a function of the share of training that is left
    :param n_steps: steps of each env between updates
    :param batch_size: rows in a gradient step
    :param n_epochs: passes over each rollout
    :param ent_coef: the weight of the entropy bonus; raise it to explore more

    Example::

        model = vecmask.PPO("MlpPolicy", "CartPole-v1", n_steps=256).learn(1024)
        print(model.learner)
    """

    takes_masks = False

    def predict(
        self, observation: Obs, state: Any = None, episode_start: Any = None, deterministic: bool = False
    ) -> tuple[np.ndarray, Any]:
        observation = with_safe_keys(observation)
        if (actions := self._predict_fused(observation, deterministic, None)) is None:
            return super().predict(observation, state, episode_start, deterministic)
        return actions, state


class MaskablePPO(_BasePPO, sb3_contrib.MaskablePPO):
    """`PPO` with invalid action masking (Huang and Ontañón, 2020, https://arxiv.org/abs/2006.14171).

    The arguments are sb3-contrib's: https://sb3-contrib.readthedocs.io/en/master/modules/ppo_mask.html.
    `PPO` explains the common ones. `predict` takes `action_masks`; one that allows nothing is a `MaskError`.

    :param env: a `VecEnv` with masks, or one env, whose masks are found

    Example::

        env = gym.make("Taxi-v4")
        model = vecmask.MaskablePPO("MlpPolicy", env, n_steps=256).learn(1024)
        obs, info = env.reset()
        action, _ = model.predict(obs, action_masks=info["action_mask"])
    """

    takes_masks = True

    def _setup_model(self) -> None:
        super()._setup_model()
        self.policy.action_dist = masked_distribution(self.policy.action_dist)

    def predict(
        self,
        observation: Obs,
        state: Any = None,
        episode_start: Any = None,
        deterministic: bool = False,
        action_masks: np.ndarray | None = None,
    ) -> tuple[np.ndarray, Any]:
        observation = with_safe_keys(observation)
        masks = self._masks_to_predict(action_masks)
        if (actions := self._predict_fused(observation, deterministic, masks)) is None:
            return super().predict(observation, state, episode_start, deterministic, masks)
        return actions, state
