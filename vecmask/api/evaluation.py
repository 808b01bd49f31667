"""`vecmask.evaluate`: score one player on an env that the caller has made."""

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
from vecmask.algos.learner import Learner
from vecmask.algos.model_player import ModelPlayer, Predictor
from vecmask.config.references import Ref
from vecmask.config.settings import RANDOM
from vecmask.envs.players import Player, as_player
from vecmask.errors import ConfigError, Problem, did_you_mean, shown
from vecmask.play.episodes import Evaluation, Instances
from vecmask.play.loop import play
from vecmask.run.loading import load
from vecmask.run.opening import agent_of
from vecmask.vec.normalizers import normalizers_in
from vecmask.vec.vec_envs import vec_env_of

_OF_OBSERVATIONS = ("obs_rms", "norm_obs", "norm_obs_keys", "clip_obs", "epsilon")
"""The attributes of a `VecNormalize` that decide what a model sees."""


def evaluate(
    model: Predictor | Player | Callable[..., Any] | str | os.PathLike[str],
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
        `env`. A class with a `predict` of your own asks for masks with `takes_masks = True`.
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
        what = f"{n_episodes} is not above 0."
        raise ConfigError(Problem("n_episodes", what, "Raise it.", code="invalid-value"))
    if seed is not None and seed < 0:
        what = f"{seed} is below 0."
        raise ConfigError(Problem("seed", what, "Raise it, or leave it out.", code="invalid-value"))
    if seed is None and options:
        seed = 0
    if isinstance(metrics, str):
        metrics = [metrics]
    venv = vec_env_of(venv)
    layers = normalizers_in(venv)
    opened = _opened(model)
    _check_normalised_once(opened, layers)
    trained_under = normalizers_in(opened.env) if isinstance(opened, BaseAlgorithm) else []
    if not layers and any(layer.norm_obs for layer in trained_under):
        opened = agent_of(opened)
    player = _player_for(opened, deterministic)
    with _statistics_fixed(layers, trained_under):
        result = play(player, venv, Instances(n_episodes, seed, options), metrics=metrics, on_step=on_step)
    for name, values in result.metrics.items():
        if np.isnan(values).all():
            what = f"no episode ended with a number under {name!r} in its info."
            fix = "Put it in the info of the last step."
            raise ConfigError(Problem("metrics", what, fix, code="unknown-metric"))
    return result


def _opened(model: Any) -> Any:
    """Return the `Agent` for a path, and anything else as it is."""
    if not isinstance(model, str | os.PathLike) or model == RANDOM:
        return model
    name = os.fspath(model)
    if not any(map(os.path.exists, (name, f"{name}.zip"))):
        fix = did_you_mean(name, [RANDOM], 'Give a run, a model or its file, a function, or "random".')
        raise ConfigError(Problem(name, "is no file or folder.", fix, code="no-such-file"))
    with torch.random.fork_rng(devices=[]):  # Loading a model draws weights before it reads its own.
        return load(name)


def _player_for(model: Any, deterministic: bool) -> Player:
    if hasattr(model, "predict"):
        return ModelPlayer(model, deterministic)
    if isinstance(model, Player | Ref) or callable(model) or model == RANDOM:
        return as_player(model)
    what = f'{shown(model)} is not a model, a function of (obs, mask) or "random".'
    fix = "Give one of those, or the path of a run or a model."
    raise ConfigError(Problem("player", what, fix, code="invalid-value"))


def _check_normalised_once(model: Any, layers: list[VecNormalize]) -> None:
    normalises = isinstance(model, Agent) and model.normalizer is not None and model.normalizer.norm_obs
    if normalises and any(layer.norm_obs for layer in layers):
        what = "has a VecNormalize, and this agent normalises observations itself."
        raise ConfigError(Problem("venv", what, "Give the env below that wrapper.", code="normalised-twice"))


@contextmanager
def _statistics_fixed(layers: list[VecNormalize], trained_under: list[VecNormalize]) -> Iterator[None]:
    """Inside this block the layers learn nothing, and scale observations as the model's own do."""

    def attributes(layer: VecNormalize, *names: str) -> dict[str, Any]:
        return {name: vars(layer)[name] for name in names if name in vars(layer)}

    before = [attributes(layer, "training", *_OF_OBSERVATIONS) for layer in layers]
    try:
        for layer in layers:
            layer.training = False
        for layer, source in zip(layers, trained_under, strict=False):
            vars(layer).update(attributes(source, *_OF_OBSERVATIONS))
        yield
    finally:
        for layer, state in zip(layers, before, strict=True):
            vars(layer).update(state)
