"""A block marked `quick` is run, and one marked `file=NAME` is saved first. Other commands are parsed."""

import ast
import os
import re
import shlex
import shutil
import subprocess
import sys
from importlib.util import resolve_name
from pathlib import Path

import pytest
import typer.main

from tests.helpers import ROOT, run
from vecmask.cli.app import COMMANDS, make_app

PAGES = {
    page.name: page.read_text("utf-8") for page in (ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md")))
}
BLOCK = re.compile(r"^```(\w+) ?(\S*)\n(.*?)^```", re.MULTILINE | re.DOTALL)

# What the quick blocks of each page must print, and a file that they must leave.
RESULTS = {
    "architecture.md": ("4 on threaded", "logs/ppo_mask/Taxi-v4_1/Taxi-v4.zip"),
    "own-env.md": ("Illegal actions: 0", "logs/ppo_mask/Shop_1/Shop.zip"),
    "configuration.md": ("my.yml, CartPole-v1", "my.yml"),
    "backends.md": ("(4, 6)", "logs/ppo_mask/Knapsack-v1_1/Knapsack-v1.zip"),
    "first-scheduler.md": ("final model beats plant.modified_due", "scheduler.onnx"),
    "first-bot.md": ("Black plays 5", "logs/ppo_mask/Stones_1/Stones.zip"),
    "from-the-zoo.md": ("beats logs/ppo/Taxi-v4_1", "report.html"),
    "tuning.md": ("trained again on 2 new seeds", "logs/ppo_mask/studies/taxi/best.yml"),
    "multi-agent.md": ("As hunters", "logs/ppo/mpe-simple_spread-v4_1/run.json"),
    "games.md": ("As player_1", "logs/ppo_mask/open_spiel-leduc_poker_1/run.json"),
    "evaluation.md": ("wmdd beats examples.one_machine.edd by 1.29 [1.02, 1.55]", "one_machine.yml"),
    "policies.md": ("SetPolicy takes 10 items of 3 features", "logs/ppo_mask/OneMachine_1/run.json"),
    "objective.md": ("in groups of 4 episodes", "rule.py"),
    "search.md": ("tours.jsonl: logs/ppo_mask/Salesman_1 + rollout:2", "tours.jsonl"),
    "not-learning.md": ("The policy never moves", "logs/ppo_mask/Taxi-v4_1/diagnostics.jsonl"),
    "python.md": ("first finished", "logs/ppo_mask/OneMachine_1/run.json"),
    "run-format.md": ("learning_rate goes on from 0.0005", "logs/ppo_mask/Taxi-v4_1/run.json"),
    "results.md": ("agrees with torch", "report.html"),
}


def run_block(language, text, in_a_shell, **options):
    """Plain commands are run as forks, unless `in_a_shell`. Whatever has syntax in it is left to bash."""
    (options["cwd"] / "block").write_text(text)
    lines = text.replace("\\\n", " ").splitlines()
    if language == "python":
        yield run("block", fresh=False, **options)
    elif in_a_shell or not all(re.fullmatch(r"(python|vecmask) [\w .,:/=\[\]-]+", line) for line in lines):
        yield subprocess.run(["bash", "-e", "block"], capture_output=True, text=True, **options)
    else:
        for line in lines:
            yield run(line.removeprefix("python") if line.startswith("python") else f"-m {line}", **options)


@pytest.mark.parametrize("name", [name for name, text in PAGES.items() if " quick\n" in text])
@pytest.mark.slow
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
            for done in run_block(language, text, name == "own-env.md", cwd=tmp_path, env=environment):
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


def test_every_flag_is_in_the_manual():
    for command in COMMANDS:
        for option in flags_of(command).params:
            assert option.param_type_name == "argument" or any(
                re.search(rf"`{name}[` ]", PAGES["command-line.md"]) for name in option.opts
            ), option.opts


def test_links_lead_somewhere():
    for name, text in PAGES.items():
        prose = re.sub(r"(?s)```.*?```", "", text)
        for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose):
            path = (ROOT if name == "README.md" else ROOT / "docs") / (target or name)
            assert path.exists(), f"{name}: {target}"
            headings = re.findall(r"(?m)^#+ (.*)", PAGES[path.name]) if anchor else []
            assert not anchor or anchor in [
                re.sub(r"[^\w -]", "", line).lower().replace(" ", "-") for line in headings
            ]


