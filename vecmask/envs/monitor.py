"""Finished episodes: the wrappers that count them, and the `monitor.csv` files that list them.

The statistics and the files are those of SB3's `Monitor`, which a worker cannot import without torch.
"""

import csv
import json
import os
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import IO, Any, SupportsFloat

import gymnasium as gym

from vecmask.envs.infos import FINAL_FRAME, set_aside
from vecmask.envs.wrappers import has_lives, is_a, layers
from vecmask.errors import saving

SB3_MONITOR = "stable_baselines3.common.monitor.Monitor"

_MOST_OPEN_FILES = 128
"""In a process that has more, a log is opened for each row. The usual limits are 256 and 1,024."""

_STANDARD_COLUMNS = ("r", "l", "t")


class EpisodeMonitor(gym.Wrapper):
    """Puts `info["episode"]` on an episode's last step, and a row in a `monitor.csv` file.

    It takes the keyword arguments of SB3's `Monitor`, and answers the same `get_episode_*` calls.
    """

    stands_for = SB3_MONITOR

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
        self.rewards: list[float] = []
        self.total_steps = 0
        self.first_observation: Any = None
        self.ended: dict[str, Any] | None = None
        """The statistics of the episode that has ended since the last reset, if one has."""
        self._allow_early_resets = allow_early_resets
        self._reset_keywords = tuple(reset_keywords)
        self._info_keywords = tuple(info_keywords)
        self._reset_values: dict[str, Any] = {}
        self._cut_short: list[float] = []
        """The rewards of the episode that the last reset broke off."""
        env_id = env.spec.id if env.spec else None
        columns = (*reset_keywords, *info_keywords)
        self.episode_log = EpisodeLog(path, env_id, columns, append=not override_existing)
        self.t_start = self.episode_log.t_start

    def reset(self, **kwargs: Any) -> tuple[Any, dict[str, Any]]:
        if self.rewards and not self._allow_early_resets:
            raise RuntimeError("reset() came before the episode's end, and allow_early_resets is False.")
        self._cut_short = self.rewards
        self.rewards = []
        self._reset_values = {key: kwargs.get(key) for key in self._reset_keywords}
        result = self.env.reset(**kwargs)
        self.first_observation = result[0]
        self.ended = None
        return result

    def step(self, action: Any) -> tuple[Any, SupportsFloat, bool, bool, dict[str, Any]]:
        obs, reward, terminated, truncated, info = self.env.step(action)
        self.rewards.append(float(reward))
        self.total_steps += 1
        if terminated or truncated:
            info = self.end_episode(info)
        elif "episode" in info:
            info = set_aside(dict(info), "episode")
        return obs, reward, terminated, truncated, info

    def end_episode(self, last_info: dict[str, Any], may_lack_keys: bool = False) -> dict[str, Any]:
        """Count the episode that is under way as ended, and return its last info with the statistics."""
        values = dict(last_info)
        if may_lack_keys:
            values.setdefault("is_success", False)  # An episode at a dead end has not been won.
        self.ended = self.record(self.rewards, values, may_lack_keys)
        self.rewards = []
        # A new dict: the env may hand out the same one at every step.
        return set_aside(dict(last_info), "episode") | {"episode": self.ended}

    def reset_by(
        self, outermost: gym.Env, last_info: dict[str, Any], **kwargs: Any
    ) -> tuple[Any, dict[str, Any]]:
        """Reset the whole stack after an episode's end that a wrapper above, a time limit say, decided on.

        The episode is counted in `last_info`, unless only a life was lost and the game goes on.
        """
        self._cut_short = []
        result = outermost.reset(**kwargs)
        if self.rewards and not self._cut_short and not has_lives(outermost):
            # A wrapper has reset the env round this one.
            self._cut_short = self.rewards
            self.rewards = []
        if self._cut_short:
            last_info["episode"] = self.record(self._cut_short, last_info, may_lack_keys=True)
        return result

    def record(
        self, rewards: list[float], info: dict[str, Any], may_lack_keys: bool = False
    ) -> dict[str, Any]:
        """Log an episode, and return its statistics.

        :param may_lack_keys: the env did not end it, and so need not have given the `info_keywords`
        """
        if may_lack_keys:
            info = dict.fromkeys(self._info_keywords) | info
        return self.episode_log.record(sum(rewards), len(rewards), info | self._reset_values)

    def close(self) -> None:
        self.episode_log.close()
        super().close()

    def get_total_steps(self) -> int:
        return self.total_steps

    def get_episode_rewards(self) -> list[float]:
        return [total for total, _, _ in self.episode_log.episodes()]

    def get_episode_lengths(self) -> list[int]:
        return [length for _, length, _ in self.episode_log.episodes()]

    def get_episode_times(self) -> list[float]:
        return [elapsed for _, _, elapsed in self.episode_log.episodes()]


