import copy
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import sb3_contrib
import stable_baselines3
import torch
from gymnasium import spaces
from stable_baselines3.common.buffers import RolloutBuffer
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnvWrapper
from torch import nn

import vecmask
from tests import toys
from tests.helpers import raises, run

SMALL = {"n_steps": 32, "batch_size": 32, "n_epochs": 2, "seed": 0}
PAIRS = [(vecmask.PPO, stable_baselines3.PPO), (vecmask.MaskablePPO, sb3_contrib.MaskablePPO)]
BOTH_PATHS = pytest.mark.parametrize("activation", [nn.Tanh, nn.Softplus], ids=["fused", "torch"])


def doors(n=2):
    return vecmask.MaskedDummyVecEnv([partial(toys.Doors, strict=False, truncate=True)] * n)


def weights_of(model):
    return nn.utils.parameters_to_vector(model.policy.parameters()).detach()


@pytest.mark.slow
def test_it_learns_taxi_from_a_bare_env(any_seed):
    model = vecmask.MaskablePPO(
        "MlpPolicy", gym.make("Taxi-v4"), n_steps=1024, batch_size=256, learning_rate=3e-3, seed=any_seed
    )
    model.set_env(stable_baselines3.common.vec_env.VecNormalize(model.env, norm_obs=False))
    model.learn(60_000)
    assert np.mean([episode["r"] for episode in model.ep_info_buffer]) > 0
    assert vecmask.evaluate(model, gym.make("Taxi-v4"), 5).illegal_actions == 0


@pytest.mark.slow
def test_one_seed_gives_the_same_weights_on_any_backend(closing):
    backends = [
        vecmask.MaskedDummyVecEnv,
        *(partial(vecmask.MaskedSubprocVecEnv, n_workers=n) for n in (1, 3)),
    ]
    first, *others = (
        weights_of(vecmask.MaskablePPO("MlpPolicy", closing(backend([toys.Doors] * 4)), **SMALL).learn(512))
        for backend in backends
    )
    assert all(torch.equal(first, other) for other in others)


class OwnPolicy(ActorCriticPolicy):
    pass


class OwnBuffer(RolloutBuffer):
    pass


@pytest.mark.parametrize(
    ("kwargs", "reason"),
    [
        ({"policy": OwnPolicy}, "OwnPolicy"),
        ({"rollout_buffer_class": OwnBuffer}, "OwnBuffer"),
        ({"use_sde": True, "sde_sample_freq": 4, "policy_kwargs": {"use_expln": True}}, "gSDE"),
        ({"policy_kwargs": {"activation_fn": nn.Softplus}}, "Softplus"),
        ({"policy_kwargs": {"activation_fn": partial(nn.GELU, "tanh")}}, "GELU is approximated"),
        ({"policy_kwargs": {"optimizer_class": torch.optim.RMSprop}}, "RMSprop"),
        ({"policy_kwargs": {"optimizer_kwargs": {"amsgrad": True}}}, "amsgrad"),
    ],
)
@pytest.mark.slow
def test_anything_else_goes_through_torch_and_trains_as_stock(kwargs, reason):
    ours, stock = (
        cls(env="Pendulum-v1", **{"policy": "MlpPolicy", **SMALL, **kwargs}).learn(256) for cls in PAIRS[0]
    )
    assert ours.learner[0] == "torch"
    assert reason in ours.learner[1]
    torch.testing.assert_close(weights_of(ours), weights_of(stock), rtol=0, atol=1e-5)


def test_hooks_and_frozen_weights_are_not_bypassed():
    model = vecmask.PPO("MlpPolicy", doors(), **SMALL).learn(64)
    hook = model.policy.action_net.register_forward_hook(
        lambda *args: args[2] + torch.tensor([0, 0, 0, 99, 0])
    )
    assert model.predict(model.env.reset())[0].tolist() == [3, 3]
    hook.remove()
    frozen = model.policy.value_net.weight.requires_grad_(False)
    before = frozen.clone()
    model.learn(64)
    assert torch.equal(frozen, before)


@pytest.mark.parametrize("how", ["in place", "new storage", "new layer"])
def test_weights_changed_by_a_callback_take_effect_at_the_next_step(how):
    model, taken = vecmask.PPO("MlpPolicy", doors(), **SMALL), []

    def callback(variables, _):
        taken.append(variables["actions"].tolist())
        if len(taken) == 5:
            layer = model.policy.action_net
            if how == "new layer":
                layer = model.policy.action_net = copy.deepcopy(layer)
            if how == "new storage":
                layer.bias.data = layer.bias.data.clone()
            layer.bias.data[4] = 99
        return True

    model.learn(128, callback)
    assert taken[:5] != [[4, 4]] * 5
    assert taken[5:] == [[4, 4]] * 59


def test_set_parameters_resets_the_weights_and_the_optimizer():
    model = vecmask.MaskablePPO("MlpPolicy", doors(), **SMALL).learn(64)
    saved, results = copy.deepcopy(model.get_parameters()), []
    for _ in range(2):
        model.set_parameters(copy.deepcopy(saved))
        model.set_random_seed(5)
        results.append(weights_of(model.learn(128)))
    assert torch.equal(*results)


@pytest.mark.parametrize("classes", PAIRS)
def test_callbacks_and_the_logger_see_what_they_see_under_stock(classes):
    def seen_under(cls):
        seen = {}

        def callback(variables, _):
            for name, value in variables.items() if not seen else ():
                seen[name] = (type(value), value.shape, value.dtype) if hasattr(value, "shape") else None
            return True

        return seen, set(cls("MlpPolicy", doors(), **SMALL).learn(128, callback).logger.name_to_value)

    (ours, our_keys), (stock, stock_keys) = map(seen_under, classes)
    assert {name: ours.get(name, "missing") for name in stock if name != "action_masks"} == {
        name: form for name, form in stock.items() if name != "action_masks"
    }
    assert "action_masks" in ours
    assert our_keys == stock_keys


