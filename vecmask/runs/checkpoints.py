"""Take checkpoints, find the newest undamaged one, and put a run back as it was at that moment."""

import json
import random
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from stable_baselines3 import HerReplayBuffer
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm

from vecmask.algos.dqn.replay import truncate_episodes
from vecmask.runs import models
from vecmask.runs.files import PARTIAL, replacing, saving, sync
from vecmask.runs.folder import RunFolder

KEEP_ROLLING = 3
_STORED_AS = {"timers": "accounts", "opponent_pool": "past_selves"}
"""The fields of `History` that have another name in a checkpoint."""


@dataclass
class History:
    """The progress of a run that its model does not record."""

    seconds: float = 0.0
    best_mean_reward: float = -np.inf
    evaluations: dict[str, list[Any]] = field(default_factory=dict)
    """The arrays of evaluations.npz."""
    timers: dict[str, float] = field(default_factory=dict)
    opponent_pool: list[dict[str, Any]] = field(default_factory=list)
    """The snapshots of self-play."""


def take_checkpoint(
    model: BaseAlgorithm, folder: RunFolder, history: History, path: Path, with_buffer: bool
) -> None:
    for file in folder.monitor_files:
        sync(file)
    # Plain data, so that the file does not depend on the names of our classes.
    state = {
        "history": {_STORED_AS.get(name, name): value for name, value in vars(history).items()},
        "monitor_rows": {file.name: file.read_bytes().count(b"\n") for file in folder.monitor_files},
        "random": random.getstate(),
        "numpy": np.random.get_state(),
        "torch": torch.get_rng_state().numpy(),
        "cuda": torch.cuda.get_rng_state(model.device).numpy() if model.device.type == "cuda" else None,
        "action_space": model.action_space.np_random.bit_generator.state,
    }
    buffer = model.replay_buffer if with_buffer and isinstance(model, OffPolicyAlgorithm) else None
    models.save_model(model, path, state=state, replay_buffer=buffer)
    rolling = [old for _, old in folder.checkpoints() if old.parent != folder.path]
    for old in rolling[KEEP_ROLLING:]:
        with saving(old):
            old.unlink()


@dataclass(frozen=True)
class Checkpoint:
    steps: int
    path: Path
    state: dict[str, Any]

    def restore(self, model: BaseAlgorithm) -> None:
        """Restore the random generators, for a model from this file that has begun to learn."""
        state = self.state
        random.setstate(state["random"])
        np.random.set_state(state["numpy"])
        torch.set_rng_state(torch.from_numpy(state["torch"].copy()))
        if state["cuda"] is not None and model.device.type == "cuda":
            torch.cuda.set_rng_state(torch.from_numpy(state["cuda"].copy()), model.device)
        model.action_space.np_random.bit_generator.state = state["action_space"]

    def restore_replay_buffer(self, model: BaseAlgorithm) -> bool:
        """Give the model the stored buffer, with open episodes truncated. False if there is none."""
        buffer = models.read_extra(self.path, "replay_buffer")
        if buffer is None or not isinstance(model, OffPolicyAlgorithm):
            return False
        buffer.device, model.replay_buffer = model.device, buffer
        if isinstance(buffer, HerReplayBuffer) and model.env:
            buffer.set_env(model.env)
            buffer.truncate_last_trajectory()
        else:
            truncate_episodes(buffer)
        return True


def newest_checkpoint(folder: RunFolder, note: Callable[[str], None]) -> Checkpoint | None:
    for steps, path in folder.checkpoints():
        if damage := models.damage_in(path):
            aside = path.with_suffix(".damaged")
            with saving(aside):
                path.replace(aside)
            note(f"{path} is damaged ({damage}). It is now {aside.name}; falling back to the one before.")
        elif state := models.read_extra(path, "state"):
            return Checkpoint(steps, path, state)
    return None


def roll_back(folder: RunFolder, checkpoint: Checkpoint | None) -> History:
    """Drop what the run logged after the checkpoint: those steps are about to be taken again."""
    stored = checkpoint.state["history"] if checkpoint else {}
    history = History(**{name: stored[_STORED_AS.get(name, name)] for name in vars(History()) if stored})
    with saving(folder.path):
        for partial in folder.path.rglob(f".*{PARTIAL}"):
            partial.unlink()
        for file in folder.monitor_files:
            rows = checkpoint.state["monitor_rows"].get(file.name, 0) if checkpoint else 0
            _cut_monitor(file, rows, history.seconds)
    write_evaluations(folder, history)
    # A best model from after the checkpoint is still the best so far.
    has_best = folder.best_model.exists() and not models.damage_in(folder.best_model)
    score = models.read_extra(folder.best_model, "score") if has_best else None
    history.best_mean_reward = score["mean_reward"] if score else -np.inf
    return history


def _cut_monitor(file: Path, rows: int, seconds: float) -> None:
    lines = file.read_bytes().split(b"\n")[:-1][:rows]
    if len(lines) < 2:
        file.unlink()
        return
    # Moved up by the time that the run was down, so that the column `t` goes on without a gap.
    header = json.loads(lines[0][1:]) | {"t_start": time.time() - seconds}
    with replacing(file) as new:
        new.write(b"\n".join([b"#" + json.dumps(header).encode(), *lines[1:], b""]))


def write_evaluations(folder: RunFolder, history: History) -> None:
    if not history.evaluations:
        folder.evaluations.unlink(missing_ok=True)
        return
    with replacing(folder.evaluations) as file:
        np.savez(file, **history.evaluations)  # type: ignore[arg-type]
