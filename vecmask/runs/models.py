"""Model files: SB3's zip, with what belongs to that model inside it.

One file means one rename, so a model and its VecNormalize can never come from different moments. SB3 ignores
the extra members, and the zip's checksums show any damage.
"""

import io
import pickle
import zipfile
from pathlib import Path
from typing import Any

import torch
from stable_baselines3.common.base_class import BaseAlgorithm

from vecmask.config.run_config import RunConfig
from vecmask.errors import ConfigError, NonFiniteUpdateError, Problem, one_line
from vecmask.runs.files import replacing
from vecmask.runs.folder import RunFolder

VEC_NORMALIZE_FILE = "vecnormalize.pkl"


def check_weights(model: BaseAlgorithm) -> None:
    for name, weights in model.policy.named_parameters():
        if not torch.isfinite(weights).all():
            raise NonFiniteUpdateError.at(model.num_timesteps, f"the weights {name}")


def save_model(model: BaseAlgorithm, path: Path, **extras: object) -> None:
    """Write the model with its VecNormalize and `extras`. One that has diverged replaces nothing."""
    check_weights(model)
    stock = io.BytesIO()
    model.save(stock)
    members = {"vecnormalize": model.get_vec_normalize_env(), **extras}
    with replacing(path) as file:
        file.write(stock.getbuffer())
        with zipfile.ZipFile(file, "a") as archive:
            for name, value in members.items():
                if value is not None:
                    with archive.open(f"vecmask/{name}.pkl", "w", force_zip64=True) as member:
                        pickle.dump(value, member, pickle.HIGHEST_PROTOCOL)


def read_extra(path: Path, name: str) -> Any:
    """What `save_model` was given under this name, or None."""
    with zipfile.ZipFile(path) as archive:
        if f"vecmask/{name}.pkl" not in archive.namelist():
            return None
        with archive.open(f"vecmask/{name}.pkl") as member:
            return pickle.load(member)


def damage_in(path: Path) -> str | None:
    """What is wrong with a model's zip, or None if it is whole."""
    try:
        with zipfile.ZipFile(path) as archive:
            member = archive.testzip()
    except Exception as error:  # Damage shows as any of a dozen errors.
        return one_line(error)
    return member and f"{member} fails its checksum"


def vec_normalize_of(model_path: Path, env_name: str) -> bytes | None:
    """A model's own VecNormalize, pickled. A model of the zoo's has only that of its run."""
    folder = model_path.parent.parent if model_path.parent.name == "checkpoints" else model_path.parent
    shared, member = folder / env_name / VEC_NORMALIZE_FILE, f"vecmask/{VEC_NORMALIZE_FILE}"
    try:
        with zipfile.ZipFile(model_path) as archive:
            if member in archive.namelist():
                return archive.read(member)
        return shared.read_bytes() if shared.is_file() else None
    except Exception as error:
        what = f"it, or its normalisation statistics, cannot be read: {one_line(error)}."
        raise ConfigError(Problem(str(model_path), what, "Use another of the run's models.")) from error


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
