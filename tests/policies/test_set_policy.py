"""`SetPolicy` as a class: its symmetries, its table of items, and its kernels against torch."""

import copy
import io

import numpy as np
import pytest
import sb3_contrib
import torch
from gymnasium import spaces
from hypothesis import given, settings
from hypothesis import strategies as st
from stable_baselines3.common.logger import Logger
from torch import nn

import vecmask
from tests.helpers import raises, refused
from tests.policies.envs import Largest, Nearest, PairsOfItems
from vecmask.items import ItemTable


def box(*shape, dtype=np.float32, low=-9, high=9):
    return spaces.Box(low, high, shape, dtype)


def policy_of(n=7, **kwargs):
    """With weights far from their start, at which all logits are about 0."""
    torch.manual_seed(0)
    space = spaces.Dict({"items": box(n, 3), "flags": box(n), "at": box(1, dtype=int), "clock": box(2)})
    policy = vecmask.SetPolicy(
        space, spaces.Discrete(n + 2), lambda _: 0, extra_actions=2, index_keys="at", **kwargs
    )
    with torch.no_grad():
        for weights in policy.parameters():
            weights += 0.2 * torch.randn_like(weights)
    return policy


def batch_of(rng, n):
    obs = {
        "items": rng.normal(size=(5, n, 3)),
        "flags": rng.normal(size=(5, n)),
        "clock": rng.normal(size=(5, 2)),
    }
    masks = rng.random((5, n + 2)) < 0.6
    masks[:, -1] = True
    return obs | {"at": rng.integers(-1, n, (5, 1))}, masks


def answers(policy, obs, masks):
    obs = policy.obs_to_tensor(obs)[0]
    with torch.no_grad():
        return policy.get_distribution(obs, masks).distribution.probs.numpy(), policy.predict_values(
            obs, masks
        )


VARIANTS = [{}, {"attention_layers": 2}, {"pool_illegal": True}]


@pytest.mark.parametrize("kwargs", VARIANTS, ids=str)
@settings(max_examples=15)
@given(seed=st.integers(0, 2**31), n=st.integers(1, 12))
def test_permuting_the_items_permutes_the_probabilities_and_leaves_the_value(kwargs, seed, n):
    rng, policy = np.random.default_rng(seed), policy_of(**kwargs)
    (obs, masks), order = batch_of(rng, n), rng.permutation(n)
    policy.update_scaling(obs, masks)
    at = np.where(obs["at"] < 0, -1, order.argsort()[obs["at"]])
    moved = obs | {"items": obs["items"][:, order], "flags": obs["flags"][:, order], "at": at}
    columns = [*order, n, n + 1]
    (p, values), (moved_p, moved_values) = (
        answers(policy, obs, masks),
        answers(policy, moved, masks[:, columns]),
    )
    assert np.allclose(p[:, columns], moved_p, atol=1e-5)
    assert np.allclose(values, moved_values, atol=1e-4)
    assert not p[~masks].any()


@pytest.mark.parametrize("kwargs", VARIANTS, ids=str)
@pytest.mark.parametrize("padding", [0, np.nan, np.inf, 123.0])
def test_rows_of_padding_change_nothing(kwargs, padding):
    policy, (obs, masks) = policy_of(**kwargs), batch_of(np.random.default_rng(0), 7)
    padded = obs | {
        key: np.concatenate([obs[key], np.full_like(obs[key][:, :4], padding)], 1)
        for key in ("items", "flags")
    }
    wider = np.insert(masks, [7] * 4, False, 1)
    (p, values), (wider_p, wider_values) = answers(policy, obs, masks), answers(policy, padded, wider)
    is_an_item = kwargs.get("pool_illegal") and padding == 123
    assert np.allclose(values, wider_values, atol=1e-4) != bool(is_an_item)
    assert is_an_item or np.allclose(p, np.delete(wider_p, range(7, 11), 1), atol=1e-5)
    policy.evaluate_actions(policy.obs_to_tensor(padded)[0], torch.full((5,), 12), wider)[1].sum().backward()
    assert policy.item_in.weight.grad.isfinite().all()


