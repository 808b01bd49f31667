"""Episodes as lines of JSON: what `--solutions` writes, and a player that replays such a file."""

import json
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from vecmask.config.references import as_json
from vecmask.config.run_config import REWARD, Objective
from vecmask.envs.infos import as_number
from vecmask.envs.players import Move, Player, Seat
from vecmask.errors import ConfigError, Problem, RuleError, counted, one_line, shown
from vecmask.play.benchmark import Batch
from vecmask.play.episodes import Evaluation, Instances

_FORM = 'Each line is like {"name": "ta01", "actions": [3, 0, 2]}, with a name, a seed or options.'
_TYPES: dict[str, Any] = {
    "actions": list,
    "name": str | int,
    "seed": int,
    "options": dict,
    "env_kwargs": dict,
    "metrics": dict,
}


@dataclass(frozen=True)
class Solution:
    """One instance, solved.

    :param actions: the env's own. After `env.reset(seed=seed, options=options)`, they give this result.
    :param reward: the episode's return
    :param info: the last step's
    :param seed: what the env was reset with
    :param search: the method
    :param simulation: how the search went back to a state, and what that cost, in words

    Example::

        from vecmask.algos.agent import Agent
        from examples.one_machine import OneMachine
        solution = Agent(vecmask.MaskablePPO("SetPolicy", OneMachine())).solve(OneMachine(), seed=1)
        print(solution.actions, solution.info["tardiness"])
    """

    actions: list[Any]
    reward: float
    info: dict[str, Any]
    seed: int
    search: str
    simulation: str


@dataclass(frozen=True)
class Line:
    """One line of a file. Only `actions` is needed, and one of `name`, `seed` and `options`.

    :param where: the file and the line's number
    """

    where: str
    actions: list[Any]
    player: str | None = None
    search: str | None = None
    name: str | None = None
    seed: int | None = None
    options: Mapping[str, Any] | None = None
    env_kwargs: Mapping[str, Any] | None = None
    reward: float | None = None
    metrics: Mapping[str, Any] = field(default_factory=dict)

    def value_of(self, measure: str) -> float:
        return as_number(self.reward if measure == REWARD else self.metrics.get(measure))


def read_lines(path: Path, name: str) -> list[Line]:
    """Return a file's lines. `name` is the file's in messages."""
    try:
        texts = path.read_text("utf-8-sig").split("\n")
    except (OSError, UnicodeDecodeError) as error:
        fix = "Give a UTF-8 file, such as vecmask evaluate --solutions writes."
        raise ConfigError(
            Problem(name, f"cannot be read: {one_line(error)}.", fix, code="bad-solutions")
        ) from None
    lines = [_line_of(text, f"{name}:{number}") for number, text in enumerate(texts, 1) if text.strip()]
    if not lines:
        raise ConfigError(Problem(name, "is empty.", _FORM, code="bad-solutions"))
    return lines


def _line_of(text: str, where: str) -> Line:
    def refusal(what: str) -> ConfigError:
        return ConfigError(Problem(where, what, _FORM, code="bad-solutions"))

    try:
        data = json.loads(text)
    except ValueError as error:
        raise refusal(f"is not one whole JSON object: {error}.") from None
    if not isinstance(data, dict) or not data.get("actions"):
        raise refusal("has no actions.")
    given = {
        key: value for key, value in data.items() if key in Line.__dataclass_fields__ and value is not None
    }
    for key, kind in _TYPES.items():
        if key in given and not isinstance(given[key], kind):
            raise refusal(f"has {shown(given[key])} as its {key}.")
    if not given.keys() & {"name", "seed", "options"}:
        raise refusal("does not say which instance it solves.")
    for key in given.keys() & {"name", "player", "search"}:
        given[key] = str(given[key])
    given["where"] = where
    return Line(**given)


def by_author(lines: Sequence[Line]) -> dict[tuple[str | None, str | None], list[Line]]:
    """Return the lines of each player and search."""
    groups = defaultdict(list)
    for line in lines:
        groups[line.player, line.search].append(line)
    return dict(groups)


