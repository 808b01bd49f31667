import pytest

from tests.helpers import SMALL, finish


@pytest.fixture(scope="package")
def trained(tmp_path_factory):
    job = "--algo ppo_mask --env tests.toys:Doors -n 512 --eval-freq 256 --vec-env dummy -params", SMALL
    return finish(*job, "-f", tmp_path_factory.mktemp("logs")).path
