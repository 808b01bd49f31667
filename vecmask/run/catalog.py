"""All that a log folder holds, for `vecmask ls` and the report: its runs, and its studies.

A study is read from its folder alone. To open its storage would take Optuna, and perhaps a server.
"""

import json
import math
import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from vecmask.config.differences import differences
from vecmask.config.run_config import Objective
from vecmask.errors import ConfigError, VecmaskError
from vecmask.locks import is_locked
from vecmask.run.files import Note, reading
from vecmask.run.folder import RunFolder, contents_of
from vecmask.run.summary import RunSummary, add_curves, describe_error, summarize
from vecmask.run.upgrade import Record, upgrade_study_outputs

SUMMARY_FILE = "study.json"
LOCK_PREFIX = ".lock-"
"""Several commands may share a study, so each holds a lock of its own."""

_REWRITTEN = "The study's next command writes it anew."


@dataclass
class Entry:
    """A run or a study, as `vecmask ls` shows it. What it does not have, or does not tell, is None.

    :param score: a study's is that of its best trial, on fresh seeds if it was confirmed
    :param scored_by: "evaluation" or "training"
    :param trials: the complete and the pruned ones
    :param total_trials: the number of those at which the study's last command would end
    :param settings: the text of its value at each path where the runs of its env and algorithm differ
    """

    kind: str
    path: Path
    name: str | None
    algo: str
    env: str | None
    status: str
    seed: int | None = None
    score: float | None = None
    objective: str = str(Objective())
    error: str | None = None
    scored_by: str | None = None
    illegal_actions: int = 0
    episodes_without_objective: int = 0
    num_timesteps: int | None = None
    total_timesteps: int | None = None
    trials: int | None = None
    total_trials: int | None = None
    best_trial: int | None = None
    settings: dict[str, str] = field(default_factory=dict)

    def as_json(self) -> dict[str, Any]:
        settings = {path: text or None for path, text in self.settings.items()}
        return vars(self) | {"path": str(self.path), "settings": settings}


def entries_in(root: Path, note: Note) -> list[Entry]:
    """Return the runs below a folder, and then the studies."""
    contents = contents_of(root, note)
    runs = [summarize(RunFolder.at(path), note) for path in contents.runs]
    entries = {run.path: _entry_of_run(run) for run in runs}
    peers = defaultdict(list)
    for run in runs:
        if run.settings:
            peers[run.env, run.algo].append(run)
    for group in peers.values():
        for run, settings in zip(group, differences([run.settings for run in group]), strict=True):
            entries[run.path].settings = settings
    return [*entries.values(), *map(_entry_of_study, contents.studies)]


def read_runs(roots: Iterable[Path], note: Note) -> list[RunSummary]:
    """Return every run below these folders, with its curves. One that cannot be read is left out."""
    paths = {}
    for root in roots:
        for path in contents_of(root, note).runs:
            paths[path.resolve()] = path
    runs = []
    for path in paths.values():
        notes: list[str] = []
        run = summarize(RunFolder.at(path), notes.append)
        try:
            if run.status == "damaged":
                raise VecmaskError(run.error)
            add_curves(run, notes.append)
            runs.append(run)
        except Exception as error:
            notes = [f"{path} is left out: {describe_error(error)}"]
        for text in dict.fromkeys(notes):
            note(text)
    return runs


def _entry_of_run(run: RunSummary) -> Entry:
    entry = Entry("run", run.path, run.name, run.algo, run.env, run.status, run.seed, run.score)
    entry.objective = str(run.objective)
    entry.error = run.error
    entry.total_timesteps = run.total_steps
    if run.status != "damaged":
        entry.num_timesteps = run.steps
    if run.score is not None:
        entry.scored_by = run.scored_by
    if run.held_out:
        entry.illegal_actions = run.held_out[0].illegal_actions
        entry.episodes_without_objective = run.held_out[0].lacking
    return entry


def _entry_of_study(path: Path) -> Entry:
    """Read a study. It never raises: one whose files cannot be read is "damaged"."""
    real = path.resolve()
    entry = Entry("study", path, real.name, real.parent.parent.name, None, "unfinished")
    unnamed = re.fullmatch(r"(.+)-study-[0-9a-f]+", real.name)
    if unnamed:
        entry.env = unnamed[1]
    try:
        with reading(path / SUMMARY_FILE, _REWRITTEN):
            _add_study(entry, _read_study(path))
    except ConfigError as error:
        return Entry("study", path, entry.name, entry.algo, entry.env, "damaged", error=str(error))
    return entry


def _read_study(path: Path) -> Record:
    """Return its study.json, with the status that its locks show."""
    if not (path / SUMMARY_FILE).exists():
        return upgrade_study_outputs(path, _REWRITTEN)

    def is_alive() -> bool:
        return any(is_locked(file) for file in path.glob(f"{LOCK_PREFIX}*"))

    was_alive = is_alive()
    study = json.loads((path / SUMMARY_FILE).read_bytes())
    if study["status"] == "running":
        study["status"] = "killed"
    if was_alive or is_alive():  # Before and after, for a command that ends or starts meanwhile.
        study["status"] = "running"
    return study


def _add_study(entry: Entry, study: Record) -> None:
    entry.name = str(study["name"] or entry.name)
    entry.algo = str(study["algo"] or entry.algo)
    if study["env"] is not None:
        entry.env = str(study["env"])
    entry.status = str(study["status"])
    entry.objective = str(Objective(*study["objective"].split(" ", 1)))
    if study["seed"] is not None:
        entry.seed = int(study["seed"])
    if study["total_trials"] is not None:
        entry.total_trials = int(study["total_trials"])
    if entry.status != "unfinished":
        entry.trials = sum(int(study["trials"].get(state, 0)) for state in ("complete", "pruned"))
    if study["score"] is not None and math.isfinite(study["score"]):
        entry.best_trial = int(study["best_trial"])
        entry.score = float(study["score"])
