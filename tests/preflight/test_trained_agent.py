import re
import shutil
import sys
from typing import ClassVar

import pytest
import torch
import yaml
from stable_baselines3.common.callbacks import BaseCallback

import vecmask
from tests.helpers import SMALL, finish, record_of, refused, train
from tests.preflight.dry_runs import dry_run, plan_of, refusal_of

PPO = f"--eval-freq -1 -n 32 -params {SMALL} n_envs:1"
DQN = "--algo dqn --eval-freq -1 -n 8 --save-replay-buffer -params train_freq:4 buffer_size:100"
SAC = (
    "--algo sac --env Pendulum-v1 --eval-freq -1 -n 2 -params buffer_size:10 policy_kwargs:dict(net_arch=[4])"
)
ARS = "--algo ars --eval-freq -1 -n 2 -params n_delta:2 n_top:2 n_envs:1"
A2C = "--algo a2c --eval-freq -1 -n 2 -params n_envs:1"
pytestmark = pytest.mark.slow


class Fails(BaseCallback):
    def _on_step(self):
        assert self.num_timesteps != 40 or self.n_calls != 40, "once"
        return True


class Keeps(BaseCallback):
    """Hands the test the model that a run trains."""

    models: ClassVar = []

    def _on_training_start(self):
        self.models.append(self.model)

    def _on_step(self):
        return True


def changed(words, settings):
    keys = tuple(f"{setting.partition(':')[0]}:" for setting in settings.split())
    return [word for word in words.split() if not word.startswith(keys)] + settings.split()


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    runs = {}

    def model_of(words):
        if words not in runs:
            runs[words] = finish(words, "-f", tmp_path_factory.mktemp("first")).final_model
        return runs[words]

    return model_of


def test_an_ignored_net_is_warned_of_and_the_true_one_recorded(trained, tmp_path):
    words = PPO, "policy_kwargs:dict(net_arch=[8]) -f", tmp_path, "-i", trained(PPO)
    problem = refusal_of(*words, "--strict")
    assert problem.code == "no-effect"
    assert "policy_kwargs: {'net_arch': [8]}" in problem.what
    folder = finish(*words)
    true = {"net_arch": {"pi": [64, 64], "vf": [64, 64]}}
    assert vecmask.load(folder.path).model.policy.net_arch == true["net_arch"]
    assert dict(yaml.unsafe_load((folder.params / "config.yml").read_text()))["policy_kwargs"] == true
    assert record_of(folder.path)["config"]["policy_kwargs"] == true
    assert plan_of(PPO, "policy_kwargs:dict(net_arch=[64,64]) --strict -i", trained(PPO))


@pytest.mark.parametrize("words", [PPO, DQN, SAC, ARS, A2C, f"{PPO} normalize:True", f"{DQN} n_steps:3"])
def test_the_settings_that_a_model_was_trained_with_give_no_warning(trained, words):
    assert plan_of(words, "--strict -i", trained(words))["warnings"] == []


@pytest.mark.parametrize(
    ("words", "asked", "true"),
    [
        (SAC, "use_sde:True", False),
        (SAC, "ent_coef:0.5", "auto"),
        (A2C, "use_rms_prop:False", True),
        (ARS, "policy:MlpPolicy", "LinearPolicy"),
        (f"{PPO} normalize:True", "normalize:dict(clip_obs=1)", {"clip_obs": 10}),
        (DQN, "buffer_size:500", 100),
        (DQN, "n_steps:3", 1),
    ],
)
def test_whatever_else_the_files_override_is_warned_of(trained, words, asked, true):
    key = asked.partition(":")[0]
    result = dry_run(changed(words, asked), "-i", trained(words))
    (warning,) = result["plan"]["warnings"]
    assert (warning["code"], warning["where"]) == ("no-effect", "-params")
    assert warning["what"].startswith(f"{key}:")
    assert result["hyperparams"][key] == true


def test_what_the_config_leaves_out_is_recorded_as_the_model_has_it(trained):
    first = trained(
        f"{PPO} vf_coef:0.7 normalize:True clip_range_vf:lin_0.3 policy_kwargs:dict(net_arch=[8])"
    )
    assert dry_run(PPO, "--strict -i", first)["hyperparams"] == dry_run(PPO)["hyperparams"] | {
        "vf_coef": 0.7,
        "normalize": {},
        "clip_range_vf": "lin_0.3",
        "policy_kwargs": {"net_arch": [8]},
    }


