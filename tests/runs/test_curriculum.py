import numpy as np
import pytest
from stable_baselines3.common.monitor import load_results

import vecmask
from examples.curriculum import CODE, Curriculum
from tests.helpers import finish, record_of, train

WORDS = "--algo ppo_mask --env examples.curriculum:Lock -conf examples.curriculum --resume"
WORDS += " --vec-env subproc --n-workers 2 --eval-freq 2000 -f"


@pytest.mark.slow
def test_the_example_climbs_in_workers_and_over_a_resume_and_is_scored_on_the_real_task(
    tmp_path, monkeypatch, any_seed
):
    with monkeypatch.context() as patch:
        patch.setattr(Curriculum, "_on_step", lambda self: 1 / (self.model.difficulty < 5))
        stopped = train(WORDS, tmp_path, f"--seed {any_seed}").folder
    assert vecmask.load(stopped.path).model.difficulty == 5
    before = len(load_results(str(stopped.path)))

    folder = finish(WORDS, tmp_path, f"--seed {any_seed}")
    record = record_of(folder.path)
    assert (folder, record["plan"]["rollouts"], record["score"]) == (stopped, "workers", 1)
    episodes = load_results(str(folder.path))
    assert set(episodes.difficulty) == set(range(1, len(CODE) + 1))
    assert (episodes.difficulty < 5).sum() <= before
    with np.load(folder.evaluations) as evaluations:
        assert evaluations["results"][0].max() == 0  # The agent opened easy locks by then.
        assert set(evaluations["ep_lengths"][evaluations["results"] == 1]) == {len(CODE)}
