"""Envs that are slow, exclusive, careless or old."""

import csv
import os
import time
import warnings
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from stable_baselines3.common.torch_layers import FlattenExtractor

import vecmask
from tests.envs import unruly
from tests.helpers import ROOT, SMALL, check, command, finish, raises, record_of, run
from vecmask import MaskedDummyVecEnv, MaskedSubprocVecEnv, WorkerError
from vecmask.backends import channel, transport
from vecmask.envs.monitor import EpisodeLog

HERE = "tests.envs.unruly"
OLD_GYM = ROOT / ".venv" / "old-gym"


def fix_for(code, *words):
    """Return the fix of the one problem of this kind that preflight finds."""
    (problem,) = [problem for problem in check(*words).problems if problem.code == code]
    return problem.fix


@pytest.mark.slow
def test_each_close_has_its_own_time_and_one_that_hangs_is_named(tmp_path, monkeypatch):
    monkeypatch.setattr(transport, "CLOSE_SECONDS", 0.5)
    MaskedSubprocVecEnv([partial(unruly.Slow, "close", 0.1, tmp_path / "log")] * 8, n_workers=1).close()
    assert (tmp_path / "log").read_text().count("closed") == 8
    venv = MaskedSubprocVecEnv([partial(unruly.Slow, "close", wait) for wait in (0, 99, 0)], n_workers=1)
    with pytest.warns(
        RuntimeWarning, match=r"env 1: close\(\) took over 0.5 s.* env 1 to env 2 did not close"
    ):
        venv.close()


@pytest.mark.slow
def test_the_step_timeout_covers_each_call_into_each_env(closing, monkeypatch):
    def make(*args, count=1):
        return closing(
            MaskedSubprocVecEnv([partial(unruly.Slow, *args)] * count, n_workers=1, step_timeout=0.5)
        )

    assert len(make("reset", 0.1, count=7).reset()) == 7
    with pytest.raises(WorkerError, match="env 0: its worker hung"):
        make("reset", 99).reset()
    with pytest.raises(WorkerError, match="env 0: its worker hung"):
        make("method", 99).env_method("wait_in", "method")
    monkeypatch.setattr(transport, "START_SECONDS", 0.5)
    for call in ("constructor", "reset"):
        report = check(f"--env {HERE}:Slow --step-timeout 1 --env-kwargs seconds:99 call:{call}")
        (problem,) = report.problems
        assert problem.code == "env-died"
        assert "step timeout of 1 s" in problem.what


def test_workers_answer_through_a_pipe_where_a_timed_wait_would_poll(closing, monkeypatch):
    monkeypatch.setattr(channel, "TIMED_WAITS_POLL", True)
    venvs = [
        closing(cls([partial(unruly.Slow, "reset", 0.01)] * 2))
        for cls in (MaskedSubprocVecEnv, MaskedDummyVecEnv)
    ]
    assert isinstance(venvs[0].backend.pool._workers[0].end._listen.__self__, channel.PipeSemaphore)
    seen = [
        (venv.seed(0), venv.reset(), [venv.step(np.zeros(2, int))[0] for _ in range(30)])[2] for venv in venvs
    ]
    assert np.array_equal(*seen)


