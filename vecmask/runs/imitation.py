"""`imitate`: play the user's rule through a training stack, and start the model from a clone of it."""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass

import numpy as np
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.vec_env import VecEnv

from vecmask.algos.cloning import Demonstrations, clone
from vecmask.config.plan import Plan
from vecmask.config.run_config import RunConfig
from vecmask.envs.info_keys import TRUNCATED, valid_rows
from vecmask.envs.pettingzoo.aec import SELF
from vecmask.envs.rules import RANDOM, Rule
from vecmask.errors import ConfigError, Problem
from vecmask.evaluation.players import Round, RuleSeat
from vecmask.masks.forms import along_path, as_tables
from vecmask.masks.layout import MaskLayout
from vecmask.nested import leaves, map_leaves, snapshot
from vecmask.run.writer import RunWriter
from vecmask.runs.opponents import opponents_named
from vecmask.seeds import Stream, generator_for, seed_for
from vecmask.training.listener import PROGRESS_SECONDS, ProgressListener
from vecmask.training.signals import StopSignals
from vecmask.vec.masker import mask_getter
from vecmask.vec.normalize import normalizers_in, pickle_normalizers
from vecmask.vec.stack import build_stack

STEPS, _MOST_BYTES = 30_000, 2**29
"""Unless `imitate_steps` says otherwise."""

EXPLORATION = 0.05
"""The share of random actions. They show the clone how the rule recovers, and leave it room to explore.

The critic is so fitted to the returns of the very policy that the actor is fitted to.
"""


@dataclass
class Imitation:
    plan: Plan
    stop: StopSignals
    listener: ProgressListener

    def demonstrate(self) -> bytes | None:
        """On envs of its own, so that no monitor counts these episodes. Gives the statistics to train on."""
        plan, began = self.plan, time.monotonic()
        last_report = began

        def on_step(done: int, total: int) -> None:
            nonlocal last_report
            self.stop.check()
            if (now := time.monotonic()) - last_report > PROGRESS_SECONDS:
                last_report = now
                self.listener.demonstrating(done, total, now - began)

        seed = seed_for(Stream.IMITATION_ENVS, plan.config.seed)
        opponents = opponents_named([name for name in plan.opponents() if name != SELF] or [RANDOM], plan)
        # A rule with state must see one episode through before the next begins.
        n_envs = 1 if Rule(plan.config.get("imitate")).may_keep_state else plan.n_envs
        with closing(build_stack(plan, n_envs, seed, opponents=opponents)) as venv:
            self._demonstrations = _demonstrations(plan.config, venv, on_step)
            return pickle_normalizers(venv)

    def clone_into(self, model: BaseAlgorithm, writer: RunWriter | None) -> None:
        rule, steps = Rule(self.plan.config.get("imitate")).name, len(self._demonstrations.actions)
        agreement, explained = clone(model.policy, self._demonstrations, self.stop.check)
        del self._demonstrations
        text = f"Cloned {rule} from {steps:,} steps. On held-out ones it agrees with the rule {agreement:.1%}"
        critic = f", and its critic explains {max(explained, 0):.0%} of the returns' variance"
        self.listener.note(f"{text} of the time{critic * math.isfinite(explained)}.")
        if writer is not None:
            fit = {
                "agreement": agreement,
                "explained_variance": explained if math.isfinite(explained) else None,
            }
            writer.update(imitation={"rule": rule, "steps": steps, **fit})


def _demonstrations(config: RunConfig, venv: VecEnv, on_step: Callable[[int, int], None]) -> Demonstrations:
    row_bytes = sum(math.prod(part.shape) * part.dtype.itemsize for _, part in leaves(venv.observation_space))
    count = math.ceil(config.get("imitate_steps", min(STEPS, _MOST_BYTES // row_bytes)) / venv.num_envs)
    running = [normalizer for normalizer in normalizers_in(venv) if normalizer.training]
    warm_up = count // 5 if running else 0
    rng = generator_for(Stream.EXPLORATION, config.seed)
    explores = rng.random((warm_up + count, venv.num_envs)) < EXPLORATION

    steps = []
    with _playing(config, venv, explores) as coming:
        for index in range(warm_up + count):
            for normalizer in running:
                normalizer.training = index < warm_up  # All that is kept must be on one scale.
            steps.append(next(coming))
            on_step((index + 1) * venv.num_envs, explores.size)
    for normalizer in running:
        normalizer.training = True

    obs, masks, actions, rewards, dones, truncated, valid = map_leaves(
        lambda *arrays: np.array(arrays), *steps[warm_up:]
    )
    returns = _returns(rewards, dones, truncated, valid, config.get("gamma", 0.99))
    return Demonstrations(
        map_leaves(lambda array: array[valid], obs),
        masks[valid] if masks.size else None,
        actions[valid],
        returns[valid],
        ~explores[warm_up:][valid],
    )


@contextmanager
def _playing(config: RunConfig, venv: VecEnv, explores: np.ndarray) -> Iterator[Iterator[tuple]]:
    """The rule acts at the bottom of the stack, and each step is taken from its top."""
    seat, get_masks = RuleSeat(Rule(config.get("imitate")), venv, explores), mask_getter(venv)
    layout, shape = MaskLayout(seat.venv.action_space), venv.action_space.shape or ()
    if layout.sizes != MaskLayout(venv.action_space).sizes:
        what = "imitate: the rule gives the env's own actions, and a vec_env_wrapper changes them."
        raise ConfigError(Problem(config.where("imitate"), what, "Change them in an env_wrapper."))
    first, bottom = venv.reset(), venv.unwrapped

    def steps() -> Iterator[tuple]:
        obs, starts = first, np.ones(venv.num_envs, bool)
        while True:
            masks, seen = get_masks() if get_masks else None, snapshot(obs)
            own = act(bottom.last_obs, masks, starts, starts)  # type: ignore[attr-defined]
            actions = (layout.with_reals(own) if layout.parts else layout.choices(own)).reshape(-1, *shape)
            if masks is None:
                masks = np.zeros(0)
            else:
                masks = (
                    as_tables(masks, layout.sizes)
                    if config.uses_set_policy
                    else along_path(masks, layout.choices(own))
                )
            obs, rewards, starts, infos = venv.step(actions)
            valid = np.array(valid_rows(infos))
            truncated = np.array([info.get(TRUNCATED, False) for info in infos])
            yield seen, masks, actions, rewards, starts, truncated, valid

    seeds = [[seed_for(Stream.EXPLORATION, config.seed, slot)] for slot in range(venv.num_envs)]
    with seat.acting(first, Round(seeds, np.zeros(venv.num_envs, bool))) as act:
        yield steps()


def _returns(
    rewards: np.ndarray, dones: np.ndarray, truncated: np.ndarray, valid: np.ndarray, gamma: float
) -> np.ndarray:
    """Discounted. Where an episode is cut short, the mean return stands for what would have followed."""
    seen, unseen = np.zeros((2, len(rewards) + 1, rewards.shape[1]))
    unseen[-1] = 1
    for step in reversed(range(len(rewards))):
        goes_on = ~dones[step] & valid[step]
        seen[step] = valid[step] * rewards[step] + gamma * goes_on * seen[step + 1]
        unseen[step] = np.where(valid[step], gamma * (truncated[step] + goes_on * unseen[step + 1]), 1)
    seen, unseen = seen[:-1], unseen[:-1]
    mean = seen[valid].mean() / max(1 - unseen[valid].mean(), 1e-2)
    return (seen + unseen * mean).astype(np.float32)
