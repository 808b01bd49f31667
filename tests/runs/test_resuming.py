import json
import pickle
import resource
import shutil
import signal
import zipfile

import numpy as np
import pytest
from sb3_contrib import ARS, MaskablePPO
from stable_baselines3 import DQN
from stable_baselines3.common.monitor import load_results
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from tests.helpers import (
    SMALL,
    Watcher,
    check,
    finish,
    is_of_kind,
    member_of,
    record_of,
    run,
    steps_of,
    train,
)

pytestmark = pytest.mark.slow

RUN = (
    "--algo ppo_mask --env tests.toys:Doors -n 1536 --eval-freq 192 --resume "
    f"-params {SMALL} normalize:True final_episodes:2"
)


def refusal(code, where, *words):
    """The text of the one problem that preflight finds, which must be of that kind and at that place."""
    (problem,) = check(*words).problems
    assert (problem.code, problem.where) == (code, str(where))
    return str(problem)


def as_if_killed(*words, at):
    """A run whose only checkpoints are those of --save-freq."""
    folder = train(*words, listener=Watcher(at)).folder
    for path in (folder.final_model, *folder.path.glob("checkpoints/*")):
        path.unlink()
    folder.record.write_text(json.dumps(record_of(folder.path) | {"status": "running"}))
    return folder


def test_a_killed_run_goes_on_with_no_gap_and_no_double_count(tmp_path):
    words = RUN, "learning_rate:lin_0.001 --save-freq 384 -tb", tmp_path / "tb", "-f", tmp_path
    folder = as_if_killed(*words, at=960)
    seed = record_of(folder.path)["seed"]
    assert finish(*words) == folder
    record = record_of(folder.path)
    assert (record["status"], record["num_timesteps"], record["seed"]) == ("finished", 1536, seed)
    assert np.load(folder.evaluations)["timesteps"].tolist() == list(range(192, 1537, 192))
    assert load_results(str(folder.path))["l"].sum() == 1536
    assert np.all(np.diff(np.loadtxt(folder.monitor_files[0], delimiter=",", skiprows=2)[:, 2]) > 0)
    assert member_of(folder.final_model, "vecnormalize").ret_rms.count == pytest.approx(1536, abs=0.01)
    (board,) = (tmp_path / "tb" / "Doors").iterdir()
    events = EventAccumulator(str(board)).Reload()
    assert [event.step for event in events.Scalars("eval/mean_reward")] == list(range(192, 1537, 192))
    assert [event.step for event in events.Scalars("rollout/ep_rew_mean")] == list(range(128, 1537, 128))
    rates = [event.value for event in events.Scalars("train/learning_rate")]
    assert rates == sorted(rates, reverse=True)
    assert rates[-1] == pytest.approx(0.001 / 12)
    assert (
        int(next(iter(MaskablePPO.load(folder.final_model).policy.optimizer.state.values()))["step"])
        >= 11 * 4
    )


def test_resuming_twice_from_one_checkpoint_gives_one_model(tmp_path):
    as_if_killed(RUN, "--save-freq 384 -f", tmp_path / "a", at=576)
    shutil.copytree(tmp_path / "a", tmp_path / "b")
    first, second = (MaskablePPO.load(finish(RUN, "-f", tmp_path / name).final_model) for name in "ab")
    assert np.array_equal(first.policy.parameters_to_vector(), second.policy.parameters_to_vector())


