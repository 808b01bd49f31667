"""Play a model on a VecEnv, with its masks, and count what happens."""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import VecEnv, VecMonitor, is_vecenv_wrapped, unwrap_vec_normalize

from vecmask.algos.acting import Actor
from vecmask.backends.base import NO_TRANSITION
from vecmask.errors import ConfigError, Problem
from vecmask.masks.layout import MaskLayout
from vecmask.vec.backends import MaskedDummyVecEnv
from vecmask.vec.masker import mask_getter

MAX_EPISODE_STEPS = 100_000
"""In an env with no time limit, a greedy policy can go round in circles for ever."""


@dataclass(frozen=True)
class Episode:
    env_index: int
    reward: float
    length: int
    success: bool | None = None
    cut_off: bool = False
    seat: str | None = None
    outcome: str | None = None
    """In a turn-based game: "win", "draw" or "loss"."""


@dataclass
class Evaluation:
    """`illegal_actions` counts the actions that the env's mask forbade, so it is 0 where there is no mask."""

    episodes: list[Episode] = field(default_factory=list)
    illegal_actions: int = 0

    @property
    def returns(self) -> np.ndarray:
        return np.array([episode.reward for episode in self.episodes], dtype=float)

    @property
    def lengths(self) -> np.ndarray:
        return np.array([episode.length for episode in self.episodes], dtype=int)

    @property
    def successes(self) -> list[bool]:
        return [episode.success for episode in self.episodes if episode.success is not None]

    @property
    def by_seat(self) -> dict[str, dict[str, int]]:
        """The wins, draws and losses of a turn-based game."""
        counts = Counter((episode.seat, episode.outcome) for episode in self.episodes)
        names = {"wins": "win", "draws": "draw", "losses": "loss"}
        seats = sorted(
            {seat for seat, outcome in counts if isinstance(seat, str) and outcome in names.values()}
        )
        return {seat: {name: counts[seat, outcome] for name, outcome in names.items()} for seat in seats}

    @property
    def mean_reward(self) -> float:
        return float(self.returns.mean()) if self.episodes else float("nan")

    @property
    def std_reward(self) -> float:
        return float(self.returns.std()) if self.episodes else float("nan")


def evaluate(
    model: Any,
    venv: Any,
    n_episodes: int,
    deterministic: bool = True,
    *,
    on_step: Callable[[Evaluation], None] | None = None,
) -> Evaluation:
    """Play `n_episodes`, with masks if the model takes them.

    Each env plays a fixed share. Taking the first episodes to finish would favour the short ones.
    Returns are a monitor's where there is one, and never normalised.
    """
    if n_episodes < 1:
        raise ConfigError(Problem("n_episodes", f"{n_episodes} is not above 0.", "Raise it."))
    if not isinstance(venv, VecEnv):
        env = venv
        venv = MaskedDummyVecEnv([lambda: env])
    n_envs = venv.num_envs // _slots_per_env(venv)
    owed = np.array([len(range(index, n_episodes, n_envs)) for index in range(n_envs)])
    evaluation = Evaluation()
    for episodes, illegal in play(Actor(model, deterministic), venv):
        evaluation.illegal_actions += sum(1 for index in illegal if owed[index])
        for episode in episodes:
            if owed[episode.env_index]:
                owed[episode.env_index] -= 1
                evaluation.episodes.append(episode)
        if on_step is not None:
            on_step(evaluation)
        if len(evaluation.episodes) == n_episodes:
            break
    return evaluation


def _slots_per_env(venv: VecEnv) -> int:
    """Where agents share a policy, an env's first slot stands for its episode."""
    return getattr(venv.unwrapped, "slots_per_env", 1)


def play(actor: Actor, venv: VecEnv) -> Iterator[tuple[list[Episode], list[int]]]:
    """Step for ever. Each step yields the episodes that ended, and the envs that got an illegal action."""
    normalizer, slots = unwrap_vec_normalize(venv), _slots_per_env(venv)
    n_envs = venv.num_envs // slots
    while True:
        obs, starts = venv.reset(), np.ones(venv.num_envs, dtype=bool)
        monitored = is_vecenv_wrapped(venv, VecMonitor) or all(venv.env_is_wrapped(Monitor))
        get_masks = mask_getter(venv)
        layout = MaskLayout(venv.action_space) if get_masks else None
        returns, began, step, deadline = np.zeros(n_envs), [0] * n_envs, 0, MAX_EPISODE_STEPS
        while step < deadline:
            masks: Any = get_masks() if get_masks else None
            actions = actor.act(obs, masks, starts)
            illegal = ((~layout.allows(masks, actions)).nonzero()[0] // slots).tolist() if layout else []
            obs, rewards, starts, infos = venv.step(actions)
            returns += (normalizer.get_original_reward() if normalizer else rewards)[::slots]
            step += 1
            episodes = []
            for index in starts[::slots].nonzero()[0].tolist():
                info = infos[index * slots]
                if info.get(NO_TRANSITION) and "episode" not in info:
                    pass  # Its worker was rebuilt, say. The next episode stands in for this one.
                elif monitored and "episode" not in info:
                    continue  # A lost life, in a game that goes on.
                else:
                    score = info["episode"] if monitored else {"r": returns[index], "l": step - began[index]}
                    success = None if info.get("is_success") is None else bool(info["is_success"])
                    game = {key: info[key] for key in ("seat", "outcome") if isinstance(info.get(key), str)}
                    episodes.append(
                        Episode(index, float(score["r"]), int(score["l"]), success, False, **game)
                    )
                returns[index], began[index] = 0.0, step
                deadline = min(began) + MAX_EPISODE_STEPS
            yield episodes, illegal
            if starts.all() and all(NO_TRANSITION in info for info in infos):
                break  # Every env is waiting to be reset, as EnvPool's do without autoreset.
        else:
            stuck = [index for index, start in enumerate(began) if start == min(began)]
            yield (
                [Episode(index, float(returns[index]), MAX_EPISODE_STEPS, cut_off=True) for index in stuck],
                [],
            )
