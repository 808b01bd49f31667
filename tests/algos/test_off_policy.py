"""SAC, TQC, TD3, DDPG and DQN on the fused learner, held to the stock classes and their autograd."""

import zipfile

import gymnasium as gym
import numpy as np
import pytest
import sb3_contrib
import stable_baselines3 as sb3
import torch
from gymnasium import spaces
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.envs import BitFlippingEnv
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.noise import OrnsteinUhlenbeckActionNoise
from stable_baselines3.common.utils import set_random_seed
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize
from torch import nn

import vecmask
from tests.helpers import Watcher, finish, raises, record_of, train
from vecmask.algos.transitions import sample_from

STOCK = {"SAC": sb3.SAC, "TD3": sb3.TD3, "DDPG": sb3.DDPG, "DQN": sb3.DQN, "TQC": sb3_contrib.TQC}


class Drift(gym.Env):
    """Its observations have every kind of part, its actions uneven bounds, and its episodes end both ways."""

    observation_space = spaces.Dict({"place": spaces.Box(-9, 9, (2,)), "phase": spaces.Discrete(3)})
    action_space = spaces.Box(np.float32([-1, 0, 2]), np.float32([1, 4, 3]))

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.place, self.time = self.np_random.normal(size=2), 0
        return self._obs(), {}

    def _obs(self):
        return {"place": self.place.astype(np.float32), "phase": self.time % 3}

    def step(self, action):
        assert self.action_space.contains(np.float32(action))
        self.place = self.place + 0.2 * (action[:2] - [0, 2])
        self.time += 1
        reward = float(action[2] - 2 * self.place @ self.place)
        return self._obs(), reward, bool(self.np_random.random() < 0.1), self.time == 7, {}


def pendulum():
    return gym.make("Pendulum-v1", max_episode_steps=9)


def model_of(cls, make=pendulum, n_envs=1, normalize=False, net=None, **settings):
    venv = DummyVecEnv([make] * n_envs)
    if normalize:
        venv = VecNormalize(venv, norm_obs_keys=["place"])
    policy = "MultiInputPolicy" if isinstance(venv.observation_space, spaces.Dict) else "MlpPolicy"
    settings = {"buffer_size": 500, "learning_starts": 20, "batch_size": 150, "seed": 3} | settings
    model = cls(policy, venv, policy_kwargs={"net_arch": [24, 17]} | (net or {}), device="cpu", **settings)
    model.set_logger(Logger(None, []))
    return model


def weights_of(model):
    tensors = [*model.policy.parameters()]
    if getattr(model, "log_ent_coef", None) is not None:
        tensors.append(model.log_ent_coef)
    return torch.cat([tensor.detach().ravel() for tensor in tensors]).numpy()


def logs_of(model):
    return {key: value for key, value in model.logger.name_to_value.items() if key.startswith("train/")}


NOISE = OrnsteinUhlenbeckActionNoise(np.zeros(3), np.full(3, 0.5))
CASES = [
    ("SAC", {}),
    (
        "SAC",
        {"make": Drift, "n_envs": 3, "normalize": True, "net": {"n_critics": 3, "activation_fn": nn.ELU}},
    ),
    ("SAC", {"n_steps": 3, "ent_coef": 0.3, "gradient_steps": 3, "target_update_interval": 2, "tau": 0.3}),
    ("SAC", {"net": {"net_arch": [], "n_critics": 1}, "batch_size": 5, "ent_coef": "auto_0.1"}),
    ("TQC", {"make": Drift, "net": {"n_quantiles": 7}, "top_quantiles_to_drop_per_net": 3}),
    ("TQC", {"net": {"net_arch": {"pi": [9], "qf": [20, 8, 8]}}, "train_freq": (1, "episode")}),
    ("TD3", {"make": Drift, "n_envs": 2, "action_noise": NOISE, "gradient_steps": -1, "policy_delay": 3}),
    ("TD3", {"net": {"optimizer_class": torch.optim.AdamW}, "learning_rate": lambda left: 2e-3 * left}),
    ("DDPG", {"make": Drift, "action_noise": NOISE, "train_freq": 4, "gradient_steps": 2}),
]


