"""`imitate`: play a rule or solutions through a training stack, and start the model from a clone."""

import math
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from itertools import cycle, islice
from pathlib import Path
from typing import Any

import numpy as np
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.vec_env import VecEnv

from vecmask.algos.cloning import Demonstrations, clone
from vecmask.config.plan import Plan
from vecmask.config.run_config import RunConfig
from vecmask.config.settings import PAST, RANDOM, SELF
from vecmask.config.value_types import names_solutions
from vecmask.envs.infos import TRUNCATED, valid_rows
from vecmask.envs.players import Explorer, Move, Player, Seat, as_player
from vecmask.errors import ConfigError, Problem
from vecmask.masks.layout import MaskLayout
from vecmask.nested import Obs, leaves, map_leaves, snapshot
from vecmask.play.loop import Round, Stepper
from vecmask.play.solutions import Line, Recording, best_of_each_instance, read_lines
from vecmask.run.writer import RunWriter
from vecmask.seeds import Stream, generator_for, seed_for
from vecmask.training.listener import ProgressListener, Throttle
from vecmask.training.opponents import opponents_of
from vecmask.training.signals import StopSignals
from vecmask.vec.adapter import BackendVecEnv
from vecmask.vec.masker import mask_getter, masking_layer
from vecmask.vec.normalizers import normalizers_in, pickle_normalizers
from vecmask.vec.stack import build_stack

STEPS = 30_000
_MOST_BYTES = 2**29
"""How much is recorded, unless `imitate_steps` says otherwise."""

EXPLORATION = 0.05
"""The share of random actions. They show the clone how the rule recovers, and leave it room to explore.

The critic is so fitted to the returns of the very policy that the actor is fitted to.
"""


@dataclass
class Imitation:
    """Records the rule before the model exists, and then fits the model to that record."""

    plan: Plan
    stop: StopSignals
    listener: ProgressListener

    def demonstrate(self) -> bytes | None:
        """Record the rule, and return the pickled statistics to train on.

        It plays on envs of its own, so that no monitor counts these episodes.
        """
        plan = self.plan
        throttle = Throttle()

        def on_step(done: int, total: int) -> None:
            self.stop.check()
            if throttle.is_due():
                self.listener.demonstrating(done, total, throttle.seconds)

        teacher = plan.config.params.imitate
        self._teacher = _Solutions(plan.config) if names_solutions(teacher) else as_player(teacher)
        seed = seed_for(Stream.IMITATION_ENVS, plan.config.seed)
        opponents = {
            team: [opponent for opponent in listed if opponent not in (SELF, PAST)] or [RANDOM]
            for team, listed in opponents_of(plan).items()
        }
        # A rule with state must see one episode through before the next begins.
        n_envs = 1 if self._teacher.may_keep_state else plan.n_envs
        with closing(build_stack(plan, n_envs, seed, opponents=opponents)) as venv:
            self._demonstrations = _demonstrations(self._teacher, plan.config, venv, on_step)
            return pickle_normalizers(venv)

    def clone_into(self, model: BaseAlgorithm, writer: RunWriter | None) -> None:
        """Fit the model's actor and critic to what `demonstrate` has recorded, and say how well they fit."""
        rule = self._teacher.name
        steps = len(self._demonstrations.actions)
        has_critic = self.plan.config.group_size is None
        agreement, explained = clone(model.policy, self._demonstrations, self.stop.check, has_critic)
        del self._demonstrations
        summary = {"rule": rule, "steps": steps, "agreement": agreement, "explained_variance": None}
        text = f"Cloned {rule} from {steps:,} steps. "
        text += f"On held-out ones it agrees with the rule {agreement:.1%} of the time"
        if math.isfinite(explained):
            summary["explained_variance"] = explained
            text += f", and its critic explains {max(explained, 0):.0%} of the returns' variance"
        self.listener.note(f"{text}.")
        if writer is not None:
            writer.update(imitation=summary)


class _Solutions(Recording):
    """Replays the best solution of each instance in a file, one after another, round and round."""

    may_keep_state = True
    plays_in_workers = False

    def __init__(self, config: RunConfig) -> None:
        name = config.params.imitate
        super().__init__(name, {})
        self.lines = best_of_each_instance(read_lines(Path(config.locate(name)), name), config.objective)
        self._coming = cycle(self.lines)

    def seated(self, seat: Seat) -> Move:
        self._line = next(self._coming)
        return super().seated(seat)

    def _line_at(self, seat: Seat) -> Line:
        return self._line

    def queue_on(self, venv: VecEnv) -> None:
        """Have the stack's one env go through the instances twice: the first time may be for statistics."""
        bottom = venv.unwrapped
        assert isinstance(bottom, BackendVecEnv)
        mask_getter(venv)  # Finding the mask may take resets of its own.
        resets = [{"seed": line.seed or 0, "options": line.options} for line in self.lines]
        bottom.backend.queue_resets([2 * resets])


