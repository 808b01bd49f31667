"""SAC, TQC, TD3 and DDPG: the stock classes, on the fused learner."""

import math
from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any

import numpy as np
import sb3_contrib
import stable_baselines3
import torch

from vecmask.algos.fused.off_policy import FusedContinuous, Recipe
from vecmask.algos.fused.weights import optimizer_reasons
from vecmask.algos.internals import lean_torch
from vecmask.algos.off_policy import OffPolicyLearner
from vecmask.algos.transitions import Transitions
from vecmask.kernels.actor import GREEDY
from vecmask.kernels.continuous_arguments import ALL_QUANTILES, FIRST_CRITIC, LOWEST_CRITIC
from vecmask.nested import Obs


class ContinuousLearner(OffPolicyLearner):
    """An actor of Box actions, and critics of an observation with an action."""

    _compiled_form = FusedContinuous
    actor: Any
    critic: Any

    @property
    def _optimizers(self) -> list[torch.optim.Optimizer]:
        return [self.actor.optimizer, self.critic.optimizer]

    def predict(
        self, observation: Obs, state: Any = None, episode_start: Any = None, deterministic: bool = False
    ) -> tuple[np.ndarray, Any]:
        observation = self._for_the_policy(observation)
        fused = self._fused_policy()
        as_batch = None if fused is None else fused.features.as_batch(observation)
        if as_batch is None:
            actions, state = super().predict(observation, state, episode_start, deterministic)
        else:
            obs, is_batch = as_batch
            if deterministic:
                actions = fused.act(obs, None, GREEDY)
            else:
                actions = self.policy.unscale_action(fused.scaled_sample(obs))
            if not is_batch:
                actions = actions.squeeze(axis=0)
        return self._for_the_env(actions), state

    def _has_our_predict(self) -> bool:
        return self._predicts_as(ContinuousLearner)

    def _sample_action(
        self, learning_starts: int, action_noise: Any = None, n_envs: int = 1
    ) -> tuple[np.ndarray, np.ndarray]:
        is_warming_up = self.num_timesteps < learning_starts
        if is_warming_up or self._fused is None or not self._has_our_predict():
            with self._in_its_own_spaces():
                return super()._sample_action(learning_starts, action_noise, n_envs)
        scaled = self._fused.scaled_sample(self._last_obs)
        if action_noise is not None:
            scaled = (scaled + action_noise()).clip(-1, 1)
        return self.policy.unscale_action(scaled), scaled

    def _train_in_torch(self, gradient_steps: int, batch_size: int) -> None:
        with ExitStack() as savings:
            for optimizer in self._optimizers:
                savings.enter_context(lean_torch(optimizer))
            super()._train_in_torch(gradient_steps, batch_size)
        self._check_loss(self.logger.name_to_value.get("train/critic_loss", 0))

    def _log_update(self, **losses: list[float]) -> None:
        self.logger.record("train/n_updates", self._n_updates, exclude="tensorboard")
        for name, values in losses.items():
            if values:
                self.logger.record(f"train/{name}", sum(values) / len(values))


class DeterministicLearner(ContinuousLearner):
    """The actor and the targets move once in `policy_delay` steps of the critics."""

    policy_delay: int
    target_policy_noise: float
    target_noise_clip: float

    def _train_fused(self, fused: FusedContinuous, batches: Iterator[Transitions], batch_size: int) -> None:
        self._update_learning_rate(self._optimizers)
        fused.prepare(Recipe(batch_size, FIRST_CRITIC, 1, 1.0, self.tau, self._threads))
        critic_losses, actor_losses = [], []
        for batch in batches:
            self._n_updates += 1
            is_due = self._n_updates % self.policy_delay == 0
            fused.next_noise.normal_(0, self.target_policy_noise)
            fused.next_noise.clamp_(-self.target_noise_clip, self.target_noise_clip)
            critic_loss, actor_loss, _ = fused.step(batch, moves_actor=is_due, moves_targets=is_due)
            self._check_loss(critic_loss)
            critic_losses.append(critic_loss)
            if is_due:
                actor_losses.append(actor_loss)
        self._log_update(actor_loss=actor_losses, critic_loss=critic_losses)


