import pytest

from vecmask import ConfigError
from vecmask.config.run_config import RunConfig
from vecmask.run.loading import frames_in

STACKED = {"vec_env_wrapper": [{"stable_baselines3.common.vec_env.VecFrameStack": {"n_stack": 3}}]}


@pytest.mark.parametrize("normalize", [True, {}])
def test_an_agent_cannot_stand_in_for_frames_that_are_stacked_before_they_are_normalised(normalize):
    assert frames_in(RunConfig().with_values(STACKED)) == 3
    with pytest.raises(ConfigError, match="needs a live VecEnv"):
        frames_in(RunConfig().with_values(STACKED | {"normalize": normalize}))
