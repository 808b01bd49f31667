"""The flags of `vecmask train`. They import nothing heavy, so that `--help` is quick."""

# ruff: noqa: B008 (typer reads each flag from its default)

from vecmask.cli.options import PAIRS, TRUTH, WHOLE, Untyped, panel
from vecmask.config.algorithms import ALGORITHMS
from vecmask.config.backends import BACKENDS

what = panel("What to train")
check = panel("Preflight")
compute = panel("Envs, workers and devices")
evaluation = panel("Evaluation")
save = panel("Saving and resuming")
log = panel("Logging")
tune = panel("Tuning")
many = panel("Many runs, jobs and machines")


def train(
    algo: str = what("ppo", f"One of {', '.join(ALGORITHMS)}.", metavar="NAME"),
    env: str = what("CartPole-v1", "A Gymnasium or PettingZoo id, or my_pkg.envs:Shop.", metavar="ID"),
    n_timesteps: int = what(-1, "Steps, in place of the entry's.", "-n", "--n-timesteps"),
    hyperparams: list[str] | None = what(
        None, "Change settings: n_envs:4 gamma:0.9.", "-params", "--hyperparams", **PAIRS
    ),
    conf_file: str | None = what(
        None, "A YAML file, .py file or module of entries.", "-conf", "--conf-file", metavar="FILE"
    ),
    env_kwargs: list[str] | None = what(None, "Arguments of the env.", **PAIRS),
    gym_packages: list[str] | None = what(None, "Modules that register envs.", metavar="MODULE..."),
    seed: int = what(-1, "A negative one is drawn at random."),
    dry_run: bool = check(False, "Check and print the plan; write nothing.", "--dry-run"),
    strict: bool = check(False, "Treat repairs and warnings as errors.", "--strict"),
    as_json: bool = check(False, "Print preflight's report as JSON, alone on stdout.", "--json"),
    vec_env: str = compute("auto", f"One of auto, {', '.join(BACKENDS)}.", metavar="NAME"),
    n_workers: int | None = compute(None, "Worker processes. By default, from the cores.", **WHOLE),
    step_timeout: float | None = compute(None, "A worker has hung after this long.", metavar="S"),
    max_restarts: int = compute(0, "How often a failed worker is rebuilt."),
    rollouts: str = compute("auto", "Who picks actions: auto, workers or lockstep.", metavar="NAME"),
    learner: str = compute("auto", "auto, or stock for SB3's own class.", metavar="NAME"),
    device: str = compute("auto", "auto, cpu, cuda...", metavar="NAME"),
    num_threads: int = compute(-1, "The learner's threads. -1: by the net's size."),
    eval_freq: int = evaluation(25_000, "Steps between evaluations. -1: none."),
    eval_episodes: int = evaluation(Untyped(5), "Episodes in each, in place of the entry's."),
    n_eval_envs: int = evaluation(Untyped(1), "Envs that play them. If not given, one a worker."),
    eval_env_kwargs: list[str] | None = evaluation(None, "Their arguments, if not training's.", **PAIRS),
    video: bool = evaluation(False, "Record an episode of each, in videos/.", "--video"),
    log_folder: str = save("logs", "Where runs are kept.", "-f", "--log-folder", metavar="DIR"),
    name: str | None = save(None, "The run's name, in listings and reports.", "--name", metavar="NAME"),
    resume: bool = save(False, "Go on with that run or the newest unfinished one, or start it.", "--resume"),
    accept_changes: bool = save(False, "Go on although the env has been edited since.", "--accept-changes"),
    exp_id: int | None = save(None, "With --resume, the run's number. 0: the latest.", **WHOLE),
    checkpoint_seconds: float = save(180.0, "Time between rolling checkpoints.", metavar="S"),
    save_freq: int = save(-1, "Steps between checkpoints that are kept. -1: none."),
    save_replay_buffer: bool = save(False, "Save the replay buffer too.", "--save-replay-buffer"),
    trained_agent: str = save("", "Start a new run from this model.", "-i", "--trained-agent", metavar="ZIP"),
    truncate_last_trajectory: str = save("True", "With -i and HER, end open episodes.", **TRUTH),
    uuid: bool = save(False, "Add a unique id to the folder's name.", "-uuid", "--uuid"),
    verbose: int = log(1, "0: quiet. 1: progress. 2: SB3's tables too."),
    progress: bool = log(False, "Show progress even with --verbose 0.", "-P", "--progress"),
    log_interval: int = log(-1, "Show SB3's table this often. -2: log nothing."),
    tensorboard_log: str = log("", "TensorBoard's folder.", "-tb", "--tensorboard-log", metavar="DIR"),
    track: bool = log(False, "Log to Weights & Biases.", "--track"),
    wandb_project_name: str = log("sb3", "Its project.", metavar="NAME"),
    wandb_entity: str | None = log(None, "Its team.", metavar="NAME"),
    wandb_group: str | None = log(None, "Its group.", metavar="NAME"),
    wandb_tags: list[str] | None = log(None, "Its tags.", "-tags", "--wandb-tags", metavar="TAG..."),
    optimize_hyperparameters: bool = tune(
        False, "Search for good settings.", "-optimize", "--optimize-hyperparameters"
    ),
    n_trials: int = tune(500, "Trials that this command runs."),
    max_total_trials: int | None = tune(None, "In its place, the study's trials over all commands.", **WHOLE),
    confirm: int = tune(0, "Retrain this many of the best on fresh seeds."),
    sampler: str = tune("tpe", "tpe, random or auto.", metavar="NAME"),
    pruner: str = tune("median", "median, halving or none.", metavar="NAME"),
    n_startup_trials: int = tune(10, "Random, unpruned trials to begin with."),
    n_evaluations: int | None = tune(None, "For each trial. By default, one in 100k steps.", **WHOLE),
    storage: str | None = tune(None, "A database's URL or a .log file. By default, SQLite.", metavar="URL"),
    study_name: str | None = tune(None, "A study to start or go on with.", metavar="NAME"),
    trial_id: int | None = tune(None, "Take this trial's settings.", **WHOLE),
    optimization_log_path: str | None = tune(None, "Keep each trial's files here.", metavar="DIR"),
    no_optim_plots: bool = tune(False, "Write no plots.", "--no-optim-plots"),
    seeds: list[int] | None = many(None, "One run for each seed.", **WHOLE | {"metavar": "N..."}),
    grid: list[str] | None = many(
        None, "One run for each combination: gamma:[0.9,0.99].", metavar="KEY:[A,B]..."
    ),
    n_jobs: int = many(1, "Trials or seeds at a time. -1: one a core."),
    executor: str = many("local", "local or ray.", metavar="NAME"),
    ray_address: str | None = many(None, "A Ray cluster. By default, a local Ray.", metavar="HOST:PORT"),
    gpus_per_job: float | None = many(
        None, "On Ray, the share of a GPU for a job that uses one.", metavar="SHARE"
    ),
) -> int:
    """Train an agent. Everything is checked before the first step."""
    flags = dict(locals())
    from vecmask.cli.training import run_training

    return run_training(flags)
