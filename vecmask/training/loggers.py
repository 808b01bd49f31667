"""Where SB3's metrics go: the terminal, TensorBoard, and Weights & Biases."""

import inspect
import json
import sys
import textwrap
import time
from pathlib import Path

from stable_baselines3.common import logger
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.utils import get_latest_run_id

from vecmask.config.run_config import RunConfig
from vecmask.errors import saving
from vecmask.run.folder import claim_numbered
from vecmask.run.writer import RunWriter
from vecmask.training.video import as_gif

_Exclusions = dict[str, tuple[str, ...]]
_WANDB_EXIT_CODES = {"finished": 0, "interrupted": 255}
"""255 is its own code for Ctrl-C. Any other is a failure."""


def make_logger(config: RunConfig, model: BaseAlgorithm, writer: RunWriter | None) -> logger.Logger:
    """Return the model's logger. A trial that keeps no files has no `writer`, and logs to no tracker."""
    outputs: list[logger.KVWriter] = []
    if config.verbose > 1 or (config.verbose and config.log_interval > 0):
        outputs.append(logger.HumanOutputFormat(sys.stdout))
    folder = None
    if writer is not None and config.tensorboard_log:
        folder = writer.record.get("tensorboard") or str(_new_tb_folder(config, model, writer).resolve())
        writer.update(tensorboard=folder)
        outputs.append(_TensorBoard(folder, writer))
    if writer is not None and config.track:
        outputs.append(_WeightsAndBiases(config, writer))
    return logger.Logger(folder, outputs)


def _new_tb_folder(config: RunConfig, model: BaseAlgorithm, writer: RunWriter) -> Path:
    """Make the run's TensorBoard folder: `<tb>/<env>/PPO_1`, as in the zoo."""
    parent = Path(config.tensorboard_log, writer.folder.env_name)
    name = inspect.signature(model.learn).parameters["tb_log_name"].default
    first = get_latest_run_id(str(parent), name) + 1
    return claim_numbered(lambda number: parent / f"{name}_{number}", first)


def _description(writer: RunWriter) -> dict[str, object]:
    return {key: writer.record[key] for key in ("seed", "plan", "config", "versions")}


class _TensorBoard(logger.TensorBoardOutputFormat):
    """SB3's writer, made resumable. A value that is a `Path` is a video, here and for Weights & Biases."""

    def __init__(self, folder: str, writer: RunWriter) -> None:
        from torch.utils.tensorboard import SummaryWriter

        # TensorBoard hides what an earlier start of the run logged from `purge_step` on.
        steps = writer.record["num_timesteps"]
        self._folder = folder
        with saving(folder):
            self.writer = SummaryWriter(folder, purge_step=steps + 1)
        self._is_closed = False  # SB3's own __init__ would set this, and open a second event file.
        # Indented, so that it is not read as Markdown.
        text = textwrap.indent(json.dumps(_description(writer), indent=2), "    ")
        with saving(folder):
            self.writer.add_text("config", text, steps)

    def write(self, key_values: dict[str, object], key_excluded: _Exclusions, step: int = 0) -> None:
        from tensorboard.compat.proto.summary_pb2 import Summary

        events = self.writer.file_writer
        with saving(self._folder):
            for key, value in key_values.items():
                if isinstance(value, Path) and events is not None:
                    # To TensorBoard a video is a GIF. `add_video` would want all its frames in memory.
                    image = Summary.Image(encoded_image_string=as_gif(value))
                    events.add_summary(Summary(value=[Summary.Value(tag=key, image=image)]), step)
            super().write(key_values, key_excluded, step)

    def close(self) -> None:
        with saving(self._folder):
            super().close()


class _WeightsAndBiases(logger.KVWriter):
    def __init__(self, config: RunConfig, writer: RunWriter) -> None:
        import wandb

        self._video = wandb.Video
        self._writer = writer
        self.run = wandb.init(
            id=writer.record.get("wandb_id"),
            resume="allow" if "wandb_id" in writer.record else None,
            name=config.name or f"{config.env}__{config.algo}__{config.seed}__{int(time.time())}",
            project=config.wandb_project_name,
            entity=config.wandb_entity,
            group=config.wandb_group,
            tags=list(config.wandb_tags),
            config=_description(writer),
            dir=str(writer.folder.path),
        )
        self.run.define_metric("*", step_metric="global_step")
        writer.update(wandb_id=self.run.id)

    def write(self, key_values: dict[str, object], key_excluded: _Exclusions, step: int = 0) -> None:
        metrics = logger.filter_excluded_keys(key_values, key_excluded, "tensorboard")
        scalars = {key: value for key, value in metrics.items() if hasattr(value, "__float__")}
        paths = {key: value for key, value in metrics.items() if isinstance(value, Path)}
        videos = {key: self._video(str(path), format="mp4") for key, path in paths.items()}
        with saving(self.run.dir):
            self.run.log({**scalars, **videos, "global_step": step})

    def close(self) -> None:
        self.run.finish(_WANDB_EXIT_CODES.get(self._writer.record["status"], 1))
