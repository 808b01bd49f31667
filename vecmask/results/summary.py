"""The one reader of run folders, ours and the zoo's. It loads no torch, unpickles nothing and writes nothing.

A summary opens as few files as it can, so that hundreds of runs list at once. The report adds the curves.
"""

import json
import math
import warnings
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from vecmask.config.algorithms import ALGORITHMS
from vecmask.config.backends import is_vectorised
from vecmask.config.expressions import Unreadable, evaluate_text
from vecmask.config.fingerprints import ADDRESS
from vecmask.config.references import Values, as_json
from vecmask.config.run_config import REWARD, Objective
from vecmask.errors import ConfigError, VecmaskError, one_line
from vecmask.redaction import without_passwords
from vecmask.results.episodes import read_episodes
from vecmask.results.finding import Note
from vecmask.results.scores import PlayerScores
from vecmask.run.samples import Diagnosis, last_sample
from vecmask.runs.damage import read_evaluations, reading, steps_in
from vecmask.runs.folder import RunFolder
from vecmask.runs.record import Record, read_record, read_settings_file, read_zoo_files

LAST_EPISODES = 100
_NOT_COMPARED = ("search", "metrics", "baselines", "final_episodes")
"""Settings that change neither what is learnt nor its score."""


@dataclass
class RunSummary:
    """One run, as its folder was when it was read.

    :param status: run.json's; or "killed", "damaged", or "unfinished" for a run of the zoo's with no model
    :param config: the settings that it ran with, as JSON data
    :param settings: those settings and flags by which runs are told apart
    :param error: why it failed, or what is damaged
    :param means: of the reward and the metrics, from what `scored_by` names
    :param held_out: the final model first, on `held_out_episodes` instances that picked no model
    :param baselines: on the instances of its evaluations
    :param slots_per_env: the steps that one step in a monitor file stands for
    """

    folder: RunFolder
    algo: str
    env: str
    status: str
    name: str | None = None
    seed: int | None = None
    config: Values = field(default_factory=dict)
    settings: Values = field(default_factory=dict)
    record: Record = field(default_factory=dict)
    error: str | None = None
    steps: int = 0
    seconds: float = 0.0
    means: dict[str, float] = field(default_factory=dict)
    scored_by: str = ""
    objective: Objective = field(default_factory=Objective)
    metrics: list[str] = field(default_factory=list)
    held_out: list[PlayerScores] = field(default_factory=list)
    held_out_episodes: int = 0
    baselines: list[PlayerScores] = field(default_factory=list)
    stop_reason: str = ""
    diagnoses: list[Diagnosis] = field(default_factory=list)
    eval_freq: int = 0
    slots_per_env: int = 1

    @property
    def path(self) -> Path:
        return self.folder.path

    @property
    def score(self) -> float | None:
        return self.means.get(self.objective.measure)

    @property
    def flaws(self) -> str:
        """What keeps its final model from beating anybody, in words."""
        return self.held_out[0].flaws if self.held_out else ""

    @property
    def total_steps(self) -> int | None:
        with suppress(KeyError, TypeError, ValueError, OverflowError):
            return int(float(self.config["n_timesteps"]))
        return None

    @property
    def time(self) -> dict[str, float]:
        return self.record.get("time", {})

    @property
    def legal_share(self) -> float | None:
        return self.record.get("legal_share")


def summarize(path: Path, note: Note = lambda _: None) -> RunSummary:
    """It never raises: a run whose record or settings cannot be read is "damaged".

    :param note: is told of each lesser file that is left out
    """
    folder = RunFolder.at(path)
    run = RunSummary(folder, path.absolute().parent.name, folder.env_name, "unfinished")
    try:
        _add_record(run)
        _add_settings(run)
        _add_score(run, note)
        _add_progress(run, note)
    except Exception as error:
        why = str(error) if isinstance(error, VecmaskError) else one_line(error)
        return RunSummary(folder, run.algo, run.env, "damaged", run.name, run.seed, error=why)
    return run


