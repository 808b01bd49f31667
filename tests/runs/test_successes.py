"""An env that sets `is_success` only when it wins."""

import numpy as np
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import vecmask
from tests.helpers import SMALL, enjoy, finish
from tests.toys import Doors


class WinsEveryFourth(Doors):
    def __init__(self, win=True):
        super().__init__(length=2, strict=False)
        self.episodes, self.win = 0, win

    def step(self, action):
        *result, info = super().step(action)
        self.episodes += result[2]
        return *result, {"is_success": self.win} if result[2] and self.episodes % 4 == 0 else info


def test_an_episode_without_the_key_is_a_failure_unless_none_has_it():
    model = vecmask.MaskablePPO("MlpPolicy", Doors())
    assert vecmask.evaluate(model, WinsEveryFourth(), 4).successes == [False, False, False, True]
    assert vecmask.evaluate(model, Doors(), 4).successes == []


def test_a_number_is_a_success_unless_it_is_zero_and_nan_says_nothing():
    for win, expected in [(2, [True]), (np.array([1.0]), [True]), (np.float32(0), [False]), (np.nan, [])]:
        assert vecmask.evaluate("random", WinsEveryFourth(win), 4).successes[3:] == expected


@pytest.mark.parametrize("win", ["no", np.array([True, False]), []])
def test_what_is_neither_true_nor_false_is_named(win):
    with pytest.raises(vecmask.VecmaskError, match=r"is_success.*neither true nor false"):
        vecmask.evaluate("random", WinsEveryFourth(win), 4)


@pytest.mark.slow
@pytest.mark.parametrize(
    "words",
    [
        f"--algo ppo_mask -params {SMALL}",
        f"--algo ppo_mask --rollouts workers -params {SMALL}",
        f"--algo ppo --learner stock -params {SMALL}",
        "--algo dqn --env-kwargs win:3 -params",
    ],
)
def test_logs_evaluations_and_enjoy_count_every_episode(words, tmp_path, capsys):
    which = f"--env {__name__}:WinsEveryFourth -f", tmp_path
    folder = finish(*which, words, "n_envs:1 -n 96 --eval-freq 16 --eval-episodes 1 -tb", tmp_path / "tb")
    assert np.load(folder.evaluations)["successes"].tolist() == [[number == 4] for number in range(1, 7)]
    board = EventAccumulator(str(next(tmp_path.glob("tb/*/*")))).Reload()
    assert {event.value for event in board.Scalars("rollout/success_rate")} == {0.25}
    assert [event.value for event in board.Scalars("eval/success_rate")] == [1, 0, 0]
    assert "Success rate: 25.00%" in enjoy(capsys, *which, words.split()[:2], "--no-render --n-episodes 8")
