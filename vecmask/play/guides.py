"""What a search asks of the player that it wraps: its move, a sample, its next best moves and a value.

A guide keeps nothing of an episode. Its `memory`, such as frames or an LSTM's state, goes in and out of each
call, so that a search can go back to an earlier one. This module loads no torch.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from vecmask.backends.rollouts import ActFn
from vecmask.envs.pipeline import Pipeline
from vecmask.envs.players import Player, Seat, at_random
from vecmask.errors import RuleError
from vecmask.kernels.actor import GREEDY
from vecmask.kernels.arguments import WITH_LOGITS
from vecmask.masks.layout import MaskLayout, has_choices
from vecmask.nested import Obs, leaves, map_leaves

_EXPLORATION = 0.05
"""How often a sample is a random legal move, for a player that has only one move for each state."""
_TRIES_FOR_EACH = 4
_MOST_RANKED = 64
_MOST_DRAWN = 12
"""The moves in an outlook: of a policy that scores them all, and of any other player."""


class Outlook(NamedTuple):
    """What a guide makes of a moment.

    :param actions: the legal ones that it thinks of, the likeliest first
    :param value: the return that it expects, in the env's own rewards, if it has a critic
    :param memory: for the next step
    """

    actions: list[Any]
    priors: np.ndarray
    value: float | None
    memory: Any


class Guide(ABC):
    """`obs`, `mask` and the actions are the env's own. `memory` is None at an episode's start."""

    name: str
    has_samples: bool
    """Whether it has a distribution to draw from."""
    gamma: float
    """The discount of its values, if it has any."""
    plays_in_workers = True
    may_keep_state = False

    def begin(self, seat: Seat) -> None:
        """Take a seat. A search does so on a copy of the guide, for each episode."""
        self._rng = seat.rng
        self._random_move = at_random(seat.action_space, seat.rng)
        self._layout = MaskLayout(seat.action_space) if has_choices(seat.action_space) else None

    @abstractmethod
    def move(self, obs: Obs, mask: Any, memory: Any, samples: bool = False) -> tuple[Any, Any]:
        """Return its likeliest action or a sample, and the memory for the next step."""

    def sample(self, obs: Obs, mask: Any, memory: Any) -> tuple[Any, Any]:
        action, memory = self.move(obs, mask, memory, self.has_samples)
        if not self.has_samples and self._rng.random() < _EXPLORATION:
            action = self._random_move(obs, mask)
        return action, memory

    def rivals_of(self, action: Any, obs: Obs, mask: Any, memory: Any, count: int) -> list[Any]:
        """Return up to so many other legal actions, the likeliest first."""
        others = _distinct(self._ranking(obs, mask, memory, count + 1), action)
        return list(islice(others, count))

    def outlook(self, obs: Obs, mask: Any, memory: Any, needs_value: bool) -> Outlook:
        """With no scores to go by, its own move gets half of the prior."""
        action, next_memory = self.move(obs, mask, memory)
        actions = [action, *self.rivals_of(action, obs, mask, memory, _MOST_DRAWN - 1)]
        priors = np.full(len(actions), 0.5 / len(actions))
        priors[0] += 0.5
        return Outlook(actions, priors, None, next_memory)

    def _ranking(self, obs: Obs, mask: Any, memory: Any, count: int) -> Iterator[Any]:
        """Yield about so many legal actions. Where they are too many to rank, they are draws."""
        for _ in range(_TRIES_FOR_EACH * count):
            if self.has_samples:
                yield self.move(obs, mask, memory, samples=True)[0]
            else:
                yield self._random_move(obs, mask)


def _distinct(actions: Iterable[Any], known: Any) -> Iterator[Any]:
    def key_of(action: Any) -> tuple[Any, ...]:
        return tuple(number for _, leaf in leaves(action) for number in np.ravel(leaf).tolist())

    seen = {key_of(known)}
    for action in actions:
        if key_of(action) not in seen:
            seen.add(key_of(action))
            yield action


class RuleGuide(Guide):
    """A rule, or random play. Its next best move is the one that it picks once the better ones are masked."""

    has_samples = False

    def __init__(self, player: Player) -> None:
        self._player = player
        self.name = player.name
        self.plays_in_workers = player.plays_in_workers
        self.may_keep_state = player.may_keep_state

    def begin(self, seat: Seat) -> None:
        super().begin(seat)
        self._move = self._player.seated(seat)

    def move(self, obs: Obs, mask: Any, memory: Any, samples: bool = False) -> tuple[Any, Any]:
        return self._move(map_leaves(_own_copy, obs), mask), None

    def _ranking(self, obs: Obs, mask: Any, memory: Any, count: int) -> Iterator[Any]:
        layout = self._layout
        if layout is None or layout.n_reals or not layout.has_table:
            yield from super()._ranking(obs, mask, memory, count)
            return
        flags = np.ones(layout.width, bool) if mask is None else mask
        left = layout.form_of_one(flags).tables()[0].copy()
        takes_tables = isinstance(mask, np.ndarray) and mask.shape == left.shape
        while left.any():
            choices = layout.form_of_one(left).sample(self._rng)
            if takes_tables:
                with suppress(RuleError):  # It may go by the env, and not by its mask.
                    choices = layout.choices([self.move(obs, left, memory)[0]])[0].tolist()
            left[tuple(choices)] = False
            yield layout.actions(np.array([choices]))[0]


def _own_copy(part: Any) -> Any:
    """A rule may change what it is given, and that may be the env's own array."""
    return part.copy() if isinstance(part, np.ndarray) else part


