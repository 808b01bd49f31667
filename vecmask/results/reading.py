"""Read what runs, ours and the zoo's, have left. It loads no torch and unpickles nothing."""

import io
import json
import os
import warnings
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from vecmask.config.backends import is_vectorised
from vecmask.config.fingerprints import ADDRESS
from vecmask.config.objective import REWARD, Objective
from vecmask.config.references import Values, as_json
from vecmask.errors import ConfigError, VecmaskError, one_line, without_passwords
from vecmask.results.scores import Player
from vecmask.runs.damage import read_evaluations, reading, steps_in
from vecmask.runs.diagnostics.diagnosis import Diagnosis
from vecmask.runs.diagnostics.samples import read_samples
from vecmask.runs.folder import RunFolder
from vecmask.runs.record import Record, read_record, read_zoo_files

POINTS = 100
_RESULT_FILES = ("run.json", "evaluations.npz")
_LAST_EPISODES = 100
_EPISODES_IN_A_POINT = 50

_NOT_COMPARED = ("search", "metrics", "baselines")
"""Settings that change neither what is learnt nor its score."""

LEARNER_CURVES = {
    "entropy": "Entropy",
    "approx_kl": "KL of an update",
    "explained_variance": "Explained variance",
}

Curve = tuple[np.ndarray, np.ndarray]


def curve_name(kind: str, measure: str) -> str:
    """`kind` is "steps" or "seconds" for training, or "evaluation"."""
    return kind if measure == REWARD else f"{kind}/{measure}"


@dataclass
class Run:
    """One run's results.

    :param means: of the reward and the metrics, from what `scored_by` names
    :param curves: up to `POINTS` points under each `curve_name` and each of `LEARNER_CURVES`
    :param held_out: the final model first, on `held_out_episodes` instances that picked no model
    :param baselines: on the instances of its evaluations
    """

    path: Path
    algo: str
    env: str
    seed: int | None
    settings: Values
    status: str
    steps: int = 0
    seconds: float = 0.0
    means: dict[str, float] = field(default_factory=dict)
    scored_by: str = ""
    curves: dict[str, Curve] = field(default_factory=dict)
    time: dict[str, float] = field(default_factory=dict)
    legal_share: float | None = None
    number: int = 0
    objective: Objective = field(default_factory=Objective)
    metrics: list[str] = field(default_factory=list)
    held_out: list[Player] = field(default_factory=list)
    held_out_episodes: int = 0
    baselines: list[Player] = field(default_factory=list)
    stop_reason: str = ""
    diagnoses: list[Diagnosis] = field(default_factory=list)

    @property
    def score(self) -> float | None:
        return self.means.get(self.objective.measure)


def read_runs(roots: Iterable[Path], note: Callable[[str], None]) -> list[Run]:
    """Every run below these folders. One that cannot be read is left out, with a note."""
    runs = []
    for path in {path.resolve(): path for root in roots for path in _run_folders(root)}.values():
        try:
            runs.append(_read(path, note))
        except Exception as error:
            note(f"{path} is left out: {error if isinstance(error, VecmaskError) else one_line(error)}")
    return runs


def _run_folders(root: Path) -> Iterator[Path]:
    for folder, inner, files in os.walk(root):
        inner.sort()
        has_results = any(name in _RESULT_FILES or name.endswith("monitor.csv") for name in files)
        if has_results or any(Path(folder, name, "args.yml").exists() for name in inner):
            inner.clear()
            yield Path(folder)


def _read(path: Path, note: Callable[[str], None]) -> Run:
    folder = RunFolder.at(path)
    record = read_record(folder) or {}
    # A folder with neither is the work of a script that used SB3 alone.
    args, settings = read_zoo_files(folder, record) if record or folder.params.exists() else ({}, {})
    plan = record.get("plan", {})
    settings["learner"] = "vecmask" if record else "rl_zoo3"
    flags = {
        "n_timesteps": args.get("n_timesteps", 0) > 0 and args["n_timesteps"],
        "learner": args.get("learner") == "stock" and "stock",
        "vec_env": is_vectorised(plan.get("vec_env")) and plan["vec_env"],
        **{key: args.get(key) for key in ("env_kwargs", "eval_env_kwargs", "trained_agent")},
    }
    settings = as_json(settings | {key: value for key, value in flags.items() if value})
    # The zoo and 0.1.0 wrote a lambda with its address, which differs from run to run.
    settings = json.loads(ADDRESS.sub("", json.dumps(without_passwords(settings))))
    settings = {key: value for key, value in settings.items() if key not in _NOT_COMPARED}
    if settings.get("objective") == str(Objective()):
        del settings["objective"]
    algo = str(plan.get("algo") or args.get("algo") or path.absolute().parent.name)
    env = str(plan.get("env") or args.get("env") or folder.env_name)
    seed = record.get("seed", args.get("seed"))
    seed = seed if isinstance(seed, int) and seed >= 0 else None
    run = Run(path, algo, env, seed, settings, record.get("status", "unfinished"), number=folder.number)
    run.time, run.legal_share = record.get("time", {}), record.get("legal_share")
    with reading(folder.record):
        _add_record(run, record)
    _add_episodes(run, slots=args.get("slots_per_env", 1), note=note)
    _add_samples(run, folder)
    steps, eval_freq = record.get("num_timesteps", 0), args.get("eval_freq", 0)
    was_evaluated = 0 < eval_freq <= steps and ("score" not in record or folder.best_model.exists())
    if folder.evaluations.exists() or (run.status == "finished" and was_evaluated):
        _add_evaluations(run, folder, note)
    if steps and not folder.monitor_files:
        note(f"{path / '0.monitor.csv'} is missing, so the run has no training curve.")
    if run.held_out:
        run.means, run.scored_by = (
            {name: one.value for name, one in run.held_out[0].measures.items()},
            "evaluation",
        )
        if record.get("score") is None:  # An episode lacked the objective.
            run.means.pop(run.objective.measure, None)
    elif record.get("score") is not None and eval_freq > 0:
        run.means, run.scored_by = {REWARD: record["score"]}, "evaluation"  # An older sweep's final model.
    run.steps = max(run.steps, steps)
    run.seconds = record.get("seconds", run.seconds)
    if not record:
        _infer_status(run, folder, note)
    return run


