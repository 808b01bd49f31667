"""The report as one page that needs no network."""

from collections.abc import Sequence
from importlib import resources

import jinja2

from vecmask.errors import without_passwords
from vecmask.evaluation.statistics import spell
from vecmask.results import plots
from vecmask.results.groups import Group, baseline_rows, measures_of, shares_of
from vecmask.runs.record import ACTIVITIES


def as_html(groups_by_env: dict[str, list[Group]], notes: Sequence[str]) -> str:
    environment = jinja2.Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True)
    environment.filters["show"] = lambda value, form: "" if value is None else format(value, form)
    environment.filters["spell"] = lambda value: "" if value is None else spell(value)
    template = resources.files("vecmask.results").joinpath("page.html").read_text("utf-8")
    return environment.from_string(template).render(
        envs=groups_by_env,
        notes=without_passwords(notes),
        plots=plots,
        activities=ACTIVITIES,
        shares_of=shares_of,
        baseline_rows=baseline_rows,
        measures_of=measures_of,
    )
