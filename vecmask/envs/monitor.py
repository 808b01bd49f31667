"""Episode statistics in the format of SB3's `Monitor`, which a worker cannot import without torch."""

from pathlib import Path
from types import SimpleNamespace
from typing import Any, SupportsFloat

import gymnasium as gym

from vecmask.envs.episode_log import EpisodeLog
from vecmask.envs.info_keys import set_aside
from vecmask.envs.wrappers import class_path, has_lives, layers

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
        self.rewards: list[float] = []
        self.total_steps = 0
        self._allow_early_resets = allow_early_resets
        self._reset_keywords, self._info_keywords = tuple(reset_keywords), tuple(info_keywords)
        self._reset_values: dict[str, Any] = {}
        self._cut_short: list[float] = []
        self.first_observation: Any = None
        self.ended: dict[str, Any] | None = None
        """The statistics of the episode that has ended since the last reset, if one has."""
        columns = *reset_keywords, *info_keywords
        self.episode_log = EpisodeLog(
            path, env.spec.id if env.spec else None, columns, append=not override_existing
        )
        self.t_start = self.episode_log.t_start

    def reset(self, **kwargs: Any) -> tuple[Any, dict[str, Any]]:
        if self.rewards and not self._allow_early_resets:
            raise RuntimeError("reset() came before the episode's end, and allow_early_resets is False.")
        self._cut_short, self.rewards = self.rewards, []
        self._reset_values = {key: kwargs.get(key) for key in self._reset_keywords}
        result = self.env.reset(**kwargs)
        self.first_observation, self.ended = result[0], None
        return result

    def step(self, action: Any) -> tuple[Any, SupportsFloat, bool, bool, dict[str, Any]]:
        obs, reward, terminated, truncated, info = self.env.step(action)
        self.rewards.append(float(reward))
        self.total_steps += 1
        if terminated or truncated:
            self.ended, self.rewards = self.record(self.rewards, info), []
            # A new dict: the env may hand out the same one at every step.
            info = set_aside(dict(info), "episode") | {"episode": self.ended}
        elif "episode" in info:
            info = set_aside(dict(info), "episode")
        return obs, reward, terminated, truncated, info

    def reset_by(
        self, outermost: gym.Env, last_info: dict[str, Any], **kwargs: Any
    ) -> tuple[Any, dict[str, Any]]:
        """Reset the whole stack after an episode's end that a wrapper above, a time limit say, decided on.

        The episode is counted in `last_info`, unless only a life was lost and the game goes on.
        """
        self._cut_short = []
        result = outermost.reset(**kwargs)
        if self.rewards and not self._cut_short and not has_lives(outermost):
            self._cut_short, self.rewards = self.rewards, []  # A wrapper has reset the env round this one.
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
        self._rewards: list[float] = []
        self._monitored_steps = 0

    def reset(self, **kwargs: Any) -> tuple[Any, dict[str, Any]]:
        result = self.env.reset(**kwargs)
        self._rewards, self._monitored_steps = [], self._monitor.total_steps
        self._monitor.ended = None
        return result

    def step(self, action: Any) -> tuple[Any, SupportsFloat, bool, bool, dict[str, Any]]:
        obs, reward, terminated, truncated, info = self.env.step(action)
        self._rewards.append(reward)  # type: ignore[arg-type]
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


def find_monitor(env: gym.Env) -> EpisodeMonitor | None:
    return next((layer for layer in layers(env) if isinstance(layer, EpisodeMonitor)), None)


def is_a(layer: gym.Env, path: str) -> bool:
    """`isinstance` by the class's path, so that a worker need not import the class to answer."""
    if path == SB3_MONITOR and isinstance(layer, EpisodeMonitor):
        return True
    return any(class_path(cls) == path for cls in type(layer).__mro__)


def is_monitored(env: gym.Env) -> bool:
    return any(is_a(layer, SB3_MONITOR) for layer in layers(env))


def game_goes_on(env: gym.Env, last_info: dict[str, Any]) -> bool:
    """Whether the end that came with this info was only that of a life."""
    return "episode" not in last_info and has_lives(env) and is_monitored(env)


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
