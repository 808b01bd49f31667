"""Runs that differ only in their seed, taken together."""

import warnings
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from itertools import chain
from typing import Any

import numpy as np

from vecmask.config.differences import brief_labels, differences, flattened
from vecmask.config.fingerprints import changes_between
from vecmask.config.run_config import REWARD, Objective, RunConfig
from vecmask.errors import counted, printable
from vecmask.evaluation.statistics import Estimate, half_width, mean_of
from vecmask.results.labels import labels_of
from vecmask.results.reading import POINTS, RunResults
from vecmask.results.scores import PlayerScores, describe_flaws
from vecmask.runs.identity import PROBLEM, changes_in
from vecmask.runs.record import ACTIVITIES

_LONGEST_TITLE = 70
_OPPONENTS = ("opponent", "eval_opponent")


@dataclass
class Group:
    """Runs of one name, algorithm, env and settings. Unfinished ones enter no score and no mean curve.

    :param differences: its value for each setting in which the env's groups differ
    """

    runs: list[RunResults]
    label: str = ""
    differences: dict[str, str] = field(default_factory=dict)

    @cached_property
    def finished(self) -> list[RunResults]:
        """One run for each seed: two with one seed are one sample, not two."""
        repeated = {run.path for run, _ in self.repeats}
        return [run for run in self.runs if run.status == "finished" and run.path not in repeated]

    @cached_property
    def repeats(self) -> list[tuple[RunResults, RunResults]]:
        """Each finished run that is left out, and the one that counts for it: the newest with a score."""
        runs = [run for run in self.runs if run.status == "finished" and run.seed is not None]
        runs.sort(key=lambda run: (run.scored_by == "evaluation", run.score is not None, run.folder.number))
        counted = {run.seed: run for run in runs}
        return [(run, counted[run.seed]) for run in runs if run is not counted[run.seed]]

    @property
    def unfinished(self) -> list[RunResults]:
        return [run for run in self.runs if run.status != "finished"]

    @cached_property
    def scored(self) -> list[RunResults]:
        """The runs that enter the score: those with an evaluation, or else those with a training reward."""
        runs = [run for run in self.finished if run.score is not None and np.isfinite(run.score)]
        return [run for run in runs if run.scored_by == "evaluation"] or runs

    @property
    def objective(self) -> Objective:
        return self.runs[0].objective

    @cached_property
    def across_seeds(self) -> dict[str, Estimate]:
        """Each measure's mean over the runs that have it."""
        values = defaultdict(list)
        for run in self.scored:
            for name, mean in run.means.items():
                values[name].append(mean)
        return {name: mean_of(means) for name, means in values.items()}

    @property
    def score(self) -> Estimate | None:
        return self.across_seeds.get(self.objective.measure)

    @property
    def lone_run(self) -> RunResults | None:
        """One run says nothing of other seeds, but its held-out episodes give an interval of their own."""
        return self.scored[0] if len(self.scored) == 1 and self.scored[0].held_out else None

    @property
    def measures(self) -> dict[str, Estimate]:
        """As they are shown. `basis` says what they are means of."""
        return self.lone_run.held_out[0].measures if self.lone_run else self.across_seeds

    @property
    def basis(self) -> str:
        if self.lone_run:
            return _held_out(self.lone_run)
        sources, count = set(map(_source_of_score, self.scored)), len(self.scored)
        return counted(count, sources.pop() if len(sources) == 1 else "score") if count else ""

    @property
    def illegal_actions(self) -> int:
        """Those of its runs' final models."""
        return sum(run.held_out[0].illegal_actions for run in self.finished if run.held_out)

    @property
    def lacking(self) -> int:
        """The episodes of its runs' final scores that have no number for the objective."""
        return sum(run.held_out[0].lacking for run in self.finished if run.held_out)

    @property
    def flaws(self) -> str:
        return describe_flaws(self.illegal_actions, self.lacking)

    @property
    def stop_reasons(self) -> str:
        return _counted(run.stop_reason.partition(":")[0] for run in self.finished if run.stop_reason)

    @property
    def diagnoses(self) -> str:
        return _counted(one.check for run in self.runs for one in run.diagnoses if one.holds)

    @property
    def time_shares(self) -> dict[str, float]:
        totals = {name: sum(run.time.get(name, 0) for run in self.runs) for name in ACTIVITIES}
        return shares_of(totals)

    def curve(self, name: str) -> tuple[np.ndarray, ...] | None:
        """Where all the seeds have points: x, their mean, and the two ends of its 95% interval."""
        curves = [run.curves[name] for run in self.finished if name in run.curves]
        if not curves:
            return None
        ends = [x[-1] for x, _ in curves]
        first, last = max(x[0] for x, _ in curves), min(ends)
        grid = np.linspace(first, last, POINTS) if first < last else np.array([np.mean(ends)])
        values = np.array([np.interp(grid, x, y) for x, y in curves])
        mean, margin = values.mean(0), half_width(values) if len(curves) > 1 else 0
        # With few seeds the interval reaches far past any value that was ever seen, and flattens the plot.
        return grid, mean, *np.clip([mean - margin, mean + margin], values.min(), values.max())

    def as_row(self) -> dict[str, Any]:
        first = self.runs[0]
        return {
            "env": first.env,
            "algo": first.algo,
            "group": self.label,
            "name": first.name,
            "kind": "group",
            "objective": str(self.objective),
            "runs": len(self.scored),
            "unfinished": len(self.unfinished),
            **_score_columns(self.score),
            **_score_columns(_interquartile_mean([float(run.score or 0) for run in self.scored]), "iqm"),
            **_measure_columns(self.measures),
            "basis": self.basis,
            "illegal_actions": self.illegal_actions,
            "episodes_without_objective": self.lacking,
            "stop_reasons": self.stop_reasons,
            "diagnoses": self.diagnoses,
            "scored_by": self.scored[0].scored_by if self.scored else None,
            "steps": _mean(run.steps for run in self.finished),
            "seconds": _mean(run.seconds for run in self.finished),
            "legal_share": _mean(run.legal_share for run in self.runs),
            **{f"{name}_share": self.time_shares.get(name) for name in ACTIVITIES},
        }


