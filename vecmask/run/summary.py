"""How a run stands at one moment: its status, its scores and its curves.

A summary loads no torch, unpickles nothing and writes nothing. It opens as few files as it can, so that
hundreds of runs list at once. Only the report adds the curves.
"""

import math
import warnings
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from vecmask.config.algorithms import ALGORITHMS
from vecmask.config.backends import is_vectorised
from vecmask.config.declarations import Tag
from vecmask.config.expressions import Unreadable, evaluate_text
from vecmask.config.references import Values, as_json
from vecmask.config.run_config import REWARD, Objective
from vecmask.config.settings import keys_with
from vecmask.errors import ConfigError, VecmaskError, one_line
from vecmask.play.standings import Flaws, Standings, standings_in
from vecmask.play.verdicts import Estimate
from vecmask.redaction import without_passwords
from vecmask.run.curves import Curves, add_curve, curve_name, training_curves
from vecmask.run.files import Note, reading
from vecmask.run.folder import RunFolder
from vecmask.run.logs import Diagnosis, last_sample, read_episodes, read_evaluations
from vecmask.run.record import is_ours, read_flags, read_record, read_settings, recorded_settings
from vecmask.run.upgrade import Record, upgrade_settings

LAST_EPISODES = 100


@dataclass(frozen=True)
class PlayerScores:
    """What a run's record has of one player: a model of its own, or a baseline.

    :param measures: the means that it has, each with its interval over the episodes
    :param versus_first: on the objective, its paired difference from the final model
    :param verdict: a `Verdict` from its own side, where the run has recorded one
    :param lacking: the episodes that have no number for the objective
    """

    name: str
    measures: dict[str, Estimate]
    versus_first: Estimate | None = None
    verdict: str = ""
    illegal_actions: int = 0
    lacking: int = 0

    @classmethod
    def of(cls, name: str, scores: Record) -> "PlayerScores":
        """Read back what `summary_of` has made of a player's scores."""
        measures = {}
        for measure, mean in {REWARD: scores["mean_reward"], **scores["metrics"]}.items():
            estimate = _estimate(mean, *scores["intervals"][measure])
            if estimate is not None:
                measures[measure] = estimate
        paired = scores.get("versus_first", {})  # A baseline has none until the final score.
        return cls(
            name=str(name),
            measures=measures,
            versus_first=_estimate(paired.get("difference"), paired.get("low"), paired.get("high")),
            verdict=str(paired.get("verdict", "")),
            illegal_actions=int(scores["illegal_actions"]),
            lacking=int(scores["episodes_without_objective"]),
        )

    @property
    def flaws(self) -> Flaws:
        return Flaws(self.illegal_actions, self.lacking)


def _estimate(value: float | None, low: float | None, high: float | None) -> Estimate | None:
    if value is None or not math.isfinite(value):
        return None
    if low is None or high is None:
        return Estimate(float(value))
    return Estimate(float(value), float(low), float(high))


@dataclass(frozen=True)
class BenchmarkScores:
    """What a run's record has of one player on the `test_instances`.

    :param by_group: the mean gap in percent, or where no instance has a reference, the mean objective
    :param overall: the same, of all the instances
    :param by_name: the same, of each
    :param behind_in: the groups in which the run's final model has the worse mean
    """

    name: str
    are_gaps: bool
    overall: float | None
    by_group: dict[str, float | None]
    by_name: dict[str, float | None]
    seconds: float | None
    behind_in: list[str]

    @classmethod
    def of(cls, player: Record, objective: Objective) -> "BenchmarkScores":
        def objective_in(row: Record, reward_key: str) -> float | None:
            return row[reward_key] if objective.measure == REWARD else row["metrics"][objective.measure]

        episodes = player["episodes"]
        are_gaps = any(episode["reference"] for episode in episodes)
        groups = player["by_group"]
        overall = player["mean_gap"] if are_gaps else objective_in(player, "mean_reward")
        if not are_gaps and player["episodes_without_objective"]:
            overall = None
        return cls(
            name=str(player["name"]),
            are_gaps=are_gaps,
            overall=overall,
            by_group={name: group["mean_gap" if are_gaps else "mean"] for name, group in groups.items()},
            by_name={
                row["name"]: row["gap"] if are_gaps else objective_in(row, "reward") for row in episodes
            },
            seconds=player["seconds"],
            behind_in=[name for name, group in groups.items() if _is_ahead(group["versus_first"], objective)],
        )


def _is_ahead(paired: Record, objective: Objective) -> bool:
    return paired["verdict"] == "beats" or objective.sign * (paired["difference"] or 0) > 0


