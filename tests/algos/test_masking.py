"""The masked distributions against sb3-contrib's."""

import copy
from functools import partial

import numpy as np
import pytest
import sb3_contrib
import torch
from gymnasium import spaces
from hypothesis import given, settings
from hypothesis import strategies as st
from sb3_contrib.common.maskable.distributions import make_masked_proba_distribution
from sb3_contrib.common.maskable.policies import MaskableActorCriticPolicy

import vecmask
from tests import toys
from tests.algos.twins import train_both, twins
from vecmask.algos.agent import Agent
from vecmask.masks.layout import MaskLayout
from vecmask.policies.masking import masked_distribution
from vecmask.reports.onnx_export import NO_ACTION, Graph

action_spaces = (
    st.integers(1, 9).map(spaces.Discrete)
    | st.integers(1, 9).map(spaces.MultiBinary)
    | st.lists(st.integers(1, 5), min_size=1, max_size=7).map(spaces.MultiDiscrete)
)
seeds = st.integers(0, 1000)
UNEQUAL = spaces.MultiDiscrete([4, 2, 3, 2])
TORCH_PATH = {"activation_fn": torch.nn.Softplus, "net_arch": [8]}


def random_masks(space, rows, seed=0):
    layout, rng = MaskLayout(space), np.random.default_rng(seed)
    masks = rng.random((rows, layout.width)) < 0.5
    for low, high in layout.spans:
        masks[np.arange(rows), rng.integers(low, high, rows)] = True
    return masks


def stock_and_ours(space):
    stock = make_masked_proba_distribution(space)
    ours = masked_distribution(make_masked_proba_distribution(space))
    assert type(ours) is not type(stock)
    return stock, ours


@settings(max_examples=80)
@given(action_spaces, seeds, st.sampled_from(["bool", "float", "removed"]))
@pytest.mark.slow
def test_log_probs_entropies_modes_and_gradients_are_stocks(space, seed, form):
    torch.manual_seed(seed)
    flags = random_masks(space, 5, seed)
    logits = (3 * torch.randn(flags.shape)).requires_grad_()
    weights, actions, results = torch.randn(2, 5), None, []
    for distribution in stock_and_ours(space):
        distribution.proba_distribution(logits).apply_masking(random_masks(space, 5, seed + 1))
        distribution.entropy()  # Nothing of the first masks may last.
        distribution.apply_masking({"bool": flags, "float": torch.tensor(flags).float()}.get(form))
        sample = distribution.sample()
        assert form == "removed" or MaskLayout(space).allows(flags, sample.numpy()).all()
        actions = sample if actions is None else actions
        assert (sample.shape, sample.dtype) == (actions.shape, actions.dtype)
        terms = torch.stack([distribution.log_prob(actions.float()), distribution.entropy()])
        results.append((terms, distribution.mode(), *torch.autograd.grad((terms * weights).sum(), logits)))
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-5)


def test_samples_follow_stocks_probabilities():
    torch.manual_seed(0)
    logits, masks = torch.randn(11).repeat(40_000, 1), random_masks(UNEQUAL, 1).repeat(40_000, 0)
    stock, ours = stock_and_ours(UNEQUAL)
    for distribution in (stock, ours):
        distribution.proba_distribution(logits).apply_masking(masks)
    for values, expected in zip(ours.sample().T, stock.distributions, strict=True):
        shares = values.bincount(minlength=expected.probs.shape[1]) / len(values)
        torch.testing.assert_close(shares, expected.probs[0], rtol=0, atol=0.01)


@settings(max_examples=12)
@given(action_spaces)
@pytest.mark.slow
def test_an_update_on_the_torch_path_leaves_stocks_weights_and_log(space):
    stock, ours = twins(
        None, space, True, "torch", policy_kwargs=TORCH_PATH, batch_size=12, n_epochs=2, ent_coef=0.3
    )
    for expected, found in train_both(stock, ours):
        torch.testing.assert_close(found, expected, rtol=0, atol=1e-5)
    assert ours.logger.name_to_value == pytest.approx(stock.logger.name_to_value, rel=1e-3, abs=1e-5)


def test_the_number_of_torch_calls_does_not_grow_with_the_dimensions():
    class Counts(torch.overrides.TorchFunctionMode):
        calls = 0

        def __torch_function__(self, function, types, args=(), kwargs=None):
            self.calls += 1
            return function(*args, **kwargs or {})

    def calls(space):
        env = toys.Noise(None, space, masked=True)
        model = vecmask.MaskablePPO("MlpPolicy", env, n_steps=2, n_epochs=1, policy_kwargs=TORCH_PATH)
        with Counts() as counts:
            model.learn(2).predict(np.zeros(3), action_masks=random_masks(space, 1))
        return counts.calls

    assert calls(spaces.MultiBinary(300)) < 1.1 * calls(spaces.MultiBinary(2))
    assert calls(spaces.MultiDiscrete([3, 2] * 50)) < 1.1 * calls(spaces.MultiDiscrete([3, 2]))


class ChangesOneDimension(MaskableActorCriticPolicy):
    def get_distribution(self, obs, action_masks=None):
        distribution = super().get_distribution(obs, action_masks)
        distribution.distributions[1].apply_masking(np.tile([False, True], (len(obs), 1)))
        return distribution


def test_a_policy_of_the_users_may_still_change_a_single_dimension():
    env = toys.Noise(None, UNEQUAL, masked=True)
    model = vecmask.MaskablePPO(ChangesOneDimension, env, n_steps=16, batch_size=16).learn(16)
    masks = random_masks(UNEQUAL, 50)
    masks[:, 4:6] = True
    for deterministic in (False, True):
        actions, _ = model.predict(np.zeros((50, 3)), deterministic=deterministic, action_masks=masks)
        assert set(actions[:, 1]) == {1}
        assert MaskLayout(UNEQUAL).allows(masks, actions).all()


@pytest.mark.parametrize("space", [spaces.Discrete(4), spaces.MultiBinary(5), UNEQUAL])
def test_stock_ours_and_the_exported_module_pick_the_same_actions(tmp_path, space):
    venv = vecmask.MaskedDummyVecEnv([partial(toys.Noise, None, copy.copy(space), True)])
    stock = sb3_contrib.MaskablePPO("MlpPolicy", venv, policy_kwargs=TORCH_PATH, seed=0)
    stock.save(tmp_path / "stock.zip")
    ours = vecmask.MaskablePPO.load(tmp_path / "stock.zip")
    obs, masks = torch.randn(40, 3), random_masks(space, 40)
    expected, _ = stock.predict(obs.numpy(), deterministic=True, action_masks=masks)
    np.testing.assert_equal(ours.predict(obs.numpy(), deterministic=True, action_masks=masks)[0], expected)
    masks[0, slice(*MaskLayout(space).spans[0])], expected.flat[0] = False, NO_ACTION
    np.testing.assert_equal(Graph(Agent(ours))(obs, torch.tensor(masks))[0].numpy(), expected)
