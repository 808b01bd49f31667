"""Small envs for the tests. Workers import this module, so it loads no torch."""

import ctypes
import os
import signal
import time
from functools import partial
from pathlib import Path

import gymnasium as gym
import numpy as np
from gymnasium import spaces


class Doors(gym.Env):
    """Some of five doors are open. One that is shut raises, so a test cannot miss an illegal action."""

    def __init__(
        self, publish="method", name="action_masks", form="bool", length=6, strict=True, truncate=False
    ):
        self.publish, self.name, self.form = publish, name, form
        self.length, self.strict, self.truncate = length, strict, truncate
        self.action_space = spaces.Discrete(5)
        self.observation_space = spaces.Box(0, 100, (6,), np.float32)
        if publish == "obs":
            self.observation_space = spaces.Dict(
                {"state": self.observation_space, name: spaces.MultiBinary(5)}
            )

    def __getattr__(self, name):
        if (
            name == vars(self).get("name")
            and self.publish in ("method", "attribute")
            and "open" in vars(self)
        ):
            return self.written if self.publish == "method" else self.written()
        raise AttributeError(name)

    def written(self):
        if self.form == "indices":
            return np.flatnonzero(self.open).tolist()
        if self.form == "tensor":
            import torch

            return torch.tensor(self.open)[None]
        return {"list": self.open.tolist(), "row": self.open[None]}.get(
            self.form, self.open.astype(self._dtype())
        )

    def _dtype(self):
        return self.form if self.form in ("bool", "int8", "float64") else bool

    def _observe(self):
        self.open = self.np_random.random(5) < 0.4
        self.open[self.np_random.integers(5)] = True
        obs = np.append(self.open, self.steps).astype(np.float32)
        if self.publish == "obs":
            obs = {"state": obs, self.name: self.open.astype(np.int8)}
        return obs, {self.name: self.written()} if self.publish == "info" else {}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        return self._observe()

    def step(self, action):
        if self.strict and not self.open[action]:
            raise ValueError(f"door {action} is shut")
        self.steps += 1
        obs, info = self._observe()
        done = self.steps == self.length
        return obs, float(action), done and not self.truncate, done and self.truncate, info


def doors_of(env):
    return env.open


def doors_of_batch(venv, obs):
    return obs[:, :5] > 0


class Scripted(gym.Env):
    """Gives the listed masks one after another, and then the last one again."""

    def __init__(self, masks, space=None, length=50):
        self.script, self.length = masks, length
        self.action_space = space or spaces.Discrete(3)
        self.observation_space = spaces.Box(0, 1000, (1,), np.float32)
        self.steps = 0

    def action_masks(self):
        return self.script[min(self.steps, len(self.script) - 1)]

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.steps += 1
        return np.array([self.steps], np.float32), 1.0, self.steps == self.length, False, {}


class Noise(gym.Env):
    """Random observations of any space, random ends of both kinds, and random masks if asked."""

    def __init__(self, observation_space=None, action_space=None, masked=False):
        self.observation_space = observation_space or spaces.Box(-1, 1, (3,), np.float32)
        self.action_space = action_space or spaces.Discrete(3)
        self.masked = masked

    def _observe(self):
        self.observation_space.seed(int(self.np_random.integers(1 << 30)))
        if not self.masked:
            return self.observation_space.sample(), {}
        space = self.action_space
        sizes = (
            [2] * space.n
            if isinstance(space, spaces.MultiBinary)
            else np.ravel(getattr(space, "nvec", 0) + getattr(space, "n", 0))
        )
        rows = [
            (self.np_random.random(n) < 0.5) | (np.arange(n) == self.np_random.integers(n)) for n in sizes
        ]
        return self.observation_space.sample(), {"action_mask": np.concatenate(rows)}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self._observe()

    def step(self, action):
        self.last_action = action
        obs, info = self._observe()
        reward, end = self.np_random.normal(), self.np_random.random()
        return obs, float(reward), bool(end < 0.08), bool(end > 0.92), info


def pictures():
    return Noise(spaces.Box(0, 255, (40, 40, 3), np.uint8), masked=True)


def counts():
    return Noise(spaces.Box(0, 9, (3,), np.int32))


