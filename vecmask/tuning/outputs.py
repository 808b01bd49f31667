"""The files that a study leaves: best.yml, trials.csv and its plots."""

import importlib.util
import json
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path

from optuna.trial import FrozenTrial

from vecmask.config import yaml_files
from vecmask.config.expressions import as_text
from vecmask.config.references import Values, as_json
from vecmask.config.run_config import RunConfig
from vecmask.errors import one_line
from vecmask.results.tables import write_csv
from vecmask.runs.files import replacing, write_text
from vecmask.tuning.confirm import Candidate
from vecmask.tuning.study import Study


def write_outputs(study: Study, ranked: list[Candidate], folder: Path) -> Iterator[str]:
    """Write the study's files, and yield a note for anything that could not be written."""
    confirmed = {candidate.number: candidate.rank[1] for candidate in ranked if candidate.confirmed}
    write_csv(folder / "trials.csv", [_row(trial, confirmed) for trial in study.trials()])
    if not ranked:
        return
    entry = _entry(study.config.with_paths(ranked[0].settings, "best").without("search"))
    if objects := [key for key, value in entry.items() if not yaml_files.is_plain(value)]:
        yield f"YAML cannot hold the Python objects in {', '.join(objects)}: best.yml has only their text."
    text = yaml_files.dump({study.config.env: entry})
    write_text(folder / "best.yml", f"# Trial {ranked[0].number}.\n{text}")
    if study.flags.no_optim_plots:
        return
    if importlib.util.find_spec("matplotlib") is None:
        yield "The plots need matplotlib: pip install 'vecmask[report]'"
    else:
        yield from _plot(study, folder)


def _entry(config: RunConfig) -> Values:
    entry = {key: setting.value for key, setting in config.settings.items()}
    for key, value in config.hyperparams.items():
        if isinstance(value, dict):
            # With a class in it, as the text that the zoo takes too.
            entry[key] = value if as_json(value) == value else as_text(value)
        elif (key.endswith(("_class", "policy")) and not isinstance(value, str)) or key == "train_freq":
            entry[key] = as_json(value)
    return entry


def _row(trial: FrozenTrial, confirmed: dict[int, float]) -> Values:
    attributes = trial.user_attrs
    row = {
        "number": trial.number,
        "state": trial.state.name,
        "value": trial.value,
        "confirmed": confirmed.get(trial.number),
        "seconds": trial.duration and round(trial.duration.total_seconds(), 2),
        **{key: attributes.get(key) for key in ("seed", "outcome", "cause", "retry_of")},
    }
    settings = attributes.get("settings", {}).items()
    row |= {path: json.dumps(value) if isinstance(value, list | dict) else value for path, value in settings}
    return row | {f"params_{name}": value for name, value in trial.params.items()}


def _plot(study: Study, folder: Path) -> Iterator[str]:
    import matplotlib

    matplotlib.use("agg")
    from matplotlib import pyplot
    from optuna.visualization import matplotlib as plots

    drawings: list[Callable] = [plots.plot_optimization_history, plots.plot_param_importances]
    for name, draw in zip(("history", "importance"), drawings, strict=True):
        try:
            with warnings.catch_warnings(action="ignore"), matplotlib.rc_context({"text.parse_math": False}):
                figure = draw(study.optuna).figure
                with replacing(folder / f"{name}.png") as file:
                    figure.savefig(file, format="png", bbox_inches="tight", dpi=110)
        except (ValueError, RuntimeError, ImportError, ZeroDivisionError) as error:
            yield f"There is no {name} plot: {one_line(error)}"
        finally:
            pyplot.close("all")
