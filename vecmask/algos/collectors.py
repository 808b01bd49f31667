"""What acts during a rollout and fills its buffer: through torch, or through the kernels."""

import copy
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from gymnasium import spaces
from sb3_contrib.common.maskable.buffers import MaskableRolloutBuffer
from stable_baselines3.common.buffers import RolloutBuffer
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.utils import obs_as_tensor
from torch import Tensor

from vecmask.algos.internals import lean_torch
from vecmask.algos.rollout_buffers import resize
from vecmask.backends.rollouts import ActFn
from vecmask.kernels.arguments import Gae
from vecmask.kernels.library import kernel
from vecmask.masks.forms import as_tables
from vecmask.nested import Obs, leaves, parts, take
from vecmask.policies.traits import traits_of
from vecmask.vec.adapter import VecRollout

if TYPE_CHECKING:
    from vecmask.algos.fused.nets import FusedPolicy
    from vecmask.algos.groups import Round
    from vecmask.algos.on_policy import OnPolicyLearner

Evaluated = tuple[Obs, Tensor | None, Tensor | None]
"""A step's observations, values and log-probabilities, as tensors."""

Forward = tuple[np.ndarray, Obs, Tensor | None, Tensor | None]
"""A step's actions, and then the same."""


def draw_seed() -> int:
    """Return a seed for an actor's samples. It comes from torch's generator, as stock's samples do."""
    return int(torch.randint(2**62, (), device="cpu"))


class Collector:
    """Acts and fills the buffer for one rollout, through the policy's and the buffer's own methods.

    :ivar valid: by step and env, whether the row is a transition
    """

    runs_in_torch = True

    takes_arrays = False
    """Whether it can store many of the workers' steps at once."""

    def __init__(self, model: "OnPolicyLearner", buffer: RolloutBuffer) -> None:
        self.model = model
        self.buffer = buffer
        self.traits = traits_of(model.policy)
        self.valid = np.ones((buffer.buffer_size, buffer.n_envs), dtype=bool)

    def is_done(self, round_: "Round | None") -> bool:
        """Return whether the rollout is over. For a round that is not, a full buffer is made larger."""
        buffer = self.buffer
        if round_ is None:
            return buffer.pos == buffer.buffer_size
        if buffer.pos == buffer.buffer_size and not round_.is_over:
            resize(buffer, 2 * buffer.pos)
            self.valid = np.concatenate([self.valid, np.ones_like(self.valid)])
        return round_.is_over

    def act(self, obs: Obs, masks: np.ndarray | None) -> Forward:
        with torch.no_grad():
            obs_tensor = obs_as_tensor(obs, self.model.device)
            actions, values, log_probs = self.model.policy(obs_tensor, **_keyword(masks))
        return actions.cpu().numpy(), obs_tensor, values, log_probs

    def evaluate(self, obs: Obs, masks: np.ndarray | None, actions: np.ndarray) -> Evaluated:
        """Return what `act` would beside these actions, which the workers have picked."""
        taken = torch.from_numpy(actions)
        if not isinstance(self.model.action_space, spaces.Discrete):
            taken = taken.reshape(len(taken), -1)
        with torch.no_grad():
            obs_tensor = obs_as_tensor(obs, self.model.device)
            values, log_probs, _ = self.model.policy.evaluate_actions(obs_tensor, taken, **_keyword(masks))
        return obs_tensor, values, log_probs

    def for_workers(self) -> tuple[ActFn, int]:
        """Return what the workers act with, and its seed."""
        return TorchActor(self.model.policy), draw_seed()

    def values_of(self, obs: Obs, masks: np.ndarray | None, index: int | None = None) -> Tensor:
        """Return the values of the newest observations, or of the final one of the env `index`."""
        policy = self.model.policy
        keyword = _keyword(self.traits.masks_for_critic(masks))
        with torch.no_grad():
            return policy.predict_values(policy.obs_to_tensor(obs)[0], **keyword)

    def add(self, row: tuple, masks: np.ndarray | None) -> None:
        """Store a step. `row` is the arguments of `RolloutBuffer.add`."""
        self.buffer.add(*row, **_keyword(masks))

    def finish(self, last_values: Tensor, last_starts: np.ndarray) -> None:
        """Work out the advantages and the returns of a full buffer."""
        self.evaluate_stored()
        # An invalid row ends an episode, and its reward is its value. So its advantage is 0, and the row
        # before it is bootstrapped from that value, as at a truncation.
        self.buffer.rewards[~self.valid] = self.buffer.values[~self.valid]
        with np.errstate(all="ignore"):  # A far reward's share underflows. The update checks its loss.
            self._estimate_advantages(last_values, last_starts)
        self.buffer.valid = self.valid  # type: ignore[attr-defined]

    def finish_with(self, advantages: np.ndarray, valid: np.ndarray) -> None:
        """Cut the buffer down to the steps of a round, and give it these advantages."""
        buffer = self.buffer
        resize(buffer, buffer.pos)
        self.evaluate_stored()
        buffer.advantages = advantages
        buffer.returns = buffer.values.copy()
        buffer.valid = valid  # type: ignore[attr-defined]

    def evaluate_stored(self) -> None:
        """Fill in the values and the log-probabilities, unless each step has stored its own."""

    def _estimate_advantages(self, last_values: Tensor, last_starts: np.ndarray) -> None:
        self.buffer.compute_returns_and_advantage(last_values=last_values, dones=last_starts)


