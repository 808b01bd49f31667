"""Find the run that `--resume` means, take over what it has settled, and check that it is the same run."""

import secrets
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from vecmask import __version__
from vecmask.config.backends import is_vectorised
from vecmask.config.conversion import Written
from vecmask.config.declarations import Tag
from vecmask.config.entries import is_shipped
from vecmask.config.fingerprints import changes_between
from vecmask.config.plan import Plan
from vecmask.config.references import MAIN, at_path
from vecmask.config.run_config import RunConfig
from vecmask.config.settings import AUTO, keys_with
from vecmask.config.value_types import Linear
from vecmask.errors import ConfigError, Problem, shown
from vecmask.preflight import group_rules
from vecmask.preflight.game_rules import FOUND
from vecmask.redaction import without_passwords
from vecmask.run.folder import RunFolder, folder_name
from vecmask.run.identity import BASELINE, changes_in, describe_changes
from vecmask.run.record import fixed_settings, is_ours, read_settings
from vecmask.run.run import Run, run_around
from vecmask.run.upgrade import Record, is_foreign


def resumable_runs(config: RunConfig) -> list[Run]:
    """Return the runs that `--resume` may mean, the newest first. Without that flag there are none."""
    if not config.resume:
        return []
    folders = RunFolder.all_of(config.log_folder, config.algo, config.env)
    if config.exp_id == 0:  # As in the zoo's enjoy, 0 is the latest.
        folders = folders[-1:]
    elif config.exp_id is not None:
        folders = [folder for folder in folders if folder.number == config.exp_id]
    runs = [Run(folder) for folder in reversed(folders) if not is_foreign(folder)]
    of_this_seed = [run for run in runs if run.record["seed"] == config.seed]
    if config.name and config.exp_id is None:
        # The seeds of one experiment share its name.
        if config.seed >= 0:
            runs = of_this_seed
        return [run for run in runs if run.record.get("name") == config.name]
    return of_this_seed or runs


class Inheritance:
    """What a config takes over from the run that it will most likely resume, before the two are compared.

    :param in_sweep: that run need not be the newest, since a sweep's seeds finish in any order
    """

    def __init__(self, config: RunConfig, in_sweep: bool = False) -> None:
        runs = []
        with suppress(ConfigError):  # `find_run` reports a record that cannot be read.
            runs = resumable_runs(config)
        candidates = runs if in_sweep else runs[:1]
        if not config.names_a_run:
            candidates = [run for run in candidates if run.record["status"] != "finished"]
        self._run = next(iter(candidates), None)
        self._backends_run = self._run
        if in_sweep and runs:  # A seed that has not begun belongs with those that have finished, too.
            self._backends_run = runs[0]

    def with_backend(self, config: RunConfig) -> RunConfig:
        """EnvPool's CartPole-v1 is another env than Gymnasium's, so a run that began on one stays on it."""
        if self._backends_run is None or config.vec_env != "auto":
            return config
        vec_env = self._backends_run.record["plan"]["vec_env"]
        if is_vectorised(vec_env):
            return replace(config, vec_env=vec_env)
        return config

    def with_spaces(self, config: RunConfig) -> RunConfig:
        """A model that goes on training, the run's or that of `-i`, keeps the spaces that it was made for."""
        run = self._model_run(config)
        with suppress(ConfigError):
            if run is not None and is_ours(run.record):
                return replace(config, keeps_boxes=run.record["plan"]["keeps_boxes"])
        return config

    def with_entry(self, config: RunConfig) -> RunConfig:
        """Another release may ship another entry, or other defaults of a policy. A run keeps what it had."""
        run = self._run
        if run is None:
            return config
        record = run.record
        if record["versions"].get("vecmask") == __version__ or record["plan"]["entry"] != config.entry:
            return config
        try:
            overrides = run.flags.get("hyperparams") or ()
            stored = read_settings(run.folder, record)
        except ConfigError:
            return config
        # What flags had set must be given again, as ever.
        flagged = {"n_timesteps", "env_kwargs", *overrides}
        flagged |= {path.partition(".")[0] for path in config.grid_point}
        where = str(run.folder.settings_file)
        settings = {key: Written(value, where) for key, value in stored.items() if key not in flagged}
        settings["eval_episodes"] = Written(record["config"].get("--eval-episodes"), where)
        if not is_shipped(config.entry or ""):  # The user's own entry is compared, as ever.
            defaults = [key for key, setting in config.settings.items() if is_shipped(setting.where)]
            settings = {key: settings[key] for key in defaults if key in settings}
            flagged -= set(defaults) - set(overrides)
        for key, setting in config.settings.items():
            if key in flagged or not is_shipped(setting.where):
                settings[key] = setting
        return replace(config, settings=settings)

    def with_groups(self, config: RunConfig) -> RunConfig:
        """A run goes on as it has begun, in groups or with a critic, whatever the probe finds this time."""
        if self._run is None or config.params.group_size != AUTO or not group_rules.may_be_used(config):
            return config
        size = self._run.record["config"].get("group_size")
        if size is not None:
            return config.with_values({"group_size": size})
        if self._run.record["plan"].get("critic_reason"):
            return config.without("group_size")
        return config

    def with_teams(self, config: RunConfig) -> RunConfig:
        """A model that goes on training keeps the teams that were found for it, or its one policy."""
        run = self._model_run(config)
        if run is None or config.params.teams:
            return config
        with suppress(ConfigError):
            then = run.record["config"]
            found = {key: then[key] for key in ("teams", "shared_policy") if then.get(key)}
            return config.with_values(found, FOUND)
        return config

    @property
    def has_a_run(self) -> bool:
        return self._run is not None

    def _model_run(self, config: RunConfig) -> Run | None:
        if self._run is None and config.trained_agent:
            return run_around(Path(config.trained_agent))
        return self._run


