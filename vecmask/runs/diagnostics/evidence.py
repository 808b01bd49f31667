"""What the checks are given: plain data, with no model and no env in it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from vecmask.config.objective import Objective
from vecmask.evaluation.comparison import Paired, Scores
from vecmask.evaluation.results import Measures
from vecmask.runs.diagnostics.samples import Sample

FEWEST_STEPS, FEWEST_SAMPLES = 10_000, 4
"""Before these, a run is too short to say how it learns."""


class Match(NamedTuple):
    """The model and random play on the same instances."""

    ours: Measures
    theirs: Measures
    objective: Objective

    @property
    def paired(self) -> Paired:
        """The history keeps no starts, so each episode is taken for a game of its own."""
        starts = np.arange(len(self.ours[self.objective.measure]))
        return Paired.of(Scores(self.ours, starts), Scores(self.theirs, starts), self.objective)

    @property
    def is_won(self) -> bool:
        """Clearly, or by half the differences' spread: a few episodes leave even such a lead open."""
        paired, measure = self.paired, self.objective.measure
        gains = self.objective.sign * (self.ours[measure] - self.theirs[measure])
        if not np.isfinite(gains).all():
            return paired.wins > paired.losses
        spread = gains.std(ddof=1) if len(gains) > 1 else 0.0
        return paired.wins > 0 and (paired.lead > 0 or gains.mean() > spread / 2)


@dataclass(frozen=True)
class Evidence:
    """A run so far.

    :param steps: those since the first update could be made
    :param progress: the share of the run that is done, by its steps or its time limit; 1 once it is finished
    :param matches: one for each evaluation, once random play has been played
    :param starts_trained: its first policy came from `-i` or `imitate`
    :param padded: its observations may have NaN in them, which `normalize` would spread
    """

    samples: Sequence[Sample]
    steps: int
    progress: float
    matches: Sequence[Match] = ()
    normalizes_rewards: bool = False
    starts_trained: bool = False
    padded: bool = False

    def has_run(self, share: float, steps: int = FEWEST_STEPS, samples: int = FEWEST_SAMPLES) -> bool:
        return self.progress >= share and self.steps >= steps and len(self.samples) >= samples

    def all(self, name: str) -> np.ndarray:
        """A field of the samples that have it."""
        values = np.array([getattr(sample, name) for sample in self.samples], float)
        return values[~np.isnan(values)]

    def lately(self, name: str) -> float:
        """The median of a field over the last quarter of the samples, or three. NaN if they lack it."""
        values = self.all(name)[-max(len(self.samples) // 4, 3) :]
        return float(np.median(values)) if values.size else math.nan

    def largest(self, *names: str) -> float:
        """The greatest magnitude that these fields have had."""
        return max(float(np.abs(self.all(name)).max(initial=0)) for name in names)

    @property
    def relative_entropy(self) -> dict[int, float]:
        """By step: 1 for a uniform choice among the legal actions, and 0 for a certain one."""
        known = (one for one in self.samples if one.legal_entropy > 0 and not math.isnan(one.entropy))
        return {one.steps: max(one.entropy, 0.0) / one.legal_entropy for one in known}

    @property
    def return_has_risen(self) -> bool:
        """From the first training episodes to the last, by three standard errors."""
        if self.samples and self.samples[0].episodes < 2 and self._rewards_have_risen():
            return True
        if not (known := [sample for sample in self.samples if sample.episodes > 1]):
            return False
        first, last = known[0], known[-1]
        # A few first episodes that all hit the time limit do not show that there is no spread.
        error = math.sqrt(
            sum((one.return_std or last.return_std) ** 2 / (one.episodes - 1) for one in (first, last))
        )
        return last.return_mean - first.return_mean > 3 * error + 1e-6

    def _rewards_have_risen(self) -> bool:
        """For an env whose episodes end late or never. As a share of their RMS, which `normalize` keeps."""
        shares = [one.reward_mean / one.reward_rms for one in self.samples if one.reward_rms > 0]
        return len(shares) > 3 and min(shares[-3:]) - shares[0] > 0.25

    @property
    def is_learning(self) -> bool:
        """Much that ails a run is seen in one that has solved its env, too. This tells them apart."""
        return self.return_has_risen or any(match.is_won for match in self.matches[-1:])
