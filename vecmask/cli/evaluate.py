"""The flags of `vecmask evaluate`. They import nothing heavy, so that `--help` is quick."""

# ruff: noqa: B008 (typer reads each flag from its default)

from types import SimpleNamespace

import typer

from vecmask.cli.argv import PAIRS, WHOLE, panel
from vecmask.config.backends import BACKENDS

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
    flags = SimpleNamespace(**locals())
    from vecmask.cli.evaluating import run_evaluation

    return run_evaluation(flags)
