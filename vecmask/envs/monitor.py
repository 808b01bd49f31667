"""Episode statistics in the format of SB3's `Monitor`, which a worker cannot import without torch."""

import csv
import json
import time
from pathlib import Path
from types import SimpleNamespace
from typing import IO, Any, SupportsFloat

import gymnasium as gym

from vecmask.masks.sources import layers

SB3_MONITOR = "stable_baselines3.common.monitor.Monitor"


class EpisodeMonitor(gym.Wrapper):
    """Puts `info["episode"]` on an episode's last step, and a row in a `monitor.csv` file.

    It takes the keyword arguments of SB3's `Monitor`, and answers the same `get_episode_*` calls.
    """

    def __init__(
        self,
        env: gym.Env,
        path: Path | None = None,
        allow_early_resets: bool = True,
        reset_keywords: tuple[str, ...] = (),
        info_keywords: tuple[str, ...] = (),
        override_existing: bool = True,
    ) -> None:
        super().__init__(env)
        self.t_start = time.time()
        self.rewards: list[float] = []
        self.total_steps = 0
        self._unfiled: list[tuple[float, int, float]] = []
        self._allow_early_resets = allow_early_resets
        self._reset_keywords, self._info_keywords = tuple(reset_keywords), tuple(info_keywords)
        self._reset_values: dict[str, Any] = {}
        self._cut_short: list[float] = []
        self._file: IO[str] | None = None
        if path is not None:
            self._open(path, "w" if override_existing else "a+")

    def _open(self, path: Path, mode: str) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        self._file = path.open(mode, buffering=1, encoding="utf-8", newline="")
        self._rows = csv.writer(self._file, lineterminator="\n")
        if self._file.tell() == 0:
            header = {"t_start": self.t_start, "env_id": str(self.env.spec.id if self.env.spec else None)}
            columns = ",".join(["r", "l", "t", *self._reset_keywords, *self._info_keywords])
            self._file.write(f"#{json.dumps(header)}\n{columns}\n")
        else:
            self._file.seek(0)
            self.t_start = json.loads(self._file.readline()[1:])["t_start"]
            self._file.seek(0, 2)

    def reset(self, **kwargs: Any) -> tuple[Any, dict[str, Any]]:
        if self.rewards and not self._allow_early_resets:
            raise RuntimeError("reset() came before the episode's end, and allow_early_resets is False.")
        self._cut_short, self.rewards = self.rewards, []
        self._reset_values = {key: kwargs.get(key) for key in self._reset_keywords}
        return self.env.reset(**kwargs)

    def step(self, action: Any) -> tuple[Any, SupportsFloat, bool, bool, dict[str, Any]]:
        obs, reward, terminated, truncated, info = self.env.step(action)
        self.rewards.append(float(reward))
        self.total_steps += 1
        if terminated or truncated:
            # A new dict: the env may hand out the same one at every step.
            info = {**info, "episode": self._record(self.rewards, info)}
            self.rewards = []
        return obs, reward, terminated, truncated, info

    def reset_by(self, outermost: gym.Env, last_info: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        """Reset the whole stack after an episode's end that a wrapper above, a time limit say, decided on.

        If the reset gets here, the episode is counted in `last_info`. After a lost Atari life it does not.
        """
        self._cut_short = []
        result = outermost.reset()
        if self._cut_short:
            last_info["episode"] = self._record(
                self._cut_short, dict.fromkeys(self._info_keywords) | last_info
            )
        return result

    def _record(self, rewards: list[float], info: dict[str, Any]) -> dict[str, Any]:
        total, length, elapsed = sum(rewards), len(rewards), time.time() - self.t_start
        episode = {"r": round(total, 6), "l": length, "t": round(elapsed, 6), **self._reset_values}
        episode.update((key, info[key]) for key in self._info_keywords)
        if self._file is not None:
            self._rows.writerow(episode.values())
        else:
            self._unfiled.append((total, length, elapsed))
        return episode

    @property
    def _episodes(self) -> list[tuple[float, int, float]]:
        """Read back from the file where there is one, so that a run of days holds no list of them."""
        if self._file is None:
            return self._unfiled
        with Path(self._file.name).open(encoding="utf-8", newline="") as file:
            return [(float(row[0]), int(row[1]), float(row[2])) for row in list(csv.reader(file))[2:]]

    def close(self) -> None:
        if self._file is not None:
            self._file.close()
        super().close()

    def get_total_steps(self) -> int:
        return self.total_steps

    def get_episode_rewards(self) -> list[float]:
        return [total for total, _, _ in self._episodes]

    def get_episode_lengths(self) -> list[int]:
        return [length for _, length, _ in self._episodes]

    def get_episode_times(self) -> list[float]:
        return [elapsed for _, _, elapsed in self._episodes]


def find_monitor(env: gym.Env) -> EpisodeMonitor | None:
    return next((layer for layer in layers(env) if isinstance(layer, EpisodeMonitor)), None)


def class_path(cls: type) -> str:
    # multiprocessing imports the user's script under another name.
    return f"{cls.__module__.replace('__mp_main__', '__main__')}.{cls.__qualname__}"


def is_a(layer: gym.Env, path: str) -> bool:
    """`isinstance` by the class's path, so that a worker need not import the class to answer."""
    if path == SB3_MONITOR and isinstance(layer, EpisodeMonitor):
        return True
    return any(class_path(cls) == path for cls in type(layer).__mro__)


def record_early_end(env: gym.Env, info: dict[str, Any]) -> dict[str, Any]:
    """Have the env's monitors, ours or SB3's, count an episode that was ended from outside.

    Neither has a call for that, so each is shown its last step again, this time as the final one.
    Returns `info` with the episode's statistics.
    """
    monitors: list[Any] = [layer for layer in layers(env) if is_a(layer, SB3_MONITOR)]
    for monitor in reversed(monitors):
        if monitor.rewards:
            last_step = (None, monitor.rewards.pop(), True, False, dict(info))
            monitor.total_steps -= 1
            inner, monitor.env = monitor.env, SimpleNamespace(step=lambda action, result=last_step: result)
            try:
                info = monitor.step(None)[-1]
            finally:
                monitor.env = inner
    return info
