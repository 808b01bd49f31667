import csv
import json
import signal
import statistics

import optuna
import pytest
import yaml

from tests.helpers import command, raises, record_of, refused, start, wait_for
from tests.tuning.studies import (
    DIAL,
    conf,
    in_a_thread,
    lines_until,
    problems_of,
    refusal_of,
    states,
    trials_in,
)
from vecmask.redaction import without_passwords
from vecmask.tuning import storage

LEVELS = {"env_kwargs.level": {"low": 1.0, "high": 9.0}}
LUCKY = "tests.tuning.envs:Lucky"
TUNE = "-optimize --sampler random --seed 1 --no-optim-plots"


@pytest.mark.slow
def test_a_study_goes_on_to_an_exact_total_and_its_results_can_be_trained(tmp_path, capsys):
    flags = conf(tmp_path, LEVELS | {"activation_fn": ["nn.ReLU"]}, policy_kwargs={"net_arch": [8]})
    named = ["--study-name", "../=my study", "--seed", 1, "-optimize"]
    assert command(capsys, "train", flags, named, "--n-trials 2 --no-optim-plots")[0] == 0
    more = "--max-total-trials 5 --n-jobs 2 --optimization-log-path"
    assert command(capsys, "train", flags, named, more, tmp_path / "kept")[0] == 0
    trials = trials_in(tmp_path / "logs")
    levels = [trial.params["env_kwargs.level"] for trial in trials]
    assert states(trials) == ["COMPLETE"] * 5
    assert len(set(levels)) == len({trial.user_attrs["seed"] for trial in trials}) == 5
    assert [trial.value for trial in trials] == pytest.approx([6 * level for level in levels])
    assert {"best_model.zip", "evaluations.npz"} <= {
        path.name for path in (tmp_path / "kept/trial_4").iterdir()
    }

    (folder,) = (tmp_path / "logs/ppo_mask/studies").iterdir()
    assert len(list(csv.DictReader((folder / "trials.csv").read_text().splitlines()))) == 5
    assert all((folder / name).read_bytes()[1:4] == b"PNG" for name in ("history.png", "importance.png"))
    assert yaml.safe_load((folder / "best.yml").read_text())[DIAL]["env_kwargs"] == {"level": max(levels)}
    assert command(capsys, "train", flags, "-conf", folder / "best.yml")[0] == 0
    best = record_of(tmp_path / "logs/ppo_mask/Dial_1")["config"]
    assert best["policy_kwargs"] == {"net_arch": [8], "activation_fn": "torch.nn.ReLU"}
    assert command(capsys, "train", flags, named[:2], "--trial-id 0 -n 64 --strict --dry-run")[0] == 0
    code, said = command(capsys, "train", flags, named[:2], "--trial-id 0 -params gamma:0.5")
    assert (code, "has gamma unset, and this command 0.5" in said) == (0, True)
    first = record_of(tmp_path / "logs/ppo_mask/Dial_2")["config"]
    assert (first["env_kwargs"], first["gamma"]) == ({"level": levels[0]}, 0.5)
    assert refusal_of(capsys, flags, named[:2], "--trial-id 9").code == "no-such-trial"
    assert refusal_of(capsys, flags, "--study-name other --trial-id 0").code == "no-such-study"
    problem = refusal_of(capsys, flags, named, "--env-kwargs luck:3")
    assert (problem.code, problem.where, "luck" in problem.what) == ("study-changed", "--env-kwargs", True)
    with refused("study-changed", f"env '{DIAL}'.*'Taxi-v4'"):
        command(capsys, "train", "--algo ppo_mask --env Taxi-v4 -f", tmp_path / "logs", named)


@pytest.mark.slow
def test_trials_that_fail_are_recorded_with_their_cause_and_the_study_goes_on(tmp_path, capsys):
    ways = [{"level": 0, "fault": fault} for fault in ("raise", "nan", "SIGSEGV")] + [{"level": 2}, {"no": 1}]
    address = str(tmp_path / "study.log")
    study = optuna.create_study(
        study_name="s",
        direction="maximize",
        storage=optuna.storages.JournalStorage(optuna.storages.journal.JournalFileBackend(address)),
    )
    for way in ways:
        study.enqueue_trial({"env_kwargs": json.dumps(way, sort_keys=True)})
    flags = conf(tmp_path, {"env_kwargs": ways})
    code, said = command(capsys, "train", flags, TUNE, "--n-trials 5 --study-name s --storage", [address])
    trials = trials_in(address)
    assert (code, states(trials)) == (0, ["FAIL", "FAIL", "FAIL", "COMPLETE", "PRUNED"])
    for trial, cause in zip(trials, ("the dial broke", "NaN", "SIGSEGV", "", "cannot be made"), strict=True):
        assert cause in trial.user_attrs.get("cause", "")
    assert "3 failed, 1 finished, 1 refused" in said


@pytest.mark.slow
@in_a_thread
def test_failures_in_a_row_stop_the_study_with_their_cause(tmp_path, capsys):
    flags = conf(tmp_path, {"gamma": [0.9]}, env_kwargs={"level": 0, "fault": "raise"})
    with raises("StudyError", r"5 trials in a row failed.*the dial broke"):
        command(capsys, "train", flags, TUNE, "--max-total-trials 50")
    assert "No trial is complete" in capsys.readouterr().out
    assert states(trials_in(tmp_path / "logs")) == ["FAIL"] * 5


