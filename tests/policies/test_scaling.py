"""`SetPolicy` tells a feature's values apart, whatever their scale, offset and outliers."""

import copy
import io
from functools import partial

import gymnasium as gym
import numpy as np
import onnxruntime
import pytest
import torch
from gymnasium import spaces
from hypothesis import given, settings
from hypothesis import strategies as st

import vecmask
from tests.helpers import finish, record_of
from vecmask.policies.scaling import RunningScale

LARGEST = float(np.finfo(np.float32).max)


def sometimes(sentinel, share, others):
    return lambda rng, ranks: np.where(rng.random(ranks.shape) < share, sentinel, others(rng, ranks))


def linear(offset=0.0, scale=1.0):
    return lambda rng, ranks: offset + scale * ranks


# Each makes values of uniform ranks. It comes with what makes its ordinary values, if it has others too.
FEATURES = {
    "tiny": (linear(scale=1e-8),) * 2,
    "huge": (linear(scale=1e8),) * 2,
    "below float32": (linear(scale=1e-60),) * 2,
    "a timestamp": (linear(1.7e9),) * 2,
    "a heavy tail": (lambda rng, ranks: (1 - ranks) ** -3,) * 2,
    "many magnitudes": (lambda rng, ranks: 10 ** (12 * ranks),) * 2,
    "a rare sentinel": (sometimes(1e9, 0.002, linear()), linear()),
    "a rare low sentinel": (sometimes(-1e9, 0.002, linear()), linear()),
    "mostly a sentinel": (sometimes(LARGEST, 0.8, linear()), linear()),
    "infinity": (sometimes(np.inf, 0.3, linear()), linear()),
    "two sentinels": (sometimes(-LARGEST, 0.3, sometimes(1e9, 0.3, linear())), linear()),
    "tiny, with a sentinel": (sometimes(1e9, 0.1, linear(scale=1e-8)), linear(scale=1e-8)),
    "a timestamp or 0": (sometimes(0, 0.4, linear(1.7e9)), linear(1.7e9)),
    "a sentinel less the time": (lambda rng, ranks: ranks + 1e9 * (rng.random(ranks.shape) < 0.6), linear()),
}


def scores_after(batches, values):
    scale = RunningScale(1)
    for batch in batches:
        scale.update(batch[:, None], np.arange(1))
    return scale(torch.tensor(values)[:, None])[:, 0].numpy()


@pytest.mark.parametrize("name", FEATURES)
@settings(max_examples=4)
@given(seed=st.integers(0, 2**31), constant=st.sampled_from([None, 0.0, LARGEST]))
def test_scores_keep_ordinary_values_apart_also_after_a_constant_start(name, seed, constant):
    rng, (draw, ordinary) = np.random.default_rng(seed), FEATURES[name]
    batches = [] if constant is None else [np.full(2000, constant)] * 3
    batches += [draw(rng, rng.random(2000)) for _ in range(20)]
    scores = scores_after(batches, ordinary(rng, np.linspace(0.02, 0.98, 6)))
    assert np.diff(scores).min() > 0.03
    assert abs(scores).max() < 10


@pytest.mark.parametrize("values", [[0, 1], [0, 1, 1e9], [-1e9, 0, 1, 1e9], [1.7e9, 1.7e9 + 1]], ids=str)
def test_a_rare_flag_stands_out(values):
    batch = np.repeat(np.array(values, float), [20 if value % 2 else 2000 for value in values])
    assert np.diff(scores_after([batch] * 20, np.array(values, float))).min() > 0.25


def test_a_well_behaved_feature_gets_its_standard_score_and_a_constant_one_is_left_out():
    rows = np.random.default_rng(0).normal([5, 0.1], [3, 0], (3000, 2))
    scale = RunningScale(2)
    for batch in np.split(rows, 3):
        scale.update(batch, np.arange(2))
    expected = (rows[:, 0] - rows[:, 0].mean()) / rows[:, 0].std()
    np.testing.assert_allclose(scale(torch.tensor(rows))[:, 0], expected, atol=1e-5)
    assert scale(torch.tensor([[0, 7.0], [0, np.inf]]))[:, 1].tolist() == [0, 0]


