"""Preflight for `vecmask evaluate`: find the entrants, settle the env that they share, and plan each one.

It loads no torch, but to tell the algorithm of a model that is in no run.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from vecmask.backends.cores import usable_cores
from vecmask.backends.factory import find_env
from vecmask.config.backends import BACKENDS, is_vectorised
from vecmask.config.conversion import Written, read_settings
from vecmask.config.declarations import Tag
from vecmask.config.entries import is_shipped
from vecmask.config.plan import Plan
from vecmask.config.references import as_json
from vecmask.config.request import ComparisonConfig
from vecmask.config.run_config import RunConfig
from vecmask.config.settings import RANDOM, SELF, keys_with
from vecmask.config.value_types import names_solutions
from vecmask.envs.players import Player, RandomPlayer, Rule, as_player
from vecmask.errors import ConfigError, Problem, did_you_mean
from vecmask.play.benchmark import Benchmark
from vecmask.play.episodes import Instances
from vecmask.play.search import DEFAULT_METHOD, MCTS, NONE, Method, check_seconds
from vecmask.play.solutions import Line, by_author, read_lines
from vecmask.preflight.findings import Report
from vecmask.preflight.fit import METRIC_RULES
from vecmask.preflight.flag_rules import below_minimum, choices_are_known, device_exists, ray_can_be_used
from vecmask.preflight.probe import probe_env, try_test_instances
from vecmask.preflight.rules import notes_on_carryover, notes_on_instance_source, packages_are_installed
from vecmask.preflight.stages import entry_of, plan_to_play
from vecmask.run.files import damage_in
from vecmask.run.run import Run, locate_model
from vecmask.seeds import Stream

DEFAULT_EPISODES = 100
_ENVS_IN_A_LIBRARYS_BATCH = 16

_PREPROCESSING = keys_with(Tag.PREPROCESSES)
"""Each run has its own. Flags give those of bare models."""
_WRAPPERS = keys_with(Tag.WRAPS)
"""Each run has its own, unless flags give everyone's."""
_MASK = keys_with(Tag.FINDS_MASK)
_KEYS = set(keys_with(Tag.PREPROCESSES, Tag.WRAPS, Tag.PROBED, Tag.SCORES, Tag.PICKS_ACTIONS))
"""The settings that bear on play."""
_KEYS -= {"baselines", "imitate"}  # They name players, and this command takes those as its arguments.
_KEYS -= set(keys_with(Tag.TRAINING_ONLY))

Settings = dict[str, Written]


@dataclass(frozen=True)
class Entrant:
    """One side of a comparison: a model's file, with its run unless it is bare, a ready player, or solutions.

    :param search: the method that it plays with, or that its solutions were found with
    """

    name: str
    model: Path | None = None
    run: Run | None = None
    player: Player | None = None
    solutions: Sequence[Line] = ()
    search: str = NONE

    @property
    def label(self) -> str:
        """Its row's name, which always shows any search."""
        return self.name if self.search == NONE else f"{self.name} + {self.search}"

    @property
    def searches(self) -> bool:
        return self.search != NONE and not self.solutions

    @property
    def is_bare(self) -> bool:
        return self.model is not None and self.run is None

    @classmethod
    def named(cls, name: str | Path | Callable[..., Any], cwd: str) -> "Entrant":
        """Return the entrant for "random", a rule or its import path, a run's folder or a model's file."""
        if name == RANDOM:
            return cls(RANDOM, player=RandomPlayer())
        rule = None if isinstance(name, Path) else Rule.named(name, cwd)
        if rule is not None:
            problems = list(rule.problems(rule.name))
            if problems:
                raise ConfigError(*problems)
            return cls(rule.name, player=as_player(rule.function))
        path = Path(cwd, str(name))
        _check_is_a_model(str(name), path)
        run, model = locate_model(path)
        return cls(str(name), model, run)


