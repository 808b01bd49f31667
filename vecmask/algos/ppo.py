"""`PPO` and `MaskablePPO`: the stock classes, with the same maths and model file, and less overhead.

Two methods are the whole algorithm, as in SB3. `collect_rollouts`, in `on_policy.py`, acts under the masks
and fills the buffer. `train`, here, updates on it: with the stock class's own `train`, or on the fused path
with the same loss compiled, which is in `kernels/source/ppo.py`.
"""

from collections.abc import Iterator
from typing import Any, ClassVar, Self

import numpy as np
import sb3_contrib
import stable_baselines3
from gymnasium import spaces
from sb3_contrib.common.maskable.buffers import MaskableDictRolloutBuffer, MaskableRolloutBuffer
from stable_baselines3.common.buffers import DictRolloutBuffer, RolloutBuffer
from stable_baselines3.common.type_aliases import GymEnv
from stable_baselines3.common.vec_env import VecEnv

from vecmask.algos.collectors import Collector, FusedCollector, draw_seed
from vecmask.algos.fused.nets import FusedPolicy, compiled_form, why_not_compiled
from vecmask.algos.fused.update import SecondCore, train_fused
from vecmask.algos.fused.weights import is_patched
from vecmask.algos.internals import channels_last, lean_torch
from vecmask.algos.on_policy import OnPolicyLearner
from vecmask.algos.rollout_buffers import ValidRows, buffer_of_team
from vecmask.algos.structured import TABLE_BUFFERS, table_buffer_for
from vecmask.backends.rollouts import ActFn, Conditions
from vecmask.config.flags import ROLLOUTS
from vecmask.config.policies import NAMED_POLICIES, policy_row
from vecmask.errors import ConfigError, Problem, not_one_of
from vecmask.kernels.actor import GREEDY
from vecmask.masks.given import checked_dependent_masks, one_for_each
from vecmask.masks.layout import MaskLayout, MixedActions
from vecmask.nested import Obs
from vecmask.policies.autoregressive import picking_in_order
from vecmask.policies.masking import masked_distribution
from vecmask.policies.traits import traits_of
from vecmask.vec.follower import has_running_statistics, needs_each_step
from vecmask.vec.masker import dependent_masks
from vecmask.vec.vec_wrappers import adapter_in, safe_key

_STOCK_BUFFERS = (
    RolloutBuffer,
    DictRolloutBuffer,
    MaskableRolloutBuffer,
    MaskableDictRolloutBuffer,
    *TABLE_BUFFERS,
)


