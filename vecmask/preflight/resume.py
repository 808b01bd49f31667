"""Find the run that `--resume` means, and check that it is the same run."""

import secrets
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property

from vecmask.config.backends import is_vectorised
from vecmask.config.fingerprints import changes_between
from vecmask.config.plan import Plan
from vecmask.config.references import MAIN, at_path
from vecmask.config.run_config import RunConfig
from vecmask.config.value_types import Linear
from vecmask.errors import ConfigError, Problem, shown
from vecmask.redaction import without_passwords
from vecmask.runs.folder import RunFolder, folder_name
from vecmask.runs.identity import BASELINE, changes_in, describe_changes
from vecmask.runs.record import Record, fixed_settings, resumable_runs, started_from
from vecmask.runs.start_point import find_start_point

_STOP_KEYS = ("stop_at", "stop_patience", "time_limit")
_MAY_CHANGE = ("baselines", "final_episodes", *_STOP_KEYS)
"""They change nothing that a run has learnt, nor which model is its best."""


@dataclass
class _Candidate:
    """An earlier run, held against the Plan that may go on with it."""

    folder: RunFolder
    record: Record
    plan: Plan
    in_sweep: bool

    @property
    def has_finished(self) -> bool:
        return self.record["status"] == "finished"

    @cached_property
    def config(self) -> RunConfig:
        config = self.plan.config
        return config if config.seed >= 0 else replace(config, seed=self.record["seed"])

    @cached_property
    def then(self) -> Record:
        asked = without_passwords(self.record.get("asked_config") or self.record["config"])
        if asked.get("--env") == f"{MAIN}:{folder_name(self.config.env)}":
            asked["--env"] = self.config.env  # It has moved from a notebook into a module.
        return _with_backend(asked, self.record["plan"]["vec_env"])

    @cached_property
    def now(self) -> Record:
        return _with_backend(fixed_settings(self.config.as_asked()), self.plan.vec_env)

    @property
    def is_at_grid_point(self) -> bool:
        return all(at_path(self.then, path) == at_path(self.now, path) for path in self.config.grid_point)

    @property
    def total(self) -> int:
        return self.then.get("n_timesteps", 0)

    @property
    def has_more_to_learn(self) -> bool:
        if not self.has_finished:
            return True
        has_new_stop = any(self.then.get(key) != self.now.get(key) for key in _STOP_KEYS)
        is_released = "stop_reason" in self.record and has_new_stop
        return self.config.n_timesteps > max(self.record["num_timesteps"], 0 if is_released else self.total)

    @cached_property
    def edits(self) -> list[str]:
        """The code and the data that have changed, in words. A setting that has is in `changed` alone."""
        changes = changes_in(self.record.get("fingerprints", {}), self.plan.identity)
        return describe_changes({key: names for key, names in changes.items() if key not in self.changed})

    @property
    def has_stale_scores(self) -> bool:
        """Whether its final score lacks a baseline, or has that of a rule which has been edited since."""
        if self.config.eval_freq <= 0:
            return False
        played = self.record.get("baselines", {})
        for name in self.plan.baselines:
            if name not in played:
                return True
            if changes_between(
                played[name].get("fingerprint", {}), self.plan.identity.get(BASELINE + name, {})
            ):
                return True
        return self.then.get("final_episodes") != self.now.get("final_episodes")

    @cached_property
    def changed(self) -> list[str]:
        """The settings and flags that make it another run."""
        config, free = self.config, set(_MAY_CHANGE)
        may_go_back = self.has_finished or "extended_from" in self.record
        if config.names_a_run and (may_go_back or config.n_timesteps > self.total):
            free.add("n_timesteps")
        if config.get("action_mask") == self.record["plan"].get("action_mask"):
            free.add("action_mask")  # To name the source that the run has found changes nothing.
        keys = [
            key for key in sorted({*self.then, *self.now} - free) if self.then.get(key) != self.now.get(key)
        ]
        may_leave_out = not config.trained_agent and (config.names_a_run or not self.has_finished)
        if not (may_leave_out or started_from(self.record, config.trained_agent)):
            keys.append("-i")
        if config.name and self.record.get("name", config.name) != config.name:
            keys.append("--name")
        return keys

    def problems(self) -> Iterator[Problem]:
        config, run = self.config, f"the run in {self.folder.path}"
        anew = "give a new run another --name" if config.name else "leave out --resume to start a new run"
        for key in self.changed:
            if key == "-i":
                model = f"another model, then at {self.first_model}" if self.first_model else "no model"
                yield Problem(key, f"{run} began with {model}.", f"Leave out -i to go on with it, or {anew}.")
            elif key == "--name":
                yield Problem(key, f"{run} is named {shown(self.record['name'])}.", "Leave out --name.")
            else:
                where = key if key[0] == "-" else config.where(key) if key in config.settings else "--resume"
                what = f"{key} is {_spell(self.now.get(key))}, but {run} has {_spell(self.then.get(key))}."
                fix = f"Put it back, or {anew}."
                if key == "n_timesteps" and config.n_timesteps > self.total:
                    fix = f"To train it for longer, add --exp-id {self.folder.number}. Or {anew}."
                yield Problem(where, what, fix)
        if self.edits and not (config.accept_changes and self.has_more_to_learn):
            what = f"since {run} was trained, there are changes in {'; '.join(self.edits)}."
            fix = f"That is another experiment. Put it back, or {anew}."
            if self.has_more_to_learn or self.in_sweep:
                fix += " If it was only mended, add --accept-changes to go on. The record keeps that."
            yield Problem("--resume", what, fix)

    def notes(self) -> Iterator[str]:
        config = self.config
        if "fingerprints" not in self.record:
            yield f"{self.folder.path} has no fingerprint of its env, so that is taken to be the same."
        if self.edits:
            yield f"The run goes on after changes in {'; '.join(self.edits)}. Its best model is picked anew."
        if (
            config.name
            and "name" not in self.record
            and not (self.has_more_to_learn or self.has_stale_scores)
        ):
            yield f"--name has no effect: {self.folder.path} takes a name only when it trains."

    @property
    def first_model(self) -> str:
        return (self.record.get("started_from") or {}).get("path", "")


