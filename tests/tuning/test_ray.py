"""Ray's nodes start in another folder, so the user's module reaches them only if it is sent."""

import json
import signal
import subprocess

import psutil
import pytest
import torch

from tests.helpers import ROOT, record_of, run, start, wait_for
from tests.tuning.studies import conf, lines_until, states, trials_in
from vecmask.run.folder import RunFolder

pytestmark = pytest.mark.slow

# The files in the gate are hidden, so that they are no data of the env, whose change would bar a resume.
ENV = """
import os, pathlib, time
import gymnasium as gym

class Shop(gym.Env):
    observation_space, action_space = gym.spaces.Discrete(2), gym.spaces.Discrete(2)

    def __init__(self, level=1, gate=None):
        price = int(pathlib.Path(__file__).with_name("price.txt").read_text())
        self.level, self.gate, self.total = level * price, gate, 0

    def action_masks(self):
        return [True, False]

    def reset(self, *, seed=None, options=None):
        return 0, {}

    def step(self, action):
        self.total += 1
        if self.gate and self.total == 220:
            pathlib.Path(self.gate, f".at-{os.getpid()}").write_text(__file__)
            while not pathlib.Path(self.gate, ".open").exists():
                time.sleep(0.05)
        return 0, self.level, True, False, {}
"""


@pytest.fixture
def project(tmp_path):
    (folder := tmp_path / "project").mkdir()
    (folder / "shop.py").write_text(ENV)
    (folder / "price.txt").write_text("2")
    return folder


def test_a_study_of_several_seeds_prunes_and_outlives_a_node(cluster, project, tmp_path):
    (gate := tmp_path / "gate").mkdir()
    search = {"env_kwargs.level": {"low": 1.0, "high": 9.0}}
    flags = conf(project, search, env="shop:Shop", env_kwargs={"gate": str(gate)})
    flags += ["--executor", "ray", "--ray-address", cluster.address]
    # With this seed the levels are 2.9, 8.5 and, after the retry, 3.0.
    tune = (
        "-optimize --max-total-trials 3 --trial-seeds 2 --n-jobs 2 --n-startup-trials 1 --n-evaluations 2 "
        "--seed 5 --sampler random"
    )
    process = start(ROOT / "train.py", flags, tune, "--no-optim-plots", cwd=project)
    wait_for(lambda: len(list(gate.iterdir())) == 2)
    cluster.remove_node(next(iter(cluster.worker_nodes)))
    lines_until(process, "vanished")
    assert not any(str(project) in path.read_text() for path in gate.iterdir())
    (gate / ".open").touch()
    process.communicate()
    trials = trials_in(project / "logs")
    assert (process.returncode, len(trials), states(trials).count("FAIL")) == (0, 4, 1)
    assert "PRUNED" in states(trials)
    (lost,) = (trial for trial in trials if trial.state.name == "FAIL")
    assert [trial.params for trial in trials].count(lost.params) == 2
    best = max(trials, key=lambda trial: trial.value or 0)
    price = pytest.approx(2 * best.params["env_kwargs.level"])
    assert (best.value, list(best.user_attrs["by_seed"].values())) == (price, [price] * 2)
    assert list(project.rglob("best.yml"))


def gated_seeds(cluster, project, gate):
    gate.mkdir()
    flags = conf(project, {}, env="shop:Shop", env_kwargs={"gate": str(gate)})
    return [ROOT / "train.py", flags, "--executor ray --ray-address", cluster.address, "--seeds 1 2"]


def runs_in(project):
    return [RunFolder.at(path) for path in sorted(project.glob("logs/ppo_mask/*"))]


def episodes_of(folder):
    return len(folder.monitor_files[0].read_text().splitlines()) - 2


@pytest.fixture
def commit(cluster, project, tmp_path, monkeypatch):
    """That of the project's repository. The nodes are up already, so only the driver finds it."""
    monkeypatch.setenv("GIT_DIR", str(tmp_path / "git"))
    monkeypatch.setenv("GIT_WORK_TREE", str(project))
    git = "git", "-c", "user.name=test", "-c", "user.email=test@example.com"
    for words in ("init", "add shop.py", "commit -m shop"):
        subprocess.run([*git, *words.split()], cwd=project, check=True)
    return subprocess.check_output([*git, "rev-parse", "HEAD"], cwd=project, text=True).strip()


