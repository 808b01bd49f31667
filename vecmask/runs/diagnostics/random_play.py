"""The model against random play, on the run's instances, at a bounded cost."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from itertools import takewhile

import numpy as np
from stable_baselines3.common.base_class import BaseAlgorithm

from vecmask.config.run_config import REWARD
from vecmask.envs.rules import RANDOM
from vecmask.evaluation.results import Episode, Evaluation, Measures
from vecmask.runs.evaluation import RunEvaluator, Watch
from vecmask.training.symptoms import Match

_SHARE_OF_TRAINING, _LEAST_BUDGET = 0.02, 5_000
_FEWEST_EPISODES = 3


class _OutOfSteps(Exception):
    pass


class RandomPlay:
    """It is the run's baseline if there is one, and else played once, when it is first needed."""

    def __init__(self, evaluator: RunEvaluator) -> None:
        self._evaluator = evaluator
        self._measures: Measures | None = None
        self._is_played = False

    def prepare(self, steps: int) -> bool:
        """Whether there is anything to compare with."""
        evaluator = self._evaluator
        if not self._is_played:
            self._is_played = True
            if RANDOM in evaluator.baselines:
                self._measures = evaluator.baselines[RANDOM].measures
            else:
                play = partial(evaluator.play, "random play", RANDOM, evaluator.instances)
                self._measures = self._within_budget(steps, play)
        return self._measures is not None

    def play_model(self, model: BaseAlgorithm) -> Measures | None:
        """For a final model that no evaluation has seen."""
        evaluator = self._evaluator
        return self._within_budget(
            model.num_timesteps, lambda watch: evaluator.play_model(model, evaluator.instances, watch=watch)
        )

    def match(self, ours: Measures, theirs: Measures | None = None) -> Match | None:
        """On as many instances as both have played."""
        plan, theirs = self._evaluator.plan, theirs or self._measures
        if theirs is None:
            return None
        measure = plan.config.objective.measure
        count = min(len(ours[measure]), len(theirs[measure]))
        first, second = (
            {name: np.array(player[name][:count], float) for name in (REWARD, measure)}
            for player in (ours, theirs)
        )
        match = Match(first, second, plan.config.objective)
        # Where agents share a policy, a zero-sum game is a tie whoever plays.
        return None if plan.env.shares_policy and match.paired.ties == count else match

    def _within_budget(self, steps: int, play: Callable[[Watch], Evaluation]) -> Measures | None:
        """Random episodes may be very long, or never end. None if too few have ended in time."""
        instances = self._evaluator.instances
        n_envs = min(self._evaluator.plan.config.n_eval_envs, instances.count)
        left = max(steps * _SHARE_OF_TRAINING, _LEAST_BUDGET) / n_envs
        ended: dict[int | None, Episode] = {}

        def watch(so_far: Evaluation) -> None:
            nonlocal left
            if (left := left - 1) < 0:
                ended.update((episode.seed, episode) for episode in so_far.episodes)
                raise _OutOfSteps

        with suppress(_OutOfSteps):
            return play(watch).measures
        # Only up to the first that is missing: all that have ended would favour the short ones.
        episodes = [ended[seed] for seed in takewhile(ended.__contains__, instances.seeds)]
        return (
            Evaluation(episodes).measures if len(episodes) >= min(_FEWEST_EPISODES, instances.count) else None
        )