class EpisodeRelay(gym.Wrapper):
    """Goes above the user's wrappers, so that each episode's end has its statistics whatever they do.

    A wrapper may return an info of its own, or step `self.unwrapped`, which the monitor never sees. The
    rewards that come out on top then stand in for the env's.
    """

    def __init__(self, env: gym.Env, monitor: EpisodeMonitor) -> None:
        super().__init__(env)
        self._monitor = monitor
        self._rewards: list[SupportsFloat] = []
        self._monitored_steps = 0

    def reset(self, **kwargs: Any) -> tuple[Any, dict[str, Any]]:
        result = self.env.reset(**kwargs)
        self._rewards = []
        self._monitored_steps = self._monitor.total_steps
        self._monitor.ended = None
        return result

    def step(self, action: Any) -> tuple[Any, SupportsFloat, bool, bool, dict[str, Any]]:
        obs, reward, terminated, truncated, info = self.env.step(action)
        self._rewards.append(reward)
        if (terminated or truncated) and "episode" not in info:
            monitor = self._monitor
            if monitor.ended is not None:
                info = {**info, "episode": monitor.ended}
            elif monitor.total_steps == self._monitored_steps and not has_lives(self):
                rewards = [float(reward) for reward in self._rewards]
                info = {**info, "episode": monitor.record(rewards, dict(info), may_lack_keys=True)}
        return obs, reward, terminated, truncated, info


def relayed(env: gym.Env, monitor: EpisodeMonitor) -> gym.Env:
    """Return the env under an `EpisodeRelay`, if a wrapper above the monitor has a step of its own."""
    passes_all_on = (gym.Wrapper, gym.ObservationWrapper, gym.RewardWrapper, gym.ActionWrapper)
    for layer in layers(env):
        if layer is monitor:
            return env
        if all(type(layer).step is not cls.step for cls in passes_all_on):
            break
    return EpisodeRelay(env, monitor)


class RecordFinalFrame(gym.Wrapper):
    """Puts an episode's last picture in its info, before the automatic reset wipes it out."""

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        obs, reward, terminated, truncated, info = self.env.step(action)
        if terminated or truncated:
            info = {**info, FINAL_FRAME: self.env.render()}
        return obs, reward, terminated, truncated, info


def find_monitor(env: gym.Env) -> EpisodeMonitor | None:
    for layer in layers(env):
        if isinstance(layer, EpisodeMonitor):
            return layer
    return None


def is_monitored(env: gym.Env) -> bool:
    """Return whether the env has a monitor, ours or SB3's."""
    return any(is_a(layer, SB3_MONITOR) for layer in layers(env))


def off_the_books(monitor: Any) -> dict[str, Any]:
    """Return attributes with which a monitor, ours or SB3's, goes on with its episode and logs nothing."""
    attributes = vars(monitor) | {"rewards": [sum(monitor.rewards)]}
    if isinstance(monitor, EpisodeMonitor):
        unfiled = EpisodeLog(None, None)
        return attributes | {"episode_log": unfiled, "first_observation": None, "_allow_early_resets": True}
    books: dict[str, Any] = {"episode_returns": [], "episode_lengths": [], "episode_times": []}
    return attributes | books | {"results_writer": None, "allow_early_resets": True}


def game_goes_on(env: gym.Env, last_info: dict[str, Any]) -> bool:
    """Return whether the end that came with this info was only that of a life."""
    return "episode" not in last_info and has_lives(env) and is_monitored(env)


def record_early_end(env: gym.Env, info: dict[str, Any]) -> dict[str, Any]:
    """Have the env's monitors, ours or SB3's, count an episode that was ended from outside.

    Returns `info` with the episode's statistics.
    """
    monitors: list[Any] = [layer for layer in layers(env) if is_a(layer, SB3_MONITOR)]
    for monitor in reversed(monitors):
        if not monitor.rewards:
            continue
        if isinstance(monitor, EpisodeMonitor):
            info = monitor.end_episode(info, may_lack_keys=True)
        else:
            info = {**info, "episode": _end_sb3_episode(monitor, info)}
    return info


def _end_sb3_episode(monitor: Any, last_info: dict[str, Any]) -> dict[str, Any]:
    """Enter an episode in the books of SB3's `Monitor`, which has no call for that."""
    total = sum(monitor.rewards)
    length = len(monitor.rewards)
    elapsed = time.time() - monitor.t_start
    monitor.episode_returns.append(total)
    monitor.episode_lengths.append(length)
    monitor.episode_times.append(elapsed)
    monitor.needs_reset = True
    keywords = {key: last_info.get(key) for key in monitor.info_keywords}
    episode = {"r": round(total, 6), "l": length, "t": round(elapsed, 6)}
    episode |= keywords | monitor.current_reset_info
    if monitor.results_writer is not None:
        monitor.results_writer.write_row(episode)
    return episode