@dataclass
class PolicyGuide(Guide):
    """A model under its run's preprocessing. Its memory is the frames, and any recurrent state.

    :param scores_combinations: it has a score for each combination, and not for each dimension's values
    :param reward_unit: how much of the env's reward is 1 to its critic
    """

    name: str
    pipeline: Pipeline
    scores_combinations: bool
    has_samples: bool
    gamma: float
    reward_unit: float

    @abstractmethod
    def _actions(self, obs: Obs, masks: Any, state: Any, samples: bool) -> tuple[np.ndarray, Any]:
        """Return the actions for a batch of one, and the recurrent state."""

    @abstractmethod
    def _scores(self, obs: Obs, masks: Any, state: Any) -> np.ndarray | None:
        """Return for a batch of one how it likes each action, as numbers that add up over the dimensions."""

    @abstractmethod
    def _value(self, obs: Obs, masks: Any, state: Any) -> float | None:
        """Return its critic's value of a batch of one, or None if it has none."""

    def _as_batch(self, obs: Obs, mask: Any, frames: Any) -> tuple[Obs, Any, Any]:
        if type(mask) is np.ndarray:
            mask = mask[None]
        if type(obs) is np.ndarray and not self.pipeline.stages:  # The usual case, at every simulated step.
            return obs[None], mask, frames
        obs, frames = self.pipeline.observations(map_leaves(lambda part: np.asarray(part)[None], obs), frames)
        return obs, mask, frames

    def move(self, obs: Obs, mask: Any, memory: Any, samples: bool = False) -> tuple[Any, Any]:
        frames, state = memory or (None, None)
        batch, masks, frames = self._as_batch(obs, mask, frames)
        actions, state = self._actions(batch, masks, state, samples)
        if self.pipeline.stages:
            actions = self.pipeline.actions(actions)
        return actions[0], (frames, state)

    def _ranking(self, obs: Obs, mask: Any, memory: Any, count: int) -> Iterator[Any]:
        frames, state = memory or (None, None)
        ranked = self._ranked(*self._as_batch(obs, mask, frames)[:2], state, count)
        if ranked is None:
            yield from super()._ranking(obs, mask, memory, count)
        else:
            yield from ranked[0]

    def outlook(self, obs: Obs, mask: Any, memory: Any, needs_value: bool) -> Outlook:
        frames, state = memory or (None, None)
        batch, masks, frames = self._as_batch(obs, mask, frames)
        value = self._value(batch, masks, state) if needs_value else None
        if value is not None:
            value *= self.reward_unit
        ranked = self._ranked(batch, masks, state, _MOST_RANKED)
        if ranked is None:
            return super().outlook(obs, mask, memory, needs_value)._replace(value=value)
        actions, scores = ranked
        if not self.has_samples:  # A Q-learner's scores are returns, of any size.
            scores = scores / (scores.std() or 1.0)
        priors = np.exp(scores - scores[0])
        return Outlook(
            list(actions), priors / priors.sum(), value, (frames, self._next_state(batch, masks, state))
        )

    def _next_state(self, obs: Obs, masks: Any, state: Any) -> Any:
        return self._actions(obs, masks, state, samples=False)[1]

    def _ranked(self, obs: Obs, masks: Any, state: Any, count: int) -> tuple[np.ndarray, np.ndarray] | None:
        """Return the best legal actions with their scores, or None if they cannot be ranked."""
        layout = self._layout
        scores = None if layout is None or layout.n_reals else self._scores(obs, masks, state)
        if layout is None or scores is None:
            return None
        if masks is None:
            masks = np.ones((1, layout.width), bool)
        if self.scores_combinations or len(layout.sizes) == 1:
            legal = np.flatnonzero(layout.form_of(masks).tables())
            places = legal[np.argsort(-scores.ravel()[legal], kind="stable")[:count]]
            choices, best = np.transpose(np.unravel_index(places, layout.sizes)), scores.ravel()[places]
        else:
            choices, best = _best_combinations(np.where(masks[0], scores[0], -np.inf), layout, count)
        return layout.actions(choices), best


def _best_combinations(scores: np.ndarray, layout: MaskLayout, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the choices with the highest sums of scores, and those sums. An illegal one scores -inf."""
    choices = np.zeros((1, 0), int)
    sums = np.zeros(1)
    for low, high in layout.spans:
        sums = (sums[:, None] + scores[low:high]).ravel()
        best = np.argsort(-sums, kind="stable")[:count]
        best = best[sums[best] > -np.inf]
        earlier, value = np.divmod(best, high - low)
        choices = np.column_stack([choices[earlier], value])
        sums = sums[best]
    return choices, sums


@dataclass
class CompiledGuide(PolicyGuide):
    """A policy that the kernels run, here or in a worker."""

    actor: ActFn
    critic: ActFn | None

    def begin(self, seat: Seat) -> None:
        super().begin(seat)
        self._seed = int(seat.rng.integers(2**62))
        self._n_draws = 0

    def _actions(self, obs: Obs, masks: Any, state: Any, samples: bool) -> tuple[np.ndarray, Any]:
        if not samples:
            return self.actor(obs, masks, GREEDY, 0), None
        self._n_draws += 1
        return self.actor(obs, masks, self._seed, self._n_draws), None

    def _scores(self, obs: Obs, masks: Any, state: Any) -> np.ndarray | None:
        return self.actor(obs, masks, WITH_LOGITS, 0)

    def _value(self, obs: Obs, masks: Any, state: Any) -> float | None:
        if not self.has_samples:
            return float(self.actor(obs, masks, WITH_LOGITS, 0)[... if masks is None else masks].max())
        if self.critic is None:
            return None
        return self.critic(obs, masks, WITH_LOGITS, 0).item()

    def _next_state(self, obs: Obs, masks: Any, state: Any) -> Any:
        return None
