"""A rule or random play as a `RolloutActor`, so that it can run in the workers."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from gymnasium import spaces

from vecmask.envs.pettingzoo.adapter import PettingZooToGym
from vecmask.envs.rules import Move, Rule, at_random
from vecmask.nested import Obs, take


@dataclass
class RuleActor:
    """Without a `rule` it plays at random.

    :param slot_seeds: those of each slot's episodes. Random play then does not depend on the layout.
    :param explores: by step and slot, where a random action takes the place of the rule's
    """

    rule: Rule | None
    space: spaces.Space
    slot_seeds: list[list[Any]]
    explores: np.ndarray | None = None

    def begin(self, slots: range, envs: Sequence[Any]) -> None:
        self._slots, self._slot_seeds = slots, [iter(self.slot_seeds[slot]) for slot in slots]
        self._random = [self._at_random(next(seeds, None)) for seeds in self._slot_seeds]
        self._moves = (
            [self.rule.on(self.space, _users_own(env)) for env in envs] if self.rule else self._random
        )

    def _at_random(self, seed: Any) -> Move:
        return at_random(self.space, np.random.default_rng(seed))

    def act(self, step: int, obs: Obs, masks: Any, starts: np.ndarray | None) -> tuple[Any, Any]:
        for row in starts.nonzero()[0].tolist() if step and self.rule is None and starts is not None else ():
            if (seed := next(self._slot_seeds[row], None)) is not None:
                self._moves[row] = self._at_random(seed)
        moves = self._moves
        if self.explores is not None:
            explores = self.explores[step % len(self.explores), self._slots]  # Workers run ahead of its end.
            moves = np.where(explores, self._random, moves).tolist()  # type: ignore[arg-type]
        own = [move(take(obs, i), None if masks is None else masks[i]) for i, move in enumerate(moves)]
        actions = np.fromiter(own, object) if self.space.shape is None else np.array(own)
        return actions, actions.copy()


def _users_own(env: Any) -> Any:
    """Gymnasium's wrappers hide an env's attributes, and ours hides a PettingZoo game."""
    bare = getattr(env, "unwrapped", env)
    return bare.game.unwrapped if isinstance(bare, PettingZooToGym) else bare
