"""Preflight for a comparison: find the players, settle the env that they share, and make each one's Plan."""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import cache, partial

from vecmask.backends.build import find_env
from vecmask.backends.cores import usable_cores
from vecmask.config.backends import BACKENDS, is_vectorised
from vecmask.config.conversion import UnknownKey, Written, read_settings
from vecmask.config.entries import is_shipped
from vecmask.config.plan import Plan
from vecmask.config.references import as_json
from vecmask.config.request import ComparisonConfig
from vecmask.config.run_config import RunConfig
from vecmask.errors import ConfigError, Problem
from vecmask.evaluation.instances import Instances
from vecmask.preflight import flag_rules, rules
from vecmask.preflight import rules as evaluation
from vecmask.preflight.findings import Report
from vecmask.preflight.stages import entry_of, plan_to_play
from vecmask.run.files import read_settings_file
from vecmask.runs.entrants import ComparisonPlan, Entrant
from vecmask.runs.saved import SavedRun
from vecmask.seeds import Stream

DEFAULT_EPISODES = 100
_ENVS_IN_A_LIBRARYS_BATCH = 16

_PREPROCESSING = ("normalize", "frame_stack", "agent_identity")
"""Each run has its own. Flags give those of bare models."""
_WRAPPERS = ("env_wrapper", "vec_env_wrapper")
"""Each run has its own, unless flags give everyone's."""
_MASK = ("action_mask", "action_mask_format")
_KEYS = {
    *(*_PREPROCESSING, *_WRAPPERS, *rules.PROBED_KEYS),
    *("metrics", "objective", "opponent", "eval_opponent"),
    *(
        "eval_seed",
        "eval_options",
        "eval_episodes",
        "final_episodes",
        "eval_deterministic",
        "eval_env_kwargs",
    ),
}
"""The settings that bear on play."""

Settings = dict[str, Written]


def plan_comparison(asked: ComparisonConfig) -> ComparisonPlan:
    """Raises a ConfigError with the problems of the first stage that has any."""
    report = Report(RunConfig(asked.algo or "ppo", vec_env=asked.vec_env, device=asked.device))
    report.problems += report.apply(
        (flag_rules.choices_are_known, flag_rules.device_exists, flag_rules.ray_can_be_used)
    )
    report.problems += flag_rules.below_minimum(asked, n_episodes=1, n_envs=1, seed=0)
    found = [report.attempt(Entrant.named, player, asked.cwd) for player in asked.players]
    entrants: list[Entrant] = list(filter(None, found))
    if problems := report.problems or [*_players_are_sound(asked, entrants), *_flags_apply(asked, entrants)]:
        raise ConfigError(*problems)

    first = next((one.run for one in entrants if one.run), None)
    given = _given_settings(asked, first)
    shared = _shared_config(asked, first, given)
    instances = _instances(asked, shared, given)
    shared = _with_layout(shared, asked, first, instances.count)

    for_rules = cache(partial(_plan_of_rules, shared, first))
    pairs = [
        (one, _plan_of_model(one, shared, given, asked.algo) if one.model else for_rules())
        for one in entrants
    ]
    if first is None or given or asked.env or asked.env_kwargs:  # Else the run's preflight has seen to it.
        _try_metrics_and_options(pairs[0][1])
    notes = (*_notes_on_instances(pairs[0][1], instances), *_notes_on_preprocessing(pairs, shared, first))
    warnings = dict.fromkeys(warning for _, plan in pairs for warning in plan.warnings)
    return ComparisonPlan(shared, pairs, instances, notes, tuple(warnings))


def _players_are_sound(asked: ComparisonConfig, entrants: list[Entrant]) -> Iterator[Problem]:
    if not entrants:
        yield Problem("players", "there are none.", "Name a run, a model, a rule or random.")
    for name, count in Counter(one.name for one in entrants).items():
        if count > 1:
            yield Problem(name, f"is the name of {count} players.", "Name each player once.")
    if asked.env is None and not any(one.run for one in entrants):
        yield Problem("--env", "is needed, since no player is a run.", "Name the env, or add a run.")


def _flags_apply(asked: ComparisonConfig, entrants: list[Entrant]) -> Iterator[Problem]:
    unknown = [one for one in read_settings(asked.settings, None)[1] if isinstance(one, UnknownKey)]
    yield from unknown
    has_own = not any(one.is_bare for one in entrants) and any(one.run for one in entrants)
    for key, setting in () if unknown else asked.settings.items():
        if key not in _KEYS:
            fix = {"n_envs": "Use --n-envs.", "baselines": "Name them as players."}.get(key, "Remove it.")
            yield Problem(setting.where, f"{key} has no effect on this command.", fix)
        elif key in _PREPROCESSING and has_own:
            yield Problem(setting.where, f"{key} has no effect: each run's model has its own.", "Remove it.")
    if asked.algo and has_own:
        for one in entrants:
            if one.run and one.run.config.algo != asked.algo:
                yield Problem(
                    "--algo", f"{one.name} is a run of {one.run.config.algo}.", "Leave the flag out."
                )