def _with_backend(values: Record, vec_env: str) -> Record:
    return values | {"--vec-env": vec_env if is_vectorised(vec_env) else "dummy or subproc"}


def _spell(value: object) -> str:
    return "no value" if value is None else shown(value)


def find_run(plan: Plan, in_sweep: bool = False) -> Plan:
    """The Plan with its seed settled, with the run to resume if there is one, and with notes on that.

    :param in_sweep: only a run with this seed will do, and a finished one counts even if it has no name
    """
    config = plan.config
    runs = [_Candidate(folder, record, plan, in_sweep) for folder, record in resumable_runs(config)]
    runs = [
        run for run in runs if run.is_at_grid_point and (run.record["seed"] == config.seed or not in_sweep)
    ]
    if (run := _choose(runs, config.names_a_run, in_sweep)) is None:
        if config.exp_id is not None:
            raise ConfigError(_no_such_run(config))
        seed = config.seed if config.seed >= 0 else secrets.randbits(30)
        notes = _notes_on_a_new_run(config, runs) if config.resume and not in_sweep else ()
        return replace(plan, config=replace(config, seed=seed), notes=(*plan.notes, *notes))
    if run.folder.is_alive(watch=True):
        raise ConfigError(run.folder.still_alive())
    if problems := list(run.problems()):
        raise ConfigError(*problems)
    config = replace(
        run.config,
        trained_agent=config.trained_agent or run.first_model,
        name=config.name or run.record.get("name"),
    )
    plan = replace(plan, config=config, resume_from=str(run.folder.path), notes=(*plan.notes, *run.notes()))
    # A run is scored in one way from its start to its end.
    is_cooperative = run.record["plan"].get("is_cooperative", False)
    plan = replace(plan, is_cooperative=is_cooperative, accepted_changes=tuple(run.edits))
    if not run.has_more_to_learn:
        if not run.has_stale_scores:
            return replace(plan, is_finished=True)
        note = f"{run.folder.path} has finished, but its final score is played again, as it is now asked for."
        return replace(plan, only_scores=True, notes=(*plan.notes, note))
    start = find_start_point(run.folder, run.record)
    if start.path is None and not started_from(run.record, config.trained_agent):
        what = f"the run in {run.folder.path} has saved nothing, and its first model, {run.first_model}, "
        fix = "Give that model with -i, or leave out --resume."
        raise ConfigError(Problem("--resume", f"{what}is gone or changed.", fix))
    if config.n_timesteps > run.total:
        return replace(plan, notes=(*plan.notes, _note_on_extending(config, run.total, start.steps)))
    return plan


