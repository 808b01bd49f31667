"""`vecmask evaluate`. Its functions import what they need themselves, so that `--help` is quick."""

# ruff: noqa: B008 (typer reads each flag from its default)

from dataclasses import fields
from pathlib import Path
from types import SimpleNamespace
from typing import TYPE_CHECKING

import typer

from vecmask.cli.argv import PAIRS, WHOLE, panel
from vecmask.config.backends import BACKENDS
from vecmask.errors import ConfigError, Problem, counted

if TYPE_CHECKING:
    from vecmask.config.request import ComparisonConfig
    from vecmask.play.comparison import Comparison

where = panel("The env (by default, the first run's)")
how = panel("How they play")
show = panel("Output")


def evaluate(
    players: list[str] | None = typer.Argument(
        None,
        help="Each a run's folder, a model's .zip, random, or a rule such as pkg.rules.spt.",
        metavar="PLAYER...",
    ),
    env: str | None = where(None, "An id or an import path. Needed if no player is a run.", metavar="ID"),
    env_kwargs: list[str] | None = where(None, "Arguments of the env, over the run's.", **PAIRS),
    gym_packages: list[str] | None = where(None, "Modules that register envs.", metavar="MODULE..."),
    conf_file: str | None = where(
        None, "A file of entries, as in train.", "-conf", "--conf-file", metavar="FILE"
    ),
    hyperparams: list[str] | None = where(
        None, "Change settings: metrics:makespan.", "-params", "--hyperparams", **PAIRS
    ),
    algo: str | None = where(
        None, "That of the models outside runs. With no run, it picks a shipped entry.", metavar="NAME"
    ),
    opponent: str | None = where(None, "In a turn-based game: random, a rule or a saved run.", metavar="WHO"),
    n_episodes: int | None = how(
        None, "For each player. By default 100, or one for each of eval_options.", **WHOLE
    ),
    seed: int | None = how(None, "Names a set of held-out instances. By default, eval_seed.", **WHOLE),
    deterministic: bool = how(False, "Models take the likeliest action, on Atari too.", "--deterministic"),
    stochastic: bool = how(False, "Models sample actions.", "--stochastic"),
    n_envs: int | None = how(None, "Envs that play side by side. By default, from the cores.", **WHOLE),
    vec_env: str = how("auto", f"One of auto, {', '.join(BACKENDS)}.", metavar="NAME"),
    device: str = how("cpu", "cpu, cuda...", metavar="NAME"),
    csv: str | None = show(None, "Write a row for each episode and player.", "--csv", metavar="FILE"),
    as_json: bool = show(False, "Print the result as JSON, alone on stdout.", "--json"),
    verbose: int = show(1, "0: only warnings. 1: progress and the result."),
) -> int:
    """Compare models, rules and random play on the same instances."""
    return _compare(SimpleNamespace(**locals()))


def _compare(flags: SimpleNamespace) -> int:
    from vecmask.display.output import print_json, reserve_stdout, say, show_problems
    from vecmask.display.run_view import Display
    from vecmask.preflight.entrants import plan_comparison
    from vecmask.run.files import write_csv

    class EpisodeDisplay(Display):
        """Its bar counts a player's episodes."""

        def evaluating(self, player: str, done: int, total: int, seconds: float) -> None:
            self._share_done = done / total
            super().evaluating(player, done, total, seconds)

    if flags.as_json:
        reserve_stdout()
    config = _config_from(flags)
    plan = plan_comparison(config)
    from vecmask.api.scoring import compare  # Only now, so that bad input does not wait for torch.

    for note in plan.notes:
        say(f"note: {note}", "yellow")
    show_problems(plan.warnings, "warning: ", "yellow")
    display = EpisodeDisplay(plan.config, force_bar=False)
    with display.live:
        comparison = compare(plan, display)
    if flags.verbose:
        _show(plan.config.env, comparison)
    if flags.csv is not None:
        write_csv(Path(config.cwd, flags.csv), comparison.rows())
    if flags.as_json:
        print_json(comparison.as_json())
    return 0


def _config_from(flags: SimpleNamespace) -> "ComparisonConfig":
    from vecmask.config.conversion import Written
    from vecmask.config.expressions import read_pairs
    from vecmask.config.request import ComparisonConfig
    from vecmask.preflight.flag_rules import file_can_be_written

    overrides, problems = read_pairs(flags.hyperparams or (), "-params")
    env_kwargs, env_problems = read_pairs(flags.env_kwargs or (), "--env-kwargs")
    if flags.csv is not None:
        problems += file_can_be_written("--csv", Path(flags.csv), (".csv",))
    if flags.deterministic and flags.stochastic:
        what = "is the opposite of --deterministic."
        problems.append(Problem("--stochastic", what, "Keep one.", code="conflict"))
    problems += env_problems
    if problems:
        raise ConfigError(*problems)
    settings = {key: Written(value, "-params") for key, value in overrides.items()}
    if flags.opponent:
        settings["eval_opponent"] = Written(flags.opponent, "--opponent")
    if flags.deterministic or flags.stochastic:
        settings["eval_deterministic"] = Written(flags.deterministic, "--deterministic")
    names = {field.name for field in fields(ComparisonConfig)}
    values = {name: value for name, value in vars(flags).items() if name in names}
    values.update(
        players=flags.players or (),
        settings=settings,
        env_kwargs=env_kwargs,
        gym_packages=tuple(flags.gym_packages or ()),
    )
    return ComparisonConfig(**values)


def _show(env: str, comparison: "Comparison") -> None:
    from vecmask.display import scores
    from vecmask.display.output import say

    say(f"{env}, on {comparison.heading}", "bold")
    for line in scores.comparison(comparison):
        say(f"  {line}")
    for name, evaluation in (comparison.evaluations or {}).items():
        for line in scores.seats(evaluation):
            say(f"  {name} as {line}")
        successes = evaluation.successes
        if successes:
            say(f"  {name} succeeds in {sum(successes)} of {counted(len(successes), 'episode')}.")
        if evaluation.illegal_actions:
            actions = counted(evaluation.illegal_actions, "action")
            say(f"  {name} took {actions} that the mask forbade.", "yellow")
