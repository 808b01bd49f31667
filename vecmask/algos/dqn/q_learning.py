"""DQN, with and without action masks."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, Self

import numpy as np
import stable_baselines3
import torch
from gymnasium import spaces
from stable_baselines3.common.type_aliases import MaybeCallback

from vecmask.algos.dqn import replay
from vecmask.algos.fused.off_policy import FusedQNetwork
from vecmask.algos.internals import lean_torch
from vecmask.algos.off_policy import OffPolicyLearner
from vecmask.algos.transitions import Transitions
from vecmask.envs.infos import FINAL_MASK, NO_TRANSITION, TRUNCATED, valid_rows
from vecmask.errors import ConfigError, MaskError, Problem
from vecmask.kernels.actor import GREEDY
from vecmask.nested import Obs, map_leaves
from vecmask.policies.masking import mask_logits
from vecmask.vec.masker import required_masks


class BaseDQN(OffPolicyLearner, stable_baselines3.DQN):
    """What the two classes share. Masks are None where every action is legal."""

    _compiled_form = FusedQNetwork
    action_space: spaces.Discrete
    double_q = False

    _get_masks: Callable[[], Any]
    """While a model that takes masks is learning, it gives those of the newest observations."""

    def _predict(self, observation: Obs, masks: np.ndarray | None, deterministic: bool) -> Any:
        fused = self._fused_policy()
        as_batch = None if fused is None else fused.features.as_batch(observation)
        if as_batch is not None:
            obs, is_batch = as_batch
            actions = fused.act(obs, masks, GREEDY)
        elif masks is None:  # A policy of the user's may pick in its own way.
            actions = np.array(self.policy.predict(observation, deterministic=deterministic)[0])
            is_batch = actions.ndim > 0
            actions = actions.reshape(-1)
        else:
            self.policy.set_training_mode(False)
            obs, is_batch = self.policy.obs_to_tensor(observation)
            with torch.no_grad():
                actions = mask_logits(self.q_net(obs), masks, -np.inf).cpu().numpy().argmax(1)
        if not deterministic:
            actions = _explore(actions, int(self.action_space.n), masks, self.exploration_rate)
        if not is_batch:
            actions = actions.squeeze(axis=0)
        return self._for_the_env(actions)

    def _has_our_predict(self) -> bool:
        return self._predicts_as(MaskableDQN if self.takes_masks else DQN)

    def _sample_action(
        self, learning_starts: int, action_noise: Any = None, n_envs: int = 1
    ) -> tuple[np.ndarray, np.ndarray]:
        masks = self._get_masks() if self.takes_masks else None
        n_actions = int(self.action_space.n)
        if self.num_timesteps < learning_starts:
            actions = _explore(np.zeros(self.n_envs, int), n_actions, masks, rate=1)
        elif self._fused is not None and self._has_our_predict():
            # The stack has checked these observations and masks already.
            greedy = self._fused.act(self._last_obs, masks, GREEDY)
            actions = _explore(greedy, n_actions, masks, self.exploration_rate)
        else:
            keyword: dict[str, Any] = {} if masks is None else {"action_masks": masks}
            assert self._last_obs is not None
            with self._in_its_own_spaces():
                actions, _ = self.predict(self._last_obs, **keyword)
        return actions, actions

    def _train_fused(self, fused: FusedQNetwork, batches: Iterator[Transitions], batch_size: int) -> None:
        self._update_learning_rate(self.policy.optimizer)
        fused.prepare(batch_size, self.double_q, self.max_grad_norm)
        self._log_update([fused.step(batch) for batch in batches])

    def _log_update(self, losses: list[float]) -> None:
        self._check_loss(sum(losses))
        if losses:
            self._n_updates += len(losses)
            self.logger.record("train/n_updates", self._n_updates, exclude="tensorboard")
            self.logger.record("train/loss", sum(losses) / len(losses))


class DQN(BaseDQN):
    """SB3's DQN, with its arguments: https://stable-baselines3.readthedocs.io/en/master/modules/dqn.html.

    Example::

        model = vecmask.DQN("MlpPolicy", gym.make("CartPole-v1")).learn(500)
    """

    def predict(
        self, observation: Obs, state: Any = None, episode_start: Any = None, deterministic: bool = False
    ) -> tuple[np.ndarray, Any]:
        return self._predict(self._for_the_policy(observation), None, deterministic), state

    def _train_in_torch(self, gradient_steps: int, batch_size: int) -> None:
        with lean_torch(self.policy.optimizer):
            super()._train_in_torch(gradient_steps, batch_size)
        self._check_loss(self.logger.name_to_value.get("train/loss", 0))


class MaskableDQN(BaseDQN):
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
    replay_buffer: replay.MaskedReplayBuffer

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
        return [*super()._excluded_save_params(), "_get_masks"]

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
        return self._predict(observation, self._masks_to_predict(action_masks), deterministic), state

    def _store_masks(self, replay_buffer: Any, ended: list[int], infos: list[dict]) -> None:
        next_masks = self._get_masks()
        for index in ended:
            next_masks[index] = _final_mask(infos[index], index)  # The env's own is the next episode's.
        replay_buffer.next_action_masks[replay_buffer.pos] = next_masks
        replay_buffer.valid[replay_buffer.pos] = valid_rows(infos)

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
        return super().learn(total_timesteps, callback, log_interval, tb_log_name, *args, **kwargs)

    def _setup_learn(self, *args: Any, **kwargs: Any) -> Any:
        before = self._last_obs
        started = super()._setup_learn(*args, **kwargs)
        assert self.env is not None
        self._get_masks = required_masks(self.env)
        self._refuse_unmasked_evaluation(started[1])
        if self._last_obs is not before:
            replay.truncate_episodes(self.replay_buffer)
        return started

    def _minibatches(self, count: int, batch_size: int) -> Iterator[Transitions]:
        normalizer = self._vec_normalize_env
        for _ in range(count):
            batch = self.replay_buffer.sample_transitions(batch_size, self.n_steps, self.gamma, normalizer)
            if batch is not None:
                yield batch

    @np.errstate(all="ignore")
    def _train_in_torch(self, gradient_steps: int, batch_size: int) -> None:
        self._update_learning_rate(self.policy.optimizer)
        policy = self.policy
        as_tensor = partial(torch.as_tensor, device=self.device)
        losses = []
        policy.set_training_mode(True)
        with lean_torch(policy.optimizer):
            for batch in self._minibatches(gradient_steps, batch_size):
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
        self._log_update(losses)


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
