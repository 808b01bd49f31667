"""Everything that a live run writes into its folder."""

import math
import pickle
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm

from vecmask.config.fingerprints import stamps_of
from vecmask.config.plan import Plan
from vecmask.errors import ConfigError
from vecmask.evaluation.comparison import score_of
from vecmask.evaluation.results import Evaluation
from vecmask.runs import checkpoints, models, record
from vecmask.runs.files import FileInUseError, rename, replacing
from vecmask.runs.folder import RunFolder, folder_name
from vecmask.runs.roll_back import roll_back
from vecmask.runs.timers import summary_of
from vecmask.training.listener import ProgressListener


class RunWriter:
    """Claims a new folder, or takes up that of the Plan's run, and holds it until `release`."""

    def __init__(self, plan: Plan, listener: ProgressListener) -> None:
        config, self._plan, self._listener = plan.config, plan, listener
        if plan.resume_from is None:
            self.folder = RunFolder.create(config.log_folder, config.algo, config.env, config.uuid)
        else:
            self.folder = RunFolder(Path(plan.resume_from), folder_name(config.env))
        self._lock = self.folder.hold()
        self.checkpoint, self.history = None, checkpoints.History()
        try:
            before = record.read_record(self.folder) if plan.resume_from else None
            if before is not None:
                self.checkpoint, self.history = roll_back(self.folder, before, config.n_slots, listener.note)
        except BaseException:
            self.release()
            raise
        self._began = time.monotonic() - self.history.seconds
        self._with_buffer = config.save_replay_buffer and config.algorithm.off_policy
        self.record = (before or {}) | record.new_record(plan)
        self.record["num_timesteps"] = self.checkpoint.steps if self.checkpoint else 0
        self.earlier_stop_reason: str | None = self.record.get("stop_reason")
        self.goes_on_from_its_end = bool(self.checkpoint and self.checkpoint.path == self.folder.final_model)
        for key in ("error", "score", "held_out", "stop_reason"):  # They tell how it last ended.
            self.record.pop(key, None)
        if before is not None:
            self._note_totals(before)
            self._note_changes()
        self._has_unwritten_evaluations = False
        self._stamps = {name: stamps_of(Path(path)) for name, path in plan.writable_files.items()}

    def _forget_the_envs_outputs(self) -> None:
        """A file that changes during the run, of an env that writes files, is a log and not its data."""
        for name, path in self._plan.writable_files.items():
            if stamps_of(Path(path)) != self._stamps[name]:
                for fingerprint in self.record["fingerprints"].values():
                    fingerprint.pop(name, None)

    def _note_totals(self, before: record.Record) -> None:
        totals = [*before.get("extended_from", ()), before["config"].get("n_timesteps", 0)]
        self.record["extended_from"] = [total for total in totals if total < self._plan.config.n_timesteps]
        if not self.record["extended_from"]:
            del self.record["extended_from"]

    def _note_changes(self) -> None:
        """Record what was accepted. A best score from before that is of another env, and beats nothing."""
        if self._plan.accepted_changes:
            evaluated = self.history.evaluations.get("timesteps", [])
            steps = max([self.record["num_timesteps"], *evaluated])
            change = {"steps": int(steps), "changed": list(self._plan.accepted_changes)}
            self.record["accepted_changes"] = [*self.record.get("accepted_changes", ()), change]
        if self.changed_at >= 0 and not self.history.measures(after=self.changed_at):
            self.history.best_score = -math.inf

    @property
    def changed_at(self) -> int:
        """The step at which its env was last changed, or -1."""
        return max((change["steps"] for change in self.record.get("accepted_changes", ())), default=-1)

    def begin(self) -> None:
        """Write what describes the run."""
        plan = self._plan
        self.update()
        if plan.resume_from and not self._last_start_saved_its_buffer():
            self._set_buffer_aside()
        record.write_zoo_files(self.folder, plan.config)
        for name, spaces in ((record.AGENTS_FILE, plan.agents), (record.SPACES_FILE, plan.own_spaces)):
            if spaces:
                with replacing(self.folder.params / name) as file:
                    pickle.dump(spaces, file)
        self._listener.saved(self.folder.path)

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

    def update(self, **fields: object) -> None:
        self._forget_the_envs_outputs()
        self.record |= {"seconds": round(self.seconds, 3), **summary_of(self.history.timers), **fields}
        record.write_record(self.folder, self.record)

    def save_checkpoint(self, model: BaseAlgorithm, rolling: bool = True) -> None:
        path = self.folder.checkpoint(model.num_timesteps, rolling)
        if self._with_buffer and not rolling:
            # A replay buffer in each file that is kept would soon fill the disk.
            models.save_model(model, path)
            path = self.folder.checkpoint(model.num_timesteps, rolling=True)
        self.history.seconds = self.seconds
        checkpoints.take_checkpoint(model, self.folder, self.history, path, self._with_buffer)
        with self._unless_in_use():
            self.update(num_timesteps=model.num_timesteps)
        self._listener.saved(self.folder.path)

    @contextmanager
    def _unless_in_use(self) -> Iterator[None]:
        """For a file that is written whole again later: a program that holds it does not end the run."""
        try:
            yield
        except FileInUseError as error:
            self._listener.note(f"{error} The run goes on, and writes it later.")

    def write_evaluations(self) -> None:
        if self._has_unwritten_evaluations:
            checkpoints.write_evaluations(self.folder, self.history)
            self._has_unwritten_evaluations = False

    def save_evaluation(self, model: BaseAlgorithm, evaluation: Evaluation) -> bool:
        """Record an evaluation, and save the model if it is the best so far. Returns whether it is."""
        history, objective = self.history, self._plan.config.objective
        score = objective.sign * score_of(evaluation.measures, objective)
        if is_best := score > history.best_score:
            scores = {"mean_reward": evaluation.mean_reward, "objective": score}
            models.save_model(model, self.folder.best_model, score=scores)
            models.write_vec_normalize(model, self.folder.params)
            history.best_score = score
        history.add_evaluation(model.num_timesteps, evaluation)
        self._has_unwritten_evaluations = True
        with self._unless_in_use():
            self.write_evaluations()
        return is_best

    def save_final(self, model: BaseAlgorithm) -> None:
        models.save_model(model, self.folder.final_model)
        models.write_vec_normalize(model, self.folder.params)
        if self._with_buffer and isinstance(model, OffPolicyAlgorithm):
            with replacing(self.folder.path / checkpoints.REPLAY_BUFFER_FILE) as file:
                pickle.dump(model.replay_buffer, file, pickle.HIGHEST_PROTOCOL)
        else:
            self._set_buffer_aside()

    def _last_start_saved_its_buffer(self) -> bool:
        with suppress(ConfigError):  # It was killed before it wrote that file.
            return record.read_settings_file(self.folder.params / "args.yml").get("save_replay_buffer", True)
        return True

    def _set_buffer_aside(self) -> None:
        """A buffer from an earlier end must not pass for that of the final model beside it."""
        buffer = self.folder.path / checkpoints.REPLAY_BUFFER_FILE
        if buffer.exists():
            earlier = buffer.with_name(f"earlier_{buffer.name}")
            rename(buffer, earlier)
            self._listener.note(f"{buffer} is from an earlier end of the run, and is now {earlier.name}.")

    def release(self) -> None:
        self._lock.release()
