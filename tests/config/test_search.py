import pytest

from vecmask.config.run_config import RunConfig
from vecmask.config.search import read_search


@pytest.mark.parametrize(
    ("path", "exists"),
    [("gamma", True), ("ortho_init", True), ("gama", False), ("policy_kwargs.ortho", False)],
)
def test_a_setting_can_be_kept_only_if_it_exists(path, exists):
    search = read_search(RunConfig().with_values({"search": {path: "keep"}}, "my.yml:3"))
    expected = [] if exists else [("my.yml:3", "unknown-setting")]
    assert [(problem.where, problem.code) for problem in search.problems] == expected
