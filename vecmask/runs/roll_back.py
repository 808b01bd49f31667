"""Put a stopped run's logs back as they were at the model that it goes on from."""

import json
import shutil
import time
from collections.abc import Callable
from itertools import accumulate
from pathlib import Path

import numpy as np

from vecmask.errors import ConfigError, saving
from vecmask.runs import models
from vecmask.runs.checkpoints import Checkpoint, History, write_evaluations
from vecmask.runs.damage import read_evaluations
from vecmask.runs.files import PARTIAL, rename, replacing
from vecmask.runs.folder import RunFolder, claim_numbered
from vecmask.runs.record import Record
from vecmask.runs.start_point import find_start_point

Note = Callable[[str], None]


def roll_back(
    folder: RunFolder, record: Record, n_slots: int, note: Note
) -> tuple[Checkpoint | None, History]:
    """Drop what the run logged after its newest whole model: those steps are about to be taken again."""
    start = find_start_point(folder, record)
    state = models.read_extra(start.path, "state") if start.path else None
    for path, damage in start.damaged.items():
        _set_aside(path, damage, note)
    with saving(folder.path):
        for partial in folder.path.rglob(f".*{PARTIAL}"):
            partial.unlink()
    if state:
        history, rows = History.of(state), state["monitor_rows"]
        for name in rows.keys() - {file.name for file in folder.monitor_files}:
            note(f"{folder.path / name} is missing, so its episodes so far are lost.")
    else:
        is_the_end = record["status"] != "running" and start.steps == record["num_timesteps"] > 0
        drops_nothing = is_the_end and record["status"] == "finished"
        if not drops_nothing and (folder.monitor_files or folder.evaluations.exists()):
            how = f"goes on from {start.path.name}" if start.path else "starts again at step 0"
            note(f"With no newer checkpoint, the run {how}. Its logs are copied to {_copy_logs(folder)}.")
        history = _history_in_files(folder, record, start.steps, note)
        steps = np.inf if is_the_end else start.steps / n_slots
        rows = {file.name: _rows_within(file, steps) for file in folder.monitor_files}
    for file in folder.monitor_files:
        _cut_monitor(file, rows.get(file.name, 0), history.seconds, note)
    write_evaluations(folder, history)
    if folder.best_model.exists():
        # A best model from after the checkpoint is still the best so far.
        score = models.read_extra(folder.best_model, "score")
        history.best_score = score.get("objective", score["mean_reward"]) if score else -np.inf
    elif history.evaluations:
        history.best_score = -np.inf
        note(f"{folder.best_model} is missing, so the next evaluation takes its place.")
    return Checkpoint(start.steps, start.path, state) if start.path else None, history


def _set_aside(path: Path, damage: object, note: Note) -> None:
    rename(path, aside := path.with_suffix(".damaged"))
    note(f"{path} is damaged ({damage}). It is now {aside.name}, and the run goes on without it.")


def _copy_logs(folder: RunFolder) -> Path:
    """Without a checkpoint, what is dropped may be much, and where to cut is not known exactly."""
    copy = claim_numbered(lambda number: folder.path / f"before_resume_{number}", 1)
    for file in (*folder.monitor_files, folder.evaluations):
        if file.exists():
            with file.open("rb") as source, replacing(copy / file.name) as target:
                shutil.copyfileobj(source, target)
    return copy


def _history_in_files(folder: RunFolder, record: Record, steps: int, note: Note) -> History:
    history = History(record.get("seconds", 0.0), timers=dict(record.get("time", {})))
    if folder.evaluations.exists():
        try:
            arrays = read_evaluations(folder.evaluations)
        except ConfigError as error:
            _set_aside(folder.evaluations, error.problems[0].what, note)
        else:
            count = int((arrays["timesteps"] <= steps).sum())
            history.evaluations = {name: array[:count].tolist() for name, array in arrays.items() if count}
    return history


def _rows_within(file: Path, steps: float) -> int:
    """A monitor file's two header lines, and its episodes that had ended after so many steps of its env."""
    cells = (line.split(b",") for line in file.read_bytes().split(b"\n")[2:-1])
    lengths = (int(row[1]) if len(row) > 2 and row[1].isdigit() else 0 for row in cells)
    return 2 + sum(total <= steps for total in accumulate(lengths))


def _cut_monitor(file: Path, rows: int, seconds: float, note: Note) -> None:
    lines = file.read_bytes().split(b"\n")[:-1][:rows]
    if len(lines) < rows:
        note(f"{file} was cut short, so {rows - max(len(lines), 2)} of its episodes are lost.")
    if len(lines) < 2:
        with saving(file):
            file.unlink()
        return
    try:
        # Moved up by the time that the run was down, so that the column `t` goes on without a gap.
        header = json.loads(lines[0][1:]) | {"t_start": time.time() - seconds}
    except (ValueError, TypeError):
        _set_aside(file, "its first line is not a monitor's", note)
        return
    with replacing(file) as new:
        new.write(b"\n".join([b"#" + json.dumps(header).encode(), *lines[1:], b""]))