def _entrants_named(name: str | Path | Callable[..., Any], cwd: str, methods: list[Method]) -> list[Entrant]:
    """Return an entrant for each method, or for each player and search that a file of solutions has."""
    if not names_solutions(name):
        entrant = Entrant.named(name, cwd)
        return [replace(entrant, search=str(method)) for method in methods]
    groups = by_author(read_lines(Path(cwd, str(name)), str(name)))
    has_several_players = len({player for player, _ in groups}) > 1
    return [
        Entrant(
            f"{name}: {player}" if has_several_players else str(name), solutions=lines, search=search or NONE
        )
        for (player, search), lines in groups.items()
    ]


def _check_is_a_model(name: str, path: Path) -> None:
    if not path.exists():
        neighbours = [other for other in path.parent.glob("*") if other.is_dir() or other.suffix == ".zip"]
        near = [RANDOM, *(str(Path(name).parent / other.name) for other in neighbours)]
        otherwise = "Give a run's folder, a model's .zip, random, a rule such as pkg.rules.spt, or a .jsonl."
        what = "is no file or folder, and no import path."
        raise ConfigError(Problem(name, what, did_you_mean(name, near, otherwise), code="no-such-file"))
    damage = damage_in(path) if path.is_file() else None
    if damage:
        fix = "Give a model's .zip."
        if path.suffix == ".py":
            fix = f"For a rule in it, write {path.stem}.NAME."
        raise ConfigError(
            Problem(name, f"is damaged, or is not a model: {damage}.", fix, code="damaged-file")
        )


@dataclass(frozen=True)
class ComparisonPlan:
    """Who plays, each with the Plan of its own stack, and on which instances.

    :param config: that of the env which they share, with the metrics and the objective
    :param benchmark: the config's `test_instances`, which are then played in the place of `instances`
    :param keeps_actions: the episodes' actions are wanted, for `--solutions`
    """

    config: RunConfig
    entrants: list[tuple[Entrant, Plan]]
    instances: Instances
    benchmark: Benchmark | None = None
    search_seconds: float | None = None
    keeps_actions: bool = False
    notes: tuple[str, ...] = ()
    warnings: tuple[Problem, ...] = ()


def plan_comparison(asked: ComparisonConfig) -> ComparisonPlan:
    """Return the plan, or raise a ConfigError with the problems of the first stage that has any."""
    entrants = _checked_entrants(asked)
    first = next((entrant.run for entrant in entrants if entrant.run), None)
    given = _given_settings(asked, first)
    shared = _shared_config(asked, first, given)
    instances = _held_out_instances(asked, shared, given)
    benchmark = Benchmark.of(shared, asked.n_episodes, asked.seed)
    shared = _with_layout(shared, asked, first, (benchmark or instances).count)

    planned = []
    plans: dict[Path | None, Plan] = {}
    for entrant in entrants:
        if entrant.model is None and None not in plans:
            plans[None] = _plan_of_rules(shared, first)
        elif entrant.model not in plans:
            plans[entrant.model] = _plan_of_model(entrant, shared, given, asked.algo)
        plan = plans[entrant.model]
        _check_can_play(entrant, plan, asked)
        planned.append((entrant, plan))
    first_plan = planned[0][1]
    instances = instances.from_each_seat(first_plan)
    if asked.tournament:
        _check_tournament(asked, entrants, first_plan)
    if first is None or given or asked.env or asked.env_kwargs:  # Else the run's preflight has seen to it.
        _try_metrics_and_options(first_plan)
    notes = [
        *_notes_on_instances(first_plan, instances, benchmark),
        *_notes_on_preprocessing(planned, shared, first),
    ]
    warnings = list(dict.fromkeys(warning for _, plan in planned for warning in plan.warnings))
    if benchmark is not None:
        warnings += try_test_instances(first_plan.config, first_plan.env)
    return ComparisonPlan(
        shared,
        planned,
        instances,
        benchmark,
        asked.search_seconds,
        keeps_actions=asked.solutions is not None,
        notes=tuple(dict.fromkeys(notes)),
        warnings=tuple(warnings),
    )


