"""Carry out `vecmask enjoy`."""

import math
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import replace
from itertools import chain, islice, repeat
from pathlib import Path
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

from vecmask.cli.choosing import chosen_model
from vecmask.config.expressions import read_pairs
from vecmask.config.plan import Plan
from vecmask.config.run_config import Objective, RunConfig
from vecmask.display import output
from vecmask.display.output import say
from vecmask.errors import ConfigError, MaskError, Problem, VecmaskError, WorkerError, counted, one_line
from vecmask.masks.options import MaskOptions
from vecmask.preflight import flag_rules
from vecmask.preflight.stages import plan_to_play
from vecmask.runs.saved import SavedRun

if TYPE_CHECKING:
    from vecmask.evaluation.results import Evaluation


def run_playing(flags: SimpleNamespace) -> int:
    if flags.as_json:
        output.reserve_stdout()
    env_kwargs, problems = read_pairs(flags.env_kwargs or (), "--env-kwargs")
    if problems := [*problems, *_check(flags)]:
        raise ConfigError(*problems)
    cwd = str(Path.cwd())  # The user's code may change it.
    run, path = chosen_model(flags)
    config = run.config_to_play(flags.n_envs, env_kwargs, flags.gym_packages or ())
    plan = plan_to_play(replace(config, cwd=cwd))
    if flags.opponent and not plan.env.has_opponents:
        what = f"{config.env} is not a turn-based game."
        raise ConfigError(Problem("--opponent", what, "Leave the flag out."))
    if flags.verbose:
        say(f"Playing {path}", "bold")
    if plan.config.algorithm.masks:
        return _report(flags, plan.config.objective, *_play(flags, run, plan, path))
    # An agent without masks plays as it was trained. The env's mask only serves to count its illegal actions.
    try:
        config = plan.config.with_values({"on_empty_mask": "allow_all"})
        masks = MaskOptions.of(config)
        counting = replace(plan, config=config, action_mask=masks.source, action_mask_format=masks.format)
        return _report(flags, plan.config.objective, *_play(flags, run, counting, path))
    except MaskError as error:
        say(f"Illegal actions are not counted: {error}", "yellow")
        return _report(flags, plan.config.objective, *_play(flags, run, plan, path), counted=False)


def _check(flags: SimpleNamespace) -> Iterator[Problem]:
    config = RunConfig(flags.algo, device=flags.device, seed=flags.seed)
    for rule in (flag_rules.choices_are_known, flag_rules.numbers_are_in_range, flag_rules.device_exists):
        yield from rule(config)
    if flags.video is not None:
        yield from flag_rules.missing_encoder()
        yield from flag_rules.file_can_be_written("--video", Path(flags.video), (".mp4", ".gif"))
    yield from flag_rules.below_minimum(flags, n_timesteps=1, n_episodes=1, n_envs=1, seed=0)


