"""Learning curves."""

import io
from collections.abc import Sequence
from typing import Any

import matplotlib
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
    """Beyond the best few groups, colours could no longer be told apart."""
    return _COLOURS[rank] if rank < len(_COLOURS) else "#c4c4c4"


def _draw(row: Sequence[Any], groups: Sequence[Group]) -> None:
    for axes, (name, (title, unit)) in zip(row, _PANELS.items(), strict=True):
        for rank, group in reversed(list(enumerate(groups))):
            colour, stands_out = colour_of(rank), rank < len(_COLOURS)
            if curve := group.curve(name):
                x, mean, low, high = curve
                axes.plot(
                    x, mean, "o-" if len(x) == 1 else "-", color=colour, linewidth=1.5 if stands_out else 0.7
                )
                if stands_out:
                    axes.fill_between(x, low, high, color=colour, alpha=0.15, linewidth=0)
            for run in group.unfinished:
                if name in run.curves:
                    axes.plot(*run.curves[name], ":", color=colour, linewidth=1)
        axes.set(title=title if axes.lines else f"No {title.lower()}", xlabel=unit)
        axes.xaxis.set(major_locator=MaxNLocator(5), major_formatter=EngFormatter(sep=""))
        axes.yaxis.set_major_locator(MaxNLocator(5))


def as_svg(groups: Sequence[Group]) -> str:
    """With no text of the user's in it: the page's table is its legend."""
    with matplotlib.rc_context(_STYLE):
        figure = Figure((11, 3))
        _draw(
            figure.subplots(1, 3, gridspec_kw={"left": 0.06, "right": 0.98, "bottom": 0.15, "top": 0.9}),
            groups,
        )
        figure.savefig(
            text := io.StringIO(), format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type"))
        )
    return text.getvalue()[text.getvalue().index("<svg") :]


def as_png(groups_by_env: dict[str, list[Group]]) -> bytes:
    with matplotlib.rc_context(_STYLE):
        figure = Figure((12, 3.2 * len(groups_by_env)), layout="constrained")
        for row, (env, groups) in zip(
            figure.subplots(len(groups_by_env), 3, squeeze=False), groups_by_env.items(), strict=True
        ):
            _draw(row, groups)
            shown = groups[: len(_COLOURS)]
            row[0].set_ylabel(env)
            row[-1].legend(
                [Line2D([], [], color=colour_of(rank)) for rank in range(len(shown))],
                [group.label for group in shown],
                fontsize=7,
            )
        figure.savefig(data := io.BytesIO(), format="png", dpi=min(110, 60_000 / figure.get_figheight()))
    return data.getvalue()
