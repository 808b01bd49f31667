"""Every random stream, derived from a seed and a purpose, so that no two things draw the same numbers.

An env's `reset(seed=s)` draws from `default_rng(s)`. NumPy pads a seed with zeros, so `default_rng((s, 0))`
is that very stream, and a player that used it would know the env's cards. A purpose goes into the spawn key
instead, which no padding reaches.
"""

import random
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from enum import IntEnum
from functools import lru_cache
from typing import Any, TypeAlias

import numpy as np

Generator: TypeAlias = np.random.Generator | np.random.RandomState | random.Random
"""Any of the generators that an env may hold."""


class Stream(IntEnum):
    """What a stream is for. Stored scores rest on these numbers, so they never change."""

    # The sets of instances.
    EVALUATION = 0
    """A run's evaluations on the way, which pick its best model."""
    HELD_OUT = 1
    """A run's final score, and `evaluate`."""
    CONFIRMATION = 2
    """The retraining of a study's best trials."""
    TRIALS = 3
    """The scores that rank a study's trials."""
    TEST = 4
    """The user's `test_instances`."""
    VERDICT = 5
    """A study's best settings against the baselines."""

    # Far from the numbers that an env's own `np_random.spawn` takes.
    TRAINING_ENVS = 1_000_000
    EVALUATION_ENVS = 1_000_001
    IMITATION_ENVS = 1_000_002
    RESTARTED_ENV = 1_000_003
    RANDOM_PLAY = 1_000_004
    SAMPLED_PLAY = 1_000_005
    EXPLORATION = 1_000_006
    SEATING = 1_000_007
    OPPONENT_MOVES = 1_000_008
    ACTION_SPACE = 1_000_009
    GLOBAL_GENERATORS = 1_000_010
    HELD_GENERATORS = 1_000_011
    UNSEEDED_GENERATORS = 1_000_012
    TRIAL_SAMPLER = 1_000_013
    TRIAL_RUN = 1_000_014
    CONFIRMING_RUN = 1_000_015
    NARROWED = 1_000_016
    GROUPS = 1_000_017
    SEARCH = 1_000_018
    OPENING_MOVES = 1_000_019
    OPENINGS = 1_000_020
    CHANCE_MOVES = 1_000_021
    RATINGS = 1_000_022
    VERDICT_RUN = 1_000_023


def seeds_for(purpose: Stream, seed: int, *indices: int, count: int) -> list[int]:
    """Return seeds of 30 bits, which envs written in C take too. A longer list begins with a shorter one.

    :param indices: tell apart the streams of one purpose, such as one for each slot
    """
    sequence = np.random.SeedSequence(int(seed), spawn_key=(int(purpose), *indices))
    return (sequence.generate_state(count) >> 2).tolist()


def seed_for(purpose: Stream, seed: int, *indices: int) -> int:
    """Return the first of `seeds_for`."""
    return seeds_for(purpose, seed, *indices, count=1)[0]


def generator_for(purpose: Stream, seed: int | None, *indices: int) -> np.random.Generator:
    """Return the stream of that purpose. With no seed, it is a fresh one."""
    return np.random.default_rng(np.random.SeedSequence(seed, spawn_key=(int(purpose), *indices)))


def small_seed(seed: int) -> int:
    """Return a seed that fits the 31 bits of envs written in C, with room to add each env's index.

    A larger one is hashed: cut short, two would often meet.
    """
    if 0 <= seed < 2**31 - 2**16:
        return int(seed)
    return seed_for(Stream.NARROWED, abs(seed), int(seed < 0))


def seed_global_generators(seed: int) -> None:
    """Seed `random`, `np.random`, and torch if something has loaded it."""
    # NumPy and torch both use a Mersenne Twister, and would draw the same bits from one seed.
    python_seed, numpy_seed, torch_seed = _remembered_seeds(Stream.GLOBAL_GENERATORS, seed, 3)
    random.seed(python_seed)
    np.random.seed(numpy_seed)
    if "torch" in sys.modules:
        sys.modules["torch"].default_generator.manual_seed(torch_seed)


@contextmanager
def global_generators_kept() -> Iterator[None]:
    """After this block, the global generators draw what they would have drawn without it."""
    torch = sys.modules.get("torch")
    python_state = random.getstate()
    numpy_state = np.random.get_state()
    torch_state = torch.get_rng_state() if torch else None
    try:
        yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
        if torch:
            torch.set_rng_state(torch_state)


@contextmanager
def global_generators_seeded(seed: int) -> Iterator[None]:
    """Seed the global generators for this block alone."""
    with global_generators_kept():
        seed_global_generators(seed)
        yield


@contextmanager
def all_draws_seeded(seed: int) -> Iterator[None]:
    """Seed the global generators, and each generator that NumPy makes with no seed inside this block.

    That is `default_rng()`, `RandomState()`, and an env's `np_random` before its first reset. NumPy has no
    switch for it, so its source of entropy is replaced. Should that move, preflight finds that two such envs
    differ, and they get no paired verdict.
    """
    seed_global_generators(seed)
    source: Any = np.random.bit_generator
    entropy = random.Random(seed_for(Stream.UNSEEDED_GENERATORS, seed))
    before = getattr(source, "randbits", None)
    source.randbits = entropy.getrandbits
    try:
        yield
    finally:
        source.randbits = before


def is_generator(value: object) -> bool:
    """Return whether `reseed` can take it: a `Generator` that has a state, or one of torch's."""
    if isinstance(value, Generator):
        return not isinstance(value, random.SystemRandom)
    return "torch" in sys.modules and isinstance(value, sys.modules["torch"].Generator)


def reseed(generators: Sequence[Any], seed: int) -> None:
    """Give each of these generators a stream of its own, in place, so that whoever holds one follows."""
    seeds = _remembered_seeds(Stream.HELD_GENERATORS, seed, len(generators))
    for generator, new_seed in zip(generators, seeds, strict=True):
        if isinstance(generator, np.random.Generator):
            bits: Any = generator.bit_generator
            # The sequence is what `spawn` goes by.
            bits.__setstate__((_first_state(bits.__class__, new_seed), np.random.SeedSequence(new_seed)))
        elif isinstance(generator, np.random.RandomState | random.Random):
            generator.seed(new_seed)
        else:
            generator.manual_seed(new_seed)


# A search takes the same few seeds again and again, and deriving one costs as much as an env's step.


@lru_cache(maxsize=64)
def _remembered_seeds(purpose: Stream, seed: int, count: int) -> list[int]:
    return seeds_for(purpose, seed, count=count)


@lru_cache(maxsize=256)
def _first_state(cls: Any, seed: int) -> Any:
    return cls(seed).state


@contextmanager
def generators_kept(generators: Iterable[Any]) -> Iterator[None]:
    """After this block, these generators draw what they would have drawn without it."""
    with ExitStack() as undo:
        for generator in generators:
            if isinstance(generator, np.random.Generator):
                bits: Any = generator.bit_generator
                undo.callback(bits.__setstate__, bits.__getstate__())
            elif isinstance(generator, np.random.RandomState):
                undo.callback(generator.set_state, state_of(generator))
            elif isinstance(generator, random.Random):
                undo.callback(generator.setstate, state_of(generator))
            else:
                undo.callback(generator.set_state, generator.get_state())
        yield


def state_of(generator: Generator) -> Any:
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    if isinstance(generator, np.random.RandomState):
        return generator.get_state(legacy=False)
    return generator.getstate()
