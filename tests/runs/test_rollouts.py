"""A run whose workers collect by themselves leaves what a run in lockstep does."""

import os
import signal
import time

import numpy as np
import pytest
from sb3_contrib import MaskablePPO
from stable_baselines3.common.monitor import load_results

from tests.helpers import SMALL, Watcher, check, finish, member_of, record_of, start, train, wait_for
from tests.runs.test_resuming import as_if_killed
from tests.toys import first_seed_of_env
from vecmask import load
from vecmask.vec.adapter import monitor_lines
from vecmask.vec.follower import following
from vecmask.vec.stack import build_stack

pytest.importorskip("tests.games")

DOORS = "--algo ppo_mask --env tests.toys:Doors"
DUMMY, LOCKSTEP = "--vec-env dummy", "--vec-env subproc --n-workers 2 --rollouts lockstep"
WORKERS = [f"--vec-env subproc --n-workers {count}" for count in (1, 2, 3)]
SCALED = ["normalize:{'norm_obs': False}"]
VICTIM = f"victim:{first_seed_of_env(3, run_seed=0)}"


def weights_in(path):
    return load(path).model.policy.parameters_to_vector()


def episodes_in(folder):
    rows = (file.read_text().splitlines()[2:] for file in folder.monitor_files)
    return [[row.split(",")[:2] for row in own] for own in rows]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("words", "layouts"),
    [
        ((DOORS, "--env-kwargs truncate:True -params frame_stack:3", SCALED), [LOCKSTEP, *WORKERS]),
        (
            (
                DOORS,
                "--env-kwargs publish:obs name:action_mask -params frame_stack:2",
            ),
            WORKERS[1:2],
        ),
        (("--algo ppo_mask --env tests.rollout_envs:Awkward -params frame_stack:2", SCALED), WORKERS[1:2]),
        (("--algo ppo_mask --env tests.games:comings_and_goings -params frame_stack:2", SCALED), WORKERS[1:]),
        (
            ("--algo ppo --env mpe/simple_spread-v4 --gym-packages mpe2 -params normalize:False",),
            WORKERS[1:2],
        ),
        (("--algo ppo_mask --env classic/tictactoe-v3 -params opponent:self",), WORKERS[1:2]),
    ],
    ids=["stacks", "dict", "adapted spaces", "absent agents", "simple_spread", "self-play"],
)
def test_one_seed_gives_one_run_wherever_actions_are_picked(words, layouts, tmp_path):
    def result_of(layout):
        flags = "n_envs:3", SMALL, "-n 384 --seed 1 --eval-freq -1", layout, "-f", tmp_path
        folder = finish(*words, *flags)
        assert record_of(folder.path)["plan"]["rollouts"] == ("workers" if layout in WORKERS else "lockstep")
        return weights_in(folder.final_model), episodes_in(folder), record_of(folder.path)["legal_share"]

    expected = result_of(DUMMY)
    assert all(expected[1])
    for layout in layouts:
        np.testing.assert_equal(result_of(layout), expected)


@pytest.mark.slow
def test_evaluations_and_checkpoints_fall_at_the_same_steps_and_hold_the_same(tmp_path):
    def result_of(layout):
        periods = "-n 256 --seed 1 --eval-freq 44 --save-freq 100 -params final_episodes:2 n_envs:4"
        folder = finish(DOORS, layout, periods, SMALL, SCALED, "-f", tmp_path)
        saved = {
            steps: (weights_in(path), vars(member_of(path, "vecnormalize").ret_rms))
            for steps, path in folder.checkpoints()
        }
        assert {100, 200} <= saved.keys()
        return dict(np.load(folder.evaluations)), saved

    np.testing.assert_equal(found := result_of(WORKERS[1]), result_of(LOCKSTEP))
    assert found[0]["timesteps"].tolist() == [44, 88, 132, 176, 220]


