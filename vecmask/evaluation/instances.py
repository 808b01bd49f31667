"""Which instance each episode of an evaluation is."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np

from vecmask.config.run_config import RunConfig
from vecmask.envs.seeding import small_seed

FINAL, CONFIRMATION = 1, 2
"""The sets beside a run's own: for its final score, and to confirm a study's best trials."""


@dataclass(frozen=True)
class Instances:
    """Episode i starts with `reset(**self[i])`, whichever env plays it and however many there are.

    Its seed is hashed from `seed`, so it is none of training's, and two values of `seed` share no episodes.

    :param options: for `reset`. Episode i gets number i, round and round.
    :param held_out: above 0, another set of the same kind
    """

    count: int
    seed: int = 0
    options: Sequence[Mapping[str, Any]] = ()
    held_out: int = 0

    @classmethod
    def of(cls, config: RunConfig) -> Self:
        """Those of each evaluation of a run. They do not depend on its seed."""
        return cls(config.eval_episodes, config.get("eval_seed", 0), config.get("eval_options", ()))

    def others(self, held_out: int = FINAL) -> Self:
        """The score that picked a model flatters it. The user's own `options` stay."""
        return replace(self, held_out=held_out)

    @property
    def env_seed(self) -> int:
        """For what an env draws when it is made."""
        return small_seed(self.seed + 2**30)

    @cached_property
    def seeds(self) -> list[int]:
        """They fit the 31 bits of envs written in C."""
        states = np.random.SeedSequence(self.seed, spawn_key=(self.held_out,)).generate_state(self.count)
        return (states >> 2).tolist()

    def __getitem__(self, episode: int) -> dict[str, Any]:
        options = {"options": self.options[episode % len(self.options)]} if self.options else {}
        return {"seed": self.seeds[episode], **options}
