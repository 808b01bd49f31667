"""A rule or random play as a `RolloutActor`, so that it can run in the workers."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from gymnasium import spaces

from vecmask.envs.pettingzoo.adapter import PettingZooToGym
from vecmask.envs.rules import Move, Rule, at_random
from vecmask.nested import Obs, take
from vecmask.seeds import Stream, generator_for


@dataclass
class RuleActor:
    """Without a `rule` it plays at random.

    :param slot_seeds: the seed of each slot's episodes, so that random play does not depend on the layout
    :param slots_per_env: the agents of one env share its seed, and each gets a stream of its own from it
    :param explores: by step and slot, where a random action takes the place of the rule's
    :param resting: the slots that have no episode to play, and so are never shown to the rule
    """

    rule: Rule | None
    space: spaces.Space
    slot_seeds: Sequence[Sequence[int]]
    slots_per_env: int = 1
    explores: np.ndarray | None = None
    resting: Sequence[int] = ()

    def begin(self, slots: range, envs: Sequence[Any]) -> None:
        self._slots, self._slot_seeds = slots, [iter(self.slot_seeds[slot]) for slot in slots]
        self._random = [self._at_random(row, next(seeds, None)) for row, seeds in enumerate(self._slot_seeds)]
        self._moves = self._random
        if self.rule is not None:
            self._moves = [self.rule.on(self.space, _users_own(env)) for env in envs]
        self.rest(slot for slot in self.resting if slot in slots)

    def rest(self, slots: Iterable[int]) -> None:
        for slot in slots:
            row = self._slots.index(slot)
            self._moves[row] = self._random[row]

    def _at_random(self, row: int, seed: int | None) -> Move:
        agent = self._slots[row] % self.slots_per_env
        return at_random(self.space, generator_for(Stream.RANDOM_PLAY, seed, agent))

    def act(self, step: int, obs: Obs, masks: Any, starts: np.ndarray | None) -> tuple[Any, Any]:
        if self.rule is None and step > 0 and starts is not None:
            for row in np.flatnonzero(starts).tolist():
                seed = next(self._slot_seeds[row], None)
                if seed is not None:
                    self._moves[row] = self._at_random(row, seed)
        moves = self._moves
        if self.explores is not None:
            explores = self.explores[step % len(self.explores), self._slots]  # Workers run ahead of its end.
            moves = np.where(explores, self._random, moves).tolist()  # type: ignore[arg-type]
        picked = [
            move(take(obs, row), None if masks is None else masks[row]) for row, move in enumerate(moves)
        ]
        actions = np.fromiter(picked, object) if self.space.shape is None else np.array(picked)
        return actions, actions.copy()


def _users_own(env: Any) -> Any:
    """Gymnasium's wrappers hide an env's attributes, and ours hides a PettingZoo game."""
    bare = getattr(env, "unwrapped", env)
    return bare.game.unwrapped if isinstance(bare, PettingZooToGym) else bare
