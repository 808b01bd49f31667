"""The probe: play an env briefly through its backend, whichever that is, and note what it does."""

import statistics
import time
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import cached_property

import gymnasium as gym
import numpy as np
import psutil

from vecmask.backends.base import READING_MASK, STEPPING, Backend, BackendConfig, MaskWarning, StepBatch
from vecmask.backends.build import make_backend
from vecmask.config.fingerprints import Fingerprint, changes_between
from vecmask.config.plan import Carryover, EnvSource, InstanceSource
from vecmask.config.run_config import RunConfig
from vecmask.envs import attributes
from vecmask.envs.adapting import SpaceAdapter
from vecmask.envs.pettingzoo.adapter import PettingZooToGym
from vecmask.envs.recipe import UnexpectedApi
from vecmask.envs.shapes import InvalidObservation
from vecmask.errors import ConfigError, MaskError, Problem, WorkerError, counted, with_source_line
from vecmask.masks.discovery import KNOWN_NAMES, agree
from vecmask.masks.options import NO_MASKS, MaskOptions
from vecmask.nested import take
from vecmask.preflight import env_api, metrics
from vecmask.preflight.checked_env import CheckedEnv, CheckedRecipe
from vecmask.preflight.evaluation_probe import EvaluationProbe
from vecmask.preflight.facts import EnvFacts
from vecmask.preflight.replay import SEED, SHORT_OPENING, Replay, Trace, are_alike
from vecmask.seeds import all_draws_seeded

MAX_STEPS = 176
PLAY_SECONDS = 0.4
_ROWS_CHECKED = 16
_CPU_TICK_SECONDS = 1 / 64
_WAIT_SECONDS = 300e-6
"""A step that waits less than this gains less from a process of its own than the process costs."""


