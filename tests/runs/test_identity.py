"""Whether two runs are the same experiment: for resuming, baselines, studies and the report."""

import csv
import shutil
import sys

import numpy as np
import pytest

import vecmask
from tests.helpers import SMALL, record_of, refused, run

pytestmark = pytest.mark.slow

SOURCE = '''
from pathlib import Path

import gymnasium as gym
import numpy as np

PAY = 1.0


def bonus():
    return 0.0


class Stall(gym.Env):
    """Pays for the second good."""

    observation_space, action_space = gym.spaces.Box(0, 1, (2,)), gym.spaces.Discrete(2)

    def __init__(self, prices=(0.0,), file=None):
        self.extra = float(np.sum(prices)) + (float(open(file).read()) if file else 0)

    def action_masks(self):
        return np.ones(2, bool)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.np_random.random(2).astype(np.float32), {}

    def step(self, action):
        return np.zeros(2, np.float32), PAY * action + bonus() + self.extra, True, False, {}


def rule(obs, mask):
    return 1


CACHE, TERMS, FILE, API_KEY = {}, {"fee": 0}, None, ""


class Branch(Stall):
    def __init__(self, terms=TERMS, files=()):
        if "rent" not in CACHE:
            CACHE["rent"] = float((Path(__file__).parent / "rent.txt").read_text())
        super().__init__([terms["fee"], len(API_KEY), *(float(open(file).read()) for file in files)], FILE)
        self.sold = 0

    def step(self, action):
        self.sold += 1
        if self.sold == 400:
            with open("sales.log", "a") as log:
                log.write("400 sold")
        return super().step(action)
'''
JOB = f"-m vecmask train --algo ppo_mask --env stall:Stall --vec-env dummy -params n_envs:1 {SMALL}"
NAMED = "baselines:[stall.rule] --name first --resume --seed 0"
PARAMS = {"n_steps": 32, "batch_size": 32, "n_epochs": 1, "n_envs": 2, "baselines": ["stall.rule"]}


@pytest.fixture
def project(tmp_path):
    (tmp_path / "stall.py").write_text(SOURCE)
    (tmp_path / "rent.txt").write_text("0")
    return tmp_path


@pytest.fixture
def stall(project, monkeypatch):
    monkeypatch.chdir(project)
    monkeypatch.syspath_prepend(project)
    yield __import__("stall")
    del sys.modules["stall"]


def edit(project, old, new):
    source = (project / "stall.py").read_text()
    assert old in source
    (project / "stall.py").write_text(source.replace(old, new))
    shutil.rmtree(project / "__pycache__", ignore_errors=True)  # An edit in the same second could go unseen.


def train(project, *flags, code=0):
    done = run(JOB, *flags, cwd=project)
    assert done.returncode == code, done.stdout + done.stderr
    return " ".join((done.stdout + done.stderr).split())


def record(project):
    return record_of(project / "logs/ppo_mask/Stall_1")


def rules_score(path):
    return record_of(path)["held_out"]["players"][-1]["mean_reward"]


def report_rows(project):
    vecmask.report(project / "logs", output=project / "report.html", csv=project / "scores.csv")
    with (project / "scores.csv").open(encoding="utf-8") as file:
        return [row for row in csv.DictReader(file) if row["kind"] == "group"]


def test_comments_change_nothing_a_rule_is_played_again_and_an_env_is_another_experiment(project):
    train(project, NAMED, "-n 64")
    folder, before = project / "logs/ppo_mask/Stall_1", record(project)
    edit(project, '"""Pays for the second good."""', '"""Sells."""\n\n    # Two goods.')
    train(project, NAMED, "-n 64")
    assert record(project) == before

    edit(project, "return 1\n", "return 0 * 1\n")
    train(project, NAMED, "-n 64")
    assert (rules_score(folder), record(project)["baselines"]["stall.rule"]["mean_reward"]) == (0, 0)
    assert [record(project)[key] for key in ("num_timesteps", "score")] == [64, before["score"]]

    edit(project, "return 0.0", "return 10.0")
    assert "the env (bonus)" in train(project, NAMED, "-n 64", code=2)
    assert "--accept-changes" in train(project, NAMED, "-n 128", code=2)
    train(project, NAMED, "-n 128 --accept-changes")
    assert record(project)["accepted_changes"] == [{"steps": 64, "changed": ["the env (bonus)"]}]
    assert rules_score(folder) == 10


