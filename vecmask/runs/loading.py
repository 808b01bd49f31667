"""Open a run's model: as an `Agent` with no env, or together with its env stack."""

import base64
import json
import zipfile
from pathlib import Path
from typing import Any

import cloudpickle
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.vec_env import VecEnv

from vecmask.algos.acting import misfit
from vecmask.algos.agent import Agent
from vecmask.algos.build import load_to_act, model_class
from vecmask.config.algorithms import ALGORITHMS, Algorithm
from vecmask.config.plan import Plan
from vecmask.config.references import as_json
from vecmask.config.run_config import RunConfig
from vecmask.envs.adapting import SpaceAdapter
from vecmask.envs.pettingzoo.spaces import AgentSpaces
from vecmask.errors import ConfigError, Problem, WorkerError
from vecmask.nested import parts
from vecmask.runs.damage import read_pickle, reading
from vecmask.runs.models import required_vec_normalize
from vecmask.runs.record import AGENTS_FILE, SPACES_FILE
from vecmask.runs.saved import SavedRun
from vecmask.vec.normalize import unpickle_normalizers
from vecmask.vec.stack import build_stack

_LEAVE_OBSERVATIONS_ALONE = ("VecMonitor", "VecCheckNan", "VecVideoRecorder")


def load(run_folder: str | Path, device: str = "cpu") -> Agent:
    """Open a trained agent, which applies the run's normalisation and frame stacking itself.

    :param run_folder: a run, ours or the zoo's, for its final model; or the path of another model in it
    :param device: where torch keeps the policy

    Example::

        agent = vecmask.load("logs/ppo_mask/Taxi-v4_1")
        obs, info = gym.make("Taxi-v4").reset(seed=0)
        action, state = agent.predict(obs, action_masks=info["action_mask"])
    """
    run, path = SavedRun.at(Path(run_folder))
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
    return Agent(
        model,
        normalizer,
        n_stack,
        AgentSpaces(*read_pickle(agents)) if run.recorded_plan.get("agents") else None,
        SpaceAdapter(*read_pickle(own_spaces)) if run.recorded_plan.get("adapts_spaces") else None,
    )


def open_with_envs(
    run: SavedRun, plan: Plan, path: Path, *, seed: int, device: str = "auto", **stack_options: Any
) -> tuple[BaseAlgorithm, VecEnv]:
    model = load_to_act(plan.config, path, device)
    stack_options["vec_normalize"] = required_vec_normalize(path, run.folder, plan.config)
    where = "--env-kwargs" if plan.config.get("env_kwargs") else "--env"
    try:
        venv = build_stack(plan, plan.n_envs, seed, evaluating=True, **stack_options)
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
    return model, venv


def algorithms_of(path: Path) -> list[str]:
    """The algorithm of a file from `model.save()`, by its policy and its attributes: the file names none.

    Where a masked twin writes the very same file, that comes second.
    """
    with reading(path, "Give a file that model.save() wrote."), zipfile.ZipFile(path) as archive:
        data = json.loads(archive.read("data"))
        policy = cloudpickle.loads(base64.b64decode(data["policy_class"][":serialized:"]))
    stored = {name.lstrip("_") for name in data}

    def fit(row: Algorithm) -> tuple[int, int]:
        built_in = model_class(RunConfig(row.name)).policy_aliases.values()
        nearest = max((len(cls.__mro__) for cls in built_in if issubclass(policy, cls)), default=0)
        return nearest, -len(set(row.parameters.split()) - stored)

    row = max(ALGORITHMS.values(), key=lambda row: (fit(row), len(row.parameters.split())))
    if not fit(row)[0]:
        what = f"has a {policy.__name__}, from which its algorithm cannot be told."
        raise ConfigError(Problem(str(path), what, "Name that with --algo."))
    if row.masks or fit(twin := ALGORITHMS[row.masked_twin]) != fit(row):
        return [row.name]
    return [row.name, twin.name] if all(map(row.takes, twin.parameters.split())) else [twin.name]


def frames_in(config: RunConfig) -> int:
    """How many frames the env stack joins. Refuses a wrapper whose effect only an env could show."""
    count = config.get("frame_stack", 1)
    # An `Agent` normalises once, and then stacks.
    may_normalize = config.get("normalize", False) is False
    for wrapper in config.get("vec_env_wrapper", ()):
        name = str(as_json(wrapper.target)).rpartition(".")[2]
        if (
            name == "VecFrameStack"
            and set(wrapper.kwargs) == {"n_stack"}
            and count == 1
            and not config.get("normalize")
        ):
            count, may_normalize = wrapper.kwargs["n_stack"], False
        elif may_normalize and wrapper.is_normalizer:
            may_normalize = False
        elif name not in _LEAVE_OBSERVATIONS_ALONE:
            what = f"vec_env_wrapper: {wrapper.target} may change observations, and needs a live VecEnv."
            fix = "Play the run with enjoy, or train with an env_wrapper."
            raise ConfigError(Problem(config.where("vec_env_wrapper"), what, fix))
    return count
