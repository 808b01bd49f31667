"""Show trials and seeds as they go: a line for each that ends, and where it can be, a live table."""

import math
import time

from rich.table import Table
from rich.text import Text

from vecmask.config.objective import Objective
from vecmask.config.run_config import RunConfig
from vecmask.display.live import LiveArea
from vecmask.display.output import clock, say
from vecmask.evaluation.statistics import spell
from vecmask.redaction import without_passwords
from vecmask.tuning.driver import Row, TrialTable

_BEST_ROWS = 3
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


def _score(row: Row) -> float:
    return math.nan if row.score is None else row.score


class LiveTrialTable(TrialTable):
    """The table shows while `live` is entered. It has the best trials so far, and the running jobs."""

    def __init__(self, config: RunConfig) -> None:
        self._quiet, self._objective = config.verbose < 1, config.objective
        self._others = [name for name in config.metrics if name != config.objective.measure]
        self._running: dict[str, Row] = {}
        self._best: list[Row] = []
        self.live = LiveArea(not self._quiet)

    def note(self, text: str) -> None:
        say(text, "yellow")

    def changed(self, row: Row) -> None:
        self._running[row.name] = row
        if row.status != "running":
            del self._running[row.name]
            # Only trials have settings. Seeds and retrains are no rivals of one another.
            if row.settings and row.status == "finished" and not math.isnan(_score(row)):
                ranked = sorted([*self._best, row], key=lambda one: -self._objective.sign * _score(one))
                self._best = ranked[:_BEST_ROWS]
            if not self._quiet:
                took = clock(time.monotonic() - row.began)
                remark = row.remark or ("" if self.live.is_shown else describe_settings(row.settings))
                ending = row.stop_reason and f"(ended by {row.stop_reason})"
                parts = describe_scores(row.score, row.means, self._objective), took, remark, ending
                line = f"{row.name:<10} {row.status:<9} {'  '.join(filter(None, parts))}"
                say(line, _STYLES.get(row.status, "red"))
        if self.live.is_shown:
            self.live.draw(self._table())

    def _table(self) -> Table:
        rows = [(f"rank {place}", row) for place, row in enumerate(self._best, 1)]
        rows += [(f"{row.done:.0%}", row) for row in self._running.values()]
        table = Table(box=None, padding=(0, 2, 0, 0), expand=True, show_header=bool(rows))
        table.add_column("", no_wrap=True)
        table.add_column("state", no_wrap=True)
        for measure in (self._objective.measure, *self._others):
            table.add_column(Text(measure), no_wrap=True, justify="right")
        table.add_column("settings" if any(row.settings for _, row in rows) else "", no_wrap=True, ratio=1)
        for state, row in rows:
            values = row.score, *map(row.means.get, self._others)
            scores = ("" if value is None else spell(value) for value in values)
            cells = row.name, state, *scores, describe_settings(row.settings)
            table.add_row(*map(Text, cells), style=_STYLES[row.status])
        return table