@dataclass(frozen=True)
class Baseline:
    """A row beside the groups'. Like theirs, it is on the held-out instances once a run has played those."""

    label: str
    measures: dict[str, Estimate]
    basis: str
    run: RunResults
    lacking: int = 0

    @property
    def flaws(self) -> str:
        return describe_flaws(0, self.lacking)

    def as_row(self) -> dict[str, Any]:
        objective = self.run.objective
        return {
            "env": self.run.env,
            "group": self.label,
            "kind": "baseline",
            "objective": str(objective),
            **_score_columns(self.measures.get(objective.measure)),
            **_measure_columns(self.measures),
            "basis": self.basis,
            "episodes_without_objective": self.lacking,
        }


def baseline_rows(groups: Sequence[Group]) -> list[Baseline]:
    """The best first."""
    candidates = [run for group in groups for run in group.runs if run.baselines]
    found = []
    for run in [run for run in candidates if run.held_out] or candidates:
        held_out = {player.name: player for player in run.held_out}
        found += [(held_out.get(player.name, player), run) for player in run.baselines]
    rows = [
        Baseline(
            label,
            player.measures,
            _held_out(run) if run.held_out else "the run's instances",
            run,
            player.lacking,
        )
        for label, player, run in _distinct(found)
    ]
    objective = groups[0].objective
    return sorted(
        rows, key=lambda row: (bool(row.flaws), _rank(row.measures.get(objective.measure), objective))
    )


def baseline_lines(groups: Sequence[Group]) -> dict[str, PlayerScores]:
    """By label, on the instances of the evaluation curves."""
    found = [(player, run) for group in groups for run in group.runs for player in run.baselines]
    return {label: player for label, player, _ in _distinct(found)}


def _distinct(found: list[tuple[PlayerScores, RunResults]]) -> list[tuple[str, PlayerScores, RunResults]]:
    """A baseline scores the same in each run with the same instances. Where it does not, say whose it is."""
    first: dict[tuple[str, ...], tuple[PlayerScores, RunResults]] = {}
    for player, run in found:
        scores = [str(player.measures.get(name)) for name in (REWARD, run.objective.measure)]
        first.setdefault((player.name, *scores), (player, run))
    counts = Counter(name for name, *_ in first)
    return [
        (
            player.name if counts[player.name] == 1 else f"{player.name}, in {run.algo}/{run.path.name}",
            player,
            run,
        )
        for player, run in first.values()
    ]


