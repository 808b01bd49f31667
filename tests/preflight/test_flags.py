import pytest

from tests.helpers import check

DOORS = "--algo ppo_mask --env tests.toys:Doors --vec-env dummy --env-kwargs length:4 form:int8 truncate:True"


@pytest.mark.slow
def test_eval_env_kwargs_warn_with_the_keys_that_they_drop():
    (warning,) = check(DOORS, "--eval-env-kwargs length:9").plan.warnings
    assert (warning.where, warning.code) == ("--eval-env-kwargs", "dropped-arguments")
    assert "form, truncate" in warning.what
    assert not check(DOORS, "--eval-env-kwargs length:9 form:int8 truncate:True").plan.warnings
    assert not check(DOORS, "--eval-env-kwargs length:9 --eval-freq -1").plan.warnings
