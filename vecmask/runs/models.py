"""Model files: SB3's zip, with what belongs to that model inside it.

One file means one rename, so a model and its VecNormalize can never come from different moments. SB3 ignores
the extra members, and the zip's checksums show any damage.
"""

import io
import json
import pickle
import zipfile
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.save_util import data_to_json

from vecmask.algos.internals import COUNTERS, STEPS_AT_START
from vecmask.config.run_config import RunConfig
from vecmask.errors import ConfigError, NonFiniteUpdateError, Problem
from vecmask.runs.damage import damage_in, reading
from vecmask.runs.files import replacing
from vecmask.runs.folder import RunFolder
from vecmask.runs.record import read_record, read_settings_file
from vecmask.vec.normalize import RESTORED_IN_PLACE, pickle_normalizers, unpickle_normalizers

VEC_NORMALIZE_FILE = "vecnormalize.pkl"


def check_weights(model: BaseAlgorithm) -> None:
    for name, weights in model.policy.named_parameters():
        if not torch.isfinite(weights).all():
            raise NonFiniteUpdateError.at(model.num_timesteps, f"the weights {name}")


def save_model(model: BaseAlgorithm, path: Path, **extras: object) -> None:
    """Write the model with its VecNormalize and `extras`. One that has diverged replaces nothing."""
    check_weights(model)
    stock = _stock_zip(model)
    with replacing(path) as file:
        file.write(stock.getbuffer())
        with zipfile.ZipFile(file, "a") as archive:
            if statistics := pickle_normalizers(model.get_vec_normalize_env()):
                archive.writestr(f"vecmask/{VEC_NORMALIZE_FILE}", statistics)
            for name, value in extras.items():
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
    folder = model_path.parent.parent if model_path.parent.name == "checkpoints" else model_path.parent
    run, member = RunFolder(folder, env_name), f"vecmask/{VEC_NORMALIZE_FILE}"
    with zipfile.ZipFile(model_path) as archive:
        pickled = archive.read(member) if member in archive.namelist() else _statistics_of_the_run(run)
        if pickled and _went_on_in_a_second_layer(pickled, archive, run):
            return pickled + pickle.dumps(None)
    return pickled


def _statistics_of_the_run(run: RunFolder) -> bytes | None:
    shared, settings = run.params / VEC_NORMALIZE_FILE, run.params / "config.yml"
    if not shared.exists() and not (settings.exists() and _normalizes(settings)):
        return None
    with reading(shared, "The agent was trained with normalize. Restore the file, or use another model."):
        pickle.loads(data := shared.read_bytes())
    return data


def _normalizes(settings: Path) -> bool:
    return RunConfig().with_values(read_settings_file(settings)).normalizes


def _went_on_in_a_second_layer(pickled: bytes, model: zipfile.ZipFile, folder: RunFolder) -> bool:
    """Version 0.1.0 resumed a `vec_env_wrapper`'s statistics on top of a new one, and saved only the top."""
    record: dict[str, Any] = {}
    with suppress(ConfigError):  # Whoever needs the record reports its damage.
        record = read_record(folder) or {}
    if "VecNormalize" not in str(record.get("config", {}).get("vec_env_wrapper")):
        return False
    (saved, *others), data = unpickle_normalizers(pickled), json.loads(model.read("data"))
    went_on = data.get(STEPS_AT_START, 0) > 0 or saved.ret_rms.count > data["num_timesteps"] + 1
    return went_on and not others and RESTORED_IN_PLACE not in vars(saved)


def required_vec_normalize(model_path: Path, folder: RunFolder, config: RunConfig) -> bytes | None:
    vec_normalize = vec_normalize_of(model_path, folder.env_name)
    wraps = any(one.is_normalizer for one in config.get("vec_env_wrapper", ()))
    if vec_normalize is None and (wraps or config.normalizes):
        what = "is missing, and the agent was trained on normalised observations."
        fix = "Restore it, or use another model."
        raise ConfigError(Problem(str(folder.params / VEC_NORMALIZE_FILE), what, fix))
    return vec_normalize


def write_vec_normalize(model: BaseAlgorithm, folder: Path) -> None:
    """Write the copy of the model's VecNormalize that the zoo reads."""
    if statistics := pickle_normalizers(model.get_vec_normalize_env()):
        with replacing(folder / VEC_NORMALIZE_FILE) as file:
            file.write(statistics)
