"""`PPO` and `MaskablePPO`: the stock classes, with the same maths and model file, and less overhead.

`rollouts.py` collects the data, `train` here updates on it, and `kernels/source/ppo.py` has the loss.
`fused/ppo_training.py` hands the model to that kernel.
"""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import stable_baselines3
import torch
from gymnasium import spaces
from sb3_contrib.common.maskable.buffers import MaskableDictRolloutBuffer, MaskableRolloutBuffer
from stable_baselines3.common.buffers import DictRolloutBuffer, RolloutBuffer
from stable_baselines3.common.vec_env import VecEnv

from vecmask.algos import cpu
from vecmask.algos.collectors import Collector, FusedCollector, draw_seed
from vecmask.algos.fused import ppo_training
from vecmask.algos.fused.nets import FusedActorCritic, FusedPolicy, FusedSetPolicy
from vecmask.algos.fused.update import SecondCore, run_update
from vecmask.algos.fused.weights import is_patched
from vecmask.algos.rollouts import OnPolicyLearner
from vecmask.algos.structured import TABLE_BUFFERS, StructuredActions
from vecmask.algos.valid_rows import ValidRows
from vecmask.backends.collecting import ActFn
from vecmask.backends.cores import usable_cores
from vecmask.config.flags import ROLLOUTS
from vecmask.errors import ConfigError, Problem, not_one_of
from vecmask.items import shapes_in
from vecmask.kernels.actor import GREEDY
from vecmask.masks.forms import as_tables
from vecmask.masks.given import given_joint_masks, joined_flags, one_for_each
from vecmask.masks.layout import MaskLayout
from vecmask.nested import Obs
from vecmask.policies.masking import masked_distribution
from vecmask.policies.sets import SetPolicy
from vecmask.vec import ahead
from vecmask.vec.masker import checked_masks

_STOCK_BUFFERS = (
    RolloutBuffer,
    DictRolloutBuffer,
    MaskableRolloutBuffer,
    MaskableDictRolloutBuffer,
    *TABLE_BUFFERS,
)


