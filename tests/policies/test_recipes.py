"""The architecture page's recipes for a policy and a mask form, each followed in a copy of the package."""

import json
import os
import shutil

import pytest

from tests.helpers import ROOT, run

pytestmark = pytest.mark.slow


@pytest.fixture
def project(tmp_path):
    for name in ("vecmask", "hyperparams"):
        shutil.copytree(ROOT / name, tmp_path / name)
    return tmp_path


def insert(file, after, text):
    before = file.read_text()
    assert before.count(after) == 1
    file.write_text(before.replace(after, after + text))


def append(file, text):
    file.write_text(file.read_text() + text)


def result_of(project, script):
    """What a script leaves in `result`. It runs beside the copy, and so imports that."""
    is_the_copy = f"assert vecmask.__file__.startswith({str(project)!r})"
    lines = f"{script}\n{is_the_copy}\nimport json\nprint(json.dumps(result))"
    done = run(["-c", lines], cwd=project, env=os.environ | {"PYTHONPATH": f"{project}{os.pathsep}{ROOT}"})
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout.splitlines()[-1])


POLICY = '''
import torch
from sb3_contrib.common.maskable.policies import MaskableActorCriticPolicy


class CountingPolicy(MaskableActorCriticPolicy):
    """Its critic adds the number of legal actions, and so cannot be called without the masks."""

    def _count(self, masks):
        return torch.as_tensor(masks).float().sum(1, keepdim=True)

    def forward(self, obs, deterministic=False, action_masks=None):
        actions, values, log_probs = super().forward(obs, deterministic, action_masks)
        return actions, values + self._count(action_masks), log_probs

    def evaluate_actions(self, obs, actions, action_masks=None):
        values, *others = super().evaluate_actions(obs, actions, action_masks)
        return values + self._count(action_masks), *others

    def predict_values(self, obs, action_masks):
        return super().predict_values(obs) + self._count(action_masks)
'''
POLICY_ROW = """
    PolicyRow(
        "vecmask.policies.counting.CountingPolicy",
        name="CountingPolicy",
        description="a CountingPolicy",
        defaults="CountingPolicy",
        needs=Ref("vecmask.config.policies.a_vector"),
        critic_uses_masks=True,
    ),"""
POLICY_NEEDS = """

def a_vector(observation_space, action_space, policy_kwargs):
    from vecmask.errors import ConfigError, Problem

    if len(observation_space.shape or ()) != 1:
        raise ConfigError(Problem("policy", "it takes a vector.", "Flatten it.", code="no-vector"))
"""
POLICY_SCRIPT = """
import sys
import numpy as np
import vecmask

options = dict(params={"policy": "CountingPolicy"}, vec_env="dummy", seed=0, verbose=0)
result = {"refused": []}
for env, learner in (("Taxi-v4", "auto"), ("tests.toys:Doors", "stock")):
    try:
        vecmask.train("ppo_mask", env, learner=learner, dry_run=True, **options)
    except vecmask.ConfigError as error:
        result["refused"] += [problem.code for problem in error.problems]

agent = vecmask.load(vecmask.train("ppo_mask", "tests.toys:Doors", **options))
values = agent.values(np.zeros((2, 6)), np.array([[1, 0, 0, 0, 0], [1, 1, 1, 1, 0]], bool))
result["class"] = type(agent.model.policy).__name__
result["defaults"] = [agent.model.batch_size, agent.model.num_timesteps]
result["learner"] = agent.model.learner[0]
result["gap"] = round(float(values[1] - values[0]), 3)
"""


def test_a_policy_is_its_class_its_row_and_its_defaults(project):
    (project / "vecmask/policies/counting.py").write_text(POLICY)
    insert(project / "vecmask/config/policies.py", "\nPOLICIES = [", POLICY_ROW)
    append(project / "vecmask/config/policies.py", POLICY_NEEDS)
    entry = "{n_timesteps: 48, n_envs: 2, n_steps: 12, batch_size: 24, eval_episodes: 2, final_episodes: 2}"
    append(project / "hyperparams/ppo_mask.yml", f"\nCountingPolicy: {entry}\n")

    assert result_of(project, POLICY_SCRIPT) == {
        "refused": ["no-vector", "needs-our-learner"],
        "class": "CountingPolicy",
        "defaults": [24, 48],
        "learner": "torch",
        "gap": 3,
    }


FORMAT = '''

def ask_distinct(value, layout):
    """Read a set of values, of which each dimension takes another."""
    if not isinstance(value, Set):
        raise InvalidMask(value, "a set of values", NAME_ANOTHER)
    return lambda chosen: np.isin(np.arange(layout.sizes[len(chosen)]), list(value - set(chosen)))


def decode_distinct(value, layout):
    ask_distinct(value, layout)
    actions = np.ndindex(*layout.sizes)
    return bytes(len(value.intersection(action)) == len(action) for action in actions)


MASK_FORMATS["distinct"] = MaskFormat(decode_distinct, is_joint=True, ask=ask_distinct)
'''
FORM = '''

class AscendingMasks(MaskForm):
    """Each choice is the one before it, plus 1."""

    def __len__(self):
        return 1

    def next(self, chosen):
        return np.arange(self.sizes[0])[None] == chosen.shape[1]

    def allows(self, choices):
        return (choices == np.arange(len(self.sizes))).all(1)

    def tables(self):
        raise NotImplementedError
'''
FORMAT_SCRIPT = """
import vecmask
from tests.policies.envs import Team
from vecmask.masks.forms import AscendingMasks

params = dict(action_mask_format="distinct", n_envs=1, n_steps=16, batch_size=16, n_epochs=1)
params |= dict(eval_episodes=2, final_episodes=2, baselines=["random"])
result = {}
for size in (3, 7):  # The second has too many combinations for a table.
    options = dict(n_timesteps=16, params=params, env_kwargs={"size": size}, vec_env="dummy", verbose=0)
    agent = vecmask.load(vecmask.train("ppo_mask", "tests.policies.envs:Team", **options))
    env = Team(size)
    for seed in range(10):
        obs, info = env.reset(seed=seed)
        env.step(agent.predict(obs, info["legal_actions"], deterministic=False)[0])
    result[size] = agent.predict(obs, AscendingMasks([10] * size, [0] * size))[0].tolist()
"""


def test_a_mask_form_is_its_format_its_name_and_any_class_of_its_own(project):
    append(project / "vecmask/masks/formats.py", FORMAT)
    insert(project / "vecmask/config/settings.py", '"table", "combinations"', ', "distinct"')
    append(project / "vecmask/masks/forms.py", FORM)

    # The env raises at an illegal action: in the probe, in training, in random play and from `predict`.
    assert result_of(project, FORMAT_SCRIPT) == {"3": [0, 1, 2], "7": [0, 1, 2, 3, 4, 5, 6]}
