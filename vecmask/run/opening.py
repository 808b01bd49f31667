"""Open a model in torch: one of a run's, with or without its env stack, a bare file, or a live one."""

import copy
import json
import math
import warnings
import zipfile
from collections.abc import Callable
from functools import partial
from io import BytesIO
from pathlib import Path
from typing import Any

from gymnasium import spaces
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.save_util import json_to_data
from stable_baselines3.common.vec_env import VecEnv, VecEnvWrapper, VecNormalize

from vecmask.algos.agent import Agent
from vecmask.algos.builder import load_to_act, model_class
from vecmask.algos.internals import RAW_OBSERVATIONS
from vecmask.algos.model_player import misfit
from vecmask.config.algorithms import ALGORITHMS, Algorithm
from vecmask.config.plan import Plan
from vecmask.config.references import Values, package_of
from vecmask.config.run_config import RunConfig
from vecmask.envs.adapting import SpaceAdapter
from vecmask.errors import ConfigError, Problem, WorkerError, not_one_of
from vecmask.nested import parts
from vecmask.run.files import reading
from vecmask.run.loading import LEAVE_OBSERVATIONS_ALONE, needs_a_vec_env
from vecmask.run.models import required_vec_normalize, vec_normalize_of
from vecmask.run.run import Run
from vecmask.vec.normalizers import normalizers_in, unpickle_normalizers
from vecmask.vec.stack import build_stack

_KNOWN_TO_AN_AGENT = (*LEAVE_OBSERVATIONS_ALONE, "VecFrameStack", "VecTransposeImage")
_FROM_SAVE = "Give a file that model.save() wrote."
_NORMALISED_TWICE = "was trained on observations that were normalised twice, which needs a live VecEnv."


def model_and_normalizer(
    config: RunConfig, file: Path | bytes, device: str, statistics: bytes | None
) -> tuple[BaseAlgorithm, VecNormalize | None]:
    """Return one of a run's models and its `VecNormalize`, unless that can work only in a stack of envs."""
    normalizer, *inner = unpickle_normalizers(statistics) or [None]
    if inner:
        raise needs_a_vec_env(str(file), _NORMALISED_TWICE, "Play the run with enjoy.")
    model = load_to_act(config, BytesIO(file) if isinstance(file, bytes) else file, device)
    if normalizer and not parts(normalizer.observation_space).keys() <= parts(model.observation_space).keys():
        what = "was normalised by a vec_env_wrapper before its keys were renamed, which needs a live VecEnv."
        raise needs_a_vec_env(str(file), what, "Play the run with enjoy, or train with normalize.")
    return model, normalizer


# A run's model with its envs.


def open_with_envs(
    run: Run, plan: Plan, path: Path, *, seed: int, device: str = "auto", **stack_options: Any
) -> tuple[BaseAlgorithm, VecEnv]:
    """Return one of a run's models, and a stack of envs under that model's own statistics."""
    model = load_to_act(plan.config, path, device)
    stack_options["vec_normalize"] = required_vec_normalize(path, run.folder, plan.config)
    build = partial(build_stack, plan, plan.n_envs, seed, evaluating=True, **stack_options)
    return model, fitting_stack(model, plan.config, build)


def fitting_stack(model: BaseAlgorithm, config: RunConfig, build: Callable[[], VecEnv]) -> VecEnv:
    """Build a stack for a saved model, and refuse one that is not like the one it was trained on."""
    where = "--env-kwargs" if config.params.env_kwargs else "--env"
    fix = "Play it on the env that it knows."
    try:
        venv = build()
    except (AssertionError, ValueError) as error:  # Statistics refuse a layer of another shape.
        what = f"the env does not fit what the agent was trained on: {str(error).rstrip('.')}."
        raise ConfigError(Problem(where, what, fix, code="not-as-trained")) from error
    except WorkerError as error:
        what = f"the env cannot be made: {error.cause}."
        fix = "Check its arguments, or pass --no-render."
        raise ConfigError(Problem(where, what, fix, code="cannot-make-env")) from error
    reason = misfit(model, venv)
    if reason:
        venv.close()
        what = (
            f"the env has the spaces {venv.observation_space} and {venv.action_space}, "
            f"but the agent was trained on {model.observation_space} and {model.action_space}: {reason}."
        )
        raise ConfigError(Problem(where, what, fix, code="not-as-trained"))
    return venv


# Models with no run to describe them.


def agent_of(model: BaseAlgorithm) -> Agent:
    """Return an agent that shares a live model's policy, and has the normalisation of its env."""
    where = type(model).__name__
    normalizers = normalizers_in(model.env)
    if normalizers and normalizers[0].norm_obs:
        _check_layers_above(normalizers[0], model.env, where)
    twin = copy.copy(model)
    adapter = vars(twin).pop("adapter", None)  # The Agent adapts the spaces, so the model must not too.
    agent = _agent(twin, normalizers, adapter, where)
    if model.env is not None:
        raw_spaces = parts(model.env.unwrapped.observation_space).values()
        agent.raw_shapes = [space.shape for space in raw_spaces if space.shape]
    return agent


