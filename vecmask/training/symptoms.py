"""The signs that a run is not learning: first the `Evidence`, and then the checks that judge it.

To add a check, write a function and list it in `CHECKS`. Its name is what run.json records.
A comparison with NaN is false, so a check keeps quiet where the algorithm gives no evidence for it.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from vecmask.config.run_config import REWARD, Objective, RunConfig
from vecmask.config.settings import RANDOM
from vecmask.play.comparison import Comparison
from vecmask.play.episodes import Measures
from vecmask.play.verdicts import Paired, Scores, Verdict, mean_of, spell
from vecmask.run.logs import Sample

FEWEST_STEPS = 10_000
FEWEST_SAMPLES = 4
"""Before these, a run is too short to say how it learns."""

_LARGE = 1e3
_SMALL = 1e-3
_NORMALIZE_REWARDS = "normalize: {norm_obs: false}"


class Match(NamedTuple):
    """The model and random play on the same instances."""

    ours: Measures
    theirs: Measures
    objective: Objective

    @property
    def paired(self) -> Paired:
        """Their comparison. The history keeps no starts, so each episode is taken for a game of its own."""
        starts = np.arange(len(self.ours[self.objective.measure]))
        return Paired.of(Scores(self.ours, starts), Scores(self.theirs, starts), self.objective)

    @property
    def is_won(self) -> bool:
        """Whether the model leads clearly, or by half the gains' spread, which few episodes leave open."""
        paired = self.paired
        measure = self.objective.measure
        gains = self.objective.sign * (self.ours[measure] - self.theirs[measure])
        if not np.isfinite(gains).all():
            return paired.wins > paired.losses
        spread = gains.std(ddof=1) if len(gains) > 1 else 0.0
        return paired.wins > 0 and (paired.lead > 0 or gains.mean() > spread / 2)


