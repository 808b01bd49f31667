"""The players of a comparison, from the names that the user gives them. It loads no torch."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from vecmask.config.plan import Plan
from vecmask.config.run_config import RunConfig
from vecmask.envs.rules import RANDOM, Rule
from vecmask.errors import ConfigError, Problem, did_you_mean
from vecmask.evaluation.instances import Instances
from vecmask.run.files import damage_in
from vecmask.runs.saved import SavedRun, locate_model


@dataclass(frozen=True)
class Entrant:
    """A model, with its run unless it is a bare file; or a rule; or, with neither, random play."""

    name: str
    model: Path | None = None
    run: SavedRun | None = None
    rule: Rule | None = None

    @property
    def is_bare(self) -> bool:
        return self.model is not None and self.run is None

    @classmethod
    def named(cls, player: str | Path | Callable[..., Any], cwd: str) -> "Entrant":
        if player == RANDOM:
            return cls(RANDOM)
        if not isinstance(player, Path) and (rule := Rule.named(player, cwd)):
            if problems := list(rule.problems(rule.name)):
                raise ConfigError(*problems)
            return cls(rule.name, rule=rule)
        name, path = str(player), Path(cwd, str(player))
        if not path.exists():
            otherwise = "Give a run's folder, a model's .zip, random, or a rule such as pkg.rules.spt."
            models = [one.name for one in path.parent.glob("*") if one.is_dir() or one.suffix == ".zip"]
            near = did_you_mean(name, [RANDOM, *(str(Path(name).parent / one) for one in models)], otherwise)
            raise ConfigError(Problem(name, "is no file or folder, and no import path.", near))
        if path.is_file() and (damage := damage_in(path)):
            fix = (
                f"For a rule in it, write {path.stem}.NAME."
                if path.suffix == ".py"
                else "Give a model's .zip."
            )
            raise ConfigError(Problem(name, f"is damaged, or is not a model: {damage}.", fix))
        run, model = locate_model(path)
        return cls(name, model, run)


@dataclass(frozen=True)
class ComparisonPlan:
    """Who plays, each with the Plan of its own stack, and on which instances.

    :param config: that of the env which they share, with the metrics and the objective
    """

    config: RunConfig
    entrants: list[tuple[Entrant, Plan]]
    instances: Instances
    notes: tuple[str, ...] = ()
    warnings: tuple[Problem, ...] = ()
