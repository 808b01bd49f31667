"""`--vec-env ray` on two nodes with a CPU each. They start in another folder than the user's."""

import os
import re
import signal

import numpy as np
import psutil
import pytest

from tests import helpers
from tests.helpers import ROOT, SMALL, check, finish, record_of, run, start, wait_for
from vecmask import ConfigError, WorkerError, load
from vecmask.backends.cluster import count_cpus
from vecmask.backends.contract import BackendConfig
from vecmask.backends.factory import make_backend
from vecmask.config.plan import EnvSource
from vecmask.envs.recipe import EnvRecipe
from vecmask.masks.options import MaskOptions

envs = pytest.importorskip("tests.backends.envs")
pytestmark = pytest.mark.slow

DOORS = "--algo ppo_mask --env tests.toys:Doors --vec-env ray"

SHOP = """
import os, pathlib
import gymnasium as gym

class Shop(gym.Env):
    observation_space, action_space = gym.spaces.Discrete(6), gym.spaces.Discrete(3)

    def __init__(self, seen=None):
        self.price = int(pathlib.Path(__file__).with_name("price.txt").read_text())
        self.seen, self.total = seen, 0

    def action_masks(self):
        return [True, self.day % 2 == 0, False]

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.day = 0
        return 0, {}

    def step(self, action):
        self.day, self.total = self.day + 1, self.total + 1
        if self.seen and self.total == 1000:
            pathlib.Path(self.seen, str(os.getpid())).write_text(__file__)
        return self.day, self.price * action + self.np_random.random(), self.day == 5, False, {}
"""

SCRIPT = """
import sys
import shop, vecmask

class Sale(shop.Shop):
    def step(self, action):
        obs, reward, *rest = super().step(action)
        return obs, reward / 2, *rest

params = {"n_envs": 3, "n_steps": 32, "batch_size": 32, "eval_episodes": 3, "final_episodes": 3}
for flags in {"vec_env": "ray", "ray_address": sys.argv[1]}, {"vec_env": "subproc"}:
    vecmask.train("ppo_mask", Sale, params=params, n_timesteps=288, seed=1, eval_freq=144, **flags)
"""


@pytest.fixture
def ray(cluster):
    """Initialised by the caller, as in a notebook."""
    import ray

    handler = signal.getsignal(signal.SIGTERM)
    ray.init(cluster.address, runtime_env={"env_vars": {"PYTHONPATH": str(ROOT)}})
    yield ray
    ray.shutdown()
    signal.signal(signal.SIGTERM, handler)


@pytest.fixture
def project(tmp_path):
    (folder := tmp_path / "project").mkdir()
    (folder / "shop.py").write_text(SHOP)
    (folder / "price.txt").write_text("2")
    return folder


def as_in_a_shell():
    """The command has to find out for itself that the cluster is on loopback."""
    return {name: value for name, value in os.environ.items() if "OSX" not in name} | {
        "PYTHONPATH": str(ROOT)
    }


def episodes_in(folder):
    files = sorted(folder.glob("*.monitor.csv"))
    return [[row.split(",")[:2] for row in file.read_text().splitlines()[2:]] for file in files]


def backend_of(env, kwargs, **options):
    recipe = EnvRecipe(EnvSource(env, True), kwargs)
    return make_backend("ray", BackendConfig(recipe, 2, 0, MaskOptions(), n_workers=2, **options))


