"""What preflight advises when an env cannot be found or made."""

import pytest
import yaml

from tests.helpers import check

pytestmark = pytest.mark.slow

HERE = "tests.preflight.envs"
LOADED = f"{HERE}:Loaded"


@pytest.fixture
def problems(tmp_path):
    def of(env, **settings):
        (path := tmp_path / "my.yml").write_text(yaml.safe_dump({env: {"n_timesteps": 4096} | settings}))
        return check(["--env", env, "-conf", path, "-f", tmp_path], "--algo ppo").problems

    return of


@pytest.mark.parametrize(
    ("env", "settings", "fix"),
    [
        (LOADED, {}, "give --env-kwargs. It takes times, scale."),
        (LOADED, {"env_kwargs": {"tiems": 1}}, "Did you mean times?"),
        (LOADED, {"env_kwargs": {"jobs": 1}}, "It takes times, scale."),
        (LOADED, {"rank_kwarg": "rank"}, "It takes times, scale."),
        (LOADED, {"env_kwargs": {"times": [1, 2]}}, "one expression: dict(times=my_module.ARRAY)"),
        (LOADED, {"env_kwargs": {"times": "np.array([1])"}}, "one expression: dict(times=np.array([1]))"),
        (LOADED, {"env_kwargs": {"times": f"{HERE}.TIMES"}}, f"dict(times={HERE}.TIMES)"),
        (LOADED, {"env_kwargs": {"times": "a few"}}, "Fix the setting, or the code."),
        ("FrozenLake-v1", {"env_kwargs": {"slippery": True}}, "Did you mean is_slippery?"),
        (
            "CartPole-v1",
            {"env_wrapper": {"gymnasium.wrappers.TimeLimit": {"max_steps": 5}}},
            "It takes max_episode_steps.",
        ),
        ("tests.preflight:Loaded", {}, f"Did you mean {LOADED}?"),
    ],
)
def test_the_fix_names_the_argument_or_the_module(problems, env, settings, fix):
    (problem,) = problems(env, **settings)
    assert problem.fix.endswith(fix)


@pytest.mark.parametrize("value", ["np.array([1])", f"{HERE}.TIMES"])
def test_the_expression_that_is_advised_works(problems, value):
    assert problems(LOADED, env_kwargs=f"dict(times={value})") == []
