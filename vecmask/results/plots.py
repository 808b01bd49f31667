"""Learning curves."""

import io
from collections.abc import Sequence
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.colors import TABLEAU_COLORS
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter, MaxNLocator

from vecmask.results.groups import Group

_PANELS = {
    "steps": ("Training reward", "steps"),
    "seconds": ("Training reward", "seconds"),
    "evaluation": ("Evaluation reward", "steps"),
}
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


def _draw(row: Sequence[Axes], groups: Sequence[Group]) -> None:
    for axes, (name, (title, unit)) in zip(row, _PANELS.items(), strict=True):
        for rank, group in reversed(list(enumerate(groups))):
            colour, stands_out = colour_of(rank), rank < len(_COLOURS)
            if curve := group.curve(name):
                x, mean, low, high = curve
                style, width = "o-" if len(x) == 1 else "-", 1.5 if stands_out else 0.7
                axes.plot(x, mean, style, color=colour, linewidth=width)
                if stands_out:
                    axes.fill_between(x, low, high, color=colour, alpha=0.15, linewidth=0)
            for run in group.unfinished:
                if name in run.curves:
                    axes.plot(*run.curves[name], ":", color=colour, linewidth=1)
        axes.set(title=title if axes.lines else f"No {title.lower()}", xlabel=unit)
        axes.xaxis.set(major_locator=MaxNLocator(5), major_formatter=EngFormatter(sep=""))
        axes.yaxis.set_major_locator(MaxNLocator(5))


def as_svg(groups: Sequence[Group]) -> str:
    """One env's curves, with no text of the user's in them: the page's table is the legend."""
    with matplotlib.rc_context(_STYLE):
        figure = Figure((11, 3))
        margins = {"left": 0.06, "right": 0.98, "bottom": 0.15, "top": 0.9}
        _draw(figure.subplots(1, 3, gridspec_kw=margins), groups)
        no_metadata = dict.fromkeys(("Creator", "Date", "Format", "Type"))
        figure.savefig(text := io.StringIO(), format="svg", metadata=no_metadata)
    return text.getvalue()[text.getvalue().index("<svg") :]


def as_png(groups_by_env: dict[str, list[Group]]) -> bytes:
    with matplotlib.rc_context(_STYLE):
        figure = Figure((12, 3.2 * len(groups_by_env)), layout="constrained")
        rows = figure.subplots(len(groups_by_env), 3, squeeze=False)
        for row, (env, groups) in zip(rows, groups_by_env.items(), strict=True):
            _draw(row, groups)
            labels = [group.label for group in groups[: len(_COLOURS)]]
            lines = [Line2D([], [], color=colour_of(rank)) for rank in range(len(labels))]
            row[0].set_ylabel(env)
            row[-1].legend(lines, labels, fontsize=7)
        figure.savefig(data := io.BytesIO(), format="png", dpi=min(110, 60_000 / figure.get_figheight()))
    return data.getvalue()
