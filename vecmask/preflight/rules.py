"""Static rules on how the settings go together. To add one, write a function and list it at the end."""

import importlib.util
import math
import sys
from collections.abc import Iterator
from dataclasses import replace

from vecmask.config.references import package_of, references_in
from vecmask.config.run_config import RunConfig
from vecmask.config.search import search_is_valid
from vecmask.errors import Problem, did_you_mean
from vecmask.preflight import evaluation

PROBED_KEYS = (
    "rank_kwarg",
    "allow_nonfinite_obs",
    "env_kwargs",
    "env_wrapper",
    "monitor_kwargs",
    "action_mask",
    "action_mask_format",
    "on_empty_mask",
    "agent_identity",
    "eval_env_kwargs",
    "eval_options",
    "baselines",
    "imitate",
    "opponent",
)
"""The settings that shape what the probe sees."""


def n_timesteps_is_set(config: RunConfig) -> Iterator[Problem]:
    if "n_timesteps" not in config.settings:
        yield Problem(config.entry or "-n", "n_timesteps is missing.", "Add it to the entry, or pass -n.")


def policy_is_known(config: RunConfig) -> Iterator[Problem]:
    policy, names = config.get("policy"), config.algorithm.policies.values()
    if isinstance(policy, str) and policy not in names:
        fix = did_you_mean(policy, names, f"Use {' or '.join(names)}, or leave it out to have one picked.")
        yield Problem(config.where("policy"), f"policy: {policy} is not a policy of {config.algo}.", fix)


def missing_packages(config: RunConfig, key: str) -> Iterator[Problem]:
    """Checks the first name of each import path. The rest needs an import, which later stages do."""
    for ref in references_in(config.hyperparams.get(key)):
        package = package_of(ref.path)
        if package not in sys.modules and importlib.util.find_spec(package) is None:
            what = f"{key}: {ref} cannot be imported: there is no module named {package}."
            yield Problem(config.where(key), what, "Install it, or run from the folder that holds it.")


def packages_are_installed(config: RunConfig) -> Iterator[Problem]:
    for key in config.hyperparams:
        yield from missing_packages(config, key)


def env_can_be_made(config: RunConfig) -> bool:
    """Whether a probe would meet the env that the user means, and not the result of a mistake."""
    valid = all(key in config.hyperparams for key in PROBED_KEYS if key in config.settings)
    missing = any(any(missing_packages(config, key)) for key in PROBED_KEYS)
    return config.entry is not None and valid and not missing


def episodic_updates_need_one_env(config: RunConfig, slots_per_env: int = 1) -> Iterator[Problem]:
    """Envs finish their episodes at different times, so "once per episode" has no meaning."""
    count, unit = config.train_freq
    if unit == "episode" and max(config.n_slots, config.n_envs * slots_per_env) > 1:
        yield Problem(
            config.where("n_envs", "train_freq"),
            f"{config.spell('n_envs')}, but train_freq [{count}, episode] needs a single env.",
            "Use train_freq:1 gradient_steps:-1, or n_envs:1.",
        )


def noise_has_both_halves(config: RunConfig) -> Iterator[Problem]:
    if config.get("noise_type") and "noise_std" not in config.settings:
        yield Problem(config.where("noise_type"), "noise_type needs a noise_std.", "Add noise_std: 0.1.")
    if "noise_std" in config.hyperparams and "noise_type" not in config.settings:
        yield Problem(config.where("noise_std"), "noise_std needs a noise_type.", "Add noise_type: normal.")


def her_samples_online(config: RunConfig) -> Iterator[Problem]:
    if "online_sampling" in config.get("replay_buffer_kwargs", {}):
        what = "replay_buffer_kwargs: online_sampling is off, and SB3 now samples HER's goals online only."
        yield Problem(config.where("replay_buffer_kwargs"), what, "Remove it.")


def _rollout_and_batch(config: RunConfig, slots_per_env: int) -> tuple[int, int] | None:
    keys = ("n_steps", "n_envs", "batch_size")
    any_is_invalid = any(key in config.settings and key not in config.hyperparams for key in keys)
    if any_is_invalid or not config.algorithm.takes("gae_lambda"):
        return None
    rollout = config.get("n_steps") * max(config.n_slots, config.n_envs * slots_per_env)
    return rollout, min(config.get("batch_size", rollout), rollout)


