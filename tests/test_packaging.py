import json
import os
import shutil
import subprocess
import sys
import uuid

import pytest

from tests.helpers import ROOT, run, wait_for

MAIN_JOB = "train --algo ppo_mask --env Taxi-v4 -params n_envs:4"


@pytest.mark.slow
def test_a_wheel_built_from_the_sdist_runs_the_main_job_in_any_folder(tmp_path):
    assert run("-m build --no-isolation -o", tmp_path).returncode == 0
    (wheel,) = tmp_path.glob("*.whl")
    site = tmp_path / "site"
    assert run("-m pip install --no-deps --no-index --target", site, wheel).returncode == 0
    assert (site / "vecmask" / "py.typed").exists()
    assert {path.name for path in site.iterdir() if path.suffix != ".dist-info"} == {"bin", "vecmask"}
    (job := tmp_path / "job").mkdir()
    # With no cache to find, this is the one test that compiles the kernels.
    environment = os.environ | dict.fromkeys(("XDG_CACHE_HOME", "TMPDIR"), str(tmp_path))
    environment |= {"PYTHONPATH": str(site), "NUMBA_CACHE_DIR": "", "NUMBA_DISABLE_JIT": "1"}
    assert (
        str(site) in run(["-c", "import vecmask; print(vecmask.__file__)"], cwd=job, env=environment).stdout
    )
    trained = run(site / "bin" / "vecmask", MAIN_JOB, "-n 2048", cwd=job, env=environment)
    assert trained.returncode == 0, trained.stderr
    assert trained.stderr.count("Compiling vecmask's kernels") == 1
    assert len(list(site.glob("vecmask/kernels/__pycache__/kernels-*.bin"))) == 1
    assert "hyperparams/ppo_mask.yml, Taxi-v4" in trained.stdout
    assert (job / "logs/ppo_mask/Taxi-v4_1/Taxi-v4.zip").exists()


def test_the_dockerfile_passes_hadolint_and_installs_the_tested_torch():
    hadolint = shutil.which("hadolint", path=f"{sys.prefix}/bin")
    if hadolint is None:
        pytest.skip("needs hadolint")
    linted = subprocess.run([hadolint, "--format", "json", ROOT / "Dockerfile"], capture_output=True)
    assert json.loads(linted.stdout) == []
    (torch,) = (line for line in (ROOT / "constraints.txt").read_text().split() if line.startswith("torch=="))
    assert torch in (ROOT / "Dockerfile").read_text()


def docker(*words, check=True):
    return subprocess.run(["docker", *words], capture_output=True, text=True, check=check)


@pytest.mark.needs_docker
@pytest.mark.timeout(1200)
@pytest.mark.slow
def test_the_image_trains_within_limits_and_saves_when_it_is_stopped():
    if not shutil.which("docker") or docker("info", check=False).returncode:
        pytest.skip("needs a Docker engine")
    name = f"vecmask-test-{uuid.uuid4().hex[:8]}"
    docker("build", "--tag", name, str(ROOT))
    limits = "--read-only --cpus 1.5 --memory 2g --network none".split()
    try:
        docker("run", "--detach", "--name", name, *limits, name, *MAIN_JOB.split(), "-n", "1e9")
        wait_for(lambda: "steps/s" in docker("logs", name).stdout)
        docker("stop", name)
        assert docker("wait", name).stdout.strip() == "143"
        enjoy = "enjoy --algo ppo_mask --env Taxi-v4 -f logs --no-render --n-episodes 2 --json".split()
        played = docker("run", "--rm", "--volumes-from", name, *limits, name, *enjoy)
        assert "Compiling" not in played.stderr
        assert json.loads(played.stdout)["illegal_actions"] == 0
    finally:
        docker("rm", "--force", "--volumes", name, check=False)
        docker("rmi", name, check=False)