class Narrow(gym.Env):
    """Its sizes fit in an int8. Their sum does not, nor does an action times a batch size."""

    def __init__(self, dtype="uint8", several=True):
        wide = spaces.MultiDiscrete([100, 120, 90], dtype=dtype)
        self.action_space = wide if several else spaces.Discrete(100, dtype=dtype)
        self.width = 310 if several else 100
        self.observation_space = spaces.Dict({"counts": wide})

    def action_masks(self):
        return np.arange(self.width) % 3 > 0

    def reset(self, **kwargs):
        return {"counts": np.array([99, 119, 89], self.action_space.dtype)}, {}

    def step(self, action):
        return self.reset()[0], np.sum(action, dtype=int) / 100, True, False, {}


def steering():
    return Noise(action_space=spaces.Box(-1, 1, (2,), np.float32))


def two_choices():
    return Noise(action_space=spaces.MultiDiscrete([2, 4]), masked=True)


def first_seed_of_env(index, run_seed):
    from vecmask.seeds import Stream, seed_for  # The envs here also serve where there is no vecmask.

    return seed_for(Stream.TRAINING_ENVS, run_seed, 0) + index


class Faulty(Doors):
    """Goes wrong at its `at`-th step, if its first seed was `victim`. With `once`, a file, only one time."""

    def __init__(self, fault, at=3, victim=None, once=None, **kwargs):
        super().__init__(**kwargs)
        self.fault, self.at, self.victim, self.once = fault, at, victim, once
        self.total, self.first_seed = 0, None
        if fault == "constructor":
            raise OSError("no licence")

    def reset(self, *, seed=None, options=None):
        self.first_seed = seed if self.first_seed is None else self.first_seed
        return super().reset(seed=seed)

    def step(self, action):
        obs, reward, *rest = super().step(action)
        self.total += 1
        if self.total != self.at or self.victim not in (None, self.first_seed):
            return obs, reward, *rest
        if self.once:
            if Path(self.once).exists():
                return obs, reward, *rest
            Path(self.once).touch()
        if self.fault == "raise":
            raise RuntimeError("the simulator broke")
        if self.fault.startswith("SIG"):
            os.kill(os.getpid(), getattr(signal, self.fault))
        if self.fault == "hang":
            time.sleep(1000)
        if self.fault == "hang in C":
            ctypes.PyDLL(None).sleep(1000)
        if self.fault == "nan":
            obs[2] = np.nan
        return obs, {"inf reward": np.inf, "huge reward": 1e30}.get(self.fault, reward), *rest


class Broken(Noise):
    """Breaks the Gymnasium API in one way."""

    def __init__(self, way):
        super().__init__()
        self.way = way

    def reset(self, *, seed=None, options=None):
        obs, info = super().reset(seed=None if self.way == "seed" else seed)
        return obs if self.way == "old reset" else (obs, info)

    def step(self, action):
        obs, reward, terminated, truncated, info = super().step(action)
        return {
            "old step": (obs, reward, terminated, info),
            "info as truncated": (obs, reward, terminated, info, {}),
            "shape": (obs[:2], reward, terminated, truncated, info),
            "nan": (obs * np.nan, reward, terminated, truncated, info),
            "nan reward": (obs, np.nan, terminated, truncated, info),
            "drift": (obs * np.random.default_rng().random(), reward, terminated, truncated, info),
            "bounds": (obs + 5, reward, terminated, truncated, info),
        }.get(self.way, (obs, reward, terminated, truncated, info))


class Emulator(Doors):
    """Allows one instance in a process."""

    running = False

    def __init__(self):
        if Emulator.running:
            raise RuntimeError("cannot create multiple emulator instances per process")
        Emulator.running = True
        super().__init__()


class SharedCounter(Noise):
    """Its instances silently share their state."""

    count = 0

    def reset(self, *, seed=None, options=None):
        SharedCounter.count = 0
        return np.zeros(3, np.float32), {}

    def step(self, action):
        SharedCounter.count += 1
        return np.full(3, SharedCounter.count / 20, np.float32), 0.0, SharedCounter.count >= 10, False, {}


class SharedClock(Noise):
    """Its instances share a clock that no reset clears, so no episode repeats."""

    time = 0

    def step(self, action):
        SharedClock.time += 1
        obs, _, *rest = super().step(action)
        return obs, float(SharedClock.time), *rest


class OwnClock(Noise):
    time = 0

    def step(self, action):
        self.time += 1
        obs, _, *rest = super().step(action)
        return obs, float(self.time), *rest