_LOGGED_BY_TEAM = ("entropy_loss", "value_loss", "approx_kl", "explained_variance")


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
    _is_a_member = False

    rollouts = "auto"
    """Where actions are picked: "auto", "workers" or "lockstep", as with `--rollouts`."""

    def _setup_model(self) -> None:
        super()._setup_model()
        self.rollout_buffer.action_dim += getattr(self.action_space, "n_reals", 0)

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), "_fused", "_second_core", "rollouts", "update_threads"]

    # The fused path

    def _unsupported_reasons(self) -> Iterator[str]:
        yield from why_not_compiled(self.policy)
        buffer = self.rollout_buffer
        if type(buffer) not in _STOCK_BUFFERS or is_patched(buffer):
            yield f"the rollout buffer is a {type(buffer).__name__} of the user's own"

    def _fused_policy(self, trust_fingerprint: bool = False) -> FusedPolicy | None:
        """Return the kernels' form of the policy as it is now, or None if torch must run it."""
        is_current = self._fused is not None and self._fused.fingerprint.matches(self.policy)
        if is_current and trust_fingerprint:
            return self._fused
        if any(self._unsupported_reasons()):
            self._fused = None
        elif not is_current:
            self._fused = compiled_form(self.policy)(self.policy, self.takes_masks)
        return self._fused

    def compiled_actor(self, deterministic: bool) -> ActFn | None:
        if self.adapter is not None or not (self._predicts_as(PPO) or self._predicts_as(MaskablePPO)):
            return None
        fused = self._fused_policy()
        return None if fused is None or (self.use_sde and not deterministic) else fused.act

    def compiled_critic(self) -> ActFn | None:
        fused = self._fused_policy()
        return None if fused is None else fused.critic()

    def _predict_fused(self, obs: Obs, deterministic: bool, masks: np.ndarray | None) -> np.ndarray | None:
        """Return the kernels' actions, or None if they cannot take this policy or these observations."""
        if self.use_sde and not deterministic:  # The policy holds its noise until `reset_noise`.
            return None
        fused = self._fused_policy(trust_fingerprint=True)
        as_batch = None if fused is None else fused.features.as_batch(obs)
        if fused is None or as_batch is None:
            return None
        batch, is_batch = as_batch
        within_bounds = self._action_bounds()
        actions = within_bounds(fused.act(batch, masks, GREEDY if deterministic else draw_seed()))
        if is_batch:
            return actions
        return actions.squeeze(axis=0)

    # Collecting

    def _collector(self, buffer: RolloutBuffer, reads_locals: bool) -> Collector:
        fused = self._fused_policy(trust_fingerprint=self.num_timesteps > self._num_timesteps_at_start)
        if fused is None:
            return Collector(self, buffer)
        return FusedCollector(self, buffer, fused, reads_locals)

    def _workers_act(self, env: VecEnv, collector: Collector, reads_locals: bool) -> bool:
        if self.rollouts not in ROLLOUTS:
            raise ConfigError(not_one_of("rollouts", self.rollouts, ROLLOUTS))
        conditions = Conditions(
            stack_obstacles=list(needs_each_step(env)),
            uses_sde=self.use_sde,
            device=str(self.device),
            runs_in_torch=collector.runs_in_torch,
            has_running_statistics=has_running_statistics(env),
            callback_reads_steps=reads_locals,
        )
        reason = conditions.reason_for_lockstep(self.rollouts)
        if reason and self.rollouts == "workers":
            what = f"the workers cannot act: {reason}."
            raise ConfigError(Problem("rollouts", what, "Use 'auto'.", code="workers-cannot-act"))
        return reason is None

    # Updating

    @np.errstate(all="ignore")
    def train(self) -> None:
        if policy_row(self.policy).has_members:
            self._train_each_team()
            return
        # The stock MaskablePPO makes NaN of a last minibatch of one. Here that row joins the one before.
        joins_lone_row = self.takes_masks and self.normalize_advantage
        has_any_length = self.groups is not None or self.turns is not None or self._is_a_member
        data = ValidRows(self.rollout_buffer, self.batch_size, joins_lone_row, has_any_length)
        if len(data.rows) < min(2, data.size):
            return
        fused = self._fused_policy()
        if fused is None:
            self._train_in_torch(data)
        else:
            self._train_fused(fused, data)
        if self.groups is not None:
            self.logger.record("train/tied_groups", self.groups.tied_share)
            for name in ("train/value_loss", "train/explained_variance"):
                self.logger.name_to_value.pop(name, None)
                self.logger.name_to_excluded.pop(name, None)
        traits_of(self.policy).after_update(self.rollout_buffer, data.stored(data.rows), self.num_timesteps)

    def _train_in_torch(self, data: ValidRows) -> None:
        if not data.is_as_stock:
            self.rollout_buffer = data  # type: ignore[assignment]
        vf_coef = self.vf_coef
        if not self.has_critic:
            self.vf_coef = 0.0
        try:
            with lean_torch(self.policy.optimizer), channels_last(self.policy):
                super().train()
        finally:
            self.vf_coef = vf_coef
            self.rollout_buffer = data.buffer
        self._check_loss(self.logger.name_to_value.get("train/loss", 0))

    def _train_fused(self, fused: FusedPolicy, data: ValidRows) -> None:
        self.policy.set_training_mode(True)
        self._update_learning_rate(self.policy.optimizer)
        self._second_core = self._second_core or SecondCore()
        train_fused(self, fused, data, self._second_core if self._update_threads() > 1 else None)

    # A policy for each team

    def member(self, number: int) -> "BasePPO":
        """Return one team of a `TeamPolicy` as a model of its own, which shares that team's weights."""
        policy: Any = self.policy
        fused: Any = self._fused_policy()
        member = policy.members[number]
        cls = MaskablePPO if policy.router.takes_masks(number) else PPO
        model: BasePPO = cls.__new__(cls)
        vars(model).update(vars(self), policy=member, _is_a_member=True)
        vars(model).update(observation_space=member.observation_space, action_space=member.action_space)
        model._fused = None if fused is None else fused.members[number]
        return model

    def _train_each_team(self) -> None:
        """Each team has an update of its own on its own rows, as it would in a run by itself."""
        policy: Any = self.policy
        self._second_core = self._second_core or SecondCore()
        logged = self.logger.name_to_value
        n_updates = self._n_updates
        for number, team in enumerate(policy.teams):
            model = self.member(number)
            buffer = buffer_of_team(self.rollout_buffer, policy.router, number, model)
            if buffer is None:
                continue
            model.rollout_buffer = buffer
            model.train()
            n_updates = max(n_updates, model._n_updates)
            vars(self)["ent_coef"] = model.ent_coef
            for name in _LOGGED_BY_TEAM:
                if f"train/{name}" in logged:
                    self.logger.record(f"train/{team}/{name}", logged[f"train/{name}"])
        self._n_updates = n_updates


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


