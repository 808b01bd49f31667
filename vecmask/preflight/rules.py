"""Static rules on how the settings go together. To add one, write a function and list it at the end.

The repairs of configs for an older SB3 come first, then the rules on training, then those on evaluation, and
last the notes on an evaluation's instances.
"""

import importlib.util
import math
import sys
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from vecmask.config.backends import is_vectorised, resets_as_one
from vecmask.config.declarations import Tag
from vecmask.config.entries import is_shipped
from vecmask.config.plan import InstanceSource, Plan
from vecmask.config.policies import NAMED_POLICIES
from vecmask.config.references import Values, as_json, package_of, references_in
from vecmask.config.run_config import RunConfig
from vecmask.config.settings import keys_with
from vecmask.config.value_types import FLAG, MAPPING, InvalidValue, names_solutions
from vecmask.config.variations import read_search
from vecmask.errors import ConfigError, Problem, counted, did_you_mean
from vecmask.play.solutions import read_lines
from vecmask.preflight.findings import EnvFacts, Repair

_OLD_HER_KEYS = ("n_sampled_goal", "goal_selection_strategy", "online_sampling", "max_episode_length")


def her_is_a_replay_buffer(config: RunConfig) -> Repair:
    """HER was once an algorithm with keys of its own, as the zoo's her.yml still has them."""
    old = {key: config.settings[key].value for key in _OLD_HER_KEYS if key in config.settings}
    wraps_this = "model_class" in config.settings and config.settings["model_class"].value == config.algo
    if not (old and config.algorithm.off_policy and (wraps_this or config.uses_her)):
        return None
    values: Values = {"replay_buffer_kwargs": _mapping_as_written(config, "replay_buffer_kwargs") | old}
    where = config.where(*old)
    repaired = config.without(*old)
    if wraps_this:
        repaired = repaired.without("model_class", "policy")
        values = {"replay_buffer_class": "HerReplayBuffer", **values}
    what = f"{', '.join(old)}: HER is now a replay buffer, and these are its arguments."
    repair = Problem(where, what, "Moved to replay_buffer_kwargs.", code="outdated-setting")
    return repaired.with_values(values, where), repair


def dropped_options(config: RunConfig) -> Repair:
    """Remove the options that SB3 has dropped, where they are set to what is now its only behaviour."""
    buffer = _mapping_as_written(config, "replay_buffer_kwargs")
    dropped = []
    if config.uses_her and _reads_as(buffer.get("online_sampling"), True):
        dropped.append(("replay_buffer_kwargs", "online_sampling"))
    if config.uses_her and "max_episode_length" in buffer:
        dropped.append(("replay_buffer_kwargs", "max_episode_length"))
    if _mapping_as_written(config, "policy_kwargs").get("sde_net_arch", ()) is None:
        dropped.append(("policy_kwargs", "sde_net_arch"))
    if "create_eval_env" in config.settings and _reads_as(config.settings["create_eval_env"].value, False):
        dropped.append(("create_eval_env", "create_eval_env"))
    if not dropped:
        return None
    where = config.where(*(key for key, _ in dropped))
    for key, name in dropped:
        kept = {other: value for other, value in _mapping_as_written(config, key).items() if other != name}
        config = config.with_values({key: kept}) if kept else config.without(key)
    what = f"{', '.join(name for _, name in dropped)}: SB3 has dropped this, and always behaves that way."
    return config, Problem(where, what, "Removed.", code="outdated-setting")


def _mapping_as_written(config: RunConfig, key: str) -> Values:
    """Return a mapping with the keys that its check would refuse, or an empty one if it is none."""
    with suppress(InvalidValue, KeyError):
        return MAPPING.convert(config.settings[key].value)
    return {}


def _reads_as(value: object, expected: bool) -> bool:
    with suppress(InvalidValue):
        return FLAG.convert(value) is expected
    return False


def n_timesteps_is_set(config: RunConfig) -> Iterator[Problem]:
    if "n_timesteps" not in config.settings:
        fix = "Add it to the entry, or pass -n."
        yield Problem(config.entry or "-n", "n_timesteps is missing.", fix, code="missing-setting")


def policy_is_known(config: RunConfig) -> Iterator[Problem]:
    policy = config.params.policy
    names = config.algorithm.policies.values()
    if isinstance(policy, str) and policy not in names:
        what = f"policy: {policy} is not a policy of {config.algo}."
        fix = did_you_mean(policy, names, f"Use {' or '.join(names)}, or leave it out to have one picked.")
        if policy in NAMED_POLICIES:
            fix = "Use --algo ppo_mask."
        yield Problem(config.where("policy"), what, fix, code="not-a-choice")


