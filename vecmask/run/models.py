"""Model files: SB3's zip, with what belongs to that model inside it.

One file means one rename, so a model and its VecNormalize can never come from different moments. SB3 ignores
the extra members, and the zip's checksums show any damage.
"""

import io
import json
import pickle
import zipfile
from pathlib import Path
from typing import TYPE_CHECKING, Any

from vecmask.algos.compiled_model import CompiledModel
from vecmask.config.run_config import RunConfig
from vecmask.errors import ConfigError, NonFiniteUpdateError, Problem
from vecmask.run.files import check_model_is_whole, read_settings_file, reading, replacing, write_bytes
from vecmask.run.folder import RunFolder
from vecmask.run.record import read_record
from vecmask.run.upgrade import upgrade_statistics

if TYPE_CHECKING:  # Reading a file loads no torch.
    from stable_baselines3.common.base_class import BaseAlgorithm

_STATISTICS_MEMBER = "vecmask/vecnormalize.pkl"


def check_weights(model: "BaseAlgorithm") -> None:
    for name, weights in model.policy.named_parameters():
        if not weights.isfinite().all():
            raise NonFiniteUpdateError.at(model.num_timesteps, f"the weights {name}")


def save_model(model: "BaseAlgorithm", path: Path, **extras: object) -> None:
    """Write the model with its VecNormalize and `extras`. One that has diverged replaces nothing."""
    check_weights(model)
    stock = _stock_zip(model)
    statistics = _statistics_of(model)
    with replacing(path) as file:
        file.write(stock.getbuffer())
        with zipfile.ZipFile(file, "a") as archive:
            if statistics:
                archive.writestr(_STATISTICS_MEMBER, statistics)
            for name, value in extras.items():
                if value is not None:
                    with archive.open(f"vecmask/{name}.pkl", "w", force_zip64=True) as member:
                        pickle.dump(value, member, pickle.HIGHEST_PROTOCOL)


def _stock_zip(model: "BaseAlgorithm") -> io.BytesIO:
    """Return what `model.save` writes, with the model's true counters.

    The zoo's ParallelTrainCallback has `save` write the copy that it trains, which counts no steps.
    """
    from stable_baselines3.common.save_util import data_to_json

    from vecmask.algos.internals import COUNTERS

    saved = io.BytesIO()
    model.save(saved)
    with zipfile.ZipFile(saved) as archive:
        data = json.loads(archive.read("data"))
        if data.get("num_timesteps") == model.num_timesteps:
            return saved
        data |= json.loads(data_to_json({name: getattr(model, name) for name in COUNTERS}))
        counted = io.BytesIO()
        with zipfile.ZipFile(counted, "w") as copy:
            for name in archive.namelist():
                if name == "data":
                    copy.writestr(name, json.dumps(data, indent=4))
                else:
                    copy.writestr(name, archive.read(name))
    return counted


def _statistics_of(model: "BaseAlgorithm") -> bytes | None:
    from vecmask.vec.normalizers import pickle_normalizers

    return pickle_normalizers(model.get_vec_normalize_env())


def write_vec_normalize(model: "BaseAlgorithm", folder: RunFolder) -> None:
    """Write the copy of the model's VecNormalize that the zoo reads."""
    statistics = _statistics_of(model)
    if statistics:
        write_bytes(folder.statistics_file, statistics)


def read_extra(path: Path, name: str) -> Any:
    """Return what `save_model` was given under this name, or None."""
    with reading(path), zipfile.ZipFile(path) as archive:
        if f"vecmask/{name}.pkl" not in archive.namelist():
            return None
        with archive.open(f"vecmask/{name}.pkl") as member:
            return pickle.load(member)


def compiled_model_of(path: Path, with_statistics: bool) -> tuple[CompiledModel, bytes] | None:
    """Return a file's compiled form, if it has one, and all its bytes. One with a replay buffer is too large.

    :param with_statistics: the form must have those of the file's own `VecNormalize`
    """
    with reading(path), path.open("rb") as file, zipfile.ZipFile(file) as archive:
        names = archive.namelist()
        if "vecmask/replay_buffer.pkl" in names or (with_statistics and _STATISTICS_MEMBER not in names):
            return None
        compiled = CompiledModel.in_archive(archive)
        if compiled is None:
            return None
        file.seek(0)
        return compiled, file.read()


def vec_normalize_of(model_path: Path, env_name: str) -> bytes | None:
    """Return a model's VecNormalize, pickled. A file that stock SB3 wrote has only that of its run."""
    check_model_is_whole(model_path, "Restore it, or use another of the run's models.")
    home = model_path.parent
    if home.name == "checkpoints":
        home = home.parent
    folder = RunFolder(home, env_name)
    with zipfile.ZipFile(model_path) as archive:
        if _STATISTICS_MEMBER in archive.namelist():
            pickled: bytes | None = archive.read(_STATISTICS_MEMBER)
        else:
            pickled = _statistics_of_the_run(folder)
        if not pickled or not folder.record.exists():
            return pickled
        try:
            record = read_record(folder)
        except ConfigError:  # Whoever needs the record reports its damage.
            return pickled
        return upgrade_statistics(pickled, archive, record)


def _statistics_of_the_run(folder: RunFolder) -> bytes | None:
    path = folder.statistics_file
    if not path.exists() and not _normalizes(folder):
        return None
    with reading(path, "The agent was trained with normalize. Restore the file, or use another model."):
        pickled = path.read_bytes()
        pickle.loads(pickled)  # So that damage is named here.
    return pickled


def _normalizes(folder: RunFolder) -> bool:
    if not folder.settings_file.exists():
        return False
    return RunConfig().with_values(read_settings_file(folder.settings_file)).normalizes


def required_vec_normalize(model_path: Path, folder: RunFolder, config: RunConfig) -> bytes | None:
    """Do as `vec_normalize_of` does, but refuse a model that has none though `config` normalises."""
    pickled = vec_normalize_of(model_path, folder.env_name)
    has_wrapper = any(wrapper.is_normalizer for wrapper in config.params.vec_env_wrapper)
    if pickled is None and (has_wrapper or config.normalizes):
        what = "is missing, and the agent was trained on normalised observations."
        fix = "Restore it, or use another model."
        raise ConfigError(Problem(str(folder.statistics_file), what, fix, code="no-such-file"))
    return pickled
