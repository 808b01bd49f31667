"""The checks. To add one, write a function and list it at the end. Its name is what run.json records.

A comparison with NaN is false, so a check keeps quiet where the algorithm gives no evidence for it.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import numpy as np

from vecmask.config.objective import REWARD
from vecmask.evaluation.statistics import mean_of
from vecmask.runs.diagnostics.evidence import Evidence

_LARGE, _SMALL = 1e3, 1e-3
_NORMALIZE_REWARDS = "normalize: {norm_obs: false}"


class Finding(NamedTuple):
    """The evidence, and what to try."""

    what: str
    fix: str


def _can_judge_the_env(run: Evidence) -> bool:
    """Scales show at once."""
    return run.has_run(0, steps=2_000, samples=1)


def reward_scale(run: Evidence) -> Iterator[Finding]:
    if not _can_judge_the_env(run) or run.normalizes_rewards:
        return
    fix = f"Set normalize: true, or {_NORMALIZE_REWARDS} for the rewards alone."
    of_a_step, of_an_episode = (
        run.largest("reward_low", "reward_high"),
        run.largest("return_low", "return_high"),
    )
    targets, rewards = run.lately("target_rms"), run.lately("reward_rms")
    if targets > _LARGE and max(100 * of_a_step, of_an_episode) > _LARGE:
        loss = run.lately("value_loss")
        yield Finding(
            f"Rewards are large: the critic must fit about {targets:.2g}, at a loss of {loss:.2g}.", fix
        )
    elif math.isnan(targets) and rewards > _LARGE / 10:
        yield Finding(f"Rewards are large: about {rewards:.2g} a step.", fix)
    elif (
        0 < (size := max(of_a_step, of_an_episode)) < _SMALL
        and run.has_run(0.25, steps=5_000)
        and not run.is_learning
    ):
        yield Finding(f"Rewards are tiny: no reward and no return has been above {size:.2g} in size.", fix)


def observation_scale(run: Evidence) -> Iterator[Finding]:
    if not _can_judge_the_env(run) or math.isnan(size := run.lately("obs_rms")):
        return
    fix = "Scale it in the env." if run.padded else "Set normalize: true, or scale it in the env."
    is_stuck, spread = run.has_run(0.25) and not run.is_learning, run.largest("obs_std")
    if size > _LARGE or (size > _LARGE / 10 and is_stuck):
        entry = run.samples[-1].obs_entry or "an entry"
        yield Finding(
            f"Observations are large: {entry} is about {size:.2g}, and a net works best near 1.", fix
        )
    elif 0 < spread < _SMALL and run.has_run(0.1, steps=5_000):
        yield Finding(f"Observations hardly vary: no entry's standard deviation is above {spread:.2g}.", fix)


def constant_reward(run: Evidence) -> Iterator[Finding]:
    """By the returns, where there are any: CartPole pays 1 at every step, and its returns differ."""
    if not run.has_run(0.25, steps=5_000) or run.starts_trained or any(reward_scale(run)):
        return
    has_episodes = run.largest("episodes") >= 5
    low, high = (run.all(f"{'return' if has_episodes else 'reward'}_{end}") for end in ("low", "high"))
    if not low.size or not math.isclose(low.min(), high.max(), rel_tol=1e-6):
        return
    if has_episodes or run.largest("return_std") == 0:
        which = "episode that was sampled returned" if has_episodes else "step that was sampled paid"
        what = f"The reward never varies: every {which} {low.min():zg}."
        yield Finding(what, "Check what step() returns. If the reward is sparse, shape it, or use imitate.")


def constant_observation(run: Evidence) -> Iterator[Finding]:
    # The first sample may have an observation from before `normalize` had any statistics.
    spreads, sums = run.all("obs_std")[1:], run.all("obs_sum")[1:]
    if run.has_run(0.1, steps=5_000) and spreads.size and not spreads.any() and not np.ptp(sums):
        what = "The observation never varies: it was the same at every step that was sampled."
        yield Finding(what, "Check that reset() and step() return the current state, and any env_wrapper.")


def mask_allows_one_action(run: Evidence) -> Iterator[Finding]:
    if run.has_run(0.1, steps=5_000) and run.all("legal_share").size and not run.largest("legal_entropy"):
        what = "The mask allowed just one action at every step that was sampled, so the agent has no choice."
        yield Finding(what, "Check action_mask and action_mask_format. True must mean legal.")


def mask_allows_every_action(run: Evidence) -> Iterator[Finding]:
    """Not before half the run: a mask may rightly forbid nothing until the agent gets further."""
    if run.has_run(0.5, steps=5_000) and (shares := run.all("legal_share")).size and shares.min() == 1:
        what = "The mask allowed every action at every step that was sampled."
        yield Finding(what, "If some are illegal, check action_mask, and that the env updates its mask.")


_NO_SIGNAL = (constant_reward, constant_observation, mask_allows_one_action)
_IN_THE_ENV = (*_NO_SIGNAL, reward_scale, observation_scale)


def _cause(run: Evidence, checks: Iterable[Callable[[Evidence], Iterator[Finding]]]) -> str | None:
    """The first of these that holds. Advice on its symptoms would lead away from it."""
    return next((check.__name__ for check in checks if any(check(run))), None)


def critic_diverges(run: Evidence) -> Iterator[Finding]:
    if (
        _can_judge_the_env(run)
        and (loss := run.lately("value_loss")) > _LARGE**2
        and not any(reward_scale(run))
    ):
        yield Finding(f"The critic's loss is {loss:.2g}.", "Try a lower learning_rate, or a lower gamma.")


def critic_explains_nothing(run: Evidence) -> Iterator[Finding]:
    if not run.has_run(0.5) or not (explained := run.lately("explained_variance")) < 0.05:
        return
    # Where an agent has solved its env, returns hardly vary, and a critic that has their mean has it all.
    error, size = math.sqrt(run.lately("value_loss")), run.lately("target_rms")
    misses_the_mean = error > max(2 * run.lately("target_std"), size / 10)
    has_never_fit = misses_the_mean and np.quantile(run.all("explained_variance"), 0.9) < 0.1
    if (has_never_fit or not run.is_learning) and not _cause(run, _NO_SIGNAL):
        what = (
            f"The critic explains nothing: its explained variance is {explained:z.2f}, where 1 is a full fit."
        )
        if size > 10 and not run.normalizes_rewards:
            yield Finding(what, f"Its targets are about {size:.2g}: set {_NORMALIZE_REWARDS}.")
        else:
            yield Finding(what, "Put what decides the return in the observation, or try a higher vf_coef.")


def policy_collapsed(run: Evidence) -> Iterator[Finding]:
    entropy = run.relative_entropy
    last_open = max((steps for steps, share in entropy.items() if share > 0.05), default=0)
    since = [steps for steps in entropy if steps > last_open]
    if not run.has_run(0.25) or len(since) < 3 or since[0] > since[-1] / 2:
        return
    if not (run.starts_trained or run.is_learning or _cause(run, _IN_THE_ENV)):
        what = (
            f"The policy had collapsed by step {since[0]:,}, with no gain in reward: its entropy is "
            f"{entropy[since[-1]]:.1%} of that of a uniform choice among the legal actions."
        )
        yield Finding(what, "Try a higher ent_coef, such as 0.05, or a lower learning_rate.")


def policy_never_moves(run: Evidence) -> Iterator[Finding]:
    if not run.has_run(0.5) or run.return_has_risen or _cause(run, _IN_THE_ENV):
        return
    entropy, kl = list(run.relative_entropy.values()), run.all("approx_kl")
    fix = "Try a higher learning_rate, or a lower ent_coef."
    if entropy and min(entropy) > 0.98:
        what = f"its entropy has stayed above {min(*entropy, 0.999):.1%} of that of a uniform choice"
        yield Finding(f"The policy never moves: {what} among the legal actions.", fix)
    elif kl.size and kl.max() < 1e-6 and not run.starts_trained:
        yield Finding(
            f"The policy never moves: no update that was sampled had a KL above {kl.max():.1g}.", fix
        )


def can_judge_against_random(run: Evidence) -> bool:
    """Not before half the run: a healthy agent can be level with random play for long, as on Taxi."""
    return run.has_run(0.5, steps=5_000, samples=2)


def no_better_than_random(run: Evidence) -> Iterator[Finding]:
    last_few = run.matches[-1:] if run.progress >= 1 else run.matches[-2:]
    if not can_judge_against_random(run) or not last_few or any(match.is_won for match in last_few):
        return
    match = last_few[-1]
    paired, measure = match.paired, match.objective.measure
    if paired.lead >= 0 and not run.has_run(0.5):
        return
    was_better = any(earlier.paired.lead > 0 for earlier in run.matches)
    is_ahead = match.objective.sign * paired.difference.value > 0
    if run.progress < 1 and is_ahead and (was_better or run.return_has_risen):
        return  # A slow learner's small lead comes and goes, as on TSP. Its end will tell.
    ours, theirs = (mean_of(own[measure])._replace(low=None) for own in (match.ours, match.theirs))
    what = (
        f"The agent is {'worse' if paired.lead < 0 else 'no better'} than random play on "
        f"{match.objective}: {ours} against {theirs}, a difference of {paired.difference} "
        f"(wins {paired.wins}, losses {paired.losses}, ties {paired.ties})."
    )
    if cause := _cause(run, _IN_THE_ENV):
        fix = f"Start with {cause}."
    elif was_better:
        fix = "It was better earlier: use best_model.zip, and try a lower learning_rate."
    elif run.return_has_risen and measure != REWARD:
        fix = f"Its training reward has risen, so check that the reward pays for a better {measure}."
    elif run.return_has_risen:
        fix = "Its training reward has risen, so try more n_timesteps, or eval_deterministic: false."
    else:
        fix = "Check that the observation shows what the reward depends on. Then try more n_timesteps."
    yield Finding(what, fix)


CHECKS = (
    constant_reward,
    constant_observation,
    mask_allows_one_action,
    mask_allows_every_action,
    reward_scale,
    observation_scale,
    critic_diverges,
    critic_explains_nothing,
    policy_collapsed,
    policy_never_moves,
    no_better_than_random,
)
"""Causes before symptoms."""
