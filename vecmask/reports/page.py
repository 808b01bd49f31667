"""The report as a file: one page that needs no network, or its learning curves, or its table."""

import io
import json
import math
import textwrap
from collections.abc import Sequence
from importlib import resources
from itertools import cycle
from pathlib import Path
from typing import Any, NamedTuple

import jinja2
from matplotlib import style
from matplotlib.axes import Axes
from matplotlib.colors import TABLEAU_COLORS
from matplotlib.figure import Figure, SubFigure
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter, MaxNLocator, StrMethodFormatter

from vecmask.play.verdicts import Estimate, spell
from vecmask.redaction import without_passwords
from vecmask.reports.seed_groups import Group, Ranking, shares_of
from vecmask.run.curves import LEARNER_CURVES, curve_name
from vecmask.run.files import write_bytes, write_csv, write_text
from vecmask.run.record import ACTIVITIES

_KINDS = {
    "steps": ("Training", "steps"),
    "seconds": ("Training", "seconds"),
    "evaluation": ("Evaluation", "steps"),
}
_ROW_INCHES = 2.6
_LEGEND_CHARACTERS = 150
_DASHES = ("--", "-.", (0, (1, 1)), (0, (8, 2)), (0, (4, 1, 1, 1, 1, 1)))
_COLOURS = [str(colour) for name, colour in TABLEAU_COLORS.items() if name != "tab:gray"]
_STYLE: Any = {
    "text.parse_math": False,
    "svg.fonttype": "none",
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
}


def write_report(path: Path, rankings: Sequence[Ranking], notes: Sequence[str]) -> None:
    """Write the kind of file that the path's suffix asks for."""
    match path.suffix.lower():
        case ".csv":
            write_csv(path, _as_rows(rankings))
        case ".json":
            write_text(path, json.dumps(_as_rows(rankings), indent=2) + "\n")
        case ".png":
            write_bytes(path, as_png(rankings))
        case _:
            write_text(path, as_html(rankings, notes))


def _as_rows(rankings: Sequence[Ranking]) -> list[dict[str, object]]:
    return [row for ranking in rankings for row in ranking.as_rows()]


def as_html(rankings: Sequence[Ranking], notes: Sequence[str]) -> str:
    environment = jinja2.Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True)
    environment.filters["show"] = lambda value, form: "" if value is None else format(value, form)
    environment.filters["spell"] = lambda value: "" if value is None else spell(value)
    template = resources.files(__package__).joinpath("page.html").read_text("utf-8")
    return environment.from_string(template).render(
        rankings=rankings,
        notes=without_passwords(notes),
        activities=ACTIVITIES,
        as_svg=as_svg,
        colour_of=colour_of,
        shares_of=shares_of,
    )


def colour_of(rank: int) -> str:
    """Return a group's colour. All but the best few are grey, since more colours cannot be told apart."""
    return _COLOURS[rank] if rank < len(_COLOURS) else "#c4c4c4"


class _Panel(NamedTuple):
    curve: str
    title: str
    unit: str
    baselines: dict[str, Estimate]


def _panels(ranking: Ranking) -> list[_Panel]:
    """Return three panels for each measure, and three of the learner's own if any run has recorded those."""
    baselines = ranking.baseline_lines
    panels = []
    for measure in ranking.measures:
        lines = {
            label: player.measures[measure]
            for label, player in baselines.items()
            if measure in player.measures
        }
        for kind, (phase, unit) in _KINDS.items():
            shown = lines if kind == "evaluation" else {}  # Training has other instances.
            panels.append(_Panel(curve_name(kind, measure), f"{phase} {measure}", unit, shown))
    if any(name in run.curves for run in ranking.runs for name in LEARNER_CURVES):
        panels += [_Panel(name, title, "steps", {}) for name, title in LEARNER_CURVES.items()]
    return panels