@pytest.mark.parametrize(("name", "settings"), CASES)
def test_one_seed_trains_as_stock_does(name, settings):
    stock = model_of(STOCK[name], **settings)
    first = weights_of(stock)
    stock.learn(45, log_interval=None)
    ours = model_of(getattr(vecmask, name), **settings).learn(45, log_interval=None)
    assert ours.learner[0] == "fused"
    assert abs(weights_of(stock) - first).max() > 5e-4
    assert weights_of(ours) == pytest.approx(weights_of(stock), abs=1e-4)
    assert logs_of(ours) == pytest.approx(logs_of(stock), rel=1e-3)
    assert ours.replay_buffer.actions == pytest.approx(stock.replay_buffer.actions, abs=1e-4)


@pytest.mark.parametrize("name", STOCK)
def test_the_gradients_are_autograds(name):
    """Adam's step hides a gradient's scale, but its first moment does not."""
    make = {"DQN": lambda: gym.make("CartPole-v1")}.get(name, Drift)
    stock = model_of(STOCK[name], make, learning_starts=60).learn(60)
    ours = model_of(getattr(vecmask, name), make)
    ours.replay_buffer = stock.replay_buffer
    moments = []
    for model in (stock, ours):
        if name in ("SAC", "TQC"):  # One action's log std is held at its bound.
            model.actor.log_std.bias.data[0] = 3
        set_random_seed(1)
        model.train(2, 150)
        owners = [model.policy] if name == "DQN" else [model.actor, model.critic]
        states = [owner.optimizer.state_dict()["state"] for owner in owners]
        moments.append([state[number]["exp_avg"].numpy() for state in states for number in sorted(state)])
    for theirs, own in zip(*moments, strict=True):
        assert own == pytest.approx(theirs, abs=1e-3 * float(abs(theirs).max()))
    assert logs_of(ours) == pytest.approx(logs_of(stock), rel=1e-3)


def test_a_second_core_changes_no_bit(monkeypatch):
    monkeypatch.setattr("vecmask.algos.learner.usable_cores", lambda: 2)
    weights = []
    for threads in (1, 2):
        model = model_of(vecmask.TQC, Drift)
        model.update_threads = threads
        weights.append(weights_of(model.learn(300)))
    assert np.array_equal(*weights)


@pytest.mark.parametrize("name", STOCK)
def test_a_file_goes_to_stock_and_back(tmp_path, name):
    make = {"DQN": lambda: gym.make("CartPole-v1")}.get(name, pendulum)
    ours = model_of(getattr(vecmask, name), make).learn(40)
    ours.save(tmp_path / "ours")
    with zipfile.ZipFile(tmp_path / "ours.zip") as archive:
        assert b"vecmask" not in archive.read("data")
    stock = STOCK[name].load(tmp_path / "ours", make()).learn(40)
    stock.save(tmp_path / "stock")
    again = type(ours).load(tmp_path / "stock", make())
    obs = np.random.default_rng(0).normal(size=(6, *ours.observation_space.shape))
    for asked in (obs, obs[0]):
        actions = [model.predict(asked, deterministic=True)[0] for model in (again, stock)]
        assert (actions[0].shape, actions[0].dtype) == (actions[1].shape, actions[1].dtype)
        assert actions[0] == pytest.approx(actions[1], abs=1e-5)
    assert not np.array_equal(weights_of(again.learn(40)), weights_of(stock))