class BasePPO(OnPolicyLearner):
    """What the two classes share. These settings are the stock class's."""

    batch_size: Any
    n_epochs: int
    clip_range: Any
    clip_range_vf: Any
    normalize_advantage: bool
    target_kl: float | None
    _fused: FusedPolicy | None = None
    _second_core: SecondCore | None = None

    rollouts = "auto"
    """Where actions are picked: "auto", "workers" or "lockstep", as with `--rollouts`."""

    update_threads: int | None = None
    """With 2, the fused update gives the critic a core of its own. None follows `torch.get_num_threads()`."""

    @property
    def _fused_class(self) -> Any:
        return FusedSetPolicy if isinstance(self.policy, SetPolicy) else FusedActorCritic

    def _unsupported_reasons(self) -> Iterator[str]:
        yield from self._fused_class.unsupported_reasons(self.policy)
        if type(buffer := self.rollout_buffer) not in _STOCK_BUFFERS or is_patched(buffer):
            yield f"the rollout buffer is a {type(buffer).__name__} of the user's own"

    def _fused_policy(self, trust_fingerprint: bool = False) -> FusedPolicy | None:
        is_current = self._fused is not None and self._fused.fingerprint.matches(self.policy)
        if is_current and trust_fingerprint:
            return self._fused
        if any(self._unsupported_reasons()):
            self._fused = None
        elif not is_current:
            self._fused = self._fused_class(self.policy, self.takes_masks)
        return self._fused

    def compiled_actor(self, deterministic: bool) -> ActFn | None:
        is_ours = self._predicts_as(PPO) or self._predicts_as(MaskablePPO)
        fused = self._fused_policy() if is_ours and self.adapter is None else None
        return fused.act if fused else None

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), "_fused", "_second_core", "rollouts", "update_threads"]

    def _collector(self, buffer: RolloutBuffer, reads_locals: bool) -> Collector:
        fused = self._fused_policy(trust_fingerprint=self.num_timesteps > self._num_timesteps_at_start)
        return FusedCollector(self, buffer, fused, reads_locals) if fused else Collector(self, buffer)

    def _workers_for(self, env: VecEnv, collector: Collector, reads_locals: bool) -> bool:
        if self.rollouts not in ROLLOUTS:
            raise ConfigError(not_one_of("rollouts", self.rollouts, ROLLOUTS))
        if self.rollouts != "workers":
            would_differ = reads_locals or type(collector) is Collector or ahead.has_running_statistics(env)
            return self.rollouts == "auto" and not (would_differ or any(ahead.needs_each_step(env)))
        reasons = list(ahead.needs_each_step(env))
        if self.use_sde:
            reasons.append("gSDE is on")
        if self.device.type != "cpu":
            reasons.append(f"the policy is on {self.device}")
        if reasons:
            raise ConfigError(Problem("rollouts", f"the workers cannot act: {reasons[0]}.", "Use 'auto'."))
        return True

    @np.errstate(all="ignore")
    def train(self) -> None:
        # The stock MaskablePPO makes NaN of a last minibatch of one. Here that row joins the one before.
        data = ValidRows(self.rollout_buffer, self.batch_size, self.takes_masks and self.normalize_advantage)
        if len(data.rows) < min(2, data.size):
            return
        if (fused := self._fused_policy()) is not None:
            self._train_fused(fused, data)
        else:
            self._train_in_torch(data)
        if isinstance(self, StructuredActions):
            self._update_scaling(data.stored(data.rows))

    def _train_in_torch(self, data: ValidRows) -> None:
        if not data.is_as_stock:
            self.rollout_buffer = data  # type: ignore[assignment]
        try:
            with cpu.lean_torch(self.policy.optimizer):
                super().train()
        finally:
            self.rollout_buffer = data.buffer
        self._check_loss(self.logger.name_to_value.get("train/loss", 0))

    def _train_fused(self, fused: FusedPolicy, data: ValidRows) -> None:
        self.policy.set_training_mode(True)
        self._update_learning_rate(self.policy.optimizer)
        update = ppo_training.update_of(self, fused, data, self._current_progress_remaining)
        threads = min(self.update_threads or torch.get_num_threads(), usable_cores())
        self._second_core = self._second_core or SecondCore()

        fused.adam.prepare(self.max_grad_norm)
        with ppo_training.undone_on_error(fused):
            log = run_update(fused, update, self._second_core if threads > 1 else None)
            self._check_loss(loss := ppo_training.last_loss(self, fused, log))

        self._n_updates += ppo_training.epochs_in(log, data)
        ppo_training.record_update(self, update, log, data)
        self.logger.record("train/loss", loss)
        self.logger.record("train/n_updates", self._n_updates, exclude="tensorboard")

    def _predict_fused(self, obs: Obs, deterministic: bool, masks: np.ndarray | None) -> np.ndarray | None:
        fused = self._fused_policy(trust_fingerprint=True)
        if fused is None or (batch := fused.features.as_batch(obs)) is None:
            return None
        obs, is_batch = batch
        actions = fused.act(obs, masks, GREEDY if deterministic else draw_seed())
        if isinstance(self.action_space, spaces.Box):
            actions = self._within_bounds(actions, self.action_space)
        return actions if is_batch else actions.squeeze(axis=0)


class PPO(BasePPO, stable_baselines3.PPO):
    """Proximal Policy Optimization (Schulman et al., 2017, https://arxiv.org/abs/1707.06347).

    The arguments are SB3's: https://stable-baselines3.readthedocs.io/en/master/modules/ppo.html.
    `.learner` says whether the model runs fused or through torch, and why.

    :param policy: "MlpPolicy", "CnnPolicy" for images, "MultiInputPolicy" for a Dict, or a class
    :param env: a `VecEnv`, one env, or an env's id
    :param learning_rate: a number, or a function of the share of training that is left
    :param n_steps: steps of each env between updates
    :param batch_size: rows in a gradient step
    :param n_epochs: passes over each rollout
    :param ent_coef: the weight of the entropy bonus, a number or such a function; raise it to explore more

    Example::

        model = vecmask.PPO("MlpPolicy", "CartPole-v1", n_steps=256).learn(1024)
        print(model.learner)
    """

    takes_masks = False

    def predict(
        self, observation: Obs, state: Any = None, episode_start: Any = None, deterministic: bool = False
    ) -> tuple[np.ndarray, Any]:
        observation = self._for_the_policy(observation)
        actions = self._predict_fused(observation, deterministic, None)
        if actions is None:
            actions, state = super().predict(observation, state, episode_start, deterministic)
        return self._for_the_env(actions), state


