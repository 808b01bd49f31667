"""Who picks the actions: a model, a rule or random play; in the workers where it can, and else here."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from itertools import count
from typing import Any, NamedTuple, Protocol, TypeAlias

import numpy as np
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv

from vecmask.algos import acting
from vecmask.algos.base import Learner
from vecmask.algos.collectors import draw_seed
from vecmask.backends.base import RolloutActor
from vecmask.backends.vectorised import VectorisedBackend
from vecmask.config.references import Ref
from vecmask.envs import attributes
from vecmask.envs.rules import RANDOM, Rule
from vecmask.envs.wrappers import LIFE_ATTRIBUTES
from vecmask.errors import ConfigError, Problem, shown
from vecmask.evaluation.rule_actor import RuleActor
from vecmask.kernels.actor import GREEDY
from vecmask.nested import Obs, take
from vecmask.seeds import Stream, generator_for, global_generators_kept, seed_global_generators
from vecmask.vec import ahead
from vecmask.vec.adapter import BackendVecEnv
from vecmask.vec.masker import mask_getter, masking_layer


@dataclass(frozen=True)
class SeededByEpisode:
    """A model whose samples depend on the episode's seed, not on the layout. It samples row by row."""

    model: acting.Predictor


Player: TypeAlias = acting.Predictor | SeededByEpisode | Callable[..., Any] | Rule | Ref | str
"""Anything with SB3's `predict`, a rule or its `Ref`, or "random"."""

Act: TypeAlias = Callable[[Obs, Any, np.ndarray, np.ndarray], np.ndarray]
"""From a batch's observations, masks, episode starts and instance starts to its actions.

A lost life, or an agent that leaves early, starts an episode for a model's memory but no new instance.
"""


class Round(NamedTuple):
    """What each slot is to play, from one reset of all the envs on.

    :param seeds: of each slot's coming episodes; none if they are not seeded
    :param is_resting: true for the slots that have no episode left. It changes as they are played.
    """

    seeds: Sequence[Sequence[int]]
    is_resting: np.ndarray

    @classmethod
    def endless(cls, n_slots: int) -> "Round":
        return cls([[]] * n_slots, np.zeros(n_slots, bool))


class Seat(Protocol):
    """A player at a stack. `venv` is the layer whose observations and actions are the player's."""

    venv: VecEnv

    def acting(self, obs: Obs, round_: Round) -> AbstractContextManager[Act]:
        """From a reset on."""


def seat(player: Player, venv: VecEnv, deterministic: bool, may_run_ahead: bool) -> Seat:
    if hasattr(model := getattr(player, "model", player), "predict") and acting.takes_masks(model):
        acting.check_obeys_masks(model, venv)
    if isinstance(player, SeededByEpisode):
        return (
            seat(player.model, venv, True, may_run_ahead)
            if deterministic
            else _SamplingSeat(player.model, venv)
        )
    if hasattr(player, "predict"):
        return _ModelSeat(player, venv, deterministic, may_run_ahead)
    if isinstance(player, Rule):
        return RuleSeat(player, venv)
    if isinstance(player, Ref) or callable(player):
        return RuleSeat(Rule(player), venv)
    if player != RANDOM:
        what = f'{shown(player)} is not a model, a function of (obs, mask) or "random".'
        raise ConfigError(Problem("player", what, "Give one of those, or the path of a run or a model."))
    return RuleSeat(None, venv)


@contextmanager
def _in_the_workers(venv: VecEnv, actor: RolloutActor) -> Iterator[Act]:
    with ahead.running_ahead(venv, actor, n_steps=2**62) as actions:
        yield lambda *step: next(actions)


class _ModelSeat:
    def __init__(self, model: Any, venv: VecEnv, deterministic: bool, may_run_ahead: bool) -> None:
        self.venv, self._model, self._deterministic = venv, model, deterministic
        self._may_run_ahead = may_run_ahead and not ahead.has_running_statistics(venv)

    def acting(self, obs: Obs, round_: Round) -> AbstractContextManager[Act]:
        model, venv = self._model, self.venv
        if (
            self._may_run_ahead
            and isinstance(model, Learner)
            and not any(ahead.needs_each_step(venv))
            and not acting.misfit(model, venv)
            and (mask_getter(venv) or not model.takes_masks)
            and (policy := model.compiled_actor(self._deterministic))
        ):
            seed = GREEDY if self._deterministic else draw_seed()
            return _in_the_workers(venv, ahead.actor_under(venv, policy, obs, seed, model.takes_masks))
        actor = acting.Actor(model, self._deterministic)
        return nullcontext(lambda obs, masks, starts, is_new: actor.act(obs, masks, starts))


