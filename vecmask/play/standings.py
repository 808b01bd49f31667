"""A verdict as a sentence: of one player against a rival, or of several seeds of one experiment."""

import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np

from vecmask.config.run_config import REWARD, Objective
from vecmask.errors import counted
from vecmask.play.verdicts import FEWEST_FOR_A_VERDICT, Estimate, Paired, Scores, Verdict, mean_of


class Flaws(NamedTuple):
    """What keeps a player from beating anybody.

    :param lacking: the episodes that have no number for the objective
    """

    illegal_actions: int = 0
    lacking: int = 0

    @classmethod
    def of(cls, scores: Scores, objective: Objective) -> "Flaws":
        return cls(scores.illegal_actions, scores.lacking(objective))

    @classmethod
    def from_json(cls, player: Mapping[str, Any]) -> "Flaws":
        return cls(int(player["illegal_actions"]), int(player["episodes_without_objective"]))

    @classmethod
    def total(cls, flaws: Iterable["Flaws"]) -> "Flaws":
        return cls(*map(sum, zip(*flaws, strict=True)))

    def __bool__(self) -> bool:
        return any(self)

    def __str__(self) -> str:
        parts = []
        if self.illegal_actions:
            parts.append(counted(self.illegal_actions, "illegal action"))
        if self.lacking:
            parts.append(f"{counted(self.lacking, 'episode')} without the objective")
        return ", ".join(parts)

    def as_clause(self, name: str, objective: Objective, n_episodes: int) -> str:
        if self.lacking:
            return f"{name} has no {objective.measure} in {self.lacking} of {n_episodes} episodes"
        if self.illegal_actions:
            return f"{name} took {counted(self.illegal_actions, 'illegal action')}"
        return ""


