"""`vecmask enjoy`. Its functions import what is heavy themselves, so that `--help` is quick."""

# ruff: noqa: B008 (typer reads each flag from its default)

import math
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, NamedTuple

import typer

from vecmask.cli.argv import PAIRS, WHOLE, panel
from vecmask.display.output import console, print_json, reserve_stdout, say
from vecmask.errors import ConfigError, MaskError, Problem, VecmaskError, WorkerError, counted, one_line

if TYPE_CHECKING:
    from stable_baselines3.common.vec_env import VecEnv

    from vecmask.config.plan import Plan
    from vecmask.config.run_config import Objective
    from vecmask.envs.players import Player
    from vecmask.play.episodes import Evaluation, Instances
    from vecmask.run.run import Run

_SEARCH_FLAGS = {"folder": "-f", "exp_id": "--exp-id"}
_MODEL_FLAGS = ("load_best", "load_checkpoint", "load_last_checkpoint")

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
    opponent: str | None = how(None, "In a game: random, a rule, a saved run, or human.", metavar="WHO"),
    search: str | None = how(None, "Play with a search: sample:N, rollout:K or mcts:N.", metavar="METHOD"),
    search_seconds: float | None = how(None, "Search each episode for so long.", metavar="S"),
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
    return _enjoy(flags)


def _was_typed(context: typer.Context, name: str) -> bool:
    source = context.get_parameter_source(name)
    return source is not None and source.name == "COMMANDLINE"


def _enjoy(flags: SimpleNamespace) -> int:
    from vecmask.config.expressions import read_pairs
    from vecmask.display.human import HUMAN
    from vecmask.play.search import NONE
    from vecmask.preflight.entrants import check_can_be_searched, methods_named
    from vecmask.preflight.stages import plan_to_play

    if flags.as_json:
        reserve_stdout()
    env_kwargs, problems = read_pairs(flags.env_kwargs or (), "--env-kwargs")
    problems += _check_flags(flags)
    if problems:
        raise ConfigError(*problems)
    (flags.method,) = methods_named([flags.search] if flags.search else [], flags.search_seconds)
    cwd = str(Path.cwd())  # The user's code may change it.
    if flags.run is None:
        run, path = _model_named_by_flags(flags)
    else:
        run, path = _model_at_path(flags)
    config = run.config_to_play(flags.n_envs, env_kwargs, flags.gym_packages or ())
    config = config.without("eval_deterministic")
    if flags.deterministic or flags.stochastic:
        config = config.with_values({"eval_deterministic": not flags.stochastic})
    plan = _with_opponents(flags, plan_to_play(replace(config, cwd=cwd)), Path(cwd, path))
    if flags.method.kind != NONE:
        check_can_be_searched(plan, flags.method, ())
    if flags.method.kind != NONE or flags.opponent == HUMAN:
        plan = replace(plan, vec_env="dummy", n_workers=0)
    if flags.verbose:
        say(f"Playing {path}" + ("" if flags.method.kind == NONE else f" + {flags.method}"), "bold")
    counts_illegal_actions = True
    try:
        played = _play(flags, run, _counting_illegal_actions(plan), path)
    except MaskError as error:
        if plan.config.algorithm.masks:
            raise
        # A step that a mask's fault has ended cannot be gone on from: see `Evaluator.play`.
        say(f"Illegal actions are not counted: {error}", "yellow")
        counts_illegal_actions = False
        played = _play(flags, run, plan, path)
    _report(flags, plan.config.objective, played.result, counts_illegal_actions)
    return 130 if played.was_interrupted else 0


def _check_flags(flags: SimpleNamespace) -> Iterator[Problem]:
    from vecmask.config.run_config import RunConfig
    from vecmask.preflight.flag_rules import (
        below_minimum,
        choices_are_known,
        device_exists,
        file_can_be_written,
        missing_encoder,
        numbers_are_in_range,
    )

    config = RunConfig(flags.algo, device=flags.device, seed=flags.seed)
    for rule in (choices_are_known, numbers_are_in_range, device_exists):
        yield from rule(config)
    if flags.video is not None:
        yield from missing_encoder()
        yield from file_can_be_written("--video", Path(flags.video), (".mp4", ".gif"))
    yield from below_minimum(flags, n_timesteps=1, n_episodes=1, n_envs=1, seed=0)


