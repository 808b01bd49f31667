"""Tell a run from a bare model: a file from `model.save()` that lies in no run. It loads no torch."""

from pathlib import Path

from vecmask.errors import ConfigError, Problem
from vecmask.runs.damage import damage_in
from vecmask.runs.folder import RunFolder
from vecmask.runs.saved import SavedRun


def is_a_run(path: Path) -> bool:
    """Even one that has lost some of its files: its models must not pass for bare ones."""
    folder = RunFolder.at(path)
    has_settings = (folder.params / "args.yml").exists() or (folder.number and folder.params.is_dir())
    return folder.record.exists() or bool(has_settings)


def locate_model(path: Path) -> tuple[SavedRun | None, Path]:
    """The run, if there is one, and the model: the file that is named, or the final one of a run's folder."""
    path = path.absolute()  # Unpickling imports the user's modules, which may change the working folder.
    if not path.exists() and (saved := Path(f"{path}.zip")).is_file():
        path = saved  # `model.save("name")` writes name.zip.
    if not path.is_file() or any(map(is_a_run, path.parents[:2])):
        return SavedRun.at(path)
    if damage := damage_in(path):
        what = f"is damaged, or is not a model: {damage}."
        raise ConfigError(Problem(str(path), what, "Give a run's folder, or a .zip that model.save() wrote."))
    return None, path
