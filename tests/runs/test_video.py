import json
import sys

import pytest
from PIL import Image

from tests.helpers import SMALL, check, enjoy, finish, refused, run, text_of

imageio_ffmpeg = pytest.importorskip("imageio_ffmpeg")


@pytest.mark.parametrize(
    ("job", "backend"),
    [
        ("--algo ppo_mask --env Taxi-v4", "dummy --env-kwargs max_episode_steps:6"),
        ("--algo ppo_mask --env classic/tictactoe-v3", "dummy"),
        ("--algo ppo --env mpe/simple_spread-v4", "dummy --env-kwargs max_cycles:5"),
        ("--algo ppo --env CartPole-v1", "envpool --env-kwargs max_episode_steps:5"),
        ("--algo ppo --env CartPole-v1", "native --env-kwargs max_episode_steps:5"),
    ],
)
@pytest.mark.slow
def test_a_video_has_every_frame_of_an_episode_from_its_first_to_its_last(tmp_path, capsys, job, backend):
    finish(job, "-n 64 --eval-freq -1 --vec-env", backend, "-params n_envs:1", SMALL, "-f", tmp_path)
    said = enjoy(
        capsys,
        job,
        "-f",
        tmp_path,
        "--no-render --n-episodes 1 --video",
        path := tmp_path / "a: b" / "-c.mp4",
    )
    length = float(said.split("Mean episode length: ")[1].split()[0])
    assert imageio_ffmpeg.count_frames_and_secs(path)[0] == length + 1


@pytest.mark.slow
def test_a_gif_moves(tmp_path, capsys):
    job = "--algo ppo --env CartPole-v1 -f", tmp_path
    finish(*job, "-n 64 --eval-freq -1 -params", SMALL)
    enjoy(capsys, *job, "-n 6 --video", tmp_path / "out.gif")
    with Image.open(tmp_path / "out.gif") as gif:
        first = gif.convert("RGB").tobytes()
        gif.seek(gif.n_frames - 1)
        assert (gif.size, gif.convert("RGB").tobytes() != first) == ((600, 400), True)


@pytest.mark.slow
def test_an_env_with_no_pictures_is_refused_before_training():
    (problem,) = check("--algo ppo_mask --env tests.toys:Doors --video").problems
    assert (problem.where, problem.code) == ("--video", "cannot-render")


@pytest.fixture
def offline_wandb(tmp_path, monkeypatch):
    pytest.importorskip("wandb")
    for name in ("WANDB_CACHE_DIR", "WANDB_CONFIG_DIR", "WANDB_DATA_DIR"):
        monkeypatch.setenv(name, str(tmp_path))
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")


@pytest.mark.slow
def test_tensorboard_and_wandb_get_the_same_metrics_the_config_and_the_videos(tmp_path, offline_wandb):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    job = "train.py --algo ppo_mask --env Taxi-v4 --env-kwargs max_episode_steps:5 -n 384 --eval-freq 256"
    done = run(job, "--video --track -params final_episodes:2", SMALL, "-tb", tmp_path / "tb", "-f", tmp_path)
    assert done.returncode == 0, done.stderr
    board = EventAccumulator(str(next((tmp_path / "tb").glob("*/*")))).Reload()
    assert board.Images("eval/video")[0].encoded_image_string.startswith(b"GIF")
    assert b'"n_steps": 32' in board.Tensors("config/text_summary")[0].tensor_proto.string_val[0]
    history, config = offline_run(next(tmp_path.rglob("*.wandb")))
    assert config["config"]["n_steps"] == 32
    assert list(tmp_path.glob("*/*/wandb/**/media/videos/**/*.mp4"))
    assert {"eval/mean_reward", "train/loss", "rollout/legal_share"} <= set(board.Tags()["scalars"])
    for tag in board.Tags()["scalars"]:
        theirs = [
            (row["global_step"], pytest.approx(row[tag], rel=1e-5, nan_ok=True))
            for row in history
            if tag in row
        ]
        assert [(event.step, event.value) for event in board.Scalars(tag)] == theirs


@pytest.mark.slow
def test_wandb_is_told_a_runs_name_and_that_it_failed(tmp_path, offline_wandb):
    job = "train.py --algo ppo_mask --env tests.toys:Faulty --vec-env dummy --env-kwargs fault:raise at:300"
    assert "saved in" in run(job, "--name frail --track -params", SMALL, "-f", tmp_path).stdout
    records = list(wandb_records(next(tmp_path.rglob("*.wandb"))))
    assert [record.exit.exit_code for record in records if record.HasField("exit")] == [1]
    assert {record.run.display_name for record in records if record.HasField("run")} == {"frail"}


@pytest.mark.slow
def test_a_missing_renderer_or_encoder_is_named(tmp_path, capsys, monkeypatch):
    job = "--env CartPole-v1 -f", tmp_path
    finish(*job, "-n 32 --eval-freq -1 -params", SMALL)
    monkeypatch.setitem(sys.modules, "pygame", None)
    for words in ([], ["--video", tmp_path / "out.mp4"]):
        with refused("cannot-render", "pip install pygame"):
            enjoy(capsys, *job, "-n 5", words)
    assert "pip install pygame" in text_of(check(*job, "--video").problems, "cannot-render")
    monkeypatch.setenv("IMAGEIO_FFMPEG_EXE", str(tmp_path / "ffmpeg"))
    assert "ffmpeg" in text_of(check(*job, "--video").problems, "missing-extra")


def offline_run(path):
    history, config = [], {}
    for record in wandb_records(path):
        items = record.history.item
        history.append({item.key or "/".join(item.nested_key): json.loads(item.value_json) for item in items})
        config |= {item.key: json.loads(item.value_json) for item in record.run.config.update}
    return history, config


def wandb_records(path):
    """A .wandb file is a LevelDB log of protocol buffers."""
    from wandb.proto.wandb_internal_pb2 import Record

    data, at, pending = path.read_bytes(), 7, b""
    while at + 7 <= len(data):
        if (room := -at % 32768) < 7:
            at += room
        size, kind = int.from_bytes(data[at + 4 : at + 6], "little"), data[at + 6]
        pending, at = pending + data[at + 7 : at + 7 + size], at + 7 + size
        if kind in (1, 4):
            yield Record.FromString(pending)
            pending = b""
