"""Show the jobs of a study or a sweep as they go, and then how it has ended."""

import math
import time
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from rich.table import Table
from rich.text import Text

from vecmask.config.expressions import as_text
from vecmask.config.request import Request
from vecmask.config.run_config import REWARD, Objective, RunConfig
from vecmask.display import scores
from vecmask.display.output import LiveArea, again, clock, command_line, program, say
from vecmask.errors import counted
from vecmask.play.standings import verdicts_on
from vecmask.play.verdicts import ILLEGAL_ACTIONS, Scores, mean_of, spell
from vecmask.preflight.rules import too_few_evaluations
from vecmask.redaction import HIDDEN, without_passwords
from vecmask.run.identity import PROBLEM
from vecmask.run.run import Run
from vecmask.seeds import Stream
from vecmask.tuning import confirmation
from vecmask.tuning.driver import Row, TrialTable
from vecmask.tuning.jobs import Result
from vecmask.tuning.study import Study
from vecmask.tuning.sweep import Combination, PlayedByEnv, Sweep

_BEST_ROWS = 3
_STYLES = {"running": "cyan", "finished": "green", "pruned": "dim"}


def _describe_settings(settings: dict[str, object]) -> str:
    def short(value: object) -> str:
        if isinstance(value, float):
            return f"{value:.4g}"
        return str(value).replace(" ", "")

    items = without_passwords(settings).items()
    return " ".join(f"{path.rpartition('.')[2]}:{short(value)}" for path, value in items)


def _describe_scores(score: float | None, means: dict[str, float], objective: Objective) -> str:
    """Return the score on the objective, and then the other measures."""
    shown = {name: mean for name, mean in means.items() if name != objective.measure}
    if score is not None:
        shown = {objective.measure: score} | shown
    return "  ".join(f"{name} {spell(value)}" for name, value in shown.items())


def _score(row: Row) -> float:
    return math.nan if row.score is None else row.score


class LiveTrialTable(TrialTable):
    """Prints a line for each job that ends. While `live` is entered, a table shows the others."""

    def __init__(self, config: RunConfig) -> None:
        self._quiet = config.verbose < 1
        self._objective = config.objective
        self._others = [name for name in config.metrics if name != config.objective.measure]
        self._running: dict[str, Row] = {}
        self._best: list[Row] = []
        self.live = LiveArea(not self._quiet)

    def note(self, text: str) -> None:
        say(text, "yellow")

    def changed(self, row: Row) -> None:
        if row.status == "running":
            self._running[row.name] = row
        else:
            self._running.pop(row.name, None)
            self._rank(row)
            if not self._quiet:
                say(self._last_line(row), _STYLES.get(row.status, "red"))
        if self.live.is_shown:
            self.live.draw(self._table())

    def _rank(self, row: Row) -> None:
        # Only trials have settings. Seeds and retrains are no rivals of one another.
        if row.settings and row.status == "finished" and not math.isnan(_score(row)):
            ranked = sorted([*self._best, row], key=lambda trial: -self._objective.sign * _score(trial))
            self._best = ranked[:_BEST_ROWS]

    def _last_line(self, row: Row) -> str:
        parts = [_describe_scores(row.score, row.means, self._objective), clock(time.monotonic() - row.began)]
        if row.remark:
            parts.append(row.remark)
        elif not self.live.is_shown:
            parts.append(_describe_settings(row.settings))
        if row.stop_reason:
            parts.append(f"(ended by {row.stop_reason})")
        return f"{row.name:<10} {row.status:<9} {'  '.join(filter(None, parts))}"

    def _table(self) -> Table:
        rows = [(f"rank {place}", row) for place, row in enumerate(self._best, 1)]
        rows += [(f"{row.done:.0%}", row) for row in self._running.values()]
        table = Table(box=None, padding=(0, 2, 0, 0), expand=True, show_header=bool(rows))
        table.add_column("", no_wrap=True)
        table.add_column("state", no_wrap=True)
        for measure in (self._objective.measure, *self._others):
            table.add_column(Text(measure), no_wrap=True, justify="right")
        table.add_column("settings" if any(row.settings for _, row in rows) else "", no_wrap=True, ratio=1)
        for state, row in rows:
            values = row.score, *map(row.means.get, self._others)
            numbers = ["" if value is None else spell(value) for value in values]
            cells = row.name, state, *numbers, _describe_settings(row.settings)
            table.add_row(*map(Text, cells), style=_STYLES[row.status])
        return table


def show_sweep(request: Request, sweep: Sweep, played: PlayedByEnv) -> None:
    finished = [result for result in sweep.results.values() if result.status == "finished"]
    is_complete = len(finished) == len(sweep.names)
    is_grid = bool(request.study.grid)
    if is_complete and not (request.config.verbose or request.from_shell):
        return
    config = sweep.combinations[0].config
    say(f"{len(finished)} of {counted(len(sweep.names), 'run' if is_grid else 'seed')} finished.", "bold")
    for name in sweep.names:
        result = sweep.results.get(name)
        if result is None or (is_grid and result.status == "finished"):
            continue
        ending = _describe_scores(result.score, result.means, config.objective) or result.status
        say(f"  {name:<12} {ending}  {result.cause or result.folder or ''}")
    if is_grid and finished:
        _show_grid(sweep, config, played)
    else:
        _show_means(sweep, config, finished)
        _show_against_baselines(sweep, sweep.combinations, played)
    if not is_complete:
        say(f"To finish the sweep, {again(request, resume=True)}.")


