"""Turn a Plan's settings into a model, a new one or one from a file, and give ARS its processes."""

import copy
import multiprocessing
import time
import traceback
import warnings
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from io import BytesIO
from pathlib import Path
from typing import Any

import numpy as np
import torch
from sb3_contrib.common.vec_env import AsyncEval
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.buffers import DictReplayBuffer, NStepReplayBuffer, ReplayBuffer
from stable_baselines3.common.noise import (
    NormalActionNoise,
    OrnsteinUhlenbeckActionNoise,
    VectorizedActionNoise,
)
from stable_baselines3.common.save_util import json_to_data
from stable_baselines3.common.utils import FloatSchedule, LinearSchedule
from stable_baselines3.common.vec_env import VecEnv

from vecmask.algos.groups import Groups
from vecmask.algos.internals import STATS_WINDOW_SIZE
from vecmask.algos.on_policy import SCHEDULE, OnPolicyLearner, set_ent_coef
from vecmask.algos.turns import Turns
from vecmask.backends.processes import default_start_method, follow_the_trainer
from vecmask.backends.transport import CLOSE_SECONDS
from vecmask.config.plan import Plan
from vecmask.config.references import Values, load_refs
from vecmask.config.run_config import RunConfig
from vecmask.config.value_types import Linear
from vecmask.envs.roster import TeamSpaces
from vecmask.errors import ConfigError, Problem, one_line
from vecmask.policies.extractors import kwargs_for_lstm
from vecmask.policies.teams import TeamPolicy
from vecmask.vec.normalizers import pickle_normalizers
from vecmask.vec.stack import build_stack

N_STEP_KEYS = ("n_steps", "gamma")
"""What SB3 adds to `replay_buffer_kwargs` for n-step returns."""

_NOISES = {"normal": NormalActionNoise, "ornstein-uhlenbeck": OrnsteinUhlenbeckActionNoise}


def model_class(config: RunConfig) -> type[BaseAlgorithm]:
    row = config.algorithm
    reference = row.ours or row.stock
    if config.learner == "stock":
        reference = row.stock or row.ours
    assert reference is not None
    return reference.load()


def model_kwargs(config: RunConfig, venv: VecEnv) -> dict[str, Any]:
    """Return the arguments that the settings give the algorithm's constructor."""
    takes = config.algorithm.takes
    kwargs = {key: load_refs(value) for key, value in config.hyperparams.items() if takes(key)}
    for key, value in kwargs.items():
        if isinstance(value, Linear):
            # SB3's own class, so that the model file loads where vecmask is not installed.
            kwargs[key] = LinearSchedule(value.start, 0.0, 1.0)
        elif key == "action_noise":
            kwargs[key] = copy.deepcopy(value)
    if config.params.noise_type:
        zeros = np.zeros(venv.action_space.shape or ())
        noise_class = _NOISES[config.params.noise_type]
        kwargs["action_noise"] = noise_class(mean=zeros, sigma=zeros + config.params.noise_std)
    return kwargs


def build_model(plan: Plan, venv: VecEnv, saved: Path | None = None, **overrides: Any) -> BaseAlgorithm:
    """Return a model to train. A `saved` file gives the policy and its state, and the Plan all it sets."""
    config = plan.config
    kwargs = model_kwargs(config, venv) | overrides
    kwargs |= {"env": venv, "seed": config.seed, "device": plan.device, "verbose": int(config.verbose > 1)}
    ent_coef = kwargs.get("ent_coef")
    if callable(ent_coef):
        kwargs["ent_coef"] = 0.0  # A stock class takes only a number.
    model = _saved_model(config, saved, kwargs) if saved else _new_model(plan, kwargs)
    if ent_coef is not None:
        set_ent_coef(model, ent_coef)  # Over a file's schedule, and its tensor for SAC.
    if config.group_size:
        assert isinstance(model, OnPolicyLearner)
        model.groups = Groups(config.group_size, config.objective, config.seed)
    if plan.plays_every_seat:
        assert isinstance(model, OnPolicyLearner)
        assert plan.agents is not None
        model.turns = Turns(len(plan.agents[0]))
    return model


def _new_model(plan: Plan, kwargs: Values) -> BaseAlgorithm:
    cls = model_class(plan.config)
    if plan.config.algorithm.recurrent:
        policy: Any = cls.policy_aliases.get(kwargs["policy"], kwargs["policy"])
        given = kwargs.get("policy_kwargs") or {}
        kwargs["policy_kwargs"] = kwargs_for_lstm(policy, kwargs["env"].observation_space, given)
    if plan.config.has_a_policy_for_each_team:
        kwargs |= {"policy": TeamPolicy, "policy_kwargs": _arguments_for_teams(plan, kwargs)}
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "You have specified a mini-batch size")  # Preflight has said so.
        return cls(**kwargs)


def _arguments_for_teams(plan: Plan, kwargs: Values) -> Values:
    assert plan.agents is not None
    return {
        "teams": {team: roster.action_space for team, roster in TeamSpaces(*plan.agents).by_team.items()},
        "masked": plan.config.algorithm.masks,
        "policy": kwargs["policy"],
        "policy_kwargs": kwargs.get("policy_kwargs") or {},
    }


def _saved_model(config: RunConfig, saved: Path, kwargs: Values) -> BaseAlgorithm:
    for key in ("policy", "policy_kwargs"):
        kwargs.pop(key, None)
    derived = _derived_attributes(kwargs, stored_attributes(config, saved))
    model: Any = _load(config, saved, tensorboard_log=None, **kwargs | derived)
    if config.algorithm.population:
        # ARS searches from a copy of the policy's weights, which its `load` leaves at their initial values.
        model.weights = torch.nn.utils.parameters_to_vector(model.policy.parameters()).detach()
    return model