def test_a_busy_env_is_not_taken_to_wait_by_a_cpu_clock_that_ticks(monkeypatch):
    from vecmask.config.plan import EnvSource
    from vecmask.config.run_config import RunConfig
    from vecmask.preflight.probing.host import Probe

    def step(self, action):
        now[0] += 0.001
        return unruly.Noise.step(self, action)

    now = [0.0]
    monkeypatch.setattr(unruly.Padded, "step", step)
    monkeypatch.setattr(unruly.Padded, "_observe", unruly.Noise._observe)
    monkeypatch.setattr(time, "perf_counter", lambda: now[0])
    waits = []
    for share in (1, 0):
        monkeypatch.setattr(time, "process_time", lambda share=share: share * (now[0] * 64 // 1) / 64)
        probe = Probe(RunConfig(), EnvSource(f"{HERE}:Padded", True), False)
        probe.busy_with = [0]
        with warnings.catch_warnings():
            waits.append(bool((probe.make(), probe.reset(), probe.play())[-1].waits))
    assert waits == [False, True]


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
def test_a_full_disk_is_named_with_its_file_and_uses_up_no_restart(closing):
    with raises("SaveError", "/dev/full could not be written: the disk is full"):
        EpisodeLog(Path("/dev/full"), "env")
    venv = closing(MaskedSubprocVecEnv([unruly.FillsTheDisk], max_restarts=2))
    venv.reset()
    with raises("SaveError", r"trace\.log could not be written.*Free some space"):
        venv.step(np.zeros(1, int))
    assert venv.restarts == []


@pytest.mark.parametrize("in_dict", [False, True])
@pytest.mark.parametrize(
    ("third", "said"),
    [
        (np.ones(1, np.uint8), r"of shape \(1,\), but its space has the shape \(2,\)"),
        (3, r"of shape \(\)"),
        (np.array([1, 0.5]), "with 0.5 in it, but its space holds uint8"),
        ([1, 300], "with 300 in it"),
        (np.array([[2.0, 3.0]]), None),
    ],
)
def test_an_observation_is_stored_as_it_is_or_not_at_all(third, said, in_dict):
    venv = MaskedDummyVecEnv([partial(unruly.Counts, third, in_dict)])
    venv.seed(1), venv.reset(), venv.step([0])
    if said is None:
        obs = venv.step([0])[0]
        assert (obs["n"] if in_dict else obs).tolist() == [[2, 3]]
    else:
        with pytest.raises(WorkerError, match=rf"env 0, step 2: step\(\) returned an observation\S* {said}"):
            venv.step([0])


@pytest.mark.slow
def test_an_envs_info_keys_are_not_taken_for_ours(tmp_path):
    flags = f"--env {HERE}:Talkative -n 64 --eval-freq -1 -params n_envs:1 {SMALL}"
    folder = finish(flags, ["monitor_kwargs:dict(info_keywords=('r', 'l', 'episode'))"], "-f", tmp_path)
    rows = list(csv.DictReader((folder.path / "0.monitor.csv").read_text().splitlines()[1:]))
    assert {(row["r"], row["l"], row["env/r"], row["env/l"], row["episode"]) for row in rows} == {
        ("3.0", "3", "-5", "-5", "7")
    }
    venv = MaskedDummyVecEnv([unruly.Talkative])
    venv.reset()
    assert "no_transition" not in (info := venv.step([0])[3][0])
    assert info["env/no_transition"] is True
    played = vecmask.evaluate(vecmask.load(folder.path), venv, 2)
    assert (played.mean_reward, played.by_seat) == (3, {})


@pytest.mark.slow
@pytest.mark.parametrize(("flags", "count"), [(f"{SMALL} --vec-env subproc", 4), ("n_delta:2 --algo ars", 5)])
def test_rank_kwarg_gives_each_live_env_its_own_index_and_is_advised(flags, count, tmp_path):
    words = f"--env {HERE}:Seat -n 64 --eval-freq 32 --n-eval-envs 2 --env-kwargs", [f"folder:'{tmp_path}'"]
    assert "rank_kwarg" in fix_for("lives-alone", *words, "-params n_envs:2", flags)
    folder = finish(
        *words, "-params n_envs:2 final_episodes:2 rank_kwarg:rank", flags, "-f", tmp_path / "logs"
    )
    assert record_of(folder.path)["plan"]["repairs"] == []
    assert sorted(path.stem for path in tmp_path.glob("*.used")) == list(map(str, range(count)))
    assert not list(tmp_path.glob("*.lock"))  # Each has been closed.


class DropsPadding(FlattenExtractor):
    def forward(self, observations):
        return torch.nan_to_num(observations)


@pytest.mark.slow
def test_padding_with_nan_trains_once_it_is_allowed(tmp_path):
    extractor = f"policy_kwargs:dict(features_extractor_class={__name__}.DropsPadding)"
    words = f"--env {HERE}:Padded -n 64 --eval-freq 64 -params final_episodes:2 {SMALL}"
    assert "allow_nonfinite_obs: true" in fix_for("bad-observation", words)
    words += " allow_nonfinite_obs:True"
    assert "features_extractor_class" in fix_for("padding-not-dropped", words)
    words += f" {extractor}"
    as_wrapper = "vec_env_wrapper:stable_baselines3.common.vec_env.VecNormalize"
    assert "norm_obs=False" in fix_for("padding-not-dropped", words, as_wrapper)
    assert 'normalize: "dict(norm_obs=False)"' in fix_for("padding-not-dropped", words, "normalize:True")
    assert finish(words, "normalize:dict(norm_obs=False) -f", tmp_path).best_model.exists()


@pytest.mark.slow
def test_a_misspelling_is_refused_with_the_env_not_checked(capsys):
    words = "--env tests.toys:Broken --dry-run --env-kwargs way:shape"
    code, said = command(capsys, "train", words, "-params gama:0.9")
    assert (code, "1 problem" in said, "env was not checked" in said) == (2, True, True)
    code, said = command(capsys, "train", words, "-params policy:Mlp")
    assert (code, "2 problems" in said, "not checked" in said) == (2, True, False)


@pytest.mark.parametrize("name", ["{}:Shop", "{}.Shop"])
@pytest.mark.parametrize(
    ("source", "fix"),
    [
        ("import no_such_simulator", "Install the package that has no_such_simulator, which it imports."),
        ("from os import nothing", "Fix the module."),
        ("len()", "Fix the module."),
    ],
)
def test_an_error_inside_a_module_is_given_with_its_line(name, source, fix, tmp_path, monkeypatch):
    (tmp_path / "my_shop.py").write_text(f"\n{source}\n")
    monkeypatch.syspath_prepend(tmp_path)
    (problem,) = check("--env", name.format("my_shop")).problems
    assert (problem.code, problem.where, problem.fix) == ("cannot-import", "--env", fix)
    assert "my_shop.py:2" in problem.what


OLD = """
import gym, gymnasium, numpy as np

class Rules:
    action_space, observation_space = gym.spaces.Discrete(3), gym.spaces.Box(0, 1, (2,))
    def action_masks(self): return [True, False, True]
    def reset(self, seed=None, options=None): return np.zeros(2, np.float32), {}
    def step(self, action): return np.zeros(2, np.float32), 1 / (int(action) - 1), True, False, {}

class Mixed(Rules, gymnasium.Env): pass
class Old(Rules, gym.Env): pass
class Older(Old):
    def reset(self): return super().reset()[0]
    def step(self, action): return *super().step(action)[:3], {}

class Endless(Older):
    def __init__(self, reward): self.reward = reward
    def reset(self, seed=None, return_info=False): return super().reset()
    def step(self, action): return super().step(action)[0], self.reward, False, {}

gym.register("Old-v0", entry_point="old:Endless", max_episode_steps=5, kwargs={"reward": 3})
"""


@pytest.mark.slow
@pytest.mark.skipif(not OLD_GYM.exists(), reason="make test installs the old gym, apart from the rest")
@pytest.mark.parametrize(
    ("env", "code", "said"),
    [
        ("Old", 0, "env:action_masks"),
        ("Older", 0, "env:action_masks"),
        ("Mixed", 2, "comes from the old package gym"),
        ("Old-v0", 0, "training reward 15.00"),
        ("Old-v0 --vec-env native", 2, "has no vector implementation of its own"),
    ],
)
def test_an_env_of_the_old_gym_trains_or_is_told_how_to(env, code, said, tmp_path):
    (tmp_path / "old.py").write_text(OLD)
    paths = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, (ROOT, OLD_GYM)))}
    words = f"-m vecmask train --algo ppo_mask --env old:{env} -n 32 --eval-freq -1 -params n_envs:1 {SMALL}"
    # SB3 looks for the old gym when it is imported, which only a new interpreter shows.
    result = run(words, cwd=tmp_path, env=paths, fresh=env == "Old")
    assert (result.returncode, said in " ".join((result.stdout + result.stderr).split())) == (code, True)
