"""Envs that go wrong at one point of a study."""

import time
from pathlib import Path

from tests.toys import Dial


class Brittle(Dial):
    """From level 5 up, it crashes on the seeds 101 and 102."""

    crashes = False

    def reset(self, *, seed=None, options=None):
        self.crashes |= self.level >= 5 and seed in (101, 102)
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
        if self.total == 220:
            (self.gate / "reached").touch()
            while not (self.gate / "open").exists():
                time.sleep(0.05)
        return super().step(action)


def connected(db, level=1, fault=None):
    if fault:
        raise ConnectionError(f"nothing answers at {db}")
    return Dial(level)
