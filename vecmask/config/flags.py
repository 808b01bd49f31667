"""The flags of `vecmask train`, each declared once.

The command's options, the keywords of `vecmask.train`, the checks of their ranges and the manual's table all
follow from these fields. This module imports nothing heavy, so that `--help` is quick.
"""

from collections import ChainMap
from collections.abc import Collection, Mapping
from dataclasses import KW_ONLY, Field, dataclass, field, fields
from enum import StrEnum
from typing import Any

from vecmask.config.algorithms import ALGORITHMS
from vecmask.config.backends import BACKENDS

CHECKPOINT_SECONDS = 180.0
ROLLOUTS = ("auto", "workers", "lockstep")

_VEC_ENVS = ChainMap[str, Any](BACKENDS, {"auto": None})  # A view, since a program may add a backend.


@dataclass(frozen=True)
class Flag:
    """What a field says of its flag, beside its name, its type and its default.

    :param panel: its heading in `--help` and in the manual
    :param names: its spellings, if they are more than the field's name with dashes
    :param see: where the manual says more
    :param choices: the values that it takes, if they can be listed
    :param minimum: the least value that it takes
    :param is_positive: it takes only values above 0
    :param is_path: a relative one starts from the folder that the command was given in
    :param needs_workers: it has no effect on a backend without worker processes
    :param may_be_left_open: unless it is given, the entry or the Plan chooses, and not the default
    :param is_secret: it may hold a password, so no `repr` shows it
    :param is_keyword: `vecmask.train` takes it too
    """

    panel: "Panel"
    help: str
    names: tuple[str, ...] = ()
    metavar: str = ""
    see: str = ""
    choices: Collection[str] | None = None
    minimum: int | None = None
    is_positive: bool = False
    is_path: bool = False
    needs_workers: bool = False
    may_be_left_open: bool = False
    is_secret: bool = False
    is_keyword: bool = True

    @property
    def description(self) -> str:
        """Its help, and then its choices."""
        if self.choices is None:
            return self.help
        return f"{self.help} One of {', '.join(self.choices)}."


class Panel(StrEnum):
    """The headings under which flags are listed, in their order."""

    WHAT = "What to train"
    PREFLIGHT = "Preflight"
    COMPUTE = "Envs, workers and devices"
    EVALUATION = "Evaluation"
    SAVING = "Saving and resuming"
    LOGGING = "Logging"
    TUNING = "Tuning"
    MANY = "Many runs, jobs and machines"

    def flag(self, default: Any, help: str, *names: str, **details: Any) -> Any:
        """Return the dataclass field of a flag under this heading. `details` are those of `Flag`."""
        flag = Flag(self, help, names, **details)
        if default == {}:
            return field(default_factory=dict, metadata={"flag": flag})
        return field(default=default, repr=not flag.is_secret, metadata={"flag": flag})