def _show_against_baselines(sweep: Sweep, combinations: Sequence[Combination], played: PlayedByEnv) -> None:
    """Show the baselines of these combinations' envs, and each combination's verdicts against them."""
    envs = {combination.env for combination in combinations}
    for env, by_instances in played.items():
        if env in envs:
            instances = f"the same instances with {env}" if env else "the same instances"
            _show_baselines(by_instances.get(Stream.HELD_OUT, {}), instances)
    # All of them: the first alone would be a verdict on the luckiest.
    for combination in combinations:
        _show_verdicts(combination.label or "the final model", sweep.results_of(combination).values())


def _measures(config: RunConfig, results: Iterable[Result]) -> list[str]:
    measures = [config.objective.measure, REWARD, *config.metrics]
    if any(ILLEGAL_ACTIONS in result.means for result in results):
        measures.append(ILLEGAL_ACTIONS)
    return list(dict.fromkeys(measures))


def _values(name: str, finished: list[Result], config: RunConfig) -> list[float]:
    """Return a measure's final value in each run that has one."""
    if name == ILLEGAL_ACTIONS:
        return [result.means.get(name, 0.0) for result in finished]
    if name == config.objective.measure:
        values = [result.score for result in finished]
    else:
        values = [result.means.get(name) for result in finished]
    return [value for value in values if value is not None and not math.isnan(value)]


def _episodes(sweep: Sweep) -> str:
    """Return the words that say which episodes a final score is the mean of."""
    plan = sweep.combinations[0].plan
    if plan.config.eval_freq <= 0:
        return "in training"
    return f"of {counted(plan.final_episodes, 'episode')}"


def _show_means(sweep: Sweep, config: RunConfig, finished: list[Result]) -> None:
    for name in _measures(config, finished):
        known = _values(name, finished, config)
        if known:
            how = f"final {name} {_episodes(sweep)}"
            if len(known) > 1:
                how += ", with its 95% interval over the seeds"
            if len(known) < len(finished):
                how += f"; only {len(known)} of {len(finished)} seeds have one"
            say(f"Mean {name} {mean_of(known)} ({how})", "bold" if name == config.objective.measure else "")


def _rankings_of(sweep: Sweep) -> list[list[Combination]]:
    """Return the combinations that were scored on one env together, the best first."""
    by_problem: dict[str, list[Combination]] = {}
    for combination in sweep.ranking():
        by_problem.setdefault(str(combination.plan.identity[PROBLEM]), []).append(combination)
    return list(by_problem.values())


def _show_grid(sweep: Sweep, config: RunConfig, played: PlayedByEnv) -> None:
    rankings = _rankings_of(sweep)
    for combinations in rankings:
        _show_ranked(sweep, combinations, config)
        _show_against_baselines(sweep, combinations, played)
    if len(rankings) > 1:
        say("Runs that were scored on other envs are ranked apart. eval_env_kwargs can give all the same.")
    if len(sweep.seeds) == 1:
        say("Another seed may rank them otherwise. --seeds 1 2 3 shows how much.")


def _show_ranked(sweep: Sweep, combinations: list[Combination], config: RunConfig) -> None:
    has_seeds = len(sweep.seeds) > 1
    measures = _measures(config, sweep.results.values())
    rows = [["", "settings", *measures, "seeds" if has_seeds else "run"]]
    for place, combination in enumerate(combinations, 1):
        finished = [
            result for result in sweep.results_of(combination).values() if result.status == "finished"
        ]
        values = {name: _values(name, finished, config) for name in measures}
        estimates = {name: mean_of(known) for name, known in values.items() if known}
        source = f"{len(values[measures[0]])} of {len(sweep.seeds)}"
        if not has_seeds and finished and finished[0].folder:
            run = Run(finished[0].folder).summary()
            source = run.path.name
            if run.held_out:
                estimates |= run.held_out[0].measures
        cells = [str(estimates.get(name, "")) for name in measures]
        rows.append([str(place), combination.label, *cells, source])
    intervals = ""
    if has_seeds:
        intervals = ", with 95% intervals over the seeds"
    elif config.eval_freq > 0:
        intervals = ", with 95% intervals over one seed's episodes"
    say(f"Ranked by {config.objective}. Final scores {_episodes(sweep)}{intervals}:", "bold")
    for line in scores.aligned(rows):
        say(f"  {line}")


def _show_baselines(played: dict[str, Scores], instances: str) -> None:
    if played:
        say(f"Baselines on {instances}, with 95% intervals over the episodes:", "bold")
    width = max([12, *map(len, played)])
    for name, baseline in played.items():
        say(f"  {name:<{width}} {scores.means(baseline)}")