class MaskablePPO(BasePPO, StructuredActions):
    """`PPO` with invalid action masking (Huang and Ontañón, 2020, https://arxiv.org/abs/2006.14171).

    The arguments are sb3-contrib's: https://sb3-contrib.readthedocs.io/en/master/modules/ppo_mask.html.
    `PPO` explains the common ones. `predict` needs `action_masks`, which must allow something.

    :param policy: one of `PPO`'s, or "SetPolicy" where an action picks one of many like items
    :param env: a `VecEnv` with masks, or one env, whose masks are found. Under masks over combinations, the
        policy picks the dimensions in order, and `predict` takes those masks as the env gives them.

    Example::

        env = gym.make("Taxi-v4")
        model = vecmask.MaskablePPO("MlpPolicy", env, n_steps=256).learn(1024)
        obs, info = env.reset()
        action, _ = model.predict(obs, action_masks=info["action_mask"])
    """

    takes_masks = True
    takes_mixed_actions = True

    def _setup_model(self) -> None:
        super()._setup_model()
        if not isinstance(self.policy, SetPolicy):
            self.policy.action_dist = masked_distribution(self.policy.action_dist)

    def _mask_getter(self, env: VecEnv) -> Callable[[], Any]:
        get_masks = super()._mask_getter(env)
        if not isinstance(policy := self.policy, SetPolicy):
            return get_masks
        sizes = MaskLayout(self.action_space).sizes
        if not policy.item_scale.moments.any():  # The first rollout too needs features of order one.
            policy.update_scaling(self._last_obs, as_tables(get_masks(), sizes))
        return lambda: as_tables(get_masks(), sizes)

    def _for_the_critic(self, get_masks: Callable[[], Any] | None) -> np.ndarray | None:
        masks = get_masks() if get_masks and isinstance(self.policy, SetPolicy) else None
        return None if masks is None else as_tables(masks, MaskLayout(self.action_space).sizes)

    def masks_for(self, obs: Obs, action_masks: Any, own: MaskLayout | None = None) -> Any:
        space = self.action_space
        if isinstance(self.policy, SetPolicy):
            space = self.policy.table.action_space(shapes_in(self.policy.table.as_batch(obs)[0]))
        if self.obeys_dependent_masks and not isinstance(space, spaces.Discrete):
            layout = MaskLayout(space)
            if own is not None:
                layout.starts, layout.parts, layout.space = own.starts, own.parts, own.space
            if not self.dependent_format:  # Of (2, k), a row for each dimension has a table's shape.
                action_masks = joined_flags(action_masks, layout)
            masks = given_joint_masks(
                action_masks, layout, self.dependent_format, self.mask_format == "flags"
            )
            if masks is not None:
                return masks
        return checked_masks(action_masks, space, own, self.mask_format)

    def predict(
        self,
        observation: Obs,
        state: Any = None,
        episode_start: Any = None,
        deterministic: bool = False,
        action_masks: np.ndarray | None = None,
    ) -> tuple[np.ndarray, Any]:
        observation = self._for_the_policy(observation)
        masks = self._masks_to_predict(action_masks, observation)
        if masks is not None and self.obeys_dependent_masks:
            masks = one_for_each(masks, self._count(observation))
        if (actions := self._predict_fused(observation, deterministic, masks)) is None:
            actions, state = super().predict(observation, state, episode_start, deterministic, masks)
        return self._for_the_env(actions), state