def no_minibatch_of_one(config: RunConfig, slots_per_env: int = 1) -> Iterator[Problem]:
    """One advantage has no standard deviation, so normalising it gives NaN."""
    if not (sizes := _rollout_and_batch(config, slots_per_env)) or not config.get("normalize_advantage"):
        return
    rollout, batch = sizes
    if batch == 1 or (rollout % batch == 1 and not config.algorithm.takes_minibatch_of_one):
        yield Problem(
            config.where("batch_size", "n_steps", "n_envs"),
            f"batch_size {config.get('batch_size', rollout)} leaves a minibatch of one in a rollout of "
            f"{rollout} (n_steps x n_envs), and one advantage cannot be normalised.",
            "Use a batch_size above 1 that divides the rollout.",
        )


def masks_are_not_turned_off(config: RunConfig) -> Iterator[Problem]:
    if config.algorithm.masks and config.get("action_mask") == "none":
        what = f"action_mask: none leaves {config.algo} with no mask."
        fix = f"Name the mask's source, or use --algo {config.algo.removesuffix('_mask')}."
        yield Problem(config.where("action_mask"), what, fix)


def batch_divides_the_rollout(config: RunConfig, slots_per_env: int = 1) -> Iterator[Problem]:
    sizes = _rollout_and_batch(config, slots_per_env)
    if sizes and sizes[0] % sizes[1] and not any(no_minibatch_of_one(config, slots_per_env)):
        rollout, batch = sizes
        small = (size for size in range(1, math.isqrt(rollout) + 1) if rollout % size == 0)
        divisors = [size for low in small for size in (low, rollout // low) if size > 1]
        yield Problem(
            config.where("batch_size", "n_steps", "n_envs"),
            f"batch_size {batch} does not divide the rollout of {rollout} (n_steps x n_envs): "
            f"each epoch ends with a minibatch of {rollout % batch}.",
            f"batch_size:{min(divisors, key=lambda size: abs(size - batch))} would.",
        )


def more_envs_keep_the_update_rate(config: RunConfig) -> Iterator[Problem]:
    """`train_freq` counts steps of all the envs together, so each added env thins out the updates."""
    if not config.algorithm.off_policy or config.n_envs == 1:
        return
    tuned = {key: own.overridden if own.where == "-params" else own for key, own in config.settings.items()}
    as_tuned = replace(config, settings={key: own for key, own in tuned.items() if own})
    # An entry that sets n_envs and leaves the rate to the defaults was tuned that way only if it is shipped.
    rate_was_chosen = config.conf_file is None or {"gradient_steps", "train_freq"} & set(as_tuned.settings)
    before = as_tuned if rate_was_chosen else as_tuned.without("n_envs")
    rate, old_rate = _updates_per_sample(config), _updates_per_sample(before)
    if config.n_envs > before.n_envs and rate and old_rate and rate < old_rate:
        needed = math.ceil(round(config.get("gradient_steps") * old_rate / rate, 6))
        yield Problem(
            config.where("n_envs"),
            f"{config.spell('n_envs')} lowers the updates per sample from {old_rate:.3g} to {rate:.3g}.",
            f"gradient_steps:{needed} restores them.",
        )


def _updates_per_sample(config: RunConfig) -> float | None:
    (count, unit), steps = config.train_freq, config.get("gradient_steps")
    return steps / (count * config.n_envs) if unit == "step" and steps > 0 else None


def imitation_takes_effect(config: RunConfig) -> Iterator[Problem]:
    if config.get("imitate") and config.trained_agent:
        what = "imitate has no effect: the run starts from the model of -i."
        yield Problem(config.where("imitate"), what, "Leave one of them out.")
    elif config.get("imitate_steps") and not config.get("imitate"):
        yield Problem(
            config.where("imitate_steps"), "imitate_steps has no effect.", "Name a rule in imitate."
        )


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
    *evaluation.RULES,
)
WARNINGS = (
    imitation_takes_effect,
    batch_divides_the_rollout,
    more_envs_keep_the_update_rate,
    *evaluation.WARNINGS,
)

SLOT_RULES = (episodic_updates_need_one_env, no_minibatch_of_one)
"""The rules that are judged again once the probe has counted an env's agents."""
SLOT_WARNINGS = (batch_divides_the_rollout,)
