"""A subclass of `SetPolicy` is treated as `SetPolicy` is."""

import io

import pytest
from torch import nn

import vecmask
from tests.helpers import check, finish, member_of, record_of, run
from tests.policies.envs import Largest

ENV = "tests.policies.envs:Largest"
FLAGS = f"--algo ppo_mask --vec-env dummy --env {ENV}"
SMALL = {"n_steps": 8, "batch_size": 8, "n_epochs": 1}


class Empty(vecmask.SetPolicy):
    pass


class WithWait(vecmask.SetPolicy):
    def __init__(self, *args, waits=1, **kwargs):
        super().__init__(*args, extra_actions=waits, context_keys=[], **kwargs)


class Pessimist(vecmask.SetPolicy):
    def logits_and_values(self, obs, action_masks=None):
        logits, legal, values = super().logits_and_values(obs, action_masks)
        return logits, legal, values - 1


class Squashed(vecmask.SetPolicy):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.value_net = nn.Sequential(self.value_net, nn.Tanh())


class SetPolicy(vecmask.MaskablePPO.policy_aliases["MlpPolicy"]):
    """It has only the name."""


def treatment(plan):
    settings = {key: value for key, value in plan.config.hyperparams.items() if key != "policy"}
    return settings, plan.notes, plan.learner, plan.rollouts


@pytest.mark.slow
@pytest.mark.parametrize("way", ["flag", "entry", "class in an entry"])
def test_it_gets_the_same_defaults_conversions_notes_and_learner(way, tmp_path):
    def plan(name):
        kwargs = "{net_arch: 8, activation_fn: nn.Tanh}"
        if way == "flag":
            return check(FLAGS, f"-params policy:{name} policy_kwargs:dict(net_arch=8)").plan
        if way == "entry":
            (file := tmp_path / "my.yml").write_text(
                f"Largest: {{policy: '{name}', policy_kwargs: {kwargs}}}"
            )
        else:
            module, _, cls = name.replace(":", ".").rpartition(".")
            text = f"from {module} import {cls}\nhyperparams = dict(Largest=dict(policy={cls}))"
            (file := tmp_path / "my.py").write_text(text)
        return check(FLAGS, "-conf", file).plan

    ours = plan(f"{__name__}:Empty")
    assert (ours.config.group_size, ours.config.params.n_steps, ours.learner) == (4, 512, "fused")
    assert treatment(ours) == treatment(plan("vecmask.SetPolicy"))


@pytest.mark.slow
def test_in_a_grid_and_from_python_only_subclasses_get_its_defaults():
    grid = {"policy": [Empty, f"{__name__}.Pessimist", f"{__name__}.SetPolicy"]}
    points = vecmask.train("ppo_mask", ENV, grid=grid, vec_env="dummy", dry_run=True)["grid"]
    single = vecmask.train("ppo_mask", ENV, params={"policy": Empty}, vec_env="dummy", dry_run=True)
    assert [run["hyperparams"]["n_envs"] for run in (single, *points)] == [16, 16, 16, 4]


@pytest.mark.slow
def test_one_that_names_its_own_parts_is_described_left_unnormalised_and_evaluated_at_another_size(tmp_path):
    words = f"--env-kwargs extra:2 -params policy:{__name__}.WithWait policy_kwargs:dict(waits=2,net_arch=8)"
    settings = "normalize:true eval_env_kwargs:dict(n=9) n_envs:1 n_steps:8 batch_size:8 final_episodes:2"
    folder = finish(FLAGS, words, settings, "-n 8 --eval-freq 8 --eval-episodes 1 -f", tmp_path)
    assert "the last 2 of the actions are no items" in " ".join(record_of(folder.path)["plan"]["notes"])
    assert not member_of(folder.final_model, "vecnormalize").norm_obs


def test_one_that_names_its_own_parts_trains_on_at_another_size():
    vecmask.MaskablePPO(WithWait, Largest(extra=1), **SMALL).learn(8).save(file := io.BytesIO())
    assert vecmask.MaskablePPO.load(file, Largest(n=9, extra=1)).learn(8).action_space.n == 10


@pytest.mark.parametrize(
    ("cls", "path"), [(Empty, "fused"), (WithWait, "fused"), (Pessimist, "torch"), (Squashed, "torch")]
)
def test_the_kernels_run_it_unless_it_computes_something_else(cls, path):
    env = Largest(extra=int(cls is WithWait))
    assert vecmask.MaskablePPO(cls, env, **SMALL).learn(8).learner[0] == path


def test_a_misspelt_argument_is_named():
    report = check(FLAGS, f"-params policy:{__name__}.Empty policy_kwargs:dict(extra_action=1)")
    (problem,) = report.problems
    assert (problem.code, "extra_actions?" in problem.fix) == ("unknown-setting", True)


@pytest.mark.slow
@pytest.mark.parametrize("policy", ["MlpPolicy", "SetPolicy", "vecmask.SetPolicy"])
def test_with_no_policy_of_the_users_a_misspelt_key_is_named_without_torch(policy):
    script = "import atexit, sys; atexit.register(lambda: print('torch' in sys.modules))\n"
    script += "import vecmask.cli; vecmask.cli.main('train')"
    done = run(
        ["-c", script], f"--algo ppo_mask --env Taxi-v4 -params policy:{policy} gama:1 policy_kwargs:{{x:1}}"
    )
    assert "Did you mean gamma?" in done.stderr
    assert done.stdout.splitlines()[-1] == "False"