@dataclass(frozen=True)
class Evidence:
    """A run so far, as plain data with no model and no env in it.

    :param steps: those since the first update could be made
    :param progress: the share of the run that is done, by its steps or its time limit; 1 once it is finished
    :param matches: one for each evaluation, once random play has been played
    :param starts_trained: its first policy came from `-i` or `imitate`
    :param padded: its observations may have NaN in them, which `normalize` would spread
    :param final_scores: once it is finished, on the held-out instances and on any test instances
    """

    samples: Sequence[Sample]
    steps: int
    progress: float
    matches: Sequence[Match] = ()
    normalizes_rewards: bool = False
    starts_trained: bool = False
    padded: bool = False
    config: RunConfig = field(default_factory=lambda: RunConfig("ppo"))
    final_scores: Sequence[Comparison] = ()

    def has_run(self, share: float, steps: int = FEWEST_STEPS, samples: int = FEWEST_SAMPLES) -> bool:
        return self.progress >= share and self.steps >= steps and len(self.samples) >= samples

    @property
    def shows_scales(self) -> bool:
        """Whether the sizes of rewards and observations can be judged. They show at once."""
        return self.has_run(0, steps=2_000, samples=1)

    @property
    def can_meet_random_play(self) -> bool:
        """Whether half the run is done. A healthy agent can be level with random for long, as on Taxi."""
        return self.has_run(0.5, steps=5_000, samples=2)

    def all(self, name: str) -> np.ndarray:
        """Return a field's value in each sample that has one."""
        values = np.array([getattr(sample, name) for sample in self.samples], float)
        return values[~np.isnan(values)]

    def lately(self, name: str) -> float:
        """Return a field's median over the last quarter of the samples, or three. NaN if they lack it."""
        values = self.all(name)[-max(len(self.samples) // 4, 3) :]
        if values.size == 0:
            return math.nan
        return float(np.median(values))

    def largest(self, *names: str) -> float:
        """Return the greatest magnitude that these fields have had."""
        return max(float(np.abs(self.all(name)).max(initial=0)) for name in names)

    @property
    def relative_entropy(self) -> dict[int, float]:
        """The entropy by step: 1 for a uniform choice among the legal actions, and 0 for a certain one."""
        return {
            sample.steps: max(sample.entropy, 0.0) / sample.legal_entropy
            for sample in self.samples
            if sample.legal_entropy > 0 and not math.isnan(sample.entropy)
        }

    @property
    def return_has_risen(self) -> bool:
        """Whether the last training episodes beat the first by three standard errors."""
        if self.config.group_size and self.config.objective.measure != REWARD:
            return self._objective_has_risen()
        if self.samples and self.samples[0].episodes < 2 and self._rewards_have_risen():
            return True
        with_episodes = [sample for sample in self.samples if sample.episodes > 1]
        if not with_episodes:
            return False
        first, last = with_episodes[0], with_episodes[-1]
        # A few first episodes that all hit the time limit do not show that there is no spread.
        first_std = first.return_std or last.return_std
        error = math.sqrt(first_std**2 / (first.episodes - 1) + last.return_std**2 / (last.episodes - 1))
        return last.return_mean - first.return_mean > 3 * error + 1e-6

    def _objective_has_risen(self) -> bool:
        """Judge a run in groups, whose reward may be 0. The samples have only the metric's means."""
        objective = self.config.objective
        merits = [
            objective.sign * sample.metrics.get(objective.measure, -objective.sign * math.inf)
            for sample in self.samples
        ]
        return len(merits) > 3 and min(merits[-3:]) > merits[0]

    def _rewards_have_risen(self) -> bool:
        """Judge an env whose episodes end late or never: by reward over RMS, which `normalize` keeps."""
        shares = [sample.reward_mean / sample.reward_rms for sample in self.samples if sample.reward_rms > 0]
        return len(shares) > 3 and min(shares[-3:]) - shares[0] > 0.25

    @property
    def is_learning(self) -> bool:
        """Whether it has got better. Much that ails a run is seen in one that has solved its env, too."""
        return self.return_has_risen or any(match.is_won for match in self.matches[-1:])


class Finding(NamedTuple):
    """The evidence, and what to try."""

    what: str
    fix: str


Check = Callable[[Evidence], Finding | None]


def constant_reward(run: Evidence) -> Finding | None:
    """Judge by the returns, where there are any: CartPole pays 1 at every step, and its returns differ."""
    if not run.has_run(0.25, steps=5_000) or run.starts_trained or run.config.group_size or reward_scale(run):
        return None
    if run.largest("episodes") >= 5:
        low, high = run.all("return_low"), run.all("return_high")
        which = "episode that was sampled returned"
    elif run.largest("return_std") == 0:
        low, high = run.all("reward_low"), run.all("reward_high")
        which = "step that was sampled paid"
    else:
        return None
    if not low.size or not math.isclose(low.min(), high.max(), rel_tol=1e-6):
        return None
    what = f"The reward never varies: every {which} {low.min():zg}."
    return Finding(what, "Check what step() returns. If the reward is sparse, shape it, or use imitate.")


def groups_always_tie(run: Evidence) -> Finding | None:
    shares = run.all("tied_groups")
    if not run.has_run(0.25, steps=5_000) or run.starts_trained or not shares.size or shares.min() < 1:
        return None
    measure = run.config.objective.measure
    what = f"In every group that was sampled, all the episodes had the same {measure}, or none had any."
    return Finding(
        what, f"Check that the actions change {measure}. If it is rare, shape a reward, or use imitate."
    )


def constant_observation(run: Evidence) -> Finding | None:
    # The first sample may have an observation from before `normalize` had any statistics.
    spreads = run.all("obs_std")[1:]
    sums = run.all("obs_sum")[1:]
    if run.has_run(0.1, steps=5_000) and spreads.size and not spreads.any() and not np.ptp(sums):
        what = "The observation never varies: it was the same at every step that was sampled."
        return Finding(what, "Check that reset() and step() return the current state, and any env_wrapper.")
    return None


def mask_allows_one_action(run: Evidence) -> Finding | None:
    is_known = run.all("legal_share").size and run.all("legal_entropy").size
    if run.has_run(0.1, steps=5_000) and is_known and not run.largest("legal_entropy"):
        what = "The mask allowed just one action at every step that was sampled, so the agent has no choice."
        return Finding(what, "Check action_mask and action_mask_format. True must mean legal.")
    return None


def mask_allows_every_action(run: Evidence) -> Finding | None:
    """Wait for half the run: a mask may rightly forbid nothing until the agent gets further."""
    shares = run.all("legal_share")
    if run.has_run(0.5, steps=5_000) and shares.size and shares.min() == 1:
        what = "The mask allowed every action at every step that was sampled."
        return Finding(what, "If some are illegal, check action_mask, and that the env updates its mask.")
    return None


def reward_scale(run: Evidence) -> Finding | None:
    if not run.shows_scales or run.normalizes_rewards or run.config.group_size:
        return None
    fix = f"Set normalize: true, or {_NORMALIZE_REWARDS} for the rewards alone."
    of_a_step = run.largest("reward_low", "reward_high")
    of_an_episode = run.largest("return_low", "return_high")
    targets = run.lately("target_rms")
    if targets > _LARGE and max(100 * of_a_step, of_an_episode) > _LARGE:
        loss = run.lately("value_loss")
        what = f"Rewards are large: the critic must fit about {targets:.2g}, at a loss of {loss:.2g}."
        return Finding(what, fix)
    rewards = run.lately("reward_rms")
    if math.isnan(targets) and rewards > _LARGE / 10:
        return Finding(f"Rewards are large: about {rewards:.2g} a step.", fix)
    size = max(of_a_step, of_an_episode)
    if 0 < size < _SMALL and run.has_run(0.25, steps=5_000) and not run.is_learning:
        return Finding(f"Rewards are tiny: no reward and no return has been above {size:.2g} in size.", fix)
    return None


def observation_scale(run: Evidence) -> Finding | None:
    size = run.lately("obs_rms")
    if not run.shows_scales or math.isnan(size):
        return None
    fix = "Set normalize: true, or scale it in the env."
    if run.padded:
        fix = "Scale it in the env."
    is_stuck = run.has_run(0.25) and not run.is_learning
    if size > _LARGE or (size > _LARGE / 10 and is_stuck):
        entry = run.samples[-1].obs_entry or "an entry"
        what = f"Observations are large: {entry} is about {size:.2g}, and a net works best near 1."
        return Finding(what, fix)
    spread = run.largest("obs_std")
    if 0 < spread < _SMALL and run.has_run(0.1, steps=5_000):
        return Finding(f"Observations hardly vary: no entry's standard deviation is above {spread:.2g}.", fix)
    return None


_NO_SIGNAL = (constant_reward, groups_always_tie, constant_observation, mask_allows_one_action)
_IN_THE_ENV = (*_NO_SIGNAL, reward_scale, observation_scale)


def _first_cause(run: Evidence, checks: Iterable[Check]) -> str | None:
    """Return the name of the first of these that holds. Advice on its symptoms would lead away from it."""
    for check in checks:
        if check(run):
            return check.__name__
    return None


def critic_diverges(run: Evidence) -> Finding | None:
    loss = run.lately("value_loss")
    if run.shows_scales and loss > _LARGE**2 and not reward_scale(run):
        return Finding(f"The critic's loss is {loss:.2g}.", "Try a lower learning_rate, or a lower gamma.")
    return None


def critic_explains_nothing(run: Evidence) -> Finding | None:
    explained = run.lately("explained_variance")
    if not (run.has_run(0.5) and explained < 0.05):
        return None
    # Where an agent has solved its env, returns hardly vary, and a critic that has their mean has it all.
    size = run.lately("target_rms")
    misses_the_mean = math.sqrt(run.lately("value_loss")) > max(2 * run.lately("target_std"), size / 10)
    has_never_fit = misses_the_mean and np.quantile(run.all("explained_variance"), 0.9) < 0.1
    if (run.is_learning and not has_never_fit) or _first_cause(run, _NO_SIGNAL):
        return None
    what = f"The critic explains nothing: its explained variance is {explained:z.2f}, where 1 is a full fit."
    if size > 10 and not run.normalizes_rewards:
        return Finding(what, f"Its targets are about {size:.2g}: set {_NORMALIZE_REWARDS}.")
    return Finding(what, "Put what decides the return in the observation, or try a higher vf_coef.")


def policy_collapsed(run: Evidence) -> Finding | None:
    entropy = run.relative_entropy
    last_open = max((steps for steps, share in entropy.items() if share > 0.05), default=0)
    since = [steps for steps in entropy if steps > last_open]
    if not run.has_run(0.25) or len(since) < 3 or since[0] > since[-1] / 2:
        return None
    if run.starts_trained or run.is_learning or _first_cause(run, _IN_THE_ENV):
        return None
    what = (
        f"The policy had collapsed by step {since[0]:,}, with no gain in reward: its entropy is "
        f"{entropy[since[-1]]:.1%} of that of a uniform choice among the legal actions."
    )
    return Finding(what, "Try a higher ent_coef, such as 0.05, or a lower learning_rate.")


def policy_never_moves(run: Evidence) -> Finding | None:
    if not run.has_run(0.5) or run.return_has_risen or _first_cause(run, _IN_THE_ENV):
        return None
    fix = "Try a higher learning_rate, or a lower ent_coef."
    entropy = list(run.relative_entropy.values())
    if entropy and min(entropy) > 0.98:
        what = f"its entropy has stayed above {min(*entropy, 0.999):.1%} of that of a uniform choice"
        return Finding(f"The policy never moves: {what} among the legal actions.", fix)
    kl = run.all("approx_kl")
    if kl.size and kl.max() < 1e-6 and not run.starts_trained:
        what = f"The policy never moves: no update that was sampled had a KL above {kl.max():.1g}."
        return Finding(what, fix)
    return None


def no_better_than_random(run: Evidence) -> Finding | None:
    is_over = run.progress >= 1
    last_few = run.matches[-1:] if is_over else run.matches[-2:]
    if not run.can_meet_random_play or not last_few or any(match.is_won for match in last_few):
        return None
    match = last_few[-1]
    paired = match.paired
    measure = match.objective.measure
    if paired.lead >= 0 and not run.has_run(0.5):
        return None
    was_better = any(earlier.paired.lead > 0 for earlier in run.matches)
    is_ahead = match.objective.sign * paired.difference.value > 0
    if not is_over and is_ahead and (was_better or run.return_has_risen):
        return None  # A slow learner's small lead comes and goes, as on TSP. Its end will tell.

    ours = spell(mean_of(match.ours[measure]).value)
    theirs = spell(mean_of(match.theirs[measure]).value)
    verdict = "worse" if paired.lead < 0 else "no better"
    what = (
        f"The agent is {verdict} than random play on {match.objective}: {ours} against {theirs}, "
        f"a difference of {paired.difference} "
        f"(wins {paired.wins}, losses {paired.losses}, ties {paired.ties})."
    )
    cause = _first_cause(run, _IN_THE_ENV)
    if cause is not None:
        fix = f"Start with {cause}."
    elif was_better:
        fix = "It was better earlier: use best_model.zip, and try a lower learning_rate."
    elif run.return_has_risen and measure != REWARD and not run.config.group_size:
        fix = f"Its training reward has risen, so check that the reward pays for a better {measure}."
    elif run.return_has_risen:
        fix = "Its training reward has risen, so try more n_timesteps, or eval_deterministic: false."
    else:
        fix = "Check that the observation shows what the reward depends on. Then try more n_timesteps."
    return Finding(what, fix)


def behind_a_baseline(run: Evidence) -> Finding | None:
    """Name the rule that is furthest ahead of the final model. Random play has a check of its own."""
    for scores in run.final_scores:
        ours = next(iter(scores.players.values()))
        rules = [name for name in run.config.named_baselines if name != RANDOM and name in scores.players]
        pairs = {name: Paired.of(ours, scores.players[name], scores.objective) for name in rules}
        ahead = {name: paired for name, paired in pairs.items() if paired.verdict == Verdict.LOSES}
        if not ahead:
            continue
        name = max(ahead, key=lambda name: np.nan_to_num(abs(ahead[name].difference.value), nan=math.inf))
        difference = f"its {scores.objective.measure} differs by {ahead[name].difference}"
        what = f"The agent ends behind {name} on {scores.instances}: {difference}."
        if scores.benchmark is not None:
            return Finding(
                what, "It is not behind on drawn instances, so train on ones that are more like these."
            )
        return Finding(what, _ways_to_catch_up(run, name))
    return None


def _ways_to_catch_up(run: Evidence, rule: str) -> str:
    config = run.config
    cause = _first_cause(run, _IN_THE_ENV)
    if cause is not None:
        return f"Start with {cause}."
    ways = [f"put what {rule} goes by among the features"]
    if config.algorithm.imitates and not config.params.imitate:
        ways.append(f"start from it with imitate: {rule}")
    if config.algorithm.learns_in_groups and not config.group_size:
        ways.append("learn from the objective with group_size: 4")
    elif config.group_size:
        ways.append("learn from each step's reward with group_size: null")
    return f"Try more n_timesteps, or {', or '.join(ways)}."


CHECKS: tuple[Check, ...] = (
    constant_reward,
    groups_always_tie,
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
    behind_a_baseline,
)
"""Causes come before their symptoms."""
