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

    :param luck: for each slot, the seeds of its episodes. Random play then does not depend on the layout.
    """

    rule: Rule | None
    space: spaces.Space
    luck: list[list[Any]]

    def begin(self, slots: range, envs: Sequence[Any]) -> None:
        self._luck = [iter(self.luck[slot]) for slot in slots]
        self._moves: list[Move] = [
            self.rule.on(self.space, _users_own(env)) if self.rule else self._at_random(next(luck, None))
            for env, luck in zip(envs, self._luck, strict=True)
        ]

    def _at_random(self, seed: Any) -> Move:
        return at_random(self.space, np.random.default_rng(seed))

    def act(
        self, step: int, obs: Obs, masks: np.ndarray | None, starts: np.ndarray | None
    ) -> tuple[Any, Any]:
        for row in starts.nonzero()[0].tolist() if step and self.rule is None and starts is not None else ():
            if (seed := next(self._luck[row], None)) is not None:
                self._moves[row] = self._at_random(seed)
        own = [move(take(obs, i), None if masks is None else masks[i]) for i, move in enumerate(self._moves)]
        actions = np.fromiter(own, object) if self.space.shape is None else np.array(own)
        return actions, actions.copy()


def _users_own(env: Any) -> Any:
    """Gymnasium's wrappers hide an env's attributes, and ours hides a PettingZoo game."""
    bare = getattr(env, "unwrapped", env)
    return bare.game.unwrapped if isinstance(bare, PettingZooToGym) else bare