class Remote(Noise):
    def step(self, action):
        time.sleep(0.004)
        return super().step(action)


class Reach(gym.Env):
    """A goal env for HER."""

    def __init__(self):
        box = spaces.Box(-50, 50, (1,), np.float32)
        self.observation_space = spaces.Dict(
            dict.fromkeys(("observation", "achieved_goal", "desired_goal"), box)
        )
        self.action_space = spaces.Box(-1, 1, (1,), np.float32)

    def _observe(self):
        return {"observation": self.at, "achieved_goal": self.at, "desired_goal": self.goal}

    def compute_reward(self, achieved_goal, desired_goal, info):
        return -(np.abs(achieved_goal - desired_goal).sum(-1) > 0.5).astype(np.float32)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.at, self.goal = self.np_random.uniform(-3, 3, (2, 1)).astype(np.float32)
        return self._observe(), {}

    def step(self, action):
        self.at = self.at + action
        reward = float(self.compute_reward(self.at, self.goal, {}))
        return self._observe(), reward, False, False, {"is_success": reward == 0}


gym.register("Doors-v0", Doors)
gym.register("Broken-v0", Broken, max_episode_steps=30)
gym.register("Reach-v0", Reach, max_episode_steps=40)


class Dial(Doors):
    """Pays `level` at each step, so a study's best trial is known. Level 0 goes wrong by `fault`."""

    def __init__(self, level=1, fault=None, luck=0.0):
        super().__init__()
        self.level, self.fault, self.luck, self.total = level, fault, luck, 0

    def reset(self, *, seed=None, options=None):
        if seed is not None:
            self.bonus = self.luck * np.random.default_rng(seed).normal()
        return super().reset(seed=seed)

    def step(self, action):
        obs, _, *rest = super().step(action)
        self.total += 1
        if self.level == 0 and self.total > 240:  # Past preflight's probe.
            if self.fault == "raise":
                raise RuntimeError("the dial broke")
            if self.fault == "nan":
                return obs, np.nan, *rest
            if self.fault:
                os.kill(os.getpid(), getattr(signal, self.fault))
        return obs, self.level + self.bonus, *rest


class Counters(gym.vector.VectorEnv):
    """Env i counts from 0 to i + 2, and only action `count % 3` is legal."""

    def __init__(self, num_envs, mode="SameStep", obeys=True, publish="info"):
        self.num_envs, self.obeys, self.publish = num_envs, obeys, publish
        self.metadata = {"autoreset_mode": gym.vector.AutoresetMode(mode)} if mode else {}
        self.mode = mode
        self.single_observation_space = spaces.Box(0, 99, (1,), np.float32)
        self.single_action_space = spaces.Discrete(3)
        self.counts, self.ended = np.zeros(num_envs, int), np.zeros(num_envs, bool)
        if publish == "method":
            self.action_masks = self._masks

    def _masks(self):
        return self.counts[:, None] % 3 == np.arange(3)

    def _observe(self):
        return self.counts[:, None].astype(np.float32), {
            "action_mask": self._masks()
        } if self.publish == "info" else {}

    def reset(self, *, seed=None, options=None):
        which = options["reset_mask"] if options and self.obeys else slice(None)
        self.counts[which], self.ended[which] = 0, False
        return self._observe()

    def step(self, actions):
        live = ~self.ended
        assert live.all() or self.mode == "NextStep"
        assert self.publish is None or (actions == self.counts % 3)[live].all()
        self.counts = (self.counts + 1) * live
        truncated = self.counts == np.arange(self.num_envs) + 2
        obs, info = self._observe()
        self.ended = truncated & (self.mode != "SameStep")
        if self.mode == "SameStep" and truncated.any():
            final = {"final_obs": obs, "_final_obs": truncated, "final_info": info, "_final_info": truncated}
            self.counts[truncated] = 0
            obs, info = self._observe()
            info |= final
        return obs, live * 1.0, np.zeros_like(live), truncated, info


def dead_ends(num_envs):
    """Gymnasium's own vector env, over envs whose masks allow nothing after one step, two, and so on."""
    scripts = [[[1, 1, 1]] * (index + 1) + [[0, 0, 0]] for index in range(num_envs)]
    return gym.vector.SyncVectorEnv([partial(Scripted, script) for script in scripts])


class Mirrored(gym.ActionWrapper):
    def action(self, action):
        return self.action_space.n - 1 - action
