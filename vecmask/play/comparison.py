"""Several players' scores on the same instances, and their forms for `--json`, `--csv` and a run's record."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from vecmask.config.references import as_json
from vecmask.config.run_config import Objective
from vecmask.errors import counted
from vecmask.play.benchmark import Benchmark
from vecmask.play.episodes import Evaluation
from vecmask.play.verdicts import Paired, Scores, describe_instances, finite, games_in, score_of, summary_of

_COLUMNS = ("player", "search", "episode", "seed", "length", "success", "seat", "outcome", "cut_off")
_COLUMNS_OF_A_BENCHMARK = ("name", "group", "reference", "gap")


@dataclass(frozen=True)
class Comparison:
    """Players' scores on the same instances, by name.

    :param are_held_out: see `describe_instances`
    :param evaluations: by name, where the single episodes are to be shown too
    :param benchmark: if the instances are the user's `test_instances`
    :param searches: by the name of a row that rests on a search, its player and its method
    :param teams: the metrics that are a team's return
    """

    players: Mapping[str, Scores]
    objective: Objective
    are_held_out: bool = True
    evaluations: Mapping[str, Evaluation] | None = None
    benchmark: Benchmark | None = None
    searches: Mapping[str, tuple[str, str]] = field(default_factory=dict)
    teams: Sequence[str] = ()

    @property
    def instances(self) -> str:
        """What the scores rest on, in words."""
        benchmark = self.benchmark
        if benchmark is None:
            return describe_instances(list(self.players.values()), self.objective, self.are_held_out)
        instances = counted(min(benchmark.count, len(benchmark.instances)), "test instance")
        if benchmark.count > len(benchmark.instances):
            return f"{benchmark.count:,} episodes of {instances}"
        return instances

    @property
    def heading(self) -> str:
        if self.benchmark is None:
            return f"{self.instances}, with 95% intervals:"
        return f"{self.instances}:"

    def mean_gap(self, name: str, episodes: Sequence[int] | None = None) -> float:
        """Return a player's mean gap to the references in percent, on all the episodes or on some."""
        assert self.benchmark is not None
        return self.benchmark.mean_gap(
            self.players[name].measures[self.objective.measure], self.objective, episodes
        )

    def as_json(self) -> dict[str, Any]:
        """Return it as JSON. Each `versus_first` is from that player's side, so the first's is all ties."""
        players = list(self.players.values())
        return {
            "objective": str(self.objective),
            "n_episodes": len(players[0]),
            "n_games": len(set(games_in(players, self.objective.measure))),
            "instances": self.instances,
            "players": [self._player_as_json(name) for name in self.players],
        }

    def _player_and_search(self, name: str) -> tuple[str, str]:
        return self.searches.get(name, (name, "none"))

    def solutions(self) -> Iterator[dict[str, Any]]:
        """Yield a line of `--solutions` for each player and episode."""
        for name, evaluation in (self.evaluations or {}).items():
            player, search = self._player_and_search(name)
            for number, episode in enumerate(evaluation.episodes):
                line: dict[str, Any] = {"player": player, "search": search, "name": None}
                if self.benchmark is not None:
                    instance = self.benchmark.episodes[number]
                    line["name"] = instance.name
                    if instance.env_kwargs:
                        line["env_kwargs"] = as_json(instance.env_kwargs)
                yield line | {
                    "seed": episode.seed,
                    "options": as_json(episode.options),
                    "actions": as_json(episode.actions),
                    "reward": finite(episode.reward),
                    "metrics": {metric: finite(value) for metric, value in episode.metrics.items()},
                }

    def _player_as_json(self, name: str) -> dict[str, Any]:
        scores = self.players[name]
        first = next(iter(self.players.values()))
        player, search = self._player_and_search(name)
        row = {"name": player, "search": search, **summary_of(scores, self.objective)}
        row["seconds"] = finite(scores.mean_seconds)
        row["versus_first"] = Paired.of(scores, first, self.objective).as_json()
        teams = [team for team in self.teams if np.isfinite(scores.measures.get(team, np.nan)).any()]
        if teams:
            row["by_team"] = {team: self._team_as_json(team, scores, first) for team in teams}
        if self.benchmark is not None:
            row["mean_gap"] = finite(self.mean_gap(name))
            row["by_group"] = {}
            for group, episodes in self.benchmark.groups.items():
                ours = scores.among(episodes)
                row["by_group"][group] = {
                    "n_episodes": len(episodes),
                    "mean": finite(score_of(ours.measures, self.objective)),
                    "mean_gap": finite(self.mean_gap(name, episodes)),
                    "seconds": finite(ours.mean_seconds),
                    "versus_first": Paired.of(ours, first.among(episodes), self.objective).as_json(),
                }
        if self.evaluations is not None:
            if self.evaluations[name].by_seat:
                row["by_seat"] = self.evaluations[name].by_seat
            row["episodes"] = list(self._episodes_of(self.evaluations[name]))
        return row

    def _team_as_json(self, team: str, scores: Scores, first: Scores) -> dict[str, Any]:
        mean, low, high = map(finite, scores.estimate(team))
        row: dict[str, Any] = {"mean_reward": mean, "low": low, "high": high}
        if team in first.measures:
            row["versus_first"] = Paired.of(scores, first, Objective("max", team)).as_json()
        return row

    def rows(self) -> list[dict[str, Any]]:
        """Return a row for each player and episode. A metric named like another column gets a prefix."""
        taken = [*_COLUMNS, *(_COLUMNS_OF_A_BENCHMARK if self.benchmark else ())]
        rows = []
        for name, evaluation in (self.evaluations or {}).items():
            for episode in self._episodes_of(evaluation):
                player, search = self._player_and_search(name)
                row = {"player": player, "search": search, **episode}
                if not self.searches:
                    del row["search"]
                for metric, value in row.pop("metrics").items():
                    row[f"metrics/{metric}" if metric in taken else metric] = value
                rows.append(row)
        return rows

    def _episodes_of(self, evaluation: Evaluation) -> Iterator[dict[str, Any]]:
        """Yield each episode as JSON, without the fields that do not apply to it."""
        values = evaluation.measures[self.objective.measure]
        for number, episode in enumerate(evaluation.episodes):
            row: dict[str, Any] = {"episode": number}
            if self.benchmark is not None:
                instance = self.benchmark.episodes[number]
                gap = finite(instance.gap_of(values[number], self.objective))
                row |= {
                    "name": instance.name,
                    "group": instance.group,
                    "reference": instance.reference,
                    "gap": gap,
                }
            row |= {
                "seed": episode.seed,
                "reward": finite(episode.reward),
                "length": episode.length,
                "metrics": {name: finite(value) for name, value in episode.metrics.items()},
            }
            for key in ("success", "seat", "outcome"):
                if getattr(episode, key) is not None:
                    row[key] = getattr(episode, key)
            if episode.cut_off:
                row["cut_off"] = True
            yield row
