"""On a terminal the commands draw live displays, which a pipe never shows."""

import os
import re
from contextlib import suppress

import pytest

from tests.helpers import SMALL, start

pty = pytest.importorskip("pty")
pytestmark = pytest.mark.slow
DOORS = "--algo ppo_mask --env tests.toys:Doors"


def on_a_terminal(*parts):
    ours, theirs = pty.openpty()
    environment = os.environ | {"TERM": "xterm", "COLUMNS": "120"}
    process, shown = start(*parts, stdout=theirs, stderr=theirs, env=environment), b""
    os.close(theirs)
    with suppress(OSError), os.fdopen(ours, "rb", 0) as screen:
        while chunk := screen.read(4096):
            shown += chunk
    assert process.wait() == 0, shown.decode()
    return re.sub(r"\x1b\[[\d;?]*[a-zA-Z]", "", shown.decode())


def test_training_and_playing_show_a_bar_with_lines_above_it(tmp_path):
    shown = on_a_terminal("train.py", DOORS, "-n 10000 --eval-freq 5000 -params", SMALL, "-f", tmp_path)
    assert re.search(r"━.* steps/s +0:00:\d\d left", shown)
    assert "evaluation at 5,000 steps" in shown
    assert "episode 2: reward" in on_a_terminal("enjoy.py", DOORS, "--no-render -n 20 -P -f", tmp_path)


def test_a_study_shows_a_live_table(tmp_path):
    shown = on_a_terminal(
        "train.py", DOORS, "-n 128 -optimize --n-trials 2 --no-optim-plots -params", SMALL, "-f", tmp_path
    )
    assert re.search(r"trial 0 +among the best +[\d.]+ +gamma:", shown)
    assert re.search(r"trial 1 +0%", shown)