def measures_of(groups: Sequence[Group]) -> list[str]:
    """The objective's first."""
    metrics = (name for group in groups for run in group.runs for name in run.metrics)
    return list(dict.fromkeys([groups[0].objective.measure, REWARD, *metrics]))


def _held_out(run: RunResults) -> str:
    instances = run.record["held_out"].get("instances", "held-out")
    if "held-out" not in instances:
        return instances
    which = "episode of eval_options" if run.settings.get("eval_options") else "held-out episode"
    return counted(run.held_out_episodes, which)


def _source_of_score(run: RunResults) -> str:
    if run.held_out:  # The user's own instances have picked its best model too.
        return "held-out score" if "held-out" in _held_out(run) else "final score"
    return "last evaluation" if run.scored_by == "evaluation" else "training score"


def _counted(names: Iterable[str]) -> str:
    return ", ".join(
        f"{name} ({count} runs)" if count > 1 else name for name, count in Counter(names).items()
    )


def _score_columns(score: Estimate | None, name: str = "mean") -> dict[str, float | None]:
    return dict(zip((name, f"{name}_low", f"{name}_high"), score or [None] * 3, strict=True))


def _interquartile_mean(scores: Sequence[float]) -> Estimate | None:
    """With a percentile bootstrap interval. It is shown nowhere: scripts read it from 0.1.0's columns."""
    if len(scores) < 2:
        return Estimate(scores[0]) if scores else None
    from scipy import stats

    middle = partial(stats.trim_mean, proportiontocut=0.25)
    with warnings.catch_warnings(action="ignore"):  # Of scores that are all the same.
        bootstrap = stats.bootstrap((scores,), middle, n_resamples=2000, method="percentile", rng=0)
    return Estimate(float(middle(scores)), *map(float, bootstrap.confidence_interval))


def _measure_columns(measures: dict[str, Estimate]) -> dict[str, float | None]:
    """With a slash, so that no metric's name can take another column's."""
    return {
        f"{name}/{part}": value
        for name, estimate in measures.items()
        for part, value in zip(("mean", "low", "high"), estimate, strict=True)
    }


def _rank(score: Estimate | None, objective: Objective) -> float:
    return -objective.sign * score.value if score else np.inf


def shares_of(seconds: dict[str, float]) -> dict[str, float]:
    total = sum(seconds.values())
    return {name: seconds.get(name, 0) / total for name in ACTIVITIES} if total > 0 else {}


