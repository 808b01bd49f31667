"""Model files: SB3's zip, with what belongs to that model inside it.

One file means one rename, so a model and its VecNormalize can never come from different moments. SB3 ignores
the extra members, and the zip's checksums show any damage.
"""

import io
import json
import pickle
import zipfile
from pathlib import Path
from typing import Any

import torch
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.save_util import data_to_json

from vecmask.algos.internals import COUNTERS
from vecmask.config.run_config import RunConfig
from vecmask.errors import ConfigError, NonFiniteUpdateError, Problem
from vecmask.runs.damage import damage_in, reading
from vecmask.runs.files import replacing
from vecmask.runs.folder import RunFolder
from vecmask.runs.record import read_settings_file

VEC_NORMALIZE_FILE = "vecnormalize.pkl"


def check_weights(model: BaseAlgorithm) -> None:
    for name, weights in model.policy.named_parameters():
        if not torch.isfinite(weights).all():
            raise NonFiniteUpdateError.at(model.num_timesteps, f"the weights {name}")


def save_model(model: BaseAlgorithm, path: Path, **extras: object) -> None:
    """Write the model with its VecNormalize and `extras`. One that has diverged replaces nothing."""
    check_weights(model)
    stock = _stock_zip(model)
    members = {"vecnormalize": model.get_vec_normalize_env(), **extras}
    with replacing(path) as file:
        file.write(stock.getbuffer())
        with zipfile.ZipFile(file, "a") as archive:
            for name, value in members.items():
                if value is not None:
                    with archive.open(f"vecmask/{name}.pkl", "w", force_zip64=True) as member:
                        pickle.dump(value, member, pickle.HIGHEST_PROTOCOL)


def _stock_zip(model: BaseAlgorithm) -> io.BytesIO:
    """The zoo's ParallelTrainCallback has `save` write the copy that it trains, which counts no steps."""
    model.save(saved := io.BytesIO())
    with zipfile.ZipFile(saved) as archive:
        data = json.loads(archive.read("data"))
        if data.get("num_timesteps") == model.num_timesteps:
            return saved
        data |= json.loads(data_to_json({name: getattr(model, name) for name in COUNTERS}))
        with zipfile.ZipFile(counted := io.BytesIO(), "w") as copy:
            for name in archive.namelist():
                copy.writestr(name, json.dumps(data, indent=4) if name == "data" else archive.read(name))
    return counted


def read_extra(path: Path, name: str) -> Any:
    """What `save_model` was given under this name, or None."""
    with reading(path), zipfile.ZipFile(path) as archive:
        if f"vecmask/{name}.pkl" not in archive.namelist():
            return None
        with archive.open(f"vecmask/{name}.pkl") as member:
            return pickle.load(member)


def vec_normalize_of(model_path: Path, env_name: str) -> bytes | None:
    """A model's own VecNormalize, pickled. A model of the zoo's has only that of its run."""
    if damage := damage_in(model_path):
        what = f"is damaged, or is not a model: {damage}."
        raise ConfigError(Problem(str(model_path), what, "Restore it, or use another of the run's models."))
    with zipfile.ZipFile(model_path) as archive:
        if (member := f"vecmask/{VEC_NORMALIZE_FILE}") in archive.namelist():
            return archive.read(member)
    folder = model_path.parent.parent if model_path.parent.name == "checkpoints" else model_path.parent
    shared, settings = folder / env_name / VEC_NORMALIZE_FILE, folder / env_name / "config.yml"
    if not shared.exists() and not (settings.exists() and _normalizes(settings)):
        return None
    with reading(shared, "The agent was trained with normalize. Restore the file, or use another model."):
        pickle.loads(data := shared.read_bytes())
    return data


def _normalizes(settings: Path) -> bool:
    return RunConfig().with_values(read_settings_file(settings)).get("normalize", False) is not False


def required_vec_normalize(model_path: Path, folder: RunFolder, config: RunConfig) -> bytes | None:
    vec_normalize = vec_normalize_of(model_path, folder.env_name)
    if vec_normalize is None and config.get("normalize", False) is not False:
        what = "is missing, and the agent was trained on normalised observations."
        fix = "Restore it, or use another model."
        raise ConfigError(Problem(str(folder.params / VEC_NORMALIZE_FILE), what, fix))
    return vec_normalize


def write_vec_normalize(model: BaseAlgorithm, folder: Path) -> None:
    """Write the copy of the model's VecNormalize that the zoo reads."""
    if (vec_normalize := model.get_vec_normalize_env()) is not None:
        with replacing(folder / VEC_NORMALIZE_FILE) as file:
            pickle.dump(vec_normalize, file)