class _SamplingSeat:
    def __init__(self, model: Any, venv: VecEnv) -> None:
        self.venv, self._model = venv, model

    def acting(self, obs: Obs, round_: Round) -> AbstractContextManager[Act]:
        actors = [acting.Actor(self._model, deterministic=False) for _ in round_.seeds]
        seeds = list(map(iter, round_.seeds))
        streams: dict[int, np.random.Generator] = {}

        def sample(
            row: int, obs: Obs, masks: np.ndarray | None, starts: np.ndarray, is_new: np.ndarray
        ) -> Any:
            if is_new[row]:
                agent = row % slots_per_env(self.venv)
                streams[row] = generator_for(Stream.SAMPLED_PLAY, next(seeds[row], None), agent)
            # SB3 samples from the global generators, and a Q-learner explores with its space's.
            draw = int(streams[row].integers(2**31))
            seed_global_generators(draw)
            self._model.action_space.seed(draw)
            return actors[row].act(take(obs, [row]), None if masks is None else masks[[row]], starts[[row]])

        def act(*step: Any) -> np.ndarray:
            with global_generators_kept():  # An env in this process may draw from them too.
                return np.concatenate([sample(row, *step) for row in range(len(actors))])

        return nullcontext(act)


def slots_per_env(venv: VecEnv) -> int:
    """Where agents share a policy, an env has a slot for each."""
    return getattr(venv.unwrapped, "slots_per_env", 1)


def loses_lives(venv: VecEnv) -> bool:
    """Whether an episode of the stack may end while its game goes on, as at a lost life in Atari."""
    bottom = venv.unwrapped
    if not isinstance(bottom, BackendVecEnv):
        return any(map(venv.has_attr, LIFE_ATTRIBUTES))
    return bottom.backend.counts_episodes or any(bottom.backend.call(attributes.loses_lives, [0], ""))


class RuleSeat:
    """Below the layers that prepare observations for a model, and above any that makes the masks."""

    def __init__(self, rule: Rule | None, venv: VecEnv, explores: np.ndarray | None = None) -> None:
        self.venv, self.rule, self._explores = masking_layer(venv), rule, explores

    def acting(self, obs: Obs, round_: Round) -> AbstractContextManager[Act]:
        venv = self.venv
        resting = np.flatnonzero(round_.is_resting).tolist()
        actor = RuleActor(
            self.rule, venv.action_space, round_.seeds, slots_per_env(venv), self._explores, resting
        )
        # A worker can tell when random play takes its next seed only if each start is that of an instance.
        if not any(ahead.needs_each_step(venv)) and (self.rule or not loses_lives(venv)):
            return _in_the_workers(venv, actor)
        actor.begin(range(venv.num_envs), self._envs())
        steps = count()

        def act(obs: Obs, masks: Any, starts: np.ndarray, is_new: np.ndarray) -> np.ndarray:
            actor.rest(np.flatnonzero(is_new & round_.is_resting).tolist())
            return actor.act(next(steps), obs, masks, is_new)[1]

        return nullcontext(act)

    def _envs(self) -> list[Any]:
        bottom, rule = self.venv.unwrapped, self.rule
        if rule is None or not rule.takes_env:
            return [None] * bottom.num_envs
        backend = bottom.backend if isinstance(bottom, BackendVecEnv) else None
        if isinstance(backend, VectorisedBackend):
            what = f"it takes `env`, and {backend.name} is a whole batch with no single envs."
            raise ConfigError(Problem(rule.name, what, "Let it choose from the observation alone."))
        if backend.has_workers if backend else not isinstance(bottom, DummyVecEnv):
            what = f"it takes `env`, and cannot get at the envs: {next(ahead.needs_each_step(self.venv))}."
            raise ConfigError(Problem(rule.name, what, "Use --vec-env dummy, or a MaskedDummyVecEnv."))
        return bottom.get_attr("unwrapped")
