"""`group_size`: play each instance several times, and learn from the objective against the group's mean.

It is the shared baseline of POMO (Kwon et al., 2020, https://arxiv.org/abs/2010.16011) and GRPO (Shao et al.,
2024, https://arxiv.org/abs/2402.03300). A rollout is then a `Round` of whole episodes, all played with the
same weights. PPO's update is unchanged, but for its advantages and its lack of a critic.
"""

import math
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from stable_baselines3.common.vec_env import VecEnv

from vecmask.algos.collectors import draw_seed
from vecmask.backends.contract import Info
from vecmask.config.run_config import REWARD, Objective
from vecmask.envs.infos import MAX_EPISODE_STEPS, as_number
from vecmask.errors import VecmaskError
from vecmask.seeds import Stream, global_generators_kept, seeds_for
from vecmask.vec.adapter import BackendVecEnv


def advantages_of(merits: np.ndarray) -> np.ndarray:
    """Return each episode's lead over its group's mean. `merits` has a row for each group; more is better.

    All the groups share one scale. Dividing each by its own spread would count a narrow win like a wide one,
    and so teach the policy to win often, and not to have the best mean. An episode with no merit is put one
    such scale below the worst of its group.
    """
    known = np.ma.masked_invalid(merits)
    scale = float((known - known.mean(1, keepdims=True)).filled(0).std()) or 1.0
    worst = known.min(1, keepdims=True).filled(0)
    merits = np.where(np.isfinite(merits), merits, worst - scale)
    leads = merits - merits.mean(1, keepdims=True)
    # A tie must lead by nothing, or the rounding of its mean would be scaled up into a lesson.
    is_tie = np.ptp(merits, axis=1) <= 1e-12 * abs(merits).max(1)
    leads[is_tie] = 0
    return leads / (leads.std() or 1.0)


@dataclass
class Groups:
    """How a model learns in groups.

    :param size: how often each instance is played
    :param seed: with the step at which a round begins, it picks that round's instances
    :ivar episode_steps: the mean length of the last round's episodes
    :ivar tied_share: of that round's groups, those whose episodes all scored the same, and so taught nothing
    """

    size: int
    objective: Objective
    seed: int
    episode_steps: float = math.inf
    tied_share: float = 0.0

    def steps_to_expect(self, n_steps: int) -> int:
        """Return a first size for the buffer. Most rounds fit, and the part that stays empty costs little."""
        if math.isinf(self.episode_steps):
            return n_steps
        return round(1.5 * max(n_steps, self.episode_steps)) + 1

    @contextmanager
    def next_round(self, venv: VecEnv, n_steps: int, steps_done: int) -> Iterator["Round"]:
        """Have the next reset begin whole groups, which take each env about `n_steps`, or one episode."""
        bottom = venv.unwrapped
        assert isinstance(bottom, BackendVecEnv)
        n_envs = venv.num_envs
        episodes_for_each = 1
        if bottom.backend.takes_queues:
            episodes_for_each = max(round(n_steps / self.episode_steps), 1)
        n_groups = math.ceil(episodes_for_each * n_envs / self.size)
        seeds = np.repeat(seeds_for(Stream.GROUPS, self.seed, steps_done, count=n_groups), self.size).tolist()
        round_ = Round(self, bottom, len(seeds))
        # An env may pass its seed to the global generators, from which the learner draws too.
        with global_generators_kept(), _dealt(bottom, seeds):
            yield round_
        if round_.is_whole:
            self.episode_steps = float(round_.lengths.mean())
            self.tied_share = float(np.mean(~round_.leads().any(1)))


@contextmanager
def _dealt(venv: BackendVecEnv, seeds: list[int]) -> Iterator[None]:
    """Deal episodes with these seeds out to the envs in turn. One that has played its share stands still."""
    backend: Any = venv.backend
    n_envs = venv.num_envs
    if not backend.takes_queues:  # EnvPool takes seeds only for the first episode of each env.
        venv._seeds = list(seeds)  # `seed` gives only consecutive ones.
        backend.autoreset = False
        try:
            yield
        finally:
            backend.autoreset = True
        return
    queues = [[{"seed": seed} for seed in seeds[index::n_envs]] for index in range(n_envs)]
    backend.queue_resets(queues, seeds_all_draws=False)
    try:
        yield
    finally:
        with suppress(VecmaskError):  # What has failed is being raised already.
            backend.queue_resets(())