def _check_can_play(entrant: Entrant, plan: Plan, asked: ComparisonConfig) -> None:
    if entrant.searches:
        check_can_be_searched(plan, Method.named(entrant.search, "--search"), plan.opponents(evaluating=True))
    if entrant.searches and entrant.model is None and plan.config.has_a_policy_for_each_team:
        what = "cannot search with a rule where each team has its own spaces."
        raise ConfigError(Problem(entrant.name, what, "Leave out --search.", code="cannot-search"))
    if (plan.env.shares_policy or plan.teams_scored_apart) and (entrant.solutions or asked.solutions):
        where = entrant.name if entrant.solutions else "--solutions"
        what = f"has one agent's actions, and in {plan.config.env} several are scored."
        raise ConfigError(Problem(where, what, "Leave it out.", code="conflict"))


def _check_tournament(asked: ComparisonConfig, entrants: list[Entrant], plan: Plan) -> None:
    problems = []
    if not plan.env.has_opponents or plan.is_cooperative:
        what = f"needs a turn-based game whose players compete, and {plan.config.env} is not one."
        problems.append((what, "Leave it out."))
    if len(entrants) < 2:
        problems.append(("needs two players or more.", "Name another."))
    for entrant in entrants:
        if entrant.searches or entrant.solutions or entrant.is_bare:
            what = f"takes runs, their models and rules with no search, and {entrant.label} is none of those."
            problems.append((what, "Play it against each with --opponent."))
    if asked.solutions or "eval_opponent" in asked.settings:
        problems.append(("picks the opponents itself, and writes no solutions.", "Leave that flag out."))
    if problems:
        raise ConfigError(*(Problem("--tournament", *problem, code="conflict") for problem in problems))


def _checked_entrants(asked: ComparisonConfig) -> list[Entrant]:
    report = Report(RunConfig(asked.algo or "ppo", vec_env=asked.vec_env, device=asked.device))
    report.problems += report.apply((choices_are_known, device_exists, ray_can_be_used))
    report.problems += below_minimum(asked, n_episodes=1, n_envs=1, seed=0)
    methods = report.attempt(methods_named, asked.search, asked.search_seconds) or [Method(NONE)]
    entrants = []
    for name in asked.players:
        entrants += report.attempt(_entrants_named, name, asked.cwd, methods) or []
    problems = report.problems or [*_entrants_are_sound(asked, entrants), *_flags_apply(asked, entrants)]
    if problems:
        raise ConfigError(*problems)
    return entrants


def _entrants_are_sound(asked: ComparisonConfig, entrants: list[Entrant]) -> Iterator[Problem]:
    if not entrants:
        yield Problem(
            "players", "there are none.", "Name a run, a model, a rule or random.", code="missing-value"
        )
    for name, count in Counter(entrant.label for entrant in entrants).items():
        if count > 1:
            yield Problem(
                name, f"is the name of {count} players.", "Name each player once.", code="given-twice"
            )
    if asked.env is None and not any(entrant.run for entrant in entrants):
        what = "is needed, since no player is a run."
        yield Problem("--env", what, "Name the env, or add a run.", code="missing-value")


def _flags_apply(asked: ComparisonConfig, entrants: list[Entrant]) -> Iterator[Problem]:
    has_runs = any(entrant.run for entrant in entrants)
    all_models_are_in_runs = has_runs and not any(entrant.is_bare for entrant in entrants)
    problems = read_settings(asked.settings, None)[1]
    unknown = [problem for problem in problems if problem.code == "unknown-setting"]
    yield from unknown
    if not unknown:
        for key, setting in asked.settings.items():
            if key not in _KEYS:
                fix = {"n_envs": "Use --n-envs.", "baselines": "Name them as players."}.get(key, "Remove it.")
                yield Problem(setting.where, f"{key} has no effect on this command.", fix, code="no-effect")
            elif key in _PREPROCESSING and all_models_are_in_runs:
                what = f"{key} has no effect: each run's model has its own."
                yield Problem(setting.where, what, "Remove it.", code="no-effect")
    if asked.algo and all_models_are_in_runs:
        for entrant in entrants:
            if entrant.run and entrant.run.saved_config.algo != asked.algo:
                what = f"{entrant.name} is a run of {entrant.run.saved_config.algo}."
                yield Problem("--algo", what, "Leave the flag out.", code="conflict")