class Deadlines(gym.Env):
    """Before noon, take the legal item with the earliest deadline, and after it the latest.

    Deadlines and the clock are timestamps. A deadline may be "none", and the clock may be unknown.
    """

    observation_space = spaces.Dict(
        clock=spaces.Box(-np.inf, np.inf, (2,), np.float64),
        day=spaces.Discrete(2),
        flags=spaces.MultiBinary(5),
        jobs=spaces.Box(-np.inf, np.inf, (5, 2), np.float64),
    )
    action_space = spaces.Discrete(5)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        rng = self.np_random
        self.legal, is_late = np.arange(5) != rng.integers(5), rng.random() < 0.5
        jobs = np.stack([rng.random(5), sometimes(LARGEST, 0.2, linear(1.7e9))(rng, rng.random(5))], 1)
        clock = -1e9 if rng.random() < 0.05 else 1.7e9 + is_late + rng.random() / 4
        self.obs = {"clock": np.array([1, clock]), "day": 1, "flags": np.ones(5, np.int8), "jobs": jobs}
        self.merits = merits(self.obs, self.legal)
        return self.obs, {}

    def action_masks(self):
        return self.legal

    def step(self, action):
        return self.obs, float(self.merits[action] == self.merits.max()), True, False, {}


def merits(obs, mask):
    sign = 1 if obs["clock"][1] > 1.7e9 + 0.5 else -1
    return np.where(mask, sign * obs["jobs"][:, 1], -np.inf)


def best(obs, mask):
    return merits(obs, mask).argmax()


def model_of(vec_env=vecmask.MaskedDummyVecEnv, seed=0):
    options = {"n_steps": 64, "batch_size": 128, "n_epochs": 6, "learning_rate": 3e-3, "seed": seed}
    return vecmask.MaskablePPO("SetPolicy", vec_env([Deadlines] * 8), **options)


@pytest.mark.slow
def test_it_learns_from_such_items_and_context_and_acts_alike_in_the_kernels_torch_a_file_and_onnx(
    tmp_path, any_seed
):
    model = model_of(seed=any_seed).learn(8192)
    assert vecmask.evaluate(model, Deadlines(), 300, seed=0).mean_reward > 0.85
    model.save(file := io.BytesIO())
    loaded = vecmask.MaskablePPO.load(file)
    vecmask.export(loaded, tmp_path / "policy.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "policy.onnx")

    venv = vecmask.MaskedDummyVecEnv([Deadlines] * 50)
    obs, masks = venv.reset(), venv.action_masks()
    logits = model.policy.logits_and_values(model.policy.obs_to_tensor(obs)[0], masks)[0].detach().numpy()
    inputs = {f"obs_{key}": part for key, part in obs.items()} | {"action_mask": masks}
    answers = [player.predict(obs, deterministic=True, action_masks=masks)[0] for player in (model, loaded)]
    for actions in (*answers, session.run(None, inputs)[0]):
        np.testing.assert_allclose(logits[np.arange(50), actions], logits.max(1), atol=1e-3)


@pytest.mark.slow
def test_the_workers_scale_as_the_trainer_does(closing):
    results = []
    for vec_env in (vecmask.MaskedDummyVecEnv, partial(vecmask.MaskedSubprocVecEnv, n_workers=2)):
        model = model_of(vec_env)
        model.rollouts = "lockstep" if vec_env is vecmask.MaskedDummyVecEnv else "workers"
        closing(model.env)
        results.append(copy.deepcopy(model.learn(1024).policy.state_dict()))
        assert model.policy.item_scale.curves
    torch.testing.assert_close(*results, rtol=0, atol=0)


@pytest.mark.slow
def test_a_rule_over_such_features_is_cloned(tmp_path, any_seed):
    words = f"--algo ppo_mask --env {__name__}:Deadlines --vec-env dummy -n 16 --eval-freq -1 -f"
    params = "-params policy:SetPolicy n_envs:2 n_steps:8 batch_size:16 imitate_steps:3000"
    folder = finish(words, tmp_path, params, f"imitate:{__name__}.best --seed {any_seed}")
    assert record_of(folder.path)["imitation"]["agreement"] > 0.7


def test_a_file_with_float32_moments_acts_by_its_mean_and_scale_and_a_blinded_feature_recovers():
    mean, factor = torch.tensor([0.5, 1e36]), torch.tensor([3.0, 0])
    moments = torch.tensor([[900, 900], [0.5, 1e36], [1 / 9, torch.inf]])
    scale, rows = RunningScale(2), np.random.default_rng(0).random((100, 2))
    scale.load_state_dict({"mean": mean, "scale": factor, "moments": moments})
    assert torch.equal(scale(torch.tensor(rows)), (torch.tensor(rows).float() - mean) * factor)
    scale.update(rows, np.arange(2))
    assert scale.moments[0].tolist() == [1000, 100]
    assert scale(torch.tensor(rows))[:, 1].std().item() == pytest.approx(1, abs=0.05)