@pytest.mark.parametrize(
    ("name", "settings", "reason"),
    [("SAC", {"use_sde": True}, "gSDE"), ("TD3", {"net": {"activation_fn": nn.Softsign}}, "Softsign")],
)
def test_what_the_kernels_cannot_do_goes_through_torch(name, settings, reason):
    stock = model_of(STOCK[name], **settings).learn(30)
    ours = model_of(getattr(vecmask, name), **settings).learn(30)
    assert ours.learner[0] == "torch"
    assert reason in ours.learner[1]
    assert weights_of(ours) == pytest.approx(weights_of(stock), abs=1e-5)


def test_a_reward_that_is_not_finite_stops_training_and_spoils_no_weight():
    model = model_of(vecmask.SAC).learn(30)
    before = weights_of(model)
    model.replay_buffer.rewards[:] = np.nan
    with raises("VecmaskError", "loss"):
        model.train(1, 150)
    assert np.array_equal(weights_of(model), before)


def test_hindsight_draws_what_stock_draws():
    def make():
        return BitFlippingEnv(3, continuous=True, max_steps=4)

    her = {"replay_buffer_class": sb3.HerReplayBuffer, "buffer_size": 60}
    buffer = model_of(vecmask.TQC, make, n_envs=2, **her).learn(94).replay_buffer
    assert buffer.full
    assert not buffer.ep_length.all()
    ours, theirs = sample_from(buffer, 20_000, 0.5, None), buffer.sample(20_000)

    def shares(obs, next_obs, *others):
        parts = [*obs.values(), *next_obs.values(), *others]
        rows, counts = np.unique(np.column_stack(parts).astype(np.float32), axis=0, return_counts=True)
        return {row.tobytes(): count / 20_000 for row, count in zip(rows, counts, strict=True)}

    assert shares(
        ours[0], ours.next_observations, ours.actions, ours.rewards, ours.discounts
    ) == pytest.approx(
        shares(theirs[0], theirs.next_observations, theirs.actions, theirs.rewards, 0.5 * (1 - theirs.dones)),
        abs=0.008,
    )


@pytest.mark.slow
def test_sac_learns_pendulum_through_a_stop(tmp_path):
    flags = "--algo sac --env Pendulum-v1 --seed 1 -n 9000 --eval-freq 3000 --save-replay-buffer --resume -f"
    params = "-params buffer_size:10000 learning_rate:3e-3 policy_kwargs:dict(net_arch=[32,32])"
    params += " final_episodes:10 --eval-episodes 1 --vec-env dummy"
    assert train(flags, tmp_path, params, listener=Watcher(3000)).status == "interrupted"
    record = record_of(finish(flags, tmp_path, params).path)
    assert (record["plan"]["learner"], record["num_timesteps"]) == ("fused", 9000)
    assert record["score"] > -400


def freeze(model):
    next(model.policy.parameters()).requires_grad_(False)


def hook_a_gradient(model):
    next(model.critic.parameters()).register_hook(lambda gradient: gradient * (gradient > 0))


def replace_the_entropys_optimizer(model):
    model.ent_coef_optimizer = torch.optim.SGD([model.log_ent_coef], 0.1)


@pytest.mark.parametrize("change", [freeze, hook_a_gradient, replace_the_entropys_optimizer])
def test_what_a_callback_changes_takes_effect_as_in_stock(change):
    def trained(cls):
        model = model_of(cls)
        return model.learn(32, lambda *_: model.num_timesteps != 25 or change(model) is None)

    assert weights_of(trained(vecmask.SAC)) == pytest.approx(weights_of(trained(sb3.SAC)), abs=1e-4)


class Sparing(ReplayBuffer):
    def sample(self, batch_size, env=None):
        return super().sample(min(batch_size, self.size()), env)


def test_a_buffer_may_give_fewer_rows_than_it_was_asked_for():
    stock, ours = (model_of(cls, replay_buffer_class=Sparing).learn(30) for cls in (sb3.TD3, vecmask.TD3))
    assert weights_of(ours) == pytest.approx(weights_of(stock), abs=1e-4)
