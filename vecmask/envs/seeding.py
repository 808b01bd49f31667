"""Seeding for envs that draw from global generators instead of their own `np_random`."""

import random
import sys
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np


def seed_global_generators(seed: int) -> None:
    """Seed `random`, `np.random`, and torch if something has loaded it."""
    # Hashed, so that a worker's stream is not the trainer's, which SB3 seeds with the same number.
    derived = int(np.random.SeedSequence(int(seed)).generate_state(1)[0])
    random.seed(derived)
    np.random.seed(derived)
    if "torch" in sys.modules:
        sys.modules["torch"].default_generator.manual_seed(derived)


@contextmanager
def global_generators_kept() -> Iterator[None]:
    """What is drawn after this block is what would have been drawn without it."""
    torch = sys.modules.get("torch")
    states = random.getstate(), np.random.get_state(), torch and torch.get_rng_state()
    try:
        yield
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])
        if torch:
            torch.set_rng_state(states[2])


@contextmanager
def global_generators_seeded(seed: int) -> Iterator[None]:
    """For this block alone."""
    with global_generators_kept():
        seed_global_generators(seed)
        yield


def small_seed(seed: int) -> int:
    """A seed that fits the 31 bits of envs written in C, with room to add each env's index.

    A larger one is hashed: cut short, two would often meet.
    """
    if 0 <= seed < 2**31 - 2**16:
        return int(seed)
    return int(np.random.SeedSequence([abs(int(seed)), int(seed < 0)]).generate_state(1)[0] >> 2)
