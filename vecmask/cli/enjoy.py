"""The flags of `vecmask enjoy`. They import nothing heavy, so that `--help` is quick."""

from types import SimpleNamespace
from typing import Annotated

from vecmask.cli.options import PAIRS, WHOLE, panel

which = panel("Which agent")
how = panel("How it plays")
show = panel("Output")


def enjoy(
    algo: Annotated[str, which("The algorithm that trained it.", metavar="NAME")] = "ppo",
    env: Annotated[str, which("The env that it was trained on.", metavar="ID")] = "CartPole-v1",
    folder: Annotated[
        str, which("Where runs are kept.", "-f", "--folder", metavar="DIR")
    ] = "rl-trained-agents",
    exp_id: Annotated[int, which("The run's number. 0: the latest. -1: no run folder.", **WHOLE)] = 0,
    load_best: Annotated[bool, which("The model of the best evaluation.", "--load-best")] = False,
    load_checkpoint: Annotated[int | None, which("The checkpoint at this step.", **WHOLE)] = None,
    load_last_checkpoint: Annotated[bool, which("The newest checkpoint.", "--load-last-checkpoint")] = False,
    custom_objects: Annotated[
        bool, which("Skip saved schedules, as is always done.", "--custom-objects")
    ] = False,
    n_timesteps: Annotated[int, how("Steps to play.", "-n", "--n-timesteps", **WHOLE)] = 1000,
    n_episodes: Annotated[int | None, how("Whole episodes to play, in place of -n.", **WHOLE)] = None,
    n_envs: Annotated[int, how("Envs that play side by side.", **WHOLE)] = 1,
    deterministic: Annotated[
        bool, how("Take the likeliest action, on Atari too.", "--deterministic")
    ] = False,
    stochastic: Annotated[bool, how("Sample actions.", "--stochastic")] = False,
    seed: Annotated[int, how("The seed of the envs and the sampling.", **WHOLE)] = 0,
    opponent: Annotated[
        str | None, how("In a turn-based game: random, or a saved run.", metavar="WHO")
    ] = None,
    env_kwargs: Annotated[list[str] | None, how("Arguments of the env, over the run's.", **PAIRS)] = None,
    gym_packages: Annotated[list[str] | None, how("Modules that register envs.", metavar="MODULE...")] = None,
    device: Annotated[str, how("auto, cpu, cuda...", metavar="NAME")] = "auto",
    num_threads: Annotated[int, how("torch's threads. -1: one.", **WHOLE)] = -1,
    no_render: Annotated[bool, show("Open no window.", "--no-render")] = False,
    video: Annotated[str | None, show("Record the first env in an .mp4 or .gif.", metavar="FILE")] = None,
    as_json: Annotated[bool, show("Print the result as JSON, alone on stdout.", "--json")] = False,
    reward_log: Annotated[str, show("A folder for monitor files.", metavar="DIR")] = "",
    norm_reward: Annotated[
        bool, show("As in the zoo, rewards are still shown raw.", "--norm-reward")
    ] = False,
    verbose: Annotated[int, show("0: quiet. 1: the result. 2: each episode.", **WHOLE)] = 1,
    progress: Annotated[bool, show("Show a progress bar.", "-P", "--progress")] = False,
) -> int:
    """Play a trained agent, with its masks and its normalisation."""
    flags = SimpleNamespace(**locals())
    from vecmask.cli.playing import run_playing

    return run_playing(flags)
