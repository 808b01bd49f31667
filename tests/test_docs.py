"""A block marked `quick` is run, and one marked `file=NAME` is saved first. Other commands are parsed."""

import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import typer.main

from docs import algorithm_table
from tests.helpers import ROOT, run
from vecmask.cli.app import COMMANDS, make_app
from vecmask.config.settings import RUN_TYPES

PAGES = {
    page.name: page.read_text("utf-8") for page in (ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md")))
}
BLOCK = re.compile(r"^```(\w+) ?(\S*)\n(.*?)^```", re.MULTILINE | re.DOTALL)

# What the quick blocks of each page must print, and a file that they must leave.
RESULTS = {
    "own-env.md": ("Illegal actions: 0", "logs/ppo_mask/Shop_1/Shop.zip"),
    "configuration.md": ("my.yml, CartPole-v1", "my.yml"),
    "backends.md": ("(4, 6)", "logs/ppo_mask/Knapsack-v1_1/Knapsack-v1.zip"),
    "tuning.md": ("2 of 2 seeds finished", "logs/ppo_mask/studies/taxi/best.yml"),
    "multi-agent.md": ("As player_1", "logs/ppo/mpe-simple_spread-v4_1/run.json"),
    "results.md": ("agrees with torch", "report.html"),
}


@pytest.mark.parametrize("name", [name for name, text in PAGES.items() if " quick\n" in text])
def test_a_pages_quick_blocks_run(name, tmp_path):
    for script in ("train.py", "enjoy.py"):
        shutil.copy(ROOT / script, tmp_path)
    environment = os.environ | {
        "PYTHONPATH": str(ROOT),
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
    }
    said = ""
    for language, mark, text in BLOCK.findall(PAGES[name]):
        if mark.startswith("file="):
            (tmp_path / mark.removeprefix("file=")).write_text(text)
        elif mark == "quick":
            (tmp_path / "block").write_text(text)
            words = [sys.executable, "block"] if language == "python" else ["bash", "-e", "block"]
            done = subprocess.run(words, cwd=tmp_path, env=environment, capture_output=True, text=True)
            assert done.returncode == 0, f"{text}\n{done.stderr}"
            said += done.stdout
    assert RESULTS[name][0] in said
    assert (tmp_path / RESULTS[name][1]).exists()


def flags_of(command):
    return typer.main.get_command(make_app(command))


def test_every_command_in_the_docs_has_flags_that_exist():
    text = "\n".join(PAGES.values()).replace("\\\n", " ")
    found = re.findall(
        r"(?m)^(?:python (train|enjoy)\.py|.*\bvecmask (train|enjoy|report|export)) (-[^#\n`|]*)(?:#.*)?$",
        text,
    )
    assert len(found) > 15
    for script, command, words in found:
        assert flags_of(script or command).make_context("", shlex.split(words)).params


def test_every_flag_and_key_is_in_the_manual():
    for command in COMMANDS:
        for option in flags_of(command).params:
            assert option.param_type_name == "argument" or any(
                re.search(rf"`{name}[` ]", PAGES["command-line.md"]) for name in option.opts
            ), option.opts
    assert [key for key in RUN_TYPES if f"`{key}`" not in PAGES["configuration.md"]] == []


def test_links_lead_somewhere():
    for name, text in PAGES.items():
        for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
            path = (ROOT if name == "README.md" else ROOT / "docs") / (target or name)
            assert path.exists(), f"{name}: {target}"
            headings = re.findall(r"(?m)^#+ (.*)", PAGES[path.name]) if anchor else []
            assert not anchor or anchor in [
                re.sub(r"[^\w -]", "", line).lower().replace(" ", "-") for line in headings
            ]


def test_the_table_of_algorithms_is_current():
    assert algorithm_table.table() in PAGES["algorithms.md"], "run: python -m docs.algorithm_table"


def test_the_examples_run(tmp_path):
    assert "illegal actions 0" in run("-m examples.library").stdout
    said = run("train.py --algo ppo_mask --env examples.packing:Packing -n 2048 -f", tmp_path).stdout
    assert "env:action_masks" in said
    assert "Finished at 2,048 steps" in said


def test_imports_follow_the_order_of_the_architecture():
    rows = re.findall(r"(?m)^\| `(\w+)(?:/|\.py)` \|", PAGES["architecture.md"])
    for path in (ROOT / "vecmask").rglob("*.py"):
        own = path.relative_to(ROOT / "vecmask").parts[0].removesuffix(".py")
        for other in re.findall(r"from vecmask\.(\w+)", path.read_text("utf-8")) if own[0] != "_" else ():
            assert rows.index(other) <= rows.index(own), f"{path} imports {other}"
