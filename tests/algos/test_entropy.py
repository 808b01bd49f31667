import gymnasium as gym
import numpy as np
import pytest
import sb3_contrib
import stable_baselines3
import torch
from stable_baselines3.common.callbacks import BaseCallback

import vecmask
from tests.helpers import SMALL, check, finish, record_of, text_of, train
from tests.toys import Doors

pytestmark = pytest.mark.slow

TINY = {"n_steps": 16, "batch_size": 16, "n_epochs": 1, "seed": 0, "device": "cpu"}
used = []


class Spy(BaseCallback):
    """Notes the coefficient that each update has had."""

    fail_at = None

    def _on_rollout_start(self):
        if self.n_calls:
            self._on_training_end()

    def _on_training_end(self):
        used.append(float(getattr(self.model, "ent_coef_tensor", self.model.ent_coef)))

    def _on_step(self):
        assert self.num_timesteps != self.fail_at
        return True


class ByHand(BaseCallback):
    def _on_rollout_end(self):
        self.model.ent_coef = falling(1 - self.num_timesteps / 64)

    def _on_step(self):
        return True


def falling(progress):
    return 0.8 * progress


def weights(model):
    return torch.nn.utils.parameters_to_vector(model.policy.parameters()).detach().numpy()


@pytest.fixture(autouse=True)
def _nothing_used():
    used.clear()


def flags(tmp_path, algo="ppo_mask", env="Taxi-v4", settings=SMALL):
    common = f"--algo {algo} --env {env} -n 128 --seed 0 --vec-env dummy --eval-freq -1 -f"
    return common, tmp_path, f"-params n_envs:1 callback:{__name__}.Spy {settings}"


@pytest.mark.parametrize(
    ("cls", "policy"),
    [("PPO", "MlpPolicy"), ("MaskablePPO", "MlpPolicy"), ("MaskableRecurrentPPO", "MlpLstmPolicy")],
)
def test_a_class_trains_as_if_each_updates_number_were_set_by_hand(cls, policy):
    def trained(ent_coef, callback=None):
        model = getattr(vecmask, cls)(policy, gym.make("Taxi-v4"), ent_coef=ent_coef, **TINY)
        return weights(model.learn(64, callback))

    np.testing.assert_equal(scheduled := trained(falling), trained(0.0, ByHand()))
    assert not np.array_equal(scheduled, trained(0.8))


def test_the_kernels_and_torch_agree_under_a_schedule(monkeypatch):
    def updated(path):
        model = vecmask.MaskablePPO("MlpPolicy", Doors(), ent_coef=falling, **TINY)
        _, callback = model._setup_learn(64)
        model.collect_rollouts(model.env, callback, model.rollout_buffer, 16)
        if path == "torch":
            monkeypatch.setattr(model, "_unsupported_reasons", lambda: iter(["a test"]))
        assert model.learner[0] == path
        model.train()
        return weights(model), model.logger.name_to_value

    (fused, fused_log), (plain, plain_log) = updated("fused"), updated("torch")
    np.testing.assert_allclose(fused, plain, atol=1e-5)
    assert fused_log["train/loss"] == pytest.approx(plain_log["train/loss"], abs=1e-4)
    assert fused_log["train/ent_coef"] == plain_log["train/ent_coef"] == pytest.approx(0.6)


def test_a_schedule_is_saved_and_whatever_is_given_later_replaces_it(tmp_path):
    model = vecmask.MaskablePPO("MlpPolicy", Doors(), ent_coef=falling, **TINY).learn(24)
    assert model.ent_coef == 0  # The last rollout has passed the total.
    model.save(path := tmp_path / "model.zip")

    def goes_on(cls=vecmask.MaskablePPO, **kwargs):
        used.clear()
        cls.load(path, Doors(), **kwargs).learn(32, Spy())
        return used

    assert goes_on() == [0.4, 0]
    assert goes_on(ent_coef=0.0) == goes_on(custom_objects={"ent_coef": 0.0}) == [0, 0]
    assert goes_on(ent_coef=lambda progress: progress) == [0.5, 0]
    assert goes_on(sb3_contrib.MaskablePPO) == [0, 0]
    model.ent_coef = 0.25
    assert model.learn(16).ent_coef == 0.25


@pytest.mark.parametrize(
    "case",
    [
        ("ppo_mask",),
        ("ppo_mask --learner stock",),
        ("ppo_lstm", "CartPole-v1"),
        ("a2c", "CartPole-v1", "n_steps:32"),
        ("sac", "Pendulum-v1", "train_freq:32 learning_starts:0 batch_size:8 buffer_size:200"),
    ],
    ids=lambda case: case[0],
)
def test_a_run_follows_lin(case, tmp_path):
    folder = finish(*flags(tmp_path, *case), "ent_coef:lin_0.4")
    assert used == pytest.approx([0.3, 0.2, 0.1, 0])
    assert record_of(folder.path)["config"]["ent_coef"] == "lin_0.4"


@pytest.mark.parametrize("algo", ["ppo", "ppo --learner stock"])
def test_it_goes_on_after_a_resume_and_starts_afresh_from_a_trained_agent(algo, tmp_path, monkeypatch):
    words = flags(tmp_path, algo, "CartPole-v1")
    monkeypatch.setattr(Spy, "fail_at", 64)
    assert train(*words, "ent_coef:lin_0.4").status == "failed"
    monkeypatch.setattr(Spy, "fail_at", None)
    model = finish(*words, "ent_coef:lin_0.4 --resume").final_model
    assert used == pytest.approx([0.3, 0.1, 0])
    assert stable_baselines3.PPO.load(model).ent_coef == 0

    (bare := tmp_path / "bare.yml").write_text("CartPole-v1: {policy: MlpPolicy, n_timesteps: 1}")
    for given, expected in (
        ("", [0.3, 0.2, 0.1, 0]),
        ("ent_coef:0", [0] * 4),
        ("ent_coef:lin_4", [3, 2, 1, 0]),
    ):
        used.clear()
        folder = finish(*words, given, "-conf", bare, "-i", model)
        assert used == pytest.approx(expected)
        assert record_of(folder.path)["plan"]["warnings"] == []


@pytest.mark.parametrize(
    ("words", "code", "value"),
    [
        ("--algo ppo -params ent_coef:lin_-1", "invalid-value", "lin_-1"),
        ("--algo sac --env Pendulum-v1 -params ent_coef:cos_0.1", "invalid-value", "lin_0.1"),
        (
            "--algo sac --env Pendulum-v1 -params ent_coef:lin_1 "
            "callback:rl_zoo3.callbacks.ParallelTrainCallback",
            "callback-misfit",
            "ent_coef",
        ),
    ],
)
def test_one_that_cannot_take_effect_is_refused(words, code, value):
    assert value in text_of(check(words).problems, code)
