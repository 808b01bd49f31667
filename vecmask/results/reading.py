"""A run's summary with its learning curves, for the report."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from vecmask.config.run_config import REWARD
from vecmask.errors import VecmaskError, one_line
from vecmask.results.episodes import read_episodes
from vecmask.results.finding import Note, find
from vecmask.results.summary import RunSummary, evaluation_means, summarize
from vecmask.run.samples import read_samples
from vecmask.runs.record import read_zoo_files

POINTS = 100
_EPISODES_IN_A_POINT = 50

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
class RunResults(RunSummary):
    """:param curves: up to `POINTS` points under each `curve_name` and each of `LEARNER_CURVES`"""

    curves: dict[str, Curve] = field(default_factory=dict)


def read_runs(roots: Iterable[Path], note: Note) -> list[RunResults]:
    """Every run below these folders. One that cannot be read is left out, with a note."""
    runs = []
    for path in {path.resolve(): path for root in roots for path in find(root, note).runs}.values():
        notes: list[str] = []
        run = RunResults(**vars(summarize(path, notes.append)))
        try:
            if run.status == "damaged":
                raise VecmaskError(run.error)
            _add_curves(run, notes.append)
            runs.append(run)
        except Exception as error:
            notes = [f"{path} is left out: {error if isinstance(error, VecmaskError) else one_line(error)}"]
        for text in dict.fromkeys(notes):
            note(text)
    return runs


def _add_curves(run: RunResults, note: Note) -> None:
    folder, record = run.folder, run.record
    if record and run.status != "running":  # A summary may do without args.yml, and has not checked it.
        read_zoo_files(folder, record)
    _add_episodes(run, note)
    _add_samples(run)
    was_evaluated = 0 < run.eval_freq <= run.steps and ("score" not in record or folder.best_model.exists())
    if folder.evaluations.exists() or (record and run.status == "finished" and was_evaluated):
        steps, means = evaluation_means(run, note)
        for name, row in means.items():
            _add_curve(run, curve_name("evaluation", name), steps, row)
    if record.get("num_timesteps") and not folder.monitor_files:
        note(f"{run.path / '0.monitor.csv'} is missing, so the run has no training curve.")


def _add_episodes(run: RunResults, note: Note) -> None:
    rewards, lengths, seconds = read_episodes(run.path, note)
    if len(rewards):
        points = max(min(POINTS, len(rewards) // _EPISODES_IN_A_POINT), min(len(rewards), 10))
        run.curves["steps"] = _binned(lengths.cumsum() * run.slots_per_env, rewards, points)
        run.curves["seconds"] = _binned(seconds, rewards, points)


def _add_samples(run: RunResults) -> None:
    if not (samples := read_samples(run.folder.diagnostics)):
        return
    x = {unit: np.array([getattr(sample, unit) for sample in samples]) for unit in ("steps", "seconds")}
    for name in LEARNER_CURVES:
        _add_curve(run, name, x["steps"], np.array([getattr(sample, name) for sample in samples]))
    for name in run.metrics:
        for unit, places in x.items():
            means = np.array([sample.metrics.get(name, np.nan) for sample in samples])
            _add_curve(run, curve_name(unit, name), places, means)


def _add_curve(run: RunResults, name: str, x: np.ndarray, y: np.ndarray) -> None:
    if (known := np.isfinite(y)).any():
        run.curves[name] = _binned(x[known], y[known])


def _binned(x: np.ndarray, y: np.ndarray, points: int = POINTS) -> Curve:
    position = (x / (x[-1] or 1) * (points - 1e-6)).astype(int)
    _, bins, counts = np.unique(position, return_inverse=True, return_counts=True)
    return np.bincount(bins, x) / counts, np.bincount(bins, y) / counts
