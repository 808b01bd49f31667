"""Rewrite the manual's tables of algorithms, settings and flags from their declarations.

python -m docs.tables
"""

import re
from dataclasses import MISSING
from pathlib import Path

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


TABLES = {"algorithms.md": algorithm_rows, "configuration.md": setting_rows, "command-line.md": flag_rows}


def current_text(page):
    """Return a page with its table made anew. The table is found by its row of headings."""
    headings, *rows = TABLES[page]()
    lines = ["| " + " | ".join(cells) + " |" for cells in (headings, *rows)]
    lines.insert(1, "|---" * len(headings) + "|")
    old_table = re.compile(rf"^{re.escape(lines[0])}\n(\|.*\n)*", re.MULTILINE)
    text, count = old_table.subn(lambda _: "\n".join(lines) + "\n", (DOCS / page).read_text("utf-8"))
    if count != 1:
        raise ValueError(f"{page} has {count} tables that begin with {lines[0]}")
    return text


if __name__ == "__main__":
    for page in TABLES:
        (DOCS / page).write_text(current_text(page), "utf-8")