def _add_record(run: RunSummary) -> None:
    folder = run.folder
    if (record := read_record(folder)) is None:
        return
    if record["status"] == "running" and not folder.is_alive():
        record = read_record(folder) or record  # It may have ended since the first look.
        if record["status"] == "running" and not folder.is_alive():
            record["status"] = "killed"
    with reading(folder.record):
        plan, config = record["plan"], record["config"]
        run.record, run.status, run.steps = record, record["status"], record["num_timesteps"]
        run.algo, run.env = str(plan.get("algo", run.algo)), str(plan.get("env", run.env))
        run.name, run.seed = _text(record.get("name")), _seed(record["seed"])
        run.seconds, run.error = record.get("seconds", 0.0), _text(record.get("error"))
        run.objective = Objective(*(config.get("objective") or "max").split(" ", 1))
        names = dict.fromkeys([run.objective.measure, *(config.get("metrics") or ())])
        run.metrics = [str(name) for name in names if name != REWARD]
        run.baselines = [PlayerScores.of(*pair) for pair in record.get("baselines", {}).items()]
        run.diagnoses = [
            Diagnosis(str(one["check"]), str(one["what"]), str(one["fix"]), int(one["steps"]), one["holds"])
            for one in without_passwords(record.get("diagnoses", []))
        ]
        if run.status == "finished":  # In a run that is being extended, these are of its earlier end.
            held_out = record.get("held_out", {})
            run.held_out = [PlayerScores.of(one["name"], one) for one in held_out.get("players", ())]
            run.held_out_episodes = int(held_out.get("n_episodes", 0))
            run.stop_reason = str(record.get("stop_reason") or "")


def _text(value: object) -> str | None:
    return str(value) if value else None


def _seed(value: object) -> int | None:
    return value if isinstance(value, int) and value >= 0 else None


def _read_settings(run: RunSummary) -> tuple[Values, Values]:
    """The flags and the settings. args.yml is slow to parse, so run.json stands in where it can."""
    folder, record = run.folder, run.record
    if not record:  # A folder with neither is the work of a script that used SB3 alone.
        return read_zoo_files(folder, record) if folder.params.exists() else ({}, {})
    recorded = record["config"]
    had = {key: value for key, value in recorded.items() if value is not None and key[:1] != "-"}
    has_own_learner = run.algo in ALGORITHMS and ALGORITHMS[run.algo].ours
    args = {
        "eval_freq": recorded.get("--eval-freq", 0),
        "eval_env_kwargs": recorded.get("--eval-env-kwargs"),
        "trained_agent": (record.get("started_from") or {}).get("path"),
        "learner": "stock" if has_own_learner and record["plan"].get("learner") == "stock" else "auto",
    }
    if run.status == "running" and not (folder.params / "args.yml").exists():  # It is just starting.
        return args, had
    if "started_from" not in record or record["plan"].get("agents"):
        return read_zoo_files(folder, record)
    return args, read_settings_file(folder.params / "config.yml", had)


def _add_settings(run: RunSummary) -> None:
    args, config = _read_settings(run)
    if not run.record:
        run.algo, run.env = str(args.get("algo") or run.algo), str(args.get("env") or run.env)
        run.seed = _seed(args.get("seed"))
        config |= {"n_timesteps": args["n_timesteps"]} if args.get("n_timesteps", 0) > 0 else {}
        config |= {"env_kwargs": args["env_kwargs"]} if args.get("env_kwargs") else {}
    run.eval_freq, run.slots_per_env = args.get("eval_freq", 0), args.get("slots_per_env", 1)
    run.config = _as_data({key: _parsed(value) for key, value in config.items()})
    vec_env = run.record.get("plan", {}).get("vec_env")
    flags = {
        "learner": "stock" if args.get("learner") == "stock" else "vecmask" if run.record else "rl_zoo3",
        "vec_env": is_vectorised(vec_env) and vec_env,
        "env_function": run.record.get("functions", {}).get("env"),  # From before there were fingerprints.
        "edited_at": [change["steps"] for change in run.record.get("accepted_changes", ())],
        **{key: args.get(key) for key in ("eval_env_kwargs", "trained_agent")},
    }
    run.settings = {key: value for key, value in run.config.items() if key not in _NOT_COMPARED}
    run.settings |= _as_data({key: value for key, value in flags.items() if value})
    if run.settings.get("objective") == str(Objective()):
        del run.settings["objective"]