# The files


def monitor_file(folder: Path | None, rank: int) -> Path | None:
    if folder is None:
        return None
    return folder / f"{rank}.monitor.csv"


class EpisodeLog:
    """One env's finished episodes, in a file or else in memory.

    :param columns: those after r, l and t. One that is itself called r, l or t is written as `env/r`.
    """

    def __init__(
        self, path: Path | None, env_id: str | None, columns: Sequence[str] = (), append: bool = True
    ) -> None:
        self.t_start = time.time()
        self.env_id = env_id
        self.columns = tuple(columns)
        self.unsent: list[dict[str, Any]] | None = None
        """Where the file is on another machine, the rows that it has yet to get."""
        self._keys_by_heading = {f"env/{key}" if key in _STANDARD_COLUMNS else key: key for key in columns}
        self._unfiled: list[tuple[float, int, float]] = []
        self._file: IO[str] | None = None
        if path is not None:
            with saving(path):
                self._open(path, append)

    def _open(self, path: Path, append: bool) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        self._file = path.open("a+" if append else "w", buffering=1, encoding="utf-8", newline="")
        self._rows = csv.writer(self._file, lineterminator="\n")
        if self._file.tell() == 0:
            self._file.write(f"#{json.dumps({'t_start': self.t_start, 'env_id': str(self.env_id)})}\n")
            self._rows.writerow([*_STANDARD_COLUMNS, *self._keys_by_heading])
        else:
            self._file.seek(0)
            self.t_start = json.loads(self._file.readline()[1:])["t_start"]
            self._file.seek(0, os.SEEK_END)
        self._path = path.absolute()
        if self._file.fileno() > _MOST_OPEN_FILES:
            self._file.close()

    def record(self, total: float, length: int, values: dict[str, Any]) -> dict[str, Any]:
        """Log an episode, and return what goes in `info["episode"]`. `values` has each of the `columns`."""
        elapsed = time.time() - self.t_start
        episode = {"r": total, "l": length, "t": round(elapsed, 6)}
        values = {"is_success": False} | values  # Some envs set it only on a win.
        for heading, key in self._keys_by_heading.items():
            episode[heading] = values[key]
        if self._file is None:
            self._unfiled.append((total, length, elapsed))
        else:
            self.write(episode)
        if self.unsent is not None:
            self.unsent.append(episode.copy())
        return episode

    def write(self, episode: dict[str, Any]) -> None:
        assert self._file is not None
        with saving(self._path):
            if self._file.closed:
                with self._path.open("a", encoding="utf-8", newline="") as file:
                    csv.writer(file, lineterminator="\n").writerow(episode.values())
            else:
                self._rows.writerow(episode.values())

    def episodes(self) -> list[tuple[float, int, float]]:
        """Return each episode's reward, length and time.

        They are read back from the file where there is one, so that a run of days holds no list of them.
        """
        if self._file is None:
            return self._unfiled
        with self._path.open(encoding="utf-8", newline="") as file:
            rows = list(csv.reader(file))[2:]
        return [(float(row[0]), int(row[1]), float(row[2])) for row in rows]

    def close(self) -> None:
        if self._file is not None:
            with suppress(OSError):  # All that can be unwritten is the row whose failure has been raised.
                self._file.close()


class FollowedLines:
    """How much of each monitor file is about steps that the trainer has seen, while the envs run ahead.

    Make it while they stand still, and count in `episodes` each env's episodes that are seen to end.
    """

    def __init__(self, folder: Path | None, n_envs: int) -> None:
        self.episodes = [0] * n_envs
        self._starts: dict[Path, tuple[int, int]] = {}
        """For each file, its env and the size that it had at first."""
        for rank in range(n_envs):
            file = monitor_file(folder, rank)
            if file is not None:
                with suppress(OSError):
                    self._starts[file] = rank, file.stat().st_size

    def of(self, file: Path) -> bytes:
        """Return the file's content, up to the last episode that has been seen."""
        content = file.read_bytes()
        if file not in self._starts:
            return content
        rank, size = self._starts[file]
        unseen = content[size:].split(b"\n", self.episodes[rank])[-1]
        return content.removesuffix(unseen)

    def drop_the_rest(self) -> None:
        """Cut the unseen episodes off each file. Call it once the envs have been closed."""
        for file in self._starts:
            with suppress(OSError):  # A row too many is no reason to fail.
                os.truncate(file, len(self.of(file)))