CASES = {
    "a Box": (box(50, 3), [50], {}, "50 items of 3 features from the observation"),
    "a grid": (box(10, 5, 3), [50], {}, "10 x 5 items of 3 features"),
    "one number each": (
        {"a": box(8), "b": box(8, 2), "c": box(3)},
        [8],
        {},
        "8 items of 3 features from a, b; context: c",
    ),
    "jobs and machines": (
        {"j": box(4, 2), "m": box(3, 5)},
        [4, 3],
        {},
        "4 x 3 items of 7 features from j, m",
    ),
    "an axis that is named": (
        {"j": box(3, 2), "p": box(3, 3)},
        [9],
        {"item_keys": {"j": 1, "p": None}},
        "3 x 3 items of 3",
    ),
    "a wait": (box(8, 2), [9], {"extra_actions": 1}, "the last 1 of the actions"),
    "a tour": (
        {"xy": box(8, 2), "tour": box(8, dtype=int, low=-1, high=7), "junk": box(2)},
        [8],
        {"index_keys": ["tour.0"], "context_keys": []},
        "from xy; indices: tour; left out: junk",
    ),
}
REFUSALS = {
    "extra_actions: 1": (box(8, 2), [9], {}),
    "the shape (8, F)": (box(24), [8], {}),
    "Name those that are items in item_keys": ({"a": box(4, 2, 1), "b": box(2, 4, 1)}, [8], {}),
    "list of items' indices": ({"xy": box(8, 2), "tour": box(8, dtype=int, low=-1, high=7)}, [8], {}),
    "item_keys: {j: 0}": ({"j": box(3, 2), "p": box(3, 3, 1)}, [3, 3], {}),
    "Did you mean items": ({"items": box(8, 2)}, [8], {"item_keys": ["itmes"]}),
    "from xy.0 to xy.1": ({"items": box(8, 2), "xy": box(2)}, [8], {"index_keys": ["xy"]}),
}


def table_of(parts, sizes, kwargs):
    space = spaces.Dict(parts) if isinstance(parts, dict) else parts
    actions = spaces.MultiDiscrete(sizes) if len(sizes) > 1 else spaces.Discrete(*sizes)
    return ItemTable.find(space, actions, **kwargs).describe(space)


@pytest.mark.parametrize("name", CASES)
def test_the_items_are_found(name):
    assert CASES[name][-1] in table_of(*CASES[name][:-1])


@pytest.mark.parametrize("fix", REFUSALS)
def test_what_is_ambiguous_is_refused_with_the_setting_that_settles_it(fix):
    with pytest.raises(vecmask.ConfigError) as refusal:
        table_of(*REFUSALS[fix])
    (problem,) = refusal.value.problems
    assert fix in str(problem)
    assert problem.code in ("no-items", "ambiguous-items", "no-such-part")


def model_of(make, policy_kwargs=None, vec_env=vecmask.MaskedDummyVecEnv, **kwargs):
    settings = {"n_steps": 100, "batch_size": 150, "n_epochs": 2, "ent_coef": 0.1, "seed": 0} | kwargs
    model = vecmask.MaskablePPO("SetPolicy", vec_env([make] * 3), policy_kwargs=policy_kwargs, **settings)
    model.set_logger(Logger(None, []))
    return model


def weights_of(model):
    return nn.utils.parameters_to_vector(model.policy.parameters()).detach()


TWINS = {
    "NaN padding": (lambda: Largest(padding=np.nan, scale=100), {}),
    "extra actions": (
        lambda: Largest(extra=2),
        {"extra_actions": 2, "net_arch": [7], "activation_fn": nn.Tanh},
    ),
    "illegal items": (lambda: Largest(padding=0.5), {"pool_illegal": True, "net_arch": [20, 9, 33]}),
    "more than a block": (lambda: Largest(n=400), {"activation_fn": nn.SiLU, "net_arch": [8]}),
    "a linear rule": (lambda: Largest(padding=np.nan, scale=100), {"net_arch": []}),
    "a linear rule that may wait": (lambda: Largest(extra=2), {"extra_actions": 2, "net_arch": []}),
    "an index": (Nearest, {"index_keys": "here"}),
    "ties on a grid": (PairsOfItems, {"activation_fn": nn.ELU}),
}


