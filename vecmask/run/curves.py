"""A run's training curves, for the report. A long run keeps them, since its logs are slow to parse."""

import json
import zlib
from contextlib import suppress

import numpy as np

from vecmask.config.run_config import REWARD
from vecmask.run.files import Note, write_text
from vecmask.run.folder import RunFolder
from vecmask.run.logs import LoggedEpisodes, read_episodes, read_samples

POINTS = 100
LEARNER_CURVES = {
    "entropy": "Entropy",
    "approx_kl": "KL of an update",
    "explained_variance": "Explained variance",
}
_EPISODES_IN_A_POINT = 50
_EPISODES_WORTH_A_CACHE = 1000

Curves = dict[str, tuple[np.ndarray, np.ndarray]]
"""Up to `POINTS` points, by `curve_name` or by a key of `LEARNER_CURVES`."""


def curve_name(kind: str, measure: str) -> str:
    """`kind` is "steps" or "seconds" for training, or "evaluation"."""
    if measure == REWARD:
        return kind
    return f"{kind}/{measure}"


def training_curves(folder: RunFolder, slots_per_env: int, note: Note) -> Curves:
    """Return those that the run has kept, if its logs are as they were then, or else work them out."""
    with suppress(OSError, ValueError, KeyError, TypeError):
        kept = json.loads(folder.curves.read_bytes())
        if kept["checksums"] == _checksums(folder):
            return {name: (np.array(x, float), np.array(y, float)) for name, (x, y) in kept["curves"].items()}
    return _of_episodes(read_episodes(folder.path, note), slots_per_env) | _of_samples(folder)


def keep_training_curves(folder: RunFolder, slots_per_env: int) -> None:
    damage: list[str] = []
    episodes = read_episodes(folder.path, damage.append)
    if damage or len(episodes.rewards) < _EPISODES_WORTH_A_CACHE:
        return
    curves = _of_episodes(episodes, slots_per_env) | _of_samples(folder)
    as_lists = {name: [x.tolist(), y.tolist()] for name, (x, y) in curves.items()}
    write_text(folder.curves, json.dumps({"checksums": _checksums(folder), "curves": as_lists}) + "\n")


def _checksums(folder: RunFolder) -> list[int]:
    logs = [*sorted(folder.path.glob("*monitor.csv")), folder.diagnostics]
    return [zlib.crc32(file.read_bytes()) for file in logs if file.exists()]


def _of_episodes(episodes: LoggedEpisodes, slots_per_env: int) -> Curves:
    rewards, lengths, seconds = episodes
    if len(rewards) == 0:
        return {}
    points = max(min(POINTS, len(rewards) // _EPISODES_IN_A_POINT), min(len(rewards), 10))
    steps = lengths.cumsum() * slots_per_env
    return {"steps": _binned(steps, rewards, points), "seconds": _binned(seconds, rewards, points)}


def _of_samples(folder: RunFolder) -> Curves:
    samples = read_samples(folder.diagnostics)
    steps = np.array([sample.steps for sample in samples])
    seconds = np.array([sample.seconds for sample in samples])
    curves: Curves = {}
    for name in LEARNER_CURVES:
        add_curve(curves, name, steps, np.array([getattr(sample, name) for sample in samples]))
    for name in dict.fromkeys(name for sample in samples for name in sample.metrics):
        means = np.array([sample.metrics.get(name, np.nan) for sample in samples])
        add_curve(curves, curve_name("steps", name), steps, means)
        add_curve(curves, curve_name("seconds", name), seconds, means)
    return curves


def add_curve(curves: Curves, name: str, x: np.ndarray, y: np.ndarray) -> None:
    """Add the points that are numbers, if there are any."""
    known = np.isfinite(y)
    if known.any():
        curves[name] = _binned(x[known], y[known])


def _binned(x: np.ndarray, y: np.ndarray, points: int = POINTS) -> tuple[np.ndarray, np.ndarray]:
    """Return the means of `x` and `y` in up to `points` stretches of `x` that are equally long."""
    position = (x / (x[-1] or 1) * (points - 1e-6)).astype(int)
    _, bins, counts = np.unique(position, return_inverse=True, return_counts=True)
    return np.bincount(bins, x) / counts, np.bincount(bins, y) / counts