class MaskablePPO(BasePPO, sb3_contrib.MaskablePPO):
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
    policy_aliases: ClassVar = {
        **sb3_contrib.MaskablePPO.policy_aliases,
        **{name: row.load() for name, row in NAMED_POLICIES.items()},
    }

    dependent_format: str | None = None
    """The format of its training's masks, if their choices depended on each other."""

    first_indices: list[int] | None = None
    """For each part of an observation that names an action, the adapted value that names the first."""

    @property
    def obeys_dependent_masks(self) -> bool:
        return policy_row(self.policy).obeys_dependent_masks

    def _setup_model(self) -> None:
        masks = None if self.env is None else dependent_masks(self.env)
        if masks is not None:
            self.dependent_format = masks.format
        is_new = not hasattr(self, "lr_schedule")  # A saved policy stays what it is.
        if is_new and (self.dependent_format or isinstance(self.action_space, MixedActions)):
            self.policy_class, self.policy_kwargs = picking_in_order(self.policy_class, self.policy_kwargs)
        if policy_row(self.policy_class).keeps_tables and isinstance(self.action_space, spaces.MultiDiscrete):
            self.rollout_buffer_class = self.rollout_buffer_class or table_buffer_for(self.observation_space)
        super()._setup_model()
        if hasattr(self.policy, "action_dist"):
            self.policy.action_dist = masked_distribution(self.policy.action_dist)
        if is_new:
            self.first_indices = self._first_indices()
        if self.first_indices is not None:
            traits_of(self.policy).count_indices_from(self.first_indices)

    def _first_indices(self) -> list[int] | None:
        """Go by the layer, a run's or the model's, that adapts the env's spaces, if there is one."""
        adapter = adapter_in(self.env)
        if adapter is None:
            return None
        env_parts = {safe_key(key): leaf.own for key, leaf in adapter.leaves.items()}
        return traits_of(self.policy).first_indices(
            env_parts, adapter.layout.starts if adapter.layout else []
        )

    def masks_for(self, obs: Obs, action_masks: Any, env_layout: MaskLayout | None = None) -> Any:
        if not self.obeys_dependent_masks:
            return super().masks_for(obs, action_masks, env_layout)
        space = traits_of(self.policy).action_space_for(obs)
        return checked_dependent_masks(
            action_masks, space, env_layout, self.mask_format, self.dependent_format
        )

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
            masks = one_for_each(masks, traits_of(self.policy).count(observation))
        actions = self._predict_fused(observation, deterministic, masks)
        if actions is None:
            actions, state = super().predict(observation, state, episode_start, deterministic, masks)
        return self._for_the_env(actions), state

    # A policy whose weights fit other spaces, such as a SetPolicy on another number of items

    def _resized_for(self, env: GymEnv) -> dict[str, Any]:
        """Return the attributes that change for this env. None do at the same size, or for most policies."""
        env_spaces = env.observation_space, env.action_space
        if env_spaces == (self.observation_space, self.action_space):
            return {}
        kwargs = traits_of(self.policy).arguments_for(*env_spaces, self.policy_kwargs)
        if kwargs is None:
            return {}
        return {"observation_space": env_spaces[0], "action_space": env_spaces[1], "policy_kwargs": kwargs}

    def set_env(self, env: GymEnv, force_reset: bool = True) -> None:
        env = self._wrap_env(env, self.verbose)
        resized = self._resized_for(env)
        if resized:
            parameters, seed = self.get_parameters(), self.seed
            vars(self).update(resized, env=env, seed=None)
            self._setup_model()
            self.set_parameters(parameters)
            self.seed = seed
            force_reset = True
        super().set_env(env, force_reset)

    @classmethod
    def load(cls, path: Any, env: GymEnv | None = None, *args: Any, **kwargs: Any) -> Self:
        try:
            return super().load(path, env, *args, **kwargs)
        except ValueError:  # The spaces may differ.
            if env is None:
                raise
            resized = super().load(path, None, *args, **kwargs)._resized_for(cls._wrap_env(env))
            if not resized:
                raise
        kwargs["custom_objects"] = (kwargs.get("custom_objects") or {}) | resized
        return super().load(path, env, *args, **kwargs)