def test_an_env_of_the_main_script_gives_the_weights_and_episodes_of_subproc(cluster, project):
    (project / "script.py").write_text(SCRIPT)
    done = run("script.py", cluster.address, cwd=project, fresh=False, env=as_in_a_shell())
    assert "3 on ray, 2 workers" in done.stdout, done.stderr
    ours, theirs = sorted(project.glob("logs/ppo_mask/Sale_*"))
    assert [record_of(path)["plan"]["vec_env"] for path in (ours, theirs)] == ["ray", "subproc"]
    np.testing.assert_equal(*(load(path).model.policy.parameters_to_vector() for path in (ours, theirs)))
    np.testing.assert_equal(*(dict(np.load(path / "evaluations.npz")) for path in (ours, theirs)))
    assert episodes_in(ours) == episodes_in(theirs)
    assert list(map(len, episodes_in(ours))) == [96 // 5] * 3


def test_groups_give_the_weights_of_one_process(ray, tmp_path):
    words = "--algo ppo_mask --env tests.toys:Doors -n 288 --seed 1 --eval-freq -1 -f", tmp_path
    settings = "-params group_size:2 n_envs:3", SMALL
    folders = [finish(*words, *settings, "--vec-env", name) for name in ("ray", "dummy")]
    np.testing.assert_equal(*(load(folder.path).model.policy.parameters_to_vector() for folder in folders))


def test_a_search_gives_the_solutions_of_one_process(ray, tmp_path):
    env = "--algo ppo_mask --env tests.objective.envs:Errands --env-kwargs pays:True --vec-env dummy"
    folder = finish(env, "-n 64 --eval-freq -1 -f", tmp_path, "-params policy:SetPolicy n_envs:2", SMALL)
    files = {name: tmp_path / f"{name}.jsonl" for name in ("ray", "dummy")}
    for name, file in files.items():
        flags = "--n-episodes 4 --n-envs 2 --search sample:3 rollout:2 --vec-env", name, "--solutions", file
        helpers.json_of("evaluate", folder.path, *flags)
    assert files["ray"].read_text() == files["dummy"].read_text() != ""


def test_a_run_outlives_a_node_and_sigterm_saves_it_and_leaves_no_actor(cluster, project, tmp_path):
    (seen := tmp_path / "seen").mkdir()
    flags = "--algo ppo_mask --env shop:Shop --vec-env ray -n 1e9 --eval-freq -1 --max-restarts 1"
    flags = flags, "--ray-address", cluster.address, ["--env-kwargs", f"seen:'{seen}'"], "-params n_envs:2"
    process = start(ROOT / "train.py", *flags, cwd=project, env=as_in_a_shell())
    try:
        wait_for(lambda: len(list(seen.iterdir())) == 2)
        cluster.remove_node(next(iter(cluster.worker_nodes)), allow_graceful=False)
        wait_for(lambda: len(list(seen.iterdir())) == 3)
    finally:
        process.terminate()
        said = "".join(process.communicate())
    assert process.returncode == 143, said
    assert re.search(r"Worker restart 1: env \d: its worker was lost", said)
    assert "no CPU left for a rebuilt worker" in said
    assert not any(str(project) in path.read_text() for path in seen.iterdir())
    wait_for(lambda: not any(psutil.pid_exists(int(path.name)) for path in seen.iterdir()), 30)
    record = record_of(folder := project / "logs/ppo_mask/Shop_1")
    assert (record["status"], record["restarts"]) == ("interrupted", 1)
    assert load(folder).model.num_timesteps == record["num_timesteps"] > 0
    # The files have the episodes that the trainer saw. The restart cost one env a part of one.
    fewer, all_of_them = sorted(map(len, episodes_in(folder)))
    assert all_of_them == pytest.approx(record["num_timesteps"] // 10, abs=1)
    assert all_of_them - fewer <= 1


@pytest.mark.parametrize(("fault", "cause"), [("SIGKILL", "was lost"), ("hang in C", "hung")])
def test_a_worker_that_fails_in_a_rollout_leaves_one_invalid_row(ray, fault, cause, tmp_path, closing):
    kwargs = {"fault": fault, "at": 9, "victim": 2, "once": str(tmp_path / "once")}
    timeout = 0.5 if cause == "hung" else None
    backend = closing(backend_of("tests.toys:Faulty", kwargs, max_restarts=1, step_timeout=timeout))
    before, invalid = backend.reset([1, 2]), []
    for actions, batch in envs.steps_in_workers(backend, 20):
        for slot in range(2):
            last_obs = batch.final_obs.get(slot, batch.obs[slot])
            if batch.valid[slot]:
                assert (last_obs[5], batch.rewards[slot]) == (before.obs[slot, 5] + 1, actions[slot])
            else:
                invalid.append((slot, batch.truncated[slot], batch.rewards[slot], batch.obs[slot, 5]))
                np.testing.assert_equal(last_obs, before.obs[slot])
        before = batch
    assert invalid == [(1, True, 0, 0)]
    assert f"env 1: its worker {cause}" in str(*backend.restarts)


def test_lockstep_is_warned_of_and_the_callers_ray_is_left_running_with_its_cpus_free(ray, tmp_path):
    flags = DOORS, "-n 128 --seed 1 --eval-freq -1 -params n_envs:2 normalize:True", SMALL, "-f", tmp_path
    ours, theirs = finish(*flags).path, finish(*flags, "--vec-env dummy").path
    (warning,) = record_of(ours)["plan"]["warnings"]
    assert re.search(r"lockstep \(observation statistics.* a round trip to every worker", warning["what"])
    np.testing.assert_equal(*(load(path).model.policy.parameters_to_vector() for path in (ours, theirs)))
    assert ray.is_initialized()
    wait_for(lambda: count_cpus() == (2, 2), 30)


def test_jobs_that_would_wait_for_each_others_cpus_are_refused(ray, capsys, tmp_path):
    def said(flags):
        words = DOORS, "--seeds 1 2 --dry-run -params n_envs:2 -f", tmp_path, flags
        return " ".join(helpers.command(capsys, "train", *words)[1].split())

    assert "need 3 CPUs, each 2 for its workers and 1 for its learner" in said("--executor ray --n-workers 2")
    assert "has 2. Add nodes, or use --n-workers 1, or use --n-jobs 1." in said("--n-jobs 2 --n-workers 2")
    assert "none to the workers" in said("--executor ray --n-jobs -1")
    assert "1 at a time (ray)" in said("--executor ray")
    assert "2 at a time (local)" in said("--n-jobs 2 --n-workers 1")


def test_another_address_than_that_of_the_callers_ray_is_warned_of(ray, cluster, capsys, tmp_path):
    def said(address):
        words = DOORS, "--dry-run --ray-address", address, "-f", tmp_path
        return " ".join(helpers.command(capsys, "train", *words)[1].split())

    assert f"already joined the Ray at {cluster.address}" in said(f"127.0.0.1:{helpers.free_port()}")
    assert "already joined" not in said(cluster.address)


def test_a_module_that_only_the_driver_has_is_said_to_be_missing_on_a_node(ray, project, monkeypatch):
    monkeypatch.syspath_prepend(project)
    with pytest.raises(WorkerError, match=r"No module named 'shop'\. That is on a Ray node"):
        backend_of("shop:Shop", {})


def test_a_cluster_that_is_too_small_or_too_busy_is_named(ray, monkeypatch):
    (problem,) = check(DOORS, "--n-workers 3 -params n_envs:4").problems
    assert problem.code == "not-enough-cpus"
    assert re.findall(r"\d+", problem.what) == ["3", "2"]
    ray.util.placement_group([{"CPU": 1}] * 2).wait()
    wait_for(lambda: count_cpus().free == 0)
    monkeypatch.setattr("vecmask.backends.ray_pool.ROOM_SECONDS", 1)
    monkeypatch.setattr("vecmask.backends.ray_pool.GRACE_SECONDS", 0.2)
    said = "2 of 2 workers have not started, and 0 of the Ray cluster's 2 CPUs are free"
    with pytest.warns(RuntimeWarning, match=said), pytest.raises(ConfigError, match=said):
        backend_of("tests.toys:Doors", {})


def test_an_address_is_refused_if_nothing_answers_or_nothing_would_use_it(capsys, tmp_path):
    address = f"127.0.0.1:{helpers.free_port()}"
    flags = DOORS, "--ray-address", address, "-f", tmp_path
    code, said = helpers.command(capsys, "train", *flags)
    assert (code, f"nothing answers at {address}" in said, list(tmp_path.iterdir())) == (2, True, [])
    assert "has no effect without Ray" in helpers.command(capsys, "train", *flags, "--vec-env subproc")[1]
