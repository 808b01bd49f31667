"""Masks over combinations, from the env to the policy's distribution."""

import io
import itertools
from functools import partial

import numpy as np
import pytest
import sb3_contrib
import torch
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st

import vecmask
from tests.policies.envs import Pairs, PairsOfItems, any_legal_pair
from vecmask.masks.faults import InvalidMask
from vecmask.masks.formats import decoder_of, joint_format
from vecmask.masks.layout import MaskLayout
from vecmask.policies.autoregressive import AutoregressivePolicy

FORMS = ("table", "combinations", "next")
SMALL = {"n_steps": 32, "batch_size": 32, "n_epochs": 1, "seed": 0}


def layout_of(*nvec):
    return MaskLayout(spaces.MultiDiscrete(nvec))


@given(st.lists(st.integers(3, 5), min_size=2, max_size=4), st.integers(0, 2**31))
@pytest.mark.slow
def test_a_table_and_its_list_of_combinations_are_read_alike(nvec, seed):
    rng, layout = np.random.default_rng(seed), layout_of(*nvec)
    table = rng.random(nvec) < 0.3
    table.flat[rng.integers(table.size)] = True
    listed = set(map(tuple, np.argwhere(table).tolist()))
    for value, name in ((table, "table"), (table.astype(float).tolist(), "table"), (listed, "combinations")):
        assert joint_format(value, layout, False) == name
        assert decoder_of(name)(value, layout) == table.tobytes()
    action = layout.sample(table, rng)
    assert table[tuple(action)]
    everything = np.array(list(np.ndindex(*nvec)))
    assert np.array_equal(
        layout.allows(np.broadcast_to(table, (table.size, *nvec)), everything), table.ravel()
    )


@pytest.mark.parametrize(
    ("nvec", "value", "fix"),
    [
        ((2, 2), np.ones((2, 2), bool), "table or flags"),
        ((2, 5), np.ones((2, 5), bool), "table or flags"),
        ((3, 4), [[0, 2], [1, 3]], "combinations or indices"),
        ((3, 4), [(0, 1), (1, 0)], "combinations or indices"),
        ((3, 2), [(0, 1), (1, 0), (1, 1)], "table or combinations"),
    ],
)
def test_a_value_with_two_readings_is_never_guessed(nvec, value, fix):
    with pytest.raises(InvalidMask, match=fix):
        joint_format(value, layout_of(*nvec), False)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.slow
def test_probabilities_sum_to_one_over_exactly_the_legal_combinations_with_true_gradients(form):
    model = vecmask.MaskablePPO("MlpPolicy", Pairs(form, (3, 4, 2)), **SMALL)
    policy, obs = model.policy.double(), torch.tensor(model.env.reset()).double()
    assert type(policy) is AutoregressivePolicy
    for weights in policy.parameters():
        weights.data += 0.3 * torch.randn_like(weights)
    policy.float()
    masks, table = model.env.action_masks(), model.env.envs[0].unwrapped.table()

    def log_prob(action):
        return policy.evaluate_actions(obs.float(), torch.tensor([action]), masks)[1]

    legal = [action for action in itertools.product(range(3), range(4), range(2)) if table[action]]
    total = sum(log_prob(action).exp() for action in legal)
    assert total.item() == pytest.approx(1, abs=1e-5)
    # So the gradient of their sum is 0, and that of one is the slope of its log-probability.
    weights = policy.action_net.latent_in.weight
    assert torch.autograd.grad(total, weights)[0].abs().max() < 1e-5
    (gradient,) = torch.autograd.grad(log_prob(legal[0]), weights)
    ends = []
    for step in (1e-3, -2e-3):
        weights.data += step * gradient / gradient.norm()
        ends.append(log_prob(legal[0]).item())
    assert (ends[0] - ends[1]) / 2e-3 == pytest.approx(gradient.norm().item(), rel=0.02)
    drawn = {tuple(model.predict(obs.numpy(), action_masks=masks)[0][0]) for _ in range(100)}
    assert len(drawn) > 1 and drawn <= set(legal)  # noqa: PT018


