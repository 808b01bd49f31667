"""Rewrite the manual's tables of algorithms, settings and flags from their declarations.

python -m docs.tables
"""

import re
from dataclasses import MISSING
from functools import partial
from pathlib import Path

import typer.main

from vecmask.cli.app import make_app
from vecmask.config.algorithms import ALGORITHMS
from vecmask.config.flags import FIELDS, FLAGS, Panel, spellings
from vecmask.config.settings import SETTINGS

DOCS = Path(__file__).parent


def algorithm_rows():
    yield "`--algo`", "actions", "observations", "masks", "many envs", "skips invalid rows", "class"
    for algorithm in ALGORITHMS.values():
        many_envs = "yes"
        if algorithm.population:
            many_envs = "one a candidate"
        elif algorithm.off_policy:
            many_envs = "yes, if `train_freq` is in steps"
        path = (algorithm.ours or algorithm.stock).path
        yield (
            f"`{algorithm.name}`",
            ", ".join(algorithm.actions),
            ", ".join(kind for kind in ("vector", "image", "dict") if kind in algorithm.policies),
            "yes" if algorithm.masks else "",
            many_envs,
            "yes" if algorithm.skips_invalid_rows else "",
            f"`{path.partition('.')[0]}.{path.rpartition('.')[2]}`",
        )


def setting_rows():
    yield "key", "meaning"
    for key, setting in SETTINGS.items():
        if setting.help:
            yield f"`{key}`", setting.help
    yield "any other", "an argument of the algorithm's class"


def flag_rows():
    yield "flag", "default", "meaning"
    for panel in Panel:
        yield f"**{panel}**", "", ""
        for name, flag in FLAGS.items():
            if flag.panel != panel:
                continue
            meaning = flag.description
            if flag.see:
                meaning += f" [More]({flag.see})"
            yield ", ".join(f"`{spelling}`" for spelling in spellings(name)), default_of(name), meaning


def default_of(name):
    default = FIELDS[name].default
    if default is False or default in (MISSING, None, "", ()):
        return ""
    return f"`{default}`"


def options_of(command):
    for option in typer.main.get_command(make_app(command)).params:
        if option.param_type_name == "argument":
            yield f"`{option.name.upper()}`", option.help
        else:
            yield ", ".join(f"`{spelling}`" for spelling in option.opts), option.help


def command_rows(command):
    yield f"flag of {command}", "meaning"
    yield from options_of(command)


def reader_rows():
    yield "command and flag", "meaning"
    for command in ("ls", "report", "export"):
        for names, meaning in options_of(command):
            yield f"{command} {names}", meaning


TABLES = {
    "algorithms.md": [algorithm_rows],
    "reference.md": [setting_rows],
    "command-line.md": [
        flag_rows,
        partial(command_rows, "enjoy"),
        partial(command_rows, "evaluate"),
        reader_rows,
    ],
}


def current_text(page):
    """Return a page with its tables made anew. Each is found by its row of headings."""
    text = (DOCS / page).read_text("utf-8")
    for table in TABLES[page]:
        headings, *rows = table()
        lines = ["| " + " | ".join(cells) + " |" for cells in (headings, *rows)]
        lines.insert(1, "|---" * len(headings) + "|")
        (old_table,) = re.finditer(rf"^{re.escape(lines[0])}\n(\|.*\n)*", text, re.MULTILINE)
        text = text[: old_table.start()] + "\n".join(lines) + "\n" + text[old_table.end() :]
    return text


if __name__ == "__main__":
    for page in TABLES:
        (DOCS / page).write_text(current_text(page), "utf-8")
