"""The user's own benchmark, `test_instances`: named instances that pick nothing, and the gaps on them."""

import math
import zlib
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np

from vecmask.config.run_config import Objective, RunConfig
from vecmask.play.episodes import Evaluation, Instances
from vecmask.seeds import Stream, seed_for


class NamedInstance(NamedTuple):
    """One entry of `test_instances`.

    :param options: for `reset`
    :param env_kwargs: changes to those of the evaluation's envs
    :param reference: a value of the objective to measure against, such as the best that is known
    """

    name: str
    options: Mapping[str, Any] = {}
    env_kwargs: Mapping[str, Any] = {}
    group: str | None = None
    reference: float | None = None

    def gap_of(self, value: float, objective: Objective) -> float:
        """Return by how many percent of the reference a value is worse. NaN if that is missing or 0."""
        if not self.reference:
            return math.nan
        return 100 * objective.sign * (self.reference - value) / abs(self.reference)


@dataclass(frozen=True)
class Batch(Instances):
    """The episodes of a benchmark that one set of envs plays: those of one group with one `env_kwargs`.

    :param numbers: their places in the benchmark
    :param turns: for each, how often its instance has come up before
    """

    named: Sequence[NamedInstance] = ()
    numbers: Sequence[int] = ()
    turns: Sequence[int] = ()

    @property
    def env_kwargs(self) -> Mapping[str, Any]:
        return self.named[0].env_kwargs

    @cached_property
    def seeds(self) -> list[int]:
        """They go by the name, so that an instance scores the same whichever others are listed."""
        assert self.seed is not None
        hashes = [zlib.crc32(instance.name.encode()) for instance in self.named]
        return [seed_for(self.purpose, self.seed, *pair) for pair in zip(hashes, self.turns, strict=True)]

    def __getitem__(self, episode: int) -> dict[str, Any]:
        arguments = super().__getitem__(episode)
        if not arguments.get("options"):
            arguments.pop("options", None)
        return arguments


@dataclass(frozen=True)
class Benchmark:
    """So many episodes, which take the instances in turn.

    :param seed: for whatever an env draws besides the instance
    """

    instances: Sequence[NamedInstance]
    count: int
    seed: int

    @classmethod
    def of(cls, config: RunConfig, count: int | None = None, seed: int | None = None) -> Self | None:
        """Return that of a config, if it has one. By default each instance is played once."""
        instances = [NamedInstance(name, **parts) for name, parts in config.params.test_instances.items()]
        if not instances:
            return None
        return cls(instances, count or len(instances), config.params.eval_seed if seed is None else seed)

    @cached_property
    def episodes(self) -> list[NamedInstance]:
        """The instance of each episode."""
        return [self.instances[number % len(self.instances)] for number in range(self.count)]

    @cached_property
    def groups(self) -> dict[str, list[int]]:
        """The numbers of each group's episodes. Beside named groups, the instances with none are one too."""
        if all(instance.group is None for instance in self.episodes):
            return {}
        groups = defaultdict(list)
        for number, instance in enumerate(self.episodes):
            groups[instance.group or "ungrouped"].append(number)
        return dict(groups)

    @cached_property
    def batches(self) -> list[Batch]:
        shares: list[tuple[NamedInstance, list[int]]] = []
        for number, instance in enumerate(self.episodes):
            numbers = next((numbers for first, numbers in shares if _share_envs(first, instance)), None)
            if numbers is None:
                shares.append((instance, [number]))
            else:
                numbers.append(number)
        return [self._batch_of(numbers) for _, numbers in shares]

    def _batch_of(self, numbers: list[int]) -> Batch:
        named = [self.episodes[number] for number in numbers]
        options = [instance.options for instance in named]
        turns = [number // len(self.instances) for number in numbers]
        return Batch(
            len(named), self.seed, options if any(options) else (), Stream.TEST, named, numbers, turns
        )

    def joined(self, evaluations: Sequence[Evaluation]) -> Evaluation:
        """Return one player's results of all the batches as one, in the order of the episodes."""
        numbers = [number for batch in self.batches for number in batch.numbers]
        episodes = [episode for evaluation in evaluations for episode in evaluation.episodes]
        illegal_actions = sum(evaluation.illegal_actions for evaluation in evaluations)
        return Evaluation([episodes[place] for place in np.argsort(numbers)], illegal_actions)

    def gaps(self, values: np.ndarray, objective: Objective) -> np.ndarray:
        """Return the gap of each episode's value."""
        pairs = zip(self.episodes, values, strict=True)
        return np.array([instance.gap_of(value, objective) for instance, value in pairs])

    def mean_gap(
        self, values: np.ndarray, objective: Objective, numbers: Sequence[int] | None = None
    ) -> float:
        """Return the mean over all the episodes with a reference, or those among `numbers`.

        It is NaN if one of them lacks the objective, or failing on the hard ones would pay.
        """
        gaps = self.gaps(values, objective)
        known = [gaps[number] for number in numbers or range(self.count) if self.episodes[number].reference]
        return float(np.mean(known)) if known else math.nan


def _share_envs(first: NamedInstance, second: NamedInstance) -> bool:
    """Arguments may be arrays, which have no plain equality. Those count as the same only if they are one."""
    ours, theirs = first.env_kwargs, second.env_kwargs
    if first.group != second.group or ours.keys() != theirs.keys():
        return False
    try:
        return all(value is theirs[key] or bool(value == theirs[key]) for key, value in ours.items())
    except ValueError:
        return False
