"""What preflight says of metrics, rules and instances."""

import pytest
import yaml

from tests.helpers import command, finish, record_of
from tests.preflight.dry_runs import codes_of, dry_run, plan_of, refusal_of, said_in

pytestmark = pytest.mark.slow

HERE = "tests.preflight.envs"
ENDS, LOTTERY, QUEUE = f"{HERE}:Ends", f"{HERE}:Lottery", "tests.evaluation.envs:Queue"
NATIVE, TIMES = "--algo ppo --vec-env native", {"times": [0.1, 0.2, 0.3, 0.4, 0.5]}


@pytest.fixture
def entry(tmp_path):
    def flags(env=QUEUE, **settings):
        path = tmp_path / "my.yml"
        path.write_text(yaml.safe_dump({env: {"n_timesteps": 10**6} | settings}))
        return ["--algo", "ppo_mask", "--env", env, "-conf", path, "-f", tmp_path]

    return flags


def ends(info=None, **kwargs):
    return {"env": ENDS, "env_kwargs": {"info": info, **kwargs}}


@pytest.mark.parametrize(
    ("settings", "words", "code", "value"),
    [
        ({"metrics": ["flwo"]}, "", "unknown-metric", "flow, instance. Did you mean flow?"),
        ({"metrics": "flow, instance"}, "", "unknown-metric", "[flow, instance]"),
        ({"baselines": ["random", "random"]}, "", "given-twice", "random"),
        ({"objective": "min makespan"}, "", "unknown-metric", "objective: 'makespan'"),
        ({"objective": "max rewards"}, "", "unknown-metric", "reward?"),
        (ends({"cost": "high"}) | {"metrics": "cost"}, "", "metric-not-a-number", "str under 'cost'"),
        (ends({"cost": [1, 2]}) | {"metrics": "cost"}, "", "metric-not-a-number", "list under 'cost'"),
        (ends({"cost": 1}, truncates=True) | {"metrics": "costs"}, "", "unknown-metric", "cost?"),
        (ends({"cost": 1}, length=300) | {"metrics": "costs"}, "", "unknown-metric", "cost?"),
        (
            ends({"cost": 1}) | {"metrics": "cost", "eval_env_kwargs": {"info": {}}},
            "",
            "unknown-metric",
            "no keys",
        ),
        ({"metrics": "flwo"}, "--eval-freq -1", "unknown-metric", "flow?"),
        ({"env": LOTTERY, "metrics": "tickets"}, NATIVE, "unknown-metric", "ticket?"),
        ({"baselines": f"{HERE}.nothing"}, "", "cannot-import", f"baselines: the rule {HERE}.nothing"),
        ({"baselines": "nowhere.rule"}, "", "cannot-import", "named nowhere"),
        ({"baselines": ["random", f"{HERE}.no_mask"]}, "", "not-a-rule", "no_mask"),
        ({"baselines": f"{HERE}.raises"}, "", "rule-fails", "IndexError"),
        ({"baselines": f"{HERE}.first", "eval_options": TIMES}, "", "rule-fails", "move 2"),
        ({"imitate": f"{HERE}.first"}, "--eval-freq -1", "rule-fails", "picked 0"),
        ({"env": LOTTERY, "baselines": f"{HERE}.looks"}, NATIVE, "env-out-of-reach", "--vec-env native"),
        ({"eval_options": [TIMES, {"times": "soon"}]}, "", "options-fail", "number 2, {'times': 'soon'}"),
        ({"eval_options": [{"times": [0.5] * 3}]}, "", "options-fail", "number 1"),
        (
            {"env": LOTTERY, "eval_options": [{"ticket": 1}]},
            f"{NATIVE} --n-eval-envs 2",
            "conflict",
            "native",
        ),
        ({"eval_env_kwargs": {"m": 3}}, "", "cannot-make-env", "'m'"),
        ({"eval_env_kwargs": {"n": 3}}, "", "spaces-differ", "Discrete(3)"),
        (ends() | {"eval_env_kwargs": {"has_mask": False}}, "", "bad-mask", "evaluation env"),
    ],
)
def test_what_would_fail_in_an_evaluation_is_refused_at_its_line(entry, settings, words, code, value):
    problem = refusal_of(entry(**settings), words)
    assert problem.code == code
    assert value in f"{problem.what} {problem.fix}"
    assert "my.yml:" in problem.where


@pytest.mark.parametrize(
    ("settings", "words", "codes", "value"),
    [
        # Whether an episode has the objective goes by their count, and not by the seed.
        (
            ends({"cost": 1}, every=2) | {"objective": "min cost"},
            "",
            "seed-ignored metric-missing",
            "no score",
        ),
        (ends(truncates=True) | {"metrics": "cost"}, "", "metric-missing", "'cost'"),
        (ends({"cost": float("nan")}) | {"metrics": "cost"}, "", "metric-missing", "'cost'"),
        (
            {"stop_at": 0, "baselines": "random", "eval_seed": 0},
            "--eval-freq -1",
            "no-effect",
            "stop_at, baselines, eval_seed",
        ),
        ({"stop_patience": 3}, "-n 1e5", "no-effect", "4 evaluations"),
        ({"eval_options": [TIMES] * 3}, "--eval-episodes 2", "unplayed-instances", "first 2"),
        ({"eval_env_kwargs": {"drops": 2}}, "--eval-env-kwargs n:5", "no-effect", "eval_env_kwargs"),
    ],
)
def test_what_may_not_do_as_meant_is_a_warning(entry, settings, words, codes, value):
    warnings = plan_of(entry(**settings), words)["warnings"]
    assert codes_of(warnings) == codes.split()
    assert value in said_in(warnings[-1])