# The env that they share


def _given_settings(asked: ComparisonConfig, first: Run | None) -> Settings:
    """Return the settings of `-params`, over those of any entry. A run has had its shipped entry already."""
    settings = dict(asked.settings)
    if asked.conf_file or (asked.algo and first is None):
        config = _shared_config(asked, first, {})
        entry = entry_of(replace(config, conf_file=asked.conf_file), find_env(config))
        problems = [*entry.problems, *read_settings(entry.settings, None)[1]]
        if problems:
            raise ConfigError(*problems)
        settings = entry.settings | settings
    return _only(settings, *_KEYS)


def _shared_config(asked: ComparisonConfig, first: Run | None, given: Settings) -> RunConfig:
    """Return the first run's env as its evaluations had it, under the flags. Rules play with this."""
    config = RunConfig(asked.algo or "ppo", gym_packages=asked.gym_packages)
    if first is not None:
        # The mask that the run's probe settled on may be another now.
        changes_mask = given.keys() & {*_MASK, *_WRAPPERS} or asked.env not in (None, first.saved_config.env)
        n_envs = first.saved_config.n_envs
        config = first.config_to_play(n_envs, {}, asked.gym_packages, keeps_mask=not changes_mask)
        config = _with_evaluation_kwargs(replace(config, eval_env_kwargs=first.flags.get("eval_env_kwargs")))
        given = {key: setting for key, setting in given.items() if key not in _PREPROCESSING}
    if asked.env not in (None, config.env):
        config = config.without("test_instances")  # The run's are instances of another env.
    if "opponent" in given:
        config = config.without("eval_opponent")
    vec_env = asked.vec_env
    if vec_env == "auto" and is_vectorised(config.vec_env):
        vec_env = config.vec_env
    config = replace(
        config,
        env=asked.env or config.env,
        settings=_only({**config.settings, **given}, *_KEYS, "n_envs"),
        vec_env=vec_env,
        eval_freq=-1,
        device=asked.device,
        verbose=asked.verbose,
        cwd=asked.cwd,
    )
    problems = [*config.invalid_settings, *packages_are_installed(config)]
    if problems:
        raise ConfigError(*problems)
    config = _with_evaluation_kwargs(config)
    if asked.env_kwargs:
        env_kwargs = {**config.env_kwargs(), **asked.env_kwargs}
        config = config.with_values({"env_kwargs": env_kwargs}, "--env-kwargs")
    return config


def _with_evaluation_kwargs(config: RunConfig) -> RunConfig:
    """Make the evaluation's env_kwargs the only ones, so that the probe meets the env that will be played."""
    env_kwargs = config.env_kwargs(evaluating=True)
    if env_kwargs:
        config = config.with_values({"env_kwargs": dict(env_kwargs)})
    return replace(config.without("eval_env_kwargs"), eval_env_kwargs=None)


def _held_out_instances(asked: ComparisonConfig, shared: RunConfig, given: Settings) -> Instances:
    """Return the instances that pick no model: those of a run's final score, and more of their kind."""
    params = shared.params
    if asked.n_episodes:
        count = asked.n_episodes
    elif params.eval_episodes and "eval_episodes" in given and not is_shipped(given["eval_episodes"].where):
        count = params.eval_episodes
    elif params.eval_options:
        count = len(params.eval_options)
    else:
        count = max(DEFAULT_EPISODES, params.eval_episodes or 0, params.final_episodes or 0)
    instances = Instances.of(shared, Stream.HELD_OUT, count)
    if asked.seed is not None:
        return replace(instances, seed=asked.seed)
    return instances