def test_a_damaged_checkpoint_falls_back_to_the_one_before(tmp_path):
    folder = as_if_killed(RUN, "--save-freq 384 -f", tmp_path, at=960)
    data = bytearray(folder.checkpoint(768).read_bytes())
    data[len(data) // 2] ^= 0xFF
    folder.checkpoint(768).write_bytes(data)
    assert train(RUN, "-f", tmp_path, listener=(listener := Watcher())).status == "finished"
    assert "rl_model_768_steps.zip is damaged" in listener.notes[0]
    assert "at step 384" in listener.notes[1]
    assert load_results(str(folder.path))["l"].sum() == 1536


def test_a_run_killed_before_it_saved_anything_starts_again_in_its_folder(tmp_path):
    folder = as_if_killed(RUN, "-f", tmp_path, at=192)
    folder.best_model.unlink()
    folder.evaluations.unlink()
    folder.record.write_text(json.dumps(record_of(folder.path) | {"num_timesteps": 0}))
    episodes = folder.monitor_files[0].read_text()
    assert finish(RUN, "-f", tmp_path) == folder
    assert load_results(str(folder.path))["l"].sum() == 1536
    assert (folder.path / "before_resume_1/0.monitor.csv").read_text() == episodes
    assert finish(RUN, "-f", tmp_path).number == 2


@pytest.mark.parametrize("left", ["final", "final and an older checkpoint", "best"])
def test_without_its_checkpoints_a_run_goes_on_from_its_newest_whole_model(left, tmp_path):
    words = RUN, "--save-freq 384" * ("checkpoint" in left), "-f", tmp_path
    folder = train(*words, listener=Watcher(576)).folder
    shutil.rmtree(folder.path / "checkpoints")
    if left == "best":
        folder.final_model.write_bytes(folder.final_model.read_bytes()[:999])
    model = folder.best_model if left == "best" else folder.final_model
    steps, before = steps_of(model), np.load(folder.evaluations)["results"]
    listener = Watcher()
    assert train(*words, listener=listener).status == "finished"
    assert f"{model}, at step {steps}" in listener.notes[-1]
    assert ("Doors.zip is damaged" in listener.notes[0]) == (left == "best")
    after = np.load(folder.evaluations)
    assert after["timesteps"].tolist() == list(range(192, 1537, 192))
    np.testing.assert_equal(after["results"][: steps // 192], before[: steps // 192])
    np.testing.assert_equal(np.load(folder.path / "before_resume_1/evaluations.npz")["results"], before)
    total = record_of(folder.path)["num_timesteps"]
    assert 0 <= total - load_results(str(folder.path))["l"].sum() < 24
    assert member_of(folder.final_model, "vecnormalize").ret_rms.count == pytest.approx(total, abs=0.01)


def test_with_no_whole_model_left_resuming_is_refused_and_changes_nothing(tmp_path):
    folder = as_if_killed(RUN, "-f", tmp_path, at=192)
    folder.best_model.write_bytes(b"PK")
    before = {path: path.read_bytes() for path in folder.path.rglob("*.*")}
    assert "best_model.zip is damaged" in refusal("no-such-model", "--resume", RUN, "-f", tmp_path)
    assert {path: path.read_bytes() for path in folder.path.rglob("*.*")} == before
    folder.record.unlink()
    assert refusal("no-such-file", folder.record, RUN, "-f", tmp_path)


def test_resuming_names_the_logs_that_are_lost(tmp_path):
    folder = train(RUN, "-f", tmp_path, listener=Watcher(192)).folder
    missing, garbled, short, _ = folder.monitor_files
    missing.unlink()
    garbled.write_bytes(b"junk" + garbled.read_bytes())
    short.write_bytes(short.read_bytes()[:-30])
    folder.best_model.unlink()
    listener = Watcher()
    assert train(RUN, "-f", tmp_path, listener=listener).status == "finished"
    said = "\n".join(listener.notes)
    assert [str(path) in said for path in (missing, garbled, short, folder.best_model)] == [True] * 4
    assert folder.best_model.exists()


def test_a_run_with_the_zoos_parallel_training_goes_on_from_its_step(tmp_path):
    words = (
        "train.py --algo sac --env Pendulum-v1 -n 120 --eval-freq -1 --save-freq 40 --resume -f",
        tmp_path,
        "-params learning_starts:10 train_freq:20 batch_size:8 buffer_size:200",
        [
            "policy_kwargs:dict(net_arch=[8])",
            "callback:[{'rl_zoo3.callbacks.ParallelTrainCallback': {'gradient_steps': 1}}]",
        ],
    )
    assert "Finished at 120 steps" in run(*words).stdout
    folder = tmp_path / "sac/Pendulum-v1_1"
    final = folder / "Pendulum-v1.zip"
    at_40, at_80, at_120 = (folder / f"rl_model_{steps}_steps.zip" for steps in (40, 80, 120))
    assert (steps_of(final), steps_of(at_80)) == (120, 80)
    final.unlink()
    at_120.unlink()
    (folder / "run.json").write_text(json.dumps(record_of(folder) | {"status": "running"}))
    earlier = at_40.read_bytes()
    assert "at step 80" in run(*words).stdout
    assert (at_40.read_bytes() == earlier, steps_of(final)) == (True, 120)


def test_only_the_same_dead_run_of_a_known_format_is_resumed(tmp_path):
    refusals = []
    listener = Watcher(
        192,
        lambda: (refusals.extend(check(RUN, "-f", tmp_path).problems), signal.raise_signal(signal.SIGINT)),
    )
    folder = train(RUN, "gamma:0.9 -f", tmp_path, listener=listener).folder
    assert "run-is-alive" in [problem.code for problem in refusals]
    assert "gamma is 0.8" in refusal("setting-changed", "-params", RUN, "gamma:0.8 -f", tmp_path)
    assert check(RUN, "gamma:9e-1 --vec-env dummy -f", tmp_path).plan.resume_from == str(folder.path)
    folder.record.write_text(json.dumps(record_of(folder.path) | {"format_version": 3}))
    assert "format_version 3" in refusal("newer-format", folder.record, RUN, "gamma:0.9 -f", tmp_path)


def test_only_the_last_few_rolling_checkpoints_are_kept(tmp_path):
    folder = finish(RUN, "--checkpoint-seconds 1e-6 --save-freq 700 -f", tmp_path)
    kept = [path.parent.name == "checkpoints" for _, path in folder.checkpoints()]
    assert (kept.count(True), kept.count(False)) == (3, 2)


@pytest.mark.parametrize("with_buffer", [False, True])
def test_an_off_policy_run_goes_on_with_its_buffer_or_refills_it(with_buffer, tmp_path):
    settings = "learning_starts:100 train_freq:10 gradient_steps:1 exploration_fraction:1 final_episodes:2"
    words = (
        f"--algo dqn -n 600 --eval-freq 300 --resume -params {settings}",
        "--save-replay-buffer" * with_buffer,
    )
    train(*words, "-f", tmp_path, listener=Watcher(300))
    model = DQN.load((folder := finish(*words, "-f", tmp_path)).final_model)
    assert (model.num_timesteps, model.gradient_steps) == (600, 1)
    assert model._n_updates == 19 + (30 if with_buffer else 20)
    assert model.exploration_rate == pytest.approx(0.04)
    if with_buffer:
        buffer = pickle.loads((folder.path / "replay_buffer.pkl").read_bytes())
        assert (buffer.size(), buffer.dones[298, 0]) == (599, 1)


def test_ars_goes_on_from_its_weights(tmp_path):
    words = (
        "--algo ars -n 1500 --eval-freq 700 --seed 0 --resume -params learning_rate:1e-9 "
        "zero_policy:False final_episodes:2 -f",
        tmp_path,
    )
    before = ARS.load(train(*words, listener=Watcher(700)).folder.final_model).policy.parameters_to_vector()
    after = ARS.load(finish(*words).final_model)
    assert after.num_timesteps >= 1500
    np.testing.assert_allclose(after.policy.parameters_to_vector(), before, atol=1e-4)


def test_a_full_disk_is_a_clear_error_and_harms_no_checkpoint(tmp_path):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    listener = Watcher(576, lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, limits[1])))
    try:
        outcome = train(RUN, "--save-freq 384 -f", tmp_path, listener=listener)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert is_of_kind(outcome.error, "SaveError")
    assert "Free some space" in str(outcome.error)
    assert str(outcome.error).startswith(str(outcome.folder.path))
    models = list(outcome.folder.path.rglob("*.zip"))
    assert len(models) == 2
    for path in models:
        with zipfile.ZipFile(path) as archive:
            assert (archive.testzip(), "data" in archive.namelist()) == (None, True)
    assert not list(outcome.folder.path.rglob("*.partial"))
    listener = Watcher()
    assert train(RUN, "-f", tmp_path, listener=listener).folder == outcome.folder
    assert "at step 384" in listener.notes[0]
    assert record_of(outcome.folder.path)["status"] == "finished"


def test_a_run_keeps_to_the_model_that_it_began_with(tmp_path):
    base = f"--algo ppo_mask --env tests.toys:Doors --vec-env dummy --eval-freq 64 -params n_envs:1 {SMALL}"
    first, other = (
        finish(base, "policy_kwargs:dict(net_arch=[7]) -n 32 --eval-freq -1 -f", tmp_path / name).final_model
        for name in "ab"
    )
    words = base, "final_episodes:2 -n 192 --resume -f", tmp_path / "logs"
    folder = train(*words, "-i", first, listener=Watcher(64)).folder
    assert str(first) in refusal("setting-changed", "-i", *words, "-i", other)
    first.unlink()
    shutil.rmtree(folder.path / "checkpoints")
    record = record_of(finish(*words).path)
    assert (record["num_timesteps"], record["started_from"]["path"]) == (192, str(first))
    assert record["config"]["policy_kwargs"] == {"net_arch": [7]}
    train(*words, listener=Watcher(64))
    assert "no model" in refusal("setting-changed", "-i", *words, "-i", other)
