"""Show a run as it goes, with a live bar where that can be drawn, and then how it has ended."""

import time
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from vecmask.config.plan import Plan
from vecmask.config.request import Request
from vecmask.config.run_config import RunConfig
from vecmask.display import scores
from vecmask.display.output import LiveArea, again, clock, command_line, console, program, say
from vecmask.errors import counted
from vecmask.play.comparison import Comparison
from vecmask.play.episodes import Evaluation
from vecmask.play.standings import Standing
from vecmask.play.verdicts import Scores, spell
from vecmask.run.logs import Diagnosis
from vecmask.training.listener import Progress, ProgressListener

if TYPE_CHECKING:  # It loads torch, which a refusal does not wait for.
    from vecmask.training.trainer import Outcome

_FIRST_LINE_SECONDS = 2.0
_LONGEST_SILENCE = 60.0
_TEXT_WIDTH = 85


class Display(ProgressListener):
    """Prints what a run tells of itself. The bar shows while `live` is entered."""

    def __init__(self, config: RunConfig, force_bar: bool) -> None:
        self._quiet = config.verbose < 1
        self._objective = config.objective
        self._baselines: dict[str, Scores] = {}
        self._n_options = len(config.params.eval_options)
        self._diagnosed_at = -1
        self._is_wanted = force_bar or not self._quiet
        self.live = LiveArea(self._is_wanted)
        self._share_done = 0.0
        self._began = time.monotonic()
        self._next_line = self._began + _FIRST_LINE_SECONDS

    def note(self, text: str) -> None:
        say(text, "yellow")

    def progressed(self, progress: Progress) -> None:
        self._show(_describe(progress), progress.steps / progress.total)

    def ended(self, progress: Progress | None) -> None:
        """In a notebook the bar stays, so it should say where the run got to."""
        if progress is not None and self.live.is_shown:
            self.progressed(progress)

    def evaluating(self, player: str, done: int, total: int, seconds: float) -> None:
        if self.live.is_shown or seconds > _FIRST_LINE_SECONDS:
            self._show(f"evaluating {player}: {done} of {counted(total, 'episode')}, {clock(seconds)}")

    def demonstrating(self, done: int, total: int, seconds: float) -> None:
        if self.live.is_shown or seconds > _FIRST_LINE_SECONDS:
            self._show(f"playing the rule to imitate: {done:,} of {total:,} steps, {clock(seconds)}")

    def _show(self, text: str, share_done: float | None = None) -> None:
        now = time.monotonic()
        if share_done is not None:
            self._share_done = share_done
        if self.live.is_shown:
            self.live.draw(_bar(self._share_done, text))
        elif self._is_wanted and now >= self._next_line:
            # Often at first, and seldom in a run of days.
            self._next_line = now + min(max((now - self._began) / 4, _FIRST_LINE_SECONDS), _LONGEST_SILENCE)
            say(text)

    def played_baselines(self, baselines: dict[str, Scores]) -> None:
        self._baselines = baselines
        if not self._quiet:
            for name, played in baselines.items():
                say(f"baseline {name}: {scores.means(played)}")

    def evaluated(self, steps: int, evaluation: Evaluation, is_best: bool) -> None:
        if self._quiet:
            return
        line = f"evaluation at {steps:,} steps: {scores.means(Scores.of(evaluation, self._n_options))}"
        if evaluation.successes:
            line += f", success {np.mean(evaluation.successes):.0%}"
        if is_best:
            line += "  (saved as best_model)"
        say(line)

    def scored(self, ours: Scores) -> None:
        if not self._quiet:
            for name, theirs in self._baselines.items():
                say(f"  {Standing.of(ours, name, theirs, self._objective)}")

    def diagnosed(self, diagnosis: Diagnosis) -> None:
        if diagnosis.steps != self._diagnosed_at:
            say(f"what may keep it from learning, at {diagnosis.steps:,} steps:", "yellow")
        self._diagnosed_at = diagnosis.steps
        _show_diagnosis(diagnosis)


class EpisodeDisplay(Display):
    """That of `vecmask evaluate`, whose bar counts a player's episodes."""

    def evaluating(self, player: str, done: int, total: int, seconds: float) -> None:
        self._share_done = done / total
        super().evaluating(player, done, total, seconds)


