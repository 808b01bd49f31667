from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import sb3_contrib
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

import vecmask
from tests import toys
from vecmask.play import loop


class FirstAction:
    def predict(self, obs, state=None, episode_start=None, deterministic=True):
        return np.zeros(len(obs), int), None


def scripted(*lengths, mask=(1, 1, 1)):
    return vecmask.MaskedDummyVecEnv([partial(toys.Scripted, [mask], length=length) for length in lengths])


def test_short_episodes_are_not_over_counted():
    result = vecmask.evaluate(FirstAction(), scripted(1, 20), 7)
    assert sorted(result.lengths) == [1] * 4 + [20] * 3
    assert result.mean_reward == pytest.approx(64 / 7)


def test_returns_are_the_envs_own_under_normalisation():
    assert vecmask.evaluate(FirstAction(), VecNormalize(scripted(5)), 2).returns.tolist() == [5, 5]


def test_illegal_actions_are_counted_in_the_episodes_that_count():
    assert vecmask.evaluate(FirstAction(), scripted(1, 20, mask=(0, 1, 1)), 2).illegal_actions == 21


def test_a_stock_model_gets_its_masks_on_a_stock_vec_env():
    venv = DummyVecEnv([lambda: toys.Scripted([[0, 0, 1]], length=9)] * 2)
    result = vecmask.evaluate(sb3_contrib.MaskablePPO("MlpPolicy", venv), venv, 4, deterministic=False)
    assert (result.illegal_actions, len(result.returns)) == (0, 4)


class StatesNothing:
    def predict(self, obs, state=None, episode_start=None, deterministic=True, action_masks=None):
        return (np.zeros(len(obs), int) if action_masks is None else action_masks.argmax(1)), None


class StatesIt:
    takes_masks = True

    def predict(self, obs, **kwargs):
        return kwargs["action_masks"].argmax(1), None


class AddsMasks(StatesNothing, vecmask.PPO):
    pass


class PassesOn(sb3_contrib.MaskablePPO):
    def predict(self, *args, **kwargs):
        return super().predict(*args, **kwargs)


class FetchesItsOwn(vecmask.MaskablePPO):
    def predict(self, obs, state=None, episode_start=None, deterministic=True):
        return super().predict(obs, action_masks=self.env.action_masks())


@pytest.mark.parametrize("cls", [StatesNothing, StatesIt, AddsMasks, PassesOn, FetchesItsOwn])
def test_a_player_of_the_users_own_plays_under_its_masks(cls):
    venv = scripted(20, mask=(0, 0, 1))
    player = cls("MlpPolicy", venv) if hasattr(cls, "learn") else cls()
    assert vecmask.evaluate(player, venv, 1, deterministic=False).illegal_actions == 0


def test_what_a_player_states_comes_before_its_signature():
    player = StatesNothing()
    player.takes_masks = False
    assert vecmask.evaluate(player, scripted(5, mask=(0, 0, 1)), 1).illegal_actions == 5


def test_a_maskable_model_never_plays_without_masks():
    model = vecmask.MaskablePPO("MlpPolicy", gym.make("Taxi-v4"))
    with pytest.raises(vecmask.MaskError, match="there are none"):
        vecmask.evaluate(model, DummyVecEnv([lambda: gym.make("Taxi-v4")]), 1)


def test_an_endless_episode_is_cut_off(monkeypatch):
    monkeypatch.setattr(loop, "MAX_EPISODE_STEPS", 30)
    result = vecmask.evaluate(FirstAction(), scripted(-1, 4), 4)
    assert (
        sorted((episode.length, episode.cut_off) for episode in result.episodes)
        == [(4, False)] * 2 + [(30, True)] * 2
    )