def _given_settings(asked: ComparisonConfig, first: SavedRun | None) -> Settings:
    """Those of `-params` over an entry's. A run has had its shipped entry already."""
    settings = dict(asked.settings)
    if asked.conf_file or (asked.algo and first is None):
        config = _shared_config(asked, first, {})
        source = find_env(config)
        entry = entry_of(replace(config, conf_file=asked.conf_file), source)
        if problems := [*entry.problems, *read_settings(entry.settings, None)[1]]:
            raise ConfigError(*problems)
        settings = entry.settings | settings
    return {key: setting for key, setting in settings.items() if key in _KEYS}


def _shared_config(asked: ComparisonConfig, first: SavedRun | None, given: Settings) -> RunConfig:
    """The first run's env as its evaluations had it, under the flags. Rules play with this."""
    config = RunConfig(asked.algo or "ppo", gym_packages=asked.gym_packages)
    if first is not None:
        if given.keys() & {*_MASK, *_WRAPPERS} or asked.env not in (None, first.config.env):
            # The mask that the run's probe settled on may be another now.
            first = replace(first, recorded_plan=first.recorded_plan | {"action_mask": "none"})
        config = first.config_to_play(first.config.n_envs, {}, asked.gym_packages)
        by_flag = read_settings_file(first.folder.params / "args.yml").get("eval_env_kwargs")
        config = _with_evaluation_kwargs(replace(config, eval_env_kwargs=by_flag))
        given = {key: setting for key, setting in given.items() if key not in _PREPROCESSING}
    if "opponent" in given:
        config = config.without("eval_opponent")
    config = replace(
        config,
        env=asked.env or config.env,
        settings=_only({**config.settings, **given}, *_KEYS, "n_envs"),
        vec_env=config.vec_env
        if asked.vec_env == "auto" and is_vectorised(config.vec_env)
        else asked.vec_env,
        eval_freq=-1,
        device=asked.device,
        verbose=asked.verbose,
        cwd=asked.cwd,
    )
    if problems := [*config.invalid_settings, *rules.packages_are_installed(config)]:
        raise ConfigError(*problems)
    config = _with_evaluation_kwargs(config)
    if asked.env_kwargs:
        config = config.with_values(
            {"env_kwargs": {**config.env_kwargs(), **asked.env_kwargs}}, "--env-kwargs"
        )
    return config


def _with_evaluation_kwargs(config: RunConfig) -> RunConfig:
    """As the only ones, so that the probe meets the env that will be played."""
    values = {"env_kwargs": dict(kwargs)} if (kwargs := config.env_kwargs(evaluating=True)) else {}
    return replace(config.with_values(values).without("eval_env_kwargs"), eval_env_kwargs=None)


def _instances(asked: ComparisonConfig, shared: RunConfig, given: Settings) -> Instances:
    """Those of a run's final score, and more of their kind."""
    own = Instances.of(shared, Stream.HELD_OUT)
    is_named = "eval_episodes" in given and not is_shipped(given["eval_episodes"].where)
    usual = len(own.options) or max(
        DEFAULT_EPISODES, shared.get("eval_episodes", 0), shared.get("final_episodes", 0)
    )
    count = asked.n_episodes or (is_named and shared.get("eval_episodes")) or usual
    return replace(own, count=count, seed=own.seed if asked.seed is None else asked.seed)


def _with_layout(config: RunConfig, asked: ComparisonConfig, first: SavedRun | None, count: int) -> RunConfig:
    if is_vectorised(config.vec_env):
        usual = _ENVS_IN_A_LIBRARYS_BATCH if BACKENDS[config.vec_env].cls.load().seeds_each_env else 1
    elif config.get("rank_kwarg") or (first and first.recorded_plan.get("worker_per_env")):
        usual = config.n_envs  # Such envs may be scarce, and so many are known to work.
    else:
        usual = max(config.n_envs, usable_cores())
    n_envs = min(asked.n_envs or usual, count)
    has_workers = config.vec_env == "auto" and min(n_envs, usable_cores()) > 1
    return replace(
        config.with_values({"n_envs": n_envs}), vec_env="subproc" if has_workers else config.vec_env
    )