def _with_layout(config: RunConfig, asked: ComparisonConfig, first: Run | None, count: int) -> RunConfig:
    """Return the config with the number of envs, and the backend, for so many episodes."""
    if is_vectorised(config.vec_env):
        usual = _ENVS_IN_A_LIBRARYS_BATCH if _seeds_each_env(config.vec_env) else 1
    elif config.params.rank_kwarg or (first and first.record["plan"]["worker_per_env"]):
        usual = config.n_envs  # Such envs may be scarce, and so many are known to work.
    else:
        usual = max(config.n_envs, usable_cores())
    n_envs = min(asked.n_envs or usual, count)
    if config.vec_env == "auto" and min(n_envs, usable_cores()) > 1:
        config = replace(config, vec_env="subproc")
    return config.with_values({"n_envs": n_envs})


def _seeds_each_env(vec_env: str) -> bool:
    return BACKENDS[vec_env].cls.load().seeds_each_env


# Each entrant's Plan


def _plan_of_model(entrant: Entrant, shared: RunConfig, given: Settings, algo: str | None) -> Plan:
    assert entrant.model is not None
    if entrant.run:
        names = [entrant.run.saved_config.algo]
    elif algo:
        names = [algo]
    else:
        from vecmask.run.opening import algorithms_of

        names = algorithms_of(entrant.model)
    try:
        plan = plan_to_play(_config_of_model(entrant, shared, given, names[0]), strict=True)
    except ConfigError as error:
        problems = list(error.problems)
        for index, problem in enumerate(problems):
            if problem.where == "--algo":  # It is the entrant that has chosen the algorithm.
                problems[index] = replace(problem, where=entrant.name)
        raise ConfigError(*problems) from None
    if len(names) == 1 or plan.env_mask[0] == "none":
        return plan
    what = f"may be of {' or '.join(names)}, whose files are alike. It plays under the env's mask."
    warning = Problem(entrant.name, what, f"--algo {names[0]} plays it without.", code="ambiguous-algorithm")
    plan = plan_to_play(_config_of_model(entrant, shared, given, names[1]), strict=True)
    return replace(plan, warnings=(*plan.warnings, warning))


def _config_of_model(entrant: Entrant, shared: RunConfig, given: Settings, algo: str) -> RunConfig:
    """Return the shared env, under the layers that make a model's observations what they were in training."""
    keys = [*_PREPROCESSING]
    if entrant.run is None:
        config = replace(shared, algo=algo, learner="auto", keeps_boxes=False)
        settings = given
    else:
        trained = entrant.run.config_to_play(1, {}, ())
        config = replace(shared, algo=algo, learner=trained.learner, keeps_boxes=trained.keeps_boxes)
        settings = dict(trained.settings)
        wrappers = [key for key in _WRAPPERS if key not in given]
        keys += wrappers
        if trained.params.teams and not shared.params.teams:
            keys += ["teams", "opponent"]
        if any(_differ(trained, shared, key) for key in wrappers):  # One of them may make the mask.
            keys += [key for key in _MASK if key not in given]
    if config.algorithm.masks and shared.params.action_mask == "none" and "action_mask" not in given:
        keys += _MASK
    return replace(config, settings={**config.without(*keys).settings, **_only(settings, *keys)})


def _plan_of_rules(shared: RunConfig, first: Run | None) -> Plan:
    """Return the Plan of all but the models. They obey the env's mask, as a run's baselines do."""
    plan = plan_to_play(shared.without("normalize"), strict=True)
    if first is None:  # With no run, `on_empty_mask` holds as given.
        return replace(plan.with_env_mask(), config=plan.config)
    return plan.with_env_mask()


def _try_metrics_and_options(plan: Plan) -> None:
    """Probe for them as for a new run. The probes for the entrants' Plans leave them out."""
    has_options = bool(plan.config.params.eval_options)
    if not (plan.config.metrics or has_options):
        return
    config = replace(plan.config, eval_freq=1 if has_options else -1)
    facts = probe_env(config, plan.env)
    # What it says of the env itself is about a run, which has an env for evaluation beside training's.
    problems = [problem for problem in facts.problems if problem.where != "--env"]
    problems += Report(config).apply(METRIC_RULES, facts)
    if problems:
        raise ConfigError(*problems)


