import os
import signal
import sys
import threading
import time
from functools import partial
from pathlib import Path

import gymnasium as gym
import numpy as np
import psutil
import pytest

from tests import toys
from tests.helpers import ROOT, run, start, wait_for
from vecmask import MaskedSubprocVecEnv, WorkerError
from vecmask.backends.cores import cpu_quota


def step(venv):
    return venv.step(venv.action_masks().argmax(axis=1))


def is_gone(pid):
    return not psutil.pid_exists(pid) or psutil.Process(pid).status() == psutil.STATUS_ZOMBIE


@pytest.mark.parametrize("start_method", ["fork", "forkserver", "spawn"])
def test_local_classes_and_ids_and_unpicklable_envs_work(start_method, closing):
    class Locked(toys.Doors):
        def __init__(self):
            super().__init__()
            self.lock, self.pid, self.blob = threading.Lock(), os.getpid(), np.ones(1 << 18)

    gym.register(f"Locked_{start_method}-v0", Locked)
    venv = closing(
        MaskedSubprocVecEnv([lambda: gym.make(f"Locked_{start_method}-v0")] * 4, start_method, n_workers=2)
    )
    venv.reset()
    step(venv)
    assert venv.get_attr("pid") == [process.pid for process in venv.processes for _ in range(2)]
    assert [blob.sum() for blob in venv.get_attr("blob")] == [1 << 18] * 4


@pytest.mark.slow
def test_a_scripts_own_class_works_and_workers_load_no_torch(tmp_path):
    (tmp_path / "main.py").write_text(
        "import sys\nfrom tests.toys import Doors\nimport vecmask\n"
        "class Mine(Doors):\n    def has_torch(self): return 'torch' in sys.modules\n"
        "if __name__ == '__main__':\n"
        "    print(vecmask.MaskedSubprocVecEnv([Mine] * 2).env_method('has_torch'))"
    )
    assert run(tmp_path / "main.py", env=os.environ | {"PYTHONPATH": str(ROOT)}).stdout == "[False, False]\n"


def test_global_generators_repeat_for_a_seed_and_differ_between_workers(closing):
    class Global(toys.Doors):
        def draw(self):
            return np.random.random()

    def draws():
        venv = closing(MaskedSubprocVecEnv([Global] * 2, n_workers=2))
        venv.seed(3)
        venv.reset()
        return venv.env_method("draw")

    first = draws()
    assert first == draws()
    assert first[0] != first[1]


def test_a_waiting_worker_sleeps(closing):
    venv = closing(MaskedSubprocVecEnv([toys.Doors] * 2))
    venv.reset()
    step(venv)
    worker = psutil.Process(venv.processes[0].pid)
    wait_for(lambda: worker.status() == psutil.STATUS_SLEEPING)
    switches = worker.num_ctx_switches()
    time.sleep(0.3)
    assert worker.num_ctx_switches() == switches


@pytest.mark.parametrize("victim", [0, 3])
@pytest.mark.parametrize(
    ("fault", "cause"), [("SIGKILL", "SIGKILL"), ("SIGTERM", "SIGTERM"), ("hang", "hung")]
)
def test_a_dead_or_hung_worker_is_named_and_close_leaves_nothing(fault, cause, victim):
    venv = MaskedSubprocVecEnv(
        [partial(toys.Faulty, fault, at=1, victim=victim)] * 4, n_workers=2, step_timeout=1
    )
    pids = [process.pid for process in venv.processes]
    venv.seed(0)
    venv.reset()
    with pytest.raises(WorkerError, match=rf"env {victim}: .*{cause}") as raised:
        step(venv)
    assert raised.value.env_index == victim
    venv.close()
    assert all(map(is_gone, pids))


@pytest.mark.slow
def test_close_returns_in_the_middle_of_a_hung_step():
    venv = MaskedSubprocVecEnv([partial(toys.Faulty, "hang in C", at=1, strict=False)] * 2)
    pids = [process.pid for process in venv.processes]
    venv.reset()
    venv.step_async(np.zeros(2, int))
    venv.close()
    assert all(map(is_gone, pids))


