"""Masks, actions and observations in the forms that an env has them in."""

import io
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from stable_baselines3.common.vec_env import VecNormalize
from torch.nn import Softplus

import vecmask
from tests.helpers import raises, refused
from tests.policies.envs import Largest, Nearest, Orders, Pairs
from vecmask.items import ItemTable
from vecmask.masks.faults import InvalidMask
from vecmask.masks.formats import combinations_in, joint_format
from vecmask.masks.layout import MaskLayout

SMALL = {"n_steps": 8, "batch_size": 8, "n_epochs": 1, "seed": 0}
WITH_MASK = spaces.Dict({"action_mask": spaces.MultiBinary(7), "cards": spaces.Box(0, 1, (6, 2))})


def test_a_mask_in_the_observation_is_not_taken_for_the_items():
    with refused("no-items", "extra_actions: 1"):
        ItemTable.find(WITH_MASK, spaces.Discrete(7))


def test_a_mask_in_the_observation_does_not_fix_the_number_of_items():
    table = ItemTable.find(WITH_MASK, spaces.Discrete(7), extra_actions=1)
    assert table.misfit({"action_mask": (10,), "cards": (9, 2)}) is None


def test_two_pairs_are_refused_only_if_they_have_two_readings():
    layout = MaskLayout(spaces.MultiDiscrete([3, 6]))
    assert joint_format([[0, 5], [1, 2]], layout, False) == "combinations"
    assert joint_format([[0, 1], [4, 5]], layout, False) is None
    assert joint_format([[0, 1], [0, 1]], layout, False) is None
    with pytest.raises(InvalidMask, match="combinations or indices"):
        joint_format([[0, 1], [1, 0]], layout, False)
    with pytest.raises(InvalidMask, match="set it to combinations"):
        joint_format([(0, 0), (1, 0)], MaskLayout(spaces.MultiDiscrete([2, 2])), False)


@pytest.mark.parametrize(
    ("space", "legal"),
    [
        (spaces.Dict({"a": spaces.Discrete(3), "b": spaces.MultiDiscrete([4, 2])}), [{"a": 2, "b": [3, 1]}]),
        (spaces.Tuple([spaces.Discrete(3), spaces.MultiDiscrete([4, 2])]), [(2, (3, 1))]),
    ],
)
def test_a_list_of_nested_actions_is_found_to_be_combinations(space, legal):
    assert joint_format(legal, MaskLayout(space), False) == "combinations"
    assert combinations_in(legal, MaskLayout(space)).tolist() == [[2, 3, 1]]


@pytest.mark.parametrize(
    ("make", "mask_of"),
    [
        (partial(Pairs, "table", start=1), Pairs.table),
        (partial(Pairs, "next", start=-1), lambda env: env.next_action_mask),
        (Orders, Orders.action_masks),
        (Nearest, Nearest.action_masks),
    ],
)
def test_the_class_speaks_in_the_envs_own_spaces(make, mask_of):
    """Each of these envs asserts that its actions are legal."""
    policy, venv = "SetPolicy" if make is Nearest else "MlpPolicy", vecmask.MaskedDummyVecEnv([make] * 2)
    model = vecmask.MaskablePPO(policy, venv, **SMALL).learn(16)
    assert model.get_env() is venv
    assert vecmask.evaluate(model, model.env, 2).illegal_actions == 0
    model.save(file := io.BytesIO())
    model, env = vecmask.MaskablePPO.load(file), make()
    assert len(vecmask.evaluate(model, venv, 4, seed=0).returns) == 4
    for seed in range(5):
        obs = env.reset(seed=seed)[0]
        env.step(model.predict(obs, action_masks=mask_of(env))[0])


class TwoByTwo(Pairs):
    def __init__(self):
        super().__init__("none", (2, 2))
        self.observation_space = spaces.Box(0, 1, (2, 2, 1))

    def action_masks(self):
        return np.array([0, 1]), np.array([0, 1])

    def _observe(self):
        return np.ones((2, 2, 1), np.float32), {}


def test_a_row_for_each_dimension_is_not_read_as_a_table_in_predict():
    model, env = vecmask.MaskablePPO("SetPolicy", TwoByTwo(), **SMALL), TwoByTwo()
    actions = [model.predict(env.reset()[0], action_masks=env.action_masks())[0] for _ in range(20)]
    assert np.array(actions).all()


@pytest.mark.parametrize(("policy", "make"), [("SetPolicy", Largest), ("MlpPolicy", Pairs)])
def test_three_masks_for_two_observations_are_refused(policy, make):
    model = vecmask.MaskablePPO(policy, venv := vecmask.MaskedDummyVecEnv([make] * 2), **SMALL)
    with pytest.raises(vecmask.MaskError, match="3 masks for 2 observations"):
        model.predict(venv.reset(), action_masks=venv.action_masks()[[0, 1, 1]])


