"""Envs that go wrong at one point of a study."""

import time
from pathlib import Path

from filelock import FileLock

from tests.evaluation.envs import shortest
from tests.toys import Dial, first_seed_of_env
from vecmask.play.episodes import Instances
from vecmask.seeds import Stream


class Brittle(Dial):
    """From level 5 up, it crashes in the runs with the seeds 101 and 102."""

    crashes = False

    def reset(self, *, seed=None, options=None):
        self.crashes |= self.level >= 5 and seed in (first_seed_of_env(0, 101), first_seed_of_env(0, 102))
        return super().reset(seed=seed)

    def step(self, action):
        if self.crashes:
            raise RuntimeError("the dial snapped")
        return super().step(action)


class Gated(Dial):
    """Past preflight's probe, it says so in the folder `gate`, and waits there for the file `open`."""

    def __init__(self, gate, level=1):
        super().__init__(level)
        self.gate = Path(gate)

    def step(self, action):
        if self.total == 240:
            (self.gate / "reached").touch()
            while not (self.gate / "open").exists():
                time.sleep(0.05)
        return super().step(action)


def connected(db, level=1, fault=None):
    if fault:
        raise ConnectionError(f"nothing answers at {db}")
    return Dial(level)


class Costly(Dial):
    """`cost` rises with the reward, and is None from level 9 up. `instance` is the episode's seed."""

    def reset(self, *, seed=None, options=None):
        self.instance = (seed or 0) % 1000
        return super().reset(seed=seed)

    def step(self, action):
        *step, info = super().step(action)
        cost = 10 * self.level if self.level < 9 else None
        return *step, info | {"instance": self.instance, "cost": cost}


class Lucky(Dial):
    """On the one instance that scores the trials, a lower level pays more."""

    def reset(self, *, seed=None, options=None):
        first = super().reset(seed=seed)
        self.bonus = -2 * self.level * (seed in Instances(1, purpose=Stream.TRIALS).seeds)
        return first


def counted(obs, mask):
    """The best rule for a Queue. It leaves a mark in the working folder for each move."""
    with Path("moves").open("a") as file:
        file.write(".")
    return shortest(obs, mask)


class Licensed(Dial):
    """Only one can be open at a time, in any process."""

    def __init__(self, licence):
        super().__init__()
        self.licence = FileLock(licence, timeout=0)
        self.licence.acquire()

    def close(self):
        self.licence.release()


class Overloaded(Dial):
    """The best level is just below those that it cannot be made with."""

    def __init__(self, level=0.1):
        assert level <= 0.7, "overloaded"
        super().__init__(level)


class Scripted(Dial):
    """Its `score` is that which `scores` has for the seed of the run that last began in this process."""

    score = 0.0

    def __init__(self, scores, level=1):
        super().__init__(level)
        self.scores = {first_seed_of_env(0, seed): score for seed, score in scores}

    def reset(self, *, seed=None, options=None):
        Scripted.score = self.scores.get(seed, Scripted.score)
        return super().reset(seed=seed)

    def step(self, action):
        *step, info = super().step(action)
        return *step, info | {"score": Scripted.score}
