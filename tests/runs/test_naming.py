"""Which run `--resume` means, with a name, a number or neither, and how a finished one is extended."""

import pickle
import signal

import numpy as np
import pytest
from stable_baselines3.common.callbacks import BaseCallback

from tests.helpers import SMALL, Watcher, check, command, finish, record_of, run, steps_of, train
from tests.runs.test_resuming import refusal

pytestmark = pytest.mark.slow
RUN = (
    "--algo ppo_mask --env tests.toys:Doors --vec-env dummy --eval-freq 64 "
    f"-params n_envs:1 final_episodes:2 {SMALL}"
)


class Rates(BaseCallback):
    seen = ()

    def _on_rollout_start(self):
        Rates.seen += (self.model.policy.optimizer.param_groups[0]["lr"],)

    def _on_step(self):
        return True


class StopsWhenEndless(BaseCallback):
    def _on_step(self):
        if self.model._total_timesteps > 1e8 and self.num_timesteps == 128:
            signal.raise_signal(signal.SIGTERM)
        return True


def files_in(folder):
    return {path: path.stat().st_mtime_ns for path in folder.rglob("[!.]*")}


def test_a_job_that_restarts_does_no_work_twice(tmp_path, capsys):
    words = RUN, "-n 128 --name job --resume -f", tmp_path
    assert "There is no run named 'job', so --resume starts a new one" in command(capsys, "train", *words)[1]
    before = files_in(tmp_path)
    script = "import sys, vecmask.cli\ntry: vecmask.cli.main('train')\nfinally: print('torch' in sys.modules)"
    done = run("-c", [script], *words)
    assert (done.returncode, files_in(tmp_path)) == (0, before)
    assert done.stdout.endswith("has finished already. A larger -n extends it.\nFalse\n")
    assert check(*words, "-n 64").plan.is_finished
    assert "gamma is 0.5" in refusal("setting-changed", "-params", *words, "-params gamma:0.5")
    assert check(*words, "--name other").plan.resume_from is None
    assert check(*words, "--seed 7").plan.resume_from is None
    for flags, is_noted in (("", True), ("--seeds 1 2", True), ("--seeds 1 2 --resume", False)):
        said = command(capsys, "train", RUN, "--name job --dry-run -f", tmp_path, flags)[1]
        assert ("has this name too" in said) == is_noted


def test_a_larger_total_extends_a_run_in_place_and_stretches_its_schedules(tmp_path, capsys):
    words = RUN, "learning_rate:lin_0.001 callback:tests.runs.test_naming.Rates --save-freq 64 -f", tmp_path
    folder = finish(*words, "-n 128")
    episodes, Rates.seen = folder.monitor_files[0].read_text().splitlines()[2:], ()
    code, said = command(capsys, "train", *words, "--resume --exp-id 1 --name longer -n 256")
    assert (code, [path.name for path in folder.path.parent.iterdir()]) == (0, ["Doors_1"])
    assert "extended from 128 to 256 steps" in said
    assert "learning_rate goes on from 0.0005" in said
    assert "Resuming from " + str(folder.final_model) in said
    np.testing.assert_allclose(Rates.seen[1:], [0.001 * left / 256 for left in (96, 64, 32)])
    record = record_of(folder.path)
    assert (record["num_timesteps"], record["extended_from"], record["name"]) == (256, [128], "longer")
    assert np.load(folder.evaluations)["timesteps"].tolist() == [64, 128, 192, 256]
    assert folder.monitor_files[0].read_text().splitlines()[2:][: len(episodes)] == episodes
    assert not list(folder.path.glob("before_resume*"))
    assert "'longer'" in refusal("setting-changed", "--name", *words, "--resume --exp-id 0 --name other")
    assert "one of 1." in refusal("no-such-run", "--exp-id", *words, "--resume --exp-id 2")
    assert "--resume" in refusal("no-effect", "--exp-id", *words, "--exp-id 1")


def test_an_extension_keeps_the_last_update_when_the_last_evaluation_was_the_best(tmp_path, capsys):
    folder = finish(RUN, "-n 64 -f", tmp_path)
    assert steps_of(folder.best_model) == steps_of(folder.final_model)
    said = command(capsys, "train", RUN, "-n 64 --resume --exp-id 1 --name late -f", tmp_path)[1]
    assert "--name has no effect" in said
    said = command(capsys, "train", RUN, "-n 96 --resume --exp-id 1 -f", tmp_path)[1]
    assert f"Resuming from {folder.final_model}" in said


def test_a_run_that_stopped_early_goes_on_once_its_reason_is_gone(tmp_path):
    words = RUN, "-n 256 --name early --resume -f", tmp_path
    folder = finish(*words, "-params stop_at:0")
    assert check(*words, "-params stop_at:0").plan.is_finished
    assert finish(*words).path == folder.path
    assert (record_of(folder.path)["num_timesteps"], record_of(folder.path).get("stop_reason")) == (256, None)


def test_an_abandoned_run_blocks_nothing_and_can_still_be_taken_up(tmp_path):
    words = RUN, "-n 128 --resume -f", tmp_path
    abandoned = train(*words, "-params gamma:0.5", listener=Watcher(64)).folder
    assert "gamma" in refusal("setting-changed", "--resume", *words)
    assert "--exp-id 1" in refusal("setting-changed", "-n", *words, "-params gamma:0.5 -n 999")
    finish(RUN, "-n 64 -f", tmp_path)
    plan = check(*words).plan
    assert plan.resume_from is None
    assert "--resume starts a new one" in plan.notes[-3]
    assert "Doors_1 is unfinished, but differs in gamma" in plan.notes[-2]
    assert "--resume --exp-id 2 and an -n above 64" in plan.notes[-1]
    assert check(*words, "-params gamma:0.5").plan.resume_from == str(abandoned.path)


def test_an_extension_that_was_stopped_goes_back_to_a_smaller_total(tmp_path):
    words = RUN, "callback:tests.runs.test_naming.StopsWhenEndless --name job --resume -f", tmp_path
    folder = finish(*words, "-n 64")
    assert run("train.py", *words, "-n 1e9").returncode == 128 + signal.SIGTERM
    assert finish(*words, "-n 256").path == folder.path
    record = record_of(folder.path)
    assert (record["status"], record["extended_from"]) == ("finished", [64])
    assert 256 <= record["num_timesteps"] < 256 + 32


def test_an_extension_takes_no_buffer_from_an_earlier_end(tmp_path):
    words = "--algo dqn_mask --env tests.toys:Doors --name job --resume --eval-freq -1 -f", tmp_path
    words += ("-params n_envs:1 learning_starts:20 batch_size:8",)
    finish(*words, "-n 100 --save-replay-buffer")
    finish(*words, "-n 200")
    folder = finish(*words, "-n 240 --save-replay-buffer").path
    sizes = [
        pickle.loads((folder / f"{name}_buffer.pkl").read_bytes()).size()
        for name in ("earlier_replay", "replay")
    ]
    assert sizes == [100, 40]
