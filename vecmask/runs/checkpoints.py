"""Take a checkpoint, and give a model back what it holds."""

import pickle
import random
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from stable_baselines3 import HerReplayBuffer
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm

from vecmask.algos.dqn.replay import truncate_episodes
from vecmask.config.run_config import REWARD
from vecmask.errors import saving
from vecmask.evaluation.results import Evaluation, Measures
from vecmask.runs import models
from vecmask.runs.damage import reading
from vecmask.runs.files import replacing, sync
from vecmask.runs.folder import RunFolder
from vecmask.vec.ahead import monitor_lines

KEEP_ROLLING = 3
REPLAY_BUFFER_FILE = "replay_buffer.pkl"
_STORED_AS = {"best_score": "best_mean_reward", "timers": "accounts", "opponent_pool": "past_selves"}
"""The fields of `History` that have another name in a checkpoint."""


@dataclass
class History:
    """The progress of a run that its model does not record."""

    seconds: float = 0.0
    best_score: float = -np.inf
    """The objective times its sign."""
    evaluations: dict[str, list[Any]] = field(default_factory=dict)
    """The arrays of evaluations.npz."""
    timers: dict[str, float] = field(default_factory=dict)
    opponent_pool: list[dict[str, Any]] = field(default_factory=list)
    """The snapshots of self-play."""

    @classmethod
    def of(cls, state: dict[str, Any]) -> "History":
        return cls(**{name: state["history"][_STORED_AS.get(name, name)] for name in vars(cls())})

    def measures(self, after: int = -1) -> list[Measures]:
        """Return those of each evaluation so far, or of those after a step."""
        arrays = {REWARD if name == "results" else name: rows for name, rows in self.evaluations.items()}
        evaluations = [dict(zip(arrays, row, strict=True)) for row in zip(*arrays.values(), strict=True)]
        return [measures for measures in evaluations if measures["timesteps"] > after]

    def add_evaluation(self, steps: int, evaluation: Evaluation) -> None:
        arrays, returns, successes = self.evaluations, evaluation.returns, evaluation.successes
        own = {"timesteps": steps, "results": returns, "ep_lengths": evaluation.lengths, **evaluation.metrics}
        for name, value in own.items():
            arrays.setdefault(name, []).append(value)
        if successes or "successes" in arrays:
            # An evaluation in which no episode had `is_success` won none.
            failures, rows = [False] * len(returns), arrays.get("successes", [])
            earlier = [failures] * (len(arrays["timesteps"]) - 1 - len(rows))
            arrays["successes"] = [*earlier, *rows, successes or failures]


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
        "cuda": torch.cuda.get_rng_state(model.device).numpy() if model.device.type == "cuda" else None,
        "action_space": model.action_space.np_random.bit_generator.state,
    }
    buffer = model.replay_buffer if with_buffer and isinstance(model, OffPolicyAlgorithm) else None
    models.save_model(model, path, state=state, replay_buffer=buffer)
    drop_old_checkpoints(folder)


def drop_old_checkpoints(folder: RunFolder) -> None:
    rolling = [old for _, old in folder.checkpoints() if old.parent != folder.path]
    for old in rolling[KEEP_ROLLING:]:
        # On Windows a reader blocks this. The next checkpoint tries again.
        with saving(old), suppress(PermissionError):
            old.unlink()


@dataclass(frozen=True)
class Checkpoint:
    """The model that a run goes on from. A final or best one has no `state`."""

    steps: int
    path: Path
    state: dict[str, Any] | None

    def restore(self, model: BaseAlgorithm) -> None:
        """Restore the random generators, for a model from this file that has begun to learn."""
        if (state := self.state) is None:
            return
        random.setstate(state["random"])
        np.random.set_state(state["numpy"])
        torch.set_rng_state(torch.from_numpy(state["torch"].copy()))
        if state["cuda"] is not None and model.device.type == "cuda":
            torch.cuda.set_rng_state(torch.from_numpy(state["cuda"].copy()), model.device)
        model.action_space.np_random.bit_generator.state = state["action_space"]

    def restore_replay_buffer(self, model: BaseAlgorithm) -> bool:
        """Give the model the stored buffer, with open episodes truncated. False if there is none."""
        buffer = models.read_extra(self.path, "replay_buffer")
        beside = self.path.with_name(REPLAY_BUFFER_FILE)
        if self.state is None and beside.exists():
            with reading(beside, "Restore it, or remove it to have the buffer filled anew."):
                buffer = pickle.loads(beside.read_bytes())
        if buffer is None or not isinstance(model, OffPolicyAlgorithm):
            return False
        buffer.device, model.replay_buffer = model.device, buffer
        if isinstance(buffer, HerReplayBuffer) and model.env:
            buffer.set_env(model.env)
            buffer.truncate_last_trajectory()
        else:
            truncate_episodes(buffer)
        return True


def write_evaluations(folder: RunFolder, history: History) -> None:
    if not history.evaluations:
        with saving(folder.evaluations):
            folder.evaluations.unlink(missing_ok=True)
        return
    with replacing(folder.evaluations) as file:
        np.savez(file, **history.evaluations)  # type: ignore[arg-type]
