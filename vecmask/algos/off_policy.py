"""The loop of our off-policy learners: act, store, and train from the replay buffer, fused or in torch."""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import groupby
from typing import Any, ClassVar

import numpy as np
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.noise import ActionNoise
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.type_aliases import RolloutReturn, TrainFreq
from stable_baselines3.common.vec_env import VecEnv

from vecmask.algos.callback_traits import may_read_locals
from vecmask.algos.internals import channels_last, denormals_as_zero
from vecmask.algos.learner import Learner
from vecmask.algos.transitions import Transitions, sample_from
from vecmask.backends.rollouts import ActFn
from vecmask.envs.infos import FINAL_OBS
from vecmask.errors import ConfigError, Problem
from vecmask.nested import Obs, put, take


class OffPolicyLearner(Learner, OffPolicyAlgorithm):
    """It goes before the stock class among the bases."""

    takes_masks = False

    _compiled_form: ClassVar[Any]
    """The class that hands its policy to the kernels."""

    _fused: Any = None
    _threads = 1

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), "_fused", "_threads", "update_threads"]

    def _setup_learn(self, *args: Any, **kwargs: Any) -> Any:
        if self.adapter and self.adapter.leaves and self._vec_normalize_env:
            what = "its buffer would take VecNormalize's observations from below the layer that adapts them."
            fix = "Make the observations count from 0 and not be nested, or leave out VecNormalize."
            raise ConfigError(Problem(type(self).__name__, what, fix, code="cannot-normalize"))
        self._fused = None  # Anything may have changed since it last learnt.
        started = super()._setup_learn(*args, **kwargs)
        self._fused_policy()
        return started

    # The fused path

    def _unsupported_reasons(self) -> Iterator[str]:
        return self._compiled_form.unsupported_reasons(self.policy)

    def _fused_policy(self) -> Any:
        """Return the kernels' form of the policy as it is now, or None if torch must run it."""
        if self._fused is None or not self._fused.fingerprint.matches(self.policy):
            self._fused = None
            if not any(self._unsupported_reasons()):
                self._fused = self._compiled_form(self.policy)
                self._threads = self._update_threads()  # Asking takes as long as a step.
        return self._fused

    def _has_our_predict(self) -> bool:
        """Return False if a subclass, or a patch on this model, has one of its own."""
        raise NotImplementedError

    def compiled_actor(self, deterministic: bool) -> ActFn | None:
        if not deterministic or self.adapter is not None or not self._has_our_predict():
            return None
        fused = self._fused_policy()
        return None if fused is None else fused.act

    # Collecting

    def collect_rollouts(
        self,
        env: VecEnv,
        callback: BaseCallback,
        train_freq: TrainFreq,
        replay_buffer: ReplayBuffer,
        action_noise: ActionNoise | None = None,
        learning_starts: int = 0,
        log_interval: int | None = None,
    ) -> RolloutReturn:
        # Callbacks read this function's locals, so they keep the names that they have in SB3.
        if self.use_sde:
            return super().collect_rollouts(
                env, callback, train_freq, replay_buffer, action_noise, learning_starts, log_interval
            )
        if self.policy.training:  # Setting it costs as much as several steps.
            self.policy.set_training_mode(False)
        by_episode = train_freq.unit.value == "episode"
        if by_episode and env.num_envs > 1:
            what = "counting in episodes needs one env."
            raise ConfigError(Problem("train_freq", what, "Count in steps.", code="needs-one-env"))
        callback.on_rollout_start()
        reads_locals = may_read_locals(callback)
        num_collected_steps = num_collected_episodes = 0
        continue_training = True
        while (num_collected_episodes if by_episode else num_collected_steps) < train_freq.frequency:
            if reads_locals:
                self._fused_policy()  # Such a callback may have replaced part of the policy.
            actions, buffer_actions = self._sample_action(learning_starts, action_noise, env.num_envs)
            new_obs, rewards, dones, infos = env.step(actions)
            self.num_timesteps += env.num_envs
            num_collected_steps += 1
            if reads_locals:
                callback.update_locals(locals())
            if not callback.on_step():
                return RolloutReturn(num_collected_steps * env.num_envs, num_collected_episodes, False)
            self._store_transition(replay_buffer, buffer_actions, new_obs, rewards, dones, infos)
            self._update_info_buffer(infos, dones)
            self._update_current_progress_remaining(self.num_timesteps, self._total_timesteps)
            self._on_step()
            for idx, done in enumerate(dones):
                if done:
                    num_collected_episodes += 1
                    self._end_episode(idx, action_noise, log_interval)
        callback.on_rollout_end()
        return RolloutReturn(num_collected_steps * env.num_envs, num_collected_episodes, continue_training)

    def _end_episode(self, index: int, action_noise: Any, log_interval: int | None) -> None:
        self._episode_num += 1
        if action_noise is not None and self.n_envs > 1:
            action_noise.reset(indices=[index])
        elif action_noise is not None:
            action_noise.reset()
        if log_interval is not None and self._episode_num % log_interval == 0:
            self.dump_logs()

    @contextmanager
    def _in_its_own_spaces(self) -> Iterator[None]:
        """Have `predict` take the observations of the model's own env, which are adapted already."""
        adapter = self.adapter
        self.adapter = None
        try:
            yield
        finally:
            self.adapter = adapter

    def _store_transition(
        self,
        replay_buffer: Any,
        action: np.ndarray,
        new_obs: Obs,
        reward: np.ndarray,
        dones: np.ndarray,
        infos: list[dict],
    ) -> None:
        vec_normalize = self._vec_normalize_env
        if vec_normalize is None:
            obs, raw = self._last_obs, new_obs
        else:
            obs, raw = self._last_original_obs, vec_normalize.get_original_obs()
            reward = vec_normalize.get_original_reward()
        next_obs = raw.copy() if type(raw) is np.ndarray else take(raw, slice(None))
        ended = dones.nonzero()[0].tolist()
        for index in ended:
            # The env's own observation is now the next episode's.
            final_obs = infos[index].get(FINAL_OBS)
            if final_obs is None:
                continue
            if vec_normalize is not None:
                final_obs = vec_normalize.unnormalize_obs(final_obs)
            put(next_obs, index, final_obs)
        self._store_masks(replay_buffer, ended, infos)
        replay_buffer.add(obs, next_obs, action, reward, dones, infos)
        self._last_obs = new_obs
        self._last_original_obs = raw

    def _store_masks(self, replay_buffer: Any, ended: list[int], infos: list[dict]) -> None:
        """Write the masks of the step that is about to be added, if the buffer keeps any."""

    # Training

    def train(self, gradient_steps: int, batch_size: int = 100) -> None:
        fused = self._fused_policy()
        if fused is None:
            with channels_last(self.policy):
                self._train_in_torch(gradient_steps, batch_size)
            return
        with np.errstate(all="ignore"), denormals_as_zero():
            # A buffer of the user's may give another number of rows than it was asked for.
            minibatches = self._minibatches(gradient_steps, batch_size)
            for size, batches in groupby(minibatches, key=lambda batch: len(batch.rewards)):
                self._train_fused(fused, batches, size)

    def _minibatches(self, count: int, batch_size: int) -> Iterator[Transitions]:
        assert self.replay_buffer is not None
        for _ in range(count):
            yield sample_from(self.replay_buffer, batch_size, self.gamma, self._vec_normalize_env)

    def _train_in_torch(self, gradient_steps: int, batch_size: int) -> None:
        super().train(gradient_steps, batch_size)

    def _train_fused(self, fused: Any, batches: Iterator[Transitions], batch_size: int) -> None:
        """Take a step on each minibatch, and log what the stock class does."""
        raise NotImplementedError
