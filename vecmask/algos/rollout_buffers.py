"""Resize a rollout buffer, and read it as an update does: by its valid rows, or by team."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np
from gymnasium import spaces
from sb3_contrib.common.maskable.buffers import MaskableDictRolloutBuffer, MaskableRolloutBuffer
from stable_baselines3.common.buffers import DictRolloutBuffer, RolloutBuffer

from vecmask.algos.internals import minibatches
from vecmask.envs.roster import Router
from vecmask.nested import map_leaves

if TYPE_CHECKING:
    from vecmask.algos.on_policy import OnPolicyLearner


def arrays_of(buffer: RolloutBuffer) -> dict[str, Any]:
    """Return by name a rollout buffer's arrays, and its dicts of those, that go by step and env."""
    rows = buffer.buffer_size, buffer.n_envs

    def goes_by_row(value: Any) -> bool:
        if isinstance(value, dict):
            return bool(value) and all(map(goes_by_row, value.values()))
        return isinstance(value, np.ndarray) and value.shape[:2] == rows

    return {name: value for name, value in vars(buffer).items() if name != "valid" and goes_by_row(value)}


def resize(buffer: RolloutBuffer, n_steps: int) -> None:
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
