"""DQN under action masks."""

from collections.abc import Iterator
from functools import partial
from typing import Any, Self

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3 import DQN
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.type_aliases import MaybeCallback, RolloutReturn, TrainFreq
from stable_baselines3.common.vec_env import VecEnv

from vecmask.algos.callback_traits import may_read_locals
from vecmask.algos.dqn import replay
from vecmask.algos.fused.nets import FusedQNetwork
from vecmask.algos.internals import denormals_as_zero, lean_torch
from vecmask.algos.learner import Learner
from vecmask.envs.infos import FINAL_MASK, FINAL_OBS, NO_TRANSITION, TRUNCATED, valid_rows
from vecmask.errors import ConfigError, MaskError, Problem
from vecmask.kernels.actor import GREEDY, CompiledActor
from vecmask.nested import Obs, map_leaves, put, take
from vecmask.policies.masking import mask_logits
from vecmask.vec.masker import required_masks


class MaskableDQN(Learner, DQN):
    """Deep Q-learning (Mnih et al., 2013, https://arxiv.org/abs/1312.5602) under action masks.

    Masks hold in the warm-up, in exploration, in the greedy action and in the target's maximum. But for
    `double_q`, the arguments are SB3's: https://stable-baselines3.readthedocs.io/en/master/modules/dqn.html.

    :param buffer_size: transitions kept for replay
    :param learning_starts: steps of random legal play before the first update
    :param exploration_fraction: the share of training over which exploration falls to its final rate
    :param n_steps: rewards summed in a target
    :param double_q: the online net picks the next action, and the target net values it

    Example::

        model = vecmask.MaskableDQN("MlpPolicy", gym.make("Taxi-v4"), double_q=True).learn(500)
    """

    takes_masks = True
    action_space: spaces.Discrete
    replay_buffer: replay.MaskedReplayBuffer
    _fused: FusedQNetwork | None = None

    def __init__(self, *args: Any, double_q: bool = False, **kwargs: Any) -> None:
        self.double_q = double_q
        super().__init__(*args, **kwargs)

    def _setup_model(self) -> None:
        is_dict = isinstance(self.observation_space, spaces.Dict)
        ours = replay.MaskedDictReplayBuffer if is_dict else replay.MaskedReplayBuffer
        self.replay_buffer_class = self.replay_buffer_class or ours
        if self.optimize_memory_usage or not issubclass(self.replay_buffer_class, ours):
            what = "its buffer must keep each final observation with its mask."
            fix = "Leave out replay_buffer_class and optimize_memory_usage."
            raise ConfigError(Problem("MaskableDQN", what, fix, code="unsupported-buffer"))
        # Our buffer is told the number of steps when it is sampled. SB3 would warn that it is ignored.
        n_steps = self.n_steps
        self.n_steps = 1
        super()._setup_model()
        self.n_steps = n_steps

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), "_fused", "_get_masks"]

    # Acting

    def predict(
        self,
        observation: Obs,
        state: Any = None,
        episode_start: Any = None,
        deterministic: bool = False,
        action_masks: np.ndarray | None = None,
    ) -> tuple[np.ndarray, Any]:
        observation = self._for_the_policy(observation)
        masks = self._masks_to_predict(action_masks)
        fused = self._fused_network()
        as_batch = None if fused is None else fused.features.as_batch(observation)
        if fused is not None and as_batch is not None:
            obs, is_batch = as_batch
            actions = fused.act(obs, masks, GREEDY)
        else:
            self.policy.set_training_mode(False)
            obs, is_batch = self.policy.obs_to_tensor(observation)
            with torch.no_grad():
                actions = mask_logits(self.q_net(obs), masks, -np.inf).cpu().numpy().argmax(1)
        if not deterministic:
            actions = _explore(actions, int(self.action_space.n), masks, self.exploration_rate)
        if not is_batch:
            actions = actions.squeeze(axis=0)
        return self._for_the_env(actions), state

    def collect_rollouts(
        self,
        env: VecEnv,
        callback: BaseCallback,
        train_freq: TrainFreq,
        replay_buffer: ReplayBuffer,
        action_noise: Any = None,
        learning_starts: int = 0,
        log_interval: int | None = None,
    ) -> RolloutReturn:
        # Callbacks read this function's locals, so they keep the names that they have in SB3.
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
                self._fused_network()  # Such a callback may have replaced part of the policy.
            actions, buffer_actions = self._sample_action(learning_starts)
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
            for idx, done in enumerate(dones):  # noqa: B007
                if done:
                    num_collected_episodes += 1
                    self._episode_num += 1
                    if log_interval is not None and self._episode_num % log_interval == 0:
                        self.dump_logs()
        callback.on_rollout_end()
        return RolloutReturn(num_collected_steps * env.num_envs, num_collected_episodes, continue_training)

    def _sample_action(
        self, learning_starts: int, action_noise: Any = None, n_envs: int = 1
    ) -> tuple[np.ndarray, np.ndarray]:
        masks = self._get_masks()
        if self.num_timesteps < learning_starts:
            actions = _explore(np.zeros(len(masks), int), masks.shape[1], masks, rate=1)
        elif self._predicts_as(MaskableDQN) and self._fused is not None:
            # The stack has checked these observations and masks already.
            greedy = self._fused.act(self._last_obs, masks, GREEDY)
            actions = _explore(greedy, masks.shape[1], masks, self.exploration_rate)
        else:
            adapter = self.adapter
            self.adapter = None  # Its own env's observations are adapted already.
            try:
                actions, _ = self.predict(self._last_obs, action_masks=masks)
            finally:
                self.adapter = adapter
        return actions, actions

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
        ended = dones.nonzero()[0].tolist()
        next_masks = self._get_masks()
        next_obs = take(raw, slice(None)) if ended else raw
        for index in ended:
            # The env's own observation and mask are now the next episode's.
            final_obs = infos[index][FINAL_OBS]
            if vec_normalize is not None:
                final_obs = vec_normalize.unnormalize_obs(final_obs)
            put(next_obs, index, final_obs)
            next_masks[index] = _final_mask(infos[index], index)
        replay_buffer.next_action_masks[replay_buffer.pos] = next_masks
        replay_buffer.valid[replay_buffer.pos] = valid_rows(infos)
        replay_buffer.add(obs, next_obs, action, reward, dones, infos)
        self._last_obs = new_obs
        self._last_original_obs = raw

    # Learning

    def learn(
        self,
        total_timesteps: int,
        callback: MaybeCallback = None,
        log_interval: int = 4,
        tb_log_name: str = "MaskableDQN",
        *args: Any,
        **kwargs: Any,
    ) -> Self:
        self._fused = None
        return super().learn(total_timesteps, callback, log_interval, tb_log_name, *args, **kwargs)

    def _setup_learn(self, *args: Any, **kwargs: Any) -> Any:
        if self.adapter and self.adapter.leaves and self._vec_normalize_env:
            what = "its buffer would take VecNormalize's observations from below the layer that adapts them."
            fix = "Make the observations count from 0 and not be nested, or leave out VecNormalize."
            raise ConfigError(Problem("MaskableDQN", what, fix, code="cannot-normalize"))
        before = self._last_obs
        started = super()._setup_learn(*args, **kwargs)
        assert self.env is not None
        self._get_masks = required_masks(self.env)
        self._fused_network()
        self._refuse_unmasked_evaluation(started[1])
        if self._last_obs is not before:
            replay.truncate_episodes(self.replay_buffer)
        return started

    @np.errstate(all="ignore")
    def train(self, gradient_steps: int, batch_size: int = 100) -> None:
        self._update_learning_rate(self.policy.optimizer)
        samples = (
            self.replay_buffer.sample_transitions(
                batch_size, self.n_steps, self.gamma, self._vec_normalize_env
            )
            for _ in range(gradient_steps)
        )
        batches = filter(None, samples)
        fused = self._fused_network()
        if fused is None:
            losses = self._update_in_torch(batches)
        else:
            fused.prepare(batch_size, self.double_q, self.max_grad_norm)
            with denormals_as_zero():
                losses = [fused.step(batch) for batch in batches]
        self._check_loss(sum(losses))
        if losses:
            self._n_updates += len(losses)
            self.logger.record("train/n_updates", self._n_updates, exclude="tensorboard")
            self.logger.record("train/loss", sum(losses) / len(losses))

    def _update_in_torch(self, batches: Iterator[replay.Transitions]) -> list[float]:
        policy = self.policy
        as_tensor = partial(torch.as_tensor, device=self.device)
        losses = []
        policy.set_training_mode(True)
        with lean_torch(policy.optimizer):
            for batch in batches:
                obs, actions, rewards, discounts, next_obs, next_masks = map_leaves(as_tensor, batch)
                with torch.no_grad():
                    next_values = self.q_net_target(next_obs)
                    ranking = self.q_net(next_obs) if self.double_q else next_values
                    best = mask_logits(ranking, next_masks, -np.inf).argmax(1, keepdim=True)
                    targets = rewards + discounts * next_values.gather(1, best)[:, 0]
                taken = self.q_net(obs).gather(1, actions.long()[:, None])
                loss = torch.nn.functional.smooth_l1_loss(taken[:, 0], targets.float())
                policy.optimizer.zero_grad()
                loss.backward()
                torch.nn.utils.clip_grad_norm_(policy.parameters(), self.max_grad_norm)
                policy.optimizer.step()
                losses.append(loss.item())
        return losses

    # The fused path

    def _unsupported_reasons(self) -> Iterator[str]:
        return FusedQNetwork.unsupported_reasons(self.policy)

    def compiled_actor(self, deterministic: bool) -> CompiledActor | None:
        if not deterministic or self.adapter is not None or not self._predicts_as(MaskableDQN):
            return None
        fused = self._fused_network()
        return None if fused is None else fused.act

    def _fused_network(self) -> FusedQNetwork | None:
        """Return the kernels' form of the policy as it is now, or None if torch must run it."""
        if self._fused is None or not self._fused.fingerprint.matches(self.policy):
            self._fused = None
            if not any(self._unsupported_reasons()):
                self._fused = FusedQNetwork(self.policy)
        return self._fused


def _final_mask(info: dict[str, Any], index: int) -> np.ndarray | bool:
    if info.get(TRUNCATED) and FINAL_MASK not in info and not info.get(NO_TRANSITION):
        raise MaskError(
            f"env {index}: a truncated episode's target needs the mask of its final observation, and this "
            "source cannot give it. Use a MaskedSubprocVecEnv or MaskedDummyVecEnv, with a mask from the "
            "env itself that is still there after the last step.",
            index,
        )
    return info.get(FINAL_MASK, False)


def _explore(actions: np.ndarray, n_actions: int, masks: np.ndarray | None, rate: float) -> np.ndarray:
    """Epsilon-greedy: at that rate, a row's action gives way to a legal one at random."""
    if not rate:
        return actions
    for row in range(len(actions)):
        quantile = np.random.random() / rate
        if quantile < 1:  # It is then itself even between 0 and 1.
            legal = range(n_actions) if masks is None else masks[row % len(masks)].nonzero()[0]
            actions[row] = legal[int(quantile * len(legal))]
    return actions