@pytest.mark.parametrize(
    ("words", "changes", "holds"),
    [
        (f"{SAC} ent_coef:0.1", "ent_coef:0.5", lambda model: model.ent_coef_tensor == 0.5),
        (SAC, "n_steps:3", lambda model: model.replay_buffer.n_steps == 3),
        (
            ARS,
            "n_delta:3 delta_std:0.5",
            lambda model: (model.pop_size, model.delta_std_schedule(1)) == (6, 0.5),
        ),
        (PPO, "stats_window_size:7", lambda model: model.ep_info_buffer.maxlen == 7),
    ],
)
def test_a_setting_that_can_take_effect_does(trained, tmp_path, words, changes, holds):
    finish(
        changed(words, f"{changes} callback:{__name__}.Keeps"), "--strict -f", tmp_path, "-i", trained(words)
    )
    assert holds(Keeps.models.pop())


@pytest.mark.parametrize("with_flag", [True, False])
def test_such_a_run_resumes_and_its_record_stays_true(trained, tmp_path, with_flag):
    words = PPO, f"policy_kwargs:dict(net_arch=[8]) callback:{__name__}.Fails -n 64 --resume -f", tmp_path
    assert train(*words, "-i", trained(PPO)).status == "failed"
    record = record_of(finish(*words, ["-i", trained(PPO)] * with_flag).path)
    assert record["plan"]["resume_from"]
    assert record["config"]["policy_kwargs"]["net_arch"]["pi"] == [64, 64]


def test_a_buffer_of_other_envs_is_refused_and_both_ways_out_work(trained, tmp_path):
    problem = refusal_of(DQN, "n_envs:2 -i", trained(DQN))
    assert (problem.code, problem.where) == ("buffer-misfit", "-params")
    assert "1 env," in problem.what
    assert "n_envs:1, or copy the model" in problem.fix
    copied = shutil.copy(trained(DQN), tmp_path)
    for words in (["n_envs:1", "-i", trained(DQN)], ["n_envs:2", "-i", copied]):
        assert train(DQN, words, "-f", tmp_path).progress.steps == 8


@pytest.mark.parametrize(
    ("other", "code"), [(f"{SAC} --save-replay-buffer", "buffer-misfit"), (None, "damaged-file")]
)
def test_a_foreign_or_damaged_buffer_is_refused(trained, tmp_path, other, code):
    buffer = trained(other).with_name("replay_buffer.pkl").read_bytes() if other else b"cut"
    (tmp_path / "replay_buffer.pkl").write_bytes(buffer)
    problem = refusal_of(DQN, "-i", shutil.copy(trained(DQN), tmp_path))
    assert (problem.code, problem.where) == (code, str(tmp_path / "replay_buffer.pkl"))
    assert "a folder without replay_buffer.pkl" in problem.fix


def test_a_model_whose_module_cannot_be_imported_names_the_cause(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    module, source = tmp_path / "my_layers.py", "import torch\nclass Soft(torch.nn.ELU): ...\n"
    module.write_text(source)
    folder = finish(PPO, "policy_kwargs:dict(activation_fn=my_layers.Soft) -f", tmp_path)
    del sys.modules["my_layers"]
    module.write_text(f"import not_installed\n{source}")
    with refused("cannot-load-model", r"not_installed.*my_layers\.py.* line 1"):
        vecmask.load(folder.path)
    module.unlink()
    with refused("cannot-load-model", r"my_layers\. Install"):
        vecmask.load(folder.path)
    module.write_text(source)
    assert issubclass(vecmask.load(folder.path).model.policy.activation_fn, torch.nn.ELU)
    del sys.modules["my_layers"]


@pytest.mark.parametrize("settings", ["", "normalize:True"])
@pytest.mark.parametrize("change", ["--env Acrobot-v1", "-params frame_stack:2"])
def test_a_model_of_other_sizes_is_refused_with_both_spaces(trained, settings, change):
    problem = refusal_of(PPO, settings, change, "-i", trained(f"{PPO} {settings}".strip()))
    assert (problem.code, problem.where) == ("spaces-differ", "-i")
    assert re.search(r"(?s)\(4,\).*\([68],\)", problem.what)