@BOTH_PATHS
@pytest.mark.parametrize("truncate", [False, True])
def test_the_value_is_bootstrapped_at_a_time_limit_and_only_there(activation, truncate):
    def make():
        return gym.wrappers.TimeLimit(toys.Scripted([[1, 1, 1]], length=99 if truncate else 2), 2)

    model = vecmask.PPO(
        "MlpPolicy", make(), learning_rate=0, policy_kwargs={"activation_fn": activation}, **SMALL
    )
    final_value = model.learn(32).policy.predict_values(torch.tensor([[2.0]])).item()
    np.testing.assert_allclose(
        model.rollout_buffer.rewards[:2, 0], [1, 1 + truncate * 0.99 * final_value], rtol=1e-5
    )


class InvalidRows(VecEnvWrapper):
    """Flags every third row of env 0, and pays it `garbage`."""

    def __init__(self, venv, garbage):
        super().__init__(venv)
        self.garbage, self.count = garbage, 0

    def reset(self):
        return self.venv.reset()

    def step_wait(self):
        obs, rewards, dones, infos = self.venv.step_wait()
        self.count += 1
        if self.count % 3 == 0:
            rewards[0], infos[0] = self.garbage, {"no_transition": True}
        return obs, rewards, dones, infos


@BOTH_PATHS
def test_invalid_rows_reach_no_loss(activation):
    def trained(garbage):
        model = vecmask.MaskablePPO(
            "MlpPolicy", InvalidRows(doors(), garbage), policy_kwargs={"activation_fn": activation}, **SMALL
        )
        model.collect_rollouts(model.env, model._setup_learn(64)[1], buffer := model.rollout_buffer, 32)
        last_step = buffer.rewards[1, 0] + 0.99 * buffer.values[2, 0] - buffer.values[1, 0]
        assert buffer.advantages[1, 0] == pytest.approx(last_step, abs=1e-5)
        for array in (
            buffer.observations,
            buffer.returns,
            buffer.advantages,
            buffer.log_probs,
            buffer.values,
        ):
            array[2::3, 0] = garbage
        model.train()
        return weights_of(model), dict(model.logger.name_to_value)

    (clean, clean_log), (dirty, dirty_log) = trained(0), trained(1000)
    assert torch.equal(clean, dirty)
    assert clean_log == dirty_log


@BOTH_PATHS
def test_a_lone_last_row_joins_the_minibatch_before_it(activation):
    def trained(batch_size):
        settings = SMALL | {"n_steps": 33, "batch_size": batch_size}
        return vecmask.MaskablePPO(
            "MlpPolicy", doors(1), policy_kwargs={"activation_fn": activation}, **settings
        ).learn(33)

    torch.testing.assert_close(weights_of(trained(32)), weights_of(trained(33)), rtol=0, atol=1e-5)


def test_a_diverged_update_raises_and_leaves_the_weights():
    model = vecmask.MaskablePPO("MlpPolicy", toys.Faulty("huge reward"), **SMALL)
    before = weights_of(model)
    with raises("NonFiniteUpdateError", "step 32"):
        model.learn(64)
    assert torch.equal(weights_of(model), before)


def test_a_mask_that_allows_nothing_is_an_error_on_any_vec_env():
    model = vecmask.MaskablePPO(
        "MlpPolicy", DummyVecEnv([lambda: toys.Scripted([[1, 0, 0], [0, 0, 0]])]), **SMALL
    )
    with pytest.raises(vecmask.MaskError, match="all false"):
        model.learn(32)
    with pytest.raises(vecmask.MaskError, match="expected 3 flags"):
        model.predict(np.zeros(1), action_masks=[1, 1])


def test_an_observation_out_of_its_range_is_not_misread():
    model = vecmask.PPO("MlpPolicy", toys.Noise(spaces.MultiDiscrete([2, 2])), **SMALL)
    with pytest.raises(ValueError, match="outside"):
        model.predict(np.array([2, 0]))


@pytest.mark.slow
def test_models_train_on_in_stock_without_vecmask_and_come_back(tmp_path):
    for cls in (vecmask.PPO, vecmask.MaskablePPO):
        model = cls("MlpPolicy", doors(), **SMALL).learn(64)
        vecmask.evaluate(model, model.env, 1)
        model.save(tmp_path / cls.__name__)
    bits = toys.Noise(None, spaces.MultiBinary(3), masked=True)
    vecmask.MaskablePPO("MlpPolicy", bits, **SMALL).save(tmp_path / "bits")
    vecmask.MaskableRecurrentPPO("MlpLstmPolicy", doors()).save(tmp_path / "lstm")
    script = (
        "import os, sys; sys.modules['vecmask'] = None; from tests.toys import Doors\n"
        f"os.chdir({str(tmp_path)!r})\n"
        "from sb3_contrib import MaskablePPO, RecurrentPPO; from stable_baselines3 import PPO\n"
        "for cls in (PPO, MaskablePPO):\n"
        "    cls.load(cls.__name__, Doors(strict=False)).learn(32).save(cls.__name__)\n"
        "for model in (MaskablePPO.load('bits'), RecurrentPPO.load('lstm')):\n"
        "    model.predict(model.observation_space.sample())"
    )
    assert run(["-c", script]).stderr == ""
    for cls in (vecmask.PPO, vecmask.MaskablePPO):
        model = cls.load(tmp_path / cls.__name__, doors()).learn(64)
        assert model.learner[0] == "fused"
        assert {int(state["step"]) for state in model.policy.optimizer.state.values()} == {4 + 2 + 4}
