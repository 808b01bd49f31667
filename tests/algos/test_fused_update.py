"""The fused path against torch's autograd and the stock update."""

from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from hypothesis import given, settings
from hypothesis import strategies as st
from stable_baselines3.common.utils import LinearSchedule
from torch import nn

import vecmask
from tests.algos.twins import train_both, twins
from vecmask.algos.fused import update as ppo_update
from vecmask.algos.fused.update import SecondCore

pytestmark = pytest.mark.filterwarnings("ignore:You have specified a mini-batch")

flat_spaces = st.sampled_from(
    [
        spaces.Box(-2, 2, (3,), np.float32),
        spaces.Box(-1, 1, (2, 3), np.float64),
        spaces.Discrete(4),
        spaces.Discrete(60),
        spaces.MultiDiscrete([3, 2]),
        spaces.MultiBinary(3),
    ]
)
observation_spaces = (
    flat_spaces
    | st.just(spaces.Box(0, 255, (1, 3, 3), np.uint8))
    | st.dictionaries(st.sampled_from("cab"), flat_spaces, min_size=1).map(spaces.Dict)
)
discrete = st.sampled_from(
    [spaces.Discrete(1), spaces.Discrete(5), spaces.MultiDiscrete([2, 4, 3]), spaces.MultiBinary(3)]
)
boxes = st.sampled_from([spaces.Box(-1, 1, (1,), np.float32), spaces.Box(-1, 1, (2, 2), np.float64)])
actions_and_masking = st.tuples(discrete, st.booleans()) | st.tuples(boxes, st.just(False))
widths = st.lists(st.integers(1, 12), max_size=3)
activations = [
    *(nn.Tanh, nn.ReLU, nn.ELU, nn.GELU, nn.SiLU, nn.LeakyReLU),
    *(partial(nn.ELU, alpha=0.3), partial(nn.LeakyReLU, 0.2)),
]
policies = st.fixed_dictionaries(
    {
        "net_arch": widths | st.fixed_dictionaries({"pi": widths, "vf": widths}),
        "activation_fn": st.sampled_from(activations),
        "optimizer_class": st.sampled_from([torch.optim.Adam, torch.optim.AdamW]),
        "ortho_init": st.booleans(),
        "share_features_extractor": st.booleans(),
        "optimizer_kwargs": st.sampled_from([None, {"eps": 1e-5, "weight_decay": 0.1, "betas": (0.8, 0.9)}]),
    }
)
losses = st.fixed_dictionaries(
    {
        "clip_range": st.sampled_from([0.05, 0.3, LinearSchedule(0.4, 0.1, 1.0)]),
        "clip_range_vf": st.sampled_from([None, 0.2]),
        "normalize_advantage": st.booleans(),
        "ent_coef": st.sampled_from([0.0, 0.3]),
        "vf_coef": st.sampled_from([0.5, 2.0]),
        "max_grad_norm": st.sampled_from([0.1, 1e9]),
    }
)


@pytest.mark.slow
@settings(max_examples=150)
@given(observation_spaces, actions_and_masking, policies, losses)
def test_gradients_agree_with_autograd(observation_space, actions, policy_kwargs, loss):
    stock, ours = twins(
        observation_space, *actions, policy_kwargs=policy_kwargs, n_epochs=1, batch_size=36, **loss
    )
    for expected, found in train_both(stock, ours):
        torch.testing.assert_close(found.grad, expected.grad, rtol=1e-3, atol=2e-6)


@pytest.mark.slow
@settings(max_examples=80)
@given(
    observation_spaces,
    actions_and_masking,
    policies,
    losses,
    st.sampled_from([8, 12, 50]),
    st.sampled_from([None, 0.02]),
)
def test_train_leaves_the_weights_and_the_log_that_stock_does(
    observation_space, actions, policy_kwargs, loss, batch_size, target_kl
):
    rate = LinearSchedule(1e-3, 0, 1.0)
    settings = {
        "batch_size": batch_size,
        "target_kl": target_kl,
        "learning_rate": rate,
        "n_epochs": 3,
        **loss,
    }
    stock, ours = twins(observation_space, *actions, policy_kwargs=policy_kwargs, **settings)
    for _ in range(2):  # The second goes on from the optimizer's state.
        for expected, found in train_both(stock, ours):
            torch.testing.assert_close(found, expected, rtol=0, atol=1e-4)
        assert ours.logger.name_to_value == pytest.approx(stock.logger.name_to_value, rel=1e-3, abs=1e-4)
    torch.testing.assert_close(
        *(model.policy.optimizer.state_dict()["state"] for model in (ours, stock)), rtol=1e-2, atol=1e-5
    )


