"""Put a saved model and its env stack back together."""

from pathlib import Path
from typing import Any

from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.vec_env import VecEnv

from vecmask.algos.build import load_to_act
from vecmask.config.plan import Plan
from vecmask.envs.forms import form_of
from vecmask.errors import ConfigError, Problem, WorkerError
from vecmask.runs.models import required_vec_normalize
from vecmask.runs.saved import SavedRun
from vecmask.vec.stack import build_stack


def open_agent(
    run: SavedRun, plan: Plan, path: Path, *, seed: int, device: str = "auto", **stack_options: Any
) -> tuple[BaseAlgorithm, VecEnv]:
    model = load_to_act(plan.config, path, device)
    statistics = required_vec_normalize(path, run.folder, plan.config)
    where = "--env-kwargs" if plan.config.get("env_kwargs") else "--env"
    try:
        venv = build_stack(
            plan, plan.n_envs, seed, evaluating=True, vec_normalize=statistics, **stack_options
        )
    except (WorkerError, AssertionError) as error:
        what = f"the env cannot be made: {getattr(error, 'cause', error)}."
        raise ConfigError(Problem(where, what, "Check its arguments, or pass --no-render.")) from error
    if form_of(venv) != form_of(model):
        venv.close()
        what = (
            f"the env has the spaces {venv.observation_space} and {venv.action_space}, "
            f"but the agent was trained on {model.observation_space} and {model.action_space}."
        )
        raise ConfigError(Problem(where, what, "Play it on the env that it knows."))
    return model, venv
