"""The flags of `vecmask train`. They import nothing heavy, so that `--help` is quick."""

from typing import Annotated

from vecmask.cli.options import PAIRS, TRUTH, WHOLE, panel
from vecmask.config.algorithms import ALGORITHMS
from vecmask.config.backends import BACKENDS

what = panel("What to train")
check = panel("Preflight")
compute = panel("Envs, workers and devices")
judge = panel("Evaluation")
save = panel("Saving and resuming")
log = panel("Logging")
tune = panel("Tuning")
many = panel("Many seeds, jobs and machines")


def train(
    algo: Annotated[str, what(f"One of {', '.join(ALGORITHMS)}.", metavar="NAME")] = "ppo",
    env: Annotated[
        str, what("A Gymnasium or PettingZoo id, or my_pkg.envs:Shop.", metavar="ID")
    ] = "CartPole-v1",
    n_timesteps: Annotated[int, what("Steps, in place of the entry's.", "-n", "--n-timesteps", **WHOLE)] = -1,
    hyperparams: Annotated[
        list[str] | None, what("Change settings: n_envs:4 gamma:0.9.", "-params", "--hyperparams", **PAIRS)
    ] = None,
    conf_file: Annotated[
        str | None,
        what("A YAML file, .py file or module of entries.", "-conf", "--conf-file", metavar="FILE"),
    ] = None,
    env_kwargs: Annotated[list[str] | None, what("Arguments of the env.", **PAIRS)] = None,
    gym_packages: Annotated[
        list[str] | None, what("Modules that register envs.", metavar="MODULE...")
    ] = None,
    seed: Annotated[int, what("A negative one is drawn at random.", **WHOLE)] = -1,
    dry_run: Annotated[bool, check("Check and print the plan; write nothing.", "--dry-run")] = False,
    strict: Annotated[bool, check("Treat repairs and warnings as errors.", "--strict")] = False,
    as_json: Annotated[bool, check("Print preflight's report as JSON, alone on stdout.", "--json")] = False,
    vec_env: Annotated[str, compute(f"One of auto, {', '.join(BACKENDS)}.", metavar="NAME")] = "auto",
    n_workers: Annotated[
        int | None, compute("Worker processes. By default, from the cores.", **WHOLE)
    ] = None,
    step_timeout: Annotated[float | None, compute("A worker has hung after this long.", metavar="S")] = None,
    max_restarts: Annotated[int, compute("How often a failed worker is rebuilt.", **WHOLE)] = 0,
    learner: Annotated[str, compute("auto, or stock for SB3's own class.", metavar="NAME")] = "auto",
    device: Annotated[str, compute("auto, cpu, cuda...", metavar="NAME")] = "auto",
    num_threads: Annotated[int, compute("The learner's threads. -1: by the net's size.", **WHOLE)] = -1,
    eval_freq: Annotated[int, judge("Steps between evaluations. -1: none.", **WHOLE)] = 25_000,
    eval_episodes: Annotated[int, judge("Episodes in each evaluation.", **WHOLE)] = 5,
    n_eval_envs: Annotated[int, judge("Envs that play them.", **WHOLE)] = 1,
    eval_env_kwargs: Annotated[
        list[str] | None, judge("Their arguments, if not training's.", **PAIRS)
    ] = None,
    video: Annotated[bool, judge("Record an episode of each, in videos/.", "--video")] = False,
    log_folder: Annotated[str, save("Where runs are kept.", "-f", "--log-folder", metavar="DIR")] = "logs",
    resume: Annotated[bool, save("Go on with the newest unfinished run, or start one.", "--resume")] = False,
    checkpoint_seconds: Annotated[float, save("Time between rolling checkpoints.", metavar="S")] = 180.0,
    save_freq: Annotated[int, save("Steps between checkpoints that are kept. -1: none.", **WHOLE)] = -1,
    save_replay_buffer: Annotated[bool, save("Save the replay buffer too.", "--save-replay-buffer")] = False,
    trained_agent: Annotated[
        str, save("Start a new run from this model.", "-i", "--trained-agent", metavar="ZIP")
    ] = "",
    truncate_last_trajectory: Annotated[str, save("With -i and HER, end open episodes.", **TRUTH)] = "True",
    uuid: Annotated[bool, save("Add a unique id to the folder's name.", "-uuid", "--uuid")] = False,
    verbose: Annotated[int, log("0: quiet. 1: progress. 2: SB3's tables too.", **WHOLE)] = 1,
    progress: Annotated[bool, log("Show progress even with --verbose 0.", "-P", "--progress")] = False,
    log_interval: Annotated[int, log("Show SB3's table this often. -2: log nothing.", **WHOLE)] = -1,
    tensorboard_log: Annotated[
        str, log("TensorBoard's folder.", "-tb", "--tensorboard-log", metavar="DIR")
    ] = "",
    track: Annotated[bool, log("Log to Weights & Biases.", "--track")] = False,
    wandb_project_name: Annotated[str, log("Its project.", metavar="NAME")] = "sb3",
    wandb_entity: Annotated[str | None, log("Its team.", metavar="NAME")] = None,
    wandb_group: Annotated[str | None, log("Its group.", metavar="NAME")] = None,
    wandb_tags: Annotated[
        list[str] | None, log("Its tags.", "-tags", "--wandb-tags", metavar="TAG...")
    ] = None,
    optimize_hyperparameters: Annotated[
        bool, tune("Search for good settings.", "-optimize", "--optimize-hyperparameters")
    ] = False,
    n_trials: Annotated[int, tune("Trials that this command runs.", **WHOLE)] = 500,
    max_total_trials: Annotated[
        int | None, tune("In its place, the study's trials over all commands.", **WHOLE)
    ] = None,
    confirm: Annotated[int, tune("Retrain this many of the best on fresh seeds.", **WHOLE)] = 0,
    sampler: Annotated[str, tune("tpe, random or auto.", metavar="NAME")] = "tpe",
    pruner: Annotated[str, tune("median, halving or none.", metavar="NAME")] = "median",
    n_startup_trials: Annotated[int, tune("Random, unpruned trials to begin with.", **WHOLE)] = 10,
    n_evaluations: Annotated[
        int | None, tune("For each trial. By default, one in 100k steps.", **WHOLE)
    ] = None,
    storage: Annotated[
        str | None, tune("A database's URL or a .log file. By default, SQLite.", metavar="URL")
    ] = None,
    study_name: Annotated[str | None, tune("A study to start or go on with.", metavar="NAME")] = None,
    trial_id: Annotated[int | None, tune("Take this trial's settings.", **WHOLE)] = None,
    optimization_log_path: Annotated[str | None, tune("Keep each trial's files here.", metavar="DIR")] = None,
    no_optim_plots: Annotated[bool, tune("Write no plots.", "--no-optim-plots")] = False,
    seeds: Annotated[list[int] | None, many("One run for each seed.", **WHOLE | {"metavar": "N..."})] = None,
    n_jobs: Annotated[int, many("Trials or seeds at a time. -1: one a core.", **WHOLE)] = 1,
    executor: Annotated[str, many("local or ray.", metavar="NAME")] = "local",
    ray_address: Annotated[
        str | None, many("A Ray cluster. By default, a local Ray.", metavar="HOST:PORT")
    ] = None,
) -> int:
    """Train an agent. Everything is checked before the first step."""
    flags = dict(locals())
    from vecmask.cli.training import run_training

    return run_training(flags)
