import inspect

import pytest

from vecmask.config import yaml_files
from vecmask.config.algorithms import ALGORITHMS
from vecmask.config.entries import find_entry, shipped_folders
from vecmask.config.run_config import RunConfig
from vecmask.preflight import rules
from vecmask.preflight.findings import Report


def shipped(label):
    for path in sorted(shipped_folders()[label].glob("*.yml")):
        for name, values in yaml_files.load_file(path).items():
            algo = values.get("model_class", path.stem)
            report = Report(RunConfig(algo, name, find_entry(algo, [name], str(path)).settings))
            report.repair(rules.REPAIRS)
            yield report.config


@pytest.mark.slow
def test_every_entry_of_the_zoo_is_read():
    configs = list(shipped("rl_zoo3/hyperparams"))
    assert len(configs) == 283
    assert [problem for config in configs for problem in config.invalid_settings] == []
    assert all(config.n_timesteps >= 20_000 for config in configs)


def test_every_entry_of_ours_is_read():
    configs = list(shipped("hyperparams"))
    assert ("ppo_mask", "Taxi-v4") in [(config.algo, config.env) for config in configs]
    assert [problem for config in configs for problem in config.invalid_settings] == []


def test_another_version_of_the_env_stands_in_and_says_so():
    entry = find_entry("tqc", ["PandaPush-v3"])
    assert entry.name == "PandaPush-v1"
    assert "PandaPush-v1 is used" in entry.note


def test_atari_comes_before_default():
    assert find_entry("ppo", ["PongNoFrameskip-v4"], atari=True).name == "atari"
    assert find_entry("ppo", ["Shop-v0"]).name == "default"


@pytest.mark.parametrize("as_module", [False, True])
def test_python_configs_are_read(tmp_path, monkeypatch, as_module):
    (tmp_path / "my_settings.py").write_text(
        "hyperparams = {'Shop-v0': dict(learning_rate=lambda left: left / 2)}"
    )
    monkeypatch.syspath_prepend(tmp_path)
    entry = find_entry("ppo", ["Shop-v0"], "my_settings" if as_module else str(tmp_path / "my_settings.py"))
    assert RunConfig(settings=entry.settings).params.learning_rate(0.5) == 0.25


@pytest.mark.parametrize("row", ALGORITHMS.values(), ids=ALGORITHMS)
def test_the_table_agrees_with_the_classes(row):
    cls = (row.ours or row.stock).load()
    parameters = dict(inspect.signature(cls).parameters)
    if parameters.pop("args", None) and parameters.pop("kwargs"):
        # MaskableDQN passes DQN's arguments on, and needs a replay buffer of its own.
        inherited = inspect.signature(cls.__bases__[-1]).parameters
        parameters |= {
            name: value
            for name, value in inherited.items()
            if not name.startswith(("replay_buffer", "optimize_memory"))
        }
    ours_to_give = {"env", "seed", "device", "verbose", "tensorboard_log", "_init_setup_model"}
    # The masked LSTM inherits arguments for Box actions, which it does not take.
    for_box = (
        {"use_sde", "sde_sample_freq", "log_std_init", "full_std", "use_expln", "squash_output"}
        if row.masks
        else set()
    )
    assert set(row.parameters.split()) == set(parameters) - ours_to_give - for_box
    assert row.defaults == {name: parameters[name].default for name in row.defaults}
    assert set(row.policies.values()) == set(cls.policy_aliases)
    policy = inspect.signature(cls.policy_aliases[row.policies["vector"]]).parameters
    assert set(row.policy_parameters.split()) == set(policy) - for_box - {
        "observation_space",
        "action_space",
        "lr_schedule",
    }