def _parsed(value: object) -> object:
    """A config may have a mapping as text: `dict(net_arch=[64])`."""
    if isinstance(value, str) and value.lstrip().startswith(("dict(", "{")):
        with suppress(Unreadable):
            return evaluate_text(value)
    return value


def _as_data(values: Values) -> Values:
    # The zoo and 0.1.0 wrote a lambda with its address, which differs from run to run.
    return json.loads(ADDRESS.sub("", json.dumps(without_passwords(as_json(values)))))


def evaluation_means(run: RunSummary, note: Note) -> tuple[np.ndarray, dict[str, np.ndarray]]:
    """The steps of its evaluations, and each measure's mean at each. Empty if the file is damaged."""
    try:
        with reading(run.folder.evaluations), warnings.catch_warnings(action="ignore"):
            arrays = read_evaluations(run.folder.evaluations)
            rows = {REWARD: arrays["results"], **{key: arrays[key] for key in run.metrics if key in arrays}}
            # As in training, an evaluation has no score unless every episode has the objective.
            return arrays["timesteps"], {
                name: (np.mean if name == run.objective.measure else np.nanmean)(values, axis=1)
                for name, values in rows.items()
            }
    except ConfigError as error:
        note(f"{error} Until then its evaluations are left out.")
        return np.empty(0), {}


def _add_score(run: RunSummary, note: Note) -> None:
    """Of the final model on held-out instances, or else of the last evaluation, or else of training."""
    recorded = run.record.get("score") if run.status == "finished" else None
    means: dict[str, float] = {}
    if run.held_out:
        means = {name: one.value for name, one in run.held_out[0].measures.items()}
        if recorded is None:  # An episode lacked the objective.
            means.pop(run.objective.measure, None)
    elif recorded is not None and run.eval_freq > 0:
        means = {REWARD: recorded}  # An older sweep's final model.
    elif run.folder.evaluations.exists():
        steps, rows = evaluation_means(run, note)
        means = {name: float(row[-1]) for name, row in rows.items()}
        run.steps = max(run.steps, int(steps.max(initial=0)))
    if means or run.held_out:
        run.scored_by = "evaluation"
    elif len(rewards := read_episodes(run.path, note, LAST_EPISODES).rewards):
        sample = last_sample(run.folder.diagnostics)
        means, run.scored_by = (
            {REWARD: float(rewards.mean()), **(sample.metrics if sample else {})},
            "training",
        )
    run.means = {name: mean for name, mean in means.items() if math.isfinite(mean)}


def _add_progress(run: RunSummary, note: Note) -> None:
    """For a run that has not said where it ended: run.json has only the steps of its last checkpoint."""
    if run.record and run.status not in ("running", "killed"):
        return
    if run.record and (sample := last_sample(run.folder.diagnostics)):
        run.steps, run.seconds = max(run.steps, sample.steps), max(run.seconds, sample.seconds)
    elif not _infer_end(run, note) and len((episodes := read_episodes(run.path, note)).lengths):
        run.steps = max(run.steps, int(episodes.lengths.sum()) * run.slots_per_env)
        run.seconds = max(run.seconds, float(episodes.seconds[-1]))


def _infer_end(run: RunSummary, note: Note) -> bool:
    """Whether it is a run of the zoo's that has ended. It records no status, and saves after Ctrl-C too."""
    if run.record or not run.folder.final_model.exists():
        return False
    try:
        run.steps = steps_in(run.folder.final_model)
    except ConfigError as error:
        note(f"{error} Until then the run counts as unfinished.")
        return False
    run.status = "finished" if run.steps >= (run.total_steps or 0) else "interrupted"
    run.seconds = float(read_episodes(run.path, note, last=1).seconds.sum())
    return True
