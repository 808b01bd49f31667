"""Show how a sweep has ended: its seeds and their means, or a grid's combinations in order of merit."""

import math
from collections.abc import Iterable
from pathlib import Path

from vecmask.config.objective import REWARD
from vecmask.config.request import Request
from vecmask.config.run_config import RunConfig
from vecmask.display import scores
from vecmask.display.output import again, say
from vecmask.display.trial_table import describe_scores
from vecmask.errors import counted
from vecmask.evaluation.comparison import ILLEGAL_ACTIONS, Scores
from vecmask.evaluation.statistics import mean_of
from vecmask.results.summary import summarize
from vecmask.runs.identity import PROBLEM
from vecmask.seeds import Stream
from vecmask.tuning.jobs import Result
from vecmask.tuning.sweep import Combination, PlayedByEnv, Sweep


def show_sweep(request: Request, sweep: Sweep, played: PlayedByEnv) -> None:
    finished = [result for result in sweep.results.values() if result.status == "finished"]
    is_complete, is_grid = len(finished) == len(sweep.names), bool(request.study.grid)
    if is_complete and not (request.config.verbose or request.from_shell):
        return
    config = sweep.combinations[0].config
    say(f"{len(finished)} of {counted(len(sweep.names), 'run' if is_grid else 'seed')} finished.", "bold")
    for name in sweep.names:
        if (result := sweep.results.get(name)) and not (is_grid and result.status == "finished"):
            found = describe_scores(result.score, result.means, config.objective) or result.status
            say(f"  {name:<12} {found}  {result.cause or result.folder or ''}")
    if is_grid and finished:
        _show_ranking(sweep, config)
    else:
        _show_means(sweep, config, finished)
    for env, own in played.items():
        show_baselines(
            own.get(Stream.HELD_OUT, {}), f"the same instances with {env}" if env else "the same instances"
        )
    if not is_complete:
        say(f"To finish the sweep, {again(request, resume=True)}.")


def _measures(config: RunConfig, results: Iterable[Result]) -> list[str]:
    illegal = [ILLEGAL_ACTIONS for result in results if ILLEGAL_ACTIONS in result.means]
    return list(dict.fromkeys([config.objective.measure, REWARD, *config.metrics, *illegal]))


def _values(name: str, finished: list[Result], config: RunConfig) -> list[float]:
    if name == ILLEGAL_ACTIONS:
        return [result.means.get(name, 0.0) for result in finished]
    values = [one.score if name == config.objective.measure else one.means.get(name) for one in finished]
    return [value for value in values if value is not None and not math.isnan(value)]


def _episodes(sweep: Sweep) -> str:
    plan = sweep.combinations[0].plan
    return f"of {counted(plan.final_episodes, 'episode')}" if plan.config.eval_freq > 0 else "in training"


def _show_means(sweep: Sweep, config: RunConfig, finished: list[Result]) -> None:
    for name in _measures(config, finished):
        if known := _values(name, finished, config):
            how = f"final {name} {_episodes(sweep)}"
            if len(known) > 1:
                how += ", with its 95% interval over the seeds"
            if len(known) < len(finished):
                how += f"; only {len(known)} of {len(finished)} seeds have one"
            say(f"Mean {name} {mean_of(known)} ({how})", "bold" if name == config.objective.measure else "")


def _show_ranking(sweep: Sweep, config: RunConfig) -> None:
    by_problem: dict[str, list[Combination]] = {}
    for combination in sweep.ranking():
        by_problem.setdefault(str(combination.plan.identity[PROBLEM]), []).append(combination)
    for combinations in by_problem.values():
        _show_ranked(sweep, combinations, config)
    if len(by_problem) > 1:
        say("Runs that were scored on other envs are ranked apart. eval_env_kwargs can give all the same.")
    if len(sweep.seeds) == 1:
        say("Another seed may rank them otherwise. --seeds 1 2 3 shows how much.")


def _show_ranked(sweep: Sweep, combinations: list[Combination], config: RunConfig) -> None:
    has_seeds, measures = len(sweep.seeds) > 1, _measures(config, sweep.results.values())
    rows = [["", "settings", *measures, "seeds" if has_seeds else "run"]]
    for place, combination in enumerate(combinations, 1):
        finished = [one for one in sweep.results_of(combination).values() if one.status == "finished"]
        estimates = {name: mean_of(known) for name in measures if (known := _values(name, finished, config))}
        last = f"{len(_values(measures[0], finished, config))} of {len(sweep.seeds)}"
        if not has_seeds and finished and finished[0].folder:
            run = summarize(folder := Path(finished[0].folder))
            estimates, last = estimates | run.held_out[0].measures if run.held_out else estimates, folder.name
        rows.append(
            [str(place), combination.label, *(str(estimates.get(name, "")) for name in measures), last]
        )
    over = "the seeds" if has_seeds else "one seed's episodes"
    intervals = f", with 95% intervals over {over}" if has_seeds or config.eval_freq > 0 else ""
    say(f"Ranked by {config.objective}. Final scores {_episodes(sweep)}{intervals}:", "bold")
    for line in scores.aligned(rows):
        say(f"  {line}")


def show_baselines(played: dict[str, Scores], instances: str) -> None:
    if played:
        say(f"Baselines on {instances}, with 95% intervals over the episodes:", "bold")
    width = max([12, *map(len, played)])
    for name, baseline in played.items():
        say(f"  {name:<{width}} {scores.means(baseline)}")
