"""Find the run that `--resume` means, and check that it is the same run."""

import secrets
from dataclasses import replace
from typing import Any

from vecmask.config.plan import Plan
from vecmask.errors import ConfigError, Problem, shown
from vecmask.runs.folder import RunFolder
from vecmask.runs.record import identity, read_record


def find_run(plan: Plan) -> Plan:
    """The Plan with its seed settled, and with the run to go on with, if there is one."""
    config = plan.config
    runs = RunFolder.all_of(config.log_folder, config.algo, config.env) if config.resume else []
    records = ((folder, read_record(folder.record)) for folder in reversed(runs))
    unfinished = [
        (folder, record) for folder, record in records if record and record.get("status") != "finished"
    ]
    if not unfinished:
        return replace(
            plan, config=replace(config, seed=config.seed if config.seed >= 0 else secrets.randbelow(2**31))
        )
    folder, record = next((run for run in unfinished if run[1].get("seed") == config.seed), unfinished[0])
    if folder.is_alive():
        raise ConfigError(folder.still_alive())
    config = replace(config, seed=record["seed"] if config.seed < 0 else config.seed)
    before, now = record["config"], identity(config)
    problems = [
        Problem(
            key if key.startswith("-") else config.where(key) if key in config.settings else "--resume",
            f"{key} is {_spell(now.get(key))}, but the run in {folder.path} has {_spell(before.get(key))}.",
            "Put it back, or leave out --resume to start a new run.",
        )
        for key in sorted({*before, *now})
        if before.get(key) != now.get(key)
    ]
    if problems:
        raise ConfigError(*problems)
    return replace(plan, config=config, resume_from=str(folder.path))


def _spell(value: Any) -> str:
    return "no value" if value is None else shown(value)