@dataclass(frozen=True)
class RunFlags:
    """The flags that describe one run, under the zoo's names. A `RunConfig` has them all."""

    algo: str = Panel.WHAT.flag("ppo", "The algorithm.", choices=ALGORITHMS, see="algorithms.md")
    env: str = Panel.WHAT.flag(
        "CartPole-v1", "A Gymnasium, EnvPool or PettingZoo id, or my_pkg.envs:Shop.", metavar="ID"
    )
    _: KW_ONLY
    conf_file: str | None = Panel.WHAT.flag(
        None,
        "A YAML file, .py file or module of entries.",
        "-conf",
        "--conf-file",
        metavar="FILE",
        see="configuration.md",
    )
    gym_packages: tuple[str, ...] = Panel.WHAT.flag((), "Modules that register envs.", metavar="MODULE...")
    seed: int = Panel.WHAT.flag(-1, "If it is negative, one is drawn and recorded.")

    vec_env: str = Panel.COMPUTE.flag("auto", "The backend.", choices=_VEC_ENVS, see="backends.md")
    n_workers: int | None = Panel.COMPUTE.flag(
        None, "Worker processes. By default, from the cores.", is_positive=True, needs_workers=True
    )
    step_timeout: float | None = Panel.COMPUTE.flag(
        None,
        "A worker has hung after this long.",
        metavar="S",
        is_positive=True,
        needs_workers=True,
        see="backends.md#when-a-worker-fails",
    )
    max_restarts: int = Panel.COMPUTE.flag(
        0, "How often a failed worker is rebuilt.", needs_workers=True, see="backends.md#when-a-worker-fails"
    )
    rollouts: str = Panel.COMPUTE.flag(
        "auto", "Who picks PPO's actions.", choices=ROLLOUTS, see="backends.md#rollouts-in-the-workers"
    )
    learner: str = Panel.COMPUTE.flag("auto", "stock runs SB3's own class.", choices=("auto", "stock"))
    device: str = Panel.COMPUTE.flag("auto", "auto, cpu, cuda... auto keeps a fused MLP on the CPU.")
    num_threads: int = Panel.COMPUTE.flag(-1, "The learner's threads. -1: by the net's size.")

    eval_freq: int = Panel.EVALUATION.flag(
        25_000, "Steps between the evaluations that pick the best model. -1: none.", see="evaluation.md"
    )
    eval_episodes: int = Panel.EVALUATION.flag(
        5, "Episodes in each, in place of the entry's.", is_positive=True, may_be_left_open=True
    )
    n_eval_envs: int = Panel.EVALUATION.flag(
        1, "Envs that play them. If not given, one a worker.", is_positive=True, may_be_left_open=True
    )
    eval_env_kwargs: Mapping[str, Any] | None = Panel.EVALUATION.flag(
        None, "Their arguments. As in the zoo they replace training's; a warning names any that are dropped."
    )
    video: bool = Panel.EVALUATION.flag(False, "Record an episode of each, in videos/.")

    log_folder: str = Panel.SAVING.flag(
        "logs", "Where runs are kept.", "-f", "--log-folder", metavar="DIR", is_path=True, see="run-format.md"
    )
    name: str | None = Panel.SAVING.flag(
        None, "The run's name, in listings and reports. With -optimize, the study's."
    )
    resume: bool = Panel.SAVING.flag(
        False,
        "Go on with that run or the newest unfinished one, or start it.",
        see="run-format.md#which-run-is-resumed",
    )
    accept_changes: bool = Panel.SAVING.flag(
        False,
        "Go on with a run or a study although its env has been edited since.",
        see="run-format.md#the-same-experiment",
    )
    exp_id: int | None = Panel.SAVING.flag(None, "With --resume, the run's number. 0: the latest.", minimum=0)
    checkpoint_seconds: float = Panel.SAVING.flag(
        CHECKPOINT_SECONDS,
        "Time between rolling checkpoints.",
        metavar="S",
        is_positive=True,
        see="run-format.md#stopping-and-resuming",
    )
    save_freq: int = Panel.SAVING.flag(-1, "Steps between checkpoints that are kept. -1: none.")
    save_replay_buffer: bool = Panel.SAVING.flag(False, "Save the replay buffer too.")
    trained_agent: str = Panel.SAVING.flag(
        "", "Start a new run from this model.", "-i", "--trained-agent", metavar="ZIP", is_path=True
    )
    truncate_last_trajectory: bool = Panel.SAVING.flag(True, "With -i and HER, end open episodes.")
    uuid: bool = Panel.SAVING.flag(False, "Add a unique id to the folder's name.", "-uuid", "--uuid")

    verbose: int = Panel.LOGGING.flag(1, "0: quiet. 1: progress. 2: SB3's tables too.")
    log_interval: int = Panel.LOGGING.flag(-1, "Show SB3's table this often. -2: log nothing.")
    tensorboard_log: str = Panel.LOGGING.flag(
        "", "TensorBoard's folder.", "-tb", "--tensorboard-log", metavar="DIR", is_path=True
    )
    track: bool = Panel.LOGGING.flag(False, "Log to Weights & Biases.")
    wandb_project_name: str = Panel.LOGGING.flag("sb3", "Its project.")
    wandb_entity: str | None = Panel.LOGGING.flag(None, "Its team.")
    wandb_group: str | None = Panel.LOGGING.flag(None, "Its group.")
    wandb_tags: tuple[str, ...] = Panel.LOGGING.flag(
        (), "Its tags.", "-tags", "--wandb-tags", metavar="TAG..."
    )

    ray_address: str | None = Panel.MANY.flag(
        None,
        "The cluster for --executor ray and --vec-env ray. By default, a local Ray.",
        metavar="HOST:PORT",
        see="cluster.md",
    )