def _play(flags: SimpleNamespace, run: SavedRun, plan: Plan, path: Path) -> tuple["Evaluation", bool]:
    """What was played, and whether Ctrl-C cut it short."""
    import torch
    from rich.progress import Progress
    from stable_baselines3.common.utils import set_random_seed

    from vecmask.evaluation.players import seat
    from vecmask.evaluation.playing import play, play_episodes
    from vecmask.evaluation.results import Evaluation
    from vecmask.run.loading import open_with_envs
    from vecmask.runs.opponents import opponents_named
    from vecmask.runs.video import filming, needs_no_display

    torch.set_num_threads(max(flags.num_threads, 1))
    cwd = Path(plan.config.cwd)
    path = cwd / path
    video, watched = cwd / flags.video if flags.video else None, not (flags.no_render or flags.video)
    if video:
        needs_no_display()
    opponent = flags.opponent or ("self" if plan.opponents(evaluating=True) == ("self",) else "random")
    names = [str(path) if opponent == "self" else opponent]
    model, venv = open_with_envs(
        run,
        plan,
        path,
        seed=flags.seed,
        device=flags.device,
        monitor_dir=cwd / flags.reward_log if flags.reward_log else None,
        opponents=opponents_named(names * plan.env.has_opponents, plan, "--opponent"),
        render_mode="rgb_array" if video else "human" if watched else None,
    )
    set_random_seed(flags.seed)
    deterministic = not flags.stochastic and (flags.deterministic or plan.env.plays_deterministically)
    if flags.verbose and watched and venv.render_mode is None:
        say("The env takes no render_mode, so there is nothing to show.", "yellow")
    result, shown, draws = Evaluation(), 0, watched and venv.render_mode == "rgb_array"
    bar = Progress(console=output.console(), disable=not flags.progress, transient=True)
    task = bar.add_task("playing", total=flags.n_episodes or flags.n_timesteps)

    first_step = ExitStack()

    def on_step(so_far: Evaluation) -> None:
        nonlocal result, shown
        result = so_far
        if draws:
            venv.render("human")
        first_step.close()
        if flags.progress:
            bar.update(task, **({"completed": len(result.episodes)} if flags.n_episodes else {"advance": 1}))  # type: ignore[arg-type]
        for episode in result.episodes[shown:] if flags.verbose > bool(flags.n_episodes) else ():
            shown += 1
            say(f"  episode {shown}: reward {episode.reward:,.2f}, {counted(episode.length, 'step')}")

    metrics = plan.config.metrics
    share = math.ceil(flags.n_episodes / flags.n_envs) if flags.n_episodes else math.inf
    with closing(venv), bar, filming(venv, video, share) as stage, suppress(KeyboardInterrupt), first_step:
        if watched and venv.render_mode:
            first_step.enter_context(_window_errors())
        if flags.n_episodes:
            return play_episodes(model, stage, flags.n_episodes, deterministic, metrics, on_step), False
        place = seat(model, stage, deterministic, may_run_ahead=False)
        steps = chain.from_iterable(map(play, repeat(place), repeat(metrics)))
        for episodes, illegal, _ in islice(steps, flags.n_timesteps):
            result.episodes += episodes
            result.illegal_actions += len(illegal)
            on_step(result)
        return result, False
    return result, True


@contextmanager
def _window_errors() -> Iterator[None]:
    """For the first step. The probe has played the env with no window, so it is the window that fails."""
    try:
        yield
    except Exception as error:
        if isinstance(error, VecmaskError) and not isinstance(error, WorkerError):
            raise
        what = f"the env cannot be shown: {(getattr(error, 'cause', '') or one_line(error)).rstrip('.')}."
        fix = "Install its renderer (often: pip install pygame), or pass --no-render."
        raise ConfigError(Problem("--env", what, fix)) from error


def _report(
    flags: SimpleNamespace,
    objective: Objective,
    result: "Evaluation",
    interrupted: bool,
    counted: bool = True,
) -> int:
    from vecmask.display import scores
    from vecmask.evaluation.comparison import Scores, summary_of

    summary: dict[str, Any] = {
        "episodes": len(result.episodes),
        **summary_of(Scores.of(result), objective),
        "std_reward": result.std_reward if math.isfinite(result.std_reward) else None,
        "illegal_actions": result.illegal_actions if counted else None,
    }
    if flags.as_json:
        output.print_json(summary | ({"by_seat": result.by_seat} if result.by_seat else {}))
    if flags.verbose and not result.episodes:
        say("No episode ended. Raise -n, or ask for whole episodes with --n-episodes.")
    elif flags.verbose:
        say(f"{len(result.episodes)} Episodes")  # The zoo's very line, which scripts read.
        say(f"Mean reward: {result.mean_reward:.2f} +/- {result.std_reward:.2f}")
        say(f"Mean episode length: {result.lengths.mean():.2f} +/- {result.lengths.std():.2f}")
        say(f"With 95% intervals: {scores.means(Scores.of(result))}")
        for line in scores.seats(result):
            say(f"As {line}")
        if result.successes:
            say(f"Success rate: {sum(result.successes) / len(result.successes):.2%}")
    if flags.verbose and counted:
        say(f"Illegal actions: {result.illegal_actions}")
    if flags.verbose and flags.video:
        say(f"Video: {flags.video}")
    return 130 if interrupted else 0
