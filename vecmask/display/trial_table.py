"""Show trials and seeds as they go: a live table on a terminal, and a line for each anywhere else."""

import math
import time

from rich.live import Live
from rich.table import Table
from rich.text import Text

from vecmask.config.objective import Objective
from vecmask.config.run_config import RunConfig
from vecmask.display.output import clock, console, say
from vecmask.errors import without_passwords
from vecmask.evaluation.statistics import spell
from vecmask.tuning.driver import Row, TrialTable

_BEST_ROWS = 5
_STYLES = {"running": "cyan", "finished": "green", "pruned": "dim"}


def describe_settings(settings: dict[str, object]) -> str:
    def short(value: object) -> str:
        return f"{value:.4g}" if isinstance(value, float) else str(value).replace(" ", "")

    items = without_passwords(settings).items()
    return " ".join(f"{path.rpartition('.')[2]}:{short(value)}" for path, value in items)


def describe_scores(score: float | None, means: dict[str, float], objective: Objective) -> str:
    """The objective first, and then the other measures."""
    others = {name: mean for name, mean in means.items() if name != objective.measure}
    shown = others if score is None else {objective.measure: score} | others
    return "  ".join(f"{name} {spell(value)}" for name, value in shown.items())


class LiveTrialTable(TrialTable):
    """On a terminal, `live` is the table, which shows while it is entered."""

    def __init__(self, config: RunConfig) -> None:
        self._quiet, self._objective = config.verbose < 1, config.objective
        self._others = [name for name in config.metrics if name != config.objective.measure]
        self._running: dict[str, Row] = {}
        self._best: list[Row] = []
        shows_table = console().is_terminal and not self._quiet
        self.live = Live(console=console(), auto_refresh=False, transient=True) if shows_table else None

    def note(self, text: str) -> None:
        say(text, "yellow")

    def changed(self, row: Row) -> None:
        self._running[row.name] = row
        if row.status != "running":
            del self._running[row.name]
            if row.status == "finished" and row.score is not None and not math.isnan(row.score):
                sign = self._objective.sign
                self._best = sorted([*self._best, row], key=lambda best: -sign * (best.score or 0))[
                    :_BEST_ROWS
                ]
            if not self._quiet:
                took = clock(time.monotonic() - row.began)
                remark = row.remark or ("" if self.live else describe_settings(row.settings))
                ending = row.stop_reason and f"(ended by {row.stop_reason})"
                parts = describe_scores(row.score, row.means, self._objective), took, remark, ending
                line = f"{row.name:<10} {row.status:<9} {'  '.join(filter(None, parts))}"
                say(line, _STYLES.get(row.status, "red"))
        if self.live is not None:
            self.live.update(self._table(), refresh=True)

    def _table(self) -> Table:
        table = Table(box=None, padding=(0, 2, 0, 0), expand=True)
        table.add_column("", no_wrap=True)
        table.add_column("state", no_wrap=True)
        for measure in (self._objective.measure, *self._others):
            table.add_column(Text(measure), no_wrap=True, justify="right")
        table.add_column("settings", no_wrap=True, ratio=1)
        for row in (*self._best, *self._running.values()):
            state = f"{row.done:.0%}" if row.status == "running" else "among the best"
            values = row.score, *map(row.means.get, self._others)
            scores = ("" if value is None else spell(value) for value in values)
            cells = row.name, state, *scores, describe_settings(row.settings)
            table.add_row(*map(Text, cells), style=_STYLES[row.status])
        return table
