"""Ray's nodes start in another folder, so the user's module reaches them only if it is sent."""

import os

import pytest

from tests.helpers import ROOT, record_of, run, start, wait_for
from tests.tuning.studies import conf, lines_until, states, trials_in

pytestmark = pytest.mark.slow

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
            pathlib.Path(self.gate, f"at-{os.getpid()}").write_text(__file__)
            while not pathlib.Path(self.gate, "open").exists():
                time.sleep(0.05)
        return 0, self.level, True, False, {}
"""


@pytest.fixture(scope="module")
def cluster():
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    utils = pytest.importorskip("ray.cluster_utils")
    nodes = utils.Cluster()
    options = {"num_cpus": 1, "object_store_memory": 80 << 20, "node_ip_address": "127.0.0.1"}
    nodes.add_node(include_dashboard=False, **options)
    nodes.add_node(**options)
    yield nodes
    nodes.shutdown()


@pytest.fixture
def project(tmp_path):
    (folder := tmp_path / "project").mkdir()
    (folder / "shop.py").write_text(ENV)
    (folder / "price.txt").write_text("2")
    return folder


def test_seeds_come_back_as_runs_in_the_drivers_folder(cluster, project):
    flags = [*conf(project, {}, env="shop:Shop"), "--executor", "ray", "--ray-address", cluster.address]
    done = run(ROOT / "train.py", flags, "--seeds 1 2 --n-jobs 2", cwd=project)
    assert "Mean reward 2.00 [2.00, 2.00]" in done.stdout, done.stderr
    assert sorted(record_of(path)["seed"] for path in project.glob("logs/ppo_mask/Shop_*")) == [1, 2]
    played = run(ROOT / "enjoy.py", "--algo ppo_mask --env shop:Shop -f logs --no-render -n 3", cwd=project)
    assert "Mean reward: 2.00" in played.stdout


def test_a_study_prunes_and_outlives_a_node(cluster, project, tmp_path):
    (gate := tmp_path / "gate").mkdir()
    search = {"env_kwargs.level": {"low": 1.0, "high": 9.0}}
    flags = conf(project, search, env="shop:Shop", env_kwargs={"gate": str(gate)})
    flags += ["--executor", "ray", "--ray-address", cluster.address]
    tune = (
        "-optimize --max-total-trials 7 --n-jobs 2 --n-startup-trials 1 --n-evaluations 2 --seed 1 "
        "--sampler random"
    )
    process = start(ROOT / "train.py", flags, tune, "--no-optim-plots", cwd=project)
    wait_for(lambda: len(list(gate.iterdir())) == 2)
    cluster.remove_node(next(iter(cluster.worker_nodes)))
    lines_until(process, "vanished")
    assert not any(str(project) in path.read_text() for path in gate.iterdir())
    (gate / "open").touch()
    process.communicate()
    trials = trials_in(project / "logs")
    assert (process.returncode, len(trials), states(trials).count("FAIL")) == (0, 8, 1)
    assert "PRUNED" in states(trials)
    (lost,) = (trial for trial in trials if trial.state.name == "FAIL")
    assert [trial.params for trial in trials].count(lost.params) == 2
    assert list(project.rglob("best.yml"))