@pytest.mark.slow
def test_killing_the_trainer_leaves_no_worker_even_a_hung_one():
    script = (
        "import vecmask, tests.toys as toys\n"
        "venv = vecmask.MaskedSubprocVecEnv([lambda: toys.Faulty('hang in C', at=1, strict=False)] "
        "* 2, n_workers=2)\n"
        "venv.reset(); venv.step_async([0, 0]); print(flush=True); venv.step_wait()"
    )
    trainer = start(["-c", script])
    trainer.stdout.readline()
    children = [child.pid for child in psutil.Process(trainer.pid).children(recursive=True)]
    time.sleep(0.3)
    trainer.send_signal(signal.SIGKILL)
    assert len(children) >= 2
    wait_for(lambda: all(map(is_gone, children)), 10)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc and /dev/shm")
def test_a_running_worker_has_no_name_in_dev_shm_for_a_kill_to_leave(closing):
    venv = closing(MaskedSubprocVecEnv([toys.Doors]))
    regions = Path(f"/proc/{venv.processes[0].pid}/maps").read_text().splitlines()
    semaphores = {region.split()[5] for region in regions if "/dev/shm/sem." in region}
    assert len(semaphores) == 2
    assert not any(Path(path).exists() for path in semaphores)
    assert len(venv.reset()) == 1


@pytest.mark.parametrize("fault", ["raise", "SIGKILL", "hang"])
def test_a_rebuilt_workers_episodes_end_as_truncated_invalid_rows(fault, tmp_path, closing):
    make = partial(
        toys.Faulty, fault, at=3, victim=3, once=tmp_path / "once", publish="info", name="action_mask"
    )
    venv = closing(MaskedSubprocVecEnv([make] * 4, n_workers=2, step_timeout=1, max_restarts=1))
    venv.seed(0)
    venv.reset()
    step(venv)
    before = step(venv)[0]
    obs, rewards, dones, infos = step(venv)
    assert (
        dones.tolist() == [info.get("no_transition", False) for info in infos] == [False, False, True, True]
    )
    assert obs[:, -1].tolist() == [3, 3, 0, 0]
    for index in (2, 3):
        assert (rewards[index], infos[index]["TimeLimit.truncated"]) == (0, True)
        assert np.array_equal(infos[index]["terminal_observation"], before[index])
    assert np.array_equal(venv.action_masks(), obs[:, :5] > 0)
    assert [failure.env_index for failure in venv.restarts] == [3]


def test_restarts_run_out(closing):
    venv = closing(MaskedSubprocVecEnv([partial(toys.Faulty, "raise", at=1)], max_restarts=2))
    venv.reset()
    step(venv)
    step(venv)
    with pytest.raises(WorkerError, match="All 2 restarts are used up"):
        step(venv)


def test_a_worker_that_died_while_idle_is_rebuilt_by_reset(closing):
    venv = closing(MaskedSubprocVecEnv([toys.Doors] * 2, n_workers=2, max_restarts=1))
    venv.reset()
    venv.processes[1].kill()
    obs = venv.reset()
    assert np.array_equal(venv.action_masks(), obs[:, :5] > 0)
    assert len(venv.restarts) == 1


@pytest.mark.parametrize(
    ("membership", "files", "quota"),
    [
        ("0::/a/b", {"a/b/cpu.max": "max 100000", "a/cpu.max": "150000 100000"}, 1.5),
        ("0::/", {"cpu.max": "max 100000"}, None),
        (
            "3:cpu,cpuacct:/x",
            {"cpu,cpuacct/cpu.cfs_quota_us": "50000", "cpu,cpuacct/cpu.cfs_period_us": "100000"},
            0.5,
        ),
    ],
)
def test_the_cgroup_quota_is_read(tmp_path, membership, files, quota):
    for name, text in {"own": membership, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert cpu_quota(tmp_path, tmp_path / "own") == quota
