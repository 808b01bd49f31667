"""Take a checkpoint, and go on from one: put the logs back as they were then, and then the model."""

import json
import math
import pickle
import random
import shutil
import time
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from stable_baselines3 import HerReplayBuffer
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm

from vecmask.algos.dqn.replay import truncate_episodes
from vecmask.algos.internals import keep_counters
from vecmask.config.run_config import REWARD
from vecmask.errors import ConfigError, saving
from vecmask.play.episodes import Evaluation, Measures
from vecmask.run.files import PARTIAL, Note, reading, rename, replacing, sync, write_bytes
from vecmask.run.folder import REPLAY_BUFFER_FILE, RunFolder, claim_numbered
from vecmask.run.logs import read_evaluations
from vecmask.run.models import read_extra, save_model
from vecmask.run.run import Run
from vecmask.run.upgrade import upgrade_best_score
from vecmask.vec.adapter import monitor_lines

KEEP_ROLLING = 3
_HEADER_LINES = 2
"""Those of a monitor file: its JSON, and the names of its columns."""
_STORED_AS = {"best_score": "best_mean_reward", "timers": "accounts", "opponent_pool": "past_selves"}
"""The fields of `History` that have another name in a checkpoint."""


@dataclass
class History:
    """The progress of a run that its model does not record.

    :param best_score: the objective times its sign
    :param evaluations: the arrays of evaluations.npz
    :param opponent_pool: the snapshots of self-play
    """

    seconds: float = 0.0
    best_score: float = -np.inf
    evaluations: dict[str, list[Any]] = field(default_factory=dict)
    timers: dict[str, float] = field(default_factory=dict)
    opponent_pool: list[dict[str, Any]] = field(default_factory=list)

    @classmethod
    def of(cls, state: dict[str, Any]) -> "History":
        return cls(**{name: state["history"][_STORED_AS.get(name, name)] for name in vars(cls())})

    def measures(self, after: int = -1) -> list[Measures]:
        """Return the measures of each evaluation so far, or of each one after a step."""
        names = [REWARD if name == "results" else name for name in self.evaluations]
        rows = zip(*self.evaluations.values(), strict=True)
        evaluations = [dict(zip(names, row, strict=True)) for row in rows]
        return [measures for measures in evaluations if measures["timesteps"] > after]

    def add_evaluation(self, steps: int, evaluation: Evaluation) -> None:
        arrays = self.evaluations
        row = {"timesteps": steps, "results": evaluation.returns, "ep_lengths": evaluation.lengths}
        for name, value in {**row, **evaluation.metrics}.items():
            arrays.setdefault(name, []).append(value)
        if evaluation.successes or "successes" in arrays:
            # An evaluation in which no episode had `is_success` won none.
            failures = [False] * len(evaluation.returns)
            known = arrays.get("successes", [])
            earlier = [failures] * (len(arrays["timesteps"]) - 1 - len(known))
            arrays["successes"] = [*earlier, *known, evaluation.successes or failures]


def write_evaluations(folder: RunFolder, history: History) -> None:
    if not history.evaluations:
        with saving(folder.evaluations):
            folder.evaluations.unlink(missing_ok=True)
        return
    with replacing(folder.evaluations) as file:
        np.savez(file, **history.evaluations)  # type: ignore[arg-type]


def take_checkpoint(
    model: BaseAlgorithm, folder: RunFolder, history: History, path: Path, with_buffer: bool
) -> None:
    for file in folder.monitor_files:
        sync(file)
    # Plain data, so that the file does not depend on the names of our classes.
    state = {
        "history": {_STORED_AS.get(name, name): value for name, value in vars(history).items()},
        "monitor_rows": {file.name: monitor_lines(model.env, file) for file in folder.monitor_files},
        "random": random.getstate(),
        "numpy": np.random.get_state(),
        "torch": torch.get_rng_state().numpy(),
        "cuda": None,
        "action_space": model.action_space.np_random.bit_generator.state,
    }
    if model.device.type == "cuda":
        state["cuda"] = torch.cuda.get_rng_state(model.device).numpy()
    buffer = None
    if with_buffer and isinstance(model, OffPolicyAlgorithm):
        buffer = model.replay_buffer
    save_model(model, path, state=state, replay_buffer=buffer)
    drop_old_checkpoints(folder)


