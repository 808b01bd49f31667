"""Each setting and each flag is declared once, and all else follows from that."""

import json
import shutil

import pytest

import vecmask
from docs import tables
from tests.helpers import ROOT, check, run
from vecmask.config.settings import RUN_KEYS, SETTINGS

DECLARATION = """
    max_episode_steps = Setting[int | None](
        optional(COUNT), None, Tag.PROBED, Tag.SCORES, Tag.SETS_TASK, help="cuts each episode off"
    )
"""
READ = """
        if self.params.max_episode_steps is not None:
            return {"max_episode_steps": self.params.max_episode_steps}
"""
USE = """
import json
import vecmask

def train(params, **flags):
    params = {"n_envs": 1, "n_steps": 32, "batch_size": 32, "n_epochs": 1, **params}
    flags |= {"n_timesteps": 32, "eval_freq": -1, "vec_env": "dummy", "verbose": 0, "seed": 1}
    try:
        vecmask.train("ppo", "CartPole-v1", params=params, **flags)
    except vecmask.ConfigError as error:
        return [[problem.where, problem.code, f"{problem.what} {problem.fix}"] for problem in error.problems]

if __name__ == "__main__":
    problems = {
        "trained": train({"max_episode_steps": "4"}, name="first"),
        "resumed": train({"max_episode_steps": 5}, name="first", resume=True),
        "zero": train({"max_episode_steps": 0}),
        "misspelt": train({"max_episode_step": 4}),
        "grid": train({}, grid={"max_episode_steps": [4, 5]}),
    }
    train({})
    vecmask.report("logs", "table.json", verbose=0)
    print(json.dumps(problems))
"""


def insert_before(path, anchor, lines):
    text = path.read_text("utf-8")
    assert text.count(anchor) == 1
    path.write_text(text.replace(anchor, lines + anchor), "utf-8")


@pytest.mark.slow
def test_a_setting_is_added_in_two_files(tmp_path):
    for folder in ("vecmask", "hyperparams", "docs"):
        shutil.copytree(ROOT / folder, tmp_path / folder)
    insert_before(tmp_path / "vecmask/config/settings.py", "    # Several agents\n", DECLARATION)
    anchor = "        if not evaluating:\n            return dict(self.params.env_kwargs)\n"
    insert_before(tmp_path / "vecmask/config/run_config.py", anchor, READ)
    (tmp_path / "use.py").write_text(USE)

    done = run("use.py", cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    problems = json.loads(done.stdout.splitlines()[-1])

    assert problems["trained"] is None
    folder = tmp_path / "logs/ppo/CartPole-v1_1"
    episodes = (folder / "0.monitor.csv").read_text().splitlines()[2:]
    assert [episode.split(",")[1] for episode in episodes] == ["4"] * 8
    assert "max_episode_steps: 4\n" in (folder / "CartPole-v1/config.yml").read_text()

    assert [problem[:2] for problem in problems["zero"]] == [["-params", "invalid-value"]]
    assert [problem[:2] for problem in problems["misspelt"]] == [["-params", "unknown-setting"]]
    assert [problem[:2] for problem in problems["grid"]] == [["--grid", "not-searchable"]]
    for case in ("misspelt", "resumed"):
        assert "max_episode_steps" in problems[case][0][2]

    groups = json.loads((tmp_path / "table.json").read_text())
    assert len(groups) == len({group["ranking"] for group in groups}) == 2

    run("-m docs.tables", cwd=tmp_path)
    manual = (tmp_path / "docs/reference.md").read_text("utf-8")
    assert "| `max_episode_steps` | cuts each episode off |" in manual


@pytest.mark.parametrize("page", tables.TABLES)
def test_the_manuals_tables_are_current(page):
    written = (tables.DOCS / page).read_text("utf-8")
    assert written == tables.current_text(page), "run: python -m docs.tables"


def test_each_key_of_our_own_has_a_row_in_the_manual():
    ours = [key for key, setting in SETTINGS.items() if key in RUN_KEYS or setting.only_for]
    assert [key for key in ours if not SETTINGS[key].help] == []


def test_a_setting_that_is_left_out_reads_as_its_algorithms_default_or_else_its_own():
    params = check("--algo dqn --env Nowhere-v0 -params eval_seed:1e3 gamma:2 frame_stack:None").config.params
    assert (params.eval_seed, params.gamma, params.frame_stack, params.batch_size) == (1000, 0.99, None, 32)
    params.env_kwargs["size"] = 3
    assert params.env_kwargs == {}


@pytest.mark.parametrize(
    ("flags", "where", "code"),
    [
        ({"learner": "fast"}, "--learner", "not-a-choice"),
        ({"pruner": "mean"}, "--pruner", "not-a-choice"),
        ({"step_timeout": float("nan")}, "--step-timeout", "invalid-value"),
        ({"eval_episodes": 0}, "--eval-episodes", "invalid-value"),
        ({"n_startup_trials": -1}, "--n-startup-trials", "invalid-value"),
        ({"n_workers": 2, "vec_env": "dummy"}, "--n-workers", "no-effect"),
        ({"n_workers": "many"}, "n_workers", "invalid-value"),
        ({"as_json": True}, "as_json", "unknown-flag"),
        ({"gamma": 0.9}, "gamma", "unknown-flag"),
    ],
)
def test_a_keyword_is_checked_as_its_flag_is_declared(flags, where, code):
    with pytest.raises(vecmask.ConfigError) as raised:
        vecmask.train("ppo", "CartPole-v1", dry_run=True, **flags)
    assert [(problem.where, problem.code) for problem in raised.value.problems] == [(where, code)]