def test_seeds_come_back_as_runs_and_one_whose_node_is_lost_goes_on_from_its_last_checkpoint(
    cluster, project, commit, tmp_path
):
    words = gated_seeds(cluster, project, gate := tmp_path / "gate")
    process = start(*words, "--n-jobs 2 --checkpoint-seconds 0.000001 --save-freq 100 -tb tb", cwd=project)
    wait_for(lambda: len(list(gate.iterdir())) == 2)
    wait_for(lambda: sum(folder.checkpoint(200).exists() for folder in runs_in(project)) == 2)
    assert [folder.is_alive() for folder in runs_in(project)] == [True, True]
    newest = {folder.checkpoints()[0][0] for folder in runs_in(project)}
    cluster.remove_node(next(iter(cluster.worker_nodes)))
    lines_until(process, "vanished")
    (gate / ".open").touch()
    said, errors = process.communicate()
    assert process.returncode == 0, said + errors
    assert "Mean reward 2.00 (" in said
    runs = runs_in(project)
    (lost,) = (folder for folder in runs if record_of(folder.path)["plan"]["resume_from"])
    assert f"Resuming from {lost.path}" in said
    assert int(said.partition(", at step ")[2].partition(".")[0]) >= min(newest) >= 200
    assert sorted(record_of(folder.path)["seed"] for folder in runs) == [1, 2]
    for folder in runs:
        record = record_of(folder.path)
        assert (record["status"], record["num_timesteps"]) == ("finished", episodes_of(folder))
        assert record["code"]["git_commit"] == commit
        assert folder.checkpoint(100).exists()
        assert len(list(folder.path.glob("checkpoints/*"))) == 3
        assert record["tensorboard"] == str(folder.path / "tensorboard/Shop/MaskablePPO_1")
        assert len(list(folder.path.glob("tensorboard/*/*/events.*"))) == 1 + (folder == lost)
    played = run(ROOT / "enjoy.py", "--algo ppo_mask --env shop:Shop -f logs --no-render -n 3", cwd=project)
    assert "Mean reward: 2.00" in played.stdout


def test_sigterm_brings_the_checkpoints_home_and_resume_goes_on_from_them(cluster, project, tmp_path):
    words = gated_seeds(cluster, project, gate := tmp_path / "gate")
    process = start(*words, "3 --n-jobs 3", cwd=project)  # One waits for a CPU, and two hang in a step.
    wait_for(lambda: len(list(gate.iterdir())) == 2)
    process.send_signal(signal.SIGTERM)
    said, errors = process.communicate()
    assert (process.returncode, said.count("interrupted")) == (143, 6), said + errors
    runs = runs_in(project)
    assert [record_of(folder.path)["status"] for folder in runs] == ["interrupted"] * 2
    assert [folder.checkpoints()[0][0] for folder in runs] == [219, 219]
    workers = [int(path.name.removeprefix(".at-")) for path in gate.iterdir()]
    wait_for(lambda: not any(map(psutil.pid_exists, workers)), 30)
    (gate / ".open").touch()
    done = run(*words, "3 --n-jobs 1 --resume", cwd=project)
    assert (done.stdout.count("at step 219."), done.returncode) == (2, 0), done.stdout + done.stderr
    assert runs_in(project)[:2] == runs
    # A run ends with a whole rollout, and the stop fell inside one.
    assert [episodes_of(folder) for folder in runs_in(project)] == [219 + 64, 219 + 64, 256]


SCRIPT = """
import json, sys
import gymnasium as gym, ray, vecmask

class Meter(gym.Env):
    "Its reward is the share of a GPU that Ray has reserved for the job."

    observation_space, action_space = gym.spaces.Discrete(2), gym.spaces.Discrete(2)

    def action_masks(self):
        return [True, False]

    def reset(self, *, seed=None, options=None):
        return 0, {}

    def step(self, action):
        is_a_task = ray.is_initialized() and ray.get_runtime_context().worker.mode == ray.WORKER_MODE
        held = ray.get_runtime_context().get_assigned_resources() if is_a_task else {}
        return 0, held.get("GPU", 0), True, False, {}

flags = dict(executor="ray", ray_address=sys.argv[1], n_timesteps=32, eval_episodes=1, verbose=0)
small = dict(n_envs=1, n_steps=32, batch_size=32, n_epochs=1)
grid = {"policy_kwargs.activation_fn": ["nn.Tanh", "nn.Softsign"]}
runs = vecmask.train("ppo_mask", Meter, params=small, seeds=[1], grid=grid, gpus_per_job=0.5, **flags)
records = [json.loads((run.path / "run.json").read_text()) for run in runs]
small["search"] = {"gamma": [0.9], "others": "keep"}
study = vecmask.tune("ppo_mask", Meter, params=small, n_trials=1, no_optim_plots=True, **flags)
found = {record["plan"]["learner"]: record["score"] for record in records}
print(json.dumps([found, study.best_score, int(runs[0].load().predict(0, action_masks=[True, False])[0])]))
"""


def test_a_scripts_own_env_trains_and_tunes_and_only_torch_jobs_reserve_a_gpu(cluster, project):
    (project / "script.py").write_text(SCRIPT)
    done = run("script.py", cluster.address, cwd=project, fresh=False)
    assert done.returncode == 0, done.stdout + done.stderr
    assert json.loads(done.stdout.splitlines()[-1]) == [{"fused": 0, "torch": 0.5}, 0, 0]
    assert done.stdout.count("torch cannot use its node's GPU") == (not torch.cuda.is_available())