@pytest.mark.parametrize("activation", activations)
def test_an_activation_agrees_with_autograd_far_from_zero(activation):
    wide, policy = spaces.Box(-60, 60, (3,), np.float32), {"activation_fn": activation, "net_arch": [16]}
    stock, ours = twins(wide, spaces.Discrete(3), False, policy_kwargs=policy, n_epochs=1, batch_size=36)
    for expected, found in train_both(stock, ours):
        torch.testing.assert_close(found.grad, expected.grad, rtol=1e-3, atol=2e-6)


@pytest.mark.parametrize("optimizer", [torch.optim.Adam, torch.optim.AdamW])
def test_a_strong_weight_decay_is_taken_as_its_optimizer_takes_it(optimizer):
    policy = {"optimizer_class": optimizer, "optimizer_kwargs": {"weight_decay": 5.0, "eps": 1e-5}}
    for expected, found in train_both(*twins(None, None, False, policy_kwargs=policy, batch_size=12)):
        torch.testing.assert_close(found, expected, rtol=0, atol=1e-5)


@pytest.mark.parametrize("target_kl", [None, 0.02])
@pytest.mark.parametrize("spins", [10**9, 0], ids=["patient", "missing its meetings"])
def test_two_threads_leave_exactly_what_one_does(monkeypatch, spins, target_kl):
    monkeypatch.setattr("vecmask.algos.learner.usable_cores", lambda: 2)
    monkeypatch.setattr(ppo_update, "_LEAST_WORK_FOR_A_THREAD", 0)
    monkeypatch.setattr(ppo_update, "SPINS", spins)
    calls, on_two = [], ppo_update._on_two_threads
    monkeypatch.setattr(ppo_update, "_on_two_threads", lambda *args: calls.append(args) or on_two(*args))

    def trained(threads):
        settings = {"batch_size": 12, "n_epochs": 4, "max_grad_norm": 0.1, "target_kl": target_kl}
        ours = twins(None, spaces.MultiDiscrete([2, 3]), True, **settings)[1]
        ours.update_threads = threads
        np.random.seed(0)
        ours.train()
        assert bool(calls) == (threads == 2)
        state = ours.policy.optimizer.state_dict()["state"]
        return ours.policy.state_dict(), state, dict(ours.logger.name_to_value)

    torch.testing.assert_close(trained(1), trained(2), rtol=0, atol=0)


def test_a_last_minibatch_of_one_is_taken_as_stock_ppo_takes_it():
    for expected, found in train_both(*twins(None, spaces.Discrete(3), False, batch_size=7)):
        torch.testing.assert_close(found, expected, rtol=0, atol=1e-4)


@settings(max_examples=60)
@given(observation_spaces, actions_and_masking, policies, st.booleans())
@pytest.mark.slow
def test_a_rollout_holds_what_torch_would_have_put_in_it(observation_space, actions, policy_kwargs, watched):
    stock, ours = twins(observation_space, *actions, collect=False, policy_kwargs=policy_kwargs)
    callback = ours._setup_learn(100, (lambda *_: True) if watched else None)[1]
    ours.collect_rollouts(ours.env, callback, buffer := ours.rollout_buffer, 12)
    advantages = buffer.advantages.copy()
    with torch.no_grad():
        last_values = stock.policy.predict_values(stock.policy.obs_to_tensor(ours._last_obs)[0])
        buffer.compute_returns_and_advantage(last_values, ours._last_episode_starts)
        np.testing.assert_allclose(advantages, buffer.advantages, atol=1e-4)
        batch = next(buffer.get())
        taken = batch.actions.flatten() if isinstance(actions[0], spaces.Discrete) else batch.actions
        masks = {"action_masks": batch.action_masks} if actions[1] else {}
        values, log_probs, _ = stock.policy.evaluate_actions(batch.observations, taken, **masks)
    torch.testing.assert_close(batch.old_values, values.flatten(), rtol=0, atol=1e-4)
    torch.testing.assert_close(batch.old_log_prob, log_probs, rtol=0, atol=1e-4)
    assert log_probs.min() > -100