# Which model plays. Each of these returns its run, and its path as the user would write it.


def _model_named_by_flags(flags: SimpleNamespace) -> tuple["Run", Path]:
    from vecmask.config.run_config import RunConfig
    from vecmask.run.run import run_named_by

    log_folder = flags.folder
    if "folder" not in flags.given and not Path(log_folder).is_dir() and Path(RunConfig.log_folder).is_dir():
        log_folder = RunConfig.log_folder
    # From here on the user's code runs, and may change the working folder.
    root = Path(log_folder).absolute()
    run = run_named_by(log_folder, flags.algo, flags.env, flags.exp_id)
    model = run.find_model(flags.load_best, flags.load_checkpoint, flags.load_last_checkpoint)
    if run.is_bare:
        settings_file = Path(log_folder) / run.folder.settings_file.relative_to(root)
        say(f"{settings_file} does not exist, so the env has its default settings.", "yellow")
    return run, Path(log_folder) / model.relative_to(root)


def _model_at_path(flags: SimpleNamespace) -> tuple["Run", Path]:
    from vecmask.run.folder import is_run
    from vecmask.run.run import Run, locate_model

    path = Path(flags.run)
    cwd = Path.cwd()
    picks = [f"--{name.replace('_', '-')}" for name in _MODEL_FLAGS if name in flags.given]
    if picks and path.is_dir() and is_run(path, with_settings=True):
        picked = Run(path).find_model(flags.load_best, flags.load_checkpoint, flags.load_last_checkpoint)
        run, model = locate_model(picked)
        picks = []
    else:
        run, model = locate_model(path)
    problems = list(_conflicts_with_path(flags, run, picks))
    if problems:
        raise ConfigError(*problems)
    if run is None:
        run = _run_for_bare_model(flags, model)
    if path.is_absolute():
        return run, model
    return run, model.relative_to(cwd)


def _conflicts_with_path(
    flags: SimpleNamespace, run: "Run | None", unused_picks: list[str]
) -> Iterator[Problem]:
    from vecmask.run.folder import folder_name

    for name, flag in _SEARCH_FLAGS.items():
        if name in flags.given:
            what = f"has no effect beside the path {flags.run}."
            yield Problem(flag, what, "Give one or the other.", code="no-effect")
    for flag in unused_picks:
        fix = "Leave the flag out, or give a run's folder."
        yield Problem(flag, f"{flags.run} is a model already.", fix, code="no-effect")
    if run is None:
        if "env" not in flags.given:
            what = f"is needed, since {flags.run} is in no run."
            yield Problem("--env", what, "Name the model's env.", code="missing-value")
        return
    algo = run.saved_config.algo
    env = run.saved_config.env
    if "algo" in flags.given and flags.algo != algo:
        what = f"{flags.run} is a run of {algo}."
        yield Problem("--algo", what, "Leave the flag out.", code="conflict")
    if "env" in flags.given and flags.env not in (env, folder_name(env)):
        fix = "Leave the flag out. vecmask evaluate plays a run on another env."
        yield Problem("--env", f"{flags.run} is a run on {env}.", fix, code="conflict")


def _run_for_bare_model(flags: SimpleNamespace, model: Path) -> "Run":
    from vecmask.run.opening import algorithm_of
    from vecmask.run.run import stand_in_run

    algo = algorithm_of(model, flags.algo if "algo" in flags.given else None)
    say(f"{flags.run} is in no run, so the env has its default settings.", "yellow")
    return stand_in_run(model.parent, algo, flags.env)


# Playing it


def _counting_illegal_actions(plan: "Plan") -> "Plan":
    """Return the Plan with the env's mask. An agent without masks still plays as it was trained."""
    from vecmask.masks.options import MaskOptions

    if plan.config.algorithm.masks:
        return plan
    config = plan.config.with_values({"on_empty_mask": "allow_all"})
    masks = MaskOptions.of(config)
    return replace(plan, config=config, action_mask=masks.source, action_mask_format=masks.format)