def _derived_attributes(kwargs: Values, stored: Values) -> Values:
    """Return what a constructor works out from its arguments. `load` would leave it as the file has it."""
    values = stored | kwargs
    derived = {}
    if "stats_window_size" in kwargs:
        derived[STATS_WINDOW_SIZE] = kwargs["stats_window_size"]
    if "n_delta" in values:
        n_delta = values["n_delta"]
        derived |= {"pop_size": 2 * n_delta, "n_top": min(values["n_top"] or n_delta, n_delta)}
    if "delta_std" in kwargs:
        derived["delta_std_schedule"] = FloatSchedule(kwargs["delta_std"])
    noise = stored.get("action_noise")
    if isinstance(noise, VectorizedActionNoise):
        derived["action_noise"] = kwargs.get("action_noise", noise.base_noise)
    if "replay_buffer_class" not in kwargs and chose_its_buffer(stored):
        given = {
            key: value for key, value in values["replay_buffer_kwargs"].items() if key not in N_STEP_KEYS
        }
        derived |= {"replay_buffer_class": None, "replay_buffer_kwargs": given}
    return derived


def chose_its_buffer(stored: Values) -> bool:
    """Return whether a model's replay buffer is the one that SB3 picks for its spaces and `n_steps`."""
    if stored.get("n_steps", 1) > 1:
        return stored.get("replay_buffer_class") is NStepReplayBuffer
    return stored.get("replay_buffer_class") in (ReplayBuffer, DictReplayBuffer)


def stored_attributes(config: RunConfig, path: Path) -> Values:
    """Return the attributes of a saved model, as `load` sets them."""
    with _loading(config, path) as archive:
        return json_to_data(archive.read("data").decode())


def load_to_act(config: RunConfig, path: Path | BytesIO, device: str = "auto") -> BaseAlgorithm:
    """Load a saved model without what only training needs, such as buffers and schedules."""
    unused: dict[str, Any] = {
        "learning_rate": 0.0,
        "lr_schedule": None,
        SCHEDULE: None,
        "clip_range": 0.2,
        "clip_range_vf": None,
        "n_steps": 1,
        "adapter": None,  # A run's env stack adapts the spaces itself.
    }
    if config.algorithm.off_policy:
        unused |= {"buffer_size": 1, "replay_buffer_class": None, "replay_buffer_kwargs": {}}
        unused["optimize_memory_usage"] = False
    return _load(config, path, device=device, custom_objects=unused, seed=None, verbose=0)


def _load(config: RunConfig, path: Path | BytesIO, **kwargs: Any) -> BaseAlgorithm:
    with _loading(config, path):
        return model_class(config).load(path, **kwargs)


@contextmanager
def _loading(config: RunConfig, path: Path | BytesIO) -> Iterator[zipfile.ZipFile]:
    is_open = False
    try:
        with zipfile.ZipFile(path) as archive:
            is_open = True
            yield archive
    except Exception as error:
        if not is_open or isinstance(error, zipfile.BadZipFile | zlib.error):
            fix = "Check that the file is whole."
        else:
            fix = import_fix(error) or "Check that it was trained with this --algo and --env."
        what = f"cannot be loaded as a model of {config.algo}: {one_line(error)}."
        raise ConfigError(Problem(str(path), what, fix, code="cannot-load-model")) from error


def import_fix(error: BaseException) -> str:
    """Return advice for an error that an import has raised, and nothing for any other."""
    importing = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.name == "<module>"]
    if isinstance(error, SyntaxError) and error.filename:
        return f"Fix {error.filename}:{error.lineno}, which it imports."
    if importing:
        return f"It imports {importing[0].filename}, which fails at line {importing[0].lineno}. Fix that."
    if isinstance(error, ModuleNotFoundError):
        return f"It needs the module {error.name}. Install it, or run from the folder that holds it."
    return ""


# ARS with several envs


@contextmanager
def candidate_players(plan: Plan, model: Any) -> Iterator[AsyncEval]:
    """Give the processes in which sb3-contrib plays ARS's candidates. Each holds an env stack."""
    pickled = pickle_normalizers(model.get_env())
    stack_fns = [partial(_stack, plan, rank, pickled) for rank in range(plan.n_envs)]
    players = AsyncEval(stack_fns, model.policy, default_start_method(), model.n_eval_episodes)  # type: ignore[arg-type]
    try:
        yield players
    finally:
        _close(players)


def _close(players: AsyncEval) -> None:
    """Its own `close()` waits for every episode under way, and for ever if a process has died."""
    deadline = time.monotonic()
    if not players.waiting:
        deadline += CLOSE_SECONDS
        for remote in players.remotes:
            with suppress(OSError):
                remote.send(("close", None))
    for rank, process in enumerate(players.processes, start=1):
        process.join(max(0.0, deadline - time.monotonic()))
        if process.is_alive():
            warnings.warn(f"env {rank} was still busy, and did not close.", RuntimeWarning, stacklevel=1)
        process.kill()
        process.join()


def _stack(plan: Plan, index: int, vec_normalize: bytes | None) -> VecEnv:
    follow_the_trainer()
    torch.set_num_threads(1)
    config = replace(plan.config, first_rank=plan.config.first_rank + 1 + index)
    # Only an env in a worker can be timed out.
    vec_env = "subproc" if config.step_timeout else "dummy"
    multiprocessing.current_process().daemon = False  # A daemon may start no worker.
    return build_stack(
        replace(plan, config=config, vec_env=vec_env), 1, config.seed + index, vec_normalize=vec_normalize
    )
