"""`vecmask.evaluate`: score a player, live or saved, on an env that the caller has made."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.vec_env import VecEnv, VecNormalize

from vecmask.algos.agent import Agent
from vecmask.algos.base import Learner
from vecmask.envs.monitor import EpisodeMonitor, is_monitored
from vecmask.envs.rules import RANDOM
from vecmask.errors import ConfigError, Problem, did_you_mean
from vecmask.evaluation.instances import Instances
from vecmask.evaluation.players import Player
from vecmask.evaluation.playing import play_episodes
from vecmask.evaluation.results import Evaluation
from vecmask.run.loading import agent_of, load
from vecmask.vec.backends import MaskedDummyVecEnv
from vecmask.vec.normalize import normalizers_in

_OF_OBSERVATIONS = ("obs_rms", "norm_obs", "norm_obs_keys", "clip_obs", "epsilon")
"""The attributes of a `VecNormalize` that decide what a model sees."""


def evaluate(
    model: Player | os.PathLike[str],
    venv: VecEnv | gym.Env,
    n_episodes: int,
    deterministic: bool = True,
    *,
    seed: int | None = None,
    metrics: Sequence[str] = (),
    options: Sequence[Mapping[str, Any]] = (),
    on_step: Callable[[Evaluation], None] | None = None,
) -> Evaluation:
    """Play `n_episodes` under the env's masks, and return an `Evaluation`.

    Each env plays a fixed share. Taking the first episodes to finish would favour the short ones.
    Returns are a monitor's where there is one, and never normalised. A live model sees observations as its
    own `VecNormalize` scales them, and no statistics are changed.

    :param model: the player: anything with SB3's `predict`; a `Run`, its folder or a model's file, which
        `load` opens; "random"; or a rule `fn(obs, mask)`, which gets the env too if it has a parameter named
        `env`. A class of your own asks for masks with `takes_masks = True`.
    :param venv: a `VecEnv` or one env, which is reset first. An `Agent` or a saved model normalises and
        stacks frames itself, so its env needs only the run's `env_wrapper`.
    :param n_episodes: over all the envs
    :param deterministic: a model takes the likeliest action, not a sample
    :param seed: with it, episode i is the same instance for any player and any number of envs, and that of
        `vecmask evaluate --seed`
    :param metrics: keys of the info at an episode's end
    :param options: your own instances: episode i is reset with number i of these
    :param on_step: called after each step with the result so far

    Example::

        model = vecmask.MaskablePPO("MlpPolicy", gym.make("Taxi-v4"))
        for player in (model, "random", lambda obs, mask: mask.argmax()):
            print(vecmask.evaluate(player, gym.make("Taxi-v4"), n_episodes=2, seed=0).mean_reward)
    """
    if isinstance(model, Learner) and venv is model.env:
        venv = model.get_env() or venv  # Its `predict` speaks in the env's own spaces.
    if n_episodes < 1:
        raise ConfigError(Problem("n_episodes", f"{n_episodes} is not above 0.", "Raise it."))
    if seed is not None and seed < 0:
        raise ConfigError(Problem("seed", f"{seed} is below 0.", "Raise it, or leave it out."))
    if isinstance(venv, gym.Env):
        env = venv if is_monitored(venv) else EpisodeMonitor(venv)  # It adds the rewards up in float64.
        venv = MaskedDummyVecEnv([lambda: env])
    elif not isinstance(venv, VecEnv):  # One of the old gym's, say.
        other = venv
        venv = MaskedDummyVecEnv([lambda: other])
    player = _opened(model)
    _check_normalised_once(player, venv)
    trained_under = normalizers_in(player.env) if isinstance(player, BaseAlgorithm) else []
    if any(layer.norm_obs for layer in trained_under) and not normalizers_in(venv):
        player, trained_under = agent_of(player), []  # type: ignore[arg-type]
    names = [metrics] if isinstance(metrics, str) else metrics
    episodes = n_episodes if seed is None and not options else Instances(n_episodes, seed or 0, options)
    with _statistics_fixed(normalizers_in(venv), trained_under):
        result = play_episodes(player, venv, episodes, deterministic, names, on_step)
    if absent := [name for name, values in result.metrics.items() if np.isnan(values).all()]:
        what = f"no episode ended with a number under {absent[0]!r} in its info."
        raise ConfigError(Problem("metrics", what, "Put it in the info of the last step."))
    return result


@contextmanager
def _statistics_fixed(layers: list[VecNormalize], trained_under: list[VecNormalize]) -> Iterator[None]:
    """Inside this block the layers learn nothing, and scale observations as the model's own do."""
    before = [dict(vars(layer)) for layer in layers]
    try:
        for layer in layers:
            layer.training = False
        for layer, source in zip(layers, trained_under, strict=False):
            vars(layer).update(
                {name: vars(source)[name] for name in _OF_OBSERVATIONS if name in vars(source)}
            )
        yield
    finally:
        for layer, state in zip(layers, before, strict=True):
            vars(layer).update(
                {name: state[name] for name in ("training", *_OF_OBSERVATIONS) if name in state}
            )


def _opened(player: Player | os.PathLike[str]) -> Player:
    if not isinstance(player, str | os.PathLike) or player == RANDOM:
        return player
    name = os.fspath(player)
    if not any(map(os.path.exists, (name, f"{name}.zip"))):
        fix = did_you_mean(name, [RANDOM], 'Give a run, a model or its file, a function, or "random".')
        raise ConfigError(Problem(name, "is no file or folder.", fix))
    with torch.random.fork_rng(devices=[]):  # Loading a model draws weights before it reads its own.
        return load(name)


def _check_normalised_once(player: Player, venv: VecEnv) -> None:
    normalises = isinstance(player, Agent) and player.normalizer and player.normalizer.norm_obs
    if normalises and any(layer.norm_obs for layer in normalizers_in(venv)):
        what = "has a VecNormalize, and this agent normalises observations itself."
        raise ConfigError(Problem("venv", what, "Give the env below that wrapper."))