class Round:
    """Follows the episodes of one rollout. Episode i is of group `i // size`, and env `i % n_envs` plays it.

    :ivar lengths: each episode's steps
    :ivar merits: each episode's objective, signed so that more is better; NaN if it has none
    """

    def __init__(self, groups: Groups, venv: BackendVecEnv, n_episodes: int) -> None:
        self._groups = groups
        self._venv = venv
        self._n_restarts = len(venv.restarts)
        self._policy_seed = draw_seed()
        self._n_steps = 0
        self._under_way = np.arange(venv.num_envs)
        self._first_steps = np.zeros(n_episodes, int)
        self._has_come_to_rest = False
        self.lengths = np.zeros(n_episodes, int)
        self.merits = np.full(n_episodes, np.nan)

    @property
    def is_whole(self) -> bool:
        """Whether all its episodes have ended. A worker that is rebuilt knows nothing of its own."""
        return self._has_come_to_rest and not self._has_lost_a_worker

    @property
    def is_over(self) -> bool:
        return self._has_come_to_rest or self._has_lost_a_worker

    @property
    def _has_lost_a_worker(self) -> bool:
        return len(self._venv.restarts) > self._n_restarts

    def seed_the_policy(self) -> None:
        """Give torch a seed for this step. If an env here has seeded it, a whole group would draw alike."""
        torch.default_generator.manual_seed(self._policy_seed + self._n_steps)

    def take(self, n_steps: int, infos: Iterable[tuple[int, int, Info]]) -> int:
        """Take in so many steps of all the envs, and return how many of those rows belong to an episode.

        The round goes on to the first step in which every env stands still, since workers stop only there.

        :param infos: in the order of time, each with its step among these and its env
        """
        n_episodes = len(self.lengths)
        n_rows = n_steps * int(np.count_nonzero(self._under_way < n_episodes))
        last_end = -1
        for step, env, info in infos:
            episode = int(self._under_way[env])
            if "episode" not in info or episode >= n_episodes:
                continue
            last_end = step
            end = self._n_steps + step + 1
            self.lengths[episode] = end - self._first_steps[episode]
            self.merits[episode] = self._merit_in(info)
            following = episode + self._venv.num_envs
            self._under_way[env] = following
            if following < n_episodes:
                self._first_steps[following] = end
            else:
                n_rows -= n_steps - step - 1
        self._n_steps += n_steps
        playing = self._under_way[self._under_way < n_episodes]
        self._has_come_to_rest = len(playing) == 0 and last_end < n_steps - 1
        if len(playing) and self._n_steps - self._first_steps[playing].min() > MAX_EPISODE_STEPS:
            what = f"group_size needs whole episodes, and one has not ended in {MAX_EPISODE_STEPS:,} steps."
            raise VecmaskError(f"{what} Give the env a time limit, or learn with a critic: group_size: null.")
        return n_rows

    def _merit_in(self, info: Info) -> float:
        objective = self._groups.objective
        value = info["episode"]["r"] if objective.measure == REWARD else info.get(objective.measure)
        return objective.sign * as_number(value)

    def advantages_by_step(self) -> tuple[np.ndarray, np.ndarray]:
        """Return by step and env the advantage, and whether the row belongs to an episode.

        Every step gets its episode's advantage whole. That is the gradient of the mean objective, whatever
        the lengths. Dividing by them would favour short wins and long losses.
        """
        n_envs = self._venv.num_envs
        advantages = np.zeros((self._n_steps, n_envs), np.float32)
        valid = np.zeros(advantages.shape, bool)
        if self.is_whole:
            leads = self.leads().ravel()
            for episode, (first, length) in enumerate(zip(self._first_steps, self.lengths, strict=True)):
                rows = slice(first, first + length), episode % n_envs
                advantages[rows] = leads[episode]
                valid[rows] = True
        return advantages, valid

    def leads(self) -> np.ndarray:
        """Return the advantages of a whole round's episodes, with a row for each group."""
        return advantages_of(self.merits.reshape(-1, self._groups.size))
