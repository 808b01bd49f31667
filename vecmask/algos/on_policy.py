"""What our PPOs share: the loop that collects a rollout, in lockstep or behind workers, and `ent_coef`."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Self

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.buffers import RolloutBuffer
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm
from stable_baselines3.common.utils import FloatSchedule
from stable_baselines3.common.vec_env import VecEnv

from vecmask.algos.callback_traits import due_at, may_read_locals
from vecmask.algos.collectors import Collector, FusedCollector
from vecmask.algos.groups import Groups, Round
from vecmask.algos.internals import lean_torch, progress_remaining
from vecmask.algos.learner import Learner
from vecmask.algos.turns import Turns
from vecmask.backends.contract import Info
from vecmask.backends.rollouts import at_step
from vecmask.envs.infos import FINAL_MASK, FINAL_OBS, NO_TRANSITION, TRUNCATED
from vecmask.envs.pipeline import ClipActions
from vecmask.masks.forms import Masks
from vecmask.nested import Obs
from vecmask.policies.traits import traits_of
from vecmask.vec.adapter import VecRollout
from vecmask.vec.follower import UNTIL_CLOSED, Follower, actor_under, following
from vecmask.vec.masker import check_obeys_masks, required_masks

SCHEDULE = "ent_coef_schedule"
"""The attribute that holds the schedule of `ent_coef`. A model with a constant or a learnt one has none."""

EntCoef = float | str | Callable[[float], float]


class OnPolicyLearner(Learner, OnPolicyAlgorithm):
    """After a rollout, `rollout_buffer.valid[step, env]` says which rows are transitions."""

    groups: Groups | None = None
    """With these, a rollout is a round of whole episodes, whose advantages need no critic."""

    turns: Turns | None = None
    """With these, an env's rows belong to whichever seat of its game is to move."""

    has_critic = True
    """False if it last trained in groups, and its values so mean nothing. It is saved with the model."""

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), "groups", "turns"]

    def _setup_learn(self, *args: Any, **kwargs: Any) -> Any:
        vars(self).pop("has_critic", None)
        if self.groups is not None:
            self.has_critic = False
        if self.turns is not None:
            self.turns.forget()
        return super()._setup_learn(*args, **kwargs)

    def _collector(self, buffer: RolloutBuffer, reads_locals: bool) -> Collector:
        """Return what acts and fills the buffer. `reads_locals`: a callback may read each step's values."""
        raise NotImplementedError

    def _workers_act(self, env: VecEnv, collector: Collector, reads_locals: bool) -> bool:
        """Return whether the workers are to pick this rollout's actions."""
        return False

    def collect_rollouts(
        self,
        env: VecEnv,
        callback: BaseCallback,
        rollout_buffer: RolloutBuffer,
        n_rollout_steps: int,
        use_masking: bool = True,
    ) -> bool:
        # Callbacks read this function's locals, so they keep the names that they have in SB3.
        get_masks = self._masks_for_a_rollout(env, callback, use_masking)
        self.policy.set_training_mode(False)
        self._reset_buffer(rollout_buffer, n_rollout_steps)
        if self.use_sde:
            self.policy.reset_noise(env.num_envs)
        callback.on_rollout_start()
        reads_locals = may_read_locals(callback)
        collector = self._collector(rollout_buffer, reads_locals)
        within_bounds = self._action_bounds()
        samples_noise = self.use_sde and self.sde_sample_freq > 0 and collector.runs_in_torch
        new_obs: Obs
        n_steps = 0

        with (
            lean_torch(),
            self._next_round(env, n_rollout_steps) as round_,
            self._following(env, collector, round_, reads_locals, get_masks) as follower,
        ):
            while not collector.is_done(round_):
                if follower is not None and collector.takes_arrays:
                    if not self._collect_arrays(follower, collector, round_, callback, get_masks):
                        return False
                    if collector.is_done(round_):
                        break
                    n_steps = rollout_buffer.pos

                if samples_noise and n_steps % self.sde_sample_freq == 0:
                    self.policy.reset_noise(env.num_envs)
                action_masks = get_masks() if get_masks else None
                if follower is None:
                    if round_ is not None and collector.runs_in_torch:
                        round_.seed_the_policy()
                    actions, obs_tensor, values, log_probs = collector.act(self._last_obs, action_masks)
                    action_masks = collector.traits.masks_to_keep(action_masks)
                    clipped_actions = within_bounds(actions)
                    new_obs, rewards, dones, infos = env.step(clipped_actions)
                else:
                    actions, new_obs, rewards, dones, infos = follower.step()
                    obs_tensor, values, log_probs = collector.evaluate(self._last_obs, action_masks, actions)
                    action_masks = collector.traits.masks_to_keep(action_masks)
                    clipped_actions = within_bounds(actions)
                if round_ is None:
                    self.num_timesteps += env.num_envs
                else:
                    self.num_timesteps += round_.take(1, ((0, *entry) for entry in enumerate(infos)))
                if reads_locals:
                    callback.update_locals(locals())
                if not callback.on_step():
                    return False

                starts = self._take_in_step(collector, n_steps, rewards, dones, infos)
                row = self._last_obs, actions, rewards, self._last_episode_starts, values, log_probs
                collector.add(row, action_masks)
                self._last_obs = new_obs
                self._last_episode_starts = starts
                n_steps += 1

        if round_ is None:
            last_masks = get_masks() if get_masks and collector.traits.row.critic_uses_masks else None
            values = collector.values_of(new_obs, last_masks)
            if self.turns is None:
                collector.finish(values, starts)
            else:
                collector.evaluate_stored()
                self.turns.finish(rollout_buffer, values.cpu().numpy(), self._vec_normalize_env)
        else:
            collector.finish_with(*round_.advantages_by_step())
        callback.update_locals(locals())
        callback.on_rollout_end()
        return True

    def _reset_buffer(self, buffer: RolloutBuffer, n_steps: int) -> None:
        """Empty it. Groups and turns have changed its size in the last rollout."""
        if self.groups is not None:
            buffer.buffer_size = self.groups.steps_to_expect(n_steps)
        elif self.turns is not None:
            buffer.buffer_size = n_steps
            self.turns.begin(buffer)
        buffer.reset()

    def _take_in_step(
        self, collector: Collector, step: int, rewards: np.ndarray, dones: np.ndarray, infos: list[Info]
    ) -> np.ndarray:
        """Count the episodes that have ended, and add to the last reward of those that were cut off.

        Return where the next step starts an episode. It does after a row that is no transition.
        """
        self._update_info_buffer(infos, dones)
        starts = dones
        for index, info in enumerate(infos):
            if self.turns is not None:
                self.turns.take(step, index, info, dones[index])
            if info.get(NO_TRANSITION):
                collector.valid[step, index] = False
                starts = dones | ~collector.valid[step]
            elif info.get(TRUNCATED) and dones[index] and FINAL_OBS in info and self.groups is None:
                rewards[index] += self._value_beyond_the_limit(collector, info, index)
        return starts

    @contextmanager
    def _next_round(self, env: VecEnv, n_steps: int) -> Iterator[Round | None]:
        """In groups, reset the envs to a round of whole episodes. With a critic they just go on."""
        if self.groups is None:
            yield None
            return
        with self.groups.next_round(env, n_steps, self.num_timesteps) as round_:
            self._last_obs = env.reset()  # type: ignore[assignment]
            self._last_episode_starts = np.ones(env.num_envs, bool)
            yield round_

    def _masks_for_a_rollout(
        self, env: VecEnv, callback: BaseCallback, use_masking: bool
    ) -> Callable[[], Any] | None:
        """Return what gives each step's masks, if any are used. The first rollout checks that all obey."""
        if not self.takes_masks:
            return None
        get_masks = None
        if use_masking:
            get_masks = traits_of(self.policy).mask_getter(required_masks(env), self._last_obs)
        if self.num_timesteps == self._num_timesteps_at_start:
            self.trained_with_masks = use_masking
            if use_masking:
                self._refuse_unmasked_evaluation(callback)
                check_obeys_masks(self, env)
        return get_masks

    def _value_beyond_the_limit(self, collector: Collector, info: Info, index: int) -> float:
        """Return the worth of what would have followed a time limit, which is not the task's end."""
        masks = info[FINAL_MASK][None] if FINAL_MASK in info else None
        return self.gamma * collector.values_of(info[FINAL_OBS], masks, index).item()

    def _action_bounds(self) -> Callable[[np.ndarray], np.ndarray]:
        """Return the function that brings the policy's actions within the action space."""
        box = self.action_space
        if not isinstance(box, spaces.Box):
            return lambda actions: actions
        if self.policy.squash_output:
            return self.policy.unscale_action
        return ClipActions(box.low, box.high).actions

    # Behind workers that act by themselves

    @contextmanager
    def _following(
        self,
        env: VecEnv,
        collector: Collector,
        round_: Round | None,
        reads_locals: bool,
        get_masks: Callable[[], Masks] | None,
    ) -> Iterator[Follower | None]:
        """Set the workers off on a rollout, and give their follower. In lockstep it gives None."""
        if not self._workers_act(env, collector, reads_locals):
            yield None
            return
        policy, seed = collector.for_workers()
        actor = actor_under(env, policy, self._last_obs, seed, uses_masks=get_masks is not None)
        n_steps = collector.buffer.buffer_size if round_ is None else UNTIL_CLOSED
        try:
            with following(env, actor, n_steps, keeps_infos=reads_locals) as follower:
                yield follower
        finally:
            if not collector.buffer.full:
                self._last_obs = None  # The envs have gone further, so the next `learn` resets them.

    def _collect_arrays(
        self,
        follower: Follower,
        collector: Collector,
        round_: Round | None,
        callback: BaseCallback,
        get_masks: Callable[[], Any] | None,
    ) -> bool:
        """Store the workers' steps as they arrive, up to the next one that has to be taken by itself.

        That is the step at which a callback is due, or else the buffer's last. False stops training.
        """
        assert isinstance(collector, FusedCollector)
        buffer = collector.buffer
        while not collector.is_done(round_):
            until_due = (due_at(callback) - self.num_timesteps) / self.n_envs
            most = math.ceil(min(until_due, buffer.buffer_size - buffer.pos)) - 1
            if most < 1:
                break
            first_masks = get_masks() if get_masks else None
            rollout = follower.take(most)
            if round_ is None:
                self.num_timesteps += rollout.rewards.size
            else:
                self.num_timesteps += round_.take(len(rollout), rollout.each_info())
            self._take_in_steps(collector, rollout)
            starts = rollout.dones | ~rollout.valid
            collector.add_rollout(rollout, starts, self._last_obs, self._last_episode_starts, first_masks)
            self._last_obs = at_step(rollout.obs, -1)
            self._last_episode_starts = starts[-1]
            if not callback.on_step():  # For what goes by the clock, such as progress and signals.
                return False
        return True

    def _take_in_steps(self, collector: Collector, rollout: VecRollout) -> None:
        """Do what `_take_in_step` does, for many of the workers' steps at once."""
        infos, dones = [], []
        for step, slot, info in rollout.each_info():
            infos.append(info)
            dones.append(rollout.dones[step, slot])
            if self.turns is not None:
                self.turns.take(collector.buffer.pos + step, slot, info, dones[-1])
            if info[TRUNCATED] and rollout.valid[step, slot] and self.groups is None:
                rollout.rewards[step, slot] += self._value_beyond_the_limit(collector, info, slot)
        self._update_info_buffer(infos, np.array(dones))

    # A schedule for `ent_coef`. For a stock class, a run's callback follows it.

    @property
    def ent_coef(self) -> float:
        """The weight in force. A number or a schedule that is assigned replaces any earlier schedule."""
        return vars(self)["ent_coef"]

    @ent_coef.setter
    def ent_coef(self, ent_coef: EntCoef) -> None:
        set_ent_coef(self, ent_coef)

    def _update_learning_rate(self, optimizers: Any) -> None:
        super()._update_learning_rate(optimizers)
        follow_schedule(self)

    @classmethod
    def load(cls, path: Any, *args: Any, **kwargs: Any) -> Self:
        model = super().load(path, *args, **kwargs)
        given = (kwargs.get("custom_objects") or {}) | kwargs
        if "ent_coef" in given:  # SB3 has written it past the property.
            model.ent_coef = given["ent_coef"]
        return model