def find_run(plan: Plan, in_sweep: bool = False) -> Plan:
    """Return the Plan with its seed settled, with the run to resume if there is one, and with notes on that.

    The records are read anew, since a run may have ended while the env was probed.

    :param in_sweep: only a run with this seed will do, and a finished one counts even if it has no name
    """
    config = plan.config
    candidates = []
    for run in resumable_runs(config):
        candidate = _Candidate(run, plan, in_sweep)
        if candidate.is_at_grid_point and (run.record["seed"] == config.seed or not in_sweep):
            candidates.append(candidate)
    chosen = _choose(candidates, config, in_sweep)
    if chosen is not None:
        return _plan_to_resume(chosen)
    if config.exp_id is not None:
        raise ConfigError(_no_such_run(config))
    if config.resume and not in_sweep:
        plan = _with_notes(plan, *_notes_on_a_new_run(config, candidates))
    if config.seed < 0:
        plan = replace(plan, config=replace(config, seed=secrets.randbits(30)))
    return plan


@dataclass
class _Candidate:
    """An earlier run, held against the Plan that may go on with it."""

    run: Run
    plan: Plan
    in_sweep: bool

    @property
    def record(self) -> Record:
        return self.run.record

    @property
    def has_finished(self) -> bool:
        return self.record["status"] == "finished"

    @cached_property
    def config(self) -> RunConfig:
        """The Plan's, with the run's seed if it has none of its own."""
        if self.plan.config.seed >= 0:
            return self.plan.config
        return replace(self.plan.config, seed=self.record["seed"])

    @cached_property
    def then(self) -> Record:
        """The settings and flags that the run was asked for with."""
        asked = without_passwords(self.record.get("asked_config") or self.record["config"])
        if asked.get("--env") == f"{MAIN}:{folder_name(self.config.env)}":
            asked["--env"] = self.config.env  # It has moved from a notebook into a module.
        return _with_backend(asked, self.record["plan"]["vec_env"])

    @cached_property
    def now(self) -> Record:
        """The same, of this command."""
        return _with_backend(fixed_settings(self.config.as_asked()), self.plan.vec_env)

    def differs_in(self, key: str) -> bool:
        return self.then.get(key) != self.now.get(key)

    @property
    def is_at_grid_point(self) -> bool:
        return all(at_path(self.then, path) == at_path(self.now, path) for path in self.config.grid_point)

    @property
    def total(self) -> int:
        return self.then.get("n_timesteps", 0)

    @property
    def first_model(self) -> str:
        """The path of the model that the run began with, if the record can vouch for that file."""
        started_from = self.record["started_from"]
        if started_from is None or started_from["sha256"] is None:
            return ""
        return started_from["path"]

    @property
    def has_more_to_learn(self) -> bool:
        if not self.has_finished:
            return True
        if self.config.n_timesteps <= self.record["num_timesteps"]:
            return False
        has_new_stop = any(self.differs_in(key) for key in keys_with(Tag.STOPS))
        return self.config.n_timesteps > self.total or ("stop_reason" in self.record and has_new_stop)

    @property
    def has_stale_scores(self) -> bool:
        """Whether its final score is of other instances, lacks a baseline, or has a rule's before an edit."""
        if self.config.eval_freq <= 0:
            return False
        played = self.record.get("baselines", {})
        for name in self.plan.baselines:
            if name not in played:
                return True
            if changes_between(played[name]["fingerprint"], self.plan.identity.get(BASELINE + name, {})):
                return True
        return self.differs_in("final_episodes") or self.differs_in("test_instances")

    @cached_property
    def changed(self) -> list[str]:
        """The settings and flags that make it another run."""
        config = self.config
        free = set(keys_with(Tag.MAY_CHANGE))
        may_go_back = self.has_finished or "extended_from" in self.record
        if config.names_a_run and (may_go_back or config.n_timesteps > self.total):
            free.add("n_timesteps")
        if config.hyperparams.get("action_mask") == self.record["plan"]["action_mask"]:
            free.add("action_mask")  # To name the source that the run has found changes nothing.
        keys = [key for key in sorted({*self.then, *self.now} - free) if self.differs_in(key)]
        may_leave_out = not config.trained_agent and (config.names_a_run or not self.has_finished)
        if not may_leave_out and not self.run.began_with(config.trained_agent):
            keys.append("-i")
        if config.name and self.record.get("name", config.name) != config.name:
            keys.append("--name")
        return keys

    @cached_property
    def edits(self) -> list[str]:
        """The code and the data that have changed, in words. A setting that has is in `changed` alone."""
        changes = changes_in(self.record["fingerprints"], self.plan.identity)
        return describe_changes({key: names for key, names in changes.items() if key not in self.changed})

    @property
    def has_unaccepted_edits(self) -> bool:
        return bool(self.edits) and not (self.config.accept_changes and self.has_more_to_learn)

    def problems(self) -> Iterator[Problem]:
        """Yield each reason why the command may not go on with this run."""
        anew = "leave out --resume to start a new run"
        if self.config.name:
            anew = "give a new run another --name"
        for key in self.changed:
            yield self._problem_with(key, anew)
        if self.has_unaccepted_edits:
            what = f"since the run in {self.run} was trained, there are changes in {'; '.join(self.edits)}."
            fix = f"That is another experiment. Put it back, or {anew}."
            if self.has_more_to_learn or self.in_sweep:
                fix += " If it was only mended, add --accept-changes to go on. The record keeps that."
            yield Problem("--resume", what, fix, code="code-changed")

    def _problem_with(self, key: str, anew: str) -> Problem:
        config = self.config
        run = f"the run in {self.run}"
        if key == "-i":
            what = f"{run} began with no model."
            if self.first_model:
                what = f"{run} began with another model, then at {self.first_model}."
            fix = f"Leave out -i to go on with it, or {anew}."
        elif key == "--name":
            what = f"{run} is named {shown(self.record['name'])}."
            fix = "Leave out --name."
        else:
            what = f"{key} is {_spell(self.now.get(key))}, but {run} has {_spell(self.then.get(key))}."
            fix = f"Put it back, or {anew}."
            if key == "n_timesteps" and config.n_timesteps > self.total:
                fix = f"To train it for longer, add --exp-id {self.run.folder.number}. Or {anew}."
        if key.startswith("-"):
            where = key
        elif key in config.settings:
            where = config.where(key)
        else:
            where = "--resume"
        return Problem(where, what, fix, code="setting-changed")

    def notes(self) -> Iterator[str]:
        if not self.record["fingerprints"]:
            yield f"{self.run} has no fingerprint of its env, so that is taken to be the same."
        if self.edits:
            yield f"The run goes on after changes in {'; '.join(self.edits)}. Its best model is picked anew."
        is_newly_named = self.config.name and "name" not in self.record
        if is_newly_named and not (self.has_more_to_learn or self.has_stale_scores):
            yield f"--name has no effect: {self.run} takes a name only when it trains."


