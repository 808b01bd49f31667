"""Find the run that `--resume` means, and check that it is the same run."""

import secrets
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from vecmask import __version__
from vecmask.config.backends import is_vectorised
from vecmask.config.entries import is_shipped
from vecmask.config.plan import Plan
from vecmask.config.run_config import RunConfig
from vecmask.config.settings import Setting
from vecmask.errors import ConfigError, Problem, shown, without_passwords
from vecmask.runs.folder import RunFolder
from vecmask.runs.record import Record, identity, read_record, read_zoo_files, resumable_runs, started_from
from vecmask.runs.start_point import find_start_point

_MAY_CHANGE = ("baselines", "stop_at", "stop_patience", "time_limit")
"""They change nothing that a run has learnt or scored."""


def _records(config: RunConfig, finished_too: bool = False) -> list[tuple[RunFolder, Record]]:
    return [run for run in resumable_runs(config) if finished_too or run[1].get("status") != "finished"]


def with_backend_of_its_run(config: RunConfig, finished_too: bool = False) -> RunConfig:
    """EnvPool's CartPole-v1 is another env than Gymnasium's, so a run that began on one stays on it."""
    with suppress(ConfigError):  # `find_run` reports a record that cannot be read.
        for _, record in _records(config, finished_too)[:1] if config.vec_env == "auto" else ():
            if is_vectorised(record["plan"]["vec_env"]):
                return replace(config, vec_env=record["plan"]["vec_env"])
    return config


def with_spaces_of_its_model(config: RunConfig) -> RunConfig:
    """A model that goes on training keeps the spaces that it was made for."""
    with suppress(ConfigError):
        beside_agent = Path(config.trained_agent).parents[:2] if config.trained_agent else ()
        records = [record for _, record in _records(config)] + [
            read_record(RunFolder.at(home)) for home in beside_agent
        ]
        for record in filter(None, records):
            return replace(config, keeps_boxes=record.get("plan", {}).get("keeps_boxes", True))
    return config


def with_entry_of_its_run(config: RunConfig) -> RunConfig:
    """An upgrade may change a shipped entry. A run from before it goes on with the one that it had."""
    with suppress(ConfigError):
        for folder, record in _records(config)[:1] if config.conf_file is None else ():
            is_older = record.get("versions", {}).get("vecmask") != __version__
            if not (
                is_older and is_shipped(config.entry or "") and record["plan"].get("entry") == config.entry
            ):
                break
            args, stored = read_zoo_files(folder, record)
            # What flags had set must be given again, as ever.
            flagged = {"n_timesteps", "env_kwargs", *(args.get("hyperparams") or ())}
            kept = {
                key: item
                for key, item in config.settings.items()
                if key in flagged or not is_shipped(item.where)
            }
            where = str(folder.params / "config.yml")
            then = {key: Setting(value, where) for key, value in stored.items() if key not in flagged}
            then["eval_episodes"] = Setting(record["config"].get("--eval-episodes"), where)
            return replace(config, settings=then | kept)
    return config


def _with_backend(values: Record, vec_env: str) -> Record:
    return values | {"--vec-env": vec_env if is_vectorised(vec_env) else "dummy or subproc"}


def find_run(plan: Plan) -> Plan:
    """The Plan with its seed settled, and with the run to resume, if there is one."""
    config = plan.config
    unfinished = _records(config)
    if not unfinished:
        seed = config.seed if config.seed >= 0 else secrets.randbits(30)
        return replace(plan, config=replace(config, seed=seed))
    folder, record = next((run for run in unfinished if run[1].get("seed") == config.seed), unfinished[0])
    if folder.is_alive():
        raise ConfigError(folder.still_alive())
    config = replace(config, seed=record["seed"] if config.seed < 0 else config.seed)
    asked = without_passwords(record.get("asked_config") or record["config"])
    before = _with_backend(asked, record["plan"]["vec_env"])
    now = _with_backend(identity(config.as_asked()), plan.vec_env)
    problems = [
        Problem(
            key if key.startswith("-") else config.where(key) if key in config.settings else "--resume",
            f"{key} is {_spell(now.get(key))}, but the run in {folder.path} has {_spell(before.get(key))}.",
            "Put it back, or leave out --resume to start a new run.",
        )
        for key in sorted({*before, *now})
        if before.get(key) != now.get(key) and key not in _MAY_CHANGE
    ]
    first = (record.get("started_from") or {}).get("path", "")
    if config.trained_agent and not started_from(record, config.trained_agent):
        model = f"another model, then at {first}" if first else "no model"
        what = f"the run in {folder.path} began with {model}."
        problems.append(Problem("-i", what, "Leave out -i to go on with it, or --resume to start a new run."))
    if problems:
        raise ConfigError(*problems)
    config = replace(config, trained_agent=config.trained_agent or first)
    if find_start_point(folder, record).path is None and not started_from(record, config.trained_agent):
        what = (
            f"the run in {folder.path} has saved nothing, and its first model, {first}, is gone or changed."
        )
        raise ConfigError(Problem("--resume", what, "Give that model with -i, or leave out --resume."))
    return replace(plan, config=config, resume_from=str(folder.path))


def _spell(value: object) -> str:
    return "no value" if value is None else shown(value)
