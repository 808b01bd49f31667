"""Which model `vecmask enjoy` plays: that of a path, or the one that the zoo's flags name."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

from vecmask.config.run_config import RunConfig
from vecmask.display.output import say
from vecmask.errors import ConfigError, Problem
from vecmask.run.folder import RunFolder, folder_name
from vecmask.runs.saved import SavedRun, find_model, find_run, is_a_run, is_bare_model, locate_model

_SEARCH_FLAGS = {"folder": "-f", "exp_id": "--exp-id"}
_MODEL_FLAGS = ("load_best", "load_checkpoint", "load_last_checkpoint")


def chosen_model(flags: SimpleNamespace) -> tuple[SavedRun, Path]:
    """The run, and the model's path as the user would write it. `flags.given` names those that were typed."""
    return _by_name(flags) if flags.run is None else _by_path(flags)


def _model_in(folder: RunFolder, flags: SimpleNamespace) -> Path:
    return find_model(folder, flags.load_best, flags.load_checkpoint, flags.load_last_checkpoint)


def _by_name(flags: SimpleNamespace) -> tuple[SavedRun, Path]:
    log_folder, trains_to = flags.folder, RunConfig.log_folder
    if "folder" not in flags.given and not Path(log_folder).is_dir() and Path(trains_to).is_dir():
        log_folder = trains_to
    folder = find_run(log_folder, flags.algo, flags.env, flags.exp_id)
    # From here on the user's code runs, and it may change the working folder.
    run = SavedRun.open(replace(folder, path=folder.path.absolute()), flags.algo, flags.env)
    found = _model_in(run.folder, flags)
    if is_bare_model(run.folder):
        say(f"{folder.params / 'config.yml'} does not exist, so the env has its default settings.", "yellow")
    return run, folder.path / found.relative_to(run.folder.path)


def _by_path(flags: SimpleNamespace) -> tuple[SavedRun, Path]:
    path, cwd = Path(flags.run), Path.cwd()
    picks = [f"--{name.replace('_', '-')}" for name in _MODEL_FLAGS if name in flags.given]
    if picks and path.is_dir() and is_a_run(path):
        path, picks = _model_in(RunFolder.at(path), flags), []
    run, model = locate_model(path)
    if problems := list(_conflicts(flags, run, picks)):
        raise ConfigError(*problems)
    return run or _without_a_run(flags, model), model if path.is_absolute() else model.relative_to(cwd)


def _conflicts(flags: SimpleNamespace, run: SavedRun | None, unused_picks: list[str]) -> Iterator[Problem]:
    for name, flag in _SEARCH_FLAGS.items():
        if name in flags.given:
            yield Problem(flag, f"has no effect beside the path {flags.run}.", "Give one or the other.")
    for flag in unused_picks:
        yield Problem(flag, f"{flags.run} is a model already.", "Leave the flag out, or give a run's folder.")
    if run is None:
        if "env" not in flags.given:
            yield Problem("--env", f"is needed, since {flags.run} is in no run.", "Name the model's env.")
        return
    algo, env = run.config.algo, run.config.env
    if "algo" in flags.given and flags.algo != algo:
        yield Problem("--algo", f"{flags.run} is a run of {algo}.", "Leave the flag out.")
    if "env" in flags.given and flags.env not in (env, folder_name(env)):
        fix = "Leave the flag out. vecmask evaluate plays a run on another env."
        yield Problem("--env", f"{flags.run} is a run on {env}.", fix)


def _without_a_run(flags: SimpleNamespace, model: Path) -> SavedRun:
    from vecmask.run.loading import algorithm_of

    algo = algorithm_of(model, flags.algo if "algo" in flags.given else None)
    say(f"{flags.run} is in no run, so the env has its default settings.", "yellow")
    return SavedRun(RunFolder(model.parent, folder_name(flags.env)), RunConfig(algo, flags.env), {})