class Probe:
    """`make`, `reset`, `play` and `try_evaluation` are called in that order, and return the facts so far.

    A fault of the mask is kept apart from the others, since it matters only to an algorithm that uses masks.
    """

    _backend: Backend
    busy_with: memoryview
    """The worker's. It is changed at each call into the env, which so has the whole step timeout."""

    def __init__(self, config: RunConfig, source: EnvSource, evaluating: bool) -> None:
        recipe = CheckedRecipe.of(config, source, evaluating)
        may_be_nonfinite = self._may_be_nonfinite = config.get("allow_nonfinite_obs", False)
        self._config, self._recipe = (
            config,
            replace(recipe, on_call=self._tick, may_be_nonfinite=may_be_nonfinite),
        )
        self._env: CheckedEnv | None = None
        self._steps, self._action = 0, ""
        self._step_seconds = 0.0
        self._trace: Trace | None = None
        self._second: Replay | None = None

    def _tick(self) -> None:
        self.busy_with[0] += 1

    def make(self) -> EnvFacts:
        # Training will give the env's warnings. Here they would only come twice.
        warnings.simplefilter("ignore")
        source, masks = self._recipe.source, self._recipe.masks
        try:
            backend = self._backend = self._make(NO_MASKS if masks.origin == "batch" else masks)
        except UnexpectedApi as found:
            return EnvFacts(gym.Space(), gym.Space(), other_api=found.args[0])
        adapter = self._adapter = SpaceAdapter(
            backend.observation_space, backend.action_space, self._config.keeps_boxes
        )
        facts = self._facts = EnvFacts(adapter.observation_space, adapter.action_space)
        facts.own_spaces = adapter.arguments if any(adapter.notes()) else None
        facts.notes, facts.takes_env_wrappers = [*backend.notes, *adapter.notes()], source.api == "gym"
        facts.frames_are_stacked = source.stacks_its_frames
        (facts.has_compute_reward,) = backend.call(attributes.has_attr, [0], "compute_reward")
        facts.episode_steps = backend.attribute("max_episode_steps")
        facts.has_time_limit = bool(facts.episode_steps)
        self._env = next(iter(self._recipe.made), None)
        if self._env is not None and isinstance(game := self._env.unwrapped, PettingZooToGym):
            facts.agents = (*game.agent_spaces, self._recipe.identity)
        return facts

    def reset(self) -> EnvFacts:
        backend, config, facts, masks = self._backend, self._config, self._facts, self._recipe.masks
        with self._noting_faults(), warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", MaskWarning)
            first = self._first = self._reset()
            facts.observation = take(self._adapter.observation(first.obs), 0)
            self._steps = backend.format_steps
            facts.was_ambiguous = backend.format_steps > 0
            facts.mask = (masks if masks.origin == "batch" else backend.mask_options).label
            facts.mask_format = (masks if first.masks is None else backend.mask_options).format
            if config.algorithm.masks:
                messages = [str(one.message) for one in caught if one.category is MaskWarning]
                facts.warnings += [Problem("--env", message) for message in messages]
                facts.warnings += self._env.wrappers_above(backend.mask_options) if self._env else ()
            self._check("reset", first, first.valid)
        if facts.mask_fault and facts.mask == "none":
            with suppress(Exception):
                facts.mask = agree(backend.mask_findings()).label
        return facts

    def _make(self, masks: MaskOptions, rank: int = 0) -> Backend:
        """One env in this process or, to see how they share a batch, two of a library's own."""
        config, recipe = self._config, self._recipe.at_rank(rank)
        vec_env, n_envs = (recipe.source.api, 2) if recipe.source.is_vectorised else ("dummy", 1)
        wanted = BackendConfig(recipe, n_envs, SEED, masks, frame_stack=config.get("frame_stack"))
        try:
            with recipe.making(), all_draws_seeded(SEED):
                return make_backend(vec_env, wanted)
        except ConfigError as error:
            places = {key: config.where(key) for key in config.settings}
            places |= {"env_kwargs": config.where_eval_env_kwargs} if recipe.evaluating else {}
            problems = (replace(one, where=places.get(one.where, one.where)) for one in error.problems)
            raise ConfigError(*problems) from None

    def _reset(self) -> StepBatch:
        return self._backend.reset(range(SEED, SEED + self._backend.num_envs))

    def play(self) -> EnvFacts:
        backend, config, facts = self._backend, self._config, self._facts
        if self._first.masks is None and config.algorithm.masks:
            if facts.mask == "none":
                self._look_in_a_step()
            return facts  # No action is known to be legal. The model check tries a function of the batch.
        timings: list[tuple[float, float]] = []
        with self._noting_faults():
            backend.calibrate()
            if not any(backend.check(config)):
                self._play(timings)
        facts.problems += backend.check(config)
        facts.warnings += self._env.warnings if self._env else ()
        facts.obeys_reset_mask = backend.obeys_reset_mask
        facts.has_final_masks &= backend.has_final_masks
        if timings and not facts.problems:
            wall, cpu = (statistics.median(column) for column in zip(*timings, strict=True))
            # Windows counts CPU time in ticks, so most of a busy env's steps seem to take none.
            cpu = max(cpu, (sum(own for _, own in timings) + _CPU_TICK_SECONDS) / len(timings))
            if wall - cpu > max(cpu, _WAIT_SECONDS):
                facts.waits = f"a step waits {(wall - cpu) * 1e3:.1f} ms and computes {cpu * 1e3:.1f} ms"
            facts.uneven = _unevenness([seconds for seconds, _ in timings[1:]], wall)
            self._step_seconds = wall
        return facts

    def _play(self, timings: list[tuple[float, float]]) -> None:
        """Adds each step's wall and CPU seconds to `timings`."""
        backend, facts, ends = self._backend, self._facts, [self._steps]
        deadline, process = time.monotonic() + PLAY_SECONDS, psutil.Process()
        most = MAX_STEPS // backend.num_envs
        while self._steps < most and time.monotonic() < deadline:
            actions = backend.random_actions(backend.masks())
            self._steps += 1
            self._action = f"{actions[0]}" if backend.num_slots == 1 else ""
            switches = process.num_ctx_switches()
            wall, cpu = time.perf_counter(), time.process_time()
            backend.send(actions)
            batch = backend.recv()
            wall, cpu = time.perf_counter() - wall, time.process_time() - cpu
            now = process.num_ctx_switches()
            # A step that never slept, and lost its core to other work, was not slow by its own doing.
            was_preempted = now.involuntary > switches.involuntary and now.voluntary == switches.voluntary
            timings.append((cpu if was_preempted else wall, cpu))
            self._check("step", batch, batch.valid & ~(batch.terminated | batch.truncated))
            facts.endings += metrics.endings_in(batch)
            if 0 in batch.reset_infos:
                ends.append(self._steps)
            cut_off = (batch.valid & batch.truncated & ~batch.terminated).nonzero()[0].tolist()
            facts.has_final_masks &= batch.masks is None or batch.final_masks.keys() >= set(cut_off)
        if len(ends) > 1:
            facts.episode_steps = facts.episode_steps or int(np.diff([*ends, self._steps]).max())

    def try_evaluation(self, is_evaluated: bool) -> EnvFacts:
        """:param is_evaluated: evaluations play this env, and not one with other arguments"""
        config, facts, self._action = self._config, self._facts, ""
        probe = EvaluationProbe(config, self._backend, self._env, facts, self._tick, self._step_seconds)
        before = self._lasting_state()
        self._check_seeding()
        with self._noting_faults():
            if (rule := config.get("imitate")) and not self._recipe.evaluating:
                probe.try_rule("imitate", rule)
            opponents = probe.try_opponents(self._recipe.evaluating)
            probe.see_who_cooperates()
            if is_evaluated and not probe.takes_the_options():
                return facts
            if is_evaluated or config.eval_freq <= 0:
                probe.play_whole_episodes(is_evaluated)
            if is_evaluated:
                probe.try_baselines()
            in_env, in_process = map(changes_between, before, self._lasting_state())
            facts.carryover = Carryover(tuple(in_env), (*in_process, *opponents))
        return facts

    def _lasting_state(self) -> tuple[Fingerprint, Fingerprint]:
        if self._env is not None:
            with suppress(Exception):  # Another try reports it.
                return self._replay.lasting_state()
        return {}, {}

    def _check(self, method: str, batch: StepBatch, is_live: np.ndarray) -> None:
        space, facts = self._backend.observation_space, self._facts
        env_api.check_reward(batch.rewards.sum())
        for slot in is_live.nonzero()[0][:_ROWS_CHECKED]:
            env_api.check_observation(method, obs := take(batch.obs, slot), space, self._may_be_nonfinite)
            fix = "Widen observation_space, or clip the observation."
            if all(one.fix != fix for one in facts.warnings) and (
                outside := env_api.out_of_bounds(obs, space)
            ):
                facts.warnings.append(Problem("--env", outside, fix))

    def _look_in_a_step(self) -> None:
        with suppress(Exception):
            info = self._backend.step_randomly(None).infos[0]
            key = next(name for name in KNOWN_NAMES if name in info)
            what = f"info[{key!r}] comes with step() but not with reset(), so the first action has no mask."
            self._facts.mask_fault = what, "Put it in the info of reset() too."

    @cached_property
    def _replay(self) -> Replay:
        can_step = self._first.masks is not None or not self._config.algorithm.masks
        return Replay(self._backend, self._env, self._config, can_step)

    def trace(self) -> Trace | None:
        """Return the opening of an evaluation's instance. None if it fails, which a later try reports."""
        with suppress(Exception):
            return self._replay.trace()
        return None

    def _check_seeding(self) -> None:
        facts, first, second = self._facts, self.trace(), self.trace()
        if first is None or second is None:
            return
        if are_alike(first, second):
            self._trace = first
        else:
            facts.instance_source = InstanceSource.CHANCE  # Unless new envs turn out to start alike.
        facts.shares_draws = self._replay.shared_draws
        with suppress(Exception):
            plain = [self._replay.trace(is_seeded=False, n_steps=SHORT_OPENING) for _ in range(2)]
            facts.ignores_seed = self._trace is None or not are_alike(*plain)
        if facts.ignores_seed:
            what = f"{self._config.env} ignores its seed: two resets with one seed went different ways."
            fix = "Call super().reset(seed=seed), and draw from self.np_random."
            fix = fix if self._env and not facts.agents else "Its runs cannot be repeated."
            facts.warnings.append(Problem("--env", what, fix))

    @contextmanager
    def _noting_faults(self) -> Iterator[None]:
        facts, reads_masks = self._facts, self._backend.mask_options.origin != "none"
        try:
            yield
            return
        except ConfigError as error:
            facts.problems += error.problems
            return
        except env_api.EnvApiError as error:
            what = f"at step {self._steps}, {error.what}" if self._steps else error.what
            fix = error.fix
            is_of_the_mask = False
        except MaskError as error:
            what, fix, is_of_the_mask = str(error).removesuffix(error.fix).strip(), error.fix, True
        except WorkerError as error:
            cause, is_of_the_mask = error.__cause__ or error, error.doing == READING_MASK
            doing = f"step({self._action})" if error.doing == STEPPING else error.doing
            what = f"after {counted(self._steps, 'step')}, {doing} raised {with_source_line(cause)}"
            fix = self._env.advice_on(cause) if self._env else "Fix the env."
            if isinstance(cause, InvalidObservation):
                what, fix = f"{error.cause}", cause.fix
        if is_of_the_mask and reads_masks:
            facts.mask_fault = what, fix
        else:
            facts.problems.append(Problem("--env", what, fix))

    def try_a_second_env(self) -> EnvFacts:
        """See whether two envs can share a process, and whether one seed gives both the same instance."""
        facts = self._facts
        if self._env is not None:
            reason = self._replay.why_not_two(self._trace, self._make_second)
            facts.own_process = reason or facts.own_process
            facts.shares_draws = self._replay.shared_draws
            if reason:
                return facts
        with suppress(Exception):
            second = self._second or self._make_second()
            if self._trace is not None and not are_alike(self._trace, second.trace()):
                facts.instance_source = InstanceSource.SEED_AND_ENV
        return facts

    def _make_second(self) -> Replay:
        backend = self._make(self._backend.mask_options, rank=1)
        env = self._recipe.made[-1] if self._env is not None else None
        self._second = Replay(backend, env, self._config, self._replay.can_step)
        return self._second

    def close(self) -> None:
        if self._second is not None:
            with suppress(Exception):
                self._second.backend.close()
        with suppress(Exception):
            self._backend.close()


def _unevenness(seconds: list[float], median: float) -> str:
    """One or two slow steps may be the machine's doing."""
    slow = [one for one in seconds if one > max(4 * median, 1e-3)]
    if len(slow) < 3 or sum(slow) < sum(seconds) / 3:
        return ""
    typical = f"{statistics.median(slow) * 1e3:.1f} ms where most take {median * 1e3:.1f} ms"
    return f"{len(slow) / len(seconds):.0%} of the env's steps take {typical}"
