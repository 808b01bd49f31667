"""Carry out `vecmask evaluate`."""

from dataclasses import fields
from pathlib import Path
from types import SimpleNamespace
from typing import TYPE_CHECKING

from vecmask.config.conversion import Written
from vecmask.config.expressions import read_pairs
from vecmask.config.request import ComparisonConfig
from vecmask.display import output, scores
from vecmask.display.output import say
from vecmask.display.run_view import Display
from vecmask.errors import ConfigError, Problem, counted
from vecmask.preflight.flag_rules import file_can_be_written
from vecmask.preflight.players import plan_comparison
from vecmask.results.tables import write_csv

if TYPE_CHECKING:
    from vecmask.evaluation.comparison import Comparison


def _config_from(flags: SimpleNamespace) -> ComparisonConfig:
    overrides, problems = read_pairs(flags.hyperparams or (), "-params")
    env_kwargs, env_problems = read_pairs(flags.env_kwargs or (), "--env-kwargs")
    if flags.csv is not None:
        problems += file_can_be_written("--csv", Path(flags.csv), (".csv",))
    if flags.deterministic and flags.stochastic:
        problems.append(Problem("--stochastic", "is the opposite of --deterministic.", "Keep one."))
    if problems := problems + env_problems:
        raise ConfigError(*problems)
    settings = {key: Written(value, "-params") for key, value in overrides.items()}
    if flags.opponent:
        settings["eval_opponent"] = Written(flags.opponent, "--opponent")
    if flags.deterministic or flags.stochastic:
        settings["eval_deterministic"] = Written(flags.deterministic, "--deterministic")
    plain = {
        one.name: getattr(flags, one.name) for one in fields(ComparisonConfig) if one.name in vars(flags)
    }
    plain |= {"settings": settings, "env_kwargs": env_kwargs, "gym_packages": tuple(flags.gym_packages or ())}
    plain["players"] = flags.players or ()
    return ComparisonConfig(**plain)


def run_evaluation(flags: SimpleNamespace) -> int:
    if flags.as_json:
        output.reserve_stdout()
    config = _config_from(flags)
    plan = plan_comparison(config)
    from vecmask.runs.comparing import compare

    for note in plan.notes:
        say(f"note: {note}", "yellow")
    output.show_problems(plan.warnings, "warning: ", "yellow")
    display = _Display(plan.config, force_bar=False)
    with display.live:
        result = compare(plan, display)
    if flags.verbose:
        say(f"{plan.config.env}, on {result.instances}, with 95% intervals:", "bold")
        _show(result)
    if flags.csv is not None:
        write_csv(Path(config.cwd, flags.csv), result.rows())
    if flags.as_json:
        output.print_json(result.as_json())
    return 0


class _Display(Display):
    """Its bar counts a player's episodes."""

    def evaluating(self, player: str, done: int, total: int, seconds: float) -> None:
        self._share_done = done / total
        super().evaluating(player, done, total, seconds)


def _show(result: "Comparison") -> None:
    for line in scores.comparison(result):
        say(f"  {line}")
    for name, own in (result.evaluations or {}).items():
        for line in scores.seats(own):
            say(f"  {name} as {line}")
        if own.successes:
            say(f"  {name} succeeds in {sum(own.successes)} of {counted(len(own.successes), 'episode')}.")
        if own.illegal_actions:
            say(f"  {name} took {counted(own.illegal_actions, 'action')} that the mask forbade.", "yellow")
