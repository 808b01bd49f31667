"""Show a run as it goes: a live bar on a terminal, and plain lines anywhere else."""

import time

from rich import progress as bars

from vecmask.config.run_config import RunConfig
from vecmask.display import scores
from vecmask.display.output import clock, console, say
from vecmask.evaluation.results import Evaluation, Measures
from vecmask.evaluation.statistics import spell
from vecmask.runs.diagnostics.diagnosis import Diagnosis
from vecmask.runs.listener import Progress, ProgressListener

_FIRST_LINE_SECONDS, _LONGEST_SILENCE = 2.0, 60.0


class Display(ProgressListener):
    """On a terminal, `bar` is the progress bar, which shows while it is entered."""

    def __init__(self, config: RunConfig, force_bar: bool) -> None:
        self._quiet, self._objective = config.verbose < 1, config.objective
        self._baselines: dict[str, Measures] = {}
        self._diagnosed_at = -1
        self.bar = None
        if console().is_terminal and (force_bar or not self._quiet):
            columns = bars.BarColumn(), bars.TextColumn("{task.description}", markup=False)
            self.bar = bars.Progress(*columns, console=console(), auto_refresh=False, transient=True)
            self._task = self.bar.add_task("starting", total=config.n_timesteps)
        self._lines = self.bar is None and (force_bar or not self._quiet)
        self._began = time.monotonic()
        self._next_line = self._began + _FIRST_LINE_SECONDS

    def note(self, text: str) -> None:
        say(text, "yellow")

    def progressed(self, progress: Progress) -> None:
        self._show(describe(progress), progress.steps)

    def evaluating(self, player: str, done: int, total: int, seconds: float) -> None:
        if self.bar is not None or seconds > _FIRST_LINE_SECONDS:
            self._show(f"evaluating {player}: {done} of {total} episodes, {clock(seconds)}")

    def demonstrating(self, done: int, total: int, seconds: float) -> None:
        if self.bar is not None or seconds > _FIRST_LINE_SECONDS:
            self._show(f"playing the rule to imitate: {done:,} of {total:,} steps, {clock(seconds)}")

    def _show(self, text: str, steps: int | None = None) -> None:
        now = time.monotonic()
        if self.bar is not None:
            self.bar.update(self._task, completed=steps, description=text, refresh=True)
        elif self._lines and now >= self._next_line:
            # Often at first, and seldom in a run of days.
            self._next_line = now + min(max((now - self._began) / 4, _FIRST_LINE_SECONDS), _LONGEST_SILENCE)
            say(text)

    def played_baselines(self, baselines: dict[str, Measures]) -> None:
        self._baselines = baselines
        for name, measures in baselines.items() if not self._quiet else ():
            say(f"baseline {name}: {scores.means(measures)}")

    def evaluated(self, steps: int, evaluation: Evaluation, is_best: bool) -> None:
        if self._quiet:
            return
        measures, successes = evaluation.measures, evaluation.successes
        rate = f", success {sum(successes) / len(successes):.0%}" if successes else ""
        say(f"evaluation at {steps:,} steps: {scores.means(measures)}{rate}" + "  (best so far)" * is_best)
        for name, theirs in self._baselines.items():
            say(f"  {scores.verdict(measures, name, theirs, self._objective)}")

    def diagnosed(self, diagnosis: Diagnosis) -> None:
        if diagnosis.steps != self._diagnosed_at:
            say(f"what may keep it from learning, at {diagnosis.steps:,} steps:", "yellow")
        self._diagnosed_at = diagnosis.steps
        show_diagnosis(diagnosis)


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
