"""Models with no run to describe them: a file from `model.save()`, or a live one."""

import copy
import json
import math
import warnings
import zipfile
from pathlib import Path
from typing import Any

from gymnasium import spaces
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.save_util import json_to_data
from stable_baselines3.common.vec_env import VecEnvWrapper, VecNormalize

from vecmask.algos import internals
from vecmask.algos.agent import Agent
from vecmask.algos.build import load_to_act, model_class
from vecmask.config.algorithms import ALGORITHMS, Algorithm
from vecmask.config.references import Values, package_of
from vecmask.config.run_config import RunConfig
from vecmask.envs.adapting import SpaceAdapter
from vecmask.errors import ConfigError, Problem, not_one_of
from vecmask.nested import parts
from vecmask.runs.damage import reading
from vecmask.runs.models import vec_normalize_of
from vecmask.vec.normalize import normalizers_in, unpickle_normalizers

LEAVE_OBSERVATIONS_ALONE = ("VecMonitor", "VecCheckNan", "VecVideoRecorder")
_KNOWN_TO_AN_AGENT = (*LEAVE_OBSERVATIONS_ALONE, "VecFrameStack", "VecTransposeImage")
_FROM_SAVE = "Give a file that model.save() wrote."


def _stored(path: Path) -> Values:
    """A file's attributes, with any object still pickled."""
    with reading(path, _FROM_SAVE), zipfile.ZipFile(path) as archive:
        return json.loads(archive.read("data"))


def _unpickled(path: Path, value: object) -> Any:
    # SB3 only warns of an object that it cannot rebuild, and leaves it out.
    with reading(path, _FROM_SAVE), warnings.catch_warnings():
        warnings.filterwarnings("error", "Could not deserialize")
        return json_to_data(json.dumps({"value": value}))["value"]


def algorithms_of(path: Path) -> list[str]:
    """The algorithm of a file from `model.save()`, by its policy and its attributes: the file names none.

    Where a masked twin writes the very same file, that comes second.
    """
    data = _stored(path)
    with reading(path, _FROM_SAVE):
        policy = _unpickled(path, data["policy_class"])
    stored = {name.lstrip("_") for name in data}

    def fit(row: Algorithm) -> tuple[int, int]:
        built_in = model_class(RunConfig(row.name)).policy_aliases.values()
        nearest = max((len(cls.__mro__) for cls in built_in if issubclass(policy, cls)), default=0)
        return nearest, -len(set(row.parameters.split()) - stored)

    row = max(ALGORITHMS.values(), key=lambda row: (fit(row), len(row.parameters.split())))
    if not fit(row)[0]:
        what = f"has a {policy.__name__}, from which its algorithm cannot be told."
        raise ConfigError(Problem(str(path), what, "Name that with --algo, or with algo= in Python."))
    if row.masks or fit(twin := ALGORITHMS[row.masked_twin]) != fit(row):
        return [row.name]
    return [row.name, twin.name] if all(map(row.takes, twin.parameters.split())) else [twin.name]


def algorithm_of(path: Path, named: str | None = None) -> str:
    """The one that is named, or else the file's. Of twins, the masked one if it has trained under masks."""
    if named is None:
        return algorithms_of(path)[-1 if _stored(path).get("trained_with_masks") else 0]
    if named not in ALGORITHMS:
        raise ConfigError(not_one_of("--algo", named, ALGORITHMS))
    return named


def load_bare(path: Path, device: str, algo: str | None, vec_normalize: Path | None) -> Agent:
    """With the statistics of `vec_normalize`, or else those that a run has put into the file."""
    config, data = RunConfig(algorithm_of(path, algo)), _stored(path)
    if vec_normalize is None:
        normalizers = unpickle_normalizers(vec_normalize_of(path, path.stem))
    else:
        with reading(vec_normalize, "Give a file that VecNormalize.save() wrote."):
            normalizers = unpickle_normalizers(vec_normalize.read_bytes())
            if not normalizers or not isinstance(normalizers[0], VecNormalize):
                raise TypeError("it holds no VecNormalize")
    # An off-policy model keeps raw observations in any case, so its file does not tell.
    if not normalizers and not config.algorithm.off_policy and data.get(internals.RAW_OBSERVATIONS):
        warnings.warn(
            f"{path} was trained under VecNormalize, and does not hold its statistics. Pass their file as "
            "vec_normalize (--vec-normalize), or give the policy observations that are normalised already.",
            stacklevel=3,
        )
    model, adapter = load_to_act(config, path, device), _unpickled(path, data.get("adapter"))
    return _agent(model, normalizers, adapter, str(vec_normalize or path))


def agent_of(model: BaseAlgorithm) -> Agent:
    """A live model, with the normalisation of its env. It shares the model's policy."""
    where, normalizers, layer = type(model).__name__, normalizers_in(model.env), model.env
    while normalizers and normalizers[0].norm_obs and layer is not normalizers[0]:
        assert isinstance(layer, VecEnvWrapper)
        cls = type(layer)
        if cls.__name__ not in _KNOWN_TO_AN_AGENT and package_of(cls.__module__) != "vecmask":
            what = f"its env has a {cls.__name__} around VecNormalize, which may change observations."
            raise ConfigError(Problem(where, what, "Put that wrapper inside VecNormalize."))
        layer = layer.venv
    # The Agent adapts the spaces, so the model must not do it again.
    adapter = vars(twin := copy.copy(model)).pop("adapter", None)
    agent = _agent(twin, normalizers, adapter, where)
    if model.env is not None:
        own = parts(model.env.unwrapped.observation_space).values()
        agent.raw_shapes = [space.shape for space in own if space.shape]
    return agent


def _agent(model: BaseAlgorithm, normalizers: list[Any], adapter: SpaceAdapter | None, where: str) -> Agent:
    normalizer, *inner = [one for one in normalizers if one is None or one.norm_obs] or [None]
    if inner:
        what = "was trained on observations that were normalised twice, which needs a live VecEnv."
        raise ConfigError(Problem(where, what, "Use the model's own predict, on that VecEnv."))
    n_stack = 1 if normalizer is None else _frames_over(normalizer, model, where)
    return Agent(model, normalizer, n_stack, adapter=adapter)


def _frames_over(normalizer: VecNormalize, model: BaseAlgorithm, where: str) -> int:
    """How many of the observations that were normalised make one of the model's."""
    raw, seen = parts(normalizer.observation_space), parts(model.observation_space)
    counts = {_size(seen.get(key)) / _size(space) for key, space in raw.items()}
    if len(counts) > 1 or not (count := counts.pop()) or not count.is_integer():
        what = f"the statistics are of {normalizer.observation_space}, not of {model.observation_space}."
        raise ConfigError(Problem(where, what, "Use those of its training, under the same keys."))
    return int(count)


def _size(space: spaces.Space | None) -> int:
    return 0 if space is None else math.prod(space.shape or ())