def _choose(runs: list[_Candidate], is_named: bool, in_sweep: bool) -> _Candidate | None:
    """The newest that is the same run. Else the one that was most likely meant, to be refused."""
    for run in runs:
        may_go_on = run.config.accept_changes and run.has_more_to_learn
        if (
            not run.changed
            and (may_go_on or not run.edits)
            and (is_named or in_sweep or not run.has_finished)
        ):
            return run
    if in_sweep and runs and runs[0].config.accept_changes and not runs[0].changed:
        return None  # This seed has finished on the env as it was, so it is trained anew.
    # A run that a later one has followed is abandoned, and one with a name is somebody else's.
    if runs and (is_named or not (runs[0].has_finished or "name" in runs[0].record)):
        return runs[0]
    return None


def _no_such_run(config: RunConfig) -> Problem:
    runs = resumable_runs(replace(config, exp_id=None, name=None, seed=-1))
    numbers = ", ".join(str(folder.number) for folder, _ in reversed(runs))
    what = f"{config.log_folder} has no run {config.exp_id} of {config.algo} on {config.env} to go on with."
    fix = f"Use one of {numbers}." if runs else "Check -f. For a run that may not exist yet, use --name."
    return Problem("--exp-id", what, fix)


def notes_on_namesakes(config: RunConfig) -> Iterator[str]:
    """:param config: as it was asked for, since a sweep is checked without its `--resume`"""
    with suppress(ConfigError):  # A damaged record is no business of a new run's.
        for folder, _ in resumable_runs(replace(config, resume=bool(config.name) and not config.resume))[:1]:
            yield f"{folder.path} has this name too. With --resume, the command would mean that run."


def _notes_on_a_new_run(config: RunConfig, runs: list[_Candidate]) -> Iterator[str]:
    wanted = f"run named {shown(config.name)}" if config.name else "unfinished run with these settings"
    yield f"There is no {wanted}, so --resume starts a new one."
    for run in [run for run in runs if not run.has_finished][:1]:
        differences = ", ".join(run.changed + run.edits)
        yield f"{run.folder.path} is unfinished, but differs in {differences}. It is left alone."
    if runs and (last := runs[0]).has_finished:
        how = f"--resume --exp-id {last.folder.number} and an -n above {last.total:,}"
        yield f"To extend the last run, {last.folder.path}, give its settings with {how}."


def _note_on_extending(config: RunConfig, total: int, steps: int) -> str:
    done = steps / config.n_timesteps
    schedules = [
        f"{key} goes on from {value.start * (1 - done):.3g}"
        for key, value in config.hyperparams.items()
        if isinstance(value, Linear)
    ]
    if config.algorithm.takes("exploration_fraction"):
        schedules.append("exploration_fraction is a share of it")
    text = (
        f"The run is extended from {total:,} to {config.n_timesteps:,} steps, of which {done:.0%} are done."
    )
    return (
        f"{text} Schedules are stretched over the new total{': ' if schedules else ''}{'; '.join(schedules)}."
    )
