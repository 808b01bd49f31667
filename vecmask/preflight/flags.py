"""Static rules on the command line's own flags."""

import os
import re
import shutil
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path

from vecmask.config.algorithms import ABLE_TO_SKIP, ALGORITHMS
from vecmask.config.backends import BACKENDS, is_remote
from vecmask.config.run_config import ROLLOUTS, RunConfig
from vecmask.errors import Problem, missing_extra, not_one_of

LEARNERS = ("auto", "stock")
MAX_SEED = 2**32 - 1


def flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def outside_choices(flags: object, **choices: tuple[str, ...]) -> Iterator[Problem]:
    for name, known in choices.items():
        if getattr(flags, name) not in known:
            yield not_one_of(flag(name), getattr(flags, name), known)


def below_minimum(flags: object, **minimums: int) -> Iterator[Problem]:
    for name, least in minimums.items():
        if (value := getattr(flags, name)) is not None and value < least:
            yield Problem(flag(name), f"{value} is below {least}.", "Raise it.")


def choices_are_known(config: RunConfig) -> Iterator[Problem]:
    if config.algo == "her":
        fix = "Use an off-policy algorithm: --algo tqc -params replay_buffer_class:HerReplayBuffer."
        yield Problem("--algo", "her is a replay buffer, not an algorithm.", fix)
    elif config.algo not in ALGORITHMS:
        yield not_one_of("--algo", config.algo, ALGORITHMS)
    yield from outside_choices(config, vec_env=("auto", *BACKENDS), learner=LEARNERS, rollouts=ROLLOUTS)


def numbers_are_in_range(config: RunConfig) -> Iterator[Problem]:
    positive = ["n_workers", "step_timeout", "checkpoint_seconds"]
    for name in positive + (["eval_episodes", "n_eval_envs"] if config.eval_freq > 0 else []):
        if (value := getattr(config, name)) is not None and not value > 0:
            yield Problem(flag(name), f"{value} is not above 0.", "Raise it, or leave the flag out.")
    if config.max_restarts < 0:
        yield Problem("--max-restarts", f"{config.max_restarts} is below 0.", "Use 0 for no restarts.")
    if config.seed > MAX_SEED:
        yield Problem("--seed", f"{config.seed} is too large for NumPy.", f"Use one up to {MAX_SEED}.")


def run_is_named_well(config: RunConfig) -> Iterator[Problem]:
    if config.name is not None and not (config.name.strip() and config.name.isprintable()):
        yield Problem("--name", f"{config.name!r} is not a line of text.", "Give a name, or leave it out.")
    if config.exp_id is not None and not config.resume:
        yield Problem("--exp-id", "names a run to go on with.", "Add --resume.")
    yield from below_minimum(config, exp_id=0)


def worker_flags_need_workers(config: RunConfig) -> Iterator[Problem]:
    for name in ("n_workers", "step_timeout", "max_restarts"):
        if getattr(config, name) and config.vec_env in BACKENDS and not BACKENDS[config.vec_env].has_workers:
            what = f"is about worker processes, and --vec-env {config.vec_env} has none."
            yield Problem(flag(name), what, "Use --vec-env subproc, or leave the flag out.")


def ray_can_be_used(config: RunConfig) -> Iterator[Problem]:
    if is_remote(config.vec_env):
        yield from missing_extra(f"--vec-env {config.vec_env}", "ray", "ray")
        if config.algo in ALGORITHMS and config.algorithm.population:
            what = f"{config.algo} plays its candidates in processes of its own, on this machine."
            yield Problem("--vec-env", what, "Leave the flag out.")


def restarts_need_our_learner(config: RunConfig) -> Iterator[Problem]:
    if config.max_restarts > 0 and config.algo in ALGORITHMS and not config.skips_invalid_rows:
        what = f"a restart leaves a made-up transition, and {config.learner_name} would learn from it."
        fix = f"Use our learner for one of {ABLE_TO_SKIP}, or restart the job with --resume."
        yield Problem("--max-restarts", what, fix)


def stock_learner_exists(config: RunConfig) -> Iterator[Problem]:
    if config.learner == "stock" and config.algo in ALGORITHMS and config.algorithm.stock is None:
        yield Problem("--learner", f"SB3 and sb3-contrib have no {config.algo}.", "Leave the flag out.")