def drop_old_checkpoints(folder: RunFolder) -> None:
    rolling = [path for _, path in folder.checkpoints() if path.parent != folder.path]
    for path in rolling[KEEP_ROLLING:]:
        # On Windows a reader blocks this. The next checkpoint tries again.
        with saving(path), suppress(PermissionError):
            path.unlink()


@dataclass(frozen=True)
class Checkpoint:
    """The model that a run goes on from. A final or best one has no `state`."""

    steps: int
    path: Path
    state: dict[str, Any] | None

    def restore(self, model: BaseAlgorithm) -> None:
        """Restore the random generators, for a model from this file that has begun to learn."""
        state = self.state
        if state is None:
            return
        random.setstate(state["random"])
        np.random.set_state(state["numpy"])
        torch.set_rng_state(torch.from_numpy(state["torch"].copy()))
        if state["cuda"] is not None and model.device.type == "cuda":
            torch.cuda.set_rng_state(torch.from_numpy(state["cuda"].copy()), model.device)
        model.action_space.np_random.bit_generator.state = state["action_space"]

    def restore_replay_buffer(self, model: BaseAlgorithm) -> bool:
        """Give the model the stored buffer, with open episodes truncated. Return False if there is none."""
        buffer = read_extra(self.path, "replay_buffer")
        beside = self.path.with_name(REPLAY_BUFFER_FILE)
        if self.state is None and beside.exists():
            with reading(beside, "Restore it, or remove it to have the buffer filled anew."):
                buffer = pickle.loads(beside.read_bytes())
        if buffer is None or not isinstance(model, OffPolicyAlgorithm):
            return False
        buffer.device = model.device
        model.replay_buffer = buffer
        if isinstance(buffer, HerReplayBuffer) and model.env:
            buffer.set_env(model.env)
            buffer.truncate_last_trajectory()
        else:
            truncate_episodes(buffer)
        return True


def roll_back(run: Run, n_slots: int, note: Note) -> tuple[Checkpoint | None, History]:
    """Drop what the run logged after its newest whole model: those steps are about to be taken again."""
    folder = run.folder
    start = run.start_point
    checkpoint = None
    if start.path is not None:
        checkpoint = Checkpoint(start.steps, start.path, read_extra(start.path, "state"))
    for path, damage in start.damaged.items():
        _set_aside(path, damage, note)
    with saving(folder.path):
        for partial in folder.path.rglob(f".*{PARTIAL}"):
            partial.unlink()
    if checkpoint is not None and checkpoint.state:
        history = History.of(checkpoint.state)
        lines = checkpoint.state["monitor_rows"]
        for name in lines.keys() - {file.name for file in folder.monitor_files}:
            note(f"{folder.path / name} is missing, so its episodes so far are lost.")
    else:
        history, lines = _without_a_checkpoint(run, n_slots, note)
    for file in folder.monitor_files:
        _cut_monitor(file, lines.get(file.name, 0), history.seconds, note)
    write_evaluations(folder, history)
    if folder.best_model.exists():
        # A best model from after the checkpoint is still the best so far.
        score = read_extra(folder.best_model, "score")
        history.best_score = upgrade_best_score(score)["objective"] if score else -np.inf
    elif history.evaluations:
        history.best_score = -np.inf
        note(f"{folder.best_model} is missing, so the next evaluation takes its place.")
    return checkpoint, history


def _without_a_checkpoint(run: Run, n_slots: int, note: Note) -> tuple[History, dict[str, int]]:
    """Work out from the logs what a checkpoint would say: the history, and each monitor file's lines."""
    folder = run.folder
    record = run.record
    start = run.start_point
    is_the_end = record["status"] != "running" and start.steps == record["num_timesteps"] > 0
    drops_nothing = is_the_end and record["status"] == "finished"
    if not drops_nothing and (folder.monitor_files or folder.evaluations.exists()):
        how = "starts again at step 0"
        if start.path is not None:
            how = f"goes on from {start.path.name}"
        note(f"With no newer checkpoint, the run {how}. Its logs are copied to {_copy_logs(folder)}.")
    evaluations = _evaluations_until(start.steps, folder, note)
    history = History(record["seconds"], evaluations=evaluations, timers=dict(record["time"]))
    steps_of_an_env = np.inf if is_the_end else start.steps / n_slots
    return history, {file.name: _lines_within(file, steps_of_an_env) for file in folder.monitor_files}


