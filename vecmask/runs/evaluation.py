"""Play a model on a VecEnv, with its masks, and count what happens."""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

import gymnasium as gym
import numpy as np
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import VecEnv, VecMonitor, is_vecenv_wrapped, unwrap_vec_normalize

from vecmask.algos.acting import Actor, Player
from vecmask.envs.info_keys import GAME_RESULT, NO_TRANSITION
from vecmask.errors import ConfigError, Problem
from vecmask.masks.layout import MaskLayout
from vecmask.vec.backends import MaskedDummyVecEnv
from vecmask.vec.masker import mask_getter

MAX_EPISODE_STEPS = 100_000
"""In an env with no time limit, a greedy policy can go round in circles for ever."""


@dataclass(frozen=True)
class Episode:
    """One episode of an `Evaluation`.

    :param env_index: the env that played it
    :param reward: its return, never normalised
    :param length: its steps
    :param success: its last `info["is_success"]`, if any
    :param cut_off: whether it was stopped at `MAX_EPISODE_STEPS`
    :param seat: the agent that was played, in a turn-based game
    :param outcome: "win", "draw" or "loss", in such a game

    Example::

        model = vecmask.PPO("MlpPolicy", "CartPole-v1")
        print(vecmask.evaluate(model, model.env, 1).episodes[0].length)
    """

    env_index: int
    reward: float
    length: int
    success: bool | None = None
    cut_off: bool = False
    seat: str | None = None
    outcome: str | None = None


@dataclass
class Evaluation:
    """The result of `evaluate`, with summaries such as `mean_reward`, `returns` and `by_seat`.

    :param episodes: in the order in which they ended
    :param illegal_actions: how many actions the env's mask forbade; 0 where there is no mask

    Example::

        model = vecmask.PPO("MlpPolicy", "CartPole-v1")
        print(vecmask.evaluate(model, model.env, 3).returns)
    """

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
        """One for each episode, or none if no episode had `is_success`. Many envs set it only on a win."""
        is_reported = any(episode.success is not None for episode in self.episodes)
        return [bool(episode.success) for episode in self.episodes] if is_reported else []

    @property
    def by_seat(self) -> dict[str, dict[str, int]]:
        """The wins, draws and losses of a turn-based game."""
        counts = Counter((episode.seat, episode.outcome) for episode in self.episodes)
        names = {"wins": "win", "draws": "draw", "losses": "loss"}
        seats = sorted({seat for seat, outcome in counts if seat is not None and outcome in names.values()})
        return {seat: {name: counts[seat, outcome] for name, outcome in names.items()} for seat in seats}

    @property
    def mean_reward(self) -> float:
        return float(self.returns.mean()) if self.episodes else float("nan")

    @property
    def std_reward(self) -> float:
        return float(self.returns.std()) if self.episodes else float("nan")


def evaluate(
    model: Player,
    venv: VecEnv | gym.Env,
    n_episodes: int,
    deterministic: bool = True,
    *,
    on_step: Callable[[Evaluation], None] | None = None,
) -> Evaluation:
    """Play `n_episodes`, with masks if the model takes them, and return an `Evaluation`.

    Each env plays a fixed share. Taking the first episodes to finish would favour the short ones.
    Returns are a monitor's where there is one, and never normalised.

    :param model: anything with SB3's `predict`; a class of your own asks for masks with `takes_masks = True`
    :param venv: a `VecEnv` or one env, which is reset first
    :param n_episodes: over all the envs
    :param deterministic: take the likeliest action, not a sample
    :param on_step: called after each step with the result so far

    Example::

        model = vecmask.MaskablePPO("MlpPolicy", gym.make("Taxi-v4"))
        print(vecmask.evaluate(model, gym.make("Taxi-v4"), n_episodes=2).mean_reward)
    """
    if n_episodes < 1:
        raise ConfigError(Problem("n_episodes", f"{n_episodes} is not above 0.", "Raise it."))
    if not isinstance(venv, VecEnv):
        env = venv
        venv = MaskedDummyVecEnv([lambda: env])
    n_envs = venv.num_envs // _slots_per_env(venv)
    remaining = np.array([len(range(index, n_episodes, n_envs)) for index in range(n_envs)])
    evaluation = Evaluation()
    for episodes, illegal in play(Actor(model, deterministic), venv):
        evaluation.illegal_actions += sum(1 for index in illegal if remaining[index])
        for episode in episodes:
            if remaining[episode.env_index]:
                remaining[episode.env_index] -= 1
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
    vec_normalize, slots = unwrap_vec_normalize(venv), _slots_per_env(venv)
    n_envs = venv.num_envs // slots
    while True:
        obs, starts = venv.reset(), np.ones(venv.num_envs, dtype=bool)
        monitored = is_vecenv_wrapped(venv, VecMonitor) or all(venv.env_is_wrapped(Monitor))
        get_masks = mask_getter(venv)
        layout = MaskLayout(venv.action_space) if get_masks else None
        returns, began, step, deadline = np.zeros(n_envs), [0] * n_envs, 0, MAX_EPISODE_STEPS
        while step < deadline:
            masks = get_masks() if get_masks else None
            actions = actor.act(obs, masks, starts)
            illegal = []
            if layout and masks is not None:
                illegal = ((~layout.allows(masks, actions)).nonzero()[0] // slots).tolist()
            obs, rewards, starts, infos = venv.step(actions)
            returns += (vec_normalize.get_original_reward() if vec_normalize else rewards)[::slots]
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
                    game = info.get(GAME_RESULT, {})
                    reward, length = float(score["r"]), int(score["l"])
                    episodes.append(Episode(index, reward, length, success, False, **game))
                returns[index], began[index] = 0.0, step
                deadline = min(began) + MAX_EPISODE_STEPS
            yield episodes, illegal
            if starts.all() and all(NO_TRANSITION in info for info in infos):
                break  # Every env is waiting to be reset, as EnvPool's do without autoreset.
        else:
            stuck = [index for index, start in enumerate(began) if start == min(began)]
            yield [Episode(i, float(returns[i]), MAX_EPISODE_STEPS, cut_off=True) for i in stuck], []
