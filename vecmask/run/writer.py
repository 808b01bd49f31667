"""Everything that a live run writes into its folder."""

import math
import pickle
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Protocol

from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm

from vecmask.config.fingerprints import stamps_of
from vecmask.config.plan import Plan
from vecmask.errors import ConfigError
from vecmask.play.episodes import Evaluation
from vecmask.play.verdicts import score_of
from vecmask.run.checkpoints import Checkpoint, History, roll_back, take_checkpoint, write_evaluations
from vecmask.run.files import FileInUseError, read_settings_file, rename, replacing
from vecmask.run.folder import RunFolder, folder_name
from vecmask.run.models import save_model, write_vec_normalize
from vecmask.run.record import ACTIVITIES, new_record, write_record, write_zoo_files
from vecmask.run.run import Run


class WriterListener(Protocol):
    def note(self, text: str) -> None:
        """Tell the user something."""

    def saved(self, folder: Path) -> None:
        """Learn that the run could be resumed from its folder as it is now."""


class RunWriter:
    """Claims a new folder, or takes up that of the Plan's run, and holds it until `release`."""

    def __init__(self, plan: Plan, listener: WriterListener) -> None:
        config = plan.config
        self._plan = plan
        self._listener = listener
        self._with_buffer = config.save_replay_buffer and config.algorithm.off_policy
        self._has_unwritten_evaluations = False
        self.checkpoint: Checkpoint | None = None
        self.history = History()
        self.earlier_stop_reason: str | None = None
        if plan.resume_from is None:
            self.folder = RunFolder.create(config.log_folder, config.algo, config.env, config.uuid)
        else:
            self.folder = RunFolder(Path(plan.resume_from), folder_name(config.env))
        self._lock = self.folder.hold()
        try:
            if plan.resume_from is None:
                self.record = new_record(plan)
            else:
                self._take_up(Run(self.folder))  # Opened anew: until the lock was held, it could change.
        except BaseException:
            self.release()
            raise
        self._began = time.monotonic() - self.history.seconds
        self._stamps = {name: stamps_of(Path(path)) for name, path in plan.writable_files.items()}

    def _take_up(self, run: Run) -> None:
        plan = self._plan
        self.checkpoint, self.history = roll_back(run, plan.n_slots, self._listener.note)
        self.earlier_stop_reason = run.record.get("stop_reason")
        self.record = new_record(plan, before=run.record)
        self.record["num_timesteps"] = run.start_point.steps
        if plan.accepted_changes:
            steps = max([run.start_point.steps, *self.history.evaluations.get("timesteps", [])])
            change = {"steps": int(steps), "changed": list(plan.accepted_changes)}
            self.record["accepted_changes"] = [*self.record.get("accepted_changes", ()), change]
        if self.changed_at >= 0 and not self.history.measures(after=self.changed_at):
            self.history.best_score = -math.inf  # It is a score on another env, and beats nothing.

    @property
    def goes_on_from_its_end(self) -> bool:
        return self.checkpoint is not None and self.checkpoint.path == self.folder.final_model

    @property
    def changed_at(self) -> int:
        """The step at which its env was last changed, or -1."""
        return max((change["steps"] for change in self.record.get("accepted_changes", ())), default=-1)

    @property
    def seconds(self) -> float:
        """The run's time so far, over all its starts."""
        return time.monotonic() - self._began

    @contextmanager
    def off_the_clock(self) -> Iterator[None]:
        """What happens in this block is no part of the run's time, and so of its `time_limit`."""
        began = time.monotonic()
        try:
            yield
        finally:
            self._began += time.monotonic() - began

    def begin(self) -> None:
        """Write what describes the run."""
        plan = self._plan
        self.update()
        if plan.resume_from and not self._last_start_saved_its_buffer():
            self._set_buffer_aside()
        write_zoo_files(self.folder, plan)
        if plan.agents:
            _write_pickle(self.folder.agents_file, plan.agents)
        if plan.own_spaces:
            _write_pickle(self.folder.spaces_file, plan.own_spaces)
        self._listener.saved(self.folder.path)

    def update(self, **fields: object) -> None:
        """Write run.json, with these keys and with the times so far."""
        self._forget_the_envs_outputs()
        totals = self.history.timers
        self.record["seconds"] = round(self.seconds, 3)
        self.record["time"] = {name: round(totals.get(name, 0.0), 3) for name in ACTIVITIES}
        self.record["legal_share"] = None
        if "flags" in totals:
            self.record["legal_share"] = totals["legal"] / totals["flags"]
        self.record |= fields
        write_record(self.folder, self.record)

    def _forget_the_envs_outputs(self) -> None:
        """A file that changes during the run, of an env that writes files, is a log and not its data."""
        for name, path in self._plan.writable_files.items():
            if stamps_of(Path(path)) != self._stamps[name]:
                for fingerprint in self.record["fingerprints"].values():
                    fingerprint.pop(name, None)

    def save_checkpoint(self, model: BaseAlgorithm, rolling: bool = True) -> None:
        path = self.folder.checkpoint(model.num_timesteps, rolling)
        if self._with_buffer and not rolling:
            # A replay buffer in each file that is kept would soon fill the disk.
            save_model(model, path)
            path = self.folder.checkpoint(model.num_timesteps, rolling=True)
        self.history.seconds = self.seconds
        take_checkpoint(model, self.folder, self.history, path, self._with_buffer)
        with self._unless_in_use():
            self.update(num_timesteps=model.num_timesteps)
        self._listener.saved(self.folder.path)

    def save_evaluation(
        self, model: BaseAlgorithm, evaluation: Evaluation, has_won: bool | None = None
    ) -> bool:
        """Record an evaluation, and save the model if it is the best so far. Return whether it is.

        Of equal scores the later wins. The first model to solve the few instances that are played often
        still fails on others.

        :param has_won: where a match against the best model decides that, and not the score
        """
        objective = self._plan.config.objective
        score = objective.sign * score_of(evaluation.measures, objective)
        is_best = has_won
        if is_best is None:
            is_best = score > -math.inf and score >= self.history.best_score
        if is_best:
            scores = {"mean_reward": evaluation.mean_reward, "objective": score}
            save_model(model, self.folder.best_model, score=scores)
            write_vec_normalize(model, self.folder)
            self.history.best_score = score
        self.history.add_evaluation(model.num_timesteps, evaluation)
        self._has_unwritten_evaluations = True
        with self._unless_in_use():
            self.write_evaluations()
        return is_best

    def write_evaluations(self) -> None:
        if self._has_unwritten_evaluations:
            write_evaluations(self.folder, self.history)
            self._has_unwritten_evaluations = False

    @contextmanager
    def _unless_in_use(self) -> Iterator[None]:
        """For a file that is written whole again later: a program that holds it does not end the run."""
        try:
            yield
        except FileInUseError as error:
            self._listener.note(f"{error} The run goes on, and writes it later.")

    def save_final(self, model: BaseAlgorithm) -> None:
        save_model(model, self.folder.final_model)
        write_vec_normalize(model, self.folder)
        if self._with_buffer and isinstance(model, OffPolicyAlgorithm):
            _write_pickle(self.folder.replay_buffer, model.replay_buffer)
        else:
            self._set_buffer_aside()

    def _last_start_saved_its_buffer(self) -> bool:
        with suppress(ConfigError):  # It was killed before it wrote that file.
            return read_settings_file(self.folder.flags_file).get("save_replay_buffer", True)
        return True

    def _set_buffer_aside(self) -> None:
        """A buffer from an earlier end must not pass for that of the final model beside it."""
        buffer = self.folder.replay_buffer
        if buffer.exists():
            earlier = buffer.with_name(f"earlier_{buffer.name}")
            rename(buffer, earlier)
            self._listener.note(f"{buffer} is from an earlier end of the run, and is now {earlier.name}.")

    def release(self) -> None:
        self._lock.release()


def _write_pickle(path: Path, value: object) -> None:
    with replacing(path) as file:
        pickle.dump(value, file, pickle.HIGHEST_PROTOCOL)