def _check_layers_above(normalizer: VecNormalize, layer: VecEnv | None, where: str) -> None:
    while layer is not normalizer:
        assert isinstance(layer, VecEnvWrapper)
        cls = type(layer)
        if cls.__name__ not in _KNOWN_TO_AN_AGENT and package_of(cls.__module__) != "vecmask":
            what = f"its env has a {cls.__name__} around VecNormalize, which may change observations."
            raise needs_a_vec_env(where, what, "Put that wrapper inside VecNormalize.")
        layer = layer.venv


def agent_of_bare_file(path: Path, device: str, algo: str | None, vec_normalize: Path | None) -> Agent:
    """Use the statistics of `vec_normalize`, or else those that a run has put into the file."""
    config = RunConfig(algorithm_of(path, algo))
    attributes = _attributes_in(path)
    if vec_normalize is None:
        normalizers = unpickle_normalizers(vec_normalize_of(path, path.stem))
    else:
        with reading(vec_normalize, "Give a file that VecNormalize.save() wrote."):
            normalizers = unpickle_normalizers(vec_normalize.read_bytes())
            if not normalizers or not isinstance(normalizers[0], VecNormalize):
                raise TypeError("it holds no VecNormalize")
    # An off-policy model keeps raw observations in any case, so its file does not tell.
    if not normalizers and not config.algorithm.off_policy and attributes.get(RAW_OBSERVATIONS):
        warnings.warn(
            f"{path} was trained under VecNormalize, and does not hold its statistics. Pass their file as "
            "vec_normalize (--vec-normalize), or give the policy observations that are normalised already.",
            stacklevel=4,
        )
    model = load_to_act(config, path, device)
    adapter = _unpickled(path, attributes.get("adapter"))
    return _agent(model, normalizers, adapter, str(vec_normalize or path))


def _agent(model: BaseAlgorithm, normalizers: list[Any], adapter: SpaceAdapter | None, where: str) -> Agent:
    """Put an agent together. A normaliser is None where its statistics were lost."""
    of_observations = [layer for layer in normalizers if layer is None or layer.norm_obs]
    normalizer, *inner = of_observations or [None]
    if inner:
        raise needs_a_vec_env(where, _NORMALISED_TWICE, "Use the model's own predict, on that VecEnv.")
    if normalizer is None:
        return Agent(model, adapter=adapter)
    return Agent(model, normalizer, _frames_over(normalizer, model, where), adapter=adapter)


def _frames_over(normalizer: VecNormalize, model: BaseAlgorithm, where: str) -> int:
    """Return how many of the observations that were normalised make one of the model's."""
    raw = parts(normalizer.observation_space)
    seen = parts(model.observation_space)
    count, *others = {_size(seen.get(key)) / _size(space) for key, space in raw.items()}
    if others or count == 0 or not count.is_integer():
        what = f"the statistics are of {normalizer.observation_space}, not of {model.observation_space}."
        fix = "Use those of its training, under the same keys."
        raise ConfigError(Problem(where, what, fix, code="not-as-trained"))
    return int(count)


def _size(space: spaces.Space | None) -> int:
    if space is None:
        return 0
    return math.prod(space.shape or ())


def algorithm_of(path: Path, named: str | None = None) -> str:
    """Return the algorithm that is named, or else the file's: of twins, the masked one if it had masks."""
    if named is not None:
        if named not in ALGORITHMS:
            raise ConfigError(not_one_of("--algo", named, ALGORITHMS))
        return named
    names = algorithms_of(path)
    if _attributes_in(path).get("trained_with_masks"):
        return names[-1]
    return names[0]


def algorithms_of(path: Path) -> list[str]:
    """Tell the algorithm of a file from `model.save()` by its policy and its attributes: it names none.

    Where a masked twin writes the very same file, that comes second.
    """
    attributes = _attributes_in(path)
    with reading(path, _FROM_SAVE):
        policy = _unpickled(path, attributes["policy_class"])
    stored = {name.lstrip("_") for name in attributes}

    def fit(row: Algorithm) -> tuple[int, int]:
        """Return how near one of its policies is to the file's, and less how many parameters that lacks."""
        built_in = model_class(RunConfig(row.name)).policy_aliases.values()
        nearness = max((len(cls.__mro__) for cls in built_in if issubclass(policy, cls)), default=0)
        return nearness, -len(set(row.parameters.split()) - stored)

    row = max(ALGORITHMS.values(), key=lambda row: (fit(row), len(row.parameters.split())))
    if fit(row)[0] == 0:
        what = f"has a {policy.__name__}, from which its algorithm cannot be told."
        fix = "Name that with --algo, or with algo= in Python."
        raise ConfigError(Problem(str(path), what, fix, code="unknown-algorithm"))
    if row.masks:
        return [row.name]
    twin = ALGORITHMS[row.masked_twin]
    if fit(twin) != fit(row):
        return [row.name]
    if all(row.takes(parameter) for parameter in twin.parameters.split()):
        return [row.name, twin.name]
    return [twin.name]


def _attributes_in(path: Path) -> Values:
    """Return a file's attributes, with any object still pickled."""
    with reading(path, _FROM_SAVE), zipfile.ZipFile(path) as archive:
        return json.loads(archive.read("data"))


def _unpickled(path: Path, value: object) -> Any:
    # SB3 only warns of an object that it cannot rebuild, and leaves it out.
    with reading(path, _FROM_SAVE), warnings.catch_warnings():
        warnings.filterwarnings("error", "Could not deserialize")
        return json_to_data(json.dumps({"value": value}))["value"]
