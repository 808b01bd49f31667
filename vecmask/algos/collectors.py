"""A rollout buffer from both ends: filled through torch or the kernels, and read by its valid rows."""

import copy
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from gymnasium import spaces
from sb3_contrib.common.maskable.buffers import MaskableDictRolloutBuffer, MaskableRolloutBuffer
from stable_baselines3.common.buffers import DictRolloutBuffer, RolloutBuffer
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.utils import obs_as_tensor
from torch import Tensor

from vecmask.algos.internals import lean_torch, minibatches
from vecmask.backends.rollouts import ActFn
from vecmask.envs.roster import Router
from vecmask.kernels.arguments import Gae
from vecmask.kernels.library import kernel
from vecmask.masks.forms import as_tables
from vecmask.nested import Obs, leaves, map_leaves, parts, take
from vecmask.policies.traits import traits_of
from vecmask.vec.vec_envs import VecRollout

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
            _resize(buffer, 2 * buffer.pos)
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
        _resize(buffer, buffer.pos)
        self.evaluate_stored()
        buffer.advantages = advantages
        buffer.returns = buffer.values.copy()
        buffer.valid = valid  # type: ignore[attr-defined]

    def evaluate_stored(self) -> None:
        """Fill in the values and the log-probabilities, unless each step has stored its own."""

    def _estimate_advantages(self, last_values: Tensor, last_starts: np.ndarray) -> None:
        self.buffer.compute_returns_and_advantage(last_values=last_values, dones=last_starts)


def arrays_of(buffer: RolloutBuffer) -> dict[str, Any]:
    """Return by name a rollout buffer's arrays, and its dicts of those, that go by step and env."""
    rows = buffer.buffer_size, buffer.n_envs

    def goes_by_row(value: Any) -> bool:
        if isinstance(value, dict):
            return bool(value) and all(map(goes_by_row, value.values()))
        return isinstance(value, np.ndarray) and value.shape[:2] == rows

    return {name: value for name, value in vars(buffer).items() if name != "valid" and goes_by_row(value)}


def _resize(buffer: RolloutBuffer, n_steps: int) -> None:
    """Give a rollout buffer room for so many steps, and keep those that it has."""

    def resized(array: np.ndarray) -> np.ndarray:
        if n_steps <= len(array):
            return array[:n_steps]
        larger = np.zeros((n_steps, *array.shape[1:]), array.dtype)
        larger[: buffer.pos] = array[: buffer.pos]
        return larger

    vars(buffer).update(map_leaves(resized, arrays_of(buffer)))
    buffer.buffer_size = n_steps
    buffer.full = buffer.pos == n_steps


def buffer_of_team(
    buffer: Any, router: Router, number: int, model: "OnPolicyLearner"
) -> RolloutBuffer | None:
    """Return a full buffer's valid rows of one team, in that team's own spaces. None if there are none."""
    rows = np.nonzero(buffer.valid & (router.teams_in(buffer.observations) == number))
    if len(rows[0]) == 0:
        return None
    arrays = {name: getattr(buffer, name)[rows] for name in ("advantages", "returns", "values", "log_probs")}
    arrays["observations"] = router.observations(number, buffer.observations, rows)
    arrays["actions"] = router.own_actions(number, buffer.actions, rows)
    is_dict = isinstance(model.observation_space, spaces.Dict)
    cls: Any = DictRolloutBuffer if is_dict else RolloutBuffer
    if model.takes_masks:
        cls = MaskableDictRolloutBuffer if is_dict else MaskableRolloutBuffer
        arrays["action_masks"] = router.masks(number, buffer.action_masks, rows)
    teams_buffer = cls(len(rows[0]), model.observation_space, model.action_space, buffer.device)
    vars(teams_buffer).update(
        map_leaves(lambda array: array[:, None], arrays), pos=teams_buffer.buffer_size, full=True
    )
    return teams_buffer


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


class ValidRows:
    """A full rollout buffer as an update reads it: in minibatches, without its invalid rows.

    :param join_lone_row: a last minibatch of one row joins the one before
    :param splits_evenly: the minibatches differ by a row at most, for rollouts that may have any length
    """

    def __init__(
        self, buffer: RolloutBuffer, batch_size: int | None, join_lone_row: bool, splits_evenly: bool = False
    ) -> None:
        self.buffer = buffer
        self.size = buffer.buffer_size * buffer.n_envs
        # In SB3's order, env by env, so that one seed gives stock's minibatches.
        self.rows = np.flatnonzero(getattr(buffer, "valid", np.ones(self.size)).T)
        bounds = [*range(0, len(self.rows), batch_size or self.size), len(self.rows)]
        joins = join_lone_row and len(bounds) > 2 and bounds[-1] == bounds[-2] + 1
        if joins:
            del bounds[-2]
        self.bounds = np.array(bounds)
        if splits_evenly:
            self.bounds = np.linspace(0, len(self.rows), len(bounds)).round().astype(np.int64)
        self.is_as_stock = len(self.rows) == self.size and not joins and not splits_evenly
        stored = self.stored(self.rows)
        self.values = buffer.values.ravel()[stored]
        self.returns = buffer.returns.ravel()[stored]

    def stored(self, rows: np.ndarray) -> np.ndarray:
        """Return where these rows lie in the buffer, which goes step by step until SB3 flattens it."""
        if self.buffer.generator_ready:
            return rows
        env, step = np.divmod(rows, self.buffer.buffer_size)
        return step * self.buffer.n_envs + env

    def shuffled(self) -> np.ndarray:
        return self.rows[np.random.permutation(len(self.rows))]

    def get(self, batch_size: int | None) -> Iterator[tuple]:
        return minibatches(self.buffer, lambda: np.split(self.shuffled(), self.bounds[1:-1]))