def test_a_nan_in_a_legal_item_is_named_under_attention_too():
    model = vecmask.MaskablePPO("SetPolicy", Largest(), policy_kwargs={"attention_layers": 1}, **SMALL)
    with raises("DivergedError", "a legal item"):
        model.predict(np.full((6, 2), np.nan), action_masks=np.ones(6, bool))


class Pointing(gym.Env):
    """The item that `here` points at pays. `first` is the number with which it points at the first."""

    def __init__(self, here, first, first_action):
        self.first, self.action_space = first, spaces.Discrete(6, start=first_action)
        parts = {"items": spaces.Box(0, 1, (6, 2)), "here": here, "day": spaces.Discrete(3, start=-5)}
        self.observation_space = spaces.Dict(parts)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.item, self.obs = self.np_random.integers(6), self.observation_space.sample()
        here = np.array(self.obs["here"])
        here.flat[-1] = self.first + self.item
        self.obs["here"] = here
        return self.obs, {}

    def action_masks(self):
        return np.ones(6, bool)

    def step(self, action):
        assert self.action_space.contains(action)
        return self.obs, float(action == self.action_space.start + self.item), True, False, {}


class PointsByItself(vecmask.SetPolicy):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, index_keys="here", **kwargs)


def pointed_at(model, obs):
    (items,) = model.policy.table.pointed_at(model.policy.obs_to_tensor(model._for_the_policy(obs))[0])
    return items.item()


@pytest.mark.parametrize(
    ("here", "first", "first_action", "name"),
    [
        (spaces.Discrete(7, start=-1), 0, 0, "here"),
        (spaces.Discrete(7, start=-1), 0, 0, None),
        (spaces.Discrete(6, start=1), 1, 0, "here"),
        (spaces.Discrete(7), 1, 1, "here"),
        (spaces.Discrete(6), 0, 1, "here"),
        (spaces.Box(9, 15, (1,), int), 10, 10, "here"),
        (spaces.MultiDiscrete([3, 7], start=[-4, -1]), 0, 0, "here.1"),
    ],
)
def test_an_index_points_at_its_item_whatever_its_space_starts_at(here, first, first_action, name):
    env = Pointing(here, first, first_action)
    policy, kwargs = ("SetPolicy", {"index_keys": name}) if name else (PointsByItself, {})
    model = vecmask.MaskablePPO(policy, env, policy_kwargs=kwargs, **SMALL).learn(8)
    model.save(file := io.BytesIO())
    for player in (model, vecmask.MaskablePPO.load(file), vecmask.MaskablePPO.load(file, env)):
        for seed in range(4):
            assert pointed_at(player, env.reset(seed=seed)[0]) == env.item


class FromOne(gym.Env):
    """Its observation is its one legal action."""

    observation_space = action_space = spaces.Discrete(3, start=1)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.legal = int(self.np_random.integers(1, 4))
        return self.legal, {}

    def action_masks(self):
        return np.arange(1, 4) == self.legal

    def step(self, action):
        assert self.action_space.contains(action)
        return self.legal, float(action == self.legal), True, False, {}


@pytest.mark.parametrize(
    ("cls", "policy", "kwargs"),
    [
        (vecmask.PPO, "MlpPolicy", SMALL),
        (vecmask.MaskableRecurrentPPO, "MlpLstmPolicy", SMALL | {"policy_kwargs": {"lstm_hidden_size": 4}}),
        (vecmask.MaskableDQN, "MlpPolicy", {"learning_starts": 2}),
        (
            vecmask.MaskableDQN,
            "MlpPolicy",
            {"learning_starts": 2, "policy_kwargs": {"activation_fn": Softplus}},
        ),
    ],
)
def test_the_other_classes_take_spaces_with_a_start_too(cls, policy, kwargs):
    model = cls(policy, FromOne(), **kwargs).learn(16)
    model.save(file := io.BytesIO())
    for player, env in ((model, model.env), (cls.load(file), FromOne())):
        score = vecmask.evaluate(player, env, 20)
        assert score.illegal_actions == 0
        assert score.mean_reward == 1 or not cls.takes_masks


def test_a_buffer_is_not_filled_from_below_the_layer_that_adapts_observations():
    venv = VecNormalize(vecmask.MaskedDummyVecEnv([FromOne]), norm_obs=False)
    with refused("cannot-normalize", "VecNormalize"):
        vecmask.MaskableDQN("MlpPolicy", venv).learn(8)
