"""Static rules on the flags of studies and sweeps."""

import importlib.util
from collections.abc import Iterator
from pathlib import Path

from vecmask.config.run_config import RunConfig
from vecmask.config.study_config import StudyConfig
from vecmask.errors import Problem, missing_extra, not_one_of
from vecmask.preflight.flags import MAX_SEED, flag, unwritable

_CHOICES = {
    "sampler": ("tpe", "random", "auto"),
    "pruner": ("median", "halving", "none"),
    "executor": ("local", "ray"),
}
_LEAST = {
    "n_trials": 1,
    "max_total_trials": 1,
    "n_evaluations": 1,
    "n_startup_trials": 0,
    "confirm": 0,
    "trial_id": 0,
}


def values_are_known(study_config: StudyConfig, config: RunConfig) -> Iterator[Problem]:
    for name, choices in _CHOICES.items():
        if getattr(study_config, name) not in choices:
            yield not_one_of(flag(name), getattr(study_config, name), choices)
    for name, least in _LEAST.items():
        if (value := getattr(study_config, name)) is not None and value < least:
            yield Problem(flag(name), f"{value} is below {least}.", "Raise it.")
    if study_config.n_jobs < 1 and study_config.n_jobs != -1:
        yield Problem(
            "--n-jobs", f"{study_config.n_jobs} is not above 0.", "Raise it, or use -1 for one a core."
        )


def seeds_are_distinct(study_config: StudyConfig, config: RunConfig) -> Iterator[Problem]:
    seeds = study_config.seeds
    if len(set(seeds)) < len(seeds):
        yield Problem("--seeds", "has a seed twice, which would count one run as two.", "Give each once.")
    if any(not 0 <= seed <= MAX_SEED for seed in seeds):
        yield Problem("--seeds", f"has a seed outside 0 to {MAX_SEED}.", "Change it.")
    if seeds and config.seed >= 0 and not study_config.optimize_hyperparameters:
        yield Problem("--seeds", "is given together with --seed.", "Keep one.")


def flags_have_their_use(study_config: StudyConfig, config: RunConfig) -> Iterator[Problem]:
    tuning = study_config.optimize_hyperparameters
    if study_config.confirm and not tuning:
        yield Problem("--confirm", "ranks the best trials of a study.", "Add -optimize.")
    if study_config.seeds and tuning and not study_config.confirm:
        yield Problem("--seeds", "in a study names the seeds of --confirm.", "Add --confirm K, or remove it.")
    if study_config.executor == "ray" and not (tuning or study_config.seeds):
        yield Problem("--executor", "ray runs trials or seeds.", "Add -optimize or --seeds.")
    if study_config.ray_address and study_config.executor != "ray":
        yield Problem("--ray-address", "has no effect without Ray.", "Add --executor ray.")
    if study_config.ray_address and config.trained_agent:
        yield Problem("-i", "names a file that Ray's nodes do not have.", "Use --executor local.")
    if study_config.executor == "ray":
        yield from missing_extra("--executor ray", "ray", "ray")
    if tuning and study_config.optimization_log_path:
        yield from unwritable("--optimization-log-path", Path(study_config.optimization_log_path))


def storage_is_usable(study_config: StudyConfig, config: RunConfig) -> Iterator[Problem]:
    storage = study_config.storage
    if not storage or (storage.endswith(".log") and "://" not in storage):
        return
    scheme, is_url, rest = storage.partition("://")
    if not is_url:
        fix = "Write sqlite:///study.db, postgresql://user@host/database, or a journal file: study.log."
        yield Problem("--storage", "is neither a database's URL nor a .log file.", fix)
    elif scheme.startswith("sqlite") and rest in ("", "/:memory:"):
        yield Problem("--storage", "would be lost with this process.", "Name a file: sqlite:///study.db.")
    elif not scheme.startswith("sqlite") and rest.count("@") > 1:
        yield Problem("--storage", "has an @ in its password.", "Write it as %40.")
    elif scheme.startswith("postgres") and not importlib.util.find_spec("psycopg2"):
        yield from missing_extra("--storage", "psycopg", "postgres")


def study_problems(study_config: StudyConfig, config: RunConfig) -> list[Problem]:
    rules = values_are_known, seeds_are_distinct, flags_have_their_use, storage_is_usable
    return [problem for rule in rules for problem in rule(study_config, config)]
