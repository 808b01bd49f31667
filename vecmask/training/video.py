"""Record the first env of a VecEnv in an MP4 or GIF file."""

import math
import os
import shutil
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from subprocess import PIPE
from typing import Any

import numpy as np
from stable_baselines3.common.vec_env.base_vec_env import VecEnv, VecEnvObs, VecEnvStepReturn, VecEnvWrapper

from vecmask.envs.infos import FINAL_FRAME
from vecmask.errors import ConfigError, Problem, SaveError, one_line, shown
from vecmask.run.files import replacing

_GIF = "-filter_complex split[a][b];[a]palettegen=stats_mode=single[p];[b][p]paletteuse=new=1 -f gif".split()
_MP4 = "-vf pad=ceil(iw/2)*2:ceil(ih/2)*2 -pix_fmt yuv420p -preset veryfast -f mp4".split()
_OPTIONS = {".mp4": _MP4, ".gif": _GIF}
NO_PICTURES = (
    "It must take render_mode='rgb_array', and its renderer must be installed: for most of Gymnasium's and "
    "PettingZoo's envs, pip install pygame. MuJoCo with no display needs MUJOCO_GL=egl or osmesa."
)


def needs_no_display() -> None:
    """Let envs draw with no screen. Call it before they are made, since they inherit the variables."""
    os.environ.setdefault("SDL_VIDEODRIVER", "dummy")
    os.environ.setdefault("SDL_AUDIODRIVER", "dummy")


def picture_of(venv: VecEnv) -> np.ndarray:
    """Return what the first env shows, as RGB bytes."""
    try:
        if venv.render_mode != "rgb_array":
            raise TypeError(f"its render_mode is {venv.render_mode}")
        return _as_rgb(venv.env_method("render", indices=0)[0])
    except Exception as error:
        what = f"the env gives no pictures: {getattr(error, 'cause', '') or one_line(error)}."
        raise ConfigError(Problem("--video", what, NO_PICTURES, code="cannot-render")) from error


def _as_rgb(picture: Any) -> np.ndarray:
    array = np.atleast_3d(picture)
    if np.ndim(picture) not in (2, 3) or array.shape[2] not in (1, 3, 4):
        raise TypeError(f"render() returned {shown(picture)}")
    if array.dtype.kind in "fb" and array.max() <= 1:
        array = array * 255
    return np.broadcast_to(array[..., :3], (*array.shape[:2], 3)).astype(np.uint8)


def _ffmpeg(*words: Any) -> list[str]:
    from imageio_ffmpeg import get_ffmpeg_exe

    return [get_ffmpeg_exe(), "-loglevel", "error", *map(str, words)]


def as_gif(video: Path) -> bytes:
    words = _ffmpeg("-f", "mp4", "-i", f"file:{video.resolve()}", *_GIF, "-")
    return subprocess.run(words, stdin=subprocess.DEVNULL, capture_output=True, check=True).stdout


class _VecCamera(VecEnvWrapper):
    """Frames go to the encoder as they come, so a long video takes no memory."""

    def __init__(self, venv: VecEnv, file: Path, episodes: float, frames: float) -> None:
        super().__init__(venv)
        self._file = file
        self._episodes_left = episodes
        self._frames_left = frames
        self._encoder: Any = None

    def reset(self) -> VecEnvObs:
        obs = self.venv.reset()
        self._shoot()
        return obs

    def step_wait(self) -> VecEnvStepReturn:
        result = self.venv.step_wait()
        info = result[-1][0]
        if info.get(FINAL_FRAME) is not None:
            self._shoot(info[FINAL_FRAME])
        if "episode" in info:
            self._episodes_left -= 1
        self._shoot()
        return result

    def _shoot(self, picture: Any = None) -> None:
        if min(self._episodes_left, self._frames_left) <= 0:
            return
        self._frames_left -= 1
        frame = picture_of(self.venv) if picture is None else _as_rgb(picture)
        if self._encoder is None:
            self._start(frame)
        height, width = map(min, frame.shape[:2], self._canvas.shape[:2])
        self._canvas[:] = 0
        self._canvas[:height, :width] = frame[:height, :width]
        with suppress(BrokenPipeError):  # `finish` says why.
            self._encoder.stdin.write(self._canvas.tobytes())

    def _start(self, frame: np.ndarray) -> None:
        self._canvas = np.zeros(frame.shape, np.uint8)
        rate = 30
        with suppress(AttributeError):
            rate = self.venv.get_attr("metadata", 0)[0].get("render_fps") or rate
        height, width = frame.shape[:2]
        source = "-f", "rawvideo", "-pix_fmt", "rgb24", "-s", f"{width}x{height}", "-r", rate, "-i", "-"
        words = _ffmpeg(*source, *_OPTIONS[self._file.suffix], self._file)
        # In a session of its own, so that Ctrl-C leaves it to finish the file.
        self._encoder = subprocess.Popen(words, stdin=PIPE, stderr=PIPE, start_new_session=True)

    def finish(self) -> str:
        """Wait for the encoder, and return what went wrong, if anything."""
        if self._encoder is None:
            return "there was no frame"
        complaint = self._encoder.communicate()[1].decode(errors="replace").strip()
        if self._encoder.returncode == 0:
            return ""
        return complaint or "the encoder failed"


@contextmanager
def filming(
    venv: VecEnv, path: Path | None, episodes: float = math.inf, frames: float = math.inf
) -> Iterator[VecEnv]:
    """Give a VecEnv to play on that records into `path`, or with no `path`, `venv` itself."""
    if path is None:
        yield venv
        return
    with tempfile.TemporaryDirectory() as folder:
        clip = Path(folder, f"clip{path.suffix.lower()}")
        camera = _VecCamera(venv, clip, episodes, frames)
        try:
            yield camera
        finally:
            complaint = camera.finish()
        if complaint:
            raise SaveError(f"{path} could not be made: {complaint}")
        with clip.open("rb") as source, replacing(path) as file:
            shutil.copyfileobj(source, file)