def packages_are_installed(config: RunConfig) -> Iterator[Problem]:
    for key in config.hyperparams:
        yield from _missing_packages(config, key)


def _missing_packages(config: RunConfig, key: str) -> Iterator[Problem]:
    """Only the first name of each import path is checked. The rest needs an import, which later stages do."""
    for ref in references_in(config.hyperparams.get(key)):
        package = package_of(ref.path)
        if package not in sys.modules and importlib.util.find_spec(package) is None:
            what = f"{key}: {ref} cannot be imported: there is no module named {package}."
            fix = "Install it, or run from the folder that holds it."
            yield Problem(config.where(key), what, fix, code="cannot-import")


def env_can_be_made(config: RunConfig) -> bool:
    """Whether a probe would meet the env that the user means, and not the result of a mistake."""
    if config.entry is None:
        return False
    return not any(
        _is_invalid(config, key) or any(_missing_packages(config, key)) for key in keys_with(Tag.PROBED)
    )


def _is_invalid(config: RunConfig, key: str) -> bool:
    return key in config.settings and key not in config.hyperparams


def episodic_updates_need_one_env(config: RunConfig, slots_per_env: int = 1) -> Iterator[Problem]:
    """Envs finish their episodes at different times, so "once per episode" has no meaning."""
    count, unit = config.train_freq
    if unit == "episode" and config.n_envs * slots_per_env > 1:
        what = f"{config.spell('n_envs')}, but train_freq [{count}, episode] needs a single env."
        fix = "Use train_freq:1 gradient_steps:-1, or n_envs:1."
        yield Problem(config.where("n_envs", "train_freq"), what, fix, code="conflict")


def noise_has_both_halves(config: RunConfig) -> Iterator[Problem]:
    if config.params.noise_type and "noise_std" not in config.settings:
        what = "noise_type needs a noise_std."
        yield Problem(config.where("noise_type"), what, "Add noise_std: 0.1.", code="missing-setting")
    if "noise_std" in config.hyperparams and "noise_type" not in config.settings:
        what = "noise_std needs a noise_type."
        yield Problem(config.where("noise_std"), what, "Add noise_type: normal.", code="missing-setting")


def her_samples_online(config: RunConfig) -> Iterator[Problem]:
    if "online_sampling" in config.params.replay_buffer_kwargs:
        what = "replay_buffer_kwargs: online_sampling is off, and SB3 now samples HER's goals online only."
        yield Problem(config.where("replay_buffer_kwargs"), what, "Remove it.", code="outdated-setting")


def _rollout_and_batch(config: RunConfig, slots_per_env: int) -> tuple[int, int] | None:
    """Return the rows of a rollout and of a minibatch, or None if there are none or they are not known."""
    is_unknown = any(_is_invalid(config, key) for key in ("n_steps", "n_envs", "batch_size"))
    if is_unknown or config.group_size or not config.algorithm.takes("gae_lambda"):
        return None
    rollout = config.params.n_steps * config.n_envs * slots_per_env
    return rollout, min(config.params.batch_size or rollout, rollout)


def no_minibatch_of_one(config: RunConfig, slots_per_env: int = 1) -> Iterator[Problem]:
    """One advantage has no standard deviation, so normalising it gives NaN."""
    sizes = _rollout_and_batch(config, slots_per_env)
    if sizes is None or not config.params.normalize_advantage:
        return
    rollout, batch = sizes
    if batch == 1 or (rollout % batch == 1 and not config.algorithm.takes_minibatch_of_one):
        yield Problem(
            config.where("batch_size", "n_steps", "n_envs"),
            f"batch_size {config.params.batch_size or rollout} leaves a minibatch of one in a rollout of "
            f"{rollout} (n_steps x n_envs), and one advantage cannot be normalised.",
            "Use a batch_size above 1 that divides the rollout.",
            code="minibatch-of-one",
        )


