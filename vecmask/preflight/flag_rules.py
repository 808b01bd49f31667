"""Static rules on the flags: first those of one run, and then those of studies and sweeps.

What a flag takes by itself is in its declaration, in `config/flags.py`. The rules here are about how flags go
together, and about this machine.
"""

import importlib.util
import os
import re
import shutil
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path

from vecmask.config.algorithms import ABLE_TO_SKIP, ALGORITHMS
from vecmask.config.backends import BACKENDS, is_remote
from vecmask.config.flags import Panel, StudyConfig, flags_of, spellings
from vecmask.config.plan import Plan
from vecmask.config.run_config import RunConfig
from vecmask.config.variations import is_fixed_by_model, read_search
from vecmask.errors import Problem, missing_extra, not_one_of

MAX_SEED = 2**32 - 1


def choices_are_known(flags: RunConfig | StudyConfig) -> Iterator[Problem]:
    for name, flag in flags_of(flags).items():
        value = getattr(flags, name)
        if (name, value) == ("algo", "her"):
            fix = "Use an off-policy algorithm: --algo tqc -params replay_buffer_class:HerReplayBuffer."
            yield Problem("--algo", "her is a replay buffer, not an algorithm.", fix, code="not-a-choice")
        elif flag.choices is not None and value not in flag.choices:
            yield not_one_of(spellings(name)[0], value, flag.choices)


def numbers_are_in_range(flags: RunConfig | StudyConfig) -> Iterator[Problem]:
    is_evaluation_off = isinstance(flags, RunConfig) and flags.eval_freq <= 0
    for name, flag in flags_of(flags).items():
        value = getattr(flags, name)
        if value is None or (is_evaluation_off and flag.panel == Panel.EVALUATION):
            continue
        if flag.is_positive and not value > 0:
            fix = "Raise it, or leave the flag out."
            yield Problem(spellings(name)[0], f"{value} is not above 0.", fix, code="invalid-value")
        if flag.minimum is not None:
            yield from below_minimum(flags, **{name: flag.minimum})


def below_minimum(flags: object, **minimums: int) -> Iterator[Problem]:
    for name, least in minimums.items():
        value = getattr(flags, name)
        if value is not None and value < least:
            yield Problem(spellings(name)[0], f"{value} is below {least}.", "Raise it.", code="invalid-value")


def seed_fits_numpy(config: RunConfig) -> Iterator[Problem]:
    if config.seed > MAX_SEED:
        what = f"{config.seed} is too large for NumPy."
        yield Problem("--seed", what, f"Use one up to {MAX_SEED}.", code="invalid-value")


def run_is_named_well(config: RunConfig) -> Iterator[Problem]:
    if config.name is not None and not (config.name.strip() and config.name.isprintable()):
        what = f"{config.name!r} is not a line of text."
        yield Problem("--name", what, "Give a name, or leave it out.", code="invalid-value")
    if config.exp_id is not None and not config.resume:
        yield Problem("--exp-id", "names a run to go on with.", "Add --resume.", code="no-effect")


def worker_flags_need_workers(config: RunConfig) -> Iterator[Problem]:
    if config.vec_env not in BACKENDS or BACKENDS[config.vec_env].has_workers:
        return
    for name, flag in flags_of(config).items():
        if flag.needs_workers and getattr(config, name):
            what = f"is about worker processes, and --vec-env {config.vec_env} has none."
            fix = "Use --vec-env subproc, or leave the flag out."
            yield Problem(spellings(name)[0], what, fix, code="no-effect")


def ray_can_be_used(config: RunConfig) -> Iterator[Problem]:
    if is_remote(config.vec_env):
        yield from missing_extra(f"--vec-env {config.vec_env}", "ray", "ray")
        if config.algo in ALGORITHMS and config.algorithm.population:
            what = f"{config.algo} plays its candidates in processes of its own, on this machine."
            yield Problem("--vec-env", what, "Leave the flag out.", code="conflict")