@dataclass
class RunSummary:
    """What `Run.summary` gives: the numbers of a run, as its folder was when it was read.

    :param status: the record's, or "killed", or "damaged"
    :param config: the settings that it ran with, as JSON data
    :param settings: those settings and flags by which runs are told apart
    :param record: empty for a damaged run
    :param error: why it failed, or what is damaged
    :param means: of the reward and the metrics, from what `scored_by` names
    :param held_out: the final model first, on `held_out_episodes` instances that picked no model
    :param test: the final model first, on the `test_instances`
    :param baselines: on the instances of its evaluations
    :param curves: none until `add_curves`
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
    time: dict[str, float] = field(default_factory=dict)
    legal_share: float | None = None
    means: dict[str, float] = field(default_factory=dict)
    scored_by: str = ""
    objective: Objective = field(default_factory=Objective)
    metrics: list[str] = field(default_factory=list)
    held_out: list[PlayerScores] = field(default_factory=list)
    held_out_episodes: int = 0
    test: list[BenchmarkScores] = field(default_factory=list)
    baselines: list[PlayerScores] = field(default_factory=list)
    standings: Standings = field(default_factory=dict)
    stop_reason: str = ""
    diagnoses: list[Diagnosis] = field(default_factory=list)
    eval_freq: int = 0
    curves: Curves = field(default_factory=dict)

    @property
    def path(self) -> Path:
        return self.folder.path

    @property
    def score(self) -> float | None:
        return self.means.get(self.objective.measure)

    @property
    def flaws(self) -> Flaws:
        """What keeps its final model from beating anybody."""
        return self.held_out[0].flaws if self.held_out else Flaws()

    @property
    def total_steps(self) -> int | None:
        with suppress(KeyError, TypeError, ValueError, OverflowError):
            return int(float(self.config["n_timesteps"]))
        return None

    @property
    def slots_per_env(self) -> int:
        """The steps that one step in a monitor file stands for."""
        return self.record["plan"]["slots_per_env"]


def summarize(folder: RunFolder, note: Note) -> RunSummary:
    """Read a run. It never raises: one whose record or settings cannot be read is "damaged".

    :param note: is told of each lesser file that is left out
    """
    run = RunSummary(folder, folder.path.absolute().parent.name, folder.env_name, "unfinished")
    try:
        record = _current_record(folder, note)
        with reading(folder.record):
            _add_record(run, record)
        _add_settings(run)
        _add_score(run, note)
        if run.status in ("running", "killed", "unfinished"):
            _add_progress(run, note)
    except Exception as error:
        return RunSummary(
            folder, run.algo, run.env, "damaged", run.name, run.seed, error=describe_error(error)
        )
    return run


def describe_error(error: Exception) -> str:
    if isinstance(error, VecmaskError):
        return str(error)
    return one_line(error)


def _current_record(folder: RunFolder, note: Note) -> Record:
    """Return the record, with the status "killed" if it says "running" and no process holds the run."""
    record = read_record(folder, note)
    if record["status"] == "running" and not folder.is_alive():
        record = read_record(folder, note)  # It may have ended since the first look.
        if record["status"] == "running" and not folder.is_alive():
            record["status"] = "killed"
    return record


def _add_record(run: RunSummary, record: Record) -> None:
    config = record["config"]
    run.record = record
    run.algo = record["plan"]["algo"]
    run.env = record["plan"]["env"]
    run.status = record["status"]
    run.steps = record["num_timesteps"]
    run.seconds = record["seconds"]
    run.time = record["time"]
    run.legal_share = record["legal_share"]
    run.eval_freq = config.get("--eval-freq", 0)
    if record["seed"] >= 0:
        run.seed = record["seed"]
    if record.get("name"):
        run.name = str(record["name"])
    if record.get("error"):
        run.error = str(record["error"])
    run.objective = Objective(*(config.get("objective") or "max").split(" ", 1))
    measures = dict.fromkeys([run.objective.measure, *(config.get("metrics") or ())])
    run.metrics = [str(measure) for measure in measures if measure != REWARD]
    run.baselines = [PlayerScores.of(name, scores) for name, scores in record.get("baselines", {}).items()]
    run.diagnoses = [
        Diagnosis(str(row["check"]), str(row["what"]), str(row["fix"]), int(row["steps"]), row["holds"])
        for row in without_passwords(record.get("diagnoses", []))
    ]
    if run.status != "finished":
        return  # In a run that is being extended, the rest is of its earlier end.
    run.stop_reason = str(record.get("stop_reason") or "")
    if "held_out" in record:
        run.held_out = [PlayerScores.of(player["name"], player) for player in record["held_out"]["players"]]
        run.held_out_episodes = int(record["held_out"]["n_episodes"])
    if "test" in record:
        run.test = [BenchmarkScores.of(player, run.objective) for player in record["test"]["players"]]
    run.standings = standings_in(record, record.get("baselines", ()), run.objective)


def _add_settings(run: RunSummary) -> None:
    record = run.record
    if run.status == "running" and not run.folder.flags_file.exists():  # It is just starting.
        typed = {key: value for key, value in recorded_settings(record).items() if value is not None}
    else:
        typed = read_settings(run.folder, record)
    run.config = _as_data({key: _parsed(value) for key, value in typed.items()})
    not_compared = keys_with(Tag.NOT_COMPARED)
    run.settings = {key: value for key, value in run.config.items() if key not in not_compared}
    run.settings |= _as_data({name: value for name, value in _compared_flags(record).items() if value})
    if run.settings.get("objective") == str(Objective()):
        del run.settings["objective"]


def _compared_flags(record: Record) -> Values:
    """Return what tells runs apart beside their settings. The record has it: args.yml is slow to parse."""
    plan = record["plan"]
    flags = {"learner": record["trained_by"]}
    if plan["learner"] == "stock" and plan["algo"] in ALGORITHMS and ALGORITHMS[plan["algo"]].ours:
        flags["learner"] = "stock"
    if is_vectorised(plan["vec_env"]):
        flags["vec_env"] = plan["vec_env"]
    flags["env_function"] = plan.get("env_function")
    flags["edited_at"] = [change["steps"] for change in record.get("accepted_changes", ())]
    flags["eval_env_kwargs"] = record["config"].get("--eval-env-kwargs")
    if record["started_from"]:
        flags["trained_agent"] = record["started_from"]["path"]
    return flags


def _parsed(value: object) -> object:
    """Return a mapping for one that a config has as text, such as `dict(net_arch=[64])`."""
    if isinstance(value, str) and value.lstrip().startswith(("dict(", "{")):
        with suppress(Unreadable):
            return evaluate_text(value)
    return value


def _as_data(values: Values) -> Values:
    return upgrade_settings(without_passwords(as_json(values)))


def _add_score(run: RunSummary, note: Note) -> None:
    """Take that of the final model on held-out instances, or else the last evaluation's, or training's."""
    final_score = None
    if run.status == "finished":
        final_score = run.record.get("score")
    means: dict[str, float] = {}
    if run.held_out:
        means = {measure: estimate.value for measure, estimate in run.held_out[0].measures.items()}
        if final_score is None:  # An episode lacked the objective.
            means.pop(run.objective.measure, None)
    elif final_score is not None and run.eval_freq > 0:
        means = {REWARD: final_score}
    elif run.folder.evaluations.exists():
        steps, rows = _evaluation_means(run, note)
        means = {measure: float(row[-1]) for measure, row in rows.items()}
        run.steps = max(run.steps, int(steps.max(initial=0)))
    if means or run.held_out:
        run.scored_by = "evaluation"
    else:
        means = _training_means(run, note)
        if means:
            run.scored_by = "training"
    run.means = {measure: mean for measure, mean in means.items() if math.isfinite(mean)}


def _evaluation_means(run: RunSummary, note: Note) -> tuple[np.ndarray, dict[str, np.ndarray]]:
    """Return the steps of its evaluations, and each measure's mean at each. A damaged file has none."""
    try:
        with reading(run.folder.evaluations), warnings.catch_warnings(action="ignore"):
            arrays = read_evaluations(run.folder.evaluations)
            rows = {REWARD: arrays["results"]} | {key: arrays[key] for key in run.metrics if key in arrays}
            means = {}
            for measure, values in rows.items():
                if measure == run.objective.measure:
                    # As in training, an evaluation has no score unless every episode has the objective.
                    means[measure] = np.mean(values, axis=1)
                else:
                    means[measure] = np.nanmean(values, axis=1)
            return arrays["timesteps"], means
    except ConfigError as error:
        note(f"{error} Until then its evaluations are left out.")
        return np.empty(0), {}