def batch_divides_the_rollout(config: RunConfig, slots_per_env: int = 1) -> Iterator[Problem]:
    sizes = _rollout_and_batch(config, slots_per_env)
    if sizes is None or any(no_minibatch_of_one(config, slots_per_env)):
        return
    rollout, batch = sizes
    if rollout % batch == 0:
        return
    small = (size for size in range(1, math.isqrt(rollout) + 1) if rollout % size == 0)
    divisors = [size for low in small for size in (low, rollout // low) if size > 1]
    yield Problem(
        config.where("batch_size", "n_steps", "n_envs"),
        f"batch_size {batch} does not divide the rollout of {rollout} (n_steps x n_envs): "
        f"each epoch ends with a minibatch of {rollout % batch}.",
        f"batch_size:{min(divisors, key=lambda size: abs(size - batch))} would.",
        code="uneven-minibatch",
    )


def masks_are_not_turned_off(config: RunConfig) -> Iterator[Problem]:
    if config.algorithm.masks and config.params.action_mask == "none":
        what = f"action_mask: none leaves {config.algo} with no mask."
        fix = f"Name the mask's source, or use --algo {config.algo.removesuffix('_mask')}."
        yield Problem(config.where("action_mask"), what, fix, code="no-mask")


def search_is_valid(config: RunConfig) -> Iterator[Problem]:
    yield from read_search(config).problems


def more_envs_keep_the_update_rate(config: RunConfig) -> Iterator[Problem]:
    """`train_freq` counts steps of all the envs together, so each added env thins out the updates."""
    if not config.algorithm.off_policy or config.n_envs == 1:
        return
    before = _without_params(config)
    # An entry that sets n_envs and leaves the rate to the defaults was tuned that way only if it is shipped.
    if config.conf_file is not None and not {"gradient_steps", "train_freq"} & set(before.settings):
        before = before.without("n_envs")
    rate, old_rate = _updates_per_sample(config), _updates_per_sample(before)
    if config.n_envs > before.n_envs and rate and old_rate and rate < old_rate:
        needed = math.ceil(round(config.params.gradient_steps * old_rate / rate, 6))
        yield Problem(
            config.where("n_envs"),
            f"{config.spell('n_envs')} lowers the updates per sample from {old_rate:.3g} to {rate:.3g}.",
            f"gradient_steps:{needed} restores them.",
            code="fewer-updates",
        )


def _without_params(config: RunConfig) -> RunConfig:
    """Return the config as it would be without `-params`."""
    settings = {}
    for key, written in config.settings.items():
        if written.where != "-params":
            settings[key] = written
        elif written.overridden is not None:
            settings[key] = written.overridden
    return replace(config, settings=settings)


def _updates_per_sample(config: RunConfig) -> float | None:
    count, unit = config.train_freq
    if unit != "step" or config.params.gradient_steps <= 0:
        return None
    return config.params.gradient_steps / (count * config.n_envs)


def solutions_can_be_imitated(config: RunConfig) -> Iterator[Problem]:
    name = config.params.imitate
    if not names_solutions(name):
        return
    if is_vectorised(config.vec_env):
        what = f"imitate: --vec-env {config.vec_env} cannot be reset to each instance of {name}."
        yield Problem(config.where("imitate"), what, "Use --vec-env subproc.", code="conflict")
    try:
        lines = read_lines(Path(config.locate(name)), name)
    except ConfigError as error:
        yield from error.problems
        return
    fix = "Imitate solutions of the training env, each with its seed or its options."
    for line in lines:
        if line.name in config.params.test_instances:
            what = f"solves {line.name}, and no model may learn from one of the test_instances."
        elif line.env_kwargs:
            what = "is for an env with other env_kwargs."
        elif line.seed is None and not line.options:
            what = "has only a name, to which the training env cannot be reset."
        else:
            continue
        yield Problem(line.where, what, fix, code="bad-solutions")
        return


def imitation_takes_effect(config: RunConfig) -> Iterator[Problem]:
    teacher = config.params.imitate
    if teacher and config.trained_agent:
        what = "imitate has no effect: the run starts from the model of -i."
        yield Problem(config.where("imitate"), what, "Leave one of them out.", code="no-effect")
    elif config.params.imitate_steps and (not teacher or names_solutions(teacher)):
        what = "imitate_steps has no effect."
        yield Problem(config.where("imitate_steps"), what, "Name a rule in imitate.", code="no-effect")


def each_episode_gets_its_options(config: RunConfig) -> Iterator[Problem]:
    shares_a_reset = resets_as_one(config.vec_env) and config.n_eval_envs > 1
    if config.params.eval_options and config.eval_freq > 0 and shares_a_reset:
        what = f"eval_options: --vec-env {config.vec_env} gives all the envs of a batch the same options."
        fix = "Use --n-eval-envs 1, or --vec-env subproc."
        yield Problem(config.where("eval_options"), what, fix, code="conflict")


def each_baseline_is_named_once(config: RunConfig) -> Iterator[Problem]:
    players = config.params.baselines
    for name in sorted({str(as_json(player)) for player in players if players.count(player) > 1}):
        what = f"baselines has {name} more than once."
        yield Problem(config.where("baselines"), what, "Name it once.", code="given-twice")


def settings_have_an_evaluation(config: RunConfig) -> Iterator[Problem]:
    if config.eval_freq > 0:
        return
    idle = [
        key
        for key in keys_with(Tag.NEEDS_EVALUATION)
        if config.hyperparams.get(key) not in (None, (), {}) and not is_shipped(config.where(key))
    ]
    if idle:
        have = "has" if len(idle) == 1 else "have"
        what = f"{', '.join(idle)} {have} no effect: --eval-freq {config.eval_freq} turns evaluation off."
        fix = "Raise --eval-freq, or remove what is not needed."
        yield Problem(config.where(*idle), what, fix, code="no-effect")


def too_few_evaluations(config: RunConfig, count: int) -> Iterator[tuple[str, int]]:
    """Yield each stop condition that `count` evaluations cannot meet, and how many it needs."""
    if config.params.stop_at is not None and count < 1:
        yield "stop_at", 1
    patience = config.params.stop_patience
    if patience is not None and count < patience + 1:
        yield "stop_patience", patience + 1


def stop_conditions_can_be_met(config: RunConfig) -> Iterator[Problem]:
    if config.eval_freq <= 0 or not config.n_timesteps:
        return
    count = (config.n_timesteps - 1) // config.eval_freq
    for key, needed in too_few_evaluations(config, count):
        what = (
            f"{key} cannot end this run early: it needs {counted(needed, 'evaluation')} before the "
            f"last step, and --eval-freq {config.eval_freq} gives {count}."
        )
        yield Problem(config.where(key), what, "Lower --eval-freq.", code="no-effect")


def all_options_are_played(config: RunConfig) -> Iterator[Problem]:
    listed = len(config.params.eval_options)
    if config.eval_freq > 0 and 0 < config.eval_episodes < listed:
        what = f"eval_options has {listed} instances, and play stops after the first {config.eval_episodes}."
        where = "--eval-episodes"
        if "eval_episodes" in config.left_open:
            where = config.where("eval_episodes")
        fix = "Leave out the number of episodes, and each is played once."
        yield Problem(where, what, fix, code="unplayed-instances")


def eval_env_kwargs_are_given_once(config: RunConfig) -> Iterator[Problem]:
    if config.eval_freq > 0 and config.eval_env_kwargs and config.params.eval_env_kwargs:
        what = "eval_env_kwargs has no effect: --eval-env-kwargs replaces all the evaluation env's arguments."
        yield Problem(config.where("eval_env_kwargs"), what, "Keep one.", code="no-effect")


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
    """This is told only where players are compared, which is where it costs time."""
    if plan.carryover and plan.instance_source == InstanceSource.SEED:
        names = ", ".join([*plan.carryover.in_process, *plan.carryover.in_env][:3])
        yield f"Something outlasts a reset ({names}), so each player gets one new env."


def notes_on_instances(plan: Plan, facts: EnvFacts) -> Iterator[str]:
    """Say where episodes cannot be given a seed of their own, and what is done instead."""
    config = plan.config
    if config.eval_freq <= 0:
        return
    if plan.opponents(evaluating=True) == ("self",) and not config.params.eval_opponent:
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


REPAIRS = (her_is_a_replay_buffer, dropped_options)
RULES = (
    n_timesteps_is_set,
    policy_is_known,
    packages_are_installed,
    episodic_updates_need_one_env,
    noise_has_both_halves,
    her_samples_online,
    no_minibatch_of_one,
    masks_are_not_turned_off,
    search_is_valid,
    each_episode_gets_its_options,
    each_baseline_is_named_once,
    solutions_can_be_imitated,
)
WARNINGS = (
    imitation_takes_effect,
    batch_divides_the_rollout,
    more_envs_keep_the_update_rate,
    settings_have_an_evaluation,
    stop_conditions_can_be_met,
    all_options_are_played,
    eval_env_kwargs_are_given_once,
)

SLOT_RULES = (episodic_updates_need_one_env, no_minibatch_of_one)
"""The rules that are judged again once the probe has counted an env's agents."""
SLOT_WARNINGS = (batch_divides_the_rollout,)
