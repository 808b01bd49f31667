"""Open a saved model: as an `Agent` with no env, or together with its env stack."""

import os
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.vec_env import VecEnv

from vecmask.algos.acting import misfit
from vecmask.algos.agent import Agent
from vecmask.algos.build import load_to_act
from vecmask.config.plan import Plan
from vecmask.config.references import as_json
from vecmask.config.run_config import RunConfig
from vecmask.envs.adapting import SpaceAdapter
from vecmask.envs.pettingzoo.spaces import AgentSpaces
from vecmask.errors import ConfigError, Problem, WorkerError
from vecmask.nested import parts
from vecmask.runs.bare_models import LEAVE_OBSERVATIONS_ALONE, algorithms_of, load_bare
from vecmask.runs.damage import read_pickle
from vecmask.runs.locating import locate_model
from vecmask.runs.models import required_vec_normalize
from vecmask.runs.record import AGENTS_FILE, SPACES_FILE
from vecmask.runs.saved import SavedRun
from vecmask.vec.normalize import unpickle_normalizers
from vecmask.vec.stack import build_stack

__all__ = ["algorithms_of", "frames_in", "load", "open_with_envs"]


def load(
    run_folder: str | os.PathLike[str],
    device: str = "cpu",
    *,
    algo: str | None = None,
    vec_normalize: str | os.PathLike[str] | None = None,
) -> Agent:
    """Open a trained agent, which applies the run's normalisation and frame stacking itself.

    :param run_folder: a run, ours or the zoo's, for its final model; the path of another model in it; or any
        file from `model.save()`, ours or stock
    :param device: where torch keeps the policy
    :param algo: the algorithm of a file that is in no run, where the file cannot tell
    :param vec_normalize: for such a file, the statistics that `VecNormalize.save()` wrote

    Example::

        agent = vecmask.load("logs/ppo_mask/Taxi-v4_1")
        obs, info = gym.make("Taxi-v4").reset(seed=0)
        action, state = agent.predict(obs, action_masks=info["action_mask"])
    """
    statistics = None if vec_normalize is None else Path(vec_normalize).absolute()
    run, path = locate_model(Path(run_folder))
    if run is None:
        return load_bare(path, device, algo, statistics)
    if algo not in (None, run.config.algo):
        raise ConfigError(Problem("--algo", f"{run_folder} is a run of {run.config.algo}.", "Leave it out."))
    if statistics is not None:
        what = f"has no effect: {run_folder} is a run, which has its own."
        raise ConfigError(Problem("--vec-normalize", what, "Leave it out."))
    return _load_from(run, path, device)


def _load_from(run: SavedRun, path: Path, device: str) -> Agent:
    vec_normalize = required_vec_normalize(path, run.folder, run.config)
    agents, own_spaces = run.folder.params / AGENTS_FILE, run.folder.params / SPACES_FILE
    n_stack = 1 if run.recorded_plan.get("env_stacks_frames") else frames_in(run.config)
    normalizer, *inner = unpickle_normalizers(vec_normalize) or [None]
    if inner:
        what = "was trained on observations that were normalised twice, which needs a live VecEnv."
        raise ConfigError(Problem(str(path), what, "Play the run with enjoy."))
    model = load_to_act(run.config, path, device)
    if normalizer and any(
        key not in parts(model.observation_space) for key in parts(normalizer.observation_space)
    ):
        what = "was normalised by a vec_env_wrapper before its keys were renamed, which needs a live VecEnv."
        raise ConfigError(Problem(str(path), what, "Play the run with enjoy, or train with normalize."))
    agent = Agent(
        model,
        normalizer,
        n_stack,
        AgentSpaces(*read_pickle(agents)) if run.recorded_plan.get("agents") else None,
        SpaceAdapter(*read_pickle(own_spaces)) if run.recorded_plan.get("adapts_spaces") else None,
    )
    agent.raw_shapes = list(map(tuple, run.recorded_plan.get("observation_shapes", ())))
    return agent


def open_with_envs(
    run: SavedRun, plan: Plan, path: Path, *, seed: int, device: str = "auto", **stack_options: Any
) -> tuple[BaseAlgorithm, VecEnv]:
    model = load_to_act(plan.config, path, device)
    stack_options["vec_normalize"] = required_vec_normalize(path, run.folder, plan.config)
    build = partial(build_stack, plan, plan.n_envs, seed, evaluating=True, **stack_options)
    return model, fitting_stack(model, plan.config, build)


def fitting_stack(model: BaseAlgorithm, config: RunConfig, build: Callable[[], VecEnv]) -> VecEnv:
    """Build a stack for a saved model, and refuse one that is not like the one it was trained on."""
    where = "--env-kwargs" if config.get("env_kwargs") else "--env"
    try:
        venv = build()
    except (AssertionError, ValueError) as error:  # Statistics refuse a layer of another shape.
        what = f"the env does not fit what the agent was trained on: {str(error).rstrip('.')}."
        raise ConfigError(Problem(where, what, "Play it on the env that it knows.")) from error
    except WorkerError as error:
        what = f"the env cannot be made: {error.cause}."
        raise ConfigError(Problem(where, what, "Check its arguments, or pass --no-render.")) from error
    if reason := misfit(model, venv):
        venv.close()
        what = (
            f"the env has the spaces {venv.observation_space} and {venv.action_space}, "
            f"but the agent was trained on {model.observation_space} and {model.action_space}: {reason}."
        )
        raise ConfigError(Problem(where, what, "Play it on the env that it knows."))
    return venv


def frames_in(config: RunConfig) -> int:
    """How many frames the env stack joins. Refuses a wrapper whose effect only an env could show."""
    count = config.get("frame_stack", 1)
    # An `Agent` normalises once, and then stacks.
    may_normalize = not config.normalizes
    for wrapper in config.get("vec_env_wrapper", ()):
        name = str(as_json(wrapper.target)).rpartition(".")[2]
        if (
            name == "VecFrameStack"
            and set(wrapper.kwargs) == {"n_stack"}
            and count == 1
            and not config.normalizes
        ):
            count, may_normalize = wrapper.kwargs["n_stack"], False
        elif may_normalize and wrapper.is_normalizer:
            may_normalize = False
        elif name not in LEAVE_OBSERVATIONS_ALONE:
            what = f"vec_env_wrapper: {wrapper.target} may change observations, and needs a live VecEnv."
            fix = "Play the run with enjoy, or train with an env_wrapper."
            raise ConfigError(Problem(config.where("vec_env_wrapper"), what, fix))
    return count
