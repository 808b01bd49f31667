"""Show a run as it goes: a live bar on a terminal, and plain lines anywhere else."""

import time

from rich import progress as bars

from vecmask.cli.output import clock, console, say
from vecmask.runs.callback import Progress, ProgressListener
from vecmask.runs.evaluation import Evaluation

_FIRST_LINE_SECONDS, _LONGEST_SILENCE = 2.0, 60.0


class Display(ProgressListener):
    """On a terminal, `bar` is the progress bar, which shows while it is entered."""

    def __init__(self, total: int, verbose: int, force_bar: bool) -> None:
        self._quiet = verbose < 1
        self.bar = None
        if console().is_terminal and (force_bar or not self._quiet):
            columns = bars.BarColumn(), bars.TextColumn("{task.description}", markup=False)
            self.bar = bars.Progress(*columns, console=console(), auto_refresh=False, transient=True)
            self._task = self.bar.add_task("starting", total=total)
        self._lines = self.bar is None and (force_bar or not self._quiet)
        self._began = time.monotonic()
        self._next_line = self._began + _FIRST_LINE_SECONDS

    def note(self, text: str) -> None:
        say(text, "yellow")

    def progressed(self, progress: Progress) -> None:
        now = time.monotonic()
        if self.bar is not None:
            text = describe(progress)
            self.bar.update(self._task, completed=progress.steps, description=text, refresh=True)
        elif self._lines and now >= self._next_line:
            # Often at first, and seldom in a run of days.
            self._next_line = now + min(max((now - self._began) / 4, _FIRST_LINE_SECONDS), _LONGEST_SILENCE)
            say(describe(progress))

    def evaluated(self, steps: int, evaluation: Evaluation, is_best: bool) -> None:
        if not self._quiet:
            best = "  (best so far)" if is_best else ""
            say(f"evaluation at {steps:,} steps: {score(evaluation)}{best}")


def describe(progress: Progress) -> str:
    reward = "" if progress.mean_reward is None else f"  reward {progress.mean_reward:,.2f}"
    left = max(progress.total - progress.steps, 0) / max(progress.steps_per_second, 1e-3)
    return (
        f"{min(progress.steps / progress.total, 1):4.0%}  {progress.steps:,} steps{reward}  "
        f"{progress.steps_per_second:,.0f} steps/s  {clock(left)} left"
    )


def score(evaluation: Evaluation) -> str:
    successes = evaluation.successes
    rate = f", success {sum(successes) / len(successes):.0%}" if successes else ""
    return f"reward {evaluation.mean_reward:,.2f} +/- {evaluation.std_reward:,.2f}{rate}"