def _add_record(run: Run, record: Record) -> None:
    config, held_out = record.get("config", {}), record.get("held_out", {})
    run.objective = Objective(*(config.get("objective") or "max").split(" ", 1))
    names = dict.fromkeys([run.objective.measure, *(config.get("metrics") or ())])
    run.metrics = [str(name) for name in names if name != REWARD]
    run.held_out = [Player.of(one["name"], one) for one in held_out.get("players", ())]
    run.held_out_episodes = int(held_out.get("n_episodes", 0))
    run.baselines = [Player.of(*pair) for pair in record.get("baselines", {}).items()]
    run.stop_reason = str(record.get("stop_reason") or "")
    run.diagnoses = [
        Diagnosis(str(one["check"]), str(one["what"]), str(one["fix"]), int(one["steps"]), bool(one["holds"]))
        for one in without_passwords(record.get("diagnoses", []))
    ]


def _add_samples(run: Run, folder: RunFolder) -> None:
    if not (samples := read_samples(folder.diagnostics)):
        return
    x = {unit: np.array([getattr(sample, unit) for sample in samples]) for unit in ("steps", "seconds")}
    for name in LEARNER_CURVES:
        _add_curve(run, name, x["steps"], np.array([getattr(sample, name) for sample in samples]))
    for name in run.metrics:
        for unit, places in x.items():
            means = np.array([sample.metrics.get(name, np.nan) for sample in samples])
            _add_curve(run, curve_name(unit, name), places, means)
    run.means |= samples[-1].metrics


def _add_curve(run: Run, name: str, x: np.ndarray, y: np.ndarray) -> None:
    if (known := np.isfinite(y)).any():
        run.curves[name] = _binned(x[known], y[known])


def _infer_status(run: Run, folder: RunFolder, note: Callable[[str], None]) -> None:
    """For a run of the zoo's, which records no status and saves a model after Ctrl-C too."""
    if not folder.final_model.exists():
        return
    try:
        run.steps = steps_in(folder.final_model)
    except ConfigError as error:
        note(f"{error} Until then the run counts as unfinished.")
    else:
        run.status = "finished" if run.steps >= float(run.settings.get("n_timesteps", 0)) else "interrupted"


def _add_episodes(run: Run, slots: int, note: Callable[[str], None]) -> None:
    tables = []
    for file in run.path.glob("*monitor.csv"):
        try:
            # A live run's last line may be half written.
            header, _, rows = file.read_text("utf-8", "replace").rpartition("\n")[0].partition("\n")
            t_start = float(json.loads(header[1:])["t_start"])
            with warnings.catch_warnings(action="ignore"):
                form: dict[str, Any] = {"delimiter": ",", "quotechar": '"', "comments": None}
                table = np.loadtxt(io.StringIO(rows), skiprows=1, usecols=(0, 1, 2), ndmin=2, **form)
            if len(table):
                tables.append((t_start, table))
        except (OSError, ValueError, KeyError, TypeError) as error:
            note(f"{file} is left out: {one_line(error)}")
    if not tables:
        return
    began = min(start for start, _ in tables)
    episodes = np.concatenate([table + np.array([0, 0, start - began]) for start, table in tables])
    rewards, lengths, seconds = episodes[episodes[:, 2].argsort(kind="stable")].T
    steps = lengths.cumsum() * slots
    run.steps, run.seconds = int(steps[-1]), float(seconds[-1])
    run.means, run.scored_by = {REWARD: float(rewards[-_LAST_EPISODES:].mean())}, "training"
    points = max(min(POINTS, len(rewards) // _EPISODES_IN_A_POINT), min(len(rewards), 10))
    run.curves = {"steps": _binned(steps, rewards, points), "seconds": _binned(seconds, rewards, points)}


def _binned(x: np.ndarray, y: np.ndarray, points: int = POINTS) -> Curve:
    position = (x / (x[-1] or 1) * (points - 1e-6)).astype(int)
    _, bins, counts = np.unique(position, return_inverse=True, return_counts=True)
    return np.bincount(bins, x) / counts, np.bincount(bins, y) / counts


def _add_evaluations(run: Run, folder: RunFolder, note: Callable[[str], None]) -> None:
    try:
        with reading(folder.evaluations):
            arrays = read_evaluations(folder.evaluations)
            rows = {
                REWARD: arrays["results"],
                **{name: arrays[name] for name in run.metrics if name in arrays},
            }
            last = {}
            for name, values in rows.items():
                # As in training, an evaluation has no score unless every episode has the objective.
                mean = np.mean if name == run.objective.measure else np.nanmean
                with warnings.catch_warnings(action="ignore"):
                    means = mean(values, axis=1)
                _add_curve(run, curve_name("evaluation", name), arrays["timesteps"], means)
                last[name] = float(means[-1])
        run.means, run.scored_by = {name: one for name, one in last.items() if np.isfinite(one)}, "evaluation"
    except ConfigError as error:
        note(f"{error} Until then its evaluations are left out.")