@dataclass(frozen=True)
class StudyConfig:
    """The flags that make many runs of one command: a study, or a sweep over seeds and settings.

    No job gets them, since `storage` may hold a password.
    """

    optimize_hyperparameters: bool = Panel.TUNING.flag(
        False, "Search for good settings.", "-optimize", "--optimize-hyperparameters", see="tuning.md"
    )
    n_trials: int = Panel.TUNING.flag(500, "Trials that this command runs.", minimum=1)
    max_total_trials: int | None = Panel.TUNING.flag(
        None, "In its place, the study's trials over all commands.", minimum=1
    )
    trial_seeds: int = Panel.TUNING.flag(
        1, "Score a trial by its mean over this many seeds.", minimum=1, see="tuning.md#picking-a-true-winner"
    )
    confirm: int = Panel.TUNING.flag(0, "Retrain this many of the best on fresh seeds.", minimum=0)
    sampler: str = Panel.TUNING.flag("tpe", "What draws the settings.", choices=("tpe", "random", "auto"))
    pruner: str = Panel.TUNING.flag("median", "What ends poor trials.", choices=("median", "halving", "none"))
    n_startup_trials: int = Panel.TUNING.flag(10, "Random, unpruned trials to begin with.", minimum=0)
    n_evaluations: int | None = Panel.TUNING.flag(
        None, "For each trial. By default, one in 100k steps.", minimum=1
    )
    storage: str | None = Panel.TUNING.flag(
        None, "A database's URL or a .log file. By default, SQLite.", metavar="URL", is_secret=True
    )
    study_name: str | None = Panel.TUNING.flag(None, "A study to start or go on with.")
    trial_id: int | None = Panel.TUNING.flag(None, "Take this trial's settings.", minimum=0)
    optimization_log_path: str | None = Panel.TUNING.flag(
        None, "Keep each trial's files here.", metavar="DIR"
    )
    no_optim_plots: bool = Panel.TUNING.flag(False, "Write no plots.")

    seeds: tuple[int, ...] = Panel.MANY.flag(
        (), "One run for each seed.", metavar="N...", see="tuning.md#seeds"
    )
    grid: Mapping[str, Any] = Panel.MANY.flag(
        {}, "One run for each combination: gamma:[0.9,0.99].", metavar="KEY:[A,B]...", see="tuning.md#grids"
    )
    n_jobs: int = Panel.MANY.flag(1, "Trials or seeds at a time. -1: one a core.")
    executor: str = Panel.MANY.flag("local", "Where they run.", choices=("local", "ray"), see="cluster.md")
    gpus_per_job: float | None = Panel.MANY.flag(
        None,
        "On Ray, the share of a GPU for a job that uses one. By default, 1.",
        metavar="SHARE",
        see="cluster.md#gpus",
    )

    ray_address: str | None = None
    """The run's flag, which the executor obeys too."""

    @property
    def runs_jobs(self) -> bool:
        return self.optimize_hyperparameters or self.is_sweep

    @property
    def is_sweep(self) -> bool:
        """In a study, `seeds` are those of `--confirm`."""
        return bool(self.seeds or self.grid) and not self.optimize_hyperparameters

    def evaluations_in(self, n_timesteps: int) -> int:
        return self.n_evaluations or max(1, n_timesteps // 100_000)


@dataclass(frozen=True)
class CommandFlags:
    """The flags that no run keeps as such: three become settings, and the others steer the command itself."""

    n_timesteps: int = Panel.WHAT.flag(-1, "Steps, in place of the entry's.", "-n", "--n-timesteps")
    params: Mapping[str, Any] = Panel.WHAT.flag(
        {}, "Change settings: n_envs:4 gamma:0.9.", "-params", "--hyperparams", see="reference.md#settings"
    )
    env_kwargs: Mapping[str, Any] = Panel.WHAT.flag({}, "Arguments of the env.")

    dry_run: bool = Panel.PREFLIGHT.flag(
        False, "Check and print the plan; write nothing.", see="configuration.md#preflight"
    )
    strict: bool = Panel.PREFLIGHT.flag(False, "Treat repairs and warnings as errors.")
    as_json: bool = Panel.PREFLIGHT.flag(
        False, "Print preflight's report as JSON, alone on stdout.", "--json", is_keyword=False
    )
    progress: bool = Panel.LOGGING.flag(False, "Show progress even with --verbose 0.", "-P", "--progress")


def flags_of(*holders: Any) -> dict[str, Flag]:
    """Return the flags that these dataclasses, or their instances, declare, by the names of their fields."""
    return {name: member.metadata["flag"] for name, member in _flag_fields(*holders).items()}


def _flag_fields(*holders: Any) -> dict[str, Field[Any]]:
    members = [member for holder in holders for member in fields(holder) if "flag" in member.metadata]
    members.sort(key=lambda member: list(Panel).index(member.metadata["flag"].panel))
    return {member.name: member for member in members}


FIELDS = _flag_fields(RunFlags, CommandFlags, StudyConfig)
"""The field of every flag, with its type and its default, in the order of `--help`."""
FLAGS = flags_of(RunFlags, CommandFlags, StudyConfig)
PATH_FLAGS = tuple(name for name, flag in FLAGS.items() if flag.is_path)


def spellings(name: str) -> tuple[str, ...]:
    """Return how a field's flag is typed. Messages use the first spelling."""
    if name in FLAGS and FLAGS[name].names:
        return FLAGS[name].names
    return (f"--{name.replace('_', '-')}",)