def restarts_can_be_made(config: RunConfig) -> Iterator[Problem]:
    if config.max_restarts < 0:
        what = f"{config.max_restarts} is below 0."
        yield Problem("--max-restarts", what, "Use 0 for no restarts.", code="invalid-value")
    if config.max_restarts > 0 and config.algo in ALGORITHMS and not config.skips_invalid_rows:
        what = f"a restart leaves a made-up transition, and {config.learner_name} would learn from it."
        fix = f"Use our learner for one of {ABLE_TO_SKIP}, or restart the job with --resume."
        yield Problem("--max-restarts", what, fix, code="conflict")


def stock_learner_exists(config: RunConfig) -> Iterator[Problem]:
    if config.learner == "stock" and config.algo in ALGORITHMS and config.algorithm.stock is None:
        what = f"SB3 and sb3-contrib have no {config.algo}."
        yield Problem("--learner", what, "Leave the flag out.", code="conflict")


def device_is_known(config: RunConfig) -> Iterator[Problem]:
    if not re.fullmatch(r"auto|cpu(:0)?|(cuda|mps|xpu)(:\d+)?", config.device):
        yield not_one_of("--device", config.device, ("auto", "cpu", "cuda", "cuda:N", "mps", "xpu"))


def device_exists(config: RunConfig) -> Iterator[Problem]:
    """This goes as far as it can without loading torch. The model check asks torch itself."""
    misspelt = list(device_is_known(config))
    if misspelt:
        yield from misspelt
    elif config.device.startswith("cuda") and metadata.version("torch").endswith("+cpu"):
        what = f"{config.device} needs a GPU, and this torch is built for the CPU alone."
        fix = "Use --device cpu, or install torch with CUDA."
        yield Problem("--device", what, fix, code="no-such-device")


def extras_are_installed(config: RunConfig) -> Iterator[Problem]:
    if config.tensorboard_log:
        yield from missing_extra("-tb", "tensorboard", "track")
    if config.video:
        yield from missing_encoder()
    if config.video and config.eval_freq <= 0:
        what = "records evaluations, and --eval-freq turns them off."
        yield Problem("--video", what, "Keep one.", code="conflict")
    if config.track:
        yield from missing_extra("--track", "wandb", "track")


def missing_encoder() -> Iterator[Problem]:
    missing = list(missing_extra("--video", "imageio_ffmpeg", "video"))
    if missing:
        yield from missing
        return
    from imageio_ffmpeg import get_ffmpeg_exe

    try:
        program = shutil.which(get_ffmpeg_exe())
    except RuntimeError:
        program = None
    if program is None:
        fix = "Install it, or set IMAGEIO_FFMPEG_EXE to its path."
        yield Problem("--video", "needs the program ffmpeg, which was not found.", fix, code="missing-extra")


def unwritable(where: str, folder: Path) -> Iterator[Problem]:
    path = folder.absolute()
    nearest = next(place for place in (path, *path.parents) if os.path.lexists(place))
    if not nearest.is_dir():
        yield Problem(where, f"{nearest} is not a folder.", "Name another place.", code="not-writable")
    elif not os.access(nearest, os.W_OK | os.X_OK):
        fix = "Name another folder, or fix its rights."
        yield Problem(where, f"{nearest} is not writable.", fix, code="not-writable")


def file_can_be_written(where: str, path: Path, suffixes: tuple[str, ...]) -> Iterator[Problem]:
    if path.suffix.lower() not in suffixes or path.is_dir():
        what = f"{path} is not a file that ends in {' or '.join(suffixes)}."
        yield Problem(where, what, "Name another.", code="wrong-suffix")
    yield from unwritable(where, path.parent)


def folders_can_be_written(config: RunConfig) -> Iterator[Problem]:
    yield from unwritable("-f", Path(config.log_folder, config.algo))
    if config.tensorboard_log:
        yield from unwritable("-tb", Path(config.tensorboard_log))


def trained_agent_exists(config: RunConfig) -> Iterator[Problem]:
    if config.trained_agent and not Path(config.trained_agent).is_file():
        fix = "Give a model's .zip. To go on with a run that was stopped, use --resume and no -i."
        yield Problem("-i", f"{config.trained_agent} is not a file.", fix, code="no-such-file")


