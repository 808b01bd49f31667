"""A run's missing or damaged file is named, and what a run writes can be read."""

import json
import shutil
import zipfile

import gymnasium as gym
import pytest

import vecmask
from tests.helpers import SMALL, check, enjoy, finish, text_of, train
from vecmask import ConfigError

WHICH = "--algo ppo_mask --env tests.toys:Doors"
HARMS = {
    "removed": lambda path: path.unlink(),
    "emptied": lambda path: path.write_bytes(b""),
    "garbled": lambda path: path.write_bytes(b"\x80\x00\xff junk"),
    "cut": lambda path: path.write_bytes(path.read_bytes()[: path.stat().st_size // 3]),
}


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """With a pickled setting, and a model that has no statistics of its own, as the zoo's have not."""
    logs = tmp_path_factory.mktemp("logs")
    (logs / "my.py").write_text("hyperparams = {'default': dict(normalize=True, clip_range=lambda _: 0.2)}")
    folder = finish(WHICH, f"-n 32 --vec-env dummy -params {SMALL} -conf", logs / "my.py", "-f", logs)
    copy = shutil.copy(folder.final_model, logs / "ours.zip")
    with zipfile.ZipFile(copy) as ours, zipfile.ZipFile(folder.final_model, "w") as stock:
        for name in ours.namelist()[:-1]:
            stock.writestr(name, ours.read(name))
    return logs


@pytest.fixture
def folder(trained, tmp_path):
    return shutil.copytree(trained, tmp_path / "logs") / "ppo_mask/Doors_1"


@pytest.mark.slow
@pytest.mark.parametrize("harm", HARMS)
@pytest.mark.parametrize(
    "name",
    [
        "run.json",
        "Doors.zip",
        *(f"Doors/{name}" for name in ("config.yml", "args.yml", "config.pkl", "vecnormalize.pkl")),
    ],
)
def test_enjoy_and_load_name_the_file(name, harm, folder, capsys):
    HARMS[harm](file := folder / name)
    with pytest.raises(ConfigError, match=file.name) as raised:
        vecmask.load(folder)
    assert all(problem.code for problem in raised.value.problems)
    with pytest.raises(ConfigError, match=file.name):
        enjoy(capsys, WHICH, "--no-render -n 1 -f", folder.parents[1])


@pytest.mark.slow
@pytest.mark.parametrize("harm", ["removed", "cut"])
@pytest.mark.parametrize("name", ["Doors.zip", "Doors/vecnormalize.pkl"])
def test_a_trained_agents_file_is_named(name, harm, folder):
    HARMS[harm](file := folder / name)
    report = check(WHICH, "--vec-env dummy -params normalize:True -i", folder / "Doors.zip")
    assert str(file) in text_of(report.problems)


@pytest.mark.slow
def test_a_trained_agents_damaged_replay_buffer_is_named(tmp_path):
    words = "--algo dqn -n 8 --eval-freq -1 --save-replay-buffer -params buffer_size:50 -f", tmp_path
    first = finish(*words)
    HARMS["cut"](buffer := first.path / "replay_buffer.pkl")
    problems = check(*words, "-i", first.final_model).problems
    assert str(buffer) in (text_of(problems) or str(train(*words, "-i", first.final_model).error))


@pytest.mark.slow
def test_a_model_alone_plays_the_default_env_and_says_so(tmp_path, capsys):
    folder = finish(f"-n 32 --eval-freq -1 -params n_envs:1 {SMALL} -f", tmp_path)
    shutil.copy(folder.final_model, folder.path.parent)
    said = enjoy(capsys, "--no-render --n-episodes 1 --exp-id -1 -f", tmp_path)
    assert "config.yml does not exist, so the env has its default settings" in said
    assert "1 Episodes" in said


def with_distances(distances):
    assert [len(row) for row in distances] == [180] * 180
    return gym.make("CartPole-v1")


@pytest.mark.slow
def test_a_run_of_a_large_config_is_played_and_reported(tmp_path, capsys):
    (config := tmp_path / "big.yml").write_text(
        f"default:\n  env_kwargs:\n    distances: {[[10] * 180] * 180}"
    )
    which = f"--env {__name__}:with_distances -f", tmp_path
    folder = finish(
        *which, f"-n 128 --seed 0 --eval-freq -1 -params {SMALL} -conf", config
    )  # An episode ends.
    assert (folder.params / "config.yml").stat().st_size > 256 * 1024
    for path in folder.params.glob("*.yml"):  # As 0.1.0 wrote them, with no first comment.
        path.write_text(path.read_text().partition("\n")[2])
    assert "1 Episodes" in enjoy(capsys, *which, "--no-render --n-episodes 1")
    (row,) = json.loads(vecmask.report(tmp_path, tmp_path / "table.json", verbose=0).read_text())
    assert (row["runs"], capsys.readouterr().err) == (1, "")
    assert len(vecmask.Run(folder.path).config["env_kwargs"]["distances"]) == 180
