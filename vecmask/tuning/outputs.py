"""The files that a study leaves: best.yml, trials.csv and its plots."""

import importlib.util
import json
import warnings
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from optuna.trial import FrozenTrial

from vecmask.config import yaml_files
from vecmask.config.expressions import as_text
from vecmask.config.references import MAIN, Values, as_json
from vecmask.config.run_config import REWARD, RunConfig
from vecmask.errors import SaveError, one_line
from vecmask.redaction import without_passwords
from vecmask.results.tables import write_csv
from vecmask.runs.files import replacing, write_text
from vecmask.seeds import Stream
from vecmask.tuning.confirm import Candidate, best_of
from vecmask.tuning.storage import STORAGE_ERRORS
from vecmask.tuning.study import Study

_PLOT_SETTINGS: Any = {"text.parse_math": False, "interactive": False}


def write_outputs(study: Study, ranked: list[Candidate], folder: Path) -> Iterator[str]:
    """Write the study's files, and yield a note for anything that could not be written."""
    if best := best_of(ranked):
        yield from _write_best(study, best, folder / "best.yml")
    elif ranked:  # An earlier command's would name a trial that is now known to crash.
        (folder / "best.yml").unlink(missing_ok=True)
    confirmed = {candidate.number: candidate.fresh_mean for candidate in ranked}
    trials = study.read(study.trials)
    recorded = (name for trial in trials for name in trial.user_attrs.get("means", ()))
    measures = list(dict.fromkeys([REWARD, *study.config.metrics, *recorded]))
    rows = [_row(trial, confirmed, measures) for trial in trials]
    write_csv(folder / "trials.csv", rows)
    if not ranked:
        return
    if study.flags.no_optim_plots:
        return
    if importlib.util.find_spec("matplotlib") is None:
        yield "The plots need matplotlib: pip install 'vecmask[report]'"
    else:
        yield from _plot(study, folder)


def best_config(study: Study, best: Candidate) -> RunConfig:
    """To train with, at full length: trials are often cut short with -n."""
    tuned = study.config
    config = tuned.with_paths(best.settings, "best").without("search")
    if study.purpose == Stream.HELD_OUT:  # That set has picked this trial, so it is held out no more.
        config = config.with_values({"eval_seed": tuned.get("eval_seed", 0) + 1})
    if own := config.settings["n_timesteps"].overridden:
        steps = config.with_values({"n_timesteps": own.value}).n_timesteps
        config = config.with_values({"n_timesteps": max(steps, tuned.n_timesteps)})
    return config.without("policy_kwargs") if config.trained_agent else config


def _write_best(study: Study, best: Candidate, path: Path) -> Iterator[str]:
    tuned, config = study.config, best_config(study, best)
    header = f"# Trial {best.number}, scored after {tuned.n_timesteps:,} steps.\n"
    if config.trained_agent:
        header += f"# Train it with -i {config.trained_agent!r}, which has the policy.\n"
    entry = _entry(config)
    if objects := [key for key, value in entry.items() if not yaml_files.is_plain(value)]:
        yield f"YAML cannot hold the Python objects in {', '.join(objects)}: best.yml has only their text."
    write_text(path, header + yaml_files.dump({config.env.removeprefix(f"{MAIN}:"): entry}))


def _entry(config: RunConfig) -> Values:
    entry = {key: setting.value for key, setting in config.settings.items()}
    for key, value in config.hyperparams.items():
        if isinstance(value, dict):
            # With a class or an array in it, as the text that the zoo takes too.
            is_data = yaml_files.is_plain(value) and as_json(value) == value
            entry[key] = value if is_data else as_text(value)
        elif (key.endswith(("_class", "policy")) and not isinstance(value, str)) or key == "train_freq":
            entry[key] = as_json(value)
    return entry


def _row(trial: FrozenTrial, confirmed: dict[int, float | None], measures: Sequence[str]) -> Values:
    attributes = without_passwords(trial.user_attrs)
    row = {
        "number": trial.number,
        "state": trial.state.name,
        "value": trial.value,
        "confirmed": confirmed.get(trial.number),
        "seconds": trial.duration and round(trial.duration.total_seconds(), 2),
        **{key: attributes.get(key) for key in ("seed", "outcome", "cause", "retry_of", "stop_reason")},
        **{f"mean_{name}": attributes.get("means", {}).get(name) for name in measures},
    }
    settings = attributes.get("settings", {}).items()
    row |= {path: json.dumps(value) if isinstance(value, list | dict) else value for path, value in settings}
    return row | {f"params_{name}": value for name, value in without_passwords(trial.params).items()}


def _plot(study: Study, folder: Path) -> Iterator[str]:
    import matplotlib
    from matplotlib import pyplot
    from optuna.visualization import matplotlib as plots

    drawings: list[Callable] = [plots.plot_optimization_history, plots.plot_param_importances]
    for name, draw in zip(("history", "importance"), drawings, strict=True):
        theirs = set(pyplot.get_fignums())  # A notebook's own figures stay open.
        try:
            with warnings.catch_warnings(action="ignore"), matplotlib.rc_context(_PLOT_SETTINGS):
                figure = draw(study.optuna, target_name=study.config.objective.measure).figure
                with replacing(folder / f"{name}.png") as file:
                    figure.savefig(file, format="png", bbox_inches="tight", dpi=110)
        except (
            ValueError,
            RuntimeError,
            ImportError,
            ZeroDivisionError,
            SaveError,
            *STORAGE_ERRORS,
        ) as error:
            yield f"There is no {name} plot: {one_line(error)}"
        finally:
            for number in set(pyplot.get_fignums()) - theirs:
                pyplot.close(number)
