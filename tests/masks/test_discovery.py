import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces

from tests import toys
from vecmask import MaskedDummyVecEnv, MaskError


def play_legally(venv, steps=20):
    venv.reset()
    for _ in range(steps):
        masks = venv.action_masks()
        assert np.array_equal(masks, venv.get_attr("open"))
        venv.step(masks.argmax(axis=1))


@pytest.mark.parametrize("wrapped", [False, True])
@pytest.mark.parametrize(
    ("publish", "name", "form", "label"),
    [
        ("method", "action_masks", "list", "env:action_masks"),
        ("method", "valid_action_mask", "tensor", "env:valid_action_mask"),
        ("method", "get_legal_actions", "bool", "env:get_legal_actions"),
        ("method", "get_legal_actions", "int8", "env:get_legal_actions"),
        ("method", "get_available_actions", "indices", "env:get_available_actions"),
        ("attribute", "action_mask", "row", "env:action_mask"),
        ("info", "action_mask", "float64", "info:action_mask"),
        ("info", "legal_action_mask", "bool", "info:legal_action_mask"),
        ("info", "valid_actions", "indices", "info:valid_actions"),
        ("obs", "action_mask", "bool", "obs:action_mask"),
    ],
)
def test_a_mask_is_found_wherever_it_is_published(publish, name, form, label, wrapped):
    def make():
        env = toys.Doors(publish, name, form)
        return gym.wrappers.FrameStackObservation(gym.wrappers.FlattenObservation(env), 2) if wrapped else env

    venv = MaskedDummyVecEnv([make] * 2)
    play_legally(venv)
    assert venv.mask_options.label == label


@pytest.mark.parametrize("source", ["info:doors", "fn:tests.toys.doors_of", toys.doors_of])
def test_the_user_can_name_the_source(source):
    venv = MaskedDummyVecEnv([lambda: gym.make("Doors-v0", publish="info", name="doors")], action_mask=source)
    play_legally(venv)
    assert venv.has_attr("action_masks")


def test_an_env_without_a_mask_has_no_action_masks():
    venv = MaskedDummyVecEnv([toys.Noise])
    assert not hasattr(venv, "action_masks")
    assert not venv.has_attr("action_masks")


class TwoActions(toys.Noise):
    def __init__(self, answers):
        super().__init__(action_space=spaces.Discrete(2))
        self.answers = answers

    def get_legal_actions(self):
        return self.answers[hasattr(self, "last_action")]


def test_a_format_that_stays_ambiguous_is_refused_until_it_is_named():
    with pytest.raises(MaskError, match="set action_mask_format"):
        MaskedDummyVecEnv([lambda: TwoActions([[0, 1], [0, 1]])]).reset()
    for name, expected in (("flags", [False, True]), ("indices", [True, True])):
        venv = MaskedDummyVecEnv([lambda: TwoActions([[0, 1], [0, 1]])], action_mask_format=name)
        assert venv.action_masks().tolist() == [expected]


def test_a_format_that_shows_later_is_fixed_for_the_whole_run():
    venv = MaskedDummyVecEnv([lambda: TwoActions([[0, 1], [1]])])
    venv.reset()
    assert venv.mask_options.format == "indices"


def test_a_misnamed_source_gets_a_suggestion():
    with pytest.raises(MaskError, match="Did you mean action_mask"):
        MaskedDummyVecEnv([lambda: gym.make("Taxi-v4")], action_mask="info:action_msk").reset()
