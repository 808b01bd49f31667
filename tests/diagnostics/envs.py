"""One small task, and the ways in which it can be broken."""

import gymnasium as gym
import numpy as np
from gymnasium import spaces


class Signs(gym.Env):
    """At each of five steps, a sign shows which of four doors pays. One other door is locked.

    :param mask: "some", "all", "one", or "later": all for its first 250 steps
    :param form: of the observation: "box", "dict", "image", "discrete" or "padded"
    :param blind: the observation is always the same
    :param noise: the reward has nothing to do with the door
    :param endless: only the right door brings the end nearer, and a wrong one starts again
    """

    def __init__(self, pay=1.0, size=1.0, mask="some", form="box", blind=False, noise=False, endless=False):
        self.pay, self.size, self.mask, self.form = pay, size, mask, form
        self.blind, self.noise, self.endless = blind, noise, endless
        box, self.steps = spaces.Box(-np.inf, np.inf, (5,)), 0
        self.action_space = spaces.Discrete(4)
        self.observation_space = {
            "dict": spaces.Dict(sign=box, turn=spaces.Discrete(6)),
            "image": spaces.Box(0, 255, (5, 5, 1), np.uint8),
            "discrete": spaces.Discrete(24),
            "padded": spaces.Box(-np.inf, np.inf, (6,)),
        }.get(form, box)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.turn = self.misses = 0
        return self._next(), {}

    def _next(self):
        self.door = int(self.np_random.random() * 4)
        door, turn = (1, 1) if self.blind else (self.door, min(self.turn, 5))
        sign = np.zeros(5, np.float32)
        sign[door], sign[4] = 1, turn / 5
        if self.form == "image":
            return np.tile(sign * 255, (5, 1)).astype(np.uint8)[..., None]
        sign *= self.size
        if self.form == "padded":
            return np.append(sign, np.float32("nan"))
        return {"dict": {"sign": sign, "turn": turn}, "discrete": 4 * turn + door}.get(self.form, sign)

    def action_masks(self):
        if self.mask == "all" or (self.mask == "later" and self.steps < 250):
            return np.ones(4, bool)
        return np.arange(4) == self.door if self.mask == "one" else np.arange(4) != (self.door + 1) % 4

    def step(self, action):
        is_right = action == self.door
        reward = self.pay * (self.np_random.normal() if self.noise else is_right)
        self.steps, self.misses = self.steps + 1, self.misses + (not is_right)
        self.turn = 0 if self.endless and not is_right else self.turn + 1
        is_over = self.turn == (40 if self.endless else 5)
        info = {"misses": self.misses, "hits": 5 - self.misses} if is_over else {}
        return self._next(), float(reward), is_over, False, info


class Touchy(Signs):
    """With `touchy`, it raises at a wrong door that follows five right episodes."""

    def __init__(self, touchy=False):
        super().__init__()
        self.touchy, self.streak = touchy, 0

    def step(self, action):
        if self.touchy and action != self.door and self.streak >= 25:
            raise RuntimeError("a wrong door")
        self.streak = self.streak + 1 if action == self.door else 0
        return super().step(action)
