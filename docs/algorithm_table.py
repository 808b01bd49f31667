"""Rewrite the table in algorithms.md from the algorithm table: python -m docs.algorithm_table"""

import re
from pathlib import Path

from vecmask.config.algorithms import ALGORITHMS

PAGE = Path(__file__).with_name("algorithms.md")


def table():
    lines = [
        "| `--algo` | actions | observations | masks | many envs | skips invalid rows | class |",
        "|---" * 7 + "|",
    ]
    for row in ALGORITHMS.values():
        observations = ", ".join(kind for kind in ("vector", "image", "dict") if kind in row.policies)
        many = (
            "one a candidate"
            if row.population
            else "yes, if `train_freq` is in steps"
            if row.off_policy
            else "yes"
        )
        source = row.ours or row.stock
        name = f"{source.path.partition('.')[0]}.{source.path.rpartition('.')[2]}"
        cells = (
            f"`{row.name}`",
            ", ".join(row.actions),
            observations,
            "yes" * row.masks,
            many,
            "yes" * row.skips_invalid_rows,
            f"`{name}`",
        )
        lines.append("| " + " | ".join(cells) + " |")
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    PAGE.write_text(re.sub(r"(?m)^\| `--algo`.*\n(\|.*\n)*", table(), PAGE.read_text("utf-8")), "utf-8")