def _mean(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return float(np.mean(known)) if known else None


def group_by_env(runs: Iterable[RunResults]) -> dict[str, list[Group]]:
    """Return each ranking's groups, the best first, by its title.

    Runs share a ranking if their scores are of one thing: the env's code, its arguments, the instances, the
    opponents and the objective. Those with illegal actions or unscored episodes come after the others.
    """
    by_question: dict[tuple[str, Objective, str], list[RunResults]] = defaultdict(list)
    for run in runs:
        by_question[run.env, run.objective, str(sorted(flattened(_question_of(run)).items()))].append(run)
    by_env: dict[str, list[list[RunResults]]] = defaultdict(list)
    for (env, _, _), alike in sorted(by_question.items()):
        by_env[env] += _by_problem(alike)
    rankings = {}
    for env, problems in by_env.items():
        for title, groups in zip(_titles(env, problems), _groups_of(problems), strict=True):
            groups.sort(key=lambda group: (bool(group.flaws), _rank(group.score, group.objective)))
            rankings[title] = groups
    return rankings


def _question_of(run: RunResults) -> dict[str, Any]:
    """Return the settings that decide which instances and opponents a run was scored on."""
    settings, plan = run.settings, run.record.get("plan", {})
    kwargs = (settings.get("env_kwargs") or {}) | (run.config.get("eval_env_kwargs") or {})
    by_flag = run.record.get("config", {}).get("--eval-env-kwargs")
    if not run.record:  # The zoo has the flag alone.
        by_flag = settings.get("eval_env_kwargs")
    question = {"env_kwargs": by_flag or kwargs, "eval_seed": settings.get("eval_seed") or None}
    question |= {key: settings.get(key) for key in ("eval_options", "vec_env")}
    if plan.get("env_kind") == "aec":
        config = RunConfig("ppo").with_values({key: settings[key] for key in _OPPONENTS if key in settings})
        recorded = (plan.get("evaluation") or {}).get("opponents")
        question["eval_opponent"] = recorded or list(config.opponents(evaluating=True))
    return question


def _by_problem(runs: list[RunResults]) -> list[list[RunResults]]:
    """Split runs by their fingerprints of the problem. Those with none join the others, if these agree."""

    def is_same(first: RunResults, second: RunResults) -> bool:
        return not changes_between(*(run.record["fingerprints"][PROBLEM] for run in (first, second)))

    problems = _clusters([run for run in runs if run.record.get("fingerprints")], is_same)
    unknown = [run for run in runs if not run.record.get("fingerprints")]
    if len(problems) == 1:
        return [problems[0] + unknown]
    return [*problems, unknown] if unknown else problems


def _titles(env: str, problems: list[list[RunResults]]) -> list[str]:
    """Return the env's name for each ranking, with what tells it from the env's other rankings."""
    firsts = [runs[0] for runs in problems]
    texts = brief_labels([_question_of(run) for run in firsts], _LONGEST_TITLE)
    if len({run.objective for run in firsts}) > 1:
        texts = [
            f"{run.objective}, {text}".removesuffix(", ") for run, text in zip(firsts, texts, strict=True)
        ]
    counts, titles = Counter(texts), []
    for run, text in zip(firsts, texts, strict=True):
        if counts[text] > 1:
            text = f"{text}, as in {run.path}".removeprefix(", ")
        titles.append(printable(f"{env} ({text})") if text else env)
    return titles


def _groups_of(problems: list[list[RunResults]]) -> list[list[Group]]:
    """Return each problem's groups. A label tells a group from all the env's others of its objective."""
    experiments = [_experiments_in(runs) for runs in problems]
    by_objective = defaultdict(list)
    for seeds in chain(*experiments):
        by_objective[seeds[0].objective].append(seeds)
    groups = {}
    for peers in by_objective.values():
        firsts = [seeds[0] for seeds in peers]
        settings = differences([run.settings for run in firsts])
        for group in map(Group, peers, labels_of(firsts), settings):
            groups[group.runs[0].path] = group
    return [[groups[seeds[0].path] for seeds in of_problem] for of_problem in experiments]


def _experiments_in(runs: list[RunResults]) -> list[list[RunResults]]:
    """Return the runs in lists that differ only in their seed, and not in any code or data."""

    def is_same(first: RunResults, second: RunResults) -> bool:
        ours, theirs = (run.record.get("fingerprints", {}) for run in (first, second))
        return bool(ours) == bool(theirs) and not changes_in(ours, theirs)

    by_settings = defaultdict(list)
    for run in runs:
        by_settings[run.name, run.algo, frozenset(flattened(run.settings).items())].append(run)
    return [seeds for alike in by_settings.values() for seeds in _clusters(alike, is_same)]


def _clusters(
    runs: list[RunResults], is_same: Callable[[RunResults, RunResults], bool]
) -> list[list[RunResults]]:
    clusters: list[list[RunResults]] = []
    for run in runs:
        home = next((cluster for cluster in clusters if is_same(cluster[0], run)), None)
        if home is None:
            clusters.append([run])
        else:
            home.append(run)
    return clusters


def remarks_on(rankings: dict[str, list[Group]]) -> Iterator[str]:
    for run, newer in (pair for groups in rankings.values() for group in groups for pair in group.repeats):
        yield f"{run.path} is not counted: {newer.path} has the same settings and seed {run.seed}."
    firsts = [groups[0].runs[0] for groups in rankings.values()]
    for env, count in Counter(run.env for run in firsts).items():
        n_objectives = len({run.objective for run in firsts if run.env == env})
        if n_objectives > 1:
            yield f"The runs on {env} differ in objective, so each objective has its own ranking."
        if count > n_objectives:
            yield (
                f"The runs on {env} were scored on other code, arguments, instances or opponents, so they "
                "are ranked apart. `vecmask evaluate` plays runs on the same ones."
            )
