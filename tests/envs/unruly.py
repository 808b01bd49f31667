"""Envs that are hard to host. Workers import this module, so it loads no torch."""

import errno
import time
from pathlib import Path

import numpy as np
from gymnasium import spaces

from tests.toys import Noise


class Slow(Noise):
    """Spends `seconds` in one of its calls, and notes each `close` that gets to its end."""

    def __init__(self, call, seconds, log=None):
        super().__init__()
        self.call, self.seconds, self.log = call, seconds, log
        self.wait_in("constructor")

    def wait_in(self, call):
        time.sleep(self.seconds * (call == self.call))

    def reset(self, **kwargs):
        self.wait_in("reset")
        return super().reset(**kwargs)

    def close(self):
        self.wait_in("close")
        if self.log:
            with Path(self.log).open("a") as file:
                file.write("closed\n")


class Seat(Noise):
    """Needs a file to itself, as a simulator needs a port."""

    def __init__(self, folder, rank=0):
        super().__init__()
        self.lock = Path(folder, f"{rank}.lock")
        self.lock.touch(exist_ok=False)
        Path(folder, f"{rank}.used").touch()

    def close(self):
        self.lock.unlink(missing_ok=True)


class Padded(Noise):
    def _observe(self):
        obs, info = super()._observe()
        return np.where(obs > 0, obs, np.nan), info


class Talkative(Noise):
    """Its info has every key that vecmask or SB3 gives a meaning to."""

    def step(self, action):
        info = {"episode": 7, "no_transition": True, "r": -5, "l": -5, "seat": "aisle", "outcome": "win"}
        self.steps += 1
        return self._observe()[0], 1.0, self.steps == 3, False, info

    def reset(self, **kwargs):
        self.steps = 0
        return super().reset(**kwargs)


class FillsTheDisk(Noise):
    def step(self, action):
        raise OSError(errno.ENOSPC, "No space left on device", "trace.log")


class Counts(Noise):
    """Its third observation is `third`."""

    def __init__(self, third, in_dict=False):
        space = spaces.Box(0, 255, (2,), np.uint8)
        super().__init__(spaces.Dict({"n": space}) if in_dict else space)
        self.third, self.in_dict, self.calls = third, in_dict, 0

    def _observe(self):
        self.calls += 1
        obs = self.third if self.calls == 3 else np.ones(2, np.uint8)
        return {"n": obs} if self.in_dict else obs, {}

    def step(self, action):
        return self._observe()[0], 0.0, False, False, {}
