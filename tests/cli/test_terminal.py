"""What is on the screen of a terminal, which an emulator works out from all that a command has written."""

import os
import re
from contextlib import suppress

import pyte
import pytest

from tests.helpers import SMALL, start

pty = pytest.importorskip("pty")
pytestmark = pytest.mark.slow
LARGE, TINY = (110, 45), (60, 12)
either_size = pytest.mark.parametrize("size", [LARGE, TINY])
DOORS = "--algo ppo_mask --env tests.toys:Doors"
BAR = re.compile(r"━.* \d+%  [\d,]+ steps")


def on_a_terminal(size, *parts):
    """Each screen that was shown, and the lines that stay, with those that have scrolled off."""
    ours, theirs = pty.openpty()
    environment = os.environ | {"TERM": "xterm", "COLUMNS": str(size[0]), "LINES": str(size[1])}
    process = start(*parts, stdout=theirs, stderr=theirs, env=environment)
    os.close(theirs)
    screen, screens = pyte.HistoryScreen(*size, history=1000), []
    stream = pyte.ByteStream(screen)
    with suppress(OSError), os.fdopen(ours, "rb", 0) as terminal:
        while chunk := terminal.read(4096):
            stream.feed(chunk)
            screens.append("\n".join(screen.display))
    gone = ["".join(line[column].data for column in range(size[0])) for line in screen.history.top]
    lines = [line.rstrip() for line in (*gone, *screen.display)]
    assert process.wait() == 0, lines
    assert not screen.cursor.hidden
    return screens, lines


@either_size
def test_lines_go_above_the_bar_and_the_bar_goes_at_the_end(size, tmp_path):
    words = DOORS, "-n 3000 --eval-freq 1000 -params n_envs:4", SMALL, "-f", tmp_path
    screens, lines = on_a_terminal(size, "train.py", *words)
    assert max(len(BAR.findall(screen)) for screen in screens) == 1
    assert [line[:19] for line in lines if "evaluation at" in line] == [
        f"evaluation at {n},000" for n in (1, 2, 3)
    ]
    assert not [line for line in lines if "━" in line]
    _, lines = on_a_terminal(size, "enjoy.py", DOORS, "--no-render -n 20 -P -f", tmp_path)
    assert [line for line in lines if line.startswith("  episode 2: reward")]
    assert not [line for line in lines if "━" in line]


@either_size
def test_a_study_has_one_table_and_leaves_a_line_for_each_trial(size, tmp_path):
    words = DOORS, "-n 128 -optimize --n-trials 8 --no-optim-plots -params", SMALL, "-f", tmp_path
    screens, lines = on_a_terminal(size, "train.py", *words)
    assert max(len(re.findall(r"state +reward", screen)) for screen in screens) == 1
    assert any(re.search(r"trial \d +rank 1 +[\d.]+ +gamma:.*(\n.*){3}trial 7 +0%", one) for one in screens)
    assert [line.split()[:3] for line in lines if line.startswith("trial")] == [
        ["trial", str(number), "finished"] for number in range(8)
    ]
    assert not [line for line in lines if re.search(r"state +reward|rank \d", line)]


def test_seeds_are_not_ranked(tmp_path):
    screens, _ = on_a_terminal(LARGE, "train.py", DOORS, "-n 256 --seeds 1 2 -params", SMALL, "-f", tmp_path)
    assert any(re.search(r"seed 2 +0%", screen) for screen in screens)
    assert not any(re.search(r"rank \d|the best", screen) for screen in screens)


@either_size
def test_a_switch_has_no_type_beside_it(size):
    for words in ("train.py --help", "-m vecmask --help", "-m vecmask evaluate --help"):
        text = "\n".join(on_a_terminal(size, words)[1])
        assert "--help" in text
        assert not re.search(r"<\w+>", text)