def test_other_data_behind_the_same_text_is_another_experiment(stall, project):
    prices, file = np.zeros(5000), project / "extra.txt"
    file.write_text("0")

    def resume():
        flags = {"env_kwargs": {"prices": prices, "file": "extra.txt"}, "name": "first", "resume": True}
        return vecmask.train("ppo_mask", stall.Stall, params=PARAMS, n_timesteps=64, vec_env="dummy", **flags)

    assert resume().path == resume().path
    prices[2500] = 1  # Its `repr` leaves out the middle.
    with refused("setting-changed", "env_kwargs"):
        resume()
    prices[2500] = 0
    file.write_text("7")
    with refused("code-changed", r"extra\.txt"):
        resume()
    assert len(vecmask.list_runs("logs")) == 1


def write_prices(project, *prices):
    files = [project / str(number) / "prices.txt" for number in range(len(prices))]
    for file, price in zip(files, prices, strict=True):
        file.parent.mkdir(exist_ok=True)
        file.write_text(str(price))
    return list(map(str, files))


def test_a_cache_a_log_and_the_source_file_are_no_data_but_each_file_of_one_name_is(stall, project):
    (project / "sales.log").write_text("an earlier run's")
    flags = {"env_kwargs": {"files": write_prices(project, 0, 0)}, "vec_env": "dummy", "eval_freq": -1}
    params = {"n_steps": 512, "batch_size": 512, "n_epochs": 1, "n_envs": 1}

    def resume():
        return vecmask.train(
            "ppo_mask", stall.Branch, params=params, n_timesteps=512, name="a", resume=True, **flags
        )

    first = resume()
    assert "400 sold" in (project / "sales.log").read_text()
    stall.CACHE["another"] = 1
    edit(project, "class Branch", "# A comment.\nclass Branch")
    assert resume() == first
    write_prices(project, 7, 0)
    with refused("code-changed", r"prices\.txt"):
        resume()


def test_a_class_attribute_that_overrides_a_bases_is_a_change(project):
    words = NAMED, "--env stall:Branch -n 32 --eval-freq -1"
    train(project, *words)
    edit(project, "class Branch(Stall):", "class Branch(Stall):\n    action_space = gym.spaces.Discrete(2)")
    assert "changes in the env" in train(project, *words, code=2)


def test_workers_get_what_the_caller_has_set_in_a_module(stall, project):
    stall.PAY, stall.API_KEY, stall.TERMS["fee"] = 5.0, "ten letters", 100
    (stall.FILE,) = write_prices(project, 1000)
    done = vecmask.train("ppo_mask", stall.Branch, params=PARAMS, n_timesteps=64, vec_env="subproc")
    assert rules_score(done.path) == 5 + len(stall.API_KEY) + 100 + 1000
    assert not [path for path in done.path.rglob("*.*") if b"ten letters" in path.read_bytes()]


def test_the_report_pools_seeds_of_one_env_and_ranks_other_problems_apart(project):
    train(project, "-n 64 --seeds 1 2")
    edit(project, "PAY = 1.0", "PAY = 100.0")
    train(project, "-n 64 --seed 3")
    train(project, "eval_seed:1 -n 64 --seed 4")
    rows = report_rows(project)
    assert sorted(row["runs"] for row in rows) == ["1", "1", "2"]
    page = (project / "report.html").read_text("utf-8")
    assert "ranked apart" in page
    assert page.count("Stall (") >= 3


def test_a_study_refuses_an_edited_env_until_that_is_accepted(project):
    study = "-n 64 -optimize --n-trials 1 --study-name first --no-optim-plots"
    train(project, study)
    edit(project, "PAY = 1.0", "PAY = 100.0")
    assert "the env (PAY)" in train(project, study, code=2)
    train(project, study, "--accept-changes")
    assert len((project / "logs/ppo_mask/studies/first/trials.csv").read_text().splitlines()) == 3
