"""Rules on the settings of evaluation: those that cannot take effect, and instances that cannot be fixed."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from vecmask.config.backends import resets_as_one
from vecmask.config.entries import is_shipped
from vecmask.config.plan import InstanceSource, Plan
from vecmask.config.references import as_json
from vecmask.config.run_config import RunConfig
from vecmask.errors import Problem, counted

if TYPE_CHECKING:
    from vecmask.preflight.facts import EnvFacts

_NEED_AN_EVALUATION = (
    "stop_at",
    "stop_patience",
    "baselines",
    "eval_seed",
    "eval_options",
    "eval_episodes",
    "final_episodes",
    "eval_deterministic",
    "eval_env_kwargs",
)


def each_episode_gets_its_options(config: RunConfig) -> Iterator[Problem]:
    shares_a_reset = resets_as_one(config.vec_env) and config.n_eval_envs > 1
    if config.get("eval_options") and config.eval_freq > 0 and shares_a_reset:
        what = f"eval_options: --vec-env {config.vec_env} gives all the envs of a batch the same options."
        yield Problem(config.where("eval_options"), what, "Use --n-eval-envs 1, or --vec-env subproc.")


def each_baseline_is_named_once(config: RunConfig) -> Iterator[Problem]:
    players = config.get("baselines", ())
    for name in sorted({str(as_json(player)) for player in players if players.count(player) > 1}):
        yield Problem(config.where("baselines"), f"baselines has {name} more than once.", "Name it once.")


def settings_have_an_evaluation(config: RunConfig) -> Iterator[Problem]:
    given = (key for key in _NEED_AN_EVALUATION if config.get(key) not in (None, (), {}))
    if config.eval_freq <= 0 and (idle := [key for key in given if not is_shipped(config.where(key))]):
        have = "has" if len(idle) == 1 else "have"
        what = f"{', '.join(idle)} {have} no effect: --eval-freq {config.eval_freq} turns evaluation off."
        yield Problem(config.where(*idle), what, "Raise --eval-freq, or remove what is not needed.")


def too_few_evaluations(config: RunConfig, count: int) -> Iterator[tuple[str, int]]:
    """Each stop condition that `count` evaluations before the end cannot meet, and how many it needs."""
    for key, needed in {"stop_at": 1, "stop_patience": config.get("stop_patience", 0) + 1}.items():
        if config.get(key) is not None and count < needed:
            yield key, needed


def stop_conditions_can_be_met(config: RunConfig) -> Iterator[Problem]:
    if config.eval_freq <= 0 or not config.n_timesteps:
        return
    count = (config.n_timesteps - 1) // config.eval_freq
    for key, needed in too_few_evaluations(config, count):
        what = (
            f"{key} cannot end this run early: it needs {counted(needed, 'evaluation')} before the "
            f"last step, and --eval-freq {config.eval_freq} gives {count}."
        )
        yield Problem(config.where(key), what, "Lower --eval-freq.")


def all_options_are_played(config: RunConfig) -> Iterator[Problem]:
    listed = len(config.get("eval_options", ()))
    if config.eval_freq > 0 and 0 < config.eval_episodes < listed:
        what = f"eval_options has {listed} instances, and play stops after the first {config.eval_episodes}."
        where = config.where("eval_episodes") if "eval_episodes" in config.left_open else "--eval-episodes"
        yield Problem(where, what, "Leave out the number of episodes, and each is played once.")


def eval_env_kwargs_are_given_once(config: RunConfig) -> Iterator[Problem]:
    if config.eval_freq > 0 and config.eval_env_kwargs and config.get("eval_env_kwargs"):
        what = "eval_env_kwargs has no effect: --eval-env-kwargs replaces all the evaluation env's arguments."
        yield Problem(config.where("eval_env_kwargs"), what, "Keep one.")


_NOTES_ON_INSTANCES = {
    InstanceSource.SEED_AND_ENV: (
        "Two envs that are made alike play one seed differently, so only players that meet the very same "
        "envs get a paired verdict. Draw the whole instance in reset(), from self.np_random."
    ),
    InstanceSource.ORDER: (
        "The env takes its instances in turn, whatever the seed. So each player gets one new env, which "
        "starts from the first, and none is held out. Let the seed or eval_options pick the instance."
    ),
    InstanceSource.CHANCE: (
        "No instance of this env can be played twice, so players get no paired verdict, and their scores "
        "differ by luck too. Draw from self.np_random."
    ),
}


def notes_on_instance_source(plan: Plan) -> Iterator[str]:
    if plan.instance_source in _NOTES_ON_INSTANCES:
        yield _NOTES_ON_INSTANCES[plan.instance_source]


def notes_on_carryover(plan: Plan) -> Iterator[str]:
    """It is told only where players are compared, which is where it costs time."""
    if plan.carryover and plan.instance_source == InstanceSource.SEED:
        names = ", ".join([*plan.carryover.in_process, *plan.carryover.in_env][:3])
        yield f"Something outlasts a reset ({names}), so each player gets one new env."


def notes_on_instances(plan: Plan, facts: "EnvFacts") -> Iterator[str]:
    """Where episodes cannot be given a seed of their own, and what is done instead."""
    config = plan.config
    if config.eval_freq <= 0:
        return
    if plan.opponents(evaluating=True) == ("self",) and not config.get("eval_opponent"):
        yield "All the players of this game earn the same, so each player is scored with copies of itself."
    if plan.baselines:
        yield from notes_on_carryover(plan)
    if plan.lives_alone:
        yield "Only one env can live at a time, so a trial is scored at its end alone, and is not pruned."
    if plan.instance_source != InstanceSource.SEED:
        yield from notes_on_instance_source(plan)
    elif facts.ignores_seed:
        yield "The env ignores its seed, so its generators are seeded before each evaluation episode."
    elif resets_as_one(plan.vec_env) and config.n_eval_envs > 1:
        yield (
            f"--vec-env {plan.vec_env} takes one seed for a whole batch, so evaluation seeds each round of "
            f"{config.n_eval_envs} episodes. Another --n-eval-envs gives other instances."
        )


RULES = (each_episode_gets_its_options, each_baseline_is_named_once)
WARNINGS = (
    settings_have_an_evaluation,
    stop_conditions_can_be_met,
    all_options_are_played,
    eval_env_kwargs_are_given_once,
)