def _demonstrations(
    teacher: Player, config: RunConfig, venv: VecEnv, on_step: Callable[[int, int], None]
) -> Demonstrations:
    running = [normalizer for normalizer in normalizers_in(venv) if normalizer.training]
    if isinstance(teacher, _Solutions):
        teacher.queue_on(venv)
        n_steps = sum(len(line.actions) for line in teacher.lines)
        warm_up = n_steps if running else 0
        explores = np.zeros((warm_up + n_steps, 1), bool)
    else:
        parts = [part for _, part in leaves(venv.observation_space)]
        row_bytes = sum(math.prod(part.shape) * part.dtype.itemsize for part in parts)
        n_rows = config.params.imitate_steps or min(STEPS, _MOST_BYTES // row_bytes)
        n_steps = math.ceil(n_rows / venv.num_envs)
        warm_up = n_steps // 5 if running else 0
        rng = generator_for(Stream.EXPLORATION, config.seed)
        explores = rng.random((warm_up + n_steps, venv.num_envs)) < EXPLORATION

    def learn_statistics(is_on: bool) -> None:
        for normalizer in running:
            normalizer.training = is_on

    recorder = _Recorder(Explorer(teacher, explores), venv, config)
    seen = snapshot(recorder.first_obs)
    transitions = []
    learn_statistics(warm_up > 0)
    with closing(recorder.steps()) as steps:
        for done, step in enumerate(islice(steps, warm_up + n_steps), 1):
            if done > warm_up:
                truncated = np.array([info.get(TRUNCATED, False) for info in step.infos])
                outcome = step.rewards, step.dones, truncated, np.array(valid_rows(step.infos))
                transitions.append((seen, recorder.masks, recorder.actions, *outcome))
            seen = snapshot(step.obs)
            learn_statistics(done < warm_up)  # All that is kept must be on one scale.
            on_step(done * venv.num_envs, explores.size)
    learn_statistics(True)

    obs, masks, actions, rewards, dones, truncated, valid = map_leaves(
        lambda *arrays: np.array(arrays), *transitions
    )
    returns = _returns(rewards, dones, truncated, valid, config.params.gamma)
    return Demonstrations(
        map_leaves(lambda array: array[valid], obs),
        masks[valid] if masks.size else None,
        actions[valid],
        returns[valid],
        ~explores[warm_up:][valid],
    )


class _Recorder(Stepper):
    """The player acts at the bottom of the stack, and each step is taken from its top.

    :ivar masks: the last step's, as the policy's update takes them; empty if the env has none
    :ivar actions: the last step's, in the policy's space
    """

    def __init__(self, player: Player, venv: VecEnv, config: RunConfig) -> None:
        self._envs_layout = MaskLayout(masking_layer(venv).action_space)
        if self._envs_layout.sizes != MaskLayout(venv.action_space).sizes:
            what = "imitate: the rule gives the env's own actions, and a vec_env_wrapper changes them."
            fix = "Change them in an env_wrapper."
            raise ConfigError(Problem(config.where("imitate"), what, fix, code="conflict"))
        self._keeps_tables = config.policy_row.keeps_tables
        seeds = [[seed_for(Stream.EXPLORATION, config.seed, slot)] for slot in range(venv.num_envs)]
        super().__init__(player, venv, Round(seeds, np.zeros(venv.num_envs, bool)))

    def _layer_to_step(self, venv: VecEnv) -> VecEnv:
        return venv

    def _as_the_player_sees(self, obs: Obs) -> Obs:
        return self.venv.unwrapped.last_obs  # type: ignore[attr-defined]

    def _inspect(self, masks: Any, actions: np.ndarray) -> int:
        layout = self._envs_layout
        choices = layout.choices(actions)
        columns = layout.with_reals(actions) if layout.parts else choices
        self.actions = columns.reshape(-1, *self.venv.action_space.shape or ())
        if masks is None:
            self.masks = np.zeros(0)
        elif self._keeps_tables:
            self.masks = layout.form_of(masks).tables()
        else:
            self.masks = layout.form_of(masks).along_path(choices)
        return 0

    def _step(self, actions: np.ndarray) -> tuple[Obs, np.ndarray, np.ndarray, list[dict[str, Any]]]:
        return self.venv.step(self.actions)


def _returns(
    rewards: np.ndarray, dones: np.ndarray, truncated: np.ndarray, valid: np.ndarray, gamma: float
) -> np.ndarray:
    """Return discounted returns. Where an episode is cut short, the mean return stands for the rest."""
    # A return is the rewards that were seen, plus a discounted share of the mean for those that were not.
    seen, unseen = np.zeros((2, len(rewards) + 1, rewards.shape[1]))
    unseen[-1] = 1
    for step in reversed(range(len(rewards))):
        goes_on = ~dones[step] & valid[step]
        seen[step] = np.where(valid[step], rewards[step], 0) + gamma * np.where(goes_on, seen[step + 1], 0)
        unseen_after = np.where(goes_on, unseen[step + 1], truncated[step])
        unseen[step] = np.where(valid[step], gamma * unseen_after, 1)
    seen, unseen = seen[:-1], unseen[:-1]
    mean = seen[valid].mean() / max(1 - unseen[valid].mean(), 1e-2)
    return (seen + unseen * mean).astype(np.float32)
