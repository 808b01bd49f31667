import shutil

import gymnasium as gym
import pytest

import vecmask
from docs import api
from tests.helpers import SMALL, finish

EXAMPLES = {name: api.parse(item).example for name, item in (api.EXPORTED | api.RETURNED).items()}


def test_the_page_is_current():
    assert api.PAGE.read_text("utf-8") == api.page(), "run: python -m docs.api"


@pytest.mark.parametrize("name", api.EXPORTED)
def test_a_public_name_explains_its_parameters_and_has_an_example(name):
    text, params, example = api.parse(api.EXPORTED[name])
    assert text
    assert [one for one in api.own_parameters(api.EXPORTED[name]) if not params.get(one)] == []
    assert name in example


@pytest.fixture(scope="module")
def logs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("logs")
    finish("--algo ppo_mask --env Taxi-v4 -n 32 --eval-freq -1 -params n_envs:1", SMALL, "-f", folder)
    return folder


SLOW = ("export", "MultiAgentVecEnv", "train", "tune", "StudyResult")


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=[pytest.mark.slow] if name in SLOW else [])
        for name, example in EXAMPLES.items()
        if example
    ],
)
def test_an_example_runs(name, logs, tmp_path, monkeypatch):
    shutil.copytree(logs, tmp_path / "logs")
    monkeypatch.chdir(tmp_path)
    exec(EXAMPLES[name], {"__name__": "example", "gym": gym, "vecmask": vecmask})  # noqa: S102