@pytest.mark.parametrize(
    ("settings", "words", "said"),
    [
        ({}, "", "set metrics: [flow, instance]"),
        ({"metrics": [], "baselines": f"{HERE}.looks", "eval_options": [TIMES], "stop_patience": 3}, "", ""),
        (ends({"cost": 1}, every=80) | {"metrics": "cost"}, "", ""),
        (ends({"is_success": True, "name": "a"}), "", ""),
        (ends(length=-1) | {"metrics": ["cost", "late"]}, "", "metrics are unchecked: cost, late"),
        (
            {"metrics": "cost", "vec_env_wrapper": "stable_baselines3.common.vec_env.VecMonitor"},
            "",
            "must come from vec_env_wrapper: cost",
        ),
        (ends(every=80) | {"env_wrapper": f"{HERE}.Drawn", "baselines": "random"}, "", "reset (episodes)"),
        (ends() | {"eval_options": [{"file": "a"}]}, "", "Does reset() read its options?"),
        (ends() | {"baselines": "random"}, "", "If the env has a single instance, none is held out"),
        ({"env": f"{HERE}:Slippery", "baselines": "random"}, "", ""),
        ({"metrics": [], "baselines": "random"}, "", ""),
        (ends() | {"baselines": "random", "env_wrapper": f"{HERE}.Drawn"}, "", ""),
        ({"env": LOTTERY, "metrics": "ticket", "n_envs": 3}, NATIVE, "seeds each round of 3 episodes"),
    ],
)
def test_a_note_is_one_line_that_strict_lets_pass(entry, settings, words, said):
    notes = plan_of(entry(**settings), words, "--strict")["notes"]
    assert [said in note for note in notes] == [True] * bool(said)


@pytest.mark.parametrize("words", ["--env Taxi-v4", "--env Taxi-v4 --eval-freq -1"])
def test_a_shipped_entry_gets_no_remark(words):
    assert plan_of("--algo ppo_mask --strict", words)["notes"] == []


@pytest.mark.parametrize(
    ("settings", "said"),
    [
        ({"env_kwargs": {"global_generator": True}, "metrics": []}, "its generators are seeded before each"),
        (ends(own_generator=True), "its generators are seeded before each"),
    ],
)
def test_the_plan_says_what_is_done_for_an_env_that_ignores_its_seed(entry, settings, said):
    (note,) = plan_of(entry(**settings))["notes"]
    assert said in note


@pytest.mark.parametrize(
    "settings",
    [
        {"eval_options": [{"instance": 0.5}]},
        {"env_wrapper": f"{HERE}.Reloading", "baselines": f"{HERE}.first"},
    ],
)
def test_an_instance_that_the_probe_has_loaded_is_not_taken_for_shared_state(entry, settings):
    plan = plan_of(entry(f"{HERE}:Reloaded", n_envs=4, **settings))
    assert (plan["repairs"], plan["worker_per_env"]) == ([], False)


def test_envpool_has_its_metrics_checked_and_takes_no_options(entry):
    pytest.importorskip("envpool")
    flags = entry("CartPole-v1", metrics="elapsed_steps", eval_options=[{"low": 0}])
    of_options, of_metric = dry_run(flags, "--algo ppo --vec-env envpool")["problems"]
    assert (of_options["code"], of_metric["code"]) == ("options-refused", "unknown-metric")
    assert "eval_options: EnvPool" in of_options["what"]
    assert "elapsed_step?" in of_metric["fix"]


def test_in_a_game_the_metrics_and_rules_are_tried_on_the_agents(entry):
    pytest.importorskip("mpe2")
    settings = {"metrics": "cost", "baselines": f"{HERE}.first"}
    plan = plan_of(entry("mpe2.simple_spread_v4:parallel_env", **settings), "--algo ppo")
    assert "metric-missing" in codes_of(plan["warnings"])
    of_rule, of_metric = dry_run(entry("pettingzoo.classic.tictactoe_v3:env", **settings))["problems"]
    assert (of_rule["code"], of_metric["code"]) == ("rule-fails", "unknown-metric")
    assert "picked 0" in of_rule["what"]
    assert "'cost'" in of_metric["what"]


def test_a_native_batch_plays_each_of_the_users_instances(entry):
    options = [{"ticket": ticket} for ticket in (0.25, 0.5, 0.75)]
    flags = entry(LOTTERY, objective="max ticket", eval_options=options, n_envs=4, n_steps=16)
    assert record_of(finish(flags, NATIVE, "-n 64").path)["score"] == 0.5


def test_the_plan_shows_the_evaluation_in_a_line(entry, capsys):
    flags = entry(objective="min flow", baselines=["random", f"{HERE}.looks"], eval_options=[TIMES] * 2)
    line = f"min flow, over 2 episodes of eval_options on 1 env, against random, {HERE}.looks\n"
    assert line in command(capsys, "train", flags, "--dry-run")[1]
    assert plan_of(flags)["evaluation"]["baselines"] == ["random", f"{HERE}.looks"]