def _copy_logs(folder: RunFolder) -> Path:
    """Keep a copy, since what is dropped may be much, and where to cut is not known exactly."""
    copy = claim_numbered(lambda number: folder.path / f"before_resume_{number}", 1)
    for file in (*folder.monitor_files, folder.evaluations):
        if file.exists():
            with file.open("rb") as source, replacing(copy / file.name) as target:
                shutil.copyfileobj(source, target)
    return copy


def _evaluations_until(steps: int, folder: RunFolder, note: Note) -> dict[str, list[Any]]:
    if not folder.evaluations.exists():
        return {}
    try:
        arrays = read_evaluations(folder.evaluations)
    except ConfigError as error:
        _set_aside(folder.evaluations, error.problems[0].what, note)
        return {}
    count = np.count_nonzero(arrays["timesteps"] <= steps)
    if count == 0:
        return {}
    return {name: array[:count].tolist() for name, array in arrays.items()}


def _lines_within(file: Path, steps: float) -> int:
    """Count a monitor file's header, and its episodes that had ended after so many steps of its env."""
    count = _HEADER_LINES
    total = 0
    for line in file.read_bytes().split(b"\n")[_HEADER_LINES:-1]:
        cells = line.split(b",")
        if len(cells) > 2 and cells[1].isdigit():
            total += int(cells[1])
        if total > steps:
            break
        count += 1
    return count


def _cut_monitor(file: Path, n_lines: int, seconds: float, note: Note) -> None:
    lines = file.read_bytes().split(b"\n")[:-1][:n_lines]
    if len(lines) < n_lines:
        note(f"{file} was cut short, so {n_lines - max(len(lines), _HEADER_LINES)} of its episodes are lost.")
    if len(lines) < _HEADER_LINES:
        with saving(file):
            file.unlink()
        return
    try:
        # Moved up by the time that the run was down, so that the column `t` goes on without a gap.
        header = json.loads(lines[0][1:]) | {"t_start": time.time() - seconds}
    except (ValueError, TypeError):
        _set_aside(file, "its first line is not a monitor's", note)
        return
    write_bytes(file, b"\n".join([b"#" + json.dumps(header).encode(), *lines[1:], b""]))


def _set_aside(path: Path, damage: str, note: Note) -> None:
    aside = path.with_suffix(".damaged")
    rename(path, aside)
    note(f"{path} is damaged ({damage}). It is now {aside.name}, and the run goes on without it.")


class Resuming(BaseCallback):
    """`learn` is given the run's whole length and starts from zero. This puts the counters back.

    `reset_num_timesteps=False` would not do: ARS then works out its schedules from the steps that are left.
    It must come before the other callbacks, which read the counters when training starts.
    """

    model: OffPolicyAlgorithm  # Wherever more is used of it than any algorithm has.
    reads_locals = False
    due_at = math.inf

    def __init__(self, model: BaseAlgorithm, checkpoint: Checkpoint, off_policy: bool) -> None:
        super().__init__()
        self.checkpoint = checkpoint
        # A checkpoint's name has the true count, whichever `save` wrote its data.
        model.num_timesteps = checkpoint.steps
        self._restore_counters = keep_counters(model)
        self._refills_buffer = off_policy and not checkpoint.restore_replay_buffer(model)
        self._held_gradient_steps = 0

    def _on_training_start(self) -> None:
        self._restore_counters()
        self.checkpoint.restore(self.model)

    def _on_rollout_start(self) -> None:
        self._allow_updates()

    def _on_step(self) -> bool:
        return True

    def _on_rollout_end(self) -> None:
        """An empty replay buffer is filled to `learning_starts`, by the trained policy, before any update."""
        collected = self.model.num_timesteps - self.checkpoint.steps
        if self._refills_buffer and collected <= self.model.learning_starts:
            self._held_gradient_steps = self.model.gradient_steps
            self.model.gradient_steps = 0

    def _on_training_end(self) -> None:
        self._allow_updates()

    def _allow_updates(self) -> None:
        if self._held_gradient_steps:
            self.model.gradient_steps = self._held_gradient_steps
            self._held_gradient_steps = 0