def _draw_panel(axes: Axes, panel: _Panel, groups: Sequence[Group]) -> None:
    for rank, group in reversed(list(enumerate(groups))):
        colour = colour_of(rank)
        curve = group.curve(panel.curve)
        if curve is not None:
            x, mean, low, high = curve
            form = "o-" if len(x) == 1 else "-"
            if rank < len(_COLOURS):
                axes.plot(x, mean, form, color=colour, linewidth=1.5)
                axes.fill_between(x, low, high, color=colour, alpha=0.15, linewidth=0)
            else:
                axes.plot(x, mean, form, color=colour, linewidth=0.7)
        for run in group.unfinished:
            if panel.curve in run.curves:
                axes.plot(*run.curves[panel.curve], ":", color=colour, linewidth=1)
    axes.set(title=panel.title if axes.lines else f"{panel.title}: none", xlabel=panel.unit)
    # 0.5 seconds would be "500m".
    ticks = EngFormatter(sep="") if panel.unit == "steps" else StrMethodFormatter("{x:,g}")
    axes.xaxis.set(major_locator=MaxNLocator(5), major_formatter=ticks)
    axes.yaxis.set_major_locator(MaxNLocator(5))
    lines = [
        axes.axhline(estimate.value, color="#444", linestyle=dashes, linewidth=1)
        for estimate, dashes in zip(panel.baselines.values(), cycle(_DASHES))
    ]
    if lines:
        axes.legend(lines, map(_shortened, panel.baselines), fontsize=7, handlelength=3)
    if not axes.lines:
        axes.set(xticks=[], yticks=[], xlabel="")
    elif panel.curve == "explained_variance":
        axes.set_ylim(max(min(axes.get_ylim()[0], -0.05), -1), 1.05)  # It has no lower bound.


def _shortened(label: str) -> str:
    """Keep the end of a long label, where a rule's path has its name."""
    if len(label) > 40:
        return f"...{label[-37:]}"
    return label


def _draw(figure: Figure | SubFigure, panels: Sequence[_Panel], groups: Sequence[Group]) -> None:
    for axes, panel in zip(figure.subplots(len(panels) // 3, 3).flat, panels, strict=True):
        _draw_panel(axes, panel, groups)


def as_svg(ranking: Ranking) -> str:
    """Draw one ranking's curves. The page's table is their legend. Matplotlib escapes the names in them."""
    file = io.StringIO()
    with style.context(["default", _STYLE]):
        panels = _panels(ranking)
        figure = Figure((11, _ROW_INCHES * len(panels) / 3), layout="constrained")
        _draw(figure, panels, ranking.groups)
        no_metadata = dict.fromkeys(("Creator", "Date", "Format", "Type"))
        figure.savefig(file, format="svg", metadata=no_metadata)
    text = file.getvalue()
    return text[text.index("<svg") :]


class _Legend(NamedTuple):
    labels: list[str]
    columns: int

    @classmethod
    def of(cls, groups: Sequence[Group]) -> "_Legend":
        """Lay the labels out in as many columns as fit the picture's width."""
        labels = [textwrap.fill(group.label, _LEGEND_CHARACTERS) for group in groups[: len(_COLOURS) + 1]]
        if len(groups) > len(labels):
            labels[-1] = f"the other {len(groups) - len(_COLOURS)}"
        return cls(labels, min(max(_LEGEND_CHARACTERS // (max(map(len, labels)) + 8), 1), 5))

    @property
    def inches(self) -> float:
        return 0.2 * math.ceil(sum(label.count("\n") + 1 for label in self.labels) / self.columns)

    def draw(self, figure: SubFigure) -> None:
        lines = [Line2D([], [], color=colour_of(rank)) for rank in range(len(self.labels))]
        place: dict[str, Any] = {"loc": "outside lower center", "ncols": self.columns, "frameon": False}
        # Set afterwards, since a label that starts with an underscore would be left out.
        legend = figure.legend(lines, ["-"] * len(lines), **place)
        for text, label in zip(legend.get_texts(), self.labels, strict=True):
            text.set_text(label)


def as_png(rankings: Sequence[Ranking]) -> bytes:
    """Draw all the rankings' curves in one picture, each with its title and a legend."""
    file = io.BytesIO()
    with style.context(["default", _STYLE]):
        sections = [(ranking, _panels(ranking), _Legend.of(ranking.groups)) for ranking in rankings]
        heights = [_ROW_INCHES * len(panels) / 3 + 0.4 + legend.inches for _, panels, legend in sections]
        figure = Figure((12, sum(heights)), layout="constrained")
        parts = figure.subfigures(len(heights), squeeze=False, height_ratios=heights)
        for part, (ranking, panels, legend) in zip(parts.flat, sections, strict=True):
            _draw(part, panels, ranking.groups)
            part.suptitle(ranking.title, fontweight="bold")
            legend.draw(part)
        figure.savefig(file, format="png", dpi=min(110, 60_000 / figure.get_figheight()))
    return file.getvalue()
