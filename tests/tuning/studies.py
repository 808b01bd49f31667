"""What the tuning tests share."""

import optuna
import pytest
import yaml

from tests.helpers import command
from tests.preflight.dry_runs import Remark, dry_run
from vecmask import ConfigError

DIAL = "tests.toys:Dial"
in_a_thread = pytest.mark.usefixtures("jobs_in_a_thread")


def conf(folder, search, env=DIAL, **settings):
    """The flags for a tiny ppo_mask entry that searches only what is given."""
    entry = {"n_timesteps": 256, "n_steps": 64, "batch_size": 64, "n_epochs": 1} | settings
    path = folder / "tune.yml"
    path.write_text(yaml.safe_dump({env: entry | {"search": search | {"others": "keep"}}}))
    return ["--algo", "ppo_mask", "--env", env, "-conf", path, "-f", folder / "logs", "--eval-episodes", "1"]


def problems_of(*parts):
    """What the command refuses a whole study or grid for."""
    return [Remark(**problem) for problem in dry_run(*parts)["problems"]]


def refusal_of(capsys, *parts):
    """The first problem that the command raises once preflight has passed."""
    with pytest.raises(ConfigError) as refusal:
        command(capsys, "train", *parts)
    return refusal.value.problems[0]


def trials_in(storage):
    """Those of the only study in a log folder or at an address."""
    if not isinstance(storage, str):
        storage = f"sqlite:///{next(storage.rglob('study.db'))}"
    if storage.endswith(".log"):
        storage = optuna.storages.JournalStorage(optuna.storages.journal.JournalFileBackend(storage))
    elif storage.startswith("sqlite"):
        storage = optuna.storages.RDBStorage(storage, skip_compatibility_check=True, skip_table_creation=True)
    return optuna.load_study(study_name=None, storage=storage).trials


def states(trials):
    return [trial.state.name for trial in trials]


def lines_until(process, text):
    for line in process.stdout:
        if text in line:
            return
    raise AssertionError(f"it ended before {text!r}: {process.stderr.read()}")