@dataclass(frozen=True)
class Standing:
    """How a player stands against a rival. As text, it is the end of a sentence about that player.

    :param n_episodes: those of the seed that has played the fewest
    :param instances: what they were, in words
    :param by_seed: each seed's own verdict, if it is the standing of several
    """

    rival: str
    paired: Paired
    rivals_mean: float
    n_episodes: int
    flaws: Flaws
    rivals_flaws: Flaws
    instances: str = ""
    by_seed: tuple[Verdict, ...] = ()
    episodes_of_all_seeds: int = 0

    @classmethod
    def of(cls, ours: Scores, rival: str, theirs: Scores, objective: Objective) -> "Standing":
        paired = Paired.of(ours, theirs, objective)
        mean = theirs.estimate(objective.measure).value
        return cls(rival, paired, mean, len(ours), Flaws.of(ours, objective), Flaws.of(theirs, objective))

    @classmethod
    def across(cls, seeds: Sequence["Standing"]) -> "Standing":
        """Return the standing of an experiment, given that of each of its seeds.

        Both the instances and the seeds might have been others. The mean of the seeds' own margins bounds
        the first doubt, and the spread of their differences gives the second. The two add in quadrature.
        """
        first = min(seeds, key=lambda seed: seed.n_episodes)
        if len(seeds) == 1:
            return first
        if any(seed.n_episodes > first.n_episodes for seed in seeds):
            first = replace(first, instances=f"at least {first.instances}")
        differences = [seed.paired.difference for seed in seeds]
        over_seeds = mean_of([difference.value for difference in differences])
        margin = math.hypot(over_seeds.margin, fmean(difference.margin for difference in differences))
        together = replace(
            first,
            paired=Paired(first.paired.objective, Verdict.OPEN, Estimate.around(over_seeds.value, margin)),
            rivals_mean=fmean(seed.rivals_mean for seed in seeds),
            flaws=Flaws.total(seed.flaws for seed in seeds),
            rivals_flaws=Flaws.total(seed.rivals_flaws for seed in seeds),
            by_seed=tuple(seed.paired.verdict for seed in seeds),
            episodes_of_all_seeds=sum(seed.n_episodes for seed in seeds),
        )
        paired = together.paired._replace(verdict=together._verdict_of_the_seeds())
        if together._lacks_episodes or (paired.verdict == Verdict.OPEN and paired.lead):
            paired = paired._replace(difference=Estimate(over_seeds.value))
        return replace(together, paired=paired)

    @property
    def _lacks_episodes(self) -> bool:
        return bool(self.flaws.lacking or self.rivals_flaws.lacking)

    def _verdict_of_the_seeds(self) -> Verdict:
        verdicts = set(self.by_seed)
        if Verdict.UNPAIRED in verdicts:
            return Verdict.UNPAIRED
        if self._lacks_episodes:  # The differences leave those out, so only a unanimous verdict holds.
            if verdicts in ({Verdict.BEATS}, {Verdict.LOSES}):
                return self.by_seed[0]
            return Verdict.LACKS_OBJECTIVE
        lead = self.paired.lead
        difference = self.paired.difference
        if difference.margin == 0:  # It is the same in every episode of every seed.
            lead = self.paired.objective.sign * int(np.sign(difference.value))
        if lead == 0:
            return Verdict.TIES if verdicts == {Verdict.TIES} else Verdict.OPEN
        winners_flaws = self.flaws if lead > 0 else self.rivals_flaws
        if winners_flaws.illegal_actions:
            return Verdict.ILLEGAL_ACTIONS
        if Verdict.TOO_FEW in verdicts:
            return Verdict.TOO_FEW
        if not verdicts & {Verdict.BEATS, Verdict.LOSES}:  # Too few instances for each seed's sign test.
            return Verdict.OPEN
        return Verdict.BEATS if lead > 0 else Verdict.LOSES

    def __str__(self) -> str:
        """Return words such as "beats spt by 3.20 [1.10, 5.30] (3.0%)"."""
        paired = self.paired
        if paired.verdict in (Verdict.BEATS, Verdict.LOSES):
            return self._decision()
        if paired.verdict == Verdict.TIES:
            return f"ties with {self.rival}"
        if paired.verdict == Verdict.OPEN:
            return f"is not clearly better or worse than {self.rival}: the difference is {paired.difference}"
        if paired.verdict == Verdict.UNPAIRED:
            reason = "they did not meet the same instances"
        elif paired.verdict == Verdict.TOO_FEW:
            reason = f"that takes {FEWEST_FOR_A_VERDICT} episodes. "
            reason += f"On {self.n_episodes} the difference is {paired.difference}"
        else:
            reason = ", and ".join(filter(None, self._flaws_in_words()))
        return f"has no verdict against {self.rival}: {reason}"

    def with_counts(self) -> str:
        """Return the words with the games that were won and lost, or the seeds, and a full stop."""
        paired = self.paired
        if paired.verdict in (Verdict.UNPAIRED, Verdict.ILLEGAL_ACTIONS):
            return f"{self}."
        if not self.by_seed:
            return f"{self}; wins {paired.wins}, losses {paired.losses}, ties {paired.ties}."
        if paired.verdict == Verdict.TIES:
            return f"{self}, in each of {len(self.by_seed)} seeds."
        ahead, behind = self.by_seed.count(Verdict.BEATS), self.by_seed.count(Verdict.LOSES)
        return f"{self}; of {len(self.by_seed)} seeds, {ahead} clearly ahead and {behind} clearly behind."

    def _flaws_in_words(self) -> tuple[str, str]:
        objective = self.paired.objective
        n_episodes = self.episodes_of_all_seeds or self.n_episodes
        return (
            self.flaws.as_clause("it", objective, n_episodes),
            self.rivals_flaws.as_clause(self.rival, objective, n_episodes),
        )

    def _decision(self) -> str:
        value, low, high = self.paired.difference
        our_flaw, their_flaw = self._flaws_in_words()
        if self.paired.verdict == Verdict.BEATS:
            sentence, losers_flaw = f"beats {self.rival}", their_flaw
        else:
            sentence, losers_flaw = f"loses to {self.rival}", our_flaw
        if low is not None and high is not None:
            sentence += f" by {Estimate(abs(value), *sorted([abs(low), abs(high)]))}"
        elif not self._lacks_episodes:
            sentence += f" by {Estimate(abs(value))}"
        if self._lacks_episodes:
            return f"{sentence}, and {losers_flaw}"
        base = abs(self.rivals_mean)
        is_a_share = "gap" in self.paired.objective.measure.lower()  # A share of a share would mislead.
        if abs(value) < base and not is_a_share:
            sentence += f" ({abs(value) / base:.1%})"
        return sentence


Standings = dict[tuple[str, str], Standing]
"""A final model's, by the key of the instances in its record, "held_out" or "test", and by baseline."""


def standings_in(record: Mapping[str, Any], baselines: Collection[str], objective: Objective) -> Standings:
    """Return how the final model of a finished run stands against its baselines."""
    standings = {}
    for key in ("held_out", "test"):
        if key not in record:
            continue
        comparison = record[key]
        for rival in comparison["players"][1:]:
            # A run of format 1 has differences, but no verdicts.
            if rival["name"] not in baselines or "verdict" not in rival["versus_first"]:
                continue
            mean = {REWARD: rival["mean_reward"], **rival["metrics"]}[objective.measure]
            standings[key, rival["name"]] = Standing(
                rival["name"],
                Paired.from_json(rival["versus_first"], objective).from_the_other_side(),
                math.nan if mean is None else mean,
                comparison["n_episodes"],
                Flaws.from_json(comparison["players"][0]),
                Flaws.from_json(rival),
                comparison["instances"],
            )
    return standings


def verdicts_on(subject: str, seeds: Iterable[Standings]) -> Iterator[str]:
    """Yield a sentence for each baseline and set of instances, given the standings of each seed."""
    by_rival = defaultdict(list)
    for standings in seeds:
        for key, standing in standings.items():
            by_rival[key].append(standing)
    for standing in map(Standing.across, by_rival.values()):
        measure = standing.paired.objective.measure
        yield f"On {measure}, over {standing.instances}, {subject} {standing.with_counts()}"