def _bar(share_done: float, text: str) -> Table:
    """Return a bar and a text on one line. On a narrow screen the bar gives way to the text."""
    width = min(max(console().width - _TEXT_WIDTH, 8), 40)
    line = Table.grid(padding=(0, 1), expand=True)
    line.add_column(width=width)
    line.add_column(no_wrap=True, ratio=1)
    line.add_row(ProgressBar(1.0, share_done, width), Text(text))
    return line


def _show_diagnosis(diagnosis: Diagnosis) -> None:
    say(f"  {diagnosis.check}: {diagnosis.what}", "yellow")
    say(f"    {diagnosis.fix}")


def _describe(progress: Progress) -> str:
    parts = [f"{min(progress.steps / progress.total, 1):4.0%}", f"{progress.steps:,} steps"]
    if progress.mean_reward is not None:
        parts.append(f"reward {progress.mean_reward:,.2f}")
    parts += [f"{name} {spell(mean)}" for name, mean in progress.metrics.items()]
    seconds_left = max(progress.total - progress.steps, 0) / max(progress.steps_per_second, 1e-3)
    parts += [f"{progress.steps_per_second:,.0f} steps/s", f"{clock(seconds_left)} left"]
    return "  ".join(parts)


def show_outcome(request: Request, plan: Plan, outcome: "Outcome") -> None:
    if plan.config.verbose or outcome.status != "finished":
        _show_summary(request, plan, outcome)
    else:
        _show_diagnoses(outcome)


def _show_diagnoses(outcome: "Outcome") -> None:
    if outcome.diagnoses:
        say("What may keep it from learning:", "bold yellow")
    for diagnosis in outcome.diagnoses:
        _show_diagnosis(diagnosis)


def _show_summary(request: Request, plan: Plan, outcome: "Outcome") -> None:
    config = plan.config
    progress, folder = outcome.progress, outcome.folder
    if progress is None or folder is None:
        say(f"{outcome.status.capitalize()} before the first step.", "bold")
        return
    path = Path(request.config.log_folder, config.algo, folder.path.name)
    took = f"{clock(outcome.seconds)} ({progress.steps_per_second:,.0f} steps/s)"
    say(f"{outcome.status.capitalize()} at {counted(progress.steps, 'step')}, in {took}.", "bold")
    if outcome.stop_reason:
        say(f"  ended by         {outcome.stop_reason}")
    if progress.mean_reward is not None:
        metrics = "".join(f", {name} {spell(mean)}" for name, mean in progress.metrics.items())
        say(f"  training reward  {spell(progress.mean_reward)}{metrics} over the last episodes")
    if outcome.best_score is not None:
        say(f"  best evaluation  {config.objective.measure} {spell(outcome.best_score)}")
    if outcome.saved:
        say(f"  saved in         {path}")
    else:
        say(f"  not saved; earlier models in {path} stand")
    if outcome.rule is not None:
        say("The rule takes the legal item with the highest sum of its features times these weights:", "bold")
        for line in scores.linear_rule(outcome.rule):
            say(f"  {line}")
    for comparison in (outcome.held_out, outcome.test):
        if comparison is not None:
            _show_final_scores(comparison)
    _show_diagnoses(outcome)
    if outcome.status != "finished":
        say(f"To go on, {again(request, resume=True)}.")
    elif outcome.saved and request.from_shell:
        say("To play it:")
        say("  " + command_line([*program("enjoy"), str(path), "--no-render", "--n-episodes", "20"]))


def _show_final_scores(comparison: Comparison) -> None:
    from vecmask.training.run_evaluator import BEST_MODEL, FINAL_MODEL

    players = dict(comparison.players)
    if BEST_MODEL in players and all(
        np.array_equal(players[BEST_MODEL].measures[name], values, equal_nan=True)
        for name, values in players[FINAL_MODEL].measures.items()
    ):
        del players[BEST_MODEL]  # Most likely they are one model.
    say(f"On {comparison.heading}", "bold")
    for line in scores.comparison(replace(comparison, players=players)):
        say(f"  {line}")
