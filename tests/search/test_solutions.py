"""Files of solutions: as players, as teachers, and from CP-SAT."""

import json

import pytest

from tests.helpers import check, finish, json_of, raises, record_of, refused, run, text_of

pytestmark = pytest.mark.slow

ENVS = "tests.objective.envs"
ERRANDS = f"--env {ENVS}:Errands --vec-env dummy -params", ["objective:min waiting"]
NAMED = ["test_instances:{'a': {'options': {'times': [3, 1]}}, 7: {'options': {'times': [1, 2]}}}"]


@pytest.fixture
def file(tmp_path):
    def write(*lines, newline="\n", start=""):
        texts = [line if isinstance(line, str) else json.dumps(line) for line in lines]
        (tmp_path / "plans.jsonl").write_bytes((start + newline.join(texts)).encode())
        return tmp_path / "plans.jsonl"

    return write


def test_a_planners_file_is_matched_by_name_and_a_wrong_claim_is_named(file, capsys):
    lines = (
        {"name": 7, "actions": [0, 1], "solver": "x"},
        "",
        {"name": "a", "actions": [1.0, 0], "metrics": {"waiting": 4}},
    )
    _, result = json_of(
        "evaluate", file(*lines, newline="\r\n", start="\ufeff"), f"{ENVS}.first", *ERRANDS, NAMED
    )
    planner, rule = result["players"]
    assert [episode["metrics"]["waiting"] for episode in planner["episodes"]] == [5, 4]
    assert (planner["seconds"], rule["metrics"]["waiting"]) == (None, 5.5)
    assert "plans.jsonl:3 claims the waiting 4, and its actions give 5" in "".join(capsys.readouterr())


@pytest.mark.parametrize(
    ("line", "code", "named"),
    [
        ('{"name": "a", "actions": [1,', "bad-solutions", "jsonl:2"),
        ({"name": "a"}, "bad-solutions", "no actions"),
        ({"actions": [1]}, "bad-solutions", "which instance"),
        ({"seed": "one", "actions": [1]}, "bad-solutions", "seed"),
        ({"name": "b", "actions": [1]}, "unsolved-instance", "no line for a"),
    ],
)
def test_a_faulty_file_is_refused_before_anyone_plays(line, code, named, file):
    with refused(code, named):
        json_of("evaluate", file({"name": "7", "actions": [0, 1]}, line), *ERRANDS, NAMED)


@pytest.mark.parametrize(
    ("actions", "said"), [([1, 1], "action 2.*mask allows only"), ([1], "goes on after")]
)
def test_an_illegal_or_unfinished_solution_is_an_error_that_names_its_line(actions, said, file):
    path = file({"name": "7", "actions": [0, 1]}, {"name": "a", "actions": actions})
    with raises("RuleError", f"jsonl:2.*{said}"):
        json_of("evaluate", path, *ERRANDS, NAMED)


@pytest.fixture(scope="module")
def plans_of_two_rules(tmp_path_factory):
    path = tmp_path_factory.mktemp("plans") / "plans.jsonl"
    json_of("evaluate", f"{ENVS}.first {ENVS}.shortest --n-episodes 300 --solutions", path, *ERRANDS)
    return path


@pytest.mark.parametrize("settings", ["policy:SetPolicy", "normalize:True"])
def test_a_model_imitates_the_best_line_of_each_instance(settings, plans_of_two_rules, tmp_path, any_seed):
    path = plans_of_two_rules
    words = f"--algo ppo_mask -n 8 --seed {any_seed} --eval-freq -1 -f", tmp_path, *ERRANDS, settings
    imitation = record_of(finish(*words, f"n_envs:2 n_steps:4 batch_size:8 imitate:{path}").path)["imitation"]
    lines = list(map(json.loads, path.read_text().splitlines()))
    assert imitation["steps"] == sum(len(line["actions"]) for line in lines[300:])
    assert imitation["agreement"] > 0.75  # The first rule's lines would give 0.5.


def test_no_model_learns_from_a_test_instance_and_a_file_is_no_baseline(file):
    path = file({"name": "a", "seed": 1, "actions": [1, 0]})
    assert "test_instances" in text_of(check("--algo ppo_mask", *ERRANDS, NAMED, f"imitate:{path}").problems)
    assert "vecmask evaluate" in text_of(check("--algo ppo_mask", *ERRANDS, f"baselines:{path}").problems)


@pytest.mark.parametrize(("env", "flag"), [("Shop", ""), ("FlexibleShop", "--flexible")])
def test_cp_sats_schedules_stand_in_the_table_and_no_search_beats_an_optimum(env, flag, tmp_path):
    pytest.importorskip("immutabledict", reason="OR-Tools is not installed")
    named = {number: {"env_kwargs": {"n_jobs": 5, "n_machines": 4}} for number in range(2)}
    words = (
        f"--env examples.shop:{env} --vec-env dummy -params",
        ["objective:min makespan", f"test_instances:{named}"],
    )
    instances, schedules = tmp_path / "instances.jsonl", tmp_path / "cp_sat.jsonl"
    json_of("evaluate", "random", *words, "--solutions", instances)
    done = run("-m examples.cp_sat", instances, schedules, flag, "--seconds 60 --workers 1", fresh=True)
    assert done.returncode == 0, done.stderr
    _, result = json_of("evaluate", schedules, "examples.shop.most_work", *words, "--search none rollout:3")
    optimal, greedy, searched = (
        [-episode["reward"] for episode in player["episodes"]] for player in result["players"]
    )
    assert all(
        first <= second <= third for first, second, third in zip(optimal, searched, greedy, strict=True)
    )
    assert sum(optimal) < sum(greedy)
