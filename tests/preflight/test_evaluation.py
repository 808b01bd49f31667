"""What preflight says of metrics, rules and instances."""

import pytest
import yaml

from tests.helpers import check, command, finish, record_of, text_of

pytestmark = pytest.mark.slow

HERE = "tests.preflight.envs"
ENDS, LOTTERY, QUEUE = f"{HERE}:Ends", f"{HERE}:Lottery", "tests.evaluation.envs:Queue"
NATIVE, TIMES = "--algo ppo --vec-env native", {"times": [0.1, 0.2, 0.3, 0.4, 0.5]}


@pytest.fixture
def entry(tmp_path):
    def flags(env=QUEUE, **settings):
        (path := tmp_path / "my.yml").write_text(yaml.safe_dump({env: {"n_timesteps": 10**6} | settings}))
        return ["--algo", "ppo_mask", "--env", env, "-conf", path, "-f", tmp_path]

    return flags


def ends(info=None, **kwargs):
    return {"env": ENDS, "env_kwargs": {"info": info, **kwargs}}


@pytest.mark.parametrize(
    ("settings", "words", "said"),
    [
        ({"metrics": ["flwo"]}, "", "It has flow, instance. Did you mean flow?"),
        ({"metrics": "flow, instance"}, "", "Write them as a list: [flow, instance]"),
        ({"baselines": ["random", "random"]}, "", "baselines has random more than once"),
        ({"objective": "min makespan"}, "", "objective: 'makespan' is not in the last info"),
        ({"objective": "max rewards"}, "", "Did you mean reward?"),
        (ends({"cost": "high"}) | {"metrics": "cost"}, "", "a str under 'cost', not a number"),
        (ends({"cost": [1, 2]}) | {"metrics": "cost"}, "", "a list under 'cost'"),
        (ends({"cost": 1}, truncates=True) | {"metrics": "costs"}, "", "Did you mean cost?"),
        (ends({"cost": 1}, length=300) | {"metrics": "costs"}, "", "Did you mean cost?"),
        (ends({"cost": 1}) | {"metrics": "cost", "eval_env_kwargs": {"info": {}}}, "", "It has no keys"),
        ({"metrics": "flwo"}, "--eval-freq -1", "Did you mean flow?"),
        ({"env": LOTTERY, "metrics": "tickets"}, NATIVE, "Did you mean ticket?"),
        ({"baselines": f"{HERE}.nothing"}, "", f"baselines: the rule {HERE}.nothing cannot be imported"),
        ({"baselines": "nowhere.rule"}, "", "there is no module named nowhere"),
        ({"baselines": ["random", f"{HERE}.no_mask"]}, "", "cannot be called as a rule"),
        ({"baselines": f"{HERE}.raises"}, "", "raised IndexError"),
        ({"baselines": f"{HERE}.first", "eval_options": TIMES}, "", "at move 2, the rule"),
        ({"imitate": f"{HERE}.first"}, "--eval-freq -1", "picked 0, and the mask allows only"),
        ({"env": LOTTERY, "baselines": f"{HERE}.looks"}, NATIVE, "takes `env`, and --vec-env native has no"),
        ({"eval_options": [TIMES, {"times": "soon"}]}, "", "number 2, {'times': 'soon'}, fails in reset()"),
        ({"eval_options": [{"times": [0.5] * 3}]}, "", "number 1"),
        ({"env": LOTTERY, "eval_options": [{"ticket": 1}]}, f"{NATIVE} --n-eval-envs 2", "the same options"),
        ({"eval_env_kwargs": {"m": 3}}, "", "cannot be made"),
        ({"eval_env_kwargs": {"n": 3}}, "", "the evaluation env has the spaces"),
        (ends() | {"eval_env_kwargs": {"has_mask": False}}, "", "in the evaluation env, "),
    ],
)
def test_what_would_fail_in_an_evaluation_is_refused_at_its_line(entry, settings, words, said):
    (problem,) = check(entry(**settings), words).problems
    assert said in str(problem)
    assert "my.yml:" in problem.where


@pytest.mark.parametrize(
    ("settings", "words", "said"),
    [
        (ends({"cost": 1}, every=2) | {"objective": "min cost"}, "", "such an episode has no score"),
        (ends(truncates=True) | {"metrics": "cost"}, "", "ended with no number under 'cost'"),
        (ends({"cost": float("nan")}) | {"metrics": "cost"}, "", "ended with no number under 'cost'"),
        (
            {"stop_at": 0, "baselines": "random", "eval_seed": 0},
            "--eval-freq -1",
            "stop_at, baselines, eval_seed have no effect",
        ),
        ({"stop_patience": 3}, "-n 1e5", "needs 4 evaluations before the last step"),
        ({"eval_options": [TIMES] * 3}, "--eval-episodes 2", "3 instances, and play stops after the first 2"),
        ({"eval_env_kwargs": {"drops": 2}}, "--eval-env-kwargs n:5", "eval_env_kwargs has no effect"),
    ],
)
def test_what_may_not_do_as_meant_is_a_warning(entry, settings, words, said):
    warnings = check(entry(**settings), words).plan.warnings
    if "objective" in settings:  # Whether an episode has it goes by their count, and not by the seed.
        assert "ignores its seed" in str(warnings[0])
        warnings = warnings[1:]
    (warning,) = warnings
    assert said in str(warning)