@pytest.mark.parametrize(
    ("env", "length"), [("tests.toys:Doors", 6), ("tests.games:comings_and_goings", 6)], ids=["gym", "agents"]
)
@pytest.mark.slow
def test_episodes_that_the_trainer_has_not_reached_are_not_counted(env, length, tmp_path, closing):
    from tests.backends.envs import TakingTurns

    plan = check("--algo ppo_mask --env", env, WORKERS[1], "-params n_envs:2").plan
    (venv := closing(build_stack(plan, 2, 0, monitor_dir=tmp_path))).reset()
    file, total = tmp_path / "1.monitor.csv", 0
    for n_steps, stop in ((20, 20), (40, 17)):
        with following(venv, TakingTurns(), n_steps) as follower:
            for _ in range(stop):
                follower.step()
                venv.get_attr("render_mode")  # It waits until the workers are through.
                assert monitor_lines(venv, file) == 2 + (total := total + 1) // length
    assert (monitor_lines(venv, file), len(file.read_text().splitlines())) == (2 + 37 // 6, 2 + 60 // 6)


@pytest.mark.slow
@pytest.mark.parametrize("how", ["killed", "stopped"])
def test_a_resumed_run_keeps_no_episode_that_the_workers_ran_ahead_to(how, tmp_path):
    periods = "-n 1200 --eval-freq 120 --save-freq 60 --resume -params n_envs:2 n_steps:300 batch_size:300"
    words = DOORS, WORKERS[1], periods, "final_episodes:2 -f", tmp_path
    folder = as_if_killed(*words, at=240) if how == "killed" else train(*words, listener=Watcher(240)).folder
    assert finish(*words) == folder
    assert load_results(str(folder.path))["l"].sum() == record_of(folder.path)["num_timesteps"]


@pytest.mark.slow
def test_a_run_that_stops_inside_a_rollout_logs_the_episodes_of_lockstep(tmp_path):
    def episodes_of(layout):
        flags = "-n 1200 --seed 1 --eval-freq 120 -params n_envs:2 n_steps:300 batch_size:300 stop_at:-99"
        return episodes_in(finish(DOORS, layout, flags, "final_episodes:2 -f", tmp_path))

    assert (found := episodes_of(WORKERS[1])) == episodes_of(DUMMY)
    assert [len(own) for own in found] == [60 // 6] * 2


@pytest.mark.slow
@pytest.mark.parametrize(("fault", "said"), [("nan", "observation"), ("inf reward", "reward")])
def test_nan_is_reported_as_in_lockstep(fault, said, tmp_path):
    def outcome_of(layout):
        env = "--algo ppo_mask --env tests.toys:Faulty --env-kwargs at:300", VICTIM, [f"fault:{fault}"]
        flags = "-n 4000 --seed 0 --eval-freq -1 -params n_envs:4", SMALL, "-f", tmp_path
        outcome = train(*env, layout, *flags)
        return outcome.status, outcome.progress.steps, outcome.cause

    found = outcome_of(WORKERS[1])
    assert found == outcome_of(LOCKSTEP)
    assert (found[:2], said in found[2]) == (("failed", 4 * 299), True)


@pytest.mark.slow
def test_a_restart_is_counted_and_the_run_finishes(tmp_path):
    env = f"--algo ppo_mask --env tests.toys:Faulty --env-kwargs fault:SIGKILL at:300 once:{tmp_path}/once"
    flags = VICTIM, "--max-restarts 1 -n 1400 --seed 0 --eval-freq -1 -params n_envs:4", SMALL
    record = record_of(finish(env, *flags, WORKERS[1], "-f", tmp_path).path)
    assert (record["status"], record["restarts"], record["plan"]["rollouts"]) == ("finished", 1, "workers")


@pytest.mark.slow
@pytest.mark.parametrize(("number", "group"), [(signal.SIGTERM, False), (signal.SIGINT, True)])
def test_a_signal_is_obeyed_in_the_middle_of_a_long_rollout(number, group, tmp_path):
    flags = "--env tests.toys:Remote --vec-env subproc --eval-freq -1 --save-freq 100 -n 1e6"
    words = "train.py --algo ppo", flags, "-params n_envs:2 n_steps:100000 batch_size:1000 -f", tmp_path
    trainer = start(*words, start_new_session=True)
    try:
        wait_for(lambda: list(tmp_path.rglob("rl_model_100_steps.zip")))
        (os.killpg if group else os.kill)(trainer.pid, number)
        sent = time.monotonic()
        _, err = trainer.communicate()
    finally:
        trainer.kill()
    assert time.monotonic() - sent < 5
    record = record_of(tmp_path / "ppo/Remote_1")
    assert (trainer.returncode, record["status"], "Traceback" in err) == (128 + number, "interrupted", False)
    assert (record["plan"]["rollouts"], 100 <= record["num_timesteps"] < 200_000) == ("workers", True)


@pytest.mark.slow
def test_the_flag_takes_statistics_and_a_callback_through(tmp_path):
    callback = ["callback:[{'stable_baselines3.common.callbacks.LogEveryNTimesteps': {'n_steps': 64}}]"]
    flags = (
        "--rollouts workers -n 256 --seed 1 --eval-freq -1 -params n_envs:4 normalize:True",
        SMALL,
        callback,
    )
    one, two = (finish(DOORS, layout, *flags, "-f", tmp_path).final_model for layout in WORKERS[:2])
    np.testing.assert_equal(*(MaskablePPO.load(path).policy.parameters_to_vector() for path in (one, two)))
    assert member_of(one, "vecnormalize").obs_rms.count == pytest.approx(4 + 256, abs=0.01)
