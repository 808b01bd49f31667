"""What random play shows of a PettingZoo env: how its agents' rewards relate, and what a game hides."""

import math
import time
from collections.abc import Sequence
from contextlib import suppress
from itertools import combinations
from typing import Any

import numpy as np

from vecmask.backends.contract import Backend
from vecmask.config.settings import SELF
from vecmask.envs.aec import AECToGym
from vecmask.envs.infos import GAME_RESULT
from vecmask.envs.lineup import Lineup
from vecmask.envs.players import at_random
from vecmask.envs.simulator import bytes_of
from vecmask.preflight.findings import EnvFacts
from vecmask.preflight.probing.openings import SEED
from vecmask.seeds import Stream, generator_for

_MOST_STEPS = 1_500
_STEPS_BETWEEN_LOOKS = 100
_FEWEST_CHANGES = 30
"""So many changes of each agent's reward show more than one lucky step."""
_MOST_SECONDS = 3.0
"""Steps end these tries, so that a busy machine finds the same. Only a slow env meets this limit."""
_FEWEST_GAMES = 3
_ENOUGH_GAMES = 30
_GAMES_SECONDS = 0.4
_GAMES_REPLAYED = 3
_MOVES_REPLAYED = 60
_MOVES_VARIED = 4


def try_rewards(backend: Backend, agents: Sequence[Any], facts: EnvFacts) -> None:
    """Play a parallel env at random, and note whether all agents earn the same, and who opposes whom."""
    rng = generator_for(Stream.RANDOM_PLAY, SEED)
    deadline = time.monotonic() + _MOST_SECONDS
    batch = backend.reset([SEED])
    steps: list[np.ndarray] = []
    ends = [0]
    while len(steps) < _MOST_STEPS and time.monotonic() < deadline:
        backend.send(backend.random_actions(batch.masks, rng))
        batch = backend.recv()
        steps.append(np.where(batch.valid, batch.rewards, np.nan))
        if batch.reset_infos:
            ends.append(len(steps))
        has_seen_endings = len(ends) > _FEWEST_GAMES  # Many games pay their winner only then.
        if len(steps) % _STEPS_BETWEEN_LOOKS == 0 and has_seen_endings and _are_plain(np.array(steps)):
            break
    rewards = np.array(steps, float)
    returns = np.array([np.nansum(episode, 0) for episode in np.split(rewards, ends)[1:-1]])
    pairs = _opposed(np.diff(rewards, axis=0)) | _opposed(returns.reshape(-1, len(agents)))
    facts.rivals = [(agents[first], agents[second]) for first, second in sorted(pairs)]
    if facts.rivals:
        facts.is_cooperative = False
    elif _are_the_same(rewards):
        facts.is_cooperative = True


def _are_plain(rewards: np.ndarray) -> bool:
    """Return whether each two agents' rewards have clearly moved together, or against each other."""
    changes = np.diff(rewards, axis=0)
    with np.errstate(all="ignore"):
        correlations = np.corrcoef(changes.T)
    are_together = correlations > 0.3
    if np.count_nonzero(changes, axis=0).min() < _FEWEST_CHANGES:
        return bool(are_together.all())
    return bool((are_together | (correlations < -0.5)).all())


def _are_the_same(rewards: np.ndarray) -> bool:
    known = np.ma.masked_invalid(rewards)
    return bool(known.ptp() > 0 and known.ptp(1).max() <= 1e-6 * abs(known).max())


def _opposed(samples: np.ndarray) -> set[tuple[int, int]]:
    """Return the pairs of columns of which one falls as the other rises, by more than chance."""
    pairs = set()
    for pair in combinations(range(samples.shape[1]), 2):
        both = samples[:, pair]
        both = both[np.isfinite(both).all(1)]
        if len(both) > 2 and np.ptp(both, axis=0).all():
            correlation = np.corrcoef(both.T)[0, 1]
            if correlation < min(-0.25, -3.5 / math.sqrt(len(both))):
                pairs.add(pair)
    return pairs


def try_who_cooperates(backend: Backend, facts: EnvFacts) -> None:
    """Note whether a turn-based game's players always earn the same, and not just in a string of draws."""
    batch = backend.reset([SEED], [{}])
    began = time.monotonic()
    totals: list[float] = []
    signs = set()
    while len(totals) < _ENOUGH_GAMES:
        seconds = time.monotonic() - began
        if seconds > 4 * _GAMES_SECONDS or (seconds > _GAMES_SECONDS and len(totals) >= _FEWEST_GAMES):
            break
        batch = backend.step_randomly(batch.masks)
        signs.add(np.sign(batch.rewards[0]))
        if GAME_RESULT in batch.infos[0]:
            if batch.infos[0][GAME_RESULT]["outcome"] != "draw":
                facts.is_cooperative = False
                return
            totals.append(batch.infos[0]["episode"]["r"])
    if len(totals) >= _FEWEST_GAMES and (len(set(totals)) > 1 or signs >= {-1, 1}):
        facts.is_cooperative = True


def try_what_it_shows(env: AECToGym, facts: EnvFacts) -> None:
    """Note whether a turn-based game says that it hides nothing, or else whether it seems to."""
    information = getattr(getattr(env.bare_game, "game_type", None), "information", None)  # OpenSpiel's.
    if information is not None:
        facts.says_it_is_open = facts.seems_open = information.name == "PERFECT_INFORMATION"
        return
    with suppress(Exception):  # Another try reports it.
        every_seat = AECToGym(env.game, env.mask_options, Lineup(opponents={None: (SELF,)}))
        deadline = time.monotonic() + _MOST_SECONDS
        games = (number for number in range(_GAMES_REPLAYED) if time.monotonic() < deadline)
        facts.seems_open = all(_seems_open(every_seat, number) for number in games)


def _seems_open(env: AECToGym, number: int) -> bool:
    """Return whether a game has no chance in it, and shows each of its first moves to whoever is next."""
    random_move = at_random(env.action_space, generator_for(Stream.RANDOM_PLAY, number))
    env.reset(seed=SEED)
    moves, others = [], []
    for _ in range(_MOVES_REPLAYED):
        mask = env.action_masks()
        moves.append(random_move(None, mask))
        others.append(random_move(None, mask))
        if any(env.step(moves[-1])[2:4]):
            break

    def views_after(moves: list[Any], seed: int) -> list[Any]:
        views: list[Any] = [bytes_of((env.reset(seed=seed)[0], None))]
        for move in moves:
            obs, _, terminated, truncated, _ = env.step(move)
            returns = [env.earned(agent) for agent in env.seats]
            views.append((bytes_of((obs, None)), returns, terminated or truncated))
        return views

    views = views_after(moves, SEED)
    for count in range(min(len(moves), _MOVES_VARIED)):
        is_another = not np.array_equal(others[count], moves[count])
        if is_another and views_after([*moves[:count], others[count]], SEED)[-1] == views[count + 1]:
            return False
    return views_after(moves, SEED + 1 + number) == views
