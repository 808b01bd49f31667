"""Static rules on the flags of studies and sweeps."""

import importlib.util
from collections.abc import Iterator
from pathlib import Path

from vecmask.config.backends import is_remote
from vecmask.config.plan import Plan
from vecmask.config.run_config import RunConfig
from vecmask.config.search import is_fixed_by_model, read_search
from vecmask.config.study_config import StudyConfig
from vecmask.errors import Problem, missing_extra
from vecmask.preflight.flags import MAX_SEED, below_minimum, device_is_known, outside_choices, unwritable
from vecmask.preflight.stages import look_up


def values_are_known(study: StudyConfig, config: RunConfig) -> Iterator[Problem]:
    yield from outside_choices(study, sampler=("tpe", "random", "auto"), pruner=("median", "halving", "none"))
    yield from outside_choices(study, executor=("local", "ray"))
    yield from below_minimum(study, n_trials=1, max_total_trials=1, n_evaluations=1)
    yield from below_minimum(study, n_startup_trials=0, confirm=0, trial_id=0)
    if study.n_jobs < 1 and study.n_jobs != -1:
        yield Problem("--n-jobs", f"{study.n_jobs} is not above 0.", "Raise it, or use -1 for one a core.")


def seeds_are_distinct(study: StudyConfig, config: RunConfig) -> Iterator[Problem]:
    seeds = study.seeds
    if len(set(seeds)) < len(seeds):
        yield Problem("--seeds", "has a seed twice, which would count one run as two.", "Give each once.")
    if any(not 0 <= seed <= MAX_SEED for seed in seeds):
        yield Problem("--seeds", f"has a seed outside 0 to {MAX_SEED}.", "Change it.")
    if study.is_sweep and seeds and config.seed >= 0:
        yield Problem("--seeds", "is given together with --seed.", "Keep one.")


def flags_take_effect(study: StudyConfig, config: RunConfig) -> Iterator[Problem]:
    tuning = study.optimize_hyperparameters
    if study.confirm and not tuning:
        yield Problem("--confirm", "ranks the best trials of a study.", "Add -optimize.")
    if study.seeds and tuning and not study.confirm:
        yield Problem("--seeds", "in a study names the seeds of --confirm.", "Add --confirm K, or remove it.")
    if study.grid and tuning:
        yield Problem("--grid", "is given together with -optimize.", "In a study, list the values in search.")
    if config.name and tuning:
        yield Problem("--name", "is given together with --study-name.", "Keep one.")
    if config.exp_id is not None and study.runs_jobs:
        yield Problem("--exp-id", "names one run, and this command has many.", "Use --name.")
    if study.executor == "ray" and not study.runs_jobs:
        yield Problem("--executor", "ray runs trials or seeds.", "Add -optimize, --seeds or --grid.")
    if study.ray_address and study.executor != "ray" and not is_remote(config.vec_env):
        yield Problem("--ray-address", "has no effect without Ray.", "Add --executor ray, or --vec-env ray.")
    if study.ray_address and study.executor == "ray" and config.trained_agent:
        yield Problem("-i", "names a file that Ray's nodes do not have.", "Use --executor local.")
    if study.executor == "ray":
        yield from missing_extra("--executor ray", "ray", "ray")
    if tuning and study.optimization_log_path:
        yield from unwritable("--optimization-log-path", Path(study.optimization_log_path))


def gpus_can_be_reserved(study: StudyConfig, config: RunConfig) -> Iterator[Problem]:
    on_ray, share, (kind, _, index) = (
        study.executor == "ray",
        study.gpus_per_job,
        config.device.partition(":"),
    )
    if on_ray and (misspelt := list(device_is_known(config))):
        yield from misspelt  # The driver's own preflight may be on the CPU.
    elif on_ray and int(index or 0):
        what = f"{config.device} cannot be chosen: Ray picks each job's GPU, and shows it no other."
        fix = f"Use --device {kind}. To leave GPUs out, set CUDA_VISIBLE_DEVICES where Ray is started."
        yield Problem("--device", what, fix)
    if share is None:
        return
    if not 0.001 <= share <= 1:
        fix = "A job uses one GPU at most. With 0.25, four jobs share each."
        yield Problem("--gpus-per-job", f"{share:g} is outside 0.001 to 1.", fix)
    elif not on_ray:
        yield Problem("--gpus-per-job", "is what a job asks Ray for.", "Add --executor ray, or remove it.")
    elif kind in ("cpu", "mps"):
        yield Problem("--gpus-per-job", f"has no effect with --device {config.device}.", "Remove one.")


def storage_is_usable(study: StudyConfig, config: RunConfig) -> Iterator[Problem]:
    storage = study.storage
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


def search_takes_effect(study: StudyConfig, config: RunConfig) -> Iterator[Problem]:
    if not (study.optimize_hyperparameters and config.trained_agent) or (found := look_up(config)).problems:
        return
    if fixed := [path for path in read_search(found.config).dimensions if is_fixed_by_model(config, path)]:
        what = f"search: {', '.join(fixed)} cannot be searched: with -i the saved files decide it."
        yield Problem(found.config.where("search"), what, "Remove it from search, or leave out -i.")


def jobs_have_an_env_each(plan: Plan, study: StudyConfig) -> Iterator[Problem]:
    if plan.lives_alone and study.runs_jobs and study.n_jobs != 1:
        what = f"only one instance of {plan.config.env} can live at a time."
        yield Problem(
            "--n-jobs", what, "Leave the flag out, or give each its own port or folder by rank_kwarg."
        )


def study_problems(study: StudyConfig, config: RunConfig) -> list[Problem]:
    rules = (
        values_are_known,
        seeds_are_distinct,
        flags_take_effect,
        gpus_can_be_reserved,
        storage_is_usable,
        search_takes_effect,
    )
    return [problem for rule in rules for problem in rule(study, config)]