@pytest.mark.parametrize("name", TWINS)
def test_the_compiled_rollout_and_update_are_those_of_torch_and_autograd(name):
    fused = model_of(*TWINS[name], learning_rate=1e-3, clip_range_vf=0.3).learn(300)
    fused.collect_rollouts(fused.env, fused._init_callback(None), fused.rollout_buffer, 100)
    twin = model_of(*TWINS[name], learning_rate=1e-3, clip_range_vf=0.3)
    twin.set_parameters(copy.deepcopy(fused.get_parameters()))
    twin.rollout_buffer, twin.num_timesteps = copy.deepcopy(fused.rollout_buffer), fused.num_timesteps
    twin.policy.register_forward_hook(lambda *_: None)
    assert (fused.learner[0], twin.learner[0]) == ("fused", "torch")

    rows = next(twin.rollout_buffer.get())
    values, log_probs, _ = twin.policy.evaluate_actions(rows.observations, rows.actions, rows.action_masks)
    assert torch.allclose(values.flatten(), rows.old_values, atol=1e-4)
    assert torch.allclose(log_probs, rows.old_log_prob, atol=1e-4)
    before = weights_of(fused)
    for model in (fused, twin):
        np.random.seed(0)
        model.train()
    assert (weights_of(fused) - before).abs().max() > 1e-3
    assert torch.allclose(weights_of(fused), weights_of(twin), atol=2e-5)
    for key in ("entropy_loss", "value_loss", "policy_gradient_loss", "approx_kl"):
        assert fused.logger.name_to_value[f"train/{key}"] == pytest.approx(
            twin.logger.name_to_value[f"train/{key}"], abs=1e-4
        )
    obs, masks = fused._last_obs, fused.env.action_masks()
    assert np.array_equal(
        *(one.predict(obs, deterministic=True, action_masks=masks)[0] for one in (fused, twin))
    )


@pytest.mark.slow
@pytest.mark.parametrize("make", [lambda: Largest(n=40, padding=np.nan), PairsOfItems], ids=["items", "grid"])
def test_one_seed_gives_the_same_weights_in_the_workers_and_on_two_threads(make):
    here, there = model_of(make, n_epochs=8), model_of(make, n_epochs=8, vec_env=vecmask.MaskedSubprocVecEnv)
    here.update_threads, there.update_threads, there.rollouts = 1, 2, "workers"
    results = []
    for model in (here, there):
        model.set_random_seed(0)
        results.append(weights_of(model.learn(900)))
        model.env.close()
    assert torch.equal(*results)


@pytest.mark.slow
def test_it_learns_on_any_scale_and_plays_and_trains_on_at_another_size(any_seed):
    model = model_of(
        lambda: Largest(scale=1000), learning_rate=5e-3, ent_coef=0, gamma=0, n_epochs=6, seed=any_seed
    ).learn(3000)
    assert vecmask.evaluate(model, Largest(n=12, scale=1000), 50, seed=0).mean_reward > 0.85
    model.save(file := io.BytesIO())
    larger = vecmask.MaskablePPO.load(file, Largest(n=12, scale=1000))
    assert torch.equal(weights_of(larger), weights_of(model))
    assert vecmask.evaluate(larger.learn(100), Largest(n=12, scale=1000), 50, seed=0).mean_reward > 0.8
    model.set_env(vecmask.MaskedDummyVecEnv([lambda: Largest(n=2, scale=1000)] * 3))
    assert model.learn(300).rollout_buffer.action_masks.shape[-1] == 2
    with refused("spaces-differ", "number of items"):
        model.set_env(vecmask.MaskedDummyVecEnv([lambda: Largest(grid=(3, 2))] * 3))


def test_a_legal_item_with_a_nan_is_an_error():
    with raises("DivergedError", "an item that is legal"):
        model_of(Largest).predict(np.full((6, 2), np.nan), action_masks=np.ones(6, bool))


def test_stock_maskable_ppo_can_train_it():
    model = sb3_contrib.MaskablePPO(
        vecmask.SetPolicy, Largest(), n_steps=32, batch_size=32, n_epochs=1, seed=0
    )
    before = weights_of(model)
    assert not torch.equal(weights_of(model.learn(32)), before)
