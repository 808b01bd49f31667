"""The probabilities and values that a policy gives, against its own distribution and critic."""

import numpy as np
import pytest
import sb3_contrib
import stable_baselines3 as sb3
import torch
from gymnasium import spaces

import vecmask
from tests import toys
from tests.policies.envs import Largest, Orders, Pairs, PairsOfItems

SPACES = [spaces.Discrete(4), spaces.MultiDiscrete([4, 2, 3]), spaces.MultiBinary(3)]


@pytest.fixture
def agent_of(tmp_path):
    def saved_and_loaded(model):
        model.save(tmp_path / "model.zip")
        return vecmask.load(tmp_path / "model.zip")

    return saved_and_loaded


def shaken(model):
    """With weights far from their start, at which all the actions are about as likely."""
    torch.manual_seed(0)
    with torch.no_grad():
        for weights in model.policy.parameters():
            weights += 0.3 * torch.randn_like(weights)
    return model


@pytest.mark.parametrize("space", SPACES, ids=str)
@pytest.mark.parametrize("cls", [sb3.PPO, sb3_contrib.MaskablePPO, vecmask.MaskablePPO])
def test_each_dimensions_probabilities_multiply_to_that_of_the_action(cls, space, agent_of):
    model = shaken(cls("MlpPolicy", toys.Noise(None, space, masked=True)))
    sizes = {"Discrete": [4], "MultiDiscrete": [4, 2, 3], "MultiBinary": [2, 2, 2]}[type(space).__name__]
    obs = np.random.default_rng(0).normal(size=(6, 3)).astype(np.float32)
    masks = np.ones((6, sum(sizes)), bool)
    masks[:, 0] = False
    given = {} if cls is sb3.PPO else {"action_masks": masks}
    actions = model.predict(obs, **given)[0]
    values, log_probs, _ = model.policy.evaluate_actions(torch.tensor(obs), torch.tensor(actions), **given)

    agent = agent_of(model)
    probabilities = agent.probabilities(obs, **given)
    columns = actions.reshape(6, -1).astype(int) + np.cumsum([0, *sizes[:-1]])
    taken = np.take_along_axis(probabilities, columns, 1).prod(1)
    np.testing.assert_allclose(taken, log_probs.exp().detach(), rtol=1e-4)
    np.testing.assert_allclose(probabilities.sum(1), len(sizes), rtol=1e-5)
    assert probabilities[:, 0].any() == (cls is sb3.PPO)
    np.testing.assert_allclose(agent.values(obs, **given), values.detach()[:, 0], atol=1e-5)


@pytest.mark.parametrize("form", ["table", "combinations", "next"])
@pytest.mark.parametrize(("env", "policy"), [(Pairs, "MlpPolicy"), (PairsOfItems, "SetPolicy")])
def test_dependent_choices_have_the_probability_of_each_whole_combination(env, policy, form, agent_of):
    model = shaken(vecmask.MaskablePPO(policy, env(form, (3, 4, 2))))
    single = env(form, (3, 4, 2))
    obs, info = single.reset(seed=0)
    mask = single.next_action_mask if form == "next" else next(iter(info.values()))

    probabilities = agent_of(model).probabilities(obs, mask)
    np.testing.assert_equal(probabilities > 0, single.table())
    for action in single.legal:
        arguments = torch.tensor(obs[None]), torch.tensor([action]), single.table()[None]
        assert probabilities[action] == pytest.approx(
            model.policy.evaluate_actions(*arguments)[1].exp().item(), 1e-4
        )


def test_an_action_with_amounts_has_the_probabilities_of_its_choices(agent_of):
    env = Orders()
    obs = env.reset(seed=0)[0]
    model = shaken(vecmask.MaskablePPO("MlpPolicy", Orders()))
    probabilities = agent_of(model).probabilities(obs, env.action_masks())
    np.testing.assert_equal(probabilities > 0, env.open)
    assert probabilities.sum() == pytest.approx(1)


def test_a_set_policy_answers_for_any_number_of_items_and_its_value_follows_the_mask(agent_of):
    agent, env = agent_of(shaken(vecmask.MaskablePPO("SetPolicy", Largest()))), Largest(n=11)
    obs, mask = env.reset(seed=0)[0], env.action_masks()
    np.testing.assert_equal(agent.probabilities(obs, mask) > 0, mask)
    assert agent.values(obs, mask) != agent.values(obs, np.arange(11) == mask.argmax())