def eval_env_kwargs_drop_nothing(config: RunConfig) -> Iterator[Problem]:
    """As in the zoo, they take the place of the training env's arguments, and are not merged into them."""
    if not config.eval_env_kwargs or config.eval_freq <= 0:
        return
    dropped = [str(key) for key in config.params.env_kwargs if key not in config.eval_env_kwargs]
    if dropped:
        what = f"replaces env_kwargs, so the evaluation env is made without {', '.join(dropped)}."
        fix = "Repeat in this flag those that it needs."
        yield Problem("--eval-env-kwargs", what, fix, code="dropped-arguments")


RULES = (
    choices_are_known,
    numbers_are_in_range,
    seed_fits_numpy,
    run_is_named_well,
    worker_flags_need_workers,
    ray_can_be_used,
    restarts_can_be_made,
    stock_learner_exists,
    device_exists,
    extras_are_installed,
    folders_can_be_written,
    trained_agent_exists,
)
WARNINGS = (eval_env_kwargs_drop_nothing,)


def study_problems(study: StudyConfig, config: RunConfig) -> list[Problem]:
    """Return what is wrong with the flags that make many runs."""
    return [
        *choices_are_known(study),
        *numbers_are_in_range(study),
        *_jobs_can_be_counted(study),
        *_seeds_are_distinct(study, config),
        *_study_flags_take_effect(study, config),
        *_executor_can_be_used(study, config),
        *_gpus_can_be_reserved(study, config),
        *_storage_is_usable(study),
        *_search_takes_effect(study, config),
    ]


def _jobs_can_be_counted(study: StudyConfig) -> Iterator[Problem]:
    if study.n_jobs < 1 and study.n_jobs != -1:
        fix = "Raise it, or use -1 for one a core."
        yield Problem("--n-jobs", f"{study.n_jobs} is not above 0.", fix, code="invalid-value")


def _seeds_are_distinct(study: StudyConfig, config: RunConfig) -> Iterator[Problem]:
    seeds = study.seeds
    if len(set(seeds)) < len(seeds):
        what = "has a seed twice, which would count one run as two."
        yield Problem("--seeds", what, "Give each once.", code="given-twice")
    if any(not 0 <= seed <= MAX_SEED for seed in seeds):
        yield Problem("--seeds", f"has a seed outside 0 to {MAX_SEED}.", "Change it.", code="invalid-value")
    if study.is_sweep and seeds and config.seed >= 0:
        yield Problem("--seeds", "is given together with --seed.", "Keep one.", code="conflict")


def _study_flags_take_effect(study: StudyConfig, config: RunConfig) -> Iterator[Problem]:
    tuning = study.optimize_hyperparameters
    if study.confirm and not tuning:
        yield Problem("--confirm", "ranks the best trials of a study.", "Add -optimize.", code="no-effect")
    if study.trial_seeds > 1 and not tuning:
        fix = "Add -optimize, or give --seeds for a run on each."
        yield Problem("--trial-seeds", "is for the trials of a study.", fix, code="no-effect")
    if study.seeds and tuning and not study.confirm:
        fix = "Add --confirm K, or remove it. --trial-seeds N trains each trial on N seeds."
        yield Problem("--seeds", "in a study names the seeds of --confirm.", fix, code="no-effect")
    if study.grid and tuning:
        fix = "In a study, list the values in search."
        yield Problem("--grid", "is given together with -optimize.", fix, code="conflict")
    if config.name and tuning:
        yield Problem("--name", "is given together with --study-name.", "Keep one.", code="conflict")
    if config.exp_id is not None and study.runs_jobs:
        yield Problem("--exp-id", "names one run, and this command has many.", "Use --name.", code="conflict")
    if tuning and study.optimization_log_path:
        yield from unwritable("--optimization-log-path", Path(study.optimization_log_path))


