"""Masks, actions and observations in the forms that an env has them in."""

import io
from functools import partial

import numpy as np
import pytest
from gymnasium import spaces

import vecmask
from tests.helpers import check
from tests.policies.envs import Largest, Nearest, Orders, Pairs
from vecmask.errors import DivergedError
from vecmask.items import ItemTable
from vecmask.masks.faults import InvalidMask
from vecmask.masks.joint import combinations_in, joint_format
from vecmask.masks.layout import MaskLayout
from vecmask.vec.stack import build_stack

SMALL = {"n_steps": 8, "batch_size": 8, "n_epochs": 1, "seed": 0}
WITH_MASK = spaces.Dict({"action_mask": spaces.MultiBinary(7), "cards": spaces.Box(0, 1, (6, 2))})


def test_a_mask_in_the_observation_is_not_taken_for_the_items():
    with pytest.raises(vecmask.ConfigError, match="set extra_actions: 1"):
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
    with pytest.raises(DivergedError, match="a legal item"):
        model.predict(np.full((6, 2), np.nan), action_masks=np.ones(6, bool))


class WithWait(vecmask.SetPolicy):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, extra_actions=1, **kwargs)


@pytest.mark.slow
def test_normalize_leaves_the_items_of_a_subclass_alone():
    env = f"--algo ppo_mask --vec-env dummy --env {Largest.__module__}:Largest --env-kwargs extra:1"
    report = check(env, f"-params policy:{__name__}.WithWait normalize:true")
    assert not report.problems
    assert not build_stack(report.plan, 1, 0).norm_obs


class Narrow(vecmask.SetPolicy):
    pass


@pytest.mark.slow
def test_a_subclass_is_evaluated_at_another_size():
    env = f"--algo ppo_mask --vec-env dummy --env {Largest.__module__}:Largest"
    assert not check(env, f"-params policy:{__name__}.Narrow eval_env_kwargs:dict(n=9)").problems