def device_is_known(config: RunConfig) -> Iterator[Problem]:
    if not re.fullmatch(r"auto|cpu(:0)?|(cuda|mps|xpu)(:\d+)?", config.device):
        yield not_one_of("--device", config.device, ("auto", "cpu", "cuda", "cuda:N", "mps", "xpu"))


def device_exists(config: RunConfig) -> Iterator[Problem]:
    """As far as that shows without loading torch. The model check asks torch itself."""
    if misspelt := list(device_is_known(config)):
        yield from misspelt
    elif config.device.startswith("cuda") and metadata.version("torch").endswith("+cpu"):
        what = f"{config.device} needs a GPU, and this torch is built for the CPU alone."
        yield Problem("--device", what, "Use --device cpu, or install torch with CUDA.")


def extras_are_installed(config: RunConfig) -> Iterator[Problem]:
    if config.tensorboard_log:
        yield from missing_extra("-tb", "tensorboard", "track")
    if config.video:
        yield from missing_encoder()
    if config.video and config.eval_freq <= 0:
        yield Problem("--video", "records evaluations, and --eval-freq turns them off.", "Keep one.")
    if config.track:
        yield from missing_extra("--track", "wandb", "track")


def missing_encoder() -> Iterator[Problem]:
    if missing := list(missing_extra("--video", "imageio_ffmpeg", "video")):
        yield from missing
        return
    from imageio_ffmpeg import get_ffmpeg_exe

    try:
        found = shutil.which(get_ffmpeg_exe())
    except RuntimeError:
        found = None
    if found is None:
        fix = "Install it, or set IMAGEIO_FFMPEG_EXE to its path."
        yield Problem("--video", "needs the program ffmpeg, which was not found.", fix)


def unwritable(where: str, folder: Path) -> Iterator[Problem]:
    path = folder.absolute()
    nearest = next(place for place in (path, *path.parents) if os.path.lexists(place))
    if not nearest.is_dir():
        yield Problem(where, f"{nearest} is not a folder.", "Name another place.")
    elif not os.access(nearest, os.W_OK | os.X_OK):
        yield Problem(where, f"{nearest} is not writable.", "Name another folder, or fix its rights.")


def file_can_be_written(where: str, path: Path, suffixes: tuple[str, ...]) -> Iterator[Problem]:
    if path.suffix.lower() not in suffixes or path.is_dir():
        yield Problem(where, f"{path} is not a file that ends in {' or '.join(suffixes)}.", "Name another.")
    yield from unwritable(where, path.parent)


def folders_can_be_written(config: RunConfig) -> Iterator[Problem]:
    yield from unwritable("-f", Path(config.log_folder, config.algo))
    if config.tensorboard_log:
        yield from unwritable("-tb", Path(config.tensorboard_log))


def trained_agent_exists(config: RunConfig) -> Iterator[Problem]:
    if config.trained_agent and not Path(config.trained_agent).is_file():
        fix = "Give a model's .zip. To go on with a run that was stopped, use --resume and no -i."
        yield Problem("-i", f"{config.trained_agent} is not a file.", fix)


def eval_env_kwargs_drop_nothing(config: RunConfig) -> Iterator[Problem]:
    """As in the zoo, they take the place of the training env's arguments, and are not merged into them."""
    if config.eval_env_kwargs and config.eval_freq > 0:
        training = config.hyperparams.get("env_kwargs") or {}
        if dropped := [str(key) for key in training if key not in config.eval_env_kwargs]:
            what = f"replaces env_kwargs, so the evaluation env is made without {', '.join(dropped)}."
            yield Problem("--eval-env-kwargs", what, "Repeat in this flag those that it needs.")


WARNINGS = (eval_env_kwargs_drop_nothing,)

RULES = (
    choices_are_known,
    numbers_are_in_range,
    run_is_named_well,
    worker_flags_need_workers,
    ray_can_be_used,
    restarts_need_our_learner,
    stock_learner_exists,
    device_exists,
    extras_are_installed,
    folders_can_be_written,
    trained_agent_exists,
)