def _executor_can_be_used(study: StudyConfig, config: RunConfig) -> Iterator[Problem]:
    if study.executor != "ray":
        if study.ray_address and not is_remote(config.vec_env):
            fix = "Add --executor ray, or --vec-env ray."
            yield Problem("--ray-address", "has no effect without Ray.", fix, code="no-effect")
        return
    if not study.runs_jobs:
        fix = "Add -optimize, --seeds or --grid."
        yield Problem("--executor", "ray runs trials or seeds.", fix, code="no-effect")
    if study.ray_address and config.trained_agent:
        what = "names a file that Ray's nodes do not have."
        yield Problem("-i", what, "Use --executor local.", code="conflict")
    yield from missing_extra("--executor ray", "ray", "ray")


def _gpus_can_be_reserved(study: StudyConfig, config: RunConfig) -> Iterator[Problem]:
    kind, _, index = config.device.partition(":")
    if study.executor == "ray":
        misspelt = list(device_is_known(config))  # The driver's own preflight may be on the CPU.
        yield from misspelt
        if not misspelt and int(index or 0) > 0:
            what = f"{config.device} cannot be chosen: Ray picks each job's GPU, and shows it no other."
            fix = f"Use --device {kind}. To leave GPUs out, set CUDA_VISIBLE_DEVICES where Ray is started."
            yield Problem("--device", what, fix, code="conflict")

    share = study.gpus_per_job
    if share is None:
        return
    if not 0.001 <= share <= 1:
        fix = "A job uses one GPU at most. With 0.25, four jobs share each."
        yield Problem("--gpus-per-job", f"{share:g} is outside 0.001 to 1.", fix, code="invalid-value")
    elif study.executor != "ray":
        fix = "Add --executor ray, or remove it."
        yield Problem("--gpus-per-job", "is what a job asks Ray for.", fix, code="no-effect")
    elif kind in ("cpu", "mps"):
        what = f"has no effect with --device {config.device}."
        yield Problem("--gpus-per-job", what, "Remove one.", code="no-effect")


def _storage_is_usable(study: StudyConfig) -> Iterator[Problem]:
    storage = study.storage
    if not storage or (storage.endswith(".log") and "://" not in storage):
        return
    scheme, is_url, rest = storage.partition("://")
    if not is_url:
        fix = "Write sqlite:///study.db, postgresql://user@host/database, or a journal file: study.log."
        yield Problem("--storage", "is neither a database's URL nor a .log file.", fix, code="bad-storage")
    elif scheme.startswith("sqlite") and rest in ("", "/:memory:"):
        fix = "Name a file: sqlite:///study.db."
        yield Problem("--storage", "would be lost with this process.", fix, code="bad-storage")
    elif not scheme.startswith("sqlite") and rest.count("@") > 1:
        yield Problem("--storage", "has an @ in its password.", "Write it as %40.", code="bad-storage")
    elif scheme.startswith("postgres") and not importlib.util.find_spec("psycopg2"):
        yield from missing_extra("--storage", "psycopg", "postgres")


def _search_takes_effect(study: StudyConfig, config: RunConfig) -> Iterator[Problem]:
    if not (study.optimize_hyperparameters and config.trained_agent):
        return
    from vecmask.preflight.stages import look_up  # The stages import this module.

    report = look_up(config)
    if report.problems:
        return
    fixed = [path for path in read_search(report.config).dimensions if is_fixed_by_model(config, path)]
    if fixed:
        what = f"search: {', '.join(fixed)} cannot be searched: with -i the saved files decide it."
        fix = "Remove it from search, or leave out -i."
        yield Problem(report.config.where("search"), what, fix, code="not-searchable")


def jobs_have_an_env_each(plan: Plan, study: StudyConfig) -> Iterator[Problem]:
    if plan.lives_alone and study.runs_jobs and study.n_jobs != 1:
        what = f"only one instance of {plan.config.env} can live at a time."
        fix = "Leave the flag out, or give each its own port or folder by rank_kwarg."
        yield Problem("--n-jobs", what, fix, code="lives-alone")
