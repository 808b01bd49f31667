import re

import pyte
import pytest
import yaml

from tests.helpers import SMALL, command
from vecmask.display.scores import aligned

QUEUE = "tests.evaluation.envs:Queue"
SHORTEST, LONGEST = "tests.evaluation.envs.shortest", "tests.evaluation.envs.longest"


def test_wide_characters_keep_a_table_in_line():
    screen = pyte.Screen(20, 3)
    pyte.Stream(screen).feed("\r\n".join(aligned([["世界", "x"], ["abc", "x"]])))
    assert [screen.buffer[row][7].data for row in (0, 1)] == ["x", "x"]


@pytest.mark.slow
def test_a_table_of_test_instances_loses_no_score_on_a_narrow_screen(tmp_path, capsys, monkeypatch):
    instances = {
        f"queue{size}": {"options": {"times": [0.9, 0.1 * size, 0.5, 0.7, 0.6]}, "group": "g", "reference": 5}
        for size in (1, 2)
    }
    conf = tmp_path / "queue.yml"
    conf.write_text(yaml.safe_dump({QUEUE: {"objective": "min flow", "test_instances": instances}}))

    def shown(width):
        monkeypatch.setenv("COLUMNS", str(width))
        words = SHORTEST, LONGEST, f"random --env {QUEUE} --vec-env dummy -conf", conf
        said = command(capsys, "evaluate", *words)[1]
        return said[said.index("2 test instances:") : said.index("On flow")]

    def scores_in(tables):
        rows = "".join(re.findall(r"queue2 .*", tables))
        return re.findall(r"[\d.]+ \(\S+%\)", rows)

    wide, narrow = shown(200), shown(56)
    assert re.search(rf"reference +{SHORTEST} +{LONGEST} +random\n", wide)
    assert max(map(len, narrow.splitlines())) <= 56
    assert re.findall(r"(?m)^  player (\d) +(\S+)$", narrow) == [
        ("1", SHORTEST),
        ("2", LONGEST),
        ("3", "random"),
    ]
    assert re.findall(r"player \d", "".join(re.findall(r"(?m)^  flow .*", narrow))) == [
        "player 1",
        "player 2",
        "player 3",
    ]
    assert len(scores_in(wide)) == 3
    assert scores_in(narrow) == scores_in(wide)


@pytest.mark.slow
def test_each_ranking_of_a_grid_is_followed_by_its_own_baselines_and_verdicts(tmp_path, capsys):
    flags = f"--algo ppo_mask --env {QUEUE} -n 32 --vec-env dummy --grid env_kwargs.n:[3,6] -f", tmp_path
    said = command(
        capsys, "train", *flags, f"-params {SMALL} n_envs:1 final_episodes:5 baselines:{SHORTEST}"
    )[1]
    sizes = []
    for ranking in said.split("Ranked by")[1:]:
        (size,) = re.findall(r"1 +env_kwargs.n (\d)", ranking)
        assert re.findall(r"Baselines on .* env_kwargs.n (\d)", ranking) == [size]
        assert re.findall(r"On reward, .* env_kwargs.n (\d)", ranking) == [size]
        sizes.append(size)
    assert sorted(sizes) == ["3", "6"]
