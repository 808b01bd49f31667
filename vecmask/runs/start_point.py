"""Find the model that a stopped run goes on from. It loads no torch and changes nothing."""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from vecmask.errors import ConfigError, Problem
from vecmask.runs.damage import damage_in, steps_in
from vecmask.runs.folder import RunFolder
from vecmask.runs.record import Record


@dataclass(frozen=True)
class StartPoint:
    """`path` is None for a run that was killed before it saved anything.

    :param damaged: what is wrong with each model that was passed over
    """

    steps: int
    path: Path | None
    damaged: dict[Path, str]


def find_start_point(folder: RunFolder, record: Record) -> StartPoint:
    """The newest whole checkpoint, or the final model if that is newer. With no checkpoint, the best too."""
    damaged: dict[Path, str] = {}

    def is_whole(path: Path) -> bool:
        if path.exists() and (damage := damage_in(path)):
            damaged[path] = damage
        return path.exists() and path not in damaged

    newest = next((pair for pair in folder.checkpoints() if is_whole(pair[1])), None)
    found = [newest] if newest else []
    for path in (folder.final_model, folder.best_model):
        if is_whole(path) and (path == folder.final_model or not newest):
            with suppress(ConfigError):
                found.append((steps_in(path), path))
    if record["status"] == "finished":
        # A checkpoint or a best model of its last step was saved before its last update.
        found.sort(key=lambda pair: pair[1] != folder.final_model)
    if found:
        return StartPoint(*max(found, key=lambda pair: pair[0]), damaged)
    if damaged or record["num_timesteps"] or folder.evaluations.exists():
        names = "".join(f" {path.name} is damaged ({damage})." for path, damage in damaged.items())
        what = f"the run in {folder.path} has no whole checkpoint or model left to go on from.{names}"
        fix = f"Restore {folder.final_model.name} or checkpoints/, or leave out --resume to start a new run."
        raise ConfigError(Problem("--resume", what, fix))
    return StartPoint(0, None, {})
