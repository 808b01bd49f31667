"""Learning curves."""

import io
import math
import textwrap
from collections.abc import Sequence
from itertools import cycle
from typing import Any, NamedTuple

from matplotlib import style
from matplotlib.axes import Axes
from matplotlib.colors import TABLEAU_COLORS
from matplotlib.figure import Figure, SubFigure
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter, MaxNLocator, StrMethodFormatter

from vecmask.evaluation.statistics import Estimate
from vecmask.results.groups import Group, baseline_lines, measures_of
from vecmask.results.reading import LEARNER_CURVES, curve_name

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


def colour_of(rank: int) -> str:
    """A group's colour. All but the best few are grey, since more colours cannot be told apart."""
    return _COLOURS[rank] if rank < len(_COLOURS) else "#c4c4c4"


class _Panel(NamedTuple):
    curve: str
    title: str
    unit: str
    baselines: dict[str, Estimate]


def _panels(groups: Sequence[Group]) -> list[_Panel]:
    """Three for each measure, and three of the learner's own if any run has recorded those."""
    panels, baselines = [], baseline_lines(groups)
    for measure in measures_of(groups):
        lines = {label: one.measures[measure] for label, one in baselines.items() if measure in one.measures}
        for kind, (phase, unit) in _KINDS.items():
            own = lines if kind == "evaluation" else {}  # Training has other instances.
            panels.append(_Panel(curve_name(kind, measure), f"{phase} {measure}", unit, own))
    if any(name in run.curves for group in groups for run in group.runs for name in LEARNER_CURVES):
        panels += [_Panel(name, title, "steps", {}) for name, title in LEARNER_CURVES.items()]
    return panels


def _draw_panel(axes: Axes, panel: _Panel, groups: Sequence[Group]) -> None:
    for rank, group in reversed(list(enumerate(groups))):
        colour, stands_out = colour_of(rank), rank < len(_COLOURS)
        if curve := group.curve(panel.curve):
            x, mean, low, high = curve
            form, width = "o-" if len(x) == 1 else "-", 1.5 if stands_out else 0.7
            axes.plot(x, mean, form, color=colour, linewidth=width)
            if stands_out:
                axes.fill_between(x, low, high, color=colour, alpha=0.15, linewidth=0)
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
    """A rule's name is at the end of its path."""
    return label if len(label) <= 40 else f"...{label[-37:]}"


def _draw(figure: Figure | SubFigure, panels: Sequence[_Panel], groups: Sequence[Group]) -> None:
    for axes, panel in zip(figure.subplots(len(panels) // 3, 3).flat, panels, strict=True):
        _draw_panel(axes, panel, groups)


def as_svg(groups: Sequence[Group]) -> str:
    """One ranking's curves. The page's table is their legend. Matplotlib escapes the names in them."""
    with style.context(["default", _STYLE]):
        panels = _panels(groups)
        figure = Figure((11, _ROW_INCHES * len(panels) / 3), layout="constrained")
        _draw(figure, panels, groups)
        no_metadata = dict.fromkeys(("Creator", "Date", "Format", "Type"))
        figure.savefig(text := io.StringIO(), format="svg", metadata=no_metadata)
    return text.getvalue()[text.getvalue().index("<svg") :]


class _Legend(NamedTuple):
    labels: list[str]
    columns: int

    @classmethod
    def of(cls, groups: Sequence[Group]) -> "_Legend":
        """In as many columns as fit the picture's width."""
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


def as_png(groups_by_env: dict[str, list[Group]]) -> bytes:
    with style.context(["default", _STYLE]):
        panels = {env: _panels(groups) for env, groups in groups_by_env.items()}
        legends = {env: _Legend.of(groups) for env, groups in groups_by_env.items()}
        heights = [_ROW_INCHES * len(panels[env]) / 3 + 0.4 + legends[env].inches for env in panels]
        figure = Figure((12, sum(heights)), layout="constrained")
        parts = figure.subfigures(len(heights), squeeze=False, height_ratios=heights)
        for part, (env, groups) in zip(parts.flat, groups_by_env.items(), strict=True):
            _draw(part, panels[env], groups)
            part.suptitle(env, fontweight="bold")
            legends[env].draw(part)
        figure.savefig(data := io.BytesIO(), format="png", dpi=min(110, 60_000 / figure.get_figheight()))
    return data.getvalue()