class _Spectator:
    """Shows the play as it goes: the window, the bar, and a line for each episode.

    :ivar result: the episodes so far, which are what Ctrl-C leaves
    :ivar first_step: is closed once a step has been taken and shown
    """

    def __init__(self, flags: SimpleNamespace, venv: "VecEnv", is_watched: bool) -> None:
        from rich.progress import Progress

        from vecmask.play.episodes import Evaluation

        self.result = Evaluation()
        self.first_step = ExitStack()
        self.bar = Progress(console=console(), disable=not flags.progress, transient=True)
        self._task = self.bar.add_task("playing", total=flags.n_episodes or flags.n_timesteps)
        self._flags = flags
        self._venv = venv
        self._needs_a_window = is_watched and venv.render_mode == "rgb_array"
        self._shows_episodes = flags.verbose >= (2 if flags.n_episodes else 1)
        self._n_shown = 0

    def on_step(self, result: "Evaluation") -> None:
        self.result = result
        if self._needs_a_window:
            self._venv.render("human")
        self.first_step.close()
        if self._flags.progress and self._flags.n_episodes:
            self.bar.update(self._task, completed=len(result.episodes))
        elif self._flags.progress:
            self.bar.advance(self._task)
        if self._shows_episodes:
            self._show_new_episodes()

    def _show_new_episodes(self) -> None:
        n_shown = min(self._n_shown, len(self.result.episodes))  # Each team's play begins anew.
        for number, episode in enumerate(self.result.episodes[n_shown:], n_shown + 1):
            say(f"  episode {number}: reward {episode.reward:,.2f}, {counted(episode.length, 'step')}")
        self._n_shown = len(self.result.episodes)


class _Played(NamedTuple):
    result: "Evaluation"
    was_interrupted: bool


def _play(flags: SimpleNamespace, run: "Run", plan: "Plan", path: Path) -> _Played:
    from vecmask.display.human import HUMAN, Human
    from vecmask.play.episodes import Instances
    from vecmask.play.loop import play
    from vecmask.play.search import NONE
    from vecmask.training.evaluator import play_under
    from vecmask.training.video import filming

    video = Path(plan.config.cwd, flags.video) if flags.video else None
    is_watched = not (flags.no_render or flags.video)
    player, venv = _open(flags, run, plan, Path(plan.config.cwd, path))
    if flags.verbose and is_watched and venv.render_mode is None and flags.opponent != HUMAN:
        say("The env takes no render_mode, so there is nothing to show.", "yellow")

    if flags.n_episodes:
        instances = Instances(flags.n_episodes, seed=None)
        max_steps = math.inf
        episodes_to_film: float = math.ceil(flags.n_episodes / flags.n_envs)
    else:  # An env ends at most one episode in a step, so none runs out of these.
        instances = Instances(flags.n_timesteps * flags.n_envs, seed=None)
        max_steps = flags.n_timesteps
        episodes_to_film = math.inf
    if flags.method.kind != NONE:
        instances = replace(instances, seed=flags.seed)  # The env may have to be replayed.
        with ExitStack() as on_failure:
            on_failure.callback(venv.close)
            player = _searching(flags, plan, player, venv, instances)
            on_failure.pop_all()
    spectator = _Spectator(flags, venv, is_watched)
    on_step = spectator.on_step
    with (
        closing(venv),
        spectator.bar,
        filming(venv, video, episodes_to_film) as stage,
        suppress(KeyboardInterrupt),
        spectator.first_step,
    ):
        if is_watched and venv.render_mode:
            spectator.first_step.enter_context(_window_errors())
        rival = Human(flags.n_episodes or math.inf) if flags.opponent == HUMAN else None
        if plan.env.shares_policy and not flags.opponent:  # To be watched, the teams meet each other.
            result = play(
                player, stage, instances, metrics=plan.config.metrics, on_step=on_step, max_steps=max_steps
            )
        else:
            result = play_under(plan, player, stage, instances, rival, on_step=on_step, max_steps=max_steps)
        return _Played(result, was_interrupted=False)
    return _Played(spectator.result, was_interrupted=True)


def _open(flags: SimpleNamespace, run: "Run", plan: "Plan", path: Path) -> tuple["Player", "VecEnv"]:
    """Return the model as a player, and its stack."""
    import torch
    from stable_baselines3.common.utils import set_random_seed

    from vecmask.algos.model_player import ModelPlayer
    from vecmask.run.opening import open_with_envs
    from vecmask.training.opponents import opponents_of
    from vecmask.training.video import needs_no_display

    torch.set_num_threads(max(flags.num_threads, 1))
    render_mode = None
    if flags.video:
        needs_no_display()
        render_mode = "rgb_array"
    elif not flags.no_render:
        render_mode = "human"
    model, venv = open_with_envs(
        run,
        plan,
        path,
        seed=flags.seed,
        device=flags.device,
        monitor_dir=Path(plan.config.cwd, flags.reward_log) if flags.reward_log else None,
        opponents=opponents_of(plan, evaluating=True),
        render_mode=render_mode,
    )
    set_random_seed(flags.seed)
    return ModelPlayer(model, plan.evaluates_deterministically), venv


