"""`net_arch: []`: its weights, and the file that picks the same actions."""

import runpy

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces

import vecmask
from tests.helpers import command, json_of, record_of, refused
from tests.objective.envs import Errands
from tests.policies.envs import Largest, PairsOfItems

LINEAR = {"net_arch": []}


class AnyTable(gym.Env):
    """Random observations, far from 0, and random masks for the given spaces."""

    def __init__(self, observation_space, action_space, form="flags"):
        self.observation_space, self.action_space, self.form = observation_space, action_space, form

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.observation_space.seed(int(self.np_random.integers(2**30)))
        space = self.action_space
        sizes = [part.n for part in space] if not isinstance(space, spaces.Discrete) else [space.n]
        shape = sizes if self.form == "table" else [sum(sizes)]
        self.mask = self.np_random.random(shape) < 0.6
        self.mask.flat[np.cumsum(sizes) - 1] = True
        return self.observation_space.sample(), {}

    def action_masks(self):
        return self.mask

    def step(self, action):
        return self.reset()[0], float(self.np_random.random()), True, False, {}


def box(*shape, low=100.0):
    return spaces.Box(low, low + 7, shape, np.float64)


FORMS = {
    "NaN padding": (lambda: Largest(padding=np.nan, scale=1000), {}),
    "a grid as one number": (lambda: Largest(grid=(3, 2)), {}),
    "a list of pairs": (lambda: PairsOfItems("combinations"), {}),
    "a start": (lambda: AnyTable(box(5, 2), spaces.Discrete(5, start=3)), {}),
    "a wait, with context": (
        lambda: AnyTable(
            spaces.Dict(items=box(4, 3), due=box(4, low=1e9), clock=box(2), day=spaces.Discrete(3, start=1)),
            spaces.Discrete(6),
        ),
        {"extra_actions": 2},
    ),
    "jobs and machines": (
        lambda: AnyTable(
            spaces.Dict(jobs=box(4, 2), machines=box(3, 5)), spaces.MultiDiscrete([4, 3]), "table"
        ),
        {},
    ),
    "flags for each dimension": (lambda: AnyTable(box(4, 3, 2), spaces.MultiDiscrete([4, 3])), {}),
    "a tuple": (
        lambda: AnyTable(box(4, 3, 2), spaces.Tuple([spaces.Discrete(4), spaces.Discrete(3)]), "table"),
        {},
    ),
}


@pytest.mark.parametrize("name", FORMS)
def test_the_file_picks_the_models_actions(name, tmp_path):
    make, kwargs = FORMS[name]
    venv = vecmask.MaskedDummyVecEnv([make] * 2)
    model = vecmask.MaskablePPO(
        "SetPolicy", venv, n_steps=64, n_epochs=1, seed=0, policy_kwargs=LINEAR | kwargs
    )
    model.learn(128)
    with torch.no_grad():
        for weights in model.policy.parameters():
            weights += 0.3 * torch.randn_like(weights)
    source = vecmask.export(model, tmp_path / "rule.py").read_text()
    assert [line for line in source.splitlines() if "import" in line] == ["import numpy as np"]
    rule = runpy.run_path(str(tmp_path / "rule.py"))["rule"]

    env = make()
    picked = set()
    for seed in range(40):
        obs, _ = env.reset(seed=seed)
        mask = env.table() if isinstance(env, PairsOfItems) else env.action_masks()
        action = rule(obs, mask)
        np.testing.assert_array_equal(action, model.predict(obs, action_masks=mask, deterministic=True)[0])
        assert env.action_space.contains(action)
        picked.add(str(action))
    assert len(picked) > 2


@pytest.mark.slow
def test_a_run_prints_its_rule_which_then_serves_as_a_baseline(tmp_path, capsys, monkeypatch, any_seed):
    names = ["minutes", 'noise" + 1/0 + "']
    conf = tmp_path / "errands.yml"
    conf.write_text(
        "default: {policy: SetPolicy, objective: min waiting, n_timesteps: 6000, n_steps: 32, "
        f"final_episodes: 2, policy_kwargs: {{net_arch: [], feature_names: {names}}}}}"
    )
    words = f"--algo ppo_mask --env tests.objective.envs:Errands --vec-env dummy --seed {any_seed}"
    _, said = command(capsys, "train", words, "-conf", conf, "-f", tmp_path)
    run = tmp_path / "ppo_mask/Errands_1"
    weights = record_of(run)["rule"]
    assert list(weights) == names
    assert f"{weights['minutes']:.4g}" in said
    assert 100 * weights["minutes"] < -4 * abs(0.01 * weights[names[1]])  # Each times its feature's range.

    module = f"learnt_{any_seed}"
    assert command(capsys, "export", run, "-o", tmp_path / f"{module}.py")[0] == 0
    assert runpy.run_path(str(tmp_path / f"{module}.py"))["WEIGHTS"] == weights
    monkeypatch.syspath_prepend(tmp_path)
    _, result = json_of("evaluate", run, f"{module}.rule --n-episodes 30 --vec-env dummy")
    assert result["players"][1]["versus_first"]["verdict"] == "ties"


def test_what_is_no_linear_rule_is_refused(tmp_path):
    with refused("cannot-export", "net_arch"):
        vecmask.export(vecmask.MaskablePPO("SetPolicy", Errands()), tmp_path / "rule.py")
    with refused("wrong-feature-names", "2 features"):
        vecmask.MaskablePPO("SetPolicy", Errands(), policy_kwargs=LINEAR | {"feature_names": ["time"]})
    assert not list(tmp_path.iterdir())