@pytest.mark.slow
def test_each_message_that_troubleshooting_quotes_is_in_the_source():
    texts = [
        "".join(part.value if isinstance(part, ast.Constant) else "{}" for part in node.values)
        if isinstance(node, ast.JoinedStr)
        else str(node.value)
        for _, _, path in modules()
        for node in ast.walk(ast.parse(path.read_text("utf-8")))
        if isinstance(node, ast.JoinedStr | ast.Constant)
    ]
    source = "\n".join(texts)
    cells = re.findall(r"(?m)^\| (`.*?`) \|", PAGES["troubleshooting.md"])
    quotes = re.findall("`(.*?)`", " ".join(cells))
    assert len(quotes) > 40
    patterns = {quote: ".*".join(re.escape(part.strip()) for part in quote.split("...")) for quote in quotes}
    assert [quote for quote, pattern in patterns.items() if not re.search(pattern, source)] == []


def test_every_problem_has_a_code():
    without = [
        f"{name}:{node.lineno}"
        for _, name, path in modules()
        for node in ast.walk(ast.parse(path.read_text("utf-8")))
        if isinstance(node, ast.Call)
        and getattr(node.func, "id", None) == "Problem"
        and "code" not in [keyword.arg for keyword in node.keywords]
    ]
    assert without == []


@pytest.mark.slow
def test_the_examples_run(tmp_path):
    assert "illegal actions 0" in run("-m examples.library").stdout
    said = run("train.py --algo ppo_mask --env examples.packing:Packing -n 2048 -f", tmp_path).stdout
    assert "env:action_masks" in said
    assert "Finished at 2,048 steps" in said


def architecture():
    """Each part of the package, with the number of its row and what the row says of loading torch."""
    table = re.search(r"(?m)^\| part \| job \| loads torch \|\n.*\n((?:\|.*\n)+)", PAGES["architecture.md"])[
        1
    ]
    rows = [line.split("|")[1:-1] for line in table.splitlines()]
    return {
        part: (number, cells[-1].strip())
        for number, cells in enumerate(rows)
        for part in re.findall(r"`(\w+)(?:/|\.py)`", cells[0])
    }


def modules():
    """The package's modules below its top, as `(part, name, path)`."""
    for path in sorted((ROOT / "vecmask").rglob("*.py")):
        names = path.relative_to(ROOT).with_suffix("").parts
        if not names[1].startswith("__"):
            yield names[1], ".".join(names).removesuffix(".__init__"), path


def parts_used_by(source, package):
    """A public name, such as `vecmask.load`, counts as the part that defines it."""
    import vecmask

    names = []
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            module = resolve_name("." * node.level + (node.module or ""), package)
            names += [f"{module}.{alias.name}" for alias in node.names]
        elif isinstance(node, ast.Attribute) and isinstance(node.value, ast.Name):
            names.append(f"{node.value.id}.{node.attr}")
    used = {name.split(".")[1] for name in names if name.startswith("vecmask.")}
    return {
        getattr(vecmask, name).__module__.split(".")[1] if name in vecmask.__all__ else name
        for name in used
        if not name.startswith("__")
    }


@pytest.mark.parametrize(
    ("source", "parts"),
    [
        ("import vecmask.cli", {"cli"}),
        ("import os, vecmask.cli.app as app", {"cli"}),
        ("from vecmask.cli.app import run", {"cli"}),
        ("from vecmask import cli, tuning as studies", {"cli", "tuning"}),
        ("from vecmask import ConfigError, __version__", {"errors"}),
        ("import vecmask\nraise vecmask.MaskError", {"errors"}),
        ("def late():\n    from .. import cli", {"cli"}),
        ("from ..cli import app\nfrom . import decode", {"cli", "masks"}),
        ("import vecmask_extras.cli  # from vecmask.cli import app", set()),
    ],
)
def test_every_form_of_import_is_seen(source, parts):
    assert parts_used_by(source, "vecmask.masks") == parts


@pytest.mark.slow
def test_imports_follow_the_order_of_the_architecture():
    rows = {part: number for part, (number, _) in architecture().items()}
    assert rows.keys() == {part for part, _, _ in modules()}
    upwards = [
        f"{name} imports {other}"
        for part, name, path in modules()
        for other in parts_used_by(path.read_text("utf-8"), ".".join(path.parent.relative_to(ROOT).parts))
        if rows[other] > rows[part]
    ]
    assert upwards == []


def test_the_parts_that_are_said_to_load_no_torch_load_none():
    light = {part for part, (_, loads) in architecture().items() if loads == "no"}
    assert {"config", "masks"} <= light
    script = (
        "import importlib, sys\nfor name in sys.argv[1:]:\n"
        "    importlib.import_module(name)\n    assert 'torch' not in sys.modules, name"
    )
    done = run(["-c", script], [name for part, name, _ in modules() if part in light])
    assert done.returncode == 0, done.stderr