def show_showdown(showdown: confirmation.Showdown) -> None:
    _show_baselines(showdown.baselines, "the instances of the verdict")
    seeds = counted(len(showdown.results), "new seed")
    _show_verdicts(f"the best trial, trained again on {seeds},", showdown.results)


def _show_verdicts(subject: str, results: Iterable[Result]) -> None:
    for sentence in verdicts_on(subject, [result.standings for result in results]):
        say(sentence)


def notes_on(study: Study) -> Iterator[str]:
    if study.config.tensorboard_log or study.config.track:
        yield "Trials do not log to TensorBoard or Weights & Biases."
    for key, needed in too_few_evaluations(study.config, study.n_evaluations - 1):
        yield f"{key} cannot end a trial early with --n-evaluations below {needed + 1}."
    if study.flags.storage and not study.flags.study_name:
        yield "With no --study-name, no other command can join this study."
    if study.flags.max_total_trials and not study.storage.can_lock:
        yield "This kind of database has no lock here, so several commands may pass --max-total-trials."


def show_ranking(study: Study, ranked: list[confirmation.Candidate]) -> None:
    trials = study.read(study.trials)
    outcomes = Counter(trial.user_attrs.get("outcome", trial.state.name.lower()) for trial in trials)
    counts = ", ".join(f"{count} {name}" for name, count in outcomes.items())
    objective = study.config.objective
    headline = f"{counted(len(trials), 'trial')}: {counts}"
    if ranked:
        headline += f". The best by {objective}:"
    say(headline, "bold")
    for place, candidate in enumerate(ranked):
        if place < max(study.flags.confirm, 3) or candidate.confirmed:
            first_scores = _describe_scores(candidate.score, candidate.means, objective)
            say(f"  trial {candidate.number:<5} {first_scores}{_retraining_of(candidate)}")
    rivals = _unconfirmed_rivals(study, ranked)
    if rivals:
        numbers = ", ".join(str(candidate.number) for candidate in rivals[:5])
        say(f"Not retrained on fresh seeds: trial {numbers}. --confirm compares like with like.", "yellow")


def _retraining_of(candidate: confirmation.Candidate) -> str:
    text = ""
    if candidate.fresh_scores:
        seeds = counted(len(candidate.fresh_scores), "fresh seed")
        text += f"  on {seeds}: {mean_of(candidate.fresh_scores)}"
    if None in candidate.confirmed:
        text += f"  {candidate.confirmed.count(None)} of {len(candidate.confirmed)} retrains failed"
    if not text and candidate.crashes:
        return "  its settings crashed when retrained"
    return text


def _unconfirmed_rivals(study: Study, ranked: list[confirmation.Candidate]) -> list[confirmation.Candidate]:
    """Return the trials that were not retrained, though they scored above one that was."""
    sign = study.config.objective.sign
    bars = [sign * candidate.score for candidate in ranked if candidate.confirmed]
    # A confirmed score may have been luck that no new trial reaches.
    if not study.flags.confirm and ranked and ranked[0].fresh_mean is not None:
        bars.append(sign * ranked[0].fresh_mean)
    if not bars:
        return []
    untried = [candidate for candidate in ranked if not candidate.confirmed and not candidate.crashes]
    return [
        candidate for candidate in untried if sign * candidate.score > min(bars) or candidate is ranked[0]
    ]


def show_best(
    request: Request, study: Study, ranked: list[confirmation.Candidate], folder: Path, was_stopped: bool
) -> None:
    best = confirmation.best_of(ranked)
    if best is None:
        why = "Every retrain failed" if ranked else "No trial is complete"
        say(f"{why}, so there is no best one. {folder / 'trials.csv'} has the trials and their causes.")
    else:
        say(f"Best trial: {best.number}, with {_describe_settings(best.settings)}")
        if not request.from_shell:
            say(f"Results are in {folder}.")
        else:
            say(f"Results are in {folder}. To train with the best settings:")
            command = _training_command(study.config, folder)
            say(f"  {command}")
            if HIDDEN in command:
                say(f"Put the real value in place of each {HIDDEN}.")
    if was_stopped:
        say(f"To go on, {again(request, study_name=study.optuna.study_name)}.")


def _training_command(config: RunConfig, folder: Path) -> str:
    words = ["--algo", config.algo, "--env", config.env, "-conf", str(folder / "best.yml")]
    if config.gym_packages:
        words += ["--gym-packages", *config.gym_packages]
    if config.vec_env != "auto":
        words += ["--vec-env", config.vec_env]
    if config.learner != "auto":
        words += ["--learner", config.learner]
    if config.trained_agent:
        words += ["-i", config.trained_agent]
    if config.eval_env_kwargs:
        kwargs = without_passwords(dict(config.eval_env_kwargs))
        words += ["--eval-env-kwargs", *(f"{key}:{as_text(value)}" for key, value in kwargs.items())]
    return command_line([*program("train"), *words])
