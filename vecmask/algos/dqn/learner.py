"""DQN under action masks."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3 import DQN
from stable_baselines3.common.utils import obs_as_tensor

from vecmask.algos import cpu
from vecmask.algos.dqn.replay import MaskedDictReplayBuffer, MaskedReplayBuffer, Transitions, cut_off_episodes
from vecmask.algos.fused import q_network
from vecmask.algos.fused.q_network import FusedQNetwork, QTrainer
from vecmask.algos.masked_env import FindsMasks
from vecmask.backends.base import NO_TRANSITION
from vecmask.envs.nested import put, take
from vecmask.errors import ConfigError, MaskError, NonFiniteUpdateError, Problem
from vecmask.vec.keys import with_safe_keys
from vecmask.vec.masker import checked_masks, required_masks


class MaskableDQN(FindsMasks, DQN):
    """SB3's `DQN`, with its arguments. Masks hold in the warm-up, in exploration, in the greedy action and in
    the target's maximum.

    :param double_q: the online net picks the next action, and the target net values it
    """

    masked = True
    replay_buffer: Any
    _fused: FusedQNetwork | None = None
    _trainer: QTrainer | None = None
    _is_learning = False

    def __init__(self, *args: Any, double_q: bool = False, **kwargs: Any) -> None:
        self.double_q = double_q
        super().__init__(*args, **kwargs)

    def _setup_model(self) -> None:
        ours = (
            MaskedDictReplayBuffer if isinstance(self.observation_space, spaces.Dict) else MaskedReplayBuffer
        )
        self.replay_buffer_class = self.replay_buffer_class or ours
        if self.optimize_memory_usage or not issubclass(self.replay_buffer_class, ours):
            what = "its buffer must keep each final observation with its mask."
            fix = "Leave out replay_buffer_class and optimize_memory_usage."
            raise ConfigError(Problem("MaskableDQN", what, fix))
        # Our buffer is told the number of steps when it is sampled. SB3 would warn that it is ignored.
        n_steps, self.n_steps = self.n_steps, 1
        super()._setup_model()
        self.n_steps = n_steps

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), "_fused", "_trainer", "_get_masks", "_is_learning"]

    # Acting

    def predict(
        self,
        observation: Any,
        state: Any = None,
        episode_start: Any = None,
        deterministic: bool = False,
        action_masks: Any = None,
    ) -> tuple[np.ndarray, Any]:
        observation, fused = with_safe_keys(observation), self._fused_network()
        if fused is not None and (batch := fused.features.as_batch(observation)):
            obs, is_batch = batch
            fused.features.check(obs)
            values = fused.online(obs)
        else:
            self.policy.set_training_mode(False)
            obs, is_batch = self.policy.obs_to_tensor(observation)
            values = _values(self.q_net, obs)
        masks = (
            np.ones(values.shape, bool)
            if action_masks is None
            else checked_masks(action_masks, self.action_space)
        )
        actions = _pick(values, masks, 0 if deterministic else self.exploration_rate)
        return actions if is_batch else actions.squeeze(axis=0), state

    def _sample_action(
        self, learning_starts: int, action_noise: Any = None, n_envs: int = 1
    ) -> tuple[np.ndarray, np.ndarray]:
        masks = self._get_masks()
        if self.num_timesteps < learning_starts:
            actions = _pick(np.zeros(masks.shape), masks, exploration_rate=1)
        else:
            actions, _ = self.predict(self._last_obs, action_masks=masks)
        return actions, actions

    def _store_transition(
        self, replay_buffer: Any, action: Any, new_obs: Any, reward: Any, dones: Any, infos: Any
    ) -> None:
        normalizer = self._vec_normalize_env
        obs, raw = (
            (self._last_original_obs, normalizer.get_original_obs())
            if normalizer
            else (self._last_obs, new_obs)
        )
        next_obs, next_masks = take(raw, slice(None)), self._get_masks()
        for index in dones.nonzero()[0].tolist():
            # The env's own observation and mask are now the next episode's.
            final = infos[index]["terminal_observation"]
            put(next_obs, index, normalizer.unnormalize_obs(final) if normalizer else final)
            next_masks[index] = _final_mask(infos[index], index)
        replay_buffer.next_action_masks[replay_buffer.pos] = next_masks
        replay_buffer.void_rows[replay_buffer.pos] = [NO_TRANSITION in info for info in infos]
        replay_buffer.add(
            obs, next_obs, action, normalizer.get_original_reward() if normalizer else reward, dones, infos
        )
        self._last_obs, self._last_original_obs = new_obs, raw

    # Learning

    def learn(
        self,
        total_timesteps: int,
        callback: Any = None,
        log_interval: int = 4,
        tb_log_name: str = "MaskableDQN",
        *args: Any,
        **kwargs: Any,
    ) -> "MaskableDQN":
        self._fused, self._is_learning = None, True
        try:
            return super().learn(total_timesteps, callback, log_interval, tb_log_name, *args, **kwargs)
        finally:
            self._is_learning = False
            self._leave_fused()

    def _setup_learn(self, *args: Any, **kwargs: Any) -> Any:
        before, started = self._last_obs, super()._setup_learn(*args, **kwargs)
        self._get_masks = required_masks(self.env)  # type: ignore[arg-type]
        if self._last_obs is not before:
            cut_off_episodes(self.replay_buffer)
        return started

    def train(self, gradient_steps: int, batch_size: int = 100) -> None:
        self._update_learning_rate(self.policy.optimizer)
        draws = (
            self.replay_buffer.draw(batch_size, self.n_steps, self.gamma, self._vec_normalize_env)
            for _ in range(gradient_steps)
        )
        update = self._update_torch if self._fused_network() is None else self._update_fused
        losses = update(filter(None, draws), batch_size)
        if not math.isfinite(sum(losses)):
            raise NonFiniteUpdateError.at(self.num_timesteps, "the loss")
        if losses:
            self._n_updates += len(losses)
            self.logger.record("train/n_updates", self._n_updates, exclude="tensorboard")
            self.logger.record("train/loss", sum(losses) / len(losses))

    def _targets(self, batch: Transitions, online: Any, target: Any) -> np.ndarray:
        """r + discount * Q_target(s', a'), where a' is the best of the actions that are legal in s'."""
        values = target(batch.next_observations)
        best = _pick(online(batch.next_observations) if self.double_q else values, batch.next_masks)
        return batch.rewards + batch.discounts * values[np.arange(len(best)), best]

    def _update_fused(self, batches: Iterator[Transitions], batch_size: int) -> list[float]:
        assert self._fused is not None
        if self._trainer is None:
            self._trainer = QTrainer(self.policy, self._fused.features)
            self._fused = FusedQNetwork(self.policy)
        trainer, net = self._trainer, self._fused
        trainer.parameters.load_settings()
        with cpu.numpy_arithmetic(cpu.threads_worth_using(trainer.parameters.size, batch_size)):
            losses = [
                trainer.step(
                    batch.observations,
                    batch.actions,
                    self._targets(batch, net.online, net.target),
                    self.max_grad_norm,
                )
                for batch in batches
            ]
        if not self._is_learning:
            self._leave_fused()
        return losses

    def _update_torch(self, batches: Iterator[Transitions], batch_size: int) -> list[float]:
        policy, device, losses = self.policy, self.device, []
        policy.set_training_mode(True)
        nets = [
            lambda obs, net=net: _values(net, obs_as_tensor(obs, device))
            for net in (self.q_net, self.q_net_target)
        ]
        with cpu.lean_torch(policy.optimizer):
            for batch in batches:
                targets = torch.as_tensor(self._targets(batch, *nets), dtype=torch.float32, device=device)
                values = self.q_net(obs_as_tensor(batch.observations, device))
                taken = values.gather(1, torch.as_tensor(batch.actions, device=device).long()[:, None])
                loss = torch.nn.functional.smooth_l1_loss(taken[:, 0], targets)
                policy.optimizer.zero_grad()
                loss.backward()
                torch.nn.utils.clip_grad_norm_(policy.parameters(), self.max_grad_norm)
                policy.optimizer.step()
                losses.append(loss.item())
        return losses

    # The fused path

    @property
    def learner(self) -> tuple[str, str]:
        """The path that the model takes as it stands, "fused" or "torch", and why."""
        reason = next(q_network.unsupported_reasons(self.policy, list(DQN.policy_aliases.values())), None)
        return ("torch", reason) if reason else ("fused", "a plain MLP on the CPU")

    def _fused_network(self) -> FusedQNetwork | None:
        if self._fused is None or not self._fused.fingerprint.matches(self.policy):
            self._leave_fused()
            self._fused = FusedQNetwork(self.policy) if self.learner[0] == "fused" else None
        return self._fused

    def _leave_fused(self) -> None:
        """Leave the policy and its optimizer as torch's own steps would have."""
        if self._trainer is not None:
            self._trainer.parameters.unshare()
        self._fused = self._trainer = None

    def get_parameters(self) -> dict[str, dict]:
        self._leave_fused()
        return super().get_parameters()

    def set_parameters(self, *args: Any, **kwargs: Any) -> None:
        self._leave_fused()
        super().set_parameters(*args, **kwargs)


def _final_mask(info: dict[str, Any], index: int) -> Any:
    if info.get("TimeLimit.truncated") and not {"terminal_action_mask", NO_TRANSITION} & info.keys():
        raise MaskError(
            f"env {index}: a truncated episode's target needs the mask of its final observation, and this "
            "source cannot give it. Use a MaskedSubprocVecEnv or MaskedDummyVecEnv, with a mask from the "
            "env itself that is still there after the last step.",
            index,
        )
    return info.get("terminal_action_mask", False)


def _values(net: Any, obs: Any) -> np.ndarray:
    with torch.no_grad():
        return net(obs).cpu().numpy()


def _pick(values: np.ndarray, masks: np.ndarray, exploration_rate: float = 0) -> np.ndarray:
    """The best legal action of each row, or at that rate one of the legal ones at random."""
    if exploration_rate and (explores := np.random.random(len(values)) < exploration_rate).any():
        values = np.where(explores[:, None], np.random.random(values.shape), values)
    return np.where(masks, values, -np.inf).argmax(1)