def best_of_each_instance(lines: Sequence[Line], objective: Objective) -> list[Line]:
    """Return one line for each instance: the one that claims the best objective, or else the first."""

    def merit_of(line: Line) -> float:
        merit = objective.sign * line.value_of(objective.measure)
        return -math.inf if math.isnan(merit) else merit

    best: dict[str, Line] = {}
    for line in lines:
        instance = json.dumps([line.seed, line.options], sort_keys=True)
        if instance not in best or merit_of(line) > merit_of(best[instance]):
            best[instance] = line
    return list(best.values())


class Recording(Player):
    """Replays lines. Like a rule's, each action is checked against the mask.

    :param by_seed: the line for the episode that is reset with that seed
    """

    may_keep_state = False

    def __init__(self, name: str, by_seed: Mapping[int, Line]) -> None:
        self._name = name
        self._by_seed = by_seed

    @classmethod
    def on(cls, instances: Instances, name: str, lines: Sequence[Line]) -> "Recording":
        """Return the player for these instances, or refuse the first for which there is no line."""
        by_seed = {}
        for episode, seed in enumerate(instances.seeds):
            instance = instances.named[episode].name if isinstance(instances, Batch) else None
            line = _line_for(lines, instance, seed, as_json(instances[episode].get("options")))
            if line is None:
                what = f"has no line for {instance or f'episode {episode}, whose seed is {seed}'}."
                fix = f"It has {counted(len(lines), 'line')}. Play the instances that it was written for: "
                fix += "the same --n-episodes, --seed and test_instances."
                raise ConfigError(Problem(name, what, fix, code="unsolved-instance"))
            by_seed[seed] = line
        return cls(name, by_seed)

    @property
    def name(self) -> str:
        return self._name

    def seated(self, seat: Seat) -> Move:
        line = self._line_at(seat)
        move = super().seated(seat)
        n_taken = 0

        def replay(obs: Any, mask: Any) -> Any:
            nonlocal n_taken
            n_taken += 1
            fix = "Is it a solution of this very env and instance?"
            if n_taken > len(line.actions):
                what = f"the episode goes on after its {counted(len(line.actions), 'action')}."
                raise RuleError(f"{line.where}: {what} {fix}")
            try:
                return move(obs, mask)
            except RuleError as error:
                what = str(error).partition(". ")[0]
                raise RuleError(f"{line.where}, action {n_taken}: {what}. {fix}") from None

        return replay

    def begin(self, seat: Seat) -> Move:
        actions = iter(self._line_at(seat).actions)
        return lambda obs, mask: next(actions)

    def _line_at(self, seat: Seat) -> Line:
        assert seat.seed is not None
        return self._by_seed[seat.seed]

    def mismatches(self, evaluation: Evaluation) -> Iterator[str]:
        """Yield what each line says that its replay has not borne out."""
        for episode in evaluation.episodes:
            line = self._by_seed[episode.seed or 0]
            if line.seed not in (None, episode.seed):
                yield f"{line.where} is for the seed {line.seed}, and was replayed with {episode.seed}."
            if len(episode.actions) < len(line.actions):
                yield f"{line.where} has {len(line.actions)} actions, and ends after {len(episode.actions)}."
            for measure, value in {REWARD: episode.reward, **episode.metrics}.items():
                claimed = line.value_of(measure)
                if not (math.isnan(claimed) or math.isclose(claimed, value, rel_tol=1e-6, abs_tol=1e-9)):
                    yield f"{line.where} claims the {measure} {claimed:g}, and its actions give {value:g}."


def _line_for(lines: Sequence[Line], name: str | None, seed: int, options: Any) -> Line | None:
    """Return the line of an instance, by its name if both have one, and else by its seed and options."""
    fitting = []
    for line in lines:
        if name is not None and line.name is not None:
            fits = line.name == name and line.options in (None, {}, options)
        elif line.options:
            fits = line.options == options
        else:
            fits = line.seed == seed and not options
        if fits and line.seed == seed:
            return line
        if fits:
            fitting.append(line)
    return next(iter(fitting), None)
