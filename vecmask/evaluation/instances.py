"""Which instance each episode of an evaluation is."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

from vecmask.config.run_config import RunConfig
from vecmask.seeds import Stream, seed_for, seeds_for


@dataclass(frozen=True)
class Instances:
    """Episode i starts with `reset(**self[i])`, whichever env plays it and however many there are.

    :param seed: two values share no episodes
    :param options: for `reset`. Episode i gets number i, round and round.
    :param purpose: each has a set of its own, since the score that picked a model flatters it
    """

    count: int
    seed: int = 0
    options: Sequence[Mapping[str, Any]] = ()
    purpose: Stream = Stream.HELD_OUT

    @classmethod
    def of(cls, config: RunConfig, purpose: Stream, count: int | None = None) -> Self:
        """Return one of a run's sets, by default of `eval_episodes`. They do not depend on its seed."""
        options = config.get("eval_options", ())
        return cls(count or config.eval_episodes, config.get("eval_seed", 0), options, purpose)

    @property
    def env_seed(self) -> int:
        """The seed of what an env draws when it is made."""
        return seed_for(Stream.EVALUATION_ENVS, self.seed)

    @cached_property
    def seeds(self) -> list[int]:
        return seeds_for(self.purpose, self.seed, count=self.count)

    def __getitem__(self, episode: int) -> dict[str, Any]:
        options = {"options": self.options[episode % len(self.options)]} if self.options else {}
        return {"seed": self.seeds[episode], **options}