def _only(settings: Mapping[str, Written], *keys: str) -> Settings:
    return {key: setting for key, setting in settings.items() if key in keys}


def _differ(first: RunConfig, second: RunConfig, key: str) -> bool:
    return as_json(getattr(first.params, key)) != as_json(getattr(second.params, key))


def _notes_on_instances(plan: Plan, instances: Instances, benchmark: Benchmark | None) -> Iterator[str]:
    n_options = len(instances.options)
    if plan.n_envs > 1 and n_options == 0 and not _seeds_each_env(plan.vec_env):
        yield (
            f"{plan.config.env} takes one seed for a batch, so instances cannot be seeded by episode. "
            "All players meet the same ones, but they depend on --n-envs. With --n-envs 1 each has its seed."
        )
    if benchmark is not None:
        if benchmark.count < len(benchmark.instances):
            n_named = len(benchmark.instances)
            yield f"Only the first {benchmark.count} of the {n_named} test_instances are played."
    elif instances.count < n_options:
        yield f"Only the first {instances.count} of the {n_options} eval_options are played."
    yield from notes_on_instance_source(plan)
    yield from notes_on_carryover(plan)


def _notes_on_preprocessing(
    planned: list[tuple[Entrant, Plan]], shared: RunConfig, first: Run | None
) -> Iterator[str]:
    for entrant, plan in planned:
        for key in _WRAPPERS:
            if _differ(plan.config, shared, key):
                yield f"{entrant.name} plays through its own {key}, which is not the first run's."
        if entrant.run and _differ(entrant.run.saved_config, shared, "opening_moves"):
            yield f"All play with opening_moves: {shared.params.opening_moves}, unlike {entrant.name}'s run."
        if entrant.is_bare and first and first.saved_config.normalizes:
            yield f"{entrant.name} is in no run, so the first run's normalisation does not apply to it."


# What a search needs of its flags and of the envs, as far as that shows before any is made


def methods_named(names: Sequence[str], seconds: float | None) -> list[Method]:
    """Return those of `--search`. `--search-seconds` alone means the default one."""
    if not names:
        names = [NONE if seconds is None else DEFAULT_METHOD]
    methods = list(dict.fromkeys(Method.named(name, "--search") for name in names))
    check_seconds(seconds, methods, "--search-seconds")
    return methods


def check_can_be_searched(plan: Plan, method: Method, opponents: Sequence[str]) -> None:
    for what, fix in _obstacles(plan, method, opponents):
        raise ConfigError(Problem("--search", what, fix, code="cannot-search"))


def _obstacles(plan: Plan, method: Method, opponents: Sequence[str]) -> Iterator[tuple[str, str]]:
    env = plan.config.env
    if plan.env.is_vectorised:
        yield f"needs single envs, and {env} on {plan.vec_env} is a whole batch.", "Use a Gymnasium env."
    if plan.env.shares_policy:
        yield f"picks one agent's moves, and in {env} several act at once.", "Leave the flag out."
    if str(plan.env_mask[0]).startswith("batch:"):
        yield "needs each env's own mask, and action_mask is a function of the batch.", "Use fn:pkg.name."
    if plan.env.has_opponents and not plan.has_perfect_information:
        what = f"copies the game, and so would see whatever {env} hides, such as the other hands."
        yield what, "If it hides nothing, set perfect_information: true."
    remembers = plan.config.algorithm.recurrent or (plan.config.params.frame_stack or 1) > 1
    if plan.env.has_opponents and method.kind == MCTS and remembers:
        yield "has the policy play every seat, and an LSTM or a frame stack remembers one.", "Use rollout:K."
    if plan.env.has_opponents and SELF in opponents:
        yield "cannot play with copies of itself.", "Name the other seats' player with --opponent."
