"""`vecmask.export`."""

import os
from pathlib import Path
from typing import TYPE_CHECKING

from vecmask.errors import ConfigError, missing_extra
from vecmask.preflight.flag_rules import file_can_be_written

if TYPE_CHECKING:
    from stable_baselines3.common.base_class import BaseAlgorithm

    from vecmask.algos.agent import Agent

DEFAULT_FILE = "policy.onnx"


def export(
    model: "BaseAlgorithm | Agent | str | os.PathLike[str]",
    path: str | os.PathLike[str] = DEFAULT_FILE,
    *,
    algo: str | None = None,
    vec_normalize: str | os.PathLike[str] | None = None,
) -> Path:
    """Write the deterministic policy as ONNX, with its normalisation and masking inside.

    Beside the action it gives `probabilities` and `values`, as an `Agent` does, where the policy has them.
    The file is written only once onnxruntime has agreed with torch. It needs `pip install 'vecmask[onnx]'`.

    :param model: a `Run` or its folder, a model's file, what `load` returns, or a live model, ours or stock.
        A live one brings the `VecNormalize` of its env, and can go on training afterwards.
    :param path: the .onnx file to write
    :param algo: for a file that is in no run, as in `load`
    :param vec_normalize: likewise
    :return: `path`

    Example::

        model = vecmask.MaskablePPO("MlpPolicy", gym.make("Taxi-v4"), n_steps=64).learn(64)
        vecmask.export(model, "taxi.onnx")
    """
    path = Path(path)
    missing = [one for name in ("onnxruntime", "onnxscript") for one in missing_extra("export", name, "onnx")]
    if problems := [*missing[:1], *file_can_be_written("-o", path, (".onnx",))]:
        raise ConfigError(*problems)

    from vecmask.api.host import as_a_guest

    with as_a_guest():
        from vecmask.reports.onnx_export import write_onnx

        write_onnx(model, path.absolute(), algo, vec_normalize)
    return path