@pytest.mark.slow
@in_a_thread
def test_poor_trials_are_pruned(tmp_path, capsys):
    pruning = "--n-trials 6 --n-startup-trials 1 --n-evaluations 4"
    assert command(capsys, "train", conf(tmp_path, LEVELS), TUNE, pruning)[0] == 0
    trials = trials_in(tmp_path / "logs")
    assert list(trials[0].intermediate_values) == [1, 2, 3, 4]
    pruned = [trial for trial in trials if trial.state.name == "PRUNED"]
    assert pruned
    assert all(list(trial.intermediate_values) == [1] for trial in pruned)
    for trial in trials[1:]:
        earlier = [other.value for other in trials[: trial.number] if other not in pruned]
        assert (trial in pruned) == (6 * trial.params["env_kwargs.level"] < statistics.median(earlier))


@pytest.mark.slow
@in_a_thread
def test_confirm_ranks_by_fresh_seeds_and_not_by_luck(tmp_path, capsys):
    flags = conf(tmp_path, {"env_kwargs.level": {"low": 1.0, "high": 2.0}}, LUCKY, n_timesteps=64)
    code, said = command(capsys, "train", flags, TUNE, "--n-trials 4 --confirm 4 --seeds 5 6")
    assert code == 0
    trials = trials_in(tmp_path / "logs")
    truly_best = max(trials, key=lambda trial: trial.params["env_kwargs.level"])
    assert max(trials, key=lambda trial: trial.value) is not truly_best
    assert f"Best trial: {truly_best.number}," in said
    best = yaml.safe_load(next(tmp_path.rglob("best.yml")).read_text())[LUCKY]
    assert best["env_kwargs"]["level"] == truly_best.params["env_kwargs.level"]


@pytest.mark.slow
def test_sigterm_leaves_the_study_whole_and_the_stopped_trials_are_run_again(tmp_path, capsys):
    flags = [*conf(tmp_path, LEVELS), "--study-name", "s", "--max-total-trials", 2, "--n-jobs", 2]
    process = start("train.py", flags, TUNE, "-n 1e7 --n-evaluations 2000")
    lines_until(process, " so far.")
    wait_for(lambda: any(trial.intermediate_values for trial in trials_in(tmp_path / "logs")))
    process.send_signal(signal.SIGTERM)
    process.communicate()
    assert (process.returncode, states(trials_in(tmp_path / "logs"))) == (143, ["FAIL"] * 2)
    assert command(capsys, "train", flags, TUNE)[0] == 0
    trials = trials_in(tmp_path / "logs")
    assert states(trials[2:]) == ["COMPLETE"] * 2
    assert [trial.params for trial in trials[2:]] == [trial.params for trial in trials[:2]]


def test_a_trial_on_another_machine_is_given_up_only_when_its_heartbeat_stands_still(monkeypatch):
    def running(beat):
        attributes = {"heartbeat": beat, "owner": {"machine": "far away", "pid": 1}}
        return [optuna.trial.create_trial(state=optuna.trial.TrialState.RUNNING, user_attrs=attributes)]

    monitor = storage.HeartbeatMonitor()
    assert not monitor.vanished(running(1))
    assert not monitor.vanished(running(1))
    monkeypatch.setattr(storage, "GRACE_SECONDS", 0)
    assert not monitor.vanished(running(2))
    assert len(monitor.vanished(running(2))) == 1


def test_a_process_id_counts_only_on_its_own_machine_whatever_the_hostname(tmp_path, monkeypatch):
    def running():
        attributes = {"heartbeat": 1, "owner": storage.new_owner() | {"pid": 2**22 + 1}}
        return [optuna.trial.create_trial(state=optuna.trial.TrialState.RUNNING, user_attrs=attributes)]

    here = running()
    assert storage.HeartbeatMonitor().vanished(here) == here
    (tmp_path / "boot_id").write_text("another machine's")
    monkeypatch.setattr("vecmask.locks._BOOT_ID", tmp_path / "boot_id")
    assert not storage.HeartbeatMonitor().vanished(here)


@pytest.mark.slow
@pytest.mark.parametrize("failing", ["Trial.suggest_float", "Study.tell"])
@in_a_thread
def test_a_write_that_an_outage_cuts_short_leaves_no_trial_running(failing, tmp_path, capsys, monkeypatch):
    def fail_once(*args, **kwargs):
        monkeypatch.undo()
        raise OSError("the disk went away")

    monkeypatch.setattr(f"optuna.{failing}", fail_once)
    code, said = command(capsys, "train", conf(tmp_path, LEVELS), TUNE, "--max-total-trials 1")
    *cut_short, last = states(trials_in(tmp_path / "logs"))
    assert (code, last, set(cut_short) - {"FAIL"}) == (0, "COMPLETE", set())
    assert "the disk went away" in said


@pytest.mark.parametrize(
    ("words", "code", "where", "advice"),
    [
        ("--sampler tpee", "not-a-choice", "--sampler", "tpe?"),
        ("--n-jobs 0", "invalid-value", "--n-jobs", "-1"),
        ("--seeds 1 1", "given-twice", "--seeds", "once"),
        ("--confirm 2", "no-effect", "--confirm", "-optimize"),
        ("--ray-address auto", "no-effect", "--ray-address", "--executor ray"),
        ("--storage study.db", "bad-storage", "--storage", "sqlite:///study.db"),
        ("--storage postgresql://me:p@ss@host/db", "bad-storage", "--storage", "%40"),
    ],
)
def test_wrong_flags_are_refused(words, code, where, advice):
    problem, _ = problems_of("--rollouts none", words)  # The second problem spares the probe.
    assert (problem.code, problem.where, advice in problem.fix) == (code, where, True)


@pytest.mark.parametrize(
    "url", ["postgresql://me:s3cret@h/db", "--storage=mysql://:s3/c@ret@h", "a://h?password=s3cret"]
)
def test_passwords_are_hidden_wherever_a_url_has_them(url):
    assert "s3" not in without_passwords(f"see {url} now")
    assert without_passwords(url).endswith(("***@h/db", "***@h", "=***"))