def _searching(
    flags: SimpleNamespace, plan: "Plan", player: "Player", venv: "VecEnv", instances: "Instances"
) -> "Player":
    from vecmask.algos.searching import guide_on, searches_seats, simulation_of
    from vecmask.play.search import Budget, Search

    objective = plan.config.objective
    guide = guide_on(venv, player, player.name)
    simulation = simulation_of(venv, objective.measure, instances, searches_seats(plan, flags.method))
    if flags.verbose:
        say(str(simulation), "yellow")
    return Search(
        guide,
        flags.method,
        objective,
        simulation,
        Budget(flags.search_seconds),
        is_cooperative=plan.is_cooperative,
    )


def _with_opponents(flags: SimpleNamespace, plan: "Plan", path: Path) -> "Plan":
    """Return the Plan with the opponents of `--opponent`, or else random ones. "self" is this model."""
    from vecmask.config.settings import RANDOM, SELF
    from vecmask.display.human import HUMAN
    from vecmask.masks.layout import is_maskable

    config = plan.config
    name = flags.opponent
    if name and not (plan.env.has_opponents or (config.params.teams and name != HUMAN)):
        what = f"{config.env} is not a turn-based game."
        raise ConfigError(Problem("--opponent", what, "Leave the flag out.", code="no-effect"))
    if name == HUMAN and plan.agents:
        action_spaces = plan.agents[1].values()
        if flags.n_envs > 1 or not all(map(is_maskable, action_spaces)):
            what = "a person plays one game at a time, whose moves are choices."
            raise ConfigError(Problem("--opponent", what, "Use --n-envs 1.", code="conflict"))
    if not plan.env.is_multi_agent or (config.params.teams and not name):
        return plan  # A fixed team keeps its player.
    if name == SELF or (not name and plan.opponents(evaluating=True) == (SELF,)):
        name = str(path)
    if not (name or plan.env.has_opponents):
        return plan
    if name in (None, HUMAN):
        name = RANDOM  # A person sits down only once the envs are ready.
    return replace(plan, config=config.with_values({"eval_opponent": name}, "--opponent"))


@contextmanager
def _window_errors() -> Iterator[None]:
    """Blame the window for an error of the first step, since the probe has played the env without one."""
    try:
        yield
    except Exception as error:
        if isinstance(error, VecmaskError) and not isinstance(error, WorkerError):
            raise
        what = f"the env cannot be shown: {(getattr(error, 'cause', '') or one_line(error)).rstrip('.')}."
        fix = "Install its renderer (often: pip install pygame), or pass --no-render."
        raise ConfigError(Problem("--env", what, fix, code="cannot-render")) from error


def _report(
    flags: SimpleNamespace, objective: "Objective", result: "Evaluation", counts_illegal_actions: bool
) -> None:
    from vecmask.display.human import HUMAN
    from vecmask.display.scores import show_episodes
    from vecmask.play.verdicts import Scores, summary_of

    if flags.as_json:
        summary: dict[str, Any] = {
            "episodes": len(result.episodes),
            "search": str(flags.method),
            **summary_of(Scores.of(result), objective),
            "std_reward": result.std_reward if math.isfinite(result.std_reward) else None,
        }
        if not counts_illegal_actions:
            summary["illegal_actions"] = None
        if result.by_seat:
            summary["by_seat"] = result.by_seat
        print_json(summary)
    if not flags.verbose:
        return
    if result.episodes:
        if flags.opponent == HUMAN:
            say("The agent's results:", "bold")
        show_episodes(result)
    elif flags.n_episodes:
        say("It was stopped before an episode had ended.")
    else:
        say("No episode ended. Raise -n, or ask for whole episodes with --n-episodes.")
    if counts_illegal_actions:
        say(f"Illegal actions: {result.illegal_actions}")
    if flags.video:
        say(f"Video: {flags.video}")
