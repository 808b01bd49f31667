"""What preflight advises when an env cannot be found or made."""

import pytest
import yaml

from tests.preflight.dry_runs import dry_run, refusal_of

HERE = "tests.preflight.envs"
LOADED = f"{HERE}:Loaded"
NOT_MADE = "cannot-make-env"


@pytest.fixture
def entry(tmp_path):
    def flags(env, **settings):
        path = tmp_path / "my.yml"
        path.write_text(yaml.safe_dump({env: {"n_timesteps": 4096} | settings}))
        return ["--algo", "ppo", "--env", env, "-conf", path]

    return flags


@pytest.mark.slow
@pytest.mark.parametrize(
    ("env", "settings", "code", "fix"),
    [
        (LOADED, {}, "no-spaces", "--env-kwargs. It takes times, scale."),
        (LOADED, {"env_kwargs": {"tiems": 1}}, NOT_MADE, "times?"),
        (LOADED, {"env_kwargs": {"jobs": 1}}, NOT_MADE, "times, scale."),
        (LOADED, {"rank_kwarg": "rank"}, NOT_MADE, "times, scale."),
        (LOADED, {"env_kwargs": {"times": [1, 2]}}, NOT_MADE, "dict(times=my_module.ARRAY)"),
        (LOADED, {"env_kwargs": {"times": "np.array([1])"}}, NOT_MADE, "dict(times=np.array([1]))"),
        (LOADED, {"env_kwargs": {"times": f"{HERE}.TIMES"}}, NOT_MADE, f"dict(times={HERE}.TIMES)"),
        (LOADED, {"env_kwargs": {"times": "a few"}}, NOT_MADE, "Fix the setting, or the code."),
        ("FrozenLake-v1", {"env_kwargs": {"slippery": True}}, NOT_MADE, "is_slippery?"),
        (
            "CartPole-v1",
            {"env_wrapper": {"gymnasium.wrappers.TimeLimit": {"max_steps": 5}}},
            "cannot-wrap",
            "max_episode_steps.",
        ),
        ("tests.preflight:Loaded", {}, "unknown-env", f"{LOADED}?"),
    ],
)
def test_the_fix_names_the_argument_or_the_module(entry, env, settings, code, fix):
    problem = refusal_of(entry(env, **settings))
    assert problem.code == code
    assert problem.fix.endswith(fix)


@pytest.mark.slow
@pytest.mark.parametrize("value", ["np.array([1])", f"{HERE}.TIMES"])
def test_the_expression_that_is_advised_works(entry, value):
    assert dry_run(entry(LOADED, env_kwargs=f"dict(times={value})"))["problems"] == []