def _with_backend(values: Record, vec_env: str) -> Record:
    if not is_vectorised(vec_env):
        vec_env = "dummy or subproc"
    return values | {"--vec-env": vec_env}


def _spell(value: object) -> str:
    return "no value" if value is None else shown(value)


def _choose(candidates: list[_Candidate], config: RunConfig, in_sweep: bool) -> _Candidate | None:
    """Return the newest that is the same run, or else the one that was most likely meant, to be refused."""
    for candidate in candidates:
        is_the_same = not candidate.changed and not candidate.has_unaccepted_edits
        if is_the_same and (config.names_a_run or in_sweep or not candidate.has_finished):
            return candidate
    if not candidates:
        return None
    newest = candidates[0]
    if in_sweep and config.accept_changes and not newest.changed:
        return None  # This seed has finished on the env as it was, so it is trained anew.
    # A run that a later one has followed is abandoned, and one with a name is somebody else's.
    if config.names_a_run or not (newest.has_finished or "name" in newest.record):
        return newest
    return None


def _plan_to_resume(candidate: _Candidate) -> Plan:
    run = candidate.run
    if run.folder.is_alive(watch=True):
        raise ConfigError(run.folder.still_alive())
    problems = list(candidate.problems())
    if problems:
        raise ConfigError(*problems)
    config = replace(
        candidate.config,
        trained_agent=candidate.config.trained_agent or candidate.first_model,
        name=candidate.config.name or run.record.get("name"),
    )
    plan = replace(
        _with_notes(candidate.plan, *candidate.notes()),
        config=config,
        resume_from=str(run.path),
        # A run is trained and scored in one way throughout.
        past_reason=run.record["plan"]["past_reason"] or candidate.plan.past_reason,
        is_cooperative=run.record["plan"]["is_cooperative"],
        mixes=run.record["plan"]["mixes"],
        accepted_changes=tuple(candidate.edits),
    )
    if not candidate.has_more_to_learn:
        if not candidate.has_stale_scores:
            return replace(plan, is_finished=True)
        note = f"{run} has finished, but its final score is played again, as it is now asked for."
        return _with_notes(replace(plan, only_scores=True), note)
    start = run.start_point
    if start.path is None and not run.began_with(config.trained_agent):
        what = (
            f"the run in {run} has saved nothing, and its first model, {candidate.first_model}, "
            "is gone or changed."
        )
        fix = "Give that model with -i, or leave out --resume."
        raise ConfigError(Problem("--resume", what, fix, code="no-such-model"))
    if config.n_timesteps > candidate.total:
        return _with_notes(plan, _note_on_extending(config, candidate.total, start.steps))
    return plan