def _plan_of_model(entrant: Entrant, shared: RunConfig, given: Settings, algo: str | None) -> Plan:
    assert entrant.model is not None
    if entrant.run or algo:
        names = [entrant.run.config.algo if entrant.run else str(algo)]
    else:
        from vecmask.run.loading import algorithms_of

        names = algorithms_of(entrant.model)
    try:
        plan = plan_to_play(_own_config(entrant, shared, given, names[0]), strict=True)
    except ConfigError as error:  # It is the player that has chosen the algorithm.
        named = (replace(one, where=entrant.name) if one.where == "--algo" else one for one in error.problems)
        raise ConfigError(*named) from None
    if len(names) == 1 or plan.env_mask[0] == "none":
        return plan
    what = f"may be of {' or '.join(names)}, whose files are alike. It plays under the env's mask."
    warning = Problem(entrant.name, what, f"--algo {names[0]} plays it without.")
    plan = plan_to_play(_own_config(entrant, shared, given, names[1]), strict=True)
    return replace(plan, warnings=(*plan.warnings, warning))


def _own_config(entrant: Entrant, shared: RunConfig, given: Settings, algo: str) -> RunConfig:
    """The shared env, under the layers that make a model's observations what they were in its training."""
    if (run := entrant.run) is None:
        config = replace(shared, algo=algo, learner="auto", keeps_boxes=False)
        own, keys = given, [*_PREPROCESSING]
    else:
        played = run.config_to_play(1, {}, ())
        config = replace(shared, algo=algo, learner=played.learner, keeps_boxes=played.keeps_boxes)
        own, keys = dict(played.settings), [*_PREPROCESSING, *(key for key in _WRAPPERS if key not in given)]
        if any(_differ(played, shared, key) for key in _WRAPPERS if key in keys):  # One may make the mask.
            keys += [key for key in _MASK if key not in given]
    if config.algorithm.masks and shared.get("action_mask") == "none" and "action_mask" not in given:
        keys += _MASK
    return replace(config, settings={**config.without(*keys).settings, **_only(own, *keys)})


def _plan_of_rules(shared: RunConfig, first: SavedRun | None) -> Plan:
    """They obey the env's mask as a run's baselines do. With no run, `on_empty_mask` holds as given."""
    plan = plan_to_play(shared.without("normalize"), strict=True)
    return plan.with_env_mask() if first else replace(plan.with_env_mask(), config=plan.config)


def _try_metrics_and_options(plan: Plan) -> None:
    """As for a new run. The probes for the players' Plans leave them out."""
    from vecmask.preflight import fit
    from vecmask.preflight.probe import probe_env

    has_options = bool(plan.config.get("eval_options"))
    if not (plan.config.metrics or has_options):
        return
    config = replace(plan.config, eval_freq=1 if has_options else -1)
    facts = probe_env(config, plan.env)
    # What it says of the env itself is about a run, which has an env for evaluation beside training's.
    problems = [one for one in facts.problems if one.where != "--env"]
    if problems := problems + Report(config).apply(fit.METRIC_RULES, facts):
        raise ConfigError(*problems)


def _only(settings: Mapping[str, Written], *keys: str) -> Settings:
    return {key: setting for key, setting in settings.items() if key in keys}


def _differ(first: RunConfig, second: RunConfig, key: str) -> bool:
    return as_json(first.get(key, ())) != as_json(second.get(key, ()))


def _notes_on_instances(plan: Plan, instances: Instances) -> Iterator[str]:
    count, listed = instances.count, len(instances.options)
    if plan.n_envs > 1 and not listed and not BACKENDS[plan.vec_env].cls.load().seeds_each_env:
        yield (
            f"{plan.config.env} takes one seed for a batch, so instances cannot be seeded by episode. "
            "All players meet the same ones, but they depend on --n-envs. With --n-envs 1 each has its seed."
        )
    if count < listed:
        yield f"Only the first {count} of the {listed} eval_options are played."
    yield from evaluation.notes_on_instance_source(plan)
    yield from evaluation.notes_on_carryover(plan)


def _notes_on_preprocessing(
    pairs: list[tuple[Entrant, Plan]], shared: RunConfig, first: SavedRun | None
) -> Iterator[str]:
    for entrant, plan in pairs:
        for key in _WRAPPERS:
            if _differ(plan.config, shared, key):
                yield f"{entrant.name} plays through its own {key}, which is not the first run's."
        if entrant.is_bare and first and first.config.normalizes:
            yield f"{entrant.name} is in no run, so the first run's normalisation does not apply to it."
