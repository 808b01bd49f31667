"""What the Plan says of where actions are picked."""

import pytest

from tests.helpers import check, command, text_of
from vecmask.preflight.probing.host import _unevenness

DOORS = "--algo ppo_mask --env tests.toys:Doors --n-workers 2 -params n_envs:2"
CALLBACK = ["callback:[{'stable_baselines3.common.callbacks.LogEveryNTimesteps': {'n_steps': 64}}]"]
TORCH = ["policy_kwargs:dict(activation_fn=nn.Softplus)"]
WRAPPER = "vec_env_wrapper:stable_baselines3.common.vec_env.VecCheckNan"
BATCH = "action_mask:batch:tests.toys.doors_of_batch"


@pytest.mark.parametrize(
    ("words", "rollouts", "reason"),
    [
        ("", "workers", "the same result as in lockstep"),
        (["frame_stack:2", "normalize:{'norm_obs': False}"], "workers", "the same result as in lockstep"),
        ("--rollouts lockstep", "lockstep", "--rollouts lockstep"),
        ("normalize:True", "lockstep", "observation statistics change at each step"),
        (CALLBACK, "lockstep", "a callback may read each step"),
        (TORCH, "lockstep", "the policy runs in torch"),
        (WRAPPER, "lockstep", "a vec_env_wrapper may change each step"),
        (BATCH, "lockstep", "a batch: mask needs each step"),
        ("--learner stock", "lockstep", "only our ppo_mask and ppo can"),
        ("normalize:True --rollouts workers", "workers", "observation statistics are frozen for a rollout"),
        ([*CALLBACK, "--rollouts", "workers"], "workers", "callbacks are called after the envs have gone on"),
        ([*TORCH, "--rollouts", "workers"], "workers", "each worker loads torch"),
    ],
)
def test_the_plan_says_which_runs_and_why(words, rollouts, reason):
    report = check(DOORS, words)
    assert report.problems == []
    plan = report.plan.as_json()
    assert plan["rollouts"] == rollouts
    assert reason in plan["rollouts_reason"]


@pytest.mark.slow
def test_the_flag_gets_workers_where_auto_would_have_none():
    assert check("--env CartPole-v1").plan.rollouts == "lockstep"
    plan = check("--env CartPole-v1 --rollouts workers").plan
    assert (plan.rollouts, plan.vec_env, plan.n_workers > 0) == ("workers", "subproc", True)


@pytest.mark.parametrize(
    ("words", "said"),
    [
        (f"{DOORS} {WRAPPER}", "a vec_env_wrapper may change each step"),
        (f"{DOORS} {BATCH}", "a batch: mask needs each step"),
        (f"{DOORS} --learner stock", "only our ppo_mask and ppo can"),
        ("--algo dqn_mask --env Taxi-v4", "only our ppo_mask and ppo can"),
        ("--algo ppo_mask --env Taxi-v4 --vec-env dummy", "--vec-env dummy has no workers"),
        ("--env Pendulum-v1 -params use_sde:True", "gSDE is on"),
    ],
)
def test_the_flag_is_refused_where_the_workers_cannot_act(words, said):
    problems = check(words, "--rollouts workers").problems
    refusals = [problem for problem in problems if problem.code == "workers-cannot-act"]
    assert {problem.where for problem in refusals} == {"--rollouts"}
    assert said in text_of(refusals)


def test_a_misspelt_choice_is_refused():
    (problem,) = check("--rollouts worker").problems
    assert (problem.code, problem.where, "workers" in str(problem)) == ("not-a-choice", "--rollouts", True)


@pytest.mark.slow
def test_uneven_steps_point_to_the_flag_and_decide_nothing(capsys):
    uneven = DOORS.replace("toys:Doors", "rollout_envs:Uneven")
    code, said = command(capsys, "train", uneven, "normalize:True --dry-run --strict")
    said = " ".join(said.split())
    assert (code, "lockstep (observation statistics" in said) == (0, True)
    assert said.count("Try --rollouts workers") == 1
    for words in ("", WRAPPER, "normalize:True --rollouts lockstep"):
        assert "--rollouts workers" not in " ".join(check(uneven, words).notes)


def test_a_hiccup_or_two_of_the_machine_is_no_unevenness():
    assert _unevenness([1e-4] * 98 + [0.05] * 2, 1e-4) == _unevenness([1e-2] * 100, 1e-2) == ""
    said = _unevenness([1e-4] * 90 + [0.01] * 10, 1e-4)
    assert said == "10% of the env's steps take 10.0 ms where most take 0.1 ms"