def _with_notes(plan: Plan, *notes: str) -> Plan:
    return replace(plan, notes=(*plan.notes, *notes))


def _no_such_run(config: RunConfig) -> Problem:
    runs = resumable_runs(replace(config, exp_id=None, name=None, seed=-1))
    what = f"{config.log_folder} has no run {config.exp_id} of {config.algo} on {config.env} to go on with."
    fix = "Check -f. For a run that may not exist yet, use --name."
    if runs:
        fix = f"Use one of {', '.join(str(run.folder.number) for run in reversed(runs))}."
    return Problem("--exp-id", what, fix, code="no-such-run")


def notes_on_namesakes(config: RunConfig) -> Iterator[str]:
    """Say so if a new run takes the name of an earlier one.

    :param config: as it was asked for, since a sweep is checked without its `--resume`
    """
    if config.resume or not config.name:
        return
    with suppress(ConfigError):  # A damaged record is no business of a new run's.
        namesakes = resumable_runs(replace(config, resume=True))
        if namesakes:
            yield f"{namesakes[0]} has this name too. With --resume, the command would mean that run."


def _notes_on_a_new_run(config: RunConfig, candidates: list[_Candidate]) -> Iterator[str]:
    wanted = "unfinished run with these settings"
    if config.name:
        wanted = f"run named {shown(config.name)}"
    yield f"There is no {wanted}, so --resume starts a new one."
    for candidate in candidates:
        if not candidate.has_finished:
            differences = ", ".join(candidate.changed + candidate.edits)
            yield f"{candidate.run} is unfinished, but differs in {differences}. It is left alone."
            break
    if candidates and candidates[0].has_finished:
        last = candidates[0]
        how = f"--resume --exp-id {last.run.folder.number} and an -n above {last.total:,}"
        yield f"To extend the last run, {last.run}, give its settings with {how}."


def _note_on_extending(config: RunConfig, total: int, steps: int) -> str:
    done = steps / config.n_timesteps
    schedules = []
    for key, value in config.hyperparams.items():
        if isinstance(value, Linear):
            schedules.append(f"{key} goes on from {value.start * (1 - done):.3g}")
    if config.algorithm.takes("exploration_fraction"):
        schedules.append("exploration_fraction is a share of it")
    note = (
        f"The run is extended from {total:,} to {config.n_timesteps:,} steps, of which {done:.0%} are done. "
        "Schedules are stretched over the new total"
    )
    if schedules:
        note += f": {'; '.join(schedules)}"
    return f"{note}."
