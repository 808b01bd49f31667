"""Decide which runs may be compared, which are seeds of one experiment, and what to call them."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain
from typing import Any

from vecmask.config.declarations import Tag
from vecmask.config.differences import brief_labels, differences, flattened
from vecmask.config.fingerprints import changes_between
from vecmask.config.run_config import Objective
from vecmask.config.settings import keys_with
from vecmask.errors import printable
from vecmask.redaction import without_passwords
from vecmask.reports.seed_groups import Group, Ranking
from vecmask.run.identity import PROBLEM, changes_in
from vecmask.run.summary import RunSummary

_LONGEST_LABEL = 70


def rankings_of(runs: Iterable[RunSummary]) -> list[Ranking]:
    """Return the runs in rankings, those of one env side by side.

    Runs share a ranking if their scores are of one thing: the env's code, its arguments, the instances, the
    opponents and the objective.
    """
    by_question: dict[tuple[str, Objective, str], list[RunSummary]] = defaultdict(list)
    for run in runs:
        by_question[run.env, run.objective, str(sorted(flattened(_question_of(run)).items()))].append(run)
    by_env: dict[str, list[list[RunSummary]]] = defaultdict(list)
    for (env, _, _), alike in sorted(by_question.items()):
        by_env[env] += _by_problem(alike)
    rankings: list[Ranking] = []
    for env, problems in by_env.items():
        rankings += map(Ranking.of, _titles(env, problems), _groups_of(problems))
    return rankings


def _question_of(run: RunSummary) -> dict[str, Any]:
    """Return the settings that decide which instances and opponents a run was scored on."""
    settings = run.settings
    kwargs = (settings.get("env_kwargs") or {}) | (run.config.get("eval_env_kwargs") or {})
    question = {
        "env_kwargs": run.record["config"].get("--eval-env-kwargs") or kwargs,
        **{key: settings.get(key) or None for key in keys_with(Tag.SETS_TASK)},
        "vec_env": settings.get("vec_env"),
    }
    if run.record["plan"]["eval_opponents"]:
        question["eval_opponent"] = run.record["plan"]["eval_opponents"]
    return question


def _by_problem(runs: list[RunSummary]) -> list[list[RunSummary]]:
    """Split runs by their fingerprints of the problem. Those with none join the others, if these agree."""

    def is_same(first: RunSummary, second: RunSummary) -> bool:
        return not changes_between(*(run.record["fingerprints"][PROBLEM] for run in (first, second)))

    problems = _clusters([run for run in runs if run.record["fingerprints"]], is_same)
    unknown = [run for run in runs if not run.record["fingerprints"]]
    if len(problems) == 1:
        return [problems[0] + unknown]
    if unknown:
        problems.append(unknown)
    return problems


def _titles(env: str, problems: list[list[RunSummary]]) -> list[str]:
    """Return the env's name for each ranking, with what tells it from the env's other rankings."""
    firsts = [runs[0] for runs in problems]
    texts = brief_labels([_question_of(run) for run in firsts], _LONGEST_LABEL)
    if len({run.objective for run in firsts}) > 1:
        texts = [_listed(str(run.objective), text) for run, text in zip(firsts, texts, strict=True)]
    counts = Counter(texts)
    titles = []
    for run, text in zip(firsts, texts, strict=True):
        if counts[text] > 1:
            text = _listed(text, f"as in {run.path}")
        titles.append(printable(f"{env} ({text})") if text else env)
    return titles


def _listed(*parts: str | None) -> str:
    return ", ".join(part for part in parts if part)


def _groups_of(problems: list[list[RunSummary]]) -> list[list[Group]]:
    """Return each problem's groups. A label tells a group from all the env's others of its objective."""
    experiments = [_experiments_in(runs) for runs in problems]
    by_objective = defaultdict(list)
    for seeds in chain(*experiments):
        by_objective[seeds[0].objective].append(seeds)
    groups = {}
    for peers in by_objective.values():
        firsts = [seeds[0] for seeds in peers]
        settings = differences([run.settings for run in firsts])
        for group in map(Group, peers, _labels_of(firsts), settings):
            groups[group.runs[0].path] = group
    return [[groups[seeds[0].path] for seeds in of_problem] for of_problem in experiments]


def _labels_of(runs: Sequence[RunSummary]) -> list[str]:
    """Return a distinct label for each of an env's groups, given one run of each.

    A name stands alone, unless several groups have it. A group with none goes by its algorithm, and by what
    tells it from that algorithm's other groups.
    """
    by_path = {}
    for name, algo in {(run.name, run.algo) for run in runs}:
        peers = [run for run in runs if run.algo == algo and name in (None, run.name)]
        says_algo = name is None or any(run.name == name and run.algo != algo for run in runs)
        settings = brief_labels([run.settings for run in peers], _LONGEST_LABEL)
        for run, text in zip(peers, settings, strict=True):
            if run.name == name:
                label = _listed(name, algo if says_algo else "", text)
                by_path[run.path] = printable(without_passwords(label))
    counts = Counter(by_path.values())
    labels = []
    for run in runs:
        label = by_path[run.path]
        if counts[label] > 1:
            label += f" ({printable(str(run.path))})"
        labels.append(label)
    return labels


def _experiments_in(runs: list[RunSummary]) -> list[list[RunSummary]]:
    """Return the runs in lists that differ only in their seed, and not in any code or data."""

    def is_same(first: RunSummary, second: RunSummary) -> bool:
        ours, theirs = (run.record["fingerprints"] for run in (first, second))
        return bool(ours) == bool(theirs) and not changes_in(ours, theirs)

    by_settings = defaultdict(list)
    for run in runs:
        by_settings[run.name, run.algo, frozenset(flattened(run.settings).items())].append(run)
    return [seeds for alike in by_settings.values() for seeds in _clusters(alike, is_same)]


def _clusters(
    runs: list[RunSummary], is_same: Callable[[RunSummary, RunSummary], bool]
) -> list[list[RunSummary]]:
    clusters: list[list[RunSummary]] = []
    for run in runs:
        home = next((cluster for cluster in clusters if is_same(cluster[0], run)), None)
        if home is None:
            clusters.append([run])
        else:
            home.append(run)
    return clusters


def remarks_on(rankings: Sequence[Ranking]) -> Iterator[str]:
    """Yield a sentence for each run that is left out, and for each env that has several rankings."""
    for ranking in rankings:
        for group in ranking.groups:
            for run, newer in group.repeats:
                yield f"{run.path} is not counted: {newer.path} has the same settings and seed {run.seed}."
    firsts = [ranking.runs[0] for ranking in rankings]
    for env, count in Counter(run.env for run in firsts).items():
        n_objectives = len({run.objective for run in firsts if run.env == env})
        if n_objectives > 1:
            yield f"The runs on {env} differ in objective, so each objective has its own ranking."
        if count > n_objectives:
            yield (
                f"The runs on {env} were scored on other code, arguments, instances or opponents, so they "
                "are ranked apart. `vecmask evaluate` plays runs on the same ones."
            )
