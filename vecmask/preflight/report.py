"""What preflight has found so far."""

from collections.abc import Callable, Iterable
from dataclasses import asdict, dataclass, field
from typing import TYPE_CHECKING, Any

from vecmask.config.plan import Plan
from vecmask.config.references import as_json
from vecmask.config.run_config import RunConfig
from vecmask.errors import ConfigError, Problem

if TYPE_CHECKING:
    from vecmask.preflight.facts import EnvFacts

Repair = tuple[RunConfig, Problem] | None
"""What a repair returns: the new config and what to tell the user, or None if nothing was wrong."""


@dataclass
class Report:
    """Preflight's problems, repairs and warnings, and the Plan if there was no problem.

    :param looked_up: the config with its entry's settings, before any repair that depends on the env
    :param facts: what the probe saw, which trials and seeds on the same env need not find out again
    """

    config: RunConfig
    problems: list[Problem] = field(default_factory=list)
    repairs: list[Problem] = field(default_factory=list)
    warnings: list[Problem] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    plan: Plan | None = None
    looked_up: RunConfig | None = None
    facts: "EnvFacts | None" = None
    env_is_checked: bool = False

    def as_json(self) -> dict[str, Any]:
        lists = {name: list(map(asdict, getattr(self, name))) for name in ("problems", "repairs", "warnings")}
        plan, hyperparams = self.plan and self.plan.as_json(), as_json(self.config.hyperparams)
        return {
            "ok": not self.problems,
            **lists,
            "plan": plan,
            "hyperparams": hyperparams,
        }

    def attempt(self, stage: Callable[..., Any], *args: object) -> Any:
        """The stage's result, or None if it raised problems."""
        try:
            return stage(*args)
        except ConfigError as error:
            self.problems += error.problems
            return None

    def apply(self, rules: Iterable[Callable[..., Iterable[Problem]]], *facts: object) -> list[Problem]:
        return [problem for rule in rules for problem in rule(self.config, *facts)]

    def repair(self, repairs: Iterable[Callable[..., Repair]], *facts: object) -> None:
        for repair in repairs:
            if repaired := repair(self.config, *facts):
                self.config = repaired[0]
                self.repairs.append(repaired[1])