class SoftLearner(ContinuousLearner):
    """The actor is a squashed Gaussian, whose entropy has a weight that may be learnt."""

    target_update_interval: int
    target_entropy: Any
    log_ent_coef: Any
    ent_coef_optimizer: Any
    ent_coef_tensor: torch.Tensor

    @property
    def _optimizers(self) -> list[torch.optim.Optimizer]:
        if self.ent_coef_optimizer is None:
            return super()._optimizers
        return [*super()._optimizers, self.ent_coef_optimizer]

    def _unsupported_reasons(self) -> Iterator[str]:
        yield from super()._unsupported_reasons()
        if self.ent_coef_optimizer is not None:
            yield from optimizer_reasons(self.ent_coef_optimizer, [self.log_ent_coef])

    def train(self, gradient_steps: int, batch_size: int = 64) -> None:
        if self._fused is not None and self._fused.ent_coef_optimizer not in (None, self.ent_coef_optimizer):
            self._fused = None  # It is no part of the policy, and so none of its fingerprint.
        super().train(gradient_steps, batch_size)

    def _objective(self) -> tuple[int, int]:
        """Return what the actor climbs, and how many of the target critics' outputs make targets."""
        return LOWEST_CRITIC, 1

    def _train_fused(self, fused: FusedContinuous, batches: Iterator[Transitions], batch_size: int) -> None:
        self._update_learning_rate(self._optimizers)
        recipe = Recipe(batch_size, *self._objective(), 0.5, self.tau, self._threads)
        if self.ent_coef_optimizer is None:
            fused.prepare(recipe, self.ent_coef_tensor.item())
        else:
            fused.prepare(recipe._replace(target_entropy=self.target_entropy), self.ent_coef_optimizer)
        critic_losses, actor_losses, ent_coefs, ent_coef_losses = [], [], [], []
        for number, batch in enumerate(batches):
            self._n_updates += 1
            fused.noise.normal_()
            fused.next_noise.normal_()
            moves_targets = number % self.target_update_interval == 0
            critic_loss, actor_loss, log_prob = fused.step(batch, True, moves_targets)
            self._check_loss(critic_loss + actor_loss)
            critic_losses.append(critic_loss)
            actor_losses.append(actor_loss)
            ent_coefs.append(fused.ent_coef)
            if self.ent_coef_optimizer is not None and fused.ent_coef > 0:
                ent_coef_losses.append(-math.log(fused.ent_coef) * (log_prob + self.target_entropy))
        self._log_update(
            ent_coef=ent_coefs,
            actor_loss=actor_losses,
            critic_loss=critic_losses,
            ent_coef_loss=ent_coef_losses,
        )


class SAC(SoftLearner, stable_baselines3.SAC):
    """SB3's SAC, with its arguments: https://stable-baselines3.readthedocs.io/en/master/modules/sac.html.

    `.learner` says whether the model runs fused or through torch, and why.

    Example::

        model = vecmask.SAC("MlpPolicy", gym.make("Pendulum-v1"), policy_kwargs={"net_arch": [8]}).learn(200)
        print(model.learner)
    """


class TQC(SoftLearner, sb3_contrib.TQC):
    """sb3-contrib's TQC, with its arguments: https://sb3-contrib.readthedocs.io/en/master/modules/tqc.html.

    Example::

        model = vecmask.TQC("MlpPolicy", gym.make("Pendulum-v1"), policy_kwargs={"net_arch": [8]}).learn(200)
    """

    def _objective(self) -> tuple[int, int]:
        n_quantiles = self.critic.quantiles_total
        n_dropped = self.top_quantiles_to_drop_per_net * self.critic.n_critics
        kept = range(n_quantiles)[: n_quantiles - n_dropped]  # Stock slices so, whatever the number.
        return ALL_QUANTILES, len(kept)


class TD3(DeterministicLearner, stable_baselines3.TD3):
    """SB3's TD3, with its arguments: https://stable-baselines3.readthedocs.io/en/master/modules/td3.html.

    Example::

        model = vecmask.TD3("MlpPolicy", gym.make("Pendulum-v1"), policy_kwargs={"net_arch": [8]}).learn(200)
    """


class DDPG(DeterministicLearner, stable_baselines3.DDPG):
    """SB3's DDPG, with its arguments: https://stable-baselines3.readthedocs.io/en/master/modules/ddpg.html.

    Example::

        model = vecmask.DDPG("MlpPolicy", gym.make("Pendulum-v1"), policy_kwargs={"net_arch": [8]}).learn(200)
    """
