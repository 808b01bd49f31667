"""Show a run as it goes: a live bar on a terminal or in a notebook, and plain lines anywhere else."""

import time

from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from vecmask.config.run_config import RunConfig
from vecmask.display import scores
from vecmask.display.live import LiveArea
from vecmask.display.output import clock, console, say
from vecmask.errors import counted
from vecmask.evaluation.comparison import Scores
from vecmask.evaluation.results import Evaluation
from vecmask.evaluation.statistics import spell
from vecmask.runs.diagnostics.diagnosis import Diagnosis
from vecmask.runs.listener import Progress, ProgressListener

_FIRST_LINE_SECONDS, _LONGEST_SILENCE = 2.0, 60.0
_TEXT_WIDTH = 85


class Display(ProgressListener):
    """The bar shows while `live` is entered."""

    def __init__(self, config: RunConfig, force_bar: bool) -> None:
        self._quiet, self._objective = config.verbose < 1, config.objective
        self._baselines: dict[str, Scores] = {}
        self._n_options, self._diagnosed_at = len(config.get("eval_options", ())), -1
        self._is_wanted = force_bar or not self._quiet
        self.live = LiveArea(self._is_wanted)
        self._share_done = 0.0
        self._began = time.monotonic()
        self._next_line = self._began + _FIRST_LINE_SECONDS

    def note(self, text: str) -> None:
        say(text, "yellow")

    def progressed(self, progress: Progress) -> None:
        self._show(describe(progress), progress.steps / progress.total)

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
        self._share_done = self._share_done if share_done is None else share_done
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
        successes = evaluation.successes
        rate = f", success {sum(successes) / len(successes):.0%}" if successes else ""
        mark = "  (best so far)" if is_best else ""
        means = scores.means(Scores.of(evaluation, self._n_options))
        say(f"evaluation at {steps:,} steps: {means}{rate}{mark}")

    def scored(self, ours: Scores) -> None:
        if not self._quiet:
            for name, theirs in self._baselines.items():
                say(f"  {scores.verdict(ours, name, theirs, self._objective)}")

    def diagnosed(self, diagnosis: Diagnosis) -> None:
        if diagnosis.steps != self._diagnosed_at:
            say(f"what may keep it from learning, at {diagnosis.steps:,} steps:", "yellow")
        self._diagnosed_at = diagnosis.steps
        show_diagnosis(diagnosis)


def _bar(share_done: float, text: str) -> Table:
    """On one line. On a narrow screen the bar gives way to the text."""
    width = min(max(console().width - _TEXT_WIDTH, 8), 40)
    line = Table.grid(padding=(0, 1), expand=True)
    line.add_column(width=width)
    line.add_column(no_wrap=True, ratio=1)
    line.add_row(ProgressBar(1.0, share_done, width), Text(text))
    return line


def show_diagnosis(diagnosis: Diagnosis) -> None:
    say(f"  {diagnosis.check}: {diagnosis.what}", "yellow")
    say(f"    {diagnosis.fix}")


def describe(progress: Progress) -> str:
    reward = "" if progress.mean_reward is None else f"  reward {progress.mean_reward:,.2f}"
    reward += "".join(f"  {name} {spell(mean)}" for name, mean in progress.metrics.items())
    left = max(progress.total - progress.steps, 0) / max(progress.steps_per_second, 1e-3)
    return (
        f"{min(progress.steps / progress.total, 1):4.0%}  {progress.steps:,} steps{reward}  "
        f"{progress.steps_per_second:,.0f} steps/s  {clock(left)} left"
    )