@settings(max_examples=60)
@given(observation_spaces, actions_and_masking, policies)
@pytest.mark.slow
def test_predict_gives_stocks_actions_in_stocks_shapes(observation_space, actions, policy_kwargs):
    stock, ours = twins(observation_space, *actions, collect=False, policy_kwargs=policy_kwargs)
    batch = ours.env.reset()
    masks = ours.env.action_masks() if actions[1] else None
    single = {key: part[0] for key, part in batch.items()} if isinstance(batch, dict) else batch[0]
    for obs, mask in ((batch, masks), (single, masks[0] if actions[1] else None)):
        extra = {"action_masks": mask} if actions[1] else {}
        found, expected = (model.predict(obs, deterministic=True, **extra)[0] for model in (ours, stock))
        np.testing.assert_allclose(found, expected, atol=1e-5, strict=True)


@pytest.mark.parametrize(
    ("space", "masks"),
    [
        (spaces.Discrete(4), [1, 0, 1, 1]),
        (spaces.MultiDiscrete([2, 3]), [1, 1, 0, 1, 1]),
        (spaces.MultiBinary(2), None),
        (spaces.Box(-9, 9, (2,), np.float32), None),
    ],
)
def test_samples_follow_stocks_distribution(space, masks):
    stock, ours = twins(None, space, masks is not None, collect=False)
    for model in (stock, ours):
        model.policy.action_net.bias.data.copy_(torch.linspace(-1, 1, model.policy.action_net.out_features))
    obs, extra = (
        np.zeros((40_000, 3), np.float32),
        {"action_masks": np.tile(masks, (40_000, 1))} if masks else {},
    )
    found, expected = (model.predict(obs, **extra)[0] for model in (ours, stock))
    np.testing.assert_allclose([found.mean(0), found.std(0)], [expected.mean(0), expected.std(0)], atol=0.03)


def test_the_second_core_is_used_while_it_pays_and_tried_again_when_it_has_not():
    core = SecondCore()

    def share_on_two(seconds_on_two):
        used = []
        for _ in range(200):
            used.append(core.is_worth_trying())
            core.note(used[-1], seconds_on_two if used[-1] else 1.0)
        return np.mean(used[100:])

    assert [round(share_on_two(seconds), 1) for seconds in (0.6, 50, 0.6)] == [0.9, 0.1, 0.9]


@pytest.mark.parametrize("shape", [(1,), (2, 2)])
def test_gsde_agrees_with_autograd(shape):
    settings = {"use_sde": True, "ent_coef": 0.3, "n_epochs": 1, "batch_size": 36}
    policy = {"net_arch": [7, 19], "log_std_init": -1}
    box = spaces.Box(-1, 1, shape)
    stock, ours = twins(spaces.Box(-1, 1, (3,)), box, False, policy_kwargs=policy, **settings)
    for expected, found in train_both(stock, ours):
        torch.testing.assert_close(found.grad, expected.grad, rtol=1e-3, atol=2e-6)
        torch.testing.assert_close(found, expected, rtol=0, atol=1e-4)
    assert ours.logger.name_to_value == pytest.approx(stock.logger.name_to_value, rel=1e-3, abs=1e-4)


def test_gsde_keeps_its_noise_for_a_period_and_draws_it_as_the_policy_says():
    class Still(gym.Env):
        observation_space, action_space = spaces.Box(0, 1, (2,)), spaces.Box(-1, 1, (2,))

        def reset(self, seed=None, options=None):
            return np.ones(2, np.float32), {}

        def step(self, action):
            return np.ones(2, np.float32), 0.0, False, False, {}

    venv = vecmask.MaskedDummyVecEnv([Still] * 4, action_mask="none")
    model = vecmask.PPO("MlpPolicy", venv, n_steps=1500, use_sde=True, sde_sample_freq=3, seed=0)
    model.policy.log_std.data[:, 1] -= 1
    model.collect_rollouts(model.env, model._setup_learn(1)[1], model.rollout_buffer, 1500)
    periods = model.rollout_buffer.actions.reshape(500, 3, 4, 2)
    assert model.learner[0] == "fused"
    assert (periods == periods[:, :1]).all()
    with torch.no_grad():
        normal = model.policy.get_distribution(torch.ones(1, 2)).distribution
    draws = ((periods[:, 0] - normal.mean.numpy()) / normal.stddev.numpy()).reshape(500, 8)
    assert draws.T @ draws / 500 == pytest.approx(np.eye(8), abs=0.2)


def test_a_slow_first_try_does_not_rule_out_the_second_core():
    core, used = SecondCore(), []
    for call in range(12):
        used.append(core.is_worth_trying())
        seconds_on_two = 5.0 if call == 0 else 0.6
        core.note(used[-1], seconds_on_two if used[-1] else 1.0)
    assert used.count(False) == 1
