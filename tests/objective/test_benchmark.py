"""`test_instances`: gaps by name and by group, in a run's final score, in `evaluate` and in the report."""

import csv

import numpy as np
import pytest

import vecmask
from tests.helpers import check, command, finish, json_of, record_of, text_of

pytestmark = pytest.mark.slow

ENVS = "tests.objective.envs"
ERRANDS = f"--algo ppo_mask --env {ENVS}:Errands --vec-env dummy"
ENTRY = f"""
default:
  policy: SetPolicy
  objective: min waiting
  baselines: [{ENVS}.shortest]
  n_timesteps: 300
  n_envs: 2
  n_steps: 32
  learning_rate: 0
  final_episodes: 3
  test_instances:
"""
INSTANCES = """
    sorted: {options: {times: [1, 2, 3]}, group: small, reference: 10}
    2024: {options: {times: [3, 2, 1]}, group: small, reference: 8}
    <b>long: {options: {times: [8, 7, 6, 5, 4, 3, 2, 1]}, env_kwargs: {n: 8}, group: large, reference: 120}
    unknown: {options: {times: [5, 1]}}
"""


@pytest.fixture
def conf(tmp_path):
    def write(instances=INSTANCES):
        (tmp_path / "errands.yml").write_text(ENTRY + instances)
        return "-conf", tmp_path / "errands.yml"

    return write


@pytest.mark.parametrize("layout", ["--vec-env dummy --n-envs 1", "--vec-env subproc --n-envs 2"])
def test_gaps_go_by_name_and_by_group(layout, conf, tmp_path):
    words = f"{ENVS}.first {ENVS}.shortest --env {ENVS}:Errands", layout, *conf()
    _, result = json_of("evaluate", *words, "--csv", tmp_path / "out.csv")
    first, shortest = result["players"]
    assert [episode["name"] for episode in first["episodes"]] == ["sorted", "2024", "<b>long", "unknown"]
    assert [episode["metrics"]["waiting"] for episode in first["episodes"]] == [10, 14, 204, 11]
    assert [episode["gap"] for episode in first["episodes"]] == [0, 75, 70, None]
    assert first["mean_gap"] == pytest.approx(145 / 3)
    assert {name: group["mean_gap"] for name, group in shortest["by_group"].items()} == {
        "small": 12.5,
        "large": 0,
        "ungrouped": None,
    }
    assert 0 < first["seconds"] < 5
    rows = list(csv.DictReader((tmp_path / "out.csv").read_text().splitlines()))
    assert [rows[1][key] for key in ("name", "group", "gap")] == ["2024", "small", "75.0"]


def ahead_when_small(obs, mask):
    """The best order for up to three errands, and the worst for more."""
    times = np.where(mask, obs[:, 0], np.nan)
    return np.nanargmin(times) if len(obs) < 8 else np.nanargmax(times)


def test_a_group_in_which_the_first_player_loses_is_named(conf, capsys):
    instances = """
    a: {options: {times: [900, 1]}, group: small, reference: 902}
    b: {options: {times: [1, 2]}, env_kwargs: {n: 8}, group: large, reference: 4}
    """
    _, said = command(
        capsys, "evaluate", f"{__name__}.ahead_when_small {ENVS}.first", ERRANDS, *conf(instances)
    )
    assert "behind in large" in said
    assert "behind in small" not in said


def test_a_run_is_scored_on_them_and_they_change_nothing_of_it(conf, tmp_path, capsys):
    words = ERRANDS, "--eval-freq 100 --seed 0 -params learning_rate:0.01"
    run = finish(*words, *conf(), "-f", tmp_path / "logs")
    without = finish(*words, "test_instances:None", *conf(), "-f", tmp_path / "other")
    np.testing.assert_equal(dict(np.load(run.evaluations)), dict(np.load(without.evaluations)))
    assert record_of(run.path)["score"] == record_of(without.path)["score"]

    final, *_, rule = record_of(run.path)["test"]["players"]
    assert (rule["name"], rule["mean_gap"]) == (f"{ENVS}.shortest", pytest.approx(25 / 3))
    _, again = json_of("evaluate", run.path)
    assert again["players"][0]["episodes"] == final["episodes"]

    page, table = tmp_path / "report.html", tmp_path / "report.csv"
    _, said = command(capsys, "report", tmp_path / "logs", "-o", page, "--csv", table)
    assert "12.50%" in said
    assert "&lt;b&gt;long" in page.read_text()
    agent, baseline = csv.DictReader(table.read_text().splitlines())
    assert float(agent["test/mean_gap"]) == pytest.approx(final["mean_gap"])
    assert float(baseline["test/group/small/mean_gap"]) == 12.5
    assert vecmask.Run(run.path).status == "finished"


@pytest.mark.parametrize(
    ("instance", "more", "code", "named"),
    [
        ("a: {refrence: 3}", "", "invalid-value", "reference"),
        ("a: {reference: best}", "", "invalid-value", "reference of a"),
        ("a: {env_kwargs: {size: 3}}", "", None, "test_instances: a"),
        ("a: {options: {time: [1]}}", "", None, "test_instances: a"),
        ("a: {env_kwargs: {n: 8}}", "-params policy:MlpPolicy", "spaces-differ", "SetPolicy"),
    ],
)
def test_an_instance_that_cannot_be_played_is_named_before_training(instance, more, code, named, conf):
    assert named in text_of(check(ERRANDS, *conf(f"    {instance}"), more).problems, code)