def _training_means(run: RunSummary, note: Note) -> dict[str, float]:
    if run.record["plan"].get("teams"):  # What they earn against each other ranks nothing.
        return {}
    rewards = read_episodes(run.path, note, LAST_EPISODES).rewards
    if len(rewards) == 0:
        return {}
    means = {REWARD: float(rewards.mean())}
    sample = last_sample(run.folder.diagnostics)
    if sample is not None:
        means |= sample.metrics
    return means


def _add_progress(run: RunSummary, note: Note) -> None:
    """Read the logs of a run that has not said where it ended: its record is of its last checkpoint."""
    sample = last_sample(run.folder.diagnostics)
    if sample is not None:
        run.steps = max(run.steps, sample.steps)
        run.seconds = max(run.seconds, sample.seconds)
        return
    episodes = read_episodes(run.path, note)
    if len(episodes.lengths):
        run.steps = max(run.steps, int(episodes.lengths.sum()) * run.slots_per_env)
        run.seconds = max(run.seconds, float(episodes.seconds[-1]))


def add_curves(run: RunSummary, note: Note) -> None:
    """Read the whole of a run's logs. Unlike `summarize`, this raises for a damaged args.yml."""
    folder = run.folder
    if is_ours(run.record) and run.status != "running":
        read_flags(folder, run.record)
    run.curves = training_curves(folder, run.slots_per_env, note)
    if folder.evaluations.exists() or _must_have_evaluations(run):
        steps, means = _evaluation_means(run, note)
        for measure, row in means.items():
            add_curve(run.curves, curve_name("evaluation", measure), steps, row)
    if is_ours(run.record) and run.record["num_timesteps"] and not folder.monitor_files:
        note(f"{run.path / '0.monitor.csv'} is missing, so the run has no training curve.")


def _must_have_evaluations(run: RunSummary) -> bool:
    if not is_ours(run.record) or run.status != "finished":
        return False
    return 0 < run.eval_freq <= run.steps and ("score" not in run.record or run.folder.best_model.exists())
