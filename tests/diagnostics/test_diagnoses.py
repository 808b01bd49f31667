"""Each check on an env that is broken in its way, and on the healthy twin."""

import json

import numpy as np
import pytest
from stable_baselines3.common.torch_layers import FlattenExtractor

import vecmask
from tests.helpers import Watcher, command, record_of, train
from vecmask.training import diagnostics

pytestmark = pytest.mark.slow
ENVS = "tests.diagnostics.envs"
PPO = "n_steps: 32, batch_size: 256, n_epochs: 4, learning_rate: 0.01, gamma: 0.9"
DQN = "train_freq: 2, learning_rate: 0.003, gamma: 0.5, target_update_interval: 200"
OWN = f"policy_kwargs: {{features_extractor_class: {__name__}.WithoutPadding}}"


class WithoutPadding(FlattenExtractor):
    def forward(self, obs):
        return obs.nan_to_num()


@pytest.fixture
def job(tmp_path):
    def words(env="", entry="", flags="", algo="ppo_mask"):
        own = PPO if "ppo" in algo else DQN if "dqn" in algo else "learning_rate: 0.003"
        conf = tmp_path / "signs.yml"
        common = "n_timesteps: 12288, n_envs: 16, eval_episodes: 10"
        conf.write_text(f"default: {{{common}, env_kwargs: {{{env}}}, {own}, {entry}}}")
        start = f"--algo {algo} --env {ENVS}:Signs --vec-env dummy --eval-freq 2048 --seed 0 --num-threads 1"
        return start, flags, "-conf", conf, "-f", tmp_path

    return words


def diagnose(words):
    """The checks that hold at the end, which have each spoken at most once and are in run.json."""
    outcome = train(*words, listener=(heard := Watcher()))
    assert (outcome.status, outcome.error, heard.notes) == ("finished", None, [])
    recorded = record_of(outcome.folder.path)["diagnoses"]
    found = {one.check: one for one in outcome.diagnoses}
    assert sorted(one["check"] for one in recorded) == sorted(found)
    assert len(heard.checks) == len(set(heard.checks))
    return found, heard.checks


@pytest.mark.parametrize(
    ("check", "evidence", "case"),
    [
        ("reward_scale", "at a loss of", ("pay: 100000", "", "-n 3072")),
        ("reward_scale", "a step", ("pay: 100000", "", "-n 3072", "dqn_mask")),
        # With no evaluation, since an untrained net may beat random play by luck, and so pass for learning.
        ("reward_scale", "tiny", ("pay: 1.0e-8", "", "-n 6144 --eval-freq -1")),
        ("observation_scale", "observation['sign'][", ("size: 50000, form: dict", "", "-n 3072")),
        ("observation_scale", "large", ("size: 50000", "", "-n 3072", "a2c")),
        ("observation_scale", "hardly vary", ("size: 1.0e-6", "", "-n 6144")),
        ("constant_reward", "returned 0", ("pay: 0", "normalize: true", "-n 6144")),
        ("constant_observation", "", ("blind: true", "normalize: true, frame_stack: 2", "-n 6144")),
        ("constant_observation", "", ("blind: true, form: discrete", "", "-n 6144", "dqn_mask")),
        ("constant_observation", "", ("blind: true, form: image", "policy: MlpPolicy", "-n 6144")),
        (
            "constant_observation",
            "",
            ("blind: true, form: padded", f"allow_nonfinite_obs: true, {OWN}", "-n 6144"),
        ),
        ("mask_allows_one_action", "no choice", ("mask: one", "", "-n 6144 --learner stock")),
        ("mask_allows_every_action", "", ("mask: all", "", "-n 6144 --vec-env subproc --rollouts workers")),
        ("mask_allows_every_action", "", ("mask: all", "", "-n 6144", "dqn_mask")),
        ("critic_diverges", "loss is", ("", "", "-n 3072 -params learning_rate:1000")),
        ("critic_explains_nothing", "explained variance", ("noise: true",)),
        ("policy_collapsed", "collapsed by step", ("noise: true", "", "-params learning_rate:0.3")),
        ("policy_never_moves", "entropy has stayed", ("", "", "-params learning_rate:1e-9")),
        ("no_better_than_random", "worse than random play on min hits", ("", "objective: min hits")),
    ],
)
def test_a_broken_run_is_told_why_on_the_way_and_at_its_end(job, check, evidence, case, any_seed):
    found, spoken = diagnose((*job(*case), f"--seed {any_seed}"))
    assert evidence in found[check].what
    assert check in spoken


