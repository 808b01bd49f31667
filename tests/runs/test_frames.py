import numpy as np
import pytest

import vecmask
from tests.helpers import SMALL, finish, refused

pytestmark = pytest.mark.slow

RUN = f"--env CartPole-v1 --vec-env dummy -n 32 --eval-freq -1 -params n_envs:1 {SMALL}"
STACKED = ["vec_env_wrapper:[{'stable_baselines3.common.vec_env.VecFrameStack': {'n_stack': 3}}]"]


def test_an_agent_stacks_the_frames_of_a_wrapper(tmp_path):
    agent = vecmask.load(finish(RUN, STACKED, "-f", tmp_path).path)
    assert agent.predict(np.ones(4, np.float32))[1].frames[None].tolist() == [[0] * 8 + [1] * 4]


@pytest.mark.parametrize("normalize", [True, {}])
def test_an_agent_cannot_stand_in_for_frames_that_are_stacked_before_they_are_normalised(normalize, tmp_path):
    folder = finish(RUN, STACKED, f"normalize:{normalize} -f", tmp_path)
    with refused("needs-vec-env", "VecFrameStack"):
        vecmask.load(folder.path)
