"""An array that a config spells stays one: in a study's best.yml, and when the run is played."""

import numpy as np
import pytest

from tests.helpers import SMALL, command
from tests.toys import Doors
from tests.tuning.studies import in_a_thread


class Weighted(Doors):
    def __init__(self, weights):
        super().__init__()
        assert (weights.dtype, weights.tolist()) == (np.int8, [[1, 2], [3, 4]])


@pytest.mark.slow
@in_a_thread
def test_an_array_goes_from_a_study_to_a_run_and_to_its_evaluation(tmp_path, capsys):
    words = "--algo ppo_mask --env tests.tuning.test_arrays:Weighted --vec-env dummy -n 64 -f", tmp_path
    array = "env_kwargs:dict(weights=np.array([[1,2],[3,4]],dtype=np.int8))"
    study = f"-optimize --n-trials 1 --name s --no-optim-plots -params {SMALL}"
    assert command(capsys, "train", *words, study, [array])[0] == 0
    assert command(capsys, "train", *words, "-conf", tmp_path / "ppo_mask/studies/s/best.yml")[0] == 0
    code, said = command(capsys, "evaluate", tmp_path / "ppo_mask/Weighted_1", "--n-episodes 2")
    assert (code, "on 2 held-out instances" in said) == (0, True)