@pytest.mark.parametrize(
    "case",
    [
        (),
        ("mask: later, form: dict", "objective: min misses", "--vec-env subproc --rollouts workers"),
        ("pay: 100000, size: 50000", "normalize: true, frame_stack: 2"),
        ("form: image", "policy: MlpPolicy"),
        ("form: discrete", "baselines: [random]", "", "dqn_mask"),
        ("endless: true", "", "--eval-freq 6144 --eval-episodes 3 --vec-env subproc"),
        ("", "final_episodes: 20", "--env CartPole-v1", "ppo"),
        ("pay: 0, blind: true, mask: all", "", "-n 1024"),
    ],
)
def test_a_healthy_run_or_a_short_one_hears_nothing(job, case, any_seed):
    assert diagnose((*job(*case), f"--seed {any_seed}")) == ({}, [])


def test_a_run_with_no_evaluation_that_is_worse_than_random_does_not_just_finish(job, capsys, any_seed):
    words = job("", "objective: min hits", f"--seed {any_seed} -n 6144 --eval-freq 25000 --verbose 0")
    code, said = command(capsys, "train", *words)
    assert code == 0
    assert "worse than random play on min hits: 5.00 against" in said
    assert "check that the reward pays for a better hits" in said


def test_a_resumed_run_repeats_neither_a_diagnosis_nor_a_sample(job):
    words = job("mask: all", "", "-n 12288 --save-freq 7168")
    first = train(*words, listener=(before := Watcher(10240)))
    assert [one.check for one in first.diagnoses] == before.checks == ["mask_allows_every_action"]
    # As if it had been killed in the middle of a line, with only the earlier checkpoint.
    for model in (first.folder.final_model, first.folder.checkpoints()[0][1]):
        model.unlink()
    with first.folder.diagnostics.open("a") as file:
        file.write('{"steps": 1')
    second = train(*words, "--resume", listener=(after := Watcher()))
    assert (after.checks, second.diagnoses) == ([], first.diagnoses)
    steps = [json.loads(line)["steps"] for line in second.folder.diagnostics.read_text().splitlines()]
    assert steps == sorted(set(steps))
    assert (steps[0], steps[-1] > 11_000) == (512, True)


def test_a_fault_in_the_checks_fails_no_run_and_with_or_without_them_the_same_is_learnt(job, monkeypatch):
    words = job("", "", "-n 6144 --eval-freq 1024")
    checked = train(*words)
    monkeypatch.setattr(diagnostics, "summarise", lambda *_: 1 / 0)
    unchecked = train(*words, listener=(heard := Watcher()))
    assert unchecked.status == "finished"
    assert ["ZeroDivisionError" in note for note in heard.notes] == [True]
    first, second = (vecmask.load(one.folder.path).model.policy for one in (checked, unchecked))
    assert (first.parameters_to_vector() == second.parameters_to_vector()).all()


def test_an_env_that_random_play_breaks_is_replaced(job):
    flags = f"--env {ENVS}:Touchy --vec-env subproc"
    words = job("", "eval_env_kwargs: {touchy: true}", flags)
    outcome = train(*words, listener=(heard := Watcher()))
    assert outcome.status == "finished"
    assert ["not compared with random play" in note for note in heard.notes] == [True]
    assert np.load(outcome.folder.evaluations)["results"][-1].mean() == 5