@pytest.mark.parametrize(
    ("form", "nvec"), [("next", (40,) * 5), ("combinations", (40,) * 5), ("table", (30, 30, 30))]
)
@pytest.mark.slow
def test_the_buffer_keeps_only_the_masks_along_the_path(form, nvec):
    model = vecmask.MaskablePPO("MlpPolicy", Pairs(form, nvec), **SMALL).learn(32)
    buffer = model.rollout_buffer
    assert buffer.action_masks.shape == (32, sum(nvec))
    assert layout_of(*nvec).allows(buffer.action_masks > 0, buffer.actions).all()
    assert model.logger.name_to_value["train/approx_kl"] == pytest.approx(0, abs=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("form", "env", "policy"),
    [
        ("combinations", Pairs, "MlpPolicy"),
        ("next", Pairs, "MlpPolicy"),
        ("table", PairsOfItems, "SetPolicy"),
        ("next", PairsOfItems, "SetPolicy"),
    ],
)
def test_it_learns_in_workers_and_no_player_is_illegal(form, env, policy, any_seed):
    venv = vecmask.MaskedSubprocVecEnv([partial(env, form)] * 8, n_workers=2)
    settings = {"n_steps": 32, "batch_size": 128, "n_epochs": 4, "gamma": 0, "learning_rate": 5e-3}
    model = vecmask.MaskablePPO(policy, venv, seed=any_seed, **settings).learn(3000)
    scores = [vecmask.evaluate(player, venv, 40, seed=0) for player in (model, "random", any_legal_pair)]
    venv.close()
    assert scores[0].mean_reward > 0.8 > 0.4 > scores[1].mean_reward
    assert not any(score.illegal_actions for score in scores)

    model.save(file := io.BytesIO())
    loaded, (obs, info) = vecmask.MaskablePPO.load(file), (single := env(form)).reset(seed=0)
    mask = single.next_action_mask if form == "next" else next(iter(info.values()))
    assert all(tuple(loaded.predict(obs, action_masks=mask)[0]) in single.legal for _ in range(20))
    with pytest.raises(vecmask.MaskError, match="depend on each other"):
        loaded.predict(obs, action_masks=np.ones(7, bool))


@pytest.mark.parametrize("policy", ["MlpPolicy", "SetPolicy", "random"])
def test_a_choice_that_leads_to_a_dead_end_is_named(policy):
    env = PairsOfItems("next", (9, 4))
    env.dead_end = True
    player = policy if policy == "random" else vecmask.MaskablePPO(policy, env, **SMALL)
    with pytest.raises(
        vecmask.MaskError, match=r"env 0: the choice \(\d,\) is a dead end: no value of dimension 1"
    ):
        vecmask.evaluate(player, env, 20, deterministic=False, seed=0)


def test_what_picks_each_dimension_on_its_own_is_refused():
    venv = vecmask.MaskedDummyVecEnv([partial(Pairs, nvec=(4, 4))])
    for cls, policy in (
        (sb3_contrib.MaskablePPO, "MlpPolicy"),
        (vecmask.MaskableRecurrentPPO, "MlpLstmPolicy"),
    ):
        model = cls(policy, venv, **SMALL)
        for use in (partial(model.learn, 32), partial(vecmask.evaluate, model, venv, 1)):
            with pytest.raises(vecmask.MaskError, match="over combinations"):
                use()


def test_a_function_of_the_batch_may_give_tables():
    inner = vecmask.MaskedDummyVecEnv([partial(Pairs, "none")] * 2)
    venv = vecmask.VecActionMasker(inner, lambda venv, obs: venv.env_method("table"))
    model = vecmask.MaskablePPO("MlpPolicy", venv, **SMALL).learn(64)
    assert (model.dependent_format, venv.action_masks().shape) == ("table", (2, 3, 4))
