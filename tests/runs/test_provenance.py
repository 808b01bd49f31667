import subprocess
import sys
from dataclasses import replace
from importlib import metadata
from types import SimpleNamespace

import pytest

from tests.helpers import SMALL, finish, record_of, train
from vecmask.backends.factory import find_env
from vecmask.config.run_config import RunConfig
from vecmask.run import provenance

SHOP = """
import os
from tests.toys import Doors

class Shop(Doors):
    taken = 0

    def step(self, action):
        self.taken += 1
        assert self.taken < 250 or not os.environ.get("SHOP_BREAKS")
        return super().step(action)
"""


def git(folder, *words):
    who = ["-c", "user.name=A", "-c", "user.email=a@example.com", "-c", "commit.gpgsign=false"]
    return subprocess.check_output(["git", *who, "-C", folder, *words], text=True).strip()


def commit(folder):
    git(folder, "add", "-A")
    git(folder, "commit", "-qm", "Change", "--allow-empty")
    return git(folder, "rev-parse", "HEAD")


@pytest.fixture
def project(tmp_path, monkeypatch):
    (folder := tmp_path.resolve() / "my project").mkdir()
    (folder / "own_shop.py").write_text(SHOP)
    (folder / "prices.csv").write_text("1")
    git(folder, "init", "-q")
    monkeypatch.setenv("GIT_CEILING_DIRECTORIES", str(tmp_path.parent))
    monkeypatch.syspath_prepend(folder)
    yield folder
    sys.modules.pop("own_shop", None)


def code_of(cwd, env="own_shop:Shop", vec_env="auto", **flags):
    config = replace(RunConfig(env=env, cwd=str(cwd), vec_env=vec_env), **flags).with_absolute_paths()
    return provenance.code_of(SimpleNamespace(config=config, env=find_env(config), git_state=None))


def state_of(*args, **flags):
    code = code_of(*args, **flags)
    return code["git_commit"], code["git_dirty"]


def test_the_envs_repository_comes_before_that_of_the_working_folder(project, tmp_path):
    (other := tmp_path / "other").mkdir()
    git(other, "init", "-q")
    ours, theirs = commit(project), commit(other)
    assert state_of(other) == (ours, False)
    assert state_of(other, "CartPole-v1") == (theirs, False)


@pytest.mark.parametrize("log_folder", ["logs", "."])
@pytest.mark.parametrize(
    ("file", "dirty"),
    [
        ("prices.csv", True),
        ("rules/new.py", True),
        ("my.yml", True),
        ("slurm-1.out", False),
        ("{}/ppo/Shop_1/run.json", False),
        ("{}/ppo/Shop_1/wandb/code.py", False),
    ],
)
def test_changed_files_and_new_code_are_dirty_and_results_are_not(project, log_folder, file, dirty):
    (run := project / log_folder / "ppo/Shop_1").mkdir(parents=True)
    (run / "run.json").write_text("{}")
    head = commit(project)
    (path := project / file.format(log_folder)).parent.mkdir(exist_ok=True)
    path.write_text("2")
    assert state_of(project, log_folder=log_folder, conf_file="my.yml") == (head, dirty)


def test_without_a_commit_a_repository_or_git_it_is_unknown(project, tmp_path, monkeypatch):
    assert state_of(project) == state_of(tmp_path, "CartPole-v1") == (None, None)
    commit(project)
    monkeypatch.setenv("PATH", "")
    assert state_of(project) == (None, None)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("env", "vec_env", "package"),
    [
        ("Taxi-v4", "auto", "gymnasium"),
        ("CartPole-v1", "native", "gymnasium"),
        ("CartPole-v1", "envpool", "envpool"),
        ("classic/tictactoe-v3", "auto", "pettingzoo"),
    ],
)
def test_an_installed_env_has_its_packages_version(env, vec_env, package, tmp_path):
    pytest.importorskip(package)
    code = code_of(tmp_path, env, vec_env)
    assert (code["env_package"].lower(), code["env_version"]) == (package, metadata.version(package))


def test_an_own_env_has_the_version_of_its_distribution_or_else_its_modules(project):
    assert code_of(project)["env_version"] is None
    sys.modules["own_shop"].__version__ = "0.3"
    assert code_of(project)["env_version"] == "0.3"
    (info := project / "acme_envs-1.2.dist-info").mkdir()
    (info / "METADATA").write_text("Name: acme-envs\nVersion: 1.2\n")
    (info / "RECORD").write_text("own_shop.py,,\n")
    code = code_of(project)
    assert (code["env_package"], code["env_version"]) == ("acme-envs", "1.2")


@pytest.mark.slow
def test_a_resumed_run_keeps_the_code_that_it_started_with(project, monkeypatch):
    words = (
        "--algo ppo_mask --env own_shop:Shop -n 800 --vec-env dummy --eval-freq -1 --resume -params n_envs:1"
    )
    words = words, SMALL, "-f", project / "logs"
    first = commit(project)
    monkeypatch.setenv("SHOP_BREAKS", "1")
    for _ in range(2):
        record = record_of(train(*words).folder.path)
        assert (record["status"], "resumed_code" in record) == ("failed", False)
    second = commit(project)
    monkeypatch.delenv("SHOP_BREAKS")
    record = record_of(finish(*words).path)
    states = [(one["git_commit"], one["git_dirty"]) for one in (record["code"], *record["resumed_code"])]
    assert states == [(first, False), (second, False)]
