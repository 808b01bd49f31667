"""The flags of `vecmask enjoy`. They import nothing heavy, so that `--help` is quick."""

# ruff: noqa: B008 (typer reads each flag from its default)

from types import SimpleNamespace

import typer

from vecmask.cli.argv import PAIRS, WHOLE, panel

which = panel("Which agent")
how = panel("How it plays")
show = panel("Output")


def enjoy(
    context: typer.Context,
    run: str | None = typer.Argument(
        None, help="A run's folder or a model's .zip, in place of --algo, --env and -f.", metavar="[RUN]"
    ),
    algo: str = which("ppo", "The algorithm that trained it.", metavar="NAME"),
    env: str = which("CartPole-v1", "The env that it was trained on.", metavar="ID"),
    folder: str = which(
        "rl-trained-agents",
        "Where runs are kept. If the default is not there: logs.",
        "-f",
        "--folder",
        metavar="DIR",
    ),
    exp_id: int = which(0, "The run's number. 0: the latest. -1: no run folder."),
    load_best: bool = which(False, "The model of the best evaluation.", "--load-best"),
    load_checkpoint: int | None = which(None, "The checkpoint at this step.", **WHOLE),
    load_last_checkpoint: bool = which(False, "The newest checkpoint.", "--load-last-checkpoint"),
    custom_objects: bool = which(False, "Skip saved schedules, as is always done.", "--custom-objects"),
    n_timesteps: int = how(1000, "Steps to play.", "-n", "--n-timesteps"),
    n_episodes: int | None = how(None, "Whole episodes to play, in place of -n.", **WHOLE),
    n_envs: int = how(1, "Envs that play side by side."),
    deterministic: bool = how(False, "Take the likeliest action, on Atari too.", "--deterministic"),
    stochastic: bool = how(False, "Sample actions.", "--stochastic"),
    seed: int = how(0, "The seed of the envs and the sampling."),
    opponent: str | None = how(None, "In a turn-based game: random, a rule or a saved run.", metavar="WHO"),
    env_kwargs: list[str] | None = how(None, "Arguments of the env, over the run's.", **PAIRS),
    gym_packages: list[str] | None = how(None, "Modules that register envs.", metavar="MODULE..."),
    device: str = how("auto", "auto, cpu, cuda...", metavar="NAME"),
    num_threads: int = how(-1, "torch's threads. -1: one."),
    no_render: bool = show(False, "Open no window.", "--no-render"),
    video: str | None = show(None, "Record the first env in an .mp4 or .gif.", metavar="FILE"),
    as_json: bool = show(False, "Print the result as JSON, alone on stdout.", "--json"),
    reward_log: str = show("", "A folder for monitor files.", metavar="DIR"),
    norm_reward: bool = show(False, "As in the zoo, rewards are still shown raw.", "--norm-reward"),
    verbose: int = show(1, "0: quiet. 1: the result. 2: each episode."),
    progress: bool = show(False, "Show a progress bar.", "-P", "--progress"),
) -> int:
    """Play a trained agent, with its masks and its normalisation."""
    flags = SimpleNamespace(**locals())
    flags.given = {name for name in context.params if _was_typed(context, name)}
    from vecmask.cli.playing import run_playing

    return run_playing(flags)


def _was_typed(context: typer.Context, name: str) -> bool:
    source = context.get_parameter_source(name)
    return source is not None and source.name == "COMMANDLINE"
