"""The commands as processes: exit codes, streams and signals."""

import json
import os
import shlex
import signal
import time

import psutil
import pytest

from tests.helpers import ROOT, SMALL, record_of, run, start, wait_for


@pytest.mark.slow
def test_the_main_job_learns_taxi_and_prints_the_command_that_plays_it(tmp_path, any_seed):
    logs = tmp_path / "mes logs é [bold]"
    trained = run(f"train.py --algo ppo_mask --env Taxi-v4 -params n_envs:4 --seed {any_seed} -f", logs)
    assert (trained.returncode, trained.stderr) == (0, "")
    for said in ("4 on subproc", "info:action_mask", "fused", "steps/s", "left", "Finished"):
        assert said in trained.stdout
    _, *command = shlex.split(trained.stdout.splitlines()[-1])
    assert command[1] == str(logs / "ppo_mask/Taxi-v4_1")
    result = json.loads(run(command, "--n-episodes 200 --json", fresh=True).stdout)
    assert (result["episodes"], result["illegal_actions"]) == (200, 0)
    assert result["mean_reward"] >= 7.0


@pytest.mark.slow
@pytest.mark.parametrize(("words", "code"), [("--help", 0), ("-params gamma:2", 2), ("--algo sac", 2)])
def test_help_and_refusals_load_no_torch(words, code):
    done = run("-X importtime train.py", words)
    imported = [line.split("|")[-1].strip() for line in done.stderr.splitlines()]
    assert done.returncode == code
    assert "typer" in imported
    assert "torch" not in imported
    if code == 0:
        assert not {"numpy", "pydantic", "yaml"} & set(imported)


def places_and_codes(done):
    return [(problem["where"], problem["code"]) for problem in json.loads(done.stdout)["problems"]]


@pytest.mark.slow
def test_a_refusal_has_no_traceback_and_writes_nothing(tmp_path):
    refused = run(ROOT / "train.py", "-n lots --json", cwd=tmp_path, fresh=True)
    assert (refused.returncode, "Traceback" in refused.stderr) == (2, False)
    assert places_and_codes(refused) == [("-n", "invalid-value")]
    refused = run(ROOT / "train.py", "-params gama:1 n_envs:0 --json", cwd=tmp_path, fresh=True)
    assert places_and_codes(refused) == [("-params", "invalid-value"), ("-params", "unknown-setting")]
    assert (refused.returncode, "Traceback" in refused.stderr) == (2, False)
    assert refused.stderr.startswith("2 problems; nothing was started.\n")
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_a_dry_runs_json_is_alone_on_stdout(tmp_path):
    (tmp_path / "chatty.py").write_text(
        "import os\nfrom gymnasium.envs.toy_text import TaxiEnv\nos.write(1, b'hello')\n"
        "class Taxi(TaxiEnv): print('hi')"
    )
    checked = run(ROOT / "train.py", "--env chatty:Taxi -n 1e3 --dry-run --json", cwd=tmp_path, fresh=True)
    assert (checked.returncode, "hello" in checked.stderr) == (0, True)
    report = json.loads(checked.stdout)
    assert list(report) == ["ok", "problems", "repairs", "warnings", "plan", "hyperparams"]
    assert (report["ok"], len(report["warnings"]), report["hyperparams"]["n_timesteps"]) == (True, 1, 1000)
    assert report["warnings"][0]["code"]
    assert {path.name for path in tmp_path.iterdir()} <= {"chatty.py", "__pycache__"}


def started(tmp_path, *words, fresh=False):
    process = start(
        "train.py --algo ppo_mask -n 1e9 --resume -f", tmp_path, *words, start_new_session=True, fresh=fresh
    )
    wait_for(lambda: any(len(path.read_bytes()) > 400 for path in tmp_path.glob("*/*/0.monitor.csv")))
    return process, next(tmp_path.glob("*/*_1")), psutil.Process(process.pid).children(recursive=True)


@pytest.mark.parametrize(
    ("number", "send"),
    [
        (signal.SIGINT, os.killpg),
        (signal.SIGTERM, os.killpg),
        (signal.SIGHUP, os.killpg),
        (signal.SIGTERM, os.kill),
    ],
)
@pytest.mark.slow
def test_a_signal_saves_and_exits_with_its_code(number, send, tmp_path):
    is_ctrl_c = (number, send) == (signal.SIGINT, os.killpg)
    process, folder, children = started(tmp_path, "--env tests.toys:Doors", fresh=is_ctrl_c)
    assert children
    send(process.pid, number)
    out, err = process.communicate()
    assert (process.returncode, err) == (128 + number, "")
    assert "--resume" in out
    record = record_of(folder)
    assert record["status"] == "interrupted"
    assert (folder / "checkpoints" / f"rl_model_{record['num_timesteps']}_steps.zip").exists()
    assert (folder / "Doors.zip").exists()
    wait_for(lambda: not any(child.is_running() and child.status() != "zombie" for child in children), 10)


@pytest.mark.parametrize(("signals", "status"), [(1, "interrupted"), (2, "running")])
@pytest.mark.parametrize("vec_env", ["dummy", "subproc"])
@pytest.mark.slow
def test_in_a_hung_step_one_signal_still_saves_and_a_second_does_not_wait(vec_env, signals, status, tmp_path):
    # A rollout's first step: at a later one, the trainer may still be following those before it.
    hang = f"--env tests.toys:Faulty --vec-env {vec_env} -params {SMALL} --env-kwargs fault:hang at:417"
    process, folder, _ = started(tmp_path, hang, [f"once:{tmp_path}/hung"])
    wait_for((tmp_path / "hung").exists)
    for _ in range(signals):
        process.terminate()
        time.sleep(0.3)
    assert process.wait() == 143
    assert record_of(folder)["status"] == status


@pytest.mark.slow
def test_a_failed_run_exits_with_1_and_the_envs_traceback(tmp_path):
    failed = run(
        f"train.py --algo ppo_mask --env tests.toys:Faulty -params {SMALL} --env-kwargs fault:raise "
        "at:300 -f",
        tmp_path,
    )
    assert failed.returncode == 1
    assert failed.stderr.startswith("WorkerError: env ")
    assert "toys.py" in failed.stderr
    assert "saved in" in failed.stdout
