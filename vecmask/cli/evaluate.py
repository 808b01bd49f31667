"""`vecmask evaluate`. Its functions import what is heavy themselves, so that `--help` is quick."""

# ruff: noqa: B008 (typer reads each flag from its default)

import json
import signal
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import fields
from pathlib import Path
from types import SimpleNamespace
from typing import TYPE_CHECKING

import typer

from vecmask.cli.argv import PAIRS, WHOLE, panel
from vecmask.config.backends import BACKENDS
from vecmask.display.output import print_json, reserve_stdout, say, show_problems
from vecmask.errors import ConfigError, Problem

if TYPE_CHECKING:
    from vecmask.config.request import ComparisonConfig
    from vecmask.display.run_view import EpisodeDisplay
    from vecmask.preflight.entrants import ComparisonPlan

_DUPLICATE_SECONDS = 0.2
"""Some launchers send one signal twice."""

where = panel("The env (by default, the first run's)")
how = panel("How they play")
show = panel("Output")


def evaluate(
    players: list[str] | None = typer.Argument(
        None,
        help="Each a run's folder, a model's .zip, random, a rule such as pkg.rules.spt, or a .jsonl.",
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
    opponent: str | None = where(None, "In a game: random, a rule or a saved run.", metavar="WHO"),
    n_episodes: int | None = how(
        None, "For each player. By default 100, or one for each of eval_options.", **WHOLE
    ),
    seed: int | None = how(None, "Names a set of held-out instances. By default, eval_seed.", **WHOLE),
    deterministic: bool = how(False, "Models take the likeliest action, on Atari too.", "--deterministic"),
    stochastic: bool = how(False, "Models sample actions.", "--stochastic"),
    search: list[str] | None = how(
        None, "none, sample:N, rollout:K or mcts:N. Each gets a row.", metavar="METHOD..."
    ),
    search_seconds: float | None = how(None, "Search each instance for so long.", metavar="S"),
    tournament: bool = how(
        False, "In a turn-based game, they play each other and get ratings.", "--tournament"
    ),
    n_envs: int | None = how(None, "Envs that play side by side. By default, from the cores.", **WHOLE),
    vec_env: str = how("auto", f"One of auto, {', '.join(BACKENDS)}.", metavar="NAME"),
    device: str = how("cpu", "cpu, cuda...", metavar="NAME"),
    csv: str | None = show(None, "Write a row for each episode and player.", "--csv", metavar="FILE"),
    solutions: str | None = show(None, "Write each episode's actions in a .jsonl.", metavar="FILE"),
    as_json: bool = show(False, "Print the result as JSON, alone on stdout.", "--json"),
    verbose: int = show(1, "0: only warnings. 1: progress and the result."),
) -> int:
    """Compare models, rules and random play on the same instances."""
    return _compare(SimpleNamespace(**locals()))


def _compare(flags: SimpleNamespace) -> int:
    from vecmask.display.run_view import EpisodeDisplay
    from vecmask.display.scores import show_comparison
    from vecmask.preflight.entrants import plan_comparison
    from vecmask.redaction import without_passwords
    from vecmask.run.files import write_csv, write_text

    if flags.as_json:
        reserve_stdout()
    config = _config_from(flags)
    plan = plan_comparison(config)
    from vecmask.api.scoring import compare  # Only now, so that bad input does not wait for torch.

    for note in plan.notes:
        say(f"note: {note}", "yellow")
    show_problems(plan.warnings, "warning: ", "yellow")
    display = EpisodeDisplay(plan.config, force_bar=False)
    if flags.tournament:
        _hold_tournament(flags, plan, display)
        return 0
    with display.live, _stop_file_for(plan) as stop_file:
        comparison = compare(plan, display, stop_file)
        was_interrupted = stop_file is not None and stop_file.exists()
    if flags.verbose:
        show_comparison(plan.config.env, comparison)
    if flags.csv is not None:
        write_csv(Path(config.cwd, flags.csv), comparison.rows())
    if flags.solutions is not None:
        lines = [json.dumps(without_passwords(line)) + "\n" for line in comparison.solutions()]
        write_text(Path(config.cwd, flags.solutions), "".join(lines))
    if flags.as_json:
        print_json(comparison.as_json() | ({"interrupted": True} if was_interrupted else {}))
    if was_interrupted:
        say("Ctrl-C cut the search short, so these are its best so far.", "yellow")
        return 130
    return 0


def _hold_tournament(flags: SimpleNamespace, plan: "ComparisonPlan", display: "EpisodeDisplay") -> None:
    from vecmask.api.scoring import hold_tournament
    from vecmask.display.scores import show_tournament
    from vecmask.run.files import write_csv

    with display.live:
        tournament = hold_tournament(plan, display)
    if flags.verbose:
        show_tournament(plan.config.env, tournament)
    if flags.csv is not None:
        write_csv(Path(plan.config.cwd, flags.csv), tournament.rows())
    if flags.as_json:
        print_json(tournament.as_json())


@contextmanager
def _stop_file_for(plan: "ComparisonPlan") -> Iterator[Path | None]:
    """Where there is a search, have a first Ctrl-C make a file, which it sees from any worker."""
    if not any(entrant.searches for entrant, _ in plan.entrants):
        yield None
        return

    def stop_searching(number: int, frame: object) -> None:
        if stop_file.exists() and time.time() - stop_file.stat().st_mtime > _DUPLICATE_SECONDS:
            raise KeyboardInterrupt
        stop_file.touch()

    with tempfile.TemporaryDirectory() as folder:
        stop_file = Path(folder, "stop")
        before = signal.signal(signal.SIGINT, stop_searching)
        try:
            yield stop_file
        finally:
            signal.signal(signal.SIGINT, before)


def _config_from(flags: SimpleNamespace) -> "ComparisonConfig":
    from vecmask.config.conversion import Written
    from vecmask.config.expressions import read_pairs
    from vecmask.config.request import ComparisonConfig
    from vecmask.preflight.flag_rules import file_can_be_written

    overrides, problems = read_pairs(flags.hyperparams or (), "-params")
    env_kwargs, env_problems = read_pairs(flags.env_kwargs or (), "--env-kwargs")
    if flags.csv is not None:
        problems += file_can_be_written("--csv", Path(flags.csv), (".csv",))
    if flags.solutions is not None:
        problems += file_can_be_written("--solutions", Path(flags.solutions), (".jsonl",))
        if Path(flags.solutions).resolve() in [Path(player).resolve() for player in flags.players or ()]:
            what = f"{flags.solutions} is one of the players, and would be overwritten."
            problems.append(Problem("--solutions", what, "Name another file.", code="conflict"))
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
        search=flags.search or (),
        settings=settings,
        env_kwargs=env_kwargs,
        gym_packages=tuple(flags.gym_packages or ()),
    )
    return ComparisonConfig(**values)
