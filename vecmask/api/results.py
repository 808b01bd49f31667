"""`vecmask.report` and `vecmask.export`, which turn saved runs into a file."""

import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from vecmask.display.output import say
from vecmask.errors import ConfigError, Problem, missing_extra, printable, shown
from vecmask.preflight.flag_rules import file_can_be_written

if TYPE_CHECKING:
    from stable_baselines3.common.base_class import BaseAlgorithm

    from vecmask.algos.agent import Agent

PathLike = str | os.PathLike[str]

_SUFFIXES = {"-o": (".html", ".htm", ".png", ".csv", ".json"), "--png": (".png",), "--csv": (".csv",)}


def report(
    folders: PathLike | Iterable[PathLike] = "logs",
    output: PathLike = "report.html",
    *,
    png: PathLike | None = None,
    csv: PathLike | None = None,
    verbose: int = 1,
) -> Path:
    """Compare runs, ours and the zoo's, on one page that works offline, as `vecmask report` does.

    It needs matplotlib, and changes neither its backend nor its settings.

    :param folders: a `Run`, a run's folder or a folder with runs anywhere below; or a list of those
    :param output: the page, or a .png, .csv or .json
    :param png: a file for the curves too
    :param csv: a file for the table too
    :param verbose: 0 prints no table. What is left out is still named, on stderr
    :return: the path of `output`

    Example::

        page = vecmask.report(vecmask.list_runs("logs"), output="report.html", csv="scores.csv")
    """
    roots: list = [folders]
    if isinstance(folders, Iterable) and not isinstance(folders, str | os.PathLike):
        roots = list(folders)
    files = {"-o": output}
    if png is not None:
        files["--png"] = png
    if csv is not None:
        files["--csv"] = csv
    problems = [*_problems(roots, files), *missing_extra("report", "matplotlib", "report")]
    if problems:
        raise ConfigError(*problems)

    from vecmask.display.scores import show_rankings
    from vecmask.reports.page import write_report
    from vecmask.reports.rankings import rankings_of, remarks_on
    from vecmask.run.catalog import read_runs

    notes: list[str] = []
    rankings = rankings_of(read_runs(map(Path, roots), notes.append))
    notes += remarks_on(rankings)
    for note in notes:
        say(printable(note), "yellow", stderr=True)
    if not rankings:
        where = ", ".join(map(os.fspath, roots))
        raise ConfigError(
            Problem(where, "has no run that can be read.", "Name train.py's -f.", code="no-run")
        )
    for path in files.values():
        write_report(Path(path), rankings, notes)
    if verbose:
        show_rankings(rankings)
        say(f"Wrote {', '.join(os.fspath(path) for path in files.values())}")
    return Path(output)


def _problems(roots: list[object], files: dict[str, PathLike]) -> Iterator[Problem]:
    from vecmask.run.folder import not_a_folder

    for flag, path in files.items():
        if isinstance(path, str | os.PathLike):
            yield from file_can_be_written(flag, Path(path), _SUFFIXES[flag])
        else:
            yield Problem(flag, f"{shown(path)} is not a path.", "Name a file.", code="invalid-value")
    fix = "Give a run, or a folder of runs."
    if not roots:
        yield Problem("folders", "is empty.", fix, code="no-run")
    for root in roots:
        if not isinstance(root, str | os.PathLike):
            yield Problem("folders", f"{shown(root)} is not a path.", fix, code="invalid-value")
        elif not Path(root).is_dir():
            yield not_a_folder(Path(root))


def export(
    model: "BaseAlgorithm | Agent | str | os.PathLike[str]",
    path: str | os.PathLike[str] = "policy.onnx",
    *,
    algo: str | None = None,
    vec_normalize: str | os.PathLike[str] | None = None,
) -> Path | list[Path]:
    """Write the policy as ONNX, with its normalisation and masking inside.

    Its action is the likeliest one, but a sample in a game that calls for a mixed strategy.
    Beside the action it gives `probabilities` and `values`, as an `Agent` does, where the policy has them.
    The file is written only once onnxruntime has agreed with torch. It needs `pip install 'vecmask[onnx]'`.

    :param model: a `Run` or its folder, a model's file, what `load` returns, or a live model, ours or stock.
        A live one brings the `VecNormalize` of its env, and can go on training afterwards.
    :param path: the .onnx file to write; or for a linear `SetPolicy`, a .py file that gets `rule(obs, mask)`
    :param algo: for a file that is in no run, as in `load`
    :param vec_normalize: likewise
    :return: `path`; or with a policy for each team a list, as of policy.hunters.onnx and policy.prey.onnx

    Example::

        model = vecmask.MaskablePPO("MlpPolicy", gym.make("Taxi-v4"), n_steps=64).learn(64)
        vecmask.export(model, "taxi.onnx")
    """
    path = Path(path)
    is_a_rule = path.suffix.lower() == ".py"
    problems: list[Problem] = []
    if not is_a_rule:
        for module in ("onnxruntime", "onnxscript"):
            problems = problems or list(missing_extra("export", module, "onnx"))  # One install mends both.
    problems += file_can_be_written("-o", path, (".onnx", ".py"))
    if problems:
        raise ConfigError(*problems)

    from vecmask.api.process_state import process_state_kept

    with process_state_kept():
        import torch

        if is_a_rule:
            from vecmask.reports.rule_export import write_rule as write
        else:
            from vecmask.reports.onnx_export import write_onnx as write
        with torch.random.fork_rng(devices=[]):  # Loading a model draws weights before it reads its own.
            agent, name = _agent_for(model, algo, vec_normalize)
            teams = getattr(agent, "teams", {})
            if not teams:
                write(agent, name, path.absolute())
                return path
            paths = [path.with_suffix(f".{team}{path.suffix}") for team in teams]
            for (team, member), file in zip(teams.items(), paths, strict=True):
                write(member, f"{name}, {team}", file.absolute())
            return paths


def _agent_for(
    model: object, algo: str | None, vec_normalize: str | os.PathLike[str] | None
) -> tuple["Agent", str]:
    """Return the agent, and its name in messages."""
    from stable_baselines3.common.base_class import BaseAlgorithm

    from vecmask.algos.agent import Agent
    from vecmask.run.loading import load
    from vecmask.run.opening import agent_of

    if isinstance(model, str | os.PathLike):
        return load(model, algo=algo, vec_normalize=vec_normalize), os.fspath(model)
    if not isinstance(model, Agent | BaseAlgorithm):
        what = f"is a {type(model).__name__}, not a model."
        fix = "Give a model, its file, a run, or what vecmask.load returns."
        raise ConfigError(Problem("model", what, fix, code="invalid-value"))
    if algo is not None or vec_normalize is not None:
        what = "is in memory, and algo and vec_normalize are for a file."
        raise ConfigError(Problem("model", what, "Leave them out.", code="no-effect"))
    agent = model if isinstance(model, Agent) else agent_of(model)
    return agent, type(agent.model).__name__
