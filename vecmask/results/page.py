"""The report as a file: one page that needs no network, or its curves, or its table."""

import json
from collections.abc import Sequence
from importlib import resources
from pathlib import Path

import jinja2

from vecmask.evaluation.statistics import spell
from vecmask.redaction import without_passwords
from vecmask.results import plots, tables
from vecmask.results.groups import Group, baseline_rows, measures_of, shares_of
from vecmask.runs.files import write_bytes, write_text
from vecmask.runs.record import ACTIVITIES


def write_report(path: Path, groups_by_env: dict[str, list[Group]], notes: Sequence[str]) -> None:
    match path.suffix.lower():
        case ".csv":
            tables.write_csv(path, as_rows(groups_by_env))
        case ".json":
            write_text(path, json.dumps(as_rows(groups_by_env), indent=2) + "\n")
        case ".png":
            write_bytes(path, plots.as_png(groups_by_env))
        case _:
            write_text(path, as_html(groups_by_env, notes))


def as_rows(groups_by_env: dict[str, list[Group]]) -> list[dict[str, object]]:
    rows = []
    for title, groups in groups_by_env.items():
        for group in groups:
            settings = {f"setting_{key}": value for key, value in group.differences.items()}
            rows.append(group.as_row() | {"ranking": title} | settings)
        rows += [baseline.as_row() | {"ranking": title} for baseline in baseline_rows(groups)]
    return rows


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