def _keyword(masks: np.ndarray | None) -> dict[str, Any]:
    if masks is None:
        return {}
    return {"action_masks": masks}


class TorchActor:
    """A torch policy as an actor for the workers.

    It takes one row at a time, so that no row's rounding or random draw depends on the rows beside it.
    """

    def __init__(self, policy: BasePolicy) -> None:
        self._policy = copy.copy(policy)
        del self._policy.optimizer

    def __call__(self, obs: Obs, masks: np.ndarray | None, seed: int, first_draw: int) -> np.ndarray:
        generator = torch.default_generator
        before = generator.get_state()  # An env may draw from it too.
        _, first_part = next(leaves(obs))
        actions = []
        with torch.no_grad(), lean_torch():
            for row in range(len(first_part)):
                (row_seed,) = np.random.SeedSequence([seed, first_draw + row]).generate_state(1)
                generator.manual_seed(int(row_seed))
                row_obs = obs_as_tensor(take(obs, [row]), self._policy.device)
                row_masks = None if masks is None else masks[[row]]
                actions.append(self._policy(row_obs, **_keyword(row_masks))[0])
        generator.set_state(before)
        return torch.cat(actions).numpy()


class FusedCollector(Collector):
    """Acts through the kernels. Values and log-probabilities wait for `finish`, if no callback reads them."""

    buffer: MaskableRolloutBuffer  # Or, when there are no masks, any other stock buffer.
    runs_in_torch = False

    def __init__(
        self, model: "OnPolicyLearner", buffer: RolloutBuffer, fused: "FusedPolicy", reads_locals: bool
    ) -> None:
        super().__init__(model, buffer)
        self.takes_arrays = not reads_locals
        self._fused = fused
        self._reads_locals = reads_locals
        self._seed = draw_seed()
        self._has_masks = False

    def _is_outdated(self) -> bool:
        """Return whether a callback has replaced part of the policy. Torch knows what that does."""
        return self._reads_locals and not self._fused.fingerprint.matches(self.model.policy)

    def act(self, obs: Obs, masks: np.ndarray | None) -> Forward:
        if self._is_outdated():
            return super().act(obs, masks)
        step = self.buffer.pos
        if self.model.use_sde:  # Its noise keeps its weights, and so its draws, until they are sampled anew.
            period = self.model.sde_sample_freq
            step = step - step % period if period > 0 else 0
        actions = self._fused.act(obs, masks, self._seed, step * self.buffer.n_envs)
        if not self._reads_locals:
            return actions, None, None, None
        return actions, *self._evaluate_fused(obs, masks, actions)

    def evaluate(self, obs: Obs, masks: np.ndarray | None, actions: np.ndarray) -> Evaluated:
        if not self._reads_locals:
            return None, None, None
        if self._is_outdated():
            return super().evaluate(obs, masks, actions)
        return self._evaluate_fused(obs, masks, actions)

    def _evaluate_fused(self, obs: Obs, masks: np.ndarray | None, actions: np.ndarray) -> Evaluated:
        values, log_probs = map(
            torch.from_numpy, self._fused.evaluate(self.buffer.n_envs, obs, masks, actions)
        )
        return obs_as_tensor(obs, self.model.device), values[:, None], log_probs

    def for_workers(self) -> tuple[ActFn, int]:
        return self._fused.act, self._seed

    def values_of(self, obs: Obs, masks: np.ndarray | None, index: int | None = None) -> Tensor:
        features = self._fused.features
        as_batch = None if self._is_outdated() else features.as_batch(obs)
        if as_batch is None:
            return super().values_of(obs, masks, index)
        batch, _ = as_batch
        values, _ = self._fused.evaluate(features.count(batch), batch, self.traits.masks_for_critic(masks))
        return torch.from_numpy(values[:, None])

    def add(self, row: tuple, masks: np.ndarray | None) -> None:
        buffer, step = self.buffer, self.buffer.pos
        obs, actions, rewards, starts, values, log_probs = row
        if type(buffer.observations) is dict:
            for key, stored in buffer.observations.items():
                stored[step] = obs[key].reshape(stored.shape[1:])
        else:
            buffer.observations[step] = obs.reshape(buffer.observations.shape[1:])
        buffer.actions[step] = actions.reshape(buffer.n_envs, -1)
        buffer.rewards[step] = rewards
        buffer.episode_starts[step] = starts
        if masks is not None:
            buffer.action_masks[step] = masks.reshape(buffer.n_envs, -1)
            self._has_masks = True
        if values is not None:
            buffer.values[step] = values.numpy()[:, 0]
            buffer.log_probs[step] = log_probs.numpy()
        buffer.pos += 1
        buffer.full = buffer.pos == buffer.buffer_size

    def add_rollout(
        self,
        rollout: VecRollout,
        starts: np.ndarray,
        first_obs: Obs,
        first_starts: Any,
        first_masks: np.ndarray | None,
    ) -> None:
        """Store many steps at once.

        A rollout holds what each step led to, and the buffer what it acted on. So the first row comes apart.
        """
        buffer = self.buffer
        steps = slice(buffer.pos, buffer.pos + len(rollout))
        buffer.actions[steps] = rollout.actions.reshape(buffer.actions[steps].shape)
        buffer.rewards[steps] = rollout.rewards
        self.valid[steps] = rollout.valid
        _put_a_step_later(buffer.episode_starts[steps], first_starts, starts)
        for key, stored in parts(buffer.observations).items():
            _put_a_step_later(stored[steps], parts(first_obs)[key], parts(rollout.obs)[key])
        if first_masks is not None and rollout.masks is not None:
            masks = rollout.masks
            if self.traits.row.keeps_tables:
                tables = as_tables(masks.reshape(-1, *masks.shape[2:]), self.traits.layout.sizes)
                masks = tables.reshape(*masks.shape[:2], -1)
            _put_a_step_later(buffer.action_masks[steps], first_masks, masks)
            self._has_masks = True
        buffer.pos = steps.stop

    def evaluate_stored(self) -> None:
        buffer = self.buffer
        if not self._reads_locals:
            masks = buffer.action_masks if self._has_masks else None
            values, log_probs = self._fused.evaluate(
                buffer.values.size, buffer.observations, masks, buffer.actions, self.model.has_critic
            )
            buffer.values[:] = values.reshape(buffer.values.shape)
            buffer.log_probs[:] = log_probs.reshape(buffer.values.shape)

    def _estimate_advantages(self, last_values: Tensor, last_starts: np.ndarray) -> None:
        buffer = self.buffer
        gae = Gae(
            rewards=buffer.rewards,
            values=buffer.values,
            episode_starts=buffer.episode_starts,
            last_values=last_values.numpy().ravel(),
            last_starts=last_starts.astype(np.float32),
            advantages=buffer.advantages,
            gamma=buffer.gamma,
            gae_lambda=buffer.gae_lambda,
        )
        kernel("estimate_advantages", 1, self._fused.library)(gae.address)
        buffer.returns = buffer.advantages + buffer.values


def _put_a_step_later(stored: np.ndarray, first: np.ndarray, steps: np.ndarray) -> None:
    """Fill `stored` with `first`, and then with all of `steps` but the last."""
    stored[0] = first.reshape(stored.shape[1:])
    stored[1:] = steps[:-1].reshape(stored[1:].shape)
