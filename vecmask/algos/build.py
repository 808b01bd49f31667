"""Turn a Plan's settings into a model: a new one, or one from a file."""

import copy
import warnings
import zipfile
from io import BytesIO
from pathlib import Path
from typing import Any

import numpy as np
import torch
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.noise import NormalActionNoise, OrnsteinUhlenbeckActionNoise
from stable_baselines3.common.utils import LinearSchedule
from stable_baselines3.common.vec_env import VecEnv

from vecmask.config.plan import Plan
from vecmask.config.references import load_refs
from vecmask.config.run_config import RunConfig
from vecmask.config.value_types import Linear
from vecmask.errors import ConfigError, Problem, one_line

_NOISES = {"normal": NormalActionNoise, "ornstein-uhlenbeck": OrnsteinUhlenbeckActionNoise}


def model_class(config: RunConfig) -> type[BaseAlgorithm]:
    row = config.algorithm
    preferred = (row.stock, row.ours) if config.learner == "stock" else (row.ours, row.stock)
    return next(filter(None, preferred)).load()


def model_kwargs(config: RunConfig, venv: VecEnv) -> dict[str, Any]:
    kwargs = {key: load_refs(one) for key, one in config.hyperparams.items() if config.algorithm.takes(key)}
    for key, value in kwargs.items():
        if isinstance(value, Linear):
            # SB3's own class, so that the model file loads where vecmask is not installed.
            kwargs[key] = LinearSchedule(value.start, 0.0, 1.0)
        elif key == "action_noise":
            kwargs[key] = copy.deepcopy(value)
    if noise := config.get("noise_type"):
        zeros = np.zeros(venv.action_space.shape or ())
        kwargs["action_noise"] = _NOISES[noise](mean=zeros, sigma=zeros + config.get("noise_std"))
    return kwargs


def build_model(plan: Plan, venv: VecEnv, saved: Path | None = None, **overrides: Any) -> BaseAlgorithm:
    """A model to train. With `saved`, the file gives the policy and its state, and the Plan the rest."""
    config = plan.config
    kwargs = model_kwargs(config, venv) | overrides
    kwargs |= {"env": venv, "seed": config.seed, "device": plan.device, "verbose": int(config.verbose > 1)}
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "You have specified a mini-batch size")  # Preflight has said so.
        if saved is None:
            return model_class(config)(**kwargs)
    for key in ("policy", "policy_kwargs"):
        kwargs.pop(key, None)
    model = _load(config, saved, tensorboard_log=None, **kwargs)
    if config.algorithm.population:
        # ARS searches from a copy of the policy's weights, which its `load` leaves at their initial values.
        model.weights = torch.nn.utils.parameters_to_vector(model.policy.parameters()).detach()  # type: ignore[attr-defined]
    return model


def load_to_act(config: RunConfig, path: Path | BytesIO, device: str = "auto") -> BaseAlgorithm:
    """A saved model without what only training needs, such as buffers and schedules."""
    unused: dict[str, Any] = {
        "learning_rate": 0.0,
        "lr_schedule": None,
        "clip_range": 0.2,
        "clip_range_vf": None,
        "n_steps": 1,
    }
    if config.algorithm.off_policy:
        unused |= {"buffer_size": 1, "replay_buffer_class": None, "replay_buffer_kwargs": {}}
        unused["optimize_memory_usage"] = False
    return _load(config, path, device=device, custom_objects=unused, seed=None, verbose=0)


def _load(config: RunConfig, path: Path | BytesIO, **kwargs: Any) -> BaseAlgorithm:
    try:
        with zipfile.ZipFile(path):
            return model_class(config).load(path, **kwargs)
    except Exception as error:
        fix = "Check that the file is whole, and that it was trained with this --algo and --env."
        what = f"cannot be loaded as a model of {config.algo}: {one_line(error)}."
        raise ConfigError(Problem(str(path), what, fix)) from error
