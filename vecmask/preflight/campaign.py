"""Static rules on the flags of studies and sweeps."""

import importlib.util
from collections.abc import Iterator
from pathlib import Path

from vecmask.config.campaign import Campaign
from vecmask.config.run_config import RunConfig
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


def values_are_known(campaign: Campaign, config: RunConfig) -> Iterator[Problem]:
    for name, choices in _CHOICES.items():
        if getattr(campaign, name) not in choices:
            yield not_one_of(flag(name), getattr(campaign, name), choices)
    for name, least in _LEAST.items():
        if (value := getattr(campaign, name)) is not None and value < least:
            yield Problem(flag(name), f"{value} is below {least}.", "Raise it.")
    if campaign.n_jobs < 1 and campaign.n_jobs != -1:
        yield Problem("--n-jobs", f"{campaign.n_jobs} is not above 0.", "Raise it, or use -1 for one a core.")


def seeds_are_distinct(campaign: Campaign, config: RunConfig) -> Iterator[Problem]:
    seeds = campaign.seeds
    if len(set(seeds)) < len(seeds):
        yield Problem("--seeds", "has a seed twice, which would count one run as two.", "Give each once.")
    if any(not 0 <= seed <= MAX_SEED for seed in seeds):
        yield Problem("--seeds", f"has a seed outside 0 to {MAX_SEED}.", "Change it.")
    if seeds and config.seed >= 0 and not campaign.optimize_hyperparameters:
        yield Problem("--seeds", "is given together with --seed.", "Keep one.")


def flags_have_their_use(campaign: Campaign, config: RunConfig) -> Iterator[Problem]:
    tuning = campaign.optimize_hyperparameters
    if campaign.confirm and not tuning:
        yield Problem("--confirm", "ranks the best trials of a study.", "Add -optimize.")
    if campaign.seeds and tuning and not campaign.confirm:
        yield Problem("--seeds", "in a study names the seeds of --confirm.", "Add --confirm K, or remove it.")
    if campaign.executor == "ray" and not (tuning or campaign.seeds):
        yield Problem("--executor", "ray runs trials or seeds.", "Add -optimize or --seeds.")
    if campaign.ray_address and campaign.executor != "ray":
        yield Problem("--ray-address", "has no effect without Ray.", "Add --executor ray.")
    if campaign.ray_address and config.trained_agent:
        yield Problem("-i", "names a file that Ray's nodes do not have.", "Use --executor local.")
    if campaign.executor == "ray":
        yield from missing_extra("--executor ray", "ray", "ray")
    if tuning and campaign.optimization_log_path:
        yield from unwritable("--optimization-log-path", Path(campaign.optimization_log_path))


def storage_is_usable(campaign: Campaign, config: RunConfig) -> Iterator[Problem]:
    storage = campaign.storage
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


def campaign_problems(campaign: Campaign, config: RunConfig) -> list[Problem]:
    rules = values_are_known, seeds_are_distinct, flags_have_their_use, storage_is_usable
    return [problem for rule in rules for problem in rule(campaign, config)]
