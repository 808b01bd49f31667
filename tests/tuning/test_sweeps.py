import os
import signal

import numpy as np
import pytest
from scipy import stats
from stable_baselines3.common.save_util import load_from_zip_file

from tests.helpers import command, finish, record_of, refused, start, wait_for
from tests.tuning.studies import conf, in_a_thread

pytestmark = pytest.mark.slow


def runs_by_seed(tmp_path):
    return {record_of(path)["seed"]: path for path in (tmp_path / "logs/ppo_mask").iterdir()}


def test_each_seed_is_an_ordinary_run_and_their_mean_has_an_interval(tmp_path, capsys):
    flags = conf(tmp_path, {}, "tests.evaluation.envs:Queue", n_envs=2)
    code, said = command(capsys, "train", flags, "--seeds 3 4 5 --n-jobs 2")
    runs = runs_by_seed(tmp_path)
    assert (code, sorted(runs)) == (0, [3, 4, 5])
    scores = [record_of(path)["score"] for path in runs.values()]
    low, high = stats.t.interval(0.95, 2, np.mean(scores), stats.sem(scores))
    assert f"Mean reward {np.mean(scores):.2f} [{low:.2f}, {high:.2f}]" in said
    alone = finish(flags, "--seed 4")
    ours, theirs = (load_from_zip_file(path / "Queue.zip")[1]["policy"] for path in (runs[4], alone.path))
    assert all((ours[name] == theirs[name]).all() for name in ours)


def test_resume_finishes_an_interrupted_sweep(tmp_path, capsys):
    flags = [*conf(tmp_path, {}, n_timesteps=12_800, final_episodes=1), "--seeds", 1, 2, 3, "--resume"]
    process = start("train.py", flags, start_new_session=True)
    wait_for(lambda: any(file.stat().st_size > 500 for file in tmp_path.glob("logs/*/Dial_2/*.csv")))
    os.killpg(process.pid, signal.SIGTERM)
    process.communicate()
    runs = runs_by_seed(tmp_path)
    assert process.returncode == 143
    assert [record_of(runs[seed])["status"] for seed in sorted(runs)] == ["finished", "interrupted"]
    first = (runs[1] / "Dial.zip").stat().st_mtime_ns
    with refused("setting-changed", "gamma"):
        command(capsys, "train", flags, "-params gamma:0.5")
    code, said = command(capsys, "train", flags)
    assert code == 0
    assert "seed 2: Resuming from" in said
    assert "3 of 3 seeds finished" in said
    # A run ends with a whole rollout, and the stop fell inside one.
    assert [record_of(path)["num_timesteps"] // 64 for path in tmp_path.glob("logs/*/*")] == [200] * 3
    assert (runs[1] / "Dial.zip").stat().st_mtime_ns == first


@in_a_thread
def test_a_sweep_from_a_first_model_is_resumed_and_told_from_one_without(tmp_path, capsys):
    flags = conf(tmp_path, {}, final_episodes=1)
    first = finish(flags, "-params policy_kwargs:dict(net_arch=[7]) -f", tmp_path / "first").final_model
    command(capsys, "train", flags, "--seeds 1 -i", first)
    record = runs_by_seed(tmp_path)[1] / "run.json"
    record.write_text(record.read_text().replace('"finished"', '"interrupted"'))
    assert command(capsys, "train", flags, "--seeds 1 --resume -i", first)[0] == 0
    assert [record_of(path)["status"] for path in (tmp_path / "logs/ppo_mask").iterdir()] == ["finished"]
    command(capsys, "train", flags, "--seeds 1 --resume -params policy_kwargs:dict(net_arch=[7])")
    assert len(list((tmp_path / "logs/ppo_mask").iterdir())) == 2
