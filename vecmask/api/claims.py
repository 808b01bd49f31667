"""Keep two commands with `--resume` that start together from training the same run twice.

A run's own lock cannot do that: the run has no folder while it is being checked, nor while it waits for its
turn in a sweep. So the command says beside the run folders which runs it means, for as long as it lives.
"""

import hashlib
import json
import os
import secrets
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from pathlib import Path

from vecmask.api.checks import Checked, check
from vecmask.config.differences import flattened
from vecmask.errors import ConfigError, saving, shown
from vecmask.locks import Lock, back_off, is_locked, remove, remove_lock
from vecmask.preflight.resume import find_run
from vecmask.run.folder import alive_elsewhere, folder_name

Claim = dict[str, list[str]]
"""The runs that a command means, by the values that they may have. A key that is absent may have any."""


@contextmanager
def claimed(checked: Checked) -> Iterator[Checked]:
    """Hold the runs that a request means, or refuse it. Give the request as it stands once they are held."""
    request = checked.request
    # Any number of commands may share a study.
    may_train = not (request.dry_run or request.study.optimize_hyperparameters or checked.found("problems"))
    if not (request.config.resume and may_train) or checked.plan.is_finished:
        yield checked
        return
    config = checked.plan.config
    folder = Path(config.log_folder, config.algo)
    with _left_out_if_empty(folder), ExitStack() as held:
        with saving(folder):
            _stake(folder, _claim_of(checked), config.name, held)
        if _is_outdated(checked):
            checked = check(request)
        yield checked


def _claim_of(checked: Checked) -> Claim:
    request = checked.request
    config = checked.first.config
    claim = {"--env": [folder_name(config.env)]}
    if config.name:
        claim["--name"] = [config.name]
    else:  # A run with no name goes by its settings.
        settings = json.dumps(flattened(config.hyperparams), sort_keys=True)
        claim["--name"] = [hashlib.sha256(settings.encode()).hexdigest()]
    if config.exp_id is not None:
        claim["--exp-id"] = [str(config.exp_id)]
    if request.study.is_sweep or request.config.seed >= 0:
        claim["--seed"] = [str(seed) for seed in request.seeds]
    for report in checked.reports.values():
        for path, text in flattened(report.config.grid_point).items():
            values = claim.setdefault(path, [])
            if text not in values:
                values.append(text)
    return claim


def _stake(folder: Path, claim: Claim, name: str | None, held: ExitStack) -> None:
    """Write the claim and then look again: of two commands that come at once, one at least sees the other."""
    file = folder / f".claim-{secrets.token_hex(8)}.json"
    while True:
        rival = _live_rival(file, claim)
        if rival is not None:
            run = f"the run named {shown(name)}" if name else "a run with these settings"
            raise ConfigError(alive_elsewhere(run, _lock_file(rival)))
        held.callback(remove, _lock_file(file))
        held.enter_context(Lock(_lock_file(file)))
        held.callback(remove, file)
        file.write_text(json.dumps(claim))
        if _live_rival(file, claim) is None:
            return
        held.close()
        back_off()


def _live_rival(file: Path, claim: Claim) -> Path | None:
    """Return the claim of another command that means one of the same runs. Remove those of killed ones."""
    for other in file.parent.glob(".claim-*.json"):
        if other == file or not _overlaps(other, claim):
            continue
        if is_locked(_lock_file(other), watch=True):
            return other
        remove(other)
        remove_lock(_lock_file(other))
    return None


def _overlaps(file: Path, claim: Claim) -> bool:
    try:
        other: Claim = json.loads(file.read_bytes())
    except (FileNotFoundError, ValueError):  # It has ended, or is still writing and will see this one.
        return False
    return all(set(claim[key]) & set(other[key]) for key in claim.keys() & other.keys())


def _lock_file(claim_file: Path) -> Path:
    return claim_file.with_suffix(".lock")


def _is_outdated(checked: Checked) -> bool:
    """Return whether another command has begun or finished the run meanwhile. A sweep looks later."""
    plan = checked.plan
    asked = checked.first.config
    if checked.request.study.is_sweep or not (asked.names_a_run or plan.resume_from):
        return False
    now = find_run(replace(plan, config=asked, resume_from=None))
    return now.resume_from != plan.resume_from or now.is_finished


@contextmanager
def _left_out_if_empty(folder: Path) -> Iterator[None]:
    """A command that is refused leaves no folder that was made only for its claim."""
    new_folders = [path for path in (folder, *folder.parents) if not os.path.exists(path)]  # noqa: PTH110
    try:
        yield
    finally:
        with suppress(OSError):
            for path in new_folders:
                path.rmdir()