def set_ent_coef(model: BaseAlgorithm, ent_coef: EntCoef) -> None:
    """Give a model, ours or stock, a number or a schedule in the place of what it had.

    SB3 takes only a number. So `ent_coef` stays the number in force, and stock code can load the model and go
    on training it. The schedule lies beside it, is saved with it, and sets it before each update.
    """
    vars(model).pop(SCHEDULE, None)
    if callable(ent_coef):
        schedule = FloatSchedule(ent_coef)
        vars(model)[SCHEDULE] = schedule
        ent_coef = schedule(1.0)
    _put_in_force(model, ent_coef)


def follow_schedule(model: BaseAlgorithm) -> None:
    """Set `ent_coef` for an update. The last rollout may pass the total, where no schedule is asked."""
    schedule = vars(model).get(SCHEDULE)
    if schedule is not None:
        ent_coef = schedule(max(progress_remaining(model), 0.0))
        _put_in_force(model, ent_coef)
        model.logger.record("train/ent_coef", ent_coef)


def _put_in_force(model: BaseAlgorithm, ent_coef: float | str) -> None:
    vars(model)["ent_coef"] = ent_coef
    if hasattr(model, "ent_coef_tensor") and not isinstance(ent_coef, str):
        model.ent_coef_tensor.fill_(ent_coef)  # What SAC and its kin read.