@pytest.mark.parametrize(
    ("settings", "words", "said"),
    [
        ({}, "", "set metrics: [flow, instance]"),
        ({"metrics": [], "baselines": f"{HERE}.looks", "eval_options": [TIMES], "stop_patience": 3}, "", ""),
        (ends({"cost": 1}, every=80) | {"metrics": "cost"}, "", ""),
        (ends({"is_success": True, "name": "a"}), "", ""),
        (ends(length=-1) | {"metrics": ["cost", "late"]}, "", "metrics are unchecked: cost, late"),
        (
            {"metrics": "cost", "vec_env_wrapper": f"{HERE}.Scored"},
            "",
            "must come from vec_env_wrapper: cost",
        ),
        (ends() | {"eval_options": [{"file": "a"}]}, "", "Does reset() read its options?"),
        (ends() | {"baselines": "random"}, "", "If the env has a single instance, none is held out"),
        ({"env": f"{HERE}:Slippery", "baselines": "random"}, "", ""),
        ({"metrics": [], "baselines": "random"}, "", ""),
        (ends() | {"baselines": "random", "env_wrapper": f"{HERE}.Drawn"}, "", ""),
        ({"env": LOTTERY, "metrics": "ticket", "n_envs": 3}, NATIVE, "seeds each round of 3 episodes"),
    ],
)
def test_a_note_is_one_line_that_strict_lets_pass(entry, settings, words, said):
    notes = check(entry(**settings), words, "--strict").plan.notes
    assert [said in note for note in notes] == [True] * bool(said)


@pytest.mark.parametrize("words", ["--env Taxi-v4", "--env Taxi-v4 --eval-freq -1"])
def test_a_shipped_entry_gets_no_remark(words):
    assert check("--algo ppo_mask --strict", words).plan.notes == ()


@pytest.mark.parametrize(
    ("settings", "said"),
    [
        ({"env_kwargs": {"global_generator": True}, "metrics": []}, "its generators are seeded before each"),
        (ends(own_generator=True), "its generators are seeded before each"),
    ],
)
def test_the_plan_says_what_is_done_for_an_env_that_ignores_its_seed(entry, settings, said):
    (note,) = check(entry(**settings)).plan.notes
    assert said in note


@pytest.mark.parametrize(
    "settings",
    [
        {"eval_options": [{"instance": 0.5}]},
        {"env_wrapper": f"{HERE}.Reloading", "baselines": f"{HERE}.first"},
    ],
)
def test_an_instance_that_the_probe_has_loaded_is_not_taken_for_shared_state(entry, settings):
    plan = check(entry(f"{HERE}:Reloaded", n_envs=4, **settings)).plan
    assert (plan.repairs, plan.worker_per_env) == ((), False)


def test_envpool_has_its_metrics_checked_and_takes_no_options(entry):
    pytest.importorskip("envpool")
    settings = {"metrics": "elapsed_steps", "eval_options": [{"low": 0}]}
    said = text_of(check(entry("CartPole-v1", **settings), "--algo ppo --vec-env envpool").problems)
    assert "eval_options: EnvPool's reset takes no options" in said
    assert "Did you mean elapsed_step?" in said


def test_in_a_game_the_metrics_and_rules_are_tried_on_the_agents(entry):
    pytest.importorskip("mpe2")
    settings = {"metrics": "cost", "baselines": f"{HERE}.first"}
    plan = check(entry("mpe2.simple_spread_v4:parallel_env", **settings), "--algo ppo").plan
    assert "no number under 'cost'" in text_of(plan.warnings)
    flags = entry("pettingzoo.classic.tictactoe_v3:env", **settings)
    said = text_of(check(flags).problems)
    assert "'cost' is not in the last info" in said
    assert "picked 0, and the mask allows only" in said


@pytest.mark.slow
def test_a_native_batch_plays_each_of_the_users_instances(entry):
    options = [{"ticket": ticket} for ticket in (0.25, 0.5, 0.75)]
    flags = entry(LOTTERY, objective="max ticket", eval_options=options, n_envs=4, n_steps=16)
    assert record_of(finish(flags, NATIVE, "-n 64").path)["score"] == 0.5


def test_the_plan_shows_the_evaluation_in_a_line(entry, capsys):
    flags = entry(objective="min flow", baselines=["random", f"{HERE}.looks"], eval_options=[TIMES] * 2)
    line = f"min flow, over 2 episodes of eval_options on 1 env, against random, {HERE}.looks\n"
    assert line in command(capsys, "train", flags, "--dry-run")[1]
    assert check(flags).plan.as_json()["evaluation"]["baselines"] == ["random", f"{HERE}.looks"]
